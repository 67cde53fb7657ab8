"""Run a user's recorded code apart from every other model's, and refuse what it changes outside its own model.

Several models train in one process, so a patch to a library such as torch would change the baseline too. A patch to
a part that we do not call would instead do nothing, and look like a gain of zero.
"""

import builtins
import linecache
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from itertools import count
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from rsrepro.catalog.spec import ModelSpec
from rsrepro.catalog.syntax import whole_code
from rsrepro.catalog.user_code import VIRTUAL_PACKAGE, UserCode, is_users, shown_path
from rsrepro.errors import UserError
from rsrepro.models._ultralytics import cfg
from rsrepro.models.reads import READS_KEY, current_reads, watch_reads

_copies = count()

# The modules whose contents are watched, and those that patch torch themselves when they are first used.
_WATCHED = re.compile(
    r"torch(\.(nn|optim|_tensor|functional)\b.*)?|torchvision\.ops.*|ultralytics.*|rsrepro\.models.*"
    r"|cv2|numpy(\.(fft|linalg|random))?"
)
_SELF_PATCHING = ("torch._dynamo", "torch._compile", "torch.optim", "torch.distributed", "ultralytics.utils.patches")
_MISSING = object()

# By a pattern in the name of what was changed. The first match counts.
_ADVICE = {
    r"augment|cfg": "Change the recipe instead, with `recipe:` or a module's `set:`.",
    r"^(cv2|numpy)\.": "Give your function a name of its own, and call it from your classes.",
    r"assigner|\.tal\b": "Give an assigner as a module with `slot: assigner`.",
    r"loss|iou": "Give a loss as a module with `slot: box_loss` or `slot: class_loss`.",
    r"default_act": "Pass act= to your own Conv layers, or give a model YAML with an `activation:` key.",
    r"\.head\.": "Give a head as a module with `slot: head`.",
    r"^the seed": "Remove the call: each run sets its own seed.",
    r"^torch's": "Remove that line: the recipe and the device decide such settings.",
    r"": "Write a class of your own, and put it in the model with `replace:` or in a model YAML.",
}


def _attribute(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


# Each global setting, with the functions that read and write it.
SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "the seed": (torch.initial_seed, torch.manual_seed),
    "torch's default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "torch's default device": (torch.get_default_device, lambda _: torch.set_default_device(None)),
    "torch's gradient mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "torch's anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "torch's choice of algorithms": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "torch's matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "torch's mkldnn.enabled": _attribute(torch.backends.mkldnn, "enabled"),
    **{
        f"torch's cudnn.{name}": _attribute(torch.backends.cudnn, name)
        for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
    },
}


class UserCodeError(UserError):
    """An error that names the module at fault already. It is not wrapped again by a neck that holds that module."""


def load_user_code(code: UserCode, guard: "PatchGuard") -> Callable[..., Any]:
    """Run the recorded files, whatever has become of them, and return the class or function.

    Each call makes new modules, so that two models never share a class, or a value that is kept on one.
    """
    importer = _Importer(code, guard)
    sys.meta_path.insert(0, importer)  # It stays, since a method may import when it is called.
    # A file that seeds the generators as it loads would otherwise give every seed the same weights.
    with forked_generators():
        module = import_module(importer.main)
    if not callable(factory := getattr(module, code.attribute, None)):
        raise UserError(f"{code.file_name} defines no class or function '{code.attribute}'")
    return factory


@contextmanager
def forked_generators() -> Iterator[None]:
    """Restore the global random generators of torch, NumPy and Python afterwards."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def wrap_user_errors(model: ModelSpec, failure: str) -> Iterator[None]:
    """Turn an exception into a UserError that begins with `failure` and ends with the user's file and line."""
    try:
        yield
    except UserCodeError:
        raise
    except Exception as error:
        files = {name for code in model.user_code() for name in (code.file_name, *map(shown_path, code.helpers))}
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise UserCodeError(f"{failure}: {cause}{place}") from error


@contextmanager
def checked(model: ModelSpec, failure: str) -> Iterator[None]:
    """Run a model with `wrap_user_errors`, and refuse any patch that its code makes meanwhile."""
    with PatchGuard(model), wrap_user_errors(model, f"Model '{model.name}' {failure}"):
        yield


class _Importer(MetaPathFinder, Loader):
    """An import hook that serves the recorded files as one package, with a name that no other copy has."""

    def __init__(self, code: UserCode, guard: "PatchGuard") -> None:
        self._code, self._guard, self._reads = code, guard, current_reads()
        self._prefix = f"rsrepro_user_code_{next(_copies)}"
        self.main = f"{self._prefix}.{VIRTUAL_PACKAGE}.__block__"

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        prefix, *parts = name.split(".")
        if prefix != self._prefix:
            return None
        if name == self.main:
            return ModuleSpec(name, self, origin=self._code.file_name)
        for file in ("/".join(parts) + ".py", "/".join([*parts, "__init__.py"])):
            if file in self._code.helpers:
                return ModuleSpec(name, self, origin=file, is_package=file.endswith("__init__.py"))
        # The package itself, and the folders of VIRTUAL_PACKAGE, need no file.
        return ModuleSpec(name, self, is_package=True) if set(parts) <= {"_"} else None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        if not (file := module.__spec__.origin):
            return
        if module.__name__ == self.main:
            source, tree, path = self._code.source, self._code.needed(), self._code.locations.file
        else:
            source, path = self._code.helpers[file], self._code.locations.helpers.get(file)
            file, tree = shown_path(file), whole_code(source)
        path = path or Path(file).absolute()
        for name in (file, str(path)):  # For tracebacks and `inspect`.
            linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        vars(module).update(__file__=str(path), __builtins__=vars(builtins) | {"__import__": self._import})
        vars(module)[READS_KEY] = self._reads
        exec(compile(tree, file, "exec"), vars(module))

    def _import(
        self, name: str, scope: Any = None, local: Any = None, names: Sequence[str] = (), level: int = 0
    ) -> Any:
        """Stand in for `__import__` in the user's code, so that their own modules come from the recorded files."""
        top_level = name.partition(".")[0]
        if level:
            return __import__(name, scope, local, names, level)
        if top_level in self._code.own_modules:
            module = __import__(f"{self._prefix}.{name}", scope, local, names)
            return module if names else sys.modules[f"{self._prefix}.{top_level}"]
        known = len(sys.modules)
        module = __import__(name, scope, local, names)
        if len(sys.modules) != known:
            self._guard.watch_new_modules()
        return module


class PatchGuard:
    """A snapshot of torch, Ultralytics, OpenCV and NumPy. Use it in a `with` block, or call `check` now and then.

    A `with` block also watches the settings that training itself changes, such as the seed.

    Args:
        model: The model whose code will run, or None for several. The guard is off for a model without user code.
    """

    def __init__(self, model: ModelSpec | None = None) -> None:
        self._model = model
        self._is_on = model is None or bool(model.fork) or any(code.is_guarded for code in model.user_code())
        if self._is_on:
            watch_reads()  # Before the snapshot, in which it would look like a patch.
        self._modules: set[str] = set()
        self._namespaces: dict[int, tuple[str, Any, dict[str, Any]]] = {}  # By id: name, module or class, and content.
        self._functions: dict[FunctionType, tuple[Any, Any]] = {}  # Their code and defaults.
        self._settings: dict[str, object] = {}
        self._hooks = [(table, dict(table)) for table in _global_hook_tables()]
        self._default_cfg = dict(cfg.DEFAULT_CFG_DICT)
        self.watch_new_modules()
        self._imported_before = set(self._modules)

    def __enter__(self) -> Self:
        self._settings = {name: read() for name, (read, _) in SETTINGS.items()} if self._is_on else {}
        return self

    def __exit__(self, *_: object) -> None:
        self.check()

    def watch_new_modules(self) -> None:
        """Remember the modules that have been imported since, before the importer can change them."""
        if not self._is_on:
            return
        new = [name for name in list(sys.modules) if name not in self._modules]
        self._modules.update(new)
        for name in filter(_WATCHED.fullmatch, new):
            self._watch(name, sys.modules[name])

    def check(self) -> None:
        """Undo every change, and then raise a UserError that names the first."""
        if not self._is_on:
            return
        who = f"The code of model '{self._model.name}'" if self._model else "The code of one of these models"
        if changes := list(self._undo()):
            advice = next(text for pattern, text in _ADVICE.items() if re.search(pattern, changes[0], re.IGNORECASE))
            raise UserError(
                f"{who} changes {changes[0]}{self._place(changes[0])}. Such a patch would reach the other models too, "
                f"or have no effect at all. {advice}"
            )
        if unrecorded := self._unrecorded_imports():
            raise UserError(
                f"{who} imports {unrecorded[0]} in a way that a run cannot record, so an edit to it would go "
                "unnoticed. Put it beside the file or on PYTHONPATH, and use a plain import statement."
            )

    def _watch(self, name: str, owner: Any) -> None:
        """Remember a module's or class's attributes, and those of the functions, classes and layers among them."""
        if id(owner) in self._namespaces or not hasattr(owner, "__dict__"):
            return
        self._namespaces[id(owner)] = name, owner, dict(vars(owner))
        for key, value in list(vars(owner).items()):
            kind = type(value)
            if kind is FunctionType:
                self._functions[value] = value.__code__, value.__defaults__
            elif issubclass(kind, type):
                if _WATCHED.fullmatch(value.__module__):
                    self._watch(f"{value.__module__}.{value.__qualname__}", value)
            elif issubclass(kind, nn.Module | SimpleNamespace):
                self._watch(f"{name}.{key}", value)

    def _undo(self) -> Iterator[str]:
        """Restore everything that differs from the snapshot, and yield the name of each."""
        for name, value in self._settings.items():
            read, write = SETTINGS[name]
            if read() != value:
                write(value)
                yield name
        for name, owner, before in self._namespaces.values():
            now = vars(owner)
            # A new name in a module is harmless. A new name in a class is a patch, as it may hide an inherited one.
            for key in list(before if isinstance(owner, ModuleType) else {*before, *now}):
                old, new = before.get(key, _MISSING), now.get(key, _MISSING)
                if old is not new and _is_patch(key, old, new):
                    if old is _MISSING:
                        delattr(owner, key)
                    else:
                        setattr(owner, key, old)
                    yield f"{name}.{key}"
        for function, (code, defaults) in self._functions.items():
            if function.__code__ is not code or function.__defaults__ is not defaults:
                function.__code__, function.__defaults__ = code, defaults
                yield f"{function.__module__}.{function.__qualname__}"
        for table, before in self._hooks:
            if table != before:
                table.clear()
                table.update(before)
                yield "the hooks of every torch.nn.Module"
        for key, value in self._default_cfg.items():
            if cfg.DEFAULT_CFG_DICT.get(key, _MISSING) != value:
                cfg.DEFAULT_CFG_DICT[key] = value
                yield f"ultralytics.utils.DEFAULT_CFG_DICT.{key}"

    def _unrecorded_imports(self) -> list[str]:
        """Find source files that came in through importlib or a changed sys.path, and forget them again."""
        if not self._model:
            return []
        new = [name for name in list(sys.modules) if name not in self._imported_before]
        from_files = (name for name in new if isinstance(vars(sys.modules[name]).get("__loader__"), SourceFileLoader))
        top_levels = {name.partition(".")[0] for name in from_files} - self._imported_before
        # Python's own generated modules begin with _, and torch writes one for remote modules to a temporary folder.
        unrecorded = sorted(name for name in top_levels if not name.startswith("_") and is_users(name))
        for name in new:
            if name.partition(".")[0] in unrecorded:
                del sys.modules[name]
        return unrecorded

    def _place(self, change: str) -> str:
        """Find the user's line that probably made a change, as " (file, line N)". Return nothing if none is found."""
        word = "manual_seed" if change == "the seed" else re.escape(change.rpartition(".")[2])
        assigned, seeded, quoted = rf"\.{word}(\.\w+)?\s*=[^=]", rf"\.{word}(?<=seed)\(", rf"['\"]{word}['\"]"
        for code in self._model.user_code() if self._model else ():
            for file, source in {code.file_name: code.source, **code.helpers}.items():
                if found := re.search(f"{assigned}|{seeded}|{quoted}", source):
                    line = source.count("\n", 0, found.start()) + 1
                    return f" ({shown_path(file)}, line {line})"
        return ""


def _global_hook_tables() -> list[dict]:
    """Return the dictionaries in which torch keeps the hooks that apply to every module."""
    tables = vars(nn.modules.module).items()
    return [table for name, table in tables if name.startswith("_global_") and isinstance(table, dict)]


def _is_patch(key: str, old: object, new: object) -> bool:
    """Tell whether a change is a patch. The libraries themselves fill caches, and wrap functions on first use."""
    if key == "legacy" or isinstance(new, ModuleType):  # Ultralytics' parser sets `legacy` on its heads.
        return False
    if key.startswith("_") and (old is None or not (callable(new) or callable(old))):
        return False
    origin = getattr(getattr(new, "__func__", new), "__globals__", {}).get("__name__", "")
    return not origin.startswith(_SELF_PATCHING)
