"""Describe one run, and all the runs that a command asked for."""

from collections.abc import Mapping
from functools import cached_property
from itertools import chain, product
from typing import Annotated, Any, Literal

from pydantic import Field

from rsrepro.catalog.spec import ModelSpec, Observed
from rsrepro.records import Record, digest
from rsrepro.splits.info import SplitInfo
from rsrepro.studies.recipe import LOADER_KEYS, Recipe, Value, changed
from rsrepro.studies.study import Study, Table

TRAINING_VERSION = 1
"""Raised when training changes in meaning, never for rounding."""

Purpose = Literal["test", "screen", "confirm"]


def row_recipe(recipe: Recipe, settings: Mapping[str, Value]) -> Recipe:
    """Apply a row's own settings to its study's recipe."""
    if settings.get("train_fraction") == recipe.fraction:  # That is the run without the setting.
        settings = {**settings, "train_fraction": 0}
    return changed(recipe, settings) if settings else recipe


def is_baseline(study: Study, model: str) -> bool:
    """Tell whether a row has the same runs as the baseline. A sweep's row may, if it has the study's own value."""
    specs = (study.models[model], study.models[study.baseline])
    own, baseline = ((spec.network_identity(), row_recipe(study.recipe, spec.settings)) for spec in specs)
    return own == baseline


class RunSpec(Record):
    """Everything that decides the weights of one run."""

    split_id: str
    model: ModelSpec
    recipe: Recipe
    seed: int
    version: int = TRAINING_VERSION
    stored_id: str = ""  # From its request, or from its folder's name.

    @cached_property
    def cohort_id(self) -> str:
        """Return an id that is equal for runs that see the same batches."""
        return digest([self.split_id, [getattr(self.recipe, key) for key in LOADER_KEYS], self.seed, self.version])

    @cached_property
    def variant_id(self) -> str:
        """Return an id that is equal for runs that differ only in their seed, whatever their parts are called."""
        return digest([self.split_id, self.recipe.identity(), self.version, self.model.network_identity()])

    @cached_property
    def id(self) -> str:
        """Return the name of its folder. A run that has none yet is named after its content."""
        if self.stored_id:
            return self.stored_id
        setting = digest([self.split_id, self.recipe.identity(), self.seed, self.version])
        return digest([setting, self.model.network_identity(), *filter(None, [self.widths])])

    @property
    def widths(self) -> dict[str, int]:
        """Return the widths that were found for a control. Any other model has none."""
        return self.model.observed.widths if self.model.observed else {}


class RowRuns(Record):
    """The runs of one model on one dataset."""

    ids: dict[int, Annotated[str, Field(pattern="^[0-9a-f]{16}$")]] = Field(default_factory=dict)  # By seed.
    observed: Observed | None = None


class Request(Record):
    """The tables that one command asked for, with their splits, seeds and recipe."""

    paper: str  # What `--study` was given: ffr, haf, or a study file's path. Stored records know it by this name.
    study: Study
    recipe: Recipe  # What is trained with.
    overrides: dict[str, Value]  # Where the user made it differ from the study's.
    splits: dict[str, SplitInfo]  # By dataset, as tables name them.
    missing_datasets: tuple[str, ...]  # Those that the tables would have used, had there been a split.
    seeds: tuple[int, ...]
    table_numbers: tuple[str, ...]  # Of the study's tables.
    extra_tables: tuple[Table, ...]  # For datasets and models outside those. They hold no published numbers.
    only_models: dict[str, ModelSpec]  # From `--model`, by canonical name. Empty for every row.
    version: int = TRAINING_VERSION
    max_det: dict[str, int] = Field(default_factory=dict)  # By dataset, where crowded images need a higher cap.
    allows_amp: bool = True  # False on a device without half precision, whatever a row's own recipe says.
    study_file: str = ""  # Its path relative to the workspace. Empty for ffr and haf.
    purpose: Purpose = "test"
    # In a screen, how many of the seeds each row has earned so far, by dataset and model.
    seed_counts: dict[str, dict[str, int]] = Field(default_factory=dict)
    runs: dict[str, dict[str, RowRuns]] = Field(default_factory=dict)  # By dataset and model. See runs/stored.py.

    @cached_property
    def id(self) -> str:
        """Return an id that is equal for the same runs in the same tables, whatever fields a release adds."""
        splits = [[dataset, split.name] for dataset, split in self.splits.items()]
        tables = [[table.number, table.datasets, [row.model for row in table.rows]] for table in self.tables]
        models = {name: spec.identity() for name, spec in self.study.models.items()}
        runs = [spec.id for spec in self.run_specs()]
        return digest([self.paper, self.study.name, self.overrides, splits, tables, models, runs, self.purpose])

    @property
    def tables(self) -> tuple[Table, ...]:
        """Return the tables that were asked for. One may also name datasets that are not in `splits`."""
        return (*map(self.study.table, self.table_numbers), *self.extra_tables)

    def without_amp(self) -> "Request":
        """Adapt the request to a device without half precision. This is no override, so its verdicts are kept."""
        overrides = {key: value for key, value in self.overrides.items() if key != "amp"}
        return self.replace(recipe=changed(self.recipe, {"amp": False}), overrides=overrides, allows_amp=False)

    def replace(self, **changes: Any) -> "Request":
        """Return a copy with some fields changed. Its run ids may no longer fit, so they are dropped unless given."""
        return Request(**{name: getattr(self, name) for name in Request.model_fields} | {"runs": {}} | changes)

    def model_spec(self, model: str) -> ModelSpec:
        return self.only_models.get(model) or self.study.models[model]

    def recipe_for(self, model: str, dataset: str) -> Recipe:
        """Return the recipe of one row on one dataset."""
        settings: dict[str, Value] = {"max_det": self.max_det[dataset]} if dataset in self.max_det else {}
        spec = self.model_spec(model)
        if spec.imported:
            return Recipe.model_validate(spec.imported.recipe)
        settings |= spec.settings
        if spec.control and spec.control.imgsz:
            settings["imgsz"] = spec.control.imgsz
        if settings and not self.allows_amp:
            settings["amp"] = False
        return row_recipe(self.recipe, settings)

    def run_spec(self, model: str, dataset: str, seed: int) -> RunSpec:
        """Return the run behind a row's cell, whether or not this request trains it. `model` is `Row.model`."""
        split, spec = self.splits[dataset].for_seed(seed), self.model_spec(model)
        stored = self.runs.get(dataset, {}).get(model) or RowRuns()
        if spec.imported:  # An `Observed` gives a fork's row its stored copy of the fork.
            stored = RowRuns(ids=self._imported_ids(model, dataset), observed=Observed() if spec.fork else None)
        return RunSpec(
            split_id=split.id,
            model=spec.model_copy(update={"oriented": split.oriented, "observed": stored.observed}),
            recipe=self.recipe_for(model, dataset),
            seed=seed,
            version=self.version,
            stored_id=stored.ids.get(seed, ""),
        )

    def _imported_ids(self, model: str, dataset: str) -> dict[int, str]:
        runs = imported.runs if (imported := self.model_spec(model).imported) else ()
        return {run.seed: run.id for run in runs if run.split_id == self.splits[dataset].id}

    def split_of(self, spec: RunSpec) -> SplitInfo:
        return next(fold for split in self.splits.values() for fold in split.each_fold if fold.id == spec.split_id)

    def models(self, dataset: str) -> list[str]:
        """List the models to train on a dataset, each once, in the tables' order."""
        rows = (row for table in self.tables if dataset in table.datasets for row in table.rows)
        return list(dict.fromkeys(row.model for row in rows if not self.only_models or row.model in self.only_models))

    def seeds_of(self, model: str, dataset: str) -> tuple[int, ...]:
        """Return the seeds that a row is trained with. An imported row has those that it came with."""
        if self.model_spec(model).imported:
            return tuple(self._imported_ids(model, dataset))
        return self.seeds[: self.seed_counts.get(dataset, {}).get(model)]

    def run_specs(self) -> list[RunSpec]:
        """List the runs to train, each once, with those of a cohort side by side."""
        unique: dict[str, RunSpec] = {}
        for dataset in self.splits:
            seeds = {model: self.seeds_of(model, dataset) for model in self.models(dataset)}
            for seed, model in product(dict.fromkeys(chain(self.seeds, *seeds.values())), seeds):
                if seed in seeds[model]:
                    spec = self.run_spec(model, dataset, seed)
                    unique.setdefault(spec.id, spec)
        return list(unique.values())
