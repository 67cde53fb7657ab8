"""Add runs to the published results. On a machine with a GPU:

    python -m benchmarks.contribute train --source NWPU --time-limit 50m

That checks the machine, works down `ITEMS` from where results/ ends, and leaves new-results.zip. Then, anywhere:

    python -m benchmarks.contribute add new-results.zip
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rsrepro import api
from rsrepro.cli.common import console, parse_duration, tally
from rsrepro.cli.display import Monitor
from rsrepro.cli.runs import print_merged
from rsrepro.errors import UserError, explain
from rsrepro.launch.launcher import Launcher
from rsrepro.launch.options import LaunchOptions
from rsrepro.launch.pool import Stopped
from rsrepro.runs.folder import FINAL_STATES, RunFolder, list_runs
from rsrepro.runs.merge import export_results, merge
from rsrepro.runs.requests import list_requests, read_request, request_files, statuses
from rsrepro.splits.info import content_folder, list_splits
from rsrepro.studies.recipe import parse_settings
from rsrepro.studies.request import Request, RunSpec
from rsrepro.workspace import Workspace

ROOT = Path(__file__).resolve().parents[1]
PUBLISHED = ROOT / "results"
DATASET, SEEDS = "nwpu", 5
HEADLINE_MODELS = ("yolov8n", "ffr-yolo", "haf-yolo")  # Their detections are published too.
CUDA_TESTS = ("tests/training/test_cuda.py",)
MEASURING_SHARE, MAX_MEASURING_SECONDS = 0.1, 120  # Of the time limit, kept back for sizes and speeds.


class Item(NamedTuple):
    title: str
    paper: str
    tables: tuple[str, ...]
    models: tuple[str, ...] = ()  # Empty for every row.


ITEMS = (
    Item("YOLOv8n and FFR-YOLO", "ffr", ("3",), ("yolov8n", "ffr-yolo")),
    Item("YOLOv8n and HAF-YOLO", "haf", ("4",), ("yolov8n", "haf-yolo")),
    Item(
        "FAPD's other reading, the widened control and YOLO11n",
        "ffr",
        ("control-nwpu", "7"),
        ("yolov8n", "ffr-yolo", "ffr-yolo-conv", "yolov8n+control", "yolo11n"),
    ),
    Item("The rest of FFR-YOLO's Table 3", "ffr", ("3",)),
    Item("The rest of HAF-YOLO's Table 4", "haf", ("4",)),
)


def train(arguments: argparse.Namespace) -> int:
    """Check the machine, train until the time limit, and write the archive. Return the exit code."""
    limit = arguments.time_limit and parse_duration(arguments.time_limit, "--time-limit")
    deadline = time.monotonic() + (limit or float("inf"))
    results, settings = Workspace.open(arguments.results, migrate=False), parse_settings(arguments.set)
    results.require()
    if arguments.source and not arguments.source.exists():
        raise UserError(f"{arguments.source} does not exist.")
    workspace = Workspace.open(arguments.workspace, create=True)
    devices = [f"--device={device}" for device in arguments.device]
    if not arguments.skip_checks:
        _check(["rsrepro", "doctor", f"--workspace={workspace.root}", *devices], deadline)
        _check(["pytest", "-q", *CUDA_TESTS], deadline)

    split = api.split(DATASET, arguments.source, workspace=workspace.root).split.info
    known = {each.id for request in list_requests(results) for each in request.splits.values() if each.grouped}
    if known and split.id not in known:
        raise UserError(f"This copy of the dataset gives the split {split.id}, and {results.root} is on {min(known)}.")
    merge(results, workspace)
    choices = {"datasets": [DATASET], "seeds": arguments.seeds, "settings": settings, "workspace": workspace.root}
    requests = [api.plan(item.paper, tables=item.tables, models=item.models, **choices) for item in ITEMS]
    reserve = min(MEASURING_SHARE * limit, MAX_MEASURING_SECONDS) if limit else 0
    try:
        return _work_down(workspace, requests, LaunchOptions(arguments.device, arguments.jobs), deadline, reserve)
    finally:
        pack(workspace, results, arguments.archive)


def _check(command: list[str], deadline: float) -> None:
    console.print(" ".join(command), style="bold")
    seconds = None if deadline == float("inf") else deadline - time.monotonic()
    try:
        subprocess.run([sys.executable, "-m", *command], cwd=ROOT, check=True, timeout=seconds)
    except subprocess.SubprocessError as error:
        raise UserError(f"Nothing was trained, because a check did not pass: {error}") from error


def _work_down(
    workspace: Workspace, requests: list[Request], options: LaunchOptions, deadline: float, reserve_seconds: float
) -> int:
    def launching(until: float) -> Launcher:
        return Launcher(workspace, replace(options, time_limit_seconds=until - time.monotonic()), monitor)

    with Monitor(workspace) as monitor:
        with launching(deadline - reserve_seconds) as launcher:
            for item, request in zip(ITEMS, requests, strict=True):
                console.rule(item.title)
                summary = launcher.run(request)
                if summary.was_stopped or not all(run.state in FINAL_STATES for run in summary.runs):
                    break
            else:
                console.print("The list is complete.")
                return 0
        if summary.was_stopped and not summary.signal:
            # Weights are not published, so nobody else could measure the runs that did finish.
            with launching(deadline) as launcher, suppress(Stopped):
                launcher.measure(monitor.request)
    console.print(f"Stopped in {item.title}: {tally(summary.runs)}. Run the same command to continue.")
    return 128 + summary.signal if summary.signal else int(any(run.state == "failed" for run in summary.runs))


def pack(workspace: Workspace, results: Workspace, archive: Path) -> None:
    """Archive the records that `results` lacks, with the headline runs' detections."""
    if not request_files(workspace):
        return
    with tempfile.TemporaryDirectory() as folder:
        export_results(workspace, Path(folder), with_detections=_is_headline)
        new, asked = Workspace.open(folder), {request.id for request in list_requests(results)}
        for path in request_files(new):
            if path.stem in asked:
                path.unlink()
        for run in list_runs(new):
            published = RunFolder.of(results, run.id)
            if published.result() and (published.cost() or not run.cost()):
                shutil.rmtree(run.path)
        count = len(list_runs(new))
        shutil.move(shutil.make_archive(folder, "zip", folder), archive)
    console.print(f"Wrote {archive}: {archive.stat().st_size / 1e6:.1f} MB, new runs: {count}.")


def add(archive: Path, results: Workspace) -> None:
    """Fold an archive into the results, and rewrite their tables."""
    results.require()
    with tempfile.TemporaryDirectory() as folder:
        try:
            with zipfile.ZipFile(archive) as packed:
                packed.extractall(folder)
        except (FileNotFoundError, zipfile.BadZipFile) as error:
            raise UserError(f"{archive} cannot be unpacked: {error}") from error
        new = Workspace.open(folder, migrate=False)
        if results.root == PUBLISHED and any(map(_is_reduced, list_requests(new))):
            raise UserError(f"{archive} holds a reduced study, which is not published. Name a copy with --results.")
        print_merged(merge(new, results, with_detections=_is_headline))
        if _retire_per_image_runs(results):
            merge(new, results, with_detections=_is_headline)  # The split's name is free now, for its image lists.
    api.report(figures=False, workspace=results.root)
    console.print(f"Rewrote the tables in {results.report}. Copy the headline figures to docs/papers/results.md.")


def _is_headline(spec: RunSpec) -> bool:
    return spec.model.name in HEADLINE_MODELS


def _is_reduced(request: Request) -> bool:
    is_partial = any(split.partial or split.synthetic for split in request.splits.values())
    return bool(request.overrides) or len(request.seeds) < SEEDS or is_partial


def _retire_per_image_runs(results: Workspace) -> bool:
    """Remove the runs on a split that leaks, once the first item is complete on one that does not."""

    def completes_first_item(request: Request) -> bool:
        runs = [run for run in statuses(results, request.run_specs()) if run.spec.model.name in ITEMS[0].models]
        is_grouped = all(split.grouped for split in request.splits.values())
        final = sum(run.state in FINAL_STATES for run in runs)
        return request.paper == ITEMS[0].paper and is_grouped and final >= SEEDS * len(ITEMS[0].models)

    requests = {path: read_request(path).request for path in request_files(results)}
    splits = [split for request in requests.values() for split in request.splits.values()]
    leaking = {split.id for split in splits if split.per_image} - {split.id for split in splits if split.grouped}
    if not leaking or not any(map(completes_first_item, requests.values())):
        return False
    folders = [run.path for run in list_runs(results) if (spec := run.spec()) and spec.split_id in leaking]
    folders += [results.splits / split.name for split in list_splits(results) if split.id in leaking]
    for folder in [*folders, *(content_folder(results, split_id) for split_id in leaking)]:
        shutil.rmtree(folder)
    for path, request in requests.items():
        if any(split.id in leaking for split in request.splits.values()):
            path.unlink()
    console.print("The first item is complete, so the runs on the per-image split were removed.")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    training, adding = commands.add_parser("train"), commands.add_parser("add")
    training.add_argument("--source", type=Path, help="NWPU VHR-10; by default, where rsrepro split looks")
    training.add_argument("--time-limit", help="for the whole command, such as 50m")
    training.add_argument("--archive", type=Path, default=Path("new-results.zip"))
    training.add_argument("--workspace", type=Path, default=Path("rsrepro-work"))
    training.add_argument("--device", action="append", default=[])
    training.add_argument("--jobs", type=int)
    training.add_argument(
        "--skip-checks", action="store_true", help="when continuing on a machine that has passed them"
    )
    training.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for a trial only")
    training.add_argument("--seeds", type=int, default=SEEDS, help="for a trial only")
    adding.add_argument("archive", type=Path)
    for command in (training, adding):
        command.add_argument("--results", type=Path, default=PUBLISHED, help="by default, the project's results/")
    arguments = parser.parse_args()
    try:
        if arguments.command == "train":
            sys.exit(train(arguments))
        add(arguments.archive, Workspace.open(arguments.results))
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        parser.exit(2, f"Error: {message}\n")


if __name__ == "__main__":
    main()
