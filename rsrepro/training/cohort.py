"""Augment once, train many: every run that shares a split, recipe and seed steps on the same stream of batches."""

import errno
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import cycle

import torch

from rsrepro.errors import UserError
from rsrepro.evaluation.inference import network_input
from rsrepro.models.detector import Targets
from rsrepro.runs.folder import RunFolder
from rsrepro.splits.store import load_split
from rsrepro.splits.subset import subset
from rsrepro.studies.run_spec import RunSpec
from rsrepro.training.batches import Batch, Batches
from rsrepro.training.job import OnStep, Outcome, Resources
from rsrepro.training.lanes import Lane
from rsrepro.training.member import Member
from rsrepro.training.pictures import Pictures
from rsrepro.training.schedule import Schedule
from rsrepro.training.stream import stream
from rsrepro.workspace import Workspace


def train_cohort(
    workspace: Workspace,
    specs: Sequence[RunSpec],
    resources: Resources,
    should_stop: Callable[[], bool],
    on_step: OnStep,
) -> dict[str, Outcome]:
    """Train from wherever each run's checkpoint left it. A member's error ends that member only."""
    if len({spec.cohort_id for spec in specs}) != 1:
        raise ValueError("A cohort's runs must share a split, recipe and seed.")
    recipe, seed, device = specs[0].recipe, specs[0].seed, torch.device(resources.device)
    if recipe.amp and device.type != "cuda":
        raise UserError("These runs use half precision (amp), which needs a CUDA device.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(resources.threads)
    split = subset(load_split(workspace, specs[0].split_id), recipe.fraction)
    schedule = Schedule(recipe, len(split.train))
    train, val = (
        Pictures(split.root, side, recipe.imgsz, workspace.cache, resources.workers + 1)
        for side in (split.train, split.val)
    )
    batches = Batches(train, val, schedule, seed)

    cohort = _Cohort(device, lambda member: on_step(member.spec.id, member.learner.steps, schedule.total_steps))
    for spec, lane in zip(specs, cycle([Lane(device) for _ in range(resources.lanes)])):
        with cohort.sparing_others(spec), lane.queue():
            cohort.admit(Member(spec, RunFolder.of(workspace, spec.id), split, resources, lane))
    if cohort.members:
        start = min((len(member.history), member.learner.steps) for member in cohort.members.values())
        source = stream(batches, batches.tickets(*start), resources.workers, pinned=device.type == "cuda")
        with closing(source):
            cohort.train(source, should_stop, resources.checkpoint_seconds)
    return cohort.outcomes | {run_id: Outcome("stopped") for run_id in cohort.members}


class _Cohort:
    def __init__(self, device: torch.device, report: Callable[[Member], None]) -> None:
        self.members: dict[str, Member] = {}
        self.outcomes: dict[str, Outcome] = {}
        self._device, self._report = device, report
        self._clock = time.monotonic()

    def admit(self, member: Member) -> None:
        self.members[member.spec.id] = member
        self._report(member)

    def train(self, source: Iterator[Batch], should_stop: Callable[[], bool], checkpoint_seconds: float) -> None:
        saved_at = time.monotonic()
        while self.members and not should_stop():
            try:
                batch = next(source)
            except Exception:
                # A lost loader harms no member. The signal that asked us to stop may also be what ended it.
                if should_stop():
                    break
                self._checkpoint()
                raise
            self._serve(batch)
            if time.monotonic() - saved_at >= checkpoint_seconds:
                self._checkpoint()
                saved_at = time.monotonic()
        self._checkpoint()

    @contextmanager
    def sparing_others(self, spec: RunSpec) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            self.members.pop(spec.id, None)
            text = str(error) if isinstance(error, UserError) else traceback.format_exc()
            self.outcomes[spec.id] = Outcome("out of memory" if _is_out_of_memory(error) else "failed", text)
        else:
            if self.members[spec.id].final:
                del self.members[spec.id]
                self.outcomes[spec.id] = Outcome("final")

    def _serve(self, batch: Batch) -> None:
        images = network_input(batch.pixels, self._device)
        targets = Targets(*(tensor.to(self._device, non_blocking=True) for tensor in batch.targets))
        elapsed = time.monotonic() - self._clock
        self._clock += elapsed
        for member in [member for member in self.members.values() if member.wants(batch.ticket)]:
            member.seconds += elapsed
            with self.sparing_others(member.spec), member.lane.queue(images, *targets):
                member.take(batch.ticket, images, targets, batch.placements)
                if not batch.ticket.validation:
                    self._report(member)

    def _checkpoint(self) -> None:
        for member in list(self.members.values()):
            with self.sparing_others(member.spec), member.lane.queue():
                member.checkpoint()


def _is_out_of_memory(error: Exception) -> bool:
    """Only torch's own GPU allocator has an error type for it."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
