"""Check that a run's files and a split's examples are intact, and belong where they lie. Nothing here needs torch."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from rsrepro.errors import UserError
from rsrepro.metrics.detections import UNREADABLE_ARRAYS
from rsrepro.metrics.scores import PROTOCOLS
from rsrepro.records import Record, read_checksummed
from rsrepro.runs.analysis import Analyses
from rsrepro.runs.examples import ExampleFolder
from rsrepro.runs.folder import Analysis, Cost, DamagedTensors, Progress, Result, RunFolder, read_tensors
from rsrepro.runs.old_formats import are_weights_intact
from rsrepro.studies.request import RunSpec


def is_plain_file(path: Path) -> bool:
    """Tell whether a path is an ordinary file. A link could lead anywhere, and a pipe or a device may never end."""
    return path.is_file() and not path.is_symlink() and not path.parent.is_symlink()


def checkpoint_steps(folder: RunFolder) -> int | None:
    """Count the steps that the checkpoint has taken, or return None if it is missing, damaged or another run's."""
    with suppress(OSError, DamagedTensors, ValueError, LookupError, TypeError):
        note = json.loads(read_tensors(folder.checkpoint)[1])
        steps = int(note["counters"]["steps"])
        return steps if note.get("run_id") in (None, folder.id) else None
    return None


def damaged_files(
    folder: RunFolder, spec: RunSpec, result: Result, paths: Iterable[Path], analyses: Analyses
) -> list[Path]:
    """List those of these weights and detections that are not what the result was made from."""

    def is_intact(path: Path) -> bool:
        if result.files:
            return result.lists(path)
        # A result of format 1 lists no files.
        for protocol in PROTOCOLS:
            if path == folder.detections(protocol):
                return _is_intact_archive(path) and analyses.detections_match(folder, spec, protocol) is not False
        return are_weights_intact(path, folder, result)

    return [path for path in paths if not is_intact(path)]


def is_intact_small_file(path: Path) -> bool:
    """Check one of a run's small files: its heat maps, or its record of cost, progress or an analysis."""
    if path.suffix == ".npz":
        return _is_intact_archive(path)
    kinds: dict[str, type[Record]] = {"cost": Cost, "progress": Progress}
    with suppress(UserError, ValueError):
        return read_checksummed(path, kinds.get(path.stem, Analysis), path.parent.name) is not None
    return False


def intact_example_files(folder: ExampleFolder) -> list[Path] | None:
    """List the images and then their index, or return None if any is missing or damaged."""
    index = folder.path / "scenes.json"
    if is_plain_file(index) and (examples := folder.load()):
        images = list(dict.fromkeys(map(folder.image, examples.scenes)))
        with suppress(OSError, Image.DecompressionBombError):
            for path in images:
                if not is_plain_file(path):
                    return None
                with Image.open(path, formats=["JPEG"]) as image:
                    image.load()
            return [*images, index]
    return None


def _is_intact_archive(path: Path) -> bool:
    with suppress(*UNREADABLE_ARRAYS), path.open("rb") as file:
        return bool(dict(np.lib.npyio.NpzFile(file)))  # Reading an array checks its CRC.
    return False
