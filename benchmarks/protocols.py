"""Time the replicate scores at DIOR's size, or show what separates the protocols on a workspace's oriented runs.

Times are processor time on one thread.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from rsrepro.datasets.geometry import ORIENTED
from rsrepro.metrics.bootstrap import precision_curves, resample
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.metrics.error_kinds import lost_map50
from rsrepro.metrics.matching import compare_plainly
from rsrepro.metrics.scoring import RULES, compare, headline
from rsrepro.runs.find import describe_run
from rsrepro.runs.folder import list_runs
from rsrepro.splits.split import take_fraction
from rsrepro.splits.store import load_split
from rsrepro.workspace import Workspace

CLASSES, DETECTIONS = 20, 300
DIOR_SIZES = {"7:3 validation": (7_039, 57_755), "official test": (11_738, 124_445)}  # Images and objects.


def simulate(images: int, objects: int) -> tuple[Detections, Labels]:
    """Make a good detector's output, which costs the most: 95% of the objects found, near misses, and background."""
    rng = np.random.default_rng(0)

    def anywhere(count: int) -> np.ndarray:
        corners = rng.uniform(0, 750, (count, 2))
        return np.hstack([corners, corners + rng.lognormal(3.3, 0.7, (count, 1))]).astype(np.float32)

    crowding, shares = rng.lognormal(0, 1.2, images), 1 / np.arange(1, CLASSES + 1)
    image_index = np.sort(rng.choice(images, objects, p=crowding / crowding.sum()))
    labels = Labels(image_index, rng.choice(CLASSES, images, p=shares / shares.sum())[image_index], anywhere(objects))
    parts = []
    for share, error, doubt in ((0.95, 0.05, 0.5), *[(1, 0.2, 10)] * 4):
        seen = labels.where(rng.random(objects) < share)
        boxes = seen.boxes + np.sqrt(seen.areas)[:, None] * rng.uniform(-1.7, 1.7, (len(seen), 4)) * error
        parts.append((seen.image_index, seen.class_ids, boxes.astype(np.float32), rng.beta(1, doubt, len(seen))))
    rest = images * DETECTIONS - sum(len(part[0]) for part in parts)
    parts.append((*rng.integers(0, (images, CLASSES), (rest, 2)).T, anywhere(rest), rng.beta(1, 60, rest)))
    detections = Detections(*map(np.concatenate, zip(*parts, strict=True)))
    return detections.where(np.lexsort((-detections.confidences, detections.image_index))), labels


def time_replicates() -> None:
    for name, (images, objects) in DIOR_SIZES.items():
        detections, labels = simulate(images, objects)
        replicates = others = 0.0
        for protocol, rule in RULES.items():
            started = time.process_time()
            comparison = compare(detections, labels, rule)
            resample(comparison, np.arange(images), protocol)
            replicates += (middle := time.process_time()) - started
            precision_curves(comparison, CLASSES, protocol)
            lost_map50(comparison, rule.ap)
            others += time.process_time() - middle
        print(f"{name}, both protocols: replicates {replicates:.1f} s, curves and kinds of error {others:.1f} s")


def compare_overlaps(workspace: Workspace) -> None:
    """Score each run's last detections by both rules with both measures of overlap."""
    for folder in list_runs(workspace):
        if not (folder.state() == "done" and (spec := folder.spec()) and spec.model.oriented):
            continue
        labels = Labels.of(take_fraction(load_split(workspace, spec.split_id), spec.recipe.fraction).val)
        detections = Detections.load(folder.detections("strict"))
        print(describe_run(workspace, spec))
        for protocol, rule in RULES.items():
            for name, overlap in (("ProbIoU", ORIENTED.ultralytics_iou), ("exact IoU", ORIENTED.iou)):
                scores = headline(compare_plainly(detections, labels, overlap, second_choice=rule.second_choice), rule)
                print(f"  {protocol} AP, {name}: mAP50 {scores.map50:.1%}, mAP50:95 {scores.map50_95:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, nargs="?", help="with oriented runs; without one, time the replicates")
    if workspace := parser.parse_args().workspace:
        compare_overlaps(Workspace.open(workspace))
    else:
        time_replicates()


if __name__ == "__main__":
    main()
