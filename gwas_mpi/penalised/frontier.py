"""The choice of a model's working set. It decides only how soon the answer is found."""

from collections.abc import Sequence

import numpy as np

from gwas_mpi.options.penalised import MAX_ACTIVE
from gwas_mpi.penalised.genome import Best
from gwas_mpi.penalised.penalty import Penalty
from gwas_mpi.penalised.problem import Fit

MAX_WORKING = 3 * MAX_ACTIVE
"""Variants in a working set."""
_PROXY_SHARE = 0.98
"""A closed group stays in the set while its entry lambda is above this share of lambda, since it may soon enter."""
_MIN_NEW_GROUPS = 6
"""Groups that join however large they are."""
_MIN_GROWTH = 1.25
"""A round that settles no lambda is a stall, unless the variants in open groups grow by more than this factor."""


class Frontier:
    """The open groups, which have an active variant, and *room* for the variants of those that are next to open."""

    def __init__(self, penalty: Penalty, fit: Fit) -> None:
        self._penalty = penalty
        self._fit = fit
        self.groups = np.zeros(0, np.int64)
        self.highest_outside = np.inf
        """The highest entry lambda that was left out; infinite before the first pass."""
        self.n_in_open_groups = 0
        self.n_stalls = 0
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

    def n_in_groups_of(self, variants: np.ndarray) -> int:
        """How many variants the groups of these have."""
        if self._penalty.is_plain:
            return len(variants)
        return int(self._penalty.sizes[np.unique(self._penalty.group_of(variants))].sum())

    def advance(self, active: np.ndarray, unsettled: Sequence[tuple[Best, float]], progressed: bool) -> None:
        """Keeps the groups of the `active` variants, and adds those that a pass found nearest to each lambda.

        `unsettled` has the pass's best groups at each lambda, and that lambda, which is 0 for the null model.
        """
        sizes = self._penalty.sizes
        opened = np.unique(self._penalty.group_of(active))
        n_before = self.n_in_open_groups
        self.n_in_open_groups = int(sizes[opened].sum())
        self._n_active = len(active)
        if progressed:
            self.n_stalls = 0
        elif self.n_in_open_groups <= _MIN_GROWTH * n_before:
            self.n_stalls += 1

        first, lambda_ = unsettled[0]
        violators = first.groups[first.scores > (lambda_ or np.inf)]
        violators = violators[~np.isin(violators, self.groups)]
        nearness = np.concatenate([best.scores / (own_lambda or 1) for best, own_lambda in unsettled])
        candidates = np.concatenate([best.groups for best, _ in unsettled])[np.argsort(-nearness, kind="stable")]
        candidates = candidates[np.sort(np.unique(candidates, return_index=True)[1])]
        room = self._room()
        room = min(max(room, 2 * int(sizes[violators].sum())), 2 * room)  # many violators mean that growth is fast

        # Close proxies of active variants stay just short of entering. They can be many, and do not count as room.
        proxies = first.groups[first.scores > _PROXY_SHARE * lambda_]
        kept = self.groups if self.n_stalls else np.intersect1d(self.groups, proxies)
        self.groups = np.union1d(opened, kept) if sizes[kept].sum() + room <= MAX_WORKING else opened
        for wanted in (violators, candidates):
            wanted = wanted[~np.isin(wanted, self.groups)]
            total = np.cumsum(sizes[wanted])
            has_room = (total <= room) | (np.arange(len(wanted)) < _MIN_NEW_GROUPS)
            taken = wanted[has_room & (total <= MAX_WORKING - self.size)]
            self.groups = np.union1d(self.groups, taken)
            room = max(room - int(sizes[taken].sum()), room // 4)  # violators never take it all

        last, _ = unsettled[-1]
        unlisted = last.scores[-1] if 0 < len(last.groups) < len(self._penalty) else 0
        self.highest_outside = last.scores[~np.isin(last.groups, self.groups)].max(initial=unlisted)
        if not len(self.groups):  # no variant is at all correlated with the residual
            self.groups = np.zeros(1, np.int64)

    def _room(self) -> int:
        """A small model may double in a round, and a large one grow by a third. Every two stalls double the room."""
        fit = self._fit
        n_open = self.n_in_open_groups
        room = min(n_open, 300 + n_open // 3)
        if fit.max_active:
            # Not every candidate enters, so there must be more of them than the model lacks.
            lacking = max(fit.max_active - self._n_active, 0) * max(1, n_open / max(self._n_active, 1))
            needed = int(min(3 * lacking, 1.5 * lacking + 300)) + n_open // 8
            room = min(room, needed) if len(fit.lambdas) else needed
        return min(max(self._least_room, room) * 2 ** (self.n_stalls // 2), MAX_ACTIVE)
