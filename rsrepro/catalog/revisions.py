"""Tell whether a built-in module or network is still the one that earlier runs trained.

A fingerprint covers an entry's options and the code that it reaches in models/blocks and models/comparisons.
revisions.json gives each entry's fingerprint and revision number. Code that matches no recorded fingerprint is a new
model, so an edit can never reuse old runs. To record edits, see `python -m benchmarks.revisions --help`.
"""

import ast
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from rsrepro.catalog.built_in import Entry
from rsrepro.catalog.user_code import needed_code, outline
from rsrepro.records import digest

RECORD = Path(__file__).with_name("revisions.json")
_COVERED = ("rsrepro.models.blocks.", "rsrepro.models.comparisons.")


def revisions(entries: Iterable[Entry]) -> tuple[tuple[str, str], ...]:
    """Return the name and revision of each built-in entry that is not at revision 1."""
    changed = []
    for entry in entries:
        actual = None if entry.fidelity == "own" else fingerprint(entry)
        if actual is None:
            continue
        recorded, number = recorded_revisions().get(entry.name, ("", 0))
        revision = str(number) if actual == recorded else actual
        if revision != "1":
            changed.append((entry.name, revision))
    return tuple(changed)


def fingerprint(entry: Entry) -> str | None:
    """Hash an entry's definition. Return None for Ultralytics' own layers, which its pinned release defines."""
    module, _, attribute = entry.source.partition(":")
    if not module.startswith(_COVERED):
        return None
    return digest([_code_digest(module, attribute), dict(entry.options), entry.sites, *entry.layers, *entry.skips])


@cache
def recorded_revisions() -> dict[str, tuple[str, int]]:
    return json.loads(RECORD.read_bytes())


def source_of(module: str) -> str:
    """Read one of our own modules without importing it."""
    return Path(__file__).parents[2].joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8")


@cache
def _code_digest(module: str, attribute: str) -> str:
    code = needed_code(source_of(module), attribute)
    imported = [
        _code_digest(node.module, alias.name)
        for node in ast.walk(code)
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith(_COVERED)
        for alias in node.names
    ]
    return digest([outline(code), imported])
