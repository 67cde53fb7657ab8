"""Time the commands that train nothing, on made-up results of both ablations on two datasets."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.reports.fabricate import fabricate, make_workspace

REPEATABLE = ("status", "runs", "report --no-figures", "clean")
ONCE = ("export --study ffr", "forget haf", "clean --runs --yes")


def best_seconds(*arguments: str, repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "rsrepro", *arguments], check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    print(f"--help: {best_seconds('--help'):.2f} s")
    for seeds in (5, 50):
        with tempfile.TemporaryDirectory() as folder:
            workspace = make_workspace(Path(folder, "made"), "dior", "nwpu")
            runs = sum(
                len(fabricate(workspace, paper, ablation=True, seeds=seeds).run_specs()) for paper in ("ffr", "haf")
            )
            # This process holds its workspace open, so `clean` would do nothing there.
            copy = shutil.copytree(workspace.root, Path(folder, "copy"))
            for command in (*REPEATABLE, *ONCE):
                seconds = best_seconds(*command.split(), f"--workspace={copy}", repeats=1 if command in ONCE else 3)
                print(f"{command}, {runs:,} runs: {seconds:.2f} s", flush=True)


if __name__ == "__main__":
    main()
