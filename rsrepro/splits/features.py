"""Describe images by their SIFT features (Lowe, IJCV 2004), and search for the pairs that may overlap.

Each feature looks up its nearest neighbours in other images through an inverted file: k-means sorts the features into
blocks on disk, and each block into cells. Two images are a candidate pair if several such neighbours agree on one
shift, rotation and scale. `matching.py` then verifies the candidates.
"""

import struct
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from rsrepro.datasets.files import map_in_threads
from rsrepro.datasets.images import pixel_budget, read_image
from rsrepro.datasets.record import Pixels, Sample
from rsrepro.files import write_atomically
from rsrepro.records import digest
from rsrepro.utils import OnProgress, silent

Bytes = NDArray[np.uint8]
Indices = NDArray[np.int64]
Vectors = NDArray[np.float32]

SPAN = 255  # Positions run from 0 to this along an image's longer side.
CODE_BYTES = 32
_VERSION = 1  # Raise it when features change, so that cached ones are not used.
_AREA_PX = 70_000  # Images are reduced to this area before their features are found.
_THUMBNAIL_AREA_PX = 20_000
_FEATURES = 480
_BLANK_LEVELS = 3  # Within so few grey levels, nothing reaches SIFT's threshold of contrast.
_LEVELS = (4, 18, 55)  # These cut a descriptor's values into four levels that are about equally common.
_SIZE_STEPS = 16  # A keypoint's size is stored with this many steps for each doubling.

# A mirror image has the same descriptor values in another order. Each descriptor is stored in a canonical order.
_MIRROR = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()
_LEAN = np.repeat([1.0, 1.0, -1.0, -1.0], 32)
_SHIFTS = np.array([0, 2, 4, 6], np.uint8)
_UNPACKED = (np.arange(256)[:, None] >> _SHIFTS & 3).astype(np.float32)
_HEADER = struct.Struct("<II")  # A checksum of the rest, and the number of features.

_BLOCK_SIZE = 450_000  # Features that are in memory at once, on average.
_CELL_SIZE = 500
_EXACT_SIZE = 8_000  # Up to this many features, each is compared with all the others.
_CELLS_PROBED = 2
_DIMENSIONS = 48  # The search uses this many principal components of the descriptors.
_NEIGHBOURS = 2
_SAMPLES_PER_CENTRE = 24
_DISTANCES_AT_ONCE = 1_000_000
_IMAGES_AT_ONCE = 128
_VOTES_COMPARED = 8
_LEAST_AGREEING = 2
_CANDIDATES_PER_IMAGE = 6

_RECORD = np.dtype([("feature", np.int32), ("group", np.int32), ("code", np.uint8, CODE_BYTES)])


@dataclass(frozen=True)
class Features:
    """One image's SIFT features, and a small grey copy of the image."""

    keypoints: Bytes  # (n, 4): x, y, the angle, and twice the logarithm of the size, plus 1 if the code is mirrored.
    codes: Bytes  # (n, 32): descriptors with two bits for each value.
    jpeg: bytes  # The thumbnail.

    def descriptors(self, mirrored: bool = False) -> NDArray[np.float32]:
        """Return the (n, 128) descriptors of the image, or of its mirror image."""
        values = _unpack(self.codes)
        turned = _is_mirrored(self.keypoints) != mirrored
        values[turned] = values[turned][:, _MIRROR]
        return values

    def thumbnail(self) -> NDArray:
        return np.asarray(cv2.imdecode(np.frombuffer(self.jpeg, np.uint8), cv2.IMREAD_GRAYSCALE))


@dataclass(frozen=True)
class ImageFile:
    """An image file, and where its features are cached."""

    sample: Sample
    root: Path
    pixels: Pixels | None
    cache: Path

    def features(self) -> Features:
        """Return the image's features from the cache. A missing or damaged entry is computed and stored."""
        file = self.cache.joinpath(_cache_folder(self.pixels), self.sample.sha256[:2], self.sample.sha256)
        stored = file.read_bytes() if file.exists() else b""
        if len(stored) < _HEADER.size or _HEADER.unpack_from(stored)[0] != zlib.crc32(stored[_HEADER.size :]):
            rows, jpeg = _extract(self.read(_AREA_PX, grey=True))
            body = rows.tobytes() + jpeg
            write_atomically(file, stored := _HEADER.pack(zlib.crc32(body), len(rows)) + body)
        size = _HEADER.unpack_from(stored)[1] * (4 + CODE_BYTES)
        rows = np.frombuffer(stored, np.uint8, size, _HEADER.size).reshape(-1, 4 + CODE_BYTES)
        return Features(rows[:, :4], rows[:, 4:], stored[_HEADER.size + size :])

    def read(self, area_px: int, grey: bool = False) -> NDArray:
        """Read the image, reduced to no more than this many pixels."""
        with pixel_budget.holding(self.sample.width * self.sample.height):
            image = read_image(self.root / self.sample.path, self.pixels)
            return _downscale(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if grey else image, area_px)


def candidate_pairs(
    images: Sequence[ImageFile], keypoints: Sequence[Bytes], groups: Indices, seed: int, on_progress: OnProgress
) -> Indices:
    """Find images of different groups that may overlap.

    Args:
        images: The images, whose features are cached already.
        keypoints: Each image's keypoints.
        groups: A number for each image. Images with one number are known to belong together.
        seed: Chooses the cells, so that another search misses other neighbours.
        on_progress: Called as each stage advances.

    Returns:
        An (n, 3) array with a row for each pair: the earlier image, the later image, and 1 if one is mirrored.
    """
    batches = [
        range(first, min(first + _IMAGES_AT_ONCE, len(images))) for first in range(0, len(images), _IMAGES_AT_ONCE)
    ]
    starts = np.cumsum([0, *map(len, keypoints)])
    neighbours = np.full((starts[-1], _NEIGHBOURS), -1, np.int32)
    with tempfile.TemporaryDirectory(dir=images[0].cache, prefix="search-") as folder:
        blocks = _write_blocks(images, batches, starts, groups, Path(folder), seed, on_progress)
        for done, block in enumerate(blocks):
            on_progress("Searching for overlapping images", done, len(blocks))
            records = np.fromfile(block, _RECORD)
            nearest = _nearest(records["code"], records["group"], seed)
            neighbours[records["feature"]] = np.where(nearest < 0, -1, records["feature"][nearest])
        on_progress("Searching for overlapping images", len(blocks), len(blocks))
    joined = np.concatenate(keypoints)
    pairs = map_in_threads(lambda batch: _vote_for_pairs(batch, neighbours, joined, starts), batches, "", silent)
    return np.unique(np.concatenate(pairs), axis=0)


@cache
def _cache_folder(pixels: Pixels | None) -> str:
    return f"features-{digest([_VERSION, cv2.__version__, pixels and pixels.model_dump()])}"


def _extract(grey: NDArray) -> tuple[Bytes, bytes]:
    """Return a row of keypoint and code for each feature, and the thumbnail as JPEG."""
    jpeg = cv2.imencode(".jpg", _downscale(grey, _THUMBNAIL_AREA_PX), [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()
    # With less blur than SIFT's usual 1.6, a small image gives the features of a larger one in a third of the time.
    sift = cv2.SIFT.create(_FEATURES, contrastThreshold=0.02, sigma=1.2)
    # A blank has no features, and SIFT is slowest on it, since every pixel is an extremum.
    found, values = sift.detectAndCompute(grey, None) if np.ptp(grey) > _BLANK_LEVELS else ((), None)
    if not found or values is None:
        return np.zeros((0, 4 + CODE_BYTES), np.uint8), jpeg
    x, y, angle, size = np.array([(*point.pt, point.angle, point.size) for point in found[:_FEATURES]]).T
    levels = np.asarray(np.sum([values[:_FEATURES] >= level for level in _LEVELS], axis=0, dtype=np.uint8))
    mirrored = levels @ _LEAN < 0
    levels[mirrored] = levels[mirrored][:, _MIRROR]
    scale = SPAN / max(grey.shape)
    steps = np.rint((np.log2(size * scale) + 1) * _SIZE_STEPS).clip(0, 127)
    keypoints = np.column_stack(
        [(x + 0.25) * scale, (y + 0.25) * scale, np.rint(angle / 360 * 256) % 256, 2 * steps + mirrored]
    )
    codes = (levels.reshape(-1, CODE_BYTES, 4) << _SHIFTS).sum(axis=2)
    return np.hstack([np.rint(keypoints), codes]).astype(np.uint8), jpeg


def _downscale(image: NDArray, area_px: float) -> NDArray:
    height, width = image.shape[:2]
    scale = min((area_px / (width * height)) ** 0.5, 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _unpack(codes: Bytes) -> Vectors:
    """Expand (n, 32) codes to (n, 128) descriptors with the values 0 to 3."""
    return _UNPACKED.take(codes, axis=0).reshape(len(codes), 128)


def _is_mirrored(keypoints: Bytes) -> NDArray[np.bool_]:
    return keypoints[:, 3] % 2 == 1


def _keypoint_frames(keypoints: Bytes, mirrored: NDArray[np.bool_] | bool = False) -> tuple[NDArray, NDArray]:
    """Return each keypoint's position, and its size and direction, as complex numbers. Mirroring conjugates both."""
    x, y, angle, size = keypoints.T.astype(np.float32)
    sign = np.where(mirrored, -1j, 1j).astype(np.complex64)
    return x + sign * y, np.exp(size // 2 * (np.log(2) / _SIZE_STEPS) + sign * angle * (np.pi / 128))


def _write_blocks(
    images: Sequence[ImageFile],
    batches: Sequence[range],
    starts: Indices,
    groups: Indices,
    folder: Path,
    seed: int,
    on_progress: OnProgress,
) -> list[Path]:
    """Sort all features into files of similar features, each small enough for memory, and return the files."""
    count, centres = -(-starts[-1] // _BLOCK_SIZE), None
    if count > 1:
        drawn = np.random.RandomState(seed).permutation(np.flatnonzero(np.diff(starts)))[: 20 * count]
        centres = _centres(
            _unpack(np.concatenate([images[index].features().codes[::20] for index in drawn])), count, seed
        )
    for batch in batches:
        records = np.empty(starts[batch.stop] - starts[batch.start], _RECORD)
        records["feature"] = np.arange(starts[batch.start], starts[batch.stop])
        records["group"] = np.repeat(groups[batch], np.diff(starts[batch.start : batch.stop + 1]))
        records["code"] = np.concatenate([images[index].features().codes for index in batch])
        blocks = (
            np.zeros(len(records), np.int64)
            if centres is None
            else _closest(_unpack(records["code"]), centres, 1)[0][:, 0]
        )
        for block, members in enumerate(_members(blocks, count)):
            with (folder / f"{block:06}").open("ab") as file:
                records[members].tofile(file)
        on_progress("Sorting features", batch.stop, len(images))
    return sorted(folder.iterdir())


def _nearest(codes: Bytes, groups: NDArray[np.int32], seed: int) -> Indices:
    """Return each feature's nearest features of other groups, by their rows, or -1 where there are too few."""
    if len(codes) <= _EXACT_SIZE:
        return _closest(_unpack(codes), _unpack(codes), _NEIGHBOURS, groups, groups)[0]
    count = len(codes) // _CELL_SIZE
    sample = _unpack(codes[np.random.RandomState(seed).randint(len(codes), size=_SAMPLES_PER_CENTRE * count)])
    axes = np.linalg.eigh(np.cov(sample.T))[1][:, -_DIMENSIONS:].astype(np.float32)
    centres = _centres(sample @ axes, count, seed)
    vectors, probed = np.empty((len(codes), _DIMENSIONS), np.float32), np.empty((len(codes), _CELLS_PROBED), np.int64)

    def assign(start: int) -> None:
        rows = slice(start, start + _EXACT_SIZE)
        vectors[rows] = _unpack(codes[rows]) @ axes
        probed[rows] = _closest(vectors[rows], centres, _CELLS_PROBED)[0]

    map_in_threads(assign, range(0, len(codes), _EXACT_SIZE), "", silent)
    found = np.full((probed.size, _NEIGHBOURS), -1, np.int64)
    distances = np.full(found.shape, np.inf, np.float32)

    def search(cell: tuple[Indices, Indices]) -> None:
        members, probes = cell
        # A mark that thousands of images share would fill a cell, and make the search quadratic.
        members, queries = members[:: len(members) // (8 * _CELL_SIZE) + 1], probes // _CELLS_PROBED
        if len(members):
            rows, distances[probes] = _closest(
                vectors[queries], vectors[members], _NEIGHBOURS, groups[queries], groups[members]
            )
            found[probes] = np.where(rows < 0, -1, members[rows])

    map_in_threads(
        search, list(zip(_members(probed[:, 0], count), _members(probed.ravel(), count), strict=True)), "", silent
    )
    best = distances.reshape(len(codes), -1).argsort(axis=1, kind="stable")[:, :_NEIGHBOURS]
    return np.take_along_axis(found.reshape(len(codes), -1), best, axis=1)


def _centres(sample: Vectors, count: int, seed: int) -> Vectors:
    """Return up to `count` k-means centres."""
    from sklearn.cluster import KMeans  # It takes a second to import, and small datasets do not need it.

    distinct = np.unique(sample, axis=0)
    with threadpool_limits(1):  # The order in which threads add up would change the result.
        kmeans = KMeans(min(count, len(distinct)), init="random", n_init=1, max_iter=4, random_state=seed)
        return kmeans.fit(distinct).cluster_centers_


def _closest(
    queries: Vectors,
    targets: Vectors,
    count: int,
    query_groups: NDArray | None = None,
    target_groups: NDArray | None = None,
) -> tuple[Indices, Vectors]:
    """Return each query's nearest targets outside its group, or -1, and values that sort as their distances do."""
    found, values = np.empty((len(queries), count), np.int64), np.empty((len(queries), count), np.float32)
    # With a column of ones, one product gives half of the squared distance, less what depends on the query alone.
    weights = np.vstack([-targets.T, (targets**2).sum(axis=1) / 2])
    queries = np.hstack([queries, np.ones((len(queries), 1), np.float32)])
    step = _DISTANCES_AT_ONCE // max(len(targets), 1) // 4 + 1
    for start in range(0, len(queries), step):
        rows = slice(start, start + step)
        distances = queries[rows] @ weights
        if query_groups is not None:
            np.copyto(distances, np.inf, where=query_groups[rows, None] == target_groups)
        for rank in range(count):
            best = np.arange(len(distances)), distances.argmin(axis=1)
            found[rows, rank], values[rows, rank] = best[1], distances[best]
            distances[best] = np.inf
    return np.where(np.isinf(values), -1, found), values


def _members(labels: Indices, count: int) -> list[Indices]:
    """Return the rows that have each of the labels 0 to `count` - 1."""
    return np.split(
        np.argsort(labels.astype(np.uint16), kind="stable"), np.cumsum(np.bincount(labels, minlength=count))[:-1]
    )


def _vote_for_pairs(batch: range, neighbours: NDArray[np.int32], keypoints: Bytes, starts: Indices) -> Indices:
    """Count each neighbour as a vote for a similarity transform. Return each image's best supported pairs."""
    theirs = neighbours[starts[batch.start] : starts[batch.stop]].ravel()
    ours = starts[batch.start] + np.flatnonzero(theirs >= 0) // _NEIGHBOURS
    theirs = theirs[theirs >= 0]
    mirrored = _is_mirrored(keypoints[ours]) != _is_mirrored(keypoints[theirs])
    first, second = (np.searchsorted(starts, features, side="right") - 1 for features in (ours, theirs))
    (source, source_axis), (target, target_axis) = (
        _keypoint_frames(keypoints[ours], mirrored),
        _keypoint_frames(keypoints[theirs]),
    )
    turn = (target_axis / source_axis).astype(np.complex64)  # The rotation and scale.
    pair = (first * len(starts) + second) * 2 + mirrored  # One number for the two images and the mirroring.
    # Sort by pair and angle, so that votes which agree are neighbours. Angles wrap far from any multiple of 90°.
    order = np.argsort(pair * 64 + (np.angle(turn * np.exp(1j)) * 10 + 32).astype(np.int64), kind="stable")
    pair, source, target, turn = pair[order], source[order], target[order], turn[order]

    # A vote is supported by each of the next votes that predicts its position under their common rotation and scale.
    support = np.zeros(len(pair), np.int64)
    for lag in range(1, _VOTES_COMPARED + 1):
        a = np.flatnonzero(pair[:-lag] == pair[lag:])
        a = a[np.abs(turn[a] - turn[a + lag]) < 0.3 * np.abs(turn[a])]
        b = a + lag
        expected, seen = (source[b] - source[a]) * (turn[a] + turn[b]) / 2, target[b] - target[a]
        agree = (np.abs(expected - seen) < 1.5 + 0.15 * np.abs(seen)) & (np.abs(seen) > 3)
        support[a[agree]] += 1
    pairs, index = np.unique(pair[support > 0], return_inverse=True)
    scores = np.bincount(index, support[support > 0])
    pairs, scores = pairs[scores >= _LEAST_AGREEING], scores[scores >= _LEAST_AGREEING]
    pairs = pairs[np.lexsort([-scores, pairs // 2 // len(starts)])]
    first, second = np.divmod(pairs // 2, len(starts))
    best = np.arange(len(pairs)) - np.searchsorted(first, first) < _CANDIDATES_PER_IMAGE
    return np.column_stack([np.minimum(first, second), np.maximum(first, second), pairs % 2])[best]
