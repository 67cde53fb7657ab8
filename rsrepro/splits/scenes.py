"""Count the scenes that a score really rests on. A few crowded scenes, or a rare class, can decide most of it."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from rsrepro.splits.info import SUBSET_WORDS, Subset
from rsrepro.splits.split import Split, count_objects

FEW_SCENES = 10


def objects_by_scene(split: Split, subset: Subset) -> NDArray[np.int64]:
    """Count a subset's objects, as (scenes, classes)."""
    scenes = split.scene_numbers(subset)
    objects = np.zeros((scenes.max() + 1, len(split.info.classes)), np.int64)
    np.add.at(objects, scenes, count_objects(split.subsets[subset], len(split.info.classes)))
    return objects


def class_scenes(objects: NDArray[np.int64]) -> list[float]:
    """Return, for each class, how many scenes of equal size would be as noisy as its real ones (Kish's formula).

    `objects` is (scenes, classes). A class in two or more scenes counts at least two, since its noise can be estimated.
    """
    equal_scenes = objects.sum(0) ** 2 / (objects**2).sum(0).clip(min=1)
    return np.maximum(equal_scenes, (objects > 0).sum(0).clip(max=2)).tolist()


def few_scenes_warnings(folds: Sequence[Split]) -> list[str]:
    """Warn where few scenes carry the reported score, in a plain split or in the worst of its folds."""
    info = folds[0].info
    subset: Subset = "test" if info.test_images else "val"
    each_fold = [objects_by_scene(fold, subset) for fold in folds]
    counts = [effective_scenes(len(objects), class_scenes(objects)) for objects in each_fold]
    scenes, objects = min(counts), each_fold[counts.index(min(counts))]
    if scenes >= FEW_SCENES or not objects.any():
        return []
    by_class = class_scenes(objects)
    # A class in one scene does not lower the count, so it is named only if every class lies in one scene.
    weakest = min(np.flatnonzero(by_class), key=lambda index: (by_class[index] < 2, by_class[index]))
    largest = np.sort(objects[:, weakest])[::-1].cumsum()
    crowded = int(np.searchsorted(largest, largest[-1] / 2)) + 1
    of_fold = " of a fold" if len(folds) > 1 and subset == "val" else ""
    cause = (
        f"the {len(objects):,} {SUBSET_WORDS[subset]} scenes{of_fold} count as {scenes}, since {crowded} of them "
        f"{'holds' if crowded == 1 else 'hold'} {largest[crowded - 1]:,} of the {largest[-1]:,} objects of "
        f"{info.classes[weakest]}"
    )
    if len(objects) == 1:
        cause = f"the {SUBSET_WORDS[subset]} subset{of_fold} is a single scene"
    return [
        f"Few scenes carry the score: {cause}. Intervals will be wide, whatever the number of seeds."
        + (" With --folds 3, every scene is scored." if len(folds) == 1 and subset == "val" else "")
    ]


def effective_scenes(scenes: int, by_class: Iterable[float]) -> int:
    """Count the scenes that a mean over classes rests on, given each class's `class_scenes`.

    A class in k scenes adds a variance in proportion to 1/k, which is known with k − 1 degrees of freedom. So rare
    classes add the most variance, and theirs is the least certain. Satterthwaite's rule combines the classes.
    """
    counts = np.array([count for count in by_class if count > 1], float)
    if not len(counts):
        return scenes
    return min(scenes, 1 + round((1 / counts).sum() ** 2 / (counts**-2 / (counts - 1)).sum()))
