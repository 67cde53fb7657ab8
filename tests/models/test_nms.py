import math

import pytest
import torch

from rsrepro.models.nms import suppress
from rsrepro.models.parts import tal


@pytest.mark.parametrize(
    ("spread_px", "share_confident"),
    [(600, 1.0), (12, 1.0), (45, 0.5), (600, 0.01), (600, 0.0)],
    ids=["300 survive at once", "nearly all suppressed", "needs a second look", "sparse", "nothing"],
)
def test_detections_equal_ultralytics(spread_px, share_confident):
    from ultralytics.utils.nms import non_max_suppression

    torch.manual_seed(0)
    shape = (3, 1500, 4)
    boxes_xywh = torch.cat([50 + torch.rand(3, 1500, 2) * spread_px, 40 + torch.rand(3, 1500, 2) * 10], 2)
    distinct = (torch.randperm(math.prod(shape)).view(shape) + 1) / math.prod(shape)
    scores = distinct * (torch.rand(shape) < share_confident)
    scores[1] = 0
    stock = torch.cat([boxes_xywh, scores], 2).mT
    expected = non_max_suppression(stock, 0.001, 0.7, multi_label=True, max_time_img=math.inf)
    torch.testing.assert_close(suppress(tal.xywh2xyxy(boxes_xywh), scores), expected, rtol=0, atol=0)
