"""Put numbers and circumstances into words, so that tables, figures and prose all say them alike."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, groupby

from rsrepro.catalog.spec import ModelSpec
from rsrepro.metrics.scores import ScoringProtocol
from rsrepro.records import digest
from rsrepro.reports.experiment import Experiment
from rsrepro.splits.info import SplitInfo
from rsrepro.studies.recipe import Value
from rsrepro.studies.request import TRAINING_VERSION
from rsrepro.utils import counted, listed

PROTOCOL_MEANINGS: dict[ScoringProtocol, str] = {
    "paper": "best epoch on the validation set, AP as in Ultralytics 8.2.0",
    "strict": "last epoch, COCO's AP",
}
ORIENTED_OVERLAP: dict[ScoringProtocol, str] = {"paper": "ProbIoU, as in Ultralytics", "strict": "exact polygon IoU"}
METRICS = {"precision": "P", "recall": "R", "map50": "mAP50", "map50_95": "mAP50:95"}
OBJECT_SIZES = {"ap_small": "small", "ap_medium": "medium", "ap_large": "large"}


def points(fraction: float, decimals: int = 2, *, plain: bool = False) -> str:
    """Write a difference in points. One that rounds to zero keeps its sign, since a verdict may turn on it.

    `plain` writes it for a spreadsheet: with no plus sign, and with a hyphen for the minus sign.
    """
    if abs(fraction) < 1e-12:
        return f"{0:.{decimals}f}"
    text = f"{100 * fraction:+.{decimals}f}"
    return text.removeprefix("+") if plain else text.replace("-", "−")


def interval(ends: tuple[float, float]) -> str:
    return f"[{points(ends[0])}, {points(ends[1])}]"


def published_decimals(gain: float) -> int:
    """Return the decimals of a published gain in points: one, unless the published figures have more."""
    return 1 if round(gain, 3) == gain else 2


def seed_numbers(seeds: Iterable[int]) -> str:
    """Write seeds as in "96–98, 100"."""
    spans = [[seed for _, seed in run] for _, run in groupby(enumerate(sorted(set(seeds))), lambda at: at[1] - at[0])]
    return ", ".join(f"{span[0]}–{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def named_seeds(seeds: Iterable[int]) -> str:
    seeds = set(seeds)
    return f"seed{'s' if len(seeds) > 1 else ''} {seed_numbers(seeds)}"


def setting(value: Value) -> str:
    """Write a value as `--set` takes it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def assignments(settings: Mapping[str, Value]) -> list[str]:
    """Write settings as `key=value`."""
    return [f"{key}={setting(value)}" for key, value in settings.items()]


def ratio(terms: Iterable[int]) -> str:
    return ":".join(map(str, terms))


def starting_weights(spec: ModelSpec) -> str:
    return f"the weights {spec.weights.file_name} ({spec.weights.sha256[:6]})" if spec.weights else "random weights"


def scored_subset(split: SplitInfo) -> str:
    """Name in full the subset whose scores the tables show."""
    return "test" if split.test_images else "validation"


def split_rule(split: SplitInfo) -> str:
    """Say how a split was made."""
    rule = {"official": "the dataset's official lists", "lists": "given lists"}.get(split.kind)
    if rule is None:
        manner = "image by image" if split.per_image else "same ground kept together"
        rule = f"class-balanced {ratio(split.ratio)}, seed {split.seed}, {manner}"
    if split.pooled:
        rule += ", after pooling the dataset's own lists"
    if split.tiling:
        rule += f"; scenes cut into tiles of {split.tiling[0]} px with {split.tiling[1]} px of overlap, both assumed"
    if split.pixels and split.pixels.bands:
        rule += "; bands {}, {} and {} as red, green and blue".format(*split.pixels.bands)
    if split.pixels and split.pixels.white:
        rule += f"; scaled to 8 bits with {split.pixels.white:g} as white"
    return rule


def leak(split: SplitInfo) -> str:
    """Say how much of the scored ground was trained on. It is empty where none was."""
    if split.overlap is None:
        return "" if split.synthetic else "It may leak: it was not checked for ground that training shows too."
    counts = [
        ("validation", split.overlap.val_images, split.val_images, "training"),
        ("test", split.overlap.test_images, split.test_images, "training or validation"),
    ]
    clauses = []
    for subset, count, total, where in counts:
        if count:
            # Overlap is counted in whole scenes, and a tiled split knows only how many tiles it has.
            images = counted(count, f"{subset} scene") if split.tiling else f"{count:,} of {total:,} {subset} images"
            clauses.append(f"{images} {'shows' if count == 1 else 'show'} ground that {where} shows too")
    return f"It leaks: {', and '.join(clauses)}." if clauses else ""


def recipe_changes(experiment: Experiment) -> list[str]:
    """Say how training differed from what the study asks for today, and from the study's other experiments."""
    sentences = []
    if experiment.overrides:
        sentences.append(f"Recipe overridden: {', '.join(assignments(experiment.overrides))}.")
    if others := [each for each in experiment.distinctions if each not in assignments(experiment.overrides)]:
        sentences.append(f"With {listed(others)}.")
    if experiment.is_in_full_precision:
        sentences.append("Trained in full precision.")
    if experiment.is_outdated:
        sentences.append("From an earlier version of the study.")
    if experiment.version != TRAINING_VERSION:
        sentences.append(f"Training version {experiment.version}; the current one is {TRAINING_VERSION}.")
    return sentences


def title_suffix(experiment: Experiment, *more: str) -> str:
    """End a title or a caption with what sets an experiment apart, so that two never look alike."""
    items = [*more, *experiment.distinctions]
    if experiment.recipe.fraction < 1:
        items.append(f"fraction={experiment.recipe.fraction}")
    return f", with {listed(dict.fromkeys(items))}" if items else ""


def distinctions(experiment: Experiment, experiments: Sequence[Experiment]) -> tuple[str, ...]:
    """Describe whatever tells an experiment from the others that have its study's name or title."""
    study, facts = experiment.study, _facts(experiment)
    topics: set[str] = set()
    other_differences: set[str] = set()
    for other in experiments:
        if other is experiment or (other.study.name != study.name and other.study.title != study.title):
            continue
        if differing := {topic for topic, words in _facts(other).items() if facts.get(topic, words) != words}:
            topics |= differing
            continue
        extra = (f"a row for {experiment.name(model)}" for model in experiment.models if model not in other.models)
        lacking = (f"no row for {other.name(model)}" for model in other.models if model not in experiment.models)
        other_differences.add(next(chain(extra, lacking), f"the id {experiment.id}"))
    return (*(words for topic, words in facts.items() if topic in topics), *sorted(other_differences))


def _facts(experiment: Experiment) -> dict[str, str]:
    """Describe everything that may differ between two experiments of one study, by topic."""
    study, recipe = experiment.study, experiment.recipe
    facts = {"study": f"the study {study.name}", "version": f"training version {experiment.version}"}
    facts |= {key: f"{key}={setting(value)}" for key, value in recipe}
    facts |= {f"split {name}": f"split {split.name} ({split.id[:6]})" for name, split in experiment.splits.items()}
    if "max_det" not in experiment.overrides:
        for dataset in experiment.splits:
            facts[f"cap {dataset}"] = f"max_det={experiment.max_det.get(dataset, recipe.max_det)} on {dataset}"
    facts["starting weights"] = starting_weights(experiment.models[study.baseline])
    for model, spec in experiment.models.items():
        if model != study.control:  # The control changes whenever the full model does.
            versions = [(part.name, part.identity()) for part in spec.custom] + list(spec.revisions)
            facts |= {f"part {name}": f"version {digest(content)[:6]} of {name}" for name, content in versions}
    return facts


def what_ran(experiment: Experiment, model: str) -> str:
    """Say which model stands behind a name that does not tell. It is empty where the name does."""
    name, spec = experiment.name(model), experiment.models[model]
    network = spec.network.label.replace("YOLOv", "YOLO")  # Papers write both YOLOv11n and YOLO11n.
    is_plain = name == spec.label or f"{name} ".replace("YOLOv", "YOLO").startswith(f"{network} ")
    return "" if is_plain else f"{name} is {spec.label}."


def own_recipe(experiment: Experiment, model: str) -> str:
    """Say how a row's training differs from the baseline's. It is empty where it does not."""
    own = assignments(experiment.models[model].settings)
    clauses = [f"trains with {listed(own)}"] if own else []
    start = starting_weights(experiment.models[model])
    if start != starting_weights(experiment.models[experiment.study.baseline]):
        clauses.append(f"starts from {start}")
    return f"{experiment.name(model)} {' and '.join(clauses)}." if clauses else ""


def fraction_used(experiment: Experiment) -> list[str]:
    """Warn if the runs used only a part of each subset."""
    fraction = experiment.recipe.fraction
    return [f"Only {100 * fraction:.4g}% of each subset was used (fraction={fraction})."] if fraction < 1 else []


def binding_cap(experiment: Experiment, dataset: str) -> list[str]:
    """Warn if some image holds more objects than a run may detect."""
    split = experiment.splits[dataset]
    caps = [run.spec.recipe.max_det for run in experiment.runs_on(dataset)]
    if not caps or (split.most_objects or 0) <= min(caps):
        return []
    return [
        f"The cap on detections binds, and limits recall: max_det={min(caps)}, and an image holds up to "
        f"{split.most_objects:,} objects."
    ]


def split_conditions(split: SplitInfo) -> list[str]:
    """Describe a split, with its leak."""
    clauses = [split_rule(split)]
    if split.partial:
        clauses.append("a partial copy of the dataset")
    if split.oriented:
        clauses.append("oriented boxes")
    sentences = [f"Split {split.name}: {'; '.join(clauses)}.", leak(split)]
    if split.synthetic:
        sentences.append("Synthetic data: these figures say nothing about real imagery.")
    return list(filter(None, sentences))


def conditions(experiment: Experiment, datasets: Iterable[str], seeds: Iterable[int], *, protocol: bool = True) -> str:
    """Write the note under every table and figure, which lets its numbers be read out of context.

    `protocol` is off where the numbers rest on both protocols, or on neither.
    """
    seeds, recipe = set(seeds), experiment.recipe
    sentences = [f"Protocol: {experiment.protocol} ({PROTOCOL_MEANINGS[experiment.protocol]})."] if protocol else []
    sentences.append(f"{named_seeds(seeds).capitalize()}." if seeds else "No run has finished.")
    start = starting_weights(experiment.models[experiment.study.baseline])
    sentences.append(f"{counted(recipe.epochs, 'epoch')} at {recipe.imgsz} px, from {start}.")
    sentences += [*fraction_used(experiment), *recipe_changes(experiment)]
    for dataset in datasets:
        split = experiment.splits[dataset]
        sentences += split_conditions(split)
        if protocol:
            overlap = f", by {ORIENTED_OVERLAP[experiment.protocol]}" if split.oriented else ""
            sentences.append(f"Scores are on its {scored_subset(split)} subset{overlap}.")
        sentences += binding_cap(experiment, dataset)
    return " ".join(sentences)
