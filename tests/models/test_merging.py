import textwrap

import pytest
import torch

from rsrepro.models.build import build_detector
from rsrepro.models.fuse import fused
from rsrepro.models.size import count_params, measure_size
from tests.models.networks import images, settled
from tests.training.helpers import tiny_model, tiny_recipe

BRANCHES = """
class Branches(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.wide, self.narrow = nn.Conv2d(c, c, 3, padding=1), nn.Conv2d(c, c, 1)

    def forward(self, x):
        return self.wide(x) + self.narrow(x) if hasattr(self, "narrow") else self.wide(x)

    def joined(self, share=1):
        self.wide.weight.data[..., 1:2, 1:2] += share * self.narrow.weight
        self.wide.bias.data += self.narrow.bias
        del self.narrow
        return self.wide

"""
MERGED = {
    **{
        name: f"class Mine(Branches):\n    def {name}(self):\n        self.joined()"
        for name in ("switch_to_deploy", "reparameterize", "fuse", "convert_to_deploy", "merge_kernel")
    },
    "returns a layer": "class Mine(Branches):\n    def fuse(self):\n        return self.joined()",
    "leaves its forward to the caller": """
        class Mine(Branches):
            def forward(self, x):
                return self.wide(x) + self.narrow(x)

            def forward_fuse(self, x):
                return self.wide(x)

            def fuse_convs(self):
                self.joined()
        """,
    "keeps its old branch": """
        class Mine(Branches):
            def forward(self, x):
                return self.wide(x) if hasattr(self, "deployed") else super().forward(x)

            def switch_to_deploy(self):
                self.old, self.deployed = self.narrow, True
                self.joined()
        """,
    "by the block that holds it": """
        class Inner(Branches):
            def switch_to_deploy(self):
                self.joined()

        class Mine(nn.Sequential):
            def __init__(self, c):
                super().__init__(nn.Sequential(Inner(c)))

            def fuse(self):
                self[0][0].switch_to_deploy()
        """,
    "inside another block": """
        class Inner(Branches):
            def fuse_bn(self):
                return self.wide.weight, self.wide.bias

            def fuse_repvgg_block(self):
                self.joined()

        class Mine(nn.Sequential):
            def __init__(self, c):
                super().__init__(nn.SiLU(), Inner(c))

            def fuse(self, first, second):
                return first + second
        """,
}
UNMERGED = {
    "differs by": "class Mine(Branches):\n    def switch_to_deploy(self):\n        self.joined(share=0.5)",
    "fails with ZeroDivisionError": "class Mine(Branches):\n    def fuse(self):\n        self.joined(); 1 / 0",
    "the network fails with AttributeError": """
        class Inner(Branches):
            def fuse(self):
                self.joined()

        class Mine(nn.Module):
            def __init__(self, c):
                super().__init__()
                self.inner = Inner(c)

            def forward(self, x):
                return self.inner.narrow(self.inner(x))
        """,
}


def built(folder, source):
    return settled(build_detector(tiny_model(folder, BRANCHES + textwrap.dedent(source)), 2, tiny_recipe()))


@pytest.mark.parametrize("kind", MERGED)
def test_a_block_is_merged_by_its_own_method(tmp_path, kind):
    detector = built(tmp_path, MERGED[kind])
    deployed = fused(detector)
    assert count_params(deployed.body.layers["0_after"]) == 16 * 16 * 9 + 16
    assert not deployed.unmerged
    torch.testing.assert_close(deployed(images()), detector(images()), rtol=0, atol=1e-3)
    saved = measure_size(detector, own_merges=False).gflops - measure_size(detector).gflops
    assert saved == pytest.approx(2 * 16 * 16 * 80 * 80 / 1e9)


@pytest.mark.parametrize("fault", UNMERGED)
def test_a_block_whose_merging_is_wrong_stays_as_it_was_trained(tmp_path, caplog, fault):
    detector = built(tmp_path, UNMERGED[fault])
    deployed = fused(detector)
    assert count_params(deployed.body.layers["0_after"]) == count_params(detector.body.layers["0_after"])
    assert deployed.unmerged == ("Inner" if "network" in fault else "Mine",)
    assert fault in caplog.text
    torch.testing.assert_close(deployed(images()), detector(images()), rtol=0, atol=1e-3)
