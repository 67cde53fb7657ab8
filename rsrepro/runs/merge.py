"""Bring one workspace's runs into another.

The source is unchecked input. It is never written to, and each file is checked before it is copied. Its `code/` folder
stays behind, since that holds its owner's consent to run code. A finished run of the target is replaced only if it is
damaged.
"""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rsrepro.catalog.withhold import without_source
from rsrepro.errors import UserError
from rsrepro.files import file_sha256, replacing, write_atomically
from rsrepro.metrics.scores import PROTOCOLS
from rsrepro.records import Record, read_checksummed, write_checksummed
from rsrepro.runs.analysis import Analyses
from rsrepro.runs.examples import ExampleFolder
from rsrepro.runs.folder import SCORINGS, Result, RunFolder, list_runs
from rsrepro.runs.integrity import (
    checkpoint_steps,
    damaged_files,
    intact_example_files,
    is_intact_small_file,
    is_plain_file,
)
from rsrepro.runs.requests import SavedRequest, list_requests, named_runs, request_files
from rsrepro.runs.supplement import Supplements
from rsrepro.runs.tries import TRIES_FILE, carry_tries
from rsrepro.splits.info import list_splits
from rsrepro.splits.merge import copy_split, other_split_note
from rsrepro.studies.request import Request, RunSpec
from rsrepro.utils import OnProgress, silent
from rsrepro.workspace import Workspace

MergeStatus = Literal["added", "checkpoint added", "mended", "replaced", "same", "different", "running", "unfinished"]
"""`same` and `different` say how the target's own copy, which is kept, compares."""

_MARK_TEXT = (
    "This workspace holds results without weights, images or source code. `rsrepro merge` adds only results to it.\n"
)


@dataclass(frozen=True)
class Merged:
    """What a merge did with each run, and what it left out."""

    runs: dict[MergeStatus, list[RunSpec]] = field(default_factory=lambda: defaultdict(list))
    damage: list[str] = field(default_factory=list)  # What was left out because the source's copy cannot be trusted.
    notes: list[str] = field(default_factory=list)
    studies: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Publication:
    """What goes into a workspace that others will see. It never gets labels, images, paths or unfinished runs."""

    requests: Mapping[str, SavedRequest]  # By the stem of each one's file.
    has_detections: Callable[[RunSpec], bool] = lambda spec: False
    has_weights: bool = False
    shown: Callable[[RunSpec], RunSpec] = without_source  # Returns the spec as it may be published.
    run_ids: Collection[str] = ()


def merge(
    source: Workspace,
    target: Workspace,
    on_progress: OnProgress = silent,
    publication: Publication | None = None,
    *,
    with_detections: Callable[[RunSpec], bool] = lambda spec: False,
) -> Merged:
    """Add to the target what it lacks, and repair its damaged files. It can be interrupted and repeated.

    Args:
        source: Any workspace, in this format or an earlier one.
        target: The workspace to add to. It is created if need be.
        on_progress: Called after each run.
        publication: Limits what is added. Without it, a results-only target gets the results of every study.
        with_detections: Chooses the runs whose detections such a target then gets.

    Returns:
        What became of each of the source's runs.
    """
    source.require()
    if source.root == target.root:
        raise UserError(f"{source.root} is both the source and the target. Name another workspace.")
    Workspace.open(target.root, create=True)
    merger = _Merger(
        source, target, publication or (Publication({}, with_detections) if target.is_results_only else None)
    )
    if publication:
        for stem, saved in publication.requests.items():
            merger.skip_if_damaged(merger.add_request, stem, saved)
    else:
        for path in request_files(source):
            merger.skip_if_damaged(merger.merge_request, path)
    folders = list_runs(source)
    if merger.publication:
        wanted = publication.run_ids if publication else named_runs(source, merger.requests + list_requests(target))
        folders = [folder for folder in folders if folder.id in wanted]
    for done, folder in enumerate(folders, 1):
        merger.skip_if_damaged(merger.merge_run, folder.path)
        on_progress("Copying runs", done, len(folders))
    if not merger.publication:
        for path in sorted(path for store in (source.weights, source.reads) for path in store.glob("[0-9a-f]" * 64)):
            merger.skip_if_damaged(merger.merge_content, path)
        for path in sorted(source.scenes.glob("*/")):
            merger.skip_if_damaged(merger.merge_examples, path)
    # The other tries are counted from the requests, which were copied above.
    if (source.root / TRIES_FILE).exists() or publication:
        merger.skip_if_damaged(merger.merge_tries)
    merger.merged.studies.extend(sorted({request.study.name for request in merger.requests}))
    return merger.merged


def export_results(
    source: Workspace,
    folder: Path,
    on_progress: OnProgress = silent,
    *,
    requests: Mapping[str, SavedRequest] | None = None,
    with_detections: Callable[[RunSpec], bool] = lambda spec: False,
) -> Merged:
    """Write, or add to, a workspace of only the small records that tables and verdicts are made from.

    Args:
        source: Our workspace.
        folder: A new folder, or an earlier export.
        on_progress: Called after each run.
        requests: Those of one study, by the stem of each one's file. None takes all.
        with_detections: Chooses the runs whose detections go too.
    """
    source.require()
    target = Workspace.open(folder)
    if target.exists and not target.is_results_only:
        raise UserError(f"{target.root} is a full workspace. Export to another folder, or use rsrepro merge.")
    if not request_files(source):
        raise UserError(f"{source.root} has no results to export yet.")
    run_ids = named_runs(source, [saved.request for saved in requests.values()]) if requests else ()
    publication = Publication(requests, with_detections, run_ids=run_ids) if requests else None
    write_atomically(Workspace.open(folder, create=True).results_only_mark, _MARK_TEXT)
    return merge(source, target, on_progress, publication, with_detections=with_detections)


class _ReadOnlyRun(RunFolder):
    """A run of the source, which is never written to."""

    def write(self, name: str, record: Record) -> None:
        """Keep nothing, not even an analysis that had to be computed."""


class _Merger:
    """One merge in progress. Its `merge_*` methods raise `_DamagedError` for what they leave out."""

    def __init__(self, source: Workspace, target: Workspace, publication: Publication | None) -> None:
        self.merged, self.publication, self.requests = Merged(), publication, list[Request]()
        self._source, self._target, self._records_only = source, target, publication is not None
        self._analyses = Analyses(source if self._records_only else target)  # Whichever has the labels.
        self._supplements = Supplements(source)
        self._split_problems: dict[str, str | None] = {}
        self._own_splits = []
        with suppress(UserError):  # One may be damaged, and this merge may repair it.
            self._own_splits = list_splits(target)

    def skip_if_damaged(self, merge_one: Callable[..., None], *arguments: object) -> None:
        try:
            merge_one(*arguments)
        except _DamagedError as damage:
            if str(damage) not in self.merged.damage:
                self.merged.damage.append(str(damage))

    def merge_request(self, path: Path) -> None:
        with _reading(path):
            saved = read_checksummed(path, SavedRequest, path.stem) if is_plain_file(path) else None
            if saved is None or not saved.request.id:  # Computing the id shows that its parts fit together.
                raise _DamagedError(f"{path} is damaged.")
        self.add_request(path.stem, saved)

    def add_request(self, stem: str, saved: SavedRequest) -> None:
        for split in saved.request.splits.values():
            self._merge_split(split.id)
            if (note := other_split_note(self._own_splits, split)) and note not in self.merged.notes:
                self.merged.notes.append(note)
        self.requests.append(saved.request)
        if self._records_only:
            saved = without_source(_without_location(saved) if self._target.is_results_only else saved)
        ours = self._target.requests / f"{stem}.json"
        if self._should_overwrite(saved, read_checksummed(ours, SavedRequest, stem)):
            write_checksummed(ours, saved, stem)

    def merge_run(self, path: Path) -> None:
        theirs, ours = _ReadOnlyRun(path), RunFolder.of(self._target, path.name)
        with _reading(path):
            if strange := [file for file in path.glob("[!.]*") if not is_plain_file(file)]:
                raise _DamagedError(f"{strange[0]} is a link or something else than a file.")
            spec, result = theirs.spec(), theirs.result()
            if result is None and theirs.record_path("result").exists():
                raise _DamagedError(f"{theirs.record_path('result')} is damaged.")
            if spec is None and result is None and not theirs.checkpoint.exists():
                return
            if spec is None or spec.id != theirs.id:
                raise _DamagedError(f"{theirs.record_path('spec')} is damaged, or belongs to another run.")
        self._merge_split(spec.split_id)
        spec = self.publication.shown(spec) if self.publication else spec
        self.merged.runs[self._merge_files(theirs, ours, spec, result)].append(spec)

    def merge_content(self, path: Path) -> None:
        """Copy a file that is named by its SHA-256."""
        ours, sha256 = self._target.root / path.parent.name / path.name, path.name
        if ours.exists() and file_sha256(ours) == sha256:
            return
        if not is_plain_file(path) or file_sha256(path) != sha256:
            raise _DamagedError(f"{path} is not the file that its name says.")
        _copy([path], ours.parent)

    def merge_tries(self) -> None:
        splits = [split for request in self.requests for split in request.splits.values()]
        shown = {name for split in splits for name in (split.dataset, split.id)}
        with _reading(self._source.root / TRIES_FILE):
            # Even the name of another dataset may be a secret.
            carry_tries(
                self._source,
                self._target,
                lambda each: not self.publication or bool({each.dataset, each.split_id} & shown),
            )

    def merge_examples(self, path: Path) -> None:
        ours = ExampleFolder(self._target.scenes / path.name)
        if intact_example_files(ours) is None:
            with _reading(path):
                files = intact_example_files(ExampleFolder(path))
            if files is None:
                raise _DamagedError(f"{path} is damaged.")
            _copy(files, ours.path)

    def _should_overwrite(self, theirs: Record, ours: Record | None) -> bool:
        """Tell whether to store their record. A full workspace prefers it with source code, and an export without."""
        if ours is None:
            return True
        we_have_source, they_have_source = (without_source(record) != record for record in (ours, theirs))
        return we_have_source != they_have_source and we_have_source == self._records_only

    def _merge_split(self, split_id: str) -> None:
        if split_id not in self._split_problems:
            self._split_problems[split_id] = None
            try:
                if not re.fullmatch("[0-9a-f]{16}", split_id):
                    raise UserError(f"{split_id!r} is not the id of a split.")
                copy_split(self._source, self._target, split_id, results_only=self._records_only)
            except UserError as error:
                self._split_problems[split_id] = f"A split, with its runs: {error}"
        if problem := self._split_problems[split_id]:
            raise _DamagedError(problem)

    def _merge_files(self, theirs: RunFolder, ours: RunFolder, spec: RunSpec, result: Result | None) -> MergeStatus:
        if result is None and (self._records_only or not theirs.checkpoint.exists()):
            return "unfinished"
        # Locking would leave a lock file among what is to be published.
        lock = nullcontext(ours.state() != "running") if self._records_only else ours.lock()
        with lock as is_free:
            if not is_free:
                return "running"
            own_result = ours.result()
            if result is None:
                return "unfinished" if own_result else _merge_checkpoint(theirs, ours, spec)
            if own_result == result:
                return self._complete_run(theirs, ours, spec, result)
            if own_result and not self._should_replace(theirs, ours, spec, own_result):
                return "different"
            self._add_run(theirs, ours, spec, result)
            return "replaced" if own_result else "added"

    def _add_run(self, theirs: RunFolder, ours: RunFolder, spec: RunSpec, result: Result) -> None:
        files = self._large_files(theirs, spec)
        self._require_intact(theirs, spec, result, files)
        ours.begin(spec)
        _copy(files, ours.path)
        self._merge_derived(theirs, ours, spec)
        _copy([theirs.record_path("result")], ours.path)  # Last, since it makes the run final.
        ours.drop_checkpoint()

    def _complete_run(self, theirs: RunFolder, ours: RunFolder, spec: RunSpec, result: Result) -> MergeStatus:
        """Copy the files that the target lacks or has damaged. An equal result means that the training was the same."""
        our_files = self._large_files(ours, spec)
        damaged = _names(damaged_files(ours, spec, result, our_files, self._analyses))
        intact = _names(our_files) - damaged
        files = [path for path in self._large_files(theirs, spec) if path.name not in intact]
        self._require_intact(theirs, spec, result, files)
        lacks_spec = ours.spec() is None
        if self._should_overwrite(spec, ours.spec()):
            ours.write("spec", spec)
        _copy(files, ours.path)
        self._merge_derived(theirs, ours, spec)
        ours.drop_checkpoint()
        return "mended" if lacks_spec or damaged & _names(files) else "same"

    def _should_replace(self, theirs: RunFolder, ours: RunFolder, spec: RunSpec, own_result: Result) -> bool:
        """Tell whether the target's own copy of a run is damaged, and the source has every kind of file that it has."""
        our_files = self._large_files(ours, spec)
        is_damaged = bool(damaged_files(ours, spec, own_result, our_files, self._analyses))
        return is_damaged and _names(our_files) <= _names(self._large_files(theirs, spec))

    def _require_intact(self, theirs: RunFolder, spec: RunSpec, result: Result, files: list[Path]) -> None:
        if damage := damaged_files(theirs, spec, result, files, self._analyses):
            raise _DamagedError(f"{damage[0]} is damaged, or belongs to another run.")

    def _merge_derived(self, theirs: RunFolder, ours: RunFolder, spec: RunSpec) -> None:
        """Copy what can be made again from the rest. A damaged one is passed over."""
        heatmaps = () if self._records_only else theirs.path.glob("*-heatmaps.npz")
        paths = [theirs.record_path("cost"), *theirs.analysis_files(), *heatmaps]
        lacking = [path for path in paths if not is_intact_small_file(ours.path / path.name)]
        _copy(filter(is_intact_small_file, lacking), ours.path)
        self._supplements.copy(theirs, ours, spec)
        if not self._records_only:
            return
        # Older runs have no replicate scores yet, and a results-only workspace could never compute them.
        for protocol, subset in SCORINGS:
            if not ours.analysis(protocol, subset) and (made := self._analyses.of(theirs, spec, protocol, subset)):
                ours.save_analysis(protocol, subset, made)

    def _large_files(self, folder: RunFolder, spec: RunSpec) -> list[Path]:
        """List the weights and detections that the folder has and that the target takes."""
        paths = folder.detection_files() if not self.publication or self.publication.has_detections(spec) else []
        if not self.publication or self.publication.has_weights:
            paths += map(folder.weights, PROTOCOLS)
        return [path for path in paths if path.exists()]


class _DamagedError(Exception):
    """Something of the source's cannot be trusted, and is left out."""


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Raise `_DamagedError` for a record that cannot be read, or whose parts do not fit together."""
    try:
        yield
    except UserError as error:
        raise _DamagedError(str(error)) from error
    except (OSError, ValueError, LookupError, StopIteration) as error:
        raise _DamagedError(f"{path} cannot be read: {error!r}") from error


def _merge_checkpoint(theirs: RunFolder, ours: RunFolder, spec: RunSpec) -> MergeStatus:
    if (steps := checkpoint_steps(theirs)) is None:
        raise _DamagedError(f"{theirs.checkpoint} is damaged, or belongs to another run.")
    if (own_steps := checkpoint_steps(ours)) is not None and own_steps >= steps:
        return "unfinished"
    ours.begin(spec)
    _copy([theirs.checkpoint, *filter(is_intact_small_file, [theirs.record_path("progress")])], ours.path)
    return "checkpoint added"


def _without_location(saved: SavedRequest) -> SavedRequest:
    """Drop the path of a study's file, which may name a person or a machine."""
    study = Path(saved.request.paper)
    request = saved.request.replace(
        paper=study.name if study.is_absolute() else saved.request.paper, study_file="", runs=saved.request.runs
    )
    return saved.model_copy(update={"request": request})


def _names(paths: Iterable[Path]) -> set[str]:
    return {path.name for path in paths}


def _copy(paths: Iterable[Path], folder: Path) -> None:
    for path in paths:
        with path.open("rb") as reading, replacing(folder / path.name) as writing:
            shutil.copyfileobj(reading, writing)
