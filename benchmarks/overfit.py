"""Show that every registered model can learn: train it on a few generated scenes, and validate on the same scenes.

python -m benchmarks.overfit [--device D] [--jobs N] [--model M]...
"""

import argparse
import multiprocessing
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from benchmarks.every_model import every_model
from rsrepro.catalog.names import resolve_model
from rsrepro.datasets.read import read_dataset
from rsrepro.datasets.synthetic import write_scenes
from rsrepro.runs.folder import RunFolder
from rsrepro.splits.info import SplitInfo
from rsrepro.splits.split import Split, split_id, subset_counts
from rsrepro.splits.store import Location, save_split
from rsrepro.studies.recipe import Recipe
from rsrepro.studies.request import RunSpec
from rsrepro.training.cohort import train_cohort
from rsrepro.training.job import Resources
from rsrepro.workspace import Workspace

BAR_MAP50 = 0.8
IMAGES = 4
SCENES_SEED = 44  # Every class has three objects or more, so that no one object decides a score.

# An epoch is one batch.
RECIPE = {
    "epochs": 250,  # The norms' running statistics alone need over 200 to forget where they started.
    "imgsz": 192,  # YOLOv8's assigner ignores objects of a cell or two for as long as its first boxes dwarf them.
    "translate": 0.09,  # Validation adds a margin, which moves every object by 16 px.
    "batch": IMAGES,
    "nbs": IMAGES,
    "optimizer": "AdamW",
    "lr0": 0.002,
    "momentum": 0.9,
    "min_warmup_steps": 20,
    "warmup_bias_lr": 0.0,
    **dict.fromkeys(["mosaic", "scale", "fliplr", "hsv_h", "hsv_s", "hsv_v"], 0.0),
}
# Wide layers without norms need smaller steps.
CHANGES: dict[str, dict[str, float]] = {
    # Its smallest anchor is 128 px.
    "faster-rcnn-vgg16": {"lr0": 0.0002, "epochs": 120, "imgsz": 320, "translate": 0.06},
    "faster-rcnn-r18": {"lr0": 0.0003, "epochs": 150},
    # Its boxes are shares of the side, so only a larger input brings objects onto maps with more than a few cells.
    "ssd": {"lr0": 0.0002, "epochs": 200, "imgsz": 320, "translate": 0.15, "scale": 0.25},
    "ssd300": {"lr0": 0.0002, "epochs": 200, "imgsz": 320, "translate": 0.15, "scale": 0.25},
    # Its fusion weights leave variances so small that the running ones take longer to get there.
    "ffca-yolo": {"epochs": 350},
}


class Row(NamedTuple):
    model: str
    map50: float | None
    seconds: float
    fault: str = ""

    @property
    def passed(self) -> bool:
        return self.map50 is not None and self.map50 >= BAR_MAP50

    def __str__(self) -> str:
        score = "-" if self.map50 is None else f"{self.map50:.3f}"
        return (
            f"{self.model:<26}{score:>6}{self.seconds:>9.0f}  {'ok' if self.passed else 'MISSED'} {self.fault}".strip()
        )


def mirrored_split(workspace: Workspace) -> str:
    """Store a split that validates on its training scenes, as `rsrepro split` never would, and return its id."""
    write_scenes(workspace.root / "scenes", IMAGES, SCENES_SEED)
    data = read_dataset("scenes", workspace.root / "scenes")
    subsets = data.samples, data.samples
    info = SplitInfo(
        id=split_id(data.classes, subsets, None, None),
        name=data.name,
        dataset=data.name,
        kind="official",
        ratio=(1, 1),
        seed=0,
        partial=False,
        synthetic=True,
        classes=data.classes,
        **subset_counts(subsets, len(data.classes)),
    )
    save_split(workspace, [Split(info, data.root, *subsets)], Location(data.root, data.root, {}))
    return info.id


def overfit(workspace: Workspace, split: str, model: str, device: str, **changes: float) -> Row:
    """Train one model, and score its last epoch by COCO's rule, which gives no credit for objects never found."""
    started = time.monotonic()
    settings = RECIPE | CHANGES.get(model, {}) | changes
    recipe = Recipe(**settings, val_period=settings["epochs"], amp=device != "cpu")
    spec = RunSpec(split_id=split, model=resolve_model(model), recipe=recipe, seed=96)
    outcome = train_cohort(workspace, [spec], Resources(device), lambda: False, lambda *_: None)[spec.id]
    folder, seconds = RunFolder.of(workspace, spec.id), time.monotonic() - started
    result = folder.result()
    if result is None:
        return Row(model, None, seconds, f"({outcome.state})\n{outcome.error}")
    shutil.rmtree(folder.path)  # All the models' weights would take 3 GB.
    if result.status == "diverged":
        return Row(model, None, seconds, "(diverged)")
    return Row(model, result.scores["strict"].map50, seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--jobs", type=int, default=1, help="models trained at once")
    parser.add_argument("--model", action="append", help="by default, every registered model")
    parser.add_argument("--epochs", type=int, help="steps for every model, in place of the usual number")
    options = parser.parse_args()
    device = "cuda:0" if options.device == "cuda" else options.device
    changes = {"epochs": options.epochs} if options.epochs else {}
    models = {resolve_model(name).name: None for name in options.model or every_model()}

    print(f"{IMAGES} scenes on {device}. The bar is an mAP50 of {BAR_MAP50}.\n{'model':<26}{'mAP50':>6}{'seconds':>9}")
    missed = []
    with (
        tempfile.TemporaryDirectory() as root,
        ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool,
    ):
        workspace = Workspace.open(Path(root), create=True)
        split = mirrored_split(workspace)
        slowest_first = sorted(models, key=lambda model: (model not in CHANGES, "+" in model))
        running = [pool.submit(overfit, workspace, split, model, device, **changes) for model in slowest_first]
        for future in as_completed(running):
            print(row := future.result(), flush=True)
            missed += [] if row.passed else [row.model]
    names = f" Missed: {', '.join(missed)}" if missed else ""
    print(f"{len(models) - len(missed)} of {len(models)} reached the bar.{names}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
