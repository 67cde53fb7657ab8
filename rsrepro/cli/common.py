"""Hold what the commands share: options, consoles, progress bars, and the words for durations, sizes and runs."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from rsrepro.errors import UserError
from rsrepro.launch.options import DEVICE_FLAG
from rsrepro.utils import OnProgress, counted, listed, titled_on
from rsrepro.workspace import WORKSPACE_VARIABLE

if TYPE_CHECKING:
    from rsrepro.runs.requests import RunStatus
    from rsrepro.studies.request import Request, RunSpec


WorkspaceOption = Annotated[
    Path,
    typer.Option(
        "--workspace", envvar=WORKSPACE_VARIABLE, metavar="DIR", help="The folder that everything is written under."
    ),
]
"""Use as `workspace: WorkspaceOption = DEFAULT_WORKSPACE`."""

DevicesOption = Annotated[
    list[str] | None, typer.Option(DEVICE_FLAG.name, metavar=DEVICE_FLAG.metavar, help=DEVICE_FLAG.help)
]

# Markup and emoji codes are off so that users' names and paths stay text. Style with `style=` or rich.text.Text.
# Lines are never broken, so that a path or a command can be copied.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
error_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

SECONDS_BETWEEN_LINES = 30.0
"""How often progress is printed to a file or a pipe, where a bar cannot be redrawn."""

_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_STATE_ORDER = ("done", "diverged", "running", "pending", "failed", "damaged")


class ProtocolName(StrEnum):
    PAPER = "paper"
    STRICT = "strict"


@contextmanager
def progress_bar() -> Iterator[OnProgress]:
    """Show a bar for each task on a terminal, or else a plain line now and then. Both go to standard error."""
    if not error_console.is_terminal:
        yield _plain_progress()
        return

    from rich import progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
    )
    task_ids: dict[str, bars.TaskID] = {}
    with bars.Progress(*columns, console=error_console, transient=True) as progress:

        def on_progress(task: str, done: int, total: int) -> None:
            if task not in task_ids:
                task_ids[task] = progress.add_task(task, total=total)
            progress.update(task_ids[task], completed=done, total=total, visible=done < total)

        yield on_progress


def _plain_progress() -> OnProgress:
    last_line = time.monotonic()

    def on_progress(task: str, done: int, total: int) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            error_console.print(f"{task}: {done:,} of {total:,}")

    return on_progress


def parse_duration(text: str, option: str) -> float:
    """Return a duration in seconds. A bare number or 1:30 is refused, because tools disagree on them."""
    part = r"([0-9]*\.?[0-9]+) *(d|h|min|m|s) *"
    spelled = text.strip().lower()
    seconds = sum(float(number) * _SECONDS_IN[unit[0]] for number, unit in re.findall(part, spelled))
    if not re.fullmatch(f"(?:{part})+", spelled) or not seconds:
        raise UserError(f"{option} takes a duration with its unit, such as 90s, 50m, 1h30m or 2d, not {text!r}.")
    return seconds


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    hours = seconds / 3600
    return f"{hours:.1f} hours" if hours < 48 else f"{hours / 24:,.1f} days"


def size(byte_count: int) -> str:
    return f"{byte_count / 1e6:.0f} MB" if byte_count < 1e9 else f"{byte_count / 1e9:,.1f} GB"


def request_title(request: "Request") -> str:
    """Name a request by its study, its splits, its seeds and its changes to the recipe."""
    splits = ", ".join(split.name for split in request.splits.values())
    fraction = {"fraction": request.recipe.fraction} if request.recipe.fraction < 1 else {}
    overrides = " ".join(f"{key}={value}" for key, value in (request.overrides | fraction).items())
    most = max((count for counts in request.seed_counts.values() for count in counts.values()), default=None)
    seeds = counted(most or len(request.seeds), "seed")
    parts = (
        titled_on(request.study.title, splits),
        f"screen, with up to {seeds}" if request.purpose == "screen" else seeds,
        request.purpose == "confirm" and f"confirming {listed(request.models(next(iter(request.splits)))[1:])}",
        request.purpose == "test" and request.only_models and f"only {listed(request.only_models)}",
        overrides,
        request.recipe.amp and "half precision",
    )
    return ", ".join(str(part) for part in parts if part)


def run_title(request: "Request", spec: "RunSpec") -> str:
    return f"{spec.model.name} on {request.split_of(spec).name}, seed {spec.seed}"


def tally(runs: Iterable["RunStatus"], always: Sequence[str] = ()) -> str:
    """Count the runs by state, as in "3 done, 1 failed". The `always` states are named even with no run."""
    counts = Counter[str](run.state for run in runs)
    return ", ".join(f"{counts[state]:,} {state}" for state in _STATE_ORDER if counts[state] or state in always)


def run_line(request: "Request", run: "RunStatus") -> str:
    """Describe a run's state, with its progress or the cause of its failure."""
    line = f"{run.state:9}{run_title(request, run.spec)}"
    if run.state == "failed" and (failure := run.folder.failure()):
        return f"{line}: {failure.summary}\n{'':9}Details: {run.folder.record_path('failure')}"
    if run.state == "diverged":
        return f"{line}: its loss was not finite. This is final, and is reported as such."
    if run.state == "damaged":
        return f"{line}: its result fails its checksum. The next command trains it again."
    if run.state != "done" and (progress := run.progress):
        line += f": {'at' if run.state == 'running' else 'stopped at'} {progress.step / progress.total_steps:.0%}"
        return line if progress.map50 is None else f"{line}, latest mAP50 {100 * progress.map50:.1f}"
    return line
