import re
from datetime import timedelta
from itertools import product
from types import SimpleNamespace

import pytest

from benchmarks.kills import job_command
from rsrepro.launch import tasks
from rsrepro.launch.options import LaunchOptions
from rsrepro.launch.workload import ModelProfile, ResourceEstimate, plan_workload
from rsrepro.runs.requests import statuses
from rsrepro.studies.recipe import parse_settings
from rsrepro.training.job import Resources
from tests.cli.invoking import rsrepro
from tests.launch.processes import checkpoints, states
from tests.reports.fabricate import add_split, ask, make_workspace

CORES = 8


@pytest.fixture
def plan(tmp_path):
    """Give a function that plans an ablation on a large dataset, for models and a machine of its choosing."""
    workspace = make_workspace(tmp_path)
    add_split(workspace, "dior", train_images=16_400)

    def planned(step_seconds=0.01, step_gb=3, weights_gb=0.012, memory_gb=100, gpus=None, threads=1, **choices):
        request = ask(workspace, "ffr", ablation=True, **choices)
        runs = statuses(workspace, request.run_specs())
        profile = ModelProfile(step_seconds, int(step_gb * 1e9), int(weights_gb * 1e9))
        needs = ResourceEstimate({run.spec.variant_id: profile for run in runs})
        options = LaunchOptions(threads=threads)
        return plan_workload(request, runs, needs, options, gpus or {}, CORES, memory_gb * 10**9)

    return planned


def test_days_on_a_cpu_are_announced_with_a_trial_that_is_quick(plan):
    slow = plan(step_seconds=10)
    (advice,) = slow.advice
    steps_a_core = sum(run.total_steps for run in slow.runs) / CORES
    assert f"roughly {timedelta(seconds=10 * steps_a_core) / timedelta(days=1):.0f} days" in advice
    trial = parse_settings(re.findall(r"--set (\S+)", advice))
    assert not plan(step_seconds=10, settings=trial, seeds=2).advice
    assert not plan(step_seconds=0.01).advice
    assert not plan(step_seconds=10, gpus={"cuda:0": 24 * 10**9}).advice


@pytest.mark.parametrize("memory_gb", [4, 10, 20, 100])
def test_cpu_jobs_fit_in_memory_and_use_most_of_it_or_every_core(plan, memory_gb):
    jobs = len(plan(step_gb=3, memory_gb=memory_gb).jobs)
    assert 3 * jobs <= memory_gb
    assert jobs == CORES or 3 * jobs > memory_gb / 2


def test_the_threads_that_are_advised_put_idle_cores_to_use(plan):
    (advice,) = plan(memory_gb=10).advice
    followed = plan(memory_gb=10, threads=int(re.search(r"--threads (\d+)", advice)[1]))
    assert sum(job.threads for job in followed.jobs) == CORES
    assert not followed.advice


def test_a_cohorts_weights_take_room_too(plan):
    assert len(plan(weights_gb=0.6).jobs) < len(plan(weights_gb=0.012).jobs)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_slow_start_does_not_lengthen_the_time_left(tmp_path, monkeypatch, device):
    workspace = make_workspace(tmp_path)
    add_split(workspace, "dior")
    specs = ask(workspace, "ffr", ablation=True).run_specs()[:2]
    clock, timed = SimpleNamespace(now=0.0, monotonic=lambda: clock.now), []

    def train_cohort(workspace, specs, resources, should_stop, on_step):
        """Resume at step 5. A step takes 1 s, but each kind of start-up takes minutes."""
        for spec in specs:
            clock.now += 100  # Building the model and reading its checkpoint.
            on_step(spec.id, 5, 100, None)
        clock.now += 100  # Waiting for the first batch.
        for step, spec in product(range(6, 26), specs):
            captures_a_graph = device != "cpu" and step in (6, 7)
            clock.now += 100 if captures_a_graph else 1
            on_step(spec.id, step, 100, None)
        return {}

    monkeypatch.setattr(tasks, "time", clock)
    monkeypatch.setattr(tasks, "try_gpu", lambda *_: None)
    monkeypatch.setattr("rsrepro.training.cohort.train_cohort", train_cohort)
    channel = SimpleNamespace(should_stop=None, report=lambda progress, seconds: timed.append(seconds))
    tasks.train(channel, workspace, specs, Resources(device))
    assert set(timed) == {None, 1}
    assert timed.count(1) >= 30  # Most of the 40 steps.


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
