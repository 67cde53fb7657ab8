"""Define every setting that changes what a run learns. Keys and defaults are those of Ultralytics 8.2.0."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from rsrepro.errors import UserError, unknown
from rsrepro.records import Record, list_mistakes
from rsrepro.yaml_reader import Unquoted, typed

Share = Annotated[float, Field(ge=0, le=1)]

ADDED_KEYS = {"max_det": 300, "freeze": 0, "train_fraction": 0.0}
"""Keys that an earlier format lacked, each with the value that its runs had in effect. Never change these values."""

LOADER_KEYS = (
    *("epochs", "imgsz", "batch", "fraction", "train_fraction", "val_period", "mosaic", "mixup", "close_mosaic"),
    *("hsv_h", "hsv_s", "hsv_v", "degrees", "translate", "scale", "shear", "flipud", "fliplr"),
)
"""The keys that decide which batches a run sees."""

Value = bool | int | float | str

# Ultralytics' training keys that a recipe lacks, with the reason for each.
_NOT_NEEDED = {
    "cache": "Images are cached by default, where they fit.",
    "data": "Make a split with `rsrepro split`, and name it with --dataset.",
    "model cfg task mode": "Name models with --model, in a study, or with `rsrepro compare`.",
    "pretrained": "Runs start from random weights, unless you give --weights or a study's `weights`.",
    "seed deterministic": "Choose seeds with --seeds or --seed. Each run draws everything from its seed.",
    "device": "Use --device.",
    "workers": "Use --workers. It does not change a result.",
    "resume": "The same command always continues where it stopped.",
    "project name exist_ok": "Everything is written under --workspace, and a run is named by its content.",
    "patience": "There is no early stop, so that every row gets the same training.",
    "time": "Use --time-limit, which stops without shortening the schedule.",
    "save save_period": "The best and the last weights are always kept. See also --checkpoint-every.",
    "val": "Use val_period. The last epoch is always validated.",
    "split": "A split's test subset is always scored. For other data, use `rsrepro eval`.",
    "plots verbose profile save_json": "`rsrepro report` draws the figures, and `rsrepro export` writes other formats.",
    "conf iou nms agnostic_nms augment": "Scoring has fixed settings, so that all runs can be compared.",
    "half compile channels_last quantize": "The fastest way to train is chosen for each device. Only amp can be set.",
    "single_cls classes": "The classes are those of the split.",
    "rect multi_scale": "Training batches are square and of one size. `scale` varies the size of objects.",
    "copy_paste copy_paste_mode overlap_mask mask_ratio": "It needs masks, and detection has none.",
    "erasing auto_augment dropout": "Ultralytics applies it to classification alone.",
    "pose kobj rle dlog dgrad dlam label_smoothing": "It has no effect on Ultralytics' detection training.",
    "perspective bgr cutmix cls_pw angle distill_model dis": "It cannot be changed here, and keeps its default.",
}


def _frozen_layers(value: object) -> int | str:
    """Give all spellings of the same layers one value: [0, 1, 2] is 3, and None is 0."""
    text = re.sub(r"[\s'\"]", "", str(value))
    if text.isdecimal():
        return int(text)
    if text.lower() in ("none", "null", "false", "[]"):
        return 0
    names = set(text.strip("[]()").rstrip(",").split(","))
    if not (re.search(r"[\[,]", text) and all(re.fullmatch(r"(0|[1-9][0-9]*)(\.\w+)*", name) for name in names)):
        raise ValueError(f"give a number of first layers, such as 10, or a list such as [0,1,22.cv2], not {value}")
    if names == {str(number) for number in range(len(names))}:
        return len(names)
    return f"[{','.join(sorted(names, key=lambda name: (int(name.partition('.')[0]), name)))}]"


class Recipe(Record):
    """The training settings of a run."""

    epochs: PositiveInt = 100
    imgsz: Annotated[int, Field(ge=64, multiple_of=32)] = 640
    batch: PositiveInt = 16
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0  # A class-balanced share of the training and validation images.
    train_fraction: Share = 0.0  # A share of the training images alone. At 0 they follow `fraction`.
    amp: bool = True  # Half precision. It needs CUDA, so it is resolved to false on a CPU.
    val_period: PositiveInt = 1  # Epochs between validations. The last epoch is always validated.
    max_det: PositiveInt = 300  # The most detections kept for one image.
    # The number of first layers that are not trained, or a list of layers such as "[0,1,22.cv2]".
    freeze: Annotated[int | str, BeforeValidator(_frozen_layers)] = 0

    optimizer: Literal["SGD", "Adam", "AdamW"] = "SGD"
    lr0: PositiveFloat = 0.01
    lrf: NonNegativeFloat = 0.01
    cos_lr: bool = False
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.937
    weight_decay: NonNegativeFloat = 0.0005
    nbs: PositiveInt = 64  # Gradients accumulate over about this many images.
    warmup_epochs: NonNegativeFloat = 3.0
    warmup_momentum: Annotated[float, Field(gt=0, lt=1)] = 0.8
    warmup_bias_lr: NonNegativeFloat = 0.1

    box: NonNegativeFloat = 7.5
    cls: NonNegativeFloat = 0.5
    dfl: NonNegativeFloat = 1.5

    mosaic: Share = 1.0
    mixup: Share = 0.0
    close_mosaic: NonNegativeInt = 10  # The last epochs, which have neither mosaic nor mixup.
    hsv_h: Share = 0.015
    hsv_s: Share = 0.7
    hsv_v: Share = 0.4
    degrees: Annotated[float, Field(ge=0, le=180)] = 0.0
    translate: Share = 0.1
    scale: Annotated[float, Field(ge=0, lt=1)] = 0.5
    shear: Annotated[float, Field(ge=0, lt=90)] = 0.0
    flipud: Share = 0.0
    fliplr: Share = 0.5

    # Rules that Ultralytics changed after 8.2.0. Today's are true, 0 and true.
    small_box_floor: bool = False  # Widen sides under 16 px when choosing a box's candidate anchors.
    min_warmup_steps: NonNegativeInt = 100
    carry_gradients: bool = False  # Keep an unfinished accumulation across the end of an epoch.

    def identity(self) -> dict[str, object]:
        """Return what a run's id covers. An added key is left out at its earlier value, so old runs keep their ids."""
        return {key: value for key, value in self if key not in ADDED_KEYS or value != ADDED_KEYS[key]}


def parse_settings(assignments: Iterable[str]) -> dict[str, str]:
    """Parse `KEY=VALUE` texts. As on any command line, the last value of a key counts."""
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes KEY=VALUE, such as epochs=20, not {assignment!r}.")
        settings[key.strip()] = value.strip()
    return settings


def changed(recipe: Recipe, settings: Mapping[str, Value]) -> Recipe:
    """Return a recipe with some values changed, or raise a UserError for a bad key or value."""
    for key in settings:
        if reason := next((reason for keys, reason in _NOT_NEEDED.items() if key in keys.split()), ""):
            raise UserError(f"{key} is a key of Ultralytics' that a recipe does not have. {reason}")
        if key not in Recipe.model_fields:
            raise UserError(unknown("recipe key", key, Recipe.model_fields))
    try:
        return Recipe.model_validate(recipe.model_dump() | {key: _plain(value) for key, value in settings.items()})
    except ValidationError as error:
        raise UserError(f"Bad recipe value for {list_mistakes(error)}") from None


def differences(recipe: Recipe, original: Recipe) -> dict[str, Value]:
    """Return the values of `recipe` that differ from the original's."""
    return {key: value for key, value in recipe if value != getattr(original, key)}


def _plain(value: Value) -> Value:
    """Give all spellings of a number one value, so that equal recipes hash equally: 1e2 is 100, and `off` is 0."""
    if typed(Unquoted(value)) is False:
        return 0
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError):
            number = float(value)
            return int(number) if number.is_integer() else number
    return value
