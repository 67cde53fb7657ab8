"""Define `rsrepro ablate`, `reproduce` and `compare`, which share their options for how to train."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from rsrepro import api
from rsrepro.cli.common import DevicesOption, WorkspaceOption, parse_duration
from rsrepro.errors import UserError
from rsrepro.workspace import DEFAULT_WORKSPACE, Workspace

if TYPE_CHECKING:
    from rsrepro.launch.options import LaunchOptions, SlurmOptions
    from rsrepro.studies.request import Request

Planner = Callable[..., "Request"]
"""Takes `seeds`, `settings` and `workspace`."""


def _option(name: str, metavar: str, description: str, **limits: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=description, **limits)


class TrainingCommand(TyperCommand):
    """Lets one --seed take several numbers."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            follows_seed = words[-2:-1] == ["--seed"] and re.fullmatch("[0-9,]+", word)
            words += ["--seed", word] if follows_seed else [word]
        return super().parse_args(ctx, words)


def _study(
    *,
    ablation: bool,
    paper: Annotated[str, typer.Option("--paper", "--study", metavar="P", help="ffr, haf, or a study file's path.")],
    tables: Annotated[list[str] | None, _option("--table", "N", "Fill only this table. Repeatable.")] = None,
    datasets: Annotated[
        list[str] | None, _option("--dataset", "SPLIT", "Repeatable. Default: the paper's datasets that have a split.")
    ] = None,
    models: Annotated[list[str] | None, _option("--model", "NAME", "Train only this model. Repeatable.")] = None,
) -> Planner:
    return partial(
        api.plan, paper, ablation=ablation, tables=tables or (), datasets=datasets or (), models=models or ()
    )


def _comparison(
    baseline: Annotated[str, typer.Argument(help="A model's name, such as yolo11s, or a model YAML.")],
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Likewise, such as yolo11s+p2 or mine.yaml.")],
    datasets: Annotated[list[str], _option("--dataset", "SPLIT", "The split to train on. Repeatable.")],
    code: Annotated[
        list[Path] | None, _option("--code", "FILE", "A Python file with the YAMLs' own classes. Repeatable.")
    ] = None,
    weights: Annotated[
        str | None, _option("--weights", "FILE", "Start from a local Ultralytics .pt file, or from a run's id.")
    ] = None,
) -> Planner:
    return partial(api.plan_comparison, baseline, models, datasets, code=code or (), weights=weights)


def _train(
    planner: Planner,
    seed_count: Annotated[
        int | None, _option("--seeds", "N", "How many seeds, counting up from 96. Default: 5.")
    ] = None,
    named_seeds: Annotated[list[str] | None, _option("--seed", "N...", "These seeds, in place of --seeds.")] = None,
    settings: Annotated[
        list[str] | None, _option("--set", "KEY=VALUE", "Change the recipe, as in epochs=20. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs; estimate their time and disk.")] = False,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Write curves for TensorBoard.")] = False,
    time_limit: Annotated[str | None, _option("--time-limit", "50m", "Checkpoint and stop after this long.")] = None,
    checkpoint_every: Annotated[str, _option("--checkpoint-every", "TIME", "The most that a crash costs.")] = "2m",
    devices: DevicesOption = None,
    jobs: Annotated[
        int | None, _option("--jobs", "N", "Training processes per device. Default on a CPU: one per core.", min=1)
    ] = None,
    workers: Annotated[int | None, _option("--workers", "N", "Loader processes per job.", min=0)] = None,
    threads: Annotated[int, _option("--threads", "N", "CPU threads per job.", min=1)] = 1,
    lanes: Annotated[
        int | None, _option("--lanes", "N", "CUDA streams per job. Fewer take less memory.", min=1)
    ] = None,
    partition: Annotated[str | None, _option("--slurm", "PARTITION", "Submit a job array there, and return.")] = None,
    slurm_gpus: Annotated[int | None, _option("--slurm-gpus", "N", "GPUs per job, or 0. Default: 1.", min=0)] = None,
    slurm_cpus: Annotated[int | None, _option("--slurm-cpus", "N", "Cores per job. Default: 8.", min=1)] = None,
    slurm_memory: Annotated[str | None, _option("--slurm-mem", "SIZE", "Memory per job. Default: 32G.")] = None,
    slurm_time: Annotated[
        str | None, _option("--slurm-time", "TIME", "A job checkpoints and requeues after this. Default: 12h.")
    ] = None,
    slurm_account: Annotated[str | None, _option("--slurm-account", "NAME", "The account to charge.")] = None,
    slurm_extras: Annotated[
        list[str] | None, _option("--slurm-option", "KEY=VALUE", "Any other sbatch option, as in qos=long. Repeatable.")
    ] = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    from rsrepro.cli import display
    from rsrepro.launch.options import LaunchOptions
    from rsrepro.studies.recipe import parse_settings

    options = LaunchOptions(
        devices=tuple(devices or ()),
        jobs=jobs,
        workers=workers,
        threads=threads,
        lanes=lanes,
        time_limit_seconds=None if time_limit is None else parse_duration(time_limit, "--time-limit"),
        checkpoint_seconds=parse_duration(checkpoint_every, "--checkpoint-every"),
        tensorboard=tensorboard,
    )
    slurm = _slurm_options(
        partition,
        options,
        gpus=slurm_gpus,
        cpus=slurm_cpus,
        memory=slurm_memory,
        seconds=None if slurm_time is None else parse_duration(slurm_time, "--slurm-time"),
        account=slurm_account,
        extras=slurm_extras,
    )
    request = planner(
        seeds=_seeds(seed_count, named_seeds), settings=parse_settings(settings or ()), workspace=workspace
    )
    opened = Workspace.open(workspace)
    if slurm:
        display.on_slurm(opened, request if slurm.gpus else request.without_amp(), options, slurm, dry_run=dry_run)
    elif dry_run:
        display.dry_run(opened, request, options)
    else:
        display.here(opened, request, options)
        display.suggest("See the tables with", "report", opened)


def _slurm_options(partition: str | None, launch: "LaunchOptions", **resources: Any) -> "SlurmOptions | None":
    """Gather the --slurm options, of which those that were not given are None."""
    from rsrepro.launch.options import SlurmOptions

    given = {name: value for name, value in resources.items() if value is not None}
    if partition is None:
        if given:
            raise UserError("The --slurm-* options need --slurm PARTITION.")
        return None
    if launch.devices == ("cpu",) and not given.get("gpus"):
        given["gpus"] = 0
    elif launch.devices:
        raise UserError("With --slurm, Slurm chooses the devices. Ask for GPUs with --slurm-gpus, not --device.")
    return SlurmOptions(partition, **given)


def _seeds(count: int | None, named: list[str] | None) -> int | list[int]:
    if not named:
        return 5 if count is None else count
    if count is not None:
        raise UserError("Give either --seeds, which is how many, or --seed, which names them.")
    words = " ".join(named).replace(",", " ").split()
    if not all(re.fullmatch("[0-9]{1,10}", word) for word in words):
        raise UserError(f"--seed takes whole numbers, as in --seed 0 1 2, and not {' '.join(named)!r}.")
    return list(map(int, words))


def _command(choose: Callable[..., Planner], description: str, **fixed: object) -> Callable[..., None]:
    """Make a command that takes the options of `choose`, which say what to train, and then those of `_train`."""
    own = {name: each for name, each in inspect.signature(choose).parameters.items() if name not in fixed}
    _, *shared = inspect.signature(_train).parameters.values()

    def command(**given: Any) -> None:
        _train(choose(**fixed, **{name: given.pop(name) for name in own}), **given)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own.values(), *shared)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__, command.__doc__ = {each.name: each.annotation for each in parameters}, description
    return command


ablate = _command(_study, "Train a study's ablation tables. Run it again to continue.", ablation=True)
reproduce = _command(_study, "Train any or all of a paper's tables. Run it again to continue.", ablation=False)
compare = _command(_comparison, "Train models beside a baseline, with no study file. Run it again to continue.")
