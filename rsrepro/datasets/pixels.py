"""Keep the former home of `Pixels` until its callers have moved."""

from rsrepro.datasets.record import Pixels

__all__ = ["Pixels"]
