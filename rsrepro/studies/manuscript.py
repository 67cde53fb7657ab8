"""Read the keys of a study file that shape its tables and train nothing: labels, columns and quoted figures."""

import re
from collections.abc import Iterator, Mapping, Sequence

from rsrepro.errors import UserError, unknown, within
from rsrepro.studies.registry import ModelRegistry, check_label
from rsrepro.studies.study import COST_COLUMNS, Quoted, Row, Table, column_titles
from rsrepro.studies.study_file import StudyFile


def read_labels(file: StudyFile, registry: ModelRegistry) -> dict[str, str]:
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


def relabelled(tables: Sequence[Table], labels: Mapping[str, str], registry: ModelRegistry) -> Iterator[Table]:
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


def read_columns(file: StudyFile) -> dict[str, str]:
    """Return the heading of each of the study's `columns`."""
    titles = column_titles(file.sizes)
    for metric in file.columns:
        if metric not in titles:
            raise UserError(f"columns: {unknown('column', metric, titles)}")
    return {metric: title or titles[metric] for metric, title in file.columns.items()}


def read_quoted(file: StudyFile) -> dict[str, tuple[Quoted, ...]]:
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
