import hashlib
import re
import tarfile
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rsrepro.splits.balance import choose_training, divide
from rsrepro.splits.make import make_split
from rsrepro.splits.split import count_objects

SHARE = Fraction(7, 10)


def choose(objects, seed=96, share=SHARE):
    return choose_training(objects, np.arange(len(objects)), share, seed)


def assert_at_the_limit(objects, training, share=0.7):
    assert abs(training.sum() - share * len(objects)) <= 0.5 + 1e-9
    assert np.abs(objects[training].sum(axis=0) - share * objects.sum(axis=0)).max() <= 0.5 + 1e-9
    assert np.abs((objects[training] > 0).sum(axis=0) - share * (objects > 0).sum(axis=0)).max() <= 1 + 1e-9


def clustered(images):
    """Classes that come in crowds and together, as storage tanks and ships do."""
    random = np.random.RandomState(0)
    present = random.random_sample((images, 6)) < [0.05, 0.08, 0.1, 0.2, 0.3, 0.04]
    present[:, 1] |= present[:, 0]
    return present * random.randint(1, [60, 20, 3, 8, 2, 12], size=(images, 6), dtype=np.int64)


@pytest.mark.parametrize("share", [SHARE, Fraction(4, 5), Fraction(1, 3)])
@pytest.mark.parametrize("seed", range(4))
def test_every_class_is_within_half_an_object(share, seed):
    objects = clustered(600)
    assert_at_the_limit(objects, choose(objects, seed, share), float(share))


def test_the_choice_is_frozen_and_follows_the_seed():
    """Published runs name their split by id, so this must hold on every machine and in every release."""
    objects = clustered(600)
    assert hashlib.sha256(choose(objects).tobytes()).hexdigest()[:16] == "855b6e0b03bf05de"
    assert (choose(objects, 97) != choose(objects)).mean() > 0.3


@pytest.mark.parametrize("seed", range(12))
def test_the_search_finds_a_balanced_split_when_enumeration_does(seed):
    random = np.random.default_rng(seed)
    objects = random.integers(1, 4, (16, 3)) * (random.random((16, 3)) < 0.6)
    choices = np.arange(2**16)[:, None] >> np.arange(16) & 1
    errors = np.abs(10 * choices[choices.sum(axis=1) == 11] @ objects - 7 * objects.sum(axis=0)).max(axis=1)
    assert errors.min() <= 5
    assert np.abs(10 * objects[choose(objects)].sum(axis=0) - 7 * objects.sum(axis=0)).max() <= 5


@pytest.mark.parametrize("images", [8, 60])
def test_a_class_in_two_images_lies_on_both_sides_and_one_in_a_single_image_trains(images):
    objects = np.zeros((images, 3), np.int64)
    objects[:, 0], objects[:2, 1], objects[2, 2] = 1, 10, 4
    for seed in range(5):
        assert objects[choose(objects, seed, Fraction(9, 10))].sum(axis=0)[1:].tolist() == [10, 4]


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=4), st.integers(0, 25)), min_size=1, max_size=24))
def test_a_group_is_never_parted(images):
    objects = np.array([np.bincount(ids, minlength=3) for ids, _ in images], np.int64)
    groups = np.unique([group for _, group in images], return_inverse=True)[1]
    for ratio in ((7, 3), (8, 1, 1)):
        subsets = divide(objects, groups, ratio, 96)
        assert len(set(zip(groups, subsets, strict=True))) == len(set(groups))


def test_real_nwpu_keeps_its_published_id_and_reaches_the_limit_for_any_seed(real_data, workspace):
    made = make_split(workspace, "nwpu", real_data, per_image=True)
    assert made.split.info.id == "80b014a681bc6744"
    assert not made.split.info.partial
    assert "The papers count 3,651 objects; this copy has 3,896 (+245)." in made.remarks
    objects = count_objects(made.split.train + made.split.val, 10)
    assert objects.sum(axis=0).tolist() == [757, 302, 655, 390, 524, 159, 163, 224, 124, 598]
    assert (~objects.any(axis=1)).sum() == 150
    for seed in range(30):
        assert_at_the_limit(objects, choose(objects, seed))


def test_real_dior_labels_reach_the_limit(real_data):
    with tarfile.open(real_data / "dior-labels.tar.xz") as archive:
        files = (archive.extractfile(member) for member in archive if member.isfile() and "Horizontal" in member.name)
        names = [re.findall(rb"<name>(.*?)</name>", file.read()) for file in files]
    classes = sorted({name for image in names for name in image})
    objects = np.array([[image.count(name) for name in classes] for image in names])
    assert objects.shape == (23_463, 20)
    for seed in (96, 97):
        assert_at_the_limit(objects, choose(objects, seed))
    subsets = divide(objects, np.maximum(np.arange(23_463) // 4, np.arange(23_463) - 6_000), (8, 1, 1), 96)
    for number, share in enumerate((0.8, 0.1, 0.1)):
        assert np.abs(objects[subsets == number].sum(axis=0) - share * objects.sum(axis=0)).max() <= 2 / 3


def test_crowded_images_reach_the_limit():
    means = (16, 9, 2.5, 26, 3.5, 1.5, 2, 1, 0.5, 9)
    objects = np.random.RandomState(0).exponential(means, (200, 10)).astype(np.int64)
    training = divide(objects, np.arange(200), (7, 3), 96) == 0
    assert training.sum() == 140
    assert np.abs(10 * objects[training].sum(axis=0) - 7 * objects.sum(axis=0)).max() <= 5


def test_three_subsets_reach_the_limit_with_groups():
    objects = clustered(600)
    subsets = divide(objects, np.maximum(np.arange(600) // 3, np.arange(600) - 100), (8, 1, 1), 96)
    assert np.bincount(subsets).tolist() == [480, 60, 60]
    for number, share in enumerate((0.8, 0.1, 0.1)):
        assert np.abs(objects[subsets == number].sum(axis=0) - share * objects.sum(axis=0)).max() <= 2 / 3


def test_many_classes_take_a_bounded_number_of_steps_and_report_them():
    random = np.random.RandomState(0)
    objects = np.array([np.bincount(random.randint(800, size=60), minlength=800) for _ in range(200)])
    steps = []
    subsets = divide(objects, np.arange(200), (7, 3), 96, lambda task, done, total: steps.append(done))
    assert 0 < max(steps) < 600
    assert np.bincount(subsets).tolist() == [140, 60]
    assert objects[subsets == 1].sum(axis=0).all()
