"""Cache decoded images at the training size, in memory-mapped files that all processes share."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from rsrepro.datasets.images import read_image
from rsrepro.datasets.record import Pixels, Sample
from rsrepro.files import replacing
from rsrepro.host import usable_memory_bytes
from rsrepro.models.inference import resize, resized_size
from rsrepro.records import digest
from rsrepro.training.job import CACHE_BYTES

DECODED_AT_ONCE = 64
FILE_BYTES = 2**30  # A cache grows by files of about this size, so that another limit reuses what is there.


class ImageCache:
    """The samples' BGR images, resized so that the longer side is `imgsz`.

    The first of them are kept in `folder`, and the others are decoded each time that they are read. The limit is
    `cache_bytes`. With None it is `memory_share` of the free memory, since a file is quick only while the system holds
    it there, and at most half of the free disk space.
    """

    def __init__(
        self,
        root: Path,
        samples: Sequence[Sample],
        pixels: Pixels | None,
        imgsz: int,
        folder: Path | None = None,
        threads: int = 1,
        cache_bytes: int | None = CACHE_BYTES,
        memory_share: float = 0.0,
    ) -> None:
        self.samples, self.imgsz, self._root, self._pixels = samples, imgsz, root, pixels
        self.shapes = [(*resized_size((sample.height, sample.width), imgsz), 3) for sample in samples]
        self._starts = np.cumsum([0, *(height * width * 3 for height, width, _ in self.shapes)]).tolist()
        self._places: list[tuple[Path, int]] = []  # Each kept image's file, and where it begins there.
        self._maps: dict[Path, NDArray[np.uint8]] = {}
        if folder:
            self._keep(folder, threads, cache_bytes, memory_share)

    @property
    def nbytes(self) -> int:
        return self._starts[-1]

    @property
    def kept_bytes(self) -> int:
        return self._starts[len(self._places)]

    def __getitem__(self, index: int) -> NDArray[np.uint8]:
        if index >= len(self._places):
            return self._decode(self.samples[index])
        file, start = self._places[index]
        if file not in self._maps:
            self._maps[file] = np.asarray(np.memmap(file, np.uint8, "r"))
        return self._maps[file][start:][: self._starts[index + 1] - self._starts[index]].reshape(self.shapes[index])

    def __getstate__(self) -> dict[str, object]:
        """Leave the maps out, so that a loader process maps the files for itself instead of receiving a copy."""
        return vars(self) | {"_maps": {}}

    def _decode(self, sample: Sample) -> NDArray[np.uint8]:
        return resize(read_image(self._root / sample.path, self._pixels), self.imgsz)

    def _keep(self, folder: Path, threads: int, cache_bytes: int | None, memory_share: float) -> None:
        ends = self._starts[1:]
        wanted = [index for index, end in enumerate(ends) if cache_bytes is None or end <= cache_bytes]
        for _, group in groupby(wanted, key=lambda index: (ends[index] - 1) // FILE_BYTES):
            indices = list(group)
            start, end, samples = self.kept_bytes, ends[indices[-1]], [self.samples[index] for index in indices]
            content: list[object] = [self.imgsz, [sample.sha256 for sample in samples]]
            file = folder / f"{digest([*content, self._pixels.model_dump()] if self._pixels else content)}.pixels"
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(file.with_suffix(".lock")):
                if not file.exists() or file.stat().st_size != end - start:
                    memory_bytes = max(usable_memory_bytes() * memory_share, CACHE_BYTES)
                    if cache_bytes is None and end > min(memory_bytes, (start + shutil.disk_usage(folder).free) / 2):
                        return
                    self._write(file, samples, threads)
            self._places += [(file, self._starts[index] - start) for index in indices]

    def _write(self, path: Path, samples: Sequence[Sample], threads: int) -> None:
        for abandoned in path.parent.glob(f".{path.name}.*"):
            abandoned.unlink()
        with replacing(path) as file, ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(samples), DECODED_AT_ONCE):
                for image in pool.map(self._decode, samples[start : start + DECODED_AT_ONCE]):
                    file.write(image.data)
