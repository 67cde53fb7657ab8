"""The notebook's own commands, with a folder for Drive, a few generated scenes and a tiny recipe."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from benchmarks.kills import SETTINGS
from rsrepro.datasets.synthetic import write_scenes
from rsrepro.workspace import Workspace
from tests.launch.processes import checkpoints, run, started, states, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Colab runs Linux")

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "colab.ipynb"


def test_the_notebook_runs_and_continues_after_a_disconnect(tmp_path, monkeypatch):
    cells = [
        "".join(cell["source"]) for cell in json.loads(NOTEBOOK.read_bytes())["cells"] if cell["cell_type"] == "code"
    ]
    _, settings, *others = cells
    monkeypatch.setattr(os, "environ", os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"})
    os.environ.pop("TRITON_INTERPRET", None)  # The kernels' tests set it, and a whole network would crawl in it.
    exec(settings.replace("/content/drive", str(tmp_path)), {})
    write_scenes(Path(os.environ["SOURCE"]), images=12)
    os.environ["DATASET"] = "toy"
    assert "--device cuda:0" in os.environ["OPTIONS"]  # A session without a GPU must not start runs on its CPU.
    os.environ["OPTIONS"] = os.environ["OPTIONS"].replace("cuda:0", "cpu")
    os.environ["OPTIONS"] += " --seeds=1 --model=yolov8n --checkpoint-every=0.1s"
    os.environ["OPTIONS"] += "".join(f" --set={setting}" for setting in SETTINGS.split())
    workspace = Workspace(Path(os.environ["RSREPRO_WORKSPACE"]))
    assert workspace.root.is_relative_to(tmp_path)

    install, doctor, split, train, status, report = (
        line[1:].replace("/content/", f"{tmp_path}/local/") for cell in others for line in cell.splitlines()
    )
    assert install.startswith("pip install")

    def shell(command):
        code, output = run(["bash", "-c", command], env=os.environ, cwd=tmp_path)
        assert code == 0, output
        return output

    findings = shell(doctor)
    assert all(
        words in findings
        for words in ("PyTorch", "delivers batches", "gradients agree", "images a second", "Nothing to fix")
    )
    assert not workspace.root.exists()
    shell(split)
    with started(["bash", "-c", f"exec {train}"], env=os.environ, cwd=tmp_path) as process:
        wait_until(lambda: checkpoints(workspace) or process.poll() is not None)
        os.killpg(process.pid, signal.SIGKILL)
    wait_until(lambda: states(workspace) != {"yolov8n": "running"})
    assert (states(workspace), len(checkpoints(workspace))) == ({"yolov8n": "pending"}, 1)

    shell(split)
    assert "starts again" not in shell(train)
    assert list(tmp_path.glob("local/cache/*.pixels")) and not list(workspace.root.rglob("*.pixels"))
    assert not list(workspace.runs.glob("*/checkpoint.*"))
    assert "1 done" in shell(status)
    shell(f"{report} --no-figures")
    assert (workspace.report / "index.html").exists()
