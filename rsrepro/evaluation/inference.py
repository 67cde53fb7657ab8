"""Forward to `models.inference`, until its importers have moved."""

from rsrepro.models.inference import (
    STRIDE,
    LetterboxParams,
    canvas_size,
    letterbox,
    network_input,
    resize,
    resized_size,
    restore,
)

__all__ = [
    "STRIDE",
    "LetterboxParams",
    "canvas_size",
    "letterbox",
    "network_input",
    "resize",
    "resized_size",
    "restore",
]
