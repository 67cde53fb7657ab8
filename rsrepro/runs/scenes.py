"""Keep the few validation images that figures show, and their heat maps, so that a report needs no dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsrepro.files import replacing
from rsrepro.metrics.detections import UNREADABLE_ARRAYS, Labels
from rsrepro.metrics.scores import ScoringProtocol
from rsrepro.records import Record
from rsrepro.runs.checksummed_json import read_checksummed, write_checksummed
from rsrepro.runs.folder import RunFolder
from rsrepro.studies.request import RunSpec
from rsrepro.studies.study import SceneKind
from rsrepro.workspace import Workspace


class Scene(Record):
    """A validation image that figures show, with its objects."""

    kind: SceneKind
    val_index: int  # Its position among the validation samples, as in a run's detections.
    path: str  # Within the dataset.
    width: int
    height: int
    boxes_xyxy: tuple[tuple[float, float, float, float], ...]
    class_ids: tuple[int, ...]
    oriented_boxes: tuple[tuple[float, float, float, float, float], ...] | None = None  # In an oriented split.

    def labels(self) -> Labels:
        """Return the objects in the geometry of a run's detections, to match them with."""
        boxes = np.array(self.oriented_boxes or self.boxes_xyxy, np.float32)
        return Labels(np.full(len(boxes), self.val_index), np.array(self.class_ids), boxes)


class Scenes(Record):
    """The scenes of one split, and how they were chosen."""

    rules: dict[SceneKind, str]  # How each kind was chosen, for captions.
    limits: str  # What holds for every kind, likewise.
    scenes: tuple[Scene, ...]  # Within a kind, the best fit comes first.


@dataclass(frozen=True)
class SceneFolder:
    """The folder that holds the scenes' list and a JPEG copy of each image."""

    path: Path

    @classmethod
    def of(cls, workspace: Workspace, spec: RunSpec) -> "SceneFolder":
        """Return the folder that is shared by all runs with the same validation images."""
        return cls(workspace.scenes / f"{spec.split_id}-{spec.recipe.fraction}")

    def image(self, scene: Scene) -> Path:
        return self.path / f"{scene.val_index}.jpg"

    def save(self, scenes: Scenes) -> None:
        write_checksummed(self.path / "scenes.json", scenes, self.path.name)

    def load(self) -> Scenes | None:
        """Read the list, or return None unless it is intact and every image is there."""
        scenes = read_checksummed(self.path / "scenes.json", Scenes, self.path.name)
        return scenes if scenes and all(self.image(scene).exists() for scene in scenes.scenes) else None


def save_heatmaps(folder: RunFolder, protocol: ScoringProtocol, by_val_index: Mapping[int, NDArray]) -> None:
    arrays: dict[str, Any] = {str(index): heat.astype(np.float16) for index, heat in by_val_index.items()}
    with replacing(_heatmaps_path(folder, protocol)) as file:
        np.savez_compressed(file, **arrays)


def load_heatmaps(folder: RunFolder, protocol: ScoringProtocol, scenes: Scenes) -> dict[int, NDArray] | None:
    """Read the maps by `val_index`, or return None unless every scene has one."""
    try:
        with np.load(_heatmaps_path(folder, protocol)) as arrays:
            return {scene.val_index: arrays[str(scene.val_index)] for scene in scenes.scenes}
    except UNREADABLE_ARRAYS:
        return None


def _heatmaps_path(folder: RunFolder, protocol: ScoringProtocol) -> Path:
    return folder.path / f"{folder.weights(protocol).stem}-heatmaps.npz"
