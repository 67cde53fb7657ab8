"""Import Ultralytics for all other modules: check its release, and keep it offline and off the user's settings."""

import atexit
import base64
import csv
import hashlib
import os
import shutil
import tempfile
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image

from rsrepro.errors import UserError

ULTRALYTICS_VERSION = "8.4.190"
_DISTRIBUTION = "ultralytics-opencv-headless"


def check_release() -> None:
    """Compare the code that `import ultralytics` finds with the hashes that the pinned release was installed with.

    A fork in the working folder or on PYTHONPATH hides that release, and pip lets another package overwrite it.
    """
    advice = "Install rsrepro in a virtual environment of its own."
    installed = next((each for each in distributions(name=_DISTRIBUTION) if each.version == ULTRALYTICS_VERSION), None)
    spec = find_spec("ultralytics")
    if not (installed and (record := installed.read_text("RECORD")) and spec and spec.origin):
        raise UserError(f"{_DISTRIBUTION} {ULTRALYTICS_VERSION} is not installed, and no other will do. {advice}")
    folder = Path(spec.origin).parent
    for name, recorded, _ in csv.reader(record.splitlines()):
        if not (name.startswith("ultralytics/") and name.endswith((".py", ".yaml"))):
            continue
        content = file.read_bytes() if (file := folder.parent / name).is_file() else b"missing"
        algorithm, _, expected = recorded.partition("=")
        if base64.urlsafe_b64encode(hashlib.new(algorithm, content).digest()).decode().rstrip("=") != expected:
            if folder.resolve() != Path(str(installed.locate_file("ultralytics"))).resolve():
                advice = (
                    "Run rsrepro from another folder, without that one on PYTHONPATH, and name that fork with --fork."
                )
            raise UserError(
                f"The Ultralytics in {folder} is not the unmodified release {ULTRALYTICS_VERSION}: {name} differs, so "
                f"its models would not be the stock ones. {advice}"
            )


check_release()
_settings_dir = tempfile.mkdtemp(prefix="rsrepro-ultralytics-")
atexit.register(shutil.rmtree, _settings_dir, ignore_errors=True)
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=_settings_dir)
_pillow_open = Image.open

from ultralytics import cfg  # noqa: E402
from ultralytics.data import augment  # noqa: E402
from ultralytics.nn import modules, tasks  # noqa: E402
from ultralytics.utils import instance, loss, metrics, ops, tal, torch_utils  # noqa: E402

Image.open = _pillow_open  # Ultralytics' replacement asks for a HEIF plug-in whenever a file is no image.

__all__ = ["augment", "cfg", "instance", "loss", "metrics", "modules", "ops", "tal", "tasks", "torch_utils"]


def inherits(kind: Any, *names: str) -> bool:
    """Tell whether a class is or extends one of these. Names are compared, so that a fork's copy counts too."""
    return any(parent.__name__ in names for parent in getattr(kind, "__mro__", ()))


@cache
def detr_loss_class() -> type:
    """Return RT-DETR's loss for one batch. It lists each layer's matched predicted and true boxes in `matches`."""
    from ultralytics.models.utils.loss import RTDETRDetectionLoss  # This loads every kind of model, which is slow.

    class DetrLoss(RTDETRDetectionLoss):
        def __init__(self, num_classes: int) -> None:
            super().__init__(nc=num_classes, use_vfl=True)
            self.matches: list[tuple[Any, Any]] = []

        def _get_loss_bbox(self, pred_bboxes: Any, gt_bboxes: Any, postfix: str = "") -> dict[str, Any]:
            self.matches += [(pred_bboxes, gt_bboxes)] if len(gt_bboxes) else []
            return super()._get_loss_bbox(pred_bboxes, gt_bboxes, postfix)

    return DetrLoss
