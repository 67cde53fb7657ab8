"""Open the one folder that everything is written under, check its format, and name its parts."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rsrepro.errors import UserError
from rsrepro.files import write_atomically

FORMAT_VERSION = 3
DEFAULT_WORKSPACE = Path("rsrepro-work")
WORKSPACE_VARIABLE = "RSREPRO_WORKSPACE"
_VERSION_FILE = "format-version"
_MOST_IN_USE = 16  # A long Python session releases the workspace that it used longest ago.

_in_use: dict[tuple[int, int], int] = {}  # An open descriptor of each workspace's version file, by device and inode.


class _Folder:
    """A folder of the workspace, which has its attribute's name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, workspace: "Workspace", owner: type) -> Path:
        return workspace.root / self._name


@dataclass(frozen=True)
class Workspace:
    """The paths of a workspace. docs/workspace.md says what each folder holds."""

    root: Path

    splits = _Folder()
    studies = _Folder()  # The study files that `compare` writes.
    requests = _Folder()
    runs = _Folder()
    scenes = _Folder()  # The examples, which are the few validation images that figures show.
    code = _Folder()  # The marks of the code that may be run, and copies to read of other code.
    weights = _Folder()  # Pretrained weights, each file named by its SHA-256.
    reads = _Folder()  # The files and variables that users' code has read, each named by its SHA-256.
    datasets = _Folder()  # Downloads, unpacked archives, tiles and the demo's images.
    report = _Folder()
    exports = _Folder()
    predictions = _Folder()
    tensorboard = _Folder()
    slurm = _Folder()
    cache = _Folder()  # The files that can be deleted and made again.

    @classmethod
    def open(cls, root: Path | str, *, create: bool = False, migrate: bool = True) -> "Workspace":
        """Check the folder's format version, and update that number if it is an earlier one.

        Args:
            root: The workspace's folder.
            create: Make the folder a workspace if it is none yet. Commands that only read leave this off.
            migrate: False for somebody else's workspace, which is read as it is.
        """
        workspace = cls(Path(root).expanduser().resolve())
        if workspace.root.is_file():
            raise UserError(
                f"{workspace.root} is a file, and a workspace is a folder. If it is an archive, unpack it first."
            )
        if workspace.exists:
            version = _read_format(workspace.root / _VERSION_FILE)
            # Earlier records are read as they are. The number only keeps an earlier rsrepro away from later ones.
            if migrate and version < FORMAT_VERSION and os.access(workspace.root, os.W_OK):
                write_atomically(workspace.root / _VERSION_FILE, f"{FORMAT_VERSION}\n")
        elif create:
            _create(workspace)
        _use(workspace.root)
        return workspace

    def __reduce__(self) -> tuple[object, ...]:
        return _in_another_process, (self.root,)

    @contextmanager
    def alone(self) -> Iterator[bool]:
        """Make other processes wait before they open the workspace. Yield False if one has it open already."""
        try:
            yield _use(self.root, alone=True)
        finally:
            _use(self.root)

    @property
    def folders(self) -> list[Path]:
        """List those of its folders that exist."""
        paths = (self.root / name for name, value in vars(Workspace).items() if isinstance(value, _Folder))
        return [path for path in paths if path.exists()]

    @property
    def exists(self) -> bool:
        return (self.root / _VERSION_FILE).exists()

    def require(self) -> None:
        if not self.exists:
            inner = next(self.root.glob(f"*/{_VERSION_FILE}"), None)
            hint = f" Did you mean {inner.parent}?" if inner else ""
            raise UserError(f"{self.root} is not a workspace: it has no {_VERSION_FILE} file.{hint}")

    @property
    def results_only_mark(self) -> Path:
        return self.root / "results-only"

    @property
    def is_results_only(self) -> bool:
        return self.results_only_mark.exists()


def default_workspace() -> Path:
    """Return $RSREPRO_WORKSPACE, or else ./rsrepro-work."""
    return Path(os.environ.get(WORKSPACE_VARIABLE) or DEFAULT_WORKSPACE)


def _use(root: Path, *, alone: bool = False) -> bool:
    """Mark the workspace as in use until this process ends, with a shared lock.

    With `alone`, try for an exclusive lock instead, and return False if another process uses the workspace.
    """
    if sys.platform != "win32":  # Windows does not let a file that is in use be deleted.
        import fcntl

        with suppress(OSError):  # It is no workspace yet, or its file system has no locks and so nothing trains there.
            marker = root / _VERSION_FILE
            key = (found := marker.stat()).st_dev, found.st_ino
            if key not in _in_use:
                _in_use[key] = os.open(marker, os.O_RDWR if os.access(marker, os.W_OK) else os.O_RDONLY)
            _in_use[key] = descriptor = _in_use.pop(key)
            if len(_in_use) > _MOST_IN_USE:
                os.close(_in_use.pop(next(iter(_in_use))))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
            except BlockingIOError:
                return False
    return True


def _in_another_process(root: Path) -> Workspace:
    """Unpickle a workspace and mark it as in use, since a Slurm job outlives the command that submitted it."""
    _use(root)
    return Workspace(root)


def _read_format(marker: Path) -> int:
    text = marker.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not text.isdecimal() or int(text) < 1:
        raise UserError(f"{marker} is damaged. It should hold the workspace's format version, a number from 1.")
    if int(text) > FORMAT_VERSION:
        raise UserError(
            f"The workspace {marker.parent} has format version {text}, and this rsrepro reads up to {FORMAT_VERSION}. "
            "Upgrade rsrepro to open it."
        )
    return int(text)


def _create(workspace: Workspace) -> None:
    root = workspace.root
    taken = [path.name for path in workspace.folders]
    if taken and not workspace.exists:  # Another command may have made the workspace just now.
        raise UserError(
            f"{root} is not a workspace, and already holds {', '.join(taken)}, where rsrepro would write. "
            f"Name a new folder instead, such as --workspace {root / 'rsrepro-work'}"
        )
    write_atomically(root / _VERSION_FILE, f"{FORMAT_VERSION}\n")
