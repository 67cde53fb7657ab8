"""Turn finished runs into tables, figures and data frames."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rsrepro.api._arguments import AnyPath, open_workspace
from rsrepro.utils import OnProgress, silent

if TYPE_CHECKING:
    import pandas as pd

    from rsrepro.metrics.scores import ScoringProtocol
    from rsrepro.reports.write import Report


def report(
    paper: AnyPath | None = None,
    *,
    protocol: ScoringProtocol | None = None,
    figures: bool = True,
    workspace: AnyPath | None = None,
    on_progress: OnProgress = silent,
) -> Report:
    """Write the tables, the figures and the page from the finished runs. `paper` narrows the page to one study."""
    from rsrepro.reports.write import write_report

    return write_report(
        open_workspace(workspace),
        None if paper is None else str(paper),
        protocol,
        figures=figures,
        on_progress=on_progress,
    )


def results(*, every_score: bool = False, workspace: AnyPath | None = None) -> pd.DataFrame:
    """Return the finished runs as a tidy frame. Scores are unrounded fractions.

    Args:
        every_score: Give a line for each protocol, subset and class. Without it a run has one line in each
            experiment (`folder`) that holds it, with the scores that the tables show.
    """
    from rsrepro.reports.results import results

    return results(open_workspace(workspace), every_score=every_score)
