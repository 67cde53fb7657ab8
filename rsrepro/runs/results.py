"""Forward to `runs.folder`, until its importers have moved."""

from rsrepro.runs.folder import Analysis, Cost, Environment, Epoch, Progress, Result

__all__ = ["Analysis", "Cost", "Environment", "Epoch", "Progress", "Result"]
