"""Cards that only a mock worker and a mock nvidia-smi see."""

import signal
import sys
from unittest.mock import Mock

import pytest
import torch

from rsrepro import api, host
from rsrepro.errors import UserError, explain
from rsrepro.launch import gpus, tasks, trials
from rsrepro.launch.gpus import Gpu, working_gpu
from rsrepro.launch.launcher import Launcher
from rsrepro.launch.options import LaunchOptions, Observer
from rsrepro.launch.pool import Stop, Stopped, WorkerError, WorkerPool
from rsrepro.launch.scheduler import Scheduler
from rsrepro.launch.trials import check_device
from rsrepro.launch.workload import ModelProfile, ResourceEstimate
from rsrepro.runs.requests import statuses
from rsrepro.training.fast_path import TrainingPath
from rsrepro.training.job import Resources
from rsrepro.workspace import Workspace
from tests.cli.invoking import rsrepro
from tests.reports.fabricate import ask, make_workspace
from tests.runs.finished import finished_run, imperfect, small_split

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the mock nvidia-smi is a shell script")

T4, FULL = ("Tesla T4", 15 * 10**9), ("Tesla T4", 10**8)
NO_KERNEL = WorkerError("Traceback (most recent call last):\n  File x\nAcceleratorError: no kernel image\nMore.")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Give a launcher and its notes. A card is what trying it returns or raises, and `others` maps tasks to mocks."""

    def make(*cards, listing="", cuda="13.0", others=(), **options):
        def call(pool, task, *arguments, **_):
            if task in others:
                return others[task](*arguments)
            if task is tasks.describe_torch:
                return tasks.TorchBuild("2.14.1+any", "0.29.1", cuda, len(cards))
            if isinstance(card := cards[int(arguments[0][-1])], Exception):
                raise card
            return card

        refusal = 'case "$1" in *compute_cap*) exit 2;; esac' if listing.count(",") == 1 else ""  # An old driver.
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{refusal}\necho '{listing}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(WorkerPool, "call", call)
        observer, notes = Observer(), []
        observer.on_note = notes.append
        return Launcher(make_workspace(tmp_path / "work", "nwpu"), LaunchOptions(**options), observer), notes

    return make


@pytest.mark.parametrize(("bad", "cause"), [(NO_KERNEL, "no kernel image"), (Stopped(), "no answer"), (FULL, "0.1 GB")])
def test_a_bad_card_is_dropped_with_one_message(machine, bad, cause):
    cuda = "13.0" if bad is NO_KERNEL else "12.8"  # A build that we do not know is not blamed for a busy card.
    launcher, notes = machine(T4, bad, T4, listing="Tesla T4, 7.5, 580.65.06", cuda=cuda)
    assert (launcher.devices, launcher.amp) == (["cuda:0", "cuda:2"], True)
    (note,) = notes
    assert note.startswith("cuda:1 is left out") and cause in note and "pip" not in note


def test_inference_takes_the_first_card_that_works(machine, monkeypatch):
    machine(NO_KERNEL, T4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert (working_gpu().device, working_gpu("cpu")) == ("cuda:1", None)
    for name, message in [("0", "no kernel image"), ("2", "no cuda:2")]:
        with pytest.raises(UserError, match=message):
            working_gpu(name)


@pytest.mark.parametrize(
    ("cards", "listing", "cuda", "advice"),
    [
        ([NO_KERNEL], "Tesla P100-PCIE-16GB, 6.0, 580.65.06", "13.0", "torch==2.14.1+cu126 torchvision==0.29.1+cu126"),
        ([NO_KERNEL], "NVIDIA GeForce RTX 5090, 12.0, 580.65.06", "12.6", "whl/cu130"),
        ([], "NVIDIA GeForce RTX 4060 Laptop GPU, 8.9, 581.08", None, "torch==2.14.1+cu130"),
        ([], "Tesla T4, 7.5, 550.54.15", "13.0", "whl/cu126"),
        ([], "Tesla T4, 7.5, 515.43.04", "13.0", "driver to 525"),
        ([], "Tesla V100-SXM2-16GB, 470.82.01", "13.0", "driver to 525"),
        ([], "Tesla K80, 3.7, 515.43.04", "13.0", "No build"),
    ],
)
def test_a_card_that_torch_cannot_use_is_told_what_to_install(machine, cards, listing, cuda, advice):
    launcher, notes = machine(*cards, listing=listing, cuda=cuda)
    assert (launcher.devices, launcher.amp) == (["cpu"], False)
    assert advice in notes[0] and "the CPU will train" in notes[1]
    with pytest.raises(UserError, match=advice.replace("+", ".")):
        _ = machine(*cards, listing=listing, cuda=cuda, devices=["0"])[0].devices


def test_a_machine_without_a_card_or_with_a_hidden_one_gets_no_note(machine, monkeypatch):
    launcher, notes = machine(listing="NVIDIA-SMI has failed.")
    assert (launcher.devices, notes) == (["cpu"], [])
    launcher, notes = machine(listing="Tesla T4, 7.5, 580.65.06")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (launcher.devices, notes) == (["cpu"], [])


def test_half_precision_is_off_on_the_cards_where_ultralytics_turns_it_off(machine, tmp_path):
    off = ["GeForce GTX 1660 SUPER", "NVIDIA GeForce GTX 1650 Ti", "NVIDIA T400 4GB", "Quadro T2000", "Tesla K40m"]
    on = ["Tesla T4", "NVIDIA RTX A2000", "Quadro RTX 4000", "NVIDIA GeForce GTX 1060 6GB", "NVIDIA H200"]
    assert [name for name in off + on if Gpu("cuda:0", name, 0).has_half_precision] == on

    launcher, notes = machine(T4, (off[0], 6 * 10**9))
    assert (launcher.devices, launcher.amp, len(notes)) == (["cuda:0", "cuda:1"], False, 1)
    workspace = make_workspace(tmp_path / "work")
    submitted = ask(workspace, "ffr", ablation=True)  # As a Slurm node gets it, planned without seeing the card.
    with pytest.raises(UserError, match=r"GTX 1660 SUPER cannot train. Add --set amp=false"):
        launcher.train(submitted, statuses(workspace, submitted.run_specs()))


@pytest.mark.parametrize(("card", "amp"), [("Tesla T4", True), ("NVIDIA GeForce GTX 1660", False)])
def test_a_run_is_scored_in_half_precision_only_where_the_card_has_it(tmp_path, monkeypatch, card, amp):
    def detect_samples(detector, root, samples, recipe, *_):
        used.append(recipe.amp)
        return imperfect(samples)

    workspace, used = Workspace.open(tmp_path / "work", create=True), []
    _, spec = finished_run(workspace, small_split(workspace, "own"), amp=True)
    small_split(workspace, "other", seed=1)
    monkeypatch.setattr(gpus, "working_gpu", lambda _: Gpu("cuda:0", card, 10**10))
    monkeypatch.setattr("rsrepro.evaluation.predict.load_trained", lambda *_: None)
    monkeypatch.setattr("rsrepro.training.validation.detect_samples", detect_samples)
    api.evaluate(spec.id, "other", workspace=workspace.root)
    assert used == [amp]


def raising(error):
    def task(*_):
        raise error

    return task


@pytest.mark.parametrize(
    ("estimate", "cause"),
    [
        (raising(WorkerError("It was killed.")), "It was killed"),
        (lambda workspace, variants, _: tasks.estimate_resources(Mock(), workspace, variants, Resources()), "memory"),
    ],
)
def test_models_that_cannot_be_sized_get_one_job_and_one_lane(machine, tmp_path, monkeypatch, estimate, cause):
    monkeypatch.setattr("rsrepro.launch.launcher.usable_cores", lambda: 32)
    monkeypatch.setattr(trials, "try_model", raising(torch.OutOfMemoryError()))
    launcher, notes = machine(T4, others={tasks.estimate_resources: estimate})
    workspace = make_workspace(tmp_path / "work")
    request = ask(workspace, "ffr", ablation=True)
    jobs = launcher.workload(request, statuses(workspace, request.run_specs())).jobs
    assert [job.lanes for job in jobs] == [1]
    assert "could not be sized" in notes[0] and cause in notes[0]


@pytest.mark.parametrize(("cache_gb", "cache_bytes"), [(10, 10**10), (None, None)])
def test_a_gpus_cache_is_left_to_fit_the_machine_unless_it_is_given(machine, tmp_path, cache_gb, cache_bytes):
    def estimate(workspace, variants, resources):
        assert resources.cache_bytes == cache_bytes
        return ResourceEstimate({spec.variant_id: ModelProfile(1, 1, 1) for spec, _ in variants})

    launcher, _ = machine(T4, others={tasks.estimate_resources: estimate}, cache_gb=cache_gb)
    workspace = make_workspace(tmp_path / "work")
    request = ask(workspace, "ffr", ablation=True)
    jobs = launcher.workload(request, statuses(workspace, request.run_specs())).jobs
    assert {job.cache_bytes for job in jobs} == {cache_bytes}


@pytest.mark.parametrize(("free_mb", "loaders"), [(64, 0), (512, 4), (8000, 8)])
def test_loaders_are_limited_by_shared_memory(machine, tmp_path, monkeypatch, free_mb, loaders):
    monkeypatch.setattr("rsrepro.launch.workload.shared_memory_bytes", lambda: free_mb * 10**6)
    launcher, _ = machine(T4, others={tasks.estimate_resources: lambda *_: ResourceEstimate()}, jobs=1, workers=8)
    workspace = make_workspace(tmp_path / "work")
    request = ask(workspace, "ffr", ablation=True)  # A validation batch has up to 50 MB.
    workload = launcher.workload(request, statuses(workspace, request.run_specs()))
    assert [job.workers for job in workload.jobs] == [loaders]
    assert any("--shm-size" in advice for advice in workload.advice) == (loaders < 8)


def test_speeds_are_measured_on_a_card_that_still_works(machine, tmp_path, monkeypatch):
    measured = []
    others = {tasks.estimate_resources: lambda *_: ResourceEstimate(), tasks.measure: lambda *a: measured.append(a[-1])}
    launcher, _ = machine(T4, T4, others=others)
    monkeypatch.setattr(Scheduler, "run", lambda scheduler, stop: scheduler.lost_gpus.add("cuda:0"))
    workspace = make_workspace(tmp_path / "work")
    request = ask(workspace, "ffr", ablation=True)
    launcher.train(request, statuses(workspace, request.run_specs()))
    monkeypatch.setattr(Scheduler, "run", lambda scheduler, stop: None)  # A screen's next round loses no card.
    launcher.train(request, statuses(workspace, request.run_specs()))
    launcher.measure(request)
    assert measured == ["cuda:1"]


@pytest.mark.parametrize(
    ("setup", "options", "finding"),
    [
        ({"others": {tasks.describe_torch: raising(WorkerError("DLL load failed"))}}, [], "DLL load failed"),
        ({"listing": "Tesla P100, 6.0, 580.65.06"}, ["--device=0"], "whl/cu126"),
        (
            {"others": {tasks.try_loader: raising(Stopped()), tasks.try_training: lambda *_: None}},
            ["--device=cpu"],
            "--workers 0",
        ),
    ],
)
def test_doctor_says_what_to_fix_where_pytorch_cannot_train(machine, tmp_path, setup, options, finding):
    machine(NO_KERNEL, **setup)
    code, output = rsrepro("doctor", *options, "--workspace", tmp_path / "work")
    assert (code, "FIX" in output, finding in output) == (1, True, True), output


def test_doctor_tells_of_kernels_that_disagree():
    path = TrainingPath(graphs=True, reason="the gradients differ by 40%", difference=0.001)
    assert "differ by 40%" in trials._describe_check(path, on_gpu=True)


def test_the_trial_of_a_device_notices_wrong_arithmetic(monkeypatch):
    check_device(torch.device("cpu"))
    convolve = torch.nn.functional.conv2d
    monkeypatch.setattr(torch.nn.functional, "conv2d", lambda *inputs: convolve(*inputs) * torch.nan)
    with pytest.raises(RuntimeError, match="wrong result"):
        check_device(torch.device("cpu"))


def test_only_a_kill_that_the_kernel_counted_is_called_out_of_memory(tmp_path, monkeypatch):
    counters = tmp_path / "vmstat"
    counters.write_text("nr_free_pages 9\noom_kill 7\n")
    monkeypatch.setattr("rsrepro.launch.pool._KERNEL_COUNTERS", counters)
    with WorkerPool() as pool:
        counters.write_text("nr_free_pages 9\noom_kill 8\n")
        for cause in ("ran out of memory", "killed from outside"):
            with pytest.raises(WorkerError) as raised:
                pool.call(SelfKill(), stop=Stop())
            assert cause in explain(raised.value)


class SelfKill:
    """Kills the worker that unpickles it."""

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


@pytest.fixture
def control_groups(tmp_path, monkeypatch):
    def write(own, files):
        for name, text in (files | {"own": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    return write


@pytest.mark.parametrize(
    ("own", "limit"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/job\n0::/", "memory/job/memory.limit_in_bytes")],
)
def test_memory_is_limited_by_any_control_group_above_us(control_groups, own, limit):
    control_groups(own, {"memory.max": "max", limit: "123456789"})
    assert host.usable_memory_bytes() == 123456789


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job", {"job/cpu.max": "350000 100000"}),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": 350000, "cpu/job/cpu.cfs_period_us": 100000}),
    ],
)
def test_cores_are_limited_by_a_containers_quota(control_groups, monkeypatch, own, files):
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    control_groups(own, files | {"cpu.max": "max 100000", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000})
    assert host.usable_cores() == 3
