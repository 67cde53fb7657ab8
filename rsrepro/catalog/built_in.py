"""Describe the modules and networks that models are made of, list the built-in ones, and find them by name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Literal, get_args

from rsrepro.errors import UserError

Slot = Literal["downsample", "block", "top_down", "bottom_up", "pre_head", "head", "box_loss", "class_loss", "assigner"]
"""The named parts of a baseline that a module can replace."""

Edit = Literal[Slot, "replace", "insert_after", "p2", "width", "recipe"]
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
    size_note: str = ""  # Why its size differs from the published one, as a sentence.

    @property
    def is_yaml(self) -> bool:
        return self.source.endswith(".yaml")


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


_BLOCKS = "rsrepro.models.blocks"

_FAPD = Entry("fapd", "FAPD", "description", f"{_BLOCKS}.fapd:FAPD", "downsample")
_MWA = Entry("mwa", "MWA-Net", "description", f"{_BLOCKS}.mwa:MWANet", "block", sites=("backbone", "top_down"))
_ATTENTION_NOTE = (
    "The published figure probably omits the attention products of DyCoMF-Arch, {gflops} GFLOPs in our reconstruction. "
    "The paper names no counter, and the usual one skips them."
)

_PAPERS = (
    Entry("brfm", "BRFM", "description", f"{_BLOCKS}.brfm:BRFM", "bottom_up"),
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
    Entry(
        "rdlgf",
        "RDLGF",
        "description",
        f"{_BLOCKS}.rdlgf:RDLGF",
        "pre_head",
        size_note="The published figure may be about 0.1 GFLOPs too high. The paper names no counter; that of "
        "Ultralytics 8.2.0 scales a 32 px profile by 400, which overcharges the layers behind RDLGF's global pools.",
    ),
    Entry(
        "dycomf",
        "DyCoMF-Arch",
        "description",
        f"{_BLOCKS}.dycomf:DyCoMF",
        "top_down",
        aliases=("dycomf-arch",),
        size_note=_ATTENTION_NOTE.format(gflops=0.16),
    ),
    Entry(
        "dycomf-hyper",
        "DyCoMF-Arch (as Hyper-YOLO)",
        "description",
        f"{_BLOCKS}.dycomf:DyCoMF",
        "top_down",
        options={"like_hyper_yolo": True},
        size_note=_ATTENTION_NOTE.format(gflops=0.33),
    ),
    replace(_MWA, aliases=("mwa-net",)),
    replace(_MWA, name="mwa-all", label="MWA-Net (every C2f)", options={"expansion": 2}, sites=SITES),
    replace(
        _MWA,
        name="mwa-hyper",
        label="MWA-Net (as Hyper-YOLO)",
        options={"expansion": 2},
        sites=SITES,
        skips=(("bottom_up", 32),),
        size_note="In this reading MWA-Net alone is 0.1 M parameters under the published size, which it reaches "
        "beside DyCoMF-Arch.",
    ),
    Entry(
        "sdde",
        "SDDE-Module",
        "description",
        f"{_BLOCKS}.sdde:SDDE",
        "pre_head",
        aliases=("sdde-module",),
        size_note="The published figure probably omits the deformable convolution of SDDE-Module, 0.86 GFLOPs in our "
        "reconstruction. The paper names no counter, and the usual one skips it.",
    ),
)

FULL_MODELS = {
    "FFR-YOLO": ("brfm", "fapd", "rdlgf"),
    "FFR-YOLO-conv": ("brfm", "fapd-conv", "rdlgf"),
    "HAF-YOLO": ("dycomf", "mwa", "sdde"),
    "HAF-YOLO-hyper": ("dycomf-hyper", "mwa-hyper", "sdde"),
}
"""Combinations with a label of their own. Its lower case is their name."""


def _attention(name: str, label: str, attribute: str) -> Entry:
    source = f"{_BLOCKS}.attention:{attribute}"
    return Entry(name, label, "description", source, "insert_after", layers=(END_OF_BACKBONE,))


def _box_loss(name: str, label: str, attribute: str) -> Entry:
    return Entry(name, label, "description", f"{_BLOCKS}.box_losses:{attribute}", "box_loss")


READY_MADE = (
    Entry("p2", "P2 head", "stock", "", "p2"),
    Entry("dysample", "DySample", "description", f"{_BLOCKS}.dysample:DySample", "replace", layers=("Upsample",)),
    _attention("se", "SE", "SE"),
    _attention("cbam", "CBAM", "CBAM"),
    _attention("eca", "ECA", "ECA"),
    _attention("ca", "CA", "CoordinateAttention"),
    _attention("ema", "EMA", "MultiScaleAttention"),
    _attention("simam", "SimAM", "SimAM"),
    _box_loss("giou", "GIoU", "GIoU"),
    _box_loss("diou", "DIoU", "DIoU"),
    _box_loss("eiou", "EIoU", "EIoU"),
    _box_loss("siou", "SIoU", "SIoU"),
    _box_loss("wiou", "WIoU v3", "WiseIoU"),
    _box_loss("inner-iou", "Inner-CIoU", "InnerIoU"),
    _box_loss("nwd", "NWD", "NWD"),
)

MODULES = (*_PAPERS, *READY_MADE)


_COMPARISONS = "rsrepro.models.comparisons"

_COMPARED_BLOCKS = (
    Entry(
        "adown",
        "ADown",
        "stock",
        "rsrepro.models._ultralytics:modules.ADown",
        "downsample",
        size_note="The published GFLOPs fit ADown at three nodes. The paper's text, which we follow, says four.",
    ),
    Entry("eucb", "EUCB", "authors' code", f"{_COMPARISONS}.blocks:eucb", "downsample"),
    Entry("eucb-neck", "EUCB (in the neck)", "authors' code", f"{_COMPARISONS}.blocks:EucbTopDown", "top_down"),
    Entry("ipfa", "IPFA", "description", f"{_COMPARISONS}.blocks:ipfa", "downsample"),
    Entry(
        "sdfm",
        "SDFM",
        "authors' code",
        f"{_COMPARISONS}.blocks:Sdfm",
        "pre_head",
        size_note="The published figure may be about 0.2 GFLOPs too high. The paper names no counter; that of "
        "Ultralytics 8.2.0 scales a 32 px profile by 400, which overcharges the layers behind SDFM's global pools.",
    ),
    Entry(
        "lgag",
        "LGAG",
        "authors' code",
        f"{_COMPARISONS}.blocks:Lgag",
        "pre_head",
        no_verdict="LGAG as its authors designed it is far from the published size",
        size_note="LGAG as its authors designed it adds only 0.01 M parameters, so the paper ran something heavier.",
    ),
    Entry("bifpn-concat", "BiFPN_Concat", "description", f"{_COMPARISONS}.blocks:BifpnConcat", "pre_head"),
)

_SSD_PARAMETERS = "The published 24.1 M parameters are those of SSD with four classes."

_TORCHVISION = (
    Entry(
        "faster-rcnn-vgg16",
        "Faster R-CNN (VGG16)",
        "stock",
        f"{_COMPARISONS}.torchvision_models:faster_rcnn_vgg16",
        size_note="The published GFLOPs fit the 600 regions proposed in training. We count the 300 of testing. "
        "No class count gives the published parameters.",
    ),
    Entry(
        "faster-rcnn-r18",
        "Faster R-CNN (ResNet-18)",
        "approximation",
        f"{_COMPARISONS}.torchvision_models:faster_rcnn_r18",
        size_note="The paper names no backbone, and none that we tried gives the published size.",
    ),
    Entry("ssd", "SSD", "stock", f"{_COMPARISONS}.torchvision_models:ssd_vgg16", size_note=_SSD_PARAMETERS),
    Entry(
        "ssd300",
        "SSD300",
        "stock",
        f"{_COMPARISONS}.torchvision_models:ssd300",
        size_note=f"{_SSD_PARAMETERS} The published GFLOPs are near its multiply-adds, which are half of ours.",
    ),
)

_REBUILT = (
    Entry("yolov7-tiny", "YOLOv7-tiny", "authors' code", f"{_COMPARISONS}.yolov7:yolov7_tiny"),
    Entry(
        "hyper-yolo",
        "Hyper-YOLO",
        "authors' code",
        f"{_COMPARISONS}.hyper_yolo:hyper_yolo",
        size_note="The published figure probably omits the hypergraph's distance and neighbour products, 2.0 GFLOPs. "
        "The paper names no counter, and the usual one skips them.",
    ),
    Entry(
        "ffca-yolo",
        "FFCA-YOLO",
        "authors' code",
        f"{_COMPARISONS}.ffca_yolo:FfcaYolo",
        no_verdict="FFCA-YOLO as its authors released it is far from the published size",
        size_note="This is the released network. The paper ran an undescribed variant, or counted at another size.",
    ),
    Entry(
        "aapw-yolo",
        "AAPW-YOLO",
        "approximation",
        f"{_COMPARISONS}.aapw_yolo:aapw_yolo",
        size_note="Its own abstract puts it 30% below YOLOv8n's parameters, and the published row puts it above.",
    ),
    Entry(
        "yolo-tla",
        "YOLO-TLA",
        "approximation",
        f"{_COMPARISONS}.yolov5n_variants:yolo_tla",
        size_note="Its authors report 9.49 M parameters at the s scale. We build it at the n scale, which is nearer.",
    ),
    Entry(
        "ms-yolov7",
        "MS-YOLOv7",
        "approximation",
        f"{_COMPARISONS}.yolov7:MsYolov7",
        size_note="YOLOv7-tiny with a fourth head alone already exceeds the published GFLOPs.",
    ),
    Entry(
        "yolo-drs",
        "YOLO-DRS",
        "approximation",
        f"{_COMPARISONS}.yolov5n_variants:yolo_drs",
        size_note="The published size lies between those of its n and s scales. We build the n scale.",
    ),
)


_ULTRALYTICS = tuple(
    BASELINES[name]
    for name in (
        *("yolov3-tiny", "yolov5n", "yolov6n", "yolov9t", "yolov10n", "yolov10s"),
        *("yolo11n", "yolo11s", "yolo12n", "yolo12s", "yolo26n"),
    )
)

COMPARISON_MODELS: tuple[Entry, ...] = (*_COMPARED_BLOCKS, *_TORCHVISION, *_ULTRALYTICS, *_REBUILT)

ENTRIES = (BASELINE, *MODULES, *COMPARISON_MODELS)
"""The papers' models, and every built-in module."""

BUILT_IN = {name: entry for entry in (*BASELINES.values(), *ENTRIES) for name in (entry.name, *entry.aliases)}
"""Every built-in entry, by its name and by each of its aliases."""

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
    # Another scale or version is another network, so a near spelling of one is never suggested.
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
