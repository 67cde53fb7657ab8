"""One run within a cohort: its place in the stream, its best epoch, its checkpoint and its result."""

import logging
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rsrepro.evaluation.inference import Placement
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.metrics.scores import Accuracy, Protocol
from rsrepro.metrics.scoring import accuracy, score
from rsrepro.models.build import build_detector
from rsrepro.models.detector import Targets
from rsrepro.records import Record
from rsrepro.runs.folder import RunFolder
from rsrepro.runs.results import Epoch, Result
from rsrepro.splits.split import Split
from rsrepro.studies.run_spec import RunSpec
from rsrepro.training.batches import Ticket
from rsrepro.training.environment import describe_environment
from rsrepro.training.job import Resources
from rsrepro.training.lanes import Lane
from rsrepro.training.learner import Counters, Learner
from rsrepro.training.schedule import Schedule
from rsrepro.training.tensors import DamagedTensors, load_tensors, save_tensors, tensors_sha256
from rsrepro.training.validation import Validation


class Snapshot(NamedTuple):
    """The averaged weights at the end of an epoch, and what they detected."""

    weights: dict[str, Tensor]
    detections: Detections


class CheckpointNote(Record):
    counters: Counters
    history: tuple[Epoch, ...]
    threads: int
    seconds: float


def fitness(result: Accuracy) -> float:
    return 0.1 * result.map50 + 0.9 * result.map50_95


def best_epoch(history: list[Epoch]) -> int:
    """Counted from 1. A tie goes to the later epoch, as in Ultralytics."""
    return max((fitness(epoch.accuracy), number) for number, epoch in enumerate(history, 1) if epoch.accuracy)[1]


class Member:
    def __init__(self, spec: RunSpec, folder: RunFolder, split: Split, resources: Resources, lane: Lane) -> None:
        self.spec, self.lane, self.final = spec, lane, False
        self.history: list[Epoch] = []
        self.seconds = 0.0
        self._folder, self._threads, self._workers = folder, resources.threads, resources.workers
        self._schedule = Schedule(spec.recipe, len(split.train))
        self._labels, self._num_classes = Labels.of(split.val), len(split.info.classes)
        self._best: Snapshot | None = None
        self._begun_epoch = -1

        torch.manual_seed(spec.seed)
        detector = build_detector(spec.model, self._num_classes, spec.recipe)
        detector.fit_to_boxes(_box_sizes(split, spec.recipe.imgsz))
        self._initial_sha256 = tensors_sha256(detector.state_dict())
        self.learner = Learner(detector, self._schedule, lane)
        self._validation = Validation(self.learner.averaged, spec.recipe.amp, lane)
        if folder.checkpoint.exists():
            self._resume()

    def wants(self, ticket: Ticket) -> bool:
        """False while the stream serves members that are further behind."""
        step = ticket.epoch * self._schedule.steps_per_epoch + ticket.number
        return ticket.epoch == len(self.history) and (ticket.validation or step == self.learner.steps)

    def take(self, ticket: Ticket, images: Tensor, targets: Targets, placements: dict[int, Placement]) -> None:
        torch.set_num_threads(self._threads)
        self.lane.seed(int(np.random.SeedSequence([self.spec.seed, *ticket[:3]]).generate_state(1)[0]))
        if ticket.epoch != self._begun_epoch:
            self._begun_epoch = ticket.epoch
            self.learner.detector.begin_epoch(ticket.epoch)
            self.learner.averaged.begin_epoch(ticket.epoch)
        if ticket.validation:
            self._validation.add(images, targets, placements)
        else:
            self.learner.step(images, targets)
        if ticket.ends_epoch:
            self._end_epoch(validated=ticket.validation)

    def checkpoint(self) -> None:
        if not self.learner.is_finite():
            self._finish(None)
            return
        tensors = self.learner.tensors()
        if self._best:
            tensors |= {f"best/{name}": tensor for name, tensor in self._best.weights.items()}
            tensors |= {f"found/{name}": torch.from_numpy(array) for name, array in vars(self._best.detections).items()}
        note = CheckpointNote(
            counters=self.learner.counters(), history=tuple(self.history), threads=self._threads, seconds=self.seconds
        )
        save_tensors(self._folder.checkpoint, tensors, note.model_dump_json())

    def _resume(self) -> None:
        try:
            tensors, text = load_tensors(self._folder.checkpoint)
        except DamagedTensors as error:
            logging.getLogger(__name__).warning("%s The run starts again from its first step.", error)
            return

        def under(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

        note = CheckpointNote.model_validate_json(text)
        self.learner.restore(tensors, note.counters)
        self.history, self._threads, self.seconds = list(note.history), note.threads, note.seconds
        if found := under("found/"):
            self._best = Snapshot(under("best/"), Detections(**{name: t.numpy() for name, t in found.items()}))

    def _end_epoch(self, validated: bool) -> None:
        if not self.learner.is_finite():
            self._finish(None)
            return
        train_loss = self.learner.end_epoch()
        if not validated:
            self.history.append(Epoch(train_loss=train_loss))
            return
        val_loss, detections = self._validation.end()
        self.history.append(
            Epoch(train_loss=train_loss, val_loss=val_loss, accuracy=accuracy(detections, self._labels))
        )
        if best_epoch(self.history) == len(self.history):
            self._best = self._snapshot(detections)
        if len(self.history) == self.spec.recipe.epochs:
            assert self._best is not None
            # The last update comes after the last training loss, so only validation can show that it broke the network.
            self._finish({"paper": self._best, "strict": self._snapshot(detections)} if val_loss else None)

    def _snapshot(self, detections: Detections) -> Snapshot:
        return Snapshot(
            {name: tensor.clone() for name, tensor in self.learner.averaged.state_dict().items()}, detections
        )

    def _finish(self, kept: dict[Protocol, Snapshot] | None) -> None:
        """Store the result. With nothing to keep, the run has diverged."""
        scores = {}
        for protocol, (weights, detections) in (kept or {}).items():
            save_tensors(self._folder.weights(protocol), weights)
            detections.save(self._folder.detections(protocol))
            scores[protocol] = score(detections, self._labels, self._num_classes, protocol)
        result = Result(
            status="done" if kept else "diverged",
            scores=scores,
            best_epoch=best_epoch(self.history) if kept else None,
            history=tuple(self.history),
            initial_weights_sha256=self._initial_sha256,
            weights_sha256=tensors_sha256(kept["strict"].weights) if kept else None,
            train_seconds=self.seconds,
            environment=describe_environment(self.lane.device, self._threads, self._workers),
        )
        self._folder.finish(result)
        self.final = True


def _box_sizes(split: Split, imgsz: int) -> Tensor:
    """The training boxes' widths and heights at the network's input size."""
    sizes = [(s.boxes_xyxy[:, 2:] - s.boxes_xyxy[:, :2]) * (imgsz / max(s.width, s.height)) for s in split.train]
    return torch.from_numpy(np.concatenate(sizes))
