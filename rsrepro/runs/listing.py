"""List a workspace's runs with their scores and sizes. Only the few values shown are parsed, so this is quick."""

import json
import os
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from rsrepro.errors import UserError, unknown
from rsrepro.files import is_locked
from rsrepro.records import intact_json
from rsrepro.workspace import Workspace

Order = Literal["date", "score", "size", "model", "study", "split", "seed"]

_DECODER = json.JSONDecoder()


class ListedRun(NamedTuple):
    """One run. Its scores are fractions, on the validation images: choosing by them must leave a test set clean."""

    id: str
    model: str
    studies: tuple[str, ...]  # Empty if none uses it.
    split: str  # NAME, or NAME/fold-N.
    seed: int | None
    state: str
    protocol: str  # Its study's, or else strict.
    map50: float | None
    map50_95: float | None
    date: datetime  # When its files were last written.
    bytes: int


class _Use(NamedTuple):
    study: str
    model: str
    protocol: str


def list_runs(
    workspace: Workspace, *, study: str | None, model: str | None, dataset: str | None, seed: int | None, sort: Order
) -> list[ListedRun]:
    """List the runs that fit. `api.runs` describes the arguments."""
    if sort not in get_args(Order):
        raise UserError(unknown("order", sort, get_args(Order)))
    uses, splits = _uses(workspace), _split_names(workspace)
    folders = sorted(workspace.runs.glob("[0-9a-f]" * 16), key=str)
    runs = [run for folder in folders if (run := _read(folder, uses.get(folder.name, []), splits))]
    if study is not None:
        names = {use.study for each in uses.values() for use in each}
        name = _study_name(study, names)
        runs = [run for run in runs if name in run.studies]
    if dataset is not None:
        names = {name.lower() for split in splits.values() for name in (split, split.partition("/")[0])}
        if dataset.lower() not in names:
            raise UserError(unknown("split", dataset, sorted(names)))
        runs = [run for run in runs if dataset.lower() in (run.split.lower(), run.split.lower().partition("/")[0])]
    runs = [run for run in runs if seed in (None, run.seed) and fnmatchcase(run.model, (model or "*").lower())]
    runs.sort(key=lambda run: (run.model, run.split, run.seed or 0))
    keys: dict[Order, Any] = {
        "date": lambda run: -run.date.timestamp(),
        "score": lambda run: 1 if run.map50_95 is None else -run.map50_95,
        "size": lambda run: -run.bytes,
        "model": lambda run: run.model,
        "study": lambda run: run.studies,
        "split": lambda run: run.split,
        "seed": lambda run: run.seed or 0,
    }
    return sorted(runs, key=keys[sort])


def _study_name(text: str, names: set[str]) -> str:
    if found := [name for name in names if name.lower() == text.lower()]:
        return found[0]
    from rsrepro.studies.load import study_name

    if (name := study_name(Path(text))) not in names:
        raise UserError(unknown("study", text, sorted(names)))
    return name


def _uses(workspace: Workspace) -> dict[str, list[_Use]]:
    """Return the rows that each run fills, by its id, with the latest request first."""
    stored = (intact_json(path, path.stem) for path in workspace.requests.glob("*.json"))
    saved = [json.loads(content) for content in stored if content]
    if not all(each["request"].get("runs") for each in saved):
        from rsrepro.runs.requests import list_saved_requests  # An earlier release stored no ids.

        saved = [each.model_dump(mode="json") for each in list_saved_requests(workspace)]
    uses = defaultdict(list)
    for each in sorted(saved, key=lambda each: each["asked_at"], reverse=True):
        study = each["request"]["study"]
        for model, row in (item for rows in each["request"]["runs"].values() for item in rows.items()):
            for run_id in row["ids"].values():
                uses[run_id].append(_Use(study["name"], model, study["protocol"]))
    return uses


def _split_names(workspace: Workspace) -> dict[str, str]:
    names = {}
    for file in workspace.splits.glob("_by-id/*/info.json"):
        with suppress(ValueError, LookupError):
            info = json.loads(file.read_bytes())
            names[file.parent.name] = info["name"] + ("" if info.get("fold") is None else f"/fold-{info['fold']}")
    return names


def _read(folder: Path, uses: list[_Use], splits: dict[str, str]) -> ListedRun | None:
    """Read a run's folder. Return None if it is empty or has just gone."""
    files = {}
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # Training renames files all the time.
                files[entry.name] = entry.stat()
    if not files.keys() - {"claim.lock"}:
        return None
    spec = json.loads(intact_json(folder / "spec.json", folder.name) or b"{}")
    protocol, scores = uses[0].protocol if uses else "strict", {}
    if result := intact_json(folder / "result.json", folder.name):
        # The scores come before the history, which is most of the file.
        head = result[: result.find(b'"history":')].decode()
        state = "diverged" if '"status":"diverged"' in head else "done"
        if (start := head.find(f'"{protocol}":')) >= 0:
            scores = _DECODER.raw_decode(head, start + len(protocol) + 3)[0]
    elif is_locked(folder / "claim.lock"):
        state = "running"
    else:
        state = "failed" if "failure.json" in files else "damaged" if "result.json" in files else "pending"
    written = files.get("result.json") or max(files.values(), key=lambda each: each.st_mtime)
    return ListedRun(
        id=folder.name,
        model=uses[0].model if uses else spec.get("model", {}).get("name", "?"),
        studies=tuple(sorted({use.study for use in uses})),
        split=splits.get(spec.get("split_id", ""), "?"),
        seed=spec.get("seed"),
        state=state,
        protocol=protocol,
        map50=scores.get("map50"),
        map50_95=scores.get("map50_95"),
        date=datetime.fromtimestamp(written.st_mtime).astimezone(),
        bytes=sum(each.st_size for each in files.values()),
    )
