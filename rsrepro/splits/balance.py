"""Divide images so that they, and every class's objects and images, fall in one ratio.

A stratified draw comes close, and a tabu search then exchanges groups of images between two sides. All arithmetic
is on whole numbers, the random stream is one that NumPy has frozen, and effort is counted in steps, so the result is
the same on every machine. Any change to this file's behaviour changes every split's id.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from rsrepro.utils import OnProgress, silent

Counts = NDArray[np.int64]

_FEW_GROUPS = 14  # Up to this many, every arrangement is tried.
_PATIENCE = 6_000  # Steps without a better split, while images or objects are off target.
_POLISH_PATIENCE = 400  # The same, once only the classes' image counts are off.
_PATIENCE_PER_GROUP = 60  # Fewer groups have fewer arrangements to try.
_MANY_CLASSES = 100  # Beyond this, steps are slow and every class is seldom on target, so the search has a budget.
_WORK, _WORK_PER_GROUP = 800_000, 400  # That budget, in steps times columns.
_MOVERS_TRIED = 48
_PARTNERS_TRIED = 160
_TABU_STEPS = 3  # A group that has moved stays put for up to this long, or the search would undo its last step.
_PRIMARY_WEIGHT = 4
_MAX_WEIGHT = 1_000
_REFINE_PATIENCE = 18  # Rounds of `refine` without a better split.
_GROUPS_PER_ROUND = 12  # Fewer groups get fewer rounds.
_MOVES_KEPT = 1_500
_MOVES_PER_GROUP = 12
_SPARE = 16  # Most of the smallest moves repeat a group, or one another.


def divide(
    objects: Counts,
    groups: Counts,
    ratio: Sequence[int],
    seed: int,
    on_progress: OnProgress = silent,
    *,
    thorough: bool = True,
) -> Counts:
    """Divide images among two or more subsets.

    Args:
        objects: The counts of objects, of shape (images, classes).
        groups: A number for each image, counting from 0. Images with one number stay together.
        ratio: The subsets' proportions.
        seed: Chooses among equally good divisions.
        on_progress: Called as the search advances.
        thorough: Go on with a slower search where the tabu search misses a balance.

    Returns:
        For each image, the place of its subset in `ratio`. The first is training, which gets what cannot be divided.
    """
    counts = _per_group(objects, groups)
    shares = [Fraction(term, sum(ratio)) for term in ratio]
    quotas = None
    if len(ratio) > 2:
        quotas = np.array([_apportion(total, shares) for total in counts.sum(axis=0)[: 1 + objects.shape[1]].tolist()])
    subsets = np.zeros(len(counts), np.int64)
    # Each further subset is taken out of what is still training, where there is most to choose from.
    for subset in range(1, len(ratio)):
        pool = np.flatnonzero(subsets == 0)
        if len(pool) < 2:
            break
        share = 1 - shares[subset] / (shares[0] + sum(shares[subset:]))
        search = _Search(counts[pool], objects.shape[1], share, seed, None if quotas is None else quotas[:, subset])
        subsets[pool[~search.run(thorough, on_progress)]] = subset
    return subsets[groups]


def divide_into_folds(
    objects: Counts, groups: Counts, is_test: NDArray[np.bool_], folds: int, seed: int, on_progress: OnProgress
) -> Counts:
    """Return each image's fold, or `folds` for a test image. The other arguments are those of `divide`."""
    numbers = np.full(len(objects), folds)
    renumbered = np.unique(groups[~is_test], return_inverse=True)[1]
    numbers[~is_test] = divide(objects[~is_test], renumbered, [1] * folds, seed, on_progress)
    return numbers


def choose_training(objects: Counts, groups: Counts, share: Fraction, seed: int) -> NDArray[np.bool_]:
    """Choose a share of the images with the tabu search alone. The arguments are those of `divide`."""
    return _Search(_per_group(objects, groups), objects.shape[1], share, seed).run(thorough=False)[groups]


def _per_group(objects: Counts, groups: Counts) -> Counts:
    """Add up each group's row of counts, with the columns that `_Search` describes."""
    per_image = np.column_stack([np.ones(len(objects), np.int64), objects, objects > 0, ~objects.any(axis=1)])
    per_group = np.zeros((groups.max() + 1, per_image.shape[1]), np.int64)
    np.add.at(per_group, groups, per_image)
    return per_group


def _apportion(total: int, shares: Sequence[Fraction]) -> list[int]:
    """Round shares of a total by largest remainder, which makes the largest error as small as it can be."""
    quotas = [int(total * share) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda index: quotas[index] - total * shares[index])
    for index in by_remainder[: total - sum(quotas)]:
        quotas[index] += 1
    return quotas


class _Search:
    """A search for the groups that train. The other groups are held out.

    Each group is a row of counts. The columns are: images, objects by class, images by class, and empty images. The
    first two kinds are the primary columns, which must be as near their share as whole numbers allow. The others may
    be off by one.
    """

    def __init__(
        self, counts: Counts, num_classes: int, share: Fraction, seed: int, held_out: Counts | None = None
    ) -> None:
        """Aim at `share` of each column in training, or at all but `held_out` of each primary one if that is given."""
        self.counts, self.random = counts, np.random.RandomState(seed)
        self.primary, self.has_many_classes = slice(0, 1 + num_classes), num_classes > _MANY_CLASSES
        self.totals = counts.sum(axis=0)
        # For each column, the groups whose count in it is not zero.
        self.groups_with = [np.flatnonzero(column) for column in counts.T]
        ideals = [share * total for total in self.totals.tolist()]
        if held_out is not None:
            ideals[self.primary] = map(Fraction, (self.totals[self.primary] - held_out).tolist())
        bounds = [
            _nearest_sums(column[members], ideals[index], slack=Fraction(index > num_classes))
            for index, (column, members) in enumerate(zip(counts.T, self.groups_with, strict=True))
        ]
        self.lowest, self.targets, self.highest = np.array(bounds, np.int64).T
        self.divisible = np.array([len(members) > 1 for members in self.groups_with[self.primary]])
        self.weights = np.ones(len(self.totals), np.int64)
        self.weights[self.primary] = _PRIMARY_WEIGHT
        self.training = self._stratified(counts[:, 1 : 1 + num_classes], share)
        self.sums = counts[self.training].sum(axis=0)
        self.tabu_until = np.zeros(len(counts), np.int64)

    def run(self, thorough: bool, on_progress: OnProgress = silent) -> NDArray[np.bool_]:
        """Return a mask of the groups that train."""
        if len(self.counts) <= _FEW_GROUPS:
            return self.try_all()
        training = self.tabu_search(on_progress)
        return self.refine(training) if thorough and not self.has_many_classes else training

    def try_all(self) -> NDArray[np.bool_]:
        """Return the best of all arrangements."""
        choices = self.random.permutation(2 ** len(self.counts))[:, None] >> np.arange(len(self.counts)) & 1
        return choices[np.lexsort(self._errors(choices @ self.counts)[::-1])[0]].astype(bool)

    def tabu_search(self, on_progress: OnProgress) -> NDArray[np.bool_]:
        """Exchange groups until every column is on target or patience runs out, and return the best arrangement."""
        best, best_errors, best_step = self.training.copy(), self._errors(self.sums), 0
        step, patience = 0, _PATIENCE_PER_GROUP * len(self.counts)
        while any(best_errors):
            last_step = best_step + min(patience, _PATIENCE if any(best_errors[:-1]) else _POLISH_PATIENCE)
            if self.has_many_classes:
                last_step = min(last_step, (_WORK + _WORK_PER_GROUP * len(self.counts)) // len(self.totals))
            if step >= last_step:
                break
            on_progress("Balancing classes", step, last_step)
            step += 1
            self._exchange(step)
            if (errors := self._errors(self.sums)) < best_errors:
                best, best_errors, best_step = self.training.copy(), errors, step
        on_progress("Balancing classes", step, step)
        return best

    def refine(self, training: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Make many exchanges at once. Where images hold many classes, a single exchange upsets them all."""
        patience, idle = min(len(self.counts) // _GROUPS_PER_ROUND + 1, _REFINE_PATIENCE), 0
        while idle < patience and self._misses(sums := self.counts[training].sum(axis=0))[self.primary].any():
            need = (np.clip(sums, self.lowest, self.highest) - sums)[self.primary]
            changes = self.counts[:, self.primary] * np.where(training, -1, 1)[:, None]
            sides = [self._draw(np.flatnonzero(side), _MOVES_KEPT) for side in (training, ~training)]
            idle, errors = idle + 1, self._errors(sums)
            for moved in _meet_in_the_middle(changes, need, sides, 1 + idle % 3, self.random):
                trial = training ^ np.isin(np.arange(len(training)), moved)
                if self._errors(self.counts[trial].sum(axis=0)) < errors:
                    training, idle = trial, 0
                    break
        return training

    def _stratified(self, objects: Counts, share: Fraction) -> NDArray[np.bool_]:
        """Line the groups up by their commonest class, in random order within it, and take evenly spaced ones."""
        shuffled = self.random.permutation(len(objects))
        commonest = np.where(objects.any(axis=1), objects.argmax(axis=1), -1)
        order = shuffled[np.argsort(commonest[shuffled], kind="stable")]
        taken = np.arange(len(order) + 1, dtype=np.int64) * share.numerator // share.denominator
        training = np.empty(len(order), bool)
        training[order] = np.diff(taken) > 0
        return training

    def _misses(self, sums: Counts) -> Counts:
        """Return how far each column lies outside its acceptable range."""
        return np.maximum(np.maximum(self.lowest - sums, sums - self.highest), 0)

    def _one_sided(self, sums: Counts) -> NDArray[np.bool_]:
        """Mark the primary columns that are missing from training, or lie only there and could be divided."""
        sums, totals = sums[..., self.primary], self.totals[self.primary]
        return (totals > 0) & ((sums == 0) | (self.divisible & (sums == totals)))

    def _errors(self, sums: Counts) -> tuple[Counts, ...]:
        """Return the errors of one split or many, worst kind first. A miss counts in relation to its class's size."""
        misses = -(-self._misses(sums) * 10**6 // np.maximum(self.totals, 1))
        images, objects, class_images = (
            misses[..., 0],
            misses[..., 1 : self.primary.stop],
            misses[..., self.primary.stop :],
        )
        return self._one_sided(sums).sum(-1), images, objects.max(-1), objects.sum(-1), class_images.sum(-1)

    def _exchange(self, step: int) -> None:
        """Pick a column that is off target, and make the cheapest exchange that changes it, even for the worse."""
        columns = np.flatnonzero(self._misses(self.sums))
        if self.has_many_classes and step % 2 and (one_sided := self._one_sided(self.sums)).any():
            columns = np.flatnonzero(one_sided)  # The budget may not reach every column, and these matter most.
        column = self._draw(columns, 1)[0]
        movers = self._draw(self.groups_with[column], _MOVERS_TRIED)
        partners = np.concatenate([movers, self._draw(self.groups_with[0], _PARTNERS_TRIED)])
        # What each group adds to training by changing sides. The last partner is empty, so a group can move alone.
        moves = self._moves(movers)
        partner_moves = np.vstack([self._moves(partners), np.zeros_like(moves[:1])])

        # The change in the weighted sum of squared errors. Doubles hold these integers exactly, in any order.
        pull = 2 * (self.sums - self.targets)
        cost = 2 * (moves * self.weights).astype(float) @ partner_moves.T.astype(float)
        cost += ((moves + pull) * moves @ self.weights)[:, None] + (partner_moves + pull) * partner_moves @ self.weights

        allowed = moves[:, column, None] + partner_moves[:, column] != 0
        allowed[:, :-1] &= self.training[movers, None] != self.training[partners]
        allowed[:, :-1] &= self.tabu_until[partners] < step
        allowed &= self.tabu_until[movers, None] < step
        allowed &= self._keeps_classes(moves, partner_moves) & self._keeps_classes(partner_moves, moves).T
        if not allowed.any():
            return
        i, j = np.unravel_index(np.where(allowed, cost, np.inf).argmin(), cost.shape)
        if cost[i, j] >= 0:  # No exchange improves this column, so it gets more weight.
            self.weights[column] += 1
            if self.weights[column] > _MAX_WEIGHT:
                self.weights = (self.weights + 1) // 2
        moved = [movers[i], *partners[j : j + 1]]
        self.training[moved] ^= True
        self.tabu_until[moved] = step + self.random.randint(_TABU_STEPS + 1, size=len(moved), dtype=np.int64)
        self.sums += moves[i] + partner_moves[j]

    def _moves(self, groups: Counts) -> Counts:
        return self.counts[groups] * np.where(self.training[groups], -1, 1)[:, None]

    def _keeps_classes(self, moves: Counts, partner_moves: Counts) -> NDArray[np.bool_]:
        """Allow only the exchanges that keep each class in both subsets."""
        lost = (moves[:, self.primary] != 0) & self._one_sided(self.sums + moves)
        return lost.astype(float) @ (partner_moves[:, self.primary] == 0).T.astype(float) == 0

    def _draw(self, items: Counts, count: int) -> Counts:
        return items if len(items) <= count else items[self.random.randint(len(items), size=count, dtype=np.int64)]


def _meet_in_the_middle(
    changes: Counts, need: Counts, sides: Sequence[Counts], depth: int, random: np.random.RandomState
) -> Iterator[Counts]:
    """Find groups whose changes add up to all that is needed, or else to what one column needs.

    Groups are paired `depth` times over, and only the moves with the smallest changes are kept, because small changes
    add up to a given one far more often. Two pairs of those moves are then matched exactly.

    Args:
        changes: What each group adds to each column of training by changing sides.
        need: What training lacks in each column.
        sides: Groups that train, and groups that do not.
        depth: A move holds 2 ** depth groups.
        random: The search's stream.
    """
    # A linear hash turns a sum of rows into a sum of numbers, which may overflow.
    weights = random.randint(2**62, size=len(need), dtype=np.int64)
    hashes, kept = changes @ weights, min(_MOVES_KEPT, _MOVES_PER_GROUP * len(changes))
    scaled = 16 * changes // (1 + np.abs(changes).sum(axis=0) // len(changes))  # In units of each column's mean.
    left, right = (side[:, None] for side in sides)
    for _ in range(depth):
        a, b = (scaled[moves].sum(axis=1).astype(float) for moves in (left, right))
        sizes = ((a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) + 2 * a @ b.T).ravel()
        if not sizes.size:
            return
        count = min(_SPARE * kept, sizes.size) - 1
        small = np.flatnonzero(sizes <= np.partition(sizes, count)[count])
        small = small[np.argsort(sizes[small], kind="stable")]
        moves = _without_repeats(np.hstack([left[small // len(right)], right[small % len(right)]]))
        distinct = np.unique(hashes[moves].sum(axis=1), return_index=True)[1]
        left = right = moves[np.sort(distinct)[:kept]]

    pairs = np.column_stack(np.triu_indices(len(left), 1))
    totals = hashes[left].sum(axis=1)[pairs].sum(axis=1)
    order = np.argsort(totals, kind="stable")
    totals = totals[order]
    for wanted in np.vstack([need, np.diag(need)[random.permutation(np.flatnonzero(need))[:2]]]) @ weights:
        partners = np.searchsorted(totals, wanted - totals) % max(len(totals), 1)
        found = np.flatnonzero(totals + totals[partners] == wanted)
        quartets = np.hstack([pairs[order[found]], pairs[order[partners[found]]]])
        yield from _without_repeats(left[quartets].reshape(len(found), 4 * 2**depth))[:_MOVERS_TRIED]


def _without_repeats(moves: Counts) -> Counts:
    return moves[np.diff(np.sort(moves, axis=1), axis=1).all(axis=1)]


def _nearest_sums(values: Counts, ideal: Fraction, slack: Fraction) -> tuple[int, int, int]:
    """Return the lowest acceptable, the best and the highest acceptable sum of some but not all of `values`."""
    total = int(values.sum())
    if len(values) < 2:
        return total, total, total
    reachable = 1  # Bit n is set if some of the values add up to n.
    for value, repeats in zip(*(each.tolist() for each in np.unique(values, return_counts=True)), strict=True):
        batch = 1
        while repeats:
            batch = min(batch, repeats)
            reachable |= reachable << value * batch
            repeats, batch = repeats - batch, batch * 2
    bits = np.frombuffer(reachable.to_bytes(total // 8 + 1, "little"), np.uint8)
    sums = np.flatnonzero(np.unpackbits(bits, bitorder="little"))[1:-1].astype(np.int64)
    errors = np.abs(sums * ideal.denominator - ideal.numerator)
    acceptable = sums[errors <= max(errors.min(), int(slack * ideal.denominator))]
    return acceptable[0], sums[errors.argmin()], acceptable[-1]
