"""A run's id covers all that makes its weights, and survives what does not."""

import ast
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from rsrepro import api
from rsrepro.catalog.names import resolve_model
from rsrepro.catalog.revisions import all_fingerprints, recorded_revisions
from rsrepro.catalog.spec import ModelSpec
from rsrepro.catalog.syntax import outline
from rsrepro.datasets.synthetic import write_scenes
from rsrepro.records import digest
from rsrepro.studies.load import load_study
from rsrepro.studies.recipe import ADDED_KEYS, Recipe
from rsrepro.studies.request import RunSpec
from tests.reports.fabricate import fabricate, make_workspace
from tests.training.helpers import tiny_yaml

PACKAGE = Path(__file__).parents[2] / "rsrepro"


def run_id(model, **settings):
    return RunSpec(split_id="0" * 16, model=resolve_model(model), recipe=Recipe(**settings), seed=96).id


@pytest.mark.parametrize(
    ("model", "released"),
    [
        ("yolov8n", "2456f1d68261f754"),
        ("ffr-yolo", "28daf1322befaade"),
        ("haf-yolo", "fbd33c23c8581b28"),
        ("yolov8n+brfm+fapd", "37e862270e2e1577"),
        ("yolov8n+mwa", "3b94026362dcb474"),
        ("yolo11s", "3683a67c670b6db2"),
        ("ssd", "f0095fad02ccc199"),
    ],
)
def test_a_run_keeps_the_id_that_format_1_gave_it(model, released):
    assert run_id(model) == released


def test_an_added_key_counts_only_where_it_differs_from_what_older_runs_had():
    assert {key: getattr(Recipe(), key) for key in ADDED_KEYS} == ADDED_KEYS  # Old records are read with the defaults.
    assert run_id("yolov8n", max_det=300) == run_id("yolov8n") != run_id("yolov8n", max_det=500)


def test_every_built_in_definition_is_recorded():
    edited = [name for name, value in all_fingerprints().items() if value != recorded_revisions().get(name, [""])[0]]
    assert not edited, "Record the edit: see python -m benchmarks.revisions --help"


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("models/blocks/fapd.py", "widen: int = 4", "widen: int = 1", ["fapd"]),
        ("models/blocks/common.py", "nn.Sigmoid()", "nn.Tanh()", ["fapd", "imports-a-file"]),
        ("models/blocks/attention.py", "class SE(", "class SE(object, ", ["imports-se"]),
        ("models/edits.py", "value // 2 if", "value // 4 if", ["p2"]),
        ("models/blocks/fapd.py", '"""Define ', '# A comment.\n"""Hold ', []),
    ],
)
def test_editing_our_code_changes_the_identity_of_the_models_that_use_it(tmp_path, file, old, new, changed):
    shutil.copytree(PACKAGE, tmp_path / "rsrepro", ignore=shutil.ignore_patterns("__pycache__"))
    path = tmp_path / "rsrepro" / file
    assert old in path.read_text(encoding="utf-8")
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    (tmp_path / "b.py").write_text(
        "from rsrepro.models.blocks import common\nfrom rsrepro.models.blocks.attention import SE\n"
        "class A(SE): pass\nclass B: gate = common"
    )
    (tmp_path / "s.yaml").write_text(
        "datasets: [d]\ndesign: one-at-a-time\nmodules:\n  fapd:\n  brfm:\n  p2:\n"
        "  imports-se: {insert_after: 9, file: b.py, class: A}\n"
        "  imports-a-file: {insert_after: 9, file: b.py, class: B}"
    )
    code = (
        "from rsrepro.studies.load import load_study\n"
        "print(*[name.partition('+')[2] for name, model in load_study('s.yaml').models.items() if model.revisions])"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.split() == changed


BLOCK = "from torch import nn\nclass Mine(nn.Conv2d):\n    def __init__(self, c): super(Mine, self).__init__(c, c, 1)\n"


def last_row(folder, study, block=BLOCK):
    (folder / "b.py").write_text(block, encoding="utf-8")
    (folder / "s.yaml").write_text(f"datasets: [d]\n{study}", encoding="utf-8")
    loaded = load_study(str(folder / "s.yaml"))
    return loaded.models[loaded.proposed].identity()


def test_names_are_no_part_of_a_run(tmp_path):
    shipped = Path(find_spec("ultralytics").origin).parent / "cfg/models/11/yolo11.yaml"
    shutil.copy(shipped, tmp_path / "copy.yaml")
    for name in ("one", "two"):
        (tmp_path / f"{name}.yaml").write_text(
            shipped.read_text(encoding="utf-8").replace("SPPF, [1024, 5]", "Mine, []")
        )

    def identity(baseline, own="a", built_in="se", kind="Mine"):
        modules = f"{own}: {{insert_after: 4, file: b.py, class: {kind}}}, {built_in}: {{class: SE}}, p2: P2"
        study = f"baseline: {baseline}\ncode: [b.py]\nmodules: {{{modules}}}"
        return last_row(tmp_path, study, BLOCK.replace("Mine", kind))

    assert identity("yolo11n") == identity("yolo11n.yaml", "z") == identity("copy.yaml", "b", "gate", "Renamed")
    assert identity("yolo11s") != identity("yolo11n") != identity("one.yaml") == identity("two.yaml", "z")
    assert last_row(tmp_path, "baseline: copy.yaml\nmodules: {gate: {class: SE}}") == "yolo11n+se"


@pytest.mark.parametrize("use", ["k = len(type(self).__name__)", "k = globals()", "k = 'Mine' in ('Mine', 'Other')"])
def test_a_name_that_the_code_can_see_counts(tmp_path, use):
    block, study = f"{BLOCK}    def f(self): {use}", "modules: {{a: {{insert_after: 4, file: b.py, class: {}}}}}"
    renamed = block.replace("class Mine", "class Other").replace("super(Mine", "super(Other")
    assert last_row(tmp_path, study.format("Mine"), block) != last_row(tmp_path, study.format("Other"), renamed)


def test_every_python_describes_code_alike():
    """The hash was made on Python 3.11. The other trees are what 3.12.1 and 3.13 parse."""
    source = 'f"{x:>{w}}", f"{x:.2f}", u"a" f"{x!r}" "b" f"{y=}"\nclass A(B):\n    def f(self, /, *a, k=1): pass'
    assert digest(outline(ast.parse(source))) == "9933f407cf8b7b77"
    nested, plain = ast.parse(source).body[0].value.elts[:2]
    expected = outline([nested, plain])
    nested.values[0].format_spec.values.append(ast.Constant(""))
    plain.values[0].format_spec = ast.Constant(".2f")
    assert outline([nested, plain]) == expected


def test_finished_runs_are_found_after_the_rule_for_ids_has_changed(tmp_path, monkeypatch):
    workspace = make_workspace(tmp_path, "nwpu")
    ids = [spec.id for spec in fabricate(workspace, "ffr", ablation=True, seeds=1, settings={"epochs": 1}).run_specs()]
    identity = ModelSpec.network_identity
    monkeypatch.setattr(ModelSpec, "network_identity", lambda model: ["corrected", identity(model)])
    again = api.plan("ffr", seeds=1, settings={"epochs": 1}, workspace=tmp_path)
    assert [spec.id for spec in again.run_specs()] == ids != [spec.id for spec in again.replace().run_specs()]
    assert list(api.results(workspace=tmp_path).sort_values("run_id").run_id) == sorted(ids)


def test_a_setting_that_a_block_reads_decides_its_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RSREPRO_WORKSPACE", raising=False)
    write_scenes(Path("d"), 12)
    api.split("d", "d")
    tiny_yaml(tmp_path)
    Path("b.py").write_text("import os\n" + BLOCK.replace("c, 1)", "c, len(os.environ['KERNEL']), padding='same')"))

    def train(kernel, name):
        study = "datasets: [d]\nbaseline: tiny.yaml\nrecipe: {epochs: 1, imgsz: 64}\nmodules:\n"
        Path("s.yaml").write_text(f"{study}  {name}: {{insert_after: 0, file: b.py, class: Mine}}")
        monkeypatch.setenv("KERNEL", kernel)
        (run,) = api.ablate("s.yaml", seeds=1, models=[name], options=api.LaunchOptions(devices=["cpu"], jobs=1)).runs
        assert run.state == "done"
        return run.folder

    first, second, again = train("Q", "a"), train("QZXQZ", "a"), train("Q", "renamed")
    assert first == again != second
    assert second.cost().params_unfused - first.cost().params_unfused == 24 * 16 * 16

    monkeypatch.delenv("KERNEL")
    image = min(Path("d").rglob("*.*g"))
    api.predict("tiny.yaml+renamed", image)
    api.merge("rsrepro-work", workspace="elsewhere")
    with pytest.raises(api.UserError, match="rsrepro trust"):
        api.predict(second.id, image, workspace="elsewhere")
    api.trust(second.id, workspace="elsewhere")
    api.predict(second.id, image, workspace="elsewhere")
    api.export_results("published")
    assert not any(b"QZXQZ" in path.read_bytes() for path in Path("published").rglob("*") if path.is_file())
