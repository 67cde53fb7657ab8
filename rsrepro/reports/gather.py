"""Join a workspace's requests to its runs, as experiments.

Every request that fits an experiment adds the rows and seeds that it asked for. The numbers come from the runs that
exist, whoever asked for them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product

from rsrepro.records import digest
from rsrepro.reports.experiment import Experiment, RowRuns, Run, layout_id, table_layout
from rsrepro.runs.requests import list_requests
from rsrepro.runs.tries import Try, list_tries
from rsrepro.splits.info import SplitInfo, list_splits
from rsrepro.studies.load import PAPERS, load_study
from rsrepro.studies.plan import other_models_table
from rsrepro.studies.request import Request
from rsrepro.studies.study import Study, Table
from rsrepro.workspace import Workspace


def list_experiments(workspace: Workspace) -> list[Experiment]:
    """Read a workspace's experiments, each under its study's own protocol. The one last asked for comes first."""
    requests = [(request, _choices(request)) for request in reversed(list_requests(workspace))]
    # A table can span datasets, so requests on different ones make one experiment. Where a dataset has had several
    # splits, the one last asked for joins the other datasets.
    experiments: list[dict[object, object]] = []
    for _, own in requests:
        if any(own.items() <= each.items() for each in experiments):
            continue
        fitting = (each for each in experiments if all(each.get(key, value) == value for key, value in own.items()))
        if (choices := next(fitting, None)) is None:
            experiments.append(dict(own))
        else:
            choices.update(own)

    latest = {request.study.name: request.study for request, _ in reversed(requests)}
    splits = {split.name: split for split in list_splits(workspace)}
    groups = ([request for request, own in requests if own.items() <= choices.items()] for choices in experiments)
    tries = list_tries(workspace)
    return [_join(workspace, group, latest[group[0].study.name], splits, tries) for group in groups]


def _choices(request: Request) -> dict[object, object]:
    """Return what a request decides about its runs. Two requests clash where they give one key different values."""
    choices: dict[object, object] = {"study": (layout_id(request.study), request.recipe, request.version)}
    choices |= {("split", name): (split.id, request.max_det.get(name)) for name, split in request.splits.items()}
    return choices | {("model", name): spec.identity() for name, spec in request.only_models.items()}


def _join(
    workspace: Workspace,
    requests: Sequence[Request],
    latest: Study,
    current_splits: Mapping[str, SplitInfo],
    tries: Sequence[Try],
) -> Experiment:
    """Read the runs of one experiment's requests, of which the newest comes first."""
    merged = _merged(requests, current_splits)
    asked_seeds: dict[tuple[str, str], set[int]] = defaultdict(set)
    for request in requests:
        for dataset in request.splits:
            for model in request.models(dataset):
                asked_seeds[model, dataset].update(request.seeds)

    tables = [*merged.study.tables, *merged.extra_tables]
    in_no_table = asked_seeds.keys() - {key for table in tables for key in _row_keys(table)}
    for dataset in merged.splits:
        if others := [model for model in merged.only_models if (model, dataset) in in_no_table]:
            tables.append(other_models_table(merged.study, dataset, others))

    rows = {}
    for model, dataset in dict.fromkeys(key for table in tables for key in _row_keys(table)):
        if dataset in merged.splits:
            runs = (Run.read(workspace, merged.run_spec(model, dataset, seed)) for seed in merged.seeds)
            # A finished run counts whoever asked for it: another study may have the same baseline.
            if kept := tuple(run for run in runs if run.result or run.spec.seed in asked_seeds[model, dataset]):
                rows[model, dataset] = RowRuns(kept)

    done = {key for key, row in rows.items() if row.done}
    asked_tables = {number for request in requests for number in _asked_tables(request, tables)}
    return Experiment(
        workspace=workspace,
        paper=merged.paper,
        study=merged.study,
        is_outdated=_is_outdated(merged.study, latest),
        recipe=merged.recipe,
        overrides=merged.overrides,
        max_det=merged.max_det,
        version=merged.version,
        splits=merged.splits,
        replaced_splits=tuple(s.name for s in merged.splits.values() if current_splits.get(s.name, s).id != s.id),
        seeds=merged.seeds,
        protocol=merged.study.protocol,
        models=merged.study.models | merged.only_models,
        tables=tuple(table for table in tables if table.number in asked_tables or _is_filled(table, done)),
        rows=rows,
        tries=tries,
    )


def _merged(requests: Sequence[Request], current_splits: Mapping[str, SplitInfo]) -> Request:
    """Add the splits, seeds, models and tables of all the requests to the first."""
    study = _completed(requests[0].study)
    splits = {dataset: split for each in reversed(requests) for dataset, split in each.splits.items()}
    extra_tables = {table.number: table for each in requests for table in each.extra_tables}
    for dataset, split in splits.items():
        current = current_splits.get(split.name, split)
        if current.id == split.id:  # Making a split again counts its overlap, if that was not known.
            splits[dataset] = current
        # The table of other models is made anew, from all the models that were asked for.
        extra_tables.pop(other_models_table(study, dataset, ()).number, None)
    only_models = {name: spec for each in requests for name, spec in each.only_models.items()}
    changes = {
        "study": study,
        "splits": {dataset: splits[dataset] for dataset in (*study.datasets, *sorted(splits)) if dataset in splits},
        "max_det": {dataset: cap for each in requests for dataset, cap in each.max_det.items()},
        "seeds": tuple(sorted({seed for each in requests for seed in each.seeds})),
        "only_models": dict(sorted(only_models.items())),
        "extra_tables": tuple(extra_tables[number] for number in sorted(extra_tables)),
    }
    return requests[0].model_copy(update=changes)


def _completed(study: Study) -> Study:
    """Take today's paper for one of format 1, which lacks the number of runs, the readings and the alternatives."""
    if study.name not in PAPERS or "published_runs" in study.model_fields_set:
        return study
    paper = load_study(study.name)
    return paper if (layout_id(paper), paper.recipe) == (layout_id(study), study.recipe) else study


def _row_keys(table: Table) -> list[tuple[str, str]]:
    """List a table's rows on each of its datasets, as (model, dataset)."""
    return [(row.model, dataset) for dataset, row in product(table.datasets, table.rows)]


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
            holding = [table.number for table in named_first if (model, dataset) in _row_keys(table)]
            asked.update(holding[:1])
    return asked


def _is_filled(table: Table, done: set[tuple[str, str]]) -> bool:
    """Say whether runs made for other tables fill this one on some dataset, as an ablation's do a per-class table."""
    return table.kind == "setup" or any(all((row.model, name) in done for row in table.rows) for name in table.datasets)


def _is_outdated(study: Study, latest: Study) -> bool:
    """Say whether a study is superseded. The same rows on other datasets, as from `compare`, leave it standing."""
    if layout_id(study) == layout_id(latest):
        return False
    own, newest = ({digest(models) for _, _, models in table_layout(each)} for each in (study, latest))
    return own != newest or study.datasets.keys() <= latest.datasets.keys()
