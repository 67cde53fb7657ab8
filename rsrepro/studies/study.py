"""Describe a study, with its models, tables and figures, as a value that needs no file."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from pydantic import Field

from rsrepro.catalog.spec import Custom, ModelSpec, Weights
from rsrepro.errors import UserError
from rsrepro.metrics.scores import SIZE_PRESETS, ScoringProtocol, size_metric
from rsrepro.records import Record
from rsrepro.studies.recipe import Recipe
from rsrepro.utils import SPLIT_RATIO

AccuracyMetric = Literal["precision", "recall", "map50", "map50_95"]
Metric = Literal[AccuracyMetric, "params", "gflops", "fps"]
ACCURACY_METRICS: tuple[AccuracyMetric, ...] = get_args(AccuracyMetric)
TableKind = Literal["ablation", "comparison", "across_datasets", "per_class", "setup"]

USUAL_COLUMNS: dict[Metric, str] = {
    "precision": "P (%)",
    "recall": "R (%)",
    "map50": "mAP50 (%)",
    "map50_95": "mAP50:95 (%)",
    "params": "Param (M)",
    "gflops": "GFLOPs",
    "fps": "FPS",
}
OTHER_COLUMNS = {"ap75": "AP75 (%)", "size_mb": "Size (MB)", "network_ms": "Latency (ms)"}
COST_COLUMNS = ("params", "gflops", "size_mb", "fps", "network_ms")
COCO_SIZES = {column: size_metric(*bounds) for column, bounds in SIZE_PRESETS["coco"].items()}
RUN_FACTS = ("seeds", "workers", "cpu", "device", "system", "python", "torch", "cuda", "box_loss")

Printed = dict[Metric, str]
"""Published numbers, digit for digit."""

ExampleKind = Literal["dense", "small", "multiscale"]

Origin = Literal["stated", "inherited", "assumed"]


class Published(NamedTuple):
    """A number from a paper's table."""

    text: str  # As printed.
    value: float  # Accuracy as a fraction; millions of parameters, GFLOPs and FPS as printed.


class Row(Record):
    """A model in a table, with the numbers that the paper gives for it."""

    label: str
    model: str  # A canonical name, and a key of `Study.models`.
    group: str = ""  # The heading that the row stands under.
    modules: tuple[str, ...] = ()  # In an ablation, the keys of `Study.modules` that are ticked.
    published: dict[str, Printed] = Field(default_factory=dict)  # By dataset. In a per-class table, the "All" line.
    published_by_class: dict[str, Printed] = Field(default_factory=dict)  # By class name.


class Quoted(Record):
    """A row of figures from another paper. It is only printed, and never compared with ours."""

    label: str
    figures: dict[str, str]  # By column, digit for digit.
    cite: str = ""  # BibTeX keys.


class Setting(Record):
    """A line of a set-up table."""

    label: str
    published: str
    key: str = ""  # What we show beside it: a recipe key, one of `RUN_FACTS`, or nothing.


class Table(Record):
    """A table of a study, which has a cell for each dataset, row and column. Its kind gives the layout.

    ablation         a line per row, with a check mark for each module
    comparison       a line per row under its group's heading, in one block per dataset
    across_datasets  a line per dataset, with the rows side by side
    per_class        a line for all classes and one for each, with the rows side by side under each column
    setup            `settings` alone
    """

    number: str  # Such as "3". A table that the study itself lacks has one such as "2-mydata".
    kind: TableKind
    title: str
    datasets: tuple[str, ...] = ()
    columns: dict[Metric, str] = Field(default_factory=dict)  # Headings, in order.
    row_heading: str = "Model"
    rows: tuple[Row, ...] = ()
    baseline: str = ""  # The model of the row that gains are measured from.
    classes: dict[str, str] = Field(default_factory=dict)  # Each class's label, in the order of the lines.
    printed_as: Literal["percent", "fraction"] = "percent"
    settings: tuple[Setting, ...] = ()
    supplementary: bool = False  # The table of the control or of a sweep.
    name: str = ""  # What it is, such as "ablation". Its files are NAME-SPLIT, or table-NUMBER if this is empty.
    varies: str = ""  # In a sweep, the model that each row changes.

    @property
    def is_sweep(self) -> bool:
        return self.supplementary and self.title.startswith("Sweep of ")  # Older records lack `varies`.

    @property
    def baseline_row(self) -> Row:
        return next(row for row in self.rows if row.model == self.baseline)

    def published(self, row: Row, dataset: str, metric: Metric, class_name: str | None = None) -> Published | None:
        """Return what the paper prints in a cell, if anything."""
        printed = row.published.get(dataset) if class_name is None else row.published_by_class.get(class_name)
        if printed is None or metric not in printed:
            return None
        in_percent = metric in ACCURACY_METRICS and self.printed_as == "percent"
        return Published(printed[metric], float(printed[metric]) / (100 if in_percent else 1))


class Figure(Record):
    """A plot that the study asks for."""

    number: int | None = None
    kind: Literal["dataset", "confusion", "losses", "metrics", "detections", "heatmaps", "radar", "pr", "errors"]
    datasets: tuple[str, ...] = ()  # Empty for all.
    scenes: tuple[ExampleKind, ...] = ()  # The kinds of example to show, under their released key. Empty for all.
    models: tuple[str, ...] = ()  # Empty for the study's baseline and its proposed model.
    images: tuple[str, ...] = ()  # For detections: the file names of validation images, in place of `scenes`.


class Provenance(Record):
    """Where a setting comes from: the paper's text, the defaults of the software that it names, or our own choice."""

    origin: Origin = "stated"
    reason: str = ""
    alternatives: tuple[str, ...] = ()  # Other values that an assumed choice may have, as typed. They get verdicts too.


class SplitRule(Provenance):
    """The class-balanced split that the published numbers are compared on."""

    ratio: tuple[int, int] = SPLIT_RATIO


class Study(Record):
    """The models, datasets, recipe, tables and figures of an experiment, which is a paper's or the user's own."""

    name: str  # Safe as a folder's name.
    title: str
    citation: str
    notes: tuple[str, ...]  # Departures from the paper that belong to no single setting.
    datasets: dict[str, str]  # Labels, by name.
    split: SplitRule
    protocol: ScoringProtocol  # The default for its tables.
    recipe: Recipe
    provenance: dict[str, Provenance]  # By recipe key; see `provenance_of`.
    modules: dict[str, str]  # Names to labels, in the order of the check marks.
    custom: tuple[Custom, ...]  # The user's own blocks and networks.
    baseline: str
    proposed: str  # The model of the ablation's last row.
    models: dict[str, ModelSpec]  # Of every row, by canonical name.
    tables: tuple[Table, ...]
    ablations: tuple[str, ...]  # The numbers of the tables that `ablate` fills.
    figures: tuple[Figure, ...]
    worthwhile: float = 0.5  # The smallest gain that matters, in points of mAP.
    published_runs: int = 1  # How many runs each published number is the mean of.
    published_std: float | None = None  # The largest deviation between runs that the paper claims, in points.
    control: str = ""  # The model that is the baseline widened to the proposed model's FLOPs, if the study has it.
    readings: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # By model, other readings of the same text.
    labels: dict[str, str] = Field(default_factory=dict)  # By model: the names that the user chose.
    captions: dict[str, str] = Field(default_factory=dict)  # By the stem of a table's files.
    columns: dict[str, str] = Field(default_factory=dict)  # Headings by metric, in place of each table's own.
    sizes: dict[str, str] = COCO_SIZES  # By column, as in {"ap_tiny": "ap_8-16"}.
    quoted: dict[str, tuple[Quoted, ...]] = Field(default_factory=dict)  # By dataset.

    @property
    def is_numbered(self) -> bool:
        """Say whether its tables are named by number, as a paper's are, and not by a word such as ablation."""
        return not self.tables[0].name

    @property
    def is_published(self) -> bool:
        """Say whether it tests published figures."""
        return any(row.published for table in self.tables for row in table.rows)

    def provenance_of(self, key: str) -> Provenance:
        """Say where a recipe value comes from. One that the study does not give is Ultralytics' default."""
        return self.provenance.get(key, Provenance(origin="inherited"))

    def table(self, number: int | str) -> Table:
        for table in self.tables:
            if str(number) in (table.number, *(f"{table.name}-{dataset}" for dataset in table.datasets)):
                return table
        numbers = ", ".join(
            f"{table.number} ({table.name}-{table.datasets[0]})" if table.name else table.number
            for table in self.tables
        )
        raise UserError(f"The study {self.name} has no table {number}. Its tables are {numbers}.")


def weights_name(weights: Weights) -> str:
    """Name pretrained weights in words that hold no run's id."""
    return "an earlier run" if re.match("[0-9a-f]{16}/", weights.file_name) else weights.file_name


def column_titles(sizes: Iterable[str]) -> dict[str, str]:
    """Return the usual heading of every column that a study may ask for."""
    short = {"very_tiny": "vt", "tiny": "t", "small": "s", "medium": "m", "large": "l"}
    names = {column: column.removeprefix("ap_") for column in sizes}
    by_size = {column: f"AP{short.get(name, ' ' + name.replace('_', ' '))} (%)" for column, name in names.items()}
    return {str(metric): title for metric, title in USUAL_COLUMNS.items()} | OTHER_COLUMNS | by_size


_KINDS = get_args(Figure.model_fields["kind"].annotation)


def figures_on(study: Study, dataset: str) -> list[Figure]:
    """List the figures to draw for a dataset, each once, with its models and kinds of example filled in.

    A study that lists no figures gets one of each kind. A dataset that the study lacks gets all its figures.
    """
    figures: dict[object, Figure] = {}
    for figure in study.figures or [Figure(kind=kind) for kind in _KINDS]:
        if dataset in figure.datasets or not figure.datasets or dataset not in study.datasets:
            models = tuple(dict.fromkeys(figure.models or _usual_models(study, figure.kind, dataset)))
            examples = figure.scenes or get_args(ExampleKind)
            figures.setdefault(
                (figure.kind, models, examples, figure.images),
                figure.model_copy(update={"models": models, "scenes": examples}),
            )
    return list(figures.values())


def _usual_models(study: Study, kind: str, dataset: str) -> list[str]:
    """Choose the baseline and the proposed model, and the first table's other rows where a figure has room."""
    tables = [table for table in study.tables if table.rows]
    first = next((table for table in tables if dataset in table.datasets), tables[0])
    rows = [row.model for row in first.rows]
    has_room = kind == "errors" or len(rows) <= (8 if kind == "pr" else 3)
    return [study.baseline, *(rows if has_room else ()), study.proposed]
