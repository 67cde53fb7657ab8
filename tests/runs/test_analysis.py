import numpy as np
import pytest

from rsrepro.metrics.scores import size_metric
from rsrepro.runs.analysis import USUAL_METRICS, Analyses
from rsrepro.runs.folder import Supplement, supplement_name
from rsrepro.runs.supplement import Supplements
from rsrepro.splits.info import content_folder
from rsrepro.workspace import Workspace
from tests.runs.finished import finished_run, imperfect, small_split


@pytest.fixture
def run(tmp_path):
    workspace = Workspace.open(tmp_path / "work", create=True)
    split = small_split(workspace, "d", ratio=(2, 1, 1))
    return workspace, split, *finished_run(workspace, split)


def test_each_protocol_and_subset_has_its_scores_and_replicates_around_them(run):
    _, split, folder, _ = run
    result, centres = folder.result(), set()
    for protocol in ("paper", "strict"):
        for subset in ("val", "test"):
            analysis, scores = folder.analysis(protocol, subset), result.scores_on(subset)[protocol]
            assert (len(analysis.map50), analysis.scenes) == (500, len(split.subsets[subset]))
            assert abs(np.mean(analysis.map50_95) - scores.map50_95) < np.std(analysis.map50_95)
            assert analysis.class_scenes[1] == sum(1 in sample.class_ids for sample in split.subsets[subset])
            centres.add(scores.map50_95)
    assert len(centres) == 4
    assert sorted(result.files) == sorted(path.name for path in folder.detection_files())


@pytest.mark.parametrize("fault", ["missing", "damaged", "other draws"])
def test_an_analysis_is_made_again_from_the_detections(run, fault):
    workspace, _, folder, spec = run
    original, path = folder.analysis("strict", "test"), folder.record_path("last-test-analysis")
    if fault == "missing":
        path.unlink()
    elif fault == "damaged":
        path.write_bytes(path.read_bytes().replace(b"0.", b"1.", 1))
    else:
        folder.save_analysis("strict", "test", original.model_copy(update={"draws": "other", "map50": (0.5,)}))
    assert Analyses(workspace).of(folder, spec, "strict", "test") == original == folder.analysis("strict", "test")


@pytest.mark.parametrize("format_1", [False, True])
def test_other_detections_than_the_scored_ones_give_no_analysis(run, format_1):
    workspace, split, folder, spec = run
    if format_1:
        folder.write("result", folder.result().model_copy(update={"files": {}}))
    folder.record_path("best-analysis").unlink()
    imperfect(split.val, seed=5).save(folder.detections("paper"))
    analyses = Analyses(workspace)
    assert analyses.of(folder, spec, "paper") is None
    assert [analyses.detections_match(folder, spec, protocol) for protocol in ("paper", "strict")] == [False, True]


def test_a_stored_analysis_needs_neither_labels_nor_detections(run):
    workspace, split, folder, spec = run
    for path in [*folder.detection_files(), content_folder(workspace, split.info.id) / "samples.npz"]:
        path.unlink()
    folder.record_path("best-analysis").unlink()
    analyses = Analyses(workspace)
    assert analyses.of(folder, spec, "strict").map50 == folder.analysis("strict", "val").map50
    assert analyses.of(folder, spec, "paper") is analyses.detections_match(folder, spec, "paper") is None


def test_a_run_that_lacks_its_supplement_gets_it_from_its_detections_once(run):
    workspace, split, folder, spec = run
    name = supplement_name("strict", "test")
    stored, metrics = folder.read(name, Supplement), [*USUAL_METRICS, size_metric(0, 32), size_metric(1e-5, 1)]
    folder.record_path(name).unlink()
    scores = Supplements(workspace).scores(folder, spec, "strict", "test", metrics)
    assert scores == stored.scores | {"ap_0-32": folder.result().test_scores["strict"].ap_small, "ap_1e-05-1": None}
    assert folder.read(name, Supplement).class_scenes == stored.class_scenes
    for path in [*folder.detection_files(), content_folder(workspace, split.info.id) / "samples.npz"]:
        path.unlink()
    assert Supplements(workspace).scores(folder, spec, "strict", "test", [*metrics, size_metric(3, 4)]) == scores
