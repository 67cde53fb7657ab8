"""Define the records that are stored for a run, and read, write and lock the run's folder."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import safetensors
from pydantic import Field

from rsrepro.errors import UserError, summarise_error
from rsrepro.files import file_sha256, is_locked, try_lock
from rsrepro.metrics.scores import PROTOCOLS, Accuracy, ErrorKind, ScoredSubset, Scores, ScoringProtocol
from rsrepro.records import Record, RecordT, arrays_checksum, intact_json, read_checksummed, write_checksummed
from rsrepro.runs.cost import Cost
from rsrepro.studies.request import RunSpec
from rsrepro.workspace import Workspace

if TYPE_CHECKING:
    from numpy.typing import NDArray

LOCK_TIMEOUT_SECONDS = 0.25
"""A process that wants to train a run waits this long for its lock, since `status` also takes it for a moment."""

RunState = Literal["done", "diverged", "running", "pending", "failed", "damaged"]
FINAL_STATES = ("done", "diverged")
"""Runs in any other state are trained by the next command that asks for them."""

SCORINGS = tuple(product(PROTOCOLS, get_args(ScoredSubset)))
"""Each protocol with each subset that a run can be scored on."""

_CHECKPOINT_OF: dict[ScoringProtocol, str] = {"paper": "best", "strict": "last"}

LossTerms = tuple[float, ...]
"""Means over batches, in the order of `Result.loss_names`. Terms that only later epochs have are missing at the end."""


class DamagedTensors(UserError):
    """A file of tensors that cannot be read, or that does not match its checksum."""


class Epoch(Record):
    """One epoch's losses and validation scores."""

    train_loss: LossTerms
    val_loss: LossTerms | None = None
    accuracy: Accuracy | None = None  # By the `paper` rule. None where the epoch was not validated.


class Environment(Record):
    """The machine and the libraries that trained a run. They are recorded, and are not part of its identity."""

    device: str  # The GPU's or CPU's product name.
    cpu: str
    system: str
    threads: int
    workers: int
    versions: dict[str, str]  # python, rsrepro, torch, torchvision, ultralytics, and cuda where it was used.


class Result(Record):
    """A run's final record. A diverged run has no scores, best epoch or weights, and its history stops early."""

    status: Literal["done", "diverged"]
    scores: dict[ScoringProtocol, Scores]  # On the validation subset.
    best_epoch: int | None  # Counted from 1.
    history: tuple[Epoch, ...]
    initial_weights_sha256: str
    weights_sha256: str | None
    train_seconds: float  # Wall time of its cohort, over all resumptions.
    environment: Environment
    # Runs that stored no names had three terms, of which the third is DFL only if their head has it.
    loss_names: tuple[str, ...] = ("box", "class", "DFL")
    transferred_share: float | None = None  # Of its parameters, those that started from pretrained weights.
    test_scores: dict[ScoringProtocol, Scores] = Field(default_factory=dict)  # Empty without a test subset.
    # For a tiled split: on the source images, once their tiles' detections are merged.
    whole_scene_scores: dict[ScoredSubset, dict[ScoringProtocol, Scores]] = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict)  # The SHA-256 of its weights and detections, by file name.

    def scores_on(self, subset: ScoredSubset) -> dict[ScoringProtocol, Scores]:
        return self.test_scores if subset == "test" else self.scores

    def lists(self, path: Path) -> bool:
        """Tell whether a file of weights or detections is the very one that this result was made from."""
        return file_sha256(path) == self.files.get(path.name)

    def loss_curves(self, subset: str) -> dict[str, list[float | None]]:
        """Return each term's "train" or "val" loss by epoch, or None. A term that is always 0 is left out."""
        epochs = [dict(zip(self.loss_names, getattr(e, f"{subset}_loss") or (), strict=False)) for e in self.history]
        curves = {name: [terms.get(name) for terms in epochs] for name in self.loss_names}
        return {name: values for name, values in curves.items() if any(values)}


class Analysis(Record):
    """What a report needs of one checkpoint on one subset, besides its scores. The detections can give it again."""

    draws: str  # An id of the bootstrap's draws. Only runs with the same draws may be paired.
    scenes: int  # How many scenes the bootstrap drew from.
    map50: tuple[float, ...]  # In each draw.
    map50_95: tuple[float, ...]
    lost_map50: dict[ErrorKind, float]  # What fixing each kind of error alone would gain.
    # For each class that has objects, at IoU 0.5 and at the recalls 0, 0.01 ... 1.
    precision: tuple[tuple[float, ...] | None, ...]
    class_scenes: tuple[int, ...] = ()  # For each class, how many scenes hold an object of it.


class Supplement(Record):
    """Further figures of one checkpoint on one subset. A figure that is absent or None is not known."""

    scores: dict[str, float | None] = Field(default_factory=dict)  # Here None means that there was no such object.
    class_scenes: tuple[float, ...] | None = None  # For each class, the effective number of its scenes.
    seen_images: int | None = None  # The scored images that the run's pretrained weights were trained on.


class Progress(Record):
    """How far training has come. It is only displayed, since a run resumes from its checkpoint."""

    step: int
    total_steps: int
    map50: float | None = None  # At the latest validation.


class Failure(Record):
    """Why the last attempt ended. The next training command tries again."""

    error: str  # A message, a traceback, or one and then the other.

    @property
    def summary(self) -> str:
        return summarise_error(self.error)


@dataclass(frozen=True)
class RunFolder:
    """One run's folder in a workspace. It need not exist yet.

    A record that is missing or damaged reads as None, and `state` tells which.
    """

    path: Path

    @classmethod
    def of(cls, workspace: Workspace, run_id: str) -> "RunFolder":
        return cls(workspace.runs / run_id)

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def spare_checkpoint(self) -> Path:
        """A second copy, which exists only where checkpoints are overwritten and so can be left half written."""
        return self.path / "checkpoint.spare"

    def weights(self, protocol: ScoringProtocol) -> Path:
        return self.path / f"{_CHECKPOINT_OF[protocol]}.safetensors"

    def detections(self, protocol: ScoringProtocol, subset: ScoredSubset = "val") -> Path:
        return self.path / f"{_prefix(protocol, subset)}-detections.npz"

    def detection_files(self) -> list[Path]:
        """List every file of detections that a run can have."""
        return [self.detections(protocol, subset) for protocol, subset in SCORINGS]

    def analysis_files(self) -> list[Path]:
        """List every file of an `Analysis` that a run can have. They are small, checksummed records."""
        return [self.record_path(f"{_prefix(protocol, subset)}-analysis") for protocol, subset in SCORINGS]

    def unfinished_files(self) -> list[Path]:
        """List the files that a run needs only until it is final."""
        return [self.checkpoint, self.spare_checkpoint, self.record_path("progress")]

    def record_path(self, name: str) -> Path:
        return self.path / f"{name}.json"

    def read(self, name: str, kind: type[RecordT]) -> RecordT | None:
        return read_checksummed(self.record_path(name), kind, self.id)

    def write(self, name: str, record: Record) -> None:
        write_checksummed(self.record_path(name), record, self.id)

    def spec(self) -> RunSpec | None:
        spec = self.read("spec", RunSpec)
        return spec.model_copy(update={"stored_id": self.id}) if spec and not spec.stored_id else spec

    def result(self) -> Result | None:
        return self.read("result", Result)

    def analysis(self, protocol: ScoringProtocol, subset: ScoredSubset) -> Analysis | None:
        """Read an analysis as it was stored. `Analyses.of` also checks its draws, and computes one that is missing."""
        return self.read(f"{_prefix(protocol, subset)}-analysis", Analysis)

    def cost(self) -> Cost | None:
        return self.read("cost", Cost)

    def failure(self) -> Failure | None:
        return self.read("failure", Failure)

    def progress(self) -> Progress | None:
        return self.read("progress", Progress)

    def state(self, timeout_seconds: float = 0.0) -> RunState:
        """Tell where the run stands. It is running if its lock is still held after `timeout_seconds`."""
        if not self.path.exists():
            return "pending"
        if final := self._final_state():
            return final
        if is_locked(self._lock_path, timeout_seconds):
            return "running"
        if final := self._final_state():  # It finished between the two checks.
            return final
        if self.record_path("failure").exists():
            return "failed"
        return "damaged" if self.record_path("result").exists() else "pending"

    def lock(self) -> AbstractContextManager[bool]:
        """Lock the run for writing. The context yields False if another process has the lock."""
        self.path.mkdir(parents=True, exist_ok=True)
        return try_lock(self._lock_path, LOCK_TIMEOUT_SECONDS)

    def begin(self, spec: RunSpec) -> None:
        """Start an attempt while holding the lock: keep the checkpoint, and clear the rest of earlier attempts."""
        for path in self.path.glob("*"):
            if path.suffix in (".partial", ".json", ".npz", ".safetensors") and path not in self.unfinished_files():
                path.unlink()
        self.write("spec", spec)

    def fail(self, error: str) -> None:
        self.write("failure", Failure(error=error))

    def finish(self, result: Result) -> None:
        """Make the run final. Its weights and detections must be on disk already."""
        paths = [*map(self.weights, PROTOCOLS), *self.detection_files()]
        files = {path.name: file_sha256(path) for path in paths if path.exists()}
        self.write("result", result.model_copy(update={"files": files}))
        self.drop_checkpoint()

    def drop_checkpoint(self) -> None:
        if self.spare_checkpoint.exists():  # Empty both first, or a cloud drive's bin would keep their content.
            for path in (self.checkpoint, self.spare_checkpoint):
                path.write_bytes(b"")
        for path in self.unfinished_files():
            path.unlink(missing_ok=True)

    def save_analysis(self, protocol: ScoringProtocol, subset: ScoredSubset, analysis: Analysis) -> None:
        self.write(f"{_prefix(protocol, subset)}-analysis", analysis)

    def save_cost(self, cost: Cost) -> None:
        self.write("cost", cost)

    def _final_state(self) -> RunState | None:
        if (result_json := intact_json(self.record_path("result"), self.id)) is None:
            return None
        # Parsing the histories of a thousand runs would take seconds.
        return "diverged" if b'"status":"diverged"' in result_json else "done"

    @property
    def _lock_path(self) -> Path:
        return self.path / "claim.lock"


def read_tensors(path: Path) -> tuple[dict[str, "NDArray"], str]:
    """Read a checkpoint or a file of weights, without torch. Return its arrays and its JSON note."""
    try:
        with safetensors.safe_open(path, "np") as file:
            arrays, header = {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
    except (TypeError, safetensors.SafetensorError) as error:  # NumPy lacks some of the format's types.
        raise DamagedTensors(f"{path} is damaged: {error}") from error
    note = header.get("note", "")
    if header.get("sha256") != arrays_checksum(arrays, note):
        raise DamagedTensors(f"{path} is damaged: its content does not match its checksum.")
    return arrays, note


def supplement_name(protocol: ScoringProtocol, subset: ScoredSubset) -> str:
    return f"{protocol}-{subset}-supplement"


def list_runs(workspace: Workspace) -> list[RunFolder]:
    """List every run that was ever started here, whatever its state, in order of id."""
    return [RunFolder(path) for path in sorted(workspace.runs.glob("[0-9a-f]" * 16))]


def _prefix(protocol: ScoringProtocol, subset: ScoredSubset) -> str:
    return f"{_CHECKPOINT_OF[protocol]}-test" if subset == "test" else _CHECKPOINT_OF[protocol]
