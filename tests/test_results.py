import shutil
from contextlib import chdir
from pathlib import Path

from rsrepro import api
from rsrepro.reports.gather import list_experiments
from rsrepro.workspace import Workspace

ROOT = Path(__file__).parents[1]


def tables(report):
    files = [report / "runs.csv", *(path for suffix in ("md", "csv") for path in report.glob(f"*/*.{suffix}"))]
    files += [path for path in report.glob("*/*.tex") if path.stem != "report"]
    return {path.relative_to(report).as_posix(): path.read_text(encoding="utf-8") for path in files}


def test_the_published_tables_are_what_the_published_runs_give(tmp_path):
    shutil.copytree(ROOT / "results", tmp_path / "results", ignore=shutil.ignore_patterns("report"))
    api.report(figures=False, workspace=tmp_path / "results")
    rebuilt = tables(tmp_path / "results" / "report")
    assert any(name.endswith("table-3.md") for name in rebuilt)
    assert tables(ROOT / "results" / "report") == rebuilt


def test_the_examples_tables_are_what_its_runs_give(tmp_path):
    example = ROOT / "examples" / "nwpu-p2"
    shutil.copytree(example, tmp_path / "example", ignore=shutil.ignore_patterns("report"))
    with chdir(tmp_path / "example"):
        api.report(figures=False, workspace="rsrepro-work")
    rebuilt = tables(tmp_path / "example" / "rsrepro-work" / "report")
    assert "nwpu-p2/ablation-nwpu-gains.md" in rebuilt
    assert tables(example / "tables") == rebuilt


def test_requests_of_the_first_release_are_judged_by_todays_knowledge_of_the_paper():
    of_ffr = [each for each in list_experiments(Workspace.open(ROOT / "results")) if each.study.name == "ffr"]
    assert {each.study.published_runs for each in of_ffr} == {5}
