"""Find out which images a file of pretrained weights was trained on, and count those that a split scores.

The run that made the file is looked for in this workspace, and beside the file. An Ultralytics checkpoint names its
data.yaml. What is found before training is kept, since those places may be gone by the time of a report.
"""

import pickletools
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from rsrepro.catalog.spec import Weights
from rsrepro.datasets.parts import training_samples
from rsrepro.datasets.record import Sample
from rsrepro.errors import UserError
from rsrepro.metrics.scores import ScoredSubset
from rsrepro.records import Record, intact_json, read_checksummed, write_checksummed
from rsrepro.runs.folder import RunFolder, list_runs
from rsrepro.splits.split import Split, take_fraction
from rsrepro.splits.store import load_split
from rsrepro.utils import OnProgress, silent
from rsrepro.workspace import Workspace


class TrainedOn(Record):
    """The SHA-256 of each image that some weights were trained on. A tile's source image is listed too."""

    images: tuple[str, ...]


def remember_training_images(workspace: Workspace, weights: Weights) -> None:
    """Keep the images that the weights were trained on, if they can be found."""
    if not _remembered(workspace, weights) and (images := _find_images(workspace, weights)):
        write_checksummed(_record_path(workspace, weights), TrainedOn(images=tuple(sorted(images))), weights.sha256)


def seen_images(
    workspace: Workspace, weights: Weights, split: Split, subset: ScoredSubset, on_progress: OnProgress = silent
) -> int | None:
    """Count the scored images that the weights were trained on, or that overlap one. None where that is not known.

    Images that the split itself trains on are not counted, so the weights of a run on the same split give 0.
    """
    if not (images := _remembered(workspace, weights) or _find_images(workspace, weights)):
        return None
    ours = _hashes(split.train)
    images -= ours
    is_seen = np.array([not images.isdisjoint(_hashes([sample])) for sample in split.subsets[subset]])
    scenes = split.scene_numbers(subset)
    is_seen = np.isin(scenes, scenes[is_seen])
    for earlier in _earlier_splits(workspace, weights):
        if others := tuple(sample for sample in earlier.train if sample.sha256 not in ours):
            from rsrepro.splits.overlap import shared_ground  # It is slow to import, and seldom needed.

            is_seen |= shared_ground(workspace, split, subset, replace(earlier, train=others), 1, on_progress)[0]
    return int(is_seen.sum())


def names_classes(workspace: Workspace, weights: Weights, classes: tuple[str, ...]) -> bool:
    """Say whether an Ultralytics checkpoint holds the names of all these classes."""
    return set(classes) <= set(_texts_in(_file_of(workspace, weights)))


def _find_images(workspace: Workspace, weights: Weights) -> set[str]:
    """Gather the training images of the weights, and those of the weights that they started from."""
    # A run's weights are at WORKSPACE/runs/ID/best.safetensors, also where that is another workspace.
    beside = [Workspace(path) for path in weights.path.resolve().parents[2:3]] if weights.path else []
    for place in (workspace, *beside):
        if sources := list(_sources(place, weights)):
            images = _hashes(sample for split in _earlier_splits(place, weights) for sample in split.train)
            first = sources[-1].spec()
            if first and (origin := first.model.weights):
                images |= _remembered(place, origin) or _listed_images(place, origin)
            return images
    return _listed_images(workspace, weights)


def _sources(workspace: Workspace, weights: Weights | None) -> Iterator[RunFolder]:
    """Yield the run that made the weights, then the run whose weights that started from, and so on."""
    runs = list_runs(workspace)
    while weights and (source := _maker(workspace, runs, weights)):
        yield source
        runs.remove(source)
        weights = spec.model.weights if (spec := source.spec()) else None


def _maker(workspace: Workspace, runs: Sequence[RunFolder], weights: Weights) -> RunFolder | None:
    """Find the run whose result lists the weights' hash, or that the weights name."""
    # Results of the first format list no files, and `export --pt` writes its run's id into the checkpoint.
    named = [weights.file_name, *_values_of("run", _texts_in(_file_of(workspace, weights)))]
    for run in runs:
        result = intact_json(run.record_path("result"), run.id) or b""
        if weights.sha256.encode() in result or any(run.id in name for name in named):
            return run
    return None


def _earlier_splits(workspace: Workspace, weights: Weights) -> Iterator[Split]:
    for spec in filter(None, (source.spec() for source in _sources(workspace, weights))):
        with suppress(UserError):  # As in a results-only workspace.
            yield take_fraction(
                load_split(workspace, spec.split_id), spec.recipe.train_fraction or spec.recipe.fraction
            )


def _listed_images(workspace: Workspace, weights: Weights) -> set[str]:
    """Hash the training images of the data.yaml that an Ultralytics checkpoint names, if that is on this machine."""
    texts = _texts_in(_file_of(workspace, weights))
    # The path is relative to where it was trained from, and its trainer writes runs/detect/NAME/weights under there.
    folders = [*(weights.path.resolve().parents if weights.path else ()), Path.cwd()]
    for file in dict.fromkeys(folder / name for name in _values_of("data", texts) for folder in folders):
        with suppress(OSError, ValueError, UserError):
            if file.is_file():
                from rsrepro.datasets.read import read_dataset  # It is slow to import, and seldom needed.

                dataset = read_dataset("pretraining", file)
                if set(dataset.classes) <= set(texts):  # Else it is another file of the same name.
                    return {sample.sha256 for sample in training_samples(dataset)}
    return set()


def _texts_in(checkpoint: Path) -> list[str]:
    """List the strings in a torch checkpoint's pickle, which runs nothing. Any other file has none."""
    with suppress(OSError, ValueError, StopIteration, zipfile.BadZipFile), zipfile.ZipFile(checkpoint) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        return [value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)]
    return []


def _values_of(key: str, texts: Sequence[str]) -> list[str]:
    return [value for earlier, value in pairwise(texts) if earlier == key]


def _remembered(workspace: Workspace, weights: Weights) -> set[str]:
    record = read_checksummed(_record_path(workspace, weights), TrainedOn, weights.sha256)
    return set(record.images if record else ())


def _record_path(workspace: Workspace, weights: Weights) -> Path:
    return workspace.weights / "trained-on" / f"{weights.sha256}.json"


def _file_of(workspace: Workspace, weights: Weights) -> Path:
    return weights.path or workspace.weights / weights.sha256


def _hashes(samples: Iterable[Sample]) -> set[str]:
    return {image.sha256 for sample in samples for image in (sample, sample.source_image) if image}
