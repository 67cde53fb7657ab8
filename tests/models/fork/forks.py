"""Make forks as researchers do: copy a release of Ultralytics, and edit it."""

import json
import shutil
import textwrap

from rsrepro.catalog.yaml_config import _ultralytics

STEM = [[-1, 1, "Conv", [width, 3, 2]] for width in (64, 128, 256)]
LEVELS = [*STEM, [-1, 1, "Conv", [256, 3, 2]]]
BLOCKS = """
import torch
from torch import nn

from ultralytics.nn.modules import Conv

GAIN = 0.5


def damped(x):
    return x * GAIN


class Mixer(nn.Sequential):
    def __init__(self, inc, ouc, kernel, depth):
        super().__init__(Conv(inc, ouc, kernel), *(Conv(ouc, ouc, 1) for _ in range(depth)))


class TwoKernels(nn.Module):
    def __init__(self, inc, ouc):
        super().__init__()
        self.a, self.b = (nn.Conv2d(inc, ouc, 3, padding=1, bias=False) for _ in "ab")
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        if self.calls > 1000:
            x = damped(x)
        return self.a(x) + self.b(x) if hasattr(self, "b") else self.a(x)

    def merge(self):
        self.a.weight.data += self.b.weight.data
        del self.b


class Shuffle(nn.Module):
    def forward(self, x):
        return x.view(len(x), 2, -1).flip(1).view(x.shape)


class Pyramid(nn.ModuleList):
    def __init__(self):
        super().__init__([Conv(3, 8, 3, 2), *(Conv(8, 8, 3, 2) for _ in range(4))])

    def forward(self, x):
        return [x := stage(x) for stage in self]
"""
BRANCHES = """
elif m is Mixer:
    c2 = make_divisible(args[0] * width, 8)
    args, n = [ch[f], c2, args[1], n], 1
elif m is TwoKernels:
    c2 = args[0]
    args = [ch[f], c2]
elif m is Pyramid:
    c2 = 8
"""
MINE = [*LEVELS, [-1, 4, "Mixer", [256, 3]], [-1, 1, "TwoKernels", [24]]]


def edit(file, old, new, count=1):
    text = file.read_text("utf-8")
    assert old in text, (file, old)
    file.write_text(text.replace(old, new, count), "utf-8")


def add_branches(package, branches):
    lines = textwrap.indent(branches.strip(), " " * 8)
    edit(package / "nn/tasks.py", "        elif m is Concat:", f"{lines}\n        elif m is Concat:")


def make_fork(folder, release=None):
    """Copy a release, by default the installed one, and add blocks with rules of their own. Return its package."""
    ignored = shutil.ignore_patterns("__pycache__", "assets")
    package = shutil.copytree(release or _ultralytics(), folder / "ultralytics", ignore=ignored)
    (package / "nn/extra.py").write_text(BLOCKS)
    tasks = package / "nn/tasks.py"
    edit(tasks, "\nclass BaseModel(", "\nfrom .extra import *\n\n\nclass BaseModel(")
    add_branches(package, BRANCHES)
    merge = "if isinstance(m, TwoKernels):\n                    m.merge()\n                "
    edit(tasks, "if isinstance(m, RepConv):", f"{merge}if isinstance(m, RepConv):")
    return package


def append(file, text):
    file.write_text(f"{file.read_text('utf-8')}\n{text}\n", "utf-8")


def add_a_block(package):
    append(package / "nn/extra.py", "class New(Mixer):\n    pass")
    add_branches(package, "elif m is New:\n    c2 = 8")
    edit(package / "nn/tasks.py", "            GhostConv,\n", "            GhostConv,\n            New,\n")
    edit(package / "nn/tasks.py", "isinstance(m, TwoKernels):", "isinstance(m, (TwoKernels, New)):")
    edit(package / "nn/extra.py", "    def merge(self):\n", '\n\n    def merge(self):\n        """Say more."""\n')
    edit(package / "cfg/default.yaml", "\ndata:", "\ndata: mine.yaml")


def edit_loss(package):
    edit(package / "utils/loss.py", "xywh=False, CIoU=True)", "xywh=False, GIoU=True)")


def write_model(path, rows=MINE, head="Detect", arguments=("nc",), sources=(2, -1), **keys):
    content = {"nc": 80, "scales": {"n": [0.5, 0.25, 1024], "s": [0.5, 0.5, 1024]}, **keys, "backbone": rows}
    path.write_text(json.dumps(content | {"head": [[list(sources), 1, head, list(arguments)]]}))
    return path
