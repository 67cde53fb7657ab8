"""Find the finished run that a user means."""

import re
from collections.abc import Sequence
from contextlib import suppress

from rsrepro.catalog.names import resolve_model
from rsrepro.errors import UserError
from rsrepro.records import digest
from rsrepro.runs.folder import list_runs
from rsrepro.runs.requests import list_requests
from rsrepro.splits.info import find_fold, split_info
from rsrepro.studies.request import RunSpec
from rsrepro.utils import indented
from rsrepro.workspace import Workspace

MAX_LISTED = 30


def find_run(
    workspace: Workspace,
    run: str,
    *,
    dataset: str | None = None,
    seed: int | None = None,
    preferred_split_id: str | None = None,
    among: Sequence[RunSpec] = (),
) -> RunSpec:
    """Find one finished run. Of runs that differ only in their seed, the lowest seed is chosen, never the best score.

    Args:
        workspace: Where to look.
        run: A model's name, or a run's id, or the first four or more digits of an id.
        dataset: The name of the split that it must have been trained on.
        seed: The seed that it must have.
        preferred_split_id: If some of the runs that fit were trained on this split, the others are passed over.
        among: Look only at these runs, under the names that they have here.

    Returns:
        The run's spec. If no run fits, or several do, a UserError lists the candidates.
    """
    trained = {
        folder.id: spec for folder in list_runs(workspace) if folder.state() == "done" and (spec := folder.spec())
    }
    finished = list(trained.values())
    with suppress(UserError):  # A run also goes by the names that later requests gave it.
        asked = (spec for request in list_requests(workspace) for spec in request.run_specs())
        finished += [spec for spec in asked if spec.id in trained and spec.model.name != trained[spec.id].model.name]
    finished = [spec for spec in among if spec.id in trained] or finished
    if not finished:
        raise UserError(f"{workspace.root} has no finished run. Train one with `rsrepro ablate`.")
    names = {run.lower()}
    for custom in {spec.model.custom for spec in finished}:
        with suppress(UserError):
            names.add(resolve_model(run, custom).name)
    named = [spec for spec in finished if spec.model.name in names]
    if not named and re.fullmatch("[0-9a-f]{4,}", run):
        named = [spec for spec in finished if spec.id.startswith(run)]
    if not named:
        models = ", ".join(sorted({spec.model.name for spec in finished}))
        raise UserError(f"No finished run has the model or id {run!r}. These models have one: {models}.")

    named = list({spec.id: spec for spec in reversed(named)}.values())[::-1]
    split_ids = [fold.id for fold in find_fold(workspace, dataset).each_fold] if dataset else []
    matches = [spec for spec in named if (spec.split_id in split_ids or not dataset) and seed in (None, spec.seed)]
    if not matches:
        raise UserError(f"No finished run of {run} has that split and seed. It has:{_listing(workspace, named)}")
    matches = [spec for spec in matches if spec.split_id == preferred_split_id] or matches
    lowest_seeds: dict[str, RunSpec] = {}
    for spec in sorted(matches, key=lambda spec: spec.seed):
        split = split_info(workspace, spec.split_id)
        whole = spec.split_id if split.fold is None else split.name  # Each fold has some of the seeds.
        lowest_seeds.setdefault(digest([whole, spec.recipe.identity(), spec.model.network_identity()]), spec)
    candidates = list(lowest_seeds.values())
    if len(candidates) > 1:
        raise UserError(f"{run} fits several runs. Give the id of one instead:{_listing(workspace, candidates)}")
    return candidates[0]


def run_classes(workspace: Workspace, spec: RunSpec) -> tuple[str, ...]:
    """Name a run's classes, in the order of its network's outputs."""
    return spec.model.imported.classes if spec.model.imported else split_info(workspace, spec.split_id).classes


def describe_run(workspace: Workspace, spec: RunSpec) -> str:
    """Name a run by its id, model, split and seed."""
    return f"{spec.id} ({spec.model.name} on {split_info(workspace, spec.split_id).name}, seed {spec.seed})"


def _listing(workspace: Workspace, specs: Sequence[RunSpec]) -> str:
    """List the runs one to a line, with the recipe's values where they differ."""
    varying = [key for key, value in specs[0].recipe if any(getattr(spec.recipe, key) != value for spec in specs)]
    lines = [
        describe_run(workspace, spec) + "".join(f" {key}={getattr(spec.recipe, key)}" for key in varying)
        for spec in specs
    ]
    return indented(lines, MAX_LISTED)
