import pytest

from rsrepro.catalog.spec import Observed
from rsrepro.models.build import build_detector
from rsrepro.training.checkpoint import load_trained
from rsrepro.training.epochs import epoch_obstacle
from tests.training.helpers import TinyTraining, tiny_model, tiny_recipe

BLOCK = """
class Mine(nn.Module):
    calls = 0

    def __init__(self, c):
        super().__init__()
        self.register_buffer("share", torch.zeros(()))
        self.seen, self.act, self.is_late = [], torch.relu, False

    def set_epoch(self, epoch, epochs):
        self.share.fill_((epoch + 1) / epochs)
        {}

    def forward(self, x):
        return self.act(x) * self.share * (1 + Mine.calls / 10)
"""
EVERYTHING = "self.seen.append((epoch, epochs)); Mine.calls += 1; self.act = torch.tanh if epoch else torch.relu"
PLAIN_LOSS = """
class Mine:
    gain = 0

    def set_epoch(self, epoch):
        self.gain = epoch

    def __call__(self, predicted, true):
        return self.gain * (predicted - true).abs().sum(1) / 64
"""


def observed_model(*arguments):
    return tiny_model(*arguments).model_copy(update={"observed": Observed()})


@pytest.mark.parametrize("stop_after", [5, 7])
def test_each_epoch_is_set_once_also_for_the_ema_and_after_resuming(scenes, tmp_path, stop_after):
    whole, resumed = TinyTraining(scenes, tmp_path / "a"), TinyTraining(scenes, tmp_path / "b")
    spec = whole.spec(observed_model(tmp_path, BLOCK.format(EVERYTHING)))
    assert resumed.train(spec, batches=stop_after) == ["stopped"]
    assert whole.train(spec) == resumed.train(spec) == ["final"]
    assert whole.result(spec)["weights_sha256"] == resumed.result(spec)["weights_sha256"]
    block = load_trained(resumed.workspace, spec, "strict").body.layers["0_after"]
    assert (block.seen, block.calls, block.share) == ([(0, 3), (1, 3), (2, 3)], 3, 1)
    assert resumed.detects_as_stored(spec, "strict") and resumed.detects_as_stored(spec, "paper")


def test_a_loss_that_is_no_torch_module_is_told_too(scenes, tmp_path):
    training = TinyTraining(scenes, tmp_path)
    training.train(spec := training.spec(observed_model(tmp_path, PLAIN_LOSS, "box_loss")))
    for subset in ("train", "val"):
        assert [value > 0 for value in training.folder(spec).result().loss_curves(subset)["box"]] == [False, True, True]


@pytest.mark.parametrize(
    ("statement", "changed"),
    [
        ("pass", None),
        ("self.is_late = epoch == 1", "is_late"),
        ("self.act = torch.tanh if epoch == 2 else torch.relu", "act"),
        ("self.share = torch.ones(())", "share"),
        ("self.train(epoch < 2)", "training"),
    ],
)
def test_only_a_buffer_that_is_filled_in_place_keeps_the_fast_path(tmp_path, statement, changed):
    detector = build_detector(tiny_model(tmp_path, BLOCK.format(statement)), 2, tiny_recipe())
    reason = epoch_obstacle(detector, 3)
    assert f"changes {changed}," in reason if changed else reason is None
    assert detector.body.layers["0_after"].share == 0


def test_a_layer_that_the_optimizer_would_miss_is_refused_before_the_first_step(scenes, tmp_path):
    training = TinyTraining(scenes, tmp_path)
    spec = training.spec(observed_model(tmp_path, BLOCK.format("self.late = nn.Linear(1, 1) if epoch == 2 else None")))
    assert training.train(spec, batches=0) == ["failed"]
    assert "Mine.set_epoch changes layers" in training.errors[0]
