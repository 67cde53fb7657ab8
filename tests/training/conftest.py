import cv2
import numpy as np
import pytest

from rsrepro.datasets.geometry import ORIENTED
from rsrepro.datasets.synthetic import write_scenes
from rsrepro.splits.make import make_split
from rsrepro.workspace import Workspace


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A workspace, and its split of 14 + 6 generated images."""
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder / "images", 20)
    workspace = Workspace.open(folder / "work", create=True)
    return workspace, make_split(workspace, "scenes", folder / "images").split


@pytest.fixture(scope="session")
def oriented_scenes(tmp_path_factory):
    """A workspace, and its split of generated images of rotated bars, with a test subset."""
    folder, random = tmp_path_factory.mktemp("bars"), np.random.default_rng(0)
    for name in ("images", "labels"):
        (folder / "data" / name).mkdir(parents=True)
    (folder / "data" / "classes.txt").write_text("light\ndark\n")
    for number in range(22):
        image = cv2.resize(random.integers(60, 190, (12, 16, 3), np.uint8), (128, 96))
        bars = ORIENTED.corners(random.uniform((30, 30, 30, 10, 0), (98, 66, 50, 20, np.pi), (2, 5)))
        for shade, corners in zip((255, 0), bars, strict=True):
            cv2.fillConvexPoly(image, corners.round().astype(int), (shade,) * 3)
        cv2.imwrite(str(folder / "data" / "images" / f"{number}.png"), image)
        rows = np.column_stack([[0, 1], (bars / (128, 96)).reshape(2, 8)])
        np.savetxt(folder / "data" / "labels" / f"{number}.txt", rows, "%g")
    workspace = Workspace.open(folder / "work", create=True)
    return workspace, make_split(workspace, "bars", folder / "data", ratio=(7, 2, 2), oriented=True).split
