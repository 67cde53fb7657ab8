"""Draw detections on an image."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.geometry import geometry_of

# Okabe and Ito's colour-blind-safe colours, without the two darkest, as BGR.
COLOURS = ((0, 159, 230), (233, 180, 86), (115, 158, 0), (66, 228, 240), (0, 94, 213), (167, 121, 204))
FONT, FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.4
CELL_PX = 4  # Of the grid that notes where labels are.
JPEG_LIMIT_PX = 65_500


def annotate(image_bgr: NDArray[np.uint8], rows: NDArray, classes: Sequence[str]) -> None:
    """Draw labelled boxes on the image in place, since a copy of a large image would double the memory.

    Rows come most confident first. A label that would cover another is left out, so that a crowd stays legible.
    """
    outlines = geometry_of(rows[:, :-2]).corners(rows[:, :-2]).round().astype(np.int32)
    colours = [COLOURS[int(class_id) % len(COLOURS)] for class_id in rows[:, -1]]
    for outline, colour in zip(np.ascontiguousarray(outlines), colours, strict=True):
        cv2.polylines(image_bgr, [outline], True, colour, 1 if max(image_bgr.shape) < 400 else 2, cv2.LINE_AA)

    labelled = np.zeros([side // CELL_PX + 1 for side in image_bgr.shape[:2]], bool)
    for outline, colour, (confidence, class_id) in zip(outlines, colours, rows[:, -2:], strict=True):
        x, y = outline[outline[:, 1].argmin()].tolist()  # The highest corner.
        name = classes[int(class_id)]
        # OpenCV 4's font has ASCII alone. The number is the COCO file's category id.
        text = f"{name if name.isascii() else f'class {int(class_id) + 1}'} {confidence:.2f}"
        (width, height), descent = cv2.getTextSize(text, FONT, FONT_SCALE, 1)
        left, top = max(min(x, image_bgr.shape[1] - width), 0), max(y - height - descent, 0)
        right, bottom = left + width, top + height + descent
        cells = labelled[top // CELL_PX : bottom // CELL_PX + 1, left // CELL_PX : right // CELL_PX + 1]
        if not cells.any():
            cells[:] = True
            cv2.rectangle(image_bgr, (left, top), (right, bottom), colour, cv2.FILLED)
            cv2.putText(image_bgr, text, (left, top + height), FONT, FONT_SCALE, (0, 0, 0), 1, cv2.LINE_AA)


def encode_jpeg(image: NDArray) -> bytes:
    """Encode an image. One that is too large for the format is reduced."""
    step = -(-max(image.shape[:2]) // JPEG_LIMIT_PX)
    return cv2.imencode(".jpg", image[::step, ::step])[1].tobytes()
