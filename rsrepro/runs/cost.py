"""Define the record of a run's size and speed, and choose the speeds that one table may show.

Speeds can be compared only if their rows were timed in turns, which is called a sitting. A run keeps the timing of each
sitting that its row was in, so a baseline that two studies share has the right speed in both.
"""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from rsrepro.records import Record


class Size(NamedTuple):
    params: int  # Fused.
    params_unfused: int
    gflops: float


class LayerCost(Record):
    """A numbered layer of the fused network, at 640 px."""

    number: str  # The model YAML's. The layers that were added after layer 9 are 9a, 9b and so on.
    name: str  # Its class.
    inputs: tuple[str, ...]  # The numbers of the layers that it reads, or "image".
    shapes: tuple[tuple[int, ...], ...]  # The channels, height and width of each output. The head has none.
    params: int
    gflops: float


class Timing(Record):
    """A row's speed in one sitting, at batch 1 and its own image size."""

    sitting: str  # When it began, so later ones sort later. Empty for what was timed before sittings were stored.
    setup: str  # The device, the precision and, on a GPU, the host's CPU.
    fps: float  # From a decoded image to its boxes on the host.
    network_ms: float | None  # All of the network, without resizing and the last NMS.
    was_busy: bool = False  # Other work disturbed some row of the sitting.


class Cost(Record):
    """A model's size, for the run's own classes at 640 px, and its speed."""

    params: int
    params_unfused: int
    gflops: float
    size_mb: float | None = None
    layers: tuple[LayerCost, ...] = ()
    unmerged: tuple[str, ...] = ()  # The classes whose own merging for deployment failed or changed their output.
    timings: tuple[Timing, ...] = ()

    # Its latest speed on a quiet machine. A table must ask `table_speeds` instead.
    fps: float | None
    device: str
    network_ms: float | None = None
    precision: str | None = None  # Such as FP32.
    cpu: str | None = None  # The host's, which bounds the FPS on a GPU.

    @property
    def all_timings(self) -> tuple[Timing, ...]:
        """Return its timings. An older record gives one, whose `network_ms` is dropped: it left out second stages."""
        if self.timings or self.fps is None:
            return self.timings
        setup = describe_setup(self.device, self.precision, self.cpu)
        return (Timing(sitting="", setup=setup, fps=self.fps, network_ms=None),)


class TableSpeeds(NamedTuple):
    timings: list[Timing | None]  # One for each row, all of one sitting.
    setup: str | None
    problem: str = ""  # Why a measured row has none, as a clause. The training command then times the rows again.


def table_speeds(rows: Sequence[Sequence[Cost]]) -> TableSpeeds:
    """Choose the quiet sitting that holds the most rows, and the latest among those. A row is its runs' costs."""
    sittings: dict[tuple[str, str], dict[int, list[Timing]]] = {}
    for number, costs in enumerate(rows):
        for timing in (timing for cost in costs for timing in cost.all_timings):
            sittings.setdefault((timing.sitting, timing.setup), {}).setdefault(number, []).append(timing)
    quiet = [key for key, timed in sittings.items() if not any(own[0].was_busy for own in timed.values())]
    chosen = max(quiet, key=lambda key: (len(sittings[key]), key), default=None)
    timed = sittings[chosen] if chosen else {}
    if any(len(others) > len(timed) for others in sittings.values()):
        return TableSpeeds([None] * len(rows), None, "the machine was too busy when the rows were timed")
    timings = [_of_seeds(timed[number]) if number in timed else None for number in range(len(rows))]
    problem = "not all rows were timed together" if len(timed) < sum(map(bool, rows)) else ""
    return TableSpeeds(timings, chosen[1] if chosen else None, problem)


def describe_setup(device: str, precision: str | None, cpu: str | None) -> str:
    """Name what a speed depends on. The host bounds FPS on a fast GPU, so its CPU is part of that."""
    details = [precision, f"host {cpu}" if cpu and not device.startswith(cpu) else None]
    return f"{device} ({', '.join(filter(None, details))})" if any(details) else device


def _of_seeds(timings: Sequence[Timing]) -> Timing:
    """Join the timings of a row's runs. They differ only in older records, which timed each seed."""
    return timings[0].model_copy(update={"fps": median(timing.fps for timing in timings)})
