import textwrap

import pytest
import torch

from rsrepro.errors import UserError
from rsrepro.models.detector import place
from tests.models.networks import SIZE_HW, TARGETS, build, images, read_user_block

BLOCKS = {
    "downsample": """
        def Mine(in_channels, out_channels, width=24):
            return nn.Conv2d(in_channels, width, 2, 2)
        """,
    "block": """
        class Mine(nn.Conv2d):
            def __init__(self, in_channels, out_channels, depth):
                super().__init__(in_channels, out_channels, 1)
                self.depth = depth
        """,
    "top_down": """
        class Mine(nn.Module):
            def __init__(self, channels, block):
                super().__init__()
                self.p3 = block(channels[2], 40, level=3)

            def forward(self, maps):
                return self.p3(maps[2]), maps[3], maps[4]
        """,
    "bottom_up": """
        class Mine(nn.Module):
            def __init__(self, channels, backbone_channels):
                super().__init__()

            def forward(self, top_down, backbone):
                return [torch.cat(pair, 1) for pair in zip(top_down, backbone)]
        """,
    "pre_head": """
        class Mine(nn.Conv2d):
            def __init__(self, backbone_channels, neck_channels):
                super().__init__(backbone_channels + neck_channels, 48, 1)

            def forward(self, backbone, neck):
                return super().forward(torch.cat([backbone, neck], 1))
        """,
}


@pytest.fixture
def block(tmp_path):
    def read(slot, source, **details):
        path = tmp_path / "mine.py"
        path.write_text("import torch\nfrom torch import nn" + textwrap.dedent(source), encoding="utf-8")
        record = read_user_block("mine", slot, path, "Mine", **details)
        path.unlink()
        return [record]

    return read


def with_forward(body, head=""):
    return f"""
        class Mine(nn.Conv2d):
            def __init__(self, in_channels, out_channels):
                super().__init__(in_channels, out_channels, 1)
                {head}

            def forward(self, x):
                {body}
        """


@pytest.mark.parametrize(
    ("slot", "others"),
    [
        ("downsample", "haf-yolo"),
        ("block", "ffr-yolo+dycomf"),
        ("top_down", "ffr-yolo+mwa"),
        ("bottom_up", "fapd+dycomf+rdlgf"),
        ("pre_head", "brfm"),
    ],
)
def test_a_block_of_any_width_trains_in_its_slot_among_built_in_modules(block, slot, others):
    detector = build(f"{others}+mine", block(slot, BLOCKS[slot]))
    detector.loss(detector(images()), TARGETS, SIZE_HW).sum().backward()
    assert all(parameter.grad is not None for parameter in detector.parameters() if parameter.requires_grad)
    assert all(module.training for module in detector.modules())


def test_options_sites_and_depths_reach_the_block(block):
    def depths(**details):
        detector = build("mine", block("block", BLOCKS["block"], **details))
        return [module.depth for module in detector.modules() if type(module).__name__ == "Mine"]

    assert depths() == [1, 2, 2, 1, 1, 1, 1, 1]
    assert depths(sites=("backbone",), options={"depth": 7}) == [7, 7, 7, 7]


def test_a_file_that_seeds_torch_does_not_make_the_seeds_alike(block):
    custom = block("block", BLOCKS["block"] + "\n        torch.manual_seed(0)")
    first, second = (next(build("mine", custom, seed=seed).parameters()) for seed in (1, 2))
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    "body",
    [
        "return super().forward(x).view(len(x) * 4, -1).view(len(x), -1, *x.shape[2:])",
        "return super().forward(x) + self.kernel.view(2, -1).sum()",
        "return super().forward(x) + torch.view_as_complex(self.kernel).real.sum()",
    ],
)
def test_a_view_that_needs_torchs_usual_layout_works(block, body):
    source = with_forward(body, "self.kernel = nn.Parameter(torch.zeros(2, 2, 3, 2))")
    detector = place(build("mine", block("block", source)), torch.device("cpu"))
    detector.loss(detector(images()), TARGETS, SIZE_HW).sum().backward()
    assert detector.body.layers["1"].conv.weight.is_contiguous(memory_format=torch.channels_last)


def test_a_block_need_only_work_at_the_runs_size(block):
    custom = block("block", with_forward("return super().forward(nn.ReflectionPad2d(3)(x)[..., 3:-3, 3:-3])"))
    assert build("mine", custom, imgsz=160)(images((160, 160)))[1].shape == (2, 3, 525)
    with pytest.raises(UserError, match="block slot"):
        build("mine", custom, imgsz=64)


@pytest.mark.parametrize(
    ("slot", "source", "message"),
    [
        ("downsample", with_forward("return x"), r"returned \(2, 16, 32, 32\), and not \(2, any, 16, 16\)"),
        ("block", with_forward("return x"), r"at layer 12: .*returned \(2, 384, 4, 4\), and not \(2, 128, 4, 4\)"),
        ("block", with_forward("super().forward(x)"), "returned NoneType"),
        ("block", with_forward("return self.cnov(x)"), r"AttributeError.*cnov.*\(mine.py, line 9\)"),
        ("block", with_forward("return super().forward(x).mT"), r"on input \(1, 32, 8, 24\)"),
        ("block", with_forward("return x", "self.more = [nn.Conv2d(1, 1, 1)]"), "Mine.more .* never be trained"),
        ("pre_head", with_forward("return x"), "takes 2 positional arguments but 3 were given"),
        ("top_down", with_forward("return x"), "could not be made: .*missing 1 required"),
        ("block", "\nclass Other: ...", "mine.py defines no class or function 'Mine'"),
        ("block", "\nimport absent_package\nMine = absent_package.Block", "No module named 'absent_package'"),
        ("block", "\ndef Mine(a, b): return a", "not a torch.nn.Module"),
    ],
)
def test_a_fault_names_the_slot(block, slot, source, message):
    with pytest.raises(UserError, match=f"^Module 'mine' in the {slot} slot .*{message}"):
        build("mine", block(slot, source))
