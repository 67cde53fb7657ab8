"""Print what a training command is about to do, how far it has come, and how it ended."""

import shlex
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

import typer
from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from rsrepro import api
from rsrepro.cli.common import (
    SECONDS_BETWEEN_LINES,
    console,
    duration,
    request_title,
    run_line,
    size,
    tally,
)
from rsrepro.launch.options import ActiveCohort, JobProgress, LaunchOptions, Observer, SlurmOptions
from rsrepro.launch.workload import schedule_of
from rsrepro.runs.requests import RunStatus, statuses
from rsrepro.studies.recipe import differences
from rsrepro.studies.request import Request, RunSpec
from rsrepro.studies.screening import seeds_earned
from rsrepro.utils import counted
from rsrepro.workspace import Workspace, default_workspace

MOST_COHORT_BARS = 8
SECONDS_TO_FIRST_LINE = 5.0


class _Bar(NamedTuple):
    title: str
    share: float
    detail: str
    scores: str = ""  # A line below the bar.


class Monitor(Observer):
    """A display of progress. In a `with` block a terminal gets live bars, and a file or a pipe gets occasional lines.

    Args:
        workspace: Where the runs' states and scores are read.
        request: What is trained. A launcher replaces it through `on_start`.
        lists_runs: Begin with the recipe and every run, as a dry run does.
    """

    def __init__(self, workspace: Workspace, request: Request | None = None, *, lists_runs: bool = False) -> None:
        self._workspace, self._lists_runs = workspace, lists_runs
        if request:
            self.request = request
        self._live = Live(console=console, transient=True)
        self._line_due = time.monotonic() + SECONDS_BETWEEN_LINES
        self._has_estimate = False

    def __enter__(self) -> Self:
        if console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def on_start(self, request: Request, devices: Sequence[str]) -> None:
        self.request, runs = request, statuses(self._workspace, request.run_specs())
        console.print(request_title(request), style="bold")
        if missing := request.missing_datasets:
            console.print(f"Left out, having no split: {', '.join(missing)}. To add one: rsrepro split {missing[0]}")
        console.print(f"{counted(len(runs), 'run')} on {', '.join(devices)}: {tally(runs)}.")
        if self._lists_runs:
            _list_runs(request, runs)

    def on_progress(self, task: str, done: int, total: int) -> None:
        self._show([_Bar(task, done / total, f"{done:,} of {total:,}")] if done < total else [])

    def on_training(self, progress: JobProgress) -> None:
        left = "timing the first steps" if progress.seconds_left is None else f"{duration(progress.seconds_left)} left"
        if progress.seconds_left is not None and not self._has_estimate:
            self._has_estimate = True
            self._line_due = min(self._line_due, time.monotonic() + SECONDS_TO_FIRST_LINE)
        detail = f"{progress.runs_ended} of {counted(progress.runs, 'run')}, {left}"
        if progress.runs_elsewhere:
            detail += f"; another command has {progress.runs_elsewhere}"
        cohorts = map(self._cohort_bar, progress.cohorts[:MOST_COHORT_BARS])
        self._show([_Bar("Training", progress.share_done, detail), *cohorts])

    def on_run_ended(self, spec: RunSpec) -> None:
        run = RunStatus.of(self._workspace, spec)
        line, protocol = run_line(self.request, run), self.request.study.protocol
        if run.state == "done" and (result := run.folder.result()):
            line += f": mAP50 {100 * result.scores[protocol].map50:.1f} ({protocol})"
        console.print(line, style=None if run.state == "done" else "red")

    def on_note(self, text: str) -> None:
        console.print(text, style="yellow")

    def _cohort_bar(self, cohort: ActiveCohort) -> _Bar:
        first, epochs = cohort.specs[0], cohort.specs[0].recipe.epochs
        models = first.model.name if len(cohort.specs) == 1 else counted(len(cohort.specs), "model")
        epoch = min(int(cohort.share_done * epochs) + 1, epochs)
        title = f"  {cohort.device}: {self.request.split_of(first).name}, seed {first.seed}"
        latest = zip(cohort.specs, cohort.map50s, strict=True)
        scores = ", ".join(f"{spec.model.name} {100 * map50:.1f}" for spec, map50 in latest if map50 is not None)
        return _Bar(title, cohort.share_done, f"epoch {epoch} of {epochs}, {models}", scores and f"mAP50: {scores}")

    def _show(self, bars: list[_Bar]) -> None:
        if console.is_terminal:
            width = max((len(bar.title) for bar in bars), default=0)
            rows: list[Table | Text] = []
            for title, share, detail, scores in bars:
                row = Table.grid(*(Column(no_wrap=True) for _ in range(4)), padding=(0, 1))
                row.add_row(title.ljust(width), ProgressBar(1, share, width=16), f"{share:4.0%}", detail)
                rows += [row, Text(f"    {scores}", overflow="fold", no_wrap=False)] if scores else [row]
            self._live.update(Group(*rows))
        elif bars and time.monotonic() >= self._line_due:
            self._line_due = time.monotonic() + SECONDS_BETWEEN_LINES
            console.print(f"{bars[0].title}: {bars[0].share:.0%}, {bars[0].detail}")
            for bar in bars[1:]:
                if bar.scores:
                    console.print(f"{bar.title}, {bar.detail}. Latest {bar.scores}")


def train_here(workspace: Workspace, request: Request, options: LaunchOptions) -> None:
    """Train on this machine. Return only if every run is final, apart from a screen's failed candidates."""
    with Monitor(workspace) as monitor:
        summary = api.train(request, options=options, observer=monitor, workspace=workspace.root)
    console.print(f"{counted(len(summary.runs), 'run')}: {tally(summary.runs)}.", style="bold")
    # A screen goes on without a candidate that fails.
    needed = [
        run for run in summary.runs if request.purpose != "screen" or run.spec.model.name == request.study.baseline
    ]
    has_failures = any(run.state == "failed" for run in needed)
    if summary.was_stopped:
        console.print(f"Stopped{'' if summary.signal else ' at the time limit'}. Run the same command to continue.")
        raise typer.Exit(128 + summary.signal if summary.signal else int(has_failures))
    if has_failures:
        console.print("Run the same command to try the failed runs again.")
        raise typer.Exit(1)


def dry_run(workspace: Workspace, request: Request, options: LaunchOptions) -> None:
    """List the runs, and estimate their time and disk."""
    with Monitor(workspace, request, lists_runs=True) as monitor:
        estimate = api.estimate(request, options=options, observer=monitor, workspace=workspace.root)
    from rsrepro.reports.power import what_it_can_find

    for sentence in what_it_can_find(workspace, monitor.request):
        console.print(sentence)
    if not estimate:
        return
    if request.purpose == "screen":
        console.print(f"This is the next round. The whole screen has {_screen_size(request)}.")
    if estimate.seconds is None:
        console.print("Time: no step could be timed.")
    else:
        console.print(
            f"Time: about {duration(estimate.seconds)} with {counted(estimate.jobs, 'job')} at once, "
            f"estimated from {counted(estimate.timed_steps, 'timed step')}."
        )
    console.print(
        f"Disk: about {size(estimate.kept_bytes)} of weights and detections, and {size(estimate.checkpoint_bytes)} "
        f"of checkpoints meanwhile. The cache of decoded images holds {size(estimate.cache_bytes)}."
    )


def on_slurm(
    workspace: Workspace, request: Request, options: LaunchOptions, slurm: SlurmOptions, *, dry_run: bool
) -> None:
    """Submit the runs to Slurm, or only list them."""
    with Monitor(workspace, lists_runs=dry_run) as monitor:
        submitted = api.submit(
            request,
            slurm,
            options=options,
            observer=monitor,
            node_observer=Monitor,
            dry_run=dry_run,
            workspace=workspace.root,
        )
    if dry_run:
        console.print("For an estimate of the time, run --dry-run on one of its nodes, without --slurm.")
        return
    if not submitted:
        console.print("There is nothing to submit.")
        return
    if submitted.runs_by_job:
        runs = counted(sum(map(len, submitted.runs_by_job.values())), "run")
        console.print(f"Submitted {runs} as job {submitted.array_id}, one task per cohort.")
    console.print(f"Job {submitted.measuring_job} then measures sizes and speeds. Logs are in {workspace.slurm}")
    suggest("Follow them with", "status", workspace)


def suggest(purpose: str, command: str, workspace: Workspace) -> None:
    """Print the next command to type, with this workspace if it is not the usual one."""
    usual = default_workspace().expanduser().resolve()
    elsewhere = [] if workspace.root == usual else ["--workspace", str(workspace.root)]
    console.print(f"{purpose}: {shlex.join(['rsrepro', command, *elsewhere])}")


def _screen_size(request: Request) -> str:
    candidates = len(request.tables[0].rows) - 1
    alike = {str(number): dict.fromkeys(request.seeds, 0.0) for number in range(candidates)}
    runs = sum(map(len, seeds_earned(alike, request.seeds).values())) + len(request.seeds)
    return f"{counted(runs * len(request.splits), 'run')}, with the baseline's"


def _list_runs(request: Request, runs: Sequence[RunStatus]) -> None:
    console.print("\nRecipe: " + " ".join(f"{key}={value}" for key, value in request.recipe))
    by_split = defaultdict(list)
    for run in runs:
        by_split[request.split_of(run.spec)].append(run)
    for split, on_split in by_split.items():
        schedule = schedule_of(request.recipe, split)
        console.print(
            f"\n{split.name}: {schedule.train_images:,} training images, "
            f"{counted(schedule.total_steps, 'step')} a run, {schedule.warmup_steps:,} of warm-up. The optimizer "
            f"updates every {counted(schedule.accumulation, 'step')}, with weight decay {schedule.weight_decay:.4g}."
        )
        for run in on_split:
            own = "".join(f" {key}={value}" for key, value in differences(run.spec.recipe, request.recipe).items())
            console.print(f"  {run.spec.id}  seed {run.spec.seed}  {run.state:9}{run.spec.model.name}{own}")
    console.print()
