import shutil

import numpy as np
import pytest

from rsrepro.errors import UserError
from rsrepro.splits.export import export_split
from rsrepro.splits.info import content_folder, find_fold, find_split, list_splits, split_command
from rsrepro.splits.make import make_split
from rsrepro.splits.merge import copy_split, other_split_note
from rsrepro.splits.store import load_split, verify_content
from rsrepro.utils import silent
from rsrepro.workspace import Workspace
from tests.datasets.layouts import make_scenes, put, write_dior
from tests.splits.test_overlap import COPIES, ground, origins, write


@pytest.fixture
def source(tmp_path):
    return write_dior(tmp_path / "DIOR", make_scenes(["ship", "harbor", "bridge"], 30))


def paths(samples):
    return {sample.path for sample in samples}


def test_every_image_validates_once_and_the_test_subset_is_that_of_the_plain_split(workspace, source):
    plain = make_split(workspace, "mine", source, ratio=(6, 2, 2), name="plain").split
    info = make_split(workspace, "mine", source, ratio=(6, 2, 2), folds=3).info
    assert find_split(workspace, "mine") == info
    assert [info.for_seed(seed).fold for seed in (0, 1, 2, 3, 1001)] == [0, 1, 2, 0, 2]
    assert plain.info.for_seed(5) is plain.info
    assert info.reached_ratio == (8, 4, 3)
    assert "--folds 3 --ratio 3:1:1" in split_command(info.folds[1])
    folds = [load_split(workspace, fold.id) for fold in info.folds]
    pool = paths(plain.train + plain.val)
    assert sorted(sample.path for fold in folds for sample in fold.val) == sorted(pool)
    for number, fold in enumerate(folds):
        assert (len(fold.val), paths(fold.train), paths(fold.test)) == (8, pool - paths(fold.val), paths(plain.test))
        assert set((workspace.splits / f"mine/fold-{number}/val.txt").read_text().splitlines()) == paths(fold.val)
    assert np.ptp([fold.val_objects for fold in info.folds], axis=0).max() <= 1
    with pytest.raises(UserError, match="mine/fold-0"):
        load_split(workspace, info.id)


def test_copies_stay_in_one_fold(tmp_path, workspace):
    source = write(tmp_path / "d", [*map(ground, range(6)), *(copy(ground(n)) for n, copy in enumerate(COPIES))])
    for fold in make_split(workspace, "mine", source, folds=3).info.folds:
        split = load_split(workspace, fold.id)
        assert len(split.val) == 4
        assert not set(origins(split.train)) & set(origins(split.val))
    with pytest.raises(UserError, match="too few"):
        make_split(workspace, "mine", source, folds=7)


def test_official_folds_keep_the_test_list_apart(workspace, source):
    official = make_split(workspace, "dior", source, official=True).split
    assert paths(make_split(workspace, "dior", source, official=True, folds=3).split.test) == paths(official.val)


def test_the_lists_of_folds_give_the_same_split_and_go_with_their_name(tmp_path, workspace, source):
    info = make_split(workspace, "mine", source, ratio=(6, 2, 2), folds=3).info
    lists = shutil.copytree(workspace.splits / "mine", tmp_path / "lists")
    assert make_split(workspace, "mine", source, lists=lists, name="again").info.id == info.id
    shutil.copytree(lists / "fold-0", lists / "fold-1", dirs_exist_ok=True)
    with pytest.raises(UserError, match="do not fit"):
        make_split(workspace, "mine", source, lists=lists)
    make_split(workspace, "mine", source)
    assert not list(workspace.splits.glob("mine/fold-*"))


@pytest.mark.parametrize("options", [{"folds": 0}, {"folds": 11}, {"folds": 3, "ratio": (8, 2)}])
def test_bad_options_are_refused(workspace, source, options):
    with pytest.raises(UserError, match="folds"):
        make_split(workspace, "mine", source, **options)


def test_folds_are_exported_together_or_alone(tmp_path, workspace, source):
    info = make_split(workspace, "mine", source, folds=3).info
    export_split(workspace, "mine", "yolo", tmp_path / "all", silent)
    one = export_split(workspace, "mine/fold-1", "yolo", None, silent)
    for exported in (tmp_path / "all/fold-1", one):
        assert make_split(workspace, "back", exported, official=True).info.id == info.folds[1].id
    with pytest.raises(UserError, match="fold-0, fold-1 and fold-2"):
        find_fold(workspace, "mine/fold-3")


def test_folds_are_copied_with_their_split_unless_one_is_exchanged(tmp_path, workspace, source):
    info = make_split(workspace, "mine", source, folds=3).info
    target = Workspace.open(tmp_path / "target", create=True)
    copy_split(workspace, target, info.id)
    assert list_splits(target) == [info]
    assert (target.splits / "mine/fold-2/train.txt").exists()
    verify_content(target, load_split(target, info.folds[2].id))
    forged = info.model_copy(update={"folds": (*info.folds[:2], info.folds[0].model_copy(update={"fold": 2}))})
    put(content_folder(workspace, info.id) / "info.json", forged.model_dump_json())
    with pytest.raises(UserError, match="damaged"):
        copy_split(workspace, target, info.id)


def test_another_split_of_the_same_images_is_named(tmp_path, workspace, source):
    ours, theirs = (make_split(workspace, "mine", source, seed=seed, folds=seed).info for seed in (3, 1))
    other = make_split(workspace, "mine", write_dior(tmp_path / "other", make_scenes(["ship"], 10))).info
    assert ours.id in other_split_note([other, ours], theirs)
    assert other_split_note([other], theirs) is other_split_note([ours], ours.folds[1]) is None
