"""Describe a model that Ultralytics' own trainer has trained, and say which such models may be compared."""

import re

from rsrepro.records import Record, digest
from rsrepro.utils import listed

FIRST_SEEDED_LOADER = (8, 4, 124)  # Earlier releases gave their loader one fixed seed.


class ImportedRun(Record):
    id: str
    split_id: str  # The split that it was scored on.
    seed: int


class Imported(Record):
    """What is known of a run that was trained elsewhere. In a study, it describes a row of such runs."""

    folder: str  # The name that its trainer gave it.
    network: str  # A hash of its layers.
    start_file: str  # The name of the weights that it started from, if any.
    # All that its trainer was told which can change the weights, as text. Besides Ultralytics' own keys there are
    # `release`, and `start`, which a resumed run no longer knows.
    settings: dict[str, str]
    recipe: dict[str, bool | int | float | str]  # Those of them that our `Recipe` can hold.
    classes: tuple[str, ...]  # The split's, in the order of the network's outputs.
    seen_images: int | None  # The scored images that it trained on, beyond the split's own overlap. None if unknown.
    stretches_images: bool = False  # RT-DETR's trainer does, where the others pad.
    runs: tuple[ImportedRun, ...] = ()  # A row's.
    number: int = 0  # Tells apart rows whose networks and settings are equal, as after an edit to a fork's loss.

    def identity(self) -> object:
        return ["imported", digest([self.network, self.start_file, self.settings]), self.number]

    @property
    def loader_ignored_seed(self) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.settings["release"])[:3])) < FIRST_SEEDED_LOADER

    def differences(self, other: "Imported") -> dict[str, tuple[str, str]]:
        """Return our value and the other's for each setting that differs. One that a release lacks is passed over."""
        pairs = {key: (value, other.settings.get(key, value)) for key, value in self.settings.items()}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def why_not_paired(model: Imported | None, baseline: Imported | None) -> str:
    """Say, as a clause, why two rows cannot be compared, or return "" if they can. None is a row that we train."""
    if not (model and baseline):
        return "an imported row is never paired with one that rsrepro trained" if model or baseline else ""
    found = [f"{key} ({ours} against {theirs})" for key, (ours, theirs) in model.differences(baseline).items()]
    return f"the recipes differ in {listed(found)}" if found else ""
