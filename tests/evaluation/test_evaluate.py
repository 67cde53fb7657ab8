import json
from dataclasses import replace
from pathlib import Path

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rsrepro.errors import UserError
from rsrepro.evaluation.evaluate import evaluate_run
from rsrepro.evaluation.results_file import read_coco_results
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.splits.export import export_coco
from rsrepro.splits.make import make_split
from rsrepro.workspace import Workspace
from tests.cli.invoking import rsrepro
from tests.datasets.layouts import make_scenes, write_dota, write_yolo
from tests.runs.finished import CLASSES, finished_run, imperfect, small_split

ENTRY = {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.5}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace.open(tmp_path_factory.mktemp("eval") / "work", create=True)


@pytest.fixture(scope="module")
def split(workspace):
    return small_split(workspace, "d", ratio=(2, 1, 1))


@pytest.fixture(scope="module")
def run(workspace, split):
    return finished_run(workspace, split)


@pytest.fixture
def detect_with(monkeypatch):
    """Put a function from samples to detections in the place of the run's network."""

    def use(detect):
        monkeypatch.setattr("rsrepro.evaluation.predict.load_trained", lambda *_: None)
        monkeypatch.setattr(
            "rsrepro.training.validation.detect_samples", lambda _, root, samples, *rest: detect(samples)
        )

    return use


def eval_file(workspace, path, content, *options, dataset="d"):
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8-sig")
    return rsrepro("eval", path, "--dataset", dataset, "--workspace", workspace.root, *options)


def printed_json(ending):
    assert ending.code == 0, ending.output
    return json.JSONDecoder().raw_decode(ending.output)[0]


@pytest.mark.parametrize("subset", ["val", "test"])
def test_a_results_file_scores_as_pycocotools_scores_it_against_our_export(workspace, split, tmp_path, subset):
    truth = COCO(export_coco(workspace, split, tmp_path / "coco") / f"instances_{subset}.json")
    entries = [
        ENTRY | {key: each[key] for key in ("image_id", "category_id")} | {"bbox": [x + shift, y, width, height]}
        for each in reversed(truth.dataset["annotations"])
        for x, y, width, height in [each["bbox"]]
        for shift in (each["id"] % 5 * 0.7, 3.3)
    ]
    ours = printed_json(eval_file(workspace, tmp_path / "found.json", entries, "--subset", subset, "--json"))
    evaluator = COCOeval(truth, truth.loadRes(entries), "bbox")
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    assert list(ours) == ["precision", "recall", "map50", "map50_95", "per_class"]
    assert list(ours["per_class"]) == list(CLASSES)
    assert 0.1 < ours["map50_95"] < 0.9
    assert [ours["map50_95"], ours["map50"]] == pytest.approx(evaluator.stats[:2])


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ([ENTRY, ENTRY | {"image_id": 0}], "detection 2: image_id 0 is not in val, whose ids are 1 to"),
        ([ENTRY | {"image_id": 15}], "use --subset test"),
        ([ENTRY | {"image_id": "P0001", "file_name": "P0001.png"}], "no val image of the split is called P0001"),
        ([ENTRY | {"category_id": 0}], "category_id 0 is not from 1 to 3"),
        ([ENTRY | {"file_name": "another.jpg"}], "and not another.jpg"),
        ([ENTRY | {"bbox": [1, 2, -3, 4]}], "bbox: Input should be greater than or equal to 0"),
        ([ENTRY | {"bbox": [1, 2, 3, 4, 0.5]}], "bbox: Tuple should have at most 4"),
        ([ENTRY | {"score": 87}], "score: Input should be less than or equal to 1, and it is 87"),
        ([ENTRY | {"bbox": [float("nan"), 2, 3, 4]}], "finite"),
        ([{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}], "score: Field required"),
        ({"annotations": [ENTRY]}, "which is a list"),
        ('[{"image_id": 1,', "not valid JSON"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(workspace, split, tmp_path, content, complaint):
    ending = eval_file(workspace, tmp_path / "found.json", content)
    assert ending.code == 2
    assert complaint in ending.output


def perfect_entries(split, form=lambda x, y, w, h: (x, y, w, h), first_class=1, **fields):
    """`fields` are functions of an image's position and of its file's name."""
    return [
        {"category_id": int(class_id) + first_class, "bbox": form(x1, y1, x2 - x1, y2 - y1), "score": 0.9}
        | {name: field(position, Path(sample.path)) for name, field in fields.items()}
        for position, sample in enumerate(split.val)
        for class_id, (x1, y1, x2, y2) in zip(sample.class_ids, sample.boxes_xyxy.tolist(), strict=True)
    ]


@pytest.mark.parametrize("is_old", [True, False])
@pytest.mark.parametrize("digits", [True, False])
def test_ultralytics_own_file_is_matched_by_name(split, tmp_path, is_old, digits):
    if digits:
        split = replace(split, val=tuple(replace(each, path=f"{500 - n:05}.png") for n, each in enumerate(split.val)))
    fields = {"image_id": lambda _, path: int(path.stem) if digits else path.stem}
    fields |= {} if is_old else {"file_name": lambda _, path: path.name}
    (tmp_path / "found.json").write_text(json.dumps(perfect_entries(split, first_class=1 - is_old, **fields)))
    (found, _), labels = read_coco_results(tmp_path / "found.json", split, "val"), Labels.of(split.val)
    assert (found.image_index == labels.image_index).all() and (found.class_ids == labels.class_ids).all()


def test_numbers_that_may_be_ids_or_names_are_refused(split, tmp_path):
    count = len(split.val)
    split = replace(split, val=tuple(replace(each, path=f"{count - n}.png") for n, each in enumerate(split.val)))
    (tmp_path / "found.json").write_text(json.dumps(perfect_entries(split, image_id=lambda n, _: n + 1)))
    with pytest.raises(UserError, match="its image's `file_name`"):
        read_coco_results(tmp_path / "found.json", split, "val")


@pytest.mark.parametrize(
    ("form", "named"),
    [
        (lambda x, y, w, h: (x, y, x + w, y + h), "x1, y1, x2, y2"),
        (lambda x, y, w, h: (x + w / 2, y + h / 2, w, h), "centre, width and height"),
        (lambda *box: [value / 200 for value in box], "fractions"),
    ],
)
def test_boxes_in_another_form_are_refused(workspace, split, tmp_path, form, named):
    ending = eval_file(workspace, tmp_path / "found.json", perfect_entries(split, form, image_id=lambda n, _: n + 1))
    assert ending.code == 2 and f"seem to be {named}" in " ".join(ending.output.split())


@pytest.mark.parametrize("protocol", ["paper", "strict"])
@pytest.mark.parametrize("subset", ["val", "test"])
def test_a_run_gets_its_stored_scores_on_its_own_split_without_weights(workspace, run, subset, protocol):
    options = ["--subset", subset, "--protocol", protocol, "--workspace", workspace.root]
    stored = run[0].result().scores_on(subset)[protocol]
    ours = printed_json(rsrepro("eval", run[1].id, "--dataset", "d", "--json", *options))
    assert (ours["map50"], ours["per_class"]["plane"]) == (stored.map50, stored.per_class[1].model_dump())
    text = rsrepro("eval", run[1].id, "--dataset", "d", *options).output
    assert f"{100 * stored.map50_95:.1f}" in text and "[b]tank" in text and "trained on" not in text
    assert ("chose the checkpoint" in text) == (protocol == "paper" and subset == "val")


def test_classes_are_matched_by_name_and_trained_images_are_counted(workspace, split, run, detect_with):
    other = small_split(workspace, "turned", CLASSES[1:] + CLASSES[:1], seed=1)
    own = {sample.sha256: sample for sample in split.samples}

    def perfect(samples):
        labels = Labels.of([own[sample.sha256] for sample in samples])  # With the run's class numbers.
        return Detections(labels.image_index, labels.class_ids, labels.boxes, labels.boxes[:, 0] * 0 + 1)

    detect_with(perfect)
    result = evaluate_run(workspace, run[1], other.info, "val", "strict")
    trained = sum(own[sample.sha256] in split.train for sample in other.val)
    assert other.info.classes != split.info.classes and trained
    assert result.scores.map50_95 == 1
    assert result.notes[0].startswith(f"{trained} of these {len(other.val)} images were trained on")
    assert not any("only bytes and names" in note for note in result.notes)

    moved = split.root.rename(split.root.with_name("moved"))
    try:
        notes = evaluate_run(workspace, run[1], other.info, "val", "strict").notes
    finally:
        moved.rename(split.root)  # The other tests share this split.
    assert notes[0] == result.notes[0] and "only bytes and names were compared" in notes[1]


def test_a_run_on_a_fraction_is_scored_on_the_whole_subset(workspace, split, detect_with):
    detect_with(imperfect)
    folder, spec = finished_run(workspace, split, fraction=0.5, max_det=1)
    result = evaluate_run(workspace, spec, split.info, "val", "strict")
    assert result.scores != folder.result().scores["strict"]
    assert "cannot reach full recall" in result.notes[0] and "are on 0.5 of these images" in result.notes[1]


def test_a_split_that_cannot_be_scored_is_refused(workspace, run, tmp_path):
    write_yolo(tmp_path, make_scenes(("ship", "Plane")), ("ship", "Plane"))
    info = make_split(workspace, "others", tmp_path).split.info
    with pytest.raises(UserError, match=r"Only the run has 'plane', '\[b\]tank'. Only others has 'Plane'"):
        evaluate_run(workspace, run[1], info, "val", "strict")
    assert (
        "no test subset" in eval_file(workspace, tmp_path / "a.json", [], "--subset", "test", dataset="others").output
    )


def test_an_oriented_tiled_split_takes_polygons_and_scores_whole_scenes(workspace, run, tmp_path):
    write_dota(tmp_path / "dota", make_scenes(("ship", "plane")))
    dota = make_split(workspace, "dota", tmp_path / "dota", oriented=True).split
    entries = [
        ENTRY | {"image_id": number, "category_id": int(class_id) + 1, "poly": polygon.ravel().tolist()}
        for number, sample in zip(dota.coco_ids("val"), dota.val, strict=True)
        for class_id, polygon in zip(sample.class_ids, sample.polygons, strict=True)
    ]
    ours = printed_json(eval_file(workspace, tmp_path / "found.json", entries, "--json", dataset="dota"))
    assert ours["map50_95"] == ours["whole_scenes"]["map50_95"] == 1
    assert "four corners" in eval_file(workspace, tmp_path / "found.json", [ENTRY], dataset="dota").output
    with pytest.raises(UserError, match="without --oriented"):
        evaluate_run(workspace, run[1], dota.info, "val", "strict")
