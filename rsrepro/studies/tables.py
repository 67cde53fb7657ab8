"""Make a study's tables: from its design, from the rows that it lists, or for a screen or a confirmation."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product

from rsrepro.catalog.spec import ModelSpec
from rsrepro.errors import UserError, unknown, within
from rsrepro.studies.recipe import Recipe, changed
from rsrepro.studies.registry import ModelRegistry
from rsrepro.studies.request import row_recipe
from rsrepro.studies.study import ACCURACY_METRICS, RUN_FACTS, USUAL_COLUMNS, Printed, Row, Table
from rsrepro.studies.study_file import ListedTable, StudyFile


def make_tables(file: StudyFile, registry: ModelRegistry, recipe: Recipe) -> tuple[list[Table], list[Table]]:
    """Make a study's tables, and enter the model of each row in `registry`.

    Args:
        file: The study file.
        registry: The study's baseline and modules.
        recipe: The study's recipe.

    Returns:
        All the tables, and those that `ablate` fills. The proposed model is the last row of the first such table.
    """
    if file.tables:
        tables = _listed_tables(file, registry)
        ablations = [table for table in tables if table.kind == "ablation"]
        proposed = registry.models[ablations[0].rows[-1].model]
        datasets = dict.fromkeys(dataset for table in ablations for dataset in table.datasets)
        # A paper has no control or sweep, so these tables get names in place of numbers. Only `reproduce` fills them.
        extras = [("control", table) for table in _control_tables(file, registry, proposed)]
        extras += [(f"sweep{n}", table) for n, table in enumerate(_sweep_tables(file, registry, recipe, proposed), 1)]
        for (word, table), dataset in product(extras, datasets):
            tables.append(_on_dataset(table.model_copy(update={"name": ""}), dataset, f"{word}-{dataset}", file))
    else:
        drafts = _designed_tables(file, registry)
        last_row = drafts[0].rows[-1]
        proposed = registry.models[last_row.model]
        drafts += _control_tables(file, registry, proposed, last_row.label)
        drafts += _sweep_tables(file, registry, recipe, proposed)
        published = _published(file, registry)
        places = list(product(drafts, file.datasets))
        if not any(draft.name == "comparison" for draft in drafts):  # Quoted rows are shown in a comparison.
            own = {row.model: row.model_copy(update={"modules": ()}) for row in (drafts[0].rows[0], last_row)}
            draft = _draft("comparison", "Comparison", list(own.values()), registry.baseline.name)
            places += [(draft, dataset) for dataset in file.datasets if dataset in file.quoted]
        tables = ablations = [
            _with_published(_on_dataset(table, dataset, str(number), file), published.get(dataset, {}))
            for number, (table, dataset) in enumerate(places, 1)
        ]
    for table in tables:
        _check_scale(table)
    return tables, ablations


def candidate_tables(file: StudyFile, registry: ModelRegistry, recipe: Recipe, names: Sequence[str]) -> list[Table]:
    """Make a table for each dataset, with the baseline first, in place of those of `make_tables`.

    The tables confirm the models that `names` lists. With no names, they are a screen of every candidate.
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
    draft = _draft(name, title, list(rows.values()), registry.baseline.name)
    return [_on_dataset(draft, dataset, str(number), file) for number, dataset in enumerate(file.datasets, 1)]


def _candidates(file: StudyFile, registry: ModelRegistry, recipe: Recipe) -> Iterator[Row]:
    """Yield each module alone, each value of a sweep with its module alone, and each row that the study lists."""
    baseline = registry.baseline
    alone, baseline_recipe = {}, row_recipe(recipe, baseline.settings)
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
                is_baseline_recipe = not module and row_recipe(recipe, varied.settings) == baseline_recipe
                if varied.name not in registry.models and not is_baseline_recipe:
                    yield registry.row(varied)
    with within("rows"):
        for given in file.rows:
            yield registry.labelled_row(registry.resolve(given.model, given.fork), given.label)
    yield from _compared_rows(file, registry)


def _draft(name: str, title: str, rows: Sequence[Row], baseline: str, varies: str = "") -> Table:
    """Make a table that has no dataset and no number yet."""
    return Table(
        number="",
        name=name,
        kind="ablation" if name == "ablation" else "comparison",
        title=title,
        columns=USUAL_COLUMNS,
        rows=tuple(rows),
        baseline=baseline,
        supplementary=name not in ("ablation", "comparison", "screen"),
        varies=varies,
    )


def _on_dataset(draft: Table, dataset: str, number: str, file: StudyFile) -> Table:
    title = f"{draft.title} on {file.datasets[dataset] or dataset}"
    return draft.model_copy(update={"number": number, "title": title, "datasets": (dataset,)})


def _designed_tables(file: StudyFile, registry: ModelRegistry) -> list[Table]:
    """Draft the table of the study's own rows, and then the comparison with the models under `compare`."""
    rows = _given_rows(file, registry) if file.rows else _designed_rows(file, registry)
    others = list(_compared_rows(file, registry))
    baseline, drafts = registry.baseline.name, []
    if any(row.modules for row in rows) and file.design != "comparison":
        drafts.append(_draft("ablation", "Ablation", rows, baseline))
        rows = [row.model_copy(update={"modules": ()}) for row in (rows[0], rows[-1])]
    if others or not drafts:
        # The study's last row is its proposed model, and papers print that last.
        order = [*rows[:-1], *others, rows[-1]] if len(rows) > 1 else [*rows, *others]
        compared = {row.model: row for row in order}
        compared |= {row.model: row for row in others if row.model in registry.labels}
        drafts.append(_draft("comparison", "Comparison", list(compared.values()), baseline))
    return drafts


def _compared_rows(file: StudyFile, registry: ModelRegistry) -> Iterator[Row]:
    """Make the rows under `compare`. Only the baseline with modules starts from the study's pretrained weights."""
    with within("compare"):
        for name, label in file.compare.items():
            model = registry.resolve(name)
            yield registry.labelled_row(model, label, pretrained=registry.added_modules(model) is not None)


def _designed_rows(file: StudyFile, registry: ModelRegistry) -> list[Row]:
    """Make the baseline's row, and then those of the design by their number of modules, as papers order them."""
    modules = list(registry.modules)
    if file.design == "comparison":
        raise UserError("design: A comparison needs `rows`. To try each module alone, use `design: one-at-a-time`.")
    if file.design == "factorial" and len(modules) > 5:
        raise UserError(
            f"design: A factorial design takes at most 5 modules, and these would make {2 ** len(modules)} "
            "rows. Use `design: one-at-a-time` or `cumulative`."
        )
    for name in modules:  # Try each alone first, so that an error names the module and not the design.
        with within(f"modules.{name}"):
            registry.with_modules(registry.baseline, [name])
    if file.design == "cumulative":
        choices: list[Sequence[str]] = [modules[:count] for count in range(len(modules) + 1)]
    else:
        most = 1 if file.design == "one-at-a-time" else len(modules)
        choices = [choice for count in range(most + 1) for choice in combinations(modules, count)]
    try:
        return [registry.ablation_row(registry.with_modules(registry.baseline, choice)) for choice in choices]
    except UserError as clash:
        raise UserError(f"design: {clash} To compare them as alternatives, use `design: one-at-a-time`.") from None


def _given_rows(file: StudyFile, registry: ModelRegistry) -> list[Row]:
    """Make the study's `rows`. Their check marks are their `has`, or else the modules that they add to the baseline."""
    if "design" in file.model_fields_set and file.design != "comparison":
        raise UserError("design: A study that gives its `rows` needs no design.")
    rows: dict[str, Row] = {}
    for given in file.rows:
        with within("rows"):
            model = registry.resolve(given.model, given.fork)
            if model.name in rows:
                raise UserError(f"An earlier row has the same model as {given.model}.")
            has = given.has or registry.added_modules(model) or ()
            labels = {module.name: module.label for module in model.modules}
            for name in has:
                if name.lower() not in map(str.lower, registry.modules):
                    registry.modules[name] = labels.get(name, name)
            ticked = tuple(name for name in registry.modules if name.lower() in map(str.lower, has))
            rows[model.name] = registry.labelled_row(model, given.label).model_copy(update={"modules": ticked})
    baseline = rows.pop(registry.baseline.name, registry.baseline_row)
    if file.baseline_label:
        baseline = baseline.model_copy(update={"label": registry.baseline_row.label})
    return [baseline, *rows.values()]


def _control_tables(file: StudyFile, registry: ModelRegistry, proposed: ModelSpec, label: str = "") -> list[Table]:
    """Draft the table of the control and of the other readings, if there is either. `label` is the proposed model's."""
    with within("control"):
        control = registry.control_row(proposed) if file.control else None
    with within("readings"):
        names = [name for model, others in file.readings.items() for name in (model, *others)]
        readings = [registry.row(registry.resolve(name)) for name in names]
    if control:
        title = "The control and the other readings" if readings else "The control"
    elif readings:
        title = "The other readings"
    else:
        return []
    rows = {row.model: row for row in (registry.baseline_row, control, registry.row(proposed, label), *readings) if row}
    reference = control or registry.baseline_row
    return [_draft("control", title, list(rows.values()), reference.model)]


def _sweep_tables(file: StudyFile, registry: ModelRegistry, recipe: Recipe, proposed: ModelSpec) -> Iterator[Table]:
    """Draft a table for each swept key. It varies the proposed model or, if that lacks the module, the module alone."""
    for key, values in file.sweep.items():
        module, _, option = key.rpartition(".")
        module, model = module.lower(), proposed
        with within(f"sweep.{key}"):
            if not module:
                varied = [registry.with_setting(model, key, str(value)) for value in values]
            elif module in registry.modules:
                if module not in model.module_names:
                    model = registry.with_modules(registry.baseline, [module])
                varied = [registry.with_option(model, module, option, value) for value in values]
            else:
                raise UserError(unknown("module", module, registry.modules))
            labels = [f"{key}={_as_written(value)}" for value in values]
            rows = list(map(registry.row, varied, labels))
            if len({row.model for row in rows}) < len(rows):
                raise UserError("A value is listed twice.")
        if module:
            reference = registry.baseline_row
            rows.insert(0, reference)
        else:  # Gains in a recipe's sweep are measured from the study's own value, or else from the first.
            recipes = [changed(recipe, {key: str(value)}) for value in values]
            reference = rows[recipes.index(recipe) if recipe in recipes else 0]
        yield _draft(f"sweep-{key}", f"Sweep of {key}", rows, reference.model, varies=registry.row(model).model)


def _as_written(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _published(file: StudyFile, registry: ModelRegistry) -> dict[str, dict[str, Printed]]:
    """Return the study's published numbers, by dataset and canonical model name."""
    published: dict[str, dict[str, Printed]] = {}
    for dataset, by_model in file.published.items():
        if dataset not in file.datasets:
            raise UserError(f"published: {unknown('dataset', dataset, file.datasets)}")
        published[dataset] = {}
        for name, printed in by_model.items():
            with within(f"published.{dataset}.{name}"):
                model = registry.resolve_row(name).name
                if model in published[dataset]:
                    raise UserError(f"{model} has figures already, under another spelling.")
                published[dataset][model] = printed
    return published


def _with_published(table: Table, by_model: Mapping[str, Printed]) -> Table:
    """Give a table's rows their published numbers. A supplementary table gets none."""
    if table.supplementary:
        return table
    (dataset,) = table.datasets
    rows = (
        row.model_copy(update={"published": {dataset: by_model[row.model]}}) if row.model in by_model else row
        for row in table.rows
    )
    return table.model_copy(update={"rows": tuple(rows)})


def _check_scale(table: Table) -> None:
    """Refuse published fractions where percentages are meant, which would make every gain 100 times too small."""
    lines = [line for row in table.rows for line in (*row.published.values(), *row.published_by_class.values())]
    if numbers := [line[metric] for line in lines for metric in ACCURACY_METRICS if metric in line]:
        largest, in_percent = max(numbers, key=float), table.printed_as == "percent"
        if not (1 < float(largest) <= 100 if in_percent else float(largest) <= 1):
            scale = "in percent, such as 88.3" if in_percent else "as a fraction, such as 0.883"
            raise UserError(f"Published accuracy in Table {table.number} is read {scale}, but reaches {largest}.")


def _listed_tables(file: StudyFile, registry: ModelRegistry) -> list[Table]:
    """Make the tables of a study that lists them row by row, as the two papers do."""
    if ignored := sorted(file.model_fields_set & {"design", "rows", "compare", "published", "quoted"}):
        raise UserError(f"{ignored[0]}: A study that lists its `tables` gives its rows and their figures there.")
    tables: dict[str, Table] = {}
    for listed in file.tables:
        with within(f"table {listed.number}"):
            if listed.number in tables:
                raise UserError("Two tables have this number.")
            tables[listed.number] = _listed_table(listed, registry, file)
    if not any(table.kind == "ablation" for table in tables.values()):
        raise UserError("tables: One of them must be of the kind `ablation`.")
    return list(tables.values())


def _listed_table(listed: ListedTable, registry: ModelRegistry, file: StudyFile) -> Table:
    if listed.kind == "setup":
        keys = (*Recipe.model_fields, *RUN_FACTS)
        for setting in listed.settings:
            if setting.key and setting.key not in keys:
                raise UserError(unknown("setting", setting.key, keys))
        return Table(number=listed.number, kind=listed.kind, title=listed.title, settings=listed.settings)
    for dataset in listed.datasets:
        if dataset not in file.datasets:
            raise UserError(unknown("dataset", dataset, file.datasets))
    if not listed.datasets or not listed.columns:
        raise UserError("A table needs `datasets` and `columns`.")
    if listed.kind == "per_class" and (
        len(listed.datasets) > 1 or not listed.classes or listed.columns.keys() - ACCURACY_METRICS
    ):
        raise UserError("A per-class table needs one dataset, its `classes`, and `columns` of accuracy alone.")
    rows = _listed_rows(listed, registry)
    baseline = (registry.resolve(listed.baseline) if listed.baseline else registry.baseline).name
    if baseline not in rows:
        raise UserError(f"Its baseline, {baseline}, is none of its rows. Add the row, or name another `baseline`.")
    return Table(**listed.model_dump(exclude={"rows", "baseline"}), rows=tuple(rows.values()), baseline=baseline)


def _listed_rows(table: ListedTable, registry: ModelRegistry) -> dict[str, Row]:
    def by_column(what: str, known: tuple[str, ...], lines: Mapping[str, tuple[str, ...]]) -> dict[str, Printed]:
        for key, numbers in lines.items():
            if key not in known:
                raise UserError(unknown(what, key, known))
            if len(numbers) != len(table.columns):
                raise UserError(f"{key} has {len(numbers)} figures for {len(table.columns)} columns.")
        return {key: dict(zip(table.columns, numbers, strict=True)) for key, numbers in lines.items()}

    rows: dict[str, Row] = {}
    group, make_row = "", registry.ablation_row if table.kind == "ablation" else registry.row
    for listed in table.rows:
        group = listed.heading or group
        if listed.model_fields_set == {"heading"}:
            continue
        if not listed.model:
            raise UserError("A row needs a `model`.")
        with within(f"row {listed.model}"):
            row = make_row(registry.resolve(listed.model), listed.label)
            if row.model in rows:
                raise UserError("An earlier row has the same model.")
            numbers = {
                "published": by_column("dataset", table.datasets, listed.published),
                "published_by_class": by_column("class", tuple(table.classes), listed.published_by_class),
            }
            rows[row.model] = row.model_copy(update={"group": group, **numbers})
    return rows
