"""Find the GPUs that may be used, and say what to mend where this machine cannot train."""

import logging
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rsrepro.errors import UserError, summarise_error
from rsrepro.files import require_locks
from rsrepro.host import usable_cores, usable_memory_bytes
from rsrepro.launch import tasks
from rsrepro.launch.options import parse_devices
from rsrepro.launch.pool import Stop, Stopped, WorkerError, WorkerPool
from rsrepro.launch.tasks import TorchBuild
from rsrepro.launch.workload import largest_batch_bytes, within_shared_memory
from rsrepro.studies.recipe import Recipe
from rsrepro.training.job import Resources
from rsrepro.utils import counted
from rsrepro.workspace import Workspace

TIMEOUT_SECONDS = 120  # For a card's first kernels, and for nvidia-smi.
MIN_FREE_BYTES = 10**9
USUAL_LOADERS = 3

# The cards on which Ultralytics' trainer turns half precision off, because it gives NaN losses there.
_NO_HALF_PRECISION = re.compile(r"\b(GTX 16[356]0|T(400|550|600|1000|1200|2000)|K40m)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Gpu:
    """A GPU that has been tried, and works."""

    device: str  # "cuda:N".
    name: str
    free_bytes: int  # Beside other programs and one process of ours.

    @property
    def has_half_precision(self) -> bool:
        return not _NO_HALF_PRECISION.search(self.name)


class Survey(NamedTuple):
    """The installed torch, the GPUs that work, and what is wrong with the others."""

    torch: TorchBuild
    usable: list[Gpu]
    problems: list[str]  # One message for each card that was left out.


class Diagnosis(NamedTuple):
    """One finding about the machine."""

    topic: str
    text: str
    must_mend: bool = False  # It keeps a device from training. Whatever only slows training is no such fault.


class _Card(NamedTuple):
    """A card as NVIDIA's driver lists it, whether or not torch finds it."""

    name: str
    capability: float | None  # An old driver does not tell it.
    driver: int


class _CudaBuild(NamedTuple):
    tag: str
    capabilities: tuple[float, float]  # The oldest and newest compute capability that it has kernels for.
    min_driver: int


_BUILDS = (_CudaBuild("cu130", (7.5, 12.9), 580), _CudaBuild("cu126", (5.0, 9.0), 525))


def survey_gpus(pool: WorkerPool, asked: Sequence[str] = ()) -> Survey:
    """Try the GPUs that were asked for, or all of them. Asking for "cpu" tries none.

    Raises:
        UserError: PyTorch cannot be loaded, a GPU that was asked for is absent, or none of those works.
    """
    try:
        build: TorchBuild = pool.call(tasks.describe_torch, stop=Stop())
    except WorkerError as error:
        raise UserError(f"PyTorch cannot be loaded, so install it again. {summarise_error(str(error))}") from error
    if "cpu" in asked:
        return Survey(build, [], [])
    present = [f"cuda:{index}" for index in range(build.gpu_count)]
    usable, problems = [], []
    if not present and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        reason = f"is built for CUDA {build.cuda}, and does not find it" if build.cuda else "is built without CUDA"
        problems = [
            f"There is an {card.name} here, but PyTorch {build.version} {reason}. {_advice(card, build)}".strip()
            for card in dict.fromkeys(_driver_cards())
        ]
    if absent := [device for device in asked if device not in present]:
        found = ", ".join(present) or "no GPU"
        raise UserError(" ".join([f"There is no {absent[0]} here. PyTorch finds {found}.", *problems]))
    for device in asked or present:
        tried = _try_gpu(pool, device, build)
        if isinstance(tried, Gpu):
            usable.append(tried)
        else:
            problems.append(f"{device} is left out, because it does not work: {tried}")
    if asked and not usable:
        raise UserError("\n".join(problems))
    if len(usable) > 1:
        pool.keep(0)  # The worker that tried the cards holds some memory on each.
    return Survey(build, usable, problems)


def working_gpu(name: str | None = None) -> Gpu | None:
    """Choose the GPU for inference: the one named, or else the first that works. None means the CPU."""
    import torch

    asked = parse_devices([name] if name else [])
    if "cpu" in asked or not (asked or torch.cuda.is_available()):
        return None
    with WorkerPool() as pool:
        _, usable, problems = survey_gpus(pool, asked)
    for problem in problems:
        logging.getLogger(__name__).warning("%s", problem)
    return usable[0] if usable else None


def examine(workspace: Workspace, devices: Sequence[str] = ()) -> Iterator[Diagnosis]:
    """Check the machine, the workspace's disk, PyTorch, a loader and each GPU, and train a few steps on each device.

    Args:
        workspace: Only its disk is tried. Nothing is kept, and the workspace is not created.
        devices: The devices to try. By default that is every GPU, or the CPU if none works.

    Yields:
        Each finding, as soon as it is known.
    """
    asked = parse_devices(devices)
    machine = f"{counted(usable_cores(), 'core')}, {usable_memory_bytes() / 1e9:.1f} GB of memory free"
    yield Diagnosis("Machine", f"{platform.system()}, Python {platform.python_version()}, {machine}")
    yield _check_workspace(workspace)
    with WorkerPool(on_note=lambda note: None) as pool:  # The findings say the same.
        try:
            build, gpus, problems = survey_gpus(pool, asked)
        except UserError as error:
            yield Diagnosis("PyTorch", str(error), must_mend=True)
            return
        cuda = f"for CUDA {build.cuda}" if build.cuda else "without CUDA"
        yield Diagnosis("PyTorch", f"{build.version}, built {cuda}; torchvision {build.vision}")
        yield _try_loader(pool)
        yield from (Diagnosis("GPU", problem, must_mend=True) for problem in problems)
        if not gpus and not problems and "cpu" not in asked:
            yield Diagnosis("GPU", "None was found. A CPU serves for trials, but a paper's full recipe needs a GPU.")
        for gpu in gpus:
            yield Diagnosis(gpu.device, _describe(gpu))
            yield from _try_training(pool, gpu.device, gpu.has_half_precision)
        if not gpus:
            yield from _try_training(pool, "cpu", amp=False)


def _try_gpu(pool: WorkerPool, device: str, build: TorchBuild) -> Gpu | str:
    """Return the GPU if it works, or else what is wrong and what may mend it."""
    try:
        gpu = Gpu(device, *pool.call(tasks.try_gpu, device, stop=Stop(TIMEOUT_SECONDS)))
    except Stopped:
        return f"it gave no answer in {TIMEOUT_SECONDS} s."
    except WorkerError as error:
        cause = summarise_error(str(error)).rstrip(".") + "."
        cards = [] if "out of memory" in cause else _driver_cards()  # Another PyTorch would not help a full card.
        advice = dict.fromkeys(_advice(card, build) for card in cards)
        return " ".join([cause, *filter(None, advice)])
    if gpu.free_bytes < MIN_FREE_BYTES:
        return f"only {gpu.free_bytes / 1e9:.1f} GB of its memory is free."
    return gpu


def _driver_cards() -> list[_Card]:
    for fields in ("name,compute_cap,driver_version", "name,driver_version"):  # An old driver refuses the first.
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            listing = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS).stdout
        except (OSError, subprocess.TimeoutExpired):
            break
        if rows := re.findall(r"^(?:NVIDIA )?(.+?), (?:(\d+\.\d+), )?(\d+)\.[\d.]+$", listing, re.MULTILINE):
            return [_Card(f"NVIDIA {name}", float(cc) if cc else None, int(driver)) for name, cc, driver in rows]
    return []


def _advice(card: _Card, build: TorchBuild) -> str:
    """Say what to install for this card, or return an empty string if the installed torch should suit it."""
    if card.capability is None:
        return f"For the {card.name}, update NVIDIA's driver to {_BUILDS[-1].min_driver} or later."
    suitable = [cuda for cuda in _BUILDS if cuda.capabilities[0] <= card.capability <= cuda.capabilities[1]]
    if not suitable:
        return f"No build of this PyTorch that we know of has kernels for the {card.name}."
    runnable = [cuda.tag for cuda in suitable if card.driver >= cuda.min_driver]
    if not runnable:
        return f"For the {card.name}, update NVIDIA's driver to {suitable[-1].min_driver} or later."
    if build.cuda and f"cu{build.cuda.replace('.', '')}" in runnable:
        return ""
    tag = runnable[0]
    packages = f"torch=={build.version.partition('+')[0]}+{tag} torchvision=={build.vision.partition('+')[0]}+{tag}"
    return f"For the {card.name}, run: pip install {packages} --index-url https://download.pytorch.org/whl/{tag}"


def _check_workspace(workspace: Workspace) -> Diagnosis:
    nearest = next(folder for folder in (workspace.root, *workspace.root.parents) if folder.exists())
    try:
        with tempfile.TemporaryDirectory(dir=nearest) as folder:
            require_locks(Path(folder))
    except (UserError, OSError) as error:
        return Diagnosis("Workspace", f"{workspace.root} cannot be trained in. {error}", must_mend=True)
    return Diagnosis("Workspace", f"{workspace.root} can be written to, and has file locks")


def _describe(gpu: Gpu) -> str:
    precision = "trains in half precision" if gpu.has_half_precision else "half precision is off, since it gives NaNs"
    return f"{gpu.name}, {gpu.free_bytes / 1e9:.1f} GB free; {precision}"


def _try_loader(pool: WorkerPool) -> Diagnosis:
    try:
        pool.call(tasks.try_loader, stop=Stop(TIMEOUT_SECONDS))
    except (Stopped, UserError, WorkerError) as error:
        cause = summarise_error(str(error)).rstrip(".") or f"no answer in {TIMEOUT_SECONDS} s"
        return Diagnosis("Loaders", f"A loader process fails ({cause}). Train with --workers 0.", must_mend=True)
    _, advice = within_shared_memory([Resources(workers=USUAL_LOADERS)], largest_batch_bytes(Recipe()))
    return Diagnosis("Loaders", " ".join(["A loader process delivers batches.", *advice]))


def _try_training(pool: WorkerPool, device: str, amp: bool) -> list[Diagnosis]:
    """Train in a worker, so that a crash is a finding too."""
    findings: list[Diagnosis] = []

    def add(text: str) -> None:
        findings.append(Diagnosis(device, text))

    try:
        pool.call(tasks.try_training, device, amp, stop=Stop(), on_report=add)
    except (UserError, WorkerError) as error:
        cause = summarise_error(str(error))
        if uncapturable := cause.partition("CaptureFailed: ")[2]:
            add(f"A model will take the plain path, which only slows training: {uncapturable}")
        else:
            findings.append(Diagnosis(device, f"Training fails: {cause}", must_mend=True))
    return findings
