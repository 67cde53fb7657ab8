"""Choose and store the examples: the few validation images that figures show. A report then needs no dataset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.geometry import boxes_of
from rsrepro.datasets.record import Sample
from rsrepro.files import replacing
from rsrepro.metrics.detections import UNREADABLE_ARRAYS, Labels
from rsrepro.metrics.scores import ScoringProtocol
from rsrepro.records import Record, read_checksummed, write_checksummed
from rsrepro.runs.folder import RunFolder
from rsrepro.studies.request import RunSpec
from rsrepro.studies.study import ExampleKind
from rsrepro.workspace import Workspace

EXAMPLES_PER_KIND = 3
MAX_OBJECTS = 100  # More boxes cannot be told apart in print.
COCO_SMALL_PX = 32


class Example(Record):
    """A validation image that figures show, with its objects."""

    kind: ExampleKind | None  # None for one that a study names, which is not stored.
    val_index: int  # Its position among the validation samples, as in a run's detections.
    path: str  # Within the dataset.
    width: int
    height: int
    boxes_xyxy: tuple[tuple[float, float, float, float], ...]
    class_ids: tuple[int, ...]
    oriented_boxes: tuple[tuple[float, float, float, float, float], ...] | None = None  # In an oriented split.

    def labels(self) -> Labels:
        """Return the objects in the geometry of a run's detections, to match them with."""
        if self.oriented_boxes is None:
            boxes = np.array(self.boxes_xyxy, np.float32).reshape(-1, 4)
        else:
            boxes = np.array(self.oriented_boxes, np.float32).reshape(-1, 5)
        return Labels(np.full(len(boxes), self.val_index), np.array(self.class_ids, int), boxes)


class Examples(Record):
    """The examples of one split, and how they were chosen."""

    rules: dict[ExampleKind, str]  # How each kind was chosen, for captions.
    limits: str  # What holds for every kind, likewise.
    scenes: tuple[Example, ...]  # The name is a stored key. Within a kind, the best fit comes first.


@dataclass(frozen=True)
class ExampleFolder:
    """The folder that holds the examples' list and a JPEG copy of each image."""

    path: Path

    @classmethod
    def of(cls, workspace: Workspace, spec: RunSpec) -> "ExampleFolder":
        """Return the folder that is shared by all runs with the same validation images."""
        return cls(workspace.scenes / f"{spec.split_id}-{spec.recipe.fraction}")

    def image(self, example: Example) -> Path:
        return self.path / f"{example.val_index}.jpg"

    def save(self, examples: Examples) -> None:
        write_checksummed(self.path / "scenes.json", examples, self.path.name)

    def load(self) -> Examples | None:
        """Read the list, or return None unless it is intact and every image is there."""
        examples = read_checksummed(self.path / "scenes.json", Examples, self.path.name)
        return examples if examples and all(self.image(example).exists() for example in examples.scenes) else None


def choose_examples(val: Sequence[Sample]) -> Examples:
    """Choose the best images of each kind, each once. A tie goes to the image that comes first in the split."""
    rules = _rules(val)
    areas = {index: Labels.of([each]).areas for index, each in enumerate(val) if 0 < len(each.class_ids) <= MAX_OBJECTS}
    main_class = {index: int(np.bincount(val[index].class_ids).argmax()) for index in areas}
    scores = {kind: {index: float(score(areas[index])) for index in areas} for kind, (_, score) in rules.items()}
    chosen: dict[int, ExampleKind] = {}
    # The kinds take turns, so that a small validation set still yields one of each.
    for _ in range(EXAMPLES_PER_KIND):
        for kind, score_of in scores.items():
            shown = {main_class[index] for index in chosen if chosen[index] == kind}
            candidates = [index for index in areas if score_of[index] > 0 and index not in chosen]
            if candidates:
                chosen[max(candidates, key=lambda index: (main_class[index] not in shown, score_of[index]))] = kind
    return Examples(
        rules={kind: words for kind, (words, _) in rules.items()},
        limits=f"among validation images with at most {MAX_OBJECTS} objects, varying the main class where possible",
        scenes=tuple(example_of(val[index], index, kind) for index, kind in chosen.items()),
    )


def save_heatmaps(folder: RunFolder, protocol: ScoringProtocol, by_val_index: Mapping[int, NDArray]) -> None:
    """Store a checkpoint's heat maps, each under its example's `val_index`."""
    arrays: dict[str, Any] = {str(index): heat.astype(np.float16) for index, heat in by_val_index.items()}
    with replacing(_heatmaps_path(folder, protocol)) as file:
        np.savez_compressed(file, **arrays)


def load_heatmaps(folder: RunFolder, protocol: ScoringProtocol, examples: Examples) -> dict[int, NDArray] | None:
    """Read the maps by `val_index`, or return None unless every example has one."""
    try:
        with np.load(_heatmaps_path(folder, protocol)) as arrays:
            return {example.val_index: arrays[str(example.val_index)] for example in examples.scenes}
    except UNREADABLE_ARRAYS:
        return None


def _heatmaps_path(folder: RunFolder, protocol: ScoringProtocol) -> Path:
    return folder.path / f"{folder.weights(protocol).stem}-heatmaps.npz"


def _rules(val: Sequence[Sample]) -> dict[ExampleKind, tuple[str, Callable[[NDArray], float]]]:
    """Return each kind's rule in words, and as a score of an image's object areas. Zero does not qualify."""
    every_area = Labels.of(val).areas
    # NWPU VHR-10, for one, has hardly an object that COCO would call small.
    small_px = max(COCO_SMALL_PX, int(np.quantile(every_area, 0.1) ** 0.5) if len(every_area) else 0)
    return {
        "dense": ("the most objects", len),
        "small": (f"the most objects under {small_px}² px", lambda areas: (areas < small_px**2).sum()),
        "multiscale": ("the greatest ratio of largest to smallest object", lambda areas: areas.max() / areas.min() - 1),
    }


def example_of(sample: Sample, val_index: int, kind: ExampleKind | None = None) -> Example:
    return Example(
        kind=kind,
        val_index=val_index,
        path=sample.path,
        width=sample.width,
        height=sample.height,
        boxes_xyxy=sample.boxes_xyxy.tolist(),
        class_ids=sample.class_ids.tolist(),
        oriented_boxes=None if sample.polygons is None else boxes_of([sample]).tolist(),
    )
