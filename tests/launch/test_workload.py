from itertools import product
from types import SimpleNamespace

import pytest

from benchmarks.kills import job_command
from rsrepro.launch import tasks
from rsrepro.launch.options import LaunchOptions
from rsrepro.launch.workload import ModelProfile, ResourceEstimate, plan_workload
from rsrepro.runs.requests import statuses
from rsrepro.training.job import Resources
from tests.cli.invoking import rsrepro
from tests.launch.processes import checkpoints, states
from tests.reports.fabricate import add_split, ask, make_workspace


@pytest.fixture
def advice(tmp_path):
    workspace = make_workspace(tmp_path)
    add_split(workspace, "dior", train_images=16_400)
    request = ask(workspace, "ffr", ablation=True)
    runs = statuses(workspace, request.run_specs())

    def advise(step_seconds, gpus=None, memory_bytes=10**11, weight_bytes=12 * 10**6):
        needs = ResourceEstimate(
            {run.spec.variant_id: ModelProfile(step_seconds, 3 * 10**9, weight_bytes) for run in runs}
        )
        return " ".join(plan_workload(request, runs, needs, LaunchOptions(), gpus or {}, 8, memory_bytes).advice)

    return advise


def test_days_on_a_cpu_are_announced_with_a_quick_trial(advice):
    assert "119 days" in advice(step_seconds=10)  # 40 runs of 150 × 1,367 steps on 8 cores.
    assert "--set fraction=0.03" in advice(step_seconds=10)
    assert not advice(step_seconds=0.01)
    assert not advice(step_seconds=10, gpus={"cuda:0": 24 * 10**9})


def test_cores_that_memory_leaves_idle_are_announced(advice):
    assert "memory allows 2 of them. --threads 4" in advice(step_seconds=0.01, memory_bytes=10**10)


def test_a_model_with_huge_weights_is_planned_by_its_peak(advice):
    # Each of the eight rows holds six copies of its weights, and resuming one holds six more.
    assert "needs about 33.0 GB" in advice(step_seconds=0.01, weight_bytes=6 * 10**8)


def test_huge_weights_beside_another_models_large_step_are_planned_for_both(tmp_path):
    """The profiles are those of Faster R-CNN and FFCA-YOLO. In one cohort, the two do not reuse each other's memory."""
    workspace = make_workspace(tmp_path, "nwpu")
    request = ask(workspace, "ffr", ablation=True, seeds=2, models=["yolov8n", "ffr-yolo"])
    runs = statuses(workspace, request.run_specs())
    heavy, wide = ModelProfile(1, 4_300 * 10**6, 547 * 10**6), ModelProfile(1, 4_430 * 10**6, 29 * 10**6)

    def jobs(*profiles):
        needs = ResourceEstimate(dict(zip({run.spec.variant_id for run in runs}, profiles, strict=False)))
        return len(plan_workload(request, runs, needs, LaunchOptions(), {}, 2, 18 * 10**9).jobs)

    assert [jobs(heavy), jobs(wide), jobs(heavy, wide)] == [2, 2, 1]


@pytest.mark.parametrize(("device", "slow_steps"), [("cpu", 0), ("cuda:0", 3)])
def test_start_up_is_not_timed(tmp_path, monkeypatch, device, slow_steps):
    workspace = make_workspace(tmp_path)
    add_split(workspace, "dior")
    specs = ask(workspace, "ffr", ablation=True).run_specs()[:2]
    clock, timed = SimpleNamespace(now=0.0, monotonic=lambda: clock.now), []

    def train_cohort(workspace, specs, resources, should_stop, on_step):
        """Resume at step 5. Loading, the wait for the loaders and capturing graphs take 100 s, and a step 1 s."""
        for taken, spec in product(range(10), specs):
            clock.now += 100 if taken <= slow_steps or (taken, spec) == (1, specs[0]) else 1
            on_step(spec.id, 5 + taken, 100, None)
        return {}

    monkeypatch.setattr(tasks, "time", clock)
    monkeypatch.setattr(tasks, "try_gpu", lambda *_: None)
    monkeypatch.setattr("rsrepro.training.cohort.train_cohort", train_cohort)
    channel = SimpleNamespace(should_stop=None, report=lambda progress, seconds: timed.append(seconds))
    tasks.train(channel, workspace, specs, Resources(device))
    assert set(timed) == {None, 1}


def test_a_dry_run_lists_and_estimates_but_keeps_nothing(workspace, monkeypatch, tmp_path):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr("rsrepro.launch.launcher.TIMED_SECONDS", 0.5)
    code, output = rsrepro(*job_command(workspace, "--jobs=1", "--dry-run", "--set=epochs=100000")[3:])
    assert code == 0
    assert "seed 96  pending  ffr-yolo" in output
    assert "300,000 steps a run" in output
    assert "timed steps" in output
    megabytes = int(output.partition("Disk: about ")[2].split()[0])
    assert 55 <= megabytes <= 65  # Two copies each of 3.0 and 4.4 million parameters.
    assert not workspace.runs.exists()
    assert not workspace.requests.exists()
    assert not list(temporary.glob("rsrepro-*"))


def test_the_time_limit_checkpoints_and_is_no_failure(workspace, monkeypatch):
    class Clock:
        """An hour passes when training begins, however long the start took."""

        @staticmethod
        def monotonic():
            return 3600.0 * any(workspace.runs.glob("*/spec.json"))

    monkeypatch.setattr("rsrepro.launch.pool.time", Clock)
    code, output = rsrepro(*job_command(workspace, "--jobs=1", "--time-limit=50m", "--set=epochs=1000")[3:])
    assert (code, "Stopped at the time limit" in output) == (0, True)
    assert set(states(workspace).values()) == {"pending"}
    assert len(checkpoints(workspace)) == 2
    assert "stopped at 0%" in rsrepro("status", "--workspace", workspace.root).output
