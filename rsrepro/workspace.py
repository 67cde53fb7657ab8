"""Open the one folder that everything is written under, check its format, and name its parts."""

import os
from dataclasses import dataclass
from pathlib import Path

from rsrepro.errors import UserError
from rsrepro.files import write_atomically

FORMAT_VERSION = 3
DEFAULT_WORKSPACE = Path("rsrepro-work")
WORKSPACE_VARIABLE = "RSREPRO_WORKSPACE"
_VERSION_FILE = "format-version"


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
    scenes = _Folder()  # The few validation images that figures show.
    code = _Folder()  # The marks of the code that may be run, and copies to read of other code.
    weights = _Folder()  # Pretrained weights, each file named by its SHA-256.
    reads = _Folder()  # The files and variables that users' code has read, each named by its SHA-256.
    datasets = _Folder()  # Downloads, unpacked archives, tiles and the demo's scenes.
    report = _Folder()
    exports = _Folder()
    predictions = _Folder()
    tensorboard = _Folder()
    slurm = _Folder()
    cache = _Folder()  # The files that can be deleted and made again.

    @classmethod
    def open(cls, root: Path | str, *, create: bool = False, migrate: bool = True) -> "Workspace":
        """Check the folder's format, and raise its number if that is an earlier one.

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
        return workspace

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
    taken = [name for name, value in vars(Workspace).items() if isinstance(value, _Folder) and (root / name).exists()]
    if taken and not workspace.exists:  # Another command may have made the workspace just now.
        raise UserError(
            f"{root} is not a workspace, and already holds {', '.join(taken)}, where rsrepro would write. "
            f"Name a new folder instead, such as --workspace {root / 'rsrepro-work'}"
        )
    write_atomically(root / _VERSION_FILE, f"{FORMAT_VERSION}\n")
