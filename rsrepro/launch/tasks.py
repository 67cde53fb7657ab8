"""Define the workers' tasks. The parent imports this module too, so torch is imported inside the functions."""

import time
import traceback
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

import psutil

from rsrepro.catalog.spec import Observed
from rsrepro.launch.worker import Channel, free_memory
from rsrepro.launch.workload import ModelProfile, ResourceEstimate
from rsrepro.runs.folder import FINAL_STATES, Progress, RunFolder
from rsrepro.splits.info import SplitInfo
from rsrepro.studies.request import Request, RunSpec
from rsrepro.training.job import Outcome, Resources
from rsrepro.workspace import Workspace

SECONDS_BETWEEN_REPORTS = 0.25
SECONDS_BETWEEN_SAVES = 20.0  # Of progress, for `status`.

Variants = Sequence[tuple[RunSpec, SplitInfo]]
"""One run, with its split, for each different combination of model, recipe and split."""


class TorchBuild(NamedTuple):
    version: str
    vision: str  # torchvision's version.
    cuda: str | None
    gpu_count: int


class BrokenGpu(NamedTuple):
    """What `train` returns when its GPU no longer works."""

    error: str


def describe_torch(channel: Channel) -> TorchBuild:
    """Describe the installed PyTorch, and count the GPUs that it finds."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # The survey says in its own words what is wrong.
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return TorchBuild(str(torch.__version__), version("torchvision"), torch.version.cuda, count)


def try_gpu(channel: Channel, device: str) -> tuple[str, int]:
    """Return the card's name and its free memory in bytes, once it has computed correctly."""
    import torch

    from rsrepro.launch.trials import check_device

    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_device(device)
        check_device(torch.device(device))
    torch.cuda.empty_cache()
    return torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[0]


def try_training(channel: Channel, device: str, amp: bool) -> None:
    """Report each finding of `doctor`'s trial as soon as it is made."""
    import torch

    from rsrepro.launch import trials

    for finding in trials.try_training(torch.device(device), amp):
        channel.report(finding)


def try_loader(channel: Channel) -> None:
    from rsrepro.launch import trials

    trials.try_loader()


def observe_model(
    channel: Channel, workspace: Workspace, spec: RunSpec, split: SplitInfo
) -> tuple[Observed, ModelProfile]:
    from rsrepro.launch import trials

    return trials.observe(workspace, spec, split)


def try_model(channel: Channel, workspace: Workspace, spec: RunSpec, split: SplitInfo) -> ModelProfile:
    from rsrepro.launch import trials

    return trials.try_model(workspace, spec, split)


def estimate_resources(
    channel: Channel, workspace: Workspace, variants: Variants, resources: Resources
) -> ResourceEstimate:
    """Profile each model. One that cannot run is left out here. It fails when it is trained, and the others go on."""
    import torch

    from rsrepro.launch import trials
    from rsrepro.training.cuda_graphs import is_out_of_memory

    device, models, fault = torch.device(resources.device), {}, ""
    profile = trials.try_model if device.type == "cpu" else partial(trials.profile_on_gpu, device=device)
    _enter_device(resources)
    for done, (spec, split) in enumerate(variants, 1):
        try:
            models[spec.variant_id] = profile(workspace, spec, split)
        except Exception as error:
            cause = "out of memory" if is_out_of_memory(error) else type(error.__cause__ or error).__name__
            fault = f"{spec.model.name}: {cause}"
        channel.report("Sizing the job", done, len(variants))
    free_memory()
    process_bytes = psutil.Process().memory_info().rss
    if device.type == "cpu":
        return ResourceEstimate(models, process_bytes, fault=fault)
    one_per_cohort = {spec.cohort_id: spec for spec, _ in variants}.values()
    batch_seconds = max(trials.profile_loader(workspace, spec, resources) for spec in one_per_cohort)
    return ResourceEstimate(models, process_bytes, batch_seconds, fault=fault)


def train(
    channel: Channel, workspace: Workspace, specs: Sequence[RunSpec], resources: Resources
) -> dict[str, Outcome] | BrokenGpu:
    """Train those of the runs that no other process has locked. This process locks them, since it does the writing."""
    from rsrepro.training.cohort import train_cohort
    from rsrepro.training.cuda_graphs import is_out_of_memory

    if resources.device != "cpu":
        try:
            try_gpu(channel, resources.device)
        except Exception as error:
            if is_out_of_memory(error):  # The card is only crowded.
                return {spec.id: Outcome("out of memory", traceback.format_exc()) for spec in specs}
            return BrokenGpu(traceback.format_exc())
    _enter_device(resources)
    with ExitStack() as locks:
        outcomes, ours = {}, []
        for spec in specs:
            folder = RunFolder.of(workspace, spec.id)
            if not locks.enter_context(folder.lock()):
                continue
            if folder.state() in FINAL_STATES:
                outcomes[spec.id] = Outcome("final")
            else:
                folder.begin(spec)
                ours.append(spec)
        if ours:
            reporter = _StepReporter(channel, workspace, untimed_steps=0 if resources.device == "cpu" else 3)
            outcomes |= train_cohort(workspace, ours, resources, channel.should_stop, reporter.on_step)
            reporter.send()
            reporter.save()
    free_memory()
    return outcomes


def measure(channel: Channel, workspace: Workspace, request: Request, device: str) -> None:
    from rsrepro.training.measure import measure

    measure(workspace, request, device, channel.report)


def _enter_device(resources: Resources) -> None:
    """Hold this process to its share of a card. Windows would otherwise spill into RAM, and crawl."""
    import torch

    if resources.gpu_bytes:
        torch.cuda.set_device(resources.device)
        total_bytes = torch.cuda.get_device_properties(resources.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(resources.gpu_bytes / total_bytes, 1.0))


class _StepReporter:
    """A sender of each run's progress, with the seconds since the last report, or with None during start-up.

    Start-up includes the cohort's first step, which waits for the loaders, and on a GPU each run's first few steps,
    which choose kernels and capture graphs.
    """

    def __init__(self, channel: Channel, workspace: Workspace, untimed_steps: int) -> None:
        self._channel, self._workspace, self._untimed_steps = channel, workspace, untimed_steps
        self._first_step: dict[str, int] = {}
        self._progress: dict[str, Progress] = {}
        self._has_stepped = False
        self._sent_at = self._saved_at = time.monotonic()

    def on_step(self, run_id: str, step: int, total: int, map50: float | None) -> None:
        self._progress[run_id] = Progress(step=step, total_steps=total, map50=map50)
        taken = step - self._first_step.setdefault(run_id, step)
        had_stepped, self._has_stepped = self._has_stepped, taken > 0
        if taken <= self._untimed_steps or not had_stepped:
            self.send()
        elif (seconds := time.monotonic() - self._sent_at) >= SECONDS_BETWEEN_REPORTS:
            self.send(seconds)
        if time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        for run_id, progress in self._progress.items():
            folder = RunFolder.of(self._workspace, run_id)
            if not folder.record_path("result").exists():
                folder.write("progress", progress)
        self._saved_at = time.monotonic()

    def send(self, seconds: float | None = None) -> None:
        self._channel.report(self._progress, seconds)
        self._sent_at = time.monotonic()
