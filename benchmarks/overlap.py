"""Measure the search for overlapping images: its recall and CPU time on a dataset, or its growth on made-up data.

python -m benchmarks.overlap dataset NAME SOURCE
python -m benchmarks.overlap dataset NAME SOURCE --pairs [--oriented]    its line of known_pairs.json
python -m benchmarks.overlap growth 2000 8000
"""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from rsrepro.datasets.read import read_dataset
from rsrepro.splits.features import CODE_BYTES, Features, ImageFile, candidate_pairs
from rsrepro.splits.matching import same_pixels
from rsrepro.splits.overlap import content_key, find_overlap
from rsrepro.splits.split import in_content_order
from rsrepro.utils import silent

REFERENCE_INLIERS = 10
CANDIDATES_PER_IMAGE = 12
FEATURES, SHARED_FEATURES = 480, 40


def reference_pairs(images: Sequence[ImageFile]) -> list[tuple[int, int]]:
    """Find pairs the slow way: 400 SIFT features at 512 px, FLANN, and a similarity with ten distinct inliers."""
    found = []
    for image in images:
        grey = image.read(2**30, grey=True)
        scale = min(512 / max(grey.shape), 1)
        small = cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        points, values = cv2.SIFT.create(400).detectAndCompute(small, None)
        found.append((np.array([p.pt for p in points], np.float32), values if points else np.zeros((0, 128), "f4")))
    values = np.concatenate([each for _, each in found])
    owners = np.repeat(np.arange(len(found)), [len(each) for _, each in found])
    nearest = cv2.flann.Index(values, {"algorithm": 1, "trees": 4}).knnSearch(values, 6, params={"checks": 48})[0]
    votes = np.unique(
        np.column_stack([np.repeat(np.arange(len(values)), 6), owners[nearest.ravel().astype(int)]]), axis=0
    )
    votes = np.sort(np.column_stack([owners[votes[:, 0]], votes[:, 1]]), axis=1)
    pairs, counts = np.unique(votes[votes[:, 0] != votes[:, 1]], axis=0, return_counts=True)
    likeliest = pairs[np.argsort(-counts)[: CANDIDATES_PER_IMAGE * len(images)]].tolist()
    return [(a, b) for a, b in likeliest if _inliers(*found[a], *found[b]) >= REFERENCE_INLIERS]


def _inliers(points: NDArray, values: NDArray, other_points: NDArray, other_values: NDArray) -> int:
    if min(len(points), len(other_points)) < REFERENCE_INLIERS:
        return 0
    distances = (values**2).sum(axis=1)[:, None] + (other_values**2).sum(axis=1) - 2 * values @ other_values.T
    best, second = np.partition(distances, 1, axis=1)[:, :2].T
    clear = best < 0.8**2 * second
    if clear.sum() < REFERENCE_INLIERS:
        return 0
    ends = points[clear], other_points[distances.argmin(axis=1)[clear]]
    fitting = cv2.estimateAffinePartial2D(*ends, ransacReprojThreshold=3)[1].ravel() > 0
    return min(len(np.unique(end[fitting].round(), axis=0)) for end in ends)


def print_known_pairs(name: str, source: Path, cache: Path, oriented: bool) -> None:
    """Print a dataset's line of known_pairs.json. A released line must stay, since split ids follow it."""
    dataset = read_dataset(name, source, oriented=oriented)
    samples = list({each.sha256: each for each in in_content_order(dataset.samples, dataset.classes)}.values())
    matches = same_pixels([ImageFile(sample, dataset.root, dataset.pixels, cache) for sample in samples], silent)
    ranks = np.argsort(np.argsort([sample.sha256 for sample in samples])).tolist()
    entry = {"dataset": name, "pairs": sorted(sorted((ranks[first], ranks[second])) for first, second, _ in matches)}
    print(f'"{content_key(samples)}":{json.dumps(entry, separators=(",", ":"))}')


def measure_dataset(name: str, source: Path, cache: Path) -> None:
    dataset = read_dataset(name, source)
    samples = in_content_order(dataset.samples, dataset.classes)  # As in `split`: the search depends on the order.
    images = [ImageFile(sample, dataset.root, dataset.pixels, cache) for sample in samples]
    for state in ("empty", "full"):
        started = time.process_time()
        with mock.patch("rsrepro.splits.overlap.known_pairs", return_value=None):
            evidence = find_overlap(images, silent, only_groups=True)
        print(f"CPU with the cache {state}: {1000 * (time.process_time() - started) / len(images):.1f} ms an image")
    groups = evidence.groups
    sizes = [size for size in np.bincount(groups).tolist() if size > 1]
    print(f"{sum(sizes)} images lie in {len(sizes)} groups of up to {max(sizes, default=1)}.")
    reference = reference_pairs(images)
    missed = [(a, b) for a, b in reference if groups[a] != groups[b]]
    print(f"Of the reference's {len(reference)} pairs, {len(missed)} are not in one group:")
    for a, b in missed:
        print(f"  {samples[a].path} | {samples[b].path}")


@dataclass(frozen=True)
class MadeUpImage:
    """Has random features. The images 10 n and 10 n + 1 share some of theirs, each slightly changed."""

    number: int
    cache: Path

    def features(self) -> Features:
        rows = self._rows(self.number)
        if self.number % 10 == 1:
            rows[:SHARED_FEATURES, :-4] = self._rows(self.number - 1)[:SHARED_FEATURES, :-4]
        return Features(rows[:, :4], rows[:, 4:], b"")

    @staticmethod
    def _rows(seed: int) -> NDArray[np.uint8]:
        return np.random.default_rng(seed).integers(256, size=(FEATURES, 4 + CODE_BYTES), dtype=np.uint8)


def measure_growth(counts: Sequence[int], cache: Path) -> None:
    for count in sorted(counts):
        images: list[Any] = [MadeUpImage(number, cache) for number in range(count)]
        keypoints = [image.features().keypoints.copy() for image in images]
        started = time.process_time()
        with threadpool_limits(1):
            pairs = candidate_pairs(images, keypoints, np.arange(count), 0, silent)
        cpu_ms = 1000 * (time.process_time() - started) / count
        planted = ((pairs[:, 0] % 10 == 0) & (pairs[:, 1] == pairs[:, 0] + 1)).sum()
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(f"{count} images: {cpu_ms:.1f} ms each, peak {peak_mb} MB, {planted} of {count // 10} pairs", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    on_dataset = commands.add_parser("dataset")
    on_dataset.add_argument("name")
    on_dataset.add_argument("source", type=Path)
    on_dataset.add_argument("--pairs", action="store_true")
    on_dataset.add_argument("--oriented", action="store_true")
    commands.add_parser("growth").add_argument("counts", type=int, nargs="+")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        if options.command == "dataset" and options.pairs:
            print_known_pairs(options.name, options.source, Path(cache), options.oriented)
        elif options.command == "dataset":
            measure_dataset(options.name, options.source, Path(cache))
        else:
            measure_growth(options.counts, Path(cache))


if __name__ == "__main__":
    main()
