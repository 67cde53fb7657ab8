"""Say what a reader must know of the rows that Ultralytics' own trainer has trained."""

from collections.abc import Iterable, Iterator

from rsrepro.catalog.imported import Imported, why_not_paired
from rsrepro.reports.experiment import Experiment
from rsrepro.utils import listed

_STATED = ("epochs", "imgsz", "batch", "optimizer", "lr0", "patience")


def imported_rows(experiment: Experiment, models: Iterable[str]) -> dict[str, Imported]:
    return {model: origin for model in models if (origin := experiment.models[model].imported)}


def why_no_gain(experiment: Experiment, model: str, baseline: str) -> str:
    """Say, as a clause, why an import keeps two rows from being paired. It is empty where nothing does."""
    return why_not_paired(experiment.models[model].imported, experiment.models[baseline].imported)


def row_note(experiment: Experiment, model: str) -> str:
    """Say why a row has no gain, where an import is the reason."""
    reason = why_no_gain(experiment, model, experiment.study.baseline)
    return f"{experiment.name(model)} is not compared with the baseline, since {reason}." if reason else ""


def caveats(experiment: Experiment, models: Iterable[str]) -> Iterator[str]:
    """Mark the imported rows among some, and say what their scores and their spread leave out."""
    models = list(models)
    rows = imported_rows(experiment, models)

    def named(some: Iterable[str]) -> str:
        chosen = list(some)
        return "all rows" if len(chosen) == len(models) > 1 else listed(map(experiment.name, chosen))

    if rows:
        releases = listed(sorted({origin.settings["release"] for origin in rows.values()}))
        yield f"Trained elsewhere, by Ultralytics {releases}: {named(rows)}."
    if fixed := [model for model, origin in rows.items() if origin.loader_ignored_seed and len(origin.runs) > 1]:
        yield f"Its loader ignored the seed, so the spread of {named(fixed)} leaves out the order of the images."
    for seen in dict.fromkeys(origin.seen_images for origin in rows.values()):
        subject = named(model for model, origin in rows.items() if origin.seen_images == seen)
        if seen is None:
            yield f"The training images of {subject} were not found, and may overlap the scored ones."
        elif seen:
            yield f"Warning: {seen:,} scored images overlap the training images of {subject}, so scores are too high."


def method_sentences(experiment: Experiment, models: Iterable[str]) -> list[str]:
    """Describe how the imported rows among some were trained."""
    by_text: dict[str, list[str]] = {}
    for model, origin in imported_rows(experiment, models).items():
        settings = origin.settings
        start = f" from {settings['start']}" if "start" in settings else ""
        values = listed(f"{key}={settings[key]}" for key in _STATED if key in settings)
        text = f"Ultralytics {settings['release']}{start}, with {values}"
        by_text.setdefault(text, []).append(experiment.name(model))
    sentences = [f"We trained {listed(names)} with the trainer of {text}." for text, names in by_text.items()]
    if sentences:
        sentences.append("That trainer chose the best epoch and recorded the curves, and rsrepro scored its weights.")
    return sentences
