"""The kinds of trait. Each knows its likelihood, what makes a trait of its kind unusable, and its null model."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from gwas_mpi.backend.arrays import namespace, on_host
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import project_out
from gwas_mpi.core.logistic import expit, fit_logistic, log_loss
from gwas_mpi.core.null_model import LocoOffset, NullModel
from gwas_mpi.core.traits import Trait

log = logging.getLogger(__name__)
MIN_CASES = 10
"""Of cases, and of controls. With fewer, not even the corrected tails are right."""
_EXPLAINED = 1e-10
"""A residual with less than this share of the trait's variance is rounding error."""
_NO_WEIGHT = 1e-6
"""Under this p (1 - p), the covariates have settled a sample's status."""


class Family(ABC):
    """Arrays over samples may be on the host or on a GPU, all in one place."""

    is_logistic: bool
    """Which of the kernels' two likelihoods it takes: logistic, or else Gaussian."""

    def __reduce__(self) -> str:
        """There is one of each family, in a pickle too."""
        return type(self).__name__.upper()

    def n_cases(self, trait: Trait) -> int | None:
        return None

    @abstractmethod
    def mean(self, predictor: Array) -> Array:
        """The trait's expectation."""

    @abstractmethod
    def loss(self, values: Array, predictor: Array) -> Array:
        """Each sample's negative log-likelihood, up to a constant, at a dispersion of 1."""

    @abstractmethod
    def dispersion(self, squares: float, degrees_of_freedom: int) -> float:
        """Given a residual's weighted sum of `squares`."""

    @abstractmethod
    def refit(self, values: Array, predictor: Array, basis: Array, weights: Array) -> Array:
        """`predictor` with the best further part from the covariates' `basis`, for samples without weight too."""

    @abstractmethod
    def fit(
        self, traits: Sequence[Trait], basis: Array, weights: Array, offsets: Sequence[LocoOffset]
    ) -> list[NullModel]:
        """For traits with the same samples, which are those with `weights`. The `basis` is orthonormal under them."""

    @abstractmethod
    def why_unusable(self, null: NullModel) -> str | None:
        """From a trait's fit to the covariates alone."""

    @abstractmethod
    def genetic_variance(self, h2: float) -> float:
        """Of the linear predictor, for a trait whose residual from the covariates has a dispersion of 1."""

    @abstractmethod
    def residual_variance(self, h2: float) -> float:
        """The dispersion that the genetic part leaves of it."""

    def fit_one(self, trait: Trait, basis: Array, offset: LocoOffset | None = None) -> NullModel:
        """`fit` for one trait, with equal weights."""
        return self.fit([trait], basis, trait.observed.astype(float), [offset or LocoOffset()])[0]


class Gaussian(Family):
    is_logistic = False

    def mean(self, predictor: Array) -> Array:
        return predictor

    def loss(self, values: Array, predictor: Array) -> Array:
        return (values - predictor) ** 2 / 2

    def dispersion(self, squares: float, degrees_of_freedom: int) -> float:
        return squares / degrees_of_freedom

    def refit(self, values: Array, predictor: Array, basis: Array, weights: Array) -> Array:
        return values - project_out(values - predictor, basis, weights)

    def fit(
        self, traits: Sequence[Trait], basis: Array, weights: Array, offsets: Sequence[LocoOffset]
    ) -> list[NullModel]:
        xp = namespace(basis)
        observed = weights > 0
        left = xp.stack([trait.less(offset.prediction) for trait, offset in zip(traits, offsets, strict=True)])
        residuals = project_out(left, basis, weights)
        residuals *= observed
        # One copy brings all the sums from a GPU.
        sums = on_host(xp.concatenate([residuals**2 @ weights, observed.sum()[None]]))
        degrees_of_freedom = int(sums[-1]) - len(basis)
        dispersions = [self.dispersion(squares, degrees_of_freedom) for squares in sums[:-1].tolist()]
        return [
            NullModel(trait, offset, basis, residual, weights, dispersion)
            for trait, offset, residual, dispersion in zip(traits, offsets, residuals, dispersions, strict=True)
        ]

    def why_unusable(self, null: NullModel) -> str | None:
        centred = null.trait.less(0.0)
        if null.residual @ null.residual < _EXPLAINED * (centred @ centred):
            return "the covariates explain all of it"
        return None

    def genetic_variance(self, h2: float) -> float:
        return h2

    def residual_variance(self, h2: float) -> float:
        return 1 - h2


class Binomial(Family):
    """1 is a case and 0 a control. Samples have equal weights."""

    is_logistic = True

    def n_cases(self, trait: Trait) -> int:
        return int((trait.values == 1).sum())

    def mean(self, predictor: Array) -> Array:
        return expit(predictor)

    def loss(self, values: Array, predictor: Array) -> Array:
        return log_loss(values, predictor)

    def dispersion(self, squares: float, degrees_of_freedom: int) -> float:
        return 1.0

    def refit(self, values: Array, predictor: Array, basis: Array, weights: Array) -> Array:
        return fit_logistic(values, predictor, basis, weights > 0)

    def fit(
        self, traits: Sequence[Trait], basis: Array, weights: Array, offsets: Sequence[LocoOffset]
    ) -> list[NullModel]:
        observed = weights > 0
        nulls = []
        for trait, offset in zip(traits, offsets, strict=True):
            cases = trait.filled
            predictor = self.refit(cases, observed * offset.prediction, basis, weights)
            risk = expit(predictor) * observed
            nulls.append(NullModel(trait, offset, basis, cases - risk, risk * (1 - risk), 1.0, predictor))
        return nulls

    def why_unusable(self, null: NullModel) -> str | None:
        trait = null.trait
        n_cases = self.n_cases(trait)
        n_controls = int(trait.observed.sum()) - n_cases
        if min(n_cases, n_controls) < MIN_CASES:
            return f"it has {n_cases:,} cases and {n_controls:,} controls, and needs {MIN_CASES} of each"
        if null.weights.sum() < MIN_CASES / 4:  # the information in that many samples at even odds
            return "the covariates separate its cases from its controls"
        if n_separated := int(((null.weights < _NO_WEIGHT) & trait.observed).sum()):
            log.warning("%s: the covariates separate %d samples, which thus carry no weight", trait.name, n_separated)
        return None

    def genetic_variance(self, h2: float) -> float:
        """h2 is on the scale of a logistic liability, whose own variance is pi^2 / 3."""
        return np.pi**2 / 3 * h2 / (1 - h2)

    def residual_variance(self, h2: float) -> float:
        return 1.0


GAUSSIAN = Gaussian()
BINOMIAL = Binomial()
FAMILIES = (GAUSSIAN, BINOMIAL)
"""In the order in which a command takes them. Step 2's checkpoints depend on it."""
