"""Score the runs that Ultralytics' own trainer has made, store them as runs of the workspace, and write their study."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from rsrepro.catalog.fork import fork_package
from rsrepro.catalog.imported import Imported
from rsrepro.catalog.spec import ModelSpec, Observed
from rsrepro.datasets.parts import CONFLICT, training_samples
from rsrepro.datasets.read import read_dataset
from rsrepro.datasets.record import Dataset
from rsrepro.errors import UserError
from rsrepro.evaluation.checkpoint import Checkpoint
from rsrepro.evaluation.evaluate import class_ids_in, detect_subset, respelt
from rsrepro.evaluation.formats import Outputs
from rsrepro.evaluation.trainer_folder import TrainerFolder, find_folders
from rsrepro.files import file_sha256
from rsrepro.launch.gpus import working_gpu
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.metrics.scores import ScoredSubset, ScoringProtocol
from rsrepro.metrics.scoring import accuracy
from rsrepro.models.fuse import fused
from rsrepro.models.reads import replaying
from rsrepro.records import digest
from rsrepro.runs.analysis import store_scores
from rsrepro.runs.folder import Environment, Result, RunFolder
from rsrepro.runs.requests import save_request
from rsrepro.splits.features import ImageFile
from rsrepro.splits.groups import linked_to_first
from rsrepro.splits.info import current_info, find_split
from rsrepro.splits.make import make_split
from rsrepro.splits.overlap import find_overlap
from rsrepro.splits.split import Split
from rsrepro.splits.store import load_split, verify_content
from rsrepro.studies.imported import ImportedRow, Member, group_runs, study_text
from rsrepro.studies.load import check_study_name, study_name
from rsrepro.studies.plan import plan
from rsrepro.studies.request import RunSpec
from rsrepro.training.checkpoint import save_tensors, tensors_sha256
from rsrepro.training.measure import measure
from rsrepro.training.state import weights_of
from rsrepro.utils import OnProgress, silent
from rsrepro.workspace import Workspace
from rsrepro.yaml_reader import read_yaml

LOWEST_SHARE = 0.8
"""A run that reaches less than this share of the trainer's own mAP50, on the same images, has been misread."""


class ImportedStudy(NamedTuple):
    path: Path
    split: str  # Its name.
    rows: list[ImportedRow]  # With the baseline first.


@dataclass
class Import:
    """What `rsrepro import` did. There is a study for each split that runs were scored on."""

    studies: list[ImportedStudy] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)  # Each folder, with the reason.


def import_runs(
    workspace: Workspace,
    paths: Sequence[Path],
    dataset: str | None = None,
    fork: Path | None = None,
    name: str | None = None,
    device: str | None = None,
    on_progress: OnProgress = silent,
) -> Import:
    """Import runs. `api.import_runs` describes the arguments. A folder that cannot be imported stops no other."""
    check_study_name(name)
    importer, done = _Importer(workspace, dataset, fork and fork_package(fork), device, on_progress), Import()
    folders, by_split = find_folders(list(paths)), dict[str, list[str]]()
    for number, path in enumerate(folders):
        on_progress("Importing", number, len(folders))
        try:
            split, run_id = importer.store(TrainerFolder(path))
            by_split.setdefault(split.info.name, []).append(run_id)
        except UserError as problem:
            done.skipped[path] = str(problem).replace(f"{path}/", "")
    on_progress("Importing", len(folders), len(folders))
    for split_name, ids in by_split.items():
        stem = name if name and len(by_split) == 1 else study_name(Path(f"{name or 'imported'}-{split_name}.yaml"))
        done.studies.append(_write_study(workspace, workspace.studies / f"{stem}.yaml", split_name, ids))
    gpu = working_gpu(device)
    for study in done.studies:
        seeds = sorted({member.spec.seed for row in study.rows for member in row.members})
        request = plan(workspace, str(study.path), seeds=seeds, datasets=[study.split])
        request = save_request(workspace, request if gpu and gpu.has_half_precision else request.without_amp())
        measure(workspace, request, gpu.device if gpu else "cpu", on_progress)
    return done


def _write_study(workspace: Workspace, path: Path, split_name: str, ids: list[str]) -> ImportedStudy:
    """Write the study, which keeps the runs that it had on this split. A file that the user has edited stays."""
    outputs, info = Outputs(workspace), find_split(workspace, split_name)
    try:
        outputs.check([path])
    except UserError:
        raise UserError(
            f"{path} has been edited, and is left as it is. The runs are stored: repeat this command with another "
            "--name, and copy the lines that you want."
        ) from None
    earlier = [run_id for row in read_yaml(path)["imported"].values() for run_id in row] if path.exists() else []
    members: dict[tuple[str, str], Member] = {}
    for run_id in [*earlier, *ids]:
        with suppress(UserError):  # An earlier run may have been removed.
            if (member := Member.read(workspace, run_id)).spec.split_id == info.id:
                result = RunFolder.of(workspace, run_id).result()
                # A copy of a folder is the same run, and so is a run that is imported with a newer fork.
                members[member.origin.network, (result and result.weights_sha256) or run_id] = member
    rows = group_runs(list(members.values()))
    outputs.write(path, study_text(rows, info.dataset).encode())
    return ImportedStudy(path, split_name, rows)


class _Importer:
    """The scorer of one command's runs. It reads each dataset once."""

    def __init__(
        self, workspace: Workspace, dataset: str | None, fork: Path | None, device: str | None, on_progress: OnProgress
    ) -> None:
        self._workspace, self._fork, self._device, self._on_progress = workspace, fork, device, on_progress
        self._datasets: dict[tuple[Path, bool], Dataset | UserError] = {}
        self._places: dict[Dataset, tuple[Split, int]] = {}
        self._split: Split | None = None
        if dataset is not None:
            if (info := find_split(workspace, dataset)).folds:
                raise UserError(f"{info.name} has folds, and imported runs did not train on them. Name another split.")
            self._split = replace(load_split(workspace, info.id), info=info)
            verify_content(workspace, self._split, on_progress)

    def store(self, source: TrainerFolder) -> tuple[Split, str]:
        """Score a run, unless the workspace has it already. Return the split that it is scored on, and its id."""
        best, last = source.checkpoints()
        data = self._own_data(source, last)
        split, seen = self._scored_on(data) if data else (self._split, None)
        assert split
        class_ids = class_ids_in(split.info, respelt(last.classes, split.info), last.oriented, "run")
        with replaying(self._workspace, ModelSpec(name="", observed=Observed())):  # The workspace keeps any fork.
            part, detector = last.build(self._fork)
        recipe, trained = source.recipe(last.recipe), data and sorted(each.sha256 for each in training_samples(data))
        data_name = f"{len(trained):,} images, {digest(trained)[:4]}" if trained else str(source.arguments.get("data"))
        origin = Imported(
            folder=source.path.name,
            network=last.structure,
            start_file=source.start_file,
            settings=source.settings() | {"release": str(last.notes.get("version") or "unknown"), "data": data_name},
            recipe=recipe.model_dump(),
            classes=tuple(split.info.classes[index] for index in class_ids),
            seen_images=seen,
            stretches_images=last.stretches_images,
        )
        name = re.sub(r"[^\w.]+", "-", source.path.name.lower()).strip("-.") or "run"
        part = part.model_copy(update={"name": name, "imported": origin})
        model = ModelSpec(name=name, custom=(part,), oriented=last.oriented)
        model = model.model_copy(update={"observed": Observed() if model.fork else None})
        content = [origin.model_dump(exclude={"folder"}), part.identity(), *map(file_sha256, source.files.values())]
        run_id = digest([split.info.id, source.seed, content])
        spec = RunSpec(split_id=split.info.id, model=model, recipe=recipe, seed=source.seed, stored_id=run_id)
        folder, history = RunFolder.of(self._workspace, run_id), source.history()
        if folder.state() == "done" and folder.spec() and folder.weights("strict").exists():
            return split, run_id

        weights, found = {}, dict[ScoringProtocol, dict[ScoredSubset, Detections]]()
        by_content: dict[str, dict[ScoredSubset, Detections]] = {}
        protocols: dict[ScoringProtocol, Checkpoint] = {"paper": best, "strict": last}
        for protocol, checkpoint in protocols.items():
            checkpoint.load_into(detector)
            weights[protocol] = {key: tensor.clone() for key, tensor in weights_of(detector, {}).items()}
            if (sha256 := tensors_sha256(dict(detector.state_dict()))) not in by_content:
                by_content[sha256], deployed = {}, fused(detector)
                for subset in ("val", "test") if split.test else ("val",):
                    raw = detect_subset(deployed, recipe, split, subset, self._device, silent)
                    by_content[sha256][subset] = replace(raw, class_ids=class_ids[raw.class_ids])
            found[protocol] = by_content[sha256]
        if data and _has_own_validation(source, data, split):
            _check_against_trainer(source, found["strict"]["val"], split)

        with folder.lock() as is_ours:
            if not is_ours:
                raise UserError("Another command is importing it.")
            folder.begin(spec)
            for protocol, tensors in weights.items():
                save_tensors(folder.weights(protocol), tensors)
            versions = {"ultralytics": origin.settings["release"]}
            result = Result(
                status="done",
                **store_scores(folder, split, found),
                best_epoch=source.best_epoch(best),
                history=tuple(history),
                loss_names=source.loss_names,
                initial_weights_sha256="",
                weights_sha256=sha256,
                train_seconds=source.seconds,
                environment=Environment(device="elsewhere", cpu="", system="", threads=0, workers=0, versions=versions),
            )
            folder.finish(result)
        return split, run_id

    def _own_data(self, source: TrainerFolder, checkpoint: Checkpoint) -> Dataset | None:
        """Read the dataset that a run names. Without it, the run can be scored only on a split that the user names."""
        problem = f"{source.arguments.get('data')} is not on this machine."
        for file in source.data_files():
            if (key := (file, checkpoint.oriented)) not in self._datasets:
                try:
                    self._datasets[key] = read_dataset(str(file), file, self._on_progress, oriented=key[1])
                except UserError as error:
                    self._datasets[key] = error
            if isinstance(data := self._datasets[key], Dataset) and data.classes == checkpoint.classes:
                return data
            problem = f"{file} has other classes than the run." if isinstance(data, Dataset) else str(data)
        if self._split is None:
            raise UserError(f"Its data cannot be read, so name a split with --dataset. {problem}")
        return None

    def _scored_on(self, data: Dataset) -> tuple[Split, int]:
        """Return the split for runs on this data, and how many of its scored images they trained on."""
        if data not in self._places:
            if self._split:
                self._places[data] = self._split, self._seen_images(data, self._split)
            else:
                self._places[data] = self._own_lists(data), 0
        return self._places[data]

    def _own_lists(self, data: Dataset) -> Split:
        """Make a split of a dataset's own lists, under a name that no other dataset has."""
        if CONFLICT in data.parts.values():
            raise UserError("Its data has images in both training and validation. Name a split with --dataset.")
        file = Path(data.name)
        stem = file.parent.name if file.stem.lower() in ("data", "dataset") else file.stem
        stem = re.sub(r"[\W_]+", "-", stem).strip("-")[:60] or "data"
        ours = {(sample.sha256, data.parts.get(sample.path) == "train") for sample in data.samples}
        for name in (f"{stem}-lists{f'-{number}' if number > 1 else ''}" for number in count(1)):
            if not (info := current_info(self._workspace, name)):
                break
            if not info.folds and info.oriented == data.oriented:
                split = load_split(self._workspace, info.id)
                if {(x.sha256, subset == "train") for subset, some in split.subsets.items() for x in some} == ours:
                    break
        return make_split(
            self._workspace, name, file, name=name, official=True, oriented=data.oriented, on_progress=self._on_progress
        ).split

    def _seen_images(self, data: Dataset, split: Split) -> int:
        """Count the scored images that overlap one which the runs trained on, and which the split does not train on."""
        scored, ours = split.test or split.val, {sample.sha256 for sample in split.train}
        if not (others := [sample for sample in training_samples(data) if sample.sha256 not in ours]):
            return 0
        images = [ImageFile(sample, data.root, data.pixels, self._workspace.cache) for sample in others]
        images += [ImageFile(sample, split.root, split.info.pixels, self._workspace.cache) for sample in scored]
        links = find_overlap(images, self._on_progress, by_name=False).overlapping
        return int(linked_to_first(len(others), len(scored), links).sum())


def _has_own_validation(source: TrainerFolder, data: Dataset, split: Split) -> bool:
    """Tell whether the trainer scored the split's validation images, and at the usual low confidence."""
    own = {sample.sha256 for sample in data.samples if data.parts.get(sample.path) == "val"}
    is_usual = source.arguments.get("split", "val") == "val" and source.arguments.get("conf") in (None, 0.001)
    return is_usual and own == {sample.sha256 for sample in split.val}


def _check_against_trainer(source: TrainerFolder, found: Detections, split: Split) -> None:
    """Refuse a run that scores far lower here. A fork may have changed what a layer does, and kept its name."""
    theirs = next((epoch.accuracy.map50 for epoch in reversed(source.history()) if epoch.accuracy), 0)
    if (ours := accuracy(found, Labels.of(split.val)).map50) < LOWEST_SHARE * theirs - 0.02:
        raise UserError(
            f"Its last weights reach an mAP50 of {100 * ours:.1f} here, and of {100 * theirs:.1f} in results.csv. "
            "Its labels have changed, or its layers work in another way. Name any fork that it comes from with --fork."
        )
