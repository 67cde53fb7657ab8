import numpy as np
import pytest

from rsrepro.splits.scenes import class_scenes, effective_scenes, few_scenes_warnings
from rsrepro.splits.split import Split
from rsrepro.workspace import Workspace
from tests.runs.finished import small_split


def test_rare_classes_set_how_many_scenes_a_mean_rests_on():
    assert effective_scenes(240, [21] * 10) == 201
    assert effective_scenes(240, [100, 100, 6]) == 7
    assert effective_scenes(30, [30] * 10) == effective_scenes(30, [1, 0]) == 30


def test_scenes_count_by_their_objects():
    objects = np.array([[5] * 6, [100, 1, 0, 0, 0, 0], [4, 4, 1, 1, 1, 1], [9, 0, 0, 0, 0, 0], [0] * 6]).T
    assert class_scenes(objects) == pytest.approx([6, 2, 12**2 / 36, 1, 0])


def test_a_split_says_when_few_scenes_carry_its_score(tmp_path):
    split = small_split(Workspace.open(tmp_path / "work", create=True), "d", ratio=(1, 3))
    assert few_scenes_warnings([split]) == []
    joined = Split.of(split.info, split.root, [split.train, split.val], dict.fromkeys(split.val[:25], 0))
    assert "the 6 validation scenes count as 4, since 1 of them holds" in few_scenes_warnings([joined])[0]
