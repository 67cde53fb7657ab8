"""Import a packed fork under a name of its own, beside the stock Ultralytics and any number of other forks."""

import builtins
import importlib
import io
import re
import sys
import traceback
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from tempfile import mkdtemp
from types import CodeType, ModuleType
from typing import Any

from rsrepro.catalog.spec import ForkYaml
from rsrepro.errors import UserError
from rsrepro.models.fork.containment import PREFIX, contained, scratch_folder
from rsrepro.models.isolation import UserCodeError, forked_generators
from rsrepro.models.reads import READS_KEY, current_reads
from rsrepro.utils import listed

# The package's __init__ imports these for its users. They need many more packages, and no network needs them.
_NOT_NEEDED = {"data", "engine", "hub", "models", "solutions", "trackers"}
# Large forks import these for a few blocks. They must be compiled for a GPU, so only a row that uses one needs it.
_COMPILED = {"mmcv", "DCNv3", "DCNv4", "mamba_ssm", "causal_conv1d", "selective_scan_cuda", "flash_attn", "natten"}
_PIP_NAMES = {
    "cpuinfo": "py-cpuinfo",
    "pkg_resources": '"setuptools<81"',
    "pywt": "PyWavelets",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
}
_UTILITIES = re.compile(
    r"ultralytics(\.cfg|\.utils(\.(checks|downloads|files|patches|plotting|torch_utils|git|cpu|tqdm))?)?"
)
_copies = count()
_registries: dict[int, object] = {}  # Of libraries such as mmengine, which refuse to register a name twice.


def packed_source(part: ForkYaml) -> bytes:
    """Return the archive of a row's fork. Where the row is built for a run, the workspace keeps a copy."""
    if reads := current_reads():
        return reads.kept(part.archive, part.packed, f"the fork {part.fork_name}")
    assert part.packed
    return part.packed


def load_fork(part: ForkYaml) -> "ForkCopy":
    """Import a fork's `nn.tasks`. Each call makes new modules, since Ultralytics keeps settings on its classes.

    Raises:
        UserError: The fork fails, or needs packages that are missing. All of those are named at once.
    """
    folder, name = _unpacked(packed_source(part), part.package), part.fork_name
    missing: dict[str, str] = {}  # What the fork imports, and the package whose absence makes that fail.
    while True:
        _clear_registries()
        fork = ForkCopy(folder, name, set(missing))
        try:
            with fork.blamed(f"The fork {name} cannot be imported"), forked_generators(), contained():
                fork.tasks = fork.module("ultralytics.nn.tasks")
        except UserCodeError as error:
            if found := getattr(error.__cause__, "needed_for", None):
                missing |= found
                continue
            if not fork.lacks - _COMPILED:
                raise
        if needed := sorted({missing[imported] for imported in fork.lacks - _COMPILED}):
            raise UserError(f"The fork {name} imports {listed(needed)}, which this Python lacks. {_install(needed)}")
        fork.is_loaded = True
        return fork


class ForkCopy(MetaPathFinder, Loader):
    """One copy of a fork's modules, in which `ultralytics` means the fork."""

    tasks: Any

    def __init__(self, folder: Path, name: str, absent: set[str]) -> None:
        self.folder, self.name, self.prefix = folder, name, f"{PREFIX}{next(_copies)}"
        self.is_loaded, self._reads = False, current_reads()
        self.late_imports: list[object] = []  # What its functions import when they are called.
        self._absent = absent  # The imports that made an earlier copy fail.
        self.lacks: set[str] = set()  # Those of them that are not among its own files either.
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(__getattr__=lambda name: getattr(importlib, name), import_module=self.module)
        self._root = sys.modules[self.prefix] = ModuleType(self.prefix)
        self._root.__path__ = [str(folder)]
        sys.meta_path.insert(0, self)  # It stays, since a method may import when it is called.

    def __deepcopy__(self, memo: object) -> "ForkCopy":
        return self

    def module(self, name: str, package: str | None = None) -> Any:
        """Do what `importlib.import_module` does in the fork."""
        is_own = not name.startswith(".") and self._is_own(name.partition(".")[0])
        return importlib.import_module(f"{self.prefix}.{name}" if is_own else name, package)

    def source(self, path: str) -> str:
        """Return the text of a file in the package, or nothing if the fork lacks it."""
        file = self.folder / "ultralytics" / path
        return file.read_text("utf-8-sig", "replace") if file.is_file() else ""

    @contextmanager
    def blamed(self, failure: str) -> Iterator[None]:
        """Turn an exception into a UserError that begins with `failure` and ends with the fork's file and line."""
        try:
            with warnings.catch_warnings():  # Old releases use much that torch has deprecated since.
                warnings.filterwarnings("ignore", category=FutureWarning)
                warnings.filterwarnings("ignore", "torch.meshgrid")
                yield
        except (UserCodeError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
            cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            if isinstance(error, SyntaxError):
                places, cause = [*places, (error.filename or "", error.lineno)], f"SyntaxError: {error.msg}"
            own = [(Path(file), line) for file, line in places if Path(file).is_relative_to(self.folder)]
            place = f" ({own[-1][0].relative_to(self.folder).as_posix()}, line {own[-1][1]})" if own else ""
            advice = f". {_install(list(error.needed_for.values()))}" if hasattr(error, "needed_for") else ""
            cause = cause.replace(f"{self.prefix}.", "").replace(str(self.folder), self.name)
            raise UserCodeError(f"{failure}: {cause}{place}{advice}") from error

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self.prefix or not (spec := PathFinder.find_spec(name, path)):
            return None
        if name == f"{self.prefix}.ultralytics.models":  # Its __init__ imports every task, for the sake of one loss.
            spec.loader = None
        elif spec.origin:
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        # What Ultralytics' utilities read describes the machine, and is no input of the network.
        is_utility = _UTILITIES.fullmatch(module.__name__.partition(".")[2])
        vars(module)[READS_KEY] = None if is_utility else self._reads
        exec(_compiled(module.__file__), vars(module))

    def _is_own(self, top_level: str, importer: str | None = None) -> bool:
        """Tell whether the fork has a top-level module: beside its package, or in a folder that it puts on the path."""
        if f"{self.prefix}.{top_level}" in sys.modules or top_level == "ultralytics":
            return True
        places = [Path(place).resolve() for place in sys.path if place.startswith(str(self.folder))] + [self.folder]
        if top_level in self._absent:  # The fork may rely on its author's IDE, which adds folders to sys.path.
            package = self.folder / "ultralytics"
            places += [Path(importer).parent if importer else package, package / "nn", package]
        for place in map(str, places):
            # As in Python, an installed package hides a folder that has no __init__.py.
            if (spec := PathFinder.find_spec(top_level, [place])) and (spec.origin or not find_spec(top_level)):
                self._root.__path__.insert(0, place)
                return True
        return False

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> Any:
        """Stand in for `__import__` in the fork's code."""
        parts, scope = name.split("."), globals or {}
        inner = parts if level else parts[1:] if parts[0] == "ultralytics" else []
        if scope.get("__name__") == f"{self.prefix}.ultralytics" and _NOT_NEEDED & set(inner[:1]):
            return _absent(self, name, "it belongs to the fork's own trainer, which is not loaded here")
        if level:
            module = __import__(name, scope, locals, fromlist, level)
        elif self._is_own(parts[0], scope.get("__file__")):
            module = __import__(f"{self.prefix}.{name}", scope, locals, fromlist)
            module = module if fromlist else sys.modules[f"{self.prefix}.{parts[0]}"]
        elif parts[0] in self._absent:
            self.lacks.add(parts[0])
            return _absent(self, name, f"{parts[0]} is missing. {_install(parts[:1])}")
        else:
            try:
                module = __import__(name, scope, locals, fromlist)
            except ModuleNotFoundError as error:
                lacking = (error.name or name).partition(".")[0]
                if lacking not in sys.modules or lacking in _COMPILED:
                    vars(error)["needed_for"] = {parts[0]: lacking}
                raise
            given = (vars(module).get(each) for each in fromlist or ())
            _registries.update({id(each): each for each in given if type(each).__name__ == "Registry"})
        if self.is_loaded and locals is not globals:
            self.late_imports += [vars(module).get(each) for each in fromlist or ()]
        return self._importlib if module is importlib else module


def _clear_registries() -> None:
    """Take out what earlier copies have registered. Their models have been built."""
    for table in (value for registry in _registries.values() for value in vars(registry).values()):
        for name, value in list(table.items()) if isinstance(table, dict) else ():
            if str(getattr(value, "__module__", "")).startswith(PREFIX):
                del table[name]


def _absent(fork: ForkCopy, name: str, reason: str) -> Any:
    """Make a stand-in for a module. It can be imported from and subclassed, and fails once a network uses it."""

    class Absent(type):
        def __getattr__(cls, attribute: str) -> Any:
            if attribute == "__all__":
                return []
            if attribute.startswith("__"):
                raise AttributeError(attribute)
            return cls()

        def __call__(cls, *arguments: object, **keywords: object) -> Any:
            if fork.is_loaded:
                raise UserError(f"it uses {name}, and {reason.removesuffix('.')}")
            return Absent(name, (), {})

    return Absent(name, (), {})


@cache
def _compiled(path: str) -> CodeType:
    return compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)


@cache
def _unpacked(packed: bytes, package: Path | None) -> Path:
    """Unpack a fork, with links to its other files. A block may load weights from there, and the run records them."""
    folder = Path(mkdtemp(dir=scratch_folder().name)).resolve()
    zipfile.ZipFile(io.BytesIO(packed)).extractall(folder)
    if package:
        places = {package / each.relative_to(folder / "ultralytics"): each for each in folder.glob("ultralytics/**/")}
        for real, copy in (places | {package.parent: folder}).items():
            with suppress(OSError):
                for other in real.iterdir():
                    is_code = other.suffix in (".py", ".pyc", ".so", ".pyd") or any(other.glob("*.py*"))
                    if not (is_code or other.name.startswith(".") or (copy / other.name).exists()):
                        (copy / other.name).symlink_to(other)
    return folder


def _install(packages: Sequence[str]) -> str:
    return f"Run: pip install {' '.join(_PIP_NAMES.get(name, name) for name in packages)}"
