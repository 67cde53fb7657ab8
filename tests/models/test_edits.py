"""Baselines and edits, against the networks that Ultralytics builds from its own files."""

import re
import shutil
import textwrap

import pytest
import torch
from torch import nn

from rsrepro.catalog.built_in import BASELINES
from rsrepro.catalog.names import resolve_model
from rsrepro.catalog.spec import ModelSpec
from rsrepro.catalog.yaml_config import _ultralytics, read_config
from rsrepro.errors import UserError
from rsrepro.models._ultralytics import modules, tasks
from rsrepro.models.build import build_detector
from rsrepro.models.fuse import fused
from rsrepro.models.size import count_params, measure_size
from rsrepro.studies.load import read_study
from rsrepro.studies.recipe import Recipe
from tests.models.networks import SIZE_HW, TARGETS, build, images

BLOCKS = """
import torch
from torch import nn
from ultralytics.nn.modules import C3k2, Concat, Conv, Detect


class Scale(nn.Module):
    def __init__(self, channels, start=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels, 1, 1), float(start)))

    def forward(self, x):
        return x * self.weight


class Told(nn.Conv2d):
    def __init__(self, in_channels, out_channels, n, shortcut, stride):
        super().__init__(in_channels, out_channels, 1, stride)
        self.told = in_channels, out_channels, n, shortcut, stride


class Sum(nn.Module):
    def __init__(self, in_channels, out_channels=None):
        super().__init__()
        self.parts = nn.ModuleList(nn.Conv2d(each, in_channels[0], 1) for each in in_channels)

    def forward(self, maps):
        return sum(part(x) for part, x in zip(self.parts, maps))


class Child(C3k2):
    pass


class Join(Concat):
    pass


class Plain(nn.Conv2d):
    def __init__(self, c1, c2, k=1, s=1):
        super().__init__(c1, c2, k, s, k // 2)


class Deep(nn.Conv2d):
    def __init__(self, c1, c2, n=1, shortcut=False):
        super().__init__(c1, c2, 1)
        self.told = n, shortcut


class NoChannels(nn.Identity):
    def __init__(self, e_lambda=1e-4):
        super().__init__()
        self.told = e_lambda


class Head(Detect):
    pass


class Broken(nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, x):
        return x.missing


def Squeeze(channels, reduction=16):
    return nn.Linear(channels, channels // reduction)


def Hourglass(channels):
    return nn.Sequential(Conv(channels, 16), Conv(16, channels))


class SpaceToDepth(nn.PixelUnshuffle):
    def __init__(self, dimension=1):
        super().__init__(2)


class RepConv(Plain):
    pass


class Levels(nn.Module):
    def forward(self, x):
        return [nn.functional.avg_pool2d(x, stride) for stride in (8, 16)]


class Tuned(Detect):
    def __init__(self, nc, epsilon, groups, ch):
        super().__init__(nc, ch=ch)
        self.told = epsilon, groups


class Window(NoChannels):
    def __init__(self, kernel_size=7):
        super().__init__(kernel_size)


class Switch(NoChannels):
    def __init__(self, no_spatial=False):
        super().__init__(no_spatial)


class Stem(NoChannels):
    def __init__(self, in_chans=3):
        super().__init__(in_chans)


def make_loss(alpha, gamma):
    return lambda logits, targets: alpha * (logits.sigmoid() - targets).abs() ** gamma
"""


@pytest.fixture
def study(tmp_path):
    """Build the last row of a study, given as the text of its file."""
    from rsrepro.yaml_reader import read_yaml

    (tmp_path / "blocks.py").write_text(BLOCKS, encoding="utf-8")

    def last_row(text, name=None, classes=3, oriented=False):
        (tmp_path / "study.yaml").write_text(f"datasets: [d]\ncode: blocks.py\n{textwrap.dedent(text)}")
        read = read_study("study", read_yaml(tmp_path / "study.yaml"), tmp_path)
        torch.manual_seed(0)
        spec = read.models[name or read.proposed].model_copy(update={"oriented": oriented})
        return build_detector(spec, classes, Recipe(imgsz=64))

    return last_row


@pytest.fixture
def fork(tmp_path, study):
    """Build a copy of yolo11.yaml with some text replaced."""

    def edited(*pairs, name="yolo11n-mine.yaml", of="11/yolo11", more="", row=None):
        text = (_ultralytics() / f"cfg/models/{of}.yaml").read_text(encoding="utf-8")
        for old, new in pairs:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "yolo11-mine.yaml").write_text(text, encoding="utf-8")
        return study(f"rows: [{name}]\n{more}", row)

    return edited


def stock(name):
    torch.manual_seed(0)
    return tasks.DetectionModel(f"{name}.yaml", nc=3, verbose=False)


def assert_same_tensors(ours, theirs):
    torch.testing.assert_close(list(ours.state_dict().values()), list(theirs.state_dict().values()), rtol=0, atol=0)


def assert_trains(detector):
    detector.loss(detector(images()), TARGETS, SIZE_HW).sum().backward()
    assert all(
        each.grad is not None and each.grad.isfinite().all() for each in detector.parameters() if each.requires_grad
    )


def test_every_detection_model_that_ultralytics_ships_has_a_name_at_every_scale():
    expected = set()
    for path in _ultralytics().glob("cfg/models/*/*.yaml"):
        config = tasks.yaml_model_load(path)
        if config["head"][-1][2] in ("Detect", "v10Detect", "RTDETRDecoder"):
            scales = config["scales"] if len(config.get("scales", "")) > 1 else [""]
            expected |= {re.sub(r"(?<=\d)(?=-|$)", scale, path.stem, count=1) for scale in scales}
    assert BASELINES.keys() == expected
    for name in BASELINES:
        assert (read_config(f"{name}.yaml", None)["scale"] or "") in (*name, "", "l")


@pytest.mark.parametrize("name", ["yolov5n-p6", "yolov6n", "yolov8n-ghost", "yolov9t", "yolo11m", "yolo12n", "yolo26n"])
def test_a_baseline_starts_from_the_stock_tensors(name):
    assert_same_tensors(build(name), stock(name))


@pytest.mark.parametrize("name", ["yolov8n", "yolo26n"])
def test_p2_gives_ultralytics_own_p2_network(name):
    ours, theirs = build(f"{name}+p2"), stock(f"{name}-p2")
    assert_same_tensors(ours, theirs)
    expected = theirs(images())
    torch.testing.assert_close(ours(images())[0], expected.get("one2many", expected)["boxes"])


@pytest.mark.parametrize(
    "name",
    [
        "yolo11s+fapd",
        "yolo11n+brfm+fapd+rdlgf+p2+dysample+se+nwd",
        "yolo26n+dycomf+mwa+sdde+p2",
        "yolov5n+dycomf+brfm+p2",
        "yolov6n+fapd+brfm",
        "yolov9t+p2+mwa+rdlgf",
        "yolov10n+fapd+brfm+wiou",
        "yolo12n+sdde+dycomf+cbam",
        "yolov8n-p6+fapd+rdlgf",
        "yolov3-tiny+fapd+ema",
    ],
)
def test_the_built_in_modules_train_on_other_baselines(name):
    assert_trains(build(name))


@pytest.mark.parametrize(
    ("name", "params"),
    [("mwa-hyper", 3_633_960), ("haf-yolo-hyper", 4_314_436), ("fapd-conv", 3_800_328), ("ffr-yolo-conv", 4_366_992)],
)
def test_the_other_readings_have_their_sizes(name, params):
    assert count_params(build(name, classes=20)) == params


def test_an_inserted_identity_changes_nothing_and_later_numbers_stay_the_baselines(study):
    ours = study("""
        baseline: yolo11n
        modules:
          a: {insert_after: [4, 10], class: Scale}
          b: {insert_after: 16, class: Scale}
    """)
    widths = {key: len(layer.weight) for key, layer in ours.body.layers.items() if not key.isdigit()}
    assert widths == {"4_after": 128, "10_after": 256, "16_after": 64}
    torch.testing.assert_close(ours(images()), build("yolo11n")(images()))


def test_every_reader_of_a_layer_gets_what_is_inserted_after_it(study):
    ours, seen = study("modules: {a: {insert_after: 4, class: Scale, options: {start: 0.0}}}"), []
    for key in ("5", "14"):
        ours.body.layers[key].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    ours(images())
    assert not seen[0].any() and not seen[1][1].any()


def test_a_replacement_is_told_of_the_layer_that_it_replaces(study):
    ours = study("""
        baseline: yolov8s
        modules:
          a: {replace: C2f, sites: backbone, class: Told}
          b: {replace: [16, 18], class: Told}
          c: {replace: 11, class: Sum}
    """)
    assert {key: layer.told for key, layer in ours.body.layers.items() if hasattr(layer, "told")} == {
        "2_new": (64, 64, 1, True, 1),
        "4_new": (128, 128, 2, True, 1),
        "6_new": (256, 256, 2, True, 1),
        "8_new": (512, 512, 1, True, 1),
        "16_new": (128, 128, 1, False, 2),
        "18_new": (384, 256, 1, False, 1),
    }
    assert ours.body.layers["12"].cv1.conv.in_channels == 512
    assert_trains(ours)


def test_a_built_in_module_or_a_stock_block_can_go_elsewhere(study):
    ours = study("""
        modules:
          se: {insert_after: [15, 18], options: {reduction: 2}}
          ghost: {replace: [3], class: GhostConv, options: {k: 3, s: 2}}
    """)
    assert [key for key in ours.body.layers if not key.isdigit()] == ["3_new", "15_after", "18_after"]
    assert isinstance(ours.body.layers["3_new"], modules.GhostConv)
    assert count_params(ours.body.layers["15_after"]) == 2 * 64 * 32


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modules: {a: {replace: 40, class: Told}}", "'a' has no place in yolov8n, which has no layer 40"),
        ("modules: {a: {replace: C3k2, class: Told}}", "no C3k2 .* They are: Conv, C2f, SPPF"),
        ("modules: {a: {replace: 22, class: Told}}", "layer 22 is the head.*slot: head"),
        ("modules: {a: {replace: 3, class: Told}, fapd: }", "fapd and a .* both change layer 3 .*one-at-a-time"),
        ("modules: [dysample, dycomf]", "both change layer 10"),
        ("modules: {a: {insert_after: 12, class: Scale}, dycomf: }", "both change layer 12"),
        ("modules: {a: {insert_after: 9, class: Scale}, se: }", "both change layer 9"),
        (
            "modules: {a: {insert_after: 6, class: Broken}}",
            r"'a' failed after layer 6: .*missing.*\(blocks.py, line 65\)",
        ),
        ("modules: {a: {replace: 5, class: Plain}}", r"'a' failed at layer 5: .*and not \(2, any, 4, 4\)"),
        ("baseline: yolov3-tiny\nmodules: [brfm]", "'brfm' has no place in yolov3-tiny"),
        ("baseline: yolov8n-p2\nmodules: [p2]", "finest level is P3"),
    ],
)
def test_a_mistake_names_the_layer(study, text, message):
    with pytest.raises(UserError, match=message):
        study(text)


@pytest.mark.parametrize("scale", "nm")
def test_a_forks_subclass_takes_its_arguments_as_its_parent_does(fork, scale):
    pairs = ("C3k2,", "Child,"), ("Concat,", "Join,"), ("Detect,", "Head,")
    ours = fork(*pairs, name=f"yolo11{scale}-mine.yaml")
    assert [type(each).__name__ for each in (ours.body.layers["2"], ours.head)] == ["Child", "Head"]
    assert_same_tensors(ours, stock(f"yolo11{scale}"))
    assert tasks.C3k2 is modules.C3k2


def test_a_forks_other_classes_get_their_channels(fork):
    ours = fork(
        ("Conv, [128, 3, 2]", "Plain, [128, 3, 2]"),
        ("2, C3k2, [1024, True]", "6, Deep, [1024, True]"),
        ("nc: 80", "nc: 80\ntakes: {Scale: [c1]}"),
        ("2, C2PSA, [1024]", "1, Scale, [0.5]"),
        ("[[-1, 6], 1, Concat, [1]]", "[[-1, 6], 1, Sum, []]"),
    )
    layers = ours.body.layers
    assert (layers["1"].weight.shape, layers["8"].told) == ((32, 16, 3, 3), (3, True))
    assert layers["10"].weight.flatten().tolist() == [0.5] * 256
    assert [part.in_channels for part in layers["12"].parts] == [256, 128]
    assert_trains(ours)


@pytest.mark.parametrize(
    ("row", "told"), [("NoChannels, []", 1e-4), ("NoChannels, [1e-3]", 1e-3), ("Window, [3]", 3), ("Switch, []", False)]
)
def test_a_class_without_a_parameter_for_channels_gets_only_the_rows_arguments(fork, row, told):
    assert fork(("2, C2PSA, [1024]", f"1, {row}")).body.layers["10"].told == told


@pytest.mark.parametrize(
    ("row", "takes", "told"),
    [
        ("1, Stem, []", "{Stem: [c1]}", 256),
        ("1, Window, []", "{Window: []}", 7),
        ("1, Window, [32]", "{Window: []}", 32),
        ("1, Told, [512, 2, True, 1]", "{Told: [c1, c2]}", (256, 128, 2, True, 1)),
        ("6, Told, [512, True, 1]", "{Told: [c1, c2, n]}", (256, 128, 3, True, 1)),
    ],
)
def test_a_row_with_two_readings_is_refused_until_the_file_states_one(fork, row, takes, told):
    with pytest.raises(UserError, match=r"layer 10 .*the row does not tell"):
        fork(("2, C2PSA, [1024]", row))
    assert fork(("2, C2PSA, [1024]", row), ("nc: 80", f"takes: {takes}")).body.layers["10"].told == told


def test_a_run_of_an_earlier_format_keeps_the_reading_that_it_was_trained_with(tmp_path, study):
    (tmp_path / "old.yaml").write_text(
        "backbone: [[-1, 1, Conv, [16, 3, 8]], [-1, 1, Scale, [0.5]], [-1, 1, Window, [3]], [-1, 1, Stem, []],"
        " [-1, 1, SpaceToDepth, []]]\nhead: [[[4], 1, Detect, [nc]]]"
    )
    stored = resolve_model("old.yaml", folder=tmp_path, code=[tmp_path / "blocks.py"]).model_dump()
    del stored["custom"][0]["guesses_arguments"]
    layers = build_detector(ModelSpec.model_validate(stored), 3, Recipe(imgsz=64)).body.layers
    assert (layers["1"].weight.flatten().tolist(), layers["2"].told, layers["3"].told) == ([0.5] * 16, 3, 16)


def test_a_top_level_variable_stands_for_its_value_as_an_argument_or_a_class(fork):
    ours = fork(
        ("nc: 80", "nc: 80\nhead_channel: 256\nnode_mode: Child"),
        ("C3k2, [256,", "node_mode, [head_channel,"),
        ("Conv, [256,", "Conv, [head_channel,"),
    )
    assert type(ours.body.layers["16"]).__name__ == "Child"
    assert_same_tensors(ours, stock("yolo11n"))


def test_classes_that_follow_other_habits_of_forks_get_their_arguments(fork):
    ours = fork(
        ("Conv, [128, 3, 2]", "SpaceToDepth, [1]"),
        ("Conv, [1024, 3, 2]", "RepConv, [1024, 3, 2]"),
        ("2, C2PSA, [1024]", "1, Hourglass, []"),
        ("Detect, [nc]", "Tuned, [nc, 1e-4, None]"),
    )
    layers = ours.body.layers
    assert layers["2"].cv1.conv.in_channels == 64
    assert layers["7"].weight.shape == (256, 128, 3, 3)
    assert [conv.conv.out_channels for conv in layers["10"]] == [16, 256]
    assert ours.head.told == (1e-4, None)


@pytest.mark.parametrize("of", ["v8/yolov8", "v8/yolov8-obb", "v10/yolov10n", "v6/yolov6"])
def test_a_forks_copies_of_ultralytics_classes_give_the_stock_network(tmp_path, of):
    shutil.copytree(_ultralytics() / "nn/modules", tmp_path / "fork", ignore=shutil.ignore_patterns("*.pyc"))
    (tmp_path / "mine.yaml").write_bytes((_ultralytics() / f"cfg/models/{of}.yaml").read_bytes())

    def built(*code):
        spec = resolve_model("mine.yaml", folder=tmp_path, code=code).model_copy(update={"oriented": "obb" in of})
        torch.manual_seed(0)
        return build_detector(spec, 3, Recipe(imgsz=64)).eval()

    copied, plain = built(*(tmp_path / "fork").glob("*.py")), built()
    assert not isinstance(copied.head, modules.Detect) and copied.oriented == plain.oriented
    assert_same_tensors(copied, plain)
    torch.testing.assert_close(copied.body(images()), plain.body(images()), rtol=1e-4, atol=0)
    assert count_params(fused(copied)) == count_params(fused(plain))


def test_a_function_can_make_a_loss_from_two_options(study):
    assert_trains(study("modules: {a: {slot: class_loss, class: make_loss, options: {alpha: 1, gamma: 2}}}"))


def test_a_map_that_is_added_to_others_keeps_its_width(tmp_path, study):
    (tmp_path / "summed.yaml").write_text(
        "backbone: [[-1, 1, Conv, [16, 3, 4]], [0, 1, CBLinear, [[16]]], [0, 1, Conv, [16, 3, 2]],"
        " [[1, 2], 1, CBFuse, [[0]]]]\nhead: [[[3], 1, Detect, [nc]]]"
    )
    assert_trains(study("rows: [summed.yaml+fapd]"))


def test_index_picks_from_a_backbone_that_returns_several_maps(tmp_path, study):
    (tmp_path / "listed.yaml").write_text(
        "backbone: [[-1, 1, Levels, []], [0, 1, Index, [3, 0]], [0, 1, Index, [3, 1]]]\n"
        "head: [[[1, 2], 1, Detect, [nc]]]"
    )
    ours = study("rows: [listed.yaml]")
    assert ours.strides == (8, 16)
    assert_trains(ours)


@pytest.mark.parametrize("by_module", [False, True])
def test_a_users_layer_can_have_the_stride_64(study, fork, by_module):
    if by_module:
        ours = study("baseline: yolov8n-p6\nmodules: {a: {replace: 9, class: Told}}")
    else:
        ours = fork(("Conv, [1024, 3, 2]", "Plain, [1024, 3, 2]"), ("C2,", "Deep,"), of="v8/yolov8-p6")
    assert ours.strides == (8, 16, 32, 64)


def test_p2_copies_the_necks_block_and_not_the_attention_after_it(fork):
    attention = ("  - [-1, 1, Conv, [256, 3, 2]]\n", "  - [-1, 1, Scale, [32]]\n  - [-1, 1, Conv, [256, 3, 2]]\n")
    ours = fork(
        attention, ("nc: 80", "takes: {Scale: [c1]}"), ("[16, 19, 22]", "[17, 20, 23]"), name="yolo11n-mine.yaml+p2"
    )
    assert [type(ours.body.layers[key]) for key in ("p2_2", "p2_5")] == [modules.C3k2] * 2
    assert [branch[0].conv.in_channels for branch in ours.head.cv2] == [32, 64, 128, 256]


def test_the_control_leaves_alone_an_argument_that_is_no_width(fork):
    rows = "yolo11n-mine.yaml, yolo11n-mine.yaml+sdde"
    control = fork(
        ("2, C2PSA, [1024]", "1, Scale, [16]"),
        ("nc: 80", "takes: {Scale: [c1]}"),
        name=rows,
        more="control: true",
        row="yolo11n-mine.yaml+control",
    )
    assert control.body.layers["10"].weight.unique().tolist() == [16]


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ("1, Absent, []", "layer 10: Ultralytics has no module 'Absent', nor has blocks.py"),
        ("1, Broken, []", r"failed at layer 10 \(Broken\): .*\(blocks.py, line 65\)"),
        ("1, Squeeze, [1024]", r"takes: {Squeeze: \[c1\]}  # Squeeze\(channels=channels, reduction=1024\)"),
        ("1, NoChannels, [1024]", "layer 10 .*remove any width"),
    ],
)
def test_a_mistake_in_a_fork_names_the_layer(fork, new, message):
    with pytest.raises(UserError, match=message):
        fork(("2, C2PSA, [1024]", new))


def test_a_yamls_activation_reaches_its_modules_and_no_other_model():
    relu, silu = build("yolov6n+fapd"), build("yolov8n")
    assert isinstance(relu.body.layers["1_new"].pre.act, nn.ReLU)
    assert isinstance(silu.body.layers["1"].act, nn.SiLU) and silu.body.layers["1"].act is not modules.Conv.default_act


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n", "yolo26n"])
def test_an_oriented_baseline_is_ultralytics_obb_network(study, name):
    assert_same_tensors(study(f"baseline: {name}", oriented=True), stock(f"{name}-obb"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modules: [giou]", "oriented split"),
        ("modules: {h: {slot: head, class: Head}}", "subclass of OBB"),
        ("baseline: ssd", "cannot detect rotated boxes"),
    ],
)
def test_what_makes_no_sense_for_rotated_boxes_is_refused(study, text, message):
    with pytest.raises(UserError, match=message):
        study(text, oriented=True)


def test_rt_detr_has_the_stock_loss_and_detections():
    ours = build("yolov8n-rtdetr")
    torch.manual_seed(0)
    theirs = tasks.RTDETRDetectionModel("yolov8n-rtdetr.yaml", nc=3, verbose=False)
    theirs.nc = 3
    from tests.models.test_stock import stock_batch

    torch.manual_seed(1)
    terms = ours.loss(ours(images()), TARGETS, SIZE_HW)
    torch.manual_seed(1)
    torch.testing.assert_close(terms.sum(), theirs.loss(stock_batch() | {"img": images()})[0])
    found, expected = ours.eval().detect(ours(images()), SIZE_HW)[0], theirs.eval()(images())[0][0]
    assert len(found) > 10
    torch.testing.assert_close(found[:, 4:], expected[: len(found), 4:])
    torch.testing.assert_close((found[:, :2] + found[:, 2:4]) / 2, expected[: len(found), :2] * torch.tensor([96, 64]))


@pytest.mark.parametrize(
    "text", ["modules: [brfm, fapd, rdlgf]", "baseline: yolo12n\nmodules: [p2]", "modules: [adown]", "modules: [se]"]
)
def test_the_control_is_a_plain_network_with_the_full_models_flops(study, text):
    baseline = "yolo12n" if "yolo12n" in text else "yolov8n"
    full, control = (study(f"control: true\n{text}", name, classes=10) for name in (None, f"{baseline}+control"))
    assert measure_size(control).gflops == pytest.approx(measure_size(full).gflops, rel=0.03)
    plain = build(baseline, classes=10)
    assert control.state_dict().keys() == plain.state_dict().keys()
    assert count_params(control) != count_params(plain)
