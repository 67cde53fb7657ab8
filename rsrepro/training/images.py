"""Cache decoded images at the training size, in one memory-mapped file that all processes share."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from rsrepro.datasets.images import read_image
from rsrepro.datasets.record import Pixels, Sample
from rsrepro.files import replacing
from rsrepro.models.inference import resize, resized_size
from rsrepro.records import digest
from rsrepro.training.job import CACHE_BYTES

DECODED_AT_ONCE = 64


class ImageCache:
    """The samples' BGR images, resized so that the longer side is `imgsz`.

    Those that fit in `cache_bytes` are kept in `folder`. The others are decoded each time that they are read.
    """

    def __init__(
        self,
        root: Path,
        samples: Sequence[Sample],
        pixels: Pixels | None,
        imgsz: int,
        folder: Path | None = None,
        threads: int = 1,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        self.samples, self.imgsz, self._root, self._pixels = samples, imgsz, root, pixels
        self.shapes = [(*resized_size((sample.height, sample.width), imgsz), 3) for sample in samples]
        self._starts = np.cumsum([0, *(height * width * 3 for height, width, _ in self.shapes)])
        self._kept = int((self._starts[1:] <= cache_bytes).sum()) if folder else 0
        if folder and self._kept:
            content = [imgsz, [sample.sha256 for sample in samples[: self._kept]]]
            self._file = folder / f"{digest(content if pixels is None else [*content, pixels.model_dump()])}.pixels"
            self._fill(threads)

    def __getitem__(self, index: int) -> NDArray[np.uint8]:
        if index >= self._kept:
            return self._decode(self.samples[index])
        return self._mapped[self._starts[index] : self._starts[index + 1]].reshape(self.shapes[index])

    def __getstate__(self) -> dict[str, object]:
        """Leave the map out, so that a loader process maps the file for itself instead of receiving a copy."""
        return {name: value for name, value in vars(self).items() if name != "_mapped"}

    @cached_property
    def _mapped(self) -> NDArray[np.uint8]:
        return np.asarray(np.memmap(self._file, np.uint8, "r"))

    def _decode(self, sample: Sample) -> NDArray[np.uint8]:
        return resize(read_image(self._root / sample.path, self._pixels), self.imgsz)

    def _fill(self, threads: int) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._file.with_suffix(".lock")):
            if self._file.exists() and self._file.stat().st_size == self._starts[self._kept]:
                return
            for abandoned in self._file.parent.glob(f".{self._file.name}.*"):
                abandoned.unlink()
            with replacing(self._file) as file, ThreadPoolExecutor(threads) as pool:
                for start in range(0, self._kept, DECODED_AT_ONCE):
                    for image in pool.map(self._decode, self.samples[start : min(start + DECODED_AT_ONCE, self._kept)]):
                        file.write(image.data)
