"""Apply modules to a baseline's layers.

| Edit         | Made with                        | Also offered          | Called with               | Returns        |
|--------------|----------------------------------|-----------------------|---------------------------|----------------|
| replace      | in_channels, out_channels        | n, shortcut, stride   | as the layer              | as the layer   |
| insert_after | channels                         |                       | a map                     | the same size  |
| downsample   | in_channels, out_channels        | stride                | a map                     | half its size  |
| block        | in_channels, out_channels        | n or depth, shortcut  | a map                     | out_channels   |
| top_down     | the channels of P1 to P5         | block, widths         | those five maps           | P3, P4, P5     |
| bottom_up    | channels, backbone's channels    | block, widths         | two lists of P3, P4, P5   | P3, P4, P5     |
| pre_head     | backbone_channels, neck_channels | widths                | backbone's and neck's map | the same size  |

An offered keyword is passed if the constructor names it. An edit only rewrites the list of layers: the builder makes
the modules afterwards, once it knows the shapes of their inputs.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import nn

from rsrepro.catalog.built_in import END_OF_BACKBONE, Entry, Site
from rsrepro.errors import UserError
from rsrepro.models._ultralytics import inherits, modules
from rsrepro.models.graph import IMAGES, Layer, MapShape, Shape, YamlRow, gather, keys_of, maps_in
from rsrepro.models.parser import Parser

NECK_STRIDES = (8, 16, 32)
_NECK_HALVES = ("top_down", "bottom_up")
_CSP_BLOCKS = {"A2C2f", "BottleneckCSP", "C2", "C2f", "C3", "RepNCSPELAN4"}  # And their subclasses.


class LayerInfo(NamedTuple):
    """What building one of the baseline's layers has shown about it."""

    output: Shape
    stated_width: int = 0  # Its width in the YAML, before scaling. 0 if the row gives none.
    is_block: bool = False  # It is a C2f or the like.
    is_stack: bool = False  # The parser stacked copies of it, since its class takes no number of repeats.
    shortcut: bool = False

    @classmethod
    def of(cls, module: nn.Module, output: Shape, row: YamlRow, parser: Parser) -> "LayerInfo":
        return cls(
            output,
            stated_width=parser.stated_width(row, output),
            is_block=inherits(type(module), *_CSP_BLOCKS),
            is_stack=parser.is_stack(row, module),
            shortcut=any(getattr(inner, "add", False) is True for inner in module.modules()),
        )


class LayerBuilder(Protocol):
    """The part of the model builder that the edits use."""

    parser: Parser

    def construct(self, entry: Entry, arguments: Sequence[object], offered: Mapping[str, object]) -> nn.Module: ...

    def build_layer(self, layer: Layer, inputs: Sequence[Shape]) -> tuple[nn.Module, Shape]: ...


class Editor:
    """A network's layers, while its modules are applied to them. Layers are named by their `Layer.key`.

    Args:
        layers: The baseline's layers, with the head last.
        info: What building the baseline has shown about each, by key.
        builder: Makes the modules later, when the edited layers are built.
        baseline_name: What an error calls the baseline.
    """

    def __init__(
        self, layers: Sequence[Layer], info: Mapping[str, LayerInfo], builder: LayerBuilder, baseline_name: str
    ) -> None:
        self.layers, self._builder, self._baseline_name = list(layers), builder, baseline_name
        self._info = {IMAGES: LayerInfo(MapShape(3, 1)), **info}
        self._originals = {layer.key: layer for layer in layers[:-1]}  # As they were before any replacement.
        self._replaced_by: dict[str, Entry] = {}
        self._followed_by: dict[str, Entry] = {}
        self._block_modules: list[Entry] = []

        self._head_inputs = {self._stride(key): key for key in keys_of(layers[-1].sources)}  # By stride.
        self._neck_widths = [self._channels(self._head_inputs[s]) for s in NECK_STRIDES if s in self._head_inputs]
        self._backbone_end = len(builder.parser.config["backbone"]) - 1
        top_down_end = int(self._head_inputs[min(self._head_inputs)])  # It ends with the head's finest map.
        self._sites: dict[str, Site] = {}
        for number, key in enumerate(self._originals):
            neck_half: Site = "top_down" if number <= top_down_end else "bottom_up"
            self._sites[key] = "backbone" if number <= self._backbone_end else neck_half
        self._halves = {site: self._keys_in(site) for site in _NECK_HALVES}
        self._backbone_maps = {self._stride(key): key for key in self._keys_in("backbone")}  # The last of each stride.

    def apply(self, entries: Sequence[Entry]) -> list[Layer]:
        """Return the edited layers. Modules that change no layer, such as losses, are passed over."""
        self._block_modules = [entry for entry in entries if entry.edit == "block"]
        # Edits that add or remove levels come first, so that the others find the final layers.
        edits = {
            "p2": self._add_p2,
            "no-p5": self._remove_p5,
            "top_down": self._replace_top_down,
            "bottom_up": self._replace_bottom_up,
            "downsample": self._replace_downsampling,
            "block": self._replace_blocks,
            "replace": lambda entry: self._replace(entry, self._selected(entry)),
            "pre_head": self._insert_before_head,
            "insert_after": self._insert_after,
        }
        for kind, edit in edits.items():
            for entry in entries:
                if entry.edit == kind:
                    edit(entry)
        return self.layers

    def _add_p2(self, entry: Entry) -> None:
        """Add a level of stride 4 as Ultralytics' own -p2 files do, from the baseline's block at P3."""
        if min(self._head_inputs) != 8 or 4 not in self._backbone_maps:
            name = self._baseline_name
            raise UserError(f"{entry.name} needs a baseline whose finest level is P3, and {name} is not one.")
        p2, p3 = self._backbone_maps[4], self._head_inputs[8]
        block_key, width = self._block_before(p3), self._channels(p3)
        block, block_info = self._row(block_key), self._info[block_key]
        # Small numbers, such as a kernel's size, are no widths.
        halved = [value // 2 if type(value) is int and value >= 16 else value for value in block.arguments]
        narrow_block = block._replace(arguments=halved)
        if block.name == "A2C2f" and width % 128:  # It cannot be so narrow. In YOLO12's neck it is made of C3k too.
            narrow_block = YamlRow(block.repeats, "C3k2", [halved[0], True])
        concat = YamlRow(1, "Concat", [1])
        rows: list[tuple[Site, str | list[str], YamlRow, LayerInfo]] = [
            ("top_down", p3, YamlRow(1, "nn.Upsample", [None, 2, "nearest"]), LayerInfo(MapShape(width, 4))),
            ("top_down", ["p2_0", p2], concat, LayerInfo(MapShape(width + self._channels(p2), 4))),
            ("top_down", "p2_1", narrow_block, block_info._replace(output=MapShape(width // 2, 4))),
            ("bottom_up", "p2_2", YamlRow(1, "Conv", [0, 3, 2], width // 2), LayerInfo(MapShape(width // 2, 8))),
            ("bottom_up", ["p2_3", p3], concat, LayerInfo(MapShape(width // 2 + width, 8))),
            ("bottom_up", "p2_4", block, block_info),
        ]
        layers = []
        for index, (site, source, row, info) in enumerate(rows):
            layer = Layer(f"p2_{index}", (source,), row)
            self._originals[layer.key], self._info[layer.key], self._sites[layer.key] = layer, info, site
            layers.append(layer)
        self._splice(self._position(p3) + 1, layers, reroute={p3: "p2_5"})
        head = self.layers[-1]
        self.layers[-1] = replace(head, sources=(["p2_2", *keys_of(head.sources)],))

    def _remove_p5(self, entry: Entry) -> None:
        """Remove the head's level of stride 32, and the neck's layers that only it reads. The backbone stays whole."""
        if max(self._head_inputs) != 32 or len(self._head_inputs) < 2:
            name = self._baseline_name
            raise UserError(f"{entry.name} needs a baseline whose coarsest level is P5, and {name} is not one.")
        head, p5 = self.layers[-1], self._head_inputs.pop(32)
        kept = [replace(head, sources=([key for key in keys_of(head.sources) if key != p5],))]
        for layer in reversed(self.layers[:-1]):
            if any(layer.key in keys_of(reader.sources) for reader in kept):
                kept.insert(0, layer)
            else:
                del self._originals[layer.key], self._sites[layer.key]
        self.layers, self._baseline_name = kept, f"{self._baseline_name}+{entry.name}"

    def _replace_top_down(self, entry: Entry) -> None:
        backbone = self._levels(entry, self._backbone_maps, (2, 4, *NECK_STRIDES), "backbone with maps from P1 to P5")
        # The top-down half's P5 is usually the backbone's own.
        self._replace_neck_half(entry, (backbone,), passed_through=backbone[-1])

    def _replace_bottom_up(self, entry: Entry) -> None:
        if not (half := self._halves["bottom_up"]):
            raise self._no_place(entry, "bottom-up path")
        read = [key for layer in self.layers if layer.key in half for key in keys_of(layer.sources)]
        from_outside = {self._stride(key): key for key in read if key not in half}
        place = "neck with the levels P3, P4 and P5"
        top_down = self._levels(entry, from_outside, NECK_STRIDES, place)
        backbone = self._levels(entry, self._backbone_maps, NECK_STRIDES, place)
        # The head's P3 comes from before the bottom-up half.
        self._replace_neck_half(entry, (top_down, backbone), passed_through=top_down[0])

    def _replace_neck_half(self, entry: Entry, sources: tuple[list[str], ...], passed_through: str) -> None:
        """Put one module in place of half of the neck.

        Later layers read its three maps in place of that half's layers, and of the map that the half passed through.
        """
        site = str(entry.edit)
        old = self._halves[site]
        if not old or tuple(sorted(self._head_inputs)) != NECK_STRIDES:
            raise self._no_place(entry, "head on P3, P4 and P5")
        self._replaced_by |= dict.fromkeys(old, entry)
        make = partial(self._make, entry, {"block": partial(self._make_neck_block, site), "widths": self._neck_widths})
        outputs = [MapShape(0, stride) for stride in NECK_STRIDES]
        layers = [Layer(site, sources, make=make, entry=entry, required_output=outputs)]
        for index, output in enumerate(outputs):
            key = f"{site}_{output.stride}"
            layers.append(Layer(key, (site,), make=partial(_make_index, index)))
            self._info[key] = LayerInfo(output)
        reroute = {key: f"{site}_{self._stride(key):g}" for key in (*old, passed_through)}
        self._splice(self._position(old[0]), layers, reroute, remove=old)

    def _replace_downsampling(self, entry: Entry) -> None:
        keys = []
        for key in self._keys_in("backbone"):
            (source,), stride = self._originals[key].sources, self._stride(key)
            if isinstance(source, str) and stride == 2 * self._stride(source) and stride > 2:  # The stem stays.
                keys.append(key)
        if not keys:
            raise self._no_place(entry, "strided layer")
        self._replace(entry, keys)

    def _replace_blocks(self, entry: Entry) -> None:
        blocks = [key for key in self._originals if self._info[key].is_block]
        keys = [key for key in blocks if _covers(entry, self._sites[key], self._stride(key))]
        if not keys:
            raise self._no_place(entry, "C2f or like block")
        # A module that has replaced half of the neck makes its own blocks from this one.
        self._replace(entry, [key for key in keys if not self._neck_module_at(key)])

    def _replace(self, entry: Entry, keys: Iterable[str]) -> None:
        """Put a module in the place of each of these layers."""
        for key in keys:
            if key in self._replaced_by:
                raise self._clash(entry, self._replaced_by[key], key)
            output = self._info[key].output
            if not isinstance(output, MapShape):
                raise UserError(f"Module '{entry.name}': layer {key} of {self._baseline_name} returns several maps.")
            position, new = self._position(key), f"{key}_new"
            self._replaced_by[key], self._info[new] = entry, self._info[key]
            layer = Layer(
                new,
                self.layers[position].sources,
                make=partial(self._make_replacement, entry, key),
                entry=entry,
                required_output=output if entry.edit == "block" else MapShape(0, output.stride),
            )
            layers = [layer]
            # YOLOv9e adds this map to others, so it must keep its width.
            if any(each.row and each.row.name == "CBFuse" and key in keys_of(each.sources) for each in self.layers):
                layers.append(Layer(f"{key}_width", (new,), make=partial(_restore_width, output.channels)))
            self._splice(position, layers, reroute={key: layers[-1].key}, remove=[key])

    def _insert_before_head(self, entry: Entry) -> None:
        make = partial(self._make, entry, {"widths": self._neck_widths})
        layers, reroute = [], {}
        for key in keys_of(self.layers[-1].sources):
            stride = self._stride(key)
            if stride not in self._backbone_maps:
                raise self._no_place(entry, f"backbone map of stride {stride:g}")
            sources, new = (self._current_key(self._backbone_maps[stride]), key), f"pre_head_{stride:g}"
            layers.append(Layer(new, sources, make=make, entry=entry, required_output=MapShape(0, stride)))
            reroute[key] = new
        self._splice(len(self.layers) - 1, layers, reroute)

    def _insert_after(self, entry: Entry) -> None:
        for key in self._selected(entry):
            if other := self._neck_module_at(key) or self._followed_by.get(key):
                raise self._clash(entry, other, key)
            self._followed_by[key] = entry
            source, new, output = self._current_key(key), f"{key}_after", MapShape(0, self._stride(key))
            layer = Layer(new, (source,), make=partial(self._make, entry, {}), entry=entry, required_output=output)
            self._splice(self._position(source) + 1, [layer], reroute={source: new})

    def _make(self, entry: Entry, offered: Mapping[str, object], *inputs: Shape) -> nn.Module:
        """Make a module from the channels of each of its inputs."""
        return self._builder.construct(entry, [_channels_of(each) for each in inputs], offered)

    def _make_replacement(self, entry: Entry, key: str, inputs: Shape) -> nn.Module:
        """Make a module in the place of the baseline's layer `key`."""
        info, row = self._info[key], self._row(key)
        width, depth = info.output.channels, self._builder.parser.depth_of(row)
        # A layer such as Upsample or Concat has no width of its own, and passes on whatever it is given now.
        old_inputs = [self._info[source].output for source in keys_of(self._originals[key].sources)]
        if not info.stated_width and width == _total_channels(old_inputs):
            width = _total_channels(inputs)
        stride = max(round(info.output.stride / maps_in(inputs)[0].stride), 1)

        def make(in_channels: object, repeats: int) -> nn.Module:
            offered = {"n": repeats, "depth": repeats, "shortcut": info.shortcut, "stride": stride}
            return self._builder.construct(entry, (in_channels, width), offered)

        if info.is_stack:
            return nn.Sequential(make(_channels_of(inputs), 1), *(make(width, 1) for _ in range(depth - 1)))
        return make(_channels_of(inputs), depth)

    def _make_neck_block(
        self, site: str, inputs: int, outputs: int, level: int, depth: int | None = None, shortcut: bool = False
    ) -> nn.Module:
        """Make the model's `block` module for a neck module, or else the kind of block that the baseline's neck has."""
        parser, stride = self._builder.parser, 2**level
        row = self._row(self._block_before(self._head_inputs.get(stride, self._head_inputs[8])))
        depth = depth or parser.depth_of(row)
        if entry := next((each for each in self._block_modules if _covers(each, site, stride)), None):
            offered = {"n": depth, "depth": depth, "shortcut": shortcut}
            make = partial(self._builder.construct, entry, (inputs, outputs), offered)
            layer = Layer(site, (), make=lambda _: make(), entry=entry, required_output=MapShape(outputs, stride))
        elif row.name in ("C2", "C2f", "C3"):
            return parser.class_of(row)(inputs, outputs, depth, shortcut)
        else:
            layer = Layer(site, (), row._replace(width=outputs))
        module, _ = self._builder.build_layer(layer, [MapShape(inputs, stride)])
        return module

    def _selected(self, entry: Entry) -> list[str]:
        """Return the keys of the layers that a module names by their number or class."""
        head, keys = self.layers[-1], []
        rows = {key: self._row(key) for key in self._originals if self._sites[key] in entry.sites}
        for layer in entry.layers:
            wanted = self._backbone_end if layer == END_OF_BACKBONE else layer
            if str(wanted) == head.key or (head.row and wanted == head.row.name):
                raise UserError(f"Module '{entry.name}': layer {head.key} is the head. Change it with `slot: head`.")
            if isinstance(wanted, int):
                if str(wanted) not in self._originals:
                    raise self._no_place(entry, f"layer {wanted}")
                keys.append(str(wanted))
            elif found := [key for key, row in rows.items() if wanted in (row.name, row.name.rpartition(".")[2])]:
                keys += found
            else:
                names = ", ".join(dict.fromkeys(row.name for row in rows.values()))
                raise self._no_place(entry, f"{wanted} in its {' or '.join(entry.sites)} layers. They are: {names}")
        return list(dict.fromkeys(keys))

    def _block_before(self, key: str) -> str:
        """Find the neck's block that makes a map of the head. In a fork, attention layers often follow that block."""
        chain = [key]
        while True:
            (source,) = self._originals[chain[-1]].sources
            if not isinstance(source, str) or self._info[source].output != self._info[key].output:
                break
            chain.append(source)
        blocks = [each for each in chain if self._info[each].is_block]
        with_width = [each for each in chain if self._info[each].stated_width]
        return (blocks or with_width or chain)[0]

    def _levels(self, entry: Entry, by_stride: Mapping[float, str], strides: Sequence[int], place: str) -> list[str]:
        """Return the key of the map at each stride. If one is missing, say that the baseline has no such `place`."""
        if not all(stride in by_stride for stride in strides):
            raise self._no_place(entry, place)
        return [by_stride[stride] for stride in strides]

    def _splice(
        self, position: int, new: Sequence[Layer], reroute: Mapping[str, str], remove: Sequence[str] = ()
    ) -> None:
        """Put new layers at a position. A later layer that read a key of `reroute` now reads that key's value."""
        keys = {key: reroute.get(key, key) for layer in self.layers for key in keys_of(layer.sources)}
        later = [layer for layer in self.layers[position:] if layer.key not in remove]
        rerouted = [replace(layer, sources=tuple(gather(layer.sources, keys))) for layer in later]
        self.layers[position:] = [*new, *rerouted]

    def _keys_in(self, site: str) -> list[str]:
        return [key for key in self._sites if self._sites[key] == site]

    def _current_key(self, key: str) -> str:
        return f"{key}_new" if key in self._replaced_by else key

    def _neck_module_at(self, key: str) -> Entry | None:
        """Return the module that has replaced the half of the neck in which a layer was, if any has."""
        entry = self._replaced_by.get(key)
        return entry if entry and entry.edit in _NECK_HALVES else None

    def _position(self, key: str) -> int:
        return [layer.key for layer in self.layers].index(key)

    def _row(self, key: str) -> YamlRow:
        row = self._originals[key].row
        assert row
        return row

    def _stride(self, key: str) -> float:
        """Return the stride of a layer's output, or 0 for a layer that returns several maps."""
        output = self._info[key].output
        return output.stride if isinstance(output, MapShape) else 0

    def _channels(self, key: str) -> int:
        return self._info[key].output.channels

    def _no_place(self, entry: Entry, place: str) -> UserError:
        return UserError(f"Module '{entry.name}' has no place in {self._baseline_name}, which has no {place}.")

    def _clash(self, entry: Entry, other: Entry, key: str) -> UserError:
        return UserError(
            f"{other.name} and {entry.name} cannot be combined, because both change layer {key} of "
            f"{self._baseline_name}. To compare them as alternatives, use `design: one-at-a-time`."
        )


def _covers(block_module: Entry, site: str, stride: float) -> bool:
    return site in block_module.sites and (site, stride) not in block_module.skips


def _make_index(index: int, _: Shape) -> nn.Module:
    return modules.Index(index)


def _restore_width(channels: int, given: MapShape) -> nn.Module:
    return nn.Identity() if given.channels == channels else modules.Conv(given.channels, channels, 1)


def _channels_of(shape: Shape) -> Any:
    """Return a map's channels, or a tuple of them for a list of maps."""
    return tuple(map(_channels_of, shape)) if isinstance(shape, list) else shape.channels


def _total_channels(shape: Shape) -> int:
    return sum(each.channels for each in maps_in(shape))
