"""Video, fixed cameras, the user's own groups, and splits that are kept."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from rsrepro.errors import UserError
from rsrepro.splits import make
from rsrepro.splits.info import content_folder
from rsrepro.splits.make import make_split
from rsrepro.splits.merge import copy_split
from rsrepro.splits.overlap import Evidence
from rsrepro.splits.store import load_split, verify_content
from rsrepro.workspace import Workspace
from tests.datasets.layouts import make_scenes, put, write_voc
from tests.splits.test_overlap import ground, grouped_names, write_named


def write_water(folder, clips, frames, name, boat_px=20):
    """A boat crosses ripples that differ in every frame. Return each stem's clip and time."""
    times = {}
    for clip, frame in np.ndindex(clips, frames):
        ripples = np.random.default_rng([clip, frame]).integers(60, 100, (32, 32), np.uint8)
        image, x, y = cv2.resize(ripples, (96, 96), interpolation=cv2.INTER_CUBIC), 5 + frame * 2 // 3, 8 + 13 * clip
        image[y : y + boat_px // 2, x : x + boat_px] = 220
        path = name.format(clip=clip, frame=frame, count=clip * frames + frame)
        put(folder / f"images/{path}.png", cv2.imencode(".png", image)[1].tobytes())
        box = np.array([x + boat_px / 2, y + boat_px / 4, boat_px, boat_px / 2]) / 96
        put(folder / f"labels/{path}.txt", f"0 {' '.join(map(str, box))}\n")
        times[f"images/{path}.png"] = clip, frame
    put(folder / "classes.txt", "boat\n")
    return times


def beside_training(split, times):
    trained = {times[sample.path] for sample in split.train}
    scored = (times[sample.path] for sample in split.val)
    return sum(bool({(clip, frame - 1), (clip, frame + 1)} & trained) for clip, frame in scored)


@pytest.mark.parametrize(
    ("name", "boat_px"),
    [
        ("river{clip}_mp4-{frame:04}_jpg.rf.{count:04x}", 2),
        ("river{clip}_frame_{frame}", 2),
        ("river{clip}_{frame:04}", 20),
        ("river{clip}/{frame}", 20),
        ("IMG_{count:04}", 20),
        ("IMG_{count:04}", 2),
    ],
)
def test_a_clip_over_water_stays_together(tmp_path, workspace, name, boat_px):
    times = write_water(tmp_path / "d", 6, 10, name, boat_px)
    split = make_split(workspace, "mine", tmp_path / "d").split
    assert (beside_training(split, times), len(split.val), split.info.cut_clips) == (0, 20, 0)


@pytest.mark.parametrize("name", ["river_mp4-{frame}", "{frame:05}"])
def test_one_long_video_is_cut_into_stretches_and_its_cuts_count_as_overlap(tmp_path, workspace, name):
    times = write_water(tmp_path / "d", 1, 100, name)
    split = make_split(workspace, "mine", tmp_path / "d").split
    assert (len(split.val), split.info.cut_clips, split.scene_numbers("val").max() + 1) == (30, 1, 2)
    assert 0 < beside_training(split, times) <= min(4, split.info.overlap.val_images)


def test_a_moving_camera_is_cut_although_pixels_join_all_its_frames(tmp_path, workspace):
    strip = np.hstack([ground(seed)[:96] for seed in range(8)])
    source = write_named(tmp_path / "d", {f"{n:03}": strip[:, 24 * n :][:, :96] for n in range(60)})
    split = make_split(workspace, "mine", source).split
    assert (split.info.cut_clips, len(split.val)) == (1, 18)
    beside = beside_training(split, {f"images/{n:03}.png": (0, n) for n in range(60)})
    assert beside < split.info.overlap.val_images <= 3 * beside  # A frame overlaps the next three.


@pytest.fixture
def fixture(tmp_path):
    """One background, with a part that moves across it."""
    images = {f"{n}": cv2.rectangle(ground(0)[:128, :128].copy(), (3 * n, 20, 16, 16), 255, -1) for n in range(30)}
    return write_named(tmp_path / "d", images | {"other": ground(1), "another": ground(2)})


def test_a_fixed_camera_is_refused_until_the_user_says_what_is_independent(tmp_path, workspace, fixture):
    with pytest.raises(UserError, match=r"(?s)30:2.*holds 30 images.*fixed camera.*--independent"):
        make_split(workspace, "mine", fixture)
    per_image = make_split(workspace, "mine", fixture, per_image=True).split
    split = make_split(workspace, "mine", fixture, independent=True).split
    assert (split.info.independent, split.info.per_image, split.info.is_balanced) == (True, False, True)
    assert load_split(workspace, split.info.id).scene_numbers("val").tolist() == list(range(10))
    assert load_split(workspace, per_image.info.id).scene_numbers("val").max() <= 2

    days = put(tmp_path / "days.csv", "".join(f"{n}.png,day {n // 5}\n" for n in range(30)))
    assert list(map(len, grouped_names(workspace, fixture, groups=days, independent=True))) == [5] * 6
    target = Workspace.open(tmp_path / "target", create=True)
    copy_split(workspace, target, split.info.id)


def test_a_split_that_misses_its_ratio_states_the_one_that_it_reached(tmp_path, workspace):
    write_water(tmp_path / "d", 6, 10, "river{clip}_mp4-{frame}")
    info = make_split(workspace, "mine", tmp_path / "d").info
    assert (info.is_balanced, info.reached_ratio) == (False, (40, 20))


@pytest.fixture
def source(tmp_path):
    return write_voc(tmp_path / "d", make_scenes(["ship", "dam"], 20))


@pytest.mark.parametrize(
    "write",
    [
        lambda rows: "".join(f"{image}.jpg,{group}\n" for image, group in rows),
        lambda rows: "\ufeffFlights\r\nimage;flight;\r\n" + "".join(f'"{image}";{group};\r\n' for image, group in rows),
        lambda rows: "".join(f"C:\\data\\JPEGImages\\{image}.jpg\t{group}\n" for image, group in rows),
        lambda rows: "".join(f"{image} {group}\n\n" for image, group in [*rows, ("unlabelled", "a")]),
    ],
)
def test_the_users_groups_stay_together(tmp_path, workspace, source, write):
    rows = [(f"{n + 1:03}", f"flight{n % 10}") for n in range(20)]
    groups = grouped_names(workspace, source, groups=put(tmp_path / "groups.csv", write(rows)))
    assert groups == [[f"{n:03}", f"{n + 10:03}"] for n in range(1, 11)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("001,a\n0O2,a\n", "line 2: 0O2 is not among"),
        ("001,a\n001,b\n", "another group too"),
        ("001,a,b\n", "has 3 values"),
        ("001,a\n002,\n", "has 1 value"),
        ("a,001\n", "names none"),
    ],
)
def test_a_bad_file_of_groups_is_refused(tmp_path, workspace, source, text, cause):
    with pytest.raises(UserError, match=cause):
        make_split(workspace, "mine", source, groups=put(tmp_path / "groups.csv", text))


@pytest.mark.parametrize(("results_only", "folds"), [(False, 1), (True, 1), (False, 3)])
def test_a_split_travels_to_a_machine_that_finds_other_groups(
    tmp_path, workspace, source, monkeypatch, results_only, folds
):
    info = make_split(workspace, "mine", source, folds=folds).info
    target = Workspace.open(tmp_path / "target", create=True)
    copy_split(workspace, target, info.id, results_only=results_only)
    moved = Path(shutil.move(source, tmp_path / "moved"))
    links = [list(range(start, start + 3)) for start in range(0, 18, 3)]
    monkeypatch.setattr(make, "find_overlap", lambda images, *_, **__: Evidence([i.sample for i in images], links))
    assert make_split(target, "mine", moved, folds=folds).info == info
    ours, theirs = (load_split(each, info.for_seed(0).id) for each in (workspace, target))
    verify_content(target, theirs)
    assert theirs.scene_numbers("train").tolist() == ours.scene_numbers("train").tolist()
    assert make_split(target, "mine", moved, folds=folds, name="anew").info.id != info.id


def test_a_split_of_an_earlier_release_is_kept_unless_it_leaks(tmp_path, workspace, monkeypatch):
    times = write_water(tmp_path / "d", 6, 10, "river{clip}_mp4-{frame}")
    with monkeypatch.context() as earlier:
        earlier.setattr(make, "GROUPING", 1)
        sound = make_split(workspace, "sound", tmp_path / "d").info
        earlier.setattr(make, "find_overlap", lambda images, *_, **__: Evidence([i.sample for i in images]))
        leaking = make_split(workspace, "leaking", tmp_path / "d")
    assert beside_training(leaking.split, times)
    assert make_split(workspace, "sound", tmp_path / "d").info == sound
    again = make_split(workspace, "leaking", tmp_path / "d")
    assert (again.replaced, beside_training(again.split, times)) == (leaking.info, 0)
    assert content_folder(workspace, leaking.info.id).exists()


def test_the_sheet_shows_the_boxes_where_the_labels_put_them(tmp_path, workspace):
    source = write_named(tmp_path / "d", {"abcd"[n]: np.zeros((100 + n, 100 + n), np.uint8) for n in range(4)})
    make_split(workspace, "mine", source)
    sheet = workspace.splits / "mine/boxes.jpg"
    row = cv2.imread(str(sheet))[18 + 240, :470, 2]
    assert np.flatnonzero(row > 100).tolist() == pytest.approx([191, 286], abs=1)
    put(sheet, b"my own")
    with pytest.raises(UserError, match="not written by rsrepro"):
        make_split(workspace, "mine", source)
