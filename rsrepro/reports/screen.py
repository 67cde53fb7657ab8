"""Rank a screen's candidates in a table, and say how to test the leaders. A screen gives no answers."""

from pathlib import Path
from typing import NamedTuple

from rsrepro.reports import commands, formatting
from rsrepro.reports.experiment import Experiment, file_stem
from rsrepro.reports.render.table import Cell, Chapter, Column, Headline, PrintedTable, Section
from rsrepro.reports.tables.cells import count_cell, points_cell
from rsrepro.runs.folder import Cost
from rsrepro.runs.stages import SCREEN_METRIC
from rsrepro.studies.screening import Scores, rank, seeds_earned
from rsrepro.studies.study import Table
from rsrepro.utils import counted, listed

MOST_LEADERS = 3
NO_ANSWER = "A screen gives no answers: the leaders were chosen for these scores, so their gains read too high."


class Ranked(NamedTuple):
    """A line of a screen. The baseline has one too."""

    model: str
    name: str
    gain: float | None
    seeds: int
    cost: Cost | None
    remark: str  # Why it is out, or that it lacks a seed which it has earned.


def ranking(experiment: Experiment, table: Table) -> list[Ranked]:
    """Return the baseline, and then the candidates with the best first."""
    (dataset,) = table.datasets
    scores = {row.model: _scores(experiment, row.model, dataset) for row in table.rows}
    baseline = scores.pop(table.baseline)
    earned = seeds_earned(scores, experiment.seeds)
    earned[table.baseline] = max(earned.values(), key=len)

    def line(model: str, gain: float | None, seeds: int) -> Ranked:
        runs, name = experiment.runs(model, dataset), experiment.name(model)
        is_finished = set(earned[model]) <= set(runs.finished_seeds)
        remark = "diverged" if runs.seeds("diverged") else "failed" if runs.seeds("failed") else ""
        remark = remark or ("" if is_finished else "unfinished")
        name = name.removeprefix(f"{experiment.name(table.baseline)} + ")
        return Ranked(model, name, gain, seeds, next(iter(runs.costs), None), remark)

    first = line(table.baseline, None, len(experiment.runs(table.baseline, dataset).done))
    return [first, *(line(each.model, each.gain, each.seeds) for each in rank(scores, baseline, experiment.seeds))]


def leaders(lines: list[Ranked]) -> list[Ranked]:
    """Return the best few of the candidates that reached the last round, if they are ahead of the baseline."""
    most_seeds = max(line.seeds for line in lines[1:])
    finalists = (line for line in lines[1:] if line.seeds == most_seeds and not line.remark)
    return [line for line in finalists if (line.gain or 0) > 0][:MOST_LEADERS]


def screen_chapter(experiment: Experiment, title: str) -> Chapter:
    """Build all that the report says of a screen, except its figures."""
    tables, headlines, steps = [], [], []
    changes = experiment.variation[1:]  # The first word is "screen", which the tables' own names say.
    for table in (table for table in experiment.tables if experiment.datasets(table)):
        lines, (dataset,) = ranking(experiment, table), table.datasets
        tables.append(_printed(experiment, table, lines))
        among = f"{counted(len(lines) - 1, 'candidate')} on {experiment.dataset_label(dataset)}"
        if any(line.remark == "unfinished" for line in lines):
            headlines.append(Headline(f"The screen of {among} is not finished.", NO_ANSWER, "not finished"))
            words, purpose = ["screen"], "To finish it:"
        elif best := leaders(lines):
            names = listed(f"{line.name} ({formatting.points(line.gain or 0)})" for line in best)
            text = f"Of {among}, {'the leaders are' if len(best) > 1 else 'the leader is'} {names}."
            headlines.append(Headline(text, NO_ANSWER, f"{best[0].name} leads"))
            words = ["ablate", "--confirm", *(word for line in best for word in ("--model", line.model))]
            purpose = f"To test the leader{'s' if len(best) > 1 else ''} on other seeds:"
        else:
            headlines.append(Headline(f"Of {among}, no finalist is ahead of the baseline.", "", "no leader"))
            continue
        if not commands.obstacle(experiment, [dataset]):
            steps.append((purpose, commands.training_command(experiment, words, [dataset], with_seeds=False)))
    return Chapter(
        study=experiment.study.name,
        folder=experiment.folder,
        tables_folder=None if experiment.earlier else Path(experiment.study.name, file_stem("_".join(changes))),
        title=title,
        is_numbered=False,
        is_screen=True,
        headlines=tuple(headlines),
        summary=tuple(filter(None, [*(each.text for each in headlines), NO_ANSWER])),
        next_steps=tuple(steps),
        results=tuple((table,) for table in tables),
    )


def _printed(experiment: Experiment, table: Table, lines: list[Ranked]) -> PrintedTable:
    rows = []
    for line in lines:
        sizes = [f"{line.cost.params / 1e6:.2f}", f"{line.cost.gflops:.1f}"] if line.cost else ["", ""]
        gain = Cell("") if line.gain is None else points_cell(line.gain)
        rows.append((Cell(line.name), gain, count_cell(line.seeds), *map(Cell, sizes), Cell(line.remark, tone="muted")))
    columns = [Column("Model", align="left"), *map(Column, ("Gain", "Seeds", "Param (M)", "GFLOPs"))]
    columns += [Column("Notes", align="left")] * any(line.remark for line in lines)
    name = experiment.table_name(table)
    meaning = (
        f"Gain is in points of {formatting.METRICS[SCREEN_METRIC]} on the validation images, over the baseline with "
        "the same seeds. Only the best third got three seeds, and the best ninth five."
    )
    return PrintedTable(
        name=name,
        number=table.number,
        title=experiment.study.captions.get(name, table.title).removesuffix(".") + _suffix(experiment),
        caveats=formatting.caveats(experiment, table.datasets),
        columns=tuple(columns),
        sections=(Section(tuple(row[: len(columns)] for row in rows)),),
        notes=(meaning, NO_ANSWER),
    )


def _suffix(experiment: Experiment) -> str:
    return formatting.title_suffix(experiment).replace("(screen, ", "(").removeprefix(" (screen)")


def _scores(experiment: Experiment, model: str, dataset: str) -> Scores:
    runs = experiment.runs(model, dataset)
    out: dict[int, float | None] = dict.fromkeys([*runs.seeds("diverged"), *runs.seeds("failed")])
    return out | experiment.scores(model, dataset, SCREEN_METRIC, protocol=experiment.study.protocol, subset="val")
