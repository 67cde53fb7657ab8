"""Time each model's forward pass, loss and backward pass in the real engine, against its counted FLOPs.

python -m benchmarks.steps [--device D] [--imgsz N] [--batch N] [--model M]... [--compile] [--profile]

The FLOPs are those of inference, as `rsrepro models` counts them. So a model with a head that only trains, or which
examines other numbers of regions in training, is charged differently from its arithmetic.
"""

import argparse

import torch

from benchmarks.every_model import every_model
from rsrepro.catalog.built_in import BASELINE
from rsrepro.catalog.names import resolve_model
from rsrepro.launch.trials import clock
from rsrepro.launch.worker import keep_freed_memory
from rsrepro.models.build import build_detector
from rsrepro.models.detector import Targets
from rsrepro.models.inference import network_input
from rsrepro.models.size import measure_size
from rsrepro.studies.recipe import Recipe
from rsrepro.training.cuda_graphs import CudaStream
from rsrepro.training.fast_path import choose_path
from rsrepro.training.schedule import Schedule
from rsrepro.training.trainer import Trainer

CLASSES = 20
OBJECTS_PER_IMAGE = 12
NEVER = 10**9


def random_batch(batch: int, imgsz: int, device: torch.device) -> tuple[torch.Tensor, Targets]:
    count = batch * OBJECTS_PER_IMAGE
    sizes = imgsz * (0.03 + 0.3 * torch.rand(count, 1).square()) * (0.7 + 0.6 * torch.rand(count, 2))
    corners = torch.rand(count, 2) * (imgsz - sizes)
    targets = torch.arange(count) // OBJECTS_PER_IMAGE, torch.randint(CLASSES, (count,))
    pixels = torch.randint(256, (batch, imgsz, imgsz, 3), dtype=torch.uint8)
    boxes_xyxy = torch.cat([corners, corners + sizes], 1)
    return network_input(pixels, device), Targets(*(tensor.to(device) for tensor in (*targets, boxes_xyxy)))


def profile(trainer: Trainer, images: torch.Tensor, targets: Targets) -> str:
    """Return a table of where one step's time goes."""
    with torch.profiler.profile() as profiler:
        trainer.step(images, targets)
        clock(images.device)
    key = "self_device_time_total" if images.is_cuda else "self_cpu_time_total"
    return profiler.key_averages().table(sort_by=key, row_limit=25, max_name_column_width=70)


def time_step(model: str, device: torch.device, options: argparse.Namespace) -> tuple[float, float]:
    """Return the quickest step's seconds, and one image's GFLOPs. On a CPU they are one thread's CPU seconds."""
    on_gpu, imgsz, batch = device.type == "cuda", options.imgsz, options.batch
    torch.manual_seed(0)
    images, targets = random_batch(batch, imgsz, device)
    # Gradients accumulate for ever, which leaves the optimizer out.
    recipe = Recipe(imgsz=imgsz, batch=batch, amp=on_gpu, nbs=NEVER, warmup_epochs=0)
    detector = build_detector(resolve_model(model), CLASSES, recipe)
    detector.fit_to_boxes((targets.boxes[:, 2:] - targets.boxes[:, :2]).cpu())
    gflops = measure_size(detector, imgsz).gflops

    stream, seconds = CudaStream(device), []
    with stream.queue(images, *targets):
        trainer = Trainer(detector, Schedule(recipe, NEVER), stream)
        if on_gpu:
            path = choose_path(detector, images, targets, recipe.amp, stream)
            # The compiler fuses by itself.
            trainer.take_path(path._replace(kernels=False) if options.compile else path)
            print(f"{model} takes {trainer.path.describe()}.")
        if options.compile:
            detector.compile(dynamic=False)
        for _ in range(1 + options.repeats):  # The first step also sets up libraries and graphs.
            started = clock(device)
            trainer.step(images, targets)
            seconds.append(clock(device) - started)
        if options.profile:
            print(profile(trainer, images, targets))
    return min(seconds[1:]), gflops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--batch", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model", action="append", help="by default, every registered model")
    parser.add_argument("--compile", action="store_true", help="run the network through torch.compile")
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels, or operations on a CPU")
    options = parser.parse_args()
    device = torch.device("cuda:0" if options.device == "cuda" else options.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    keep_freed_memory()

    print(f"Batches of {options.batch} at {options.imgsz} px on {device}.")
    print(f"{'model':<26}{'ms':>9}{'GFLOPs':>9}  time per FLOP, {BASELINE.name} = 1")
    baseline = None
    for model in {resolve_model(name).name: None for name in [BASELINE.name, *(options.model or every_model())]}:
        seconds, gflops = time_step(model, device, options)
        baseline = baseline or seconds / gflops
        print(f"{model:<26}{seconds * 1000:>9.1f}{gflops:>9.2f}{seconds / gflops / baseline:>6.2f}", flush=True)


if __name__ == "__main__":
    main()
