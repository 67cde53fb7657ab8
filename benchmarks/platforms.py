"""Run a job from split to report on Linux, with the limits of Windows or of macOS patched into every process.

    python -m benchmarks.platforms windows

It finds what our own code assumes. It cannot find what those systems' builds of the libraries do.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rsrepro.datasets.synthetic import write_scenes

BOTH = """
import os, platform, sys, types, psutil
from importlib.machinery import SourceFileLoader

sys.modules["triton"] = None
del psutil.Process.cpu_affinity
platform.libc_ver = lambda: ("", "")


class Sys(types.ModuleType):
    platform = PLATFORM

    def __getattr__(self, name):
        return getattr(sys, name)

    def __setattr__(self, name, value):
        setattr(sys, name, value)


def exec_module(loader, module, execute=SourceFileLoader.exec_module):
    # Only our modules see the other name, since the libraries would go looking for that system's own files.
    if not module.__name__.startswith("rsrepro"):
        return execute(loader, module)
    import builtins

    def importing(name, *rest):
        return Sys("sys") if name == "sys" else __import__(name, *rest)

    module.__builtins__ = vars(builtins) | {"__import__": importing}
    return execute(loader, module)


SourceFileLoader.exec_module = exec_module
"""
WINDOWS = """
import multiprocessing

multiprocessing.get_all_start_methods = lambda: ["spawn"]


def refuse(event, arguments):
    if event == "os.symlink":
        raise PermissionError(1314, "A required privilege is not held by the client")
    if event == "open" and isinstance(arguments[0], (str, os.PathLike)) and arguments[2] & os.O_CREAT:
        if set(os.path.basename(arguments[0])) & set('<>:"|?*'):
            raise OSError(22, "Invalid argument", arguments[0])
    if event in ("os.rename", "os.remove") and isinstance(arguments[0], (str, os.PathLike)):
        paths = {os.path.abspath(path) for path in arguments[:-2 if event == "os.rename" else -1]}
        if any(path.startswith(os.path.join(os.environ["JOB_FOLDER"], "rsrepro-work")) for path in paths):
            process = psutil.Process()
            if paths & {each.path for each in (*process.open_files(), *process.memory_maps())}:
                raise PermissionError(13, "The file is being used by a process", arguments[0])


sys.addaudithook(refuse)
"""
JOB = (
    "doctor",
    "split toy --source toy",
    "compare yolov8n yolov8n+se --dataset toy --seeds 1 --set epochs=2 --set imgsz=64 --set batch=4 --jobs 1 "
    "--workers 1 --checkpoint-every 0.1s",
    "status",
    "report",
    "predict yolov8n toy/JPEGImages --seed 96",
    "merge rsrepro-work --workspace merged",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=["windows", "macos"])
    is_windows = parser.parse_args().system == "windows"
    with tempfile.TemporaryDirectory() as folder:
        patches = f"PLATFORM = {'win32' if is_windows else 'darwin'!r}\n{BOTH}{WINDOWS * is_windows}"
        Path(folder, "sitecustomize.py").write_text(patches, encoding="utf-8")
        write_scenes(Path(folder, "toy"), images=12)
        paths = os.pathsep.join([folder, str(Path(__file__).parents[1])])
        environment = os.environ | {"PYTHONPATH": paths, "JOB_FOLDER": folder}
        if is_windows:  # Neither files nor a redirected output are UTF-8 by default there.
            environment |= {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": "cp1252"}
        for command in JOB:
            print(f"$ rsrepro {command}", flush=True)
            subprocess.run([sys.executable, "-m", "rsrepro", *command.split()], cwd=folder, env=environment, check=True)


if __name__ == "__main__":
    main()
