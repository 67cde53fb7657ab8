"""Serve tasks inside a worker process: `python -m rsrepro.launch.worker [MODULE TO IMPORT AT ONCE]`.

It takes tasks from standard input and answers on standard output. The end of its input means that the parent has
gone, even if by kill -9, and the worker goes with it.
"""

import atexit
import ctypes
import gc
import importlib
import logging
import os
import pickle
import platform
import queue
import signal
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any, BinaryIO, Literal

from rsrepro.errors import explain

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From malloc.h.

EventKind = Literal["report", "note", "returned", "refused", "raised", "died", "out of memory"]
"""`note` and `refused` carry text for the user, `raised` a traceback, and the last two the worker's exit code."""

STOP = "stop"
CLEANUP_SECONDS = 2.0


class Channel:
    """A task's connection to the parent. Every task takes it as its first argument."""

    def __init__(self, pipe: BinaryIO) -> None:
        self._pipe = pipe
        self.stopping = False

    def should_stop(self) -> bool:
        return self.stopping

    def report(self, *values: Any) -> None:
        self.answer("report", values)

    def answer(self, kind: EventKind, value: object) -> None:
        with suppress(OSError):  # The parent has gone, and `_listen` is ending this process.
            send(self._pipe, (kind, value))


class _NoteHandler(logging.Handler):
    """A handler that sends warnings to the parent. Printed from here, they would break its progress bars."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(logging.WARNING)
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.answer("note", record.getMessage())


def serve() -> None:
    """Run the parent's tasks one after another, until the parent has gone."""
    # Ctrl-C and Slurm's warning reach every process, and the parent decides what they mean.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    # The pipes move aside, so that whatever a user's block prints goes to standard error instead of into them.
    messages, channel = os.fdopen(os.dup(0), "rb"), Channel(os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    signal.signal(signal.SIGTERM, lambda *_: setattr(channel, "stopping", True))

    logging.getLogger("rsrepro").addHandler(_NoteHandler(channel))
    keep_freed_memory()
    tasks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(messages, channel, tasks), daemon=True).start()
    for module in sys.argv[1:]:
        with suppress(Exception):  # A task that needs the module meets the same error, and can report it.
            importlib.import_module(module)
    while True:
        task = tasks.get()
        try:
            function, arguments = pickle.loads(task)
            channel.answer("returned", function(channel, *arguments))
        except Exception as error:
            if (message := explain(error)) is not None:
                channel.answer("refused", message)
            else:
                channel.answer("raised", traceback.format_exc())
        _trim_heap()


def send(pipe: BinaryIO, message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel. Faulting them in again costs a tenth of a CPU's step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)


def free_memory() -> None:
    """Give back all the memory that is no longer in use, on the host and on the GPU."""
    import torch

    gc.collect()
    _trim_heap()
    torch.cuda.empty_cache()


def _trim_heap() -> None:
    """Give back what a finished task freed, or an idle worker would hold its peak while another needs it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _listen(messages: BinaryIO, channel: Channel, tasks: queue.SimpleQueue[bytes]) -> None:
    """Queue the parent's tasks and note its requests to stop. Exit when its pipe closes."""
    try:
        while True:
            message = pickle.load(messages)
            channel.stopping = message == STOP
            if message != STOP:
                tasks.put(message)  # Still pickled: unpacking may import for seconds, and this thread must keep watch.
    finally:
        _exit_now()


def _exit_now() -> None:
    """End now, whatever the main thread is doing. Libraries get a moment to remove temporary files and semaphores."""
    try:
        threading.Timer(CLEANUP_SECONDS, os._exit, [0]).start()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The task would complain as its loaders vanish.
        atexit._run_exitfuncs()
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve()
