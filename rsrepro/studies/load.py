"""Load a built-in paper or a user's study file as a `Study`."""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from pydantic import ValidationError

from rsrepro.catalog.spec import Control
from rsrepro.errors import UserError, unknown, within
from rsrepro.records import list_mistakes
from rsrepro.studies.layouts import (
    control_layouts,
    designed_layouts,
    listed_tables,
    published_figures,
    sweep_layouts,
    with_published,
)
from rsrepro.studies.recipe import Recipe, changed
from rsrepro.studies.registry import ModelRegistry
from rsrepro.studies.study import ACCURACY_METRICS, Figure, Provenance, SplitRule, Study, Table
from rsrepro.studies.study_file import StudyFile, read_yaml
from rsrepro.workspace import Workspace

PAPERS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def load_study(paper: str, workspace: Workspace | None = None) -> Study:
    """Read a study. No code of the user's is run.

    Args:
        paper: A key of `PAPERS`, or the path of a study file.
        workspace: Where to look, if the study's `weights` are a run's id.

    Returns:
        The study, with the content of the model YAMLs and Python files that it names.
    """
    if paper.lower() in PAPERS:
        name, path = paper.lower(), PAPERS[paper.lower()]
    else:
        path = Path(paper).expanduser()
        if not path.is_file():
            raise UserError(f"There is no study file {path}. --paper takes {', '.join(PAPERS)} or a study file's path.")
        name = re.sub(r"\W+", "-", path.stem).strip("-") or "study"
        if name.lower() in PAPERS:  # An edited copy must not pass for the paper.
            name = f"own-{name}"
    content = read_yaml(path)
    with within(str(path)):
        return read_study(name, content, path.parent, workspace)


def read_study(name: str, content: object, folder: Path, workspace: Workspace | None = None) -> Study:
    """Make a study from a study file's content. Its files are found relative to `folder`."""
    if isinstance(content, dict) and "backbone" in content:
        raise UserError("This is a model file, not a study. To train it, use: rsrepro compare BASELINE MODEL")
    try:
        return _study(name, StudyFile.model_validate(content), folder, workspace)
    except ValidationError as error:
        raise UserError(list_mistakes(error)) from None


def _study(name: str, file: StudyFile, folder: Path, workspace: Workspace | None) -> Study:
    recipe, provenance = _recipe(file)
    datasets = {dataset: label or dataset for dataset, label in file.datasets.items()}
    registry = ModelRegistry(file, folder, workspace)
    if file.tables:
        tables = listed_tables(file, registry)
        ablations = [table for table in tables if table.kind == "ablation"]
        proposed = ablations[0].rows[-1].model
        # What a paper lacks is numbered apart, and only `reproduce` fills it.
        extras = [("control", layout) for layout in control_layouts(file, registry, proposed)]
        extras += [(f"sweep{n}", each) for n, each in enumerate(sweep_layouts(file, registry, recipe, proposed), 1)]
        places = dict.fromkeys(dataset for table in ablations for dataset in table.datasets)
        tables += [each.on(place, datasets[place], f"{word}-{place}") for word, each in extras for place in places]
    else:
        layouts = designed_layouts(file, registry)
        proposed, label = layouts[0].rows[-1].model, layouts[0].rows[-1].label
        layouts += [*control_layouts(file, registry, proposed, label), *sweep_layouts(file, registry, recipe, proposed)]
        published = published_figures(file, registry)
        tables = ablations = [
            with_published(layout.on(dataset, datasets[dataset], str(number)), published)
            for number, (layout, dataset) in enumerate(product(layouts, datasets), 1)
        ]
    _check_scale(tables)
    with within("figures"):
        figures = tuple(_figure(figure, registry, datasets) for figure in file.figures)
    control = f"{registry.baseline}+control"
    return Study(
        name=name,
        title=file.title or name,
        datasets=datasets,
        split=SplitRule(**file.split.model_dump()) if file.split else SplitRule(origin="inherited"),
        recipe=recipe,
        provenance=provenance,
        modules=registry.modules,
        custom=tuple(registry.custom.values()),
        baseline=registry.baseline,
        proposed=proposed,
        models=registry.specs,
        tables=tuple(tables),
        ablations=tuple(table.number for table in ablations),
        figures=figures,
        control=control if isinstance(registry.custom.get("control"), Control) else "",
        readings={
            registry.resolve(model).name: tuple(registry.resolve(name).name for name in names)
            for model, names in file.readings.items()
        },
        **file.model_dump(include={"citation", "notes", "protocol", "worthwhile", "published_runs", "published_std"}),
    )


def _recipe(file: StudyFile) -> tuple[Recipe, dict[str, Provenance]]:
    recipe, provenance = _inheritance(file.extends.lower())
    provenance |= {key: Provenance(**entry.model_dump(exclude={"value"})) for key, entry in file.recipe.items()}
    recipe = changed(recipe, {key: entry.value for key, entry in file.recipe.items()})
    for key, entry in file.recipe.items():
        if entry.alternatives and entry.origin != "assumed":
            raise UserError(f"recipe.{key}: Only a value with `origin: assumed` can have alternatives.")
        for value in entry.alternatives:
            changed(recipe, {key: value})
    return recipe, provenance


def _inheritance(paper: str) -> tuple[Recipe, dict[str, Provenance]]:
    if not paper:
        return Recipe(), {}
    if paper not in PAPERS:
        raise UserError(f"extends: {unknown('paper', paper, PAPERS)}")
    parent = load_study(paper)
    inherited = Provenance(origin="inherited", reason=f"From the recipe of {parent.title}.")
    return parent.recipe, dict.fromkeys(parent.provenance, inherited)


def _figure(figure: Figure, registry: ModelRegistry, datasets: dict[str, str]) -> Figure:
    models = tuple(registry.model(name).name for name in figure.models)
    for what, names, known in (("dataset", figure.datasets, datasets), ("row", models, registry.specs)):
        for name in names:
            if name not in known:
                raise UserError(unknown(what, name, known))
    return figure.model_copy(update={"models": models})


def _check_scale(tables: Sequence[Table]) -> None:
    """Refuse published fractions where percentages are meant, which would make every gain 100 times too small."""
    for table in tables:
        lines = [line for row in table.rows for line in (*row.published.values(), *row.published_by_class.values())]
        figures = [line[metric] for line in lines for metric in ACCURACY_METRICS if metric in line]
        if figures:
            largest = max(figures, key=float)
            if not (1 < float(largest) <= 100 if table.printed_as == "percent" else float(largest) <= 1):
                scale = "in percent, such as 88.3" if table.printed_as == "percent" else "as a fraction, such as 0.883"
                raise UserError(f"Published accuracy in Table {table.number} is read {scale}, but reaches {largest}.")
