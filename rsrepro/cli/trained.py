"""Define the commands that use a finished run: `import`, `predict`, `eval` and `trust`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.table import Table

from rsrepro import api
from rsrepro.cli.common import ProtocolName, WorkspaceOption, console, error_console, progress_bar
from rsrepro.errors import UserError
from rsrepro.workspace import DEFAULT_WORKSPACE, Workspace

if TYPE_CHECKING:
    from rsrepro.evaluation.evaluate import Evaluation
    from rsrepro.evaluation.importing import ImportedStudy


SplitOption = Annotated[
    str | None, typer.Option("--dataset", metavar="SPLIT", help="The split that the run was trained on.")
]
SeedOption = Annotated[int | None, typer.Option("--seed", metavar="N", help="The run's seed. Default: the lowest.")]
DeviceOption = Annotated[
    str | None, typer.Option("--device", metavar="D", help="cpu or cuda:N. Default: a GPU, if any.")
]
CheckpointOption = Annotated[
    ProtocolName, typer.Option("--protocol", help="paper: the best epoch's weights. strict: the last epoch's.")
]
ForkOption = Annotated[
    Path | None, typer.Option(metavar="PATH", help="The fork of Ultralytics that trained it. Its code is run.")
]


def import_runs(
    folders: Annotated[
        list[Path], typer.Argument(metavar="RUN_FOLDER...", help="Ultralytics' folders, such as runs/detect/*.")
    ],
    dataset: Annotated[
        str | None, typer.Option(metavar="SPLIT", help="The split to score on. Default: the runs' own lists.")
    ] = None,
    fork: ForkOption = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="The study's name.")] = None,
    device: DeviceOption = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Make a study of runs that Ultralytics has trained, with no training."""
    from rsrepro.cli.display import suggest

    with progress_bar() as on_progress:
        done = api.import_runs(
            folders, dataset=dataset, fork=fork, name=name, device=device, workspace=workspace, on_progress=on_progress
        )
    for folder, reason in done.skipped.items():
        console.print(f"Skipped {folder.name}. {reason}", style="yellow")
    if not done.studies:
        raise UserError("No run could be imported.")
    for study in done.studies:
        _print_imported(study)
    suggest("See the tables with", "report", Workspace.open(workspace))


def _print_imported(study: "ImportedStudy") -> None:
    from rsrepro.catalog.imported import why_not_paired

    console.print(f"Scored on {study.split}:", style="bold")
    baseline = study.rows[0]
    for row in study.rows:
        origin, role = row.members[0].origin, " (the baseline)" if row is baseline else ""
        runs = ", ".join(f"{member.origin.folder} (seed {member.spec.seed})" for member in row.members)
        console.print(f"  {row.label}{role}: {runs}")
        if reason := why_not_paired(origin, baseline.members[0].origin):
            console.print(f"    Not compared, since {reason}.", style="yellow")
        elif not {member.spec.seed for member in row.members} & {member.spec.seed for member in baseline.members}:
            console.print("    Not compared, since it shares no seed with the baseline.", style="yellow")
        if origin.seen_images is None:
            console.print("    Its training images were not found, so an overlap cannot be ruled out.", style="yellow")
        elif origin.seen_images:
            console.print(f"    It was trained on {origin.seen_images:,} of the scored images.", style="yellow")
    console.print(f"To change the baseline, labels or rows, edit {study.path}")


def predict(
    run: Annotated[str, typer.Argument(help="A finished run: its model's name, or its id.")],
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: a new folder in the workspace's predictions/.")
    ] = None,
    dataset: SplitOption = None,
    seed: SeedOption = None,
    protocol: CheckpointOption = ProtocolName.PAPER,
    confidence: Annotated[float, typer.Option("--conf", metavar="C", help="The least confidence to keep.")] = 0.25,
    tile: Annotated[
        int | None,
        typer.Option(metavar="PX", help="Cut larger images into tiles; 0 never does. Default: as in training."),
    ] = None,
    device: DeviceOption = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Detect objects with a finished run, and write annotated images and COCO JSON."""
    with progress_bar() as on_progress:
        made = api.predict(
            run,
            images,
            output,
            dataset=dataset,
            seed=seed,
            protocol=protocol.value,
            confidence=confidence,
            tile_px=tile,
            device=device,
            workspace=workspace,
            on_progress=on_progress,
        )
    console.print(f"Run {made.run}")
    console.print(f"Images: {len(made.pictures):,} ({made.tiled_images:,} tiled). Objects: {made.objects:,}.")
    console.print(f"Pictures and {made.coco.name} are in {made.coco.parent}")
    if made.dota:
        console.print(f"DOTA's Task 1 files, with the boxes of every confidence, are in {made.dota[0].parent}")
    if made.unreadable:
        raise UserError("\n".join(["These files were left out:", *made.unreadable]))


def evaluate(
    target: Annotated[
        str,
        typer.Argument(
            metavar="RUN|WEIGHTS.pt|DETECTIONS.json",
            help="A finished run, a checkpoint of Ultralytics', or a file in COCO's results format.",
        ),
    ],
    dataset: Annotated[str, typer.Option(metavar="SPLIT", help="The split to score on.")],
    subset: Annotated[Literal["val", "test"], typer.Option(help="Which of the split's images to score.")] = "val",
    protocol: Annotated[
        ProtocolName,
        typer.Option(help="strict: COCO's AP, and a run's last epoch. paper: Ultralytics 8.2's AP, and its best."),
    ] = ProtocolName.STRICT,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON, in fractions.")] = False,
    seed: SeedOption = None,
    device: DeviceOption = None,
    fork: ForkOption = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Score a run or a .pt file on any split with the same classes, or score a file of detections."""
    with progress_bar() as on_progress:
        result = api.evaluate(
            target,
            dataset,
            subset=subset,
            protocol=protocol.value,
            seed=seed,
            device=device,
            fork=fork,
            workspace=workspace,
            on_progress=on_progress,
        )
    if as_json:
        console.print(json.dumps(result.as_json(), indent=1))
    else:
        _print_scores(result)
    for note in result.notes:
        (error_console if as_json else console).print(f"Note: {note}", style="yellow")


def _print_scores(result: "Evaluation") -> None:
    split = result.split
    images = getattr(split, f"{result.subset}_images")
    console.print(result.source)
    unit = "tiles" if split.tiling else "images"
    console.print(f"Scored under `{result.protocol}` on the {images:,} {result.subset} {unit} of {split.name}, in %.")
    table = Table("Class", box=None, pad_edge=False)
    for title in ("Precision", "Recall", "mAP50", "mAP50:95"):
        table.add_column(title, justify="right", no_wrap=True)
    totals = [("All", result.scores)]
    if result.whole_scene_scores:
        totals.append(("All, on source images", result.whole_scene_scores))
    for number, (name, row) in enumerate([*totals, *zip(split.classes, result.scores.per_class, strict=True)]):
        values = (row.precision, row.recall, row.map50, row.map50_95) if row else ()
        cells = [f"{100 * value:.1f}" for value in values] or ["–"] * 4
        table.add_row(name, *cells, style="bold" if number < len(totals) else None)
    console.print(table)


def trust(
    run: Annotated[str, typer.Argument(help="A finished run: its model's name, or its id.")],
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Allow a run's code, which came from another machine, to be executed. Read it first."""
    folder = api.trust(run, workspace=workspace)
    console.print(
        f"The code in {folder} may now be executed, in every run that holds it."
        if folder
        else "This run holds no code of its own."
    )
