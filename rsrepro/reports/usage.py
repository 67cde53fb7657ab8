"""Tell which requests and runs each study uses, so that `clean` keeps all that a report or a command would."""

from collections import defaultdict
from collections.abc import Callable

from rsrepro.catalog.spec import ForkYaml, UserYaml
from rsrepro.reports.gather import list_experiments
from rsrepro.reports.sources import StudySource, list_studies, sources_called
from rsrepro.runs.clean import Cleaning, plan_cleaning, remove
from rsrepro.runs.folder import list_runs
from rsrepro.runs.requests import SavedRequest, list_saved_requests, named_runs, read_request, request_files
from rsrepro.studies.study import Study
from rsrepro.workspace import Workspace


def find_study(workspace: Workspace, text: str) -> tuple[list[StudySource], dict[str, SavedRequest]]:
    """Find a study by its file or name. Return its test, screen and confirmation, and its requests by stem."""
    workspace.require()
    saved = list_saved_requests(workspace)
    found = sources_called(list_studies(workspace, saved, text), text, workspace)
    own = {id(request) for source in found for request in source.requests}
    keys = {(each.asked_at, each.request.paper) for each in saved if id(each.request) in own}
    stored = {path.stem: read_request(path) for path in request_files(workspace)}
    return found, {stem: each for stem, each in stored.items() if (each.asked_at, each.request.paper) in keys}


def imported_runs(study: Study) -> set[str]:
    """Return the ids that a study lists under `imported`. It cannot be read without them, even those in no row."""
    origins = (part.imported for part in study.custom if isinstance(part, UserYaml | ForkYaml))
    return {run.id for origin in origins if origin for run in origin.runs}


def clean(
    workspace: Workspace, runs: bool, weights: bool, study: str | None, confirm: Callable[[Cleaning], bool]
) -> Cleaning:
    """Remove what the workspace does not need. `api.clean` describes the arguments."""
    workspace.require()
    only = study and {find_study(workspace, study)[0][0].study.name}
    with workspace.alone() as is_alone:
        # An earlier release, and any release on Windows, locks only the runs that it trains.
        if not is_alone or any(folder.state() == "running" for folder in list_runs(workspace)):
            return Cleaning(is_busy=True)
        users, starts = _users(workspace) if runs or weights else ({}, set())

        def loses_weights(run_id: str) -> bool:
            return weights and run_id not in starts and (not only or users.get(run_id) == only)

        cleaning = plan_cleaning(workspace, {*users, *starts} if runs else None, loses_weights)
        if not confirm(cleaning):
            return Cleaning()
        remove(workspace, cleaning)
        return cleaning


def _users(workspace: Workspace) -> tuple[dict[str, set[str]], set[str]]:
    """Return the studies that use each run, in any of their versions, and the runs whose weights they start from."""
    users, starts = defaultdict(set), set()
    for source in list_studies(workspace, list_saved_requests(workspace)):
        for run_id in named_runs(workspace, source.requests) | imported_runs(source.study):
            users[run_id].add(source.study.name)
        for study in (source.study, *(request.study for request in source.requests)):
            weights = [model.weights for model in study.models.values() if model.weights]
            starts |= {each.file_name.partition("/")[0] for each in weights}
            starts |= {each.path.parent.name for each in weights if each.path}
    for experiment in list_experiments(workspace, history=True):
        for run in experiment.all_runs:
            users[run.spec.id].add(experiment.study.name)
    return users, starts
