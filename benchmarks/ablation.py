"""Project a paper's 40-run ablation for rsrepro and for stock Ultralytics, from start-up and a few steady epochs."""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.race import EpochEnded, Timing, race
from rsrepro.host import usable_cores
from rsrepro.launch.launcher import Launcher
from rsrepro.launch.options import LaunchOptions
from rsrepro.launch.worker import keep_freed_memory
from rsrepro.runs.requests import statuses
from rsrepro.splits.export import export_yolo
from rsrepro.splits.make import make_split
from rsrepro.splits.split import take_fraction
from rsrepro.studies.plan import plan
from rsrepro.studies.request import RunSpec
from rsrepro.training.job import Resources
from rsrepro.workspace import Workspace

SEEDS = 5


@dataclass(frozen=True)
class Projection:
    label: str
    hours: float
    startup_s: float  # Per timed process.
    epoch_s: float  # Of the machine's time, per run.
    cores_busy: float  # Of all the machine's, in the steady epochs.


def ours(workspace: Workspace, specs: Sequence[RunSpec], resources: Resources, steps: int, ended: EpochEnded) -> None:
    from rsrepro.training.cohort import train_cohort

    def on_step(run_id: str, step: int, total: int, map50: float | None) -> None:
        # The first step of an epoch is the first report after the validation before it.
        if run_id == specs[0].id and step > 1 and (step - 1) % steps == 0:
            ended()

    keep_freed_memory()
    raise RuntimeError(train_cohort(workspace, specs, resources, lambda: False, on_step))


def stock(spec: RunSpec, data_yaml: Path, options: dict[str, Any], ended: EpochEnded) -> None:
    multiprocessing.set_start_method(None, force=True)  # Its loaders start as they would from a script.
    from benchmarks.peer import StockTrainer

    with tempfile.TemporaryDirectory() as folder:
        trainer = StockTrainer(spec.model, spec.recipe, data_yaml, Path(folder), **options)
        trainer.add_callback("on_fit_epoch_end", lambda _: ended())
        try:
            trainer.train()
        finally:
            for loader in ("train_loader", "test_loader"):
                if hasattr(trainer, loader):
                    getattr(trainer, loader).close()


def projections(arguments: argparse.Namespace, paper: str, folder: Path) -> Iterator[Projection]:
    workspace, cores, on_gpu = Workspace.open(folder / "work", create=True), usable_cores(), arguments.device != "cpu"
    whole = make_split(workspace, "nwpu", arguments.source).split
    split = take_fraction(whole, arguments.fraction)
    # Without warm-up and with mosaic left on, the first epochs are like the bulk of a long run.
    settings = {"close_mosaic": 0, "warmup_epochs": 0, "fraction": arguments.fraction}
    settings |= {"imgsz": arguments.imgsz} if arguments.imgsz else {}
    request = plan(workspace, paper, ablation=True, seeds=SEEDS, models=arguments.model, settings=settings)
    request = request if on_gpu else request.without_amp()
    specs, recipe = request.run_specs(), request.recipe
    cohorts = [[spec for spec in specs if spec.seed == seed] for seed in request.seeds]
    rows = cohorts[0]

    def project(label: str, timings: list[Timing], runs_timed: int, processes: int, startups: int) -> Projection:
        """Scale timings up to the whole ablation. Each trainer starts `startups` times, and `processes` run at once."""
        startup_s = sum(timing.startup_s for timing in timings)
        epoch_s = (
            sum(timing.epoch_s for timing in timings) / processes / runs_timed * len(whole.train) / len(split.train)
        )
        seconds = startup_s * startups / processes + epoch_s * recipe.epochs * len(specs)
        return Projection(label, seconds / 3600, startup_s / len(timings), epoch_s, mean(t.cores_busy for t in timings))

    if "ours" in arguments.side:
        options = LaunchOptions(devices=(arguments.device,), jobs=arguments.jobs, lanes=arguments.lanes)
        with Launcher(workspace, options) as launcher:
            jobs = launcher.workload(request, statuses(workspace, specs)).jobs
        # On a CPU, the cores share one cohort's rows, which keeps the benchmark short.
        groups = cohorts[: len(jobs)] if on_gpu else [rows[start :: len(jobs)] for start in range(len(jobs))]
        steps = -(-len(split.train) // recipe.batch)
        trainers = [partial(ours, workspace, *pair, steps) for pair in zip(groups, jobs, strict=False)]
        timings, runs_timed = race(trainers, len(trainers), arguments.epochs), sum(map(len, groups))
        yield project("rsrepro", timings, runs_timed, len(trainers), -(-len(specs) // runs_timed))

    data_yaml = export_yolo(workspace, replace(split, info=whole.info), folder / "yolo")

    def peer(label: str, timed: list[RunSpec], processes: int, startups: int, **options: Any) -> Projection:
        trainers = [partial(stock, spec, data_yaml, options | {"device": arguments.device}) for spec in timed]
        return project(label, race(trainers, processes, arguments.peer_epochs), len(timed), processes, startups)

    if "shipped" in arguments.side:
        # The modules' costs add up, so the mean of the first and last row is the mean of all.
        timed = [rows[0], rows[-1]] if arguments.ends_only else rows
        yield peer(f"stock, as shipped ({len(timed)} rows timed)", timed, 1, len(specs) // len(timed))
    if "tuned" in arguments.side:
        processes = min(max(cores // 2, 1) if on_gpu else cores, len(rows))
        for mode in arguments.compile:
            # Start-up is charged once a model, as if caches made the later seeds' free.
            tuning = {"cache": "ram", "deterministic": False, "workers": cores // processes}
            label = f"stock, tuned ({processes} processes, compile {mode})"
            yield peer(label, rows, processes, 1, compile=mode != "off" and mode, **tuning)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="NWPU VHR-10")
    parser.add_argument("--paper", nargs="+", default=["ffr"])
    parser.add_argument("--model", nargs="+", default=[], help="only these rows")
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--imgsz", type=int, help="in place of the paper's")
    parser.add_argument("--fraction", type=float, default=1.0, help="time this share of the images, and scale up")
    parser.add_argument("--epochs", type=int, default=2, help="steady epochs to time for rsrepro")
    parser.add_argument("--peer-epochs", type=int, default=1, help="and for Ultralytics")
    parser.add_argument("--side", nargs="+", choices=(sides := ["ours", "shipped", "tuned"]), default=sides)
    parser.add_argument("--compile", nargs="+", default=["off"], help="off, or torch.compile's modes")
    parser.add_argument("--ends-only", action="store_true", help="as shipped, time only the first and last row")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--lanes", type=int)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # Both sides set this for themselves, but only before torch is imported.
    for paper in arguments.paper:
        print(f"{paper}: {SEEDS} seeds of the ablation on {arguments.device}, projected")
        print(f"{'':52}{'start-up, s':>12}{'epoch, s':>10}{'cores busy':>12}{'hours':>9}{'ratio':>8}")
        with tempfile.TemporaryDirectory() as folder:
            first = None
            for row in projections(arguments, paper, Path(folder)):
                first = first or row
                timed = f"{row.startup_s:12.1f}{row.epoch_s:10.3f}{row.cores_busy:12.0%}"
                print(f"{row.label:52}{timed}{row.hours:9.2f}{row.hours / first.hours:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
