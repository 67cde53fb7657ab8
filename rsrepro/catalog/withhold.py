"""Take the user's source code out of a record. Its runs keep their ids, and its tables stay as they are."""

from typing import Any

from rsrepro.catalog.spec import CustomPart, ForkYaml, UserBlock, UserYaml
from rsrepro.records import Record, digest

_NO_CODE = {"source": "", "helpers": {}}


def without_source(value: Any) -> Any:
    """Return a request, a run's spec or any other record, with only a hash of each block and model file in it."""
    if isinstance(value, dict):
        return {key: without_source(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map(without_source, value))
    if not isinstance(value, Record):
        return value
    record = _withheld(value) if isinstance(value, CustomPart) else value
    return record.model_copy(update={name: without_source(getattr(record, name)) for name in type(record).model_fields})


def _withheld(part: CustomPart) -> CustomPart:
    changes: dict[str, Any]
    if isinstance(part, UserBlock):
        changes = _NO_CODE
    elif isinstance(part, ForkYaml):
        changes = {"text": ""}
    elif isinstance(part, UserYaml) and not part.is_stock:
        classes = tuple(code.model_copy(update=_NO_CODE) for code in part.classes)
        changes = {"config": {"scale": part.config["scale"], "backbone": [], "head": []}, "classes": classes}
    else:
        return part
    return part.model_copy(update=changes | {"withheld": part.withheld or digest(part.identity())})
