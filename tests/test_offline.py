"""The real commands, with a watcher in every one of their processes."""

import os
import subprocess
import sys

import pytest

from rsrepro.datasets.images import inspect_image
from rsrepro.datasets.synthetic import write_scenes
from rsrepro.errors import UserError

WATCHER = """
import os, sys

def note(line):
    with open(os.environ["WATCHER_LOG"], "a") as log:
        print(line, file=log)

def watch(event, arguments):
    if event == "import" and arguments[0] == "ultralytics":
        note("ultralytics was imported")
    reaches_out = event in ("socket.getaddrinfo", "socket.gethostbyname", "urllib.Request")
    connects = event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
    installs = event == "subprocess.Popen" and "pip" in str(arguments[1]).replace("'", " ").split()
    if reaches_out or connects or installs:
        note(f"{event} {arguments}")
        raise OSError("refused by the test")

sys.addaudithook(watch)
"""


def test_nothing_reaches_out_installs_or_touches_the_users_settings(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    settings = tmp_path / "config" / "Ultralytics" / "settings.json"
    settings.parent.mkdir(parents=True)
    settings.write_text('{"outdated": "so Ultralytics would rewrite it"}')
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path),
        "WATCHER_LOG": str(tmp_path / "log"),
        "YOLO_CONFIG_DIR": str(tmp_path / "config"),
        "YOLO_OFFLINE": "false",
        "YOLO_AUTOINSTALL": "true",
        "RSREPRO_WORKSPACE": str(tmp_path / "work"),
    }
    write_scenes(tmp_path / "scenes", 10)
    ablate = "ablate --paper=ffr --dataset=scenes --model=yolov8n --seeds=1 --set=epochs=1 --set=imgsz=64 --device=cpu"
    for command in ("split scenes --source=scenes", ablate, "report --no-figures"):
        subprocess.run([sys.executable, "-m", "rsrepro", *command.split()], cwd=tmp_path, env=environment, check=True)
    assert set((tmp_path / "log").read_text().splitlines()) == {"ultralytics was imported"}
    assert list(settings.parent.iterdir()) == [settings]
    assert "outdated" in settings.read_text()


def test_after_loading_ultralytics_a_file_that_is_no_image_is_still_called_so(tmp_path):
    import rsrepro.models._ultralytics  # noqa: F401

    (tmp_path / "notes.jpg").write_text("Some notes.")
    with pytest.raises(UserError, match="is not a JPEG"):
        inspect_image(tmp_path / "notes.jpg")
