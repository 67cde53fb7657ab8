"""Score a finished run, or anybody's detections, on a split."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rsrepro.catalog.fork import fork_package
from rsrepro.catalog.spec import Weights
from rsrepro.datasets.images import read_image
from rsrepro.errors import UserError
from rsrepro.evaluation.results_file import read_coco_results
from rsrepro.files import file_sha256
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.metrics.scores import Accuracy, ScoredSubset, Scores, ScoringProtocol
from rsrepro.metrics.scoring import score, score_source_images
from rsrepro.runs.analysis import stored_detections
from rsrepro.runs.find import describe_run, run_classes
from rsrepro.runs.folder import RunFolder
from rsrepro.runs.pretraining import seen_images
from rsrepro.splits.info import SplitInfo, split_info
from rsrepro.splits.overlap import shared_ground
from rsrepro.splits.split import Split, take_fraction
from rsrepro.splits.store import load_split, verify_content
from rsrepro.studies.recipe import Recipe, changed
from rsrepro.studies.request import RunSpec
from rsrepro.utils import MAX_DETECTIONS, OnProgress, silent
from rsrepro.workspace import Workspace

if TYPE_CHECKING:
    from rsrepro.models.detector import Detector


@dataclass(frozen=True)
class Evaluation:
    """The result of `rsrepro eval`."""

    source: str  # The run or the file, in words.
    split: SplitInfo
    subset: ScoredSubset
    protocol: ScoringProtocol
    scores: Scores  # Classes are in the split's order.
    whole_scene_scores: Scores | None  # For a tiled split: the scores on its source images.
    notes: tuple[str, ...]  # What a reader of these scores should know.

    def as_json(self) -> dict[str, Any]:
        """Return the scores as fractions, with each class under its name. A class without objects has None."""

        def fields(scores: Scores) -> dict[str, Any]:
            rows = zip(self.split.classes, scores.per_class, strict=True)
            per_class = {name: row and row.model_dump() for name, row in rows}
            return scores.model_dump(include=set(Accuracy.model_fields)) | {"per_class": per_class}

        whole = self.whole_scene_scores
        return fields(self.scores) | ({"whole_scenes": fields(whole)} if whole else {})


def evaluate_file(
    workspace: Workspace, path: Path, info: SplitInfo, subset: ScoredSubset, protocol: ScoringProtocol
) -> Evaluation:
    """Score a file in COCO's results format. Every detection in it counts, and its boxes are not clipped."""
    split = _load(workspace, info, subset)
    detections, notes = read_coco_results(path, split, subset)
    per_image = np.bincount(detections.image_index, minlength=len(split.subsets[subset]))
    if empty := int((per_image == 0).sum()):
        notes.append(f"The file has no detection for {empty:,} of the {len(per_image):,} images. They are scored too.")
    if per_image.max() > MAX_DETECTIONS:
        notes.append(
            f"One image has {per_image.max():,} detections, and all are scored. "
            "A run here keeps only the `max_det` of its recipe."
        )
    if info.overlap and (shared := getattr(info.overlap, f"{subset}_images")):
        notes.append(f"{shared:,} of these images overlap an image in another subset of the split.")
    return _evaluation(str(path), detections, split, subset, protocol, notes)


def evaluate_checkpoint(
    workspace: Workspace,
    path: Path,
    info: SplitInfo,
    subset: ScoredSubset,
    protocol: ScoringProtocol,
    device: str | None = None,
    fork: Path | None = None,
    on_progress: OnProgress = silent,
) -> Evaluation:
    """Score a .pt file of Ultralytics', at the image size that it was trained at. Nothing that it names is run."""
    from rsrepro.evaluation.checkpoint import Checkpoint
    from rsrepro.evaluation.layout import is_end_to_end

    split = _load(workspace, info, subset)
    checkpoint = Checkpoint(path)
    class_ids = class_ids_in(info, respelt(checkpoint.classes, info), checkpoint.oriented, "checkpoint")
    detector, recipe = checkpoint.build(fork and fork_package(fork))[1], checkpoint.recipe
    verify_content(workspace, split, on_progress)
    detections = detect_subset(detector, recipe, split, subset, device, on_progress)
    notes = list(_crowding_notes(recipe, split, subset))
    weights = Weights(sha256=file_sha256(path), file_name=path.name, path=path)
    if (seen := seen_images(workspace, weights, split, subset, on_progress)) is None:
        notes.append("Its training images were not found, so it is not known whether these were among them.")
    elif seen:
        notes.append(_leak_note(seen, len(split.subsets[subset])))
    if is_end_to_end(detector) and not checkpoint.stretches_images:
        notes.append("It is scored with its branch that needs no NMS, as Ultralytics does with nms=False.")
    detections = replace(detections, class_ids=class_ids[detections.class_ids])
    return _evaluation(f"{path}, at {recipe.imgsz} px", detections, split, subset, protocol, notes)


def evaluate_run(
    workspace: Workspace,
    spec: RunSpec,
    info: SplitInfo,
    subset: ScoredSubset,
    protocol: ScoringProtocol,
    device: str | None = None,
    on_progress: OnProgress = silent,
) -> Evaluation:
    """Score a finished run on a whole subset of any split that has its classes, in any order.

    On its own split, a run's stored detections are scored. So it needs no weights there, and gets its stored scores.
    """
    trained_on = split_info(workspace, spec.split_id)
    class_ids = class_ids_in(info, run_classes(workspace, spec), trained_on.oriented, "run")
    split = _load(workspace, info, subset)
    detections = None
    if info.id == spec.split_id and spec.recipe.fraction == 1:
        detections = stored_detections(RunFolder.of(workspace, spec.id), split, protocol, subset)
    if detections is None:
        from rsrepro.evaluation.predict import load_run

        verify_content(workspace, split, on_progress)
        detections = detect_subset(load_run(workspace, spec, protocol), spec.recipe, split, subset, device, on_progress)
        detections = replace(detections, class_ids=class_ids[detections.class_ids])
    notes = [
        *_leak_notes(workspace, spec, split, subset, protocol, on_progress),
        *_limit_notes(spec, trained_on, split, subset),
    ]
    return _evaluation(f"Run {describe_run(workspace, spec)}", detections, split, subset, protocol, notes)


def detect_subset(
    detector: "Detector",
    recipe: Recipe,
    split: Split,
    subset: ScoredSubset,
    device_name: str | None,
    on_progress: OnProgress,
) -> Detections:
    """Detect as the run did in validation. Torch is imported here, since stored detections and files need none."""
    import torch

    from rsrepro.launch.gpus import working_gpu
    from rsrepro.models.detector import place
    from rsrepro.models.inference import detect_images, stretches
    from rsrepro.training.validation import detect_samples

    gpu = working_gpu(device_name)
    device = torch.device(gpu.device if gpu else "cpu")
    recipe = recipe if gpu and gpu.has_half_precision else changed(recipe, {"amp": False})
    samples, pixels = split.subsets[subset], split.info.pixels
    if not stretches(detector):
        return detect_samples(detector, split.root, samples, recipe, pixels, device, on_progress)
    detector, rows = place(detector, device).eval(), []
    for start in range(0, len(samples), recipe.batch):
        images = [read_image(split.root / sample.path, pixels) for sample in samples[start : start + recipe.batch]]
        rows += detect_images(detector, images, recipe.imgsz)
        on_progress("Detecting", len(rows), len(samples))
    return Detections.from_rows(rows)


def _load(workspace: Workspace, info: SplitInfo, subset: ScoredSubset) -> Split:
    if subset == "test" and not info.test_images:
        raise UserError(
            f"The split {info.name} has no test subset. Use --subset val, or make a split with --ratio 8:1:1."
        )
    return replace(load_split(workspace, info.id), info=info)  # The same content may have several names.


def _evaluation(
    source: str,
    detections: Detections,
    split: Split,
    subset: ScoredSubset,
    protocol: ScoringProtocol,
    notes: Sequence[str],
) -> Evaluation:
    samples, num_classes = split.subsets[subset], len(split.info.classes)
    scores = score(detections, Labels.of(samples), num_classes, protocol)
    if not any(scores.per_class):
        raise UserError(f"The {subset} subset of {split.info.name} has no object that `{protocol}` scores.")
    whole = score_source_images(detections, samples, num_classes, protocol)
    return Evaluation(source, split.info, subset, protocol, scores, whole, tuple(notes))


def class_ids_in(scored_on: SplitInfo, classes: Sequence[str], oriented: bool, source: str) -> np.ndarray:
    """Map the class ids of a run or a checkpoint to the scored split's, or say why it cannot be scored there."""
    if oriented != scored_on.oriented:
        kind, option = ("oriented", "with") if oriented else ("horizontal", "without")
        raise UserError(
            f"The {source} detects {kind} boxes, and the split {scored_on.name} has the other kind. "
            f"Make the split {option} --oriented."
        )
    if sorted(classes) != sorted(scored_on.classes):
        pairs = {f"the {source}": (classes, scored_on.classes), scored_on.name: (scored_on.classes, classes)}
        only = {side: [name for name in a if name not in b] for side, (a, b) in pairs.items()}
        differences = " ".join(
            f"Only {side} has {', '.join(map(repr, names))}." for side, names in only.items() if names
        )
        raise UserError(f"The {source} and the split must have the same classes, in any order. {differences}")
    return np.array([scored_on.classes.index(name) for name in classes])


def respelt(classes: Sequence[str], info: SplitInfo) -> list[str]:
    """Give a checkpoint's classes the split's spelling. A data.yaml may write "storage tank" as storage_tank."""
    spellings = {re.sub(r"[\W_]", "", name.lower()): name for name in info.classes}
    return [x if x in info.classes else spellings.get(re.sub(r"[\W_]", "", x.lower()), x) for x in classes]


def _leak_note(seen: int, images: int) -> str:
    return (
        f"{seen:,} of these {images:,} images were trained on, or overlap one that was. "
        "The scores are higher than they would be on new images."
    )


def _leak_notes(
    workspace: Workspace,
    spec: RunSpec,
    split: Split,
    subset: ScoredSubset,
    protocol: ScoringProtocol,
    on_progress: OnProgress,
) -> Iterator[str]:
    """Say how many of the scored images had a part in making the checkpoint."""
    if (weights := spec.model.weights) and (seen := seen_images(workspace, weights, split, subset, on_progress)):
        yield (
            f"The run started from weights that were trained on {seen:,} of these {len(split.subsets[subset]):,} "
            "images, or on images that overlap them. The scores are higher than they would be on new images."
        )
    if imported := spec.model.imported:
        if imported.seen_images is None or (split.info.id, subset) != (spec.split_id, "test" if split.test else "val"):
            yield "The run was trained elsewhere, and it is not known whether on these images."
            return
        if imported.seen_images:
            yield _leak_note(imported.seen_images, len(split.subsets[subset]))
            return
    trained = None
    with suppress(UserError):
        trained = load_split(workspace, spec.split_id)
    if trained is None:
        yield "This workspace lacks the run's own split, so it is not known whether these images were trained on."
        return
    samples, fraction = split.subsets[subset], spec.recipe.fraction
    is_shared, is_complete = shared_ground(
        workspace, split, subset, trained, spec.recipe.train_fraction or fraction, on_progress
    )
    if shared := int(is_shared.sum()):
        yield _leak_note(shared, len(samples))
    if not is_complete:
        yield (
            "Images of the run's own split are gone or have changed, so only bytes and names were compared. "
            "Overlapping and edited copies of training images may be among these images, uncounted."
        )
    validated = {sample.sha256 for sample in take_fraction(trained, fraction).val}
    if protocol == "paper" and (choosing := sum(sample.sha256 in validated for sample in samples)):
        yield f"{choosing:,} of these {len(samples):,} images chose the checkpoint, since `paper` takes the best epoch."


def _crowding_notes(recipe: Recipe, split: Split, subset: ScoredSubset) -> Iterator[str]:
    if crowded := sum(len(sample.class_ids) > recipe.max_det for sample in split.subsets[subset]):
        yield (
            f"{crowded:,} of these images cannot reach full recall: they have more objects than the "
            f"{recipe.max_det:,} detections that the run keeps (max_det)."
        )


def _limit_notes(spec: RunSpec, trained_on: SplitInfo, split: Split, subset: ScoredSubset) -> Iterator[str]:
    yield from _crowding_notes(spec.recipe, split, subset)
    if split.info.id == spec.split_id and spec.recipe.fraction < 1:
        yield f"The run's own scores are on {spec.recipe.fraction:g} of these images (fraction). These are on all."
    if trained_on.pixels and split.info.pixels and trained_on.pixels != split.info.pixels:
        yield (
            f"The images are read with this split's bands and scale ({split.info.pixels}), "
            f"and the run was trained with others ({trained_on.pixels})."
        )
