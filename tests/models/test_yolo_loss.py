from types import SimpleNamespace

import pytest
import torch

from rsrepro.models import yolo_loss as ours
from rsrepro.models._ultralytics import loss, tal
from rsrepro.models.detector import Targets
from rsrepro.models.stock_loss import stock_loss as with_own_parts
from rsrepro.studies.recipe import Recipe

BATCH, CLASSES, HEIGHT, WIDTH = 3, 5, 128, 160
STRIDES = torch.tensor([8.0, 16, 32])


def crowded_targets(count):
    """Boxes from 3 px up that overlap a lot, with the middle image left empty."""
    corners = torch.rand(count, 2) * 90
    boxes = torch.cat([corners, corners + 3 + torch.rand(count, 2) ** 2 * 35], 1)
    return Targets((torch.randint(2, (count,)) * 2).sort().values, torch.randint(CLASSES, (count,)), boxes)


def vector(terms):
    return torch.stack(list(terms.values()))


def stock_loss(box_logits, class_logits, maps, targets, recipe):
    host = torch.nn.Linear(1, 1)
    host.args, host.model = recipe, [SimpleNamespace(stride=STRIDES, nc=CLASSES, reg_max=16)]
    criterion = loss.v8DetectionLoss(host)
    if not recipe.small_box_floor:
        criterion.assigner.stride_val = 0
    shares_xywh = tal.xyxy2xywh(targets.boxes) / torch.tensor([WIDTH, HEIGHT] * 2)
    batch = {"batch_idx": targets.image_index, "cls": targets.class_ids, "bboxes": shares_xywh}
    return criterion({"boxes": box_logits, "scores": class_logits, "feats": maps}, batch)[0]


@pytest.mark.parametrize("floor", [False, True])
@pytest.mark.parametrize("objects", [0, 1, 12, 150])
@pytest.mark.parametrize(("seed", "slots"), [(0, None), (1, None), (2, 256)])
def test_terms_and_gradients_equal_ultralytics(seed, slots, objects, floor, monkeypatch):
    monkeypatch.setattr(ours, "OBJECTS_AT_ONCE", 64)
    torch.manual_seed(seed)
    maps = [torch.empty(BATCH, 1, HEIGHT // stride, WIDTH // stride) for stride in (8, 16, 32)]
    anchors, strides = tal.make_anchors(maps, STRIDES)
    near_bins = -torch.arange(16.0).repeat(4)[:, None] * 0.7
    logits = [torch.randn(BATCH, 64, len(anchors)) + near_bins, torch.randn(BATCH, CLASSES, len(anchors)) - 2]
    logits = [tensor.requires_grad_() for tensor in logits]
    targets, recipe = crowded_targets(objects), Recipe(small_box_floor=floor)

    padded, criterion = targets.padded(slots) if slots else targets, ours.Criterion(recipe, 16 * floor)
    terms = vector(ours.yolo_loss(*logits, anchors, strides[:, 0], (HEIGHT, WIDTH), padded, criterion))
    expected = stock_loss(*logits, maps, targets, recipe)
    torch.testing.assert_close(terms, expected, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(
        torch.autograd.grad(terms.sum(), logits), torch.autograd.grad(expected.sum(), logits), rtol=1e-3, atol=1e-5
    )


def test_overflowed_outputs_give_a_loss_that_is_not_finite_rather_than_an_error():
    anchors, strides = tal.make_anchors([torch.empty(1, 1, 16, 20)], STRIDES[:1])
    logits = [torch.full((BATCH, channels, len(anchors)), torch.nan) for channels in (64, CLASSES)]
    terms = ours.yolo_loss(
        *logits, anchors, strides[:, 0], (HEIGHT, WIDTH), crowded_targets(9), ours.Criterion(Recipe())
    )
    assert not vector(terms).isfinite().any()


@pytest.mark.parametrize("objects", [0, 12, 150])
@pytest.mark.parametrize(("bins", "one_to_one"), [(1, False), (1, True), (8, False), (16, True)])
def test_other_heads_and_users_losses_equal_ultralytics_too(bins, one_to_one, objects):
    torch.manual_seed(0)
    sizes = [(HEIGHT // stride, WIDTH // stride) for stride in (8, 16, 32)]
    anchors, strides = tal.make_anchors([torch.empty(1, 1, *size) for size in sizes], STRIDES)
    noise = torch.randn(BATCH, 4 * bins, len(anchors))
    box_logits = noise.abs() + 0.5 if bins == 1 else noise - torch.arange(bins).repeat(4)[:, None] * 0.7
    logits = [box_logits.requires_grad_(), (torch.randn(BATCH, CLASSES, len(anchors)) - 2).requires_grad_()]
    seen = []

    def box_loss(predicted, true, valid):
        seen.append((true, true[valid]))
        return {"l1": (predicted - true).abs().sum(1) / 50, "left": predicted[:, 0].square() / 1e4}

    def class_loss(logits, targets):
        return {"square": (logits.sigmoid() - targets).square(), "size": logits.square() / 100}

    targets, criterion = crowded_targets(objects), ours.Criterion(Recipe(), 16, one_to_one, box_loss, class_loss)
    head = SimpleNamespace(stride=STRIDES, nc=CLASSES, reg_max=bins)
    terms = ours.yolo_loss(*logits, anchors, strides[:, 0], (HEIGHT, WIDTH), targets.padded(256), criterion)
    expected = with_own_parts(head, logits, sizes, targets, criterion)
    assert list(terms) == ["box l1", "box left", "class square", "class size", "DFL" if bins > 1 else "L1"]
    assert list(expected) == list(terms) or not objects
    terms, expected = vector(terms), vector({name: expected.get(name, expected.get("box")) for name in terms})
    torch.testing.assert_close(terms, expected, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(
        torch.autograd.grad(terms.sum(), logits), torch.autograd.grad(expected.sum(), logits), rtol=1e-3, atol=1e-5
    )
    if objects:
        (every_row, matches), (_, stock_matches) = seen
        assert (every_row >= 0).all()
        torch.testing.assert_close(matches.mean(0), stock_matches.mean(0), rtol=0.02, atol=0)
