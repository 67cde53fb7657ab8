"""Keep the former home of `shared_ground` until its caller has moved."""

from rsrepro.splits.overlap import shared_ground

__all__ = ["shared_ground"]
