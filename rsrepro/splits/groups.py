"""Turn links between images into groups, and count the linked images that a split puts in different subsets."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rsrepro.datasets.record import Sample

Link = Sequence[int]  # The positions of samples that one piece of evidence ties together.


def equal_keys(keys: Iterable[Hashable]) -> list[Link]:
    """Link the positions that have the same key."""
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return [link for link in positions.values() if len(link) > 1]


def same_bytes(samples: Sequence[Sample]) -> list[Link]:
    """Link the samples whose image files are identical."""
    return equal_keys(sample.sha256 for sample in samples)


def group_numbers(count: int, links: Iterable[Link]) -> NDArray[np.int64]:
    """Return a number for each of `count` samples, shared by those that links connect, counting from 0 in order."""
    edges = np.array([(link[0], other) for link in links for other in link[1:]], np.int64).reshape(-1, 2)
    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(count, count))
    labels = connected_components(graph, directed=False)[1]
    first_members = np.unique(labels, return_index=True)[1]
    return np.unique(first_members[labels], return_inverse=True)[1]


def in_earlier_subset(subset_numbers: NDArray[np.int64], links: Iterable[Link]) -> NDArray[np.bool_]:
    """Mark the samples that are linked to a sample of an earlier subset, in the order train, val, test."""
    seen = np.zeros(len(subset_numbers), bool)
    for link in map(list, links):
        seen[link] |= subset_numbers[link] > subset_numbers[link].min()
    return seen


def linked_to_first(first: int, others: int, links: Iterable[Link]) -> NDArray[np.bool_]:
    """Mark each of the `others` samples that is linked to one of the `first` samples, which come before them."""
    return in_earlier_subset(np.repeat([0, 1], [first, others]), links)[first:]
