"""Write a detector as an ONNX file, but only if onnxruntime agrees with PyTorch."""

import json
import logging
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsrepro.datasets.geometry import geometry_of
from rsrepro.errors import UserError
from rsrepro.evaluation.formats import Outputs
from rsrepro.evaluation.predict import load_run
from rsrepro.metrics.scores import ScoringProtocol
from rsrepro.models.detector import DenseDetector, Detector
from rsrepro.models.fuse import fused
from rsrepro.runs.find import describe_run
from rsrepro.splits.info import split_info
from rsrepro.studies.request import RunSpec
from rsrepro.workspace import Workspace

BOX_TOLERANCE_PX = 0.5  # Rounding alone moves a barely trained network's boxes by up to 0.1 px.
SCORE_TOLERANCE = 1e-3


class OnnxExport(NamedTuple):
    """What `rsrepro export --onnx` wrote."""

    path: Path
    run: RunSpec
    box_error_px: float  # The largest differences between onnxruntime and PyTorch.
    score_error: float
    description: str  # The run in words.


class _Decoded(nn.Module):
    def __init__(self, detector: DenseDetector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.detector.decode(self.detector(images), (images.shape[2], images.shape[3]))


def export_run(workspace: Workspace, spec: RunSpec, protocol: ScoringProtocol, path: Path | None) -> OnnxExport:
    """Export a finished run to a file, or into a folder, which by default is the workspace's exports/."""
    if path is None or path.is_dir():
        path = (path or workspace.exports) / f"{spec.model.name}-{spec.id}-{protocol}.onnx"
    description = describe_run(workspace, spec)
    metadata = {"run": description, "classes": split_info(workspace, spec.split_id).classes}
    errors = write_onnx(load_run(workspace, spec, protocol), spec.recipe.imgsz, path, metadata, Outputs(workspace))
    return OnnxExport(path, spec, *errors, description)


def write_onnx(
    detector: Detector, imgsz: int, path: Path, metadata: Mapping[str, object], outputs: Outputs
) -> tuple[float, float]:
    """Export a detector, check the graph against PyTorch, and write it.

    The graph takes `images`, (1, 3, imgsz, imgsz) RGB in [0, 1]. It gives `scores`, (1, n, classes), and `boxes`,
    (1, n, 4) as xyxy or, if the detector is oriented, (1, n, 5) as cx, cy, w, h and radians.

    Args:
        metadata: Values to store in the file as JSON.
        outputs: The writer, which refuses to replace a file of the user's.

    Returns:
        The largest differences from PyTorch, in a box's pixels and in a score.
    """
    outputs.check([path])
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("ONNX export needs three more packages: pip install onnx onnxruntime onnxscript")
    if not isinstance(detector, DenseDetector):
        raise UserError("A two-stage detector cannot be exported: its boxes are not a fixed set.")
    import onnxruntime

    content = _serialised(_Decoded(fused(detector)).eval(), _test_image(imgsz, seed=0), metadata)
    # Another image than the traced one, through the unfused network, so that no step of the export goes unchecked.
    image = _test_image(imgsz, seed=1)
    with torch.no_grad():
        boxes, scores = (each[0].numpy() for each in _Decoded(detector).eval()(image))
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (got_boxes,), (got_scores,) = session.run(None, {"images": image.numpy()})
    corners = geometry_of(boxes).corners  # They turn an error in the angle into pixels.
    box_error_px = float(np.abs(corners(got_boxes) - corners(boxes)).max())
    score_error = float(np.abs(got_scores - scores).max())
    if not (box_error_px <= BOX_TOLERANCE_PX and score_error <= SCORE_TOLERANCE):
        raise UserError(
            f"Nothing was written: the ONNX graph differs from PyTorch by up to {box_error_px:.3g} px in boxes "
            f"and {score_error:.3g} in scores. A block that draws random numbers in evaluation mode does that."
        )
    outputs.write(path, content)
    return box_error_px, score_error


def _serialised(network: nn.Module, image: Tensor, metadata: Mapping[str, object]) -> bytes:
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # The comparison with PyTorch is the judge.
            program = torch.onnx.export(
                network, (image,), input_names=["images"], output_names=["boxes", "scores"], dynamo=True, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"PyTorch cannot turn this network into ONNX: {cause}") from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")  # Stack traces, with the user's paths in them.
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    return model.SerializeToString()


def _test_image(imgsz: int, seed: int) -> Tensor:
    """Make smooth blotches, which excite a trained network more like a real image than white noise does."""
    coarse = torch.rand(1, 3, imgsz // 8, imgsz // 8, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(coarse, scale_factor=8, mode="bilinear")
