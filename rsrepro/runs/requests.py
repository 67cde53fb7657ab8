"""Store requests, and tell where their runs stand. No result is parsed and no image is read, so this is quick."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from rsrepro.errors import UserError
from rsrepro.records import Record, read_checksummed, write_checksummed
from rsrepro.runs.folder import Progress, RunFolder, RunState
from rsrepro.runs.trust import allow
from rsrepro.studies.request import Request, RunSpec
from rsrepro.workspace import Workspace


class SavedRequest(Record):
    """A request as the workspace stores it."""

    asked_at: datetime  # Not the file's time, which a copy or a checkout changes.
    request: Request


@dataclass(frozen=True)
class RunStatus:
    """A run with its folder and its present state."""

    spec: RunSpec
    folder: RunFolder
    state: RunState

    @staticmethod
    def of(workspace: Workspace, spec: RunSpec) -> "RunStatus":
        folder = RunFolder.of(workspace, spec.id)
        return RunStatus(spec, folder, folder.state())

    @property
    def progress(self) -> Progress | None:
        """Return how far the run has come, if it is under way or has a checkpoint to resume from."""
        return self.folder.progress() if self.state == "running" or self.folder.checkpoint.exists() else None


def save_request(workspace: Workspace, request: Request) -> None:
    """Store the user's own request as the latest, and trust its code, since the user has named those files."""
    allow(workspace, [*request.study.models.values(), *request.only_models.values()])
    store_request(workspace, SavedRequest(asked_at=datetime.now(UTC), request=request), replace=True)


def store_request(workspace: Workspace, saved: SavedRequest, *, replace: bool) -> None:
    """Write a request under its id. Without `replace`, one that is stored already keeps its time."""
    path = workspace.requests / f"{saved.request.id}.json"
    if replace or not path.exists():
        write_checksummed(path, saved, path.stem)


def read_request(path: Path) -> SavedRequest:
    if (saved := read_checksummed(path, SavedRequest, path.stem)) is None:
        raise UserError(
            f"{path} is damaged. Delete it and repeat the ablate or reproduce command that made it: "
            "its finished runs are kept, and are not trained again."
        )
    return saved


def request_files(workspace: Workspace) -> list[Path]:
    return sorted(workspace.requests.glob("[0-9a-f]" * 16 + ".json"))


def list_requests(workspace: Workspace) -> list[Request]:
    """List the stored requests, oldest first."""
    saved = [read_request(path) for path in request_files(workspace)]
    return [entry.request for entry in sorted(saved, key=lambda entry: entry.asked_at)]


def standing_requests(requests: Sequence[Request]) -> list[tuple[Request, list[RunSpec]]]:
    """Pair each request with its runs, leaving out any that a later or larger one for the same study includes."""
    asked = [(request, request.run_specs()) for request in requests]
    keys = [{(request.study.name, spec.id) for spec in specs} for request, specs in asked]
    # Of requests for the same runs the last one stands, and none stands whose runs are a part of another's.
    return [
        entry
        for index, (entry, own) in enumerate(zip(asked, keys, strict=True))
        if own not in keys[index + 1 :] and not any(own < other for other in keys)
    ]


def statuses(workspace: Workspace, specs: Iterable[RunSpec]) -> list[RunStatus]:
    return [RunStatus.of(workspace, spec) for spec in specs]
