"""Gather the modules and models that a study file names, as it is read."""

import re
from collections.abc import Sequence
from pathlib import Path

from rsrepro.catalog.built_in import BASELINE, BUILT_IN, END_OF_BACKBONE, LOSS_SLOTS, Entry, find_entries
from rsrepro.catalog.fork import fork_package
from rsrepro.catalog.names import combine, resolve_model
from rsrepro.catalog.spec import Control, Custom, ModelSpec, RecipeChange, UserBlock, Variant, Weights
from rsrepro.catalog.user_code import find_class, read_code
from rsrepro.catalog.yaml_config import stock_layers
from rsrepro.errors import UserError, within
from rsrepro.files import file_sha256
from rsrepro.records import digest
from rsrepro.studies.imported import imported_models
from rsrepro.studies.recipe import Recipe, Value, changed
from rsrepro.studies.study import Row
from rsrepro.studies.study_file import GivenModule, StudyFile
from rsrepro.workspace import Workspace


class ModelRegistry:
    """The modules and models of one study. It grows as the study's rows are made.

    Attributes:
        baseline: The model that gains are measured from.
        baseline_row: Its row, with the label that the study gives it.
        custom: The study's own modules and networks, by name.
        modules: The labels of the modules that get a column of check marks, by name.
        models: The model of every row so far, by canonical name.
        labels: The first label that `rows` or `compare` gives a model, by its name.
        given_labels: Every such pair of a model and a label.
    """

    def __init__(self, file: StudyFile, folder: Path, workspace: Workspace | None) -> None:
        self.custom: dict[str, Custom] = {}
        self.modules: dict[str, str] = {}
        self.models: dict[str, ModelSpec] = {}
        self.labels: dict[str, str] = {}
        self.given_labels: set[tuple[str, str]] = set()
        self._folder = folder
        self._given: dict[str, GivenModule] = {}
        with within("code"):
            self._code = [path for name in file.code for path in _python_files(self._path(name))]
        with within("fork"):
            self._fork = fork_package(self._path(file.fork)) if file.fork else None
        with within("weights"):
            self._weights = _read_weights(self._path(file.weights), file.weights, workspace) if file.weights else None
        self.baseline = resolve_model(BASELINE.name)  # For now: the study's own may use the modules that follow.
        with within("imported"):
            self.custom |= imported_models(file.imported, workspace)
        for name, given in file.modules.items():
            with within(f"modules.{name}"):
                self._add_module(name, given)
        with within("baseline"):
            first = next(((row.model, row.fork) for row in file.rows if file.baseline in ("", row.model)), None)
            self.baseline = self.resolve(*first or [file.baseline or BASELINE.name])
        with within("baseline_label"):
            label = _baseline_label(file.baseline_label, self.baseline)
        self.baseline_row = self.row(self.baseline).model_copy(update={"label": label})

    def resolve(self, name: str, fork: str = "") -> ModelSpec:
        """Find the model that a name means. A name that has only modules adds them to the study's baseline."""
        package = self._path(fork) if fork else self._fork
        model = resolve_model(name, self.custom.values(), self.baseline, self._folder, self._code, package)
        self.custom |= {part.name: part for part in model.custom}
        return model

    def resolve_row(self, name: str) -> ModelSpec:
        """Find a model as `resolve` does, and refuse one that no row has."""
        if (model := self.resolve(name)).name not in self.models:
            raise UserError(f"No row has this model. The rows are {', '.join(self.models)}.")
        return model

    def row(self, model: ModelSpec, label: str = "", *, pretrained: bool = True) -> Row:
        """Make a table's row, and keep its model. With `pretrained`, it starts from the study's weights, if any."""
        check_label(label, model)
        pretrained = pretrained and not model.imported
        self.models.setdefault(model.name, model.model_copy(update={"weights": self._weights if pretrained else None}))
        return Row(label=label or model.label, model=model.name)

    def labelled_row(self, model: ModelSpec, label: str, *, pretrained: bool = True) -> Row:
        """Make a row whose label, if it has one, is the user's. The model then has it in the other tables too."""
        if label:
            self.labels.setdefault(model.name, label)
            self.given_labels.add((model.name, label))
        return self.row(model, label, pretrained=pretrained)

    def ablation_row(self, model: ModelSpec, label: str = "") -> Row:
        """Make a row that its check marks describe in full."""
        added = self.added_modules(model)
        if added is None or not set(added) <= self.modules.keys():
            raise UserError(
                f"An ablation's row is {self.baseline.name} with some of the study's modules, and {model.name} is not."
            )
        ticked = tuple(name for name in self.modules if name in added)
        usual_label = " + ".join([self.baseline_row.label, *(self.modules[name] for name in ticked)])
        return self.row(model, label).model_copy(update={"label": label or usual_label, "modules": ticked})

    def control_row(self, proposed: ModelSpec) -> Row | None:
        """Make the baseline at the FLOPs of the proposed model. There is none if that has the baseline's layers."""
        parts = [part for part in proposed.parts if part.edit not in (*LOSS_SLOTS, "recipe")]
        if parts == [self.baseline.network]:
            return None
        if self.baseline.modules or not self.baseline.network.is_yaml or "control" in self.custom:
            raise UserError("It needs a baseline of Ultralytics' or a YAML, with no modules, and the name `control`.")
        imgsz = proposed.settings.get("imgsz")
        label = f"{self.baseline_row.label} widened to equal FLOPs{f' at {imgsz} px' if imgsz else ''} (control)"
        full_model = combine(parts, self.custom, proposed.name)
        self.custom["control"] = Control(name="control", label=label, of=full_model, imgsz=imgsz)
        return self.row(self.with_modules(self.baseline, ["control"]))

    def added_modules(self, model: ModelSpec) -> list[str] | None:
        """Name the modules that a model adds to the baseline. Return None if it is not the baseline with modules."""
        if not all(part in model.parts for part in self.baseline.parts):
            return None
        return [module.name for module in model.modules if module not in self.baseline.modules]

    def with_modules(self, model: ModelSpec, names: Sequence[str]) -> ModelSpec:
        """Return a model with more modules."""
        own = [part.entry() for part in self.custom.values()]
        added = [entry for name in names for entry in find_entries(name, own)]
        return combine([*model.parts, *added], self.custom, "+".join([model.name, *names]))

    def with_setting(self, model: ModelSpec, key: str, text: str) -> ModelSpec:
        """Return a model with one recipe value changed."""
        settings = _checked_settings({key: text})
        if settings.keys() & model.settings.keys():
            raise UserError(f"A module of {model.name} sets {key} already.")
        (value,) = settings.values()
        name = _tag(key, value)
        self.custom[name] = RecipeChange(name=name, label=f"{key}={value}", settings=settings)
        return self.with_modules(model, [name])

    def with_option(self, model: ModelSpec, module: str, key: str, value: object) -> ModelSpec:
        """Return a model in which a module has another place, or another value of one option.

        The model is returned unchanged if the study gives the module this value already. A value that equals the
        class's default still makes a new model, because the builder may pass another value in place of that default.
        """
        given = self._given[module]
        if given.settings:
            raise UserError(f"{module} has no options. To vary a recipe value, sweep its key alone.")
        own, varied = (self._read_module(module, each) for each in (given, given.changed(key, value)))
        if digest(own.identity()) == digest(varied.identity()):  # Unlike ==, this tells true from 1.
            return model
        name, label = f"{module}-{_tag(key, value)}", f"{self.modules[module]} ({key}={value})"
        part = varied.model_copy(update={"name": name, "label": label})
        if self.custom.setdefault(name, part) != part:  # Values such as "Max" and "max" would share a name.
            name += f"-{digest(value)[:4]}"
            self.custom[name] = part.model_copy(update={"name": name})
        others = [each for each in model.parts if each.name != module]
        return combine([*others, self.custom[name].entry()], self.custom, model.name)

    def _path(self, text: str) -> Path:
        return self._folder / Path(text.replace("\\", "/")).expanduser()

    def _add_module(self, name: str, given: GivenModule) -> None:
        """Read a module, and give it a column of check marks."""
        if given.model_fields_set - {"label"}:  # With only a label, it is a built-in module as it is.
            self.custom[name.lower()] = self._read_module(name, given)
        modules = self.resolve(name).modules
        if len(modules) != 1:
            raise UserError(f"{name} is a whole model. List it under `compare`, and single modules here.")
        if modules[0].name in self.modules:
            raise UserError(f"{modules[0].name} is listed twice.")
        self.modules[modules[0].name] = given.label or modules[0].label
        self._given[modules[0].name] = given

    def _read_module(self, name: str, given: GivenModule) -> Custom:
        """Read a module that sets recipe values, is a class of the user's, or is a variant of a built-in one."""
        label = given.label or name
        if given.settings:
            return RecipeChange(name=name.lower(), label=label, settings=_checked_settings(given.settings))
        code = None
        if given.file:
            code = read_code(self._path(given.file), given.class_name, self._folder)
        elif given.class_name:
            code = find_class(given.class_name, self._code, self._folder)
        if not code:
            return _variant(name, given.class_name or name, given)
        if not (given.edit and given.class_name):
            missing = "slot, replace or insert_after" if given.class_name else "class"
            raise UserError(f"A module of your own needs its place, its file and its class. Missing: {missing}.")
        place = {"slot": given.edit, "options": given.options, "sites": given.sites, "layers": given.layers}
        return UserBlock(name=name.lower(), label=label, **dict(code), **place)


def _variant(name: str, of: str, given: GivenModule) -> Variant:
    """Make the built-in module or Ultralytics block `of`, with the place and options that a study gives it."""
    original = BUILT_IN.get(of.lower())
    if original and not original.edit:  # A whole network is no module.
        original = None
    if not original and of not in stock_layers():
        raise UserError(f"{of} is not built in, and a module of your own needs its file and class. Missing: file.")
    if original and original.edit in ("p2", "no-p5"):
        raise UserError(f"{original.name} has no options, and only one place.")
    place = given if given.edit or not original else original
    if not place.edit:
        raise UserError(f"Say where {of} goes, with slot, replace or insert_after.")
    has_sites = "sites" in given.model_fields_set
    by_class = any(isinstance(layer, str) and layer != END_OF_BACKBONE for layer in place.layers)
    if has_sites and place.edit != "block" and not by_class:
        raise UserError(f"`sites` do not apply to {of}. Give its place with replace or insert_after.")
    usual_label = original.label if original and original.name == name.lower() else name
    return Variant(
        name=name.lower(),
        label=given.label or usual_label,
        of=original.name if original else of,
        slot=place.edit,
        layers=place.layers,
        sites=given.sites if has_sites else place.sites,
        options=given.options,
    )


def _checked_settings(texts: dict[str, str]) -> dict[str, Value]:
    """Check recipe values, and give them their types."""
    recipe = changed(Recipe(), texts)
    # A row's own `fraction` must not cut the scored images, or its gain would compare different ones.
    return {"train_fraction" if key == "fraction" else key: getattr(recipe, key) for key in texts}


def _tag(key: str, value: object) -> str:
    """Write a key and its value as part of a model's name."""
    return re.sub(r"[^\w.-]+", "_", f"{key}-{value}".lower()).rstrip("_")


def _named_network(label: str) -> Entry | None:
    """Return the built-in network that a label begins with, if any."""
    entry = BUILT_IN.get(re.split(r"[\s+(,]", label.strip().lower())[0])
    return entry if entry and not entry.edit else None


def check_label(label: str, model: ModelSpec) -> None:
    """Refuse a label that names another network than the one that would run."""
    named, network = _named_network(label), model.network
    if not named or named == network or network.fidelity == "own":
        return
    if not network.label.startswith(named.label):  # A short form is fine: HAF-YOLO calls SSD300 SSD.
        raise UserError(
            f"The label {label!r} names {named.label}, but the model that would run is {model.label}. "
            f"To train {named.label}, name it as the model, as in `baseline: {named.name}`."
        )


def _baseline_label(label: str, model: ModelSpec) -> str:
    """Add the model's own label to one that would hide it."""
    if not label:
        return model.label
    check_label(label, model)
    names_it = _named_network(label) == model.network or model.label.lower() in label.lower()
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
    if not path.exists() and re.fullmatch("[0-9a-f]{4,16}", text):
        if not workspace:
            raise UserError(f"This command reads no workspace, so it cannot find the run {text}. Give its folder.")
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
