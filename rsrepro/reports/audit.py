"""Check a study's published numbers against each other, and against the sizes of the built models.

A finding states arithmetic: it shows that numbers cannot all hold as printed, and never why.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import combinations, product
from typing import Literal, NamedTuple, Protocol

from rsrepro.reports.experiment import Experiment, model_names, once
from rsrepro.studies.study import ACCURACY_METRICS, Metric, Study, Table
from rsrepro.utils import listed

Check = Literal["order", "mean", "repeat", "conflict", "size"]
RULES: dict[Check, str] = {
    "order": "mAP50:95 above mAP50",
    "mean": "An All row that is not the mean of its classes",
    "repeat": "A column that repeats another",
    "conflict": "One model with different figures in two tables",
    "size": "A parameter count that the built model does not have",
}
_FEWEST_REPEATS = 3  # Shorter columns can be equal by chance.


class PublishedCell(NamedTuple):
    table: str  # Its number.
    model: str
    dataset: str
    metric: Metric
    class_name: str | None = None


@dataclass(frozen=True)
class Finding:
    rule: Check
    text: str  # Plain text that can stand alone as a footnote.
    cells: frozenset[PublishedCell]


class BuiltSize(Protocol):
    @property
    def params(self) -> int: ...

    @property
    def params_unfused(self) -> int: ...


@dataclass(frozen=True)
class _Number:
    """One published number, as it was printed."""

    cell: PublishedCell
    table: Table
    model_name: str
    dataset_label: str
    text: str
    value: Decimal  # Accuracy is a fraction.
    step: Decimal  # One unit of the last digit, in the same scale.

    @property
    def heading(self) -> str:
        return self.table.columns[self.cell.metric].removesuffix(" (%)")

    @property
    def subject(self) -> str:
        """Name its model and dataset, and its class if it has one."""
        text = f"{self.model_name} on {self.dataset_label}"
        return f"{text} for {self.table.classes[self.cell.class_name]}" if self.cell.class_name else text

    @property
    def comparable_text(self) -> str:
        is_fraction = self.cell.metric in ACCURACY_METRICS and self.table.printed_as == "fraction"
        return f"{self.text} ({self.value:%})" if is_fraction else self.text


def audit(study: Study, sizes: Mapping[str, BuiltSize] | None = None) -> list[Finding]:
    """Check a study's published numbers.

    Args:
        sizes: The measured sizes by model. Parameter counts are checked for these models alone.

    Returns:
        The findings, in the order of `RULES`.
    """
    numbers = list(_numbers(study))
    internal = (finding for rule in (_order, _mean, _repeat, _conflict) for finding in rule(numbers))
    return [*internal, *_size(study, numbers, sizes or {})]


@once
def audit_findings(experiment: Experiment) -> list[Finding]:
    """Audit an experiment's study, checking each model's size on the first dataset where it was measured."""
    sizes = {model: runs.costs[0] for (model, _), runs in reversed(experiment.rows.items()) if runs.costs}
    return audit(experiment.study, sizes)


def models_with_published_size(study: Study) -> list[str]:
    return list(dict.fromkeys(number.cell.model for number in _numbers(study) if number.cell.metric == "params"))


def _numbers(study: Study) -> Iterator[_Number]:
    names = model_names(study, study.models)
    for table, metric in ((each, metric) for each in study.tables for metric in each.columns):
        texts = [
            (PublishedCell(table.number, row.model, dataset, metric, class_name), published.text)
            for row, dataset, class_name in product(table.rows, table.datasets, (None, *table.classes))
            if (published := table.published(row, dataset, metric, class_name))
        ]
        scale = 100 if metric in ACCURACY_METRICS and table.printed_as == "percent" else 1
        # Papers drop trailing zeros here and there, so a column's longest number gives its precision.
        step = Decimal(10) ** -max((len(text.partition(".")[2]) for _, text in texts), default=0) / scale
        for cell, text in texts:
            dataset_label = study.datasets.get(cell.dataset, cell.dataset)
            yield _Number(cell, table, names[cell.model], dataset_label, text, Decimal(text) / scale, step)


def _grouped(numbers: Iterable[_Number], key: Callable[[PublishedCell], Hashable]) -> Iterable[list[_Number]]:
    groups = defaultdict(list)
    for number in numbers:
        groups[key(number.cell)].append(number)
    return groups.values()


def _finding(rule: Check, text: str, numbers: Iterable[_Number]) -> Finding:
    return Finding(rule, text, frozenset(number.cell for number in numbers))


def _tables(numbers: Iterable[_Number]) -> str:
    tables = dict.fromkeys(number.cell.table for number in numbers)
    return f"Table{'s' if len(tables) > 1 else ''} {listed(tables)}"


def _order(numbers: list[_Number]) -> Iterator[Finding]:
    by_cell = {number.cell: number for number in numbers}
    for strict in numbers:
        loose = by_cell.get(strict.cell._replace(metric="map50"))
        if strict.cell.metric == "map50_95" and loose and strict.value > loose.value:
            text = (
                f"{_tables([strict])} gives {strict.subject} an {strict.heading} of {strict.text} and an "
                f"{loose.heading} of {loose.text}. A mean over stricter thresholds cannot exceed the value at 0.5."
            )
            yield _finding("order", text, [strict, loose])


def _mean(numbers: list[_Number]) -> Iterator[Finding]:
    for overall, *classes in _grouped(numbers, lambda cell: cell._replace(class_name=None)):
        if overall.cell.class_name is not None or not classes or len(classes) != len(overall.table.classes):
            continue
        mean = sum((Decimal(number.text) for number in classes), Decimal()) / len(classes)
        step = overall.step * (1 if overall.table.printed_as == "fraction" else 100)
        # Rounding moves the All number by half a step at most, and the mean by as much again.
        if abs(Decimal(overall.text) - mean) > step:
            text = (
                f"{_tables([overall])} gives {overall.model_name} an All {overall.heading} of {overall.text}, and its "
                f"{len(classes)} classes average {mean.quantize(step.normalize() / 10)}. "
                f"Rounding explains a difference of {step.normalize():f} at most."
            )
            yield _finding("mean", text, [overall])


def _repeat(numbers: list[_Number]) -> Iterator[Finding]:
    # A model's size is rightly the same on every dataset.
    measured = [number for number in numbers if number.cell.metric not in ("params", "gflops")]
    over_classes = _grouped((n for n in measured if n.cell.class_name), lambda cell: cell._replace(class_name=None))
    over_models = _grouped((n for n in measured if not n.cell.class_name), lambda cell: cell._replace(model=""))
    for first, second in combinations(over_classes, 2):
        if _are_alike(first, second, lambda cell: cell.class_name):
            names = [f"{n.model_name}'s {n.heading} in {_tables([n])}" for n in (second[0], first[0])]
            yield _finding("repeat", f"{' equals '.join(names)} for all {len(first)} classes.", first + second)
    for first, second in combinations(over_models, 2):
        # Two tables may rightly give the same metric on the same dataset.
        quantities = {(column[0].cell.dataset, column[0].cell.metric) for column in (first, second)}
        if len(quantities) == 2 and _are_alike(first, second, lambda cell: cell.model):
            names = [f"{n.heading} on {n.dataset_label} in {_tables([n])}" for n in (second[0], first[0])]
            yield _finding("repeat", f"{' equals '.join(names)} in all {len(first)} rows.", first + second)


def _are_alike(first: list[_Number], second: list[_Number], line: Callable[[PublishedCell], Hashable]) -> bool:
    values, others = ({line(number.cell): number.value for number in column} for column in (first, second))
    return len(values) >= _FEWEST_REPEATS and values == others


def _conflict(numbers: list[_Number]) -> Iterator[Finding]:
    for same in _grouped(numbers, lambda cell: cell._replace(table="")):
        if any(abs(a.value - b.value) > max(a.step, b.step) / 2 for a, b in combinations(same, 2)):
            by_value = defaultdict(list)
            for number in same:
                by_value[number.value].append(number)
            printed = " but ".join(f"{group[0].comparable_text} in {_tables(group)}" for group in by_value.values())
            yield _finding("conflict", f"The {same[0].heading} of {same[0].subject} is {printed}.", same)


def _size(study: Study, numbers: list[_Number], sizes: Mapping[str, BuiltSize]) -> Iterator[Finding]:
    def fits(number: _Number) -> bool:
        """Allow for a count that was cut off or rounded, and taken with or without batch norm fused."""
        size = sizes[number.cell.model]
        excesses = (Decimal(count) / 10**6 - number.value for count in (size.params, size.params_unfused))
        return any(-number.step / 2 <= excess < number.step for excess in excesses)

    misfits = (n for n in numbers if n.cell.metric == "params" and n.cell.model in sizes and not fits(n))
    for same in _grouped(misfits, lambda cell: cell.model):
        size = sizes[same[0].cell.model]
        printed = " or ".join(dict.fromkeys(number.text for number in same))
        is_guess = study.models[same[0].cell.model].fidelity == "approximation"
        text = (
            f"{same[0].model_name} has {printed} M parameters in {_tables(same)}. "
            f"Our {'approximation' if is_guess else 'build'} of it has {size.params / 1e6:.2f} M."
        )
        yield _finding("size", text, same)
