"""Make the tables of a screen or of a confirmation, which take the place of those that a study's design gives."""

from collections.abc import Iterator, Sequence

from rsrepro.errors import UserError, unknown, within
from rsrepro.studies.recipe import Recipe
from rsrepro.studies.registry import ModelRegistry
from rsrepro.studies.request import row_recipe
from rsrepro.studies.study import USUAL_COLUMNS, Row, Table
from rsrepro.studies.study_file import StudyFile


def candidate_tables(file: StudyFile, registry: ModelRegistry, recipe: Recipe, names: Sequence[str]) -> list[Table]:
    """Make a table for each dataset, with the baseline first.

    Args:
        file: The study file.
        registry: The study's baseline and modules.
        recipe: The study's recipe.
        names: The models to confirm. With none, the tables are a screen of every candidate.
    """
    rows = {row.model: row for row in (registry.baseline_row, *_candidates(file, registry, recipe))}
    if names:
        models = [registry.baseline, *map(registry.resolve, names)]
        rows = {model.name: rows.get(model.name) or registry.row(model) for model in models}
    if len(rows) < 2:
        raise UserError(
            "Name a model other than the baseline." if names else "There is nothing to screen. Add modules or a sweep."
        )
    name, title = ("comparison", "Confirmation") if names else ("screen", "Screen")
    return [
        Table(
            number=str(number),
            name=name,
            kind="comparison",
            title=f"{title} on {label or dataset}",
            datasets=(dataset,),
            columns=USUAL_COLUMNS,
            rows=tuple(rows.values()),
            baseline=registry.baseline.name,
        )
        for number, (dataset, label) in enumerate(file.datasets.items(), 1)
    ]


def _candidates(file: StudyFile, registry: ModelRegistry, recipe: Recipe) -> Iterator[Row]:
    """Yield each module alone, each value of a sweep with its module alone, and each row that the study lists."""
    baseline = registry.baseline
    alone, own_recipe = {}, row_recipe(recipe, baseline.settings)
    for name in registry.modules:
        with within(f"modules.{name}"):
            is_added = name not in baseline.module_names
            alone[name] = registry.with_modules(baseline, [name]) if is_added else baseline
        if is_added:
            yield registry.ablation_row(alone[name]).model_copy(update={"modules": ()})
    for key, values in file.sweep.items():
        module, _, option = key.rpartition(".")
        with within(f"sweep.{key}"):
            if module and module.lower() not in alone:
                raise UserError(unknown("module", module, alone))
            for value in values:
                if module:
                    varied = registry.with_option(alone[module.lower()], module.lower(), option, value)
                else:
                    varied = registry.with_setting(baseline, key, str(value))
                is_the_studys = not module and row_recipe(recipe, varied.settings) == own_recipe
                if varied.name not in registry.models and not is_the_studys:
                    yield registry.row(varied)
    with within("rows"):
        yield from (
            registry.labelled_row(registry.resolve(given.model, given.fork), given.label) for given in file.rows
        )
    with within("compare"):
        for name, label in file.compare.items():
            model = registry.resolve(name)
            yield registry.labelled_row(model, label, pretrained=registry.added_modules(model) is not None)
