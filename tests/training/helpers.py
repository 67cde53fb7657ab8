import itertools
import shutil
import textwrap
from collections import defaultdict

import numpy as np
import torch

from rsrepro.catalog.names import read_user_yaml, resolve_model
from rsrepro.metrics.detections import Detections
from rsrepro.runs.folder import RunFolder
from rsrepro.studies.recipe import Recipe
from rsrepro.studies.request import RunSpec
from rsrepro.training.batches import Batches
from rsrepro.training.checkpoint import load_trained
from rsrepro.training.cohort import train_cohort
from rsrepro.training.job import Resources
from rsrepro.training.validation import detect_samples
from rsrepro.workspace import Workspace
from tests.models.networks import read_user_block

CPU = torch.device("cpu")
TODAY = {"small_box_floor": True, "min_warmup_steps": 0, "carry_gradients": True, "warmup_epochs": 1.5}
TINY = """
nc: 80
{settings}
backbone:
  - [-1, 1, Conv, [16, 9, 8]]
  - [-1, 1, Conv, [16, 5, 4]]
head:
  - [[0, 1], 1, {head}]
"""
IMPORTS = "import collections\nimport random\n\nimport numpy as np\nimport torch\nfrom torch import nn\n"


def tiny_yaml(folder, settings="", head="Detect, [nc]"):
    (folder / "tiny.yaml").write_text(TINY.format(settings=settings, head=head), encoding="utf-8")
    return folder / "tiny.yaml"


def tiny_model(folder, source=None, slot="insert_after", **yaml):
    """A network of two layers and a head. The source's `Mine` follows its first layer, or fills another slot."""
    network = read_user_yaml(tiny_yaml(folder, **yaml).name, folder)
    if source is None:
        return resolve_model(network.name, [network])
    (folder / "mine.py").write_text(IMPORTS + textwrap.dedent(source), encoding="utf-8")
    block = read_user_block("mine", slot, folder / "mine.py", "Mine", layers=(0,) * (slot == "insert_after"))
    return resolve_model(f"{network.name}+mine", [network, block])


def tiny_recipe(**changes):
    """Four batches an epoch, the last a short one, with an accumulation that does not divide them."""
    settings = {"epochs": 3, "imgsz": 64, "batch": 4, "nbs": 12, "amp": False, "mixup": 0.4, "close_mosaic": 1}
    return Recipe(**settings | {"min_warmup_steps": 3, "warmup_epochs": 0.5} | changes)


def batches_of(scenes, recipe, seed=96, **options):
    workspace, split = scenes
    return Batches(split, recipe, seed, workspace.cache, **options)


class TinyTraining:
    """Trains in a workspace of its own."""

    def __init__(self, scenes, folder):
        shutil.copytree(scenes[0].root, folder / "work")
        self.workspace, self.split = Workspace.open(folder / "work"), scenes[1]

    def spec(self, model="yolov8n", seed=96, **changes):
        recipe = tiny_recipe(**{"optimizer": "AdamW", "lr0": 0.002, "carry_gradients": True} | changes)
        model = resolve_model(model) if isinstance(model, str) else model
        model = model.model_copy(update={"oriented": self.split.info.oriented})
        return RunSpec(split_id=self.split.info.id, model=model, recipe=recipe, seed=seed)

    def train(self, *specs, batches=None, **resources):
        asked = itertools.count()
        self.reports = defaultdict(list)
        outcomes = train_cohort(
            self.workspace,
            specs,
            Resources(**resources),
            lambda: next(asked) == batches,
            lambda run_id, step, _, map50: self.reports[run_id].append((step, map50)),
        )
        self.errors = [outcome.error for outcome in outcomes.values()]
        return [outcomes[spec.id].state for spec in specs]

    def folder(self, spec):
        return RunFolder.of(self.workspace, spec.id)

    def result(self, spec):
        return self.folder(spec).result().model_dump(exclude={"train_seconds", "environment"})

    def detects_as_stored(self, spec, protocol, subset="val"):
        """Whether the stored weights, in a newly built network, give the stored detections."""
        split, detector = self.split, load_trained(self.workspace, spec, protocol)
        found = detect_samples(detector, split.root, split.subsets[subset], spec.recipe, split.info.pixels, CPU)
        stored = Detections.load(self.folder(spec).detections(protocol, subset))
        return len(stored) > 0 and all(map(np.array_equal, vars(found).values(), vars(stored).values()))
