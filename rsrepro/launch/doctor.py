"""Check that this machine can train, and say what to fix where it cannot."""

import platform
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rsrepro.errors import UserError, summarise_error
from rsrepro.files import require_locks
from rsrepro.host import usable_cores, usable_memory_bytes
from rsrepro.launch import tasks
from rsrepro.launch.gpus import TIMEOUT_SECONDS, Gpu, survey_gpus
from rsrepro.launch.options import parse_devices
from rsrepro.launch.pool import Stop, Stopped, WorkerError, WorkerPool
from rsrepro.launch.workload import largest_batch_bytes, within_shared_memory
from rsrepro.studies.recipe import Recipe
from rsrepro.training.job import Resources
from rsrepro.utils import counted
from rsrepro.workspace import Workspace

USUAL_LOADERS = 3


class Diagnosis(NamedTuple):
    """One finding about the machine."""

    topic: str
    text: str
    must_mend: bool = False  # It keeps a device from training. Whatever only slows training is no such fault.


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
