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
    study: AnyPath | None = None,
    *,
    protocol: ScoringProtocol | None = None,
    figures: bool = True,
    history: bool = False,
    workspace: AnyPath | None = None,
    on_progress: OnProgress = silent,
    paper: AnyPath | None = None,
) -> Report:
    """Write each study's tables, figures and page from the finished runs, as its file is now.

    Args:
        study: The file or name of one study. The others' files are then left alone. `paper` means the same.
        protocol: Shown in place of the study's own.
        figures: False skips the figures, which take most of the time.
        history: Write the earlier versions of each study too.
    """
    from rsrepro.reports.write import write_report

    named = paper if study is None else study
    return write_report(
        open_workspace(workspace),
        None if named is None else str(named),
        protocol,
        figures=figures,
        history=history,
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
