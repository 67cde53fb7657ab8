"""Define the base of every value that is stored as JSON, and write and read such records with a checksum.

JSON with one flipped digit is still valid, so a record's file is one line, `{"sha256":"<hex>","record":<JSON>}`. The
checksum covers the record's bytes, so it can be checked without parsing them. It also covers the name of the record's
owner, so a result that is copied into another run's folder does not pass.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from rsrepro.errors import UserError
from rsrepro.files import write_atomically

if TYPE_CHECKING:
    from numpy.typing import NDArray

RecordT = TypeVar("RecordT", bound="Record")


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


def write_checksummed(path: Path, record: Record, owner: str) -> None:
    """Write a record. `owner` is the id of the run or request that it belongs to."""
    # Pydantic's own JSON refuses the escapes in which Python holds a file name that is not UTF-8.
    record_json = json.dumps(record.model_dump(mode="json"), separators=(",", ":"))
    write_atomically(path, _with_checksum(record_json.encode(), owner) + b"\n")


def intact_json(path: Path, owner: str) -> bytes | None:
    """Return the record's JSON, or None if the file is missing or damaged."""
    try:
        content = path.read_bytes().rstrip()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    record_json = content.partition(b'"record":')[2][:-1]
    return record_json if content == _with_checksum(record_json, owner) else None


def read_checksummed(path: Path, kind: type[RecordT], owner: str) -> RecordT | None:
    """Return the record, or None if the file is missing or damaged."""
    if (record_json := intact_json(path, owner)) is None:
        return None
    try:
        return kind.model_validate(json.loads(record_json))
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise UserError(
            f"{path} was written by another version of rsrepro ({field}: {problem['msg']}). Upgrade rsrepro to read it."
        ) from error


def arrays_sha256(arrays: Mapping[str, "NDArray"]) -> str:
    """Hash the arrays' bytes, in order of name and whatever their memory layout."""
    checksum = hashlib.sha256()
    for name in sorted(arrays):
        checksum.update(arrays[name].tobytes())
    return checksum.hexdigest()


def arrays_checksum(arrays: Mapping[str, "NDArray"], note: str) -> str:
    """Compute the checksum that a safetensors file of ours holds. It covers names, shapes, types and the note too."""
    layout = sorted((name, array.shape, f"torch.{array.dtype}") for name, array in arrays.items())
    return hashlib.sha256(f"{layout}{arrays_sha256(arrays)}{note}".encode()).hexdigest()


def _with_checksum(record_json: bytes, owner: str) -> bytes:
    checksum = hashlib.sha256(owner.encode() + record_json).hexdigest()
    return b'{"sha256":"%s","record":%s}' % (checksum.encode(), record_json)
