"""Find each study that a workspace was asked for, and read it as its file is now. No code of the user's is run."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rsrepro.catalog.names import resolve_model
from rsrepro.catalog.spec import ModelSpec
from rsrepro.errors import UserError
from rsrepro.files import shown_path
from rsrepro.records import digest, read_checksummed, write_checksummed
from rsrepro.runs.requests import SavedRequest
from rsrepro.studies.load import PAPERS, load_study, study_name
from rsrepro.studies.request import Request
from rsrepro.studies.study import Study
from rsrepro.utils import listed
from rsrepro.workspace import Workspace


@dataclass(frozen=True)
class StudySource:
    """A study, with the requests for all its versions. Its screens and its confirmations are sources of their own."""

    study: Study  # As its file is now, or else as it was last stored.
    requests: tuple[Request, ...]  # Oldest first.
    file: Path | None = None  # None for a built-in paper, and where the file is gone.
    problem: str = ""  # Why the file could not be read.

    @property
    def argument(self) -> str:
        """Return what to give `--study` in the current folder. It is empty where nothing would work."""
        if self.file and not self.problem:
            return shown_path(self.file)
        return self.study.name if self.study.name in PAPERS else ""

    def confirmed(self, request: Request) -> list[str]:
        """List the rows that a confirmation asked for, as the study calls them today."""
        rows = {row.model for row in self.study.tables[0].rows[1:]}
        return [name for name in _confirmed(request, self.study) if name in rows]

    def remember(self, workspace: Workspace) -> None:
        """Store the study if it was edited since it was trained, in case its file is later deleted or broken."""
        if self.file and not self.problem:
            path = _remembered_path(workspace, self.study.name, self.requests[-1])
            with suppress(OSError):  # A workspace that cannot be written to still gets its report.
                if path.exists() or self.study.model_dump() != self.requests[-1].study.model_dump():
                    write_checksummed(path, self.study, path.stem)

    def is_called(self, text: str) -> bool:
        """Say whether the value of `--study` means this study, by its file or by its name."""
        path = Path(text).expanduser()
        if path.is_file() and text.lower() not in PAPERS:
            return self.file == path.resolve()
        return text.lower() == self.study.name.lower() or (self.file is None and study_name(path) == self.study.name)


def sources_called(sources: Collection[StudySource], text: str, workspace: Workspace) -> list[StudySource]:
    """Return those that the value of `--study` means, or raise a UserError if it means none."""
    if found := [source for source in sources if source.is_called(text)]:
        return found
    others = f" It holds {listed(sorted({source.study.name for source in sources}))}." if sources else ""
    raise UserError(f"Nothing of {text} was run in {workspace.root}.{others}")


def todays_name(model: ModelSpec, study: Study) -> str:
    """Name a model that was asked for earlier, after the study has perhaps renamed its parts."""
    names, by_content = {part.name for part in study.custom}, {digest(p.identity()): p.name for p in study.custom}
    renamed = {part.name: by_content.get(digest(part.identity())) for part in model.custom if part.name not in names}
    if not renamed or not all(renamed.values()):
        return model.name
    return resolve_model("+".join(renamed.get(part.name) or part.name for part in model.parts), study.custom).name


def list_studies(workspace: Workspace, saved: Sequence[SavedRequest], named: str | None = None) -> list[StudySource]:
    """Group requests by their study, and read each study's file.

    Args:
        workspace: Holds the requests.
        saved: The requests, oldest first.
        named: The value of `--study`. A file that it names stands in for one of the same name that has moved.
    """
    by_name: dict[str, list[tuple[SavedRequest, Path | None]]] = defaultdict(list)
    for each in saved:
        by_name[each.request.study.name].append((each, _file_of(workspace, each.request)))
    given = Path(named or "").expanduser()
    sources = []
    for name, found in by_name.items():
        by_age = sorted(found, key=lambda pair: pair[0].first_asked_at or pair[0].asked_at)
        files: list[Path | None] = list(dict.fromkeys(file for _, file in by_age if file))
        first, *later = files or [None]
        if first is None and given.is_file() and study_name(given) == name:
            first = given.resolve()
        # Of several files with one name, the first keeps it, so that its paths never show another's tables.
        names = {first: name} | {file: _name_with_folders(file, [first, *later]) for file in later}
        for file, own_name in names.items():
            while file != first and own_name in by_name:
                own_name += "-2"
            requests = tuple(each.request for each, its_file in found if (its_file or first) == file)
            for purpose in dict.fromkeys(request.purpose for request in requests):
                sources.append(_read(workspace, tuple(r for r in requests if r.purpose == purpose), file, own_name))
    return sources


def _file_of(workspace: Workspace, request: Request) -> Path | None:
    """Find a request's study file. A results-only workspace is a record, and follows no file."""
    if request.study.name in PAPERS or workspace.is_results_only:
        return None
    typed = Path(request.paper).expanduser()
    if request.study_file:
        places = [workspace.root / request.study_file, *([typed] if typed.is_absolute() else [])]
    else:  # An older request has only the path as it was typed, most likely beside the workspace.
        places = [workspace.root.parent / typed, typed]
    return next((place.resolve() for place in places if os.access(place, os.F_OK) and place.is_file()), None)


def _name_with_folders(file: Path | None, files: Sequence[Path | None]) -> str:
    """Tell a study file from others of its name."""
    assert file
    top = Path(os.path.commonpath([each for each in files if each]))
    return study_name(Path("-".join(file.relative_to(top if file.parent != top else top.parent).parts)))


def _read(workspace: Workspace, requests: tuple[Request, ...], file: Path | None, name: str) -> StudySource:
    study, problem = requests[-1].study, ""
    if file or name in PAPERS:
        try:
            study = load_study(str(file or name), workspace, candidates=_candidates(workspace, requests, file or name))
        except UserError as error:
            problem = str(error).replace(str(file), shown_path(file)) if file else str(error)
    if problem or not (file or name in PAPERS):
        path = _remembered_path(workspace, name, requests[-1])
        with suppress(UserError):  # Another version wrote it.
            study = read_checksummed(path, Study, path.stem) or study
    return StudySource(study.model_copy(update={"name": name}), requests, file, problem)


def _remembered_path(workspace: Workspace, name: str, latest: Request) -> Path:
    """Name the file after the form that was last trained, so that a later training command replaces it."""
    return workspace.cache / "studies" / f"{digest([name, latest.study.model_dump(mode='json')])}.json"


def _candidates(workspace: Workspace, requests: Sequence[Request], file: Path | str) -> list[str] | None:
    """Return what `load_study` takes for these requests. A confirmed row that the study has lost is left out."""
    if requests[-1].purpose != "confirm":
        return [] if requests[-1].purpose == "screen" else None
    today = requests[-1].study
    with suppress(UserError):
        today = load_study(str(file), workspace, candidates=[])
    names = list(dict.fromkeys(name for request in requests for name in _confirmed(request, today)))
    kept = []
    for name in names:
        with suppress(UserError):
            load_study(str(file), workspace, candidates=[name])
            kept.append(name)
    return kept or names


def _confirmed(request: Request, today: Study) -> list[str]:
    models = request.models(next(iter(request.splits)))
    return [todays_name(request.model_spec(model), today) for model in models if model != request.study.baseline]
