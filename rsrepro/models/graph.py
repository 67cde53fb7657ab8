"""Hold a network as a list of layers, each of which names the layers that it reads, and run that list."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from rsrepro.catalog.built_in import Entry
from rsrepro.models.detector import NumberedLayer
from rsrepro.utils import GREY

IMAGES = "images"  # The key of the network's input.

Sources = tuple[str | list[str], ...]
"""A layer's positional inputs. Each is the key of an earlier layer, or a list of such keys."""

Shape = Any
"""What a layer takes or returns: a MapShape, or a list of shapes."""


class MapShape(NamedTuple):
    """The shape of a feature map, for any size of image."""

    channels: int  # In a shape that a layer must return, 0 allows any number.
    stride: float  # 8 for P3.


class YamlRow(NamedTuple):
    """A line of a model YAML, without the layers that it reads."""

    repeats: int
    name: str
    arguments: Sequence[Any]
    width: int = 0  # If given, this is the layer's width in place of the scaled first argument.


@dataclass(frozen=True)
class Layer:
    """One step of a network. It is made from its `row`, or else by `make` from the shapes of its inputs.

    A baseline's layer has its number as its key, so that no edit renames the weights of another layer. `5_new`
    replaces layer 5, and `5_after` is inserted after it.
    """

    key: str
    sources: Sources
    row: YamlRow | None = None
    make: Callable[..., nn.Module] | None = None
    entry: Entry | None = None  # The module that put it here.
    required_output: Shape = None

    @property
    def place(self) -> str:
        """Say where it is in the user's terms, such as "at layer 5 (Conv)". Empty if it has no number."""
        number, _, suffix = self.key.partition("_")
        if not number.isdigit():
            return ""
        place = f"after layer {number}" if suffix == "after" else f"at layer {number}"
        return f"{place} ({self.row.name})" if self.row else place


class LayerGraph(nn.Module):
    """The network up to its head. It takes (batch, 3, height, width) images, and returns the head's input maps."""

    def __init__(self, layers: Sequence[Layer], made: Mapping[str, nn.Module], max_stride: int) -> None:
        super().__init__()
        self.layers = nn.ModuleDict({layer.key: made[layer.key] for layer in layers[:-1]})
        self.keys, self.sources = [layer.key for layer in layers], [layer.sources for layer in layers]
        self.rows = [layer.row for layer in layers]
        self.options = [dict(layer.entry.options) if layer.entry else {} for layer in layers]
        self.max_stride = max_stride

    def forward(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[2:]
        if height % self.max_stride or width % self.max_stride:
            images = F.pad(images, (0, -width % self.max_stride, 0, -height % self.max_stride), value=GREY / 255)
        maps = {IMAGES: images}
        for (key, layer), sources in zip(self.layers.items(), self.sources, strict=False):
            maps[key] = layer(*gather(sources, maps))
        return gather(self.sources[-1], maps)[0]

    def numbered(self, head: nn.Module) -> list[NumberedLayer]:
        """List the layers, and then the head that reads their maps."""
        numbers, layers = {IMAGES: "image"}, []
        last, added = "", 0
        for key, module, sources in zip(self.keys, [*self.layers.values(), head], self.sources, strict=True):
            number = key.removesuffix("_new")
            last, added = (number, 0) if number.isdigit() else (last, added + 1)
            numbers[key] = last + "z" * (added // 27) + ("", *ascii_lowercase)[added % 27]
            inputs = tuple(numbers[source] for source in keys_of(sources))
            layers.append(NumberedLayer(numbers[key], inputs, module, is_replaced=number != key))
        return layers


def gather(sources: Sources, values: Mapping[str, Any]) -> list[Any]:
    """Look up a layer's positional inputs by their keys."""
    return [values[source] if isinstance(source, str) else [values[key] for key in source] for source in sources]


def keys_of(sources: Sources) -> list[str]:
    """List the keys of all the layers that a layer reads."""
    return [key for source in sources for key in ([source] if isinstance(source, str) else source)]


def maps_in(shape: Shape) -> list[MapShape]:
    """Flatten a shape into a list of its maps."""
    return [shape] if isinstance(shape, MapShape) else [leaf for each in shape for leaf in maps_in(each)]


def read_layers(config: Mapping[str, Any], widths: Mapping[str, int] | None = None) -> list[Layer]:
    """Return a YAML's layers, of which the last is its head. `widths` replace those that it states, by layer key."""
    layers = []
    for number, (source, repeats, name, arguments) in enumerate([*config["backbone"], *config["head"]]):
        keys = [_key(index, number) for index in source] if isinstance(source, list) else _key(source, number)
        width = widths.get(str(number), 0) if widths else 0
        row = YamlRow(repeats, "nn.Identity" if name == "Silence" else name, arguments, width)
        layers.append(Layer(str(number), (keys,), row))
    return layers


def _key(source: int, reader: int) -> str:
    """Return the key of the layer that a row reads. A negative source counts back from that row."""
    number = reader + source if source < 0 else source
    return str(number) if number >= 0 else IMAGES
