"""The working sets of several models on the device, and a loop that serves all of them from each kernel launch.

A model's own logic is a generator. It works on its `Slot`, and yields the name of the kernel that it waits for.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gwas_mpi.backend.descent import Quadratics, Responses, WorkingSets
from gwas_mpi.backend.layout import padded
from gwas_mpi.penalised.genome import Genome
from gwas_mpi.penalised.hessian import Hessians, Profile
from gwas_mpi.penalised.penalty import Penalty
from gwas_mpi.penalised.problem import Regression

Kernel = Literal["evaluate", "descend"]
Steps = Generator[Kernel, None, None]
_MAX_UPDATES = 100_000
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

    @property
    def loss(self) -> float:
        return self.totals[0]

    @property
    def curvature(self) -> float:
        """Summed over the samples."""
        return self.totals[1]

    @property
    def proposal(self) -> np.ndarray:
        """The effects that the last descent reached."""
        return self.state[0]

    def descend(self, lambda_: float, tolerance: float) -> Steps:
        self.settings[:] = lambda_, tolerance
        yield "descend"

    def row(self, name: str) -> np.ndarray:
        """A copy of this model's row of one of the `Responses`."""
        genome = self.workspace.regression.genome
        return genome.backend.to_host(getattr(self.workspace.responses, name)[self.model, : genome.n_samples]).copy()


def working_sets(genome: Genome, variants: Sequence[np.ndarray]) -> WorkingSets:
    """Collective. Each model has its own `variants`."""
    put = genome.backend.to_device
    joined = np.concatenate([np.zeros(0, np.int64), *variants])
    distinct, row = np.unique(joined if len(joined) else np.zeros(1, np.int64), return_inverse=True)
    values = genome.values(joined)
    edges = np.cumsum([0, *map(len, variants)], dtype=np.int32)
    return WorkingSets(genome.fetch(distinct), put(row[: len(joined)], np.int32), put(values, np.float32), put(edges))


class Workspace:
    def __init__(
        self, regression: Regression, groups: Sequence[np.ndarray], outcomes: np.ndarray, weights: np.ndarray
    ) -> None:
        """Collective. Each model has its ascending `groups`, and a row of `outcomes` and of `weights`."""
        self.regression = regression
        genome = regression.genome
        self._backend = backend = genome.backend
        put = backend.to_device
        n_models = len(groups)
        parts = [genome.penalty.take(own) for own in groups]
        self._sets = working_sets(genome, [variants for _, variants in parts])
        self._edges = edges = np.cumsum([0, *(len(variants) for _, variants in parts)])
        self._offsets = np.cumsum([0, *np.diff(edges) ** 2])
        scratch = (backend.empty((n_models, padded(genome.n_samples)), np.float32) for _ in range(3))
        self.responses = Responses(backend.to_padded(outcomes), backend.to_padded(weights), *scratch)

        n_coordinates = edges[-1]
        size = np.zeros(n_coordinates, np.int32)
        shares = np.zeros((n_coordinates, 2))
        self._effects = np.zeros(n_coordinates)
        self._gradients = np.zeros((n_coordinates, 2))
        self._state = np.zeros((3, n_coordinates))
        self._coefficients, self._covariate_gradients = np.zeros((2, n_models, len(regression.basis)))
        self._totals, self._settings = np.zeros((2, n_models, 2))
        self.slots = []
        for model, (penalty, variants) in enumerate(parts):
            own = slice(edges[model], edges[model + 1])
            size[own][penalty.edges[:-1]] = penalty.sizes
            shares[own] = penalty.shares.repeat(penalty.sizes, 0)
            slot = Slot(
                workspace=self,
                model=model,
                variants=variants,
                penalty=penalty,
                effects=self._effects[own],
                coefficients=self._coefficients[model],
                gradient=self._gradients[own, 0],
                squares=self._gradients[own, 1],
                covariate_gradient=self._covariate_gradients[model],
                totals=self._totals[model],
                settings=self._settings[model],
                state=self._state[:, own],
            )
            self.slots.append(slot)
        hessians = backend.empty((int(self._offsets[-1]),), np.float32)
        self._quadratics = Quadratics(hessians, put(self._offsets, np.int64), self._sets.edges, put(size), put(shares))

    def refresh_hessian(self, slot: Slot, hessians: Hessians, afresh: bool) -> Profile:
        """At the model's last evaluation."""
        model = slot.model
        size = len(slot.variants)
        rows = self._sets.row[self._edges[model] : self._edges[model + 1]]
        out = self._quadratics.hessians[self._offsets[model] : self._offsets[model + 1]].reshape(size, size)
        curvature = slot.row("curvatures").astype(np.float64)
        return hessians.make(slot.variants, self._sets.codes[rows], curvature, afresh, out)

    def run(self, routines: Sequence[Steps]) -> None:
        """Runs one generator for each slot, to its end."""
        waiting = [next(routine, None) for routine in routines]
        while any(waiting):
            kernel = "descend" if "descend" in waiting else "evaluate"
            models = np.array([model for model, wanted in enumerate(waiting) if wanted == kernel], np.int32)
            if kernel == "descend":
                self._descend(models)
            else:
                self._evaluate(models)
            for model in models.tolist():
                waiting[model] = next(routines[model], None)

    def _evaluate(self, models: np.ndarray) -> None:
        backend = self._backend
        basis = self.regression.basis_on_device
        responses = self.responses
        on_device = backend.to_device(models)
        effects = backend.to_device(self._effects, np.float32)
        coefficients = backend.to_device(self._coefficients, np.float32)
        is_logistic = self.regression.trait.family.is_logistic
        totals = backend.predict(self._sets, on_device, effects, basis, coefficients, responses, is_logistic)
        gradients = backend.gradients(self._sets, on_device, basis, responses.residuals, responses.curvatures)
        totals, of_variants, of_covariates = backend.all_to_host([totals, *gradients])
        chosen = np.zeros(len(self.slots), bool)
        chosen[models] = True
        self._totals[chosen] = totals
        self._covariate_gradients[chosen] = of_covariates[chosen]
        np.copyto(self._gradients, of_variants, where=chosen.repeat(np.diff(self._edges))[:, None])

    def _descend(self, models: np.ndarray) -> None:
        put = self._backend.to_device
        state = put(self._state)
        self._backend.descend(self._quadratics, put(models), put(self._settings), state, _MAX_UPDATES)
        self._state[:] = self._backend.to_host(state)
