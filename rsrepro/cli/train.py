"""Define the commands that train: `screen`, `compare`, `ablate` and `reproduce`, with shared options, and `demo`."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from rsrepro import api
from rsrepro.cli.common import DevicesOption, WorkspaceOption, console, parse_duration, progress_bar
from rsrepro.cli.report import print_report
from rsrepro.errors import UserError
from rsrepro.launch.options import LaunchOptions, SlurmOptions, flags_of
from rsrepro.workspace import DEFAULT_WORKSPACE, Workspace

if TYPE_CHECKING:
    from rsrepro.studies.request import Request

_TYPE_BY_METAVAR = {"": bool, "N": int, "GB": float}  # Any other is text.

_DEMO_QUESTION = """\
Which of two changes to a tiny detector really helps? Each row is trained with {seeds} seeds.
  P2 head       adds a finer map to predict from. It has a reason to help: the cars are 5 px long
                in the network's input, which is less than one 8 px cell of the baseline's only map.
  SE attention  reweights channels by the whole image. It has no such reason: nothing about an
                object here depends on the rest of its image.
The images are generated. They show how rsrepro works, and say nothing about real imagery.
"""


def _option(name: str, metavar: str, description: str) -> Any:
    return typer.Option(name, metavar=metavar, help=description)


_Study = Annotated[str, typer.Option("--study", "--paper", metavar="STUDY", help="A study file, or ffr or haf.")]
_Datasets = Annotated[
    list[str] | None, _option("--dataset", "SPLIT", "Repeatable. Default: the study's datasets that have a split.")
]


class TrainingCommand(TyperCommand):
    """A command in which one --seed takes several numbers."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            follows_seed = words[-2:-1] == ["--seed"] and re.fullmatch("[0-9,]+", word)
            words += ["--seed", word] if follows_seed else [word]
        return super().parse_args(ctx, words)


def _plan_study(
    *,
    ablation: bool,
    study: _Study,
    tables: Annotated[list[str] | None, _option("--table", "TABLE", "Fill only this table. Repeatable.")] = None,
    datasets: _Datasets = None,
    models: Annotated[list[str] | None, _option("--model", "NAME", "Train only this model. Repeatable.")] = None,
    **shared: Any,
) -> "Request":
    return api.plan(
        study, ablation=ablation, tables=tables or (), datasets=datasets or (), models=models or (), **shared
    )


def _plan_screen(study: _Study, datasets: _Datasets = None, **shared: Any) -> "Request":
    return api.plan_screen(study, datasets=datasets or (), **shared)


def _with_seeds(
    plan: Callable[..., "Request"],
    seed_count: Annotated[
        int | None, _option("--seeds", "N", "How many seeds, counting up from 96. Default: 5, or two a fold.")
    ] = None,
    named_seeds: Annotated[list[str] | None, _option("--seed", "N...", "These seeds, in place of --seeds.")] = None,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="Test the chosen rows on seeds that the split has not seen.")
    ] = False,
    **others: Any,
) -> None:
    _train(partial(plan, seeds=_seeds(seed_count, named_seeds), confirm=confirm), **others)


def _plan_comparison(
    baseline: Annotated[str, typer.Argument(help="A model's name, such as yolo11s, or a model YAML.")],
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Likewise, such as yolo11s+p2 or mine.yaml.")],
    datasets: Annotated[list[str], _option("--dataset", "SPLIT", "The split to train on. Repeatable.")],
    code: Annotated[
        list[Path] | None, _option("--code", "FILE", "A Python file with the YAMLs' own classes. Repeatable.")
    ] = None,
    weights: Annotated[
        str | None, _option("--weights", "FILE", "Start from a local Ultralytics .pt file, or from a run's id.")
    ] = None,
    fork: Annotated[Path | None, _option("--fork", "PATH", "The fork of Ultralytics that builds the YAMLs.")] = None,
    name: Annotated[str | None, _option("--name", "NAME", "Name the study, and so its folder in the report.")] = None,
    **shared: Any,
) -> "Request":
    return api.plan_comparison(
        baseline, models, datasets, code=code or (), weights=weights, fork=fork, name=name, **shared
    )


def _train(
    plan: Callable[..., "Request"],
    settings: Annotated[
        list[str] | None, _option("--set", "KEY=VALUE", "Change the recipe, as in epochs=20. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs; estimate their time and disk.")] = False,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    **flags: Any,
) -> None:
    from rsrepro.cli import display
    from rsrepro.studies.recipe import parse_settings

    options, slurm = LaunchOptions(**_given(LaunchOptions, flags)), None
    if slurm_values := _given(SlurmOptions, flags):
        if "partition" not in slurm_values:
            raise UserError("The --slurm-* options need --slurm PARTITION.")
        slurm = SlurmOptions(**slurm_values)
    request = plan(settings=parse_settings(settings or ()), workspace=workspace)
    opened = Workspace.open(workspace)
    if slurm:
        display.on_slurm(opened, request, options, slurm, dry_run=dry_run)
    elif dry_run:
        display.dry_run(opened, request, options)
    elif request.purpose == "screen":
        display.train_here(opened, request, options)
        _show_report(request, workspace)
    else:
        display.train_here(opened, request, options)
        display.suggest("See the tables with", "report", opened)


def _show_report(request: "Request", workspace: Path) -> None:
    with progress_bar() as on_progress:
        report = api.report(request.paper, workspace=workspace, on_progress=on_progress)
    console.print()
    print_report(report)


def _given(options: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the fields of an options class that were given on the command line, in the fields' own units."""
    given: dict[str, Any] = {}
    for name, flag in flags_of(options).items():
        if (value := values[name]) is not None:
            given[name] = parse_duration(value, flag.name) if flag.metavar == "TIME" else value
    return given


def _seeds(count: int | None, named: list[str] | None) -> int | list[int] | None:
    if not named:
        return count
    if count is not None:
        raise UserError("Give either --seeds, which is how many, or --seed, which names them.")
    words = " ".join(named).replace(",", " ").split()
    if not all(re.fullmatch("[0-9]{1,10}", word) for word in words):
        raise UserError(f"--seed takes whole numbers, as in --seed 0 1 2, and not {' '.join(named)!r}.")
    return list(map(int, words))


def _parameters(function: Callable[..., Any], *without: str) -> list[inspect.Parameter]:
    """List a function's named parameters, as keyword-only ones."""
    return [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in without and parameter.kind != parameter.VAR_KEYWORD
    ]


def _flag_parameters(options: type) -> list[inspect.Parameter]:
    """Make typer's parameter for each field of an options class. It is None unless its flag is given."""
    parameters, flags = [], flags_of(options)
    for field in fields(options):
        flag = flags[field.name]
        kind = list[str] if field.default == () else _TYPE_BY_METAVAR.get(flag.metavar, str)
        annotation = Annotated[kind | None, _option(flag.name, flag.metavar, flag.help)]  # type: ignore[valid-type]
        parameters.append(
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )
    return parameters


def _command(plan: Callable[..., "Request"], description: str, **fixed: object) -> Callable[..., None]:
    """Make a command with the options of `plan`, which say what to train, and then the run options."""
    own, run = _parameters(plan, *fixed), _train if plan is _plan_screen else _with_seeds

    def command(**given: Any) -> None:
        run(partial(plan, **fixed, **{each.name: given.pop(each.name) for each in own}), **given)

    parameters = [*own, *(_parameters(run, "plan") if run is _with_seeds else ()), *_parameters(_train, "plan")]
    parameters += _flag_parameters(LaunchOptions) + _flag_parameters(SlurmOptions)
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__, command.__doc__ = {each.name: each.annotation for each in parameters}, description
    return command


screen = _command(_plan_screen, "Rank many modules with few runs, to find those worth testing.")
ablate = _command(_plan_study, "Train a study's ablation tables. Run it again to continue.", ablation=True)
reproduce = _command(_plan_study, "Train any or all of a paper's tables. Run it again to continue.", ablation=False)
compare = _command(_plan_comparison, "Train models beside a baseline, with no study file. Run it again to continue.")


def demo(devices: DevicesOption = None, workspace: WorkspaceOption = DEFAULT_WORKSPACE) -> None:
    """Test two changes to a tiny detector on generated images, in minutes."""
    from rsrepro.cli import display

    console.print(_DEMO_QUESTION.format(seeds=api.DEMO_SEEDS))
    request = api.plan_demo(workspace=workspace)
    (split,) = request.splits.values()
    console.print(f"Drew {split.train_images} images for training and {split.val_images} for validation.\n")
    display.train_here(Workspace.open(workspace), request, LaunchOptions(devices=devices or (), workers=0))
    _show_report(request, workspace)
    console.print(f"\nTo test a change of your own, start from a copy of {request.paper}")
    console.print("To test a paper's: rsrepro split nwpu, then rsrepro ablate --paper ffr, then rsrepro report")
