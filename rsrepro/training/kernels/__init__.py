"""Triton forms of operations whose plain forms are in `models/`. Import one only where `kernels_work`."""

import logging
from functools import cache

import torch


@cache
def kernels_work(device: torch.device) -> bool:
    """Triton is missing on Windows, and needs a C compiler and a recent GPU elsewhere."""
    try:
        from rsrepro.training.kernels.norm import FusedNorm

        FusedNorm(16, device=device)(torch.ones(2, 16, 2, 2, device=device))
    except Exception as error:
        logging.getLogger(__name__).warning("Training is slower without Triton's kernels: %s", error)
        return False
    return True
