"""Edited copies of five releases give the same numbers here as when they run by themselves."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torchvision.ops import box_convert

from rsrepro.catalog.names import resolve_model
from rsrepro.models.build import build_detector
from rsrepro.models.detector import Targets
from rsrepro.models.size import measure_size
from rsrepro.studies.recipe import Recipe
from tests.models.fork.by_itself import settle_norms
from tests.models.fork.forks import MINE, edit, edit_loss, make_fork, write_model

SIDE = 128
GAINS = {"box": 5.0, "cls": 0.7, "dfl": 1.1, "epochs": 4}
DEEP = [*MINE, *[[-1, 1, "Mixer", [64, 1]]] * 3]  # Old releases fuse nothing in a model with under ten norms.

# By name: the model's class, how its head returns boxes, and the arguments of `write_model`.
MODELS = {
    "plain": ("DetectionModel", "anchors", {}),
    "pyramid": ("DetectionModel", "anchors", {"rows": [[-1, 1, "Pyramid", []]], "sources": [2, 3, 4]}),
    "oriented": ("OBBModel", "anchors", {"head": "OBB", "arguments": ["nc", 1]}),
    "two branches": ("YOLOv10DetectionModel", "dictionary", {"head": "v10Detect"}),
    "v10": ("DetectionModel", "rows", {"head": "v10Detect"}),
    "end to end": ("DetectionModel", "rows", {"end2end": True, "reg_max": 1}),
    "detr": ("RTDETRDetectionModel", "queries", {"head": "RTDETRDecoder", "sources": [2, 8]}),
}
RELEASES = {
    "8.0.201": ["plain", "detr"],
    "8.1.47": ["plain", "oriented", "two branches"],
    "8.2.103": ["plain", "v10", "pyramid"],
    "8.3.100": ["plain", "oriented"],
    "8.4.19": ["plain", "oriented", "end to end", "detr"],
}
FIVE_LAYERS = """\
            x = m(x)
            if isinstance(m, Pyramid):
                y, x = x, x[-1]
                continue
"""
TWO_BRANCHES = """

class v10Detect(Detect):
    def __init__(self, nc, ch):
        super().__init__(nc, ch)
        self.one2one_cv2, self.one2one_cv3 = deepcopy(self.cv2), deepcopy(self.cv3)

    def forward(self, x):
        many = super().forward(list(x))
        self.cv2, self.cv3, self.one2one_cv2, self.one2one_cv3 = self.one2one_cv2, self.one2one_cv3, self.cv2, self.cv3
        one = super().forward([each.detach() for each in x])
        self.cv2, self.cv3, self.one2one_cv2, self.one2one_cv3 = self.one2one_cv2, self.one2one_cv3, self.cv2, self.cv3
        return {"one2many": many, "one2one": one} if self.stride.any() else many


class TwoLosses:
    def __init__(self, model):
        self.parts = {"one2many": v8DetectionLoss(model), "one2one": v8DetectionLoss(model)}
        self.parts["one2one"].assigner.topk = 1

    def __call__(self, outputs, batch):
        (a, a_terms), (b, b_terms) = (loss(outputs[name], batch) for name, loss in self.parts.items())
        return a + 0.5 * b, torch.cat([a_terms, b_terms])


class YOLOv10DetectionModel(DetectionModel):
    def init_criterion(self):
        return TwoLosses(self)
"""


def install(folder, *names):
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--retries=1", f"--target={folder}"]
    if subprocess.run([*command, *names], capture_output=True, check=False).returncode:
        pytest.skip("the package index is out of reach")
    return folder


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """Install what old releases import."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder := install(tmp_path_factory.mktemp("packages"), "tqdm"))
        yield folder


def edited(folder, version):
    package = make_fork(folder, install(folder / "release", f"ultralytics=={version}") / "ultralytics")
    tasks = package / "nn/tasks.py"
    edit_loss(package)
    edit(package / "nn/modules/head.py", "max((16, ch[0] // 4, self.reg_max * 4))", "32")
    edit(package / "nn/modules/head.py", "hd=256" if version < "8.4" else "hd: int = 256", "hd=32")
    if "two branches" in RELEASES[version]:
        tasks.write_text(tasks.read_text("utf-8") + TWO_BRANCHES, "utf-8")
        edit(
            tasks,
            "        elif m is Concat:",
            "        elif m is v10Detect:\n            args.append([ch[x] for x in f])\n        elif m is Concat:",
        )
    if "pyramid" in RELEASES[version]:  # The forward pass counts this backbone as five layers.
        edit(
            tasks,
            "            x = m(x)  # run\n",
            FIVE_LAYERS,
        )
        edit(tasks, "        ch.append(c2)", "        ch += [c2] * (5 if m is Pyramid else 1)")
        edit(tasks, "save.extend(x % i for x", "save.extend(x for x")
    return package


def objects(oriented):
    boxes = torch.tensor([[40.0, 50, 30, 44, 0.3], [90, 70, 56, 20, 1.2], [64, 64, 90, 100, 0.1], [20, 20, 6, 9, 0.7]])
    boxes, image_index, class_ids = boxes[:, : 4 + oriented], torch.tensor([0, 0, 1, 1]), torch.tensor([0, 2, 1, 0])
    batch = {
        "img": torch.rand(2, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(2)),
        "batch_idx": image_index.float(),
        "cls": class_ids[:, None].float(),
        "bboxes": boxes / torch.tensor([SIDE] * 4 + [1] * oriented),
    }
    return batch, Targets(image_index, class_ids, boxes if oriented else box_convert(boxes, "cxcywh", "xyxy"))


def best_detection(outputs, form, image):
    """Read an image's best box, confidence and class from what the fork's model returns."""
    found = (outputs["one2one"] if form == "dictionary" else outputs)[0][image]
    if form == "rows":
        return found[0]
    rows = found if form == "queries" else found.T
    row = rows[rows[:, 4:7].amax(1).argmax()]
    box = torch.cat([row[:4], row[7:]]) if len(row) == 8 else box_convert(row[:4], "cxcywh", "xyxy")
    return torch.cat([box * (SIDE if form == "queries" else 1), row[4:7].amax()[None], row[4:7].argmax()[None]])


@pytest.mark.parametrize("version", RELEASES)
def test_a_fork_gives_the_numbers_that_it_gives_by_itself(tmp_path, packages, version):
    package, jobs = edited(tmp_path / "fork", version), {}
    for number, name in enumerate(RELEASES[version]):
        class_name, _, options = MODELS[name]
        file = write_model(package.parent / f"model-{number}.yaml", **{"rows": DEEP} | options)
        jobs[name] = str(file), class_name, objects(name == "oriented")[0], GAINS
    torch.save(jobs, tmp_path / "jobs")
    private = {"HOME": str(tmp_path), "YOLO_CONFIG_DIR": str(tmp_path), "PYTHONPATH": str(packages)}
    command = [sys.executable, Path(__file__).with_name("by_itself.py"), tmp_path / "jobs", tmp_path / "results"]
    subprocess.run(command, cwd=package.parent, env=os.environ | private, check=True)

    for name, expected in torch.load(tmp_path / "results").items():
        batch, targets = objects(name == "oriented")
        spec = resolve_model(jobs[name][0]).model_copy(update={"oriented": name == "oriented"})
        torch.manual_seed(0)
        ours = build_detector(spec, 3, Recipe(imgsz=SIDE, **GAINS))
        torch.testing.assert_close(ours.model.state_dict(), expected["weights"], rtol=0, atol=0)

        ours.begin_epoch(1)
        torch.manual_seed(1)
        terms = ours.loss(ours(batch["img"]), targets, (SIDE, SIDE))
        terms.sum().backward()
        torch.testing.assert_close(terms.detach() / 2, expected["terms"])
        torch.testing.assert_close([x.grad for x in ours.parameters()], expected["gradients"], rtol=1e-4, atol=1e-5)

        with torch.no_grad():
            settle_norms(ours.model, batch["img"])
            outputs = ours.eval()(batch["img"])
            torch.testing.assert_close(ours.loss(outputs, targets, (SIDE, SIDE)) / 2, expected["validation terms"])
            for image, rows in enumerate(ours.detect(outputs, (SIDE, SIDE))):
                torch.testing.assert_close(rows[0], best_detection(expected["outputs"], MODELS[name][1], image))
        torch.testing.assert_close(outputs[1], expected["outputs"])
        size = measure_size(ours, SIDE)
        assert size.params == expected["fused size"] and (size.params < size.params_unfused or name == "pyramid")
