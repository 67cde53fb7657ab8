"""Keep what a report may ask of a run beyond its result. Whatever is missing is computed when first asked for."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from rsrepro.metrics.scores import ScoredSubset, ScoringProtocol
from rsrepro.runs.folder import SCORINGS, RunFolder, Supplement, supplement_name
from rsrepro.studies.request import RunSpec
from rsrepro.workspace import Workspace

if TYPE_CHECKING:
    from rsrepro.runs.analysis import Analyses


class Supplements:
    """A reader of finished runs' supplements. Keep one for many runs, since it reads each file and split once."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._read: dict[tuple[str, str], Supplement] = {}
        self._asked: set[tuple[object, ...]] = set()  # What cannot be computed is tried only once.

    def scores(
        self, folder: RunFolder, spec: RunSpec, protocol: ScoringProtocol, subset: ScoredSubset, metrics: Iterable[str]
    ) -> dict[str, float | None]:
        """Return `metrics` ("ap75", or names from `size_metric`), except those that need missing detections."""
        metrics = tuple(metrics)
        scores = self.of(folder, spec, protocol, subset, metrics).scores
        return {metric: scores[metric] for metric in metrics if metric in scores}

    def of(
        self,
        folder: RunFolder,
        spec: RunSpec,
        protocol: ScoringProtocol,
        subset: ScoredSubset,
        metrics: Iterable[str] = (),
    ) -> Supplement:
        """Return a run's supplement, after adding `metrics` and what else it lacked, as far as that can be computed."""
        name = supplement_name(protocol, subset)
        stored = self._read.get((folder.id, name)) or folder.read(name, Supplement) or Supplement()
        supplement = self._read[folder.id, name] = self._completed(stored, folder, spec, protocol, subset, metrics)
        if supplement != stored:
            with suppress(OSError):  # A workspace that cannot be written to still gets its report.
                folder.write(name, supplement)
        return supplement

    def copy(self, theirs: RunFolder, ours: RunFolder, spec: RunSpec) -> None:
        """Copy a run's supplements to another workspace. They are completed first, since it may lack the labels."""
        for protocol, subset in SCORINGS:
            name = supplement_name(protocol, subset)
            given, kept = (folder.read(name, Supplement) or Supplement() for folder in (theirs, ours))
            given = self._completed(given, theirs, spec, protocol, subset, ())
            known = kept.model_dump(exclude_none=True) | {"scores": given.scores | kept.scores}
            if (joined := given.model_copy(update=known)) != kept:
                ours.write(name, joined)

    def _completed(
        self,
        stored: Supplement,
        folder: RunFolder,
        spec: RunSpec,
        protocol: ScoringProtocol,
        subset: ScoredSubset,
        metrics: Iterable[str],
    ) -> Supplement:
        missing = tuple(sorted(set(metrics).difference(stored.scores)))
        lacks_counts = stored.class_scenes is None or (spec.model.weights and stored.seen_images is None)
        if not (missing or lacks_counts) or (folder.id, protocol, subset, missing) in self._asked:
            return stored
        self._asked.add((folder.id, protocol, subset, missing))
        return self._analyses.completed(stored, folder, spec, protocol, subset, missing)

    @cached_property
    def _analyses(self) -> "Analyses":
        from rsrepro.runs.analysis import Analyses  # Most reports need neither its imports nor the labels.

        return Analyses(self._workspace)
