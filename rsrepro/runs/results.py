"""Define the records that are stored for a run."""

from typing import Literal

from pydantic import Field

from rsrepro.errors import summarise_error
from rsrepro.metrics.scores import Accuracy, ErrorKind, ScoredSubset, Scores, ScoringProtocol
from rsrepro.records import Record

LossTerms = tuple[float, float, float]
"""Box, class, and the detector's third term (DFL for YOLOv8), each a mean over batches."""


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
    transferred_share: float | None = None  # Of its parameters, those that started from pretrained weights.
    test_scores: dict[ScoringProtocol, Scores] = Field(default_factory=dict)  # Empty without a test subset.
    # For a tiled split: on the uncut scenes, once their tiles' detections are merged.
    whole_scene_scores: dict[ScoredSubset, dict[ScoringProtocol, Scores]] = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict)  # The SHA-256 of its weights and detections, by file name.

    def scores_on(self, subset: ScoredSubset) -> dict[ScoringProtocol, Scores]:
        return self.test_scores if subset == "test" else self.scores


class Analysis(Record):
    """What a report needs of one checkpoint on one subset, besides its scores. The detections can give it again."""

    draws: str  # Names the bootstrap's draws. Only runs with the same name may be paired.
    scenes: int  # How many there were to draw from.
    map50: tuple[float, ...]  # In each draw.
    map50_95: tuple[float, ...]
    lost_map50: dict[ErrorKind, float]  # What mending each kind of error alone would gain.
    # For each class that has objects, at IoU 0.5 and at the recalls 0, 0.01 ... 1.
    precision: tuple[tuple[float, ...] | None, ...]
    class_scenes: tuple[int, ...] = ()  # For each class, how many scenes hold an object of it.


class Cost(Record):
    """A model's size, for the run's own classes at 640 px, and its speed at the run's own image size."""

    params: int
    params_unfused: int
    gflops: float
    fps: float
    device: str
    network_ms: float | None = None  # The forward pass alone, for one image, without the host's share on a GPU.
    precision: str | None = None  # Such as FP32.
    cpu: str | None = None  # The host's, which bounds the FPS on a GPU.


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
