from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile

from rsrepro.datasets.record import Sample
from rsrepro.datasets.synthetic import write_scenes
from rsrepro.splits import features
from rsrepro.splits.make import make_split
from rsrepro.splits.names import same_source
from rsrepro.splits.overlap import shared_ground
from rsrepro.splits.split import take_fraction
from tests.datasets.layouts import put


def ground(seed):
    random = np.random.default_rng(seed)
    layers = (cv2.resize(random.random((n, n)), (200, 200), interpolation=cv2.INTER_CUBIC) for n in (8, 25, 60))
    return (sum(layers) * 85).clip(0, 255).astype(np.uint8)


COPIES = [
    lambda image: image[60:, 50:],
    lambda image: image[:, ::-1],
    lambda image: np.rot90(image[::-1])[20:],
    lambda image: cv2.resize(image, (130, 130), interpolation=cv2.INTER_AREA),
    lambda image: cv2.warpAffine(image, cv2.getRotationMatrix2D((100, 100), 37, 1.2), (200, 200)),
    lambda image: cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 30])[1], 0),
]


def write(folder, images):
    for index, image in enumerate(images):
        put(folder / f"images/{index}.png", cv2.imencode(".png", image)[1].tobytes())
        put(folder / f"labels/{index}.txt", "0 0.5 0.5 0.2 0.2\n")
    return put(folder / "data.yaml", "train: images\nval: images\nnames: [ship]\n")


@pytest.fixture
def copied(tmp_path):
    """The image n + 6 is a copy of the image n."""
    return write(tmp_path / "d", [*map(ground, range(6)), *(copy(ground(n)) for n, copy in enumerate(COPIES))])


def origins(samples):
    return [int(sample.path.split("/")[-1].removesuffix(".png")) % 6 for sample in samples]


@pytest.mark.parametrize("in_blocks", [False, True])
def test_copies_of_every_kind_stay_together(workspace, copied, monkeypatch, in_blocks):
    if in_blocks:
        for name, value in {"_BLOCK_SIZE": 3_000, "_EXACT_SIZE": 500, "_CELL_SIZE": 100}.items():
            monkeypatch.setattr(features, name, value)
    split = make_split(workspace, "mine", copied).split
    assert not set(origins(split.train)) & set(origins(split.val))
    assert (split.info.overlap.val_images, split.info.overlap.pairs) == (0, 6)
    assert np.bincount(split.scene_numbers("val")).tolist() == [2, 2]


def test_a_split_per_image_counts_and_draws_its_overlap(workspace, copied):
    made = make_split(workspace, "mine", copied, per_image=True, ratio=(7, 5))
    split = made.split
    leaked = [origin in origins(split.train) for origin in origins(split.val)]
    assert split.info.overlap.val_images == sum(leaked) > 0
    assert f"{sum(leaked)} of 5 validation images overlap" in made.warnings[0]
    assert cv2.imread(str(workspace.splits / "mine/overlap.jpg")).std() > 10
    assert shared_ground(workspace, split, "val", split)[0].tolist() == leaked
    leaked = [origin in origins(take_fraction(split, 0.9).train) for origin in origins(split.val)]
    assert any(leaked)
    assert shared_ground(workspace, split, "val", split, 0.9)[0].tolist() == leaked


def test_features_are_cached_and_a_damaged_entry_is_made_again(workspace, copied, monkeypatch):
    first = make_split(workspace, "mine", copied).split
    entry = next(workspace.cache.glob("features-*/*/*"))
    put(entry, entry.read_bytes()[:-9])
    extracted, extract = [], features._extract
    monkeypatch.setattr(features, "_extract", lambda grey: extracted.append(1) or extract(grey))
    assert make_split(workspace, "mine", copied, name="again").info.id == first.info.id
    assert len(extracted) == 1


def test_watermarks_borders_and_like_objects_join_nothing(tmp_path, workspace):
    blanks = [cv2.rectangle(np.full((200, 200), 60, np.uint8), (20 + 35 * n, 30, 20, 40), 220, -1) for n in range(4)]
    images = [*map(ground, range(4)), *blanks]
    for image in images:
        cv2.putText(image, "(c) Maps 2021", (15, 180), cv2.FONT_HERSHEY_SIMPLEX, 0.7, 255, 2)
        cv2.rectangle(image, (0, 0), (199, 199), 255, 8)
    write_scenes(tmp_path / "scenes", 40)
    for source in (write(tmp_path / "d", images), tmp_path / "scenes"):
        assert make_split(workspace, "mine", source).split.info.overlap.pairs == 0


@pytest.mark.parametrize(
    ("names", "together"),
    [
        ("a_jpg.rf.0f3a a_jpg.rf.77bc", True),
        ("P1__1__0___0 P1__1024__824___0", True),
        ("a_0_0_512_512 a_410_0_922_512_png.rf.12ab", True),
        ("a a_aug3", True),
        ("a_x0_y0 a_x512_y0", True),
        ("a_0_0 a_0_1", True),
        ("a_0_00000 a_0_00001", False),
        ("a_0_0 a_0_1 a_0_2 a_0_3 a_0_4 a_0_5", False),
        ("a_1_60_90_130 a_1_60_90_131 a_1_60_90_132", False),
        ("aircraft_1 aircraft_2", False),
        ("DJI_20200101_0001 DJI_20200101_0002", False),
        ("positive/001 negative/001", False),
        ("roof_tile_1 roof_tile_2 roof_tile_3 roof_tile_4", False),
        ("a_aug1 a_aug2", True),
        ("a_aug_001 a_aug_002 a_aug_003", False),
        ("a_aug_001_jpg.rf.12ab a_aug_001_flip a_aug_002 a_aug_003", True),
    ],
)
def test_naming_schemes(names, together):
    samples = [Sample(f"{name}.jpg", 9, 9, None, None, "") for name in [*names.split(), *"wxyz"]]
    assert same_source(samples) == ([[0, 1]] if together else [])


def test_many_numbered_copies_are_a_collection_unless_their_original_is_there():
    names = [f"{name}_rot_{number}" for name in "abcd" for number in range(60)] + ["a"]
    samples = [Sample(f"{name}.jpg", 9, 9, None, None, "") for name in names]
    assert same_source(samples) == [[*range(60), 240]]


def grouped_names(workspace, source, name="mine", **options):
    """The stems of each group of more than one image."""
    split = make_split(workspace, name, source, **options).split
    groups = {}
    for sample in split.samples:
        groups.setdefault(split.groups[sample], set()).add(Path(sample.path).stem)
    return sorted(sorted(group) for group in groups.values() if len(group) > 1)


def write_named(folder, images, suffix=".png"):
    for name, image in images.items():
        put(folder / f"images/{name}{suffix}", cv2.imencode(suffix, image)[1].tobytes())
        put(folder / f"labels/{name}.txt", "0 0.5 0.5 0.2 0.2\n")
    put(folder / "classes.txt", "ship\n")
    return folder


def test_one_name_that_ends_in_zeros_makes_no_grid_of_a_counter():
    names = [f"{i % 2}_{60 + 10 * (i % 9)}_30_{i // 30}_{i}" for i in range(60)]
    links = same_source([Sample(f"{name}.jpg", 9, 9, None, None, "") for name in names])
    assert sum(map(len, links)) <= 4  # Only the names that share the first one's prefix could be its tiles.


@pytest.mark.parametrize("are_tiles", [True, False])
def test_names_of_a_grid_hold_only_if_the_pixels_continue(tmp_path, workspace, are_tiles):
    images = {}
    for scene, row, column in np.ndindex(6, 2, 2):
        whole = cv2.GaussianBlur(ground(scene if are_tiles else [scene, row, column]), (0, 0), 1.5)
        images[f"s{scene}_{row}_{column}"] = whole[100 * row :, 100 * column :][:100, :100]
    assert list(map(len, grouped_names(workspace, write_named(tmp_path / "d", images)))) == [4] * 6 * are_tiles


def test_near_copies_without_features_stay_together_and_blanks_do_not(tmp_path, workspace):
    def calm_sea(n):
        sea = cv2.resize(np.random.default_rng(n).uniform(55, 65, (3, 3)), (240, 240), interpolation=cv2.INTER_CUBIC)
        return cv2.rectangle(sea.astype(np.uint8), (30 + 20 * n, 150 - 9 * n, 14, 5), 200, -1)

    images = {f"sea{'abcdefgh'[n]}": calm_sea(n) for n in range(8)}
    noisy = (calm_sea(2) * 1.1 + np.random.default_rng(0).normal(0, 2, (240, 240))).astype(np.uint8)
    images |= {
        "x": cv2.resize(calm_sea(0), (160, 160), interpolation=cv2.INTER_AREA),
        "y": calm_sea(1)[::-1],
        "z": noisy,
    }
    images |= {f"blank{'abc'[n]}": np.full((240, 240 + n), 60, np.uint8) for n in range(3)}
    expected = [["seaa", "x"], ["seab", "y"], ["seac", "z"]]
    assert grouped_names(workspace, write_named(tmp_path / "d", images, ".jpg")) == expected


def test_geotiffs_whose_footprints_overlap_stay_together(tmp_path, workspace):
    places = {
        "a": (32633, 500_000, 5_000_000, 10),
        "a-later": (32633, 500_300, 5_000_200, 10),
        "a-in-degrees": (4326, 15.001, 45.1530, 0.00005),
        "touching-a": (32633, 500_000, 4_999_360, 10),
        "other-zone": (32634, 500_000, 5_000_000, 10),
        **{f"far-{'abcde'[n]}": (32633, 600_000 + 5_000 * n, 5_000_000, 10) for n in range(5)},
    }
    for seed, (name, (code, x, y, step)) in enumerate(places.items()):
        keys = (1, 1, 0, 2, 1024, 0, 1, 2 if code == 4326 else 1, 2048 if code == 4326 else 3072, 0, 1, code)
        tags = [(33550, "d", 3, (step, step, 0)), (33922, "d", 6, (0, 0, 0, x, y, 0)), (34735, "H", 12, keys)]
        put(tmp_path / f"d/labels/{name}.txt", "0 0.5 0.5 0.2 0.2\n")
        tifffile.imwrite(put(tmp_path / f"d/images/{name}.tif", b""), ground(seed)[:64, :64], extratags=tags)
    put(tmp_path / "d/classes.txt", "ship\n")
    assert grouped_names(workspace, tmp_path / "d") == [["a", "a-in-degrees", "a-later"]]


@pytest.mark.parametrize(
    ("dataset", "oriented", "expected"),
    [("nwpu", False, "2845f4738be4e6e1"), ("ssdd", False, "c09b6a354cf30342"), ("ssdd", True, "1b642ec7b949a9c9")],
)
def test_published_datasets_have_one_default_split_and_need_no_search(
    real_data, workspace, dataset, oriented, expected
):
    assert make_split(workspace, dataset, real_data, oriented=oriented).info.id == expected
    assert not list(workspace.cache.glob("features-*"))
