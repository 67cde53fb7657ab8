"""The scheduler against workers that only pretend, on a clock of their own."""

from collections import Counter
from dataclasses import dataclass

import pytest

from rsrepro.catalog.spec import ModelSpec
from rsrepro.errors import UserError
from rsrepro.launch.options import LaunchOptions, Observer
from rsrepro.launch.pool import Event, Stop
from rsrepro.launch.scheduler import Scheduler
from rsrepro.launch.tasks import BrokenGpu
from rsrepro.launch.workload import ModelProfile, PendingRun, ResourceEstimate, cpu_jobs, gpu_jobs
from rsrepro.runs.folder import Progress, RunFolder
from rsrepro.studies.recipe import Recipe
from rsrepro.studies.request import RunSpec
from rsrepro.training.job import Outcome, Resources
from rsrepro.workspace import Workspace

STEPS = 100
ABLATION = {"a": 10, "b": 11, "c": 13, "d": 14, "e": 14, "f": 15, "g": 17, "h": 18}  # Seconds a step.


@dataclass(eq=False)
class MockWorker:
    specs: list
    resources: Resources
    clock: float
    is_stopping: bool = False

    def stop(self):
        self.is_stopping = True


class MockPool:
    """`trouble` may end a cohort at once, with an event's kind and value."""

    def __init__(self, step_seconds, trouble=lambda worker, busy: None):
        self.step_seconds, self.trouble = step_seconds, trouble
        self.now, self.busy, self.cohorts, self.steps = 0.0, [], [], Counter()

    def start(self, task, workspace, specs, resources):
        self.busy.append(MockWorker(specs, resources, self.now))
        self.cohorts.append(self.busy[-1])
        return self.busy[-1]

    def dismiss(self, worker):
        pass

    def next_event(self):
        worker = min(self.busy, key=lambda worker: worker.clock)
        self.now = worker.clock
        left = [spec for spec in worker.specs if self.steps[spec.id] < STEPS]
        ending = self.trouble(worker, self.busy)
        if not ending and (worker.is_stopping or not left):
            ending = "returned", {spec.id: Outcome("stopped" if spec in left else "final") for spec in worker.specs}
        if ending:
            self.busy.remove(worker)
            return Event(worker, *ending)
        seconds = sum(self.step_seconds[spec.model.name] for spec in left)
        worker.clock += seconds
        self.steps.update(spec.id for spec in left)
        return Event(worker, "report", ({spec.id: self.progress(spec) for spec in left}, seconds))

    def progress(self, spec):
        return Progress(step=self.steps[spec.id], total_steps=STEPS, map50=self.steps[spec.id] // 10 / 20 or None)

    def names(self):
        return ["".join(spec.model.name for spec in worker.specs) for worker in self.cohorts]


class MockSpec(RunSpec):
    """A run of a model that exists only by name."""

    @property
    def variant_id(self):
        return self.model.name

    @property
    def id(self):
        return f"{self.model.name}-{self.seed}"


def pending_runs(costs, seeds):
    return [
        PendingRun(MockSpec(split_id="s", model=ModelSpec(name=name), recipe=Recipe(), seed=seed), cost, STEPS)
        for name, cost in costs.items()
        for seed in range(seeds)
    ]


def jobs_for(gpu_gb, cores, host_gb, step_gb=3.5, step_seconds=0.025, options=None):
    model = ModelProfile(step_seconds, int(step_gb * 1e9), weight_bytes=15 * 10**6)
    needs = ResourceEstimate({"model": model}, process_bytes=3 * 10**9, batch_seconds=0.1, batch_bytes=23 * 10**6)
    free_bytes = {f"cuda:{index}": int(size * 1e9) for index, size in enumerate(gpu_gb)}
    return gpu_jobs(options or LaunchOptions(), free_bytes, needs, 7 * 10**8, cores, host_gb * 10**9)


@pytest.fixture
def dispatch(tmp_path):
    def run(pool, runs, jobs, observer=None):
        workspace = Workspace(tmp_path)
        Scheduler(workspace, runs, jobs, pool, observer or Observer()).run(Stop())
        return {run.spec.model.name for run in runs if RunFolder.of(workspace, run.spec.id).state() == "failed"}

    return run


def test_cohorts_stay_whole_and_in_seed_order_until_the_tail(dispatch):
    pool = MockPool(ABLATION)
    dispatch(pool, pending_runs(ABLATION, seeds=5), [Resources()] * 2)
    assert pool.names()[:4] == ["abcdefgh"] * 4
    assert [worker.specs[0].seed for worker in pool.cohorts[:6]] == [0, 1, 2, 3, 4, 4]
    assert set(pool.steps.values()) == {STEPS}


@pytest.mark.parametrize(("seeds", "jobs"), [(1, 2), (5, 2), (5, 3), (5, 4), (5, 8), (2, 3)])
def test_no_job_idles_for_long(dispatch, seeds, jobs):
    weighed, unweighed = MockPool(ABLATION), MockPool(ABLATION)
    dispatch(weighed, pending_runs(ABLATION, seeds), [Resources()] * jobs)
    dispatch(unweighed, pending_runs(dict.fromkeys(ABLATION, 1), seeds), [Resources()] * jobs)
    ideal = sum(ABLATION.values()) * STEPS * seeds / jobs
    assert weighed.now <= 1.1 * ideal
    # Without costs, the longest run may start last, and one run cannot be shared out.
    assert unweighed.now <= ideal + max(ABLATION.values()) * STEPS * (1 - 1 / jobs)


def test_an_idle_job_takes_over_part_of_a_cohort_that_proved_costly(dispatch):
    pool = MockPool({"a": 20, "b": 20, "c": 1, "d": 1})
    dispatch(pool, pending_runs(dict.fromkeys("abcd", 1), seeds=1), [Resources()] * 2)
    assert pool.names() == ["ab", "cd", "a", "b"]
    assert pool.now <= 1.05 * 21 * STEPS


def test_the_time_left_is_for_the_whole_job(dispatch, monkeypatch):
    monkeypatch.setattr("rsrepro.launch.scheduler.SECONDS_BETWEEN_UPDATES", 0)
    pool, estimates = MockPool(ABLATION), []

    class Watching(Observer):
        def on_training(self, progress):
            estimates.append(progress.seconds_left)

    dispatch(pool, pending_runs({name: cost / 7 for name, cost in ABLATION.items()}, 5), [Resources()] * 2, Watching())
    assert estimates[0] is None
    assert estimates[1] == pytest.approx(pool.now, rel=0.03)


def test_cohorts_are_spread_over_gpus(dispatch):
    pool = MockPool(ABLATION)
    dispatch(pool, pending_runs(ABLATION, 4), jobs_for([24, 24], cores=16, host_gb=100))
    assert Counter((worker.resources.device, worker.resources.workers) for worker in pool.cohorts) == {
        ("cuda:0", 7): 2,
        ("cuda:1", 7): 2,
    }


@pytest.mark.parametrize(
    ("machine", "jobs_lanes_loaders"),
    [
        ({"gpu_gb": [80], "cores": 16, "host_gb": 128}, (3, 3, 4)),
        ({"gpu_gb": [80], "cores": 8, "host_gb": 128}, (2, 3, 3)),
        ({"gpu_gb": [80], "cores": 16, "host_gb": 8}, (1, 3, 6)),
        ({"gpu_gb": [24], "cores": 16, "host_gb": 128}, (1, 3, 15)),
        ({"gpu_gb": [15], "cores": 2, "host_gb": 11, "step_seconds": 0.15}, (1, 2, 1)),  # Colab.
        ({"gpu_gb": [7.5], "cores": 20, "host_gb": 5, "step_seconds": 0.1}, (1, 1, 2)),  # A laptop.
        ({"gpu_gb": [7.5], "cores": 20, "host_gb": 64, "step_seconds": 0.1}, (1, 1, 4)),
        ({"gpu_gb": [7.5], "cores": 20, "host_gb": 64, "step_gb": 1}, (1, 3, 16)),
    ],
)
def test_jobs_lanes_and_loaders_follow_the_need_and_the_room(machine, jobs_lanes_loaders):
    jobs = jobs_for(**machine)
    assert (len(jobs), jobs[0].lanes, jobs[0].workers) == jobs_lanes_loaders
    assert 0.9 < sum(job.gpu_bytes for job in jobs) / (machine["gpu_gb"][0] * 1e9) < 1


def test_unequal_cards_are_sized_each_for_itself_and_the_users_choices_are_kept():
    sized = [(job.device, job.lanes) for job in jobs_for([8, 80], cores=32, host_gb=128)]
    assert sized == [("cuda:0", 1), ("cuda:1", 3), ("cuda:1", 3), ("cuda:1", 3)]
    chosen = jobs_for([8], cores=2, host_gb=4, options=LaunchOptions(jobs=2, lanes=4, workers=0, tensorboard=True))
    assert [(job.lanes, job.workers, job.tensorboard) for job in chosen] == [(4, 0, True)] * 2


def test_a_card_that_stops_working_is_dropped_with_one_message_and_fails_no_run(dispatch):
    def trouble(worker, busy):
        return ("returned", BrokenGpu("Fell off the bus.")) if worker.resources.device == "cuda:1" else None

    pool, notes = MockPool(ABLATION, trouble), []
    observer = Observer()
    observer.on_note = notes.append
    assert not dispatch(pool, pending_runs(ABLATION, 5), jobs_for([80, 80], cores=16, host_gb=128), observer)
    assert notes == ["cuda:1 has stopped working: Fell off the bus. The other GPUs take over its runs."]
    assert list(pool.steps.values()) == [STEPS] * 40
    with pytest.raises(UserError, match="cuda:1 has stopped working"):
        dispatch(MockPool(ABLATION, trouble), pending_runs(ABLATION, 5), [Resources("cuda:1")] * 2)


def test_a_card_in_exclusive_mode_keeps_one_job_with_all_its_memory(dispatch):
    def trouble(worker, busy):
        return None if worker is busy[0] else ("returned", BrokenGpu("The device is busy or unavailable."))

    pool, jobs = MockPool(ABLATION, trouble), jobs_for([80], cores=16, host_gb=128)
    assert not dispatch(pool, pending_runs(ABLATION, 5), jobs)
    assert list(pool.steps.values()) == [STEPS] * 40
    assert pool.cohorts[-1].resources.gpu_bytes == sum(job.gpu_bytes for job in jobs)


def test_a_lone_run_does_not_fail_with_its_card(dispatch):
    def trouble(worker, busy):
        if worker.resources.device == "cuda:0":
            error = {spec.id: Outcome("failed", "CUDA error: unknown error") for spec in worker.specs}
            return "returned", error if worker is pool.cohorts[0] else BrokenGpu("Fell off the bus.")
        return None

    pool = MockPool(ABLATION, trouble)
    assert not dispatch(pool, pending_runs({"a": 1}, 1), [Resources("cuda:0"), Resources("cuda:1")])
    assert list(pool.steps.values()) == [STEPS]


def test_each_runs_latest_map50_is_shown(dispatch, monkeypatch):
    monkeypatch.setattr("rsrepro.launch.scheduler.SECONDS_BETWEEN_UPDATES", 0)
    observer, shown = Observer(), []
    observer.on_training = lambda progress: shown.extend(cohort.map50s for cohort in progress.cohorts)
    dispatch(MockPool(ABLATION), pending_runs({"a": 1, "b": 1}, 1), [Resources()], observer)
    assert list(dict.fromkeys(shown))[:3] == [(None, None), (0.05, 0.05), (0.1, 0.1)]


@pytest.mark.parametrize("killed", [False, True])
def test_running_out_of_memory_shrinks_the_cohort_and_its_lanes(dispatch, killed):
    def trouble(worker, busy):
        if len(worker.specs) > 2:
            return (
                ("out of memory", -9)
                if killed
                else ("returned", {s.id: Outcome("out of memory", "!") for s in worker.specs})
            )
        return None

    pool = MockPool(ABLATION, trouble)
    assert not dispatch(pool, pending_runs(ABLATION, 1), [Resources("cuda:0", lanes=4)])
    assert [(len(worker.specs), worker.resources.lanes) for worker in pool.cohorts[:3]] == [(8, 4), (4, 2), (2, 1)]
    assert list(pool.steps.values()) == [STEPS] * 8


def test_a_run_that_needs_all_the_memory_gets_the_device_to_itself(dispatch):
    def trouble(worker, busy):
        is_crowded = len(busy) > 1 or len(worker.specs) > 1
        return ("out of memory", -9) if is_crowded and any(spec.model.name == "h" for spec in worker.specs) else None

    pool = MockPool(ABLATION, trouble)
    assert not dispatch(pool, pending_runs(ABLATION, 2), [Resources("cuda:0", gpu_bytes=10)] * 2)
    assert list(pool.steps.values()) == [STEPS] * 16
    assert (pool.names()[-1], pool.cohorts[-1].resources.gpu_bytes) == ("h", 20)


@pytest.mark.parametrize("kind", ["died", "raised", "returned"])
def test_a_member_that_brings_its_cohort_down_is_singled_out(dispatch, kind):
    def trouble(worker, busy):
        values = {"died": -11, "raised": "!", "returned": {spec.id: Outcome("failed", "!") for spec in worker.specs}}
        return (kind, values[kind]) if any(spec.model.name == "c" for spec in worker.specs) else None

    pool = MockPool(ABLATION, trouble)
    assert dispatch(pool, pending_runs(ABLATION, 1), [Resources()]) == {"c"}
    assert list(pool.steps.values()) == [STEPS] * 7


def test_after_a_failed_capture_another_process_trains_that_model_on_the_plain_path(dispatch):
    def trouble(worker, busy):
        if not worker.resources.uncapturable:
            first, *others = (spec.id for spec in worker.specs)
            return "returned", {first: Outcome("capture failed", "why")} | dict.fromkeys(others, Outcome("stopped"))
        return None

    pool, runs, dismissed = MockPool(ABLATION, trouble), pending_runs(ABLATION, seeds=2), []
    pool.dismiss = dismissed.append
    assert not dispatch(pool, runs, [Resources("cuda:0")])
    assert (dismissed, pool.names()) == (pool.cohorts[:1], ["abcdefgh"] * 3)
    assert pool.cohorts[-1].resources.uncapturable == {runs[0].spec.variant_id: "why"}


def test_a_refusal_lets_the_other_cohorts_checkpoint(dispatch):
    pool = MockPool(ABLATION, lambda worker, busy: ("refused", "No room.") if worker.specs[0].seed == 1 else None)
    with pytest.raises(UserError, match="No room"):
        dispatch(pool, pending_runs(ABLATION, 5), [Resources()] * 2)
    assert [worker.is_stopping for worker in pool.cohorts] == [True, False]
    assert not pool.busy


def test_a_cpu_gets_a_process_per_core_as_far_as_memory_goes():
    assert cpu_jobs(LaunchOptions(), cores=8, fitting_in_memory=20) == [Resources(workers=0, threads=1)] * 8
    assert len(cpu_jobs(LaunchOptions(), cores=8, fitting_in_memory=3)) == 3
    assert len(cpu_jobs(LaunchOptions(), cores=8, fitting_in_memory=0)) == 1
    assert len(cpu_jobs(LaunchOptions(threads=4), cores=8, fitting_in_memory=20)) == 2
    assert len(cpu_jobs(LaunchOptions(jobs=5), cores=2, fitting_in_memory=1)) == 5


def test_devices():
    assert LaunchOptions(["0,1", "CUDA:1", "cuda"]).devices == ("cuda:0", "cuda:1")
    assert LaunchOptions("10").devices == ("cuda:10",)
    for names, message in [(["mps"], "not 'mps'"), (["cpu", "0"], "either cpu or GPUs")]:
        with pytest.raises(UserError, match=message):
            LaunchOptions(names)
