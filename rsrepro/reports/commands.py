"""Write the commands that would fill what an experiment lacks. They work in the folder where `report` was run."""

import shlex
from collections.abc import Iterable, Sequence

from rsrepro.files import shown_path
from rsrepro.reports import formatting
from rsrepro.reports.experiment import Experiment
from rsrepro.studies.plan import FIRST_SEED
from rsrepro.studies.request import TRAINING_VERSION
from rsrepro.studies.study import Study, Table
from rsrepro.utils import listed
from rsrepro.workspace import default_workspace


def command(experiment: Experiment, *words: str) -> str:
    """Write a command, with the workspace if that is not the usual one."""
    root = experiment.workspace.root
    elsewhere = [] if root == default_workspace().expanduser().resolve() else ["--workspace", shown_path(root)]
    return shlex.join(["rsrepro", *words, *elsewhere])


def training_command(
    experiment: Experiment,
    words: Sequence[str],
    datasets: Iterable[str] = (),
    models: Iterable[str] = (),
    *,
    with_seeds: bool = True,
) -> str:
    """Write the command that adds runs to this experiment. `words` are its name, then any options of its own."""
    study = ["--study" if experiment.source.file else "--paper", experiment.source.argument]
    options = [("--model", model) for model in models]
    options += [("--dataset", experiment.splits[name].name if name in experiment.splits else name) for name in datasets]
    seeds = experiment.seeds
    is_usual = seeds == tuple(range(FIRST_SEED, FIRST_SEED + len(seeds)))
    if with_seeds:
        options += [("--seeds", str(len(seeds)))] if is_usual else [("--seed", str(seed)) for seed in seeds]
    further = [*words[1:], *(word for option in options for word in option), *set_options(experiment)]
    return command(experiment, words[0], *study, *further)


def set_options(experiment: Experiment) -> list[str]:
    """Write the `--set` options that turn the study's recipe into this experiment's."""
    settings = experiment.overrides | ({"amp": False} if experiment.is_in_full_precision else {})
    return [word for assignment in formatting.assignments(settings) for word in ("--set", assignment)]


def fill_commands(experiment: Experiment, table: Table) -> list[str]:
    """Return the commands that would fill the gaps in a table. There are none where `obstacle` names one."""
    if obstacle(experiment, table.datasets):
        return []
    if experiment.purpose == "confirm":
        asked = confirmations(experiment, table.datasets[0])
        chosen = [words for words, is_finished in asked.items() if not is_finished] or list(asked)[-1:]
        return [training_command(experiment, words, table.datasets, with_seeds=False) for words in chosen]
    source = _source_table(experiment.study, table)
    words = ["ablate"]
    if source and source.number not in experiment.study.ablations and experiment.study.is_numbered:
        words = ["reproduce", "--table", source.number]
    models = [] if source else [row.model for row in table.rows]
    return [*_split_commands(experiment, table), training_command(experiment, words, table.datasets, models)]


def confirmations(experiment: Experiment, dataset: str) -> dict[tuple[str, ...], bool]:
    """Return the words that repeat each confirmation on a dataset, and whether it is finished.

    The words name no seeds, because `--confirm` finds the same seeds again for the same rows.
    """
    asked: dict[tuple[str, ...], bool] = {}
    for request in experiment.source.requests:
        is_here = experiment.splits[dataset].name in (split.name for split in request.splits.values())
        if is_here and request.seeds[0] in experiment.seeds and (models := experiment.source.confirmed(request)):
            rows = [experiment.runs(model, dataset).runs for model in (experiment.study.baseline, *models)]
            named = (word for model in models for word in ("--model", model))
            words = ("ablate", "--confirm", "--seeds", str(len(request.seeds)), *named)
            asked[words] = all(rows) and all(r.result for runs in rows for r in runs if r.spec.seed in request.seeds)
    return asked


def tables_not_run(experiment: Experiment, shown: Sequence[Table]) -> tuple[str, str] | None:
    """Name the study's tables that are left out for lack of runs, and give a command that fills one."""
    study = experiment.study
    missing = [table for table in study.tables if table.kind != "setup" and table not in shown]
    if not study.is_numbered:
        trained = {name for key, split in experiment.splits.items() for name in (key, split.dataset)}
        missing = [table for table in missing if table.datasets[0] not in trained]
    if not missing or experiment.purpose != "test" or obstacle(experiment, ()):
        return None
    if study.is_numbered:
        what = f"the study's Table{'s' if len(missing) > 1 else ''} {listed(table.number for table in missing)}"
        words = ["reproduce", "--table", missing[0].number]
    else:
        what = f"the tables on {listed(dict.fromkeys(experiment.dataset_label(each.datasets[0]) for each in missing))}"
        words = ["ablate"]
    return f"Not trained: {what}. Once the data are split, begin with:", training_command(experiment, words)


def obstacle(experiment: Experiment, datasets: Iterable[str]) -> str:
    """Say, as a clause, why no command can add runs on these datasets to this experiment. It is empty if one can."""
    if experiment.version != TRAINING_VERSION:
        return "training has changed in meaning"
    if experiment.earlier:
        return "the study has changed"
    if not experiment.source.argument:
        return "the study's file is gone or cannot be read"
    names = [experiment.splits[dataset].name for dataset in datasets if dataset in experiment.splits]
    replaced = [name for name in names if name in experiment.replaced_splits]
    return f"the name {replaced[0]} now belongs to another split" if replaced else ""


def _split_commands(experiment: Experiment, table: Table) -> list[str]:
    lacking = (name for name in table.datasets if name not in experiment.splits)
    return [command(experiment, "split", name) for name in lacking if not (experiment.workspace.splits / name).exists()]


def _source_table(study: Study, table: Table) -> Table | None:
    """Find the study's table that this one is, or that it copies to another dataset."""
    rows = [row.model for row in table.rows]
    alike = [own for own in study.tables if own.kind == table.kind and [row.model for row in own.rows] == rows]
    return table if table in alike else next(iter(alike), None)
