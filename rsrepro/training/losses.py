"""Add up the named loss terms of an epoch's batches, without waiting for the device."""

from collections.abc import Iterable

import torch
from torch.nn import functional as F

from rsrepro.models.detector import LossTerms


class LossSums:
    """A sum for each name, in the order in which the names first came. A batch adds nothing to a term that it lacks."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.values = torch.zeros(0)

    def include(self, names: Iterable[str]) -> None:
        self.names += [name for name in names if name not in self.names]

    def add(self, terms: LossTerms, divisor: int = 1) -> None:
        self.include(terms)
        like = next(iter(terms.values()))
        values = torch.stack([terms[name] if name in terms else like.new_zeros(()) for name in self.names]).float()
        if (self.values.shape, self.values.device) != (values.shape, values.device):
            self.values = F.pad(self.values.to(values.device), (0, len(values) - len(self.values)))
        self.values += values / divisor

    def is_finite(self) -> bool:
        """Tell whether every term was finite. This waits for the device."""
        return bool(self.values.isfinite().all())

    def means(self, batches: int) -> dict[str, float]:
        return dict(zip(self.names, (self.values / batches).tolist(), strict=True))
