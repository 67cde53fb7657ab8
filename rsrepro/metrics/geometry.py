"""Keep the former home of the geometry until its callers have moved."""

from rsrepro.datasets.geometry import HORIZONTAL, ORIENTED, boxes_of, geometry_of

__all__ = ["HORIZONTAL", "ORIENTED", "boxes_of", "geometry_of"]
