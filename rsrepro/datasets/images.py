"""Decode image files, satellite TIFFs included, to three 8-bit channels."""

import logging
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from rsrepro.datasets.files import map_in_threads
from rsrepro.datasets.record import FIRST_BANDS, Bands, Pixels
from rsrepro.errors import UserError
from rsrepro.files import file_sha256
from rsrepro.utils import OnProgress

SYNTHETIC_COMMENT = b"rsrepro synthetic scene"
MAX_PIXELS = 2**30  # 32,768 px a side; OpenCV decodes no more.
MAX_IMAGE_BYTES = 2**31 - 1  # OpenCV takes no longer buffer.
MAX_TIFF_BYTES = 8 * 2**30  # All its bands, decoded.

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_CLIPPED_SHARE = 0.001  # This share of a dataset's values may lie above white: glints, and a few bright roofs.
_PIXELS_SAMPLED = 1_000_000  # About this many pixels of an image are used to measure its brightness.

Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below a DOTA scene. `inspect_image` applies ours.
# tifffile would print a line for every odd tag of every file. It raises the errors that matter.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class BadImage(UserError):
    """An image file that cannot be used."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}."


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
    # For more than 8 bits, a histogram: the key n counts the values above 2 ** (n - 1) and up to 2 ** n.
    brightness: Mapping[int, int] | None = field(default=None, repr=False)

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


pixel_budget = PixelBudget(200_000_000)  # Decoding takes up to nine bytes a pixel.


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
                values = _choose_bands(path, _tiff_values(path, _Tiff(file)), pixels.bands)
        else:
            values = _decode(path)
    if values.dtype == np.uint8:
        return values
    return _to_8_bits(values, (pixels and pixels.white) or _own_white(path, values))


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
            _check_size(path, width, height)
            orientation, brightness = _orientation(image), None
            is_jpeg = image.format in ("JPEG", "MPO")
            with pixel_budget.holding(width * height):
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
    return Pixels(bands=trained.bands, white=trained.white or white_level(images))


def white_level(images: Iterable[ImageInfo]) -> float | None:
    """Return the least power of two that holds 99.9% of the images' values, or None if all have 8 bits.

    Satellites store 11 to 14 bits in 16, and the top byte of those is black. A power of two seldom changes when
    images are added.
    """
    deep = [image.brightness for image in images if image.brightness is not None]
    counts: Counter[int] = Counter()
    for brightness in deep:
        counts.update(brightness)
    return _white(counts) if deep else None


def encode_png(image: NDArray[np.uint8]) -> bytes:
    return cv2.imencode(".png", image)[1].tobytes()


class _Tiff:
    """The first image of an open TIFF file. Its height and width are as stored, before any rotation."""

    def __init__(self, file: TiffFile) -> None:
        self._page = page = file.pages.first
        # Ultralytics stores a band on each page, and so does tifffile unless it is told otherwise.
        series = file.series[0]
        self._stored: TiffPage | TiffPageSeries = series if page.samplesperpixel == 1 and series.ndim == 3 else page
        axes, shape = self._stored.axes, (*self._stored.shape, 1)[:3]
        self._bands_first = axes in ("SYX", "IYX") or (axes not in ("YX", "YXS") and shape[0] <= shape[2])
        self.height, self.width, self.bands = (*shape[1:], shape[0]) if self._bands_first else shape
        self.nbytes = self._stored.nbytes
        self.orientation = int(tag) if (tag := page.tags.valueof("Orientation")) in range(1, 9) else 1
        is_deep = page.bitspersample > 8
        # OpenCV turns palettes, inks and JPEG's colour spaces into colours, and tifffile gives what is stored.
        is_jpeg = page.compression == COMPRESSION.JPEG and self.bands <= 3 and not is_deep
        is_linear = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and page.bitspersample >= 8
        self.holds_bands = is_linear and not is_jpeg

    def values(self) -> NDArray:
        """Decode to upright (height, width, bands). Beyond 8 bits, what is tagged as no data becomes 0."""
        values = self._stored.asarray(maxworkers=1)
        values = np.moveaxis(values, 0, 2) if self._bands_first else np.atleast_3d(values)
        if values.dtype != np.uint8:
            with suppress(TypeError, ValueError), np.errstate(over="ignore"):
                values[values == float(self._page.tags.valueof("GDAL_NODATA"))] = 0
        if self.orientation >= 5:
            values = values.swapaxes(0, 1)
        return values[
            :: -1 if self.orientation in (3, 4, 7, 8) else 1, :: -1 if self.orientation in (2, 3, 6, 7) else 1
        ]

    def is_misread_by_opencv(self, values: NDArray) -> bool:
        """Tell whether OpenCV makes other colours of 8-bit `values`: it multiplies alpha in, and skips extra bands."""
        if self._page.photometric != PHOTOMETRIC.RGB or self.bands > 4:
            return self.bands > 1
        return EXTRASAMPLE.UNASSALPHA in self._page.extrasamples and bool((values[..., -1] < 255).any())


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn any failure to read an image into a `BadImage`."""
    try:
        yield
    except (BadImage, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise BadImage(path, "is not a JPEG, PNG, BMP, TIFF or WebP image") from error
    except Exception as error:  # The decoders raise many types on damaged headers.
        raise BadImage(path, f"is damaged or cannot be read ({getattr(error, 'strerror', None) or error})") from error


def _check_size(path: Path, width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise BadImage(path, f"is {width} x {height} px, and the limit is {MAX_PIXELS:,} pixels")


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _TIFF_MAGIC


def _inspect_tiff(path: Path, bands: Bands | None) -> ImageInfo:
    with TiffFile(path, is_ome=False) as file:
        tiff = _Tiff(file)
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


def _tiff_values(path: Path, tiff: _Tiff) -> NDArray:
    _check_size(path, tiff.width, tiff.height)
    if tiff.nbytes > MAX_TIFF_BYTES:
        raise BadImage(path, f"decodes to {tiff.nbytes:,} bytes, and the limit is {MAX_TIFF_BYTES:,}")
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
    except cv2.error:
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


def _brightness(path: Path, values: NDArray) -> dict[int, int] | None:
    """Count values by the power of two that holds them. The usual marks for no data are left out, tagged or not."""
    if values.dtype == np.uint8:
        return None
    step = int(np.ceil(np.sqrt(values.shape[0] * values.shape[1] / _PIXELS_SAMPLED)))
    sample = values[::step, ::step].astype(np.float64)
    is_whole = values.dtype.kind != "f"
    valid = sample[(sample > 0) & (sample < (np.iinfo(values.dtype).max if is_whole else 1e30))]
    if np.count_nonzero((sample < 0) & (sample > -999)) > valid.size and not is_whole:
        raise BadImage(path, "holds mostly negative values, such as decibels; scale them to 8 or 16 bits")
    fractions, powers = np.frexp(np.maximum(valid, 256) if is_whole else valid)
    found, counts = np.unique(powers - (fractions == 0.5), return_counts=True)
    return dict(zip(found.tolist(), (counts * step**2).tolist(), strict=True))


def _white(counts: Mapping[int, int]) -> float:
    """Return the white level for a histogram made by `_brightness`."""
    may_clip = _CLIPPED_SHARE * sum(counts.values())
    for power in sorted(counts, reverse=True):
        if (may_clip := may_clip - counts[power]) < 0:
            return 2.0**power
    return 2.0**16


def _own_white(path: Path, values: NDArray) -> float:
    """Scale an image by itself, as format 1 did: from 8, 12 or 16 bits, whichever first holds its brightest value."""
    if values.dtype != np.uint16:
        return _white(_brightness(path, values) or {})
    brightest = int(values.max())
    return next(2.0**bits for bits in (8, 12, 16) if brightest < 2**bits)


def _to_8_bits(values: NDArray, white: float) -> NDArray[np.uint8]:
    scaled = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), 256):  # In strips, because a whole scene in floats is gigabytes.
        strip = np.nan_to_num(values[top : top + 256].astype(np.float64), posinf=0)
        scaled[top : top + 256] = strip.clip(0, white * 255 / 256) * (256 / white)
    return scaled
