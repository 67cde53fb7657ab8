"""Describe what was really run, in a paragraph of methods that is ready to paste."""

from rsrepro.metrics.scores import ScoringProtocol
from rsrepro.metrics.scoring import FIXED_CONFIDENCE
from rsrepro.reports import comparisons, formatting, imported
from rsrepro.reports.answers import tries_note
from rsrepro.reports.experiment import Experiment
from rsrepro.reports.tables.costs import cost_methods
from rsrepro.studies.recipe import LOADER_KEYS
from rsrepro.utils import counted, listed

_SCORING: dict[ScoringProtocol, str] = {
    "paper": "We report the epoch with the best 0.1 mAP50 + 0.9 mAP50:95 on the validation set, with AP computed as in "
    "Ultralytics 8.2.0 and precision and recall read at the best mean F1.",
    "strict": f"We report the last epoch, with COCO's AP, and precision and recall read at a confidence of "
    f"{FIXED_CONFIDENCE}.",
}


def methods_paragraph(experiment: Experiment) -> str:
    """Describe the data, models, training, scoring and statistics of an experiment that has a finished run."""
    trained = list(dict.fromkeys(model for (model, _), row in experiment.rows.items() if row.finished_seeds))
    ours = [model for model in trained if not experiment.models[model].imported]
    return formatting.joined(
        *_data(experiment),
        *_models(experiment, trained),
        *imported.method_sentences(experiment, trained),
        *([*_training(experiment, ours), _machines(experiment)] if ours else []),
        *_scoring(experiment),
        *_statistics(experiment),
        *cost_methods(experiment),
    )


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
    by_text: dict[str, list[str]] = {}
    for model in trained:
        if lines := formatting.fork_lines(experiment, model):
            by_text.setdefault(" ".join(lines), []).append(experiment.name(model))
    sentences += [f"For {listed(names)}: {text}" for text, names in by_text.items()]
    parts = comparisons.reconstructed_parts(experiment, trained) if experiment.study.is_published else []
    if rebuilt := [part.label for part in parts if part.fidelity == "description"]:
        sentences.append(f"We rebuilt {listed(rebuilt)} from the published description.")
    if guessed := [experiment.name(m) for m in trained if experiment.models[m].fidelity == "approximation"]:
        sentences.append(f"We could only approximate {listed(guessed)}.")
    return sentences


def _training(experiment: Experiment, trained: list[str]) -> list[str]:
    recipe = experiment.recipe
    subject = "Each other run" if imported.imported_rows(experiment, experiment.models) else "Each run"
    start = formatting.starting_weights(experiment.models[experiment.study.baseline])
    sentences = [
        f"{subject} started from {start} and lasted "
        f"{counted(recipe.epochs, 'epoch')} at {recipe.imgsz} px, in batches of {recipe.batch}, with "
        f"{recipe.optimizer} (initial learning rate {recipe.lr0:g}, {'cosine' if recipe.cos_lr else 'linear'} decay to "
        f"{recipe.lrf:g} of that, {'momentum' if recipe.optimizer == 'SGD' else 'beta1'} {recipe.momentum:g}, weight "
        f"decay {recipe.weight_decay:g}) in {'mixed' if recipe.amp else 'full'} precision."
    ]
    shares = [run.result.transferred_share or 0 for run in experiment.all_runs if run.result and run.state == "done"]
    if any(shares):
        ends = dict.fromkeys(f"{100 * share:.1f}%" for share in (min(shares), max(shares)))
        sentences.append(f"The weights gave a model {' to '.join(ends)} of its parameters; the rest started at random.")
    if recipe.freeze:
        layers = f"first {recipe.freeze} layers" if isinstance(recipe.freeze, int) else f"layers {recipe.freeze}"
        sentences.append(f"The {layers} were frozen.")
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
    sentences = [_SCORING[protocol], formatting.size_rule(experiment)]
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
    sentences = _intervals(experiment)
    if diverged := sum(run.state == "diverged" for run in runs):
        sentences.append(f"The means leave out {counted(diverged, 'run')} that diverged.")
    if unfinished := sum(run.result is None for run in runs):
        sentences.append(f"Of {len(runs):,} planned runs, {unfinished:,} had not finished.")
    return sentences


def _intervals(experiment: Experiment) -> list[str]:
    if not any(len(row.done) > 1 for row in experiment.rows.values()):
        return ["No model has more than one finished seed, so no spread or interval is given."]
    sentences = [
        "Scores are means ± sample standard deviations over seeds. A gain is the mean paired difference from the "
        "baseline over the seeds that both models finished, with a 95% t interval."
    ]
    if any(split.folds and not split.test_images for split in experiment.splits.values()):
        sentences.append("On folds, each run is scored on its own fold, and the mean is over the runs of all folds.")
    if analyses := [each for key in experiment.rows for each in experiment.analyses(*key).values()]:
        sentences.append(
            "A second interval adds the variance that the seeds' gains share under a paired bootstrap of scenes "
            f"({len(analyses[0].map50)} draws). A change is said to help only if it passes that test at 5% with Holm's "
            "correction for the changes tried, and at a stricter level if seeds were added later."
        )
    return [*sentences, *(tries_note(experiment, dataset) for dataset in experiment.splits)]
