"""Define the commands that need no workspace: `models`, `audit` and `new-study`."""

import json
import shlex
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rsrepro import api
from rsrepro.cli.common import console, progress_bar
from rsrepro.errors import UserError

if TYPE_CHECKING:
    from rsrepro.models.listing import Listed
    from rsrepro.runs.cost import LayerCost


COUNTING = (
    "Ours are for 20 classes at 640 px, fused; Unfused is before that. GFLOPs are twice the multiply-adds "
    "of every convolution and matrix product. The FFR-YOLO and HAF-YOLO papers seem to cut parameters off at one "
    "decimal, to omit attention's products, and in many rows to count the norms too, which adds 0.1 to 0.2 GFLOPs."
)


def models(
    study: Annotated[
        str | None,
        typer.Option("--study", "--paper", metavar="STUDY", help="Only the rows of a study, ffr or haf."),
    ] = None,
    layers: Annotated[
        str | None, typer.Option(metavar="MODEL", help="List this model's layers, to see where a module can go.")
    ] = None,
    code: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="For --layers: a file with a model YAML's own classes.")
    ] = None,
    fork: Annotated[
        Path | None, typer.Option(metavar="PATH", help="For --layers: the fork of Ultralytics that builds the YAML.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list instead of a table.")] = False,
) -> None:
    """List the models with their measured and published sizes, or the layers of one model."""
    if layers is not None:
        _print_layers(api.layers(layers, study=study, code=code or (), fork=fork), as_json)
        return
    if code or fork:
        raise UserError("--code and --fork go with --layers. A study names them under `code` and `fork`.")
    with progress_bar() as on_progress:
        listed = api.models(study, on_progress=on_progress)
    if as_json:
        console.print(json.dumps([_as_json(row) for row in listed], indent=2))
    else:
        _print_table(listed)
        _print_legend(listed)


def _print_layers(layers: list["LayerCost"], as_json: bool) -> None:
    if as_json:
        console.print(json.dumps([layer.model_dump() for layer in layers], indent=2))
        return
    lines = [["Layer", "Class", "Inputs", "Output", "Params", "GFLOPs"]]
    for layer in layers:
        shapes = ", ".join("x".join(map(str, shape)) for shape in layer.shapes) or "-"
        lines.append([layer.number, layer.name, ", ".join(layer.inputs), shapes, *_size_cells([layer])])
    _print_columns([*lines, ["All", "", "", "", *_size_cells(layers)]], "<<<<>>")
    legend = "For 20 classes at 640 px, fused. A study's replace, insert_after and freeze take these numbers."
    if not all(layer.number.isdigit() for layer in layers):
        legend += " A layer with a letter was added by a module."
    console.print(f"\n{textwrap.fill(legend, min(console.width, 110))}")


def _size_cells(layers: list["LayerCost"]) -> list[str]:
    return [f"{sum(layer.params for layer in layers):,}", f"{sum(layer.gflops for layer in layers):.3f}"]


def _as_json(row: "Listed") -> dict[str, object]:
    return {
        "name": row.model.name,
        **row.size._asdict(),
        "published_params_m": next(map(float, row.published_params_m), None),
        "published_gflops": next(map(float, row.published_gflops), None),
        "label": row.model.label,
        "fidelity": row.model.fidelity,
        "no_verdict": row.model.no_verdict or None,
        "size_notes": row.size_notes,
    }


def _notes(listed: list["Listed"]) -> dict[str, int]:
    """Number the rows' notes, each once."""
    notes = dict.fromkeys(note for row in listed for note in _row_notes(row))
    return {note: number for number, note in enumerate(notes, 1)}


def _row_notes(row: "Listed") -> list[str]:
    # The fidelity column already marks an approximation.
    return [*row.size_notes, *(f"No verdict: {part.no_verdict}." for part in row.model.parts if part.no_verdict)]


def _print_table(listed: list["Listed"]) -> None:
    numbers = _notes(listed)
    lines = [["Model", "Params (M)", "Unfused", "Published", "GFLOPs", "Published", "Fidelity", "Notes"]]
    for row in listed:
        lines.append(
            [
                row.model.name,
                f"{row.size.params / 1e6:.3f}",
                f"{row.size.params_unfused / 1e6:.3f}",
                ", ".join(row.published_params_m) or "-",
                f"{row.size.gflops:.2f}",
                ", ".join(row.published_gflops) or "-",
                row.model.fidelity,
                " ".join(str(numbers[note]) for note in _row_notes(row)),
            ]
        )
    _print_columns(lines, "<>>>>><<")


def _print_columns(lines: list[list[str]], sides: str) -> None:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(line, sides, widths, strict=True))
        console.print("  ".join(cells).rstrip(), style="bold" if line is lines[0] else None)


def _print_legend(listed: list["Listed"]) -> None:
    from rsrepro.catalog.built_in import FAMILIES, FIDELITY_MEANINGS

    grades = {row.model.fidelity for row in listed}
    places: dict[str, set[str]] = {}
    for module in (module for row in listed for module in row.model.modules if module.edit != "width"):
        places.setdefault(" ".join(map(str, [module.edit, *module.layers])), set()).add(module.name)
    sections = {
        "Counting": [COUNTING],
        "Notes": [f"{number}. {note}" for note, number in _notes(listed).items()],
        "Fidelity": [f"{grade}: {meaning}" for grade, meaning in FIDELITY_MEANINGS.items() if grade in grades],
        "All the baselines": [
            ", ".join(pattern.format(f"[{'|'.join(scales)}]") for pattern, scales in FAMILIES.items())
        ],
        "Modules by place. Join one from each to a baseline with +, as in yolo11s+fapd+p2": [
            f"{place}: {', '.join(sorted(names))}" for place, names in places.items()
        ],
    }
    for heading, paragraphs in sections.items():
        if paragraphs:
            console.print(f"\n{heading}", style="bold")
        for paragraph in paragraphs:
            console.print(
                textwrap.fill(paragraph, min(console.width, 110), initial_indent="  ", subsequent_indent="    ")
            )


def audit(
    source: Annotated[str, typer.Option("--study", "--paper", metavar="STUDY", help="A study file, ffr or haf.")],
) -> None:
    """Check a paper's published figures against each other. Needs no data or training."""
    from rsrepro.reports.audit import RULES
    from rsrepro.studies.load import load_study

    study = load_study(source)
    if not any(row.published or row.published_by_class for table in study.tables for row in table.rows):
        console.print(f"{study.title} has no published figures to check.")
        return
    with progress_bar() as on_progress:
        findings = api.audit(source, on_progress=on_progress)
    console.print(f"The published figures of {study.title}", style="bold underline")
    for rule, heading in RULES.items():
        texts = [finding.text for finding in findings if finding.rule == rule]
        console.print(f"\n{heading}: {len(texts) or 'none'}", style="bold")
        for text in texts:
            console.print(f"  - {text}")
    console.print("\nA finding shows that figures disagree, not why. Models are built with 20 classes.")


def new_study(path: Annotated[Path, typer.Argument(help="The study file to write, such as my-study.yaml.")]) -> None:
    """Write a study file and an example block, to test a module of your own."""
    written = api.new_study(path)
    console.print(f"Wrote the study {written.study} and its block {written.block}. To run them as they are:")
    console.print("  rsrepro split nwpu --source PATH")
    console.print(f"  rsrepro ablate --study {shlex.quote(str(written.study))}")
    console.print("  rsrepro report")
