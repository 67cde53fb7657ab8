"""Define the commands that keep a workspace tidy: `runs`, `forget` and `clean`."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rsrepro import api
from rsrepro.cli.common import WorkspaceOption, console, size
from rsrepro.errors import UserError
from rsrepro.utils import counted, indented
from rsrepro.workspace import DEFAULT_WORKSPACE

if TYPE_CHECKING:
    from rsrepro.runs.clean import Cleaning
    from rsrepro.runs.listing import ListedRun

_HEADINGS = "Id", "Model", "Study", "Split", "Seed", "mAP50", "mAP50:95", "Date", "Size"
_TO_THE_RIGHT = {"Seed", "mAP50", "mAP50:95", "Size"}


class Order(StrEnum):
    DATE = "date"
    SCORE = "score"
    SIZE = "size"
    MODEL = "model"
    STUDY = "study"
    SPLIT = "split"
    SEED = "seed"


def runs(
    study: Annotated[str | None, typer.Option(metavar="STUDY", help="Only this study's, by its name or file.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model's. * stands for any text.")] = None,
    dataset: Annotated[str | None, typer.Option(metavar="SPLIT", help="Only those on this split.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Only those with this seed.")] = None,
    sort: Annotated[Order, typer.Option(help="The newest, best or largest comes first.")] = Order.DATE,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with unrounded fractions.")] = False,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """List the runs with their scores, dates and sizes."""
    found = api.runs(study=study, model=model, dataset=dataset, seed=seed, sort=sort.value, workspace=workspace)
    if as_json:
        print(json.dumps([run._asdict() | {"date": run.date.isoformat(timespec="seconds")} for run in found], indent=1))
        return
    if found:
        print("\n".join(_table(found)))  # Rich would take a second for a few thousand lines.
    protocols = " or ".join(sorted({run.protocol for run in found if run.state == "done"}))
    scores = f" Scores are on the validation images, under the {protocols} protocol." if protocols else ""
    print(f"{counted(len(found), 'run')}, {size(sum(run.bytes for run in found))}.{scores}")


def _table(found: "list[ListedRun]") -> list[str]:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for run in found:
        scores = [f"{100 * score:.1f}" for score in (run.map50, run.map50_95) if score is not None] or [run.state, ""]
        names = run.id, run.model, ", ".join(run.studies) or "-", run.split, "?" if run.seed is None else str(run.seed)
        rows.append((*names, *scores, run.date.isoformat(" ")[:16], f"{run.bytes / 1e6:.1f} MB"))
    widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    form = "  ".join(
        f"{{:{'>' if name in _TO_THE_RIGHT else '<'}{width}}}" for name, width in zip(_HEADINGS, widths, strict=True)
    )
    return [form.format(*row) for row in rows]


def forget(
    study: Annotated[str, typer.Argument(help="Its name or its file.")], workspace: WorkspaceOption = DEFAULT_WORKSPACE
) -> None:
    """Drop a study from status and report."""
    console.print(
        f"Forgot {api.forget(study, workspace=workspace)}. The next report leaves it out, and what it tried still "
        "counts when answers are corrected.\n"
        "Its runs stay until `rsrepro clean --runs`, and training it again finds them."
    )


def clean(
    unused: Annotated[bool, typer.Option("--runs", help="Also remove the runs that no study uses.")] = False,
    weights: Annotated[
        bool, typer.Option("--weights", help="Also remove finished runs' weights. Scores stay.")
    ] = False,
    study: Annotated[str | None, typer.Option(metavar="STUDY", help="Remove only this study's weights.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask before removing runs or weights.")] = False,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Free caches, and what killed commands left behind."""

    def confirm(cleaning: "Cleaning") -> bool:
        _print_cleaning(cleaning, {run.id: run for run in api.runs(workspace=workspace)})
        if dry_run or yes or not (cleaning.runs or cleaning.weights or cleaning.inputs):
            return not dry_run
        if not sys.stdin.isatty():
            raise UserError(
                "Nothing was removed. Runs and weights come back only by training, so add --yes to confirm."
            )
        return typer.confirm("Runs and weights come back only by training. Remove them?")

    removed = api.clean(runs=unused, weights=weights, study=study, confirm=confirm, workspace=workspace)
    if removed.is_busy:
        console.print("Another command or a Python session is using the workspace. Clean it when that has ended.")
    console.print(f"Freed {size(sum(removed.paths.values()))}." if removed.paths else "Nothing was removed.")


def _print_cleaning(cleaning: "Cleaning", by_id: "dict[str, ListedRun]") -> None:
    with_weights = sorted({path.parent.name for path in cleaning.weights})
    kinds: tuple[tuple[str, dict[Path, int], list[str]], ...] = (
        ("Caches", cleaning.cache, []),
        ("Left by killed commands", cleaning.leftovers, []),
        ("Runs that no study uses", cleaning.runs, [path.name for path in cleaning.runs]),
        ("Pretrained weights, forks and files that nothing uses", cleaning.inputs, []),
        ("Weights, which predict, export and heat maps need", cleaning.weights, with_weights),
    )
    for what, sizes, run_ids in kinds:
        if sizes:
            shown = [by_id[run_id] for run_id in run_ids if run_id in by_id]
            lines = _table(shown) if shown else []
            console.print(f"{what}: {size(sum(sizes.values()))}{indented(lines, len(lines))}")
