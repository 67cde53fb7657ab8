import errno
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
from filelock import FileLock

from rsrepro.errors import UserError, explain
from rsrepro.files import write_atomically
from rsrepro.launch.launcher import Launcher
from rsrepro.records import Record
from rsrepro.runs.folder import Progress, RunFolder
from rsrepro.runs.requests import list_requests, request_files, save_request, standing_requests
from rsrepro.workspace import Workspace
from tests.cli.invoking import rsrepro
from tests.reports.fabricate import ask, diverge, finish, make_workspace


@pytest.fixture
def workspace(tmp_path):
    return make_workspace(tmp_path, "nwpu")


@pytest.fixture
def asked(workspace):
    return ask(workspace, "ffr", ablation=True, settings={"epochs": 2})


def test_a_runs_states(workspace, asked):
    spec, other = asked.run_specs()[:2]
    folder = RunFolder.of(workspace, spec.id)
    assert folder.state() == "pending"
    with folder.lock() as ours, folder.lock() as theirs:
        assert (ours, theirs, folder.state()) == (True, False, "running")
        folder.fail("Traceback (most recent call last):\n  File 'a.py'\n    b()\nValueError: c\nmore\n")
    assert (folder.state(), folder.failure().summary) == ("failed", "ValueError: c")
    folder.begin(spec)
    assert (folder.state(), folder.spec()) == ("pending", spec)
    assert finish(workspace, asked, spec).state() == "done"
    assert diverge(workspace, other).state() == "diverged"


def test_any_flipped_bit_or_cut_in_a_result_is_noticed(workspace, asked):
    folder = finish(workspace, asked, asked.run_specs()[0])
    path, draws = folder.record_path("result"), random.Random(0)
    intact = path.read_bytes().rstrip()
    for position in [*range(100), *draws.sample(range(len(intact)), 100), len(intact) - 1]:
        flipped = bytearray(intact)
        flipped[position] ^= 1 << draws.randrange(8)
        for content in (flipped, intact[:position]):
            path.write_bytes(content)
            assert (folder.state(), folder.result()) == ("damaged", None)
    path.write_bytes(intact + b"\r\n")  # As git checks it out on Windows.
    assert folder.state() == "done"


def test_another_runs_result_does_not_pass(workspace, asked):
    first, second = (finish(workspace, asked, spec) for spec in asked.run_specs()[:2])
    shutil.copy(first.record_path("result"), second.record_path("result"))
    assert second.state() == "damaged"


def test_an_intact_record_of_another_form_is_refused_rather_than_retrained(workspace, asked):
    class Newer(Record):
        status: str = "done"

    folder = finish(workspace, asked, asked.run_specs()[0])
    folder.write("result", Newer())
    assert folder.state() == "done"
    with pytest.raises(UserError, match="another version"):
        folder.result()


def test_a_glance_at_a_run_keeps_nobody_from_training_it(workspace, monkeypatch):
    monkeypatch.setattr("rsrepro.runs.folder.LOCK_TIMEOUT_SECONDS", 60)
    folder = RunFolder.of(workspace, "0" * 16)

    def glance():
        lock = FileLock(folder.path / "claim.lock", thread_local=False)
        lock.acquire()
        threading.Timer(0.1, lock.release).start()

    folder.path.mkdir(parents=True)
    glance()
    assert folder.state(timeout_seconds=60) == "pending"
    glance()
    with folder.lock() as ours:
        assert ours


def test_a_dead_processs_claim_lapses(workspace):
    folder = RunFolder.of(workspace, "0" * 16)
    script = "import pathlib, sys\nfrom rsrepro.files import try_lock\n"
    script += "with try_lock(pathlib.Path(sys.argv[1], 'claim.lock')): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    folder.path.mkdir(parents=True)
    with subprocess.Popen([sys.executable, "-c", script, folder.path], **pipes) as holder:
        holder.stdout.readline()
        assert folder.state() == "running"
        holder.kill()
    assert folder.state() == "pending"


def test_requests_come_back_as_saved_with_the_latest_last(workspace, asked):
    later = ask(workspace, "haf", ablation=True)
    assert list_requests(workspace) == [asked, later]
    save_request(workspace, asked)
    assert [request.id for request in list_requests(workspace)] == [later.id, asked.id]

    path = request_files(workspace)[0]
    path.write_bytes(path.read_bytes().replace(b'"seeds":[96', b'"seeds":[95'))
    with pytest.raises(UserError, match="is damaged"):
        list_requests(workspace)


def test_a_request_that_another_includes_is_not_shown_twice(workspace):
    options = [{"ablation": True, "seeds": 2}, {"ablation": True}, {"tables": [3]}, {"tables": [3], "seeds": 1}]
    requests = [ask(workspace, "ffr", **choice) for choice in [*options, {"tables": [4]}]]
    assert [request for request, _ in standing_requests(requests)] == [requests[2], requests[4]]


@pytest.mark.parametrize(("version", "message"), [("99\n", "format version 99.*Upgrade"), ("\0", "damaged")])
def test_a_newer_or_unreadable_workspace_is_refused(workspace, version, message):
    (workspace.root / "format-version").write_text(version)
    with pytest.raises(UserError, match=message):
        Workspace.open(workspace.root, create=True)


def test_status_never_shows_two_requests_alike(workspace, tmp_path):
    def titles():
        return rsrepro("status", "--workspace", workspace.root).output.splitlines()[::2]

    def ask_for(recipe, gain):
        (tmp_path / "block.py").write_text(f"class Gain:\n    value = {gain}\n")
        study = {"datasets": ["nwpu"], "recipe": recipe}
        study["modules"] = {"gain": {"slot": "pre_head", "file": "block.py", "class": "Gain"}}
        (tmp_path / "study.yaml").write_text(json.dumps(study))
        ask(workspace, tmp_path / "study.yaml", ablation=True)

    ask_for({"epochs": 1, "fraction": 0.3}, gain=1)
    assert "fraction=0.3" in titles()[0]
    ask_for({"epochs": 1}, gain=1)
    ask_for({"epochs": 2}, gain=1)
    assert [title.rpartition(" ")[2] for title in titles()[1:]] == ["(epochs=1)", "(epochs=2)"]
    ask_for({"epochs": 2}, gain=2)
    assert len(set(titles())) == 4 and "gain version" in titles()[3]


def test_status_shows_the_latest_map50(workspace, asked):
    folder = RunFolder.of(workspace, asked.run_specs()[0].id)
    with folder.lock():
        folder.write("progress", Progress(step=1, total_steps=4, map50=0.4567))
        assert "at 25%, latest mAP50 45.7" in rsrepro("status", "--workspace", workspace.root).output


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_named_and_can_still_be_read(workspace, asked, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    folder = RunFolder.of(workspace, asked.run_specs()[0].id)
    with folder.lock():
        pass
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    assert folder.state() == "pending"
    with pytest.raises(UserError, match="has no file locks"):
        Launcher(workspace).check(asked, asked.run_specs())


@pytest.mark.parametrize(("refusals", "kept"), [(2, "new"), (3, "old")])
def test_a_rename_that_a_reader_blocks_is_retried_briefly(tmp_path, monkeypatch, refusals, kept):
    def replace(*paths):
        if next(attempts) < refusals:
            raise PermissionError(errno.EACCES, "In use")
        os.rename(*paths)  # noqa: PTH104

    attempts, path = itertools.count(), tmp_path / "file"
    path.write_text("old")
    monkeypatch.setattr("rsrepro.files.RENAME_PAUSES_SECONDS", (0, 0))
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(PermissionError) if kept == "old" else nullcontext():
        write_atomically(path, "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == [kept]


def test_a_name_that_is_not_utf_8_is_stored_or_explained(workspace):
    name, folder = "飞机".encode("gbk").decode(errors="surrogateescape"), RunFolder.of(workspace, "0" * 16)
    folder.fail(f"{name} and 飞机")
    assert folder.failure().error == f"{name} and 飞机"
    write_atomically(folder.path / "page.html", name)
    assert (folder.path / "page.html").read_text(encoding="utf-8").startswith("\\udcb7")
    with pytest.raises(UnicodeEncodeError) as raised:
        "images/飞机.png".encode("ascii")
    assert "'images/飞机.png' cannot be encoded as ascii" in explain(raised.value)
