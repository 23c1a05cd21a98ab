"""The working sets of several models on the device, and a loop that serves all of them from each kernel launch.

A model's own logic is a generator. It works on its `Slot`, and yields the name of the kernel that it waits for.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gwas_mpi.backend.descent import Quadratics, Responses, WorkingSets
from gwas_mpi.backend.layout import Array, padded
from gwas_mpi.penalised.hessian import Hessians, Profile
from gwas_mpi.penalised.penalty import Penalty
from gwas_mpi.penalised.problem import Regression

Steps = Generator[Literal["evaluate", "descend"], None, None]
_UPDATES = 100_000
"""The most greedy updates between two evaluations of the gradient."""


@dataclass(frozen=True)
class Slot:
    """One model's views of the host's arrays.

    "evaluate" reads `effects` and `coefficients`, and writes the gradients of minus the loss, `squares` and `totals`.
    "descend" reads `settings`, and updates `state`. `DescentKernels` describes them.
    """

    workspace: "Workspace"
    model: int
    variants: np.ndarray
    penalty: Penalty
    effects: np.ndarray
    coefficients: np.ndarray
    gradient: np.ndarray
    squares: np.ndarray
    covariate_gradient: np.ndarray
    totals: np.ndarray
    settings: np.ndarray
    state: np.ndarray

    def row(self, name: str) -> np.ndarray:
        """A copy of this model's row of one of the `Responses`."""
        genome = self.workspace.regression.genome
        return genome.backend.to_host(getattr(self.workspace.responses, name)[self.model, : genome.n_samples]).copy()


def working_sets(
    regression: Regression, variants: Sequence[np.ndarray], values: np.ndarray | None = None
) -> WorkingSets:
    """Collective. `values` stands in for the standardised ones."""
    genome, put = regression.genome, regression.genome.backend.to_device
    joined = np.concatenate([np.zeros(0, np.int64), *variants])
    distinct, row = np.unique(joined if len(joined) else np.zeros(1, np.int64), return_inverse=True)
    values = genome.values(joined) if values is None else values
    edges = np.cumsum([0, *map(len, variants)], dtype=np.int32)
    return WorkingSets(genome.fetch(distinct), put(row[: len(joined)], np.int32), put(values, np.float32), put(edges))


class Workspace:
    def __init__(
        self, regression: Regression, groups: Sequence[np.ndarray], outcomes: np.ndarray, weights: np.ndarray
    ) -> None:
        """Collective. Each model has its ascending `groups`, and a row of `outcomes` and of `weights`."""
        self.regression, genome, n_models = regression, regression.genome, len(groups)
        backend, put = genome.backend, genome.backend.to_device
        self._backend, parts = backend, [genome.penalty.take(own) for own in groups]
        self._sets = working_sets(regression, [variants for _, variants in parts])
        self._edges = edges = np.cumsum([0, *(len(variants) for _, variants in parts)])
        self._offsets = np.cumsum([0, *np.diff(edges) ** 2])
        scratch = (backend.empty((n_models, padded(genome.n_samples)), np.float32) for _ in range(3))
        self.responses = Responses(genome.backend.to_padded(outcomes), genome.backend.to_padded(weights), *scratch)

        size, shares = np.zeros(edges[-1], np.int32), np.zeros((edges[-1], 2))
        self._effects, self._slopes, self._state = (
            np.zeros(edges[-1]),
            np.zeros((edges[-1], 2)),
            np.zeros((3, edges[-1])),
        )
        self._coefficients, self._covariate_slopes = np.zeros((2, n_models, len(regression.basis)))
        self._totals, self._settings = np.zeros((2, n_models, 2))
        self.slots = []
        for m, (penalty, variants) in enumerate(parts):
            own = slice(edges[m], edges[m + 1])
            size[edges[m] + penalty.edges[:-1]], shares[own] = penalty.sizes, penalty.shares.repeat(penalty.sizes, 0)
            evaluated = (*self._slopes[own].T, self._covariate_slopes[m], self._totals[m])
            views = (self._effects[own], self._coefficients[m], *evaluated, self._settings[m], self._state[:, own])
            self.slots.append(Slot(self, m, variants, penalty, *views))
        hessians = backend.empty((int(self._offsets[-1]),), np.float32)
        self._quadratics = Quadratics(hessians, put(self._offsets, np.int64), self._sets.edges, put(size), put(shares))

    def refresh_hessian(self, slot: Slot, hessians: Hessians, afresh: bool) -> Profile:
        """At the model's last evaluation."""
        m, n = slot.model, len(slot.variants)
        rows = self._sets.row[self._edges[m] : self._edges[m + 1]]
        out = self._quadratics.hessians[self._offsets[m] : self._offsets[m + 1]].reshape(n, n)
        curvature = slot.row("curvatures").astype(np.float64)
        return hessians.make(slot.variants, self._sets.codes[rows], curvature, afresh, out)

    def run(self, routines: Sequence[Steps]) -> None:
        """Runs one generator for each slot, to its end."""
        waiting = {m: wanted for m, routine in enumerate(routines) if (wanted := next(routine, None))}
        while waiting:
            kind = "descend" if "descend" in waiting.values() else "evaluate"
            models = [m for m, wanted in waiting.items() if wanted == kind]
            chosen = np.zeros(len(routines), bool)
            chosen[models] = True
            serve = self._descend if kind == "descend" else self._evaluate
            serve(self._backend.to_device(np.array(models, np.int32)), chosen)
            for m in models:
                if wanted := next(routines[m], None):
                    waiting[m] = wanted
                else:
                    del waiting[m]

    def _evaluate(self, models: Array, chosen: np.ndarray) -> None:
        backend, basis, responses = self._backend, self.regression.basis_on_device, self.responses
        effects, coefficients = (backend.to_device(x, np.float32) for x in (self._effects, self._coefficients))
        is_logistic = self.regression.trait.family.is_logistic
        totals = backend.predict(self._sets, models, effects, basis, coefficients, responses, is_logistic)
        slopes, covariate_slopes = backend.gradients(self._sets, models, basis, *responses[-2:])
        totals, slopes, covariate_slopes = backend.all_to_host([totals, slopes, covariate_slopes])
        self._totals[chosen], self._covariate_slopes[chosen] = totals, covariate_slopes[chosen]
        np.copyto(self._slopes, slopes, where=chosen.repeat(np.diff(self._edges))[:, None])

    def _descend(self, models: Array, chosen: np.ndarray) -> None:
        backend, state = self._backend, self._backend.to_device(self._state)
        backend.descend(self._quadratics, models, backend.to_device(self._settings), state, _UPDATES)
        self._state[:] = backend.to_host(state)
