"""Turn a detector into an ONNX file with Ultralytics' layout and metadata, and check it in onnxruntime."""

import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsrepro.errors import UserError
from rsrepro.evaluation.layout import Errors, InStockLayout, check_export, is_end_to_end
from rsrepro.models._ultralytics import ULTRALYTICS_VERSION
from rsrepro.models.detector import Detector
from rsrepro.models.fuse import fused
from rsrepro.models.inference import STRIDE

OPSET = 18  # As Ultralytics chooses. With a later one, onnxruntime runs some operations of a GPU model on the CPU.


def onnx_file(detector: Detector, classes: Sequence[str], run: str, image: Tensor) -> tuple[bytes, Errors]:
    """Return the file's content, and how far it is from the detector on a (1, 3, imgsz, imgsz) image."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("ONNX export needs three more packages: pip install onnx onnxruntime onnxscript")
    import onnxruntime

    imgsz = image.shape[2]
    metadata = {
        "description": f"Run {run} of rsrepro",
        "version": ULTRALYTICS_VERSION,
        "stride": STRIDE,  # A network with a larger one pads its input itself.
        "task": "obb" if detector.oriented else "detect",
        "head": "OBB" if detector.oriented else "Detect",  # Also for RT-DETR, whose own predictor stretches images.
        "batch": 1,
        "imgsz": [imgsz, imgsz],
        "names": dict(enumerate(classes)),
        "args": {"batch": 1, "dynamic": False, "opset": OPSET},
        "channels": 3,
        "end2end": is_end_to_end(detector),
        "classes": json.dumps(classes),
        "run": json.dumps(run),
    }
    content = _serialised(InStockLayout(fused(detector)).eval(), blotches(imgsz, seed=0), metadata)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    errors = check_export(
        lambda x: session.run(None, {"images": x.contiguous().numpy()})[0], detector, image, "the ONNX graph"
    )
    return content, errors


def _serialised(network: nn.Module, image: Tensor, metadata: Mapping[str, object]) -> bytes:
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # The comparison with PyTorch is the judge.
            program = torch.onnx.export(
                network,
                (image,),
                input_names=["images"],
                output_names=["output0"],
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"PyTorch cannot turn this network into ONNX: {cause}") from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")  # Stack traces, with the user's paths in them.
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=str(value))
    return model.SerializeToString()


def blotches(imgsz: int, seed: int) -> Tensor:
    """Make smooth blotches, which excite a trained network more like a real image than white noise does."""
    coarse = torch.rand(1, 3, imgsz // 8, imgsz // 8, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(coarse, scale_factor=8, mode="bilinear")
