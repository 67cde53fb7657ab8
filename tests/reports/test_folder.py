from pathlib import Path

import pytest

from rsrepro.files import write_atomically
from rsrepro.reports import folder as module
from rsrepro.reports.folder import LIST_NAME, ReportFolder

EXPERIMENT = "ffr/nwpu_full-recipe_62ce025d"


def report(root, **files):
    folder = ReportFolder(root)
    folder.write({Path(f"{name}.txt"): text for name, text in files.items()})
    folder.remove_stale()
    return folder


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.name != LIST_NAME)
    return {path.relative_to(root).as_posix(): path.read_text() for path in files}


def test_whatever_is_in_the_way_stays(tmp_path):
    root = tmp_path / "report"
    for name in ("a.txt", "a.new.txt", "b.txt/inside", "../elsewhere"):
        write_atomically(root / name, "theirs")
    (root / "c.txt").symlink_to(tmp_path / "elsewhere")
    theirs = contents(root)
    for text in ("first", "second"):
        assert len(report(root, a=text, b=text, c=text).diverted) == 3
        assert contents(root) == theirs | dict.fromkeys(["a.new2.txt", "b.new.txt", "c.new.txt"], text)
    report(root)
    assert contents(root) == theirs


@pytest.mark.parametrize("writes", [0, 1])
def test_a_kill_makes_none_of_our_files_foreign(tmp_path, monkeypatch, writes):
    report(tmp_path, a="1", b="1")
    allowed = iter(range(writes))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(module, "write_atomically", lambda *args: (next(allowed), write_atomically(*args)))
        report(tmp_path, a="2", b="2", c="2")
    with (tmp_path / LIST_NAME).open("a") as file:
        file.write("\n0123 half a li")
    for text in ("3", "4"):
        assert not report(tmp_path, a=text).diverted
        assert contents(tmp_path) == {"a.txt": text}


def test_a_format_1_report_is_moved_aside_whole_and_the_users_other_files_stay(tmp_path):
    names = ["index.html", "report.tex", *(f"{EXPERIMENT}/{name}" for name in ("recipe.tex", "figures/a.png", "mine"))]
    old = {name: f"old {name}" for name in names}
    theirs = {"report.pdf": "compiled", "ffr/draft_20260101/table-3.tex": "a draft"}
    for name, text in (old | theirs).items():
        write_atomically(tmp_path / name, text)
    backup = report(tmp_path, a="new").backup
    (tmp_path / LIST_NAME).unlink()
    assert report(tmp_path, a="new").backup is None
    assert contents(tmp_path) == theirs | {"a.txt": "new"} | {f"{backup.name}/{name}": old[name] for name in old}


def test_two_reports_at_once_know_each_others_files(tmp_path):
    first = report(tmp_path, a="1")
    report(tmp_path, a="2")
    first.write({Path("a.txt"): "3"})
    assert contents(tmp_path) == {"a.txt": "3"}
