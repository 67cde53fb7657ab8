"""Keep track of which stored code the user has agreed to run.

A run holds its modules' source, and `merge` or a download brings such runs from other people. Code may run if it came
from a file that the user named on this machine, or if they have said so with `rsrepro trust`.
"""

import platform
import re
import shlex
import zipfile
from collections.abc import Iterable
from pathlib import Path

import yaml

from rsrepro.catalog.spec import Control, ForkYaml, ModelSpec, UserBlock, UserYaml
from rsrepro.catalog.syntax import outline
from rsrepro.catalog.user_code import UserCode
from rsrepro.errors import UserError
from rsrepro.files import write_atomically
from rsrepro.records import digest
from rsrepro.studies.request import RunSpec
from rsrepro.workspace import Workspace

WithCode = UserBlock | UserYaml | ForkYaml


def allow(workspace: Workspace, models: Iterable[ModelSpec]) -> None:
    """Record the user's consent to run these models' code on this machine."""
    for mark in {mark for model in set(models) for mark in _marks(workspace, model)}:
        if not mark.exists():
            write_atomically(mark, "")


def trust_run(workspace: Workspace, run: RunSpec) -> Path | None:
    """Allow a run's code. Return the folder to read it in, or None if the run holds no code."""
    allow(workspace, [run.model])
    return _write_for_reading(workspace, run) if _parts_with_code(run.model) else None


def require_consent(workspace: Workspace, run: RunSpec) -> None:
    """Raise a UserError, which says where to read the code, unless all of a run's code may be run."""
    if not all(mark.exists() for mark in _marks(workspace, run.model)):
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
    if fork := run.model.fork:
        try:
            with zipfile.ZipFile(workspace.reads / fork.archive) as archive:
                archive.extractall(folder / "fork")
        except (OSError, zipfile.BadZipFile) as error:
            raise UserError(
                f"This workspace has no intact copy of the fork {fork.fork_name}. Merge the one that trained the run."
            ) from error
    if run.model.observed and run.model.observed.reads:
        reads = run.model.observed.model_dump(include={"files", "variables"})
        heading = f"# The code also reads these. Each content is in {workspace.reads}, under its hash.\n"
        write_atomically(folder / "reads.yaml", heading + yaml.safe_dump(reads))
    return folder


def _files_of(part: WithCode) -> dict[str, str]:
    if isinstance(part, ForkYaml):
        return {part.file_name: part.text}
    files = {"model.yaml": yaml.safe_dump(part.config, sort_keys=False)} if isinstance(part, UserYaml) else {}
    classes: Iterable[UserCode] = part.classes if isinstance(part, UserYaml) else [part]
    for code in classes:
        for name, text in [(code.file_name, code.source), *code.helpers.items()]:
            files[f"{code.attribute}-{name}"] = text
    return files


def _parts_with_code(model: ModelSpec) -> list[WithCode]:
    """List the model's parts that execute code. A model YAML counts, since Ultralytics evaluates parts of it."""
    parts: list[WithCode] = []
    for part in model.custom:
        if isinstance(part, Control):
            parts += _parts_with_code(part.of)
        elif isinstance(part, UserBlock | ForkYaml) or (isinstance(part, UserYaml) and not part.is_stock):
            parts.append(part)
    return parts


def _marks(workspace: Workspace, model: ModelSpec) -> list[Path]:
    """List the files that record consent. Their names hash the machine and user, so copies give no consent."""
    machine_id = Path("/etc/machine-id")
    machine = [platform.node(), machine_id.read_bytes().hex() if machine_id.is_file() else "", str(Path.home())]
    # What the code reads can be code too, as a pickle is.
    contents = [*map(_content, _parts_with_code(model)), *(model.observed.reads if model.observed else ())]
    return [workspace.code / "trusted" / digest([machine, content]) for content in contents]


def _content(part: WithCode) -> object:
    """Describe all that a part executes. Workspaces hold marks made from this, so its form must stay."""
    if isinstance(part, ForkYaml):
        return part.identity()
    if isinstance(part, UserBlock):
        return [part.slot, part.attribute, outline(part.needed()), *part.place_identity(), *part.imports_identity()]
    classes = [[code.attribute, outline(code.needed()), *code.imports_identity()] for code in part.classes]
    return [part.config, *classes] if classes else part.config
