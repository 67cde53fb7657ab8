"""Measure each row's size and speed after training, and store what figures need of networks and images.

Nothing else may run meanwhile, or there will be no speeds.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from itertools import product

import torch

from rsrepro.errors import UserError
from rsrepro.metrics.scores import PROTOCOLS, ScoringProtocol
from rsrepro.models.detector import place
from rsrepro.models.fuse import fused
from rsrepro.models.inference import deployed
from rsrepro.models.size import measure_layers, measure_size, size_in_mb
from rsrepro.models.speed import precision, time_in_turns
from rsrepro.models.yolo import YoloDetector
from rsrepro.runs.cost import Cost, Timing, describe_setup, table_speeds
from rsrepro.runs.examples import ExampleFolder, load_heatmaps, save_heatmaps
from rsrepro.runs.folder import RunFolder
from rsrepro.studies.request import Request, RunSpec
from rsrepro.studies.study import figures_on
from rsrepro.training.checkpoint import load_trained
from rsrepro.training.examples import ExampleImages, heatmap
from rsrepro.training.machine import device_name
from rsrepro.utils import OnProgress, counted, silent
from rsrepro.workspace import Workspace

Measurement = Callable[[], None]
Row = Sequence[RunSpec]  # A model's done runs on one dataset, by seed.

_SPEED_FIELDS = {"timings", "fps", "network_ms", "device", "precision", "cpu"}


def measure(workspace: Workspace, request: Request, device: str, on_progress: OnProgress = silent) -> None:
    """Store what is missing for the done rows of the request's tables. Runs without weights are passed over."""
    measurer = _Measurer(workspace, torch.device(device))
    measurements: list[Measurement] = []
    for dataset in request.splits:
        rows = _done_rows(workspace, request, dataset)
        figures = [figure for figure in figures_on(request.study, dataset) if figure.kind == "heatmaps"]
        mapped = [row[0] for model, row in rows.items() if any(model in figure.models for figure in figures)]
        distinct = list({row[0].id: row for row in rows.values()}.values())
        measurements += measurer.missing_costs(distinct)
        measurements += measurer.missing_figure_data([spec for row in distinct for spec in row], mapped)
    for done, measurement in enumerate(measurements):
        on_progress("Measuring", done, len(measurements))
        with measurer.noting_problems():
            measurement()
        on_progress("Measuring", done + 1, len(measurements))
    if measurer.problems:
        raise UserError("\n  ".join(["Some finished runs could not be measured:", *dict.fromkeys(measurer.problems)]))


def _done_rows(workspace: Workspace, request: Request, dataset: str) -> dict[str, Row]:
    """Find each model's runs, also of the rows that `--model` left out, since they share a table with the others."""
    models = dict.fromkeys(row.model for table in request.tables if dataset in table.datasets for row in table.rows)
    rows: dict[str, Row] = {}
    for model in models:
        specs = (request.run_spec(model, dataset, seed) for seed in request.seeds_of(model, dataset))
        if done := [spec for spec in specs if _has_weights(RunFolder.of(workspace, spec.id))]:
            rows[model] = done
    return rows


def _has_weights(folder: RunFolder) -> bool:
    return folder.state() == "done" and all(folder.weights(protocol).exists() for protocol in PROTOCOLS)


def _has_size(cost: Cost | None) -> bool:
    """Tell whether a size is stored. One without `size_mb` was counted by older rules, and is measured again."""
    return cost is not None and cost.size_mb is not None


class _Measurer:
    """The measurements that are missing, as functions to call. A dataset is read only if one of them needs it."""

    def __init__(self, workspace: Workspace, device: torch.device) -> None:
        self.problems: list[str] = []
        self._workspace, self._device = workspace, device
        self._images: dict[ExampleFolder, ExampleImages] = {}
        threads = f", {counted(torch.get_num_threads(), 'thread')}" if device.type == "cpu" else ""
        cpu = device_name(torch.device("cpu"))
        self._setup = {"device": device_name(device) + threads, "precision": precision(device), "cpu": cpu}

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        """Go on after a problem, since one run's damaged weights must not cost the others their figures."""
        try:
            yield
        except UserError as problem:
            self.problems.append(str(problem))

    def missing_costs(self, rows: Sequence[Row]) -> list[Measurement]:
        """List the missing sizes, and the timing of all rows unless they were timed together on a quiet machine."""
        costs = [[self._folder(spec).cost() for spec in row] for row in rows]
        unsized = [row for row, own in zip(rows, costs, strict=True) if not all(map(_has_size, own))]
        measurements: list[Measurement] = [partial(self._store_size, row) for row in unsized]
        timings = table_speeds([list(filter(None, own)) for own in costs]).timings

        def renew() -> None:
            with suppress(UserError):  # If the images are gone, the speeds of an older release stay.
                self._store_timings(rows)

        if not all(timings):
            measurements.append(partial(self._store_timings, rows))
        elif not all(timing and timing.sitting for timing in timings):
            measurements.append(renew)
        return measurements

    def missing_figure_data(self, specs: Sequence[RunSpec], mapped: Sequence[RunSpec]) -> list[Measurement]:
        """List the examples that are missing, and the missing heat maps of the `mapped` runs."""
        all_images = dict.fromkeys(map(self._images_of, specs))
        measurements: list[Measurement] = [images.store for images in all_images if not images.folder.load()]
        for spec, protocol in product(mapped, PROTOCOLS):
            examples = self._images_of(spec).folder.load()
            if examples is None or load_heatmaps(self._folder(spec), protocol, examples) is None:
                measurements.append(partial(self._store_heatmaps, spec, protocol))
        return measurements

    def _store_size(self, row: Row) -> None:
        """Give each of a row's runs its size, and the row's timings if it has none of its own."""
        costs = [self._folder(spec).cost() for spec in row]
        if not (known := next(filter(_has_size, costs), None)):
            trained = load_trained(self._workspace, row[0], "strict")
            details = {"size_mb": size_in_mb(trained), "layers": measure_layers(trained)}
            size = measure_size(trained)._asdict() | details | {"unmerged": fused(trained).unmerged}
            known = Cost.model_validate(size | self._setup | {"fps": None})
        for spec, cost in zip(row, costs, strict=True):
            if not _has_size(cost):
                speed = {name: value for name, value in cost or () if name in _SPEED_FIELDS}
                self._folder(spec).save_cost(known.model_copy(update=speed))

    def _store_timings(self, rows: Sequence[Row]) -> None:
        """Time the first seed of each row in one sitting, and store the row's timing with all its runs."""
        images, loaded, networks = self._images_of(rows[0][0]).timed, [], []
        for row in rows:
            with self.noting_problems():
                trained = load_trained(self._workspace, row[0], "strict")
                networks.append((deployed(trained, self._device), row[0].recipe.imgsz))
                loaded.append(row)
        if not networks:
            return
        began, (speeds, was_busy) = datetime.now(UTC).isoformat(), time_in_turns(networks, images)
        if was_busy:
            logging.getLogger(__name__).warning(
                "The machine was too busy to time the models, so the report will not show these speeds. "
                "Repeat this command when it is idle. Finished runs are not trained again."
            )
        for row, speed in zip(loaded, speeds, strict=True):
            timing = Timing(sitting=began, setup=describe_setup(**self._setup), was_busy=was_busy, **speed._asdict())
            latest = {} if was_busy else speed._asdict() | self._setup
            for folder in map(self._folder, row):
                if cost := folder.cost():
                    timings = (*(each for each in cost.all_timings if not each.was_busy), timing)
                    folder.save_cost(cost.model_copy(update=latest | {"timings": timings}))

    def _store_heatmaps(self, spec: RunSpec, protocol: ScoringProtocol) -> None:
        detector = place(load_trained(self._workspace, spec, protocol), self._device)
        if isinstance(detector, YoloDetector):
            images = self._images_of(spec).shown
            maps = {index: heatmap(detector, image, spec.recipe.imgsz) for index, image in images.items()}
            save_heatmaps(self._folder(spec), protocol, maps)

    def _images_of(self, spec: RunSpec) -> ExampleImages:
        images = ExampleImages(self._workspace, spec)
        return self._images.setdefault(images.folder, images)

    def _folder(self, spec: RunSpec) -> RunFolder:
        return RunFolder.of(self._workspace, spec.id)
