"""What figures show and say. They are built and not rendered, which is far quicker."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from rsrepro import api
from rsrepro.datasets.synthetic import write_scenes
from rsrepro.files import write_atomically
from rsrepro.metrics.detections import Detections
from rsrepro.reports.figures.draw import list_figures
from rsrepro.reports.gather import list_experiments
from rsrepro.runs.examples import Example, ExampleFolder, Examples
from rsrepro.runs.folder import RunFolder
from rsrepro.splits.store import load_split
from tests.reports.fabricate import add_split, ask, diverge, fabricate, finish, make_workspace

SHORT = {"settings": {"epochs": 4}}


def figures_of(workspace, **changes):
    """Return the latest experiment's figures by name."""
    figures = list_figures(replace(list_experiments(workspace)[0], **changes))
    assert len({figure.name for figure in figures}) == len(figures)
    assert all(bool(figure.omitted) != bool(figure.plot) for figure in figures)
    return {figure.name: figure for figure in figures}


def texts(artists):
    return [artist.get_text() for artist in artists]


def boxes_of(figure):
    """Return the true, missed and false boxes of a figure of one model, each as (n, 4, 2) corners."""
    plot = figure.plot()
    (_, axes), (legend,) = plot.axes, plot.legends
    assert texts(legend.get_texts()) == ["True detection", "Missed object", "False detection"]
    by_colour = {tuple(each.get_edgecolor()[0]): each.get_paths() for each in axes.collections}
    return [
        np.reshape([path.vertices[:4] for path in by_colour[key.get_facecolor()]], (-1, 4, 2))
        for key in legend.legend_handles
    ]


@pytest.fixture
def workspace(tmp_path):
    return make_workspace(tmp_path, "nwpu")


@pytest.mark.parametrize(
    ("paper", "drawn", "left_out"),
    [("ffr", {5, 6, 7}, {8, 9, 10, 11, 12, 13}), ("haf", {6, 7, 8, 15}, {9, 10, 11, 12, 13, 14})],
)
def test_each_of_a_papers_figures_is_drawn_or_has_a_reason(workspace, paper, drawn, left_out):
    fabricate(workspace, paper, ablation=True, seeds=2, **SHORT)
    figures = figures_of(workspace)
    numbered = {int(name.split("-")[1]): figure for name, figure in figures.items() if name.startswith("figure-")}
    assert {number for number, figure in numbered.items() if figure.plot} == drawn
    assert {number for number, figure in numbered.items() if figure.omitted} == left_out
    assert "no example images" in numbered[10].omitted
    assert all(
        "epochs=4" in numbered[number].caption and "2 seeds" in numbered[number].caption for number in sorted(drawn)[1:]
    )


def test_the_forest_plot_shows_paired_gains_with_both_intervals_beside_the_published_ones(workspace):
    request = ask(workspace, "ffr", tables=[3], models=["yolov8n", "ffr-yolo"], seeds=5)
    for seed, base, gain in zip(request.seeds, (0.8, 0.85, 0.9, 0.7, 0.75), (1, 1, 2, 3, 3), strict=True):
        finish(workspace, request, request.run_spec("yolov8n", "nwpu", seed), map50=base)
        finish(workspace, request, request.run_spec("ffr-yolo", "nwpu", seed), map50=base + gain / 100)
    figures = figures_of(workspace)
    axes = figures["gains-3-nwpu"].plot().axes[0]
    assert axes.get_xlabel() == "Gain in mAP50 (points)"
    ours, these_images, new_images, published = (list(line.get_xdata()) for line in axes.lines[:4])
    assert ours + published == pytest.approx([2, 5.3])
    assert these_images == pytest.approx([2 - 1.242, 2 + 1.242], abs=1e-3)
    assert 0 < new_images[0] < these_images[0] - 0.1
    assert axes.texts[0].get_text().startswith("helps; ")
    assert "Not trained: YOLOv8n + BRFM," in figures["gains-3-nwpu"].caption


def test_a_users_study_gets_curves_and_kinds_of_error_against_its_own_baseline(tmp_path):
    workspace = make_workspace(tmp_path)
    add_split(workspace, "d", val_objects=(3, 0, 3), test_images=50, test_objects=(3, 0, 3))
    (tmp_path / "s.yaml").write_text("datasets: [d]\nbaseline: yolo11s\nmodules: [se]\n")
    request = ask(workspace, tmp_path / "s.yaml", seeds=1, **SHORT)
    for spec, map50 in zip(request.run_specs(), (0.5, 0.75), strict=True):
        finish(workspace, request, spec, map50=map50)
    figures = figures_of(workspace, protocol="paper")
    plot = figures["pr-d"].plot()
    labels = texts(plot.legends[0].get_texts())
    curves = {axes.get_title(): axes.lines[1].get_ydata() for axes in plot.axes}
    assert (len(labels), list(curves)) == (2, ["All classes (mean)", "ship", "tank"])
    assert curves["All classes (mean)"] == pytest.approx((curves["ship"] + curves["tank"]) / 2)
    assert "on the test subset" in figures["pr-d"].caption
    kinds = {axes.get_title(): axes for axes in figures["errors-d"].plot().axes}
    assert texts(kinds["Class"].get_yticklabels()) == labels[1:]
    assert kinds["Missed"].patches[0].get_width() == pytest.approx(100 * (0.6 - 0.4) * 6 / 30)
    assert texts(figures["dataset-d"].plot().legends[0].get_texts()) == ["Training", "Validation", "Test"]


def test_a_caption_owns_up_to_diverged_and_unfinished_seeds(workspace):
    request = ask(workspace, "ffr", tables=[3], models=["yolov8n", "ffr-yolo"], seeds=3, **SHORT)
    figures = figures_of(workspace)
    assert {name for name, figure in figures.items() if figure.plot} == {"figure-5-nwpu"}
    assert "YOLOv8n has 0 of 3 seeds (3 pending)" in figures["figure-7-nwpu"].omitted

    for seed in request.seeds:
        finish(workspace, request, request.run_spec("yolov8n", "nwpu", seed))
    diverge(workspace, request.run_spec("ffr-yolo", "nwpu", 96))
    finish(workspace, request, request.run_spec("ffr-yolo", "nwpu", 97))
    figures = figures_of(workspace)
    assert "over 1 to 3 seeds" in figures["figure-7-nwpu"].caption
    assert "FFR-YOLO has 1 of 3 seeds (1 diverged, 1 pending)" in figures["figure-7-nwpu"].caption
    axes = figures["figure-7-nwpu"].plot().axes[0]
    for line, (model, seeds) in zip(axes.lines, {"yolov8n": (96, 97, 98), "ffr-yolo": (97,)}.items(), strict=True):
        results = [RunFolder.of(workspace, request.run_spec(model, "nwpu", seed).id).result() for seed in seeds]
        box_losses = [[epoch.train_loss[0] for epoch in result.history] for result in results]
        assert line.get_ydata() == pytest.approx(np.mean(box_losses, axis=0))


def test_speeds_from_another_device_stay_out_of_the_cost_plot(workspace):
    request = fabricate(workspace, "ffr", tables=[3], seeds=1, **SHORT)
    finish(workspace, request, request.run_spec("yolov8n", "nwpu", 96), device="Another GPU")
    figures = figures_of(workspace)
    points = {axes.get_xlabel(): len(axes.containers) for axes in figures["cost-3-nwpu"].plot().axes}
    assert points == {"Parameters (M)": 8, "GFLOPs at 640 px": 8, "FPS": 7}
    assert "not all rows were timed together" in figures["cost-3-nwpu"].caption


def test_a_users_dataset_gets_the_papers_figures_and_no_spoke_for_an_unscored_class(tmp_path):
    workspace = make_workspace(tmp_path)
    add_split(workspace, "港口 data", classes=("a", "b", "c", "d"), val_objects=(3, 0, 3, 3))
    fabricate(workspace, "haf", ablation=True, datasets=["港口 data"], seeds=1, **SHORT)
    figures = figures_of(workspace)
    assert all(" " not in name for name in figures)
    (radar,) = (figure for name, figure in figures.items() if name.startswith("figure-15"))
    assert [text for text in texts(radar.plot().axes[0].texts) if not text.isdigit()] == ["a", "c", "d"]
    assert "without a spoke: b." in radar.caption


def store_scene(workspace, spec, scene):
    image, folder = io.BytesIO(), ExampleFolder.of(workspace, spec)
    Image.new("RGB", (8, 8)).save(image, "JPEG")
    write_atomically(folder.image(scene), image.getvalue())
    folder.save(Examples(rules={"dense": "d", "small": "s", "multiscale": "m"}, limits="", scenes=(scene,)))


def test_rotated_boxes_are_matched_and_drawn_as_they_lie(workspace):
    spec = fabricate(workspace, "ffr", tables=[3], models=["yolov8n"], seeds=1, **SHORT).run_specs()[0]
    ship, crossing = (32, 32, 40, 4, np.pi / 4), (32, 32, 40, 4, -np.pi / 4)  # Their enclosing boxes are the same.
    objects = {"boxes_xyxy": [(16, 16, 48, 48)], "oriented_boxes": [ship], "class_ids": [0]}
    store_scene(workspace, spec, Example(kind="dense", val_index=0, path="a.jpg", width=64, height=64, **objects))
    detections = Detections.from_rows([np.array([[*crossing, 0.9, 0]], np.float32)])
    detections.save(RunFolder.of(workspace, spec.id).detections("paper"))
    true, missed, false = boxes_of(figures_of(workspace)["figure-9-nwpu"])
    assert (len(true), len(missed), len(false)) == (0, 1, 1)
    assert sorted(np.linalg.norm(np.diff(missed[0, :3], axis=0), axis=1)) == pytest.approx([4, 40], abs=1e-3)


def test_boxes_are_true_missed_or_false_by_the_protocols_own_detections(workspace):
    request = fabricate(workspace, "ffr", tables=[3], models=["yolov8n"], seeds=2, **SHORT)
    spec = request.run_spec("yolov8n", "nwpu", 96)
    boxes = [(0, 0, 10, 10), (20, 20, 30, 30), (40, 40, 50, 50)]
    scene = Example(
        kind="dense", val_index=7, path="a/b.jpg", width=64, height=64, boxes_xyxy=boxes, class_ids=(0, 0, 0)
    )
    store_scene(workspace, spec, scene)
    rows = [
        [1, 0, 10, 10, 0.9, 0],
        [0, 0, 10, 10, 0.8, 0],  # A second find of one object.
        [20, 20, 30, 30, 0.9, 1],  # The wrong class.
        [40, 40, 50, 50, 0.2, 0],  # Too unsure to be shown.
    ]
    in_another_image = np.array([[40, 40, 50, 50, 0.9, 0]], np.float32)
    detections = Detections.from_rows([in_another_image] * 7 + [np.array(rows, np.float32)])
    detections.save(RunFolder.of(workspace, spec.id).detections("paper"))

    figures = figures_of(workspace)
    true, missed, false = boxes_of(figures["figure-9-nwpu"])
    assert true[:, 0, 0].tolist() == [1]
    assert missed[:, 0, 0].tolist() == [20, 40]
    assert false[:, 0, 0].tolist() == [0, 20]
    assert "first seed (96)" in figures["figure-9-nwpu"].caption
    assert figures["figure-8-nwpu"].omitted == "No validation image qualifies as multi-scale (m)."
    assert "no readable detections" in figures_of(workspace, protocol="strict")["figure-9-nwpu"].omitted


def test_a_named_image_is_shown_by_the_run_of_its_own_fold_beside_its_ground_truth(tmp_path):
    workspace = make_workspace(tmp_path / "work")
    write_scenes(tmp_path / "d", 12)
    api.split("d", tmp_path / "d", folds=2, workspace=workspace.root)
    study, text = tmp_path / "s.yaml", "datasets: [d]\nrecipe: {epochs: 1}\nfigures: [{kind: detections, images: [%s]}]"
    study.write_text(text % "none.png")
    spec = fabricate(workspace, study, seeds=2).run_spec("yolov8n", "d", 97)
    assert "none.png is none of the validation or test images" in figures_of(workspace)["detections-named-d"].omitted
    split = load_split(workspace, spec.split_id)
    sample = split.val[1]
    found = np.array([[*sample.boxes_xyxy[0], 0.9, sample.class_ids[0]]], np.float32)
    Detections.from_rows([found[:0], found]).save(RunFolder.of(workspace, spec.id).detections("strict"))
    study.write_text(text % sample.path.rpartition("/")[2])
    figure = figures_of(workspace)["detections-named-d"]
    assert [len(boxes) for boxes in boxes_of(figure)] == [1, len(sample.class_ids) - 1, 0]
    truth = figure.plot().axes[0]
    assert truth.get_title() == "Ground truth" and "first seed (97)" in figure.caption
    assert set(texts(truth.texts)) == {split.info.classes[index] for index in sample.class_ids}
