import random
import re
from contextlib import suppress

import pytest

from rsrepro.errors import UserError
from rsrepro.studies.load import PAPERS, load_study
from rsrepro.studies.write import new_study

START = "datasets: [nwpu]\n"


@pytest.fixture
def load(tmp_path):
    new_study(tmp_path / "starter")

    def load(text, name="study.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_study(str(tmp_path / name))

    return load


@pytest.fixture
def full_starter(tmp_path, load):
    """With its commented examples switched on."""
    return re.sub(r"(?m)^# (compare|published|  )", r"\1", (tmp_path / "starter.yaml").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("design", "modules", "rows"),
    [
        ("factorial", "sdde", ["", "sdde"]),
        ("factorial", "sdde, fapd", ["", "sdde", "fapd", "sdde fapd"]),
        ("one-at-a-time", "fapd, adown, mwa", ["", "fapd", "adown", "mwa"]),
        ("cumulative", "sdde, fapd, mwa", ["", "sdde", "sdde fapd", "sdde fapd mwa"]),
    ],
)
def test_a_design_gives_its_rows(load, design, modules, rows):
    (table,) = load(f"{START}modules: [{modules}]\ndesign: {design}").tables
    assert [" ".join(row.modules) for row in table.rows] == rows


def test_five_modules_make_32_networks(load):
    assert len(load(f"{START}modules: [fapd, mwa, dycomf, brfm, sdde]").models) == 32


def test_the_starters_examples_work(load, full_starter):
    study = load(full_starter)
    ablation, comparison, control = study.tables
    assert (study.recipe.epochs, study.recipe.optimizer, study.protocol) == (20, "AdamW", "strict")
    assert [study.provenance_of(key).origin for key in ("epochs", "optimizer")] == ["stated", "inherited"]
    assert ablation.published(ablation.rows[2], "nwpu", "map50").text == "92.6"
    assert [row.model for row in comparison.rows] == ["yolov8n", "yolo11n", "yolov8n-p2.yaml", "yolov8n+fapd+gate"]
    assert study.ablations == ("1", "2", "3")
    assert (control.baseline, study.control) == ("yolov8n+control",) * 2


def test_editing_a_block_changes_its_own_rows_alone(tmp_path, load, full_starter):
    before = load(full_starter).models
    block = tmp_path / "starter_block.py"
    block.write_text(block.read_text(encoding="utf-8").replace("nn.SiLU", "nn.ReLU"), encoding="utf-8")
    after = load(full_starter).models
    changed = [name for name in before if before[name].identity() != after[name].identity()]
    assert changed == ["yolov8n+gate", "yolov8n+fapd+gate", "yolov8n+control"]


def test_a_blocks_options_keep_their_types(load, full_starter):
    options = "{a: 4, b: 1e-3, c: False, d: '4', e: [1, relu], f: null}"
    block = load(full_starter.replace("{reduction: 4}", options)).custom[0]
    assert repr(block.options) == repr({"a": 4, "b": 0.001, "c": False, "d": "4", "e": [1, "relu"], "f": None})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(load, full_starter, encoding):
    text = full_starter.replace("label: Gate", "label: 门控")
    assert load(text.replace("\n", "\r\n").encode(encoding)) == load(text)


def test_an_edited_copy_cannot_pass_for_the_paper(load):
    assert load(PAPERS["ffr"].read_bytes(), "ffr.yaml").name == "own-ffr"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modules: [fapd]\ndesing: cumulative", "Did you mean design"),
        ("modules: [fapd]\nrecipe: {epoch: 3}", "Did you mean epochs"),
        ("modules: [fapd]\nrecipe: {epochs: 3, epochs: 4}", "'epochs' is repeated"),
        ("modules: [fapd]\nextends: fr", "extends.*Did you mean ffr"),
        ("modules: [fapdd]", "modules.fapdd.*Did you mean 'fapd'"),
        ("modules: [yolo11n]", "under `compare`"),
        ("modules: [mwa, mwa-net]", "listed twice"),
        ("modules: [fapd, mwa, dycomf, brfm, sdde, adown]", "at most 5"),
        ("modules: [rdlgf, sdde]", "pre_head slot.*one-at-a-time"),
        ("modules: {a: {slot: prehead, file: starter_block.py, class: Gate}}", "modules.a.slot.*'pre_head'"),
        ("modules: {a: {slot: block, class: Gate}}", "modules.a.*Missing: file"),
        ("modules: {a: {slot: block, file: gone.py, class: Gate}}", "modules.a.*gone.py"),
        ("modules: {fapd: {slot: block, file: starter_block.py, class: Gate}}", "'fapd' is taken"),
        ("modules: [fapd]\npublished: {dior: {fapd: {map50: 80}}}", "dataset 'dior'"),
        ("modules: [fapd]\npublished: {nwpu: {mwa: {map50: 80}}}", "published.nwpu.mwa: No row"),
        ("modules: [fapd]\npublished: {nwpu: {fapd: {map50: 0.8}}}", "in percent"),
        ("modules: [fapd]\npublished: {nwpu: {fapd: {map50: high}}}", "published.nwpu.fapd.map50"),
        ("modules: [fapd]\nweights: 3fa2b4", "reads no workspace, so it cannot find the run 3fa2b4"),
        ("modules:\n\tfapd: FAPD", "line 3"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(UserError, match=f"(?s)study.yaml.*{message}"):
        load(START + text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[86.5, 77.7, 83.6, 60.1, 3.0, 8.1, 163]", "[86.5]", "table 2: row yolov8n: dior has 1 figures for 7"),
        ("model: yolov8n+brfm,", "model: yolov8n+mwa,", "some of the study's modules"),
        ("baseline: ffr-yolo", "baseline: yolov8n", "none of its rows"),
        ("key: epochs", "key: epoch", "Did you mean epochs"),
        ("number: 3", "number: 2", "Two tables"),
    ],
)
def test_a_mistake_in_a_listed_table_is_named(load, old, new, message):
    with pytest.raises(UserError, match=message):
        load(PAPERS["ffr"].read_text(encoding="utf-8").replace(old, new, 1))


def test_a_mangled_file_raises_nothing_but_our_error(load, full_starter):
    words = re.split(r"(\W)", re.sub(r"#.*|extends: ffr|, yolov8n-p2.yaml", "", full_starter))
    junk = ["", "[", "]", "{}", "[]", ":", "- ", "\n", "~", "&a ", "*a", "!!int ", "-1", "1e999", '"\\0"', "门", "../"]
    rng, loaded = random.Random(0), 0
    for _ in range(400):
        mangled = list(words)
        mangled[rng.randrange(len(words))] = rng.choice(junk)
        with suppress(UserError):
            loaded += bool(load("".join(mangled)))
    assert 0 < loaded < 400


def test_new_study_overwrites_nothing(tmp_path):
    written = new_study(tmp_path / "深 folder" / "my study")
    assert (written.study.name, written.block.name) == ("my study.yaml", "my_study_block.py")
    assert "gate" in load_study(str(written.study)).modules
    written.study.unlink()
    written.block.write_text("mine")
    with pytest.raises(UserError, match="exists already"):
        new_study(written.study)
    assert written.block.read_text() == "mine"
    assert not written.study.exists()
