"""Keep a fork's code off the network and the user's files, and undo the settings that it changes as it loads.

Every release of Ultralytics goes online, writes settings or patches libraries, and old ones ignore the variables that
turn this off. This module stops that. It is no defence against hostile code, which is why `rsrepro trust` exists.
"""

import io
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from rsrepro.models import reads
from rsrepro.models.isolation import SETTINGS

PREFIX = "rsrepro_fork_"  # Begins the name of every copy's modules.

_NETWORK = {"socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
_PROGRAMS = {"subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn"}
_FILES = {"open", "os.mkdir", "os.remove", "os.rename", "os.rmdir"}
_STANDARD, _WATCHERS = sys.stdlib_module_names, (__name__, reads.__name__)
_WATCHED = _NETWORK | _PROGRAMS | _FILES

# Ultralytics replaces these, and no network needs that. Any other patch is left for PatchGuard to refuse.
_REPLACED: list[tuple[Any, str]] = [(torch, "save"), (torch, "load"), (Image, "open"), (sys, "excepthook")]
_REPLACED += [(cv2, "imread"), (cv2, "imwrite"), (cv2, "imshow"), (Path, "home")]
_THREADS: list[tuple[Any, Any]] = [
    (cv2.getNumThreads, cv2.setNumThreads),
    (torch.get_num_threads, torch.set_num_threads),
]


@cache
def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Make the one folder in which forks may write, and start to refuse all else. It lasts as long as the process."""
    folder = tempfile.TemporaryDirectory(prefix="rsrepro-fork-", ignore_cleanup_errors=True)

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _WATCHED or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        callers = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())]
        callers = [name for name in callers if name not in _WATCHERS and name.partition(".")[0] not in _STANDARD]
        if event in _NETWORK:
            if any(name.startswith(PREFIX) for name in callers):
                raise PermissionError("a fork may not use the network, so nothing is downloaded")
        elif callers and callers[0].startswith(PREFIX):  # A library that it calls may compile, and keep a cache.
            if event in _PROGRAMS:
                raise PermissionError("a fork may not start other programs")
            if isinstance(path := arguments[0], int) or path == os.devnull:
                return
            if not Path(os.fsdecode(path)).resolve().is_relative_to(Path(folder.name).resolve()):
                raise PermissionError(f"a fork may not write to {path}")

    sys.addaudithook(refuse)
    return folder


@contextmanager
def contained() -> Iterator[None]:
    """Give a fork a home folder of its own, hide what it prints, and then restore the process's settings."""
    home, real_home = Path(tempfile.mkdtemp(dir=scratch_folder().name)), Path.home
    (home / ".config").mkdir()
    logger = logging.getLogger("ultralytics")
    with ExitStack() as undo:
        for owner, name in _REPLACED:
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
        for read, write in [*SETTINGS.values(), *_THREADS]:
            undo.callback(_restore, read, write, read())
        undo.callback(_remove_sizes)
        undo.enter_context(reads.restored_environment())
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.callback(setattr, logger, "handlers", list(logger.handlers))
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        undo.enter_context(np.printoptions())
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(redirect_stdout(io.StringIO()))
        os.environ["YOLO_CONFIG_DIR"] = str(home)

        def home_of_caller() -> Path:
            return home if sys._getframe(1).f_globals["__name__"].startswith(PREFIX) else real_home()

        Path.home = staticmethod(home_of_caller)  # type: ignore[method-assign,assignment]
        yield


def _restore(read: Any, write: Any, value: object) -> None:
    if read() != value:
        write(value)


def _remove_sizes() -> None:
    """Remove the parameter count `np` that old parsers leave on torch's classes. It would look like a patch."""
    for kind in vars(torch.nn).values():
        if isinstance(kind, type) and "np" in vars(kind):
            delattr(kind, "np")
