"""Any batch of a run, made from its ticket alone."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rsrepro.evaluation.inference import STRIDE, Placement, canvas_size, letterbox
from rsrepro.models.detector import SizeHW, Targets
from rsrepro.training.augmentation import Augmenter
from rsrepro.training.pictures import Pictures
from rsrepro.training.schedule import Schedule


class Ticket(NamedTuple):
    epoch: int
    number: int  # Among the epoch's training batches, or among its validation batches.
    validation: bool
    ends_epoch: bool


class Batch(NamedTuple):
    ticket: Ticket
    pixels: Tensor  # (batch, height, width, 3) RGB bytes.
    targets: Targets
    placements: dict[int, Placement]  # For validation, by position among the samples.


class Batches(torch.utils.data.Dataset):
    def __init__(self, train: Pictures, val: Pictures, schedule: Schedule, seed: int) -> None:
        self._val, self._schedule, self._seed = val, schedule, seed
        self._augmenters = {mix: Augmenter(train, schedule.recipe, mix=mix) for mix in (True, False)}
        # As in Ultralytics: twice the batch, of pictures with like shapes, so that little is padding.
        by_shape = np.argsort([sample.height / sample.width for sample in val.samples], kind="stable").tolist()
        size = 2 * schedule.recipe.batch
        groups = [by_shape[start : start + size] for start in range(0, len(by_shape), size)]
        # Largest first, so that the others fit in the GPU memory that it leaves.
        self._val_groups = sorted(groups, key=lambda group: -len(group) * math.prod(self._canvas(group)))

    def tickets(self, first_epoch: int, first_step: int) -> Iterator[Ticket]:
        """The rest of the run. `first_step` may be the one after `first_epoch`, if its validation is still due."""
        steps, groups = self._schedule.steps_per_epoch, len(self._val_groups)
        for epoch in range(first_epoch, self._schedule.recipe.epochs):
            validates = self._schedule.validates(epoch)
            for number in range(max(first_step - epoch * steps, 0), steps):
                yield Ticket(epoch, number, validation=False, ends_epoch=number == steps - 1 and not validates)
            for number in range(groups if validates else 0):
                yield Ticket(epoch, number, validation=True, ends_epoch=number == groups - 1)

    def __getitem__(self, ticket: Ticket) -> Batch:
        return self._validation(ticket) if ticket.validation else self._training(ticket)

    def _training(self, ticket: Ticket) -> Batch:
        recipe, augmenter = self._schedule.recipe, self._augmenters[self._schedule.mixes_images(ticket.epoch)]
        # RandomState's streams, unlike Generator's, are promised to stay the same across NumPy releases.
        order = np.random.RandomState([self._seed, ticket.epoch]).permutation(len(augmenter))
        indices = order[ticket.number * recipe.batch :][: recipe.batch].tolist()
        pixels = np.empty((len(indices), recipe.imgsz, recipe.imgsz, 3), np.uint8)
        class_ids, boxes_xyxy = [], []
        for canvas, index in zip(pixels, indices, strict=True):
            picture, ids, boxes = augmenter(self._seed, ticket.epoch, index)
            cv2.cvtColor(picture, cv2.COLOR_BGR2RGB, dst=canvas)
            class_ids.append(ids)
            boxes_xyxy.append(boxes)
        return Batch(ticket, torch.from_numpy(pixels), _targets(class_ids, boxes_xyxy), {})

    def _validation(self, ticket: Ticket) -> Batch:
        indices, imgsz = self._val_groups[ticket.number], self._val.imgsz
        samples = [self._val.samples[index] for index in indices]
        canvas_hw = self._canvas(indices)
        placements = [Placement.centred((sample.height, sample.width), imgsz, canvas_hw) for sample in samples]
        boxes_xyxy = [placement.to_canvas(s.boxes_xyxy) for placement, s in zip(placements, samples, strict=True)]
        return Batch(
            ticket,
            letterbox([self._val[index] for index in indices], placements, canvas_hw),
            _targets([sample.class_ids for sample in samples], boxes_xyxy),
            dict(zip(indices, placements, strict=True)),
        )

    def _canvas(self, indices: Sequence[int]) -> SizeHW:
        samples = (self._val.samples[index] for index in indices)
        return canvas_size([(sample.height, sample.width) for sample in samples], self._val.imgsz, STRIDE // 2)


def _targets(class_ids: Sequence[NDArray], boxes_xyxy: Sequence[NDArray]) -> Targets:
    image_index = np.repeat(np.arange(len(class_ids)), list(map(len, class_ids)))
    return Targets(
        torch.from_numpy(image_index).long(),
        torch.from_numpy(np.concatenate(class_ids)).long(),
        torch.from_numpy(np.concatenate(boxes_xyxy)).float(),
    )
