"""Record a user's class with all the code that it reaches, without running any of it.

Only that part is run and only that part is hashed. So a run's identity covers all the code that made it, while
comments, layout and the file's other blocks can change without giving the run a new id. Where the rest of the file
could matter, as it does to `globals()[name]`, all of the file is run and hashed.
"""

import ast
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, find_spec, resolve_name
from itertools import takewhile
from pathlib import Path

from pydantic import Field

from rsrepro.catalog.syntax import (
    acts_on_loading,
    bound_names,
    exports,
    looks_up_names,
    needed_code,
    numbered_names,
    outline,
    whole_code,
)
from rsrepro.catalog.yaml_config import stock_layers
from rsrepro.errors import UserError
from rsrepro.records import Record, digest

VIRTUAL_PACKAGE = "_._._._._._"
"""The package that a user's file is taken to be in, so that its relative imports work.

Each _ stands for one of the folders above the file, so that no id holds a folder's name. A helper beside the file is
recorded as `_/_/_/_/_/_/helper.py`, and one that is imported by its absolute name as `package/helper.py`.
"""

# Every run uses these, so no id covers them. Their versions are pinned, or recorded in the run's result.
_FRAMEWORK = {"numpy", "rsrepro", "torch", "torchvision", "ultralytics"}
_RUNS_FILES = {"exec", "run_path", "SourceFileLoader", "spec_from_file_location"}

_code_identities: dict[object, str] = {}  # A report asks for each of them hundreds of times.


@dataclass(frozen=True)
class Locations:
    """Where a user's files were found. That is neither stored nor compared, so a run holds no path of the machine."""

    file: Path | None = field(default=None, compare=False)
    helpers: Mapping[str, Path] = field(default_factory=dict, compare=False)


class UserCode(Record):
    """A class or function of the user's. It holds its files' content, so it is built without them."""

    file_name: str
    attribute: str
    source: str
    helpers: dict[str, str] = Field(default_factory=dict)  # The user's own files that it imports, by relative path.
    packages: dict[str, str] = Field(default_factory=dict)  # The versions of the installed packages that it imports.
    is_guarded: bool = False  # Patches and unrecorded imports are refused. False in runs from before that check.
    is_whole: bool = False  # All of its file is run, since it may reach a definition that it does not name.
    locations: Locations = Field(Locations(), exclude=True)

    @property
    def own_modules(self) -> set[str]:
        """Return the top-level names of the user's own modules that it imports."""
        return {path.removesuffix(".py").partition("/")[0] for path in self.helpers}

    def needed(self) -> ast.Module:
        """Return the part of its file that is run and hashed."""
        return needed_code(self.source, None if self.is_whole else self.attribute, self.own_modules.__contains__)

    def imported(self) -> list[str]:
        """List the absolute names of all that it and its helpers import. A name's last part may be no module."""
        return [name for tree in (self.needed(), *self._helper_trees()) for name in imported(tree, VIRTUAL_PACKAGE)]

    def imports_identity(self) -> list[object]:
        """Return what a run's id covers of the imports. It is empty for a file that stands alone."""
        helpers = dict(zip(self.helpers, (digest(outline(tree)) for tree in self._helper_trees()), strict=True))
        return [helpers, self.packages] if helpers or self.packages else []

    def code_identity(self) -> str:
        """Return a hash that is equal for equal code, whatever its classes are called."""
        key = (self.attribute, self.source, self.is_whole, *self.helpers.items(), *self.packages.items())
        if key not in _code_identities:
            code = self.needed()
            names = numbered_names(code, self._helper_trees(), stock_layers())
            attribute = names.get(self.attribute, self.attribute)
            _code_identities[key] = digest([attribute, outline(code, names), *self.imports_identity()])
        return _code_identities[key]

    def _helper_trees(self) -> list[ast.Module]:
        return [whole_code(source) for source in self.helpers.values()]


def read_code(path: Path, attribute: str, folder: Path | None = None) -> UserCode:
    """Read the class or function `attribute` of a Python file, and follow its imports.

    Args:
        path: The file.
        attribute: The name of the class or function.
        folder: The study's folder. An import is looked for beside the file, above the package that holds the file, in
            this folder, and then wherever Python would look.
    """
    source, finder = _read(path), _Imports(path, folder)
    part, whole = needed_code(source, attribute, finder.is_own), needed_code(source, None)
    finder.follow(part, VIRTUAL_PACKAGE)
    if is_whole := _needs_whole_file(part, whole, finder, _Imports(path, folder)):
        finder.follow(whole, VIRTUAL_PACKAGE)
    return UserCode(
        file_name=path.name,
        attribute=attribute,
        source=source,
        helpers=finder.helpers,
        packages=finder.packages,
        is_guarded=True,
        is_whole=is_whole,
        locations=Locations(path.absolute(), finder.paths),
    )


def _needs_whole_file(part: ast.Module, whole: ast.Module, of_part: "_Imports", of_whole: "_Imports") -> bool:
    """Tell whether the named part of a file could behave otherwise by itself than it does within the whole."""
    if len(part.body) == len(whole.body):
        return False
    if any(map(looks_up_names, [part, *map(whole_code, of_part.helpers.values())])):
        return True
    kept = {statement.lineno for statement in part.body}
    if any(acts_on_loading(statement) for statement in whole.body if statement.lineno not in kept):
        return True
    # A file that only the other definitions import may enter its classes in a registry that this part reads.
    with suppress(UserError):
        of_whole.follow(whole, VIRTUAL_PACKAGE)
    others = [whole_code(source) for name, source in of_whole.helpers.items() if name not in of_part.helpers]
    return bool(of_part.helpers or of_part.packages) and any(
        acts_on_loading(each) for tree in others for each in tree.body
    )


def find_class(
    name: str, files: Sequence[Path], folder: Path | None = None, *, is_stock: bool = False
) -> UserCode | None:
    """Read a class or function from whichever of the user's files offers it. Return None if none does.

    Args:
        name: The class or function.
        files: The files to look in. One that defines the name is preferred to one that imports it.
        folder: The study's folder.
        is_stock: Whether Ultralytics has a layer of this name. A file then replaces that layer only if it defines the
            name and has it in any `__all__`, because a fork's files often hold private copies of Conv.
    """
    sources = {path: _read(path) for path in files}
    defining = [path for path in files if name in bound_names(sources[path], definitions=True)]
    listed = {path: exports(sources[path]) for path in defining}
    if listing := [path for path in defining if name in (listed[path] or ())]:
        defining = listing
    elif is_stock:
        defining = [path for path in defining if listed[path] is None]
    if defining:
        first, *others = (read_code(path, name, folder) for path in defining)
        for path, other in zip(defining[1:], others, strict=True):
            if other.code_identity() != first.code_identity():
                raise UserError(
                    f"{defining[0]} and {path} both define {name}, in different ways. Give only one of the files, or "
                    "list in each file's __all__ the classes that models may name."
                )
        return first
    for path in () if is_stock else files:
        if (bound := bound_names(sources[path])) & {name, "*"}:
            code = read_code(path, name, folder)
            if name in bound or any(name in bound_names(helper) for helper in code.helpers.values()):
                return code
    return None


def shown_path(helper: str) -> str:
    """Return a key of `UserCode.helpers` as the user knows it: relative to their file, or else to its package."""
    parts = helper.split("/")
    levels_up = VIRTUAL_PACKAGE.count("_") - parts.count("_") if parts[0] == "_" else 0
    return "../" * levels_up + "/".join(part for part in parts if part != "_")


def is_framework(module_name: str) -> bool:
    """Tell whether a Python module is part of rsrepro, or of a package that every run uses."""
    return module_name.partition(".")[0] in _FRAMEWORK


def is_users(module_name: str | None) -> bool:
    """Tell whether a loaded Python module is the user's code: no version number stands for it, so only its source can.

    That is every module outside Python's standard library, the framework and the packages that pip has installed.
    """
    package = (module_name or "builtins").partition(".")[0]
    return not _is_standard(package) and not loaded_version(package)


def _is_standard(package: str) -> bool:
    return is_framework(package) or package in sys.stdlib_module_names


def installed_version(package: str) -> str | None:
    """Return the version of an installed top-level package. Return None for the user's own source, or if absent."""
    spec = _find_top_level(package)
    for place in _places(spec) if spec else ():
        for name in _distributions(str(place.parent)).get(package, ()):
            found = next(iter(metadata.distributions(name=name, path=[str(place.parent)])))
            if not found.read_text("direct_url.json"):
                return found.version
            # A package that was installed from a folder or from git can change while its version does not.
            files = sorted((str(file), file.hash.value) for file in found.files or () if file.hash)
            return f"{found.version}+{digest([pair for pair in files if pair[0].startswith(package)])}"
    return None


loaded_version = cache(installed_version)  # A package cannot change once it is loaded, and the search is slow.


class _Imports:
    """The user's own files, and the versions of the packages, that one file reaches through its imports."""

    def __init__(self, path: Path, folder: Path | None) -> None:
        self.helpers: dict[str, str] = {}
        self.paths: dict[str, Path] = {}  # Of the helpers.
        self.packages: dict[str, str] = {}
        self._file = path
        self._folder = top = path.resolve().parent
        while (top / "__init__.py").is_file() and top != top.parent:
            top = top.parent
        self._roots = [str(root.resolve()) for root in (self._folder, top, folder or top)]

    def is_own(self, top_level: str) -> bool:
        return bool(self._own_places(top_level))

    def follow(self, code: ast.Module, package: str) -> None:
        """Record all that some code imports. Its relative imports start from `package`."""
        called = (ast.unparse(node.func).rpartition(".")[2] for node in ast.walk(code) if isinstance(node, ast.Call))
        if runner := next((name for name in called if name in _RUNS_FILES), None):
            raise UserError(
                f"{self._file}, or a file that it imports, runs code with {runner}(). A run cannot record that code, "
                "so an edit to it would go unnoticed. Use a plain import statement."
            )
        for name in imported(code, package):
            parts = name.split(".")
            if parts[0] == "_":
                self._follow_relative(parts)
            elif places := self._own_places(parts[0]):
                self._add(parts[:1], places)
                self._descend(parts, 1, places)
            elif not _is_standard(parts[0]) and (version := installed_version(parts[0])):
                self.packages[parts[0]] = version

    def _follow_relative(self, parts: Sequence[str]) -> None:
        """Record a relative import. It runs no __init__.py of the folders above it."""
        depth = len(list(takewhile(lambda part: part == "_", parts)))
        folders = (self._folder, *self._folder.parents)
        places = [folders[min(VIRTUAL_PACKAGE.count("_") - depth, len(folders) - 1)]]
        if self._descend(parts, depth, places) == depth < len(parts):
            self._add(parts[:depth], places)  # `from . import name` means a name in __init__.py.

    def _descend(self, parts: Sequence[str], depth: int, places: Sequence[Path]) -> int:
        """Record the modules below the package `parts[:depth]`, and return how many of the parts are modules."""
        while depth < len(parts):
            found = PathFinder.find_spec(parts[depth], [str(place) for place in places if place.is_dir()])
            if not found:
                break
            depth, places = depth + 1, _places(found)
            self._add(parts[:depth], places)
        return depth

    def _add(self, parts: Sequence[str], places: Sequence[Path]) -> None:
        """Record one module or package, and follow its own imports."""
        is_package = places[0].is_dir()
        key = "/".join([*parts, "__init__"] if is_package else parts) + ".py"
        if key in self.helpers:
            return
        file = places[0] / "__init__.py" if is_package else places[0]
        if file.suffix != ".py":
            raise UserError(f"{file} is compiled code, which a run cannot record. Install it as a package with pip.")
        self.helpers[key], self.paths[key] = _read(file) if file.is_file() else "", file
        self.follow(whole_code(self.helpers[key]), ".".join(parts if is_package else parts[:-1]))

    def _own_places(self, top_level: str) -> list[Path]:
        """Find a top-level module of the user's own. Return nothing for a package that is installed or absent."""
        if _is_standard(top_level):
            return []
        near = PathFinder.find_spec(top_level, self._roots)
        # As in Python, an installed package hides a folder that has no __init__.py.
        if not (near and near.origin) and installed_version(top_level):
            return []
        candidates = [spec for spec in (near, _find_top_level(top_level)) if spec]
        return _places(min(candidates, key=lambda spec: not spec.origin)) if candidates else []


def imported(code: ast.Module, package: str) -> Iterator[str]:
    """Yield the absolute name of everything that is imported. A name's last part may be no module."""
    for node in ast.walk(code):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            try:
                module = resolve_name("." * node.level + (node.module or ""), package)
            except ImportError:  # Running it fails in the same way, and reports the line.
                continue
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _read(path: Path) -> str:
    try:
        source = decode_source(path.read_bytes())
        ast.parse(source)
    except SyntaxError as error:
        raise UserError(f"{path}{f', line {error.lineno}' if error.lineno else ''}: {error.msg}") from error
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    return source


def _find_top_level(name: str) -> ModuleSpec | None:
    try:
        return find_spec(name)
    except ValueError:  # It is loaded, but from no file.
        return None


def _places(spec: ModuleSpec) -> list[Path]:
    """Return a package's folders, or a plain module's file."""
    return [Path(place) for place in spec.submodule_search_locations or filter(None, [spec.origin])]


@cache
def _distributions(folder: str) -> dict[str, list[str]]:
    """Map each top-level name to the distributions that pip has installed in a folder."""
    providers: dict[str, list[str]] = {}
    for found in metadata.distributions(path=[folder]):
        # The egg-info of a project under development has no METADATA, and lies beside source that still changes.
        if found.read_text("METADATA") or folder.endswith("-packages"):
            listed = (line.partition(",")[0] for line in (found.read_text("RECORD") or "").splitlines())
            names = {*(found.read_text("top_level.txt") or "").split(), found.name.replace("-", "_")}
            for name in names | {file.partition("/")[0].partition(".")[0] for file in listed}:
                providers.setdefault(name, []).append(found.name)
    return providers
