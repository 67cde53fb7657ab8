"""Describe what was really run: as tables of the set-up, and as a paragraph of methods that is ready to paste."""

from collections import Counter
from collections.abc import Callable

from rsrepro.datasets.known import KNOWN
from rsrepro.metrics.scores import ScoringProtocol
from rsrepro.metrics.scoring import FIXED_CONFIDENCE
from rsrepro.reports import comparisons, formatting
from rsrepro.reports.experiment import Experiment, file_stem
from rsrepro.reports.render.table import Cell, Column, PrintedTable, Section
from rsrepro.reports.tables import cells
from rsrepro.runs.folder import Environment
from rsrepro.studies.recipe import LOADER_KEYS, Recipe
from rsrepro.studies.study import Table
from rsrepro.utils import counted, listed

_FROM_ENVIRONMENT: dict[str, Callable[[Environment], str]] = {
    "workers": lambda environment: str(environment.workers),
    "cpu": lambda environment: environment.cpu,
    "device": lambda environment: environment.device if "cuda" in environment.versions else "none",
    "system": lambda environment: environment.system,
    "python": lambda environment: f"Python {environment.versions['python']}",
    "torch": lambda environment: f"PyTorch {environment.versions['torch']}",
    "cuda": lambda environment: f"CUDA {environment.versions['cuda']}" if "cuda" in environment.versions else "none",
}
_SCORING: dict[ScoringProtocol, str] = {
    "paper": "We report the epoch with the best 0.1 mAP50 + 0.9 mAP50:95 on the validation set, with AP computed as in "
    "Ultralytics 8.2.0 and precision and recall read at the best mean F1.",
    "strict": f"We report the last epoch, with COCO's AP, and precision and recall read at a confidence of "
    f"{FIXED_CONFIDENCE}.",
}


def setup_table(experiment: Experiment, table: Table) -> PrintedTable:
    """Fill one of the paper's set-up tables with what we used, beside what was published."""
    lines = [(Cell(each.label), _used(experiment, each.key), Cell(each.published)) for each in table.settings]
    return PrintedTable(
        name=file_stem(f"table-{table.number}"),
        number=table.number,
        title=table.title,
        conditions=" ".join(["What our runs used, beside what was published.", *formatting.recipe_changes(experiment)]),
        columns=tuple(Column(title, align="left") for title in ("Setting", "Used", "Published")),
        sections=(Section(tuple(lines)),),
    )


def recipe_table(experiment: Experiment, number: str) -> PrintedTable:
    """Tabulate each of the recipe's values, with where it comes from."""
    study = experiment.study
    # A study may leave the cap on detections to each split, so the values come from the baseline's runs.
    used = [run.spec.recipe for name in experiment.splits for run in experiment.runs(study.baseline, name).runs]
    lines = []
    for key, value in experiment.recipe:
        provenance = study.provenance_of(key)
        note = provenance.reason
        if provenance.alternatives:
            note = f"{note} Alternatives that get verdicts: {', '.join(provenance.alternatives)}.".strip()
        origin = Cell(provenance.origin, footnotes=(note,) if note else ())
        planned = getattr(study.recipe, key)
        values = list(dict.fromkeys(getattr(recipe, key) for recipe in used)) or [value]
        if values != [planned]:
            change = "set by the device" if key == "amp" else "set by the split"
            if key in experiment.overrides:
                change = "an alternative" if comparisons.is_alternative(experiment, key) else "overridden"
            origin = Cell(f"{change} ({provenance.origin}: {formatting.setting(planned)})", tone="fair")
        lines.append((Cell(key), Cell(", ".join(map(formatting.setting, values))), origin))
    conditions = "A value is stated by the study, inherited from the defaults of its software, or assumed by us."
    return PrintedTable(
        name="recipe",
        number=number,
        title="The recipe",
        conditions=" ".join([conditions, *formatting.recipe_changes(experiment)]),
        columns=(Column("Key", align="left"), Column("Value"), Column("Origin", align="left")),
        sections=(Section(tuple(lines)),),
        notes=study.notes,
    )


def split_table(experiment: Experiment, dataset: str, number: str) -> PrintedTable:
    """Count the images and the objects of each class in each subset."""
    split = experiment.splits[dataset]
    subsets = {
        "Training": (split.train_images, split.train_objects),
        "Validation": (split.val_images, split.val_objects),
    }
    if split.test_images:
        subsets["Test"] = split.test_images, split.test_objects
    images, objects = zip(*subsets.values(), strict=True)

    def line(label: str, *counts: int) -> tuple[Cell, ...]:
        share = Cell(f"{100 * counts[0] / sum(counts):.1f}") if sum(counts) else cells.EMPTY
        return Cell(label), *map(cells.count_cell, counts), share

    totals = line("Tiles" if split.tiling else "Images", *images), line("Objects", *map(sum, objects))
    notes = formatting.fraction_used(experiment)
    if dataset in KNOWN and not split.synthetic:
        notes.append(f"The dataset is by {KNOWN[dataset].credit}.")
    return PrintedTable(
        name=file_stem(f"split-{dataset}"),
        number=number,
        title=f"The split of {experiment.dataset_label(dataset)}",
        conditions=" ".join([*formatting.split_conditions(split), f"Content hash {split.id}."]),
        columns=(Column("", align="left"), *map(Column, subsets), Column("Training (%)")),
        sections=(Section(totals), Section(tuple(map(line, split.classes, *objects)), "Objects by class")),
        notes=tuple(notes),
    )


def environment_table(experiment: Experiment, number: str) -> PrintedTable:
    """Count the runs by machine and by library version."""
    counts: dict[str, Counter[str]] = {}
    for environment in experiment.environments:
        for item, value in (environment.model_dump(exclude={"versions"}) | environment.versions).items():
            counts.setdefault(item, Counter())[str(value)] += 1
    lines = [
        (Cell("" if index else item), Cell(value), Cell(str(runs)))
        for item, values in counts.items()
        for index, (value, runs) in enumerate(sorted(values.items()))
    ]
    return PrintedTable(
        name="environment",
        number=number,
        title="Where the runs were trained",
        conditions="Recorded with each run, and no part of its identity.",
        columns=(Column("Item", align="left"), Column("Value", align="left"), Column("Runs")),
        sections=(Section(tuple(lines)),),
    )


def _used(experiment: Experiment, key: str) -> Cell:
    """Show what the runs used for one line of a paper's set-up table."""
    if key == "imgsz":
        return Cell(f"{experiment.recipe.imgsz} × {experiment.recipe.imgsz}")
    if key in Recipe.model_fields:
        return Cell(formatting.setting(getattr(experiment.recipe, key)))
    if key == "seeds":
        return Cell(formatting.seed_numbers(cells.finished_seeds(experiment.rows.values())))
    if key == "box_loss":
        baseline = experiment.study.baseline
        oriented = any(split.oriented for split in experiment.splits.values())
        loss = "ProbIoU" if oriented else experiment.models[baseline].box_loss or "its own"
        return Cell(loss, footnotes=(f"Of {experiment.name(baseline)}. Other detectors keep their own loss.",))
    if key in _FROM_ENVIRONMENT:
        return Cell("; ".join(sorted(set(map(_FROM_ENVIRONMENT[key], experiment.environments)))))
    return Cell("not recorded", tone="muted")


def methods_paragraph(experiment: Experiment) -> str:
    """Describe the data, models, training, scoring and statistics of an experiment that has a finished run."""
    trained = list(dict.fromkeys(model for (model, _), row in experiment.rows.items() if row.finished_seeds))
    sentences = [
        *_data(experiment),
        *_models(experiment, trained),
        *_training(experiment, trained),
        _machines(experiment),
        *_scoring(experiment),
        *_statistics(experiment),
    ]
    return " ".join(filter(None, sentences))


def _data(experiment: Experiment) -> list[str]:
    sentences = []
    for dataset, split in experiment.splits.items():
        by_seeds: dict[tuple[int, ...], list[str]] = {}
        for (model, name), row in experiment.rows.items():
            if name == dataset and row.finished_seeds:
                by_seeds.setdefault(tuple(row.finished_seeds), []).append(experiment.name(model))
        if not by_seeds:
            continue
        groups = [
            f"{listed(names) if len(names) <= 3 else f'{len(names)} models'} with {formatting.named_seeds(seeds)}"
            for seeds, names in by_seeds.items()
        ]
        kind = "the synthetic dataset " if split.synthetic else "a partial copy of " if split.partial else ""
        counts = {"training": split.train_images, "validation": split.val_images, "test": split.test_images}
        sentences += [
            f"We split {kind}{experiment.dataset_label(dataset)} into "
            f"{listed(f'{count:,} {subset}' for subset, count in counts.items() if count)} "
            f"{'tiles' if split.tiling else 'images'} ({formatting.split_rule(split)}).",
            formatting.leak(split),
            f"On it we trained {'; '.join(groups)}.",
        ]
    return sentences


def _models(experiment: Experiment, trained: list[str]) -> list[str]:
    sentences = [f"The baseline is {experiment.name(experiment.study.baseline)}."] if len(trained) > 3 else []
    sentences += [formatting.what_ran(experiment, model) for model in trained]
    parts = comparisons.reconstructed_parts(experiment, trained)
    if rebuilt := [part.label for part in parts if part.fidelity == "description"]:
        sentences.append(f"We rebuilt {listed(rebuilt)} from the published description.")
    if guessed := [experiment.name(m) for m in trained if experiment.models[m].fidelity == "approximation"]:
        sentences.append(f"We could only approximate {listed(guessed)}.")
    return sentences


def _training(experiment: Experiment, trained: list[str]) -> list[str]:
    recipe = experiment.recipe
    sentences = [
        f"Each run started from {formatting.starting_weights(experiment.models[experiment.study.baseline])} and lasted "
        f"{counted(recipe.epochs, 'epoch')} at {recipe.imgsz} px, in batches of {recipe.batch}, with "
        f"{recipe.optimizer} (initial learning rate {recipe.lr0:g}, {'cosine' if recipe.cos_lr else 'linear'} decay to "
        f"{recipe.lrf:g} of that, {'momentum' if recipe.optimizer == 'SGD' else 'beta1'} {recipe.momentum:g}, weight "
        f"decay {recipe.weight_decay:g}){' in mixed precision' if recipe.amp else ''}."
    ]
    shares = [run.result.transferred_share or 0 for run in experiment.all_runs if run.result and run.state == "done"]
    if any(shares):
        ends = dict.fromkeys(f"{100 * share:.1f}%" for share in (min(shares), max(shares)))
        sentences.append(f"The weights gave a model {' to '.join(ends)} of its parameters; the rest started at random.")
    mixing = [f"{name} (probability {share:g})" for name in ("mosaic", "mixup") if (share := getattr(recipe, name))]
    if mixing and recipe.close_mosaic < recipe.epochs:
        end = f", except in the last {counted(recipe.close_mosaic, 'epoch')}" if recipe.close_mosaic else ""
        sentences.append(f"Augmentation included {listed(mixing)}{end}.")
    sentences += formatting.fraction_used(experiment)
    sentences += [formatting.own_recipe(experiment, model) for model in trained]
    changes_data = any(key in LOADER_KEYS for model in trained for key in experiment.models[model].settings)
    sentences.append(f"Runs with one seed{' and the same data settings' if changes_data else ''} saw the same batches.")
    return [*sentences, *formatting.recipe_changes(experiment)]


def _machines(experiment: Experiment) -> str:
    used = experiment.environments
    libraries = [
        f"{label} {' or '.join(sorted({environment.versions[name] for environment in used}))}"
        for name, label in {"rsrepro": "rsrepro", "torch": "PyTorch", "ultralytics": "Ultralytics"}.items()
    ]
    devices = sorted({environment.device for environment in used})
    return f"Training ran on {listed(devices)}, with {listed(libraries)}."


def _scoring(experiment: Experiment) -> list[str]:
    protocol = experiment.protocol
    sentences = [_SCORING[protocol]]
    for dataset, split in experiment.splits.items():
        caps = sorted({run.spec.recipe.max_det for run in experiment.runs_on(dataset)})
        if not caps:
            continue
        role = ", which also selects the epoch," if protocol == "paper" and not split.test_images else ""
        sentences.append(
            f"We score the {formatting.scored_subset(split)} set of {experiment.dataset_label(dataset)}{role} "
            f"with up to {' or '.join(map(str, caps))} detections {'a tile' if split.tiling else 'an image'}."
        )
        sentences += formatting.binding_cap(experiment, dataset)
        if split.oriented:
            sentences.append(f"Its boxes are oriented, and their overlap is {formatting.ORIENTED_OVERLAP[protocol]}.")
    return sentences


def _statistics(experiment: Experiment) -> list[str]:
    runs = experiment.all_runs
    sentences = ["No model has more than one finished seed, so no spread or interval is given."]
    if any(len(row.done) > 1 for row in experiment.rows.values()):
        sentences = [
            "Scores are means ± sample standard deviations over seeds. A gain is the mean paired difference from the "
            "baseline over the seeds that both models finished, with a 95% t interval."
        ]
        if analyses := [each for key in experiment.rows for each in experiment.analyses(*key).values()]:
            sentences.append(
                "A second interval adds the variance that the seeds' gains share under a paired bootstrap of scenes "
                f"({len(analyses[0].map50)} draws), and verdicts rest on it."
            )
        sentences.append("The p-values are Holm-corrected within a table, dataset and metric.")
    if diverged := sum(run.state == "diverged" for run in runs):
        sentences.append(f"The means leave out {counted(diverged, 'run')} that diverged.")
    if unfinished := sum(run.result is None for run in runs):
        sentences.append(f"Of {len(runs):,} planned runs, {unfinished:,} had not finished.")
    return sentences
