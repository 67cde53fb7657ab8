"""Load a study file, which is the user's own or that of one of the two papers, as a `Study`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from rsrepro.errors import UserError, unknown, within
from rsrepro.records import list_mistakes
from rsrepro.studies.recipe import Recipe, changed
from rsrepro.studies.registry import ModelRegistry, check_label
from rsrepro.studies.study import COST_COLUMNS, Figure, Provenance, Quoted, Row, SplitRule, Study, Table, column_titles
from rsrepro.studies.study_file import StudyFile
from rsrepro.studies.tables import candidate_tables, make_tables
from rsrepro.utils import listed
from rsrepro.workspace import Workspace
from rsrepro.yaml_reader import read_yaml

PAPERS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def study_name(path: Path) -> str:
    """Name a study after its file."""
    name = re.sub(r"\W+", "-", path.stem).strip("-") or "study"
    return f"own-{name}" if name.lower() in PAPERS else name  # An edited copy must not pass for the paper.


def check_study_name(name: str | None) -> None:
    """Refuse a `--name` that the study would not get back when its file is read."""
    if name is not None and (study_name(Path(f"{name}.yaml")) != name or len(name) > 80):
        raise UserError(f"--name takes up to 80 letters, digits, - and _, other than {listed(PAPERS)}, not {name!r}.")


def load_study(source: str, workspace: Workspace | None = None, *, candidates: Sequence[str] | None = None) -> Study:
    """Read a study. No code of the user's is run.

    Args:
        source: A key of `PAPERS`, or the path of a study file.
        workspace: Where to look, if the study's `weights` are a run's id.
        candidates: In place of the study's own tables, make those that confirm these models. With none, screen all.

    Returns:
        The study, with the content of the model YAMLs and Python files that it names.
    """
    if source.lower() in PAPERS:
        name, path = source.lower(), PAPERS[source.lower()]
    else:
        path = Path(source).expanduser()
        if not path.is_file():
            raise UserError(f"There is no study file {path}. --study takes a file's path, {' or '.join(PAPERS)}.")
        name = study_name(path)
    content = read_yaml(path)
    with within(str(path)):
        return read_study(name, content, path.parent, workspace, candidates)


def read_study(
    name: str,
    content: object,
    folder: Path,
    workspace: Workspace | None = None,
    candidates: Sequence[str] | None = None,
) -> Study:
    """Make a study from a study file's content. Its files are found relative to `folder`."""
    if isinstance(content, dict) and "backbone" in content:
        raise UserError("This is a model file, not a study. To train it, use: rsrepro compare BASELINE MODEL")
    try:
        return _study(name, StudyFile.model_validate(content), folder, workspace, candidates)
    except ValidationError as error:
        raise UserError(list_mistakes(error)) from None


def _study(
    name: str, file: StudyFile, folder: Path, workspace: Workspace | None, candidates: Sequence[str] | None
) -> Study:
    recipe, provenance = _recipe(file)
    datasets = {dataset: label or dataset for dataset, label in file.datasets.items()}
    registry = ModelRegistry(file, folder, workspace)
    if candidates is None:
        tables, ablations = make_tables(file, registry, recipe)
    else:
        tables = ablations = candidate_tables(file, registry, recipe, candidates)
        own = {name: label for name, label in file.labels.items() if registry.resolve(name).name in registry.models}
        file = file.model_copy(update={"labels": own, "figures": (), "readings": {}, "quoted": {}})
    labels = _labels(file, registry)
    with within("figures"):
        figures = tuple(_figure(figure, registry, datasets) for figure in file.figures)
    return Study(
        name=name,
        title=file.title or name,
        datasets=datasets,
        split=SplitRule(**file.split.model_dump()) if file.split else SplitRule(origin="inherited"),
        recipe=recipe,
        provenance=provenance,
        modules=registry.modules,
        custom=tuple(registry.custom.values()),
        baseline=registry.baseline.name,
        proposed=ablations[0].rows[-1].model,
        models=registry.models,
        tables=tuple(_relabelled(tables, labels, registry)),
        ablations=tuple(table.number for table in ablations),
        figures=figures,
        control=next((model.name for model in registry.models.values() if model.control), ""),
        readings={
            registry.resolve(model).name: tuple(registry.resolve(name).name for name in names)
            for model, names in file.readings.items()
        },
        labels=registry.labels | labels,
        captions=file.captions,
        columns=_columns(file),
        sizes=file.sizes,
        quoted=_quoted(file),
        **file.model_dump(include={"citation", "notes", "protocol", "worthwhile", "published_runs", "published_std"}),
    )


def _recipe(file: StudyFile) -> tuple[Recipe, dict[str, Provenance]]:
    """Return a study's recipe, and where each of its given or inherited values comes from."""
    recipe, provenance = Recipe(), {}
    if paper := file.extends.lower():
        if paper not in PAPERS:
            raise UserError(f"extends: {unknown('paper', paper, PAPERS)}")
        parent = StudyFile.model_validate(read_yaml(PAPERS[paper]))
        recipe, keys = _recipe(parent)
        provenance = dict.fromkeys(keys, Provenance(origin="inherited", reason=f"From the recipe of {parent.title}."))
    recipe = changed(recipe, {key: given.value for key, given in file.recipe.items()})
    for key, given in file.recipe.items():
        if given.alternatives and given.origin != "assumed":
            raise UserError(f"recipe.{key}: Only a value with `origin: assumed` can have alternatives.")
        for value in given.alternatives:
            changed(recipe, {key: value})  # Only to refuse a bad one.
        provenance[key] = Provenance(**given.model_dump(exclude={"value"}))
    return recipe, provenance


def _figure(figure: Figure, registry: ModelRegistry, datasets: dict[str, str]) -> Figure:
    """Check a figure's datasets and models, and give the models their canonical names."""
    if figure.images and (figure.kind != "detections" or figure.scenes):
        raise UserError("Only a figure of detections takes `images`, in place of `scenes`.")
    models = tuple(registry.resolve(name).name for name in figure.models)
    for what, names, known in (("dataset", figure.datasets, datasets), ("row", models, registry.models)):
        for name in names:
            if name not in known:
                raise UserError(unknown(what, name, known))
    return figure.model_copy(update={"models": models})


def _labels(file: StudyFile, registry: ModelRegistry) -> dict[str, str]:
    """Return the study's `labels` by canonical model name, once its rows are made."""
    labels: dict[str, str] = {}
    for name, label in file.labels.items():
        with within(f"labels.{name}"):
            model = registry.resolve_row(name)
            if model.name in labels:
                raise UserError(f"{model.name} has a label already, under another spelling.")
            if label in labels.values():
                raise UserError(f"Another model has the label {label!r} too.")
            check_label(label, model)
            labels[model.name] = label
    return labels


def _relabelled(tables: Sequence[Table], labels: Mapping[str, str], registry: ModelRegistry) -> Iterator[Table]:
    """Put the user's labels on a model's row in every table. A sweep's rows keep their values as labels."""
    baseline, names = registry.baseline_row, dict(registry.labels)
    baseline_label = labels.get(baseline.model) or names.get(baseline.model, baseline.label)

    def label(table: Table, row: Row) -> str:
        if table.varies and row != baseline:
            return row.label
        if row.model in labels:
            return labels[row.model]
        if not table.name or (row.model, row.label) in registry.given_labels:
            return row.label
        usual = row.label
        if usual.startswith(f"{baseline.label} + "):
            usual = baseline_label + usual.removeprefix(baseline.label)
        return names.setdefault(row.model, usual)

    for table in tables:
        rows = tuple(row.model_copy(update={"label": label(table, row)}) for row in table.rows)
        yield table.model_copy(update={"rows": rows})


def _columns(file: StudyFile) -> dict[str, str]:
    """Return the heading of each of the study's `columns`."""
    titles = column_titles(file.sizes)
    for metric in file.columns:
        if metric not in titles:
            raise UserError(f"columns: {unknown('column', metric, titles)}")
    return {metric: title or titles[metric] for metric, title in file.columns.items()}


def _quoted(file: StudyFile) -> dict[str, tuple[Quoted, ...]]:
    """Return the rows that are quoted from other papers, by dataset."""
    quoted = {}
    for dataset, rows in file.quoted.items():
        if dataset not in file.datasets:
            raise UserError(f"quoted: {unknown('dataset', dataset, file.datasets)}")
        with within(f"quoted.{dataset}"):
            quoted[dataset] = tuple(_quoted_row(label, given, file) for label, given in rows.items())
    return quoted


def _quoted_row(label: str, given: Mapping[str, str], file: StudyFile) -> Quoted:
    figures, titles = dict(given), column_titles(file.sizes)
    cite = figures.pop("cite", "").replace(" ", "")
    with within(label):
        if not re.fullmatch(r"[\w:./+,-]*", cite):
            raise UserError(f"`cite` takes BibTeX keys, such as xia2022, and not {cite!r}.")
        for metric, text in figures.items():
            if metric not in titles:
                raise UserError(unknown("column", metric, [*titles, "cite"]))
            if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", text):
                raise UserError(f"{metric} is a plain number, such as 97.0, and not {text!r}.")
        scores = [float(text) for metric, text in figures.items() if metric not in COST_COLUMNS]
        # One small score, such as AP on very tiny objects, may well be under 1%.
        if scores and not 1 < max(scores) <= 100:
            raise UserError(f"Accuracy is read in percent, such as 88.3, but reaches {max(scores):g}.")
    return Quoted(label=label, figures=figures, cite=cite)
