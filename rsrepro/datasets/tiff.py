"""Find the bands of a TIFF, however they are stored."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries


class Tiff:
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
