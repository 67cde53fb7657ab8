import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from rsrepro.datasets.known import DIOR, KNOWN
from rsrepro.datasets.synthetic import write_scenes
from rsrepro.errors import UserError
from rsrepro.splits.make import make_split
from rsrepro.splits.split import take_fraction
from tests.datasets import layouts
from tests.datasets.layouts import make_scenes, put, write_dior, write_voc

CLASSES = ["ship", "harbor", "bridge"]
SCENES = make_scenes(CLASSES, 20)


def sides(split):
    """A miniature scene is known by its width."""
    return [[sample.width for sample in side] for side in (split.train, split.val)]


@pytest.fixture
def clean(tmp_path, workspace):
    return make_split(workspace, "dior", write_dior(tmp_path / "clean/DIOR", SCENES)).split


def move(root, old, new):
    (root / old).rename(root / "moving")
    (root / new).parent.mkdir(parents=True, exist_ok=True)
    (root / "moving").rename(root / new)


def in_folders_of_their_own_names(root):
    for name in ("JPEGImages-test", "JPEGImages-trainval", "Annotations", "ImageSets"):
        move(root, name, f"{name}/{name}")


def flat_and_merged(root):
    for file in [*root.glob("JPEGImages-*/*")]:
        move(root, file, f"JPEGImages/{file.name}")
    for file in [*root.glob("Annotations/Horizontal*/*")]:
        move(root, file, f"Annotations/{file.name}")


def littered(root):
    for file in [*root.rglob("*.*")]:
        put(file.with_name(f"._{file.name}"), b"\0\5\26\7")
        put(root / "__MACOSX" / file.relative_to(root), b"\0\5\26\7")
        put(file.with_name("Thumbs.db"), b"\xd0\xcf")


def upper_case(root):
    for file in [*root.rglob("*.jpg"), *root.rglob("*.xml")]:
        file.rename(file.with_suffix(file.suffix.upper()))


def among_other_datasets(root):
    write_voc(root.parent / "RSOD", make_scenes(["aircraft"], 3, seed=5))
    return root.parent


def linked(root):
    (root / "JPEGImages-test").rename(root.parent / "other disk")
    try:
        (root / "JPEGImages-test").symlink_to(root.parent / "other disk")
        (root / "Annotations/loop").symlink_to(root)
        (root.parent / "link").symlink_to(root)
    except OSError:
        pytest.skip("links cannot be made here")
    return root.parent / "link"


def as_zip(root):
    return root.parent / shutil.make_archive(root.parent / "packed", "zip", root.parent, "DIOR")


def as_tar(root):
    return root.parent / shutil.make_archive(root.parent / "packed", "gztar", root)


def as_several_zips(root):
    for folder in list(root.iterdir()):
        shutil.make_archive(folder, "zip", root, folder.name)
        shutil.rmtree(folder)


@pytest.mark.parametrize(
    "rearrange",
    [
        in_folders_of_their_own_names,
        flat_and_merged,
        littered,
        upper_case,
        among_other_datasets,
        linked,
        as_zip,
        as_tar,
        as_several_zips,
    ],
)
def test_a_dataset_as_people_have_it_gives_the_same_splits(tmp_path, workspace, clean, rearrange):
    official = make_split(workspace, "dior", clean.root, official=True).split
    root = write_dior(tmp_path / "遥感 数据/DIOR", SCENES)
    source = rearrange(root) or root
    assert make_split(workspace, "dior", source).split.info.id == clean.info.id
    assert make_split(workspace, "dior", source, official=True).split.info.id == official.info.id


@pytest.mark.parametrize("write", [layouts.write_coco, layouts.write_yolo])
def test_a_converted_copy_gives_the_same_split(tmp_path, workspace, clean, write):
    source = write(tmp_path / "copy", SCENES, CLASSES[::-1])
    assert make_split(workspace, "dior", source).split.info.id == clean.info.id
    own = make_split(workspace, "mine", source).split
    assert own.info.classes == tuple(CLASSES[::-1])
    assert sides(own) == sides(make_split(workspace, "mine", clean.root).split)


@pytest.mark.parametrize("seed", range(5))
def test_names_and_order_of_files_and_rows_do_not_matter(tmp_path, workspace, clean, seed):
    shuffled = random.Random(seed).sample(SCENES, len(SCENES))
    renamed = [replace(scene, stem=f"x{index}", objects=scene.objects[::-1]) for index, scene in enumerate(shuffled)]
    split = make_split(workspace, "dior", write_voc(tmp_path / "renamed", renamed)).split
    assert (split.info.id, sides(split)) == (clean.info.id, sides(clean))


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
def test_images_saved_in_another_format_keep_their_sides_under_a_new_id(workspace, clean, suffix):
    for file in list(clean.root.rglob("*.jpg")):
        with Image.open(file) as image:
            image.save(file.with_suffix(suffix))
        file.unlink()
    split = make_split(workspace, "dior", clean.root).split
    assert sides(split) == sides(clean)
    assert split.info.id != clean.info.id


def test_a_read_only_dataset_is_split_and_untouched(tmp_path, workspace):
    root = write_dior(tmp_path / "DIOR", SCENES)
    put(root / "JPEGImages-test/020.jpg", SCENES[19].jpeg() + b"\n")
    paths = sorted([root, *root.rglob("*")])
    before = [(path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths]
    for path in paths:
        path.chmod(0o555)
    make_split(workspace, "dior", root)
    assert sorted([root, *root.rglob("*")]) == paths
    assert [(path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths] == before


def test_the_lists_name_every_image_relative_to_the_root(workspace, clean):
    train, val = ((workspace.splits / "dior" / name).read_text().splitlines() for name in ("train.txt", "val.txt"))
    assert (len(train), len(val)) == (14, 6)
    assert sorted(train + val) == sorted(path.relative_to(clean.root).as_posix() for path in clean.root.rglob("*.jpg"))


def test_official_is_trainval_against_test(workspace, clean):
    split = make_split(workspace, "dior", clean.root, official=True).split
    assert (split.info.name, split.info.kind) == ("dior-official", "official")
    assert [sorted(side) for side in sides(split)] == [list(range(64, 74)), list(range(74, 84))]


def test_official_for_yolo_is_train_against_val(tmp_path, workspace):
    split = make_split(workspace, "mine", layouts.write_yolo(tmp_path / "d", SCENES, CLASSES), official=True).split
    assert [sorted(side) for side in sides(split)] == [list(range(64, 84, 2)), list(range(65, 84, 2))]


def test_official_refuses_overlapping_lists(workspace, clean):
    put(clean.root / "ImageSets/Main/test.txt", "001\n020\n")
    with pytest.raises(UserError, match="in two parts"):
        make_split(workspace, "dior", clean.root, official=True)


def test_dior_without_its_test_labels_is_partial_and_has_no_official_split(workspace, clean, monkeypatch):
    miniature = replace(DIOR, classes=tuple(CLASSES), aliases={}, labelled_images=range(20, 21), least_objects=30)
    monkeypatch.setitem(KNOWN, "dior", miniature)
    assert not make_split(workspace, "dior", clean.root).split.info.partial
    for scene in SCENES[10:]:
        (clean.root / f"Annotations/Horizontal Bounding Boxes/{scene.stem}.xml").unlink()
    made = make_split(workspace, "dior", clean.root)
    assert made.split.info.partial
    assert "it has 10 labelled images, and DIOR has 20" in made.warnings[0]
    with pytest.raises(UserError, match="train and val only"):
        make_split(workspace, "dior", clean.root, official=True)


def test_a_rare_class_and_a_limit_out_of_reach_are_reported(tmp_path, workspace):
    rare = replace(SCENES[0], objects=tuple(("dam", x, 1, x + 5, 9) for x in range(10)))
    made = make_split(workspace, "mine", write_voc(tmp_path / "d", [rare, *SCENES[1:]]))
    assert "The class dam lies in only 1 image, so it is left out of the validation scores." in made.warnings[0]
    assert "dam by 3.0" in made.warnings[1]
    assert not any("Every class" in remark for remark in made.remarks)


def test_a_class_that_one_group_holds_is_not_called_rare(tmp_path, workspace):
    tiles = [replace(scene, stem=f"a_tile_{scene.stem}", objects=(("dam", 1, 1, 6, 9),)) for scene in SCENES[:3]]
    made = make_split(workspace, "mine", write_voc(tmp_path / "d", tiles + SCENES[3:]))
    assert "The class dam lies in 3 images that form only 1 group of overlapping images" in made.warnings[0]


def test_one_image_cannot_be_split(tmp_path, workspace):
    with pytest.raises(UserError, match="too few"):
        make_split(workspace, "mine", write_voc(tmp_path / "d", SCENES[:1]))


@pytest.mark.parametrize(
    "options", [{"name": "../up"}, {"name": "_by-id"}, {"ratio": (1, 0)}, {"seed": -1}, {"official": True, "seed": 1}]
)
def test_bad_options_are_refused(workspace, clean, options):
    with pytest.raises(UserError):
        make_split(workspace, "dior", clean.root, **options)


def test_generated_scenes_are_marked_synthetic_and_give_balanced_subsets(tmp_path, workspace, clean):
    write_scenes(tmp_path / "scenes", 60)
    split = make_split(workspace, "mine", tmp_path / "scenes").split
    assert split.info.synthetic
    assert not clean.info.synthetic
    assert take_fraction(split, 1.0) is split

    half = take_fraction(split, 0.5)
    assert (len(half.train), len(half.val)) == (half.info.train_images, half.info.val_images) == (21, 9)
    assert set(half.train) < set(split.train)
    assert set(half.val) < set(split.val)
    assert half.info.id != split.info.id
    assert take_fraction(split, 0.5).train == half.train
    assert all(abs(2 * a - b) <= 1 for a, b in zip(half.info.train_objects, split.info.train_objects, strict=True))

    tiny = take_fraction(split, 0.000001).info
    assert all(tiny.train_objects + tiny.val_objects)
    assert tiny.train_images <= 4


def run_split(*arguments):
    program = "import sys; from rsrepro.cli.main import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", program, "split", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env={**os.environ, "COLUMNS": "80"})


def test_the_command_prints_the_balance_without_importing_torch(tmp_path, workspace):
    source = write_voc(tmp_path / "d", make_scenes(["[bold]飞机"], 10))
    done = run_split("mine", "--source", source, "--workspace", workspace.root, "--ratio", "80:20")
    assert done.returncode == 0, done.stderr
    assert "[bold]飞机 15 4 78.9 8 2 80.0" in " ".join(done.stdout.split())
    refused = run_split("mine", "--source", source, "--workspace", workspace.root, "--ratio", "0.7")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    "respell", [str, lambda line: Path(line).stem, lambda line: "D:\\data\\" + line.replace("/", "\\")]
)
def test_lists_give_the_same_split_on_another_machine(tmp_path, workspace, clean, respell):
    three = make_split(workspace, "dior", clean.root, ratio=(6, 2, 2)).split
    assert three.info.sizes == {"train": 12, "val": 4, "test": 4}
    assert three.info.pooled
    for name in three.subsets:
        lines = (workspace.splits / f"dior/{name}.txt").read_text().splitlines()
        put(tmp_path / f"lists/{name}.txt", "\ufeff" + "\r\n\r\n".join(map(respell, lines)))
    assert make_split(workspace, "dior", clean.root, lists=tmp_path / "lists").split.info.id == three.info.id
    make_split(workspace, "dior", clean.root)
    assert not (workspace.splits / "dior/test.txt").exists()


def test_a_list_called_validation_is_not_passed_over_for_the_test_list(tmp_path, workspace, clean):
    for name, lines in {"training": "001\n002\n003\n", "validation": "004\n005\n", "test": "006\n"}.items():
        put(tmp_path / f"lists/{name}.txt", lines)
    split = make_split(workspace, "dior", clean.root, lists=tmp_path / "lists").split
    assert split.info.sizes == {"train": 3, "val": 2, "test": 1}


def test_lists_that_name_an_unknown_image_or_one_image_twice_are_refused(tmp_path, workspace, clean):
    put(tmp_path / "lists/train.txt", "001\nnothing\n")
    put(tmp_path / "lists/val.txt", "001\n")
    with pytest.raises(UserError, match=r"(?s)line 2: nothing is not among.*001 is in another list"):
        make_split(workspace, "dior", clean.root, lists=tmp_path / "lists")


def test_official_keeps_a_test_list_beside_val(workspace, clean):
    split = make_split(workspace, "mine", clean.root, official=True).split
    assert sorted(sample.width for sample in split.test) == list(range(74, 84))
    assert len(split.train) + len(split.val) == 10
