"""Hand cohorts to jobs, and keep every job busy until each run has ended or a stop is asked for."""

import math
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rsrepro.errors import UserError, summarise_error
from rsrepro.launch import tasks
from rsrepro.launch.options import ActiveCohort, JobProgress, Observer
from rsrepro.launch.pool import Event, Stop, Worker, WorkerPool
from rsrepro.launch.workload import PendingRun, cost_left, longest_share
from rsrepro.runs.folder import FINAL_STATES, LOCK_TIMEOUT_SECONDS, Progress, RunFolder
from rsrepro.training.job import Outcome, Resources
from rsrepro.workspace import Workspace

SECONDS_BETWEEN_POLLS = 1.0  # Of the runs that another command is training.
SECONDS_BETWEEN_UPDATES = 0.2
SECONDS_WORTH_SHARING = 180.0  # A cohort with less than this left is not restarted to give an idle job half of it.

HALF_LIFE_SECONDS = 3600.0
"""Older timings fade, so that the time left follows a change of dataset or of the machine's load."""


class RunQueue:
    """The runs that wait for a job. They leave in order of seed, so that a stopped command has whole seeds."""

    def __init__(self, runs: Sequence[PendingRun]) -> None:
        self.waiting = sorted(runs, key=lambda run: run.spec.seed)
        self._rank = {run: rank for rank, run in enumerate(self.waiting)}

    def take(self, busy_costs: Sequence[float], idle_jobs: int, device_is_empty: bool = True) -> list[PendingRun]:
        """Choose the next cohort for one of the idle jobs, given what the busy ones have left to do.

        A cohort stays whole, and loads its batches once, unless it exceeds this job's share of all remaining work.
        """
        sharing = [run for run in self.waiting if not run.needs_whole_device]
        if not sharing:
            cohort = self.waiting[:1] if device_is_empty else []
        else:
            waiting_cost = cost_left(sharing)
            share = min(waiting_cost / idle_jobs, (waiting_cost + sum(busy_costs)) / (idle_jobs + len(busy_costs)))
            candidates = [run for run in sharing if run.spec.cohort_id == sharing[0].spec.cohort_id]
            cohort = sorted(_fill(candidates, share), key=self._rank.__getitem__)
        self.waiting = [run for run in self.waiting if run not in cohort]
        return cohort

    def put_back(self, run: PendingRun) -> None:
        self.waiting = sorted([*self.waiting, run], key=self._rank.__getitem__)

    def retry(self, run: PendingRun, cohort_size: int, *, out_of_memory: bool, shared_device: bool) -> bool:
        """Queue a failed run again, with more room if need be. Return False when no retry is left."""
        if not out_of_memory and not run.was_retried:
            run.was_retried = True
        elif cohort_size > 1:
            run.largest_cohort = math.ceil(cohort_size / 2)
        elif out_of_memory and shared_device and not run.needs_whole_device:
            run.needs_whole_device = True
        else:
            return False
        self.put_back(run)
        return True


class EtaEstimator:
    """An estimate of the time that is left, from the steps timed so far."""

    def __init__(self) -> None:
        self.timed_steps = 0
        self.timed_seconds = 0.0
        self._cost = self._seconds = 0.0

    def add(self, steps: int, cost: float, seconds: float) -> None:
        """Record that one job did this much in this time."""
        kept = 0.5 ** (seconds / HALF_LIFE_SECONDS)
        self._cost, self._seconds = self._cost * kept + cost, self._seconds * kept + seconds
        self.timed_steps += steps
        self.timed_seconds += seconds

    def seconds_for(self, runs: Sequence[PendingRun], jobs: int) -> float | None:
        """Estimate how long this many jobs need for the runs, or return None if no step has been timed."""
        return longest_share(runs, jobs) * self._seconds / self._cost if self._cost else None


@dataclass(eq=False)
class _Job:
    """A share of a device, and the worker and the cohort that are using it, if any."""

    resources: Resources
    worker: Worker | None = None
    cohort: list[PendingRun] = field(default_factory=list)
    is_stopping: bool = False

    @property
    def is_on_gpu(self) -> bool:
        return self.resources.device != "cpu"


class Scheduler:
    """The loop that starts cohorts, follows their progress, and retries the runs that fail.

    Args:
        workspace: Where the runs are stored.
        runs: The runs to train.
        jobs: The resources of each process that may train at once.
        pool: Provides those processes.
        observer: Receives progress and notes for the user.
    """

    def __init__(
        self,
        workspace: Workspace,
        runs: Sequence[PendingRun],
        jobs: Sequence[Resources],
        pool: WorkerPool,
        observer: Observer,
    ) -> None:
        self.eta = EtaEstimator()
        self.lost_gpus: set[str] = set()
        self._workspace, self._pool, self._observer = workspace, pool, observer
        self._runs, self._queue = runs, RunQueue(runs)
        self._jobs = [_Job(resources) for resources in jobs]
        self._elsewhere: list[PendingRun] = []
        self._refusal: str | None = None
        self._uncapturable: dict[str, str] = {}
        self._polled_at = self._updated_at = 0.0

    def run(self, stop: Stop) -> None:
        """Train the runs. A problem that would meet every cohort, such as a full disk, stops all and is then raised."""
        has_said_so = False
        while True:
            if stop.signal and not has_said_so:
                has_said_so = True
                hint = " Ctrl-C again stops at once." if stop.signal == signal.SIGINT else ""
                self._observer.on_note(f"Stopping after this step, with a checkpoint.{hint}")
            if stop.is_due or self._refusal:
                for job in self._busy:
                    self._ask_to_stop(job)
                if not self._busy:
                    break
            else:
                self._take_over_unlocked_runs()
                self._start_cohorts()
                if not self._pending_runs:
                    break
                self._split_longest_cohort()
            self._update_observer()
            if event := self._pool.next_event():
                self._handle(event)
        if self._refusal:
            raise UserError(self._refusal)

    @property
    def _busy(self) -> list[_Job]:
        return [job for job in self._jobs if job.worker]

    @property
    def _pending_runs(self) -> list[PendingRun]:
        return [*self._queue.waiting, *self._elsewhere, *(run for job in self._jobs for run in job.cohort)]

    def _folder(self, run: PendingRun) -> RunFolder:
        return RunFolder.of(self._workspace, run.spec.id)

    def _start_cohorts(self) -> None:
        for job in self._jobs:
            while self._queue.waiting and not job.worker:
                neighbours = [other for other in self._busy if other.resources.device == job.resources.device]
                if any(run.needs_whole_device for other in neighbours for run in other.cohort):
                    break
                busy_costs = [cost_left(other.cohort) for other in self._busy]
                cohort = self._queue.take(busy_costs, len(self._jobs) - len(busy_costs), not neighbours)
                if not cohort:
                    break
                job.cohort = [run for run in cohort if self._is_free(run, LOCK_TIMEOUT_SECONDS)]
                if job.cohort:
                    specs = [run.spec for run in job.cohort]
                    job.worker = self._pool.start(tasks.train, self._workspace, specs, self._resources(job))

    def _jobs_on(self, device: str) -> list[_Job]:
        return [job for job in self._jobs if job.resources.device == device]

    def _resources(self, job: _Job) -> Resources:
        """Give a run that has the device to itself the other jobs' shares of its memory too."""
        jobs = self._jobs_on(job.resources.device) if job.cohort[0].needs_whole_device else [job]
        return replace(job.resources, gpu_bytes=_gpu_bytes(jobs), uncapturable=dict(self._uncapturable))

    def _is_free(self, run: PendingRun, timeout_seconds: float = 0.0) -> bool:
        """Tell whether we may train the run. If another command has it, watch it, and if it is final, report that."""
        folder = self._folder(run)
        state = folder.state(timeout_seconds)
        if state in FINAL_STATES:
            self._observer.on_run_ended(run.spec)
        elif state == "running":
            self._elsewhere.append(run)
            run.advance(folder.progress())
        return state not in (*FINAL_STATES, "running")

    def _take_over_unlocked_runs(self) -> None:
        """Queue the runs that another command was training and has let go of."""
        if time.monotonic() - self._polled_at >= SECONDS_BETWEEN_POLLS:
            self._polled_at = time.monotonic()
            watched, self._elsewhere = self._elsewhere, []
            for run in filter(self._is_free, watched):
                self._queue.put_back(run)

    def _split_longest_cohort(self) -> None:
        """If a job is idle, stop the longest cohort, so that its runs are queued again and shared out."""
        busy = self._busy
        if self._queue.waiting or len(busy) == len(self._jobs) or any(job.is_stopping for job in busy):
            return
        for job in sorted(busy, key=lambda job: -cost_left(job.cohort)):
            seconds = self.eta.seconds_for(job.cohort, jobs=1) or 0
            if len(job.cohort) > 1 and seconds > SECONDS_WORTH_SHARING:
                self._ask_to_stop(job)
                return

    def _ask_to_stop(self, job: _Job) -> None:
        if job.worker and not job.is_stopping:
            job.is_stopping = True
            job.worker.stop()

    def _handle(self, event: Event) -> None:
        job = next(job for job in self._jobs if job.worker is event.worker)
        if event.kind == "report":
            self._advance(job, *event.value)
            return
        if isinstance(event.value, tasks.BrokenGpu):
            self._pool.dismiss(event.worker)
            self._drop(job, event.value.error)
            return
        if event.kind == "refused":
            self._refusal = self._refusal or event.value
        outcomes = _outcomes(event, job.cohort)
        failures = [outcome.state for outcome in outcomes.values() if outcome.error]
        if failures and job.is_on_gpu:
            self._pool.dismiss(event.worker)  # An error can leave CUDA unusable for the rest of the process.
        if "out of memory" in failures and len(job.cohort) > 1:
            job.resources = replace(job.resources, lanes=max(job.resources.lanes // 2, 1))
        # When all fail together, one of them may have brought down the rest. On a GPU, the card may be at fault.
        failed_together = len(job.cohort) > 1 and len(failures) == len(job.cohort)
        cause_is_unknown = event.kind != "returned" or failed_together or job.is_on_gpu
        for run in job.cohort:
            self._settle(run, job, outcomes.get(run.spec.id), cause_is_unknown)
        job.worker, job.cohort, job.is_stopping = None, [], False

    def _drop(self, job: _Job, error: str) -> None:
        """Go on without a job that cannot use its card, and would otherwise fail one run after another.

        The card is dropped only with its last job, since a card in exclusive mode still works for one process.
        """
        for run in job.cohort:
            self._queue.put_back(run)
        self._jobs.remove(job)
        device = job.resources.device
        if others := self._jobs_on(device):
            others[0].resources = replace(others[0].resources, gpu_bytes=_gpu_bytes([others[0], job]))
            return
        self.lost_gpus.add(device)
        message = f"{device} has stopped working: {summarise_error(error).rstrip('.')}."
        if self._jobs:
            self._observer.on_note(f"{message} The other GPUs take over its runs.")
        else:
            self._refusal = self._refusal or f"{message} Finished runs and checkpoints are intact."

    def _settle(self, run: PendingRun, job: _Job, outcome: Outcome | None, cause_is_unknown: bool) -> None:
        """Act on a run's outcome: count it as ended, queue it again, or store its failure."""
        folder = self._folder(run)
        if outcome is None:
            self._elsewhere.append(run)
        elif outcome.state == "final" or folder.state() in FINAL_STATES:
            self._observer.on_run_ended(run.spec)
        elif outcome.state == "stopped":
            self._queue.put_back(run)
        elif outcome.state == "capture failed":
            self._uncapturable[run.spec.variant_id] = outcome.error
            self._queue.put_back(run)
        elif not self._retry(run, job, outcome, cause_is_unknown):
            prefix = "Out of memory even alone, and its batch size is part of the recipe. "
            with folder.lock() as ours:
                if ours:
                    folder.fail((prefix if outcome.state == "out of memory" else "") + outcome.error)
            self._observer.on_run_ended(run.spec)

    def _retry(self, run: PendingRun, job: _Job, outcome: Outcome, cause_is_unknown: bool) -> bool:
        out_of_memory = outcome.state == "out of memory"
        shared_device = len(self._jobs_on(job.resources.device)) > 1
        retried = (out_of_memory or cause_is_unknown) and self._queue.retry(
            run, len(job.cohort), out_of_memory=out_of_memory, shared_device=shared_device
        )
        if retried:
            cause = "ran out of memory" if out_of_memory else f"was cut short ({summarise_error(outcome.error)})"
            self._observer.on_note(f"{run.spec.model.name}, seed {run.spec.seed}, {cause}. It will be tried again.")
        return retried

    def _advance(self, job: _Job, progress: Mapping[str, Progress], seconds: float | None) -> None:
        reported = [run for run in job.cohort if run.spec.id in progress]
        if seconds is not None:
            new_steps = {run: progress[run.spec.id].step - run.step for run in reported}
            cost = sum(steps * run.step_cost for run, steps in new_steps.items())
            self.eta.add(sum(new_steps.values()), cost, seconds)
        for run in reported:
            run.advance(progress[run.spec.id])

    def _update_observer(self) -> None:
        if time.monotonic() - self._updated_at < SECONDS_BETWEEN_UPDATES:
            return
        self._updated_at = time.monotonic()
        pending_runs = self._pending_runs
        self._observer.on_training(
            JobProgress(
                runs_ended=len(self._runs) - len(pending_runs),
                runs=len(self._runs),
                share_done=1 - cost_left(pending_runs) / sum(run.step_cost * run.total_steps for run in self._runs),
                seconds_left=self.eta.seconds_for(pending_runs, len(self._jobs)),
                cohorts=tuple(map(_active_cohort, self._busy)),
                runs_elsewhere=len(self._elsewhere),
            )
        )


def _outcomes(event: Event, cohort: Sequence[PendingRun]) -> Mapping[str, Outcome]:
    """Tell how each run's attempt ended, by run id. A run that another process had locked is absent."""
    if event.kind == "returned":
        return event.value
    if event.kind == "refused":
        outcome = Outcome("stopped")
    else:
        outcome = Outcome("out of memory" if event.kind == "out of memory" else "failed", event.fault())
    return {run.spec.id: outcome for run in cohort}


def _gpu_bytes(jobs: Sequence[_Job]) -> int | None:
    return sum(job.resources.gpu_bytes or 0 for job in jobs) or None


def _active_cohort(job: _Job) -> ActiveCohort:
    runs = job.cohort
    share_done = sum(run.step for run in runs) / sum(run.total_steps for run in runs)
    return ActiveCohort(
        job.resources.device, tuple(run.spec for run in runs), share_done, tuple(run.map50 for run in runs)
    )


def _fill(candidates: Sequence[PendingRun], share: float) -> list[PendingRun]:
    """Choose a cohort: add each run that brings the total cost nearer to the share, costliest first."""
    costliest, *others = sorted(candidates, key=lambda run: -run.cost_left)
    cohort = [costliest]
    for run in others:
        has_room = all(len(cohort) < other.largest_cohort for other in (*cohort, run))
        if has_room and cost_left(cohort) + run.cost_left / 2 < share:
            cohort.append(run)
    return cohort
