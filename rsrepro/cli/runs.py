"""Define the commands that look after runs and the machine: `status`, `merge` and `doctor`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rsrepro import api
from rsrepro.cli.common import (
    DevicesOption,
    WorkspaceOption,
    console,
    progress_bar,
    request_title,
    run_line,
    tally,
)
from rsrepro.errors import UserError
from rsrepro.utils import counted, indented
from rsrepro.workspace import DEFAULT_WORKSPACE, Workspace

if TYPE_CHECKING:
    from rsrepro.runs.merge import Merged, MergeStatus
    from rsrepro.studies.request import Request


MOST_LINES = 24  # For each request.
MOST_DIFFERENCES = 4  # Between requests of one title.
MOST_LISTED = 10  # Under each sentence about a merge.
_URGENCY = ("failed", "damaged", "diverged", "running", "pending")

# What to say of each status, and whether to name the runs.
_SENTENCES: dict["MergeStatus", tuple[str, bool]] = {
    "added": ("Added {}.", False),
    "checkpoint added": ("Added the checkpoints of {}, which the training command will continue.", False),
    "mended": ("Repaired the damaged local files of {}:", True),
    "replaced": ("Replaced the damaged local copy of {} with one trained separately, whose scores may differ:", True),
    "same": ("Kept the local copy of {} that both have, with the same result.", False),
    "different": ("Kept the local copy of {} that both have, trained separately:", True),
    "running": ("Left out {} now in training here:", True),
    "unfinished": ("Left out {} not yet finished, and no further on than here.", False),
}


def status(
    every_run: Annotated[bool, typer.Option("--all", help="List every run, with its id.")] = False,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Show which runs are done, running, pending and failed."""
    opened = Workspace.open(workspace)
    standing = api.status(workspace=workspace)
    if not standing:
        console.print(f"Nothing has been asked for in {opened.root} yet. Start with rsrepro split, then ablate.")
    titles = _distinct_titles([request for request, _ in standing])
    for title, (request, runs) in zip(titles, standing, strict=True):
        console.print(title, style="bold")
        console.print(f"  {counted(len(runs), 'run')}: {tally(runs, always=('done', 'running', 'pending', 'failed'))}")
        if every_run:
            console.print("\n".join(f"  {run.spec.id}  {run_line(request, run)}" for run in runs))
            continue
        notable = [run for run in runs if run.state != "done" and (run.state != "pending" or run.progress)]
        for run in sorted(notable, key=lambda run: _URGENCY.index(run.state))[:MOST_LINES]:
            console.print(f"  {run_line(request, run)}")
        if len(notable) > MOST_LINES:
            console.print(f"  ... and {len(notable) - MOST_LINES} more, which --all lists.")
    if opened.slurm.exists():
        _print_slurm_jobs(opened)


def _distinct_titles(requests: Sequence["Request"]) -> list[str]:
    """Title each request. Those that would look alike also say how they differ, or failing that give their ids."""
    titles = [request_title(request) for request in requests]
    for alike in _groups(titles):
        facts = [_facts(requests[index]) for index in alike]
        for index, own in zip(alike, facts, strict=True):
            if differences := [fact for fact in own if not all(fact in other for other in facts)]:
                more = ["..."] if len(differences) > MOST_DIFFERENCES else []
                titles[index] += f" ({', '.join(differences[:MOST_DIFFERENCES] + more)})"
    for alike in _groups(titles):
        for index in alike:
            titles[index] += f", request {requests[index].id}"
    return titles


def _groups(titles: Sequence[str]) -> list[list[int]]:
    """Group the positions of titles that occur more than once."""
    positions = defaultdict(list)
    for index, title in enumerate(titles):
        positions[title].append(index)
    return [alike for alike in positions.values() if len(alike) > 1]


def _facts(request: "Request") -> list[str]:
    """List what may differ under one title, with the likeliest cause first."""
    from rsrepro.records import digest

    facts = [f"{key}={value}" for key, value in request.recipe]
    facts += [f"table {number}" for number in request.table_numbers]
    facts += [f"from {request.paper}", f"seeds {' '.join(map(str, request.seeds))}"]
    facts += [f"split {split.name} version {split.id[:6]}" for split in request.splits.values()]
    for dataset in request.splits:
        for model in request.models(dataset):
            spec = request.run_spec(model, dataset, request.seeds[0])
            own_recipe = {key: value for key, value in spec.recipe if value != getattr(request.recipe, key)}
            facts.append(f"{model} version {digest([spec.model.identity(), own_recipe])[:6]}")
    return list(dict.fromkeys(facts))


def _print_slurm_jobs(workspace: Workspace) -> None:
    try:
        jobs = api.queued_jobs(workspace=workspace.root)
    except UserError as error:
        console.print(str(error))
        return
    console.print(f"Slurm: {counted(len(jobs), 'job')} in the queue. Logs are in {workspace.slurm}", style="bold")
    for job in jobs:
        work = counted(len(job.run_ids), "run") if job.run_ids else "measures sizes and speeds"
        console.print(f"  {job.id:12} {job.state.lower():10} {job.place:16} {work}")


def merge(
    other: Annotated[Path, typer.Argument(metavar="OTHER_WORKSPACE", help="It is only read.")],
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Bring in runs that were trained elsewhere."""
    target = Workspace.open(workspace)
    with progress_bar() as on_progress:
        print_merged(api.merge(other, workspace=workspace, on_progress=on_progress))
    if target.is_results_only:
        console.print(f"Weights and images were not copied. For those too, delete {target.results_only_mark} first.")


def print_merged(merged: "Merged") -> None:
    """Say what a merge did with the runs, and what it left out."""
    for status, (sentence, names_runs) in _SENTENCES.items():
        specs = merged.runs.get(status, [])
        names = [f"{spec.id}  {spec.model.name}, seed {spec.seed}" for spec in specs] if names_runs else []
        if specs or status == "added":
            console.print(sentence.format(counted(len(specs), "run")) + indented(names, MOST_LISTED))
    for note in merged.notes:
        console.print(note, style="yellow")
    if merged.damage:
        heading = "Left out what is damaged there. If it was copied in part, copy it again and merge again:"
        console.print(heading + indented(merged.damage, MOST_LISTED))


def doctor(
    devices: DevicesOption = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Check that this machine can train, and say what to fix."""
    faults = 0
    for topic, text, must_mend in api.doctor(devices=devices or (), workspace=workspace):
        faults += must_mend
        console.print(f"{topic:11}{'FIX: ' if must_mend else ''}{text}", style="red" if must_mend else None)
    console.print(f"{counted(faults, 'thing')} to fix." if faults else "Nothing to fix.", style="bold")
    raise typer.Exit(int(faults > 0))
