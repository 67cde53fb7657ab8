"""Train a study's rows to the end with rsrepro and with stock Ultralytics, and print their mAP50, mAP50-95 and time.

Each side uses the CPU as it does by default. Both follow today's Ultralytics in the rules that changed after 8.2.0.
The stock side takes a user's blocks, but keeps its own loss. Both sides' last weights get its present AP.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.peer import StockObbTrainer, StockTrainer
from benchmarks.stages import TODAY as PRESENT_RULE
from rsrepro import api
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.metrics.scoring import accuracy
from rsrepro.runs.folder import RunFolder
from rsrepro.splits.export import export_yolo
from rsrepro.splits.split import Split, take_fraction
from rsrepro.splits.store import load_split
from rsrepro.studies.request import Request, RunSpec
from rsrepro.workspace import Workspace

TODAY = {"small_box_floor": True, "min_warmup_steps": 0, "carry_gradients": True, "amp": False}


@contextmanager
def timed(label: str) -> Iterator[None]:
    """Print the block's time by the clock, and the CPU time of this process and of those that it has waited for."""
    before = os.times()
    yield
    *cpu_seconds, seconds = (later - earlier for earlier, later in zip(before, os.times(), strict=True))
    print(f"{label}: {seconds:.0f} s by the clock, {sum(cpu_seconds):.0f} CPU seconds", flush=True)


def ours(workspace: Workspace, split: Split, request: Request) -> None:
    if any(RunFolder.of(workspace, spec.id).path.exists() for spec in request.run_specs()):
        raise SystemExit("These runs were begun before, so their time cannot be measured. Use other seeds.")
    with timed("rsrepro"):
        summary = api.train(request, options=api.LaunchOptions(devices=["cpu"]), workspace=workspace.root)
    for folder, spec in ((run.folder, run.spec) for run in summary.runs):  # Running a model may change its ids.
        if (result := folder.result()) is None:
            raise SystemExit(f"{spec.model.name} did not finish. See rsrepro status.")
        today = accuracy(Detections.load(folder.detections("strict")), Labels.of(split.val), PRESENT_RULE)
        for protocol, scores in [*result.scores.items(), ("last, as Ultralytics scores", today)]:
            print(f"  {spec.model.name}, seed {spec.seed}, {protocol}: {scores.map50:.4f} and {scores.map50_95:.4f}")


def stock(spec: RunSpec, data_yaml: Path) -> None:
    plain = not spec.model.custom and "+" not in spec.model.name
    model = f"{spec.model.name}{'-obb' * spec.model.oriented}.yaml" if plain else spec.model
    kind, scores = StockObbTrainer if spec.model.oriented else StockTrainer, []
    with tempfile.TemporaryDirectory() as folder:
        trainer = kind(model, spec.recipe, data_yaml, Path(folder), device="cpu", seed=spec.seed)
        trainer.add_callback("on_fit_epoch_end", lambda t: scores.append(t.validator.metrics.mean_results()[2:]))
        trainer.train()
    print(f"  {spec.model.name}, seed {spec.seed}, by epoch:", np.round(scores, 4).tolist(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("study", help="a study file")
    parser.add_argument("--model", nargs="+", default=[], help="only these rows")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--fraction", type=float, default=1.0)
    parser.add_argument("--seed", type=int, nargs="+", default=[96])
    parser.add_argument("--side", nargs="+", choices=(sides := ["ours", "stock"]), default=sides)
    arguments = parser.parse_args()
    workspace = Workspace.open(arguments.workspace)
    settings = TODAY | {"epochs": arguments.epochs, "imgsz": arguments.imgsz, "fraction": arguments.fraction}
    settings["close_mosaic"] = min(arguments.epochs // 2, 10)
    choices = {"seeds": arguments.seed, "models": arguments.model, "settings": settings}
    request = api.plan(arguments.study, workspace=workspace.root, **choices)
    specs = request.run_specs()
    whole = load_split(workspace, specs[0].split_id)
    split = take_fraction(whole, arguments.fraction)
    if "stock" in arguments.side:
        with tempfile.TemporaryDirectory() as folder:
            data_yaml = export_yolo(workspace, replace(split, info=whole.info), Path(folder) / "data")
            with timed("Stock Ultralytics"):
                for spec in specs:
                    stock(spec, data_yaml)
    if "ours" in arguments.side:
        ours(workspace, split, request)


if __name__ == "__main__":
    main()
