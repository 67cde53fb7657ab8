"""Score a run as it ends, and keep what a report needs besides its scores, so that reports need no detections."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rsrepro.errors import UserError
from rsrepro.metrics.bootstrap import draws_id, precision_curves, resample
from rsrepro.metrics.detections import UNREADABLE_ARRAYS, Detections, Labels
from rsrepro.metrics.error_kinds import lost_map50
from rsrepro.metrics.matching import Matching
from rsrepro.metrics.scores import SIZE_PRESETS, ScoredSubset, Scores, ScoringProtocol, size_metric
from rsrepro.metrics.scoring import RULES, compare, further_score, score_source_images, summarise
from rsrepro.runs.folder import Analysis, RunFolder, Supplement, supplement_name
from rsrepro.runs.old_formats import give_stored_scores
from rsrepro.runs.pretraining import seen_images
from rsrepro.splits.scenes import class_scenes, objects_by_scene
from rsrepro.splits.split import Split, take_fraction
from rsrepro.splits.store import load_split
from rsrepro.studies.request import RunSpec
from rsrepro.workspace import Workspace

USUAL_METRICS = ("ap75", *(size_metric(*bounds) for bounds in SIZE_PRESETS["ai-tod"].values()))
"""The supplement's scores that are stored as a run ends."""


def store_scores(
    folder: RunFolder, split: Split, detections: Mapping[ScoringProtocol, Mapping[ScoredSubset, Detections]]
) -> dict[str, Any]:
    """Store a run's detections and their analyses, and score them.

    Args:
        folder: The run's folder. The caller holds its lock.
        split: The split that it was trained on, after any `fraction` was taken.
        detections: By protocol, and then by subset: val and any test subset. It is empty for a diverged run.

    Returns:
        The fields of `Result` that hold scores.
    """
    num_classes = len(split.info.classes)
    scores: dict[ScoredSubset, dict[ScoringProtocol, Scores]] = defaultdict(dict)
    whole: dict[ScoredSubset, dict[ScoringProtocol, Scores]] = defaultdict(dict)
    for protocol, by_subset in detections.items():
        for subset, found in by_subset.items():
            samples = split.subsets[subset]
            found.save(folder.detections(protocol, subset))
            comparison = compare(found, Labels.of(samples), RULES[protocol])
            scores[subset][protocol] = summarise(comparison, num_classes, protocol)
            folder.save_analysis(protocol, subset, _analyse(comparison, split, protocol, subset))
            supplement = Supplement(
                scores={metric: further_score(comparison, protocol, metric) for metric in USUAL_METRICS},
                class_scenes=class_scenes(objects_by_scene(split, subset)),
            )
            folder.write(supplement_name(protocol, subset), supplement)
            if on_sources := score_source_images(found, samples, num_classes, protocol):
                whole[subset][protocol] = on_sources
    return {"scores": scores["val"], "test_scores": scores["test"], "whole_scene_scores": dict(whole)}


class Analyses:
    """A reader of finished runs' analyses. Keep one for many runs, since it reads each split once."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._splits: dict[tuple[str, float], Split | None] = {}
        self._draws: dict[tuple[Split, ScoredSubset], str] = {}
        self._scenes: dict[tuple[Split, ScoredSubset], tuple[float, ...]] = {}
        self._seen: dict[tuple[Split, ScoredSubset, str], int | None] = {}

    def of(
        self, folder: RunFolder, spec: RunSpec, protocol: ScoringProtocol, subset: ScoredSubset = "val"
    ) -> Analysis | None:
        """Return a run's stored analysis. If it is missing or has other draws than the split's, compute and store it.

        That needs the labels and the run's detections. Without them the result is None, or an analysis with other
        draws, so compare `Analysis.draws` before pairing two runs.
        """
        stored, split = folder.analysis(protocol, subset), self._split(spec)
        if split is None or subset not in split.subsets:
            return stored
        if (split, subset) not in self._draws:
            self._draws[split, subset] = draws_id(split.scene_numbers(subset))
        if stored and stored.draws == self._draws[split, subset]:
            return stored
        if (comparison := _stored_matching(folder, split, protocol, subset)) is None:
            return stored
        analysis = _analyse(comparison, split, protocol, subset)
        with suppress(OSError):  # A workspace that cannot be written to still gets its report.
            folder.save_analysis(protocol, subset, analysis)
        return analysis

    def completed(
        self,
        supplement: Supplement,
        folder: RunFolder,
        spec: RunSpec,
        protocol: ScoringProtocol,
        subset: ScoredSubset,
        metrics: Sequence[str],
    ) -> Supplement:
        """Add `metrics` and any missing counts to a supplement. What needs absent labels or detections is left out."""
        split = self._split(spec)
        if split is None or subset not in split.subsets:
            return supplement
        if (split, subset) not in self._scenes:
            self._scenes[split, subset] = tuple(class_scenes(objects_by_scene(split, subset)))
        seen, scores = supplement.seen_images, dict(supplement.scores)
        if seen is None and (weights := spec.model.weights):
            if (key := (split, subset, weights.sha256)) not in self._seen:
                self._seen[key] = seen_images(self._workspace, weights, split, subset)
            seen = self._seen[key]
        if metrics and (matching := _stored_matching(folder, split, protocol, subset)):
            scores |= {metric: further_score(matching, protocol, metric) for metric in metrics}
        return Supplement(scores=scores, class_scenes=self._scenes[split, subset], seen_images=seen)

    def detections_match(
        self, folder: RunFolder, spec: RunSpec, protocol: ScoringProtocol, subset: ScoredSubset = "val"
    ) -> bool | None:
        """Say whether the stored detections are those that were scored. Without the labels, return None."""
        split = self._split(spec)
        return None if split is None else stored_detections(folder, split, protocol, subset) is not None

    def _split(self, spec: RunSpec) -> Split | None:
        key = spec.split_id, spec.recipe.fraction
        if key not in self._splits:
            try:
                self._splits[key] = take_fraction(load_split(self._workspace, spec.split_id), spec.recipe.fraction)
            except UserError:  # As in a results-only workspace.
                self._splits[key] = None
        return self._splits[key]


def stored_detections(
    folder: RunFolder, split: Split, protocol: ScoringProtocol, subset: ScoredSubset
) -> Detections | None:
    """Read a run's stored detections, unless they are missing, damaged, or not those that its result was scored on."""
    path, result = folder.detections(protocol, subset), folder.result()
    if result is None or (scores := result.scores_on(subset).get(protocol)) is None:
        return None
    try:
        detections = Detections.load(path)
    except UNREADABLE_ARRAYS:
        return None
    if result.files:
        return detections if result.lists(path) else None
    return detections if give_stored_scores(detections, split.subsets[subset], scores, protocol) else None


def _stored_matching(
    folder: RunFolder, split: Split, protocol: ScoringProtocol, subset: ScoredSubset
) -> Matching | None:
    detections = stored_detections(folder, split, protocol, subset)
    return None if detections is None else compare(detections, Labels.of(split.subsets[subset]), RULES[protocol])


def _analyse(comparison: Matching, split: Split, protocol: ScoringProtocol, subset: ScoredSubset) -> Analysis:
    scene_numbers = split.scene_numbers(subset)
    replicates = resample(comparison, scene_numbers, protocol)
    curves = precision_curves(comparison, len(split.info.classes), protocol)
    objects = comparison.objects
    class_scene_pairs = np.unique([objects.class_ids, scene_numbers[objects.image_index]], axis=1)
    return Analysis(
        draws=draws_id(scene_numbers),
        scenes=int(scene_numbers.max()) + 1,
        map50=replicates.map50.round(7).tolist(),
        map50_95=replicates.map50_95.round(7).tolist(),
        lost_map50=lost_map50(comparison, RULES[protocol].ap),
        precision=tuple(None if np.isnan(curve[0]) else curve.round(4).tolist() for curve in curves),
        class_scenes=np.bincount(class_scene_pairs[0], minlength=len(curves)).tolist(),
    )
