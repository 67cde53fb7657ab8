"""Tell YOLO's pose rows from its polygons, since without `kpt_shape` both are a class and a list of fractions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_MARGIN = 0.1  # Keypoints may lie this share of their box's size outside it.


def are_poses(rows: Sequence[Sequence[float]]) -> bool:
    """Tell whether rows of six or more values are boxes with keypoints.

    Poses have one length, and nearly all begin with a box that is inside the image and holds their points. Some
    polygons do too, but as outlines poses are also odd: their edges cross, or their second corner lies far off.
    """
    if len(set(map(len, rows))) != 1:
        return False
    values = np.array(rows)
    centres, sizes = values[:, None, :2], values[:, None, 2:4]

    def in_box(points: NDArray) -> NDArray[np.bool_]:
        return (abs(points - centres) <= sizes * (0.5 + _MARGIN)).all(axis=2)

    in_image = (abs(centres - 0.5) + sizes / 2 <= 0.52).all(axis=(1, 2))
    for step in (2, 3):  # A keypoint may have a visibility.
        if (values.shape[1] - 4) % step == 0:
            points = values[:, 4:].reshape(len(rows), -1, step)[..., :2]
            held = in_box(points) | (points <= 0).all(axis=2)  # A hidden one is at 0 or -1.
            if np.mean(in_image & (held.mean(axis=1) >= 0.75)) >= 0.9:
                odd = ~in_box(sizes)[:, 0] | [_crosses_itself(row.reshape(-1, 2)) for row in values]
                return bool(odd.mean() >= 0.25)
    return False


def _crosses_itself(corners: NDArray) -> bool:
    points = corners[:200] @ np.array([1, 1j])  # The first edges are enough, and the work is quadratic.
    edges = np.roll(points, -1) - points
    # For each edge, the side of it on which each corner lies.
    sides = np.sign(((points - points[:, None]) * edges[:, None].conj()).imag.round(12))
    parts_ends = sides * np.roll(sides, -1, axis=1) < 0
    return bool((parts_ends & parts_ends.T).any())
