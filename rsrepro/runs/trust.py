"""Keep track of which stored code the user has agreed to run.

A run holds its modules' source, and `merge` or a download brings such runs from other people. Code may run if it came
from a file that the user named on this machine, or if they have said so with `rsrepro trust`.
"""

import platform
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import yaml

from rsrepro.catalog.spec import Control, Custom, ModelSpec, UserBlock, UserYaml
from rsrepro.catalog.user_code import UserCode
from rsrepro.errors import UserError
from rsrepro.files import write_atomically
from rsrepro.records import digest
from rsrepro.studies.request import RunSpec
from rsrepro.workspace import Workspace


def allow(workspace: Workspace, models: Iterable[ModelSpec]) -> None:
    """Record the user's consent to run these models' code on this machine."""
    for mark in {_mark(workspace, part) for model in models for part in _parts_with_code(model)}:
        if not mark.exists():
            write_atomically(mark, "")


def trust_run(workspace: Workspace, run: RunSpec) -> Path | None:
    """Allow a run's code. Return the folder to read it in, or None if the run holds no code."""
    allow(workspace, [run.model])
    return _write_for_reading(workspace, run) if _parts_with_code(run.model) else None


def require_consent(workspace: Workspace, run: RunSpec) -> None:
    """Raise a UserError, which says where to read the code, unless all of a run's code may be run."""
    foreign = [part for part in _parts_with_code(run.model) if not _mark(workspace, part).exists()]
    if foreign:
        at_hand = _in_older_study_files(workspace)
        foreign = [part for part in foreign if digest(part.identity()) not in at_hand]
    if foreign:
        command = shlex.join(["rsrepro", "trust", run.id, "--workspace", str(workspace.root)])
        raise UserError(
            f"{run.model.name} holds code that did not come from a file which you named on this machine, and using "
            f"the run would execute it. Read the code in {_write_for_reading(workspace, run)}\n"
            f"If you trust it, say so once: {command}"
        )


def _write_for_reading(workspace: Workspace, run: RunSpec) -> Path:
    """Write out a run's code, and return the folder."""
    folder = workspace.code / run.id
    for number, part in enumerate(_parts_with_code(run.model), 1):
        # The names come from another person, so none of them may act as a path or hide another.
        for index, (name, text) in enumerate(_files_of(part).items(), 1):
            safe_name = re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[-80:]
            write_atomically(folder / f"{number}.{index}-{safe_name}", text)
    return folder


def _files_of(part: UserBlock | UserYaml) -> dict[str, str]:
    files = {"model.yaml": yaml.safe_dump(part.config, sort_keys=False)} if isinstance(part, UserYaml) else {}
    classes: Iterable[UserCode] = part.classes if isinstance(part, UserYaml) else [part]
    for code in classes:
        for name, text in [(code.file_name, code.source), *code.helpers.items()]:
            files[f"{code.attribute}-{name}"] = text
    return files


def _parts_with_code(model: ModelSpec) -> list[UserBlock | UserYaml]:
    """List the model's parts that execute code. A model YAML counts, since Ultralytics evaluates parts of it."""
    parts: list[UserBlock | UserYaml] = []
    for part in model.custom:
        if isinstance(part, Control):
            parts += _parts_with_code(part.of)
        elif isinstance(part, UserBlock) or (isinstance(part, UserYaml) and not part.is_stock):
            parts.append(part)
    return parts


def _mark(workspace: Workspace, part: Custom) -> Path:
    """Return the file that records consent. Its name depends on the machine and user, so a copied one means nothing."""
    machine_id = Path("/etc/machine-id")
    machine = [platform.node(), machine_id.read_bytes().hex() if machine_id.is_file() else "", str(Path.home())]
    return workspace.code / "trusted" / digest([machine, part.identity()])


def _in_older_study_files(workspace: Workspace) -> set[str]:
    """List the code that the study files of format-1 requests still hold. That format did not record consent."""
    from rsrepro.runs.requests import read_request
    from rsrepro.studies.load import load_study

    listed = workspace.format_1_requests
    found = set()
    for name in listed.read_text(encoding="utf-8").split() if listed.exists() else ():
        with suppress(UserError):
            paper = Path(read_request(workspace.requests / Path(name).name).request.paper).expanduser()
            for path in (paper, workspace.root.parent / paper):
                if path.is_file() and not path.resolve().is_relative_to(workspace.root):
                    found |= {digest(part.identity()) for part in load_study(str(path)).custom}
    return found
