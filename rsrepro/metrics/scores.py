"""Define what scoring produces. Every score is an unrounded fraction; None means that there was no such object."""

import math
import re
from typing import Literal, get_args

from rsrepro.records import Record

ScoringProtocol = Literal["paper", "strict"]
ScoredSubset = Literal["val", "test"]
ErrorKind = Literal["class", "location", "both", "duplicate", "background", "missed"]
"""TIDE's kinds of error. "both" is a wrong class together with a poor location."""

PROTOCOLS: tuple[ScoringProtocol, ...] = get_args(ScoringProtocol)
ERROR_KINDS: tuple[ErrorKind, ...] = get_args(ErrorKind)

SIZE_PRESETS: dict[str, dict[str, tuple[float, float]]] = {
    "coco": {"ap_small": (0, 32), "ap_medium": (32, 96), "ap_large": (96, math.inf)},
    "ai-tod": {"ap_very_tiny": (0, 8), "ap_tiny": (8, 16), "ap_small": (16, 32), "ap_medium": (32, math.inf)},
}
"""Ranges of object sizes. A size is the square root of a box's area, in pixels of the original image."""


def size_metric(low: float, high: float) -> str:
    """Name the AP50:95 of objects from `low` to `high` pixels, as in "ap_0-8" and "ap_96-inf"."""
    return f"ap_{low:g}-{high:g}"


def size_bounds(metric: str) -> tuple[float, float]:
    """Read the bounds in a name that `size_metric` gave."""
    low, high = re.split(r"(?<!e)-", metric.removeprefix("ap_"))
    return float(low), float(high)


class Accuracy(Record):
    """The four main scores, for one class or as the mean over all classes."""

    precision: float
    recall: float
    map50: float
    map50_95: float


class Scores(Accuracy):
    """Every score of one set of detections under one protocol."""

    confidence: float  # Where precision and recall were read.
    per_class: tuple[Accuracy | None, ...]
    ap_small: float | None  # COCO's AP50:95 for areas under 32², up to 96², and above, in original pixels.
    ap_medium: float | None
    ap_large: float | None
    confusion: tuple[tuple[int, ...], ...]  # [predicted][true] at confidence 0.25, IoU 0.45; background is last.
