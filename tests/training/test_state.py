"""Users' code that keeps state in every way that real projects do."""

import logging
import re

import pytest
import torch

from rsrepro.models.build import build_detector
from rsrepro.training import cohort, run, state
from rsrepro.training.batches import BatchIndex
from rsrepro.training.checkpoint import load_trained
from rsrepro.training.ema import Ema
from rsrepro.training.fast_path import training_obstacle
from tests.training.helpers import CPU, TinyTraining, batches_of, tiny_model, tiny_recipe


def block(forward, init="pass", before="", on_class="pass"):
    return f"""
{before}
class Mine(nn.Module):
    {on_class}
    def __init__(self, channels):
        super().__init__()
        self.w = nn.Parameter(torch.ones(channels, 1, 1))
        {init}

    def forward(self, x):
        {forward}
        return x * self.w
"""


MEAN = "self.mean = 0.9 * self.mean + 0.1 * x.detach().abs().mean(); x = x - self.mean"
WISE_IOU = """
class Scale:
    mean = 1.0

    def __init__(self, errors):
        Scale.mean = 0.9 * Scale.mean + 0.1 * errors.detach().mean().item()
        self.gain = (errors.detach() / self.mean).sqrt()

def Mine(predicted, true):
    errors = (predicted - true).abs().mean(1) / 16
    return Scale(errors).gain * errors
"""
LOSS_WITH_BUFFER = """
class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(()))

    def forward(self, predicted, true):
        errors = (predicted - true).abs().mean(1) / 16
        self.mean.lerp_(errors.detach().mean(), 0.1)
        return errors / self.mean.clone()
"""

# Each kind has its source, and why it cannot take the fast path. Most change their state in validation too.
KINDS = {
    "a branch": (block("x = x * 2 if x.mean().item() > 0.2 else x"), r"reads a tensor's values.*mine.py, line \d+"),
    "a list": (block("x = x * x.detach().flatten()[:2].tolist()[0]"), "reads a tensor's values"),
    "a shape": (block("x = x + x[x >= x.mean()].mean()"), "shape depends on values"),
    "a literal": (block("x = x * torch.tensor([0.5])"), "between Python and the device"),
    "Python's draw": (
        block("x = x * (self.gain + self.training * random.random())", "self.gain = 0.5 + random.random()"),
        "Python's generator",
    ),
    "NumPy's draw": (
        block("x = x * (1 + self.training * np.random.rand()) * self.k", "self.k = torch.tensor(np.random.rand() + 1)"),
        "NumPy's generator",
    ),
    "a passing generator": (block("x = x * (1 + np.random.default_rng().random() // 1)"), "NumPy's generator"),
    "dropout": (block("x = nn.functional.dropout(x, 0.1, self.training)"), "torch's generator"),
    "its own generator": (block("x = x * (1 + self.rng.random())", "self.rng = np.random.default_rng(0)"), "rng"),
    "a counter": (block("self.steps += 1; x = x * min(self.steps / 9, 2)", "self.steps = 0"), "changes steps"),
    "a queue": (
        block(
            "self.q.append(len(self.q) + sum(self.q) / 9); x = x + self.q[0]", "self.q = collections.deque(maxlen=3)"
        ),
        "changes q",
    ),
    "on the class": (
        block("Mine.mean = 0.9 * Mine.mean + 0.1 * x.detach().mean(); x = x - Mine.mean", on_class="mean = 0.0"),
        r"Mine\.mean, which is kept on the class",
    ),
    "a global": (block("global steps; steps += 1; x = x * (1 + steps / 9)", before="steps = 0"), "changes steps"),
    "a rebound buffer": (block(MEAN, 'self.register_buffer("mean", torch.zeros(()))'), r"rebinds the tensor .*\.mean"),
    "an unsaved buffer": (block(MEAN, 'self.register_buffer("mean", torch.ones(()), False)'), "rebinds the tensor"),
    "a lazy buffer": (
        block(
            "self.mean = x.detach().mean() if self.mean is None else self.mean; " + MEAN,
            'self.register_buffer("mean", None)',
        ),
        "rebinds the tensor",
    ),
    "rebound data": (block("self.w.data = self.w.data * 0.97"), r"rebinds the tensor .*\.w"),
    "a plain tensor": (block(MEAN, "self.mean = torch.zeros(())"), "changes mean"),
    "an opt-out": (block("pass", on_class="graphable = False"), "Mine sets graphable = False"),
    "Wise-IoU's loss": (WISE_IOU, "box loss of one box depends"),
    "a loss with a buffer": (LOSS_WITH_BUFFER, "box loss of one box depends"),
}


def model_of(kind, folder):
    return tiny_model(folder, KINDS[kind][0], "box_loss" if "loss" in kind else "insert_after")


@pytest.fixture(scope="module")
def trained(scenes, tmp_path_factory):
    """All kinds as one cohort, and again in another order with stops. The best epoch is the second of three."""
    folder = tmp_path_factory.mktemp("kinds")
    whole, broken = TinyTraining(scenes, folder / "whole"), TinyTraining(scenes, folder / "broken")
    specs = {kind: whole.spec(model_of(kind, folder), batch=2) for kind in KINDS}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "best_epoch", lambda history: min(len(history), 2))
        assert set(whole.train(*specs.values())) == {"final"}, whole.errors
        for batches in (8, 13, None):  # Within a validation, and then within an accumulation after the best epoch.
            broken.train(*reversed(specs.values()), batches=batches)
    return whole, broken, specs


@pytest.mark.parametrize("kind", KINDS)
def test_it_resumes_exactly_whatever_trains_beside_it(trained, kind):
    whole, broken, specs = trained
    assert whole.result(specs[kind])["status"] == "done"
    assert broken.result(specs[kind]) == whole.result(specs[kind])


@pytest.mark.parametrize("kind", KINDS)
def test_the_stored_weights_give_the_stored_detections(trained, kind):
    _, broken, specs = trained
    assert broken.detects_as_stored(specs[kind], "paper")
    assert broken.detects_as_stored(specs[kind], "strict")


def test_validation_disturbs_nothing(trained, scenes, tmp_path):
    whole, _, specs = trained
    seldom = TinyTraining(scenes, tmp_path)
    kinds = ["on the class", "a global", "a rebound buffer", "rebound data", "Wise-IoU's loss", "a loss with a buffer"]
    changed = {kind: seldom.spec(specs[kind].model, batch=2, val_period=3) for kind in kinds}
    seldom.train(*changed.values())
    for kind, spec in changed.items():
        assert seldom.result(spec)["weights_sha256"] == whole.result(specs[kind])["weights_sha256"], kind


def test_a_counter_is_that_of_the_kept_epochs_last_update(trained):
    whole, _, specs = trained

    def steps(detector):
        return next(module.steps for module in detector.modules() if hasattr(module, "steps"))

    spec = specs["a counter"]
    built = steps(build_detector(spec.model, 4, spec.recipe))
    assert [steps(load_trained(whole.workspace, spec, each)) - built for each in ("paper", "strict")] == [13, 19]


@pytest.mark.parametrize(
    ("kind", "name"), [("a rebound buffer", "mean"), ("a plain tensor", "mean"), ("rebound data", "w")]
)
def test_a_rebound_tensor_is_averaged(tmp_path, kind, name):
    detector = build_detector(model_of(kind, tmp_path), 4, tiny_recipe())
    ema = Ema(detector)
    ema.updates = 1000
    own, average = (next(m for m in net.modules() if type(m).__name__ == "Mine") for net in (detector, ema.ema))
    expected = getattr(own, name).detach().clone()
    for _ in range(5):
        detector(torch.rand(2, 3, 64, 64))
        ema.update(detector)
        decay = ema.decay(ema.updates)
        expected = decay * expected + (1 - decay) * getattr(own, name).detach()
    torch.testing.assert_close(getattr(average, name).detach(), expected)
    assert not torch.allclose(expected, getattr(own, name))


@pytest.mark.parametrize("kind", KINDS)
def test_the_probe_says_what_keeps_it_off_the_fast_path(scenes, tmp_path, kind):
    detector = build_detector(model_of(kind, tmp_path), 4, tiny_recipe())
    reason = training_obstacle(detector, *batches_of(scenes, tiny_recipe())[BatchIndex(0, 0)].on(CPU))
    assert re.search(KINDS[kind][1], reason or "")


def test_a_job_says_so_in_one_line_and_nothing_of_a_harmless_block(scenes, tmp_path, caplog):
    cohort._warn_once.cache_clear()
    trainer = TinyTraining(scenes, tmp_path)
    harmless = block("self.mean.lerp_(x.detach().mean(), 0.1)", 'self.register_buffer("mean", torch.zeros(()))')
    with caplog.at_level(logging.WARNING):
        trainer.train(trainer.spec(tiny_model(tmp_path, harmless)), batches=0)
        assert not caplog.messages
        for seed in (1, 2):
            trainer.train(trainer.spec(model_of("a counter", tmp_path), seed), batches=0)
    (line,) = caplog.messages
    assert line.endswith("+mine trains on the plain path, also on a GPU: it changes steps, which is not a buffer.")


def test_a_patch_made_late_in_training_leaves_no_result(scenes, tmp_path):
    late = block("self.steps += 1\n        if self.steps == 11: nn.Hardswish.late = True", "self.steps = 0")
    trainer = TinyTraining(scenes, tmp_path)
    specs = trainer.spec(tiny_model(tmp_path)), trainer.spec(tiny_model(tmp_path, late))
    assert trainer.train(*specs) == ["failed", "failed"]
    assert all("Hardswish.late" in error for error in trainer.errors)


def test_settings_that_describe_the_machine_are_not_stored(tmp_path, monkeypatch):
    source = block("self.warm = True", "self.warm, self.place = False, PLACE", 'import os; PLACE = os.getenv("PLACE")')
    model, networks = tiny_model(tmp_path, source), []
    for place in ("cuda", "cpu"):
        monkeypatch.setenv("PLACE", place)
        detector = build_detector(model, 4, tiny_recipe())
        networks.append((detector, next(module for module in detector.modules() if hasattr(module, "warm"))))
        networks[-1][1].warm = False
    (trained, _), (fresh, mine) = networks
    as_built = state.capture(state.state_containers(trained))
    trained(torch.rand(2, 3, 64, 64))
    state.load_weights(fresh, state.weights_of(trained, as_built))
    assert (mine.warm, mine.place, mine.forward.__globals__["PLACE"]) == (True, "cpu", "cpu")
