"""Put numbers and circumstances into words, so that tables, figures and prose all say them alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from math import isinf

from rsrepro.catalog.spec import ModelSpec
from rsrepro.metrics.scores import ScoringProtocol, size_bounds
from rsrepro.reports.experiment import Experiment
from rsrepro.splits.info import SplitInfo
from rsrepro.studies.recipe import Value, differences
from rsrepro.studies.request import TRAINING_VERSION
from rsrepro.studies.study import Table, weights_name
from rsrepro.utils import counted, listed

PROTOCOL_MEANINGS: dict[ScoringProtocol, str] = {
    "paper": "best epoch on the validation set, AP as in Ultralytics 8.2.0",
    "strict": "last epoch, COCO's AP",
}
ORIENTED_OVERLAP: dict[ScoringProtocol, str] = {"paper": "ProbIoU, as in Ultralytics", "strict": "exact polygon IoU"}
METRICS = {"precision": "P", "recall": "R", "map50": "mAP50", "map50_95": "mAP50:95"}


def joined(*sentences: str) -> str:
    """Join sentences into a paragraph, leaving out the empty ones."""
    return " ".join(filter(None, sentences))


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
    return f"the weights of {weights_name(spec.weights)}" if spec.weights else "random weights"


def size_name(column: str) -> str:
    return column.removeprefix("ap_").replace("_", " ")


def size_rule(experiment: Experiment) -> str:
    """Say which objects each AP by size is over."""
    sizes = ((size_name(column), *size_bounds(metric)) for column, metric in experiment.study.sizes.items())
    ranges = (f"{name} {f'over {low:g}' if isinf(high) else f'{low:g}–{high:g}'}" for name, low, high in sizes)
    return f"AP by size is AP50:95, by the root of an object's area in pixels of the original image: {listed(ranges)}."


def scored_subset(split: SplitInfo) -> str:
    """Name in full the subset whose scores the tables show."""
    return "test" if split.test_images else "validation"


def scored_subsets(experiment: Experiment, table: Table) -> str:
    return " or ".join(dict.fromkeys(scored_subset(experiment.splits[name]) for name in experiment.datasets(table)))


def split_rule(split: SplitInfo) -> str:
    """Say how a split was made."""
    rule = {"official": "the dataset's official lists", "lists": "given lists"}.get(split.kind)
    if rule is None:
        rule = f"{'class-balanced ' if split.is_balanced else ''}{ratio(split.reached_ratio)}, seed {split.seed}"
        if split.per_image:
            rule += ", image by image"
        elif not split.independent:
            rule += f", {'the given groups and ' if split.groups_id else ''}overlapping images kept together"
    if split.independent:
        rule += f"; {'the given groups' if split.groups_id else 'images'} stated to be independent"
    if split.cut_clips:
        rule += "; long video cut into stretches of time"
    if split.folds:
        rule += f"; {split.fold_count} folds, of which a run takes its seed modulo {split.fold_count}"
    if split.pooled:
        rule += ", after pooling the dataset's own lists"
    if split.tiling:
        rule += "; source images cut into tiles of {} px with {} px of overlap, both assumed".format(*split.tiling)
    if split.pixels and split.pixels.bands:
        rule += "; bands {}, {} and {} as red, green and blue".format(*split.pixels.bands)
    if split.pixels and split.pixels.white:
        rule += f"; scaled to 8 bits with {split.pixels.white:g} as white"
    return rule


def leak(split: SplitInfo) -> str:
    """Say how many scored images overlap one that was trained on. It is empty where none does."""
    if split.overlap is None:
        return "" if split.synthetic else "The split may leak: it was not checked for overlapping images."
    counts = [
        ("validation", split.overlap.val_images, split.val_images, "training"),
        ("test", split.overlap.test_images, split.test_images, "training or validation"),
    ]
    clauses = []
    for subset, count, total, where in counts:
        if count:
            # Overlap is counted in source images, and a tiled split knows only how many tiles it has.
            images = f"{count:,} of {total:,} {subset} images"
            if split.tiling:
                images = counted(count, f"{subset} source image")
            clauses.append(f"{images} {'overlaps' if count == 1 else 'overlap'} a {where} image")
    return f"The split leaks: {', and '.join(clauses)}." if clauses else ""


def recipe_changes(experiment: Experiment) -> list[str]:
    """Say how training differed from what the study asks for today."""
    sentences = []
    if experiment.overrides:
        sentences.append(f"Recipe overridden: {', '.join(assignments(experiment.overrides))}.")
    if experiment.earlier:
        sentences.append("From an earlier version of the study.")
    if experiment.version != TRAINING_VERSION:
        sentences.append(f"Training version {experiment.version}; the current one is {TRAINING_VERSION}.")
    return sentences


def title_suffix(experiment: Experiment) -> str:
    """Say in brackets how an experiment differs from today's study file, for the end of a title or a caption."""
    if not experiment.earlier:
        return f" ({', '.join(experiment.variation)})" if experiment.variation else ""
    words = ", ".join(dict.fromkeys([*experiment.variation, *_edits_since(experiment)]))
    return f" (earlier version {experiment.earlier}{': ' if words else ''}{words})"


def _edits_since(experiment: Experiment) -> Iterator[str]:
    """Describe how an earlier version of a study differs from today's."""
    then, now = experiment.study, experiment.source.study
    yield from assignments(differences(then.recipe, now.recipe))
    if then.baseline != now.baseline:
        yield f"baseline {experiment.name(then.baseline)}"
    starts = [study.models[study.baseline].weights for study in (then, now)]
    if len({start and start.sha256 for start in starts}) > 1:
        yield f"from {starting_weights(then.models[then.baseline])}"
    parts = {part.name: part.identity() for part in now.custom}
    for part in then.custom:
        if part.name != "control" and parts.get(part.name, part.identity()) != part.identity():
            yield f"an earlier {part.label}"
    if lost := [name for name in then.modules if name not in now.modules]:
        yield f"with {listed(then.modules[name] for name in lost)}"
    yield from (f"an earlier split {name}" for name in experiment.replaced_splits)


def what_ran(experiment: Experiment, model: str) -> str:
    """Say which model a label stands for. It is empty where the label already names the model."""

    def plain(text: str) -> str:
        return text.lower().replace("yolov", "yolo")  # Papers write both YOLOv11n and YOLO11n.

    name, spec = experiment.name(model), experiment.models[model]
    is_value = all(table.varies for table in experiment.study.tables if model in (row.model for row in table.rows))
    if model not in experiment.study.labels and is_value:
        return ""
    is_plain = plain(name) == plain(spec.label) or plain(f"{name} ").startswith(plain(f"{spec.network.label} "))
    return "" if is_plain else f"{name} is {spec.label}."


def own_recipe(experiment: Experiment, model: str) -> str:
    """Say how a row's training differs from the baseline's. It is empty where it does not."""
    own = assignments(experiment.models[model].settings)
    is_swept = any(table.varies and model in (row.model for row in table.rows) for table in experiment.study.tables)
    says_so = is_swept and len(own) == 1 and own[0].partition("=")[0].endswith(experiment.name(model).partition("=")[0])
    clauses = [f"trains with {listed(own)}"] if own and not says_so else []
    start = starting_weights(experiment.models[model])
    if start != starting_weights(experiment.models[experiment.study.baseline]):
        clauses.append(f"starts from {start}")
    return f"{experiment.name(model)} {' and '.join(clauses)}." if clauses else ""


def fork_lines(experiment: Experiment, model: str) -> list[str]:
    """Say what a row takes from a fork, and then how that differs from a stock row. It is empty for other rows."""
    runs = (run for (name, _), row in experiment.rows.items() if name == model for run in row.done)
    return next((list(use.lines) for run in runs if (use := run.spec.model.fork_use)), [])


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


def split_caveats(split: SplitInfo) -> list[str]:
    """Say what is wrong or unusual about a split's data."""
    remarks = {
        "Synthetic data: these figures say nothing about real imagery.": split.synthetic,
        "The copy of the dataset is partial.": split.partial,
        "Boxes are oriented.": split.oriented,
    }
    return [*filter(None, [leak(split)]), *(remark for remark, holds in remarks.items() if holds)]


def caveats(experiment: Experiment, datasets: Sequence[str], *, protocol: bool = True) -> str:
    """Say what makes a table or a figure differ from a clean one. What is usual is said only in the methods.

    `protocol` is off where the numbers rest on both protocols, or on neither.
    """
    sentences = [*recipe_changes(experiment), *fraction_used(experiment)]
    if any(run.spec.model.fork_has_changed for name in datasets for run in experiment.runs_on(name) if run.result):
        sentences.append("The fork has changed since these runs. Repeat the training command to check its rows.")
    if protocol and (experiment.protocol, experiment.study.protocol) != ("strict", "strict"):
        sentences.append(f"Protocol: {experiment.protocol} ({PROTOCOL_MEANINGS[experiment.protocol]}).")
    for dataset in datasets:
        if own := [*split_caveats(experiment.splits[dataset]), *binding_cap(experiment, dataset)]:
            sentences += [f"{experiment.dataset_label(dataset)}:", *own] if len(datasets) > 1 else own
    return " ".join(sentences)
