"""Hash the part of a fork that one model uses, so that the rest of the fork can change without retraining it.

What only builds the model, such as `parse_model`, counts by its result: the layers, their settings and their initial
weights. What runs afterwards counts by its code, with every function and value that this code names.
"""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from inspect import CO_NEWLOCALS
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rsrepro.catalog.fork import parsed
from rsrepro.catalog.syntax import outline
from rsrepro.catalog.user_code import is_framework, loaded_version
from rsrepro.models.fork.loading import ForkCopy
from rsrepro.records import digest
from rsrepro.studies.recipe import Recipe

_TORCH_FIELDS = {name for name in vars(nn.Module()) if not name.endswith("hooks")} | {"type"}
_NOT_SETTINGS = {*Recipe.model_fields, "data", "device", "format", "mode", "model", "name", "save", "source", "task"}


class Fingerprint:
    """What is known so far of a model's code and values. Make it before the model runs and changes those values."""

    def __init__(self, fork: ForkCopy, model: Any) -> None:
        self._fork, self._model = fork, model
        self.definitions: dict[str, set[str]] = defaultdict(set)  # The functions whose text counts, by file.
        self._found: set[str] = set()  # The digest of each class and function.
        self._words: set[str] = set()  # Every name and text in that code.
        self._seen: dict[int, tuple[int, object]] = {}
        for skipped in (model, model.args, model.yaml, *type(model).__mro__):
            self._is_new(skipped)
        settings = {key: value for key, value in model.yaml.items() if key not in ("yaml_file", "scales")}
        self._found.add(digest([self._describe(settings), self._attributes(model)]))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Add the fork's functions that run meanwhile."""
        ran: dict[CodeType, dict[str, Any]] = {}

        def note(frame: FrameType, _event: str, _argument: object) -> None:
            ran[frame.f_code] = frame.f_globals

        earlier = sys.gettrace()
        sys.settrace(note)
        try:
            yield
        finally:
            sys.settrace(earlier)
        for code, scope in ran.items():
            # Loading a file also runs its top level and its classes' bodies, which have no local variables.
            if self._is_forks(code) and code.co_flags & CO_NEWLOCALS and "<" not in code.co_qualname:
                self._add_code(code, scope)
        for value in self._fork.late_imports:
            self._describe(value, is_used=True)
            if not callable(value):
                self._found.add(digest(self._describe(value)))

    def digest(self, fused: nn.Module) -> str:
        """Return the hash. It covers the fused model's layers too, so that no stale size is ever reported."""
        layers = [[type(each).__name__, [list(x.shape) for x in each.parameters(False)]] for each in fused.modules()]
        settings = {key: value for key, value in self._model.args if key in self._words - _NOT_SETTINGS}
        return digest([sorted(self._found), layers, self._describe(settings)])

    def _describe(self, value: Any, *, is_used: bool = False) -> object:
        """Return JSON-like content for a value. A class that is only mentioned counts by its name alone."""
        if isinstance(value, Tensor | np.ndarray):
            return _summary(value)
        if value is None or isinstance(value, int | float | str | bytes):
            return repr(value).replace(self._fork.prefix, "").replace(str(self._fork.folder), "")
        if isinstance(value, ModuleType):
            return "" if self._is_own(value.__name__) else [value.__name__, self._library(value.__name__)]
        if isinstance(value, type):
            if is_used:
                self._add_class(value)
            return [self._library(value.__module__), value.__qualname__]
        if isinstance(value, FunctionType):
            self._add_function(value)
            return [self._library(value.__module__), value.__qualname__]
        if isinstance(value, tuple | set | frozenset | list) and not hasattr(value, "__dict__"):
            if isinstance(value, set | frozenset):
                return sorted(str(self._describe(each)) for each in value)
            return [self._describe(each) for each in value]
        if not self._is_new(value):
            return self._seen[id(value)][0]  # A repeated object counts by its number, which shows shared weights.
        kind = self._describe(type(value), is_used=True)
        if isinstance(value, dict):
            return [kind, [[self._describe(key), self._describe(each)] for key, each in value.items()]]
        if isinstance(value, nn.Module | SimpleNamespace) or self._is_own(type(value).__module__):
            return [kind, self._attributes(value)]
        if isinstance(value, partial):
            return self._describe([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return self._describe([value.__func__, value.__self__])
        # A property, a static method, or a function that a library has wrapped or compiled.
        inner = [getattr(value, name, None) for name in ("fget", "fset", "__wrapped__", "func", "fn", "code")]
        text = value.name if isinstance(value, Path) else re.sub(r"0x\w+", "", repr(value))
        return [kind, self._describe([text, *inner])]

    def _attributes(self, value: Any) -> object:
        found = dict(getattr(value, "__dict__", {}))
        if isinstance(value, nn.Module):
            found = {name: each for name, each in found.items() if name not in _TORCH_FIELDS and _is_set(name, each)}
            found |= value._parameters | value._modules | ({} if "running_mean" in value._buffers else value._buffers)
        # Hooks are keyed by a counter.
        return [[name, self._describe([*x.values()] if name.endswith("_hooks") else x)] for name, x in found.items()]

    def _add_class(self, kind: type) -> None:
        for each in kind.__mro__:
            if self._is_own(each.__module__) and self._is_new(each):
                members = {name: x for name, x in vars(each).items() if _is_member(name, x)}
                bases = [self._describe(base) for base in each.__bases__]
                self._found.add(digest([each.__name__, bases, self._describe(dict(sorted(members.items())))]))

    def _add_function(self, function: FunctionType) -> None:
        if not self._is_new(function):
            return
        self._describe(getattr(function, "__wrapped__", None))
        if self._is_forks(function.__code__):
            cells = [cell.cell_contents for cell in function.__closure__ or () if cell != type(cell)()]
            given = self._describe([function.__defaults__, function.__kwdefaults__, cells])
            self._found.add(digest([function.__qualname__, given]))
            self._add_code(function.__code__, function.__globals__)

    def _add_code(self, code: CodeType, scope: dict[str, Any]) -> None:
        """Add a function's text, and what it names. That covers its branches that have not run."""
        if not self._is_new(code):
            return
        statements = _statements_at(code)
        self.definitions[Path(code.co_filename).relative_to(self._fork.folder).as_posix()].add(code.co_qualname)
        nodes = [node for statement in statements for node in ast.walk(statement)]
        names = names_in(code)
        self._words |= names | {
            node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) is str
        }
        tests = (
            node.args[1:] for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"
        )
        only_tested = {inner for arguments in tests for each in arguments for inner in ast.walk(each)}
        values = []
        for node in nodes:
            if isinstance(node, ast.Name | ast.Attribute) and (found := self._look_up(node, names, scope)):
                # A constructor may choose among many classes, and those that it chose are in the model.
                values.append(self._describe(found[0], is_used=code.co_name != "__init__" and node not in only_tested))
        self._found.add(digest([code.co_qualname, outline(statements), values]))
        if code.co_qualname.partition(".")[0] in {kind.__name__ for kind in type(self._model).__mro__}:
            for name in sorted(names - {"init_criterion"}):  # The loss that it made is in the model.
                self._describe(getattr(type(self._model), name, None))

    def _look_up(self, node: ast.AST, names: set[str], scope: dict[str, Any]) -> list[object]:
        """Return a list that holds the value of a global name, or of a name in one of the fork's modules."""
        if isinstance(node, ast.Name):
            return [scope[node.id]] if node.id in names and node.id in scope else []
        if isinstance(node, ast.Attribute):
            for owner in self._look_up(node.value, names, scope):
                if isinstance(owner, ModuleType) and self._is_own(owner.__name__) and node.attr in vars(owner):
                    return [vars(owner)[node.attr]]
        return []

    def _library(self, module: str | None) -> str:
        """Name the module that something comes from, with its version. The fork's own files have no names here."""
        package = (module or "builtins").partition(".")[0]
        if self._is_own(package) or package in sys.stdlib_module_names:
            return ""
        if is_framework(package) or package in ("cv2", "matplotlib", "PIL"):  # Every fork imports these.
            return package
        return f"{package} {loaded_version(package)}"

    def _is_own(self, module: str | None) -> bool:
        return str(module).partition(".")[0] == self._fork.prefix

    def _is_forks(self, code: CodeType) -> bool:
        return code.co_filename.startswith(str(self._fork.folder))

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen.setdefault(id(value), (len(self._seen), value))  # Holding it keeps its id from being used again.
        return is_new


def _is_member(name: str, value: object) -> bool:
    """Tell whether the class itself defines a member. Those that Python adds depend on its version."""
    return not name.startswith("__") or (callable(value) and not name.startswith("__annotate"))


def _is_set(name: str, value: object) -> bool:
    return not name.endswith("_hooks") or bool(value)


def _summary(array: Any) -> object:
    """Describe a tensor so coarsely that another CPU's rounding does not show."""
    if nn.parameter.is_lazy(array) or (isinstance(array, np.ndarray) and array.dtype.kind not in "biufc"):
        return None
    values = torch.as_tensor(array).detach().flatten()
    values = (values.abs() if values.is_complex() else values).double()
    numbers = [f"{x:.4g}" for x in values.tolist()] if len(values) <= 4 else f"{values.abs().mean():.2g}"
    return [list(array.shape), getattr(array, "requires_grad", False), numbers]


def names_in(code: CodeType) -> set[str]:
    """Return the global names and the attributes that a function's code mentions."""
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _statements_at(code: CodeType) -> list[ast.AST]:
    return _definitions(code.co_filename).get((code.co_firstlineno, code.co_name), [])


@cache
def _definitions(file: str) -> dict[tuple[int, str], list[ast.AST]]:
    """Return a file's functions without their docstrings, by their first line and name."""
    found: dict[tuple[int, str], list[ast.AST]] = {}
    for node in ast.walk(parsed(Path(file).read_bytes())):
        if isinstance(node, ast.FunctionDef):
            found[min([node.lineno, *(each.lineno for each in node.decorator_list)]), node.name] = [node]
        elif isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
    return found
