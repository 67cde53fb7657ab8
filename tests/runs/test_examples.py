import numpy as np

from rsrepro.datasets.record import Sample
from rsrepro.runs.examples import MAX_OBJECTS, choose_examples


def image(name, sides_px, class_id=0):
    boxes = np.array([[0, 0, side, side] for side in sides_px], np.float32).reshape(-1, 4)
    return Sample(name, 800, 800, boxes, np.full(len(boxes), class_id), name)


def chosen(samples, kind):
    return [scene.path for scene in choose_examples(samples).scenes if scene.kind == kind]


def test_each_kind_leads_with_the_image_that_fits_its_rule_best():
    samples = [image("empty", []), image("wide", [40, 700]), image("tiny", [10] * 5), image("full", [50] * 30)]
    samples += [image("narrow", [40, 80]), image("few-tiny", [5, 5]), image("too-full", [10] * (MAX_OBJECTS + 1))]
    scenes = choose_examples(samples).scenes
    assert [(scene.kind, scene.path) for scene in scenes[:3]] == [
        ("dense", "full"),
        ("small", "tiny"),
        ("multiscale", "wide"),
    ]
    assert all(samples[scene.val_index].path == scene.path for scene in scenes)
    assert sorted(scene.path for scene in scenes) == ["few-tiny", "full", "narrow", "tiny", "wide"]


def test_a_new_class_goes_before_a_higher_score():
    ships = [image(f"ships-{count}", [50] * count) for count in (70, 90, 80)]
    assert chosen([*ships, image("tanks", [50] * 20, class_id=1)], "dense") == ["ships-90", "tanks", "ships-80"]


def test_small_means_the_smallest_tenth_where_few_objects_are_under_32_px():
    samples = [image("full", [100] * 27), image("smaller", [50, 50]), image("one-tiny", [9, 100])]
    assert chosen(samples, "small") == ["smaller"]
    assert choose_examples(samples).rules["small"] == "the most objects under 100² px"


def test_a_kind_that_no_image_shows_gets_no_scene():
    samples = [image(str(index), [32, 32]) for index in range(6)]
    assert chosen(samples, "dense") == ["0", "1", "2"]
    assert chosen(samples, "small") == chosen(samples, "multiscale") == []
    assert choose_examples([image("empty", [])]).scenes == ()
