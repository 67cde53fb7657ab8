"""Describe a model, with the parts that a study defines, fully enough to build it without the study's files."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, get_args

from pydantic import Field, JsonValue

from rsrepro.catalog.built_in import (
    BASELINE,
    BASELINES,
    BUILT_IN,
    LOSS_SLOTS,
    READY_MADE,
    SITES,
    Edit,
    Entry,
    Fidelity,
    Site,
    find_entries,
    full_model_label,
)
from rsrepro.catalog.imported import Imported
from rsrepro.catalog.revisions import revisions
from rsrepro.catalog.user_code import UserCode
from rsrepro.catalog.yaml_config import is_shipped, read_config
from rsrepro.records import Record, digest

_PLACE_FIELDS = ("edit", "options", "sites", "layers")


class CustomPart(Record):
    """A part that a study defines. Its `entry()` describes it, and its `identity()` is what a run's id covers."""

    name: str
    label: str
    withheld: str = ""  # In published results, which leave its source out: the hash of its `identity()`.

    def __hash__(self) -> int:
        return hash(self.name)

    def built_in(self) -> Entry | None:
        """Return the built-in entry that this part is under another name, if there is one."""
        return None


class PlacedModule(CustomPart):
    """A module with its place in the network, and the keyword arguments that it is made with."""

    slot: Edit  # Any kind of edit. Stored records know it by this name.
    options: dict[str, JsonValue] = Field(default_factory=dict)
    sites: tuple[Site, ...] = SITES
    layers: tuple[int | str, ...] = ()

    def place_identity(self) -> list[object]:
        return [self.options, sorted(set(self.sites)), *sorted(set(self.layers), key=str)]


class UserBlock(PlacedModule, UserCode):
    """A module from the user's own file."""

    def entry(self) -> Entry:
        source = f"{self.file_name}:{self.attribute}"
        return Entry(self.name, self.label, "own", source, self.slot, self.options, self.sites, self.layers)

    def identity(self) -> object:
        return [self.slot, self.code_identity(), *self.place_identity()]


class Variant(PlacedModule):
    """A built-in module, or a block of Ultralytics', in another place or with other options."""

    of: str

    def original(self) -> Entry:
        """Return the module that it is a variant of."""
        stock = Entry(self.of, self.of, "stock", f"rsrepro.models._ultralytics:modules.{self.of}")
        return BUILT_IN.get(self.of, stock)

    def entry(self) -> Entry:
        original = self.original()
        return replace(
            original,
            name=self.name,
            label=self.label,
            fidelity="own",
            options={**original.options, **self.options},
            edit=self.slot,
            sites=self.sites,
            layers=self.layers,
            aliases=(),
        )

    def identity(self) -> object:
        return [self.slot, self.of, *self.place_identity()]

    def built_in(self) -> Entry | None:
        entry, original = self.entry(), BUILT_IN.get(self.of)
        is_same = original and all(getattr(entry, key) == getattr(original, key) for key in _PLACE_FIELDS)
        return original if is_same else None


class RecipeChange(CustomPart):
    """A module that changes recipe values, and nothing in the network."""

    settings: dict[str, bool | int | float | str]

    def entry(self) -> Entry:
        return Entry(self.name, self.label, "stock", "", "recipe", self.settings)

    def identity(self) -> object:
        return self.settings


class UserYaml(CustomPart):
    """A network from a model YAML, with those of its classes that are the user's own."""

    config: dict[str, Any]
    classes: tuple[UserCode, ...] = ()
    guesses_arguments: bool = True  # True in formats 1 and 2, which guessed where a row is now refused as unclear.
    imported: Imported | None = None

    def entry(self) -> Entry:
        return Entry(self.name, self.label, "own", f"{self.name.removesuffix('.yaml')}.yaml")

    def identity(self) -> object:
        classes = {code.attribute: code.code_identity() for code in self.classes}
        return self.config | {
            section: [[source, repeats, classes.get(name, name), given] for source, repeats, name, given in rows]
            for section in ("backbone", "head")
            if (rows := self.config[section])
        }

    def built_in(self) -> Entry | None:
        return None if self.classes else _baselines_at(self.config["scale"]).get(digest(self.config))

    @property
    def is_stock(self) -> bool:
        """Say whether it is a file that Ultralytics ships, unchanged."""
        return bool(self.built_in()) or (not self.classes and is_shipped(self.name, self.config))


class ForkUse(Record):
    """What running a fork's row once has shown."""

    archive: str  # The fork that was run.
    digest: str  # Of the part of it that the row uses.
    definitions: dict[str, tuple[str, ...]]  # That part's classes and functions, by file.
    definitions_digest: str  # Of their text alone, which can be compared without running anything.
    channels_last: bool  # Whether its code works in that memory layout, which is faster.
    lines: tuple[str, ...]  # What comes from the fork, and then how that differs from a stock row.


class ForkYaml(CustomPart):
    """A network from a model YAML that a fork's own code builds and runs."""

    fork_name: str
    archive: str = Field(pattern="^[0-9a-f]{64}$")  # The SHA-256 of the fork's packed source.
    file_name: str  # As the user gave it, since the fork reads the scale from it.
    own_name: str = ""  # The file's real name, which may lack the scale's letter.
    text: str
    imported: Imported | None = None
    # Not stored: the workspace keeps a copy of the archive.
    packed: bytes | None = Field(None, exclude=True, repr=False)
    package: Path | None = Field(None, exclude=True)

    def entry(self) -> Entry:
        return Entry(self.name, self.label, "own", f"{self.name.removesuffix('.yaml')}.yaml")

    def identity(self) -> object:
        """Return what identifies the whole fork. Once the row has run, its id uses `ForkUse.digest` instead."""
        return [self.archive, self.file_name, self.text]


class Control(CustomPart):
    """A module that widens the baseline until it has the FLOPs of another model."""

    of: "ModelSpec"
    imgsz: int | None = None  # Where a module sets the other model's. FLOPs are equal only at one image size.

    def entry(self) -> Entry:
        return Entry(self.name, self.label, "stock", "", "width")

    def identity(self) -> object:
        return ["width", self.of.network_identity()]


Custom = UserBlock | UserYaml | ForkYaml | Variant | RecipeChange | Control


class Weights(Record):
    """A file of pretrained weights, which is known by its content."""

    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    file_name: str
    path: Path | None = Field(None, exclude=True)  # Not stored: the workspace keeps a copy of the file.


class Observed(Record):
    """What only running a model can tell. The workspace's reads/ keeps each content under its SHA-256."""

    # The files that its code reads. Each is a SHA-256, "present", "absent", or "written" by the code itself.
    files: dict[str, str] = Field(default_factory=dict)
    variables: dict[str, str | None] = Field(default_factory=dict)  # Of the environment. A SHA-256, or None if unset.
    widths: dict[str, int] = Field(default_factory=dict)  # A control's, by layer.
    fork: ForkUse | None = None
    is_scheduled: bool = False  # Its code has a set_epoch. Runs of formats 1 and 2 did not call that method.
    params: int = 0  # As it is trained.
    by: str = ""  # The `builder_digest()` of the rsrepro that observed it.

    def __hash__(self) -> int:
        return hash(self.params)

    @property
    def reads(self) -> list[object]:
        """Return what a run's id covers of the files and variables. It is empty if the code reads none."""
        files = [content for content in self.files.values() if content != "written"]
        return [["reads", files, self.variables]] if files or self.variables else []


class ModelSpec(Record):
    """A network and the modules that edit it.

    Only the name and the study's own parts are stored. What the catalog knows of them is looked up on first use.
    """

    name: str  # Canonical: two spellings of one model have one name.
    custom: tuple[Custom, ...] = ()  # The study's own parts that the name mentions, in its order.
    revisions: tuple[tuple[str, str], ...] = ()  # Of its built-in parts that are not at revision 1, by name.
    oriented: bool = False  # With a head for rotated boxes. The split decides this, so the split's id covers it.
    weights: Weights | None = None
    observed: Observed | None = None  # Set for each run, where `needs_observing`.
    network_name: str = Field("", exclude=True)  # Only in earlier records.

    @cached_property
    def parts(self) -> tuple[Entry, ...]:
        """Return the network, and then its modules by name. A `model_copy` must keep `name` and `custom`."""
        return tuple(find_entries(self.name, [part.entry() for part in self.custom]))

    @property
    def network(self) -> Entry:
        return self.parts[0]

    @property
    def modules(self) -> tuple[Entry, ...]:
        return self.parts[1:]

    @property
    def module_names(self) -> tuple[str, ...]:
        return tuple(module.name for module in self.modules)

    @property
    def control(self) -> Control | None:
        return next((part for part in self.custom if isinstance(part, Control)), None)

    @property
    def fork(self) -> ForkYaml | None:
        return next((part for part in self.custom if isinstance(part, ForkYaml)), None)

    @property
    def imported(self) -> Imported | None:
        """Describe how it was trained, if that was not by us."""
        return next((part.imported for part in self.custom if isinstance(part, UserYaml | ForkYaml)), None)

    @property
    def fork_use(self) -> ForkUse | None:
        return self.observed.fork if self.observed else None

    @property
    def fork_has_changed(self) -> bool:
        """Say whether its fork has been edited since the row was last run, perhaps in a way that does not matter."""
        return bool(self.fork and self.fork_use and self.fork.archive != self.fork_use.archive)

    @property
    def has_fork_loss(self) -> bool:
        return bool(self.fork) and not any(module.edit in (*LOSS_SLOTS, "stock_loss") for module in self.modules)

    @property
    def label(self) -> str:
        if self.control:
            return self.control.label
        return full_model_label(self.parts) or " + ".join(part.label for part in self.parts)

    @property
    def fidelity(self) -> Fidelity:
        return max((part.fidelity for part in self.parts), key=get_args(Fidelity).index)

    @property
    def no_verdict(self) -> str:
        """Say, as a clause, why its published gain cannot be judged. Empty if it can."""
        for part in self.parts:
            if part.no_verdict or part.fidelity == "approximation":
                return part.no_verdict or f"{part.label} is an approximation"
        return ""

    @property
    def settings(self) -> dict[str, Any]:
        """Return the recipe values that its modules set."""
        changes = [part for part in self.custom if isinstance(part, RecipeChange)]
        return {key: value for change in changes for key, value in change.settings.items()}

    @property
    def box_loss(self) -> str:
        """Name the loss on horizontal boxes. Empty for a network that is not one of Ultralytics' YOLOs."""
        if module := self.module("box_loss"):
            return module.label
        if self.has_fork_loss:
            return "the fork's"
        return "CIoU" if self.network.is_yaml and "rtdetr" not in self.network.name else ""

    @property
    def needs_trial(self) -> bool:
        """Say whether it should be tried before training. The papers' own models are covered by our tests."""
        if self.fidelity == "own" or self.control or any(module in READY_MADE for module in self.modules):
            return True
        return bool(self.modules) and self.network != BASELINE

    @property
    def needs_observing(self) -> bool:
        """Say whether its runs' ids depend on what only running it can tell."""
        return not self.imported and bool(self.control or self.fork or self.user_code())

    def module(self, edit: Edit) -> Entry | None:
        """Return its first module that makes this kind of edit."""
        return next((module for module in self.modules if module.edit == edit), None)

    def current_revisions(self) -> tuple[tuple[str, str], ...]:
        """Return what `revisions` would be if the model were planned now."""
        originals = [part.original() for part in self.custom if isinstance(part, Variant)]
        own_code = [] if self.control else self.user_code()
        return revisions([*self.parts, *originals], [name for code in own_code for name in code.imported()])

    def identity(self) -> object:
        """Return JSON-like content that is equal for equal rows of a table, whatever their parts are called."""
        return [self.network_identity(), self.settings] if self.settings else self.network_identity()

    def network_identity(self) -> object:
        """Return what a run's id covers of its model. Changes to the recipe are in the run's recipe instead."""
        if self.imported:
            return self.imported.identity()
        own = {part.name: part for part in self.custom}
        built_in, details = [], list[object]()
        for entry in self.parts:
            part = own.get(entry.name)
            if same := part.built_in() if part else entry:
                built_in.append(same)
            elif isinstance(part, ForkYaml) and self.fork_use:
                details.append(self.fork_use.digest)
            elif part and not isinstance(part, RecipeChange):
                details.append(part.withheld or digest(part.identity()))
        details = [*sorted(details, key=str), *self.revisions]
        if self.observed:
            details += [*self.observed.reads, *["set_epoch"] * self.observed.is_scheduled]
        if self.weights:
            details.append(["weights", self.weights.sha256])
        name = canonical_name(sorted(built_in, key=lambda entry: (bool(entry.edit), entry.name)))
        return [name, *details] if details else name

    def user_code(self) -> list[UserCode]:
        """Return each class of the user's that building this model runs."""
        found: list[UserCode] = []
        for part in self.custom:
            if isinstance(part, Control):
                found += part.of.user_code()
            elif isinstance(part, UserYaml):
                found += part.classes
            elif isinstance(part, UserBlock):
                found.append(part)
        return found


def canonical_name(parts: Sequence[Entry]) -> str:
    """Name a network and its modules, which are in the order of their names."""
    return full_model_label(parts).lower() or "+".join(part.name for part in parts)


@cache
def _baselines_at(scale: str) -> dict[str, Entry]:
    """Return the baselines of one scale, by the hash of their files' content."""
    other_scale = re.compile(rf"yolov?\d+(?!{re.escape(scale)})[nsmlx]")
    entries = [entry for name, entry in BASELINES.items() if not other_scale.match(name)]
    return {digest(read_config(entry.source, folder=None)): entry for entry in reversed(entries)}


def name_of_file(reference: str) -> str:
    """Name a model after its file, without the characters that a model's name cannot hold."""
    return re.sub(r"[^\w.-]", "-", Path(reference).name)
