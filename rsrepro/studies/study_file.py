"""Read a study file, and define what it may hold."""

import re
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    StrictInt,
    StringConstraints,
    field_validator,
    model_validator,
)

from rsrepro.catalog.built_in import SITES, Edit, Site, Slot
from rsrepro.errors import UserError, unknown
from rsrepro.metrics.scores import ScoringProtocol
from rsrepro.records import Record
from rsrepro.studies.study import USUAL_COLUMNS, Figure, Metric, Provenance, Setting, TableKind

_WORDS = dict.fromkeys(("true", "yes"), True) | dict.fromkeys(("false", "no"), False) | dict.fromkeys(("null", "~", ""))

Design = Literal["factorial", "one-at-a-time", "cumulative"]
Number = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}(\.[0-9]{1,9})?$")]
FileSafe = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$", max_length=80)]
_NOTHING = ("", "~", "null")


class _Unquoted(str):
    """A scalar that stood without quotes, and so may be a number or a truth value."""


class _TextLoader(yaml.BaseLoader):
    """A loader that leaves scalars as text for the schema, so that 84.0 keeps its digits and 1e-3 is a number."""

    def construct_scalar(self, node: yaml.ScalarNode) -> str:
        text = super().construct_scalar(node)
        return text if node.style else _Unquoted(text)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:  # PyYAML would keep the last without a word.
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


def read_yaml(path: Path) -> object:
    """Read a study file, with every scalar as text."""
    try:
        with path.open("rb") as file:
            return yaml.load(file, _TextLoader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML in UTF-8: {error}") from None


def typed(content: object) -> object:
    """Give unquoted scalars their types, for content that has no schema."""
    match content:
        case dict():
            return {key: typed(value) for key, value in content.items()}
        case list():
            return [typed(item) for item in content]
        case _Unquoted():
            for convert in (int, float):
                with suppress(ValueError):
                    return convert(content)
            return _WORDS.get(content.lower(), str(content))
    return content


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
        return {key: value for key, value in content.items() if value not in _NOTHING}


def _or_bare(key: str) -> BeforeValidator:
    """Let a bare value stand for the mapping that has only this key."""
    return BeforeValidator(lambda content: {key: content} if isinstance(content, str) else content)


class GivenValue(FileRecord, Provenance):
    """A recipe value, and where it comes from."""

    value: str


class GivenSplit(FileRecord, Provenance):
    """The split of the published results, and where it comes from."""

    ratio: tuple[PositiveInt, PositiveInt] = (7, 3)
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
    settings: dict[str, str] = Field(default_factory=dict, alias="set")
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

    @model_validator(mode="after")
    def _is_one_edit(self) -> "GivenModule":
        given = self.model_fields_set
        if len(given & {"slot", "replace", "insert_after"}) > 1:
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

    @field_validator("datasets", "modules", "compare", mode="before")
    @classmethod
    def _names_need_no_labels(cls, content: Any) -> Any:
        names = [content] if isinstance(content, str) else content
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return dict.fromkeys(names, "")
        return content
