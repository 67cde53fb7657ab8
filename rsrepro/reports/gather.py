"""Join each study to the workspace's runs, as experiments.

The study gives the tables and their rows. Its requests give only what the command line chose: splits, seeds, changes to
the recipe and further models. The numbers come from the runs that exist, whoever asked for them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from rsrepro.catalog.spec import ModelSpec, Observed
from rsrepro.errors import UserError
from rsrepro.records import digest
from rsrepro.reports import formatting
from rsrepro.reports.experiment import Experiment, RowRuns, Run
from rsrepro.reports.sources import StudySource, list_studies, todays_name
from rsrepro.runs.requests import list_saved_requests
from rsrepro.runs.stored import StoredRuns
from rsrepro.runs.tries import list_tries
from rsrepro.splits.info import SplitInfo, list_splits
from rsrepro.studies.plan import copy_tables, max_det_for, named_models, other_models_table
from rsrepro.studies.recipe import Value, changed, differences
from rsrepro.studies.request import TRAINING_VERSION, Purpose, Request, RunSpec
from rsrepro.studies.study import Study, Table
from rsrepro.workspace import Workspace

RowKey = tuple[str, str]
"""A model and a dataset."""


class _Variation(NamedTuple):
    """What a command line changed. Requests that differ in this are never averaged."""

    purpose: Purpose
    overrides: tuple[tuple[str, Value], ...]
    amp: bool
    version: int
    splits: tuple[str, ...]  # Splits with names of their own. Only in a numbered study, whose tables name no split.

    @classmethod
    def of(cls, request: Request, study: Study) -> "_Variation":
        recipe = changed(study.recipe, request.overrides)
        overrides = differences(recipe, study.recipe)
        # The cap would rise by itself for crowded images. If it did not, the command line kept it low.
        if not request.max_det and max_det_for(request.study, (), request.splits, request.recipe):
            overrides["max_det"] = request.recipe.max_det
        others = sorted(split.name for split in request.splits.values() if split.name != split.dataset)
        return cls(
            request.purpose,
            tuple(item for item in overrides.items() if item != ("amp", False)),
            recipe.amp and not lacks_amp(request),
            request.version,
            tuple(others) if study.is_numbered else (),
        )

    @property
    def words(self) -> tuple[str, ...]:
        version = [] if self.version == TRAINING_VERSION else [f"training-version={self.version}"]
        words = [*formatting.assignments(dict(self.overrides)), *(f"split={name}" for name in self.splits), *version]
        return tuple(words if self.purpose == "test" else [self.purpose, *words])


def lacks_amp(request: Request) -> bool:
    """Say whether the device or the command line turned half precision off."""
    return not request.allows_amp or (request.study.recipe.amp and not request.recipe.amp)


def list_experiments(workspace: Workspace, *, history: bool = False, named: str | None = None) -> list[Experiment]:
    """Read a workspace's experiments, each under its study's own protocol. The one last asked for comes first.

    Args:
        workspace: Holds the requests and the runs.
        history: Add the earlier versions of each study that have finished runs of their own. They come last.
        named: The value of `--study`, in case that file has moved.
    """
    saved = list_saved_requests(workspace)
    requests = [each.request for each in saved]
    reader = _Reader(workspace, requests)
    current: list[tuple[Request, Experiment]] = []
    earlier: list[Experiment] = []
    for source in list_studies(workspace, saved, named):
        own = list(reader.current(source))
        current += own
        if history:
            earlier += reader.earlier(source, [experiment for _, experiment in own])
    order = {id(request): index for index, request in enumerate(requests)}
    return [*(experiment for _, experiment in sorted(current, key=lambda each: -order[id(each[0])])), *earlier]


class _Reader:
    """Makes a workspace's experiments, and reads each run once."""

    def __init__(self, workspace: Workspace, requests: Sequence[Request]) -> None:
        self._workspace, self._stored = workspace, StoredRuns(workspace, requests)
        self._splits = {split.name: split for split in list_splits(workspace)}
        self._tries = list_tries(workspace)
        self._runs: dict[str, Run] = {}
        self._asked: dict[int, list[RunSpec]] = {}

    def current(self, source: StudySource) -> Iterator[tuple[Request, Experiment]]:
        """Yield an experiment for each way in which a study was run, with the latest of its requests."""
        groups: dict[_Variation, list[Request]] = defaultdict(list)
        for request in source.requests:
            groups[_Variation.of(request, source.study)].append(request)
        made = {key: self._join(source, source.study, key, group) for key, group in groups.items()}
        kept = {key for key, each in made.items() if each.has_results or groups[key][-1] is source.requests[-1]}
        # The study's own recipe always gets its folder, even if no run fits it any longer.
        if all(key.words for key in kept):
            kept.update([key for key in made if not key.words][-1:])
        for key in filter(kept.__contains__, made):
            experiment = made[key]
            if not key.amp and key._replace(amp=True) in kept:
                experiment = replace(experiment, variation=(*key.words, "amp=false"))
            yield groups[key][-1], experiment

    def earlier(self, source: StudySource, current: Sequence[Experiment]) -> Iterator[Experiment]:
        """Yield the stored forms of a study that have finished runs which its `current` experiments lack."""
        shown = {run.spec.id for experiment in current for run in experiment.all_runs}
        latest = {split.name: split.id for request in source.requests for split in request.splits.values()}
        versions: dict[object, list[Request]] = defaultdict(list)
        for request in source.requests:
            if any(spec.id not in shown and self._run(spec).result for spec in self._specs(request)):
                dataset = next(iter(request.splits))
                models = [[name, request.run_spec(name, dataset, 0).model.identity()] for name in request.study.models]
                replaced = frozenset(split.id for split in request.splits.values() if latest[split.name] != split.id)
                version = digest(models), request.recipe, replaced, _Variation.of(request, request.study)
                versions[version].append(request)
        for number, group in enumerate(versions.values(), 1):
            study = group[-1].study.model_copy(update={"name": source.study.name})
            yield self._join(source, study, _Variation.of(group[-1], study), group, earlier=number)

    def _join(
        self, source: StudySource, study: Study, key: _Variation, requests: Sequence[Request], earlier: int = 0
    ) -> Experiment:
        """Read the runs that fill a study's tables under one variation. `earlier` numbers an earlier version."""
        splits = self._splits_of(study, requests)
        requested = set().union(*map(_split_names, requests))
        study, tables = _tables_on(study, splits, requests)
        others, in_tables = other_models(study, requests), set(_row_keys(tables))
        for dataset, split in splits.items():
            on_split = [each for each in requests if split.name in _split_names(each)]
            named = {todays_name(spec, study) for each in on_split for spec in each.only_models.values()}
            if models := [name for name in others if name in named and (name, dataset) not in in_tables]:
                table = other_models_table(study, dataset, models)
                tables.append(table if study.is_numbered else table.model_copy(update={"name": "other"}))
            if key.purpose == "confirm" and not earlier:  # Each split may have had other rows confirmed.
                shown = {study.baseline, *(name for each in on_split for name in source.confirmed(each))}
                tables = [_with_rows(table, shown) if dataset in table.datasets else table for table in tables]

        overrides = dict(key.overrides)
        recipe = changed(study.recipe, overrides | {"amp": key.amp})
        seeds = tuple(sorted({seed for request in requests for seed in request.seeds}))
        # One request for all of it finds the runs by the same rule as a training command would.
        joined = requests[-1].replace(
            study=study,
            recipe=recipe,
            splits=splits,
            seeds=seeds,
            table_numbers=(),
            extra_tables=tuple(tables),
            only_models=others,
            max_det=max_det_for(study, overrides, splits, recipe),
        )
        joined = self._stored.bind(joined, _observed(requests, splits) if earlier else None)

        asked = {spec.id for request in requests for spec in self._specs(request)}
        rows: dict[RowKey, RowRuns] = {}
        for model, dataset in _row_keys(tables):
            if dataset in splits:
                own = joined.seeds_of(model, dataset) if joined.model_spec(model).imported else seeds
                runs: Iterable[Run] = (self._run(joined.run_spec(model, dataset, seed)) for seed in own)
                runs = map(_without_test_scores, runs) if key.purpose == "screen" else runs
                # A finished run counts whoever asked for it: another study may have the same baseline.
                rows[model, dataset] = RowRuns(tuple(run for run in runs if run.result or run.spec.id in asked))

        if study.is_numbered:  # A paper has many tables, of which few are usually wanted.
            rows = {place: row for place, row in rows.items() if row.runs}
            numbers = {number for request in requests for number in _asked_tables(request, tables)}
            tables = [table for table in tables if table.number in numbers or _is_filled(table, rows)]
        else:
            filled = {dataset for (model, dataset), row in rows.items() if row.done and model != study.baseline}
            splits = {name: split for name, split in splits.items() if split.name in requested or name in filled}
            rows = {place: row for place, row in rows.items() if place[1] in splits}
            tables = [table for table in tables if table.datasets[0] in splits]
        # Today's record of the same split is preferred, since an older one may not know its overlap.
        today = {dataset: self._splits.get(split.name, split) for dataset, split in splits.items()}
        return Experiment(
            workspace=self._workspace,
            source=source,
            study=study,
            purpose=key.purpose,
            variation=key.words,
            recipe=recipe,
            overrides=overrides,
            version=key.version,
            splits={name: today[name] if today[name].id == split.id else split for name, split in splits.items()},
            replaced_splits=tuple(split.name for name, split in splits.items() if today[name].id != split.id),
            seeds=seeds,
            protocol=study.protocol,
            models=study.models | joined.only_models,
            tables=tuple(tables),
            rows=rows,
            tries=self._tries,
            earlier=earlier,
        )

    def _splits_of(self, study: Study, requests: Sequence[Request]) -> dict[str, SplitInfo]:
        """Return the splits last asked for under each name, and those of datasets that the study has since gained.

        They are keyed as the tables name them: by dataset, or by DATASET/SPLIT where a split needs tables of its own.
        """
        listed = () if study.is_numbered else study.datasets
        splits = {name: split for name, split in self._splits.items() if name in listed and split.dataset == name}
        for request in requests:
            for dataset, split in request.splits.items():
                was_removed = dataset in request.study.datasets and dataset not in study.datasets
                if not was_removed:
                    splits[dataset if study.is_numbered or split.name == dataset else f"{dataset}/{split.name}"] = split
        places = {dataset: place for place, dataset in enumerate(study.datasets)}
        return dict(sorted(splits.items(), key=lambda item: (places.get(item[1].dataset, len(places)), item[0])))

    def _specs(self, request: Request) -> list[RunSpec]:
        if id(request) not in self._asked:
            self._asked[id(request)] = request.run_specs()
        return self._asked[id(request)]

    def _run(self, spec: RunSpec) -> Run:
        if spec.id not in self._runs:
            self._runs[spec.id] = Run.read(self._workspace, spec)
        return replace(self._runs[spec.id], spec=spec)  # Two studies may give one network different names.


def _without_test_scores(run: Run) -> Run:
    """Keep a screen's run from showing a test score anywhere, so that none can guide the choice."""
    return replace(
        run, result=run.result and run.result.model_copy(update={"test_scores": {}, "whole_scene_scores": {}})
    )


def _observed(requests: Sequence[Request], splits: Mapping[str, SplitInfo]) -> dict[tuple[str, str], Observed | None]:
    """Return what the user's code read when these requests were made, by dataset and model."""
    keys = {split.name: key for key, split in splits.items()}
    return {
        (keys[request.splits[dataset].name], model): row.observed
        for request in requests
        for dataset, rows in request.runs.items()
        for model, row in rows.items()
    }


def _split_names(request: Request) -> set[str]:
    return {split.name for split in request.splits.values()}


def other_models(study: Study, requests: Sequence[Request]) -> dict[str, ModelSpec]:
    """Return the models that `--model` named, as today's study defines them. A row that it has lost is left out."""
    specs: dict[str, ModelSpec] = {}
    for request in requests:
        for spec in request.only_models.values():
            name, is_studys = todays_name(spec, study), [part in request.study.custom for part in spec.custom]
            if name in study.models:
                specs[name] = study.models[name]
            elif spec.name in request.study.models:
                continue
            elif all(is_studys):
                with suppress(UserError):  # The study may have lost one of its modules.
                    specs |= named_models(study, [name])
            elif not any(is_studys) or request.study.custom == study.custom:  # It is a model file.
                specs[name] = spec
    return dict(sorted(specs.items()))


def _tables_on(study: Study, splits: Mapping[str, SplitInfo], requests: Sequence[Request]) -> tuple[Study, list[Table]]:
    """Copy a study's tables for further datasets and splits. Return the study with those splits, and all tables."""
    numbers = {table.number for request in requests for table in request.extra_tables}
    own, extra, labels = list(study.tables), [], dict(study.datasets)
    for key, split in splits.items():
        dataset = split.dataset
        if dataset in study.datasets:
            tables = [table for table in study.tables if dataset in table.datasets]
        else:
            patterns = (each for each in study.tables if not study.is_numbered or f"{each.number}-{dataset}" in numbers)
            tables = copy_tables(study, patterns, split)
        if key != dataset:
            label = study.datasets.get(dataset, dataset)
            labels[key] = f"{label} (split {split.name})"
            own += [_renamed(table, dataset, key, label, labels[key]) for table in tables]
        elif dataset not in study.datasets:
            extra += tables
    return study.model_copy(update={"tables": tuple(own), "datasets": labels}), own + extra


def _renamed(table: Table, dataset: str, key: str, label: str, new_label: str) -> Table:
    """Copy a table to another split of its dataset, with its published numbers."""
    rows = (
        row.model_copy(update={"published": {key: row.published.get(dataset, {})}}) if row.published else row
        for row in table.rows
    )
    title = table.title.removesuffix(label) + new_label
    changes = {"number": f"{table.number}-{key}", "title": title, "datasets": (key,), "rows": tuple(rows)}
    return table.model_copy(update=changes)


def _with_rows(table: Table, models: Collection[str]) -> Table:
    return table.model_copy(update={"rows": tuple(row for row in table.rows if row.model in models)})


def _row_keys(tables: Iterable[Table]) -> list[RowKey]:
    places = (place for table in tables for place in product(table.datasets, table.rows))
    return list(dict.fromkeys((row.model, dataset) for dataset, row in places))


def _asked_tables(request: Request, tables: Sequence[Table]) -> set[str]:
    """Return the numbers of a request's tables. With `--model`, each model gets only the first table that holds it."""
    named = {table.number for table in request.tables}
    if not request.only_models:
        return named
    named_first = sorted(tables, key=lambda table: table.number not in named)
    baseline, asked = request.study.baseline, set()
    for dataset in request.splits:
        # The baseline is in most tables, so it chooses one only when it is alone.
        for model in [model for model in request.models(dataset) if model != baseline] or [baseline]:
            holding = [table.number for table in named_first if (model, dataset) in _row_keys([table])]
            asked.update(holding[:1])
    return asked


def _is_filled(table: Table, rows: Mapping[RowKey, RowRuns]) -> bool:
    """Say whether runs made for other tables fill this one on some dataset, as an ablation's do a per-class table."""
    done = {place for place, row in rows.items() if row.done}
    return table.kind == "setup" or any(all((row.model, name) in done for row in table.rows) for name in table.datasets)
