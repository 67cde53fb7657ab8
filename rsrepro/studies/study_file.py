"""Define what a study file may hold."""

import math
import re
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    StrictInt,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from rsrepro.catalog.built_in import SITES, Edit, Site, Slot
from rsrepro.errors import UserError, unknown
from rsrepro.metrics.scores import SIZE_PRESETS, ScoringProtocol, size_metric
from rsrepro.records import Record, list_mistakes
from rsrepro.studies.study import COCO_SIZES, USUAL_COLUMNS, Figure, Metric, Provenance, Setting, TableKind
from rsrepro.utils import SPLIT_RATIO
from rsrepro.yaml_reader import typed

Design = Literal["factorial", "one-at-a-time", "cumulative", "comparison"]
Number = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}(\.[0-9]{1,9})?$")]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
FileSafe = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$", max_length=80)]
_PLACES = {"slot", "replace", "insert_after"}


class FileRecord(Record):
    """A mapping in a study file, as the user wrote it."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, content: Any) -> Any:
        """Name the likely key for a misspelt one, and let a key without a value take its default."""
        if not isinstance(content, dict):
            raise ValueError("Expected `key: value` pairs.")
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        if mistakes := [unknown("key", key, keys) for key in content if key not in keys]:
            raise ValueError(" ".join(mistakes))
        return {key: value for key, value in content.items() if not _is_nothing(key, value)}


def _is_nothing(key: str, value: object) -> bool:
    """Tell whether a key has no value. The word None is a value for a label or a class, which may be called so."""
    if key in ("label", "baseline_label", "class", "heading", "title"):
        return value in ("", "~", "null")
    return value == "" or (isinstance(value, str) and typed(value) is None)


def _or_bare(key: str) -> BeforeValidator:
    """Let a bare value stand for the mapping that has only this key."""
    return BeforeValidator(lambda content: {key: content} if isinstance(content, str | list) else content)


def _as_text(content: Any) -> Any:
    """Write a list, such as the layers to freeze, as `--set` takes it."""
    return f"[{','.join(map(str, content))}]" if isinstance(content, list) else content


RecipeText = Annotated[str, BeforeValidator(_as_text)]


class GivenValue(FileRecord, Provenance):
    """A recipe value, and where it comes from."""

    value: RecipeText


class GivenSplit(FileRecord, Provenance):
    """The split of the published results, and where it comes from."""

    ratio: tuple[PositiveInt, PositiveInt] = SPLIT_RATIO
    alternatives: tuple[Annotated[str, StringConstraints(pattern=r"^(official|[0-9]+(:[0-9]+){1,2})$")], ...] = ()

    @field_validator("ratio", mode="before")
    @classmethod
    def _as_on_the_command_line(cls, ratio: Any) -> Any:
        return ratio.split(":") if isinstance(ratio, str) else ratio


def _as_list(content: Any) -> Any:
    """Let a bare value stand for a list of one."""
    return [content] if isinstance(content, str) else content


def _as_layer(text: Any) -> Any:
    return int(text) if isinstance(text, str) and re.fullmatch("-?[0-9]+", text) else text


Texts = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Layers = Annotated[tuple[Annotated[StrictInt | str, BeforeValidator(_as_layer)], ...], BeforeValidator(_as_list)]


class GivenModule(FileRecord):
    """A built-in module, a class with the place where it goes, or recipe values to set."""

    label: str = ""
    slot: Slot | None = None
    replace: Layers = ()
    insert_after: Layers = ()
    settings: dict[str, RecipeText] = Field(default_factory=dict, alias="set")
    file: str = ""
    class_name: str = Field("", alias="class")
    options: Annotated[dict[str, JsonValue], BeforeValidator(typed)] = Field(default_factory=dict)
    sites: Annotated[tuple[Site, ...], BeforeValidator(_as_list), Field(min_length=1)] = SITES

    @property
    def edit(self) -> Edit | None:
        return self.slot or ("replace" if self.replace else "insert_after" if self.insert_after else None)

    @property
    def layers(self) -> tuple[int | str, ...]:
        return self.replace or self.insert_after

    def changed(self, key: str, value: object) -> "GivenModule":
        """Return the module with another place, or with another value of an option."""
        if key in self.options or key not in (*_PLACES, "sites"):
            return self.model_copy(update={"options": {**self.options, key: value}})
        if value in ([], ""):
            raise UserError("A value is empty.")
        kept = self.model_fields_set - {key, *(_PLACES if key in _PLACES else ())}
        content = {GivenModule.model_fields[name].alias or name: getattr(self, name) for name in kept}
        try:
            return GivenModule.model_validate(content | {key: [value] if type(value) is int else value})
        except ValidationError as error:
            raise UserError(list_mistakes(error)) from None

    @model_validator(mode="after")
    def _is_one_edit(self) -> "GivenModule":
        given = self.model_fields_set
        if len(given & _PLACES) > 1:
            raise ValueError("A module has one place. Give only one of slot, replace and insert_after.")
        if "settings" in given and (given - {"settings", "label"} or not self.settings):
            raise ValueError("`set` needs recipe values, and only a label beside it. Make the rest another module.")
        by_class = self.slot == "block" or not self.edit or any(isinstance(layer, str) for layer in self.layers)
        if set(self.sites) != set(SITES) and not by_class:
            raise ValueError("`sites` apply only to the block slot, and to layers that are named by their class.")
        return self


class GivenRow(FileRecord):
    """A row of a study that gives its models, such as a fork's YAML files."""

    model: str
    label: str = ""
    fork: str = ""  # In place of the study's.
    has: Texts = ()  # The columns that it has a check mark in.


class ListedRow(FileRecord):
    """A row of a `ListedTable`, or with `heading` alone the start of a group. Its numbers are in column order."""

    heading: str = ""
    label: str = ""
    model: str = ""
    published: dict[str, tuple[Number, ...]] = Field(default_factory=dict)
    published_by_class: dict[str, tuple[Number, ...]] = Field(default_factory=dict)


class ListedTable(FileRecord):
    """A table that a study lists row by row, as the two papers do."""

    number: FileSafe
    kind: TableKind
    title: str
    datasets: tuple[str, ...] = ()
    columns: dict[Metric, str] = USUAL_COLUMNS
    row_heading: str = "Model"
    baseline: str = ""
    classes: dict[str, str] = Field(default_factory=dict)
    printed_as: Literal["percent", "fraction"] = "percent"
    rows: tuple[ListedRow, ...] = ()
    settings: tuple[Setting, ...] = ()


def _as_sizes(content: Any) -> Any:
    """Read object sizes: a preset's name, the bounds between them, or the two bounds of each by its name."""
    if isinstance(content, str):
        presets = {name.replace("-", ""): sizes for name, sizes in SIZE_PRESETS.items()}
        if (sizes := presets.get(re.sub("[-_ ]", "", content.lower()))) is None:
            raise ValueError(unknown("preset", content, SIZE_PRESETS))
        return {column: size_metric(*bounds) for column, bounds in sizes.items()}
    try:
        if isinstance(content, list):
            ends = sorted({0, *map(_pixels, content), math.inf})
            content = {f"{low:g}-{high:g}": (low, high) for low, high in pairwise(ends)}
        pairs: dict[str, Any] = {name: () if isinstance(ends, str) else ends for name, ends in content.items()}
        bounds = {name: (_pixels(low), _pixels(high)) for name, (low, high) in pairs.items()}
    except (AttributeError, TypeError, ValueError):
        bounds = {}
    if not bounds or not all(0 <= low < high for low, high in bounds.values()):
        raise ValueError("Expected ai-tod, bounds in pixels such as [16, 32], or {tiny: [0, 16], rest: [16, inf]}.")
    return {f"ap_{name.removeprefix('ap_')}": size_metric(*ends) for name, ends in bounds.items()}


def _pixels(text: str | float) -> float:
    return math.inf if text in (".inf", "null", "~") else float(text)


class StudyFile(FileRecord):
    """The keys of a study file. docs/studies.md describes them."""

    title: str = ""
    citation: str = ""
    notes: tuple[str, ...] = ()
    datasets: Annotated[dict[str, str], Field(min_length=1)]
    split: GivenSplit | None = None
    protocol: ScoringProtocol = "strict"
    extends: str = ""
    recipe: dict[str, Annotated[GivenValue, _or_bare("value")]] = Field(default_factory=dict)
    baseline: str = ""
    baseline_label: str = ""
    weights: str = ""
    code: Texts = ()
    fork: str = ""
    imported: dict[str, Annotated[Texts, Field(min_length=1)]] = Field(default_factory=dict)  # Runs' ids, by model.
    modules: dict[str, Annotated[GivenModule, _or_bare("label")]] = Field(default_factory=dict)
    design: Design = "factorial"
    rows: tuple[Annotated[GivenRow, _or_bare("model")], ...] = ()
    control: bool = False
    readings: dict[str, Texts] = Field(default_factory=dict)  # By model, the other readings of the same text.
    sweep: dict[str, Annotated[tuple[JsonValue, ...], BeforeValidator(typed), Field(min_length=2)]] = Field(
        default_factory=dict
    )
    compare: dict[str, str] = Field(default_factory=dict)  # Model names or YAML files, and their labels.
    published: dict[str, dict[str, dict[Metric, Number]]] = Field(default_factory=dict)  # By dataset and model.
    tables: tuple[ListedTable, ...] = ()
    figures: tuple[Figure, ...] = ()
    worthwhile: PositiveFloat = 0.5
    published_runs: PositiveInt = 1
    published_std: PositiveFloat | None = None
    labels: dict[str, Text] = Field(default_factory=dict)  # By model.
    captions: dict[str, Text] = Field(default_factory=dict)  # By the stem of a table's files.
    columns: dict[str, str] = Field(default_factory=dict)  # Metrics, and their headings.
    sizes: Annotated[dict[FileSafe, str], BeforeValidator(_as_sizes)] = COCO_SIZES
    quoted: dict[str, dict[Text, dict[str, str]]] = Field(default_factory=dict)  # By dataset and label.

    @field_validator("datasets", "modules", "compare", "columns", mode="before")
    @classmethod
    def _names_need_no_labels(cls, content: Any) -> Any:
        names = [content] if isinstance(content, str) else content
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return dict.fromkeys(names, "")
        return content
