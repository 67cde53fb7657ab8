"""Turn a command's options into a `Request` for runs."""

import hashlib
import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from rsrepro.catalog.names import resolve_model
from rsrepro.catalog.spec import ModelSpec, Weights
from rsrepro.errors import UserError
from rsrepro.files import write_atomically
from rsrepro.splits.info import SplitInfo, find_split, list_splits
from rsrepro.studies.load import PAPERS, load_study
from rsrepro.studies.recipe import Recipe, Value, changed, differences
from rsrepro.studies.request import Request
from rsrepro.studies.study import USUAL_COLUMNS, Row, Study, Table
from rsrepro.workspace import Workspace

FIRST_SEED = 96
USUAL_SEEDS = 5
MOST_SEEDS = 1000


def plan(
    workspace: Workspace,
    source: str,
    *,
    ablation: bool = False,
    tables: Sequence[int | str] = (),
    seeds: int | Sequence[int] | None = None,
    datasets: Sequence[str] = (),
    models: Sequence[str] = (),
    settings: Mapping[str, Value] | None = None,
    study: Study | None = None,
) -> Request:
    """Decide which runs a command asks for. `api.plan` describes the arguments.

    `source` is the study as the user named it, and `study` may give it if it has been read already. The workspace gets
    a copy of the study's pretrained weights. For a device that lacks half precision, use the result's `without_amp()`.
    """
    named_seeds = () if seeds is None else _seeds(seeds)
    study = study or load_study(source, workspace)
    recipe = changed(study.recipe, settings or {})
    only_models = named_models(study, models)

    numbers = {study.table(number).number for number in tables or (study.ablations if ablation else ())}
    asked = [table for table in study.tables if table.number in numbers or not numbers]
    wanted = list(dict.fromkeys(dataset for table in asked for dataset in table.datasets))
    splits = _named_splits(workspace, datasets) if datasets else _usual_splits(workspace, wanted)

    extra: list[Table] = []
    for dataset, split in splits.items():
        if dataset not in wanted:
            if tables and wanted and dataset in study.datasets:
                on_it = ", ".join(table.number for table in study.tables if dataset in table.datasets)
                raise UserError(
                    f"No table that you named is on {dataset}: they are on {', '.join(wanted)}. "
                    f"The tables on {dataset} are {on_it}."
                )
            # A dataset outside the tables gets their rows, or the ablation's when no table was named.
            extra += copy_tables(study, asked if tables else map(study.table, study.ablations), split)
        listed = {row.model for table in asked + extra if dataset in table.datasets for row in table.rows}
        if others := [model for model in only_models if model not in listed]:
            extra.append(other_models_table(study, dataset, others))

    def is_filled(table: Table) -> bool:
        has_model = not only_models or any(row.model in only_models for row in table.rows)
        has_split = any(dataset in splits for dataset in table.datasets)
        return table.kind == "setup" or (has_model and has_split)

    request = Request(
        paper=source,
        study=study,
        recipe=recipe,
        overrides=differences(recipe, study.recipe),
        splits=splits,
        missing_datasets=() if datasets else tuple(dataset for dataset in wanted if dataset not in splits),
        seeds=named_seeds or _seeds(usual_seed_count(splits.values())),
        table_numbers=tuple(table.number for table in asked if is_filled(table)),
        extra_tables=tuple(filter(is_filled, extra)),
        only_models=only_models,
        max_det=max_det_for(study, settings or (), splits, recipe),
        study_file="" if source.lower() in PAPERS else _relative(Path(source).expanduser(), workspace.root),
    )
    _keep_weights(workspace, study.models[study.baseline].weights)
    turns_amp_off = study.recipe.amp and not recipe.amp  # Its runs are those of a device without half precision.
    return request.without_amp() if turns_amp_off else request


def other_models_table(study: Study, dataset: str, models: Sequence[str]) -> Table:
    """Make a table of models outside the study's rows, under the baseline that their gains are measured from."""
    return Table(
        number=f"other-{dataset}",
        kind="comparison",
        title=f"Other models on {study.datasets.get(dataset, dataset)}",
        datasets=(dataset,),
        columns=USUAL_COLUMNS,
        rows=tuple(Row(label=model, model=model) for model in dict.fromkeys([study.baseline, *models])),
        baseline=study.baseline,
    )


def usual_seed_count(splits: Iterable[SplitInfo]) -> int:
    """Return five, or two for each fold, so that every image is scored twice. Two folds get three each."""
    folds = math.lcm(*(split.fold_count for split in splits))
    return USUAL_SEEDS if folds == 1 else folds * max(2, math.ceil(USUAL_SEEDS / folds))


def _relative(path: Path, root: Path) -> str:
    """Return a path as seen from the workspace, so that both can be moved together."""
    path = path.resolve()
    return Path(os.path.relpath(path, root) if path.drive == root.drive else path).as_posix()


def _seeds(seeds: int | Sequence[int]) -> tuple[int, ...]:
    """Check a number of seeds, or the seeds themselves, and list them."""
    if isinstance(seeds, int):
        if not 1 <= seeds <= MOST_SEEDS:
            advice = f" To train one certain seed, use --seed {seeds}." if 0 <= seeds < 2**32 else ""
            raise UserError(f"--seeds is how many seeds to run, from 1 to {MOST_SEEDS:,}, and not {seeds}.{advice}")
        return tuple(range(FIRST_SEED, FIRST_SEED + seeds))
    if not 1 <= len(seeds) <= MOST_SEEDS or not all(0 <= seed < 2**32 for seed in seeds):
        raise UserError(f"Name 1 to {MOST_SEEDS:,} seeds, each from 0 to {2**32 - 1}.")
    return tuple(sorted(set(seeds)))


def max_det_for(
    study: Study, overrides: Collection[str], splits: Mapping[str, SplitInfo], recipe: Recipe
) -> dict[str, int]:
    """Return a higher cap on detections for each dataset with a more crowded image, unless the user has set the cap."""
    if study.name in PAPERS or "max_det" in (*study.provenance, *overrides):  # The papers keep Ultralytics' cap.
        return {}
    max_det = recipe.max_det
    most_objects = {dataset: split.most_objects or 0 for dataset, split in splits.items()}
    # A cap of 1.5 times the objects leaves room for false detections among the true ones.
    return {dataset: math.ceil(1.5 * most / 100) * 100 for dataset, most in most_objects.items() if most > max_det}


def _keep_weights(workspace: Workspace, weights: Weights | None) -> None:
    """Copy the weights into the workspace, so that replacing the user's file cannot change a run."""
    if weights and weights.path and workspace.exists:
        content = weights.path.read_bytes()
        if hashlib.sha256(content).hexdigest() != weights.sha256:
            raise UserError(f"{weights.path} changed while it was read. Wait until it is complete.")
        copy = workspace.weights / weights.sha256
        if not copy.is_file() or copy.read_bytes() != content:
            write_atomically(copy, content)


def named_models(study: Study, names: Sequence[str]) -> dict[str, ModelSpec]:
    """Find the models of `--model`. One that is no row gets the study's weights if it has the baseline's network."""
    models: dict[str, ModelSpec] = {}
    baseline = study.models[study.baseline]
    for name in names:
        spec = resolve_model(name, study.custom, baseline)
        if spec.name in study.models:
            spec = study.models[spec.name]
        elif spec.network == baseline.network:
            spec = spec.model_copy(update={"weights": baseline.weights})
        if models.get(spec.name, spec).identity() != spec.identity():
            raise UserError(f"{name} and a different model would both be called {spec.name}. Rename the file.")
        models[spec.name] = spec
    return models


def _named_splits(workspace: Workspace, names: Sequence[str]) -> dict[str, SplitInfo]:
    splits: dict[str, SplitInfo] = {}
    for name in names:
        split = find_split(workspace, name)
        if splits.setdefault(split.dataset, split) != split:
            raise UserError(
                f"{splits[split.dataset].name} and {split.name} are both splits of {split.dataset}, and a table "
                "holds one. Run the command once for each; they are reported apart."
            )
    return splits


def _usual_splits(workspace: Workspace, datasets: Sequence[str]) -> dict[str, SplitInfo]:
    """Choose for each dataset the split that is named after it, or else its only one."""
    present = list_splits(workspace)
    splits = {}
    for dataset in datasets:
        candidates = [split for split in present if split.dataset == dataset]
        candidates = [split for split in candidates if split.name == dataset] or candidates
        if len(candidates) > 1:
            names = ", ".join(split.name for split in candidates)
            raise UserError(f"{dataset} has several splits: {names}. Choose one with --dataset.")
        if candidates:
            splits[dataset] = candidates[0]
    if datasets and not splits:
        others = f", or choose a split with --dataset: {', '.join(split.name for split in present)}" if present else ""
        raise UserError(
            f"There is no split of {' or '.join(datasets)} in {workspace.root}. "
            f"Make one with `rsrepro split {datasets[0]}`{others}."
        )
    return splits


def copy_tables(study: Study, patterns: Iterable[Table], split: SplitInfo) -> list[Table]:
    """Copy tables to another dataset, without their published numbers. Of equal copies, keep the first."""
    tables: dict[object, Table] = {}
    for pattern in patterns:
        if pattern.kind == "setup":
            continue
        rows = tuple(row.model_copy(update={"published": {}, "published_by_class": {}}) for row in pattern.rows)
        subject = pattern.title.removesuffix(f" on {study.datasets[pattern.datasets[0]]}")
        changes = {
            "number": f"{pattern.number}-{split.dataset}",
            "title": f"{subject} on {study.datasets.get(split.dataset, split.dataset)}",
            "datasets": (split.dataset,),
            "rows": rows,
            "classes": {name: name for name in split.classes} if pattern.classes else {},
        }
        content = (pattern.kind, pattern.baseline, *(row.model for row in rows))
        tables.setdefault(content, pattern.model_copy(update=changes))
    return list(tables.values())
