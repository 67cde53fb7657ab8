"""Tell whether the code of ours that a model uses is still the code that earlier runs trained.

A fingerprint covers a built-in entry's options and the code that it reaches, or else a file of blocks that a user's
code imports. revisions.json gives each one's fingerprint and revision number. Code that matches no recorded fingerprint
is a new model, so an edit can never reuse old runs. To record edits, see `python -m benchmarks.revisions --help`.
"""

import ast
import json
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from rsrepro.catalog.built_in import ENTRIES, Entry
from rsrepro.catalog.syntax import needed_code, outline
from rsrepro.records import digest

RECORD = Path(__file__).with_name("revisions.json")
_ROOT = Path(__file__).parents[2]
_COVERED = ("rsrepro.models.blocks.", "rsrepro.models.comparisons.")


def revisions(entries: Iterable[Entry], imported: Iterable[str] = ()) -> tuple[tuple[str, str], ...]:
    """Return the name and revision of each part of ours that is not at revision 1.

    Args:
        entries: A model's parts.
        imported: The absolute names that the user's code in it imports.
    """
    fingerprints = {entry.name: fingerprint(entry) for entry in entries if entry.fidelity != "own"}
    for name in sorted(name for name in set(imported) if name.startswith(_COVERED)):
        if entry := next((entry for entry in ENTRIES if entry.source.replace(":", ".") == name), None):
            fingerprints[entry.name] = fingerprint(entry)
        else:
            files = (file for file in _covered_files() if file in (name, name.rpartition(".")[0]))
            fingerprints |= {file: _code_digest(file, None) for file in files}
    changed = []
    for name, actual in fingerprints.items():
        recorded, number = recorded_revisions().get(name, ("", 0))
        revision = str(number) if actual == recorded else actual
        if revision and revision != "1":
            changed.append((name, revision))
    return tuple(changed)


def fingerprint(entry: Entry) -> str | None:
    """Hash an entry's definition. Return None for Ultralytics' own layers, which its pinned release defines."""
    module, _, attribute = entry.source.partition(":")
    if entry.edit and not module and entry.edit not in ("recipe", "width"):  # It only rewrites layers, as p2 does.
        return digest([_code_digest("rsrepro.models.edits", "Editor"), entry.edit])
    if not module.startswith(_COVERED):
        return None
    return digest([_code_digest(module, attribute), dict(entry.options), entry.sites, *entry.layers, *entry.skips])


def all_fingerprints() -> dict[str, str]:
    """Return every fingerprint that revisions.json should hold, by name."""
    of_entries = {entry.name: value for entry in ENTRIES if (value := fingerprint(entry))}
    return of_entries | {file: _code_digest(file, None) for file in _covered_files()}


@cache
def recorded_revisions() -> dict[str, tuple[str, int]]:
    return json.loads(RECORD.read_bytes())


@cache
def builder_digest() -> str:
    """Hash all the code that builds and measures models. When this changes, each `Observed` is made again."""
    return digest([path.read_text(encoding="utf-8") for path in sorted(_ROOT.glob("rsrepro/models/**/*.py"))])


def _covered_files() -> Iterator[str]:
    for package in _COVERED:
        yield from (package + path.stem for path in sorted(_ROOT.joinpath(*package.split(".")).glob("[!_]*.py")))


@cache
def _code_digest(module: str, attribute: str | None) -> str:
    """Hash a definition of ours, or with None a whole file, without importing it."""
    source = _ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8")
    code = needed_code(source, attribute)
    imported = [
        _code_digest(node.module, alias.name)
        for node in ast.walk(code)
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith(_COVERED)
        for alias in node.names
    ]
    return digest([outline(code), imported])
