"""Give every model's measured size beside the published one.

Measuring all the built-in models takes minutes, so sizes.json keeps their sizes under their identities. A model that
has been edited, or is the user's own, is measured anew. Only then is torch imported.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rsrepro.catalog.built_in import ENTRIES
from rsrepro.catalog.names import resolve_model
from rsrepro.catalog.spec import ModelSpec, Observed
from rsrepro.errors import UserError
from rsrepro.records import digest
from rsrepro.runs.cost import LayerCost, Size
from rsrepro.studies.load import PAPERS, load_study
from rsrepro.studies.recipe import Recipe
from rsrepro.studies.study import Metric, Study
from rsrepro.utils import OnProgress, silent

if TYPE_CHECKING:
    from rsrepro.models.detector import Detector

CLASSES = 20
IMGSZ = 640
RECORD = Path(__file__).with_name("sizes.json")


class Listed(NamedTuple):
    """A model with our measured size and the published one."""

    model: ModelSpec
    size: Size
    published_params_m: list[str]  # As printed. Papers may disagree.
    published_gflops: list[str]

    @property
    def size_notes(self) -> list[str]:
        """Say why our figures differ from the published ones."""
        if not (self.published_params_m or self.published_gflops):
            return []
        return [part.size_note for part in self.model.parts if part.size_note]


def list_models(source: str | None = None, on_progress: OnProgress = silent) -> list[Listed]:
    """List the rows of one study. With none, list those of both papers, and then each other built-in module."""
    studies = [load_study(name) for name in ([source] if source else PAPERS)]
    specs = studies[0].models if source else built_in_models(studies)
    listed = []
    for name, spec in specs.items():
        published = _printed(studies, name, "params"), _printed(studies, name, "gflops")
        listed.append(Listed(spec, size_of(spec), *published))
        on_progress("Measuring models", len(listed), len(specs))
    return listed


def built_in_models(papers: Sequence[Study]) -> dict[str, ModelSpec]:
    """Return the papers' rows, and then each other built-in module on YOLOv8n, by name."""
    specs = {name: spec for study in papers for name, spec in study.models.items()}
    return specs | {spec.name: spec for spec in (resolve_model(entry.name) for entry in ENTRIES)}


def size_of(spec: ModelSpec) -> Size:
    """Return a model's size for 20 classes at 640 px, from sizes.json if that has it."""
    identity, *size = recorded_sizes().get(spec.name, [""])
    return Size(*size) if identity == digest(spec.identity()) else measured_size(spec)


def measured_size(spec: ModelSpec) -> Size:
    """Build a model for 20 classes, and measure it at 640 px."""
    from rsrepro.models.size import measure_size

    return measure_size(_built(spec), IMGSZ)


def list_layers(spec: ModelSpec) -> list[LayerCost]:
    """Build a model for 20 classes, and measure each of its layers at 640 px."""
    from rsrepro.models.size import measure_layers

    if not (layers := measure_layers(_built(spec), IMGSZ)):
        raise UserError(f"{spec.label} is not made from a model YAML, so it has no numbered layers.")
    return layers


@cache
def recorded_sizes() -> dict[str, list]:
    return json.loads(RECORD.read_bytes())


def _printed(studies: Sequence[Study], model: str, metric: Metric) -> list[str]:
    rows = (row for study in studies for table in study.tables for row in table.rows if row.model == model)
    return list(dict.fromkeys(line[metric] for row in rows for line in row.published.values() if metric in line))


def _built(spec: ModelSpec) -> "Detector":
    from rsrepro.models.build import build_detector, control_widths
    from rsrepro.models.isolation import forked_generators

    with forked_generators():
        recipe = Recipe(imgsz=IMGSZ)
        if spec.control:
            spec = spec.model_copy(update={"observed": Observed(widths=control_widths(spec, CLASSES, recipe))})
        return build_detector(spec, CLASSES, recipe)
