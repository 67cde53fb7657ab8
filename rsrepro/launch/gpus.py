"""Find the GPUs that work, and say what is wrong with the others."""

import logging
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rsrepro.errors import UserError, summarise_error
from rsrepro.launch import tasks
from rsrepro.launch.options import parse_devices
from rsrepro.launch.pool import Stop, Stopped, WorkerError, WorkerPool
from rsrepro.launch.tasks import TorchBuild

TIMEOUT_SECONDS = 120  # For a card's first kernels, and for nvidia-smi.
MIN_FREE_BYTES = 10**9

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


def _try_gpu(pool: WorkerPool, device: str, build: TorchBuild) -> Gpu | str:
    """Return the GPU if it works, or else what is wrong and what may fix it."""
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
