"""Write a study file: a starter for the user to edit, or the one that `rsrepro compare` stands for."""

import re
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import NamedTuple

import yaml

from rsrepro.catalog.names import split_name
from rsrepro.catalog.yaml_config import local_file
from rsrepro.errors import UserError
from rsrepro.files import write_atomically
from rsrepro.records import digest
from rsrepro.splits.info import find_split
from rsrepro.studies.load import read_study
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
) -> Path:
    """Write a study with a row for each model, of which the first is the baseline, and return its path.

    It lies in the workspace, and names files by their full paths, so `ablate --study` can repeat it from anywhere.
    """
    if len(models) < 2:
        raise UserError("Name a baseline and at least one model to compare with it, as in: yolo11n yolo11n+p2")
    if not datasets:
        raise UserError("Name the split to train on, with --dataset.")
    content: dict[str, object] = {
        "datasets": list(dict.fromkeys(find_split(workspace, name).dataset for name in datasets)),
        "code": [str(path.expanduser().absolute()) for path in code],
        "weights": _absolute_if_exists(str(weights or "")),
        "rows": [{"model": _absolute_model(split_name(name, Path()))} for name in models],
    }
    rows = read_study("comparison", content, Path(), workspace).tables[0].rows
    content["title"] = f"{', '.join(row.label for row in rows[1:])} against {rows[0].label}"
    name = re.sub(r"\W+", "-", "-vs-".join(row.model for row in rows))[:60].strip("-")
    path = workspace.studies / f"{name}-{digest([row.model for row in rows])[:4]}.yaml"
    text = yaml.safe_dump({key: value for key, value in content.items() if value}, sort_keys=False, allow_unicode=True)
    write_atomically(path, f"# `rsrepro compare` writes this file anew each time. To change it, copy it first.\n{text}")
    return path


def _absolute_if_exists(text: str) -> str:
    path = Path(text).expanduser()
    return str(path.absolute()) if text and path.exists() else text


def _absolute_model(words: Sequence[str]) -> str:
    """Join a model's name, with its file by its full path. yolo11s-mine.yaml may stand for yolo11-mine.yaml."""
    files = [word for word in words if word.lower().endswith((".yaml", ".yml")) and local_file(word, Path())]
    return "+".join(str(Path(word).expanduser().absolute()) if word in files else word for word in words)
