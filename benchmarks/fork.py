"""Train a fork's model files with rsrepro and with the fork's own trainer, and print the time of each side.

Each side uses the CPU as it does by default. The fork's trainer runs in one process, offline, and without its plots,
TensorBoard and final evaluation, which favours it. Read a fork before you run it.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import matplotlib

from benchmarks.beside_stock import ours, timed
from rsrepro import api
from rsrepro.catalog.fork import fork_package
from rsrepro.models._ultralytics import cfg
from rsrepro.splits.export import export_yolo
from rsrepro.splits.split import take_fraction
from rsrepro.splits.store import load_split
from rsrepro.studies.request import RunSpec
from rsrepro.workspace import Workspace

OWN_TRAINER = """
import json, sys

def stay_offline(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("offline")

sys.addaudithook(stay_offline)
import numpy, ultralytics
numpy.trapz = numpy.trapezoid  # Older releases call it by this name.
ultralytics.settings.update(tensorboard=False)
for file, options in json.loads(sys.argv[1]):
    model = (ultralytics.RTDETR if "RTDETRDecoder" in open(file, encoding="utf-8").read() else ultralytics.YOLO)(file)
    model.add_callback("on_train_start", lambda trainer: setattr(trainer, "final_eval", lambda: None))
    model.train(**options)
"""


def own_trainer(package: Path, specs: list[RunSpec], data_yaml: Path, folder: Path) -> None:
    jobs = []
    for spec in specs:
        assert spec.model.fork, f"{spec.model.name} is no model file of the fork"
        (file := folder / spec.model.fork.file_name).write_text(spec.model.fork.text, "utf-8")
        options = spec.recipe.model_dump(include=set(cfg.DEFAULT_CFG_DICT) - {"fraction", "freeze"})
        fixed = {"device": "cpu", "plots": False, "pretrained": False, "amp": False, "project": str(folder)}
        jobs.append((str(file), options | fixed | {"data": str(data_yaml), "seed": spec.seed}))
    for place in (folder, folder / "Ultralytics"):  # Without this font, checking a dataset downloads it.
        place.mkdir(exist_ok=True)
        shutil.copy(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), place / "Arial.ttf")
    path = os.pathsep.join([str(package.parent), os.environ.get("PYTHONPATH", "")])
    private = {"HOME": str(folder), "YOLO_CONFIG_DIR": str(folder), "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    environment = os.environ | private | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    with timed("The fork's own trainer"):
        subprocess.run(
            [sys.executable, "-Wignore", "-c", OWN_TRAINER, json.dumps(jobs)], cwd=folder, env=environment, check=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("fork", type=Path)
    parser.add_argument("models", nargs="+", help="the fork's model files")
    parser.add_argument("--dataset", default="nwpu")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--fraction", type=float, default=0.4)
    parser.add_argument("--seed", type=int, nargs="+", default=[96, 97])
    parser.add_argument("--side", nargs="+", choices=(sides := ["ours", "fork"]), default=sides)
    arguments = parser.parse_args()
    workspace, (baseline, *others) = Workspace.open(arguments.workspace), arguments.models
    settings = {key: getattr(arguments, key) for key in ("epochs", "imgsz", "fraction")}
    settings |= {"amp": False, "close_mosaic": min(arguments.epochs // 2, 10)}
    choices = {"fork": arguments.fork, "workspace": workspace.root, "seeds": arguments.seed, "settings": settings}
    request = api.plan_comparison(baseline, others, [arguments.dataset], **choices)
    specs = request.run_specs()
    whole = load_split(workspace, specs[0].split_id)
    split = take_fraction(whole, arguments.fraction)
    if "fork" in arguments.side:
        with tempfile.TemporaryDirectory() as folder:
            data_yaml = export_yolo(workspace, replace(split, info=whole.info), Path(folder) / "data")
            own_trainer(fork_package(arguments.fork), specs, data_yaml, Path(folder))
    if "ours" in arguments.side:
        ours(workspace, split, request)


if __name__ == "__main__":
    main()
