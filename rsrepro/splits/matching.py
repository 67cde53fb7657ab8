"""Find the images that overlap, from their pixels.

A candidate pair is a match if a transform fits enough of their SIFT features, and their pixels then agree where the two
images overlap. A watermark, a border or a row of like objects passes the first test, and fails the second.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from rsrepro.datasets.files import map_in_threads
from rsrepro.splits.features import SPAN, Features, ImageFile, Indices, candidate_pairs
from rsrepro.splits.groups import Link, group_numbers
from rsrepro.utils import OnProgress, silent

Transform = NDArray[np.floating]
Pair = tuple[int, int, bool]  # Two positions, and whether one of the images is mirrored.

_SEARCHES = 3
_WAVES = 16  # Pairs are verified in this many parts. Each part skips the pairs that earlier parts have joined.
_LARGE_GROUP = 3  # From this size, a feature's nearest neighbours may all lie in its own group, and hide other matches.
_HUGE_GROUP = 150
_LOWE_RATIO = 0.85
_RANSAC_TOLERANCE = 2.0  # In the keypoints' units.
_FEW_INLIERS, _SOME_INLIERS, _MANY_INLIERS = 5, 7, 20
_LARGEST_ZOOM = 6
_LEAST_OVERLAP_PX = 64**2  # In the files' own pixels. Less may be one object and nothing around it.
_LOW_CONTRAST, _HIGH_CONTRAST = 1.0, 5.0  # The strength of fine detail, in grey levels.
_PATCH_PX = 33  # About a quarter of a thumbnail's side.
_NEAR_PX, _FAR_PX = 3, 24  # Shifts of a thumbnail between these count as other alignments.


class Match(NamedTuple):
    """Two images that overlap, by their positions in a list."""

    first: int
    second: int
    # (3, 3), from the first image to the second, with each one's longer side as `SPAN`. It is None where the
    # evidence is of another kind.
    transform: Transform | None = None


def same_pixels(
    images: Sequence[ImageFile], on_progress: OnProgress, known: Sequence[Link] | None = None
) -> list[Match]:
    """Find pairs of images that overlap: shifted, turned, mirrored, rescaled or recompressed.

    Where many images show one place, not all of their pairs are given, but enough to join them.

    Args:
        images: Images whose bytes all differ. The result depends on their order, and not on the number of threads.
        on_progress: Called as each stage advances.
        known: If only the groups matter, the links that are known already. No time is then spent on a pair that lies
            in one group, which in a video is nearly every pair.

    Returns:
        The matches, by positions in `images`.
    """
    matches: dict[tuple[int, int], Match] = {}
    tried: set[Pair] = set()
    searched = np.arange(len(images))
    groups = group_numbers(len(images), known or ())
    for seed in range(_SEARCHES):
        pairs = sorted(_candidates(images, searched, groups, seed, on_progress) - tried)
        tried.update(pairs)
        for wave in range(_WAVES):
            on_progress("Comparing images", wave, _WAVES)
            joined = np.arange(len(images)) if known is None else group_numbers(len(images), [*known, *matches])
            found = verify(images, [pair for pair in pairs[wave::_WAVES] if joined[pair[0]] != joined[pair[1]]])
            matches |= {(match.first, match.second): match for match in found}
        on_progress("Comparing images", _WAVES, _WAVES)
        earlier, groups = groups, group_numbers(len(images), [*(known or ()), *matches])
        if np.array_equal(earlier, groups):
            break
        sizes = np.bincount(groups)[groups]
        # In a huge group, as of a video, most places are seen many times. So each later search takes half of it.
        is_resting = (sizes > _HUGE_GROUP) & (np.arange(len(images)) % 2 == seed % 2) & (known is not None)
        searched = np.flatnonzero((sizes >= _LARGE_GROUP) & ~is_resting)
    return [matches[pair] for pair in sorted(matches)]


def matches_across(images: Sequence[ImageFile], groups: Indices, on_progress: OnProgress) -> list[Match]:
    """Find, for each image, a match in each of the other groups that it overlaps."""
    pairs = sorted(_candidates(images, np.arange(len(images)), groups, 0, on_progress))
    matches: list[Match] = []
    for wave in range(_WAVES):
        on_progress("Comparing images", wave, _WAVES)
        seen = {(a, groups[b]) for first, second, _ in matches for a, b in ((first, second), (second, first))}
        new = [pair for pair in pairs[wave::_WAVES] if {(pair[0], groups[pair[1]]), (pair[1], groups[pair[0]])} - seen]
        matches += verify(images, new)
    on_progress("Comparing images", _WAVES, _WAVES)
    return matches


def _candidates(
    images: Sequence[ImageFile], searched: Indices, groups: Indices, seed: int, on_progress: OnProgress
) -> set[Pair]:
    keypoints = {i: points.copy() for i in searched.tolist() if len(points := images[i].features().keypoints)}
    at = list(keypoints)
    if len(set(groups[at])) < 2:
        return set()
    rows = candidate_pairs([images[i] for i in at], list(keypoints.values()), groups[at], seed, on_progress)
    return {(at[first], at[second], bool(mirrored)) for first, second, mirrored in rows}


def verify(images: Sequence[ImageFile], pairs: Sequence[Pair]) -> list[Match]:
    """Return the pairs that do overlap."""
    return list(filter(None, map_in_threads(lambda pair: _match(images, *pair), pairs, "", silent)))


@contextmanager
def single_threaded_libraries() -> Iterator[None]:
    """Turn off OpenCV's and BLAS's own threads. Ours fill the cores already, so theirs would only wait."""
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        cv2.setNumThreads(threads)


def _match(images: Sequence[ImageFile], first: int, second: int, mirrored: bool) -> Match | None:
    """Verify a candidate pair: find a transform under which the two images' pixels agree."""
    ours, theirs = images[first].features(), images[second].features()
    areas_px = [images[index].sample.width * images[index].sample.height for index in (first, second)]
    for transform, inliers in _transforms(ours, theirs, mirrored):
        if _pixels_agree([ours.thumbnail(), theirs.thumbnail()], areas_px, transform, inliers):
            return Match(first, second, transform)
    return None


def _transforms(first: Features, second: Features, mirrored: bool) -> Iterator[tuple[Transform, int]]:
    """Propose transforms from one image to the other, each with its number of distinct inliers."""
    ours, theirs = first.descriptors(mirrored), second.descriptors()
    # The nearest descriptor has the highest score. Half of the squared distance is `half_norms` less the score.
    scores, half_norms = ours @ theirs.T, np.einsum("ij,ij->i", ours, ours) / 2
    scores -= np.einsum("ij,ij->i", theirs, theirs) / 2
    rows, nearest = np.arange(len(ours)), scores.argmax(axis=1)
    best = half_norms - scores[rows, nearest]
    scores[rows, nearest] = -np.inf
    clear = best < _LOWE_RATIO**2 * (half_norms - scores[rows, scores.argmax(axis=1)])  # Faster than `max`.
    flip = np.diag([-1.0 if mirrored else 1.0, 1, 1])
    points = np.hstack([first.keypoints[clear, :2], second.keypoints[nearest[clear], :2]]).astype(np.float32)
    for side in (0, 2):  # SIFT often finds several features at one spot.
        points = points[np.unique(points[:, side] * 256 + points[:, side + 1], return_index=True)[1]]
    points[:, 0] *= flip[0, 0]

    for _ in range(3):  # A watermark may fit better than the ground does.
        if len(points) < _FEW_INLIERS:
            return
        source, target = points[:, :2].copy(), points[:, 2:].copy()
        fit, inliers = cv2.estimateAffinePartial2D(
            source, target, ransacReprojThreshold=_RANSAC_TOLERANCE, maxIters=1000
        )
        if fit is None or inliers.sum() < _FEW_INLIERS or not 1 / _LARGEST_ZOOM < np.hypot(*fit[0, :2]) < _LARGEST_ZOOM:
            return
        yield np.vstack([fit, [0, 0, 1]]) @ flip, int(inliers.sum())
        # Ground that is seen at a slant, or stretched to another shape, fits a similarity only in part.
        near = np.linalg.norm(source @ fit[:, :2].T + fit[:, 2] - target, axis=1) < 16 * _RANSAC_TOLERANCE
        if near.sum() >= 2 * _FEW_INLIERS:
            homography, fitting = cv2.findHomography(
                source[near], target[near], cv2.RANSAC, _RANSAC_TOLERANCE, maxIters=300
            )
            if homography is not None and fitting.sum() > max(inliers.sum(), 2 * _FEW_INLIERS):
                yield homography @ flip, int(fitting.sum())
        points = points[inliers.ravel() == 0]


def _pixels_agree(thumbnails: list[NDArray], areas_px: list[int], transform: Transform, inliers: int) -> bool:
    """Correlate the images' fine detail where they overlap. The fewer features fitted, the better it must agree."""
    warped, reference, inside, fixed = _aligned(thumbnails, transform)
    area = int(inside.sum())
    if area / inside.size * areas_px[fixed] < min(_LEAST_OVERLAP_PX, areas_px[fixed] / 3) or area < 200:
        return False
    (a, a_strength), (b, b_strength) = _detail(warped, inside), _detail(reference, inside)
    # The share of the overlap where the images differ although one of them has strong detail.
    contradicted = (
        (cv2.blur((a - b) ** 2, (7, 7)) > 0.75) & (np.maximum(a_strength, b_strength) > _HIGH_CONTRAST)
    ).sum() / area
    # Overlays, such as watermarks, are never turned by an odd angle.
    # Ground that is so turned may agree less, as when it is seen on another day.
    upright = abs(np.sin(2 * np.arctan2(transform[1, 0], transform[0, 0]))) < 0.05
    least_correlation = 0.7 if inliers < _MANY_INLIERS else 0.5 if upright else 0.35

    if _correlation(a, b) < least_correlation:
        # The speckle of a calm sea does not survive rescaling. Its ships do, if they are all the same in both images.
        a, b = a * a_strength, b * b_strength
        if inliers < _SOME_INLIERS or contradicted > 0.001 or _correlation(a, b) < 0.8:
            return False
    elif upright and _norm(a, b) < 0.6 * area and contradicted > 0.003 and not _has_solid_patch(a * b):
        return False  # On a blank, an overlay is most of the detail.

    # Parking bays, runways and borders agree nearly as well at another shift.
    box = np.ix_(inside.any(axis=1), inside.any(axis=0))
    shifted = cv2.matchTemplate(np.pad(b[box], _FAR_PX), a[box], cv2.TM_CCORR) / _norm(a, b)
    shifted[_FAR_PX - _NEAR_PX : _FAR_PX + _NEAR_PX + 1, _FAR_PX - _NEAR_PX : _FAR_PX + _NEAR_PX + 1] = 0
    return bool(_correlation(a, b) - shifted.max() > (0.35 if inliers < _MANY_INLIERS else 0.2))


def _has_solid_patch(agreement: NDArray) -> bool:
    """Tell a shore that two images share from lettering, which is thin."""
    agreeing = (cv2.blur(agreement, (9, 9)) > 0.3).astype(np.uint8)
    return bool(cv2.erode(agreeing, np.ones((_PATCH_PX, _PATCH_PX), np.uint8), borderValue=0).any())


def _correlation(a: NDArray, b: NDArray) -> float:
    return float(np.vdot(a, b)) / _norm(a, b)


def _norm(a: NDArray, b: NDArray) -> float:
    return (float(np.vdot(a, a)) * float(np.vdot(b, b)) + 1) ** 0.5


def _aligned(thumbnails: list[NDArray], transform: Transform) -> tuple[NDArray, NDArray, NDArray[np.bool_], int]:
    """Warp the thumbnail with the finer scale onto the other.

    Returns:
        The warped thumbnail, the other one, a mask of where they overlap, and the other one's index.
    """
    to_pixels = [
        np.array([[max(t.shape) / SPAN, 0, -0.5], [0, max(t.shape) / SPAN, -0.5], [0, 0, 1]]) for t in thumbnails
    ]
    warp = to_pixels[1] @ transform @ np.linalg.inv(to_pixels[0])
    zoom, fixed = abs(np.linalg.det(warp[:2, :2])) ** 0.5, 1
    if zoom > 1:
        warp, zoom, fixed = np.linalg.pinv(warp), 1 / zoom, 0
    moved, size = thumbnails[1 - fixed].astype(np.float32), thumbnails[fixed].shape[::-1]
    if zoom < 0.8:
        moved = cv2.GaussianBlur(moved, (0, 0), 0.5 * (1 / max(zoom, 0.1) ** 2 - 1) ** 0.5).astype(np.float32)
    inside = cv2.warpPerspective(np.ones(moved.shape, np.uint8), warp, size, flags=cv2.INTER_NEAREST)
    inside = cv2.erode(inside, np.ones((5, 5), np.uint8), borderValue=0)
    warped = cv2.warpPerspective(moved, warp, size, borderMode=cv2.BORDER_REPLICATE)
    return warped, thumbnails[fixed].astype(np.float32), inside > 0, fixed


def _detail(image: NDArray, inside: NDArray[np.bool_]) -> tuple[NDArray, NDArray]:
    """Return the fine detail divided by its local strength, so that faint ground counts too, and that strength."""
    detail = cv2.GaussianBlur(image, (5, 5), 0.8) - cv2.blur(image, (5, 5))
    strength = np.sqrt(cv2.blur(detail * detail, (7, 7)) + _LOW_CONTRAST**2)
    return detail / strength * inside, strength
