"""Write a study file: a starter for the user to edit, or the one that `rsrepro compare` stands for."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import yaml

from rsrepro.catalog.fork import scaled_file
from rsrepro.catalog.names import split_name
from rsrepro.errors import UserError
from rsrepro.files import write_atomically
from rsrepro.records import digest
from rsrepro.splits.info import find_split
from rsrepro.studies.load import check_study_name, load_study, read_study
from rsrepro.studies.study import Study, weights_name
from rsrepro.utils import listed
from rsrepro.workspace import Workspace

_TEMPLATES = Path(__file__).with_name("templates")


class Starter(NamedTuple):
    """The files of a new study."""

    study: Path
    block: Path


def new_study(path: Path | str) -> Starter:
    """Write the study file, with `.yaml` added if it lacks that, and the block beside it. Nothing is overwritten."""
    study = Path(path).expanduser()
    if study.is_dir():
        study /= "my-study"
    if study.suffix.lower() not in (".yaml", ".yml"):
        study = study.with_name(f"{study.name}.yaml")
    block = study.with_name(re.sub(r"\W", "_", study.stem) + "_block.py")
    for target in (study, block):
        if target.exists():
            raise UserError(f"{target} exists already. Choose another name, or delete it first.")
    for target, template in ((block, "block.py.in"), (study, "study.yaml.in")):
        text = (_TEMPLATES / template).read_text(encoding="utf-8")
        write_atomically(target, Template(text).substitute(block_file=block.name))
    return Starter(study, block)


def write_comparison(
    workspace: Workspace,
    models: Sequence[str],
    datasets: Sequence[str],
    code: Sequence[Path] = (),
    weights: Path | str | None = None,
    *,
    name: str | None = None,
    fork: Path | str | None = None,
) -> tuple[Study, Path]:
    """Make a study with a row for each model, of which the first is the baseline, and write it as a study file.

    The file lies in the workspace and has full paths, so `ablate --study` and `report` can read it from anywhere.
    Without a `name`, the study is named after its models.
    """
    if len(models) < 2:
        raise UserError("Name a baseline and at least one model to compare with it, as in: yolo11n yolo11n+p2")
    if not datasets:
        raise UserError("Name the split to train on, with --dataset.")
    check_study_name(name)
    names = [_absolute_model(split_name(model, Path())) for model in models]
    content: dict[str, Any] = {
        "datasets": [find_split(workspace, split).dataset for split in datasets],
        "code": [str(path.expanduser().absolute()) for path in code],
        "fork": str(Path(fork).expanduser().absolute()) if fork else "",
        "weights": _absolute_if_exists(str(weights or "")),
        "design": "comparison",
        "rows": [{"model": model} for model in names],
    }
    study = read_study("comparison", content, Path(), workspace)
    (baseline, *others), start = study.tables[0].rows, study.models[study.baseline].weights
    title = f"{listed(row.label for row in others)} against {baseline.label}"
    if start:
        # Many files are called best.pt, so one within the project is shown with its folders.
        path, project = Path(content["weights"]), workspace.root.parent
        is_near = path.is_file() and path.is_relative_to(project) and not path.is_relative_to(workspace.root)
        title += f", from {path.relative_to(project).as_posix() if is_near else weights_name(start)}"
    content["title"] = title

    if name is None:
        words = "-vs-".join(row.model for row in (baseline, *others)) + (f"-from-{start.file_name}" if start else "")
        name = re.sub(r"\W+", "-", words)[:60].strip("-")
        # Two files may have one name, so their paths are hashed too. These are relative, since a project may move.
        given = (*names, *content["code"], content["fork"], content["weights"])
        files = [word for word in given if Path(word).is_absolute()]
        if files or start or len(words) > 60:
            root = workspace.root
            paths = (os.path.relpath(file, root) if Path(file).drive == root.drive else file for file in files)
            name += "-" + digest([words, *paths])[:6]
    path = workspace.studies / f"{name}.yaml"
    with suppress(UserError):  # The same comparison on another dataset adds a table.
        content["datasets"][:0] = load_study(str(path), workspace).datasets
    content["datasets"] = list(dict.fromkeys(content["datasets"]))
    text = yaml.safe_dump({key: value for key, value in content.items() if value}, sort_keys=False, allow_unicode=True)
    write_atomically(path, f"# `rsrepro compare` writes this file anew each time. To change it, copy it first.\n{text}")
    return read_study(name, content, Path(), workspace), path


def _absolute_if_exists(text: str) -> str:
    path = Path(text).expanduser()
    return str(path.absolute()) if text and path.exists() else text


def _absolute_model(words: Sequence[str]) -> str:
    """Join a model's name, with its file by its full path. yolo11s-mine.yaml may stand for yolo11-mine.yaml."""
    files = [
        word for word in words if word.lower().endswith((".yaml", ".yml")) and scaled_file(Path(word).expanduser())
    ]
    return "+".join(str(Path(word).expanduser().absolute()) if word in files else word for word in words)
