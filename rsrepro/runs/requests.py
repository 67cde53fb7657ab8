"""Store requests, and tell where their runs stand. No result is parsed and no image is read, so this is quick."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from rsrepro.errors import UserError
from rsrepro.records import Record, read_checksummed, write_checksummed
from rsrepro.runs.folder import Progress, RunFolder, RunState
from rsrepro.runs.stored import StoredRuns
from rsrepro.runs.trust import allow
from rsrepro.studies.request import Request, RunSpec
from rsrepro.workspace import Workspace


class SavedRequest(Record):
    """A request as the workspace stores it."""

    asked_at: datetime  # Not the file's time, which a copy or a checkout changes.
    request: Request
    first_asked_at: datetime | None = None  # If it was asked for more than once.
    # An export replaced its study with the current version. Its tries are then in tries.json, and not counted here.
    is_restated: bool = False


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


def save_request(workspace: Workspace, request: Request) -> Request:
    """Store the user's own request as the latest, and return it with its ids. Its code is trusted from now on."""
    request = request if request.runs else stored_runs(workspace).bind(request)
    allow(workspace, [*request.study.models.values(), *(spec.model for spec in request.run_specs())])
    path, now = workspace.requests / f"{request.id}.json", datetime.now(UTC)
    earlier = read_checksummed(path, SavedRequest, path.stem)
    first = earlier and (earlier.first_asked_at or earlier.asked_at)
    write_checksummed(path, SavedRequest(asked_at=now, first_asked_at=first, request=request), path.stem)
    return request


def read_request(path: Path) -> SavedRequest:
    if (saved := read_checksummed(path, SavedRequest, path.stem)) is None:
        raise UserError(
            f"{path} is damaged. Delete it and repeat the training command that made it: "
            "its finished runs are kept, and are not trained again."
        )
    return saved


def request_files(workspace: Workspace) -> list[Path]:
    return sorted(workspace.requests.glob("[0-9a-f]" * 16 + ".json"))


def list_saved_requests(workspace: Workspace) -> list[SavedRequest]:
    """List the stored requests with their runs' ids and their dates, oldest first."""
    saved = sorted(map(read_request, request_files(workspace)), key=lambda entry: entry.asked_at)
    stored = StoredRuns(workspace, [entry.request for entry in saved])
    return [entry.model_copy(update={"request": stored.with_ids(entry.request)}) for entry in saved]


def list_requests(workspace: Workspace) -> list[Request]:
    """List the stored requests with their runs' ids, oldest first."""
    return [entry.request for entry in list_saved_requests(workspace)]


def stored_runs(workspace: Workspace) -> StoredRuns:
    """Index a workspace's runs. A damaged request is passed over, since repeating the command writes it anew."""
    saved = filter(None, (read_checksummed(path, SavedRequest, path.stem) for path in request_files(workspace)))
    return StoredRuns(workspace, [entry.request for entry in sorted(saved, key=lambda entry: entry.asked_at)])


def named_runs(workspace: Workspace, requests: Iterable[Request]) -> set[str]:
    """Return the id of every run that would fill a row of these requests' studies, on their splits and seeds."""
    bound = map(stored_runs(workspace).with_ids, requests)
    rows = (row for request in bound for by_model in request.runs.values() for row in by_model.values())
    return {run_id for row in rows for run_id in row.ids.values()}


def standing_requests(requests: Sequence[Request]) -> list[tuple[Request, list[RunSpec]]]:
    """Pair each request with its runs, leaving out any that a later or larger one for the same study includes."""
    asked = [(request, request.run_specs()) for request in requests]
    keys = [{(request.study.name, spec.id) for spec in specs} for request, specs in asked]
    # Hide a request that another includes. Of equal ones, show the last.
    return [
        entry
        for index, (entry, own) in enumerate(zip(asked, keys, strict=True))
        if own not in keys[index + 1 :] and not any(own < other for other in keys)
    ]


def statuses(workspace: Workspace, specs: Iterable[RunSpec]) -> list[RunStatus]:
    return [RunStatus.of(workspace, spec) for spec in specs]
