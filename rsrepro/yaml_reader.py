"""Read every YAML file that users give us, within limits, and give its values the types that users mean."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rsrepro.errors import UserError

# A list of ImageNet's 21,843 classes has about 44,000 values and 700,000 characters. Model files are 6 levels deep.
MAX_BYTES = 2**22
MAX_VALUES = 200_000
MAX_DEPTH = 50

_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("null", "none", "~", "")),
}
_KNOWN_TAG = re.compile(r"!|tag:yaml.org,2002:(str|int|float|bool|null|seq|map|python/tuple)")
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"


class BadYaml(UserError):
    """A YAML file that cannot be read. The message follows the file's name, as in "is not valid YAML"."""

    def __init__(self, cause: str, mark: Any = None) -> None:
        super().__init__(cause)
        self.line: int | None = mark.line + 1 if mark else None


class Unquoted(str):
    """A scalar that stood without quotes, and so may be a number, a truth value or nothing."""


def read_yaml(path: Path, *, unique_keys: bool = True) -> Any:
    """Read a file as `parse_yaml` does, or raise a UserError that names it."""
    try:
        with path.open("rb") as file:
            return parse_yaml(file.read(MAX_BYTES + 1), unique_keys=unique_keys)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except BadYaml as error:
        raise UserError(f"Cannot read {path}{f', line {error.line}' if error.line else ''}: it {error}.") from None


def parse_yaml(content: bytes, *, unique_keys: bool = True) -> Any:
    """Parse one document into lists, mappings and text, so that 84.0 keeps its digits and a class `no` its name.

    Args:
        content: The file's bytes.
        unique_keys: Whether to refuse a repeated key. Otherwise its last value counts, as in Ultralytics.
    """
    if len(content) > MAX_BYTES:
        raise BadYaml(f"is larger than {MAX_BYTES >> 20} MB")
    events = yaml.parse(content, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    try:
        starts = (event for event in events if isinstance(event, yaml.NodeEvent))
        if not (first := next(starts, None)):
            return None
        document = _compose(first, events, unique_keys)
        if another := next(starts, None):
            raise BadYaml("holds more than one document", another.start_mark)
    except yaml.MarkedYAMLError as error:
        raise BadYaml(f"is not valid YAML ({error.problem})", error.problem_mark) from None
    except yaml.YAMLError:
        raise BadYaml("is not UTF-8 text; open it in an editor and save it as UTF-8") from None
    return written_out(document)


def written_out(content: Any) -> Any:
    """Copy content in which one part may stand in many places, and apply its merge keys, or refuse it as too large."""
    values = characters = 0

    def copy(part: Any, depth: int) -> Any:
        nonlocal values, characters
        values, characters = values + 1, characters + (len(part) if isinstance(part, str) else 0)
        if values > MAX_VALUES or characters > MAX_BYTES:
            raise BadYaml(f"has more than {MAX_VALUES:,} values or {MAX_BYTES >> 20} MB, with its aliases written out")
        if depth > MAX_DEPTH:
            raise BadYaml(_TOO_DEEP)
        if isinstance(part, list):
            return [copy(item, depth + 1) for item in part]
        if not isinstance(part, dict):
            return part
        mapping = {copy(key, depth): copy(value, depth + 1) for key, value in part.items()}
        merged = mapping.pop("<<", [])
        parents = merged if isinstance(merged, list) else [merged]
        if not all(isinstance(parent, dict) for parent in parents):
            raise BadYaml("has a merge key, <<, whose value is not a mapping")
        return {key: value for parent in reversed(parents) for key, value in parent.items()} | mapping

    return copy(content, 0)


def typed(content: Any) -> Any:
    """Give unquoted scalars their types, in any case of letters. Keys and quoted scalars stay text."""
    match content:
        case dict():
            return {key: typed(value) for key, value in content.items()}
        case list():
            return [typed(item) for item in content]
        case Unquoted():
            with suppress(ValueError):
                return int(content, 0 if content.startswith("0x") else 10)
            with suppress(ValueError):
                return float(re.sub(r"(?i)\.(inf|nan)$", r"\1", content))
            return _WORDS.get(content.lower(), str(content))
    return content


def _compose(first: yaml.Event, events: Iterator[yaml.Event], unique_keys: bool) -> Any:
    """Build a document from the parser's events. PyYAML's own composer has no limits, and deep nesting crashes it."""
    anchors: dict[str, Any] = {}
    values = 0

    def build(event: Any, depth: int) -> Any:
        nonlocal values
        if (values := values + 1) > MAX_VALUES:
            raise BadYaml(f"has more than {MAX_VALUES:,} values", event.start_mark)
        if depth > MAX_DEPTH:
            raise BadYaml(_TOO_DEEP, event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise BadYaml(f"uses the alias *{event.anchor} before or inside its definition", event.start_mark)
            return anchors[event.anchor]
        if event.tag and not _KNOWN_TAG.fullmatch(event.tag):
            raise BadYaml(f"has the tag {event.tag}, where only plain values are read", event.start_mark)
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.tag.endswith(("!", ":str")) if event.tag else event.style
            node: Any = event.value if is_text else Unquoted(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = []
            while not isinstance(item := next(events), yaml.SequenceEndEvent):
                node.append(build(item, depth + 1))
        else:
            node = {}
            while not isinstance(item := next(events), yaml.MappingEndEvent):
                if not isinstance(key := build(item, depth + 1), str):
                    raise BadYaml("has a key that is not text", item.start_mark)
                if unique_keys and key in node:
                    raise BadYaml(f"is not valid YAML (the key {key!r} is repeated)", item.start_mark)
                node[str(key)] = build(next(events), depth + 1)
        if event.anchor:
            anchors[event.anchor] = node
        return node

    return build(first, 0)
