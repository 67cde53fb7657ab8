"""Start, watch and stop worker processes. They are reused, since importing torch costs seconds.

They are plain subprocesses rather than multiprocessing's, which would import the user's script again.
"""

import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, Self, cast

from rsrepro.errors import UserError
from rsrepro.launch.worker import CLEANUP_SECONDS, STOP, EventKind, send

POLL_SECONDS = 0.2
KILLED = -9
_KERNEL_COUNTERS = Path("/proc/vmstat")

# Libraries size their thread pools when they are imported. Training raises torch's count itself.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Stopped(Exception):
    """The time limit or a signal has ended the work."""


class WorkerError(Exception):
    """A task raised something other than a UserError, or its process died."""


class WorkerDied(WorkerError, UserError):
    """A worker's process was killed or crashed. There is no traceback to show, so the user gets the message."""


class Stop:
    """A request to stop, which comes from a signal or from the time limit."""

    def __init__(self, time_limit_seconds: float | None = None) -> None:
        self.signals: list[int] = []  # As they came.
        self._interrupted_at = math.inf
        self._deadline = math.inf if time_limit_seconds is None else time.monotonic() + time_limit_seconds

    @property
    def signal(self) -> int | None:
        return self.signals[0] if self.signals else None

    @property
    def is_due(self) -> bool:
        return self.signal is not None or time.monotonic() >= self._deadline

    def check(self) -> None:
        if self.is_due:
            raise Stopped

    @contextmanager
    def on_signals(self, *more: int) -> Iterator[None]:
        """Take SIGINT, SIGTERM and `more` as requests to stop. A second Ctrl-C gives up waiting for checkpoints."""
        in_main_thread = threading.current_thread() is threading.main_thread()  # No other may handle signals.
        numbers = (signal.SIGINT, signal.SIGTERM, *more) if in_main_thread else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _handle(self, number: int, _frame: object) -> None:
        # `timeout` and `uv run` deliver one interrupt twice, to the process and to its group.
        if number == signal.SIGINT and time.monotonic() - self._interrupted_at > 1:
            raise KeyboardInterrupt
        self._interrupted_at = min(self._interrupted_at, time.monotonic())
        self.signals.append(number)


@dataclass(frozen=True)
class Event:
    """A message from a worker, or the news that it has died."""

    worker: "Worker"
    kind: EventKind
    value: Any

    def fault(self) -> str:
        """Describe an error or a death for the user."""
        if self.kind == "out of memory":
            return "The system ran out of memory, and killed the worker process."
        if self.kind == "died" and self.value == KILLED:
            return "The worker process was killed from outside, with signal 9."
        if self.kind == "died":
            return f"The worker process died with exit code {self.value}."
        return self.value


class Worker:
    """One worker process. A thread relays its messages to the pool's queue of events."""

    def __init__(self, events: queue.SimpleQueue[Event], *preload: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rsrepro.launch.worker", *preload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._stdin, self._stdout = cast(BinaryIO, self._process.stdin), cast(BinaryIO, self._process.stdout)
        threading.Thread(target=self._relay, args=(events,), daemon=True).start()

    def start(self, task: Callable[..., Any], *arguments: object) -> None:
        self._send(pickle.dumps((task, arguments)))

    def stop(self) -> None:
        """Ask the task to save its work and return."""
        self._send(STOP)

    def end(self) -> None:
        """Close the worker's input, which makes it exit, and kill it if it does not."""
        with suppress(OSError):
            self._stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2 * CLEANUP_SECONDS)
        self._process.kill()
        self._process.wait()

    def _send(self, message: object) -> None:
        with suppress(OSError):  # A dead worker's event is on its way.
            send(self._stdin, message)

    def _relay(self, events: queue.SimpleQueue[Event]) -> None:
        with self._stdout, suppress(EOFError, pickle.UnpicklingError):
            while True:
                events.put(Event(self, *pickle.load(self._stdout)))
        events.put(Event(self, "died", self._process.wait()))


class WorkerPool:
    """Workers that start when they are needed. `on_note` receives each different warning of theirs once."""

    def __init__(self, on_note: Callable[[str], None] = print) -> None:
        self._on_note = cache(on_note)
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._explained_kills = _oom_kills()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in (*self._idle, *self._busy):
            self.dismiss(worker)

    def prepare(self, count: int, module: str) -> None:
        """Start workers until there are `count`. The new ones import a module while the parent does something else."""
        while len(self._idle) + len(self._busy) < count:
            self._idle.insert(0, Worker(self._events, module))

    def start(self, task: Callable[..., Any], *arguments: object) -> Worker:
        """Give a task to an idle worker, or to a new one, and return that worker."""
        worker = self._idle.pop() if self._idle else Worker(self._events)
        self._busy.add(worker)
        worker.start(task, *arguments)
        return worker

    def dismiss(self, worker: Worker) -> None:
        worker.end()
        self._busy.discard(worker)
        self._idle = [other for other in self._idle if other is not worker]

    def keep(self, count: int) -> None:
        """End all but `count` of the idle workers, to free their memory."""
        for worker in self._idle[: max(len(self._idle) - count, 0)]:
            self.dismiss(worker)

    def next_event(self) -> Event | None:
        """Return a busy worker's next event, or None after a short wait."""
        try:
            event = self._events.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return None
        if event.kind == "note":
            self._on_note(event.value)
            return None
        was_busy = event.worker in self._busy
        if event.kind == "died":
            self.dismiss(event.worker)
            # A user and the kernel kill with the same signal, but the kernel counts its kills.
            if event.value == KILLED and _oom_kills() > self._explained_kills:
                self._explained_kills += 1
                event = replace(event, kind="out of memory")
        elif was_busy and event.kind != "report":
            self._busy.remove(event.worker)
            self._idle.append(event.worker)
        return event if was_busy else None

    def call(
        self, task: Callable[..., Any], *arguments: object, stop: Stop, on_report: Callable[..., None] | None = None
    ) -> Any:
        """Run a task and return its value. No other task may be running, and a stop ends it without saving.

        Raises:
            Stopped: `stop` became due.
            UserError: The task raised one.
            WorkerError: The task raised anything else, or its process died.
        """
        worker = self.start(task, *arguments)
        while True:
            event = self.next_event()
            if stop.is_due:
                self.dismiss(worker)
                raise Stopped
            if event is None:
                continue
            if event.kind == "returned":
                return event.value
            if event.kind == "refused":
                raise UserError(event.value)
            if event.kind != "report":
                self.dismiss(worker)  # An error can leave CUDA unusable for the rest of the process.
                raise WorkerError(event.value) if event.kind == "raised" else WorkerDied(event.fault())
            if on_report:
                on_report(*event.value)


def _oom_kills() -> int:
    """Count the processes that Linux has killed for lack of memory since it started. Other systems give 0."""
    lines = _KERNEL_COUNTERS.read_text(encoding="utf-8").splitlines() if _KERNEL_COUNTERS.exists() else []
    counters = dict(line.split() for line in lines)
    return int(counters.get("oom_kill", 0))
