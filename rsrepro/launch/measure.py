"""Measure each run's size and speed after training, and store what figures need of networks and images.

Nothing else may run meanwhile, or the speeds are wrong.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import product

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from rsrepro.datasets.images import read_image
from rsrepro.datasets.record import Sample
from rsrepro.errors import UserError
from rsrepro.files import file_sha256, write_atomically
from rsrepro.metrics.scores import PROTOCOLS, ScoringProtocol
from rsrepro.models.detector import place
from rsrepro.models.inference import TIMED_IMAGES, deployed, precision, prepare_images, resized_size, time_in_turns
from rsrepro.models.size import Size, measure_size
from rsrepro.models.yolo import YoloDetector
from rsrepro.runs.folder import Cost, RunFolder
from rsrepro.runs.scenes import SceneFolder, Scenes, choose_scenes, load_heatmaps, save_heatmaps
from rsrepro.splits.info import split_command
from rsrepro.splits.split import Split, take_fraction
from rsrepro.splits.store import load_split
from rsrepro.studies.request import Request, RunSpec
from rsrepro.studies.study import figures_on
from rsrepro.training.checkpoint import load_trained
from rsrepro.training.run import device_name
from rsrepro.utils import OnProgress, counted, silent
from rsrepro.workspace import Workspace

IMAGE_SIDE_PX = 1024  # The longest side that is stored of a scene.
HEATMAP_SIDE_PX = 256

Measurement = Callable[[], None]


def measure(workspace: Workspace, request: Request, device: str, on_progress: OnProgress = silent) -> None:
    """Store what is missing for the request's done runs. Runs whose weights are absent are passed over."""
    specs = [spec for spec in request.run_specs() if _has_weights(RunFolder.of(workspace, spec.id))]
    measurer = _Measurer(workspace, torch.device(device))
    measurements: list[Measurement] = []
    for dataset, info in request.splits.items():
        on_split = [spec for spec in specs if spec.split_id == info.id]
        measurements += measurer.missing_costs(on_split) + measurer.missing_figure_data(
            on_split, _mapped_runs(request, dataset, on_split)
        )
    for done, measurement in enumerate(measurements):
        on_progress("Measuring", done, len(measurements))
        with measurer.noting_problems():
            measurement()
        on_progress("Measuring", done + 1, len(measurements))
    if measurer.problems:
        raise UserError("\n  ".join(["Some finished runs could not be measured:", *dict.fromkeys(measurer.problems)]))


@torch.no_grad()
def heatmap(detector: YoloDetector, image_bgr: NDArray, imgsz: int) -> NDArray[np.float32]:
    """Return a coarse (height, width) map over the image, of the highest probability of any class at any level.

    This is a class activation map (Zhou et al., CVPR 2016): the last features, weighted by the classifier. A YOLO
    head's class branch ends in just that, a 1 x 1 convolution, so no gradient is needed and no layer is picked.
    """
    inputs, (params,) = prepare_images([image_bgr], imgsz, next(detector.parameters()).device)
    canvas_hw = inputs.shape[2], inputs.shape[3]
    _, scores = detector.decode(detector(inputs), canvas_hw)
    grids_hw = detector.map_sizes(canvas_hw)
    levels = scores[0].amax(1).cpu().split([rows * columns for rows, columns in grids_hw])

    upsampled = [
        functional.interpolate(level.view(1, 1, *grid_hw), scale_factor=stride, mode="bilinear")
        for level, grid_hw, stride in zip(levels, grids_hw, detector.strides, strict=True)
    ]
    size_hw, (height, width), top, left = params
    heat = torch.cat(upsampled).amax((0, 1))[top : top + height, left : left + width].numpy()
    stored_hw = resized_size(size_hw, min(imgsz, HEATMAP_SIDE_PX))
    return cv2.resize(heat, stored_hw[::-1], interpolation=cv2.INTER_AREA).astype(np.float32)


def _has_weights(folder: RunFolder) -> bool:
    return folder.state() == "done" and all(folder.weights(protocol).exists() for protocol in PROTOCOLS)


def _mapped_runs(request: Request, dataset: str, done: Sequence[RunSpec]) -> list[RunSpec]:
    """Find the first done seed of each model that a figure shows heat maps of."""
    figures = [figure for figure in figures_on(request.study, dataset) if figure.kind == "heatmaps"]
    models = [model for model in request.models(dataset) if any(model in figure.models for figure in figures)]
    wanted = {request.run_spec(model, dataset, request.seeds[0]).variant_id for model in models}
    return list({spec.variant_id: spec for spec in reversed(done) if spec.variant_id in wanted}.values())


class _Measurer:
    """The measurements that are missing, as functions to call. A dataset is read only if one of them needs it."""

    def __init__(self, workspace: Workspace, device: torch.device) -> None:
        self.problems: list[str] = []
        self._workspace, self._device = workspace, device
        self._sizes: dict[str, Size] = {}
        self._images: dict[SceneFolder, _Images] = {}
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

    def missing_costs(self, specs: Sequence[RunSpec]) -> list[Measurement]:
        """List one measurement for each seed, so that a new model is timed in turns with that seed's earlier ones."""
        costs = {spec.id: self._folder(spec).cost() for spec in specs}
        if all(costs.values()):
            return []
        # Speeds from two set-ups cannot share a table, so new runs bring the earlier ones to this one.
        stale = {run_id for run_id, cost in costs.items() if cost is None or self._setup.items() - dict(cost).items()}
        seeds = dict.fromkeys(spec.seed for spec in specs if spec.id in stale)
        return [partial(self._store_costs, [spec for spec in specs if spec.seed == seed]) for seed in seeds]

    def missing_figure_data(self, specs: Sequence[RunSpec], mapped: Sequence[RunSpec]) -> list[Measurement]:
        """List the scene images that are missing, and the missing heat maps of the `mapped` runs."""
        all_images = dict.fromkeys(map(self._images_of, specs))
        measurements: list[Measurement] = [images.store_scenes for images in all_images if not images.folder.load()]
        for spec, protocol in product(mapped, PROTOCOLS):
            scenes = self._images_of(spec).folder.load()
            if scenes is None or load_heatmaps(self._folder(spec), protocol, scenes) is None:
                measurements.append(partial(self._store_heatmaps, spec, protocol))
        return measurements

    def _store_costs(self, specs: Sequence[RunSpec]) -> None:
        loaded, networks = [], []
        for spec in specs:
            with self.noting_problems():
                trained = load_trained(self._workspace, spec, "strict")
                if spec.variant_id not in self._sizes:
                    self._sizes[spec.variant_id] = measure_size(trained)
                networks.append((deployed(trained, self._device), spec.recipe.imgsz))
                loaded.append(spec)
        speeds = time_in_turns(networks, self._images_of(specs[0]).timed) if networks else []
        for spec, speed in zip(loaded, speeds, strict=True):
            size = self._sizes[spec.variant_id]
            self._folder(spec).save_cost(Cost.model_validate(size._asdict() | speed._asdict() | self._setup))

    def _store_heatmaps(self, spec: RunSpec, protocol: ScoringProtocol) -> None:
        detector = place(load_trained(self._workspace, spec, protocol), self._device)
        if isinstance(detector, YoloDetector):
            images = self._images_of(spec).of_scenes
            maps = {index: heatmap(detector, image, spec.recipe.imgsz) for index, image in images.items()}
            save_heatmaps(self._folder(spec), protocol, maps)

    def _images_of(self, spec: RunSpec) -> "_Images":
        images = _Images(self._workspace, spec)
        return self._images.setdefault(images.folder, images)

    def _folder(self, spec: RunSpec) -> RunFolder:
        return RunFolder.of(self._workspace, spec.id)


class _Images:
    """The validation images that are timed on and shown, for all runs with this one's split and fraction."""

    def __init__(self, workspace: Workspace, spec: RunSpec) -> None:
        self.folder = SceneFolder.of(workspace, spec)
        self._workspace, self._spec = workspace, spec

    def store_scenes(self) -> None:
        for scene, image in zip(self._scenes.scenes, self.of_scenes.values(), strict=True):
            size_hw = resized_size(image.shape[:2], min(IMAGE_SIDE_PX, max(image.shape[:2])))
            smaller = cv2.resize(image, size_hw[::-1], interpolation=cv2.INTER_AREA)
            write_atomically(self.folder.image(scene), cv2.imencode(".jpg", smaller)[1].tobytes())
        self.folder.save(self._scenes)

    @cached_property
    def _split(self) -> Split:
        return take_fraction(load_split(self._workspace, self._spec.split_id), self._spec.recipe.fraction)

    @cached_property
    def _scenes(self) -> Scenes:
        return self.folder.load() or choose_scenes(self._split.val)

    @cached_property
    def of_scenes(self) -> dict[int, NDArray]:
        return {scene.val_index: self._read(self._split.val[scene.val_index]) for scene in self._scenes.scenes}

    @cached_property
    def timed(self) -> list[NDArray]:
        val = self._split.val
        return [self._read(sample) for sample in val[:: max(1, len(val) // TIMED_IMAGES)][:TIMED_IMAGES]]

    def _read(self, sample: Sample) -> NDArray:
        path = self._split.root / sample.path
        if not path.is_file() or file_sha256(path) != sample.sha256:
            raise UserError(
                f"{path} has moved or changed since the split was made. "
                f"Restore it, or say where the dataset is now: {split_command(self._split.info)}"
            )
        return read_image(path, self._split.info.pixels)
