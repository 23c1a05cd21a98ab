"""The choice of a model's working set. It decides only how soon the answer is found."""

from collections.abc import Sequence

import numpy as np

from gwas_mpi.options.penalised import MAX_ACTIVE
from gwas_mpi.penalised.genome import Best
from gwas_mpi.penalised.penalty import Penalty
from gwas_mpi.penalised.problem import Fit

MAX_WORKING = 3 * MAX_ACTIVE
"""Variants in a working set."""
_NEAR = 0.98
_FEWEST = 6
"""Groups that join however large they are."""


class Frontier:
    """The open groups, and *room* for those that are next to open."""

    def __init__(self, penalty: Penalty, fit: Fit) -> None:
        self._penalty, self._fit = penalty, fit
        self.groups = np.zeros(0, np.int64)
        self.outside = np.inf
        """The highest entry lambda that was left out."""
        self.n_members = 0
        """Variants in the open groups."""
        self.stalls = 0
        """Rounds in a row that neither settled a lambda nor grew the model."""
        self._n_active = 0
        # About where the work on the set costs as much as a pass, which has more residuals on a path.
        root = np.sqrt(penalty.edges[-1])
        self._least_room = int(np.clip(2 * root, 128, 1024) if len(fit.lambdas) > 1 else np.clip(1.3 * root, 128, 320))

    @property
    def size(self) -> int:
        return int(self._penalty.sizes[self.groups].sum())

    @property
    def n_best(self) -> int:
        """How many groups a pass should name. The best that is outside the working set is always among them."""
        return len(self.groups) + 2 * self._room() + 1

    def members(self, variants: np.ndarray) -> int:
        """How many variants the groups of these have."""
        if self._penalty.is_plain:
            return len(variants)
        return int(self._penalty.sizes[np.unique(self._penalty.group_of(variants))].sum())

    def advance(self, active: np.ndarray, unsettled: Sequence[tuple[Best, float]], progressed: bool) -> None:
        """Keeps the groups of the `active` variants, and adds those that a pass found nearest to each lambda."""
        sizes, opened = self._penalty.sizes, np.unique(self._penalty.group_of(active))
        before, self.n_members, self._n_active = self.n_members, int(sizes[opened].sum()), len(active)
        self.stalls = 0 if progressed else self.stalls + (self.n_members <= 1.25 * before)
        (first, lambda_), deepest = unsettled[0], unsettled[-1][0]
        violators = first.groups[first.scores > (lambda_ or np.inf)]
        violators = violators[~np.isin(violators, self.groups)]
        groups = np.concatenate([best.groups for best, _ in unsettled])
        groups = groups[np.argsort(-np.concatenate([best.scores / (at or 1) for best, at in unsettled]), kind="stable")]
        groups = groups[np.sort(np.unique(groups, return_index=True)[1])]
        room = self._room()
        room = min(max(room, 2 * int(sizes[violators].sum())), 2 * room)  # many violators herald fast growth
        # Close proxies of active variants stay just short of entering. They can be many, and do not count as room.
        kept = self.groups if self.stalls else np.intersect1d(self.groups, first.groups[first.scores > _NEAR * lambda_])
        self.groups = np.union1d(opened, kept) if sizes[kept].sum() + room <= MAX_WORKING else opened
        for wanted in (violators, groups):
            wanted = wanted[~np.isin(wanted, self.groups)]
            total = np.cumsum(sizes[wanted])
            taken = wanted[((total <= room) | (np.arange(len(wanted)) < _FEWEST)) & (total <= MAX_WORKING - self.size)]
            self.groups, room = np.union1d(self.groups, taken), max(room - int(sizes[taken].sum()), room // 4)
        unlisted = deepest.scores[-1] if 0 < len(deepest.groups) < len(self._penalty) else 0
        self.outside = deepest.scores[~np.isin(deepest.groups, self.groups)].max(initial=unlisted)
        if not len(self.groups):  # no variant is at all correlated with the residual
            self.groups = np.zeros(1, np.int64)

    def _room(self) -> int:
        fit, growth = self._fit, 300 + self.n_members // 3
        room = min(self.n_members, growth)
        if fit.max_active:
            lacking = max(fit.max_active - self._n_active, 0) * max(1, self.n_members / max(self._n_active, 1))
            needed = int(min(3 * lacking, 1.5 * lacking + 300)) + self.n_members // 8
            room = min(room, needed) if len(fit.lambdas) else needed
        return min(max(self._least_room, room) << self.stalls // 2, MAX_ACTIVE)
