"""Find the GeoTIFFs whose footprints overlap. They show one place, however different it looks on their dates."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from tifffile import TiffFile

from rsrepro.splits.features import ImageFile
from rsrepro.splits.groups import Link

if TYPE_CHECKING:
    from pyproj import Transformer

_USER_DEFINED = 32767  # In place of an EPSG code.
_INSET_PX = 1.0  # Tiles that only touch do not overlap, even after rounding.


def overlapping_footprints(images: Sequence[ImageFile]) -> list[Link]:
    """Return the pairs of georeferenced images that share some ground."""
    tiffs = {i: image.root / image.sample.path for i, image in enumerate(images)}
    found = {i: each for i, path in tiffs.items() if path.suffix.lower() in (".tif", ".tiff") and (each := _read(path))}
    if len(found) < 2:
        return []
    import shapely  # Most datasets have no GeoTIFF, and need not wait for these libraries.

    if len({system for system, _ in found.values()}) > 1:
        found = {i: _in_degrees(system, points) for i, (system, points) in found.items()}
    at, systems = list(found), [system for system, _ in found.values()]
    shapes = [shapely.MultiPoint(points).convex_hull for _, points in found.values()]
    pairs = shapely.STRtree(shapes).query(shapes, predicate="intersects")
    return [(at[a], at[b]) for a, b in pairs[:, pairs[0] < pairs[1]].T.tolist() if systems[a] == systems[b]]


def _read(path: Path) -> tuple[int | str, NDArray] | None:
    """Return a file's coordinate system, as an EPSG code where it has one, and points that outline it, as (n, 2)."""
    with suppress(ValueError, LookupError, TypeError), TiffFile(path, is_ome=False) as file:
        page = file.pages.first
        keys = dict(page.geotiff_tags or {})
        matrix, scale, ties = (keys.pop(f"Model{tag}", None) for tag in ("Transformation", "PixelScale", "Tiepoint"))
        if "GTModelTypeGeoKey" not in keys:
            return None  # Its coordinates may be anything, such as its own pixels.
        size = np.array([page.imagewidth, page.imagelength])
        corners = _INSET_PX + np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (size - 2 * _INSET_PX)
        if matrix is not None:
            matrix = np.reshape(matrix, (4, 4))
            points = corners @ matrix[:2, :2].T + matrix[:2, 3]
        elif len(ties := np.reshape(ties, (-1, 6))) == 1:
            points = ties[0, 3:5] + (corners - ties[0, :2]) * [scale[0], -scale[1]]
        else:
            points = ties[:, 3:5]  # Ground control points, as radar images have.
        is_projected = keys["GTModelTypeGeoKey"] == 1
        code = int(keys.get("ProjectedCSTypeGeoKey" if is_projected else "GeographicTypeGeoKey", _USER_DEFINED))
        return (repr(keys) if code == _USER_DEFINED else code, points) if np.isfinite(points).all() else None
    return None


def _in_degrees(system: int | str, points: NDArray) -> tuple[int | str, NDArray]:
    """Convert to longitude and latitude. A system without a known code is compared only with itself."""
    from pyproj.exceptions import ProjError

    with suppress(ProjError):
        if isinstance(system, int):
            longitudes, latitudes = _to_degrees(system).transform(points[:, 0], points[:, 1], errcheck=True)
            return "degrees", np.column_stack([np.unwrap(longitudes, period=360), latitudes])
    return system, points


@cache
def _to_degrees(code: int) -> "Transformer":
    from pyproj import Transformer

    return Transformer.from_crs(code, 4326, always_xy=True)
