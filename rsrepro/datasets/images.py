"""Decode image files, satellite TIFFs included, to three 8-bit channels."""

import logging
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from tifffile import TiffFile

from rsrepro.datasets.files import map_in_threads
from rsrepro.datasets.record import FIRST_BANDS, Bands, Pixels
from rsrepro.datasets.scale import Brightness, brightness_of, is_mostly_negative, to_8_bits, white_level
from rsrepro.datasets.tiff import Tiff
from rsrepro.errors import UserError
from rsrepro.files import file_sha256
from rsrepro.host import usable_memory_bytes
from rsrepro.utils import OnProgress

SYNTHETIC_COMMENT = b"rsrepro synthetic scene"  # It is in the demo's files, and so in their split's id.
MAX_PIXELS = 2**30  # 32,768 px a side; OpenCV decodes no more.
MAX_IMAGE_BYTES = 2**31 - 1  # OpenCV takes no longer buffer.
MAX_TIFF_BYTES = 8 * 2**30  # All its bands, decoded.

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_IF_TOO_LARGE = "cut it into smaller images, or use a machine with more memory"
_BYTES_PER_PIXEL = 9  # The most that decoding takes, for 8 bits.

Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below the size of a DOTA image. `inspect_image` applies ours.
# The decoders would print a line for every odd tag of every file. They raise or return the errors that matter.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)
warnings.filterwarnings("ignore", module=r"PIL\.(Tiff|Jpeg)ImagePlugin|tifffile")
getattr(cv2.utils, "logging", cv2).setLogLevel(1)  # Fatal errors only. OpenCV 4.10 has this function at its top.


class BadImage(UserError):
    """An image file that cannot be used."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}."


class ImageTooLarge(BadImage, MemoryError):
    """An image for which there is not enough memory. Training may try again with fewer runs at once."""


@dataclass(frozen=True)
class ImageInfo:
    """What `inspect_image` learns about an image file."""

    width: int  # Upright, as `read_image` gives it.
    height: int
    sha256: str
    orientation: int  # EXIF's: 1 is upright, and 5 to 8 exchange width and height.
    synthetic: bool = False
    tiff_bands: int = 0  # It is 0 if the file is no TIFF.
    misread_by_opencv: bool = False
    brightness: Brightness | None = field(default=None, repr=False)  # It is None for 8 bits.

    @property
    def plain(self) -> bool:
        """Tell whether every tool decodes this file as we do."""
        return self.orientation == 1 and self.brightness is None and not self.tiff_bands


class PixelBudget:
    """A limit on the pixels that all threads hold at once. An image larger than the limit is held alone."""

    def __init__(self, pixels: int) -> None:
        self._total = self._free = pixels
        self._freed = threading.Condition()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        """Wait until this many pixels are free, and reserve them inside the `with` block."""
        pixels = min(pixels, self._total)
        with self._freed:
            self._freed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            with self._freed:
                self._free += pixels
                self._freed.notify_all()


pixel_budget = PixelBudget(200_000_000)


def read_image(path: Path, pixels: Pixels | None) -> NDArray[np.uint8]:
    """Decode an image, turn it upright if EXIF says so, and drop any alpha.

    Args:
        path: A JPEG, PNG, BMP, TIFF or WebP file.
        pixels: The dataset's bands and scale. None is for splits of workspace format 1, whose runs were trained on
            what OpenCV makes of every file.

    Returns:
        A uint8 array of shape (height, width, 3), in BGR order.
    """
    with _reading(path):
        if pixels is not None and _is_tiff(path):
            with TiffFile(path, is_ome=False) as file:  # An OME header could name other files to open.
                values = _choose_bands(path, _tiff_values(path, Tiff(file)), pixels.bands)
        else:
            values = _decode(path)
        return to_8_bits(values, pixels.white if pixels else None)


def inspect_image(path: Path, bands: Bands | None = None) -> ImageInfo:
    """Check an image and describe it. The whole file is decoded, so that damage is found before any training."""
    with _reading(path):
        if _is_tiff(path):
            return _inspect_tiff(path, bands)
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise BadImage(path, f"is larger than the limit of {MAX_IMAGE_BYTES:,} bytes")
        with path.open("rb") as file, Image.open(file, formats=("JPEG", "PNG", "BMP", "WEBP")) as image:
            pixels_start = file.tell()
            width, height = image.size
            orientation, brightness = _orientation(image), None
            is_jpeg = image.format in ("JPEG", "MPO")
            with pixel_budget.holding(width * height):
                _check_size(path, width, height)
                if is_jpeg:
                    file.seek(pixels_start)
                    if b"\xff\xd9" not in file.read():  # The end marker. Decoders accept zeros in place of the rest.
                        raise BadImage(path, "is truncated")
                    image.draft("L", (1, 1))  # An eighth of the size reads every coefficient in a fraction of the time.
                    image.load()
                if not is_jpeg or orientation != 1:
                    values = _decode(path)
                    if orientation >= 5:
                        width, height = height, width
                    if values.shape[:2] != (height, width):
                        raise BadImage(path, "has a rotation tag on which decoders disagree; save it upright")
                    brightness = _brightness(path, values)
                    del values
            synthetic = image.info.get("comment") == SYNTHETIC_COMMENT
        return ImageInfo(width, height, file_sha256(path), orientation, synthetic, brightness=brightness)


def inspect_images(
    paths: Sequence[Path], bands: Bands | None, on_progress: OnProgress
) -> tuple[dict[Path, ImageInfo], list[BadImage]]:
    """Inspect images in threads. Return the sound ones with what was learned, and an error for each of the others."""

    def attempt(path: Path) -> ImageInfo | BadImage:
        try:
            return inspect_image(path, bands)
        except BadImage as error:
            return BadImage(path, error.cause)  # The error's own traceback would keep decoded pixels in memory.

    outcomes = dict(zip(paths, map_in_threads(attempt, paths, "Checking images", on_progress), strict=True))
    sound = {path: outcome for path, outcome in outcomes.items() if isinstance(outcome, ImageInfo)}
    return sound, [outcome for outcome in outcomes.values() if isinstance(outcome, BadImage)]


def pixels_for_prediction(images: Iterable[ImageInfo], trained: Pixels | None) -> Pixels:
    """Choose how to read new images for a model: with its split's scale, or else with one scale for them all."""
    if trained is None:
        return Pixels()
    return Pixels(bands=trained.bands, white=trained.white or white_level(image.brightness for image in images))


def encode_png(image: NDArray[np.uint8]) -> bytes:
    return cv2.imencode(".png", image)[1].tobytes()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn any failure to read an image into a `BadImage`."""
    try:
        yield
    except BadImage:
        raise
    except MemoryError as error:
        raise ImageTooLarge(path, f"does not fit in memory; {_IF_TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        raise BadImage(path, "is not a JPEG, PNG, BMP, TIFF or WebP image") from error
    except Exception as error:  # The decoders raise many types on damaged headers.
        raise BadImage(path, f"is damaged or cannot be read ({getattr(error, 'strerror', None) or error})") from error


def _check_size(path: Path, width: int, height: int, band_bytes: int = 0) -> None:
    """Refuse a large image before it is decoded, because a system that runs out of memory ends us without a word."""
    if not 0 < width * height <= MAX_PIXELS:
        raise BadImage(path, f"is {width} x {height} px, and the limit is {MAX_PIXELS:,} pixels")
    if band_bytes > MAX_TIFF_BYTES:
        raise BadImage(path, f"decodes to {band_bytes:,} bytes, and the limit is {MAX_TIFF_BYTES:,}")
    needed = max(width * height * _BYTES_PER_PIXEL, 2 * band_bytes)
    if needed > 2**28 and needed > (free := usable_memory_bytes()):
        sizes = f"needs about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free"
        raise ImageTooLarge(path, f"is {width} x {height} px and {sizes}; {_IF_TOO_LARGE}")


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _TIFF_MAGIC


def _inspect_tiff(path: Path, bands: Bands | None) -> ImageInfo:
    with TiffFile(path, is_ome=False) as file:
        tiff = Tiff(file)
        with pixel_budget.holding(max(tiff.width * tiff.height, tiff.nbytes // 4)):
            values = _tiff_values(path, tiff)
            return ImageInfo(
                values.shape[1],
                values.shape[0],
                file_sha256(path),
                tiff.orientation,
                tiff_bands=values.shape[2],
                misread_by_opencv=tiff.holds_bands and tiff.is_misread_by_opencv(values),
                brightness=_brightness(path, _choose_bands(path, values, bands)),
            )


def _tiff_values(path: Path, tiff: Tiff) -> NDArray:
    _check_size(path, tiff.width, tiff.height, tiff.nbytes)
    values = tiff.values() if tiff.holds_bands else _decode(path)[..., ::-1]
    if values.dtype.kind not in "uif":
        raise BadImage(path, f"holds {values.dtype} values; save their amplitude instead")
    return values


def _choose_bands(path: Path, values: NDArray, bands: Bands | None) -> NDArray:
    """Take three bands in BGR order. By default, a file with fewer gives its first as grey."""
    count = values.shape[2]
    if bands is None or bands == FIRST_BANDS:
        bands = FIRST_BANDS if count >= 3 else (1, 1, 1)
    if max(bands) > count:
        raise BadImage(path, f"has no band {max(bands)}, only {count}")
    return np.stack([values[..., band - 1] for band in reversed(bands)], axis=2)


def _decode(path: Path) -> NDArray:
    try:
        # cv2.imread cannot open names beyond ASCII on Windows.
        values = cv2.imdecode(np.frombuffer(path.read_bytes(), np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise MemoryError from error
        values = None
    if values is None:
        raise BadImage(path, "is truncated, damaged or of a kind that OpenCV cannot decode")
    if values.dtype not in (np.uint8, np.uint16):
        raise BadImage(path, f"holds {values.dtype} values; convert it to unsigned 8 or 16 bits")
    return values


def _orientation(image: Image.Image) -> int:
    # The PNG plug-in's own method would decode the whole image in search of a late tag.
    tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    return int(tag) if tag in range(1, 9) else 1


def _brightness(path: Path, values: NDArray) -> Brightness | None:
    if is_mostly_negative(values):
        raise BadImage(path, "holds mostly negative values, such as decibels; scale them to 8 or 16 bits")
    return brightness_of(values)
