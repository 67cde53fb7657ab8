"""Define the options of a launch, and the observer that receives its progress. None of this is in a run's identity.

Each option is declared once, as a field with a `Flag`, from which the command line makes its own option.
"""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple, get_type_hints

from rsrepro.errors import UserError
from rsrepro.training.job import Resources

if TYPE_CHECKING:
    from rsrepro.studies.request import Request, RunSpec

SHORTEST_SLURM_SECONDS = 300
DEFAULT_SLURM_MEMORY = "32G"
_RESERVED_SBATCH_OPTIONS = ("job_name", "array", "signal", "wrap")  # Jobs are found, run and warned through these.


class Flag(NamedTuple):
    """How an option is given on the command line."""

    name: str
    metavar: str  # N is a whole number, GB is any number, TIME becomes seconds, and a switch has none.
    help: str
    least: int | None = None


DEVICE_FLAG = Flag("--device", "D", "cpu or cuda:N. Repeatable. Default: every GPU, else the CPU.")


@dataclass(frozen=True)
class LaunchOptions:
    """How to use this machine. A job is one training process. A count that is None is chosen from measured need."""

    devices: Annotated[Sequence[str], DEVICE_FLAG] = ()
    jobs: Annotated[int | None, Flag("--jobs", "N", "Training processes per device.", least=1)] = None
    workers: Annotated[int | None, Flag("--workers", "N", "Loader processes per job.", least=0)] = None
    threads: Annotated[int, Flag("--threads", "N", "CPU threads per job. Default: 1.", least=1)] = 1
    lanes: Annotated[int | None, Flag("--lanes", "N", "CUDA streams per job. Fewer take less memory.", least=1)] = None
    cache_gb: Annotated[
        float | None, Flag("--cache-gb", "GB", "Disk space for a subset's decoded images. Default: what fits.", least=0)
    ] = None
    cache_folder: Annotated[
        Path | str | None, Flag("--cache-dir", "FOLDER", "A local folder for them, if the workspace's disk is slow.")
    ] = None
    time_limit_seconds: Annotated[
        float | None, Flag("--time-limit", "TIME", "Checkpoint and stop after this long, as in 50m.")
    ] = None
    checkpoint_seconds: Annotated[
        float, Flag("--checkpoint-every", "TIME", "The most that a crash costs. Default: 2m.")
    ] = Resources.checkpoint_seconds
    overwrite_checkpoints: Annotated[
        bool, Flag("--overwrite-checkpoints", "", "For a cloud drive, whose bin would keep every replaced file.")
    ] = False
    tensorboard: Annotated[bool, Flag("--tensorboard", "", "Write curves for TensorBoard.")] = False

    def __post_init__(self) -> None:
        _check_least(self)
        object.__setattr__(self, "devices", parse_devices(self.devices))

    def resources(self, device: str = "cpu") -> Resources:
        """Return what these options give a job. A CPU never waits for images, so by default its cache stays small."""
        usual_cache_bytes = Resources.cache_bytes if device == "cpu" else None
        return Resources(
            device=device,
            workers=self.workers or 0,
            threads=self.threads,
            cache_bytes=usual_cache_bytes if self.cache_gb is None else round(self.cache_gb * 1e9),
            cache_folder=Path(self.cache_folder).expanduser().absolute() if self.cache_folder else None,
            overwrite_checkpoints=self.overwrite_checkpoints,
            checkpoint_seconds=self.checkpoint_seconds,
            tensorboard=self.tensorboard,
        )


@dataclass(frozen=True)
class SlurmOptions:
    """The resources that each task of the job array asks for."""

    partition: Annotated[str, Flag("--slurm", "PARTITION", "Submit a job array there, and return.")]
    gpus: Annotated[int | None, Flag("--slurm-gpus", "N", "GPUs per task, or 0. Default: 1.", least=0)] = None
    cpus: Annotated[int, Flag("--slurm-cpus", "N", "Cores per task. Default: 8.", least=1)] = 8
    memory: Annotated[str | None, Flag("--slurm-mem", "SIZE", f"Memory per task. Default: {DEFAULT_SLURM_MEMORY}.")] = (
        None
    )
    seconds: Annotated[
        float, Flag("--slurm-time", "TIME", "A task checkpoints and requeues after this. Default: 12h.")
    ] = 12 * 3600
    account: Annotated[str | None, Flag("--slurm-account", "NAME", "The account to charge.")] = None
    extras: Annotated[
        Sequence[str], Flag("--slurm-option", "KEY=VALUE", "Any other sbatch option, as in qos=long. Repeatable.")
    ] = ()

    def __post_init__(self) -> None:
        _check_least(self)
        if self.seconds < SHORTEST_SLURM_SECONDS:
            raise UserError(
                "--slurm-time must be 5m or more, since a job is told to checkpoint minutes before its end."
            )
        if reserved := [key.replace("_", "-") for key in _RESERVED_SBATCH_OPTIONS if key in self.sbatch_options]:
            raise UserError(f"--slurm-option cannot set {reserved[0]}, which rsrepro needs for itself.")
        if self.memory and self.sets_memory:
            raise UserError("Give the memory once: with --slurm-mem, or with a --slurm-option such as mem-per-cpu.")

    def for_devices(self, devices: Sequence[str]) -> "SlurmOptions":
        """Settle the number of GPUs. Unless it was given, it is 1, or 0 if the device "cpu" was asked for."""
        if tuple(devices) == ("cpu",) and not self.gpus:
            return replace(self, gpus=0)
        if devices:
            raise UserError("With --slurm, Slurm chooses the devices. Ask for GPUs with --slurm-gpus, not --device.")
        return replace(self, gpus=1) if self.gpus is None else self

    @property
    def sbatch_options(self) -> dict[str, str | bool]:
        """The extras by name, with underscores for hyphens as submitit spells them."""
        extras = (extra.removeprefix("--").partition("=") for extra in self.extras)
        return {key.replace("-", "_"): value or True for key, _, value in extras}

    @property
    def sets_memory(self) -> bool:
        return not self.sbatch_options.keys().isdisjoint(("mem", "mem_per_cpu", "mem_per_gpu"))


@dataclass(frozen=True)
class ActiveCohort:
    """A cohort that is being trained."""

    device: str
    specs: tuple["RunSpec", ...]
    share_done: float
    map50s: tuple[float | None, ...]  # Each run's at its latest validation, if it has had one.


@dataclass(frozen=True)
class JobProgress:
    """The progress of all the runs that a command trains."""

    runs_ended: int
    runs: int
    share_done: float  # Of the work, of which a large model or dataset has more.
    seconds_left: float | None  # None until steps have been timed.
    cohorts: tuple[ActiveCohort, ...]
    runs_elsewhere: int  # Being trained by another command.


class Observer:
    """A receiver of progress that logs notes as warnings and ignores the rest. Override what you want to see."""

    def on_start(self, request: "Request", devices: Sequence[str]) -> None:
        """Receive the request as it will be trained, and the devices or the Slurm partition that will train it."""

    def on_progress(self, task: str, done: int, total: int) -> None:
        """Receive the progress of a stage before or after training."""

    def on_training(self, progress: JobProgress) -> None:
        """Receive the progress of training, a few times a second."""

    def on_run_ended(self, spec: "RunSpec") -> None:
        """Receive a run whose result or failure has been stored."""

    def on_note(self, text: str) -> None:
        """Pass on something that the user should know."""
        logging.getLogger(__name__).warning("%s", text)


def flags_of(options: type) -> dict[str, Flag]:
    """Return the flag of each field of `LaunchOptions` or `SlurmOptions`, by the field's name."""
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(options, include_extras=True).items()}


def parse_devices(names: str | Sequence[str]) -> tuple[str, ...]:
    """Spell each device as "cpu" or "cuda:N". As in Ultralytics, a number is a GPU, and commas may join several."""
    devices, texts = [], [names] if isinstance(names, str) else names
    for name in (part.strip().lower() for text in texts for part in text.split(",")):
        if gpu := re.fullmatch(r"cuda|(?:cuda:)?([0-9]+)", name):
            name = f"cuda:{int(gpu[1] or 0)}"
        elif name != "cpu":
            raise UserError(f"--device takes cpu, or a GPU such as cuda:0, not {name!r}.")
        devices.append(name)
    if "cpu" in devices and len(set(devices)) > 1:
        raise UserError(
            "Give --device either cpu or GPUs. GPUs train in half precision and a CPU cannot, "
            "so their runs would not belong in one table."
        )
    return tuple(dict.fromkeys(devices))


def _check_least(options: LaunchOptions | SlurmOptions) -> None:
    for name, flag in flags_of(type(options)).items():
        value = getattr(options, name)
        if flag.least is not None and value is not None and not flag.least <= value < math.inf:
            raise UserError(f"{flag.name} takes a number from {flag.least} up, not {value}.")
