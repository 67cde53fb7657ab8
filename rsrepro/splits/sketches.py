"""Compare images as wholes, by tiny grey copies. That works on calm water and blank walls, where features fail."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.fft import dctn
from scipy.spatial import KDTree

from rsrepro.datasets.files import map_in_threads
from rsrepro.splits.features import Bytes, ImageFile
from rsrepro.splits.matching import Match
from rsrepro.utils import OnProgress

SKETCH_PX = 32
_NEIGHBOURS = 4
_LEAST_CONTRAST = 6  # In grey levels. Blanks look alike whatever they show.
_GAINS = 0.7, 1.4  # A copy's contrast may have been changed by this much.
_MEAN_ERROR, _LARGEST_ERROR = 1.0, 3.0  # In grey levels.
_DETAIL_ERROR = 0.2  # The largest error may also be this share of the strongest detail.


def describe(images: Sequence[ImageFile], on_progress: OnProgress) -> Bytes:
    """Make sure that the images' features are cached, and return their sketches, of shape (n, 32, 32)."""
    # Freeing one large block makes glibc keep smaller ones. Mapping SIFT's pyramid anew takes a quarter of its time.
    np.empty(30_000_000, np.uint8)
    return np.array(map_in_threads(lambda image: _reduced(image, SKETCH_PX), images, "Describing images", on_progress))


def near_copies(images: Sequence[ImageFile], sketches: Bytes, groups: NDArray[np.int64]) -> list[Match]:
    """Find images of different groups that are one picture: resized, recompressed, brightened, flipped or turned."""
    at = np.flatnonzero(np.ptp(sketches, axis=(1, 2)) >= _LEAST_CONTRAST)
    if len(at) < 2:
        return []
    # The strengths of the lowest frequencies stay the same under all of those changes.
    waves = np.array([np.abs(dctn(sketch.astype(np.float32))[:4, :4]) for sketch in sketches[at]])
    keys = (waves + waves.swapaxes(1, 2))[:, *np.triu_indices(4)][:, 1:]
    keys /= np.linalg.norm(keys, axis=1, keepdims=True) + 1
    nearest = at[KDTree(keys).query(keys, min(1 + _NEIGHBOURS, len(at)), eps=0.5)[1]]
    pairs = {(min(a, b), max(a, b)) for a, others in zip(at.tolist(), nearest.tolist(), strict=True) for b in others}
    return [
        Match(a, b)
        for a, b in sorted(pairs)
        if groups[a] != groups[b]
        and _is_copy(sketches[a], sketches[b])
        and _is_copy(_reduced(images[a], 2 * SKETCH_PX), _reduced(images[b], 2 * SKETCH_PX))
    ]


def _reduced(image: ImageFile, side_px: int) -> NDArray:
    return cv2.resize(image.features().thumbnail(), (side_px, side_px), interpolation=cv2.INTER_AREA)


def _is_copy(first: NDArray, second: NDArray) -> bool:
    ours, theirs = (cv2.GaussianBlur(image.astype(np.float32), (3, 3), 0) for image in (first, second))
    ours, theirs = ours - ours.mean(), theirs - theirs.mean()
    theirs *= np.clip(ours.std() / (theirs.std() + 1e-6), *_GAINS)
    allowed = max(_LARGEST_ERROR, _DETAIL_ERROR * np.abs(ours - cv2.blur(ours, (7, 7))).max())
    errors = (np.abs(ours - turned) for turned in _turns(theirs))
    return any(error.max() <= allowed and error.mean() <= _MEAN_ERROR for error in errors)


def _turns(image: NDArray) -> Iterator[NDArray]:
    for side in (image, image.T):
        yield from (side, side[::-1], side[:, ::-1], side[::-1, ::-1])
