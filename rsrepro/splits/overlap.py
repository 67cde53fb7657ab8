"""Find the images that show the same ground, from their pixels.

A candidate pair is a match if a transform fits enough of their SIFT features, and their pixels then agree where the two
images overlap. A watermark, a border or a row of like objects passes the first test, and fails the second.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from rsrepro.datasets.files import map_in_threads
from rsrepro.errors import UserError
from rsrepro.splits.features import SPAN, Features, ImageFile, candidate_pairs
from rsrepro.splits.groups import Link, equal_keys, group_numbers, in_earlier_subset, same_bytes, same_source
from rsrepro.splits.info import Subset
from rsrepro.splits.split import Split, take_fraction
from rsrepro.splits.store import verify_content
from rsrepro.utils import OnProgress, silent
from rsrepro.workspace import Workspace

Transform = NDArray[np.floating]

_SEARCHES = 3
_LARGE_GROUP = 3  # From this size, a feature's nearest neighbours may all lie in its own group, and hide other matches.
_LOWE_RATIO = 0.85
_RANSAC_TOLERANCE = 2.0  # In the keypoints' units.
_FEW_INLIERS, _SOME_INLIERS, _MANY_INLIERS = 5, 7, 20
_LARGEST_ZOOM = 6
_LEAST_OVERLAP_PX = 64**2  # In the files' own pixels. Less may be one object and nothing around it.
_LOW_CONTRAST, _HIGH_CONTRAST = 1.0, 5.0  # The strength of fine detail, in grey levels.
_PATCH_PX = 33  # About a quarter of a thumbnail's side.
_NEAR_PX, _FAR_PX = 3, 24  # Shifts of a thumbnail between these count as other alignments.


class Match(NamedTuple):
    """Two images that show the same ground, by their positions in a list."""

    first: int
    second: int
    # (3, 3), from the first image to the second, with each one's longer side as `SPAN`. It is None where bytes or
    # names are the evidence.
    transform: Transform | None = None


def same_pixels(images: Sequence[ImageFile], on_progress: OnProgress) -> tuple[list[Match], list[Link]]:
    """Find pairs of images that show the same ground: shifted, turned, mirrored, rescaled or recompressed.

    Where many images show one place, not all of their pairs are given, but enough to join them.

    Args:
        images: The images. The result depends on their order, and not on the number of threads.
        on_progress: Called as each stage advances.

    Returns:
        The matches, by positions in `images`, and for each a link that includes the byte-identical copies of both.
    """
    by_hash = defaultdict(list)
    for position, image in enumerate(images):
        by_hash[image.sample.sha256].append(position)
    copies = list(by_hash.values())
    with _single_threaded_libraries():
        found = _find_matches([images[positions[0]] for positions in copies], on_progress)
    matches = [Match(copies[first][0], copies[second][0], transform) for first, second, transform in found]
    return matches, [copies[first] + copies[second] for first, second, _ in found]


def shared_ground(
    workspace: Workspace,
    split: Split,
    subset: Subset,
    trained_on: Split,
    fraction: float = 1,
    on_progress: OnProgress = silent,
) -> tuple[NDArray[np.bool_], bool]:
    """Mark the images of a subset whose ground a model was trained on.

    Args:
        workspace: The workspace that holds both splits.
        split: The split that is scored.
        subset: The subset that is scored.
        trained_on: The split that the model was trained on.
        fraction: The share of that split that was used.
        on_progress: Called as each stage advances.

    Returns:
        A flag for each sample of the subset, and whether the search was complete. It is not if images are gone or
        have changed: then only bytes and names are compared.
    """
    trained = take_fraction(trained_on, fraction)
    scored, overlap = split.subsets[subset], split.info.overlap
    has_no_overlap = subset != "train" and overlap and not getattr(overlap, f"{subset}_images")
    if has_no_overlap and {sample.sha256 for sample in trained.train} <= {sample.sha256 for sample in split.train}:
        return np.zeros(len(scored), bool), True
    samples = trained.train + scored
    links = same_bytes(samples) + equal_keys((sample.scene or sample).sha256 for sample in samples)
    if trained.info.dataset == split.info.dataset:
        links += same_source(samples)
    is_complete = False
    with suppress(UserError):
        verify_content(workspace, trained_on, on_progress)
        images = [ImageFile(sample, trained.root, trained.info.pixels, workspace.cache) for sample in trained.train]
        images += [ImageFile(sample, split.root, split.info.pixels, workspace.cache) for sample in scored]
        links += same_pixels(images, on_progress)[1]
        is_complete = True
    is_shared = in_earlier_subset(np.repeat([0, 1], [len(trained.train), len(scored)]), links)
    return is_shared[len(trained.train) :], is_complete


def _find_matches(images: Sequence[ImageFile], on_progress: OnProgress) -> list[Match]:
    """Search among images whose bytes all differ, and again among those that have joined large groups."""
    # Freeing one large block makes glibc keep smaller ones. Mapping SIFT's pyramid anew takes a quarter of its time.
    np.empty(30_000_000, np.uint8)
    keypoints = map_in_threads(
        lambda image: image.features().keypoints.copy(), images, "Describing images", on_progress
    )
    searched = np.flatnonzero([len(each) for each in keypoints])
    groups = np.arange(len(images))
    matches: dict[tuple[int, int], Match] = {}
    tried: set[tuple[int, int, bool]] = set()
    for seed in range(_SEARCHES):
        if len(set(groups[searched])) < 2:
            break
        at = searched.tolist()
        rows = candidate_pairs([images[i] for i in at], [keypoints[i] for i in at], groups[at], seed, on_progress)
        pairs = sorted({(at[first], at[second], bool(mirrored)) for first, second, mirrored in rows} - tried)
        tried.update(pairs)
        found = map_in_threads(lambda pair: _match(images, *pair), pairs, "Comparing images", on_progress)
        if not any(found):
            break
        matches |= {(match.first, match.second): match for match in found if match}
        groups = group_numbers(len(images), matches)
        searched = np.flatnonzero(np.bincount(groups)[groups] >= _LARGE_GROUP)
    return [matches[pair] for pair in sorted(matches)]


@contextmanager
def _single_threaded_libraries() -> Iterator[None]:
    """Turn off OpenCV's and BLAS's own threads. Ours fill the cores already, so theirs would only spin."""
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
