"""Draw small aerial-like images for the demo and for tests. They say nothing about accuracy on real images."""

import io
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image, ImageDraw

from rsrepro.datasets.images import SYNTHETIC_COMMENT
from rsrepro.files import write_atomically

IMAGE_PX = 96
_OVERSAMPLING = 4  # Shapes are drawn larger and then reduced, for smooth edges.
_CLOUD_GREY = 205
_GROUNDS = np.array([(72, 96, 58), (104, 100, 70), (60, 82, 66), (96, 88, 76)])

# Each class is a list of filled polygons or ellipses in the unit square, which the first of them touches on all sides.
_AIRPLANE = [(0.5, 0), (0.62, 0.28), (1, 0.5), (1, 0.66), (0.62, 0.58), (0.6, 0.8), (0.78, 1)]
_SHAPES: dict[str, list[tuple[str, list, tuple[int, int, int]]]] = {
    "airplane": [("polygon", _AIRPLANE + [(1 - x, y) for x, y in reversed(_AIRPLANE)], (245, 245, 245))],
    "pool": [("polygon", [(0, 0), (1, 0), (1, 1), (0, 1)], (40, 130, 245))],
    "storage tank": [
        ("ellipse", [(0, 0), (1, 1)], (245, 205, 50)),
        ("ellipse", [(0.4, 0.4), (0.6, 0.6)], (130, 100, 30)),
    ],
    "tennis court": [
        ("polygon", [(0, 0), (1, 0), (1, 1), (0, 1)], (215, 55, 45)),
        ("polygon", [(0, 0.46), (1, 0.46), (1, 0.54), (0, 0.54)], (250, 235, 230)),
    ],
    "car": [("polygon", [(0, 0), (1, 0), (1, 1), (0, 1)], (15, 15, 25))],
}
_LARGE = ("airplane", "pool", "storage tank", "tennis court")
_WIDTH_PER_LENGTH = {"airplane": 1.0, "pool": 0.8, "storage tank": 1.0, "tennis court": 0.65, "car": 0.75}

Box = tuple[int, int, int, int]


def write_scenes(folder: Path, images: int, seed: int = 0, *, hard: bool = False) -> None:
    """Write a Pascal VOC dataset. Each image carries a comment by which any split of it is marked synthetic.

    An image has up to five objects of 22 to 38 px. A `hard` one also has up to three cars of 7 or 8 px, and a cloud.
    """
    for index in range(images):
        image, objects = _draw_image(np.random.default_rng([seed, index]), index % len(_LARGE), hard)
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG", quality=92, comment=SYNTHETIC_COMMENT)
        write_atomically(folder / "JPEGImages" / f"{index:05}.jpg", jpeg.getvalue())
        write_atomically(folder / "Annotations" / f"{index:05}.xml", _voc_xml(objects))


def _draw_image(random: np.random.Generator, first_class: int, hard: bool) -> tuple[Image.Image, list[tuple[str, Box]]]:
    canvas = _draw_ground(random)
    objects: list[tuple[str, Box]] = []
    class_ids = [first_class, *random.integers(len(_LARGE), size=random.integers(2, 5))]
    for name in [_LARGE[class_id] for class_id in class_ids] + ["car"] * (3 if hard else 0):
        length = int(random.integers(22, 39) if name in _LARGE else random.integers(7, 9))
        sprite = _draw_object(name, round(length * _WIDTH_PER_LENGTH[name]), length, random)
        width, height = (side // _OVERSAMPLING for side in sprite.size)
        for _ in range(20):
            x, y = int(random.integers(IMAGE_PX - width + 1)), int(random.integers(IMAGE_PX - height + 1))
            box = (x, y, x + width, y + height)
            if all(_are_apart(box, other) for _, other in objects):
                canvas.paste(sprite, (x * _OVERSAMPLING, y * _OVERSAMPLING), sprite)
                objects.append((name, box))
                break
    pixels = np.asarray(canvas.reduce(_OVERSAMPLING)) + random.normal(0, 3, (IMAGE_PX, IMAGE_PX, 3))
    if hard:
        pixels += _cloud(random)[..., None] * (_CLOUD_GREY - pixels)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), objects


def _draw_ground(random: np.random.Generator) -> Image.Image:
    """Draw patchy fields that a road crosses."""
    side = IMAGE_PX * _OVERSAMPLING
    fields = _GROUNDS[random.integers(len(_GROUNDS), size=(4, 4))] + random.integers(-8, 9, (4, 4, 1))
    ground = Image.fromarray(fields.astype(np.uint8)).resize((side, side), Image.Resampling.BILINEAR)
    start, end = random.integers(side, size=2).tolist()
    road = [(0, start), (side, end)] if random.random() < 0.5 else [(start, 0), (end, side)]
    ImageDraw.Draw(ground).line(road, fill=(118, 116, 112), width=3 * _OVERSAMPLING)
    return ground


def _cloud(random: np.random.Generator) -> np.ndarray:
    """Return the opacity of one round cloud at each pixel."""
    rows, columns = np.indices((IMAGE_PX, IMAGE_PX)) - random.uniform(0, IMAGE_PX, (2, 1, 1))
    return (1.5 * np.exp(-(rows**2 + columns**2) / random.uniform(8, 18) ** 2)).clip(max=1)


def _draw_object(name: str, width: int, height: int, random: np.random.Generator) -> Image.Image:
    sprite = Image.new("RGBA", (width * _OVERSAMPLING, height * _OVERSAMPLING))
    brightness = random.uniform(0.85, 1)
    for shape, points, colour in _SHAPES[name]:
        scaled = [(x * (sprite.width - 1), y * (sprite.height - 1)) for x, y in points]
        getattr(ImageDraw.Draw(sprite), shape)(scaled, fill=tuple(round(value * brightness) for value in colour))
    return sprite.rotate(90 * int(random.integers(4)), expand=True)


def _are_apart(a: Box, b: Box, gap_px: int = 2) -> bool:
    return max(a[0] - b[2], b[0] - a[2], a[1] - b[3], b[1] - a[3]) >= gap_px


def _voc_xml(objects: list[tuple[str, Box]]) -> bytes:
    root = ElementTree.Element("annotation")
    size = ElementTree.SubElement(root, "size")
    for tag in ("width", "height"):
        ElementTree.SubElement(size, tag).text = str(IMAGE_PX)
    for name, box in objects:
        element = ElementTree.SubElement(root, "object")
        ElementTree.SubElement(element, "name").text = name
        corners = ElementTree.SubElement(element, "bndbox")
        for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True):
            ElementTree.SubElement(corners, tag).text = str(value)
    ElementTree.indent(root)
    return ElementTree.tostring(root)
