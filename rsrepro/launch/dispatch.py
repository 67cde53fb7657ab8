"""The loop that keeps every slot busy until each run has ended or the job is stopped."""

import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rsrepro.errors import UserError
from rsrepro.launch import tasks
from rsrepro.launch.backlog import Backlog, OpenRun, cost_left
from rsrepro.launch.crew import Crew, Event, Worker
from rsrepro.launch.observer import ActiveCohort, JobProgress, Observer
from rsrepro.launch.pace import Pace
from rsrepro.launch.stopping import Stop
from rsrepro.runs.claims import GLANCE_SECONDS
from rsrepro.runs.folder import FINAL_STATES, RunFolder
from rsrepro.runs.results import Failure
from rsrepro.training.job import Outcome, Resources
from rsrepro.workspace import Workspace

SECONDS_BETWEEN_LOOKS = 1.0  # At runs that another command has.
SECONDS_BETWEEN_SHOWINGS = 0.2
SECONDS_WORTH_SHARING = 180.0  # A cohort with less than this left is not restarted to give an idle slot half of it.
KILLED = -9  # As the kernel ends a process when memory runs out.


@dataclass(eq=False)
class _Slot:
    resources: Resources
    worker: Worker | None = None
    cohort: list[OpenRun] = field(default_factory=list)
    is_stopping: bool = False


class Dispatcher:
    def __init__(
        self, workspace: Workspace, runs: Sequence[OpenRun], slots: Sequence[Resources], crew: Crew, observer: Observer
    ) -> None:
        self.pace = Pace()
        self._workspace, self._crew, self._observer = workspace, crew, observer
        self._runs, self._backlog = runs, Backlog(runs)
        self._slots = [_Slot(resources) for resources in slots]
        self._elsewhere: list[OpenRun] = []
        self._refusal: str | None = None
        self._looked_at = self._shown_at = 0.0

    def run(self, stop: Stop) -> None:
        """A problem that would meet every cohort, such as a full disk, stops them all and is then raised."""
        has_said_so = False
        while True:
            if stop.signal and not has_said_so:
                has_said_so = True
                hint = " Ctrl-C again stops at once." if stop.signal == signal.SIGINT else ""
                self._observer.on_note(f"Stopping after this step, with a checkpoint.{hint}")
            if stop.is_due or self._refusal:
                for slot in self._busy:
                    self._ask_to_stop(slot)
                if not self._busy:
                    break
            else:
                self._look_elsewhere()
                self._fill_slots()
                if not self._open_runs:
                    break
                self._share_out_tail()
            self._show()
            if event := self._crew.next_event():
                self._handle(event)
        if self._refusal:
            raise UserError(self._refusal)

    @property
    def _busy(self) -> list[_Slot]:
        return [slot for slot in self._slots if slot.worker]

    @property
    def _open_runs(self) -> list[OpenRun]:
        return [*self._backlog.waiting, *self._elsewhere, *(run for slot in self._slots for run in slot.cohort)]

    def _folder(self, run: OpenRun) -> RunFolder:
        return RunFolder.of(self._workspace, run.spec.id)

    def _fill_slots(self) -> None:
        for slot in self._slots:
            while self._backlog.waiting and not slot.worker:
                neighbours = [other for other in self._busy if other.resources.device == slot.resources.device]
                if any(run.needs_whole_device for other in neighbours for run in other.cohort):
                    break
                busy_costs = [cost_left(other.cohort) for other in self._busy]
                cohort = self._backlog.take(busy_costs, len(self._slots) - len(busy_costs), not neighbours)
                if not cohort:
                    break
                slot.cohort = [run for run in cohort if self._is_free(run, GLANCE_SECONDS)]
                if slot.cohort:
                    specs = [run.spec for run in slot.cohort]
                    slot.worker = self._crew.start(tasks.train, self._workspace, specs, slot.resources)

    def _is_free(self, run: OpenRun, patience_seconds: float = 0.0) -> bool:
        """Otherwise another command has it or has finished it, and it is set aside or counted as ended."""
        folder = self._folder(run)
        state = folder.state(patience_seconds)
        if state in FINAL_STATES:
            self._observer.on_run_ended(run.spec)
        elif state == "running":
            self._elsewhere.append(run)
            if progress := folder.progress():
                run.step, run.total_steps = progress.step, progress.total_steps
        return state not in (*FINAL_STATES, "running")

    def _look_elsewhere(self) -> None:
        """Take over the runs whose claims have lapsed."""
        if time.monotonic() - self._looked_at >= SECONDS_BETWEEN_LOOKS:
            self._looked_at = time.monotonic()
            watched, self._elsewhere = self._elsewhere, []
            for run in filter(self._is_free, watched):
                self._backlog.put_back(run)

    def _share_out_tail(self) -> None:
        """With a slot idle, stop the longest cohort. Its members come back, and are cut again."""
        busy = self._busy
        if self._backlog.waiting or len(busy) == len(self._slots) or any(slot.is_stopping for slot in busy):
            return
        for slot in sorted(busy, key=lambda slot: -cost_left(slot.cohort)):
            seconds = self.pace.seconds_for(slot.cohort, slots=1) or 0
            if len(slot.cohort) > 1 and seconds > SECONDS_WORTH_SHARING:
                self._ask_to_stop(slot)
                return

    def _ask_to_stop(self, slot: _Slot) -> None:
        if slot.worker and not slot.is_stopping:
            slot.is_stopping = True
            slot.worker.stop()

    def _handle(self, event: Event) -> None:
        slot = next(slot for slot in self._slots if slot.worker is event.worker)
        if event.kind == "report":
            self._advance(slot, *event.value)
            return
        if event.kind == "returned":
            outcomes: dict[str, Outcome] = event.value
        elif event.kind == "refused":
            self._refusal = self._refusal or event.value
            outcomes = {run.spec.id: Outcome("stopped") for run in slot.cohort}
        else:
            fault = Outcome("out of memory" if event.value == KILLED else "failed", event.fault())
            outcomes = {run.spec.id: fault for run in slot.cohort}
        troubles = [outcome.state for outcome in outcomes.values() if outcome.error]
        if troubles and slot.resources.device != "cpu":
            self._crew.dismiss(event.worker)  # An error can leave CUDA unusable for the rest of the process.
        if "out of memory" in troubles and len(slot.cohort) > 1:
            slot.resources = replace(slot.resources, lanes=max(slot.resources.lanes // 2, 1))
        # When all fail together, one of them may have brought down the rest.
        blame_is_open = event.kind != "returned" or len(troubles) == len(slot.cohort) > 1
        for run in slot.cohort:
            self._settle(run, slot, outcomes.get(run.spec.id), blame_is_open)
        slot.worker, slot.cohort, slot.is_stopping = None, [], False

    def _settle(self, run: OpenRun, slot: _Slot, outcome: Outcome | None, blame_is_open: bool) -> None:
        folder = self._folder(run)
        if outcome is None:
            self._elsewhere.append(run)
        elif outcome.state == "final" or folder.state() in FINAL_STATES:
            self._observer.on_run_ended(run.spec)
        elif outcome.state == "stopped":
            self._backlog.put_back(run)
        elif not self._retry(run, slot, outcome, blame_is_open):
            prefix = "Out of memory even alone, and its batch size is part of the recipe. "
            with folder.claim() as ours:
                if ours:
                    folder.fail((prefix if outcome.state == "out of memory" else "") + outcome.error)
            self._observer.on_run_ended(run.spec)

    def _retry(self, run: OpenRun, slot: _Slot, outcome: Outcome, blame_is_open: bool) -> bool:
        out_of_memory = outcome.state == "out of memory"
        shared_device = sum(other.resources.device == slot.resources.device for other in self._slots) > 1
        retried = (out_of_memory or blame_is_open) and self._backlog.retry(
            run, len(slot.cohort), out_of_memory=out_of_memory, shared_device=shared_device
        )
        if retried:
            cause = "ran out of memory" if out_of_memory else f"was cut short ({Failure(error=outcome.error).summary})"
            self._observer.on_note(f"{run.spec.model.name}, seed {run.spec.seed}, {cause}. It will be tried again.")
        return retried

    def _advance(self, slot: _Slot, steps: tasks.Steps, seconds: float | None) -> None:
        reported = [run for run in slot.cohort if run.spec.id in steps]
        gains = [steps[run.spec.id][0] - run.step for run in reported]
        if seconds is not None:
            cost = sum(gain * run.step_cost for gain, run in zip(gains, reported, strict=True))
            self.pace.add(sum(gains), cost, seconds)
        for run in reported:
            run.step, run.total_steps = steps[run.spec.id]

    def _show(self) -> None:
        if time.monotonic() - self._shown_at < SECONDS_BETWEEN_SHOWINGS:
            return
        self._shown_at = time.monotonic()
        open_runs = self._open_runs
        cohorts = (
            ActiveCohort(slot.resources.device, tuple(run.spec for run in slot.cohort), _share_done(slot.cohort))
            for slot in self._busy
        )
        self._observer.on_training(
            JobProgress(
                runs_ended=len(self._runs) - len(open_runs),
                runs=len(self._runs),
                share_done=1 - cost_left(open_runs) / sum(run.step_cost * run.total_steps for run in self._runs),
                seconds_left=self.pace.seconds_for(open_runs, len(self._slots)),
                cohorts=tuple(cohorts),
                runs_elsewhere=len(self._elsewhere),
            )
        )


def _share_done(cohort: Sequence[OpenRun]) -> float:
    return sum(run.step for run in cohort) / sum(run.total_steps for run in cohort)
