"""Work out what an answer must allow for: the other changes that were tried, and the earlier looks at its seeds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from rsrepro.reports.statistics import FEWEST_SEEDS, holm, look_share
from rsrepro.runs.tries import Try
from rsrepro.splits.info import SplitInfo
from rsrepro.studies.request import Purpose
from rsrepro.utils import counted

Change = tuple[str, str]
"""The `change_id`s of a model and of its baseline."""


@dataclass(frozen=True)
class Family:
    """The changes that were scored with one recipe and one set of seeds on one split.

    Attributes:
        tries: All of the workspace's, oldest first.
        shown: The changes that are being judged, and whether each is a claim. No request need have asked for them.
    """

    tries: Sequence[Try]
    split: SplitInfo
    recipe: str
    seeds: frozenset[int]
    shown: Mapping[Change, bool]
    purpose: Purpose = "test"

    @property
    def claims(self) -> int:
        """Count the members that are claims."""
        return sum(self._members.values())

    @property
    def changes(self) -> int:
        return len(self._members)

    def is_claim(self, change: Change) -> bool:
        return self._members.get((change, None), False)

    def tests(self, change: Change) -> int:
        """Return how many tests to correct a change for: all claims if it is a claim, and otherwise all changes."""
        return max(self.claims if self.is_claim(change) else self.changes, 1)

    def corrected(self, p_values: Mapping[Change, float | None]) -> dict[Change, float | None]:
        """Apply Holm's correction to the claims, and to the other rows."""
        corrected: dict[Change, float | None] = {}
        for is_claim in (True, False):
            if own := [change for change in p_values if self.is_claim(change) == is_claim]:
                corrected |= zip(own, holm([p_values[change] for change in own], self.tests(own[0])), strict=True)
        return corrected

    def look_share(self, change: Change, finished: Collection[int]) -> float:
        """Return the share of the level that a row's seeds get, given the sets of seeds that were asked of it."""
        looks, done = self._looks(change), frozenset(finished)
        if done in looks or not looks:
            return look_share(looks.index(done) if looks else 0)
        return look_share(sum(seeds < done for seeds in looks), is_complete=False)

    def next_look_share(self, change: Change) -> float:
        """Return what `look_share` would be, if more seeds were asked for now."""
        return look_share(max(len(self._looks(change)), 1))

    def how_chosen(self, change: Change) -> str:
        """Say whether the images that score a row had a part in choosing it, if it was confirmed or screened."""
        earlier = ("test", "screen") if self.purpose == "confirm" else ("screen",)
        before = [each for each in self._on_this_dataset if each.purpose in earlier]
        own = [each for each in before if each.model == change[0]]
        on_split = [each for each in own if each.split_id == self.split.id]
        among = counted(len({each.model for each in before}), "change")
        if not own:
            return "This workspace had not scored it on these images before." if self.purpose == "confirm" else ""
        if not on_split:
            return f"It was chosen among {among} on another split of this dataset, which may share these images."
        if self.split.test_images and all(each.purpose == "screen" for each in on_split):
            return f"It was chosen among {among} on the validation images, and is scored on the test images."
        return f"It was chosen among {among} on the images that it is scored on, so its gain may read too high."

    @property
    def tried_on_dataset(self) -> int:
        """Count the models that were scored on any split of the dataset, with any recipe and seeds."""
        return len({each.model for each in self._on_this_dataset} | {model for model, _ in self.shown})

    def _looks(self, change: Change) -> list[frozenset[int]]:
        """List the sets of seeds on which a row's answer could be read, in the order in which they were asked for."""
        asked: frozenset[int] = frozenset()
        looks = []
        for each in self._on_these_seeds:
            if each.model == change[0]:
                asked = asked.union(each.seeds)
                looks += [asked, frozenset(each.seeds)]
        return [seeds for seeds in dict.fromkeys(looks) if len(seeds) >= FEWEST_SEEDS]

    @cached_property
    def _on_this_dataset(self) -> list[Try]:
        return [
            t for t in self.tries if t.is_scored and (t.dataset == self.split.dataset or t.split_id == self.split.id)
        ]

    @cached_property
    def _alike(self) -> list[Try]:
        return [each for each in self.tries if (each.split_id, each.recipe) == (self.split.id, self.recipe)]

    @cached_property
    def _on_these_seeds(self) -> list[Try]:
        return [each for each in self._alike if not self.seeds.isdisjoint(each.seeds)]

    @cached_property
    def _members(self) -> dict[tuple[Change, int | None], bool]:
        """Say of each member whether it is a claim. A confirmation on other seeds is keyed by its first seed."""
        members: dict[tuple[Change, int | None], bool] = {}
        for each in self._alike:
            is_here = not self.seeds.isdisjoint(each.seeds)
            if each.is_scored and (is_here or self.purpose == each.purpose == "confirm"):
                # The first try decides. A row that was made a claim after its score was known still counts as none.
                key = (each.model, each.baseline), None if is_here else min(each.seeds)
                members.setdefault(key, each.is_claim or each.purpose != "test")
        for change, is_claim in self.shown.items():
            members.setdefault((change, None), is_claim)
        return members
