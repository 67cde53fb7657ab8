"""Train one run of a cohort: take steps, validate, keep the best epoch, and store checkpoints and scores."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rsrepro.errors import UserError
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.metrics.scores import Accuracy, ScoredSubset, ScoringProtocol
from rsrepro.metrics.scoring import accuracy
from rsrepro.models.build import build_detector
from rsrepro.models.detector import Targets
from rsrepro.models.inference import LetterboxParams
from rsrepro.models.reads import replaying
from rsrepro.models.weights import load_pretrained
from rsrepro.records import Record
from rsrepro.runs.analysis import store_scores
from rsrepro.runs.folder import DamagedTensors, Epoch, Result, RunFolder
from rsrepro.runs.old_formats import renamed
from rsrepro.splits.split import Split
from rsrepro.studies.request import RunSpec
from rsrepro.training.batches import BatchIndex
from rsrepro.training.checkpoint import load_checkpoint, save_tensors, tensors_sha256, under
from rsrepro.training.cuda_graphs import CudaStream
from rsrepro.training.epochs import begin_epoch
from rsrepro.training.job import Resources
from rsrepro.training.machine import describe_environment
from rsrepro.training.schedule import Schedule
from rsrepro.training.state import STATE_KEY, load_weights, preserved, weights_of
from rsrepro.training.tensorboard import TensorBoardWriter
from rsrepro.training.trainer import Counters, Trainer
from rsrepro.training.validation import Validation
from rsrepro.workspace import Workspace


class Snapshot(NamedTuple):
    """The EMA's weights at the end of an epoch, and what they detected."""

    weights: Mapping[str, Tensor]
    detections: dict[ScoredSubset, Detections]


class CheckpointNote(Record):
    """The part of a checkpoint that is not tensors."""

    counters: Counters
    history: tuple[Epoch, ...]
    threads: int
    seconds: float
    run_id: str | None = None


class TrainingRun:
    """One run in training. It builds its model, and resumes from its checkpoint if it has one."""

    def __init__(
        self, workspace: Workspace, spec: RunSpec, split: Split, resources: Resources, stream: CudaStream
    ) -> None:
        if spec.model.imported:
            raise UserError(f"The run {spec.id} was trained elsewhere, and is damaged. Import its folder again.")
        self.spec, self.stream = spec, stream
        self.schedule = Schedule(spec.recipe, len(split.train))
        self.final = False  # True once a result is stored.
        self.history: list[Epoch] = []
        self.seconds = 0.0
        self.tensorboard: TensorBoardWriter | None = None
        self.before_writing: Callable[[], None] = lambda: None  # Raises if nothing of this run may be kept.
        self._folder, self._split = RunFolder.of(workspace, spec.id), split
        self._threads, self._workers = resources.threads, resources.workers
        self._overwrites = resources.overwrite_checkpoints
        self._labels = Labels.of(split.val)
        self._best: Snapshot | None = None
        self._validation: Validation | None = None
        self._begun_epoch = -1

        stream.seed(spec.seed)
        with replaying(workspace, spec.model):
            detector = build_detector(spec.model, len(split.info.classes), spec.recipe)
        self._transferred_share = load_pretrained(workspace, spec.model, detector)
        detector.fit_to_boxes(_box_sizes(split, spec.recipe.imgsz))
        self._initial_sha256 = tensors_sha256(detector.state_dict())
        self.trainer = Trainer(detector, self.schedule, stream)
        if self._folder.checkpoint.exists():
            self._resume()

    @property
    def map50(self) -> float | None:
        """The mAP50 of the latest validation."""
        return next((epoch.accuracy.map50 for epoch in reversed(self.history) if epoch.accuracy), None)

    def needs(self, index: BatchIndex) -> bool:
        """Tell whether this batch is the run's next one. A resumed run skips batches until the others catch up."""
        step = index.epoch * self.schedule.steps_per_epoch + index.number
        return index.epoch == len(self.history) and (index.subset != "train" or step == self.trainer.steps)

    def process(
        self, index: BatchIndex, images: Tensor, targets: Targets, placements: dict[int, LetterboxParams]
    ) -> None:
        """Train or evaluate on one batch. After the run's last batch, store its result and set `final`."""
        torch.set_num_threads(self._threads)
        position = [index.epoch, index.number, ("train", "val", "test").index(index.subset)]
        self.stream.seed(int(np.random.SeedSequence([self.spec.seed, *position]).generate_state(1)[0]))
        if index.epoch != self._begun_epoch:
            self._begun_epoch = index.epoch
            self.trainer.detector.begin_epoch(index.epoch)
            self.trainer.ema.begin_epoch(index.epoch)
        if index.subset == "train":
            if index.number == 0:
                self._set_epoch(index.epoch)
            self.trainer.step(images, targets)
        else:
            self._evaluate(index.subset, images, targets, placements)
        if index.ends_epoch:
            self._end_epoch(validated=index.subset == "val")
            if self.tensorboard:
                self.tensorboard.write(self.history, self.trainer.losses.names)

    def checkpoint(self) -> None:
        """Save all that resuming needs. A run whose loss is no longer finite is stored as diverged instead."""
        if not self.trainer.is_finite():
            self._finish_as_diverged()
            return
        self.before_writing()
        tensors = self.trainer.tensors()
        if self._best:
            tensors |= {f"best/{name}": tensor for name, tensor in self._best.weights.items()}
            found = vars(self._best.detections["val"])
            tensors |= {f"found/{name}": torch.from_numpy(array) for name, array in found.items()}
        note = CheckpointNote(
            counters=self.trainer.counters(),
            history=tuple(self.history),
            threads=self._threads,
            seconds=self.seconds,
            run_id=self.spec.id,
        )
        # Of two files that are overwritten in turn, one is always intact.
        for path in [self._folder.spare_checkpoint] * self._overwrites + [self._folder.checkpoint]:
            save_tensors(path, tensors, note.model_dump_json(), in_place=self._overwrites)

    def _resume(self) -> None:
        try:
            tensors, text = load_checkpoint(self._folder)
            note = CheckpointNote.model_validate_json(text)
            if note.run_id not in (None, self.spec.id):
                raise DamagedTensors(f"{self._folder.checkpoint} belongs to another run, {note.run_id}.")
        except DamagedTensors as error:
            logging.getLogger(__name__).warning("%s The run starts again from its first step.", error)
            return
        tensors = renamed(tensors, self.trainer.detector)
        # Call `set_epoch` again, since it may have chosen a function or a layer's mode, which no checkpoint holds.
        for epoch in range(math.ceil(note.counters.steps / self.schedule.steps_per_epoch)):
            self._set_epoch(epoch)
        self.trainer.restore(tensors, note.counters)
        self.history, self._threads, self.seconds = list(note.history), note.threads, note.seconds
        if found := under("found/", tensors):
            detections = Detections.from_arrays({name: tensor.numpy() for name, tensor in found.items()})
            self._best = Snapshot(under("best/", tensors), {"val": detections})

    def _set_epoch(self, epoch: int) -> None:
        if self.spec.model.observed:  # A run of format 1 or 2 has none, and was never told its epochs.
            begin_epoch(self.trainer.detector, self.trainer.ema, epoch, self.spec.recipe.epochs)

    def _evaluate(self, subset: str, images: Tensor, targets: Targets, placements: dict[int, LetterboxParams]) -> None:
        ema = self.trainer.ema
        if self._validation is None:
            graphs = self.trainer.path.validation_graphs
            self._validation = Validation(ema, self.spec.recipe.amp, self.stream, graphs=graphs)
        self._validation.add(images, targets, placements, subset)
        if subset == "test" and self._best:
            with preserved(ema):  # Loading weights also sets Python state, so restore it.
                last = self._ema_weights()
                load_weights(ema, self._best.weights, self.trainer.as_built)
                self._validation.add(images, targets, placements, "test of the best")
                load_weights(ema, last, self.trainer.as_built)

    def _end_epoch(self, validated: bool) -> None:
        if not self.trainer.is_finite():
            self._finish_as_diverged()
            return
        train_loss = self.trainer.end_epoch()
        if not validated:
            self.history.append(Epoch(train_loss=train_loss))
            return
        assert self._validation is not None
        terms, found = self._validation.end()
        self.trainer.losses.include(terms or ())
        val_loss = terms and [terms.get(name, 0.0) for name in self.trainer.losses.names]
        self.history.append(Epoch(train_loss=train_loss, val_loss=val_loss, accuracy=accuracy(found, self._labels)))
        detections: dict[ScoredSubset, Detections] = {"val": found}
        is_last = len(self.history) == self.spec.recipe.epochs
        if is_last and self._split.test:
            detections["test"] = self._validation.end("test")[1]
            if self._best:
                self._best.detections["test"] = self._validation.end("test of the best")[1]
        if best_epoch(self.history) == len(self.history):
            self._best = None  # Frees the earlier copy first.
            self._best = Snapshot(self._ema_weights(), detections)
        if is_last:
            assert self._best is not None
            last = Snapshot(weights_of(self.trainer.ema, self.trainer.as_built), detections)
            # The last update comes after the last training loss, so only validation can show that it broke the network.
            if val_loss is None:
                self._finish_as_diverged()
            else:
                self._finish({"paper": self._best, "strict": last})

    def _ema_weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in weights_of(self.trainer.ema, self.trainer.as_built).items()}

    def _finish_as_diverged(self) -> None:
        self._finish({})

    def _finish(self, kept: dict[ScoringProtocol, Snapshot]) -> None:
        """Store the result, with each protocol's weights and detections. If there are none, the run has diverged."""
        self.before_writing()
        for protocol, snapshot in kept.items():
            save_tensors(self._folder.weights(protocol), snapshot.weights)
        scores = store_scores(self._folder, self._split, {protocol: each.detections for protocol, each in kept.items()})
        last = {name: tensor for name, tensor in kept["strict"].weights.items() if name != STATE_KEY} if kept else None
        result = Result(
            status="done" if kept else "diverged",
            **scores,
            best_epoch=best_epoch(self.history) if kept else None,
            history=tuple(self.history),
            loss_names=tuple(self.trainer.losses.names),
            initial_weights_sha256=self._initial_sha256,
            weights_sha256=tensors_sha256(last) if last else None,
            train_seconds=self.seconds,
            environment=describe_environment(self.stream.device, self._threads, self._workers),
            transferred_share=self._transferred_share,
        )
        self._folder.finish(result)
        self.final = True


def fitness(result: Accuracy) -> float:
    """Compute the score that chooses the best epoch, as Ultralytics 8.2.0 does."""
    return 0.1 * result.map50 + 0.9 * result.map50_95


def best_epoch(history: list[Epoch]) -> int:
    """Return the epoch with the highest fitness, counted from 1. A tie goes to the later one, as in Ultralytics."""
    return max((fitness(epoch.accuracy), number) for number, epoch in enumerate(history, 1) if epoch.accuracy)[1]


def _box_sizes(split: Split, imgsz: int) -> Tensor:
    """Return the training boxes' widths and heights at the network's input size."""
    sizes = [(s.boxes_xyxy[:, 2:] - s.boxes_xyxy[:, :2]) * (imgsz / max(s.width, s.height)) for s in split.train]
    return torch.from_numpy(np.concatenate(sizes))
