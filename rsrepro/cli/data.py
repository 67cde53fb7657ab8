"""Define `rsrepro split` and `rsrepro export`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rsrepro import api
from rsrepro.cli.common import ProtocolName, WorkspaceOption, console, progress_bar
from rsrepro.cli.runs import print_merged
from rsrepro.cli.trained import CheckpointOption, SeedOption, SplitOption
from rsrepro.errors import UserError
from rsrepro.utils import SPLIT_RATIO, SPLIT_SEED, counted, indented, listed
from rsrepro.workspace import DEFAULT_WORKSPACE, Workspace

if TYPE_CHECKING:
    from rich.table import Table

    from rsrepro.splits.info import SplitInfo
    from rsrepro.splits.make import MadeSplit


_PLACES_SHOWN = 6
_DEFAULT_RATIO = ":".join(map(str, SPLIT_RATIO))


def split(
    dataset: Annotated[
        str, typer.Argument(help="dior, nwpu, dota, hrsc, rsod, ssdd, visdrone, dronevehicle, or a name of your own.")
    ],
    source: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="A folder, zip or tar archive, YOLO YAML, classes.txt, COCO JSON or CVAT XML. "
            "By default it is looked for under $RSREPRO_DATA, else ./datasets.",
        ),
    ] = None,
    ratio: Annotated[
        str, typer.Option(metavar="A:B[:C]", help="Training to validation, and to test if you want a test set.")
    ] = _DEFAULT_RATIO,
    seed: Annotated[int, typer.Option(help="Chooses among the balanced splits.")] = SPLIT_SEED,
    folds: Annotated[
        int, typer.Option(metavar="K", help="Make K folds, such as 3. A run validates on the fold of its seed.")
    ] = 1,
    official: Annotated[bool, typer.Option("--official", help="Keep the dataset's own lists.")] = False,
    lists: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep the train.txt, val.txt and any test.txt in this folder.")
    ] = None,
    per_image: Annotated[
        bool,
        typer.Option("--per-image", help="Divide images one by one, as the papers do, although some overlap."),
    ] = False,
    groups: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Your own groups to keep together, such as flights: IMAGE,GROUP on each line."
        ),
    ] = None,
    independent: Annotated[
        bool,
        typer.Option(
            "--independent",
            help="State that each image, or each of your groups, is a sample of its own, as on a fixture.",
        ),
    ] = False,
    oriented: Annotated[bool, typer.Option("--oriented", help="Keep rotated boxes, to train and score with.")] = False,
    bands: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="The three bands of TIFFs to use, counting from 1.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What --dataset will call this split.")] = None,
    download: Annotated[bool, typer.Option("--download", help="Fetch the dataset first (nwpu only).")] = False,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Check a dataset and split it, with every class in the same ratio and overlapping images in one subset."""
    from rsrepro.datasets.known import KNOWN

    terms = _numbers(ratio, "[:/：]", (2, 3), "--ratio takes two or three whole numbers, as in 7:3 or 8:1:1.")
    chosen = None if bands is None else _numbers(bands, "[,，]", (3,), "--bands takes three numbers, as in 3,2,1.")
    known = KNOWN.get(dataset.lower())
    if download and not source and known and known.mirror:
        console.print(f"{known.title} is by {known.credit}.\nTerms: {known.terms}.\nMirror: {known.mirror.url}")
    with progress_bar() as on_progress:
        made = api.split(
            dataset,
            source,
            ratio=terms,
            seed=seed,
            folds=folds,
            official=official,
            lists=lists,
            per_image=per_image,
            groups=groups,
            independent=independent,
            oriented=oriented,
            bands=chosen,
            name=name,
            download=download,
            workspace=workspace,
            on_progress=on_progress,
        )
    _print_split(made, Workspace.open(workspace))


def _sizes_in_words(info: "SplitInfo") -> str:
    """Write the subsets' sizes, as in "640 training, 80 validation and 80 test"."""
    from rsrepro.splits.info import SUBSET_WORDS

    if info.folds:
        test = f"{info.test_images:,} test images, and " if info.test_images else ""
        return f"{test}{info.fold_count} folds of {listed(f'{fold.val_images:,}' for fold in info.folds)}"
    return listed(f"{size:,} {SUBSET_WORDS[name]}" for name, size in info.sizes.items())


def _numbers(text: str, separator: str, counts: tuple[int, ...], usage: str) -> tuple[int, ...]:
    words = re.split(separator, text)
    if len(words) not in counts or not all(re.fullmatch(r"\s*\d{1,9}\s*", word) for word in words):
        raise UserError(f"{usage} Got {text!r}.")
    return tuple(map(int, words))


def _print_split(made: "MadeSplit", workspace: Workspace) -> None:
    from rsrepro.splits.store import BOXES_FILE, NOTES_FILE, PAIRS_FILE

    info, dataset = made.info, made.dataset
    console.print(f"Read {len(dataset.samples):,} images with {dataset.format} labels from {dataset.root}")
    console.print(_balance_table(made), soft_wrap=False)
    for what, places in dataset.notes.items():
        console.print(f"{what}: {len(places):,}")
        for place in places if len(places) <= _PLACES_SHOWN else [*places[:3], "... the rest are in notes.txt"]:
            console.print(f"  {place}", style="dim")
    for remark in made.remarks:
        console.print(remark)
    for warning in made.warnings:
        console.print(f"Warning: {warning}", style="yellow")
    if made.replaced:
        console.print(f"The name {info.name} stood for the split {made.replaced.id}. Its runs are kept apart.")
    unit = "tiles (assumed: {} px, overlap {})".format(*info.tiling) if info.tiling else "images"
    marks = "".join(f", {mark}" for mark in ("oriented", "partial", "synthetic") if getattr(info, mark))
    console.print(f"Split {info.name} ({info.id}{marks}): {_sizes_in_words(info)} {unit}", style="bold")
    console.print(f"Saved in {workspace.splits / info.name}")
    if info.overlap and info.overlap.pairs:
        console.print(f"There, {PAIRS_FILE} shows pairs of overlapping images, and {NOTES_FILE} lists them.")
    console.print(
        f"Before you train, check that the boxes lie on their objects: {workspace.splits / info.name / BOXES_FILE}"
    )


def _balance_table(made: "MadeSplit") -> "Table":
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("Class", overflow="fold")
    info = made.info
    names = [f"fold {fold.fold}" for fold in info.folds] or ["train", "val"]
    names += ["test"] * bool(info.test_images) + ["train %"] * (not info.folds)
    for what in ("Objects", "Source\nimages" if info.tiling else "Images"):
        for heading in (f"{what}\n{names[0]}", *names[1:]):
            table.add_column(heading, justify="right", no_wrap=True)
    for row in (*made.balance, made.total):
        if row is made.total:
            table.add_section()
        cells = []
        for counts in (row.objects, row.images):
            cells += [f"{count:,}" for count in counts]
            if not info.folds:
                cells.append(f"{100 * counts[0] / sum(counts):.1f}" if any(counts) else "-")
        table.add_row(Text(row.name), *cells)
    return table


def export(
    output: Annotated[Path | None, typer.Argument(help="Default: under exports/ in the workspace.")] = None,
    study: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="One study for a reviewer: its code, results, tables and a README."),
    ] = None,
    with_weights: Annotated[bool, typer.Option("--with-weights", help="Add the study's weights.")] = False,
    no_detections: Annotated[
        bool, typer.Option("--no-detections", help="Leave out the study's detections, which only eval needs.")
    ] = False,
    results_only: Annotated[
        bool, typer.Option("--results-only", help="Only the results, with no code, of --study or else of all studies.")
    ] = False,
    yolo: Annotated[str | None, typer.Option(metavar="SPLIT", help="A split as a YOLO dataset.")] = None,
    coco: Annotated[str | None, typer.Option(metavar="SPLIT", help="A split as COCO JSON, with its images.")] = None,
    onnx: Annotated[
        str | None, typer.Option(metavar="RUN", help="A finished run: its model's name, or its id.")
    ] = None,
    pt: Annotated[
        str | None, typer.Option(metavar="RUN", help="A finished run, as a checkpoint for Ultralytics.")
    ] = None,
    dataset: SplitOption = None,
    seed: SeedOption = None,
    protocol: CheckpointOption = ProtocolName.PAPER,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Write a study for a reviewer, a split, or a model to deploy."""
    from rsrepro.splits.info import find_fold

    if sum(map(bool, (results_only or study, yolo, coco, onnx, pt))) != 1:
        raise UserError("Say what to export with one of --study, --results-only, --yolo, --coco, --onnx and --pt.")
    if not (onnx or pt) and (dataset is not None or seed is not None or protocol != ProtocolName.PAPER):
        raise UserError(
            "--dataset, --seed and --protocol choose the run for --onnx and --pt, and apply to nothing else."
        )
    if (with_weights or no_detections) and (results_only or not study):
        raise UserError("--with-weights and --no-detections go with --study, and not with --results-only.")
    opened = Workspace.open(workspace)
    if run := onnx or pt:
        write = api.export_onnx if onnx else api.export_pt
        made = write(run, output, dataset=dataset, seed=seed, protocol=protocol.value, workspace=workspace)
        errors = f"{made.box_error_px:.1g} px and {made.score_error:.1g} in score"
        console.print(f"Wrote {made.path}, from run {made.description}")
        console.print(f"It differs from `rsrepro predict` by at most {errors}.")
        for note in made.notes:
            console.print(f"Note: {note}", style="yellow")
    elif name := yolo or coco:
        layout: Literal["yolo", "coco"] = "yolo" if yolo else "coco"
        with progress_bar() as on_progress:
            written = api.export_split(name, layout, output, workspace=workspace, on_progress=on_progress)
        console.print(f"Wrote {written}: {_sizes_in_words(find_fold(opened, name))} images.")
    elif study and not results_only:
        with progress_bar() as on_progress:
            package = api.export_study(
                study,
                output,
                with_weights=with_weights,
                with_detections=not no_detections,
                workspace=workspace,
                on_progress=on_progress,
            )
        lines = [f"{path}: {what}" for path, what in package.code.items()]
        console.print(f"Wrote {package.folder}, with {counted(package.runs, 'run')} and a README.")
        console.print(
            f"Of your own files, it discloses:{indented(lines, len(lines))}" if lines else "It holds no code."
        )
        for warning in package.warnings:
            console.print(f"Warning: {warning}", style="yellow")
    else:
        folder = output.expanduser() if output else opened.exports / "results"
        with progress_bar() as on_progress:
            merged = api.export_results(folder, study=study, workspace=workspace, on_progress=on_progress)
        print_merged(merged)
        if len(merged.studies) > 1:
            names = listed(merged.studies)
            console.print(f"It shows the names and scores of every study: {names}. --study takes one.", style="yellow")
        console.print(f"Wrote the workspace {folder}, from which rsrepro report rebuilds every table.")
