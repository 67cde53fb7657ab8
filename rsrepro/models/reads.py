"""Record the files and environment variables that a user's code reads, and give it the same ones ever after.

A model is first run under `recording`, and what it reads enters its runs' ids. Under `replaying` it gets those copies,
on any machine. Each model's modules hold its `Reads` in their globals, so the call stack shows which model is reading.
"""

import builtins
import hashlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, update_wrapper
from pathlib import Path
from types import FrameType, MethodType
from typing import Any, Literal

import cv2
import numpy as np
import safetensors.torch
import torch
import torchvision

from rsrepro.catalog.spec import ModelSpec, Observed
from rsrepro.errors import UserError
from rsrepro.files import write_atomically
from rsrepro.workspace import Workspace

READS_KEY = "__rsrepro_reads__"  # In the globals of the user's modules.

Use = Literal["open", "exists"]

# A read through one of these is Python's own, or is being handled here already.
_NOT_THE_USERS = re.compile(rf"_frozen_importlib\w*|importlib\._bootstrap\w*|linecache|{re.escape(__name__)}")
_PASS_VARIABLES_ON = {"os", "collections.abc"}
_OPEN_WHAT_THEY_ARE_GIVEN = {"torch.serialization", "numpy.lib._npyio_impl", "numpy.lib.npyio"}  # Also in ~/.cache.
_SYSTEM_FILES = re.compile(r"/(dev|proc|sys)/")
_LIBRARY_FILES = re.compile(
    r"^/etc/|/(\.cache|\.config|\.nv|\.triton|torchinductor_\w*|\w+-packages|lib/python3[\d.]*)/"
)
_ADVICE = "A run records what its first step reads, so read it in __init__."

_current: ContextVar["Reads | None"] = ContextVar("reads", default=None)


class Reads:
    """The files and variables of one model. They are added to while `is_recording`, and otherwise only served."""

    def __init__(self, store: Path, observed: Observed, folders: list[Path], *, is_recording: bool) -> None:
        self.files, self.variables = dict(observed.files), dict(observed.variables)
        self._store, self._folders, self._is_recording = store, folders, is_recording
        self._names: dict[Path, str] = {}  # Of the files that were recorded here.
        self._written: set[Path | str] = set()  # What the code has itself written is no input.

    def file(self, path: Path, use: Use, *, by_library: bool) -> Path | None:
        """Return the file to use in place of `path`, or None to use that itself."""
        text = path.as_posix()
        if path in self._written or _SYSTEM_FILES.match(text) or (by_library and _LIBRARY_FILES.search(text)):
            return None
        if self._is_recording:
            if not path.is_dir() and not (by_library and use == "exists"):
                self._record(path, use)
            return None
        # A file is known by the end of its path, since the project may now be anywhere.
        name = max((name for name in self.files if text.endswith(f"/{name}")), key=len, default="")
        content = self.files.get(name, "present")
        if content == "written":
            return None
        if content != "present":
            return self._stored(content, name)
        if use == "exists" and name:
            return Path(__file__)
        if use == "exists":  # The folder of a file that was read is there too.
            folders = (each for name, kept in self.files.items() if kept != "absent" for each in Path(name).parents)
            is_recorded = not by_library and any(text.endswith(f"/{each.as_posix()}") for each in folders)
            return Path(__file__).parent if is_recorded else None
        raise UserError(f"it reads the file {path}, which it did not read at first. {_ADVICE}")

    def variable(self, name: str, actual: str | None) -> str | None:
        """Return the value to use for an environment variable."""
        if name in self._written:
            return actual
        if self._is_recording:
            self.variables.setdefault(name, None if actual is None else self._keep(os.fsencode(actual)))
            return actual
        if name not in self.variables:
            raise UserError(f"it reads the environment variable {name}, which it did not read at first. {_ADVICE}")
        sha256 = self.variables[name]
        return sha256 and os.fsdecode(self._stored(sha256, f"${name}").read_bytes())

    def kept(self, sha256: str, content: bytes | None, name: str) -> bytes:
        """Store `content` and return it. If it is None, return the stored copy that has this hash."""
        return self._stored(sha256 if content is None else self._keep(content), name).read_bytes()

    def note_written(self, place: Path | str) -> None:
        """Note a file or a variable that the code writes. Asking first whether such a file exists is no read."""
        self._written.add(place)
        if isinstance(place, Path) and self.files.get(self._names.get(place, "")) in ("present", "absent"):
            self.files[self._names[place]] = "written"

    def _record(self, path: Path, use: Use) -> None:
        # A name must hold no folder of this machine, and must still tell the file from the others on any machine.
        near = (path.relative_to(folder).as_posix() for folder in self._folders if path.is_relative_to(folder))
        name = self._names[path] = next(near, path.name)
        if any(other != path and taken == name for other, taken in self._names.items()):
            raise UserError(f"it reads two files that are called {name}, which a run cannot tell apart. Rename one.")
        if use == "open" and path.is_file():
            self.files[name] = self._keep(path.read_bytes())
        else:
            self.files.setdefault(name, "present" if path.exists() else "absent")

    def _keep(self, content: bytes) -> str:
        copy = self._store / hashlib.sha256(content).hexdigest()
        if not copy.is_file() or copy.read_bytes() != content:
            write_atomically(copy, content)
        return copy.name

    def _stored(self, content: str, name: str) -> Path:
        copy = self._store / content
        if content != "absent" and not (copy.is_file() and _is_intact(copy)):
            raise UserError(
                f"it reads {name}, and the copy {copy} is missing or damaged. Merge the workspace that trained it."
            )
        return copy


def current_reads() -> Reads | None:
    """Return what the code that is loaded now should hold. With None it reads whatever is there."""
    return _current.get()


@contextmanager
def recording(workspace: Workspace, model: ModelSpec) -> Iterator[Reads]:
    """Record what the models that are built meanwhile read. Variables that they set are restored afterwards."""
    folders = [code.locations.file.parent for code in model.user_code() if code.locations.file]
    reads = Reads(workspace.reads, Observed(), [*folders, Path.cwd()], is_recording=True)
    with restored_environment(), _using(reads):
        yield reads


@contextmanager
def restored_environment() -> Iterator[None]:
    """Undo every change to the environment variables afterwards."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def replaying(workspace: Workspace, model: ModelSpec) -> AbstractContextManager[None]:
    """Give the model that is built meanwhile its recorded reads, for as long as it lives."""
    return _using(Reads(workspace.reads, model.observed, [], is_recording=False) if model.observed else None)


@cache
def watch_reads() -> None:
    """Wrap the functions that read, once for this process. They act as before for all but a user's code."""
    owner: object
    builtins.open = io.open = _Redirected(io.open, "open")  # type: ignore[assignment]
    # These do not call `open`, or not by its name.
    for owner, name in (
        (cv2, "imread"),
        (os.path, "getsize"),
        *((np, name) for name in ("fromfile", "genfromtxt", "loadtxt")),
        (safetensors, "safe_open"),
        (safetensors.torch, "safe_open"),
        (torch.jit, "load"),
        (torchvision.io.image, "read_file"),
    ):
        setattr(owner, name, _Redirected(getattr(owner, name), "open"))
    for owner, names in ((os.path, ("exists", "isfile", "isdir")), (Path, ("exists", "is_file", "is_dir"))):
        for name in names:
            setattr(owner, name, _Redirected(getattr(owner, name), "exists"))
    os.environ.__class__ = getattr(os, "environb", os.environ).__class__ = _WatchedEnviron  # Windows has only one.
    sys.addaudithook(_audit)


@contextmanager
def _using(reads: Reads | None) -> Iterator[None]:
    token = _current.set(reads)
    try:
        yield
    finally:
        _current.reset(token)


def _caller(frame: FrameType | None) -> tuple[Reads | None, list[FrameType]]:
    """Find the model whose code has led to a call, and the frames between that code and the call."""
    between: list[FrameType] = []
    while frame and not _NOT_THE_USERS.fullmatch(_module_of(frame)):
        if READS_KEY in frame.f_globals:
            return frame.f_globals[READS_KEY], between
        between.append(frame)
        frame = frame.f_back
    return None, between


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _in_a_library(frames: list[FrameType]) -> bool:
    modules = {_module_of(frame) for frame in frames} - _OPEN_WHAT_THEY_ARE_GIVEN
    return any(module.partition(".")[0] not in sys.stdlib_module_names for module in modules)


def _absolute(path: Any) -> Path:
    return Path(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100 - Path.resolve would follow links.


@cache
def _is_intact(copy: Path) -> bool:
    return hashlib.sha256(copy.read_bytes()).hexdigest() == copy.name


class _Redirected:
    """A function whose first argument is a path. A user's code gets the recorded file in its place."""

    def __init__(self, function: Callable[..., Any], use: Use) -> None:
        update_wrapper(self, function, updated=())
        self._function, self._use = function, use

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        return self if instance is None or self._use == "open" else MethodType(self, instance)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not arguments and (
            key := next((key for key in ("file", "filename", "fname", "f", "path") if key in keywords), "")
        ):
            arguments = (keywords.pop(key),)
        reads, between = _caller(sys._getframe(1))
        if reads and arguments and isinstance(arguments[0], str | bytes | os.PathLike):
            path, mode = _absolute(arguments[0]), (*arguments[1:], keywords.get("mode"))[0]
            # Functions such as Path.mkdir ask whether a path exists, and that is no read by the user's code.
            is_indirect = _in_a_library(between) or (self._use == "exists" and bool(between))
            if isinstance(mode, str) and re.fullmatch("[btU+]*[wax][bt+]*", mode):
                reads.note_written(path)
            elif other := reads.file(path, self._use, by_library=is_indirect):
                arguments = (other if isinstance(arguments[0], Path) else str(other), *arguments[1:])
        return self._function(*arguments, **keywords)


class _WatchedEnviron(os._Environ):
    """The class of `os.environ`. It ignores what a library reads, even if the user's code called that library."""

    def __getitem__(self, name: Any) -> Any:
        if not (reads := self._direct_reader()):
            return super().__getitem__(name)
        text = os.fsdecode(name)
        if (value := reads.variable(text, os.environ.get(text))) is None:
            raise KeyError(name)
        return os.fsencode(value) if isinstance(name, bytes) else value

    def __setitem__(self, name: str, value: str) -> None:
        if reads := self._direct_reader():
            reads.note_written(os.fsdecode(name))
        super().__setitem__(name, value)

    def __iter__(self) -> Iterator[str]:
        if self._direct_reader():
            raise UserError("it reads the whole environment, which a run must not store. Read each variable by name.")
        return super().__iter__()

    @staticmethod
    def _direct_reader() -> Reads | None:
        reads, between = _caller(sys._getframe(2))
        is_direct = all(
            _module_of(each) in _PASS_VARIABLES_ON or each.f_code.co_name == "expandvars" for each in between
        )
        return reads if is_direct else None


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Catch the ways to read that were not wrapped. They cannot be redirected, so they must find what was recorded."""
    if event not in ("open", "os.listdir", "os.scandir", "os.mkdir"):
        return
    reads, between = _caller(sys._getframe().f_back)
    if not reads or isinstance(arguments[0], int):
        return
    path, by_library = _absolute(arguments[0] or "."), _in_a_library(between)
    if event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT)):
        reads.note_written(path)
    elif event != "open":
        if not by_library:
            raise UserError(f"it lists the folder {path}, which a run cannot record. Name each file instead.")
    else:
        copy = reads.file(path, "open", by_library=by_library)
        if copy and copy.is_file() and not (path.is_file() and path.read_bytes() == copy.read_bytes()):
            raise UserError(f"it reads {path}, which is missing or has changed. The run's own copy is {copy}.")
