"""Count a detector's parameters and FLOPs, in all and layer by layer."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from torchvision.models.detection.rpn import RegionProposalNetwork

from rsrepro.models.detector import Detector, NumberedLayer
from rsrepro.models.fuse import fused
from rsrepro.runs.cost import LayerCost, Size

# The products for which torch has no formula, from their arguments and their result.
_OTHER_MACS: dict[str, Callable[[tuple, Tensor], int]] = {
    "deform_conv2d": lambda arguments, result: result.numel() * arguments[1][0].numel(),
    "dot": lambda arguments, _: arguments[0].numel(),
    "mv": lambda arguments, _: arguments[0].numel(),
    "addmv": lambda arguments, _: arguments[1].numel(),
    "addbmm": lambda arguments, result: arguments[1].numel() * result.shape[1],
}


def measure_size(detector: Detector, imgsz: int = 640, *, own_merges: bool = True) -> Size:
    """Count the parameters, and the GFLOPs of the fused detector on one (3, imgsz, imgsz) image."""
    deployed = fused(detector, own_merges=own_merges)
    return Size(count_params(deployed), count_params(detector), _count(deployed, imgsz).total / 1e9)


def measure_layers(detector: Detector, imgsz: int = 640) -> list[LayerCost]:
    """Share out what `measure_size` counts among the numbered layers, and give the shapes of their outputs."""
    if not (layers := detector.numbered_layers()):
        return []
    deployed = fused(detector)
    counter = _count(deployed, imgsz)
    # A head is not always run by its `forward`, so it gets what is left.
    counter.by_layer[layers[-1].number] = counter.total - sum(counter.by_layer.values())
    return [
        LayerCost(
            number=layer.number,
            name=_class_name(layer.module),
            inputs=layer.inputs,
            shapes=counter.shapes.get(layer.number, ()),
            params=count_params(counted.module),
            gflops=counter.by_layer[layer.number] / 1e9,
        )
        for layer, counted in zip(layers, deployed.numbered_layers(), strict=True)
    ]


def size_in_mb(detector: Detector) -> float:
    """Return the size of the trained weights in half precision, which is how Ultralytics saves them."""
    tensors = detector.state_dict().values()
    return sum(2 * each.numel() if each.is_floating_point() else each.nbytes for each in tensors) / 1e6


def count_params(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _count(deployed: Detector, imgsz: int) -> "_FlopCounter":
    for module in deployed.modules():
        if isinstance(module, RegionProposalNetwork):  # Keep the full number of regions, whatever the weights propose.
            module.nms_thresh, module.min_size = 1.0, 0.0

    def on(device: str) -> _FlopCounter:
        network, images = copy.deepcopy(deployed).to(device).float(), torch.zeros(1, 3, imgsz, imgsz, device=device)
        return _FlopCounter().count(network, lambda: network.run_network(images), network.numbered_layers()[:-1])

    try:
        return on("meta")  # That device works out shapes without computing any values.
    except Exception:  # The network reads a tensor's values, or holds a tensor that `to` did not move.
        return on("cpu")


class _FlopCounter(TorchDispatchMode):
    """A counter that uses torch's formulas. torch's own counter fails where a layer returns a view of a parameter.

    It counts twice the multiply-adds of every convolution and matrix product.

    A block that runs a rearranged form of its equations states their cost in a method `plain_macs(*inputs)`, so that
    the figure describes the architecture whichever form is faster.
    """

    def __init__(self) -> None:
        super().__init__()
        self.total = 0
        self.by_layer: Counter[str] = Counter()
        self.shapes: dict[str, tuple[tuple[int, ...], ...]] = {}

    def count(self, module: nn.Module, run: Callable[[], object], layers: Sequence[NumberedLayer] = ()) -> Self:
        with ExitStack() as hooks:
            for block in module.modules():
                if hasattr(block, "plain_macs"):
                    self._watch(hooks, block, partial(self._count_plainly, block))
            for layer in layers:
                self._watch(hooks, layer.module, partial(self._note_layer, layer.number))
            hooks.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)  # Nothing can be seen inside fused attention kernels.
            # Without oneDNN, a recurrent layer runs as matrix products, and not as one kernel.
            without_onednn = torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None)
            with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), without_onednn, self:
                run()
        if not self.total:
            raise RuntimeError(f"No operations were counted in {type(module).__name__}.")
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        operation, kwargs = func.overloadpacket, kwargs or {}
        if operation not in flop_registry:
            with self:  # Under inference mode, an operation such as `linear` arrives whole.
                if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return parts
        result = func(*args, **kwargs)
        if operation in flop_registry:
            self.total += flop_registry[operation](*args, **kwargs, out_val=result)
        elif macs := _OTHER_MACS.get(operation.__name__):
            self.total += 2 * macs(args, result)
        return result

    def _watch(self, hooks: ExitStack, block: nn.Module, after: Callable[[int, tuple, Any], None]) -> None:
        """After each call of a block, pass on the FLOPs that it took, its inputs and its output."""
        starts: list[int] = []
        hooks.enter_context(block.register_forward_pre_hook(lambda *_: starts.append(self.total)))
        hooks.enter_context(block.register_forward_hook(lambda _, *call: after(self.total - starts.pop(), *call)))

    def _count_plainly(self, block: Any, flops: int, inputs: tuple, _: object) -> None:
        self.total += 2 * block.plain_macs(*inputs) - flops

    def _note_layer(self, number: str, flops: int, _: tuple, output: object) -> None:
        self.by_layer[number] += flops
        self.shapes[number] = tuple(tuple(each.shape[1:]) for each in tree_leaves(output) if isinstance(each, Tensor))


def _class_name(module: nn.Module) -> str:
    """Name a layer's class. A stack of three Bottleneck blocks is "Bottleneck × 3"."""
    if type(module) is nn.Sequential and len({type(each) for each in module}) == 1:
        return type(module[0]).__name__ + (f" × {len(module)}" if len(module) > 1 else "")
    return type(module).__name__
