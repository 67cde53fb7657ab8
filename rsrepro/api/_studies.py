"""Start a study, and look at its models and its published figures."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rsrepro.api._arguments import AnyPath
from rsrepro.utils import OnProgress, silent

if TYPE_CHECKING:
    from rsrepro.models.listing import Listed
    from rsrepro.reports.audit import Finding
    from rsrepro.studies.write import Starter


def new_study(path: AnyPath) -> Starter:
    """Write a starter study file, and a block for it beside it. Nothing is overwritten."""
    from rsrepro.studies.write import new_study

    return new_study(path)


def models(paper: AnyPath | None = None, *, on_progress: OnProgress = silent) -> list[Listed]:
    """List a study's models, or else all built-in ones, with their measured and published sizes."""
    from rsrepro.models.listing import list_models

    return list_models(None if paper is None else str(paper), on_progress)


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
