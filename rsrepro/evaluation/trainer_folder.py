"""Read the folder that Ultralytics' trainer wrote for a run: its settings, its history and its checkpoints."""

import csv
import math
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from rsrepro.datasets.files import decoded
from rsrepro.errors import UserError
from rsrepro.evaluation.checkpoint import Checkpoint
from rsrepro.metrics.scores import Accuracy
from rsrepro.runs.folder import Epoch
from rsrepro.studies.recipe import Recipe, changed
from rsrepro.yaml_reader import read_yaml, typed

# The keys that do not change what is learned. Any other key counts, and so does one that a fork has added.
_NO_EFFECT = re.compile(
    "task|mode|model|data|cfg|pretrained|resume|seed|deterministic|device|workers|cache|project|name|exist_ok|verbose"
    "|save.*|show.*|plots|profile|val|split|conf|iou|max_det|half|dnn|augment|agnostic_nms|source|vid_stride|embed"
    "|stream_buffer|visualize|retina_masks|line_width|boxes|format|keras|optimize|int8|dynamic|simplify|opset"
    "|workspace|nms|tracker"
)
_SCORES = {"precision": "precision", "recall": "recall", "map50": "mAP50", "map50_95": "mAP50-95"}
_TERMS = {"cls": "class", "dfl": "DFL", "l1": "L1"}


def find_folders(paths: list[Path]) -> list[Path]:
    """List the given runs' folders, each once. A folder without args.yaml stands for the runs under it, if any."""
    found = []
    for path in (each.expanduser().resolve() for each in paths):
        if not path.exists():
            raise UserError(f"There is no folder {path}.")
        inside = [] if (path / "args.yaml").exists() else sorted(file.parent for file in path.glob("**/args.yaml"))
        found += inside or [path]
    return list(dict.fromkeys(found))


class TrainerFolder:
    """One finished run. Reading it raises a UserError that says why it cannot be imported."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / "args.yaml").is_file():
            raise UserError("It has no args.yaml, so it is no training run.")
        arguments = typed(read_yaml(path / "args.yaml", unique_keys=False))
        self.arguments: dict[str, Any] = arguments if isinstance(arguments, dict) else {}
        if (task := self.arguments.get("task")) not in ("detect", "obb"):
            raise UserError(f"Its task is {task}, and not detection.")
        self.seed, self.epochs = self.arguments.get("seed", 0), self.arguments.get("epochs", "")
        if type(self.seed) is not int or type(self.epochs) is not int or not 0 <= self.seed < 2**32:
            raise UserError("Its args.yaml lacks a whole number for seed or epochs.")
        self.files = {name: path / "weights" / f"{name}.pt" for name in ("best", "last")}
        if missing := [file.name for file in self.files.values() if not file.is_file()]:
            raise UserError(f"It has no weights/{missing[0]}.")

    def checkpoints(self) -> tuple[Checkpoint, Checkpoint]:
        """Read the best and the last weights. The trainer marks those of a finished run with the epoch -1."""
        best, last = map(Checkpoint, self.files.values())
        if type(epoch := last.notes.get("epoch")) is int and 0 <= epoch < self.epochs - 1:
            raise UserError(f"It is unfinished: it stopped after {epoch + 1} of {self.epochs} epochs.")
        return best, last

    @property
    def start_file(self) -> str:
        """Name the weights that it started from. A run from random weights has none, and a resumed one lost it."""
        given = [str(self.arguments.get(key)) for key in ("pretrained", "model") if not self.arguments.get("resume")]
        return next((re.split(r"[/\\]", text)[-1] for text in given if text.endswith(".pt")), "")

    def settings(self) -> dict[str, str]:
        """Return, as text, the settings that affect training, except model, data and seed. False and 0.0 become 0."""
        found = {
            key: str(int(value) if isinstance(value, int | float) and value % 1 == 0 else value)
            for key, value in self.arguments.items()
            if not _NO_EFFECT.fullmatch(key)
        }
        if self.arguments.get("time"):  # The clock then decides the number of epochs.
            found["epochs"] = str(len(self.history()))
        start = {"start": "pretrained weights" if self.start_file else "random weights"}
        return found if self.arguments.get("resume") else found | start

    def recipe(self, validation: Recipe) -> Recipe:
        """Start from the recipe that validation needs, and add each other setting that our recipe can hold."""
        recipe = validation
        for key in Recipe.model_fields.keys() & self.arguments.keys() - {"imgsz", "max_det", "fraction"}:
            with suppress(UserError):  # Such as `optimizer: auto`.
                recipe = changed(recipe, {key: self.arguments[key]})
        return recipe

    def data_files(self) -> list[Path]:
        """List the files that its `data` may mean. A relative path began in some folder above the run's."""
        given = Path(str(self.arguments.get("data")).replace("\\", "/")).expanduser()
        places = (folder / given for folder in [*self.path.parents, Path.cwd()])
        return list(dict.fromkeys(place.resolve() for place in places if place.is_file()))

    @cached_property
    def _rows(self) -> list[dict[str, float]]:
        """Read results.csv. A resumed run may have written an epoch twice, and the later line counts."""
        try:
            lines = csv.DictReader(decoded((self.path / "results.csv").read_bytes()).splitlines())
            rows = [{str(key).strip(): _number(cell) for key, cell in line.items()} for line in lines]
        except (OSError, csv.Error) as error:
            raise UserError(f"Its results.csv cannot be read: {getattr(error, 'strerror', error)}.") from error
        by_epoch = {row["epoch"]: row for row in rows if math.isfinite(row.get("epoch", math.nan))}
        if not by_epoch or not all(f"metrics/{name}(B)" in rows[0] for name in _SCORES.values()):
            raise UserError("Its results.csv lacks the lines or the comma-separated columns that Ultralytics writes.")
        return [by_epoch[epoch] for epoch in sorted(by_epoch)]

    @property
    def loss_names(self) -> tuple[str, ...]:
        return tuple(_TERMS.get(term := key.removesuffix("_loss"), term) for key in self._loss_keys)

    @property
    def _loss_keys(self) -> list[str]:
        return [key.removeprefix("train/") for key in self._rows[0] if key.startswith("train/")]

    @property
    def seconds(self) -> float:
        return seconds if math.isfinite(seconds := self._rows[-1].get("time", 0.0)) else 0.0

    def history(self) -> list[Epoch]:
        """Return each epoch's losses and the trainer's own scores. After an early stop the epochs are empty."""

        def finite(row: dict[str, float], keys: list[str]) -> list[float]:
            values = [row.get(key, math.nan) for key in keys]
            return values if all(map(math.isfinite, values)) else []

        history = []
        for row in self._rows:
            train, val = (finite(row, [f"{side}/{key}" for key in self._loss_keys]) for side in ("train", "val"))
            scores = finite(row, [f"metrics/{name}(B)" for name in _SCORES.values()])
            # With val=False the trainer writes zeros.
            accuracy = Accuracy(**dict(zip(_SCORES, scores, strict=True))) if scores and any([*val, *scores]) else None
            history.append(Epoch(train_loss=train, val_loss=val if any(val) else None, accuracy=accuracy))
        return history + [Epoch(train_loss=())] * (self.epochs - len(history))

    def best_epoch(self, best: Checkpoint) -> int:
        """Find the epoch whose scores best.pt holds. Releases differ in how they choose it."""
        metrics, key = best.notes.get("train_metrics"), "metrics/mAP50-95(B)"
        wanted = metrics.get(key) if isinstance(metrics, dict) else None
        gaps = [abs(row[key] - (wanted if isinstance(wanted, float) else 1)) for row in self._rows]
        return max((-gap if math.isfinite(gap) else -math.inf, epoch) for epoch, gap in enumerate(gaps, 1))[1]


def _number(cell: Any) -> float:
    with suppress(TypeError, ValueError):
        return float(cell)
    return math.nan
