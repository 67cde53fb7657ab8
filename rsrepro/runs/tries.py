"""Count what a workspace has tried, since the best of many changes looks good by luck alone.

Tries are read from the requests. When a study is exported or forgotten, `carry_tries` stores its tries in a file of
their own. That file holds only hashes, so it shows nothing of a model.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime

from rsrepro.errors import UserError
from rsrepro.records import Record, digest, read_checksummed, write_checksummed
from rsrepro.runs.folder import RunFolder
from rsrepro.runs.requests import list_saved_requests
from rsrepro.studies.recipe import Recipe, differences
from rsrepro.studies.request import Purpose, Request, RunSpec
from rsrepro.studies.study import Study, Table
from rsrepro.workspace import Workspace

TRIES_FILE = "tries.json"


class Try(Record):
    """One comparison of a row with its baseline, which a command asked for."""

    asked_at: datetime
    purpose: Purpose
    dataset: str
    split_id: str
    recipe: str  # From `recipe_id`.
    model: str  # From `change_id`, as is the baseline.
    baseline: str
    seeds: tuple[int, ...]
    is_claim: bool
    is_scored: bool  # At least one of its runs has a score.


class _Carried(Record):
    tries: tuple[Try, ...]


def claims(study: Study, table: Table) -> list[str]:
    """Return the models that a table sets out to test: the study's full model if it holds that, or else every row."""
    rows = [row.model for row in table.rows if row.model != table.baseline]
    if is_control_table(study, table):
        return [study.proposed]
    ablation = study.table(study.ablations[0])
    modules = {module for row in ablation.rows for module in row.modules}
    full = [row.model for row in ablation.rows if modules and set(row.modules) == modules]
    # Each value of a sweep is a try of its own, and so is each of several rows that have all the modules.
    return rows if table.supplementary else [model for model in rows if model in full] or rows


def tried_rows(study: Study, tables: Iterable[Table], dataset: str) -> dict[tuple[str, str], bool]:
    """Pair each row of the tables on a dataset with its baseline, and say whether any of them makes it a claim."""
    pairs: dict[tuple[str, str], bool] = {}
    for table in tables:
        if dataset in table.datasets and table.rows:
            # The control is a harder test of the same claim, and no further try.
            baseline, claimed = (
                study.baseline if is_control_table(study, table) else table.baseline,
                claims(study, table),
            )
            for model in (row.model for row in table.rows if row.model != baseline):
                pairs[model, baseline] = pairs.get((model, baseline), False) or model in claimed
    return pairs


def is_control_table(study: Study, table: Table) -> bool:
    """Say whether a table compares the proposed model with its control, or with other readings of its modules."""
    readings = (model for others in study.readings.values() for model in others)
    return table.supplementary and not {study.control, *readings}.isdisjoint(row.model for row in table.rows)


def recipe_id(recipe: Recipe) -> str:
    """Hash a recipe. Its precision is left out, since the device decides that."""
    return digest(recipe.identity() | {"amp": None})


def change_id(spec: RunSpec, recipe: Recipe) -> str:
    """Hash a row's network and what it changes in its study's `recipe`. Names, seeds and splits are left out."""
    return digest([spec.model.network_identity(), differences(spec.recipe, recipe)])


def list_tries(workspace: Workspace) -> list[Try]:
    """List the tries of every request, and those that were carried here, oldest first."""
    tries = list(_carried(workspace))
    for saved in list_saved_requests(workspace):
        if not saved.is_restated:
            tries += tries_of(workspace, saved.request, saved.first_asked_at or saved.asked_at)
    return _in_order(tries)


def carry_tries(source: Workspace, target: Workspace, is_wanted: Callable[[Try], bool] = lambda each: True) -> None:
    """Keep in `target` what `source` has scored, so that exporting or forgetting a study does not lower the count."""
    scored = (each for each in list_tries(source) if each.is_scored and is_wanted(each))
    if tries := _in_order([*_carried(target), *scored]):
        write_checksummed(target.root / TRIES_FILE, _Carried(tries=tuple(tries)), TRIES_FILE)


def _carried(workspace: Workspace) -> tuple[Try, ...]:
    path = workspace.root / TRIES_FILE
    if carried := read_checksummed(path, _Carried, TRIES_FILE):
        return carried.tries
    if path.exists():
        raise UserError(
            f"{path} is damaged. It counts the changes that were tried elsewhere, or have been forgotten. Restore it, "
            "or delete it: answers are then no longer corrected for those changes."
        )
    return ()


def _in_order(tries: Iterable[Try]) -> list[Try]:
    return sorted(dict.fromkeys(tries), key=lambda each: (each.asked_at, not each.is_claim))


def tries_of(workspace: Workspace, request: Request, asked_at: datetime | None = None) -> Iterator[Try]:
    """Yield a try for each row that a request trains. By default it is asked for now."""
    for dataset, split in request.splits.items():
        trained = set(request.models(dataset))
        for (model, baseline), is_claim in tried_rows(request.study, request.tables, dataset).items():
            if model not in trained:
                continue
            runs = (RunFolder.of(workspace, request.run_spec(model, dataset, seed).id) for seed in request.seeds)
            yield Try(
                asked_at=asked_at or datetime.now(UTC),
                purpose=request.purpose,
                dataset=split.dataset,
                split_id=split.id,
                recipe=recipe_id(request.recipe),
                model=change_id(request.run_spec(model, dataset, request.seeds[0]), request.recipe),
                baseline=change_id(request.run_spec(baseline, dataset, request.seeds[0]), request.recipe),
                seeds=request.seeds,
                is_claim=is_claim,
                is_scored=any(folder.state() == "done" for folder in runs),
            )
