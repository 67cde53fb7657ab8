"""Time several detectors in one sitting, and tell whether other work on the machine disturbed it."""

import time
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from rsrepro.models.detector import Detector
from rsrepro.models.inference import detect_images

LEAST_SECONDS = {"cpu": 0.1, "cuda": 0.5}
"""How long each network is warmed up, and timed in each half. An idle GPU needs a while to raise its clock."""

LEAST_CORE_SHARE = 0.85  # The timing thread must have run on a core for this share of the networks' time.
MOST_DRIFT = 1.2  # The largest ratio between a network's median times in the two halves of a sitting.
GPU_CYCLES_PER_SECOND = 3e9  # No GPU's clock is faster.


class Speed(NamedTuple):
    fps: float  # From a decoded image to its boxes on the host.
    network_ms: float  # `Detector.run_network` alone.


class Sitting(NamedTuple):
    speeds: list[Speed]
    was_busy: bool


class _Turn(NamedTuple):
    """One network's seconds on one image."""

    end_to_end: float
    network: float = 0.0
    host: float = 0.0  # The time that the call of the network took. A GPU finishes later.
    on_core: float = 0.0  # The part of that in which the thread was running.


def precision(device: torch.device) -> str:
    """Name the arithmetic of a timed network. Since Ampere, cuDNN computes single-precision convolutions in TF32."""
    return "TF32" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) else "FP32"


def time_in_turns(networks: Sequence[tuple[Detector, int]], images_bgr: Sequence[NDArray]) -> Sitting:
    """Time several networks, which take turns on each image, so that a drift in the machine's speed meets all alike.

    Args:
        networks: Detectors on one device, each with the image size that it was trained at.
        images_bgr: Decoded images. Every network sees each equally often.

    Returns:
        Each network's speed, from its median times, and whether the machine was too busy to trust them.
    """
    device = next(networks[0][0].parameters()).device

    def whole_passes(with_network: bool) -> list[list[_Turn]]:
        turns: list[list[_Turn]] = [[] for _ in networks]
        while sum(turn.end_to_end for own in turns for turn in own) < LEAST_SECONDS[device.type] * len(networks):
            for image_bgr in images_bgr:
                for own, (detector, imgsz) in zip(turns, networks, strict=True):
                    total, inputs = _end_to_end_seconds(detector, image_bgr, imgsz)
                    own.append(_Turn(total, *_network_seconds(detector, inputs, total) if with_network else ()))
        return turns

    whole_passes(with_network=False)  # The warmup meets each input shape.
    halves = list(zip(whole_passes(with_network=True), whole_passes(with_network=True), strict=True))
    turns = [turn for first, second in halves for turn in first + second]
    was_kept_waiting = sum(turn.on_core for turn in turns) < LEAST_CORE_SHARE * sum(turn.host for turn in turns)
    has_drifted = any(max(rates) > MOST_DRIFT * min(rates) for own in halves if (rates := [_speed(x).fps for x in own]))
    return Sitting([_speed(first + second) for first, second in halves], was_kept_waiting or has_drifted)


def _speed(turns: Sequence[_Turn]) -> Speed:
    return Speed(1 / median(turn.end_to_end for turn in turns), 1000 * median(turn.network for turn in turns))


def _end_to_end_seconds(detector: Detector, image_bgr: NDArray, imgsz: int) -> tuple[float, Tensor]:
    """Return the time, and the input that the network was given. Boxes on the host show that a GPU has finished."""
    seen: list[Tensor] = []
    with detector.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        start = time.perf_counter()
        detect_images(detector, [image_bgr], imgsz)
        return time.perf_counter() - start, seen[0]


@torch.no_grad()
def _network_seconds(detector: Detector, inputs: Tensor, end_to_end_seconds: float) -> tuple[float, float, float]:
    """Return the last three fields of a `_Turn`."""

    def run() -> tuple[float, float]:
        start, start_on_core = time.perf_counter(), time.thread_time()
        detector.run_network(inputs)
        return time.perf_counter() - start, time.thread_time() - start_on_core

    if not inputs.is_cuda:
        host, on_core = run()
        return host, host, on_core
    with torch.cuda.device(inputs.device):
        started, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The GPU idles until the host has queued the whole pass, so that it never waits for the host between kernels.
        torch.cuda._sleep(int(end_to_end_seconds * GPU_CYCLES_PER_SECOND))
        started.record()
        host, on_core = run()
        ended.record()
        ended.synchronize()
        return started.elapsed_time(ended) / 1000, host, on_core
