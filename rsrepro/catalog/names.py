"""Turn the name that a user types into one canonical model, with the user's own files that it needs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from pathlib import Path

from rsrepro.catalog.built_in import (
    BASELINE,
    BASELINES,
    ENTRIES,
    FULL_MODELS,
    LOSS_SLOTS,
    READY_MADE,
    STOCK_LOSS,
    Edit,
    Entry,
    find_entries,
)
from rsrepro.catalog.fork import read_fork_yaml
from rsrepro.catalog.spec import (
    Custom,
    ForkYaml,
    ModelSpec,
    UserYaml,
    Variant,
    canonical_name,
    name_of_file,
)
from rsrepro.catalog.user_code import UserCode, find_class
from rsrepro.catalog.yaml_config import is_shipped, local_file, read_config, scale_is_assumed, stock_layers
from rsrepro.errors import UserError

_SLOT_JOBS: dict[Edit, str] = {
    "downsample": "replace the backbone's strided convolutions",
    "block": "replace the C2f blocks",
    "top_down": "replace the top-down half of the neck",
    "bottom_up": "replace the bottom-up half of the neck",
    "pre_head": "sit between the neck and the head",
    "head": "replace the head",
    "box_loss": "replace the box loss",
    "class_loss": "replace the class loss",
    "assigner": "replace the assigner",
}

# A study may give its own parts the names of the ready-made rows, but not those of the papers' models.
_RESERVED = {name for entry in ENTRIES if entry not in READY_MADE for name in (entry.name, *entry.aliases)}


def resolve_model(
    name: str,
    custom: Iterable[Custom] = (),
    baseline: ModelSpec | None = None,
    folder: Path = Path(),
    code: Sequence[Path] = (),
    fork: Path | None = None,
) -> ModelSpec:
    """Find the model that a name such as `yolo11s+fapd+p2` means.

    Args:
        name: A network and its modules, joined by +, in any order and any case. The network may be a model YAML.
        custom: The study's own parts, of which the result keeps those that it uses.
        baseline: The model that the modules are added to, where `name` has no network. The default is YOLOv8n.
        folder: Where a model file is looked for, before those that Ultralytics ships.
        code: The Python files that hold a model file's own classes.
        fork: The fork that builds a model file. A file, or any of `code`, that lies in a fork implies that one.

    Returns:
        The model, with the content of every file of the user's that it needs. None of that code is run.
    """
    own = {part.name: part for part in custom}
    for part in own.values():
        _check_name(part)
    words = split_name(name, folder)
    for index, word in enumerate(words):
        if word.lower().endswith((".yaml", ".yml")):
            words[index] = key = name_of_file(word).lower()
            if in_fork := read_fork_yaml(word, folder, code, fork, own):
                words[index], own[in_fork.name] = in_fork.name, in_fork
            elif key not in own:
                own[key] = read_user_yaml(word, folder, code)
            elif local_file(word, folder) and not _is_read_from(own[key], word, folder):
                raise UserError(f"{word} and a different model would both be called {key}. Rename the file.")
    name = "+".join(words)
    entries = find_entries(name, [part.entry() for part in own.values()])
    if all(entry.edit for entry in entries):
        missing = [part for part in (baseline.parts if baseline else [BASELINE]) if part not in entries]
        entries = [*missing, *entries]
        name = "+".join([*(part.name for part in missing), name])
    return combine(entries, own, name)


def combine(entries: Sequence[Entry], own: Mapping[str, Custom], name: str) -> ModelSpec:
    """Make the model of one network and its modules, or raise a UserError if they cannot be combined.

    Args:
        entries: The network and the modules, in any order.
        own: The study's own parts by name, of which the result keeps those that it uses.
        name: What an error calls the model.
    """
    network, *other_networks = (entry for entry in entries if not entry.edit)
    modules = sorted((entry for entry in entries if entry.edit), key=lambda module: module.name)
    network_edits = [module for module in modules if module.edit != "recipe"]
    if other_networks:
        raise UserError(f"'{name}' joins two whole networks. Name one, then its modules, as in yolov8n+fapd+sdde.")
    if modules and getattr(own.get(network.name), "imported", None):
        raise UserError(f"'{name}': {network.name} was trained elsewhere, and takes no modules.")
    if network_edits and not network.is_yaml:
        raise UserError(f"'{name}': only Ultralytics' models and model files take modules, and not {network.name}.")
    if isinstance(own.get(network.name), ForkYaml):
        if edits := [module.name for module in network_edits if module.edit not in (*LOSS_SLOTS, "stock_loss")]:
            raise UserError(
                f"'{name}': {edits[0]} changes layers, and those of a fork's row are built by the fork. "
                "Such a row takes losses and recipe changes. Put any other change into a model file of the fork."
            )
    elif STOCK_LOSS in modules:
        raise UserError(f"'{name}': {network.name} has the stock loss already. Only a fork's row takes +stock-loss.")
    for first, second in combinations(modules, 2):
        if first.name == second.name:
            raise UserError(f"'{name}' includes {first.name} twice.")
        if job := _shared_job(first, second):
            raise UserError(f"'{name}': {first.name} and {second.name} cannot be combined, because both {job}.")
    parts = [network, *modules]
    model = ModelSpec(name=canonical_name(parts), custom=tuple(own[part.name] for part in parts if part.name in own))
    return model.model_copy(update={"revisions": model.current_revisions()})


def split_name(name: str, folder: Path) -> list[str]:
    """Split a name at each +, except within the path of a file that the name begins with."""
    path = re.match(r".+?\.ya?ml(?=\+|$)", name, re.IGNORECASE)
    if path and local_file(path[0], folder):
        return [path[0], *(word.strip() for word in name[path.end() :].split("+")[1:])]
    return [word.strip() for word in name.split("+")]


def _shared_job(first: Entry, second: Entry) -> str:
    """Say what two modules both do, as far as that shows without the baseline's layers. Empty if they combine."""
    if first.edit != second.edit or not set(first.sites) & set(second.sites):
        return ""
    if first.edit in _SLOT_JOBS:
        return f"{_SLOT_JOBS[first.edit]} (the {first.edit} slot), and a slot holds one module"
    if first.edit == "recipe":
        return next((f"set {key}" for key in first.options if key in second.options), "")
    for layer in first.layers:
        if layer in second.layers:
            verb = "replace" if first.edit == "replace" else "are inserted after"
            return f"{verb} layer {layer}" if isinstance(layer, int) else f"{verb} the {layer}"
    return ""


def _is_read_from(part: Custom, reference: str, folder: Path) -> bool:
    if isinstance(part, ForkYaml) and (file := local_file(reference, folder)):
        return part.text == file.read_text("utf-8-sig", "ignore")
    return isinstance(part, UserYaml) and part.config == read_config(reference, folder)


def _check_name(part: Custom) -> None:
    if not re.fullmatch(r"\w[\w.-]*", part.name):
        raise UserError(f"'{part.name}' cannot name a module or model. Use letters, digits, '-', '_' and '.'.")
    is_itself = isinstance(part, Variant) and part.of == part.name
    if (part.name in _RESERVED and not is_itself) or part.name in (*map(str.lower, FULL_MODELS), *BASELINES):
        raise UserError(f"The name '{part.name}' is taken by another module or model. Give yours a different one.")


def read_user_yaml(reference: str, folder: Path, code: Sequence[Path] = ()) -> UserYaml:
    """Read a model YAML, and record the user's classes that it names.

    Args:
        reference: A path relative to `folder`, or the name of a file that Ultralytics ships.
        folder: The study's folder.
        code: The Python files in which the YAML's own classes are.
    """
    name = name_of_file(reference)
    config, stock = read_config(reference, folder), stock_layers()
    # A file that Ultralytics ships is a baseline, which the user's classes must never change.
    if is_shipped(Path(reference).name, config):
        code = ()
    classes: dict[str, UserCode | None] = {}
    for number, (_, _, layer, _) in enumerate([*config["backbone"], *config["head"]]):
        if "." in layer or layer in classes:  # A dotted name, such as nn.Upsample, is torch's.
            continue
        classes[layer] = find_class(layer, code, folder, is_stock=layer in stock)
        if not classes[layer] and layer not in stock:
            advice = f"nor has {' or '.join(path.name for path in code)}" if code else "and no code was given"
            raise UserError(
                f"{reference}, layer {number}: Ultralytics has no module '{layer}', {advice}. "
                "Name the Python file that defines it with --code, or under `code` in a study."
            )
    label = f"{name} (scale {config['scale']})" if scale_is_assumed(reference, folder) else name
    own = tuple(filter(None, classes.values()))
    return UserYaml(name=name.lower(), label=label, config=config, classes=own, guesses_arguments=False)
