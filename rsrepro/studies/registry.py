"""Gather the modules and models that a study file names, as it is read."""

import re
from pathlib import Path

from rsrepro.catalog.built_in import BASELINE
from rsrepro.catalog.entry import END_OF_BACKBONE, LOSS_SLOTS
from rsrepro.catalog.model import Model, named_network
from rsrepro.catalog.names import describe, resolve_model
from rsrepro.catalog.revisions import source_of
from rsrepro.catalog.spec import (
    BUILT_IN_MODULES,
    Control,
    Custom,
    ModelSpec,
    Placed,
    RecipeChange,
    UserBlock,
    Variant,
    Weights,
    read_user_block,
)
from rsrepro.catalog.user_code import default_of, find_class
from rsrepro.catalog.yaml_config import stock_layers
from rsrepro.errors import UserError, within
from rsrepro.files import file_sha256
from rsrepro.studies.recipe import Recipe, Value, changed
from rsrepro.studies.study import Row
from rsrepro.studies.study_file import ModuleEntry, StudyFile
from rsrepro.workspace import Workspace


class ModelRegistry:
    """The modules and models of one study. It grows as the study's rows are made.

    Attributes:
        baseline: The baseline's canonical name.
        baseline_label: Its label in the tables.
        custom: The study's own modules and networks, by name.
        modules: The labels of the modules that get a column of check marks, by name.
        specs: The model of every row so far, by canonical name.
    """

    def __init__(self, file: StudyFile, folder: Path, workspace: Workspace | None) -> None:
        self.custom: dict[str, Custom] = {}
        self.modules: dict[str, str] = {}
        self.specs: dict[str, ModelSpec] = {}
        self._folder = folder
        self._resolved: dict[tuple[str, str], ModelSpec] = {}
        with within("code"):
            self._code = [path for name in file.code for path in _python_files(self._path(name))]
        with within("weights"):
            self._weights = _read_weights(self._path(file.weights), file.weights, workspace) if file.weights else None
        for name, entry in file.modules.items():
            if entry.model_fields_set - {"label"}:  # With only a label, it is a built-in module as it is.
                with within(f"modules.{name}"):
                    self.custom[name.lower()] = self._read_module(name, entry)
        self.baseline = BASELINE.name  # The study's baseline may itself be named by its modules alone.
        with within("baseline"):
            self.baseline = self.row(file.baseline or (file.rows[0].model if file.rows else BASELINE.name)).model
        with within("baseline_label"):
            self.baseline_label = _baseline_label(file.baseline_label, self.model(self.baseline))
        for name, entry in file.modules.items():
            with within(f"modules.{name}"):
                self._add_module(name, entry.label)

    def resolve(self, name: str, baseline: str = "") -> ModelSpec:
        """Find the model that a name means. A name that has only modules adds them to the study's baseline."""
        baseline = baseline or self.baseline
        if (name, baseline) not in self._resolved:
            spec = resolve_model(name, self.custom.values(), baseline, self._folder, self._code)
            self.custom |= {part.name: part for part in spec.custom}
            self._resolved[name, baseline] = spec
        return self._resolved[name, baseline]

    def model(self, name: str) -> Model:
        return describe(self.resolve(name))

    def row(self, name: str, label: str = "", *, pretrained: bool = True) -> Row:
        """Make a table's row, and keep its model. With `pretrained`, it starts from the study's weights, if any."""
        spec = self.resolve(name)
        self.specs.setdefault(spec.name, spec.model_copy(update={"weights": self._weights}) if pretrained else spec)
        _check_label(label, describe(spec))
        return Row(label=label or describe(spec).label, model=spec.name)

    def ablation_row(self, name: str, label: str = "") -> Row:
        """Make a row that its check marks describe in full."""
        if (modules := self.added_modules(name)) is None or not set(modules) <= self.modules.keys():
            raise UserError(
                f"An ablation's row is {self.baseline} with some of the study's modules, and {name} is not."
            )
        modules = tuple(module for module in self.modules if module in modules)
        plain = " + ".join([self.baseline_label, *(self.modules[module] for module in modules)])
        row = self.row(name, label)
        return row.model_copy(update={"label": row.label if label else plain, "modules": modules})

    def added_modules(self, name: str) -> tuple[str, ...] | None:
        """Return the modules that a model adds to the baseline, or None if it is not the baseline with modules."""
        model, baseline = self.model(name), self.model(self.baseline)
        if model.network != baseline.network or not set(baseline.module_names) <= set(model.module_names):
            return None
        return tuple(module for module in model.module_names if module not in baseline.module_names)

    def control_row(self, proposed: str) -> Row | None:
        """Make the baseline at the FLOPs of the proposed model. There is none if that has the baseline's layers."""
        baseline, model = self.model(self.baseline), self.model(proposed)
        layers = [part.name for part in model.parts if part.edit not in (*LOSS_SLOTS, "recipe")]
        if layers == [baseline.network.name]:
            return None
        if baseline.modules or not baseline.network.is_yaml or "control" in self.custom:
            raise UserError("It needs a baseline of Ultralytics' or a YAML, with no modules, and the name `control`.")
        imgsz = model.settings.get("imgsz")
        label = f"{self.baseline_label} widened to equal FLOPs{f' at {imgsz} px' if imgsz else ''} (control)"
        self.custom["control"] = Control(name="control", label=label, of=self.resolve("+".join(layers)), imgsz=imgsz)
        return self.row(f"{self.baseline}+control")

    def with_setting(self, model: str, key: str, text: str) -> str:
        """Name a model with one recipe value changed."""
        if key in self.model(model).settings:
            raise UserError(f"A module of {model} sets {key} already.")
        settings = _checked_settings({key: text})
        part = RecipeChange(name=_tag(key, settings[key]), label=f"{key}={settings[key]}", settings=settings)
        self.custom[part.name] = part
        return f"{model}+{part.name}"

    def with_option(self, model: str, module: str, key: str, value: object) -> str:
        """Name a model in which one option of a module is changed."""
        parts = {entry.name: entry for entry in self.model(model).parts}
        entry = parts[module]
        part = self.custom.get(module) or _variant(module, module, ModuleEntry())
        if not isinstance(part, Placed):
            raise UserError(f"{module} has no options.")
        python_module, _, attribute = entry.source.partition(":")
        source = part.source if isinstance(part, UserBlock) else source_of(python_module)
        if value == entry.options.get(key, default_of(source, attribute, key)):
            return model  # Its runs are those of the model as it is.
        name, label = f"{module}-{_tag(key, value)}", f"{self.modules[module]} ({key}={value})"
        options = {**part.options, key: value}
        self.custom[name] = part.model_copy(update={"name": name, "label": label, "options": options})
        return "+".join(name if each == module else each for each in parts)

    def _path(self, text: str) -> Path:
        return self._folder / Path(text.replace("\\", "/")).expanduser()

    def _read_module(self, name: str, entry: ModuleEntry) -> Custom:
        """Read a module that sets recipe values, is a class of the user's, or is a variant of a built-in one."""
        label = entry.label or name
        if entry.settings:
            return RecipeChange(name=name.lower(), label=label, settings=_checked_settings(entry.settings))
        code = None
        if entry.class_name and not entry.file:
            code = find_class(entry.class_name, self._code, self._folder)
        if not (code or entry.file):
            return _variant(name, entry.class_name or name, entry)
        if not (entry.edit and entry.class_name):
            missing = "slot, replace or insert_after" if entry.class_name else "class"
            raise UserError(f"A module of your own needs its place, its file and its class. Missing: {missing}.")
        place = {"options": entry.options, "sites": entry.sites, "layers": entry.layers}
        if code:
            return UserBlock(name=name.lower(), label=label, slot=entry.edit, **dict(code), **place)
        path = self._path(entry.file)
        return read_user_block(name, entry.edit, path, entry.class_name, label=label, folder=self._folder, **place)

    def _add_module(self, name: str, label: str) -> None:
        """Give a module a column of check marks."""
        modules = describe(self.resolve(name, baseline=BASELINE.name)).modules
        if len(modules) != 1:
            raise UserError(f"{name} is a whole model. List it under `compare`, and single modules here.")
        if modules[0].name in self.modules:
            raise UserError(f"{modules[0].name} is listed twice.")
        self.modules[modules[0].name] = label or modules[0].label


def _variant(name: str, of: str, entry: ModuleEntry) -> Variant:
    """Make the built-in module or Ultralytics block `of`, with the place and options that an entry gives it."""
    original = BUILT_IN_MODULES.get(of.lower())
    if not original and of not in stock_layers():
        raise UserError(f"{of} is not built in, and a module of your own needs its file and class. Missing: file.")
    if original and original.edit == "p2":
        raise UserError("p2 has no options, and only one place.")
    place = entry if entry.edit or not original else original
    if not place.edit:
        raise UserError(f"Say where {of} goes, with slot, replace or insert_after.")
    has_sites = "sites" in entry.model_fields_set
    by_class = any(isinstance(layer, str) and layer != END_OF_BACKBONE for layer in place.layers)
    if has_sites and place.edit != "block" and not by_class:
        raise UserError(f"`sites` do not apply to {of}. Give its place with replace or insert_after.")
    usual_label = original.label if original and original.name == name.lower() else name
    return Variant(
        name=name.lower(),
        label=entry.label or usual_label,
        of=original.name if original else of,
        slot=place.edit,
        layers=place.layers,
        sites=entry.sites if has_sites else place.sites,
        options=entry.options,
    )


def _checked_settings(texts: dict[str, str]) -> dict[str, Value]:
    recipe = changed(Recipe(), texts)
    return {key: getattr(recipe, key) for key in texts}


def _tag(key: str, value: object) -> str:
    """Write a key and its value as part of a model's name."""
    return re.sub(r"[^\w.-]+", "_", f"{key}-{value}".lower()).rstrip("_")


def _check_label(label: str, model: Model) -> None:
    """Refuse a label that names another network than the one that would run."""
    named, network = named_network(label), model.network
    if not named or named == network or network.fidelity == "own":
        return
    if not network.label.startswith(named.label):  # A short form is fine: HAF-YOLO calls SSD300 SSD.
        raise UserError(
            f"The label {label!r} names {named.label}, but the model that would run is {model.label}. "
            f"To train {named.label}, name it as the model, as in `baseline: {named.name}`."
        )


def _baseline_label(label: str, model: Model) -> str:
    """Add the model's own label to one that would hide it."""
    if not label:
        return model.label
    _check_label(label, model)
    names_it = named_network(label) == model.network or model.label.lower() in label.lower()
    return label if names_it else f"{label} ({model.label})"


def _python_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UserError(f"There is no Python file {path}.")
    if not (files := sorted(path.glob("*.py"))):
        raise UserError(f"There is no Python file in {path}.")
    return files


def _read_weights(path: Path, text: str, workspace: Workspace | None) -> Weights:
    """Find a file, or a run by its folder or id. Of a run, the best epoch's weights are meant."""
    if not path.exists() and workspace and re.fullmatch("[0-9a-f]{4,16}", text):
        runs = sorted(workspace.runs.glob(f"{text}*"))
        if len(runs) != 1:
            raise UserError(
                f"{text} is no file, and {len(runs)} runs have an id that begins so. `status --all` lists ids."
            )
        path = runs[0]
    name = path.name
    if path.is_dir():
        name, path = f"{name}/best.safetensors", path / "best.safetensors"
    if not path.is_file():
        raise UserError(f"There is no file {path}. Weights are never downloaded: give a local file, or a run's id.")
    return Weights(sha256=file_sha256(path), file_name=name, path=path)
