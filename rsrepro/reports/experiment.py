"""Hold an experiment: a study's runs under one recipe, on one split of each dataset, which may be averaged together."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from rsrepro.catalog.spec import ModelSpec
from rsrepro.metrics.scores import Accuracy, ScoredSubset, Scores, ScoringProtocol
from rsrepro.records import digest
from rsrepro.reports.sources import StudySource
from rsrepro.runs.folder import Analysis, Cost, Environment, Result, RunState
from rsrepro.runs.requests import RunStatus
from rsrepro.runs.supplement import Supplements
from rsrepro.runs.tries import Try
from rsrepro.splits.info import SplitInfo
from rsrepro.studies.recipe import Recipe, Value
from rsrepro.studies.request import Purpose, RunSpec
from rsrepro.studies.study import COCO_SIZES, Study, Table
from rsrepro.utils import OnProgress, silent
from rsrepro.workspace import Workspace

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Run(RunStatus):
    """A run with its stored records."""

    result: Result | None = None  # It is there when the state is done or diverged.
    cost: Cost | None = None  # It is there once a done run has been measured.

    @classmethod
    def read(cls, workspace: Workspace, spec: RunSpec) -> "Run":
        # The state is read first, so that a run which finishes meanwhile is never done without a result.
        status = RunStatus.of(workspace, spec)
        if (result := status.folder.result()) is None:
            return cls(spec, status.folder, status.state)
        return cls(spec, status.folder, result.status, result, status.folder.cost())

    @cached_property
    def scores(self) -> dict[str, dict[ScoringProtocol, Scores]]:
        """Return its scores by subset and protocol.

        Those on a tiled split's source images are under "val scenes" and "test scenes", as `api.results` names them.
        """
        if self.result is None:
            return {}
        on_sources = {f"{subset} scenes": scores for subset, scores in self.result.whole_scene_scores.items()}
        return {"val": self.result.scores, "test": self.result.test_scores} | on_sources


@dataclass(frozen=True)
class RowRuns:
    """The runs of one model on one split: every seed that was asked for or is finished, in order."""

    runs: tuple[Run, ...] = ()

    @cached_property
    def done(self) -> list[Run]:
        return [run for run in self.runs if run.state == "done"]

    @property
    def results(self) -> dict[int, Result]:
        """Return the results of the done runs, by seed."""
        return {run.spec.seed: run.result for run in self.done if run.result}

    @property
    def costs(self) -> list[Cost]:
        return [run.cost for run in self.done if run.cost]

    @property
    def finished_seeds(self) -> list[int]:
        """List the seeds that are done or have diverged."""
        return [run.spec.seed for run in self.runs if run.result]

    def seeds(self, state: RunState) -> list[int]:
        return [run.spec.seed for run in self.runs if run.state == state]


class EqualWeights(NamedTuple):
    """Different runs that ended with the same weights. `models` and `seeds` have an item for each run."""

    dataset: str
    models: list[str]
    seeds: list[int]


@dataclass(frozen=True, eq=False)
class Experiment:
    """A study under one recipe and training version. It gets one folder of the report, with a page of its own."""

    workspace: Workspace
    source: StudySource
    study: Study  # The source's, or an earlier version of it.
    variation: tuple[str, ...]  # What the command line changed, as in ("epochs=2", "imgsz=160").
    recipe: Recipe  # A row may change it, so a run's own is in its spec.
    overrides: dict[str, Value]
    version: int
    splits: dict[str, SplitInfo]  # By dataset, as the tables name it. `SplitInfo.dataset` is its real name.
    replaced_splits: tuple[str, ...]  # Names that have since been given to other splits.
    seeds: tuple[int, ...]
    protocol: ScoringProtocol  # The one that its tables show.
    models: dict[str, ModelSpec]  # The study's, and any others that were asked for.
    tables: tuple[Table, ...]  # Those worth showing. A table may also name datasets that are not in `splits`.
    rows: dict[tuple[str, str], RowRuns]  # By model and dataset.
    tries: Sequence[Try]  # All of the workspace's, which answers are corrected for.
    purpose: Purpose = "test"
    earlier: int = 0  # The number of an earlier version of the study. 0 for today's.
    _analyses: dict[str, Analysis | None] = field(default_factory=dict, init=False, repr=False)  # By run id.
    memo: dict[object, Any] = field(default_factory=dict, init=False, repr=False)  # For `once`.

    @cached_property
    def supplements(self) -> Supplements:
        return Supplements(self.workspace)

    def runs(self, model: str, dataset: str) -> RowRuns:
        return self.rows.get((model, dataset)) or RowRuns()

    @cached_property
    def all_runs(self) -> list[Run]:
        """Return each run once, although two rows may be the same run."""
        return list({run.spec.id: run for row in self.rows.values() for run in row.runs}.values())

    def runs_on(self, dataset: str) -> list[Run]:
        folds = {fold.id for fold in self.splits[dataset].each_fold}
        return [run for run in self.all_runs if run.spec.split_id in folds]

    @property
    def has_results(self) -> bool:
        return any(run.result for run in self.all_runs)

    def row_runs(self, table: Table, dataset: str | None = None) -> list[RowRuns]:
        """Return the runs of each of a table's rows, on one dataset or else on each that the table shows."""
        datasets = self.datasets(table) if dataset is None else [dataset]
        return [self.runs(row.model, name) for name in datasets for row in table.rows]

    def shared_seeds(self, models: Iterable[str], dataset: str) -> set[int]:
        """Return the seeds with which all of these models have a done run."""
        return set.intersection(*(set(self.runs(model, dataset).seeds("done")) for model in models))

    def datasets(self, table: Table) -> list[str]:
        """Return those of a table's datasets on which there is something to show."""
        return [name for name in table.datasets if any((row.model, name) in self.rows for row in table.rows)]

    @property
    def environments(self) -> list[Environment]:
        """List where we trained each finished run."""
        return [run.result.environment for run in self.all_runs if run.result and not run.spec.model.imported]

    def scores(
        self,
        model: str,
        dataset: str,
        metric: str,
        *,
        protocol: ScoringProtocol | None = None,
        subset: str | None = None,
        class_name: str | None = None,
    ) -> dict[int, float]:
        """Return a model's score by seed, as a fraction. By default it is for all classes, as the tables show it.

        The result is empty where no run is done, or where the subset has no such object.
        """
        if metric in self._further_metrics:
            found = self.further_scores(model, dataset, metric, protocol, subset) or {}
            return {seed: score for seed, score in found.items() if score is not None}
        by_seed = {}
        for run in self.runs(model, dataset).done:
            split = self.splits[dataset]
            overall = run.scores.get(subset or reported_subset(split), {}).get(protocol or self.protocol)
            scores: Accuracy | None = overall
            if overall and class_name is not None:
                scores = overall.per_class[split.classes.index(class_name)] if class_name in split.classes else None
            if scores and (score := getattr(scores, metric)) is not None:
                by_seed[run.spec.seed] = score
        return by_seed

    def further_scores(
        self, model: str, dataset: str, column: str, protocol: ScoringProtocol | None = None, subset: str | None = None
    ) -> dict[int, float | None] | None:
        """Return AP75 or an AP by the study's own sizes, by seed. Return None if some run's detections are gone."""
        if (metric := self._further_metrics.get(column)) is None:
            return {}
        scored: ScoredSubset = "test" if (subset or reported_subset(self.splits[dataset])) == "test" else "val"
        wanted = self._further_metrics.values()  # One matching of a run's detections gives them all.
        found = {
            run.spec.seed: self.supplements.scores(run.folder, run.spec, protocol or self.protocol, scored, wanted)
            for run in self.runs(model, dataset).done
        }
        is_whole = all(metric in scores for scores in found.values())
        return {seed: scores[metric] for seed, scores in found.items()} if is_whole else None

    @cached_property
    def _further_metrics(self) -> dict[str, str]:
        """Name, by column, the metrics that a result does not hold."""
        own = {column: metric for column, metric in self.study.sizes.items() if metric != COCO_SIZES.get(column)}
        return {"ap75": "ap75"} | own

    def analyses(self, model: str, dataset: str) -> dict[int, Analysis]:
        """Return the replicate scores, error kinds and PR curves of the done runs that have them, by seed."""
        self.load_analyses()
        found = {run.spec.seed: self._analyses[run.spec.id] for run in self.runs(model, dataset).done}
        return {seed: analysis for seed, analysis in found.items() if analysis}

    def lacks_analyses(self, model: str, dataset: str) -> bool:
        """Say whether a done run has no analysis, so that a mean of analyses would be over too few seeds."""
        return len(self.analyses(model, dataset)) < len(self.runs(model, dataset).done)

    def load_analyses(self, on_progress: OnProgress = silent) -> None:
        """Read each done run's analysis under the shown protocol and subset, once, and compute missing ones."""
        if self._analyses:
            return
        for dataset, split in self.splits.items():
            subset = reported_subset(split)
            runs = [run for run in self.runs_on(dataset) if run.state == "done"]
            stored = {run.spec.id: run.folder.analysis(self.protocol, subset) for run in runs}
            draws = {(run.spec.split_id, each.draws) for run in runs if (each := stored[run.spec.id])}
            cannot_be_paired = len(draws) > len(
                {split_id for split_id, _ in draws}
            )  # A fold has several sets of draws.
            if cannot_be_paired or not all(stored.values()):
                from rsrepro.runs.analysis import Analyses  # Most reports need neither its imports nor the labels.

                analyses = Analyses(self.workspace)
                for done, run in enumerate(runs, 1):
                    stored[run.spec.id] = analyses.of(run.folder, run.spec, self.protocol, subset)
                    on_progress("Resampling scenes", done, len(runs))
            self._analyses.update(stored)

    @cached_property
    def equal_weights(self) -> list[EqualWeights]:
        """Return each set of different runs that ended with the same weights.

        A sweep's row may repeat a module's default value. So it counts only if it equals another row of that sweep.
        """
        by_weights: dict[tuple[str, str], list[tuple[str, RunSpec]]] = defaultdict(list)
        for (model, dataset), row in self.rows.items():
            for run in row.done:
                if run.result and run.result.weights_sha256:
                    by_weights[dataset, run.result.weights_sha256].append((model, run.spec))
        main = {row.model for table in self.tables if not table.is_sweep for row in table.rows}
        sweeps = [{row.model for row in table.rows} for table in self.tables if table.is_sweep]
        found = []
        for (dataset, _), runs in by_weights.items():
            crowded = (sweep for sweep in sweeps if sum(model in sweep for model, _ in runs) > 1)
            suspects = main.union(*crowded)
            runs = [(model, spec) for model, spec in runs if model in suspects]
            if len({spec.id for _, spec in runs}) > 1:
                found.append(EqualWeights(dataset, [model for model, _ in runs], [spec.seed for _, spec in runs]))
        return found

    def name(self, model: str) -> str:
        """Return the one name that the report calls a model by."""
        return self._names[model]

    def table_name(self, table: Table) -> str:
        """Return the stem of a table's files, which no edit of the study changes."""
        return file_stem(
            f"{table.name}-{self.splits[table.datasets[0]].name}" if table.name else f"table-{table.number}"
        )

    def dataset_label(self, dataset: str) -> str:
        return self.study.datasets.get(dataset, dataset)

    @property
    def is_in_full_precision(self) -> bool:
        """Say whether half precision is off only because the device cannot use it."""
        return self.study.recipe.amp and not self.recipe.amp and "amp" not in self.overrides

    @cached_property
    def folder(self) -> Path:
        """Name its folder in the report."""
        if self.earlier:
            return Path(self.study.name, "" if self.purpose == "test" else self.purpose, "history", str(self.earlier))
        return Path(self.study.name, file_stem("_".join(self.variation)))

    @cached_property
    def _names(self) -> dict[str, str]:
        return model_names(self.study, self.models)


def once(function: _Function) -> _Function:
    """Compute a function only once for the same arguments. The first is the experiment, which keeps the results."""

    @wraps(function)
    def remembering(experiment: Experiment, *arguments: object, **keywords: object) -> object:
        key = function, arguments, tuple(keywords.items())
        if key not in experiment.memo:
            experiment.memo[key] = function(experiment, *arguments, **keywords)
        return experiment.memo[key]

    return cast("_Function", remembering)


def model_names(study: Study, models: Mapping[str, ModelSpec]) -> dict[str, str]:
    """Give each model one name: the user's label, or its label in the first table that has one, or the catalog's."""
    # An older sweep has no `varies`, and its labels may name values that its rows were not trained with.
    tables = (table for table in reversed(study.tables) if table.varies or not table.is_sweep)
    rows = (row for table in tables for row in table.rows)
    labels = {row.model: row.label for row in rows if row.label != row.model} | study.labels
    return {model: labels.get(model) or spec.label for model, spec in models.items()}


def reported_subset(split: SplitInfo) -> ScoredSubset:
    """Return the subset whose scores the tables show."""
    return "test" if split.test_images else "val"


def file_stem(text: str) -> str:
    """Make text safe on every file system, in a link and in LaTeX's \\input, keeping distinct texts distinct."""
    safe = re.sub(r"[^\w.=-]+", "-", text)[:120].strip(".-")
    return safe if safe == text else f"{safe}-{digest(text)[:6]}".lstrip("-")
