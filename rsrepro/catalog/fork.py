"""Find a fork of Ultralytics and its model files, and pack its source, without running any of it."""

import ast
import hashlib
import io
import os
import re
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import decode_source, find_spec
from pathlib import Path

from rsrepro.catalog.spec import Custom, ForkYaml, name_of_file
from rsrepro.catalog.syntax import outline, whole_code
from rsrepro.catalog.yaml_config import is_shipped_name, read_layers_file
from rsrepro.errors import UserError
from rsrepro.records import digest
from rsrepro.utils import listed

_MARK = Path("nn", "tasks.py")
_KEPT = (".py", ".yaml", ".yml", ".json", ".txt")
_LARGEST_DATA_FILE = 1 << 20  # A larger one is a dataset's labels, which no network reads.
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)


def read_fork_yaml(
    reference: str, folder: Path, code: Sequence[Path], fork: Path | None, known: Mapping[str, Custom]
) -> ForkYaml | None:
    """Read a model file for the fork that is to build it. Return None if no fork is.

    Args:
        reference: A path relative to `folder`, or the bare name of a file in the fork.
        folder: The study's folder.
        code: The study's Python files. One that lies in a fork implies that fork, as the model file does.
        fork: The fork that the user named.
        known: The study's other parts, whose names this one avoids.
    """
    path = folder / Path(reference).expanduser()
    name, is_bare = name_of_file(reference), reference == path.name
    found = scaled_file(path)
    if is_bare and not found and is_shipped_name(reference):
        return None
    implied = (fork_around(file) for file in ([path] if found else []) + list(code))
    if not (package := fork_package(fork) if fork else next(filter(None, implied), None)):
        return None
    if not (file := found or (_find_in_fork(reference, package) if is_bare else None)):
        if is_bare and name.lower() in known:
            return None
        raise UserError(f"There is no model file {path}" + (f", nor has the fork {package} one." if is_bare else "."))
    read_layers_file(file)  # Only to apply our limits, since the fork's own reader has none.
    packed = pack(package)
    fork_name = package.parent.name if package.name == "ultralytics" else package.name
    part = ForkYaml(
        name=name.lower(),
        label=name,
        fork_name=fork_name,
        archive=hashlib.sha256(packed).hexdigest(),
        file_name=path.name,
        own_name=file.name,
        text=file.read_text("utf-8-sig", "ignore"),  # As Ultralytics reads it.
        packed=packed,
        package=package,
    )
    if is_shipped_name(path.name) or known.get(part.name, part) != part:
        longer = name_of_file(f"{fork_name}-{name}").lower().lstrip("-.")
        part = part.model_copy(update={"name": longer, "label": f"{name} ({fork_name})"})
    if known.get(part.name, part) != part:
        raise UserError(f"{reference} and a different model would both be called {part.name}. Rename the file.")
    return part


def fork_package(path: Path) -> Path:
    """Return a fork's `ultralytics` folder, given that folder or the one that holds it."""
    path = path.expanduser().resolve()
    for package in (path / "ultralytics", path):
        if (package / _MARK).is_file():
            return package
    inner = next(path.glob(f"*/ultralytics/{_MARK}"), None)
    advice = f"Did you mean {inner.parents[2]}?" if inner else "Name the folder that holds your edited `ultralytics`."
    raise UserError(f"{path} is not a fork of Ultralytics: it has no {Path('ultralytics', _MARK)}. {advice}")


def fork_around(file: Path) -> Path | None:
    """Return the `ultralytics` folder of the fork in which a file lies, if it lies in one."""
    installed = find_spec("ultralytics")
    assert installed and installed.origin
    packages = (each for folder in file.resolve().parents for each in (folder, folder / "ultralytics"))
    found = next((package for package in packages if (package / _MARK).is_file()), None)
    return None if found == Path(installed.origin).resolve().parent else found


def scaled_file(path: Path) -> Path | None:
    """Find a model file, also by a name to which a scale was added: yolov8s-a.yaml may be yolov8-a.yaml."""
    if path.is_file():
        return path
    for letter in re.finditer("[tnsmblx](?![a-z])", path.stem):
        if (file := path.with_name(path.name[: letter.start()] + path.name[letter.end() :])).is_file():
            return file
    return None


def _find_in_fork(name: str, package: Path) -> Path | None:
    """Look for a model file by its bare name in all of a fork's folders, as Ultralytics does."""
    paths = [Path(folder, name) for folder, _, _ in os.walk(package)]
    found = sorted(filter(None, map(scaled_file, [path for path in paths if path.is_file()] or paths)))
    if len({file.read_bytes() for file in found}) > 1:
        raise UserError(f"The fork has {name} in {listed([str(file.parent) for file in found])}. Give its path.")
    return found[0] if found else None


def pack(package: Path) -> bytes:
    """Return a zip archive of a fork's package, and of the modules beside it that it imports.

    Equal sources give equal bytes. Model files and datasets' files are left out, since people add those every day.
    """
    files = _sources(package, "ultralytics")
    # If the fork was edited inside site-packages, the modules beside it are other installed packages.
    unread = [] if package.name != "ultralytics" or package.parent.name.endswith("-packages") else list(files.values())
    seen = {"ultralytics"}
    while unread:
        lines = (b",".join(match) for match in _IMPORT.findall(unread.pop()))
        for name in {word.decode() for line in lines for word in re.findall(rb"(?:^|,)\s*(\w+)", line)} - seen:
            seen.add(name)
            beside = _sources(package.parent / name, name, (".py",))
            if (module := package.parent / f"{name}.py").is_file():
                beside[module.name] = module.read_bytes()
            files |= beside
            unread += beside.values()
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED, 1)
    return content.getvalue()


def definitions_digest(packed: bytes, definitions: Mapping[str, Sequence[str]]) -> str:
    """Hash the text of some classes and functions of a packed fork. A method's name is "Class.method"."""
    found = []
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        for file, names in definitions.items():
            with suppress(KeyError, SyntaxError, ValueError):  # A file that is gone or broken gives another hash.
                body = parsed(archive.read(file)).body
                named = {getattr(node, "name", ""): node for node in body}
                classes = [node for node in body if isinstance(node, ast.ClassDef)]
                named |= {f"{kind.name}.{getattr(node, 'name', '')}": node for kind in classes for node in kind.body}
                found.append([outline(named.get(name)) for name in names])
    return digest(found)


@cache
def parsed(source: bytes) -> ast.Module:
    """Parse a fork's file without its docstrings."""
    with warnings.catch_warnings(action="ignore"):  # Python warns of invalid escapes in old docstrings.
        return whole_code(decode_source(source))


def _sources(folder: Path, name: str, suffixes: tuple[str, ...] = _KEPT) -> dict[str, bytes]:
    """Read the source files under a folder, by their paths in the archive."""
    found = {}
    for place, folders, files in os.walk(folder, followlinks=True):
        inner = Path(place).relative_to(folder)
        skipped = ("models", "datasets") if inner == Path("cfg") else ("runs",)
        folders[:] = [each for each in folders if each[0] != "." and each not in skipped]
        for file in (Path(place, each) for each in files if each.endswith(suffixes)):
            if file.is_file() and (file.suffix == ".py" or file.stat().st_size <= _LARGEST_DATA_FILE):
                found[(name / inner / file.name).as_posix()] = file.read_bytes()
    return found
