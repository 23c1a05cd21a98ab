"""The penalty, over coordinates that lie group by group. An ungrouped variant is a group of one."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Penalty:
    edges: np.ndarray  # int32 [n_groups + 1], from 0
    mix: float = 1.0
    """The share m of L1 in a group."""
    size_exponent: float = 0.0
    """A group's weight is its size to this power."""

    def __len__(self) -> int:
        return len(self.edges) - 1

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.edges)

    @property
    def is_plain(self) -> bool:
        """Whether every group is one variant, as in the ordinary lasso."""
        return self.edges[-1] == len(self)

    @cached_property
    def shares(self) -> np.ndarray:
        """[n_groups, 2]: what multiplies lambda in each group's L1 and L2 terms."""
        grouped = self.sizes > 1
        l1 = np.where(grouped, self.mix, 1.0)
        l2 = np.where(grouped, (1 - self.mix) * self.sizes**self.size_exponent, 0.0)
        return np.stack([l1, l2], axis=1)

    def take(self, groups: np.ndarray) -> tuple["Penalty", np.ndarray]:
        """The penalty of just these groups, and their coordinates."""
        sizes = self.sizes[groups]
        edges = np.concatenate([[0], np.cumsum(sizes)], dtype=np.int32)
        coordinates = np.arange(edges[-1]) + np.repeat(self.edges[groups] - edges[:-1], sizes)
        return Penalty(edges, self.mix, self.size_exponent), coordinates

    def group_of(self, coordinates: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, coordinates.astype(np.int32), "right") - 1

    def value(self, effects: np.ndarray) -> float:
        """At a lambda of 1."""
        if self.is_plain:
            return float(np.abs(effects).sum())
        l1, l2 = self.shares.T
        return float((l1 * self._sums(np.abs(effects)) + l2 * self._lengths(effects)).sum())

    def violation(self, effects: np.ndarray, gradient: np.ndarray, lambda_: float, curvature: float) -> float:
        """The largest breach of the KKT conditions, in the units of the `gradient` of minus the loss.

        It is `curvature` times the longest proximal gradient step. That is continuous where a group opens.
        """
        current = curvature * effects
        l1 = lambda_ if self.is_plain else lambda_ * self.shares[:, 0].repeat(self.sizes)
        target = current + gradient
        target -= np.minimum(np.maximum(target, -l1), l1)  # the soft threshold
        if self.is_plain:
            return float(np.abs(target - current).max(initial=0))
        shrinkage = np.maximum(1 - lambda_ * self.shares[:, 1] / np.maximum(self._lengths(target), 1e-100), 0)
        return float(self._lengths(target * shrinkage.repeat(self.sizes) - current).max())

    def entry_lambdas(self, gradient: np.ndarray) -> np.ndarray:
        """For each group, the lambda below which it opens if it is closed."""
        if self.is_plain:
            return np.abs(gradient)
        l1, l2 = self.shares.T
        entry = np.zeros(len(self))
        for _ in range(100):  # Newton's method, from below, on a convex function
            excess = np.maximum(np.abs(gradient) - (l1 * entry).repeat(self.sizes), 0)
            length = self._lengths(excess)
            slope = l1 * self._sums(excess) + l2 * length
            step = np.maximum(length - l2 * entry, 0) * length / np.maximum(slope, 1e-300)
            entry += step
            if (step <= 1e-12 * entry).all():
                break
        return entry

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.edges[:-1])

    def _lengths(self, values: np.ndarray) -> np.ndarray:
        return np.sqrt(self._sums(values**2))
