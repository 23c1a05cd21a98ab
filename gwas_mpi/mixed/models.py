"""The prior, and a batch of models as an optimiser takes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from gwas_mpi.backend.arrays import namespace
from gwas_mpi.backend.base import slices_for
from gwas_mpi.backend.layout import Array
from gwas_mpi.backend.operator import GenotypeOperator, VariantPlan
from gwas_mpi.checkpoints import Checkpoints
from gwas_mpi.core.designs import Designs
from gwas_mpi.mixed.outcomes import Outcomes

WHOLE_GENOME = -1
_STATE = ("effects", "latent", "predictor")


@dataclass(frozen=True)
class Prior:
    """effect_j ~ a N(0, t_j^2) + (1 - a) delta_0, with t_j^2 proportional to var(x_j)^exponent.

    h2 sets the expected genetic variance, and the residual variance; see `Family`.
    """

    sparsity: float  # a
    exponent: float
    h2: float


class Optimiser(Protocol):
    genotypes: GenotypeOperator
    checkpoints: Checkpoints
    """Those of the traits being fitted."""
    has_latent: bool
    """Whether a warm start needs `Models.latent`."""

    def fit(self, models: "Models", designs: Designs, tolerance: float) -> None:
        """Raises each model's ELBO until a pass moves its predictor by under `tolerance`, relative to its residual."""


def share_converged(change: np.ndarray, tolerance: float) -> float:
    """A guess, for the progress bar: each model's change falls about geometrically from 1 to the tolerance."""
    return float(np.clip(np.log(np.clip(change, 1e-9, 1)) / np.log(tolerance), 0, 1).mean())


@dataclass(frozen=True)
class Models:
    """An optimiser updates `effects`, `latent`, `predictor` and `converged` in place.

    Arrays over variants and over samples stay on the device, from the search for a prior to the calibration.
    """

    outcomes: Outcomes
    outcome: np.ndarray  # [n_models]: a row of `outcomes`
    design: np.ndarray  # [n_models]
    left_out: np.ndarray  # [n_models]: a segment, or WHOLE_GENOME
    priors: Sequence[Prior]
    noise: np.ndarray  # [n_models]: the residual variance
    effects: Array  # float32 [n_models, n_variants]: posterior means per allele
    latent: Array  # float32 [n_models, n_variants or 0]: the optimiser's own parameter of each effect
    predictor: Array  # float32 [n_models, n_samples]: X @ effects plus the covariates' part, for every sample
    converged: np.ndarray  # [n_models]
    lost: Array | None = None
    """float32 [n_models, n_samples]: what was taken from a converged predictor to make this start. A fit that stops too
    soon overstates the signal there, so an optimiser that watches it may be less strict about the rest."""

    @staticmethod
    def cold(
        optimiser: Optimiser, outcomes: Outcomes, outcome: np.ndarray, design: np.ndarray, priors: Sequence[Prior]
    ) -> "Models":
        """Whole-genome models with no effects yet."""
        xp = optimiser.genotypes.backend.xp
        n_models, n_variants = len(priors), optimiser.genotypes.n_variants
        return Models(
            outcomes=outcomes,
            outcome=outcome,
            design=design,
            left_out=np.full(n_models, WHOLE_GENOME),
            priors=priors,
            noise=np.array([outcomes.family.residual_variance(prior.h2) for prior in priors]),
            effects=xp.zeros((n_models, n_variants), np.float32),
            latent=xp.zeros((n_models, n_variants if optimiser.has_latent else 0), np.float32),
            predictor=outcomes.baseline[outcome],
            converged=np.zeros(n_models, bool),
        )

    def __len__(self) -> int:
        return len(self.priors)

    @property
    def identity(self) -> tuple:
        """Tells one batch of a fit from another."""
        return list(self.priors), self.outcome.tolist(), self.left_out.tolist()

    def take(self, index: np.ndarray) -> "Models":
        """Copies of some of the models, as warm starts."""
        names = ("outcome", "design", "left_out", "noise", "converged", *_STATE)
        return replace(self, priors=[self.priors[i] for i in index], **{n: getattr(self, n)[index] for n in names})

    def start_from(self, model: int, other: "Models", source: int) -> None:
        for name in _STATE:
            getattr(self, name)[model] = getattr(other, name)[source]

    def residual(self, model: int, designs: Designs) -> Array:
        """The outcome less its expectation, and 0 outside the model's samples."""
        expected = self.outcomes.family.mean(self.predictor[model].astype(float))
        difference = self.outcomes.values[self.outcome[model]] - expected
        return namespace(difference).where(designs.weights[self.design[model]] > 0, difference, 0)

    def slices_needed(self, designs: Designs, precision: float) -> int:
        """`slices_for` the residuals, judged by one model of each outcome."""
        one_each = np.unique(self.outcome, return_index=True)[1].tolist()
        return max(slices_for(self.residual(model, designs)[None], precision) for model in one_each)

    def kernel_priors(self, plan: VariantPlan) -> np.ndarray:
        """[n_models, 4]: (1 - a) / a, the slab t_j^2 / var(x_j)^exponent, the exponent and the residual variance."""
        totals = {e: float((plan.variance ** (1 + e)).sum()) for e in {prior.exponent for prior in self.priors}}
        rows = []
        for prior in self.priors:
            slab = self.outcomes.family.genetic_variance(prior.h2) / prior.sparsity / totals[prior.exponent]
            rows.append((1 / prior.sparsity - 1, slab, prior.exponent))
        return np.column_stack([rows, self.noise])
