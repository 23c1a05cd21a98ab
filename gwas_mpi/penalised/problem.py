"""What the solver is asked, and what it answers."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import whitener, with_intercept
from gwas_mpi.core.records import Cause, Failure
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError
from gwas_mpi.options.penalised import MAX_ACTIVE
from gwas_mpi.penalised.genome import Genome

MAX_GROUP = 2_000
"""Variants in a group. A group joins a working set whole, so a full set must leave room for one."""
TOLERANCE = 1e-4
"""A fit has converged when no KKT condition is off by more than this share of lambda."""


class TraitError(GwasError):
    """A fault that stops one trait, on every rank alike, and lets the others finish."""

    def __init__(self, message: str, cause: Cause = Cause.BEYOND_LIMITS) -> None:
        super().__init__(message)
        self.failure = Failure(cause, message)


@dataclass(frozen=True, kw_only=True)
class Fit:
    """Asks for a lasso fit of a trait. Arrays run over the trait's samples."""

    lambdas: Sequence[float] = ()
    """Descending."""
    relative: bool = False
    """Whether `lambdas` are shares of the least lambda at which no variant is active."""
    max_active: int | None = None
    """Ends the path at a lambda with this many active variants, or the nearest below. With no `lambdas`, that is the
    only point."""
    weights: np.ndarray | None = None
    """How often each sample counts. Default: once."""
    values: np.ndarray | None = None
    """Stands in for the trait's own."""
    held_out: np.ndarray | None = None
    """Marks the samples whose mean loss each point reports."""
    start: "Point | None" = None
    """A solution at a larger lambda, or for similar samples, to go on from. Its lambda stands for `lambda_max`."""

    def check(self, regression: "Regression") -> None:
        check_rows(regression, "Fit", weights=self.weights, values=self.values, held_out=self.held_out)
        lambdas = np.array(self.lambdas, float)
        if not len(lambdas) and not self.max_active:
            raise GwasError("Fit: give lambdas or max_active")
        if not (np.isfinite(lambdas).all() and (np.diff(lambdas, append=0) < 0).all()):
            raise GwasError("Fit: lambdas must descend, above 0")
        if self.start and (self.relative or not len(lambdas)):
            raise GwasError("Fit: a start needs absolute lambdas")
        if self.max_active is not None and not 1 <= self.max_active <= MAX_ACTIVE:
            raise GwasError(f"Fit: max_active must be 1 to {MAX_ACTIVE:,}")
        if self.weights is not None and (self.weights.min() < 0 or not self.weights.any()):
            raise GwasError("Fit: weights must not be negative, or all 0")
        if self.values is not None and regression.trait.family.is_logistic and not np.isin(self.values, (0, 1)).all():
            raise GwasError("Fit: values must be 0 or 1")


@dataclass(frozen=True)
class Point:
    """The solution at one lambda."""

    lambda_: float
    variants: np.ndarray
    """The active ones, ascending."""
    beta: np.ndarray
    """Per ALT allele."""
    covariates: np.ndarray
    """The intercept, and then each covariate's coefficient, which is 0 if it was dropped."""
    loss: float
    """The weighted mean."""
    objective: float
    held_out_loss: float
    violation: float
    """The largest breach of a KKT condition in the genome, as a share of lambda."""
    converged: bool


@dataclass(frozen=True)
class Path:
    points: list[Point]
    lambda_max: float
    """The least lambda at which no variant is active."""
    cut_short: str | None
    """Why the solver could not go as far as it was asked."""

    @property
    def converged(self) -> bool:
        return not self.cut_short and all(point.converged for point in self.points)


class Regression:
    """A trait that every sample has, with its covariates and genotypes."""

    def __init__(self, genome: Genome, trait: Trait, covariates: np.ndarray) -> None:
        """`covariates` is [n_covariates, n_samples], without an intercept."""
        self.genome = genome
        self.trait = trait
        covariates = with_intercept(covariates)
        self.transform = whitener(covariates, np.full(genome.n_samples, 1 / genome.n_samples))[0]
        self.basis = self.transform @ covariates
        """Orthogonal rows with a mean square of 1; the first is all ones."""

    def on(self, genome: Genome) -> "Regression":
        """The same trait and covariates, with another scaling of the same variants."""
        twin = copy.copy(self)
        twin.genome = genome
        return twin

    @cached_property
    def basis_on_device(self) -> Array:
        return self.genome.backend.to_padded(self.basis)


def check_rows(regression: Regression, request: str, **rows: np.ndarray | None) -> None:
    """Kernels trust their inputs, and a user's routine makes these."""
    n_samples = regression.genome.n_samples
    for name, row in rows.items():
        if row is not None and not (
            isinstance(row, np.ndarray) and row.shape == (n_samples,) and np.isfinite(row).all()
        ):
            raise GwasError(f"{request}: {name} must be an array of {n_samples:,} finite numbers, one a sample")
