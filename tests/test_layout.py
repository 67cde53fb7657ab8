"""Imports run one way only, as docs/layout.md describes."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "rsrepro"
ORDER = ["datasets", "splits", "catalog", "metrics", "studies", "runs", "models", "training", "launch", "evaluation"]
ORDER += ["reports", "api", "cli", "__main__"]
WITH_TORCH = {"models", "evaluation", "training", "launch"}
SOURCES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in sorted(PACKAGE.rglob("*.py"))}


def rank(name):
    """The small modules at the top, which everything may use, come before every package."""
    return ORDER.index(name) if name in ORDER else -1


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_a_package_imports_only_from_those_above_it():
    upwards = [
        (parts, name)
        for parts, path in SOURCES.items()
        for name in imports(path)
        if name[0] == "rsrepro" and rank(name[1]) > rank(parts[0])
    ]
    assert not upwards


def test_no_modules_import_each_other_in_a_circle():
    def own_modules(path):
        names = (tuple(name[1:]) for name in imports(path) if name[0] == "rsrepro")
        return {name if name in SOURCES else name[:-1] for name in names}

    assert list(TopologicalSorter({parts: own_modules(path) for parts, path in SOURCES.items()}).static_order())


@pytest.mark.parametrize(
    ("library", "door"), [("ultralytics", ("models", "_ultralytics")), ("typer", ("cli",)), ("rich", ("cli",))]
)
def test_a_library_comes_in_through_one_door(library, door):
    users = [parts for parts, path in SOURCES.items() if any(name[0] == library for name in imports(path))]
    assert {parts[: len(door)] for parts in users} == {door}


def test_splitting_reporting_and_launching_need_no_torch():
    modules = [".".join(parts) for parts in SOURCES if parts[0] not in WITH_TORCH and not parts[-1].startswith("__")]
    code = "".join(f"import rsrepro.{module}\n" for module in [*modules, "launch.launcher"])
    subprocess.run([sys.executable, "-c", f"{code}import sys\nassert 'torch' not in sys.modules"], check=True)
