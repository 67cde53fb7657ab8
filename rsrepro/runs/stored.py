"""Give a request the ids of its runs: those of equal runs that the workspace has, and else new ones.

An id is only the name of a folder, and is stored in the request. Whether two runs are equal is decided anew each time,
from what they hold. So the rule for that can be corrected, and no finished run is lost.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from rsrepro.catalog.fork import definitions_digest
from rsrepro.catalog.spec import ForkYaml, Observed
from rsrepro.errors import UserError
from rsrepro.records import digest
from rsrepro.runs.folder import FINAL_STATES, RunFolder, list_runs
from rsrepro.runs.old_formats import is_same_control
from rsrepro.studies.request import Request, RowRuns, RunSpec
from rsrepro.workspace import Workspace

RowKey = tuple[str, str]
"""A dataset and a model's name."""


class StoredRuns:
    """The runs of a workspace, by their content. Nothing is written, and no code of the user's is run.

    Args:
        workspace: Its runs' folders are read.
        requests: Its stored requests, oldest first.
    """

    def __init__(self, workspace: Workspace, requests: Sequence[Request]) -> None:
        self._workspace, self._requests = workspace, requests

    def bind(self, request: Request, observed: Mapping[RowKey, Observed | None] | None = None) -> Request:
        """Return the request with an id for each row of its tables, on each of its splits and seeds.

        Args:
            request: Any ids that it has are replaced.
            observed: What running its models has shown. Any other model gets what was last observed of it, in this
                study if possible.
        """
        request, observed = request.replace(), observed or {}
        seen: dict[str, dict[str, RowRuns]] = defaultdict(dict)
        for dataset, model in _rows_of(request):
            is_given = (dataset, model) in observed
            found = observed[dataset, model] if is_given else self._last_observed(request, dataset, model)
            seen[dataset][model] = RowRuns(observed=found)
        request = request.replace(runs=seen)
        for dataset, model in _rows_of(request):
            ids = {seed: self._id(request.run_spec(model, dataset, seed)) for seed in request.seeds}
            seen[dataset][model] = RowRuns(ids=ids, observed=seen[dataset][model].observed)
        return request.replace(runs=seen)

    def with_ids(self, request: Request) -> Request:
        """Give a request of format 1 or 2, which stored no ids, those of the folders that hold its runs."""
        return request if request.runs else self.bind(request, dict.fromkeys(_rows_of(request)))

    def _id(self, spec: RunSpec) -> str:
        equal = [other for other in self._by_content.get((spec.variant_id, spec.seed), ()) if self._fits(other, spec)]
        if len(equal) > 1:  # They come from two workspaces, or from a release whose ids covered names.
            equal.sort(key=lambda other: (self._work_left(other), other.model.name != spec.model.name))
        if equal:
            return equal[0].id
        return digest([spec.id, spec.variant_id]) if spec.id in self._specs else spec.id

    def _fits(self, stored: RunSpec, spec: RunSpec) -> bool:
        """Compare the widths of two controls, which `variant_id` leaves out."""
        if spec.widths and spec.model.observed and not stored.widths:
            return is_same_control(RunFolder.of(self._workspace, stored.id), spec.model.observed)
        return not spec.widths or spec.widths == stored.widths

    def _work_left(self, spec: RunSpec) -> tuple[bool, bool]:
        folder = RunFolder.of(self._workspace, spec.id)
        return folder.state() not in FINAL_STATES, not folder.checkpoint.exists()

    def _last_observed(self, request: Request, dataset: str, model: str) -> Observed | None:
        if not request.model_spec(model).needs_observing:
            return None
        for key in _unobserved_ids(request, dataset, model):
            if by_study := self._observations.get(key):
                observed = by_study.get(request.study.name, next(reversed(by_study.values())))
                return _if_still_valid(observed, request.model_spec(model).fork)
        return None

    @cached_property
    def _observations(self) -> dict[str, dict[str, Observed | None]]:
        """Return what was last observed of each model, by its `_unobserved_ids` and then by study."""
        found: dict[str, dict[str, Observed | None]] = defaultdict(dict)
        for request in self._requests:
            for dataset in request.splits:
                for model in request.models(dataset):
                    if request.model_spec(model).needs_observing:
                        observed = request.run_spec(model, dataset, 0).model.observed
                        for key in _unobserved_ids(request, dataset, model):
                            found[key][request.study.name] = observed
        return found

    @cached_property
    def _specs(self) -> dict[str, RunSpec]:
        """Return every run that has a folder, by its id."""
        specs = {}
        for folder in list_runs(self._workspace):
            with suppress(UserError):  # The command that uses this run reports the error.
                if (spec := folder.spec()) and spec.id == folder.id:
                    specs[folder.id] = spec
        return specs

    @cached_property
    def _by_content(self) -> dict[tuple[str, int], list[RunSpec]]:
        asked = {spec.id: spec for request in self._requests if request.runs for spec in request.run_specs()}
        found = defaultdict(list)
        for spec in (asked | self._specs).values():  # A folder's own spec wins, since that is what was trained.
            found[spec.variant_id, spec.seed].append(spec)
        return found


def _rows_of(request: Request) -> Iterator[RowKey]:
    """Yield every model of a request's study on each of its splits, whether or not the request trains it."""
    return ((dataset, model) for dataset in request.splits for model in request.study.models | request.only_models)


def _unobserved_ids(request: Request, dataset: str, model: str) -> Iterator[str]:
    """Yield a key for a row's model. For a fork's row, also yield one that all versions of the fork share."""
    spec = request.run_spec(model, dataset, 0)
    versions = [spec.model.custom]
    if fork := spec.model.fork:
        any_version = fork.model_copy(update={"archive": fork.fork_name + fork.name})
        versions.append(tuple(any_version if part is fork else part for part in spec.model.custom))
    for custom in versions:
        identity = spec.model.model_copy(update={"observed": None, "custom": custom}).identity()
        yield digest([spec.split_id, spec.recipe.identity(), identity])


def _if_still_valid(observed: Observed | None, fork: ForkYaml | None) -> Observed | None:
    """Drop what was observed of another version of a fork, unless the text that the row used is still the same."""
    if not (fork and observed and (use := observed.fork)) or use.archive == fork.archive:
        return observed
    if fork.packed and definitions_digest(fork.packed, use.definitions) != use.definitions_digest:
        return None
    return observed.model_copy(update={"by": ""})  # Without `by`, the launcher runs the model again to be sure.
