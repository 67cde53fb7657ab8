from types import SimpleNamespace

import pytest
import torch
from torch import nn

from rsrepro.models import inference


@pytest.fixture
def clock(monkeypatch):
    """An "image" is the milliseconds that its resizing and NMS take. Everything slows as `drift` grows."""
    clock = SimpleNamespace(seconds=0.0, slowness=1.0, drift=1.0, seen=set())

    def detect_images(detector, images, imgsz):
        (milliseconds,) = images
        detector(torch.zeros(1))
        # A first sight is slow, as a new input shape is.
        clock.seconds += milliseconds / 1000 * clock.slowness if (detector, milliseconds) in clock.seen else 9
        clock.seen.add((detector, milliseconds))
        clock.slowness *= clock.drift

    monkeypatch.setattr(inference, "detect_images", detect_images)
    monkeypatch.setattr(inference, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    return clock


def network(clock, milliseconds):
    class Network(nn.Linear):
        def forward(self, images):
            clock.seconds += milliseconds / 1000 * clock.slowness

    return Network(1, 1), 64


def test_speeds_are_the_median_image_after_a_warm_up_on_every_image(clock):
    speeds = inference.time_in_turns([network(clock, 5), network(clock, 25)], [5, 500, 15])
    assert speeds == [pytest.approx((50, 5)), pytest.approx((25, 25))]


def test_a_machine_that_slows_down_meets_equal_networks_alike(clock):
    clock.drift = 1.02
    first, second = inference.time_in_turns([network(clock, 5), network(clock, 5)], range(10, 20))
    assert clock.slowness > 2
    assert first.fps == pytest.approx(second.fps, rel=0.03)
