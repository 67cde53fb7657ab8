"""Make a study's tables, from its design or from the rows that it lists."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from rsrepro.errors import UserError, unknown, within
from rsrepro.studies.recipe import Recipe, changed
from rsrepro.studies.registry import ModelRegistry
from rsrepro.studies.study import ACCURACY_METRICS, RUN_FACTS, USUAL_COLUMNS, Printed, Row, Table, TableKind
from rsrepro.studies.study_file import Design, StudyFile, TableEntry


class Layout(NamedTuple):
    """A table that is not yet on a dataset."""

    kind: TableKind
    title: str
    rows: Sequence[Row]
    baseline: str
    supplementary: bool = False

    def on(self, dataset: str, label: str, number: str) -> Table:
        details = self._asdict() | {"title": f"{self.title} on {label}"}
        return Table(number=number, datasets=(dataset,), columns=USUAL_COLUMNS, **details)


def combinations_of(modules: Sequence[str], design: Design) -> list[Sequence[str]]:
    """List each row's modules: none for the baseline, and then by their number, as papers do."""
    if design == "cumulative":
        return [modules[:count] for count in range(len(modules) + 1)]
    most = 1 if design == "one-at-a-time" else len(modules)
    return [chosen for count in range(most + 1) for chosen in combinations(modules, count)]


def designed_layouts(file: StudyFile, registry: ModelRegistry) -> list[Layout]:
    """Return the table of the study's own rows, and then the comparison with the models under `compare`."""
    rows = _given_rows(file, registry) if file.rows else _designed_rows(file, registry)
    layouts = []
    if len(rows) > 1 or not file.compare:
        is_ablation = any(row.modules for row in rows)
        kind: TableKind = "ablation" if is_ablation else "comparison"
        layouts.append(Layout(kind, "Ablation" if is_ablation else "Results", rows, registry.baseline))
    if file.compare:
        with within("compare"):
            others = [
                registry.row(name, label, pretrained=registry.added_modules(name) is not None)
                for name, label in file.compare.items()
            ]
        compared = {row.model: row.model_copy(update={"modules": ()}) for row in (rows[0], *others, rows[-1])}
        layouts.append(Layout("comparison", "Comparison", list(compared.values()), registry.baseline))
    return layouts


def control_layouts(file: StudyFile, registry: ModelRegistry, proposed: str, label: str = "") -> list[Layout]:
    """Return the table of the control and of the other readings, if there is either. `label` is the full model's."""
    with within("control"):
        control = registry.control_row(proposed) if file.control else None
    with within("readings"):
        readings = [registry.row(name) for model, names in file.readings.items() for name in (model, *names)]
    if not control and not readings:
        return []
    baseline = Row(label=registry.baseline_label, model=registry.baseline)
    rows = {row.model: row for row in (baseline, control, registry.row(proposed, label), *readings) if row}
    title = "The control" if control else "The other readings"
    if control and readings:
        title = "The control and the other readings"
    return [Layout("comparison", title, list(rows.values()), (control or baseline).model, supplementary=True)]


def sweep_layouts(file: StudyFile, registry: ModelRegistry, recipe: Recipe, proposed: str) -> Iterator[Layout]:
    """Yield a table for each swept key. It varies the full model, or a module that the full model lacks alone."""
    for key, values in file.sweep.items():
        with within(f"sweep.{key}"):
            module, _, option = key.rpartition(".")
            if module := module.lower():
                if module not in registry.modules:
                    raise UserError(unknown("module", module, registry.modules))
                model = proposed if module in registry.model(proposed).module_names else f"{registry.baseline}+{module}"
                names = [registry.with_option(model, module, option, value) for value in values]
            else:
                model, names = proposed, [registry.with_setting(proposed, key, str(value)) for value in values]
            label = registry.model(model).label
            rows = [registry.row(name, f"{label} ({key}={value})") for name, value in zip(names, values, strict=True)]
            if len({row.model for row in rows}) < len(rows):
                raise UserError("A value is listed twice.")
        if module:
            reference = Row(label=registry.baseline_label, model=registry.baseline)
            rows.insert(0, reference)
        else:  # Gains in a recipe's sweep are measured from the study's own value, or else from the first.
            recipes = [changed(recipe, {key: str(value)}) for value in values]
            reference = rows[recipes.index(recipe) if recipe in recipes else 0]
        yield Layout("comparison", f"Sweep of {key}", rows, reference.model, supplementary=True)


def with_published(table: Table, published: dict[str, dict[str, Printed]]) -> Table:
    """Give a table's rows their published figures. A supplementary table gets none."""
    (dataset,) = table.datasets
    printed = {} if table.supplementary else published.get(dataset, {})
    rows = (
        row.model_copy(update={"published": {dataset: printed[row.model]}}) if row.model in printed else row
        for row in table.rows
    )
    return table.model_copy(update={"rows": tuple(rows)})


def published_figures(file: StudyFile, registry: ModelRegistry) -> dict[str, dict[str, Printed]]:
    """Return the study's published figures, by dataset and canonical model name."""
    published: dict[str, dict[str, Printed]] = {}
    for dataset, by_model in file.published.items():
        if dataset not in file.datasets:
            raise UserError(f"published: {unknown('dataset', dataset, file.datasets)}")
        published[dataset] = {}
        for name, printed in by_model.items():
            with within(f"published.{dataset}.{name}"):
                model = registry.model(name).name
                if model not in registry.specs:
                    raise UserError(f"No row has this model. The rows are {', '.join(registry.specs)}.")
                if model in published[dataset]:
                    raise UserError(f"{model} has figures already, under another spelling.")
                published[dataset][model] = printed
    return published


def _designed_rows(file: StudyFile, registry: ModelRegistry) -> list[Row]:
    if file.design == "factorial" and len(registry.modules) > 5:
        raise UserError(
            f"design: A factorial design takes at most 5 modules, and these would make {2 ** len(registry.modules)} "
            "rows. Use `design: one-at-a-time` or `cumulative`."
        )
    for name in registry.modules:
        with within(f"modules.{name}"):
            registry.resolve(f"{registry.baseline}+{name}")
    try:
        chosen = combinations_of(list(registry.modules), file.design)
        return [registry.ablation_row("+".join([registry.baseline, *modules])) for modules in chosen]
    except UserError as clash:
        raise UserError(f"design: {clash} To compare them as alternatives, use `design: one-at-a-time`.") from None


def _given_rows(file: StudyFile, registry: ModelRegistry) -> list[Row]:
    """Make the study's `rows`. Their check marks are their `has`, or else the modules that they add to the baseline."""
    if "design" in file.model_fields_set:
        raise UserError("design: A study that gives its `rows` needs no design.")
    rows: dict[str, Row] = {}
    names = {name.lower(): name for name in registry.modules}
    for entry in file.rows:
        with within(f"rows: {entry.model}"):
            row = registry.row(entry.model, entry.label)
            if row.model in rows:
                raise UserError("An earlier row has the same model.")
            labels = {module.name: module.label for module in registry.model(entry.model).modules}
            has = entry.has or registry.added_modules(entry.model) or ()
            for name in has:
                if name.lower() not in names:
                    names[name.lower()], registry.modules[name] = name, labels.get(name, name)
            ticked = {names[name.lower()] for name in has}
            rows[row.model] = row.model_copy(
                update={"modules": tuple(key for key in registry.modules if key in ticked)}
            )
    baseline = rows.pop(registry.baseline, None) or Row(label="", model=registry.baseline)
    if file.baseline_label or not baseline.label:
        baseline = baseline.model_copy(update={"label": registry.baseline_label})
    return [baseline, *rows.values()]


def listed_tables(file: StudyFile, registry: ModelRegistry) -> list[Table]:
    """Make the tables of a study that lists them row by row, as the two papers do."""
    if ignored := sorted(file.model_fields_set & {"design", "rows", "compare", "published"}):
        raise UserError(f"{ignored[0]}: A study that lists its `tables` gives its rows and their figures there.")
    tables: dict[str, Table] = {}
    for entry in file.tables:
        with within(f"table {entry.number}"):
            if entry.number in tables:
                raise UserError("Two tables have this number.")
            tables[entry.number] = _table(entry, registry, file)
    if not any(table.kind == "ablation" for table in tables.values()):
        raise UserError("tables: One of them must be of the kind `ablation`.")
    return list(tables.values())


def _table(entry: TableEntry, registry: ModelRegistry, file: StudyFile) -> Table:
    if entry.kind == "setup":
        keys = (*Recipe.model_fields, *RUN_FACTS)
        for setting in entry.settings:
            if setting.key and setting.key not in keys:
                raise UserError(unknown("setting", setting.key, keys))
        return Table(number=entry.number, kind=entry.kind, title=entry.title, settings=entry.settings)
    for dataset in entry.datasets:
        if dataset not in file.datasets:
            raise UserError(unknown("dataset", dataset, file.datasets))
    if not entry.datasets or not entry.columns:
        raise UserError("A table needs `datasets` and `columns`.")
    if entry.kind == "per_class" and (
        len(entry.datasets) > 1 or not entry.classes or entry.columns.keys() - ACCURACY_METRICS
    ):
        raise UserError("A per-class table needs one dataset, its `classes`, and `columns` of accuracy alone.")
    rows = _rows(entry, registry)
    baseline = registry.model(entry.baseline or registry.baseline).name
    if baseline not in rows:
        raise UserError(f"Its baseline, {baseline}, is none of its rows. Add the row, or name another `baseline`.")
    return Table(**entry.model_dump(exclude={"rows", "baseline"}), rows=tuple(rows.values()), baseline=baseline)


def _rows(table: TableEntry, registry: ModelRegistry) -> dict[str, Row]:
    def by_column(what: str, known: tuple[str, ...], lines: Mapping[str, tuple[str, ...]]) -> dict[str, Printed]:
        for key, figures in lines.items():
            if key not in known:
                raise UserError(unknown(what, key, known))
            if len(figures) != len(table.columns):
                raise UserError(f"{key} has {len(figures)} figures for {len(table.columns)} columns.")
        return {key: dict(zip(table.columns, figures, strict=True)) for key, figures in lines.items()}

    rows: dict[str, Row] = {}
    group = ""
    for entry in table.rows:
        group = entry.heading or group
        if entry.model_fields_set == {"heading"}:
            continue
        if not entry.model:
            raise UserError("A row needs a `model`.")
        with within(f"row {entry.model}"):
            row = (registry.ablation_row if table.kind == "ablation" else registry.row)(entry.model, entry.label)
            if row.model in rows:
                raise UserError("An earlier row has the same model.")
            figures = {
                "published": by_column("dataset", table.datasets, entry.published),
                "published_by_class": by_column("class", tuple(table.classes), entry.published_by_class),
            }
            rows[row.model] = row.model_copy(update={"group": group, **figures})
    return rows
