"""Take training steps on synthetic images, to try a device or a model and to see what a step costs."""

import math
import time
from collections.abc import Callable, Iterator

import psutil
import torch
import torchvision
from torch import Tensor
from torch.nn.functional import pad

from rsrepro.catalog.names import resolve_model
from rsrepro.catalog.revisions import builder_digest
from rsrepro.catalog.spec import ModelSpec, Observed
from rsrepro.launch.worker import free_memory
from rsrepro.launch.workload import ModelProfile
from rsrepro.models.build import build_detector, control_widths
from rsrepro.models.detector import Detector, Targets, place
from rsrepro.models.fork.observe import observe_fork
from rsrepro.models.fuse import fused
from rsrepro.models.isolation import checked
from rsrepro.models.reads import recording, replaying
from rsrepro.models.size import count_params
from rsrepro.models.weights import load_pretrained
from rsrepro.splits.info import SplitInfo
from rsrepro.splits.split import take_fraction
from rsrepro.splits.store import load_split
from rsrepro.studies.recipe import Recipe
from rsrepro.studies.request import RunSpec
from rsrepro.training.batches import Batch, Batches, BatchIndex, load_batches
from rsrepro.training.cuda_graphs import CudaStream
from rsrepro.training.epochs import epoch_methods, set_epoch
from rsrepro.training.fast_path import TrainingPath, choose_path
from rsrepro.training.job import Resources
from rsrepro.training.kernels import KERNELS, kernel_fault
from rsrepro.training.schedule import Schedule
from rsrepro.training.trainer import Trainer
from rsrepro.workspace import Workspace

TRIAL_IMAGES = 2  # Batch norm on a pooled map needs more than one.
STEP_IN_FORWARD_PASSES = 3  # A backward pass does twice the arithmetic of a forward one.
HEAP_OVER_FIRST_STEP = 1.3  # Freed blocks stay in the heap, and not every later tensor fits in one.
WORKING_COPIES = 3  # Of the weights: a step's new gradients, the optimizer's temporaries, and the last EMA to save.

# Between them, the GPU's two models use every kernel. A CPU's trial is small, so that it takes seconds.
GPU_TRIAL = (("yolov8n", "haf-yolo"), 8, 640)  # The models, the batch and the image size.
CPU_TRIAL = (("yolov8n",), 2, 320)
TRITON_ADVICE = "Triton needs a recent card, and a C compiler with Python's headers. On Windows, try triton-windows."
TIMED_SECONDS = 1.0


def check_device(device: torch.device) -> None:
    """Run each library that training needs, and raise if one fails or computes wrongly on the device."""
    images = torch.ones(2, 8, 16, 16, device=device, requires_grad=True)
    maps = torch.nn.functional.conv2d(images, torch.ones(8, 8, 3, 3, device=device))
    product = maps @ maps
    product.sum().backward()
    kept = torchvision.ops.nms(torch.tensor([[0.0, 0, 9, 9]] * 2, device=device), torch.ones(2, device=device), 0.5)
    if not math.isclose(product.mean().item(), 72 * 72 * 14, rel_tol=0.01) or len(kept) != 1:
        raise RuntimeError("a simple calculation gave a wrong result")


def try_training(device: torch.device, amp: bool) -> Iterator[str]:
    """Try the kernels and the fast path, and time both paths. Yield each finding in words."""
    models, batch, imgsz = GPU_TRIAL if device.type == "cuda" else CPU_TRIAL
    if device.type == "cuda":
        torch.cuda.set_device(device)
        for kernel in KERNELS:
            fault = kernel_fault(kernel, device)
            outcome = f"is not used, which only slows training ({fault}). {TRITON_ADVICE}" if fault else "works"
            yield f"Triton's kernel for {kernel} {outcome}"
    for model in models:
        yield from _try_paths(model, Recipe(batch=batch, imgsz=imgsz, amp=amp), device)
        free_memory()  # A small card has no room for one model's graph beside the next model.


def observe(workspace: Workspace, spec: RunSpec, split: SplitInfo) -> tuple[Observed, ModelProfile]:
    """Do what `try_model` does, and also find what the model's code reads and, for a control, its widths."""
    with recording(workspace, spec.model) as reads:
        model = spec.model.model_copy(update={"observed": None})
        widths = control_widths(model, len(split.classes), spec.recipe)
        found = Observed(widths=widths, fork=model.fork and observe_fork(model, spec.recipe), by=builder_digest())
        detector, profile = _try_on_cpu(workspace, model.model_copy(update={"observed": found}), spec.recipe, split)
    more = {"files": reads.files, "variables": reads.variables, "params": count_params(detector)}
    return found.model_copy(update=more | {"is_scheduled": bool(epoch_methods(detector))}), profile


def try_model(workspace: Workspace, spec: RunSpec, split: SplitInfo) -> ModelProfile:
    """Train and validate on two images on the CPU, and roughly estimate a whole batch's time and memory from them.

    A fault in the user's code is raised as a UserError with its file and line.
    """
    with replaying(workspace, spec.model):
        return _try_on_cpu(workspace, spec.model, spec.recipe, split)[1]


def profile_on_gpu(workspace: Workspace, spec: RunSpec, split: SplitInfo, device: torch.device) -> ModelProfile:
    """Measure the peak memory of a whole training batch and of a validation batch, and a step's time."""
    with replaying(workspace, spec.model):
        detector = place(build_detector(spec.model, len(split.classes), spec.recipe), device)
    batch = _batch_like(split, spec.recipe.batch, spec.recipe.imgsz, device)
    seconds: list[float] = []
    with torch.autocast(device.type, torch.float16, spec.recipe.amp):
        # Gradients do not grow with the batch, and `_profile` counts them.
        training_bytes = _peak_bytes(lambda: _train_step(detector, *batch), device) - _weight_bytes(detector)
        _validate(detector, *batch)  # A kernel is loaded when it is first used, which is not to be timed.
        # A validation batch is twice a training batch.
        validation_bytes = 2 * _peak_bytes(lambda: seconds.append(_validate(detector, *batch)), device)
    return _profile(detector, seconds[0], max(training_bytes, validation_bytes))


def profile_loader(workspace: Workspace, spec: RunSpec, resources: Resources) -> float:
    """Return the seconds that one loader takes for a real batch."""
    split = take_fraction(load_split(workspace, spec.split_id), spec.recipe.fraction, spec.recipe.train_fraction)
    folder = resources.cache_folder or workspace.cache
    batches = Batches(split, spec.recipe, spec.seed, folder, resources.threads, resources.cache_bytes)
    index = next(batches.indices())
    batches[index]  # The first time also reads from the disk.
    started = time.perf_counter()
    batches[index]
    return time.perf_counter() - started


def try_loader() -> None:
    """Start a loader process, and receive a small batch from it."""
    index, (images, targets) = BatchIndex(0, 0), synthetic_batch(1, 32, 1, 1, False, torch.device("cpu"))
    ((_, batch),) = load_batches({index: Batch(images, targets, {})}, [index], workers=1, pinned=False)
    if not torch.equal(batch.pixels, images):
        raise RuntimeError("a batch arrived with other pixels")


def synthetic_batch(
    count: int, imgsz: int, objects: int, classes: int, oriented: bool, device: torch.device
) -> tuple[Tensor, Targets]:
    """Make (count, 3, imgsz, imgsz) images of noise, each with `objects` random boxes."""
    numbers = torch.arange(count * objects)
    corners = torch.rand(len(numbers), 2) * imgsz / 2
    sides = (0.1 + 0.4 * torch.rand(len(numbers), 2)) * imgsz
    parts = [corners + sides / 2, sides, torch.rand(len(numbers), 1)] if oriented else [corners, corners + sides]
    targets = (numbers // objects, numbers % classes, torch.cat(parts, 1))
    images = torch.rand(count, imgsz, imgsz, 3, device=device).permute(0, 3, 1, 2)
    return images, Targets(*(part.to(device) for part in targets))


def _try_on_cpu(
    workspace: Workspace, model: ModelSpec, recipe: Recipe, split: SplitInfo
) -> tuple[Detector, ModelProfile]:
    detector = build_detector(model, len(split.classes), recipe)
    load_pretrained(workspace, model, detector)
    images, targets = _batch_like(split, TRIAL_IMAGES, recipe.imgsz, torch.device("cpu"))
    with checked(model, "fails in a training step"):
        detector.begin_epoch(0)
        set_epoch(detector, 0, recipe.epochs)
        place(detector, images.device)
        free_memory()  # Or the step would reuse memory that the process already has.
        before = psutil.Process().memory_info().rss
        loss = _training_loss(detector, images, targets)
        activation_bytes = max(psutil.Process().memory_info().rss - before, 0)
        loss.backward()
    with checked(model, "fails in validation"):
        seconds = _validate(detector, images, targets)
    with checked(model, "fails in validation, on an image that is not square and has no object"):
        _validate(detector, pad(images[:1], (0, 32)), Targets(*(part[:0] for part in targets)))
    with checked(model, "fails in a later epoch"):
        for epoch in range(1, recipe.epochs) if epoch_methods(detector) else ():
            set_epoch(detector, epoch, recipe.epochs)
    with checked(model, "cannot be merged for deployment"):
        fused(detector)
    scale = recipe.batch / TRIAL_IMAGES
    return detector, _profile(detector, seconds * scale, activation_bytes * scale * HEAP_OVER_FIRST_STEP)


def _profile(detector: Detector, forward_seconds: float, activation_bytes: float) -> ModelProfile:
    return ModelProfile(
        step_seconds=max(forward_seconds, 0.001) * STEP_IN_FORWARD_PASSES,  # On Windows the CPU's clock is coarse.
        step_bytes=int(activation_bytes) + WORKING_COPIES * _weight_bytes(detector),
        weight_bytes=_weight_bytes(detector),
    )


def _weight_bytes(detector: Detector) -> int:
    return sum(tensor.nbytes for tensor in detector.state_dict().values())


def _try_paths(model: str, recipe: Recipe, device: torch.device) -> Iterator[str]:
    on_gpu, stream = device.type == "cuda", CudaStream(device)
    images, targets = synthetic_batch(recipe.batch, recipe.imgsz, objects=20, classes=10, oriented=False, device=device)

    def new_trainer() -> Trainer:
        return Trainer(build_detector(resolve_model(model), 10, recipe), Schedule(recipe, 10**6), stream)

    with stream.queue(images, *targets):
        fast = new_trainer()
        path = choose_path(fast.detector, images, targets, recipe.amp, stream)
        yield f"{model}: {_describe_check(path, on_gpu)}"
        speed = f"{_images_a_second(new_trainer(), images, targets):,.1f} images a second on "
        speed += "the plain path" if on_gpu else "one core"
        if on_gpu and path.graphs:
            fast.take_path(path)
            speed += f", {_images_a_second(fast, images, targets):,.1f} on the fast one"
    yield f"{model}: trains at {speed} (batch {recipe.batch}, {recipe.imgsz} px)"


def _describe_check(path: TrainingPath, on_gpu: bool) -> str:
    if not path.graphs:
        return f"the fast path is not used, which only slows training: {path.reason}"
    agreement = f"the fast path's loss and gradients agree with the plain path's, to {path.difference:.2%}"
    if not on_gpu:
        return f"{agreement} (a CPU runs it with no real graph and no kernels)"
    return f"{agreement}. It takes {path.describe()}"


def _images_a_second(trainer: Trainer, images: Tensor, targets: Targets) -> float:
    for _ in range(3 if images.is_cuda else 1):  # The first steps choose kernels and capture the graph.
        trainer.step(images, targets)
    started, steps = clock(images.device), 0
    while (seconds := clock(images.device) - started) < TIMED_SECONDS:
        for _ in range(5 if images.is_cuda else 1):  # Reading the clock waits for the GPU.
            trainer.step(images, targets)
            steps += 1
    if not trainer.is_finite():
        raise RuntimeError("the loss is not finite")
    return steps * len(images) / seconds


def _batch_like(split: SplitInfo, count: int, imgsz: int, device: torch.device) -> tuple[Tensor, Targets]:
    """Make a batch as crowded as the split's mosaics can be, since the assigner's memory grows with the objects."""
    objects = max(4 * sum(split.train_objects) // split.train_images, split.most_objects or 1)
    return synthetic_batch(count, imgsz, objects, len(split.classes), split.oriented, device)


def _training_loss(detector: Detector, images: Tensor, targets: Targets) -> Tensor:
    return detector.train().loss(detector(images), targets, (images.shape[2], images.shape[3])).sum()


def _train_step(detector: Detector, images: Tensor, targets: Targets) -> None:
    loss = _training_loss(detector, images, targets)
    with torch.autocast(images.device.type, enabled=False):
        loss.backward()


@torch.no_grad()
def _validate(detector: Detector, images: Tensor, targets: Targets) -> float:
    """Return the seconds that the network and its loss took."""
    size_hw, started = (images.shape[2], images.shape[3]), clock(images.device)
    outputs = detector.eval()(images)
    detector.loss(outputs, targets, size_hw)
    seconds = clock(images.device) - started
    detector.detect(outputs, size_hw)
    return seconds


def clock(device: torch.device) -> float:
    """Read the seconds, once the device has finished its work. On a CPU, other programs' time is left out."""
    if device.type != "cuda":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


def _peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Do the work, and return the most that torch's allocator held for it on the GPU at any moment."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before
