import subprocess
import sys

import pytest

from rsrepro.catalog.built_in import ENTRIES
from rsrepro.catalog.names import resolve_model
from rsrepro.errors import UserError


@pytest.mark.parametrize(
    ("canonical", "spellings"),
    [
        ("yolov8n", ["YOLOv8n", " yolov8 "]),
        ("yolov8n+brfm+fapd", ["yolov8n+fapd+brfm", "fapd-haar + BRFM", "brfm+yolov8n+fapd"]),
        ("ffr-yolo", ["FFR-YOLO", "yolov8n+rdlgf+fapd+brfm"]),
        ("haf-yolo", ["yolov8n+SDDE-Module+MWA-Net+DyCoMF-Arch"]),
        ("yolov8n+brfm+fapd+mwa+rdlgf", ["ffr-yolo+mwa"]),
    ],
)
def test_spellings_of_one_network_are_one_model(canonical, spellings):
    assert {resolve_model(name).name for name in [canonical, *spellings]} == {canonical}


def test_every_name_and_alias_finds_its_own_entry():
    for entry in ENTRIES:
        for name in (entry.name, *entry.aliases):
            assert resolve_model(name).parts[-1] is entry


def test_a_model_is_as_sure_as_its_least_sure_part():
    models = {name: resolve_model(name) for name in ("adown", "adown+sdde", "lgag", "yolo-drs")}
    assert [model.fidelity for model in models.values()] == [
        "stock",
        "description",
        "authors' code",
        "approximation",
    ]
    assert [bool(model.no_verdict) for model in models.values()] == [False, False, True, True]
    assert models["adown+sdde"].label == "YOLOv8n + ADown + SDDE-Module"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("yolov8n+fpad", "no model or module 'fpad'.*Did you mean 'fapd'"),
        ("yolov8n+", "no model or module ''"),
        ("ffr-yolo+sdde", r"rdlgf and sdde cannot be combined, because both sit between .*pre_head slot"),
        ("ffr-yolo+fapd", "includes fapd twice"),
        ("ffr-yolo+haf-yolo", "two whole networks"),
        ("ssd+fapd", "only Ultralytics' models and model files take modules"),
        ("se+cbam", "both are inserted after the backbone"),
        ("yolov8q", "ships yolov8n, yolov8s"),
        ("yolo11", "ships yolo11n, yolo11s"),
        ("yolo11n-obb", "--oriented"),
        ("yolo11s.pt", "--weights yolo11s.pt"),
        ("yolov13n", "no such version"),
        ("absent.yaml", "no model file absent.yaml"),
    ],
)
def test_mistakes_are_explained(name, message):
    with pytest.raises(UserError, match=message):
        resolve_model(name)


def test_the_catalog_needs_no_torch():
    code = "import sys, rsrepro.catalog.names as n; n.resolve_model('yolo11s.yaml'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
