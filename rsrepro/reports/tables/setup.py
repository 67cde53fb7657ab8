"""Tabulate what was really run: the recipe, the splits and the machines."""

from collections import Counter
from collections.abc import Callable, Iterator

from rsrepro.datasets.known import KNOWN
from rsrepro.reports import comparisons, formatting
from rsrepro.reports.experiment import Experiment, file_stem
from rsrepro.reports.imported import imported_rows
from rsrepro.reports.render.table import Cell, Column, PrintedTable, Section
from rsrepro.reports.tables import cells
from rsrepro.runs.folder import Environment
from rsrepro.studies.recipe import Recipe
from rsrepro.studies.study import Table

_FROM_ENVIRONMENT: dict[str, Callable[[Environment], str]] = {
    "workers": lambda environment: str(environment.workers),
    "cpu": lambda environment: environment.cpu,
    "device": lambda environment: environment.device if "cuda" in environment.versions else "none",
    "system": lambda environment: environment.system,
    "python": lambda environment: f"Python {environment.versions['python']}",
    "torch": lambda environment: f"PyTorch {environment.versions['torch']}",
    "cuda": lambda environment: f"CUDA {environment.versions['cuda']}" if "cuda" in environment.versions else "none",
}


def setup_tables(experiment: Experiment) -> Iterator[PrintedTable]:
    """Yield the tables of the set-up."""
    if experiment.has_results:
        yield from (_papers_table(experiment, table) for table in experiment.tables if table.kind == "setup")
    if imported_rows(experiment, experiment.models):
        yield _imported_table(experiment)
    if not all(model.imported for model in experiment.models.values()):
        yield _recipe_table(experiment)
    for dataset in experiment.splits:
        yield _split_table(experiment, dataset)
    if experiment.environments:
        yield _environment_table(experiment)


def _papers_table(experiment: Experiment, table: Table) -> PrintedTable:
    """Fill one of the paper's set-up tables with what we used, beside what was published."""
    lines = [(Cell(each.label), _used(experiment, each.key), Cell(each.published)) for each in table.settings]
    return PrintedTable(
        name=experiment.table_name(table),
        number=table.number,
        title=table.title,
        caveats=" ".join(formatting.recipe_changes(experiment)),
        columns=tuple(Column(title, align="left") for title in ("Setting", "Used", "Published")),
        sections=(Section(tuple(lines)),),
    )


def _recipe_table(experiment: Experiment) -> PrintedTable:
    """Tabulate each of the recipe's values, with where it comes from."""
    study = experiment.study
    # A study may leave the cap on detections to each split, so the values come from the baseline's runs.
    used = [run.spec.recipe for name in experiment.splits for run in experiment.runs(study.baseline, name).runs]
    used = [] if experiment.models[study.baseline].imported else used
    lines = []
    for key, value in experiment.recipe:
        if key == "train_fraction" and not value:  # It then only follows `fraction`.
            continue
        provenance = study.provenance_of(key)
        note = provenance.reason
        if provenance.alternatives:
            note = f"{note} Alternatives that get verdicts: {', '.join(provenance.alternatives)}.".strip()
        origin = Cell(provenance.origin, footnotes=(note,) if note else ())
        planned = getattr(study.recipe, key)
        values = list(dict.fromkeys(getattr(recipe, key) for recipe in used)) or [value]
        if values != [planned]:
            change = "set by the device" if key == "amp" else "set by the split"
            if key in experiment.overrides:
                change = "an alternative" if comparisons.is_alternative(experiment, key) else "overridden"
            origin = Cell(f"{change} ({provenance.origin}: {formatting.setting(planned)})", tone="fair")
        lines.append((Cell(key), Cell(", ".join(map(formatting.setting, values))), origin))
    meaning = "A value is stated by the study, inherited from the defaults of its software, or assumed."
    return PrintedTable(
        name="recipe",
        title="The recipe",
        caveats=" ".join([*formatting.recipe_changes(experiment), *study.notes]),
        columns=(Column("Key", align="left"), Column("Value"), Column("Origin", align="left")),
        sections=(Section(tuple(lines)),),
        notes=(meaning,),
    )


def _imported_table(experiment: Experiment) -> PrintedTable:
    """Tabulate the settings of the imported rows, with a line for each value of a setting in which they differ."""
    rows, lines = imported_rows(experiment, experiment.models), []
    for key in dict.fromkeys(key for origin in rows.values() for key in origin.settings):
        by_value: dict[str, list[str]] = {}
        for model, origin in rows.items():
            if key in origin.settings:
                by_value.setdefault(origin.settings[key], []).append(experiment.name(model))
        for value, names in by_value.items():
            lines.append((Cell(key), Cell(value), Cell("all" if len(names) == len(rows) else ", ".join(names))))
    return PrintedTable(
        name="imported-recipe",
        title="The recipe of the imported runs",
        columns=(Column("Key", align="left"), Column("Value"), Column("Rows", align="left")),
        sections=(Section(tuple(lines)),),
    )


def _split_table(experiment: Experiment, dataset: str) -> PrintedTable:
    """Count the images and the objects of each class in each subset."""
    split = experiment.splits[dataset]
    subsets = {
        "Training": (split.train_images, split.train_objects),
        "Validation": (split.val_images, split.val_objects),
    }
    if split.test_images:
        subsets["Test"] = split.test_images, split.test_objects
    images, objects = zip(*subsets.values(), strict=True)

    def line(label: str, *counts: int) -> tuple[Cell, ...]:
        share = Cell(f"{100 * counts[0] / sum(counts):.1f}") if sum(counts) else cells.EMPTY
        return Cell(label), *map(cells.count_cell, counts), share

    totals = line("Tiles" if split.tiling else "Images", *images), line("Objects", *map(sum, objects))
    notes = [f"Split {split.name}: {formatting.split_rule(split)}."]
    if split.folds:
        notes.append("The counts are of one fold.")
    if split.dataset in KNOWN and not split.synthetic:
        notes.append(f"The dataset is by {KNOWN[split.dataset].credit}.")
    return PrintedTable(
        name=file_stem(f"split-{split.name}"),
        title=f"The split of {experiment.dataset_label(dataset)}",
        caveats=" ".join([*formatting.split_caveats(split), *formatting.fraction_used(experiment)]),
        columns=(Column("", align="left"), *map(Column, subsets), Column("Training (%)")),
        sections=(Section(totals), Section(tuple(map(line, split.classes, *objects)), "Objects by class")),
        notes=tuple(notes),
    )


def _environment_table(experiment: Experiment) -> PrintedTable:
    """Count the runs by machine and by library version."""
    counts: dict[str, Counter[str]] = {}
    for environment in experiment.environments:
        for item, value in (environment.model_dump(exclude={"versions"}) | environment.versions).items():
            counts.setdefault(item, Counter())[str(value)] += 1
    lines = [
        (Cell("" if index else item), Cell(value), Cell(str(runs)))
        for item, values in counts.items()
        for index, (value, runs) in enumerate(sorted(values.items()))
    ]
    return PrintedTable(
        name="environment",
        title="Where the runs were trained",
        columns=(Column("Item", align="left"), Column("Value", align="left"), Column("Runs")),
        sections=(Section(tuple(lines)),),
    )


def _used(experiment: Experiment, key: str) -> Cell:
    """Show what the runs used for one line of a paper's set-up table."""
    if key == "imgsz":
        return Cell(f"{experiment.recipe.imgsz} × {experiment.recipe.imgsz}")
    if key in Recipe.model_fields:
        return Cell(formatting.setting(getattr(experiment.recipe, key)))
    if key == "seeds":
        return Cell(formatting.seed_numbers(cells.finished_seeds(experiment.rows.values())))
    if key == "box_loss":
        baseline = experiment.study.baseline
        oriented = any(split.oriented for split in experiment.splits.values())
        loss = "ProbIoU" if oriented else experiment.models[baseline].box_loss or "its own"
        return Cell(loss, footnotes=(f"Of {experiment.name(baseline)}. Other detectors keep their own loss.",))
    if key in _FROM_ENVIRONMENT:
        return Cell("; ".join(sorted(set(map(_FROM_ENVIRONMENT[key], experiment.environments)))))
    return Cell("not recorded", tone="muted")
