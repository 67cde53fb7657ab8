import pytest
import torch

from rsrepro.errors import UserError
from tests.models.networks import NO_TARGETS, TARGETS, build, read_user_block
from tests.training.helpers import TinyTraining, tiny_model

TWO_TERMS = """
class Mine(nn.Module):
    def forward(self, predicted, true):
        gaps = (predicted - true).abs() / 64
        return {"corner": gaps[:, :2].sum(1), "other corner": gaps[:, 2:].sum(1)}
"""
ONE_TERM = TWO_TERMS.replace('{"corner": gaps[:, :2].sum(1), "other corner": gaps[:, 2:].sum(1)}', "gaps.sum(1)")


def test_a_users_terms_are_stored_by_name_and_train_as_their_sum(scenes, tmp_path):
    training = TinyTraining(scenes, tmp_path)
    named, summed = (training.spec(tiny_model(tmp_path, source, "box_loss")) for source in (TWO_TERMS, ONE_TERM))
    training.train(named, summed, batches=2)
    assert training.train(named, summed) == ["final"] * 2
    for subset in ("train", "val"):
        ours, plain = (training.folder(spec).result().loss_curves(subset) for spec in (named, summed))
        assert list(ours) == ["box corner", "box other corner", "class", "DFL"]
        sums = [a + b for a, b in zip(ours["box corner"], ours["box other corner"], strict=True)]
        assert sums == pytest.approx(plain["box"], rel=1e-3)


def test_rt_detr_with_our_giou_has_its_own_loss_and_with_another_only_the_box_term_differs():
    def terms(name, targets=TARGETS):
        detector = build(name, imgsz=128)
        return detector.loss_terms(detector(torch.rand(2, 3, 128, 160)), targets, (128, 160))

    stock, giou, nwd = (terms(f"yolov8n-rtdetr{module}") for module in ("", "+giou", "+nwd"))
    torch.testing.assert_close(giou, stock, rtol=1e-5, atol=0)
    assert [name for name in stock if not nwd[name].isclose(stock[name])] == ["box"]
    assert nwd["box"].requires_grad
    assert terms("yolov8n-rtdetr+nwd", NO_TARGETS)["box"] == 0


def test_rt_detr_refuses_a_class_loss(tmp_path):
    (tmp_path / "mine.py").write_text("def mine(logits, targets):\n    return logits - targets\n")
    with pytest.raises(UserError, match="no class_loss slot"):
        build("yolov8n-rtdetr+mine", [read_user_block("mine", "class_loss", tmp_path / "mine.py", "mine")])
