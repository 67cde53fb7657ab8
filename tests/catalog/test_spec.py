import pytest

from rsrepro.catalog.names import read_user_yaml, resolve_model
from rsrepro.catalog.spec import ModelSpec
from rsrepro.errors import UserError
from rsrepro.records import digest
from tests.models.networks import read_user_block

SOURCE = '''"""Two blocks, größer than most."""
from torch import nn

KERNEL = 3
GROUPS = 1


def conv(a, b):
    return nn.Conv2d(a, b, KERNEL, padding="same")


class First(nn.Sequential):
    """The first."""

    def __init__(self, a, b):
        super().__init__(conv(a, b), nn.ReLU())


class Second(nn.Conv2d):
    def __init__(self, a, b):
        super().__init__(a, b, 2, 2, groups=GROUPS)
'''
NETWORK = """
scales: {n: [0.5, 0.25, 1024], s: [0.5, 0.5, 1024]}
backbone:
  - [-1, 1, Conv, [64, 3, 8]]
head:
  - [[0], 1, Detect, [nc]]
"""


def identities(folder, content, **details):
    path = folder / "blocks.py"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    custom = [
        read_user_block("first", "block", path, "First", **details),
        read_user_block("second", "downsample", path, "Second"),
    ]
    return {
        name: digest(resolve_model(name, custom).identity()) for name in ("first", "second", "first+second", "fapd")
    }


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("nn.ReLU()", "nn.SiLU()", {"first", "first+second"}),
        ("KERNEL = 3", "KERNEL = 5", {"first", "first+second"}),
        ('"same"', "1", {"first", "first+second"}),
        ("GROUPS = 1", "GROUPS = 2", {"second", "first+second"}),
        ("GROUPS = 1", "GROUPS = 1\nKERNEL += 2", {"first", "second", "first+second"}),
        ("from torch import nn", "from elsewhere import nn", {"first", "second", "first+second"}),
        ('"""The first."""', "# Reworded.\n", set()),
        ("import nn", "import nn, cat\nclass Third: join = cat\nif __name__ == '__main__': print(First)", set()),
    ],
)
def test_an_edit_changes_only_the_runs_that_it_can_affect(tmp_path, old, new, changed):
    before, after = identities(tmp_path, SOURCE), identities(tmp_path, SOURCE.replace(old, new))
    assert {name for name in before if before[name] != after[name]} == changed


def test_options_and_sites_are_part_of_the_identity_and_the_label_is_not(tmp_path):
    details = ({}, {"label": "New"}, {"options": {"k": 1}}, {"sites": ("backbone",)})
    plain, labelled, *others = (identities(tmp_path, SOURCE, **detail)["first"] for detail in details)
    assert plain == labelled
    assert len({plain, *others}) == 3


def test_a_file_saved_on_windows_is_the_same_block(tmp_path):
    assert identities(tmp_path, SOURCE.replace("\n", "\r\n").encode("utf-8-sig")) == identities(tmp_path, SOURCE)


def test_a_spec_survives_json(tmp_path):
    (tmp_path / "blocks.py").write_text(SOURCE, encoding="utf-8")
    block = read_user_block("Mine", "block", tmp_path / "blocks.py", "First", options={"sizes": [1, 2]})
    for spec in (resolve_model("mine", [block]), resolve_model("yolo11s.yaml")):
        assert {ModelSpec.model_validate_json(spec.model_dump_json())} == {spec}
        assert str(tmp_path) not in spec.model_dump_json()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("class First(:\n", "blocks.py, line 1"),
        (SOURCE.encode("utf-16"), "blocks.py"),
    ],
)
def test_a_file_that_cannot_be_recorded_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        identities(tmp_path, content)


@pytest.mark.parametrize(("name", "message"), [("fapd", "is taken"), ("ffr-yolo", "is taken"), ("a+b", "cannot name")])
def test_a_name_must_be_free_and_plain(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        resolve_model("yolov8n", [read_user_yaml("yolo11n.yaml", tmp_path).model_copy(update={"name": name})])


def test_the_scale_comes_from_the_name_then_the_first_listed(tmp_path):
    for name in ("yolov8-mine.yaml", "mine.yaml"):
        (tmp_path / name).write_text(NETWORK, encoding="utf-8-sig")
    references = ("yolov8s-mine.yaml", "mine.yaml", "yolo11m.yaml")
    assert [read_user_yaml(name, tmp_path).config["scale"] for name in references] == ["s", "n", "m"]


@pytest.mark.parametrize(
    ("reference", "content", "message"),
    [
        ("mine.yaml", "", "no list of layers under 'backbone'"),
        ("mine.yaml", "a: [", "Cannot read"),
        ("mine.yaml", NETWORK.replace("-1, 1,", "-1,"), "not a layer of the form"),
        ("mine.yaml", NETWORK.replace("Conv, [64, 3, 8]", "TorchVision, [512, resnet18]"), "would download"),
        ("mine.yaml", f"scale: x{NETWORK}", "no scale 'x'"),
        ("mine.yaml", NETWORK.replace("{n:", "[n:").replace("]}", "]]"), "scales must"),
        ("elsewhere/yolov8n.yaml", NETWORK, "no model file"),
    ],
)
def test_a_faulty_model_file_is_explained(tmp_path, reference, content, message):
    (tmp_path / "mine.yaml").write_text(content, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        read_user_yaml(reference, tmp_path)


def read_fork(folder, **files):
    """Return the file that each class of a small YAML is taken from."""
    for name, source in files.items():
        (folder / f"{name}.py").write_text(source, encoding="utf-8")
    (folder / "net.yaml").write_text("backbone: [[-1, 1, Conv, [8]], [-1, 1, A, []]]\nhead: [[[1], 1, Detect, [nc]]]")
    model = read_user_yaml("net.yaml", folder, sorted(folder.glob("*.py")))
    return {code.attribute: code.file_name for code in model.classes}


def test_a_helper_that_a_file_does_not_export_replaces_nothing(tmp_path):
    a, b = "__all__ = ['A']\nclass Conv: pass\nclass A: pass", "__all__ = ('B',)\nclass Conv: x = 1\nclass B: pass"
    assert read_fork(tmp_path, a=a, b=b, c="class A: x = 2") == {"A": "a.py"}


def test_files_may_repeat_a_class_only_if_the_copies_are_equal(tmp_path):
    assert read_fork(tmp_path, a="class Conv: pass\nclass A: pass", b="class Conv: pass") == {
        "Conv": "a.py",
        "A": "a.py",
    }
    with pytest.raises(UserError, match=r"a.py and .*c.py both define Conv"):
        read_fork(tmp_path, c="class Conv: x = 1")
