import errno
import subprocess
import sys

import pytest

from rsrepro import api
from rsrepro.cli.common import parse_duration
from tests.cli.invoking import rsrepro
from tests.reports.fabricate import fabricate, make_workspace

HEAVY = {"torch", "ultralytics", "numpy", "scipy", "matplotlib", "sklearn", "submitit"}


@pytest.mark.parametrize("word", ["--help", "status"])
def test_help_and_status_import_nothing_heavy(tmp_path, monkeypatch, word):
    fabricate(make_workspace(tmp_path, "nwpu"), "ffr", ablation=True, seeds=1, settings={"epochs": 1})
    monkeypatch.setenv("RSREPRO_WORKSPACE", str(tmp_path))
    command = [sys.executable, "-X", "importtime", "-m", "rsrepro", word]
    ended = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert ("8 done" if word == "status" else "ablate") in ended.stdout
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & HEAVY


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--set=epoch=3", "epochs"),
        ("--time-limit=50", "with its unit"),
        ("--time-limit=1:30", "with its unit"),
        ("--time-limit=-5m", "with its unit"),
        ("--device=gpu", "--device takes"),
        ("--jobs=0", "--jobs"),
        ("--cache-gb=-1", "from 0 up"),
        ("--cache-gb=nan", "from 0 up"),
        ("--dataset=[red]", "'[red]'"),
        ("--slurm-mem=8G", "need --slurm"),
        ("--slurm=main --slurm-time=1m", "5m or more"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing(tmp_path, options, message):
    code, output = rsrepro("ablate", "--paper=ffr", *options.split(), "--workspace", tmp_path / "work")
    assert (code, message in output, "Traceback" in output) == (2, True, False), output
    assert not (tmp_path / "work").exists()


def test_slurm_chooses_the_devices_on_the_command_line_and_in_python(tmp_path):
    workspace = make_workspace(tmp_path, "nwpu").root
    command = ["ablate", "--paper=ffr", "--slurm=main", "--dry-run", "--workspace", workspace]
    code, output = rsrepro(*command, "--device=0")
    assert (code, "--slurm-gpus" in output) == (2, True)
    assert "amp=True" in rsrepro(*command).output
    assert "amp=False" in rsrepro(*command, "--device=cpu").output

    observer, started = api.Observer(), []
    observer.on_start = lambda request, _: started.append(request.recipe.amp)
    request, options = api.plan("ffr", workspace=workspace), api.LaunchOptions(devices=["cpu"])
    api.submit(request, api.SlurmOptions("main"), options=options, observer=observer, dry_run=True, workspace=workspace)
    assert started == [False]


def test_python_refuses_the_counts_that_the_command_line_refuses():
    with pytest.raises(api.UserError, match="--threads takes a number from 1 up"):
        api.LaunchOptions(threads=0)


def test_a_full_disk_is_explained_and_our_own_fault_is_not_hidden(tmp_path, monkeypatch):
    def failing(number):
        def fail(*_):
            raise OSError(number, "It failed")

        return fail

    monkeypatch.setattr("os.fsync", failing(errno.ENOSPC))
    code, output = rsrepro("demo", "--workspace", tmp_path)
    assert (code, "no room left" in output) == (2, True)
    monkeypatch.setattr("os.fsync", failing(errno.EBADF))
    with pytest.raises(OSError, match="It failed"):
        rsrepro("demo", "--workspace", tmp_path)


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("50 min", 3000), ("1h30m", 5400), ("1.5D", 129_600)])
def test_durations(text, seconds):
    assert parse_duration(text, "--time-limit") == seconds
