"""Train and measure a request's runs on this machine, or estimate what that would take."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Self, TypeVar

from rsrepro.catalog.revisions import builder_digest
from rsrepro.catalog.spec import ModelSpec
from rsrepro.errors import UserError, summarise_error
from rsrepro.files import require_locks, try_lock
from rsrepro.host import usable_cores, usable_memory_bytes
from rsrepro.launch import tasks
from rsrepro.launch.gpus import Gpu, survey_gpus
from rsrepro.launch.options import JobProgress, LaunchOptions, Observer
from rsrepro.launch.pool import Stop, Stopped, WorkerError, WorkerPool
from rsrepro.launch.scheduler import Scheduler
from rsrepro.launch.workload import (
    PROCESS_BYTES,
    ModelProfile,
    PendingRun,
    ResourceEstimate,
    Workload,
    cpu_jobs,
    plan_workload,
    schedule_of,
)
from rsrepro.runs.fairness import check_fairness
from rsrepro.runs.folder import FINAL_STATES, list_runs
from rsrepro.runs.requests import RunStatus, save_request, statuses, stored_runs
from rsrepro.runs.stages import next_round, with_fresh_seeds
from rsrepro.splits.store import load_split, verify_content
from rsrepro.studies.request import Request, RunSpec
from rsrepro.utils import listed
from rsrepro.workspace import Workspace

# A dry run times at least this much for each busy job.
TIMED_SECONDS = 5.0
TIMED_STEPS = 2
VALIDATION_OVER_TRAINING = 1 / 3  # Per image: a forward pass, against one with a backward pass.
BYTES_PER_DETECTION = 20  # Compressed.

KeyT = TypeVar("KeyT")

_ENGINE = "rsrepro.training.cohort"


@dataclass(frozen=True)
class LaunchSummary:
    """The state of a request's runs when the launcher has returned."""

    runs: list[RunStatus]
    was_stopped: bool  # By the time limit or a signal, with work left.
    signal: int | None


@dataclass(frozen=True)
class TimeEstimate:
    """The time and disk space that a dry run predicts."""

    seconds: float | None  # None if the runs ended, or failed, before a step could be timed.
    timed_steps: int
    jobs: int
    kept_bytes: int  # Weights and detections.
    checkpoint_bytes: int  # At most, while it runs.
    cache_bytes: int  # Already in use.


class Launcher:
    """The trainer of requests on this machine.

    Use it in a `with` block, which owns the worker processes and turns Ctrl-C and SIGTERM into an orderly stop.
    Precision is part of a recipe, so `run` and `estimate` turn half precision off where the devices lack it.

    Args:
        workspace: Where the splits are read and the runs are stored.
        options: The devices, the numbers of processes, and any time limit.
        observer: Receives progress and notes for the user.
    """

    def __init__(
        self, workspace: Workspace, options: LaunchOptions | None = None, observer: Observer | None = None
    ) -> None:
        self._workspace, self._options = workspace, options or LaunchOptions()
        self._observer = observer or Observer()
        self._memory_bytes = usable_memory_bytes()  # Before our own workers take some.
        self._pool = WorkerPool(self._observer.on_note)
        self._profiles: dict[str, ModelProfile] = {}  # Of the models that took a step on the CPU, by `variant_id`.
        self._faults: dict[str, str] = {}  # Why a screen's candidate could not take that step, likewise.
        self._exits = ExitStack()
        self.stop = Stop(self._options.time_limit_seconds)

    def __enter__(self) -> Self:
        self._exits.enter_context(self.stop.on_signals())
        self._exits.enter_context(self._pool)
        self._pool.prepare(1, _ENGINE)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @cached_property
    def _gpus(self) -> list[Gpu]:
        """Find the GPUs to use, and say once why any other is left out."""
        if "cpu" in self._options.devices:
            return []
        _, usable, notes = survey_gpus(self._pool, self._options.devices)
        if notes and not usable:
            notes.append("No GPU can be used, so the CPU will train.")
        if names := {gpu.name for gpu in usable if not gpu.has_half_precision}:
            notes.append(
                f"Half precision gives NaN losses on the {listed(sorted(names))}, so it is off, as in "
                "Ultralytics. The runs still get verdicts."
            )
        for note in notes:
            self._observer.on_note(note)
        return usable

    @property
    def devices(self) -> list[str]:
        return [gpu.device for gpu in self._gpus] or ["cpu"]

    @property
    def amp(self) -> bool:
        """Whether these devices can train in half precision."""
        return bool(self._gpus) and all(gpu.has_half_precision for gpu in self._gpus)

    def run(self, request: Request) -> LaunchSummary:
        """Save the request, train what it lacks, and measure sizes and speeds."""
        try:
            request, tried = self._start(request), set[str]()
            while True:  # Only a screen has more than one round.
                specs = [spec for spec in request.run_specs() if spec.id not in tried]
                tried.update(spec.id for spec in specs)
                unfinished = self.check(request, specs)
                save_request(self._workspace, request)
                self.train(request, unfinished)
                if (following := next_round(self._workspace, request)).seed_counts == request.seed_counts:
                    break
                self._observer.on_start(request := following, self.devices)
            if any(folder.state() == "running" for folder in list_runs(self._workspace)):
                self._observer.on_note(
                    "Another command is training in this workspace, and would slow what is timed. "
                    "To measure sizes and speeds, repeat this command when it has finished."
                )
            else:
                self.measure(request)
            was_stopped = False
        except Stopped:
            was_stopped = True
        return LaunchSummary(statuses(self._workspace, request.run_specs()), was_stopped, self.stop.signal)

    def estimate(self, request: Request) -> TimeEstimate | None:
        """Do a dry run: time a few steps and keep nothing. Return None if no run is left, or at the time limit."""
        with suppress(Stopped):
            request = self._start(request)
            if unfinished := self.check(request, request.run_specs(), keeps_faults=False):
                return _dry_run(self._workspace, request, self.workload(request, unfinished), self._pool, self.stop)
        if self.stop.signal:
            raise KeyboardInterrupt
        return None

    def identify(self, request: Request) -> Request:
        """Give a request its runs' ids. To find them, a user's model is run if it is new or its code reads anything."""
        stored = stored_runs(self._workspace)
        request = stored.bind(request)
        rows = [(dataset, model) for dataset in request.splits for model in request.models(dataset)]
        specs = {(dataset, model): request.run_spec(model, dataset, request.seeds[0]) for dataset, model in rows}
        unsure = {row: spec for row, spec in specs.items() if _must_be_run(spec.model)}
        found = self._try_models(tasks.observe_model, request, unsure)
        observed = {row: found[row][0] if row in found else None for row in unsure}
        request = with_fresh_seeds(self._workspace, stored.bind(request, observed) if unsure else request)
        for (dataset, model), seed in product(found, request.seeds):  # Each fold has a variant of its own.
            self._profiles[request.run_spec(model, dataset, seed).variant_id] = found[dataset, model][1]
        labels: dict[str, dict[str, None]] = defaultdict(dict)
        for spec in request.run_specs():
            for line in spec.model.fork_use.lines if spec.model.fork_use else ():
                labels[line][spec.model.label] = None
        for line, its_labels in labels.items():
            self._observer.on_note(f"{listed(its_labels)}: {line}")
        return request

    def check(self, request: Request, specs: Sequence[RunSpec], *, keeps_faults: bool = True) -> list[RunStatus]:
        """Return the runs that are not final, after checking that their data is unchanged and that their models run.

        A screen's candidate that does not run is left out. With `keeps_faults`, its runs are stored as failed.
        """
        require_locks(self._workspace.cache)
        unfinished = [run for run in statuses(self._workspace, specs) if run.state not in FINAL_STATES]
        for split_id in dict.fromkeys(run.spec.split_id for run in unfinished):
            verify_content(self._workspace, load_split(self._workspace, split_id), self._on_progress)
        for warning in check_fairness(self._workspace, request, [run.spec for run in unfinished], self._on_progress):
            self._observer.on_note(warning)
        tried = self._profiles.keys() | self._faults.keys()
        untried = (run.spec for run in unfinished if run.spec.variant_id not in tried)
        own = {spec.variant_id: spec for spec in untried if spec.model.needs_trial}
        self._profiles |= self._try_models(tasks.try_model, request, own)
        for run in (run for run in unfinished if run.spec.variant_id in self._faults):
            if not keeps_faults:
                fault = summarise_error(self._faults[run.spec.variant_id])
                self._observer.on_note(
                    f"{run.spec.model.name} would fail on {request.split_of(run.spec).name}: {fault}"
                )
                continue
            with run.folder.lock() as is_ours:
                if is_ours:
                    run.folder.begin(run.spec)
                    run.folder.fail(self._faults[run.spec.variant_id])
            self._observer.on_run_ended(run.spec)
        return [run for run in unfinished if run.spec.variant_id not in self._faults]

    def train(self, request: Request, unfinished: Sequence[RunStatus]) -> None:
        """Train the runs. Raise Stopped at the time limit or a signal."""
        if not unfinished:
            return
        for run in unfinished:
            if run.state == "damaged":
                self._observer.on_note(f"{run.folder.record_path('result')} is damaged, so the run is trained again.")
        workload = self.workload(request, unfinished)
        for advice in workload.advice:
            self._observer.on_note(advice)
        scheduler = Scheduler(self._workspace, workload.runs, workload.jobs, self._pool, self._observer)
        scheduler.run(self.stop)
        self._gpus = [gpu for gpu in self._gpus if gpu.device not in scheduler.lost_gpus]
        self.stop.check()

    def measure(self, request: Request) -> None:
        """Measure sizes and speeds. Commands that shared the training take turns, so only the first does the work."""
        self._pool.keep(1)
        while True:
            with try_lock(self._workspace.cache / "measuring.lock", timeout_seconds=1) as ours:
                self.stop.check()
                if ours:
                    self._call(tasks.measure, self._workspace, request, self.devices[0])
                    return

    def workload(self, request: Request, unfinished: Sequence[RunStatus]) -> Workload:
        """Profile the runs, and choose the jobs that will train them."""
        if not self.amp and any(run.spec.recipe.amp for run in unfinished):
            place = ", ".join(gpu.name for gpu in self._gpus if not gpu.has_half_precision) or "CPU"
            raise UserError(f"These runs use half precision, in which the {place} cannot train. Add --set amp=false.")
        options, cores = self._options, usable_cores()
        try:
            needs = self._profile(request, unfinished, cores)
        except WorkerError as error:  # Training will meet the same fault, and there only the runs at fault fail.
            needs = ResourceEstimate(fault=summarise_error(str(error)))
        if needs.fault:  # The likeliest cause is a model that fills the device by itself.
            cause = needs.fault.rstrip(".")
            self._observer.on_note(f"A model could not be sized ({cause}), so --jobs and --lanes are 1 by default.")
            options = replace(options, jobs=options.jobs or 1, lanes=options.lanes or 1)
        gpu_bytes = {gpu.device: gpu.free_bytes for gpu in self._gpus}
        workload = plan_workload(request, unfinished, needs, options, gpu_bytes, cores, self._memory_bytes)
        # The worker that profiled the models holds memory on one card, and its job might be on another.
        self._pool.keep(0 if len(self._gpus) > 1 else len(workload.jobs))
        return workload

    def _start(self, request: Request) -> Request:
        request = self.identify(request if self.amp else request.without_amp())
        request = next_round(self._workspace, request, retries=True)
        self._observer.on_start(request, self.devices)
        return request

    def _try_models(self, task: Callable[..., Any], request: Request, specs: Mapping[KeyT, RunSpec]) -> dict[KeyT, Any]:
        """Run a task on each model. A fault ends the command, except in a screen's candidate, which is left out."""
        results = {}
        for done, (key, spec) in enumerate(specs.items()):
            self._observer.on_progress("Trying the models", done, len(specs))
            try:
                results[key] = self._call(task, self._workspace, spec, request.split_of(spec))
            except (UserError, WorkerError) as error:
                if request.purpose != "screen" or spec.model.name == request.study.baseline:
                    raise
                self._faults[spec.variant_id] = str(error)
            self._observer.on_progress("Trying the models", done + 1, len(specs))
        return results

    def _profile(self, request: Request, runs: Sequence[RunStatus], cores: int) -> ResourceEstimate:
        resources, variants = self._options.resources(), {run.spec.variant_id: run.spec for run in runs}
        known = {}
        if self._gpus:
            roomiest = max(self._gpus, key=lambda gpu: gpu.free_bytes)
            resources = replace(self._options.resources(roomiest.device), threads=cores, gpu_bytes=roomiest.free_bytes)
        else:
            known = {key: self._profiles[key] for key in variants if key in self._profiles}
            # The other workers import torch while the first one profiles the models.
            likely_jobs = cpu_jobs(self._options, cores, fitting_in_memory=self._memory_bytes // (4 * PROCESS_BYTES))
            self._pool.prepare(min(len(likely_jobs), len(runs)), _ENGINE)
        others = [(spec, request.split_of(spec)) for key, spec in variants.items() if key not in known]
        needs: ResourceEstimate = self._call(tasks.estimate_resources, self._workspace, others, resources)
        return replace(needs, models={**known, **needs.models})

    def _call(self, task: Callable[..., Any], *arguments: object) -> Any:
        return self._pool.call(task, *arguments, stop=self.stop, on_report=self._observer.on_progress)

    def _on_progress(self, task: str, done: int, total: int) -> None:
        self.stop.check()
        self._observer.on_progress(task, done, total)


@dataclass(frozen=True)
class _ScratchWorkspace(Workspace):
    """A workspace whose runs go to a temporary folder."""

    scratch: Path

    @property
    def runs(self) -> Path:  # type: ignore[override]
        return self.scratch

    def __reduce__(self) -> tuple[object, ...]:
        return _ScratchWorkspace, (self.root, self.scratch)  # A worker would otherwise get the real workspace.


def _must_be_run(model: ModelSpec) -> bool:
    """Tell whether a model must be run to find its ids, since it is new or what was observed may be out of date."""
    observed = model.observed
    return model.needs_observing and (not observed or bool(observed.reads) or observed.by != builder_digest())


def _dry_run(workspace: Workspace, request: Request, workload: Workload, pool: WorkerPool, stop: Stop) -> TimeEstimate:
    """Train in a temporary folder until enough steps are timed, and estimate the whole workload from them."""
    jobs = [replace(job, checkpoint_seconds=math.inf, tensorboard=False) for job in workload.jobs]
    stand_ins = [replace(run, step=0) for run in workload.runs]

    class UntilTimed(Observer):
        def on_training(self, progress: JobProgress) -> None:
            eta, busy = scheduler.eta, max(len(progress.cohorts), 1)
            has_enough = eta.timed_seconds >= TIMED_SECONDS * busy and eta.timed_steps >= TIMED_STEPS * busy
            if has_enough or stop.is_due:
                raise Stopped

    with tempfile.TemporaryDirectory(prefix="rsrepro-") as scratch:
        scheduler = Scheduler(_ScratchWorkspace(workspace.root, Path(scratch)), stand_ins, jobs, pool, UntilTimed())
        with pool, suppress(Stopped):
            scheduler.run(Stop())
    stop.check()

    seconds = scheduler.eta.seconds_for(workload.runs, len(jobs))
    return TimeEstimate(
        seconds=seconds and seconds * (1 + _untimed_validation(request, stand_ins)),
        timed_steps=scheduler.eta.timed_steps,
        jobs=len(jobs),
        kept_bytes=_kept_bytes(request, workload),
        checkpoint_bytes=sum(workload.cohort_state_bytes[-len(jobs) :]),
        cache_bytes=sum(
            path.stat().st_size for path in (jobs[0].cache_folder or workspace.cache).glob("*") if path.is_file()
        ),
    )


def _untimed_validation(request: Request, timed: Sequence[PendingRun]) -> float:
    """Estimate validation as a share of training time, unless the dry run went far enough to include it."""
    furthest = max(timed, key=lambda run: run.step)
    recipe, split = furthest.spec.recipe, request.split_of(furthest.spec)
    period = min(recipe.val_period, recipe.epochs)
    if furthest.step > schedule_of(recipe, split).steps_per_epoch * period:
        return 0.0
    return VALIDATION_OVER_TRAINING * split.val_images / split.train_images / period


def _kept_bytes(request: Request, workload: Workload) -> int:
    kept = 0.0
    for spec in (run.spec for run in workload.runs):
        if model := workload.needs.models.get(spec.variant_id):
            split = request.split_of(spec)
            detections = (split.val_images + split.test_images) * spec.recipe.fraction * spec.recipe.max_det
            kept += 2 * (model.weight_bytes + detections * BYTES_PER_DETECTION)  # Best and last.
    return round(kept)
