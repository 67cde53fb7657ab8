"""Build each batch deterministically from the seed, the epoch and its number, ahead of time in loader processes."""

import logging
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain, tee
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader

from rsrepro.datasets.geometry import boxes_of
from rsrepro.host import SHARED_MEMORY_ADVICE
from rsrepro.models.detector import SizeHW, Targets
from rsrepro.models.inference import STRIDE, LetterboxParams, canvas_size, letterbox, network_input
from rsrepro.splits.split import Split
from rsrepro.studies.recipe import Recipe
from rsrepro.training.augmentation import Augmenter
from rsrepro.training.images import ImageCache
from rsrepro.training.job import CACHE_BYTES
from rsrepro.training.schedule import Schedule

# The shares of the free memory that cached images take by default. An epoch reads a training image up to eight times.
TRAIN_MEMORY_SHARE, VAL_MEMORY_SHARE = 0.6, 0.2


class BatchIndex(NamedTuple):
    """The position of a batch in a run."""

    epoch: int
    number: int  # Among the epoch's batches of that subset.
    subset: Literal["train", "val", "test"] = "train"
    ends_epoch: bool = False


class Batch(NamedTuple):
    """Images and their objects, on the host."""

    pixels: Tensor  # (batch, height, width, 3) RGB bytes.
    targets: Targets
    placements: dict[int, LetterboxParams]  # By each image's position in its subset. Empty in training.

    def on(self, device: torch.device) -> tuple[Tensor, Targets]:
        """Return the network's input and the targets, on the device."""
        return network_input(self.pixels, device), Targets(*(t.to(device, non_blocking=True) for t in self.targets))


class Batches(torch.utils.data.Dataset):
    """All the batches of a cohort, as a dataset that is indexed by `BatchIndex`.

    Args:
        split: The split, after any `fraction` was taken.
        recipe: Any of the cohort's recipes. Only its `LOADER_KEYS` are read.
        seed: Decides the order of the images and their augmentation.
        cache: The folder for resized images.
        threads: How many threads fill that cache.
        cache_bytes: The most that it may hold of each subset. With None, that follows the free memory and disk.
    """

    def __init__(
        self,
        split: Split,
        recipe: Recipe,
        seed: int,
        cache: Path,
        threads: int = 1,
        cache_bytes: int | None = CACHE_BYTES,
    ) -> None:
        self._schedule, self._seed = Schedule(recipe, len(split.train)), seed
        subsets = (split.train, cache, TRAIN_MEMORY_SHARE), (split.val, cache, VAL_MEMORY_SHARE), (split.test, None, 0)
        train, val, test = (
            ImageCache(split.root, samples, split.info.pixels, recipe.imgsz, folder, threads, cache_bytes, share)
            for samples, folder, share in subsets
        )
        self.training_images = train
        self._augmenters = {mix: Augmenter(train, recipe, mix=mix) for mix in (True, False)}
        self._scored = {"val": EvaluationBatches(val, recipe.batch), "test": EvaluationBatches(test, recipe.batch)}

    def indices(self, first_epoch: int = 0, first_step: int = 0) -> Iterator[BatchIndex]:
        """Yield the index of each batch that is left in the run, in order.

        `first_step` may be the first step of the epoch after `first_epoch`, if that epoch's validation is still due.
        """
        steps, epochs = self._schedule.steps_per_epoch, self._schedule.recipe.epochs
        for epoch in range(first_epoch, epochs):
            val_batches = len(self._scored["val"]) if self._schedule.validates(epoch) else 0
            for number in range(max(first_step - epoch * steps, 0), steps):
                yield BatchIndex(epoch, number, "train", number == steps - 1 and not val_batches)
            # The test subset comes before the last validation, which ends the run, so resuming simply repeats both.
            for number in range(len(self._scored["test"]) if epoch == epochs - 1 else 0):
                yield BatchIndex(epoch, number, "test")
            for number in range(val_batches):
                yield BatchIndex(epoch, number, "val", number == val_batches - 1)

    def __getitem__(self, index: BatchIndex) -> Batch:
        if index.subset != "train":
            return self._scored[index.subset][index.number]
        recipe, augmenter = self._schedule.recipe, self._augmenters[self._schedule.mixes_images(index.epoch)]
        # RandomState's streams, unlike Generator's, are promised to stay the same across NumPy releases.
        order = np.random.RandomState([self._seed, index.epoch]).permutation(len(augmenter))
        positions = order[index.number * recipe.batch :][: recipe.batch].tolist()
        pixels = np.empty((len(positions), recipe.imgsz, recipe.imgsz, 3), np.uint8)
        class_ids, boxes = [], []
        for canvas, position in zip(pixels, positions, strict=True):
            image, its_ids, its_boxes = augmenter(self._seed, index.epoch, position)
            cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=canvas)
            class_ids.append(its_ids)
            boxes.append(its_boxes)
        return Batch(torch.from_numpy(pixels), _targets(class_ids, boxes), {})


class EvaluationBatches:
    """Batches as in Ultralytics' validation: twice the training size, of images with like shapes, to pad little."""

    def __init__(self, images: ImageCache, training_batch: int) -> None:
        self._images, size = images, 2 * training_batch
        by_shape = np.argsort([sample.height / sample.width for sample in images.samples], kind="stable").tolist()
        groups = [by_shape[start : start + size] for start in range(0, len(by_shape), size)]
        # Largest first, so that the others fit in the GPU memory that it leaves.
        self._groups = sorted(groups, key=lambda group: -len(group) * math.prod(self._canvas(group)))

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, number: int) -> Batch:
        indices, imgsz = self._groups[number], self._images.imgsz
        samples = [self._images.samples[index] for index in indices]
        canvas_hw = self._canvas(indices)
        placements = [LetterboxParams.centred((sample.height, sample.width), imgsz, canvas_hw) for sample in samples]
        boxes = [placement.to_canvas(boxes_of([s])) for placement, s in zip(placements, samples, strict=True)]
        return Batch(
            letterbox([self._images[index] for index in indices], placements, canvas_hw),
            _targets([sample.class_ids for sample in samples], boxes),
            dict(zip(indices, placements, strict=True)),
        )

    def _canvas(self, indices: Sequence[int]) -> SizeHW:
        samples = (self._images.samples[index] for index in indices)
        return canvas_size([(sample.height, sample.width) for sample in samples], self._images.imgsz, STRIDE // 2)


def load_batches(
    batches: Any, indices: Iterable[BatchIndex], workers: int, *, pinned: bool
) -> Generator[tuple[BatchIndex, Batch], None, None]:
    """Yield each index with its batch. One queue serves training and validation, so loaders never pause between them.

    Args:
        batches: The cohort's `Batches`, or any other mapping from an index to a `Batch`.
        indices: Which of them to load, in order.
        workers: The number of loader processes. With 0, this process builds each batch when it is needed.
        pinned: Whether to pin the batches' memory, for quick copies to a GPU.
    """
    if "forkserver" in multiprocessing.get_all_start_methods():
        # The server imports torch once, where spawning would import it for every loader of every cohort.
        context: multiprocessing.context.BaseContext = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
    else:
        context = multiprocessing.get_context("spawn")
    ours, loaders = tee(indices)
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=loaders,
        collate_fn=_shared,
        num_workers=workers,
        pin_memory=pinned,
        worker_init_fn=_tie_to_parent,
        multiprocessing_context=context if workers else None,
    )
    for index, batch in zip(ours, loader, strict=True):
        if batch is None:
            break
        yield index, batch
    else:
        return
    logging.getLogger(__name__).warning(
        "Shared memory is full, so training goes on without loader processes, more slowly. %s", SHARED_MEMORY_ADVICE
    )
    yield from load_batches(batches, chain([index], ours), workers=0, pinned=pinned)


def _targets(class_ids: Sequence[NDArray], boxes: Sequence[NDArray]) -> Targets:
    image_index = np.repeat(np.arange(len(class_ids)), list(map(len, class_ids)))
    return Targets(
        torch.from_numpy(image_index).long(),
        torch.from_numpy(np.concatenate(class_ids)).long(),
        torch.from_numpy(np.concatenate(boxes)).float(),
    )


def _shared(batch: Any) -> Any:
    """Move a loader's batch to shared memory, or return None if there is no room.

    Left to the loader's queue, this would happen in a thread whose error is lost, and training would wait for ever.
    """
    try:
        for tensor in (batch.pixels, *batch.targets) if torch.utils.data.get_worker_info() else ():
            tensor.share_memory_()
    except RuntimeError:
        return None
    return batch


def _tie_to_parent(worker: int) -> None:
    """Ignore Ctrl-C, since the trainer must save checkpoints first, and exit when the trainer does or is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def follow() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
