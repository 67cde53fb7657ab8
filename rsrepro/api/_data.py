"""Split a dataset, and write a split for other tools."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rsrepro.api._arguments import AnyPath, as_path, open_workspace
from rsrepro.utils import SPLIT_RATIO, SPLIT_SEED, OnProgress, silent

if TYPE_CHECKING:
    from rsrepro.splits.make import MadeSplit


def split(
    dataset: str,
    source: AnyPath | None = None,
    *,
    ratio: Sequence[int] = SPLIT_RATIO,
    seed: int = SPLIT_SEED,
    folds: int = 1,
    official: bool = False,
    lists: AnyPath | None = None,
    per_image: bool = False,
    groups: AnyPath | None = None,
    independent: bool = False,
    oriented: bool = False,
    bands: Sequence[int] | None = None,
    name: str | None = None,
    download: bool = False,
    workspace: AnyPath | None = None,
    on_progress: OnProgress = silent,
) -> MadeSplit:
    """Check a dataset and split it, with every class in the same ratio and overlapping images in one subset.

    If the workspace has this split already, it is kept, and only learns where the dataset is now.

    Args:
        dataset: The name of a known dataset, such as nwpu, or a name for your own.
        source: Its folder, archive or label file. By default it is looked for under $RSREPRO_DATA or ./datasets.
        ratio: Training to validation, such as (7, 3), or with a test subset, such as (8, 1, 1).
        seed: Chooses among the balanced splits.
        folds: Divide all but any test subset into this many folds. A run validates on the fold `seed % folds`.
        official: Keep the dataset's own lists.
        lists: A folder whose train.txt, val.txt and any test.txt to keep.
        per_image: Divide the images one by one, as the papers do, although some overlap.
        groups: A table of two columns: an image, and its flight, city or patient. Each such group stays together.
        independent: State that each image, or each of your groups, is a sample of its own, whatever its pixels show.
        oriented: Keep rotated boxes.
        bands: The three bands of TIFFs to use, counting from 1.
        name: What other functions will call the split. By default it is the dataset's name.
        download: Fetch the dataset first.

    Returns:
        The split, with its balance and with notes on what was left out or mended.
    """
    from rsrepro.splits.make import make_split

    return make_split(
        open_workspace(workspace, create=True),
        dataset,
        None if source is None else Path(source),
        ratio=ratio,
        seed=seed,
        folds=folds,
        official=official,
        lists=None if lists is None else Path(lists),
        per_image=per_image,
        groups=as_path(groups),
        independent=independent,
        oriented=oriented,
        bands=bands,
        name=name,
        download=download,
        on_progress=on_progress,
    )


def export_split(
    name: str,
    layout: Literal["yolo", "coco"],
    output: AnyPath | None = None,
    *,
    workspace: AnyPath | None = None,
    on_progress: OnProgress = silent,
) -> Path:
    """Write a split with its images for other tools, by default under exports/. Return the path to give them."""
    from rsrepro.splits.export import export_split

    return export_split(open_workspace(workspace), name, layout, as_path(output), on_progress)
