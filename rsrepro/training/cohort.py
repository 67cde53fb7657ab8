"""Train a cohort: runs that share a split, a seed and the loader's settings, and so see the same batches.

Each batch is loaded and augmented once, and every run takes a step on it.
"""

import logging
import math
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from itertools import cycle

import torch

from rsrepro.errors import UserError, is_full_disk
from rsrepro.models.isolation import PatchGuard
from rsrepro.splits.split import take_fraction
from rsrepro.splits.store import load_split
from rsrepro.studies.request import RunSpec
from rsrepro.training.batches import Batch, Batches, BatchIndex, load_batches
from rsrepro.training.cuda_graphs import CaptureFailed, CudaStream, is_out_of_memory
from rsrepro.training.epochs import epoch_obstacle
from rsrepro.training.fast_path import choose_path, training_obstacle
from rsrepro.training.job import OnStep, Outcome, Resources
from rsrepro.training.run import TrainingRun
from rsrepro.training.tensorboard import TensorBoardWriter
from rsrepro.workspace import Workspace


def train_cohort(
    workspace: Workspace,
    specs: Sequence[RunSpec],
    resources: Resources,
    should_stop: Callable[[], bool],
    on_step: OnStep,
) -> dict[str, Outcome]:
    """Train the runs, each from its own checkpoint if it has one. An error in one run ends only that run.

    Args:
        workspace: Where the split is read and the runs are stored.
        specs: Runs that see the same batches. The caller holds their locks.
        resources: The device, and the numbers of loaders, threads and CUDA streams.
        should_stop: Called before each batch. When it returns True, the runs are checkpointed and stopped.
        on_step: Receives each run's progress.

    Returns:
        Each run's outcome, by its id.
    """
    if len({spec.cohort_id for spec in specs}) != 1:
        raise ValueError("A cohort's runs must share a split, a seed and the loader's settings.")
    recipe, device = specs[0].recipe, torch.device(resources.device)
    if any(spec.recipe.amp for spec in specs) and device.type != "cuda":
        raise UserError("These runs use half precision (amp), which needs a CUDA device.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(resources.threads)
    split = take_fraction(load_split(workspace, specs[0].split_id), recipe.fraction, recipe.train_fraction)
    folder = resources.cache_folder or workspace.cache
    batches = Batches(split, recipe, specs[0].seed, folder, resources.workers + 1, resources.cache_bytes)
    if device.type != "cpu" and (cached := batches.training_images).kept_bytes < cached.nbytes:
        _warn_once(
            f"The cache holds {cached.kept_bytes / 1e9:.1f} GB of the training images. The rest are decoded again and "
            f"again, and the GPU may wait. --cache-gb {math.ceil(cached.nbytes / 1e8) / 10} would hold them all."
        )

    cohort = _Cohort(device, on_step)
    # After a failed capture nothing is saved. Another process goes on from the last checkpoints.
    with suppress(CaptureFailed), ExitStack() as exits:
        first_epoch = cache(lambda number: batches[BatchIndex(0, number)])
        for spec, stream in zip(specs, cycle([CudaStream(device) for _ in range(resources.lanes)])):
            with cohort.isolating_errors(spec), stream.queue():
                run = TrainingRun(workspace, spec, split, resources, stream)
                # Every run is checked and warmed up before any holds a graph, whose memory would add to theirs.
                _choose_path(run, first_epoch, resources.uncapturable.get(spec.variant_id))
                if resources.tensorboard:
                    run.tensorboard = exits.enter_context(closing(TensorBoardWriter(workspace, spec)))
                cohort.add(run)
        if any(spec.model.user_code() or spec.model.fork for spec in specs):
            check = _patch_check()
            for run in cohort.runs.values():
                run.before_writing = check
        if cohort.runs:
            start = min((len(run.history), run.trainer.steps) for run in cohort.runs.values())
            source = load_batches(batches, batches.indices(*start), resources.workers, pinned=device.type == "cuda")
            cohort.train(exits.enter_context(closing(source)), should_stop, resources.checkpoint_seconds)
    return {spec.id: cohort.outcomes.get(spec.id, Outcome("stopped")) for spec in specs}


class _Cohort:
    """The runs that are still training, and the outcomes of those that have ended."""

    def __init__(self, device: torch.device, on_step: OnStep) -> None:
        self.runs: dict[str, TrainingRun] = {}
        self.outcomes: dict[str, Outcome] = {}
        self._device, self._on_step = device, on_step
        self._clock = time.monotonic()

    def add(self, run: TrainingRun) -> None:
        self.runs[run.spec.id] = run
        self._report(run)

    def train(
        self, source: Iterator[tuple[BatchIndex, Batch]], should_stop: Callable[[], bool], checkpoint_seconds: float
    ) -> None:
        """Feed the batches to the runs until all have ended or a stop is asked for."""
        saved_at = time.monotonic()
        while self.runs and not should_stop():
            try:
                index, batch = next(source)
            except Exception:
                # A lost loader harms no run. The signal that asked us to stop may also be what ended it.
                if should_stop():
                    break
                self._checkpoint()
                raise
            self._feed(index, batch)
            if time.monotonic() - saved_at >= checkpoint_seconds:
                self._checkpoint()
                saved_at = time.monotonic()
        self._checkpoint()

    @contextmanager
    def isolating_errors(self, spec: RunSpec) -> Iterator[None]:
        """Remove the run from the cohort if the block ends it or raises. A full disk or a failed capture stops all."""
        try:
            yield
        except CaptureFailed as error:
            self.outcomes[spec.id] = Outcome("capture failed", str(error))
            raise
        except Exception as error:
            if is_full_disk(error):
                raise
            self.runs.pop(spec.id, None)
            text = str(error) if isinstance(error, UserError) else traceback.format_exc()
            self.outcomes[spec.id] = Outcome("out of memory" if is_out_of_memory(error) else "failed", text)
        else:
            if self.runs[spec.id].final:
                del self.runs[spec.id]
                self.outcomes[spec.id] = Outcome("final")

    def _feed(self, index: BatchIndex, batch: Batch) -> None:
        images, targets = batch.on(self._device)
        elapsed = time.monotonic() - self._clock
        self._clock += elapsed
        for run in [run for run in self.runs.values() if run.needs(index)]:
            run.seconds += elapsed
            with self.isolating_errors(run.spec), run.stream.queue(images, *targets):
                run.process(index, images, targets, batch.placements)
                if index.subset == "train" or index.ends_epoch:
                    self._report(run)

    def _report(self, run: TrainingRun) -> None:
        self._on_step(run.spec.id, run.trainer.steps, run.schedule.total_steps, run.map50)

    def _checkpoint(self) -> None:
        for run in list(self.runs.values()):
            with self.isolating_errors(run.spec), run.stream.queue():
                run.checkpoint()


def _choose_path(run: TrainingRun, first_epoch: Callable[[int], Batch], capture_fault: str | None) -> None:
    """Put a run on the fast path if that is safe. On a CPU, only say what would keep a user's code off it."""
    trainer, stream, name = run.trainer, run.stream, run.spec.model.name
    if reason := epoch_obstacle(trainer.detector, run.spec.recipe.epochs):
        _warn_once(f"{name} trains on the plain path, also on a GPU: {reason}.")
    elif capture_fault:
        _warn_once(f"{name} trains on the plain path: {capture_fault}.")
    elif stream.device.type != "cpu":
        images, targets = first_epoch(0).on(stream.device)
        trainer.take_path(choose_path(trainer.detector, images, targets, run.spec.recipe.amp, stream))
        trainer.warm_up(images, targets)
        trainer.warm_up(*first_epoch(run.schedule.steps_per_epoch - 1).on(stream.device))  # This one may be short.
        if trainer.path.reason:
            _warn_once(f"{name} trains on {trainer.path.describe()}.")
    elif run.spec.model.user_code() and not trainer.detector.oriented:
        reason = training_obstacle(trainer.detector, *first_epoch(0).on(stream.device))
        if reason:
            _warn_once(f"{name} trains on the plain path, also on a GPU: {reason}.")


def _patch_check() -> Callable[[], None]:
    """Return a check for patches to the libraries. Once it fails it keeps failing, as a patch reaches every run."""
    guard, found = PatchGuard(), []

    def check() -> None:
        try:
            guard.check()
        except UserError as error:
            found.append(str(error))
        if found:
            raise UserError(found[0])

    return check


@cache
def _warn_once(line: str) -> None:
    logging.getLogger(__name__).warning(line)
