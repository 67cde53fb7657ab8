"""Write one study for a reviewer: its file and code, its splits' lists, results, detections, tables and a README."""

import shlex
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from rsrepro.catalog.spec import ModelSpec
from rsrepro.catalog.withhold import without_source
from rsrepro.errors import UserError
from rsrepro.files import file_sha256, replacing, write_atomically
from rsrepro.reports.commands import confirmations, set_options
from rsrepro.reports.experiment import Experiment
from rsrepro.reports.gather import lacks_amp, list_experiments, other_models
from rsrepro.reports.sources import StudySource
from rsrepro.reports.usage import find_study, imported_runs
from rsrepro.reports.write import write_report
from rsrepro.runs.folder import RunFolder
from rsrepro.runs.merge import Publication, merge
from rsrepro.runs.requests import SavedRequest, stored_runs
from rsrepro.runs.tries import carry_tries
from rsrepro.splits.info import SplitInfo, split_command
from rsrepro.splits.merge import copy_split
from rsrepro.studies.load import load_study
from rsrepro.studies.portable import PortableStudy, portable_study
from rsrepro.studies.recipe import changed
from rsrepro.studies.request import Request, RunSpec
from rsrepro.studies.study import Study
from rsrepro.utils import OnProgress, indented, listed
from rsrepro.workspace import DEFAULT_WORKSPACE, Workspace

_RESULTS, _AGAIN, _TABLES = str(DEFAULT_WORKSPACE), "again", "tables"


@dataclass(frozen=True)
class Package:
    """What `export --study` wrote."""

    folder: Path
    runs: int
    code: dict[str, str]  # What each file of the user's discloses, by its path in the folder.
    warnings: tuple[str, ...]


class LargeFiles(NamedTuple):
    """Which of the runs' large files go into a package. The tables need neither."""

    weights: bool
    detections: bool


def export_study(
    workspace: Workspace, text: str, folder: Path | None, large: LargeFiles, on_progress: OnProgress
) -> Package:
    """Write the package into a new or empty folder, by default under exports/. It appears only once it is checked."""
    sources, requests = find_study(workspace, text)
    name, file = sources[0].study.name, sources[0].file
    if unread := [source for source in sources if not source.argument]:
        raise UserError(unread[0].problem or f"The file of {name} is gone. Give its new path with --study.")
    experiments = [
        each for each in list_experiments(workspace, named=text) if each.study.name == name and each.has_results
    ]
    if not experiments:
        raise UserError(f"No finished run fits {name} as its file is now, so there is nothing to export.")
    if replaced := [split for each in experiments for split in each.replaced_splits]:
        raise UserError(f"The name {replaced[0]} now belongs to another split. Make the study's split again first.")
    folder = (folder or workspace.exports / name).resolve()
    is_empty = folder.is_dir() and all(each.name.startswith(".exporting-") for each in folder.iterdir())
    if folder.exists() and not is_empty:
        raise UserError(f"{folder} already holds something. Export to a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".exporting-") as scratch:
        portable = _write(workspace, Path(scratch), sources, requests, experiments, large, on_progress)
        for child in Path(scratch).iterdir():
            child.rename(folder / child.name)
    places = [workspace.root.parent, Path.home(), *([file.parent] if file else [])]
    return Package(folder, len(_finished(experiments)), portable.contents, tuple(_paths_found(folder, places)))


def _write(
    workspace: Workspace,
    folder: Path,
    sources: Sequence[StudySource],
    requests: dict[str, SavedRequest],
    experiments: Sequence[Experiment],
    large: LargeFiles,
    on_progress: OnProgress,
) -> PortableStudy:
    name, file, results = sources[0].study.name, sources[0].file, Workspace.open(folder / _RESULTS, create=True)
    runs = _finished(experiments)
    models = [spec.model for spec in runs.values()]
    portable = (
        portable_study(file, [each.study for each in sources], models, workspace.reads) if file else PortableStudy()
    )
    for path, content in portable.files.items():
        if path.partition("/")[0] in (_RESULTS, _AGAIN, _TABLES, "README.md"):
            raise UserError(f"The study uses {path}, and the export needs that name for itself. Rename it.")
        write_atomically(folder / path, content)
    if portable.weights:
        with portable.weights[1].open("rb") as reading, replacing(folder / portable.weights[0]) as writing:
            shutil.copyfileobj(reading, writing)
    argument = f"{name}.yaml" if file else name
    # A study that lists imported runs can be read only beside them. Their records hold their networks.
    if imported := imported_runs(sources[0].study):
        merge(workspace, results, on_progress, Publication({}, shown=lambda spec: spec, run_ids=imported))
        portable.contents[f"{_RESULTS}/runs/"] = "the model files of the imported runs"
    with chdir(folder):  # So that the stored messages and commands hold no path of this machine.
        stored, restated, exported = stored_runs(workspace), {}, dict[str, ModelSpec]()
        for source in sources:
            purpose, rows = source.requests[-1].purpose, [row.model for row in source.study.tables[0].rows]
            study = load_study(argument, results, candidates={"screen": [], "confirm": rows}.get(purpose))
            exported |= study.models
            for saved in (saved for saved in requests.values() if saved.request.purpose == purpose):
                own = [study.baseline, *source.confirmed(saved.request)] if purpose == "confirm" else []
                ids = stored.bind(_restated(saved.request, source.study, argument, own)).runs
                request = _restated(saved.request, study, argument, own).replace(runs=ids)
                restated[request.id] = saved.model_copy(update={"request": request, "is_restated": True})

        def with_exported_code(spec: RunSpec) -> RunSpec:
            """Give a run the code that the folder holds anyway. It may have been trained under other names."""
            if spec.id in imported:
                return spec
            if (today := exported.get(runs[spec.id].model.name)) is None:
                return without_source(spec)
            model = spec.model.model_copy(update={"name": today.name, "custom": today.custom})
            return spec.model_copy(update={"model": model})

        publication = Publication(
            restated, lambda spec: large.detections, large.weights, with_exported_code, runs.keys()
        )
        if damage := merge(workspace, results, on_progress, publication).damage:
            raise UserError(f"Nothing was exported, since some files are damaged:{indented(damage, 10)}")
        # A screen must know which candidates failed. Their errors may hold paths, and are not exported.
        for run in (run for each in experiments if each.purpose == "screen" for run in each.all_runs):
            if run.state == "failed":
                RunFolder.of(results, run.spec.id).begin(without_source(run.spec))
                RunFolder.of(results, run.spec.id).fail("It failed in the screen.")
        if large.weights:
            _add_inputs(workspace, results, models)
            if forks := sorted({model.fork.fork_name for model in models if model.fork and model.imported}):
                portable.contents[f"{_RESULTS}/reads/"] = f"the whole of each imported run's fork: {listed(forks)}"
        _require_same_numbers(experiments, list_experiments(results))
        write_report(results, figures=False, on_progress=on_progress)
    results.report.rename(folder / _TABLES)
    shutil.rmtree(results.cache, ignore_errors=True)
    if portable.weights and not large.weights:
        (folder / portable.weights[0]).unlink()

    splits = {split.id: split for each in experiments for split in each.splits.values()}
    again = Workspace.open(folder / _AGAIN, create=True)
    for split_id in splits:
        copy_split(results, again, split_id, results_only=True)
    carry_tries(results, again)
    write_atomically(folder / "README.md", _readme(experiments, list(splits.values()), argument, portable, large))
    return portable


def _finished(experiments: Sequence[Experiment]) -> dict[str, RunSpec]:
    return {run.spec.id: run.spec for each in experiments for run in each.all_runs if run.result}


def _restated(request: Request, study: Study, argument: str, confirmed: Sequence[str]) -> Request:
    """Put today's study into a request, since an earlier version may hold modules that the user wants to keep private.

    For a confirmation, `study` has the rows of all confirmations, and `confirmed` names those of this one.
    """
    only_models = {name: study.models[name] for name in confirmed} or other_models(study, [request])
    numbers = {table.number for table in study.tables}
    extra = [
        table.model_copy(update={"rows": tuple(row for row in table.rows if row.model in study.models | only_models)})
        for table in request.extra_tables
    ]
    kept = tuple(number for number in request.table_numbers if number in numbers)
    restated = request.replace(
        paper=argument,
        study=study,
        study_file="" if argument == study.name else f"../{argument}",
        recipe=changed(study.recipe, request.overrides),
        table_numbers=kept if kept or extra else study.ablations,
        extra_tables=tuple(table for table in extra if table.baseline in study.models),
        only_models=only_models,
        seed_counts={
            dataset: {model: count for model, count in counts.items() if model in study.models}
            for dataset, counts in request.seed_counts.items()
        },
    )
    return restated.without_amp() if lacks_amp(request) else restated


def _add_inputs(workspace: Workspace, results: Workspace, models: Sequence[ModelSpec]) -> None:
    """Add what building a run needs besides its record: the files that it reads, and its fork."""
    for model in models:
        names = list(model.observed.files.values()) if model.observed else []
        for name in [*names, model.fork.archive] if model.fork else names:
            if (workspace.reads / name).is_file():
                write_atomically(results.reads / name, (workspace.reads / name).read_bytes())
            elif model.fork and model.fork.packed and name == model.fork.archive:
                write_atomically(results.reads / name, model.fork.packed)


def _require_same_numbers(ours: Sequence[Experiment], theirs: Sequence[Experiment]) -> None:
    def filled(experiments: Sequence[Experiment]) -> set[tuple[object, ...]]:
        rows = ((each.variation, key, row) for each in experiments for key, row in each.rows.items())
        return {(*key, variation, run.spec.id) for variation, key, row in rows for run in row.runs if run.result}

    if differing := sorted({str(cell[0]) for cell in filled(ours) ^ filled(theirs)}):
        raise UserError(
            f"Nothing was exported: in the exported study, {listed(differing)} would not get the same runs. "
            "Put the study's code and model files into its own folder, or use --results-only."
        )


def _paths_found(folder: Path, places: Sequence[Path]) -> Iterator[str]:
    """Name the files in which the user has written a path of this machine. Changing them would change the runs."""
    texts = {f"{place.as_posix()}/".encode() for place in places if place != place.parent}
    for path in sorted(folder.rglob("*")):
        content = path.read_bytes() if path.is_file() and path.suffix not in (".safetensors", ".npz") else b""
        if any(text in content for text in texts):
            yield f"{path.relative_to(folder)} holds a path of this machine, as it did when the study was trained."


def _readme(
    experiments: Sequence[Experiment],
    splits: Sequence[SplitInfo],
    study: str,
    portable: PortableStudy,
    large: LargeFiles,
) -> str:
    def commands(workspace: str, lines: Iterable[str]) -> str:
        return "\n".join(f"    {line} --workspace {workspace}" for line in dict.fromkeys(lines))

    first = experiments[0]
    run = next(run.spec for each in experiments for row in reversed(each.rows.values()) for run in row.done)
    split = next(each for each in splits if run.split_id in (fold.id for fold in each.each_fold))
    scoring = ["rsrepro", "eval", run.id, "--dataset", split.name, "--protocol", first.protocol]
    scoring += ["--subset", "test"] * bool(split.test_images)
    to_score = ["rsrepro report --no-figures", *(split_command(each, _RESULTS) for each in splits)]
    to_score += [shlex.join(scoring)] * large.detections
    held = listed(["results", *["weights"] * large.weights, *["detections"] * large.detections])
    about_eval = " `eval` scores a run's stored detections against your labels." * large.detections
    training = [command for each in reversed(experiments) for command in _training(each, study)]
    to_train = [*(split_command(each, _AGAIN) for each in splits), *training, "rsrepro report --no-figures"]
    files = "".join(f"| `{path}` | {what} |\n" for path, what in portable.contents.items())
    datasets, ids = listed(dict.fromkeys(each.dataset for each in splits)), listed(each.id for each in splits)
    to_read = f"""# {first.study.title}

rsrepro {version("rsrepro")} wrote this folder. Run the commands below inside it. It holds no images or labels, so for
`PATH` give the place of your own copy of {datasets}.

| Path | Content |
|---|---|
{files}| `{_TABLES}/` | The tables. Open `index.html`. |
| `{_RESULTS}/` | The splits' lists, and each run's {held} |
| `{_AGAIN}/` | The same splits with no runs, to train in |
{"".join(f"{chr(10)}{need}{chr(10)}" for need in _needs(experiments, portable, large.weights))}
## Score it again

The first command rebuilds the tables in `{_RESULTS}/report/`, and needs no data. `split` checks your copy of the
data, and must print the id {ids}.{about_eval}
`runs` lists the runs' ids. None of this runs the study's code.

{commands(_RESULTS, [*to_score, "rsrepro runs"])}
"""
    if not training:
        return to_read
    return f"""{to_read}
## Train it again

This runs the study's code, so read that first.

{commands(_AGAIN, to_train)}

The tables in `{_AGAIN}/report/` have equal scores where the runs were trained on the same kind of CPU. On a GPU,
training is not exact.
"""


def _needs(experiments: Sequence[Experiment], portable: PortableStudy, with_weights: bool) -> Iterator[str]:
    """Name what training needs and the folder does not hold."""
    models = [run.spec.model for each in experiments for run in each.all_runs if run.result]
    codes = (code for model in models for code in model.user_code())
    if packages := sorted({" ".join(package) for code in codes for package in code.packages.items()}):
        yield f"The code imports {listed(packages)}."
    read = (variable for model in models if model.observed for variable in model.observed.variables.items())
    if variables := sorted({name for name, value in read if value}):
        yield f"The code reads these environment variables, whose values are not included: {listed(variables)}."
    if any(model.imported for model in models):
        yield "Imported rows were trained by Ultralytics' own trainer. They can be scored again here, but not trained."
    if portable.weights and not with_weights:
        place, original = portable.weights
        yield f"Before you start, put the pretrained weights at `{place}`. Their SHA-256 is {file_sha256(original)}."


def _training(experiment: Experiment, study: str) -> Iterator[str]:
    """Write the commands that train an experiment's finished runs: one for each split and set of seeds."""
    for dataset, split in experiment.splits.items():
        by_seeds: dict[tuple[int, ...], list[str]] = {}
        for (model, its_dataset), row in experiment.rows.items():
            # A model file that only the command line named is no part of the study, and was not exported.
            is_exported = all(part in experiment.study.custom for part in experiment.models[model].custom)
            if its_dataset == dataset and row.finished_seeds and is_exported and not experiment.models[model].imported:
                by_seeds.setdefault(tuple(row.finished_seeds), []).append(model)
        asked: list[Sequence[str]] = [["screen"]] if experiment.purpose == "screen" else []
        if experiment.purpose == "confirm":  # `--confirm` finds the same seeds again in the exported tries.
            asked += confirmations(experiment, dataset)
        for seeds, models in by_seeds.items() if experiment.purpose == "test" else ():
            is_all = not experiment.study.is_numbered and set(models) == set(experiment.models)
            named = [word for model in models for word in ("--model", model) if not is_all]
            asked.append(["ablate", *named, *(word for seed in seeds for word in ("--seed", str(seed)))])
        for name, *options in asked:
            words = [name, "--study", study, "--dataset", split.name, *options, *set_options(experiment)]
            yield shlex.join(["rsrepro", *words])
