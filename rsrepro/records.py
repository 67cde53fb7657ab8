"""Define the base of every value that is stored as JSON."""

import hashlib
import json

from pydantic import BaseModel, ConfigDict, ValidationError


class Record(BaseModel):
    """An immutable value that refuses unknown keys and non-finite numbers."""

    # Building validators on first use keeps `--help` and `status` quick.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def digest(value: object) -> str:
    """Return a short, stable name for JSON-like content."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def list_mistakes(error: ValidationError) -> str:
    """Write a line for each mistake in a record, which begins with the path of its key."""
    lines = []
    for mistake in error.errors():
        message = mistake["msg"].removeprefix("Value error, ")
        if mistake["type"] != "value_error" and isinstance(mistake["input"], str | int | float):
            message += f" (got {mistake['input']!r})"
        path = ".".join(str(part) for part in mistake["loc"] if part != "[key]")
        lines.append(f"{path}: {message}" if path else message)
    return "\n".join(lines)
