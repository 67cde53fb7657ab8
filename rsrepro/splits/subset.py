"""Keep the former name of `take_fraction` until its callers have moved."""

from rsrepro.splits.split import take_fraction as subset

__all__ = ["subset"]
