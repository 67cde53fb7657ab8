"""Look before training for what would make a comparison unfair. `reports/fairness.py` judges finished runs."""

from collections.abc import Iterator, Sequence

from rsrepro.errors import UserError
from rsrepro.metrics.scores import ScoredSubset
from rsrepro.runs.pretraining import names_classes, remember_training_images, seen_images
from rsrepro.splits.info import SUBSET_WORDS
from rsrepro.splits.split import take_fraction
from rsrepro.splits.store import load_split
from rsrepro.studies.request import Request, RunSpec
from rsrepro.utils import OnProgress, listed, silent
from rsrepro.workspace import Workspace


def check_fairness(
    workspace: Workspace, request: Request, specs: Sequence[RunSpec], on_progress: OnProgress = silent
) -> list[str]:
    """Refuse runs that could only mislead, and return warnings for the others. `specs` are those to be trained."""
    if any(spec.model.control and spec.model.weights for spec in specs):
        raise UserError(
            "`control` cannot be used with `weights`. The control has other widths than the pretrained network, so it "
            "would start at random, and any module would seem to beat it. Leave out one of the two."
        )
    if not (pretrained := [spec for spec in specs if spec.model.weights]):
        return []
    warnings = list(_leak_warnings(workspace, request, pretrained, on_progress))
    if at_random := dict.fromkeys(spec.model.label for spec in specs if not spec.model.weights):
        warnings.append(
            f"{listed(at_random)} will start at random, and other rows from the pretrained weights, so their scores "
            "do not show which network is better."
        )
    return list(dict.fromkeys(warnings))


def _leak_warnings(
    workspace: Workspace, request: Request, specs: Sequence[RunSpec], on_progress: OnProgress
) -> Iterator[str]:
    for spec in {(spec.split_id, spec.recipe.fraction): spec for spec in specs}.values():
        weights, info = spec.model.weights, request.split_of(spec)
        assert weights
        remember_training_images(workspace, weights)
        split = take_fraction(load_split(workspace, spec.split_id), spec.recipe.fraction)
        subset: ScoredSubset = "test" if split.test else "val"
        seen = seen_images(workspace, weights, split, subset, on_progress)
        if seen:
            scored = f"{len(split.subsets[subset]):,} {SUBSET_WORDS[subset]} images"
            yield (
                f"The weights {weights.file_name} were trained on {seen:,} of the {scored} of {info.name}"
                f"{'' if info.fold is None else f', fold {info.fold}'}, or on images that overlap them. The scores "
                "will be too high, and no row will get an answer. Use other weights, or the split that they come from."
            )
        elif seen is None and names_classes(workspace, weights, info.classes):
            yield (
                f"The weights {weights.file_name} know the classes of {info.name}, and their training images were not "
                "found. If some of those are scored here, the scores will be too high, and the report cannot tell."
            )
