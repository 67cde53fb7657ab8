"""Check that this machine can train, and how fast."""

import platform
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rsrepro.errors import UserError, summarise_error
from rsrepro.files import require_locks
from rsrepro.launch.options import parse_devices
from rsrepro.launch.pool import Stop, WorkerError, WorkerPool
from rsrepro.launch.resources import Gpu, survey_gpus, usable_cores, usable_memory_bytes
from rsrepro.launch.worker import Channel
from rsrepro.utils import counted
from rsrepro.workspace import Workspace

# Between them, the GPU's two models use every kernel. A CPU's trial is small, so that it takes seconds.
GPU_TRIAL = (("yolov8n", "haf-yolo"), 8, 640)  # The models, the batch and the image size.
CPU_TRIAL = (("yolov8n",), 2, 320)
TRITON_ADVICE = "Triton needs Linux, a C compiler with Python's headers, and a recent card."
TIMED_SECONDS = 1.0


class Diagnosis(NamedTuple):
    """One finding about the machine."""

    topic: str
    text: str
    must_mend: bool = False  # It keeps a device from training. Whatever only slows training is no such fault.


def examine(workspace: Workspace, devices: Sequence[str] = ()) -> Iterator[Diagnosis]:
    """Check the machine, the workspace's disk, PyTorch and each GPU, and train a few steps on each device.

    Args:
        workspace: Only its disk is tried. Nothing is kept, and the workspace is not created.
        devices: The devices to try. By default that is every GPU, or the CPU if none works.

    Yields:
        Each finding, as soon as it is known.
    """
    asked = parse_devices(devices)
    machine = f"{counted(usable_cores(), 'core')}, {usable_memory_bytes() / 1e9:.1f} GB of memory free"
    yield Diagnosis("Machine", f"{platform.system()}, Python {platform.python_version()}, {machine}")
    yield _locks(workspace)
    with WorkerPool(on_note=lambda note: None) as pool:  # The findings say the same.
        build, gpus, problems = survey_gpus(pool, asked)
        cuda = f"for CUDA {build.cuda}" if build.cuda else "without CUDA"
        yield Diagnosis("PyTorch", f"{build.version}, built {cuda}; torchvision {build.vision}")
        yield from (Diagnosis("GPU", problem, must_mend=True) for problem in problems)
        if not gpus and not problems and "cpu" not in asked:
            yield Diagnosis("GPU", "None was found. A CPU serves for trials, but a paper's full recipe needs a GPU.")
        for gpu in gpus:
            yield Diagnosis(gpu.device, _describe(gpu))
            yield from _try_training(pool, gpu.device, gpu.has_half_precision)
        if not gpus:
            yield from _try_training(pool, "cpu", amp=False)


def _locks(workspace: Workspace) -> Diagnosis:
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


def _try_training(pool: WorkerPool, device: str, amp: bool) -> list[Diagnosis]:
    findings: list[Diagnosis] = []
    try:
        pool.call(_train_briefly, device, amp, stop=Stop(), on_report=findings.append)
    except (UserError, WorkerError) as error:
        findings.append(Diagnosis(device, f"Training fails: {summarise_error(str(error))}", must_mend=True))
    return findings


def _train_briefly(channel: Channel, device_name: str, amp: bool) -> None:
    """Try the kernels and time both training paths. This runs in a worker, so that a crash is a finding too."""
    import torch

    from rsrepro.catalog.names import resolve_model
    from rsrepro.launch.trials import clock, synthetic_batch
    from rsrepro.models.build import build_detector
    from rsrepro.studies.recipe import Recipe
    from rsrepro.training.cuda_graphs import CudaStream
    from rsrepro.training.fast_path import choose_path
    from rsrepro.training.kernels import KERNELS, kernel_fault
    from rsrepro.training.schedule import Schedule
    from rsrepro.training.trainer import Trainer

    device = torch.device(device_name)
    if on_gpu := device.type == "cuda":
        torch.cuda.set_device(device)
        for kernel in KERNELS:
            fault = kernel_fault(kernel, device)
            outcome = f"is not used, which only slows training ({fault}). {TRITON_ADVICE}" if fault else "works"
            channel.report(Diagnosis(device_name, f"Triton's kernel for {kernel} {outcome}"))
    models, batch, imgsz = GPU_TRIAL if on_gpu else CPU_TRIAL
    recipe = Recipe(batch=batch, imgsz=imgsz, amp=amp)
    images, targets = synthetic_batch(batch, imgsz, objects=20, classes=10, oriented=False, device=device)

    def images_a_second(trainer: Trainer) -> str:
        for _ in range(3 if on_gpu else 1):  # The first steps choose kernels and capture the graph.
            trainer.step(images, targets)
        started, steps = clock(device), 0
        while (seconds := clock(device) - started) < TIMED_SECONDS:
            for _ in range(5 if on_gpu else 1):  # Reading the clock waits for the GPU.
                trainer.step(images, targets)
                steps += 1
        if not trainer.is_finite():
            raise RuntimeError("the loss is not finite")
        return f"{steps * batch / seconds:,.1f}"

    for model in models:
        stream = CudaStream(device)
        with stream.queue(images, *targets):
            plain, fast = (
                Trainer(build_detector(resolve_model(model), 10, recipe), Schedule(recipe, 10**6), stream)
                for _ in range(2)
            )
            path = choose_path(fast.detector, images, targets, amp, stream)
            if path.graphs:
                check = f"the fast path's loss and gradients agree with the plain path's, to {path.difference:.2%}"
                check += "" if on_gpu else " (a CPU runs it with no real graph and no kernels)"
            else:
                check = f"the fast path is not used, which only slows training: {path.reason}"
            channel.report(Diagnosis(device_name, f"{model}: {check}"))
            speed = f"{images_a_second(plain)} images a second on {'the plain path' if on_gpu else 'one core'}"
            if on_gpu and path.graphs:
                fast.take_path(path)
                speed += f", {images_a_second(fast)} on the fast one"
        channel.report(Diagnosis(device_name, f"{model}: trains at {speed} (batch {batch}, {imgsz} px)"))
