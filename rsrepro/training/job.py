"""Define the inputs and outcomes of a job, which is one process that trains a cohort. This module needs no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

CACHE_BYTES = 3 * 2**30


@dataclass(frozen=True)
class Resources:
    """What one job may use. None of it is part of a run's identity."""

    device: str = "cpu"  # Or "cuda:N".
    workers: int = 0  # Loader processes.
    threads: int = 1  # A resumed CPU run keeps the count that it started with.
    lanes: int = 1  # CUDA streams. Each holds the activations of one run at a time.
    cache_bytes: int | None = CACHE_BYTES  # Of each subset's decoded images. None follows the free memory and disk.
    cache_folder: Path | None = None  # For those images, in place of the workspace's.
    checkpoint_seconds: float = 120.0
    overwrite_checkpoints: bool = False
    tensorboard: bool = False  # Write each epoch's curves under the workspace's tensorboard/.
    gpu_bytes: int | None = None  # The most that this job may take of the card. The launcher enforces it.
    # By `variant_id`, the models that must take the plain path, with the reason.
    uncapturable: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """How an attempt at a run ended. `final` means that a result is stored, and any other run can be resumed."""

    state: Literal["final", "stopped", "out of memory", "capture failed", "failed"]
    error: str = ""


OnStep = Callable[[str, int, int, float | None], None]
"""A callback that takes a run's id, its finished training steps, its total steps and its latest mAP50.

It is called when the run is loaded, and then after each step and each validation.
"""
