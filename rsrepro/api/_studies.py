"""Start a study, and look at its models and its published figures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rsrepro.api._arguments import AnyPath, as_path, as_paths
from rsrepro.utils import OnProgress, silent

if TYPE_CHECKING:
    from rsrepro.models.listing import Listed
    from rsrepro.reports.audit import Finding
    from rsrepro.runs.cost import LayerCost
    from rsrepro.studies.write import Starter


def new_study(path: AnyPath) -> Starter:
    """Write a starter study file, and a block for it beside it. Nothing is overwritten."""
    from rsrepro.studies.write import new_study

    return new_study(path)


def models(paper: AnyPath | None = None, *, on_progress: OnProgress = silent) -> list[Listed]:
    """List a study's models, or else all built-in ones, with their measured and published sizes."""
    from rsrepro.models.listing import list_models

    return list_models(None if paper is None else str(paper), on_progress)


def layers(
    model: str, *, study: AnyPath | None = None, code: Sequence[AnyPath] = (), fork: AnyPath | None = None
) -> list[LayerCost]:
    """List a model's layers, each with its inputs, output shape, parameters and GFLOPs for 20 classes at 640 px.

    Args:
        model: A name such as yolo11n+p2, or a model YAML.
        study: The study whose baseline, modules and files the name may use.
        code: The Python files that hold a model YAML's own classes.
        fork: The fork of Ultralytics that builds a model YAML.
    """
    from rsrepro.catalog.names import resolve_model
    from rsrepro.models.listing import list_layers
    from rsrepro.studies.load import load_study

    loaded = None if study is None else load_study(str(study))
    custom, baseline = (loaded.custom, loaded.models[loaded.baseline]) if loaded else ((), None)
    return list_layers(resolve_model(model, custom, baseline, code=as_paths(code), fork=as_path(fork or None)))


def audit(paper: AnyPath, *, on_progress: OnProgress = silent) -> list[Finding]:
    """Check a study's published figures against each other, and its sizes against our models' for 20 classes."""
    from rsrepro.models.listing import size_of
    from rsrepro.reports import audit as rules
    from rsrepro.studies.load import load_study

    study = load_study(str(paper))
    models = rules.models_with_published_size(study)
    sizes = {}
    for model in models:
        sizes[model] = size_of(study.models[model])
        on_progress("Measuring models", len(sizes), len(models))
    return rules.audit(study, sizes)
