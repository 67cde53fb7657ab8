import struct
import time
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from rsrepro.datasets.files import map_in_threads
from rsrepro.datasets.images import BadImage, PixelBudget, inspect_image, read_image
from rsrepro.datasets.read import read_dataset
from rsrepro.datasets.record import Pixels
from rsrepro.errors import UserError
from rsrepro.utils import silent
from tests.datasets.layouts import Scene, dior_robndbox, encoded, put, voc_xml

RGB = Scene("", 48, 32, ()).pixels()
GREY = RGB[..., 0]
PALETTE = Image.fromarray(RGB).quantize(16)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        pytest.param(RGB, RGB, id="rgb"),
        pytest.param(GREY, GREY[..., None], id="grey"),
        pytest.param(np.dstack([RGB, np.full_like(GREY, 255)]), RGB, id="rgba"),
        pytest.param(PALETTE, np.asarray(PALETTE.convert("RGB")), id="palette"),
        pytest.param(GREY.astype(np.uint16) * 257, GREY[..., None], id="16-bit"),
        pytest.param(GREY.astype(np.uint16) * 16, GREY[..., None], id="12-bit"),
    ],
)
def test_every_kind_of_image_becomes_8_bit_bgr(tmp_path, image_format, stored, expected):
    file = put(tmp_path / "影像 1.img", encoded(stored, image_format))
    pixels, facts = read_image(file, Pixels()), inspect_image(file)
    assert pixels.dtype == np.uint8
    assert pixels.shape == (facts.height, facts.width, 3) == (32, 48, 3)
    assert (pixels[..., ::-1] == expected).all()


@pytest.mark.parametrize(("mode", "options"), [("L", {}), ("CMYK", {}), ("RGB", {"progressive": True})])
def test_unusual_jpegs_keep_their_colour(tmp_path, mode, options):
    image = Image.new("RGB", (48, 32), (200, 100, 50)).convert(mode)
    file = put(tmp_path / "a.jpg", encoded(image, "JPEG", **options) + b"trailing bytes")
    assert inspect_image(file).width == 48
    assert np.abs(read_image(file, Pixels())[..., ::-1].astype(int) - np.asarray(image.convert("RGB"))).max() <= 3


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "BMP", "TIFF", "WEBP"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.95])
def test_a_truncated_image_is_found(tmp_path, image_format, kept):
    whole = encoded(RGB, image_format)
    with pytest.raises(BadImage):
        inspect_image(put(tmp_path / "a.img", whole[: int(len(whole) * kept)]))


def test_a_jpeg_whose_download_stopped_in_a_preallocated_file_is_found(tmp_path):
    whole = encoded(RGB, "JPEG")
    with pytest.raises(BadImage, match="truncated"):
        inspect_image(put(tmp_path / "a.jpg", whole[:-300].ljust(len(whole) * 2, b"\0")))


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    png = encoded(RGB, "PNG")
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    file = put(tmp_path / "a.png", png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(BadImage, match="60000 x 60000 px, and the limit"):
        inspect_image(file)


def test_an_image_too_large_for_memory_gets_a_message(tmp_path, monkeypatch):
    file = put(tmp_path / "a.png", encoded(Image.new("1", (6000, 6000)), "PNG"))
    monkeypatch.setattr("rsrepro.datasets.images.usable_memory_bytes", lambda: 10**8)
    with pytest.raises(BadImage, match=r"needs about 0\.3 GB of memory, and 0\.1 GB is free"):
        inspect_image(file)
    monkeypatch.setattr("cv2.imdecode", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(BadImage, match="does not fit in memory"):
        read_image(file, Pixels())


def rotated(folder, orientation, image_format="JPEG", size=(48, 32)):
    """A white object on black, labelled as it is stored."""
    scene = Scene("a", *size, (("ship", 8, 0, 24, 8),))
    pixels = np.zeros((scene.height, scene.width, 3), np.uint8)
    pixels[0:8, 8:24] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    put(folder / "a.xml", voc_xml(scene))
    return scene, put(folder / f"a.{image_format.lower()}", encoded(pixels, image_format, exif=exif))


def white_box(pixels):
    rows, columns = np.nonzero(np.asarray(pixels)[..., 1] > 128)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_stay_on_their_objects_in_a_rotated_image(tmp_path, orientation, image_format):
    scene, file = rotated(tmp_path, orientation, image_format)
    upright = white_box(read_image(file, Pixels()))
    with Image.open(file) as image:
        assert upright == white_box(ImageOps.exif_transpose(image))
    for labelled in (scene, replace(scene, width=32, height=48, objects=(("ship", *upright),))):
        put(tmp_path / "a.xml", voc_xml(labelled))
        (sample,) = read_dataset("mine", tmp_path).samples
        assert (sample.width, sample.height, sample.boxes_xyxy.tolist()) == (32, 48, [upright])


@pytest.mark.parametrize("orientation", range(2, 9))
def test_yolo_labels_lie_on_the_upright_picture(tmp_path, orientation):
    _, file = rotated(tmp_path, orientation)
    with Image.open(file) as image:
        upright = ImageOps.exif_transpose(image)
    low, high = np.reshape(white_box(upright), (2, 2)) / upright.size
    (tmp_path / "a.xml").unlink()
    put(tmp_path / "a.txt", " ".join(map(str, [0, *(low + high) / 2, *high - low])))
    (sample,) = read_dataset("mine", put(tmp_path / "classes.txt", "ship")).samples
    assert sample.boxes_xyxy.tolist() == [white_box(read_image(file, Pixels()))]


def test_rotated_boxes_turn_with_their_image(tmp_path):
    scene, file = rotated(tmp_path, 6)
    put(tmp_path / "a.xml", voc_xml(scene, geometry=lambda a, b, c, d: dior_robndbox(a, b, c, b, c, d, a, d)))
    (sample,) = read_dataset("mine", tmp_path, oriented=True).samples
    assert sample.polygons[0, ::2].ravel().tolist() == white_box(read_image(file, Pixels()))


@pytest.mark.parametrize(("orientation", "size"), [(3, (48, 32)), (2, (48, 32)), (6, (32, 32))])
def test_a_rotation_that_the_labels_cannot_settle_is_refused(tmp_path, orientation, size):
    rotated(tmp_path, orientation, size=size)
    with pytest.raises(UserError, match=f"a.jpeg: has EXIF orientation {orientation}"):
        read_dataset("mine", tmp_path)


def test_a_scene_larger_than_the_budget_is_held_alone(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    budget, held = PixelBudget(10), []

    def hold(pixels):
        with budget.holding(pixels):
            held.append(pixels)
            time.sleep(0.002)  # Lets the other threads in, if the budget would.
            together = list(held)
            held.remove(pixels)
        return together

    sizes = [4, 4, 50, 4, 4, 4, 50, 4] * 3
    for pixels, together in zip(sizes, map_in_threads(hold, sizes, "", silent), strict=True):
        assert together == [50] if pixels == 50 else sum(together) <= 10
