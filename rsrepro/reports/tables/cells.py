"""Make the cells, headings and notes that several kinds of table share, for scores, sizes and speeds."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from rsrepro.catalog.built_in import FIDELITY_MEANINGS
from rsrepro.reports import comparisons, formatting
from rsrepro.reports.experiment import Experiment, RowRuns, file_stem
from rsrepro.reports.render.table import Cell, Column, PrintedTable, Section
from rsrepro.reports.statistics import Estimate, Interval, MeanStd, mean_std
from rsrepro.runs.folder import Cost, RunState
from rsrepro.studies.study import Metric, Row, Table
from rsrepro.utils import listed

COST_METRICS: tuple[Metric, ...] = ("params", "gflops", "fps")
EMPTY = Cell("–", tone="muted", numbers=("",))
MODEL, SEEDS = Column("Model", align="left"), Column("n")
INTERVAL_COLUMNS = Column("On these images"), Column("On new images")
MEAN_NOTE = "Scores are means ± sample standard deviations over n seeds."
GAIN_NOTE = "A gain is the mean difference, in percentage points, over the seeds that both models have finished."
SEEDS_ONLY_NOTE = (
    f"{MEAN_NOTE} {GAIN_NOTE} Its 95% t interval holds on these images: it covers the seeds, and not the choice of "
    "images."
)
INTERVALS_NOTE = (
    "Brackets hold 95% intervals. The one on these images is a t interval, and covers the seeds. "
    "The one on new images also covers the choice of images, by a bootstrap of scenes."
)

_UNFINISHED: dict[RunState, str] = {
    "failed": "failed",
    "damaged": "stored but damaged",
    "diverged": "diverged (final, and left out of the mean)",
}
_FORMATS = {"params": (2, 1e-6), "gflops": (1, 1), "fps": (1, 1), "network_ms": (2, 1)}  # Decimals and scale.
_NOT_MEASURED = replace(EMPTY, footnotes=("Not measured.",))


def subtable(
    experiment: Experiment,
    table: Table,
    suffix: str,
    title: str,
    columns: Sequence[Column],
    sections: Sequence[Section],
    notes: Iterable[str],
    *,
    protocol: bool = True,
) -> PrintedTable:
    """Make a table that stands beside one of the study's. It gets its number later, and is dropped if it is empty.

    `protocol` is off where the numbers rest on both protocols, or on neither.
    """
    return PrintedTable(
        name=f"{file_stem(f'table-{table.number}')}-{suffix}",
        number="",
        title=f"{title} on {listed(map(experiment.dataset_label, experiment.datasets(table)))}",
        conditions=table_conditions(experiment, table, protocol=protocol),
        columns=tuple(columns),
        sections=tuple(section for section in sections if section.rows),
        notes=(*notes, *comparisons.equal_weights_warnings(experiment, (row.model for row in table.rows))),
    )


def label_cell(experiment: Experiment, row: Row) -> Cell:
    """Name a row's model, with footnotes on whatever the name does not say."""
    name, model = experiment.name(row.model), experiment.models[row.model]
    notes = [formatting.what_ran(experiment, row.model), formatting.own_recipe(experiment, row.model)]
    if row.label not in (name, row.model, model.label):
        notes.append(f"{name} is the row {row.label}.")
    if model.fidelity == "approximation":
        name += " (approx.)"
        notes.append(f"An approximation: {FIDELITY_MEANINGS['approximation']}.")
    return Cell(name, footnotes=tuple(filter(None, notes)))


def seeds_cell(runs: RowRuns) -> Cell:
    """Return the n of a row, and say what became of the seeds that are not in it."""
    if not runs.runs:
        return Cell("missing", tone="muted")
    if len(runs.done) == len(runs.runs):
        return Cell(str(len(runs.done)))
    groups = [(runs.seeds("pending") + runs.seeds("running"), "not finished")]
    groups += [(runs.seeds(state), words) for state, words in _UNFINISHED.items()]
    note = "; ".join(f"{formatting.named_seeds(seeds)} {words}" for seeds, words in groups if seeds)
    cell = Cell("diverged", tone="bad") if runs.seeds("diverged") else Cell("missing", tone="muted")
    text = f"{len(runs.done)} of {len(runs.runs)}" if runs.done else cell.text
    return replace(cell, text=text, footnotes=(f"{note.capitalize()}.",))


def lead_cells(experiment: Experiment, table: Table, row: Row, dataset: str) -> list[Cell]:
    """Return a row's name and n, with a footnote where its gain rests on fewer seeds than its mean."""
    runs = experiment.runs(row.model, dataset)
    cell = seeds_cell(runs)
    shared = runs.results.keys() & experiment.runs(table.baseline, dataset).results.keys()
    if len(shared) < len(runs.done):
        note = "The baseline has finished none of these seeds, so there is no gain."
        if shared:
            seeds = formatting.named_seeds(shared)
            note = f"The gain is over {seeds} alone: the baseline has finished no other of these."
        cell = replace(cell, footnotes=(*cell.footnotes, note))
    return [label_cell(experiment, row), cell]


def count_cell(count: int) -> Cell:
    return Cell(f"{count:,}", numbers=(str(count),))


def scores_cell(by_seed: dict[int, float], decimals: int = 2) -> Cell:
    return mean_cell(mean_std(by_seed.values()), decimals)


def mean_cell(value: MeanStd | None, decimals: int, scale: float = 100) -> Cell:
    """Write a mean, with its deviation if it has one. The default scale makes percentages of fractions."""
    if value is None:
        return EMPTY
    mean = f"{value.mean * scale:.{decimals}f}"
    return Cell(mean, numbers=(mean,)) if value.std is None else Cell.of_mean(mean, f"{value.std * scale:.{decimals}f}")


def points_cell(difference: float | None, decimals: int = 2) -> Cell:
    """Write a difference of fractions in points, with its sign."""
    if difference is None:
        return EMPTY
    return Cell(formatting.points(difference, decimals), numbers=(formatting.points(difference, decimals, plain=True),))


def interval_cell(interval: Interval | None) -> Cell:
    if interval is None:
        return EMPTY
    ends = tuple(formatting.points(end, plain=True) for end in interval)
    return Cell(formatting.interval(interval), numbers=ends, pair="interval")


def gain_columns(group: str = "") -> list[Column]:
    return [Column(title, group) for title in ("Gain", "95% interval")]


def gain_cells(gain: Estimate | None) -> list[Cell]:
    """Return the cells under `gain_columns`."""
    return [gain_cell(gain), these_images_cell(gain)]


def gain_cell(gain: Estimate | None, decimals: int = 2) -> Cell:
    return points_cell(gain.value if gain else None, decimals)


def these_images_cell(gain: Estimate | None) -> Cell:
    """Return a gain's interval on these images, or why it has none."""
    if gain and gain.interval is None:
        return Cell("no spread" if gain.degrees_of_freedom else "one seed")
    return interval_cell(gain.interval if gain else None)


def new_images_cell(gain: Estimate | None) -> Cell:
    return interval_cell(gain.new_images_interval if gain else None)


def p_cell(p: float | None, gain: Estimate | None) -> Cell:
    if p is None:
        return EMPTY
    notes = ("This p holds on these images alone.",) if gain and gain.new_images_interval is None else ()
    return Cell("< 0.001" if p < 0.001 else f"{p:.3f}", footnotes=notes)


def with_best(cells: Sequence[Cell], values: Sequence[float | None], *, lowest: bool = False) -> list[Cell]:
    """Put the best in bold. `values` are rounded as the cells are, so that cells which read alike are treated alike."""
    distinct = {value for value in values if value is not None}
    if len(distinct) < 2:
        return list(cells)
    best = min(distinct) if lowest else max(distinct)
    return [replace(cell, bold=value == best) for cell, value in zip(cells, values, strict=True)]


def finished_rows(experiment: Experiment, table: Table, dataset: str) -> list[Row]:
    return [row for row in table.rows if experiment.runs(row.model, dataset).done]


def section_heading(experiment: Experiment, table: Table, dataset: str, *more: str) -> str:
    """Name the dataset only where the table has several."""
    return ", ".join(filter(None, [experiment.dataset_label(dataset) if len(table.datasets) > 1 else "", *more]))


def table_conditions(experiment: Experiment, table: Table, *, protocol: bool = True) -> str:
    seeds = finished_seeds(experiment.row_runs(table))
    return formatting.conditions(experiment, experiment.datasets(table), seeds, protocol=protocol)


def finished_seeds(rows: Iterable[RowRuns]) -> set[int]:
    return {seed for row in rows for seed in row.finished_seeds}


def usual_setup(rows: Iterable[RowRuns]) -> str | None:
    """Name the device, precision and CPU with which the most rows were timed. Return None where none was."""
    counts = Counter(setup for row in rows for setup in set(map(_setup, row.costs)))
    return max(sorted(counts), key=counts.__getitem__, default=None)


def speed(row: RowRuns, setup: str | None, metric: str = "fps") -> MeanStd | None:
    """Average a row's timings from one device set-up. Return None where it has none."""
    timings = (getattr(cost, metric) for cost in row.costs if _setup(cost) == setup)
    return mean_std(timing for timing in timings if timing is not None)


def cost_column(rows: Sequence[RowRuns], metric: str, setup: str | None, *, rank: bool = True) -> list[Cell]:
    """Return a size or speed cell for each row. `setup` is the device set-up that the table's notes name."""
    decimals, scale = _FORMATS[metric]
    is_size = metric in ("params", "gflops")
    cells, values = [], []
    for row in rows:
        own = setup if is_size or speed(row, setup) else usual_setup([row])
        cost = mean_std(getattr(each, metric) for each in row.costs[:1]) if is_size else speed(row, own, metric)
        values.append(round(cost.mean * scale, decimals) if cost else None)
        if cost is None:
            cells.append(_NOT_MEASURED if row.done else EMPTY)
            continue
        notes = []
        if own != setup:
            notes.append(f"Measured on {own}, and not comparable with the other rows.")
            rank = False
        if not is_size and cost.n < len(row.done):
            notes.append(f"Over the {cost.n} of {len(row.done)} seeds that were timed on {own}.")
        cells.append(replace(mean_cell(cost, decimals, scale), footnotes=tuple(notes)))
    return with_best(cells, values, lowest=metric != "fps") if rank else cells


def cost_notes(experiment: Experiment, table: Table, metrics: Collection[str]) -> list[str]:
    """Say how a table's sizes and speeds were measured."""
    rows = experiment.row_runs(table)
    if (setup := usual_setup(rows)) is None:
        return []
    notes = []
    if "params" in metrics or "gflops" in metrics:
        notes.append("Parameters and GFLOPs are measured with norms folded in, for the dataset's classes at 640 px.")
    if "fps" in metrics:
        sizes = {run.spec.recipe.imgsz for row in rows for run in row.done}
        size = f"{min(sizes)} px" if len(sizes) == 1 else "each row's own input size"
        notes.append(f"FPS is measured on {setup} at {size} and batch 1, from preprocessing to NMS, for each seed.")
    if "network_ms" in metrics:
        notes.append("Network is the latency of the network alone, without preprocessing and NMS.")
    return notes


def _setup(cost: Cost) -> str:
    """Name what a speed depends on. The host bounds FPS on a fast GPU, so its CPU is part of that."""
    details = [cost.precision, f"host {cost.cpu}" if cost.cpu and not cost.device.startswith(cost.cpu) else None]
    return f"{cost.device} ({', '.join(filter(None, details))})" if any(details) else cost.device
