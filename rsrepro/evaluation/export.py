"""Export a finished run for deployment, as ONNX or as a checkpoint of Ultralytics'."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rsrepro.errors import UserError
from rsrepro.evaluation.formats import Outputs
from rsrepro.evaluation.layout import is_end_to_end
from rsrepro.evaluation.onnx_export import blotches, onnx_file
from rsrepro.evaluation.predict import load_run
from rsrepro.evaluation.pt_export import pt_file
from rsrepro.metrics.scores import ScoringProtocol
from rsrepro.models.detector import Detector
from rsrepro.models.inference import LetterboxParams, letterbox, network_input, resize, stretches
from rsrepro.runs.find import describe_run, run_classes
from rsrepro.splits.info import SplitInfo, split_info
from rsrepro.studies.request import RunSpec
from rsrepro.training.examples import ExampleImages
from rsrepro.utils import MAX_DETECTIONS
from rsrepro.workspace import Workspace

ExportFormat = Literal["onnx", "pt"]


class Export(NamedTuple):
    """What `rsrepro export --onnx` or `--pt` wrote."""

    path: Path
    run: RunSpec
    box_error_px: float  # The largest differences between the file and the trained detector.
    score_error: float
    description: str  # The run in words.
    notes: tuple[str, ...]  # Where Ultralytics' predictor will not do what `predict` does.


def export_run(
    workspace: Workspace, spec: RunSpec, protocol: ScoringProtocol, kind: ExportFormat, path: Path | None
) -> Export:
    """Export a finished run to a file, or into a folder, which by default is the workspace's exports/."""
    if path is None or path.is_dir():
        path = (path or workspace.exports) / f"{spec.model.name}-{spec.id}-{protocol}.{kind}"
    elif path.suffix.lower() != f".{kind}" and (kind == "pt" or path.suffix.lower() == ".pt"):
        raise UserError(f"Ultralytics knows a model's format by its name, so call the file {path.stem}.{kind}.")
    outputs, info = Outputs(workspace), split_info(workspace, spec.split_id)
    outputs.check([path])
    detector, description = load_run(workspace, spec, protocol), describe_run(workspace, spec)
    image, classes = _test_image(workspace, spec), run_classes(workspace, spec)
    if kind == "onnx" and stretches(detector):
        raise UserError("This RT-DETR takes stretched images. Export it with --pt, and let Ultralytics convert that.")
    if kind == "onnx":
        content, errors = onnx_file(detector, classes, description, image)
    else:
        content, errors = pt_file(detector, spec.model, classes, description, image)
    outputs.write(path, content)
    return Export(path, spec, *errors, description, tuple(_notes(detector, info, kind)))


def _test_image(workspace: Workspace, spec: RunSpec) -> Tensor:
    """Return a validation image as a square input, or a made-up one where the dataset is gone."""
    imgsz = spec.recipe.imgsz
    with suppress(UserError):
        image = next(iter(ExampleImages(workspace, spec).shown.values()))
        params = LetterboxParams.centred(image.shape[:2], imgsz, (imgsz, imgsz))
        return network_input(letterbox([resize(image, imgsz)], [params], (imgsz, imgsz)), torch.device("cpu"))
    return blotches(imgsz, seed=1)


def _notes(detector: Detector, info: SplitInfo, kind: ExportFormat) -> Iterator[str]:
    if info.pixels and info.pixels.bands:
        yield "The model takes the bands {}, {} and {} as red, green and blue.".format(*info.pixels.bands)
    if info.pixels and info.pixels.white:
        yield f"The model takes 8-bit images. Scale yours so that {info.pixels.white:g} becomes white."
    if detector.max_det != MAX_DETECTIONS:
        yield f"The run keeps {detector.max_det:,} detections in an image. Give Ultralytics max_det={detector.max_det}."
    if stretches(detector):
        return
    if kind == "pt" and "DETR" in type(detector.numbered_layers()[-1].module).__name__.upper():
        yield "Ultralytics stretches RT-DETR's images to a square, and this run padded them. The ONNX file pads."
    elif kind == "pt" and is_end_to_end(detector) and hasattr(detector, "fork"):
        yield "The run was scored with the branch that needs no NMS. Late releases of 8.4 take it only with nms=False."
    elif kind == "pt" and is_end_to_end(detector):
        yield "The file has only the branch that needs no NMS, which is the one that the run was scored with."
