"""Describe the modules and networks that models are made of, list the built-in ones, and find them by name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any, Literal, get_args

from rsrepro.errors import UserError

Slot = Literal["downsample", "block", "top_down", "bottom_up", "pre_head", "head", "box_loss", "class_loss", "assigner"]
"""The named parts of a baseline that a module can replace."""

Edit = Literal[Slot, "replace", "insert_after", "p2", "no-p5", "width", "recipe", "stock_loss"]
"""Everything that a module can do to a baseline."""

Site = Literal["backbone", "top_down", "bottom_up"]
"""The three sections of a baseline, in which `replace` and the `block` slot look for layers."""

Fidelity = Literal["stock", "authors' code", "description", "approximation", "own"]
"""What an implementation follows, surest first. A model has the last grade that any of its parts has."""

SITES: tuple[Site, ...] = get_args(Site)
LOSS_SLOTS: tuple[Slot, ...] = ("box_loss", "class_loss", "assigner")
END_OF_BACKBONE = "backbone"  # Stands for the number of the backbone's last layer.

FIDELITY_MEANINGS: dict[Fidelity, str] = {
    "stock": "Ultralytics' or torchvision's own parts",
    "authors' code": "written to match the code that its authors released",
    "description": "rebuilt from a published description, with no code to check against",
    "approximation": "its structure is not published in enough detail, so parts of it are our guess",
    "own": "defined by the study",
}


@dataclass(frozen=True)
class Entry:
    """A module that edits a baseline or, with no `edit`, a whole network.

    `source` is "module:attribute", so that the catalog needs no torch. A module is made as its edit requires (see
    models/edits.py), and a network as `source(num_classes, recipe)`, giving a Detector. Both also get `options`.
    A network whose `source` is a model YAML is built by Ultralytics' parser, and only such a network takes edits.
    """

    name: str
    label: str
    fidelity: Fidelity
    source: str
    edit: Edit | None = None
    options: Mapping[str, object] = field(default_factory=dict)
    sites: tuple[Site, ...] = SITES
    layers: tuple[int | str, ...] = ()  # For `replace` and `insert_after`: the baseline's numbers, or class names.
    skips: tuple[tuple[Site, int], ...] = ()  # The sites and strides whose block the `block` slot leaves alone.
    aliases: tuple[str, ...] = ()
    no_verdict: str = ""  # Why its published gain cannot be judged, as a clause. Approximations need not say.

    @property
    def is_yaml(self) -> bool:
        return self.source.endswith(".yaml")

    @property
    def size_note(self) -> str:
        """Say why its size differs from the published one. Empty if it does not."""
        return "" if self.fidelity == "own" else _SIZE_NOTES.get(self.name, "")


# Each pattern with the scales that fill it. A test compares this with Ultralytics' folder of model files.
FAMILIES = {
    "yolov3{}": ("", "-spp", "-tiny"),
    **dict.fromkeys(("yolov5{}", "yolov5{}-p6", "yolov6{}"), "nsmlx"),
    **dict.fromkeys(("yolov8{}", "yolov8{}-p2", "yolov8{}-p6", "yolov8{}-rtdetr"), "nsmlx"),
    **dict.fromkeys(("yolov8{}-ghost", "yolov8{}-ghost-p2", "yolov8{}-ghost-p6"), "nsmlx"),
    "yolov9{}": "tsmce",
    "yolov10{}": "nsmblx",
    **dict.fromkeys(("yolo11{}", "yolo12{}", "yolo26{}", "yolo26{}-p2", "yolo26{}-p6"), "nsmlx"),
    "rtdetr-{}": ("l", "x", "resnet50", "resnet101"),
}


def _baseline(name: str) -> Entry:
    """Describe a model that Ultralytics ships, with the other spellings of its name."""
    label = re.sub(r"-p\d", lambda level: level[0].upper(), name).replace("yolo", "YOLO").replace("rtdetr", "RT-DETR")
    spellings = {
        re.sub(r"^yolo(?=\d)", "yolov", name),  # Papers write YOLOv11n.
        re.sub(r"^(yolov[58].)-p6$", r"\g<1>6", name),
        re.sub(r"^(yolov3.*|yolov5.)$", r"\1u", name),  # Ultralytics calls its anchor-free weights so.
        re.sub(r"^yolov8n$", "yolov8", name),  # As both papers call it.
    }
    return Entry(name, label, "stock", f"{name}.yaml", aliases=tuple(sorted(spellings - {name})))


_BASELINE_NAMES = [pattern.format(scale) for pattern, scales in FAMILIES.items() for scale in scales]
BASELINES = {name: _baseline(name) for name in _BASELINE_NAMES}
BASELINE = BASELINES["yolov8n"]
"""The baseline of a model whose name gives none."""


def _block(name: str, label: str, source: str, edit: Edit, **details: Any) -> Entry:
    """Describe a module in models/blocks. Each of those is rebuilt from a paper's text."""
    return Entry(name, label, "description", f"rsrepro.models.blocks.{source}", edit, **details)


def _compared(name: str, label: str, fidelity: Fidelity, source: str, **details: Any) -> Entry:
    """Describe a module or network in models/comparisons."""
    return Entry(name, label, fidelity, f"rsrepro.models.comparisons.{source}", **details)


_FAPD = _block("fapd", "FAPD", "fapd:FAPD", "downsample")
_DYCOMF = _block("dycomf", "DyCoMF-Arch", "dycomf:DyCoMF", "top_down")
_MWA_ALL = _block("mwa-all", "MWA-Net (every C2f)", "mwa:MWANet", "block", options={"expansion": 2})

_PAPER_MODULES = (
    _block("brfm", "BRFM", "brfm:BRFM", "bottom_up"),
    replace(_FAPD, aliases=("fapd-haar",)),
    replace(_FAPD, name="fapd-db4", label="FAPD (Daubechies-4)", options={"wavelet": "db4"}),
    replace(_FAPD, name="fapd-sym4", label="FAPD (Symlets-4)", options={"wavelet": "sym4"}),
    replace(_FAPD, name="fapd-conv", label="FAPD (extra convolution)", options={"widen": 1, "final_conv": True}),
    replace(
        _FAPD,
        name="fapd-literal",
        label="FAPD (literal width)",
        options={"widen": 1},
        no_verdict="FAPD at the width that the paper's text gives is far from the published size",
    ),
    _block("rdlgf", "RDLGF", "rdlgf:RDLGF", "pre_head"),
    replace(_DYCOMF, aliases=("dycomf-arch",)),
    replace(_DYCOMF, name="dycomf-hyper", label="DyCoMF-Arch (as Hyper-YOLO)", options={"like_hyper_yolo": True}),
    _block("mwa", "MWA-Net", "mwa:MWANet", "block", sites=("backbone", "top_down"), aliases=("mwa-net",)),
    _MWA_ALL,
    replace(_MWA_ALL, name="mwa-hyper", label="MWA-Net (as Hyper-YOLO)", skips=(("bottom_up", 32),)),
    _block("sdde", "SDDE-Module", "sdde:SDDE", "pre_head", aliases=("sdde-module",)),
)

FULL_MODELS = {
    "FFR-YOLO": ("brfm", "fapd", "rdlgf"),
    "FFR-YOLO-conv": ("brfm", "fapd-conv", "rdlgf"),
    "HAF-YOLO": ("dycomf", "mwa", "sdde"),
    "HAF-YOLO-hyper": ("dycomf-hyper", "mwa-hyper", "sdde"),
}
"""Combinations with a label of their own. Its lower case is their name."""

READY_MADE = (
    Entry("p2", "P2 head", "stock", "", "p2"),
    Entry("no-p5", "No P5 head", "stock", "", "no-p5"),
    _block("dysample", "DySample", "dysample:DySample", "replace", layers=("Upsample",)),
    _block("se", "SE", "attention:SE", "insert_after", layers=(END_OF_BACKBONE,)),
    _block("cbam", "CBAM", "attention:CBAM", "insert_after", layers=(END_OF_BACKBONE,)),
    _block("eca", "ECA", "attention:ECA", "insert_after", layers=(END_OF_BACKBONE,)),
    _block("ca", "CA", "attention:CoordinateAttention", "insert_after", layers=(END_OF_BACKBONE,)),
    _block("ema", "EMA", "attention:MultiScaleAttention", "insert_after", layers=(END_OF_BACKBONE,)),
    _block("simam", "SimAM", "attention:SimAM", "insert_after", layers=(END_OF_BACKBONE,)),
    _block("giou", "GIoU", "box_losses:GIoU", "box_loss"),
    _block("diou", "DIoU", "box_losses:DIoU", "box_loss"),
    _block("eiou", "EIoU", "box_losses:EIoU", "box_loss"),
    _block("siou", "SIoU", "box_losses:SIoU", "box_loss"),
    _block("wiou", "WIoU v3", "box_losses:WiseIoU", "box_loss"),
    _block("inner-iou", "Inner-CIoU", "box_losses:InnerIoU", "box_loss"),
    _block("nwd", "NWD", "box_losses:NWD", "box_loss"),
)
"""The modules that papers on YOLO usually compare with."""

COMPARISON_MODELS = (
    Entry("adown", "ADown", "stock", "rsrepro.models._ultralytics:modules.ADown", "downsample"),
    _compared("eucb", "EUCB", "authors' code", "blocks:eucb", edit="downsample"),
    _compared("eucb-neck", "EUCB (in the neck)", "authors' code", "blocks:EucbTopDown", edit="top_down"),
    _compared("ipfa", "IPFA", "description", "blocks:ipfa", edit="downsample"),
    _compared("sdfm", "SDFM", "authors' code", "blocks:Sdfm", edit="pre_head"),
    _compared(
        "lgag",
        "LGAG",
        "authors' code",
        "blocks:Lgag",
        edit="pre_head",
        no_verdict="LGAG as its authors designed it is far from the published size",
    ),
    _compared("bifpn-concat", "BiFPN_Concat", "description", "blocks:BifpnConcat", edit="pre_head"),
    _compared("faster-rcnn-vgg16", "Faster R-CNN (VGG16)", "stock", "torchvision_models:faster_rcnn_vgg16"),
    _compared("faster-rcnn-r18", "Faster R-CNN (ResNet-18)", "approximation", "torchvision_models:faster_rcnn_r18"),
    _compared("ssd", "SSD", "stock", "torchvision_models:ssd_vgg16"),
    _compared("ssd300", "SSD300", "stock", "torchvision_models:ssd300"),
    *(BASELINES[name] for name in ("yolov3-tiny", "yolov5n", "yolov6n", "yolov9t", "yolov10n", "yolov10s")),
    *(BASELINES[name] for name in ("yolo11n", "yolo11s", "yolo12n", "yolo12s", "yolo26n")),
    _compared("yolov7-tiny", "YOLOv7-tiny", "authors' code", "yolov7:yolov7_tiny"),
    _compared("hyper-yolo", "Hyper-YOLO", "authors' code", "hyper_yolo:hyper_yolo"),
    _compared(
        "ffca-yolo",
        "FFCA-YOLO",
        "authors' code",
        "ffca_yolo:FfcaYolo",
        no_verdict="FFCA-YOLO as its authors released it is far from the published size",
    ),
    _compared("aapw-yolo", "AAPW-YOLO", "approximation", "aapw_yolo:aapw_yolo"),
    _compared("yolo-tla", "YOLO-TLA", "approximation", "yolov5n_variants:yolo_tla"),
    _compared("ms-yolov7", "MS-YOLOv7", "approximation", "yolov7:MsYolov7"),
    _compared("yolo-drs", "YOLO-DRS", "approximation", "yolov5n_variants:yolo_drs"),
)
"""The modules and networks that the two papers compare with."""

ENTRIES = (BASELINE, *_PAPER_MODULES, *READY_MADE, *COMPARISON_MODELS)
"""The papers' models, and every built-in module."""

STOCK_LOSS = Entry("stock-loss", "stock loss", "stock", "", "stock_loss")
"""Gives a fork's row the loss of the stock rows."""

BUILT_IN = {name: each for each in (*BASELINES.values(), *ENTRIES, STOCK_LOSS) for name in (each.name, *each.aliases)}
"""Every built-in entry, by its name and by each of its aliases."""

_OMITTED = (
    "The published figure probably omits {}, {} GFLOPs in our reconstruction. "
    "The paper names no counter, and the usual one skips {}."
)
_OVERCHARGED = (
    "The published figure may be about {} GFLOPs too high. The paper names no counter; that of "
    "Ultralytics 8.2.0 scales a 32 px profile by 400, which overcharges the layers behind {}'s global pools."
)
_SSD_PARAMETERS = "The published 24.1 M parameters are those of SSD with four classes."
_SIZE_NOTES = {
    "rdlgf": _OVERCHARGED.format(0.1, "RDLGF"),
    "dycomf": _OMITTED.format("the attention products of DyCoMF-Arch", 0.16, "them"),
    "dycomf-hyper": _OMITTED.format("the attention products of DyCoMF-Arch", 0.33, "them"),
    "mwa-hyper": "In this reading MWA-Net alone is 0.1 M parameters under the published size, which it reaches "
    "beside DyCoMF-Arch.",
    "sdde": _OMITTED.format("the deformable convolution of SDDE-Module", 0.86, "it"),
    "adown": "The published GFLOPs fit ADown at three nodes. The paper's text, which we follow, says four.",
    "sdfm": _OVERCHARGED.format(0.2, "SDFM"),
    "lgag": "LGAG as its authors designed it adds only 0.01 M parameters, so the paper ran something heavier.",
    "faster-rcnn-vgg16": "The published GFLOPs fit the 600 regions proposed in training. We count the 300 of testing. "
    "No class count gives the published parameters.",
    "faster-rcnn-r18": "The paper names no backbone, and none that we tried gives the published size.",
    "ssd": _SSD_PARAMETERS,
    "ssd300": f"{_SSD_PARAMETERS} The published GFLOPs are near its multiply-adds, which are half of ours.",
    "hyper-yolo": "The published figure probably omits the hypergraph's distance and neighbour products, 2.0 GFLOPs. "
    "The paper names no counter, and the usual one skips them.",
    "ffca-yolo": "This is the released network. The paper ran an undescribed variant, or counted at another size.",
    "aapw-yolo": "Its own abstract puts it 30% below YOLOv8n's parameters, and the published row puts it above.",
    "yolo-tla": "Its authors report 9.49 M parameters at the s scale. We build it at the n scale, which is nearer.",
    "ms-yolov7": "YOLOv7-tiny with a fourth head alone already exceeds the published GFLOPs.",
    "yolo-drs": "The published size lies between those of its n and s scales. We build the n scale.",
}

_OTHER_TASKS = {
    r"-obb$": "Name the plain model: a split that was made with --oriented gives it an OBB head.",
    r"-world(v2)?$|^yoloe": "Open-vocabulary models need a pretrained text encoder, and cannot be trained here.",
    r"-(seg|pose|cls|sem|depth)$": "Only detection models can be trained here.",
}


def find_entries(name: str, own: Iterable[Entry] = ()) -> list[Entry]:
    """Find the entries that a name joins by +, in its order. The study's `own` entries hide built-in ones."""
    known = BUILT_IN | {entry.name: entry for entry in own}
    full_models = {label.lower(): modules for label, modules in FULL_MODELS.items()}
    entries = []
    for word in name.lower().split("+"):
        if word in full_models:
            entries += [BASELINE, *(known[module] for module in full_models[word])]
        elif word in known:
            entries.append(known[word])
        else:
            place = f" in '{name}'" if "+" in name else ""
            hint = _baseline_hint(word) or _spelling_hint(word, [*known, *full_models])
            raise UserError(f"There is no model or module '{word}'{place}. {hint}")
    return entries


def full_model_label(parts: Sequence[Entry]) -> str:
    """Return the label of a combination that has one, such as FFR-YOLO. It is empty for any other."""
    for label, modules in FULL_MODELS.items():
        if list(parts) == [BASELINE, *(BUILT_IN[module] for module in modules)]:
            return label
    return ""


def _spelling_hint(word: str, names: Iterable[str]) -> str:
    # yolo11n is close in spelling to yolo11s and yolo12n, but is another network. So no baseline is suggested.
    candidates = [name for name in names if not re.match(r"yolov?\d|rtdetr", name)]
    close = get_close_matches(word, candidates, n=1, cutoff=0.7)
    suggestion = f"Did you mean '{close[0]}'? " if close else ""
    return f"{suggestion}`rsrepro models` lists them."


def _baseline_hint(word: str) -> str:
    """Say what to type in place of a word that looks like one of Ultralytics' models. Empty for any other word."""
    if word.endswith(".pt"):
        return f"Name the model without .pt, and give the file as its weights: --weights {word}"
    if not (version := re.match(r"yolov?(\d+)|rt-?detr|yoloe", word)):
        return ""
    for pattern, advice in _OTHER_TASKS.items():
        if re.search(pattern, word):
            return advice
    start = f"yolov?{version[1]}(?![0-9])" if version[1] else "rtdetr"
    if family := [name for name in BASELINES if re.match(start, name)]:
        return f"Ultralytics ships {', '.join(family)}."
    return "Ultralytics ships no such version. Give its model YAML, and the file with its own classes as --code."
