"""Define the options of a launch, and the observer that receives its progress. None of this is in a run's identity."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rsrepro.errors import UserError
from rsrepro.studies.request import Request, RunSpec
from rsrepro.training.job import Resources

SHORTEST_SLURM_SECONDS = 300
DEFAULT_SLURM_MEMORY = "32G"
_RESERVED_SBATCH_OPTIONS = ("job_name", "array", "signal", "wrap")  # Jobs are found, run and warned through these.


@dataclass(frozen=True)
class LaunchOptions:
    """How to use this machine. Where a value is None, it is chosen from measured need."""

    devices: Sequence[str] = ()  # Empty for every GPU, or the CPU if there is none.
    jobs: int | None = None  # Cohort processes at once, per device.
    workers: int | None = None  # Loader processes per cohort.
    threads: int = 1
    lanes: int | None = None
    time_limit_seconds: float | None = None
    checkpoint_seconds: float = Resources.checkpoint_seconds
    tensorboard: bool = False  # Write each run's curves under tensorboard/ as they arrive.

    def __post_init__(self) -> None:
        object.__setattr__(self, "devices", parse_devices(self.devices))


@dataclass(frozen=True)
class SlurmOptions:
    """The resources that each task of the job array asks for."""

    partition: str
    gpus: int = 1
    cpus: int = 8
    memory: str | None = None  # DEFAULT_SLURM_MEMORY, unless one of the extras sets it.
    seconds: float = 12 * 3600
    account: str | None = None
    extras: Sequence[str] = ()  # Other sbatch options, as KEY=VALUE or a bare KEY.

    def __post_init__(self) -> None:
        if self.seconds < SHORTEST_SLURM_SECONDS:
            raise UserError(
                "--slurm-time must be 5m or more, since a job is told to checkpoint minutes before its end."
            )
        if reserved := [key.replace("_", "-") for key in _RESERVED_SBATCH_OPTIONS if key in self.sbatch_options]:
            raise UserError(f"--slurm-option cannot set {reserved[0]}, which rsrepro needs for itself.")
        if self.memory and self.sets_memory:
            raise UserError("Give the memory once: with --slurm-mem, or with a --slurm-option such as mem-per-cpu.")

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
    specs: tuple[RunSpec, ...]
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

    def on_start(self, request: Request, devices: Sequence[str]) -> None:
        """Receive the request as it will be trained on these devices."""

    def on_progress(self, task: str, done: int, total: int) -> None:
        """Receive the progress of a stage before or after training."""

    def on_training(self, progress: JobProgress) -> None:
        """Receive the progress of training, a few times a second."""

    def on_run_ended(self, spec: RunSpec) -> None:
        """Receive a run whose result or failure has been stored."""

    def on_note(self, text: str) -> None:
        """Pass on something that the user should know."""
        logging.getLogger(__name__).warning("%s", text)


def parse_devices(names: Sequence[str]) -> tuple[str, ...]:
    """Spell each device as "cpu" or "cuda:N". As in Ultralytics, a number is a GPU, and commas may join several."""
    devices = []
    for name in (part.strip().lower() for text in names for part in text.split(",")):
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
