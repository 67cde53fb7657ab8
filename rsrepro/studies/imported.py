"""Join imported runs into the rows of a study, and write the study file that lists them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from rsrepro.catalog.imported import Imported, ImportedRun
from rsrepro.catalog.spec import ForkYaml, UserYaml
from rsrepro.errors import UserError, within
from rsrepro.records import read_checksummed
from rsrepro.studies.recipe import Recipe, differences
from rsrepro.studies.request import RunSpec
from rsrepro.utils import listed
from rsrepro.workspace import Workspace

_HEADING = """\
# `rsrepro import` wrote this study. Edit its labels, captions, columns and rows, and run `rsrepro report`.
# The first row is the baseline. `imported` lists each model's runs, one for each seed.
# `recipe` is the baseline's as far as rsrepro has its keys, and applies only to rows that you add and train here.
"""


class Member(NamedTuple):
    """An imported run, as its folder in the workspace describes it."""

    spec: RunSpec
    part: UserYaml | ForkYaml
    origin: Imported

    @classmethod
    def read(cls, workspace: Workspace, run_id: str) -> "Member":
        is_id = re.fullmatch("[0-9a-f]{16}", run_id)
        spec = read_checksummed(workspace.runs / run_id / "spec.json", RunSpec, run_id) if is_id else None
        if not (
            spec and isinstance(part := next(iter(spec.model.custom), None), UserYaml | ForkYaml) and part.imported
        ):
            raise UserError(f"{workspace.root} has no imported run {run_id}. Import its folder again.")
        return cls(spec.model_copy(update={"stored_id": run_id}), part, part.imported)


class ImportedRow(NamedTuple):
    name: str
    label: str
    members: list[Member]  # By seed.


def imported_models(given: Mapping[str, Sequence[str]], workspace: Workspace | None) -> dict[str, UserYaml | ForkYaml]:
    """Read a study's `imported`, and return each row's network by its name."""
    if given and workspace is None:
        raise UserError("These models were trained elsewhere, and only the commands with a workspace know them.")
    parts: dict[str, UserYaml | ForkYaml] = {}
    identities: list[object] = []
    for name, ids in given.items():
        assert workspace
        with within(name):
            members = sorted((Member.read(workspace, run_id) for run_id in ids), key=lambda each: each.spec.seed)
            for number, member in enumerate(members):
                if problem := _why_apart(members[:number], member):
                    raise UserError(f"The run {member.origin.folder} cannot be averaged with the others: {problem}.")
        first = _fullest(members)
        runs = [ImportedRun(id=each.spec.id, split_id=each.spec.split_id, seed=each.spec.seed) for each in members]
        row = first.origin.model_copy(update={"runs": tuple(runs), "number": identities.count(first.origin.identity())})
        identities.append(first.origin.identity())
        parts[name.lower()] = first.part.model_copy(update={"name": name.lower(), "imported": row})
    return parts


def group_runs(members: Sequence[Member]) -> list[ImportedRow]:
    """Make a row of the runs that differ only in their seed, and put the likeliest baseline first."""
    alike: list[list[Member]] = []
    for member in sorted(members, key=lambda each: "start" not in each.origin.settings):
        fitting = [runs for runs in alike if not _why_apart(runs, member, any_seed=True)]
        if len(fitting) == 1:
            fitting[0].append(member)
        else:
            alike.append([member])
    groups = [group for runs in alike for group in _with_distinct_seeds(runs)]

    def is_stock(group: list[Member]) -> bool:
        return bool(group[0].part.built_in())

    def peers(group: list[Member]) -> int:
        return sum(len(other) for other in groups if not group[0].origin.differences(other[0].origin))

    def is_called_baseline(group: list[Member]) -> bool:
        return any("base" in member.origin.folder.lower() for member in group)

    baseline = max(groups, key=lambda group: (is_called_baseline(group), peers(group), is_stock(group)))
    groups.sort(key=lambda group: group is not baseline)
    rows: list[ImportedRow] = []
    for group in groups:
        label, origin = group[0].part.label, _fullest(group).origin
        if namesake := next((row for row in rows if row.label == label), None):
            changed = [f"{key}={ours}" for key, (ours, _) in origin.differences(namesake.members[0].origin).items()]
            label = f"{label} ({', '.join(changed) if 0 < len(changed) <= 2 else origin.folder})"
        if any(row.label == label for row in rows):
            label = f"{label} {len(rows) + 1}"
        name = re.sub(r"[^\w.]+", "-", label.lower()).strip("-.") + "-imported"
        name += f"-{len(rows) + 1}" * any(row.name == name for row in rows)
        rows.append(ImportedRow(name, label, sorted(group, key=lambda each: each.spec.seed)))
    return rows


def study_text(rows: Sequence[ImportedRow], dataset: str) -> str:
    """Write the study file of some rows, with the folder of each run beside its id."""
    content: dict[str, Any] = {
        "title": "Imported runs",
        "datasets": [dataset],
        "recipe": differences(rows[0].members[0].spec.recipe, Recipe(amp=False)),
        "design": "comparison",
        "rows": [{"model": row.name, "label": row.label} for row in rows],
    }
    lines = ["imported:"]
    for row in rows:
        lines.append(f"  {row.name}:")
        lines += [f"  - '{run.spec.id}'  # {run.origin.folder!r}, seed {run.spec.seed}" for run in row.members]
    return _HEADING + yaml.safe_dump(content, sort_keys=False, allow_unicode=True) + "\n".join(lines) + "\n"


def _why_apart(others: Sequence[Member], member: Member, any_seed: bool = False) -> str:
    """Say, as a clause, why a run is not just another seed of some others. It is empty if it is."""
    for other in others:
        if (other.origin.network, other.origin.classes) != (member.origin.network, member.origin.classes):
            return "it has another network"
        if keys := list(member.origin.differences(other.origin)):
            return f"it differs in {listed(keys)}"
        if other.origin.start_file != member.origin.start_file and other.origin.start_file and member.origin.start_file:
            return "it started from other weights"
        if other.spec.seed == member.spec.seed and not any_seed:
            return f"{other.origin.folder} has the same seed"
    return ""


def _with_distinct_seeds(runs: list[Member]) -> list[list[Member]]:
    """Divide runs into groups in which no seed is repeated.

    Two runs with one seed probably differ in a way that their files do not show, such as an edit to the fork. Runs are
    then grouped only where their folders' names are equal apart from the seed.
    """

    def are_distinct(some: Sequence[Member]) -> bool:
        return len({run.spec.seed for run in some}) == len(some)

    if are_distinct(runs):
        return [runs]
    by_name: dict[str, list[Member]] = {}
    for run in runs:
        by_name.setdefault(re.sub(rf"(?<!\d)0*{run.spec.seed}(?!\d)", "#", run.origin.folder), []).append(run)
    return [group for named in by_name.values() for group in ([named] if are_distinct(named) else [[x] for x in named])]


def _fullest(members: Sequence[Member]) -> Member:
    """Return the run of a row that has the most settings, which is not a resumed one."""
    return max(members, key=lambda member: len(member.origin.settings))
