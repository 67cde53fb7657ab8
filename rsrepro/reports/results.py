"""Offer a workspace's finished runs as data: as runs.csv, and as a pandas frame."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rsrepro.metrics.scores import PROTOCOLS, Accuracy, ScoringProtocol
from rsrepro.records import digest
from rsrepro.reports import formatting
from rsrepro.reports.experiment import Experiment, Run, reported_subset
from rsrepro.reports.gather import list_experiments
from rsrepro.reports.render.text import inert
from rsrepro.runs.folder import list_runs
from rsrepro.splits.info import SplitInfo, split_info
from rsrepro.studies.study import ACCURACY_METRICS, COCO_SIZES
from rsrepro.workspace import Workspace

if TYPE_CHECKING:
    import pandas as pd

_METRICS = (*ACCURACY_METRICS, *COCO_SIZES)
_FROM_RESULT = (
    *("status", "best_epoch", "transferred_share", "train_seconds"),
    *("weights_sha256", "initial_weights_sha256"),
)
_FROM_COST = ("params", "params_unfused", "gflops", "fps", "network_ms")
_IDS = ("run_id", "split_id", "recipe_id", "training_version")
_CSV_COLUMNS = (
    *("paper", "dataset", "model", "seed", *ACCURACY_METRICS, "weights_sha256"),
    *("status", "protocol", "overrides", "folder", *COCO_SIZES, "best_epoch"),
    *(f"{protocol}_{metric}" for protocol in PROTOCOLS for metric in ACCURACY_METRICS),
    *("params", "params_unfused", "gflops", "fps", "fps_device", "train_device", "train_seconds"),
    *(*_IDS, "initial_weights_sha256", "test_map50", "test_map50_95", "network_ms", "transferred_share"),
)
_FRAME_COLUMNS = (
    *("paper", "folder", "dataset", "model", "seed", "protocol", "subset", "class_name", *_METRICS),
    *(*_FROM_RESULT, *_FROM_COST, "fps_device", "train_device", *_IDS, "overrides"),
)
_FRAME_TYPES = dict.fromkeys((*_METRICS, "transferred_share", "gflops", "fps", "network_ms"), "float64")
_FRAME_TYPES |= dict.fromkeys(("best_epoch", "params", "params_unfused"), "Int64")


class _FinishedRun(NamedTuple):
    run: Run
    split: SplitInfo
    protocol: ScoringProtocol  # The one that its experiment's tables show.
    subset: str  # Likewise.
    columns: dict[str, Any]  # All but the scores.


def results(workspace: Workspace, *, every_score: bool = False) -> "pd.DataFrame":
    """Return the finished runs of every experiment as a tidy frame. Scores are unrounded fractions.

    Args:
        workspace: Where the runs are.
        every_score: Give a line for each protocol, subset and class. Without it a run has one line in each
            experiment that holds it, with the scores that the tables show.
    """
    import pandas as pd  # The report does not need it, and it is slow to import.

    lines, experiments = [], list_experiments(workspace, history=True)
    for run, split, shown_protocol, shown_subset, columns in _finished_runs(workspace, experiments):
        shown = shown_protocol, shown_subset, ""
        # A diverged run has no scores, and gets one line.
        for (protocol, subset, class_name), scores in (_every_score(run, split) or {shown: None}).items():
            if every_score or (protocol, subset, class_name) == shown:
                place = {"protocol": protocol, "subset": subset, "class_name": class_name}
                lines.append(columns | place | _metrics(scores))
    return pd.DataFrame(lines, columns=list(_FRAME_COLUMNS)).astype(_FRAME_TYPES)


def runs_csv(workspace: Workspace, experiments: Sequence[Experiment]) -> str:
    """Write a line for each finished run of each study. Scores are on validation, unless their name says test."""
    lines: dict[tuple[str, str], dict[str, Any]] = {}
    for run, _, protocol, _, columns in _finished_runs(workspace, experiments):
        line = columns | {"protocol": protocol} | _metrics(run.scores["val"].get(protocol))
        line |= _metrics(run.scores["test"].get(protocol), "test_")
        for name, scores in run.scores["val"].items():
            line |= _metrics(scores, f"{name}_")
        lines.setdefault((columns["paper"], run.spec.id), line)  # Two experiments of a study may share a run.
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_CSV_COLUMNS)
    for line in lines.values():
        writer.writerow(inert(value) if isinstance(value, str) else value for value in map(line.get, _CSV_COLUMNS))
    return text.getvalue()


def _finished_runs(workspace: Workspace, experiments: Sequence[Experiment]) -> Iterator[_FinishedRun]:
    """Yield each experiment's finished runs. Those that no request names come last, with no study."""
    for each in sorted(experiments, key=lambda experiment: experiment.folder):
        overrides = " ".join(formatting.assignments(each.overrides))
        labels = {"paper": each.study.name, "folder": each.folder.as_posix(), "overrides": overrides}
        for (model, dataset), row in each.rows.items():
            split = each.splits[dataset]
            subset = "val" if each.purpose == "screen" else reported_subset(split)
            for run in row.runs:
                if run.result:
                    yield _FinishedRun(run, split, each.protocol, subset, labels | _columns(run, model, split))
    known = {run.spec.id for experiment in experiments for run in experiment.all_runs}
    for folder in list_runs(workspace):
        if folder.id not in known and (spec := folder.spec()) and (run := Run.read(workspace, spec)).result:
            split, labels = split_info(workspace, spec.split_id), {"paper": "", "folder": "", "overrides": ""}
            yield _FinishedRun(
                run, split, "strict", reported_subset(split), labels | _columns(run, spec.model.name, split)
            )


def _columns(run: Run, model: str, split: SplitInfo) -> dict[str, Any]:
    assert run.result is not None
    spec, cost = run.spec, run.cost
    return (
        {"dataset": split.name, "model": model, "seed": spec.seed}
        | {name: getattr(run.result, name) for name in _FROM_RESULT}
        | {name: cost and getattr(cost, name) for name in _FROM_COST}
        | {"fps_device": cost and cost.device, "train_device": run.result.environment.device}
        | dict(zip(_IDS, (spec.id, spec.split_id, digest(spec.recipe.identity()), spec.version), strict=True))
    )


def _every_score(run: Run, split: SplitInfo) -> dict[tuple[ScoringProtocol, str, str], Accuracy | None]:
    """Return a run's scores by protocol, subset and class. The scores over all classes have an empty class name."""
    return {
        (protocol, subset, class_name): scores
        for subset, by_protocol in run.scores.items()
        for protocol, overall in by_protocol.items()
        for class_name, scores in zip(("", *split.classes), (overall, *overall.per_class), strict=True)
        if scores
    }


def _metrics(scores: Accuracy | None, prefix: str = "") -> dict[str, float | None]:
    """Name a line's scores. A single class has no AP by object size, so those are None."""
    return {prefix + metric: vars(scores).get(metric) if scores else None for metric in _METRICS}
