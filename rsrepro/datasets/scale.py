"""Scale images of more than 8 bits to 8, with one white level for a whole dataset."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

Brightness = Mapping[int, int]
"""A histogram: the key n counts the values above 2 ** (n - 1) and up to 2 ** n."""

_CLIPPED_SHARE = 0.001  # This share of a dataset's values may lie above white: glints, and a few bright roofs.
_PIXELS_SAMPLED = 1_000_000  # About this many pixels of an image are used to measure its brightness.
_NO_DATA_GAP = 2  # An image's largest value marks no data if it is more than this many times the next.


def brightness_of(values: NDArray) -> Brightness | None:
    """Count values by the power of two that holds them, without any mark for no data. 8 bits give None."""
    if values.dtype == np.uint8:
        return None
    sample, weight = _sample(values)
    is_whole = values.dtype.kind != "f"
    valid = sample[(sample > 0) & (sample < (np.iinfo(values.dtype).max if is_whole else 1e30))]
    # A sensor that saturates also gives values just below its largest. A mark for no data lies far above them.
    rest = valid[valid < valid.max(initial=0)]
    if valid.max(initial=0) > _NO_DATA_GAP * rest.max(initial=0) and (rest.size or valid.size == sample.size):
        valid = rest
    fractions, powers = np.frexp(np.maximum(valid, 256) if is_whole else valid)
    found, counts = np.unique(powers - (fractions == 0.5), return_counts=True)
    return dict(zip(found.tolist(), (counts * weight).tolist(), strict=True))


def is_mostly_negative(values: NDArray) -> bool:
    """Tell whether most values are negative, as decibels are. The least may mark no data, and does not count."""
    if values.dtype.kind == "u":
        return False
    sample, _ = _sample(values)
    least, most = sample.min(initial=0), sample.max(initial=0)
    return bool(np.sum((sample < 0) & (sample > least)) > np.sum((sample > 0) & (sample < most)))


def white_level(histograms: Iterable[Brightness | None]) -> float | None:
    """Return the least power of two that holds 99.9% of some images' values, or None if all have 8 bits.

    Satellites store 11 to 14 bits in 16, and the top byte of those is black. A power of two seldom changes when
    images are added.
    """
    if not (deep := [histogram for histogram in histograms if histogram is not None]):
        return None
    counts: Counter[int] = Counter()
    for histogram in deep:
        counts.update(histogram)
    may_clip = _CLIPPED_SHARE * sum(counts.values())
    for power in sorted(counts, reverse=True):
        if (may_clip := may_clip - counts[power]) < 0:
            return 2.0**power
    return 2.0**16


def to_8_bits(values: NDArray, white: float | None) -> NDArray[np.uint8]:
    """Scale an image so that `white` becomes 256. With None it is scaled by itself."""
    if values.dtype == np.uint8:
        return values
    if not white and values.dtype == np.uint16:  # As format 1 did: from the first of these that holds every value.
        white = next(2.0**bits for bits in (8, 12, 16) if int(values.max()) < 2**bits)
    white = white or white_level([brightness_of(values)])
    assert white
    scaled = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), 256):  # In strips, because a large image in floats is gigabytes.
        strip = np.nan_to_num(values[top : top + 256].astype(np.float64), posinf=0)
        scaled[top : top + 256] = strip.clip(0, white * 255 / 256) * (256 / white)
    return scaled


def _sample(values: NDArray) -> tuple[NDArray[np.float64], int]:
    """Return some of an image's finite values, and how many of all its values each stands for."""
    step = int(np.ceil(np.sqrt(values.shape[0] * values.shape[1] / _PIXELS_SAMPLED)))
    sample = values[::step, ::step].astype(np.float64)
    return sample[np.isfinite(sample)], step**2
