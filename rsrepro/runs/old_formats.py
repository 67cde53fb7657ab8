"""Read what only a workspace of an earlier format holds. Its records and weights are never rewritten.

A field that an earlier record merely lacks has a default where the record is defined, and needs nothing here.
"""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from rsrepro.catalog.spec import Observed
from rsrepro.metrics.scores import Scores, ScoringProtocol
from rsrepro.records import arrays_sha256
from rsrepro.runs.folder import DamagedTensors, Result, RunFolder, read_tensors

if TYPE_CHECKING:
    from torch import nn

    from rsrepro.datasets.record import Sample
    from rsrepro.metrics.detections import Detections

TensorT = TypeVar("TensorT")

# Format 1 had a YOLOv8n of its own. These are its parts, with their numbers in yolov8.yaml.
_LAYERS = {
    "stem": 0,
    **{f"stages.{stage}.{place}": 1 + 2 * stage + place for stage in range(4) for place in (0, 1)},
    **{"stages.3.2": 9, "top_down.p4": 12, "top_down.p3": 15},
    **{"bottom_up.down3": 16, "bottom_up.p4": 18, "bottom_up.down4": 19, "bottom_up.p5": 21},
}
_PART = re.compile(r"(^|(?<=/))body\.(stem|stages\.\d\.\d|pre_head\.\d|(top_down|bottom_up)(\.\w+)?)(?=\.|$)")


def renamed(tensors: Mapping[str, TensorT], detector: "nn.Module") -> dict[str, TensorT]:
    """Give a format-1 file's tensors the names that they have in `detector`. A prefix such as raw/ is kept."""
    modules = dict(detector.named_modules())
    if "body.layers.0" not in modules and "body.layers.0_new" not in modules:
        return {re.sub(r"(^|(?<=/))box_error\.", "box_loss.", name): tensor for name, tensor in tensors.items()}

    def new_name(match: re.Match[str]) -> str:
        part = match[2]
        if part.startswith("pre_head"):
            part = f"pre_head_{8 * 2 ** int(part[-1])}"  # By its stride.
        elif f"body.layers.{match[3]}" not in modules and part in _LAYERS:
            number = _LAYERS[part]
            part = f"{number}_new" if f"body.layers.{number}_new" in modules else str(number)
        return f"body.layers.{part}"

    return {_PART.sub(new_name, name): tensor for name, tensor in tensors.items()}


def are_weights_intact(path: Path, folder: RunFolder, result: Result) -> bool:
    """Check the weights of a format-1 result, which lists no files and has a hash of the last weights alone."""
    if (weights := _summary(path)) is None:
        return False
    if path == folder.weights("strict") or result.best_epoch == len(result.history):
        return weights.sha256 == result.weights_sha256
    # The best weights of an earlier epoch can only be compared with intact last weights, by shape.
    last = _summary(folder.weights("strict"))
    return last is None or last.sha256 != result.weights_sha256 or last.shapes == weights.shapes


def give_stored_scores(
    detections: "Detections", samples: "Sequence[Sample]", stored: Scores, protocol: ScoringProtocol
) -> bool:
    """Check the detections of a format-1 result, which has no hash of them, by scoring them again."""
    from rsrepro.metrics.detections import Labels  # `status` imports this module, and must stay quick.
    from rsrepro.metrics.scoring import RULES, accuracy

    labels = Labels.of(samples)
    if detections.geometry is not labels.geometry or detections.image_index.max(initial=0) >= len(samples):
        return False
    scores = accuracy(detections, labels, RULES[protocol])
    return all(math.isclose(value, getattr(stored, key), abs_tol=1e-9) for key, value in scores)


def is_same_control(folder: RunFolder, observed: Observed) -> bool:
    """Tell by its size whether a format-2 control, which did not store its widths, has those that were found now."""
    cost = folder.cost()
    return not cost or cost.params_unfused == observed.params


class _Summary(NamedTuple):
    sha256: str
    shapes: dict[str, tuple[int, ...]]


def _summary(path: Path) -> _Summary | None:
    with suppress(OSError, DamagedTensors):
        arrays, _ = read_tensors(path)
        return _Summary(arrays_sha256(arrays), {name: array.shape for name, array in arrays.items()})
    return None
