"""Freeze layers, as the recipe key `freeze` of Ultralytics does: their weights and their norms' statistics stay."""

from torch import nn

from rsrepro.errors import UserError
from rsrepro.models.detector import Detector


def freeze(detector: Detector, wanted: int | str, model_name: str) -> None:
    """Freeze the first `wanted` layers, or those that a list such as "[0,1,22.cv2]" names.

    The numbers are those of the model YAML, so the layers that a module has added are still trained.
    """
    names = [str(number) for number in range(wanted)] if isinstance(wanted, int) else wanted[1:-1].split(",")
    layers = {layer.number: layer for layer in detector.numbered_layers() if layer.number.isdigit()}
    if not layers:
        raise UserError(f"freeze names layers by number, and {model_name} is not made from a model YAML.")
    if replaced := [name for name in names if name in layers and layers[name].is_replaced]:
        others = ",".join(name for name in names if name not in replaced)
        raise UserError(
            f"freeze includes layer {replaced[0]}, which a module of {model_name} replaces, so that module would "
            f"never learn. To freeze only the other layers, in every row, write freeze=[{others}]."
        )
    frozen = nn.ModuleList()
    for name in names:
        number, _, inside = name.partition(".")
        if int(number) > max(map(int, layers)):
            raise UserError(f"freeze includes layer {number}, and the last of {model_name} is {list(layers)[-1]}.")
        try:
            frozen += [layers[number].module.get_submodule(inside)] if number in layers else []
        except AttributeError as error:
            raise UserError(f"freeze names {name}, which {model_name} does not have: {error}.") from None
    frozen.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in detector.parameters()):
        raise UserError(f"freeze={wanted} leaves nothing of {model_name} to train.")
    detector.frozen_norms = tuple(module for module in frozen.modules() if isinstance(module, nn.BatchNorm2d))
    detector.train()
