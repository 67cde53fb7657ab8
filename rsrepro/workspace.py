"""Open the one folder that everything is written under, name its parts, and migrate it from an earlier format."""

import os
from dataclasses import dataclass
from pathlib import Path

from rsrepro.errors import UserError
from rsrepro.files import write_atomically

FORMAT_VERSION = 2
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
    datasets = _Folder()  # Downloads, unpacked archives, tiles and the demo's scenes.
    report = _Folder()
    exports = _Folder()
    predictions = _Folder()
    tensorboard = _Folder()
    slurm = _Folder()
    cache = _Folder()  # The files that can be deleted and made again.

    @classmethod
    def open(cls, root: Path | str, *, create: bool = False, migrate: bool = True) -> "Workspace":
        """Check the folder's format, and migrate it if that is an earlier one.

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
            if migrate and os.access(workspace.root, os.W_OK):
                _migrate(workspace, version)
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

    @property
    def format_1_requests(self) -> Path:
        """The list of the requests that were made before consent to run code was recorded."""
        return self.code / "format-1-requests.txt"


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


def _migrate(workspace: Workspace, version: int) -> None:
    """Bring a workspace of an earlier format up to this one.

    A step only adds files, and the format's number is raised after it. So a step that is killed loses nothing, and is
    simply done again. Records and weights are never rewritten: a field that an old record lacks takes its default, and
    old weights are renamed as they are read.
    """
    step_from = {1: _list_format_1_requests}
    for earlier in range(version, FORMAT_VERSION):
        step_from[earlier](workspace)
        write_atomically(workspace.root / _VERSION_FILE, f"{earlier + 1}\n")


def _list_format_1_requests(workspace: Workspace) -> None:
    """List the requests, whose study files may show whose code the runs hold. Format 1 did not record that."""
    names = "".join(f"{path.name}\n" for path in sorted(workspace.requests.glob("*.json")))
    if names and not workspace.is_results_only:
        write_atomically(workspace.format_1_requests, names)
