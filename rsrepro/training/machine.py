"""Describe the machine and the libraries that train or time a run."""

import platform
from importlib.metadata import version
from pathlib import Path

import cv2
import torch

from rsrepro.models._ultralytics import ULTRALYTICS_VERSION
from rsrepro.runs.folder import Environment


def describe_environment(device: torch.device, threads: int, workers: int) -> Environment:
    versions = {"python": platform.python_version(), "ultralytics": ULTRALYTICS_VERSION, "opencv": cv2.__version__}
    versions |= {name: version(name) for name in ("rsrepro", "torch", "torchvision", "numpy")}
    if device.type == "cuda":
        versions["cuda"] = str(torch.version.cuda)
    return Environment(
        device=device_name(device),
        cpu=device_name(torch.device("cpu")),
        system=platform.system(),
        threads=threads,
        workers=workers,
        versions=versions,
    )


def device_name(device: torch.device) -> str:
    """Return the product name of a GPU or of the CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    # On Linux, `platform` gives only the architecture.
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()
