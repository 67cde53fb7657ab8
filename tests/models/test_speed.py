from types import SimpleNamespace

import pytest
import torch
from torch import nn

from rsrepro.models import speed
from tests.models.networks import build


@pytest.fixture
def clock(monkeypatch):
    """An "image" is the milliseconds that its resizing and NMS take. Everything slows as `drift` grows."""
    clock = SimpleNamespace(seconds=0.0, slowness=1.0, drift=1.0, core_share=1.0, seen=set())

    def detect_images(detector, images, imgsz):
        (milliseconds,) = images
        detector(torch.zeros(1))
        # A first sight is slow, as a new input shape is.
        clock.seconds += milliseconds / 1000 * clock.slowness if (detector, milliseconds) in clock.seen else 9
        clock.seen.add((detector, milliseconds))
        clock.slowness *= clock.drift

    monkeypatch.setattr(speed, "detect_images", detect_images)
    clocks = {"perf_counter": lambda: clock.seconds, "thread_time": lambda: clock.seconds * clock.core_share}
    monkeypatch.setattr(speed, "time", SimpleNamespace(**clocks))
    return clock


def network(clock, milliseconds):
    class Network(nn.Linear):
        def forward(self, images):
            clock.seconds += milliseconds / 1000 * clock.slowness

        run_network = forward

    return Network(1, 1), 64


def test_speeds_are_the_median_image_after_a_warm_up_on_every_image(clock):
    speeds, was_busy = speed.time_in_turns([network(clock, 5), network(clock, 25)], [5, 500, 15])
    assert speeds == [pytest.approx((50, 5)), pytest.approx((25, 25))]
    assert not was_busy


def test_a_machine_that_slows_down_meets_equal_networks_alike(clock):
    clock.drift = 1.02
    (first, second), was_busy = speed.time_in_turns([network(clock, 5), network(clock, 5)], range(10, 20))
    assert clock.slowness > 2
    assert first.fps == pytest.approx(second.fps, rel=0.03)
    assert was_busy


def test_a_core_that_is_shared_all_the_time_counts_as_busy(clock):
    clock.core_share = 0.5
    assert speed.time_in_turns([network(clock, 5)], [5]).was_busy


@pytest.mark.parametrize(
    ("name", "last"), [("yolov8n-rtdetr", "head.decoder"), ("faster-rcnn-r18", "roi_heads.box_head")]
)
def test_the_network_includes_a_decoder_and_a_second_stage(name, last):
    detector, calls = build(name, imgsz=128).eval(), []
    detector.get_submodule(last).register_forward_hook(lambda *_: calls.append(1))
    speed._network_seconds(detector, torch.rand(1, 3, 128, 128), 0)
    assert calls == [1]
