"""`rsrepro split`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rsrepro.cli.common import DEFAULT_WORKSPACE, WorkspaceOption, console, progress_bar
from rsrepro.conventions import SPLIT_RATIO, SPLIT_SEED
from rsrepro.errors import UserError
from rsrepro.workspace import Workspace

if TYPE_CHECKING:
    from rich.table import Table

    from rsrepro.splits.make import MadeSplit

_PLACES_SHOWN = 6
_DEFAULT_RATIO = ":".join(map(str, SPLIT_RATIO))


def split(
    dataset: Annotated[str, typer.Argument(help="dior, nwpu, dota, hrsc, rsod, or a name for your own dataset.")],
    source: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="A folder, zip or tar archive, YOLO YAML or COCO JSON. By default it is looked for under "
            "$RSREPRO_DATA, else ./datasets.",
        ),
    ] = None,
    ratio: Annotated[str, typer.Option(metavar="A:B", help="Training to validation.")] = _DEFAULT_RATIO,
    seed: Annotated[int, typer.Option(help="Chooses among the balanced splits.")] = SPLIT_SEED,
    official: Annotated[bool, typer.Option("--official", help="Keep the dataset's own lists.")] = False,
    name: Annotated[str | None, typer.Option(help="What --dataset will call this split.")] = None,
    download: Annotated[bool, typer.Option("--download", help="Fetch the dataset first (nwpu only).")] = False,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Check a dataset and split it so that every class is divided in the same ratio."""
    from rsrepro.datasets.known import KNOWN
    from rsrepro.splits.make import make_split

    terms = re.fullmatch(r"\s*(\d{1,9})\s*[:/：]\s*(\d{1,9})\s*", ratio)
    if not terms:
        raise UserError(f"--ratio takes two whole numbers, training to validation, as in 7:3. Got {ratio!r}.")
    known = KNOWN.get(dataset.lower())
    if download and not source and known and known.mirror:
        console.print(f"{known.title} is by {known.credit}.\nTerms: {known.terms}.\nMirror: {known.mirror.url}")
    opened = Workspace.open(workspace, create=True)
    with progress_bar() as on_progress:
        made = make_split(
            opened,
            dataset,
            source,
            ratio=(int(terms[1]), int(terms[2])),
            seed=seed,
            official=official,
            name=name,
            download=download,
            on_progress=on_progress,
        )
    _print_split(made, opened)


def _print_split(made: "MadeSplit", workspace: Workspace) -> None:
    info, dataset = made.split.info, made.dataset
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
    marks = "".join(mark for mark, holds in ((", partial", info.partial), (", synthetic", info.synthetic)) if holds)
    console.print(
        f"Split {info.name} ({info.id}{marks}): "
        f"{info.train_images:,} training and {info.val_images:,} validation {unit}",
        style="bold",
    )
    console.print(f"Saved in {workspace.splits / info.name}")


def _balance_table(made: "MadeSplit") -> "Table":
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("Class", overflow="fold")
    for what in ("Objects", "Scenes" if made.split.info.tiling else "Images"):
        for heading in (f"{what}\ntrain", "val", "train %"):
            table.add_column(heading, justify="right", no_wrap=True)
    for row in (*made.balance, made.total):
        if row is made.total:
            table.add_section()
        cells = []
        for train, val in ((row.train_objects, row.val_objects), (row.train_images, row.val_images)):
            cells += [f"{train:,}", f"{val:,}", f"{100 * train / (train + val):.1f}" if train + val else "-"]
        table.add_row(Text(row.name), *cells)
    return table
