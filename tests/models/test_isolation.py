"""A user's code is recorded whole, and reaches no other model."""

import sys

import cv2
import numpy as np
import pytest
import torch

from rsrepro.catalog import user_code
from rsrepro.catalog.names import resolve_model
from rsrepro.errors import UserError
from rsrepro.models._ultralytics import cfg, loss, modules
from rsrepro.models.isolation import PatchGuard, checked, load_user_code
from rsrepro.records import digest
from tests.models.networks import build, images, read_user_block

BLOCK = """import torch
from torch import nn
{top}
class Mine(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.body = {body}
        {init}
    def forward(self, x):
        {forward}
        return self.body(x)
"""
HELPER = "from torch import nn\ndef make(c):\n    return nn.Conv2d(c, c, {}, padding='same')\n"


@pytest.fixture
def block(tmp_path):
    def read(top="", body="nn.Identity()", init="", forward="", file="block.py"):
        path = write(tmp_path / file, BLOCK.format(top=top, body=body, init=init, forward=forward))
        return [read_user_block("mine", "insert_after", path, "Mine", layers=(9,), folder=tmp_path)]

    return read


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def identity(custom):
    return digest(custom[0].identity())


@pytest.mark.parametrize(
    ("file", "top", "helper", "others"),
    [
        ("block.py", "from helper import make", "helper.py", {}),
        ("block.py", "from .helper import make", "helper.py", {}),
        ("block.py", "import lib.deep.a\nmake = lib.deep.a.make", "lib/deep/a.py", {}),
        ("block.py", "from lib import *", "lib/a.py", {"lib/__init__.py": "from .a import make"}),
        ("block.py", "def make(c):\n    from lib import a\n    return a.make(c)", "lib/a.py", {}),
        ("nn/mine/block.py", "from ..conv import make", "nn/conv.py", {"nn/__init__.py": "import absent"}),
        ("nn/block.py", "from . import make", "nn/a.py", {"nn/__init__.py": "from .a import make"}),
        ("modules/block.py", "from modules.common import make", "modules/common.py", {}),
        ("block.py", "from on_path.a import make", "elsewhere/on_path/a.py", {}),
        (
            "block.py",
            "import fills\nfrom registry import ALL\nmake = ALL[0]",
            "a.py",
            {"registry.py": "ALL = []", "fills.py": "import a, registry\nregistry.ALL.append(a.make)"},
        ),
    ],
)
def test_a_helper_is_part_of_the_identity_and_is_run_as_recorded(
    tmp_path, monkeypatch, block, file, top, helper, others
):
    for name, text in {helper: HELPER.format(1), **others}.items():
        write(tmp_path / name, text)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    before = block(top, "make(channels)", file=file)
    write(tmp_path / helper, f'"""Reworded."""\n# A comment.\n{HELPER.format(1)}')
    assert identity(block(top, "make(channels)", file=file)) == identity(before)
    write(tmp_path / helper, HELPER.format(5))
    after = block(top, "make(channels)", file=file)
    assert identity(after) != identity(before)
    assert tmp_path.name not in after[0].model_dump_json()

    (tmp_path / helper).unlink()
    kernels = [build("mine", each).body.layers["9_after"].body.kernel_size for each in (before, after)]
    assert kernels == [(1, 1), (5, 5)]
    assert not {"helper", "lib", "on_path", "registry"} & sys.modules.keys()


def test_an_installed_package_counts_by_its_version(tmp_path, monkeypatch, block):
    found = []
    for version in ("1.0", "1.0", "1.1"):
        site = tmp_path / f"site{len(found)}"
        write(site / "layers/__init__.py", HELPER.format(1))
        write(site / f"my_layers-{version}.dist-info/METADATA", f"Name: my-layers\nVersion: {version}\n")
        write(site / f"my_layers-{version}.dist-info/RECORD", "layers/__init__.py,,\n")
        monkeypatch.syspath_prepend(site)
        found.append(block("from layers import make", "make(channels)"))
    assert (found[2][0].packages, found[2][0].helpers) == ({"layers": "1.1"}, {})
    assert identity(found[0]) == identity(found[1]) != identity(found[2])
    assert user_code.installed_version("yaml") == sys.modules["yaml"].__version__


def test_the_users_code_is_what_no_version_stands_for(block):
    (code,) = block()
    assert user_code.is_users(load_user_code(code, PatchGuard()).__module__) and user_code.is_users(__name__)
    others = ["torch.nn", "numpy.random", "rsrepro.models", "collections.abc", "yaml", "cv2", "PIL.Image", None]
    assert not [name for name in others if user_code.is_users(name)]


@pytest.mark.parametrize(
    "top",
    [
        "import sys\nsys.path.append({!r})\nfrom hidden import make\nsys.path.pop()",
        "import importlib, sys\nsys.path.append({!r})\nmake = importlib.import_module('hidden').make\nsys.path.pop()",
        "import importlib.util as u\ns = u.spec_from_file_location('hidden', {!r} + '/hidden.py')\n"
        "m = u.module_from_spec(s)\ns.loader.exec_module(m)\nmake = m.make",
    ],
)
def test_an_import_that_cannot_be_recorded_is_refused(tmp_path, block, top):
    write(tmp_path / "far" / "hidden.py", HELPER.format(1))
    for _ in range(2):
        with pytest.raises(UserError, match="cannot record"):
            build("mine", block(top.format(str(tmp_path / "far")), "make(channels)"))


def test_a_fault_in_a_helper_names_its_file_and_line(tmp_path, block):
    write(tmp_path / "lib" / "a.py", "def make(c):\n    return 1 / 0\n")
    with pytest.raises(UserError, match=r"ZeroDivisionError.*\(lib/a.py, line 2\)"):
        build("mine", block("from lib.a import make", "make(channels)"))


CONV = "from ultralytics.nn.modules import Conv, DWConv\n"
DEFAULTS = "from ultralytics.utils import DEFAULT_CFG_DICT\n"


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"top": f"{CONV}Conv.default_act = nn.ReLU()"}, r"Conv.default_act \(block.py, line 4\).*activation"),
        ({"top": CONV, "init": "Conv.default_act = nn.ReLU()"}, r"Conv.default_act \(block.py, line 9\)"),
        ({"top": CONV, "forward": "setattr(DWConv, 'forward', Conv.forward_fuse)"}, "DWConv.forward.*replace"),
        ({"top": f"{CONV}Conv.default_act.forward = torch.relu"}, "default_act.forward"),
        (
            {"top": "import ultralytics.utils.loss as L\nL.bbox_iou = min"},
            r"loss.bbox_iou \(block.py, line 4\).*box_loss",
        ),
        ({"top": "from ultralytics.utils import tal\ntal.TaskAlignedAssigner.forward = min"}, "slot: assigner"),
        ({"top": "import ultralytics.models.yolo.world.train as t\nt.WorldTrainer.x = 1"}, "WorldTrainer.x"),
        ({"top": "import torch.nn.functional as F\nF.silu = F.relu"}, "functional.silu"),
        ({"top": "nn.SiLU = nn.ReLU"}, "torch.nn.SiLU"),
        ({"top": "torch.Tensor.sigmoid = torch.tanh"}, "Tensor.sigmoid"),
        ({"top": "nn.SiLU.__init__.__defaults__ = (True,)"}, "SiLU.__init__"),
        ({"top": "nn.modules.module.register_module_forward_hook(lambda *_: None)"}, "hooks of every"),
        ({"top": "import cv2\ncv2.resize = min"}, r"cv2.resize \(block.py, line 4\)"),
        ({"top": "import numpy as np", "init": "np.clip = min"}, r"numpy.clip \(block.py, line 8\)"),
        ({"top": "import numpy as np\nnp.random.beta = min"}, "numpy.random.beta"),
        ({"top": f"{DEFAULTS}DEFAULT_CFG_DICT['iou'] = 0.5"}, r"DEFAULT_CFG_DICT.iou \(block.py, line 4\).*recipe"),
        ({"top": f"{DEFAULTS}DEFAULT_CFG_DICT.update(box=1)"}, "DEFAULT_CFG_DICT.box"),
        ({"top": "torch.set_default_dtype(torch.float64)"}, "default dtype"),
        ({"top": "torch.backends.cudnn.benchmark = True"}, r"cudnn.benchmark \(block.py, line 3\)"),
        ({"init": "torch.manual_seed(5)"}, r"the seed \(block.py, line 8\)"),
    ],
)
def test_a_patch_is_refused_and_undone(block, parts, message):
    def shared():
        return (
            loss.bbox_iou,
            torch.backends.cudnn.benchmark,
            cv2.resize,
            np.clip,
            np.random.beta,
            {**cfg.DEFAULT_CFG_DICT},
        )

    before, shared_before = build("yolov8n")(images()), shared()
    with pytest.raises(UserError, match=message):
        build("mine", block(**parts))
    torch.testing.assert_close(build("yolov8n")(images()), before, rtol=0, atol=0)
    assert shared() == shared_before and not torch.backends.cudnn.benchmark


def test_a_patch_that_only_training_makes_is_found(block):
    custom = block(CONV, forward="if self.training: Conv.forward = Conv.forward_fuse")
    detector, plain = build("mine", custom), modules.Conv.forward
    with pytest.raises(UserError, match=r"Conv\.forward"), checked(resolve_model("mine", custom), "fails"):
        detector(images())
    guard = PatchGuard()
    detector(images())
    with pytest.raises(UserError, match="one of these models"):
        guard.check()
    assert modules.Conv.forward is plain


def test_ordinary_code_is_no_patch(block):
    top = (
        "import dataclasses, scipy.ndimage, torchvision.models, torch.utils.checkpoint, pywt\n"
        "from ultralytics import YOLO\n@dataclasses.dataclass\nclass Options: k: 'int' = 1\n"
        "import cv2, numpy as np\nnp.old_alias = float\ncv2.blur(np.fft.fft(np.random.rand(4, 4)).real, (3, 3))\n"
        "USED = print(pywt.__name__, scipy, torchvision, YOLO, np.finfo(float), np.ma, np.testing)"
    )
    init = "torch.optim.Adam(self.parameters()); self.options = Options()"
    forward = "x = torch.utils.checkpoint.checkpoint(torch.relu, x, use_reentrant=False)"
    assert build("mine", block(top, "nn.Conv2d(channels, channels, 1)", init, forward))(images())[0].isfinite().all()


def test_two_models_share_no_class(block):
    custom = block(init="Mine.made = getattr(Mine, 'made', 0) + 1")
    assert [build("mine", custom).body.layers["9_after"].made for _ in range(2)] == [1, 1]


def test_a_finished_run_of_format_1_keeps_its_unrecorded_import(tmp_path, monkeypatch, block):
    write(tmp_path / "far" / "old_helper.py", HELPER.format(5))
    (recorded,) = block("from old_helper import make", "make(channels)")
    stored = type(recorded)(**recorded.model_dump(exclude={"helpers", "packages", "is_guarded"}))
    monkeypatch.syspath_prepend(tmp_path / "far")
    assert build("mine", [stored]).body.layers["9_after"].body.kernel_size == (5, 5)
