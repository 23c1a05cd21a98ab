"""Null models on the host, for the few tests that go through a variant sample by sample."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, ParamSpec, TypeVar

import numpy as np

from gwas_mpi.backend.arrays import on_host
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import orthonormal_basis, weighted_gram

P = ParamSpec("P")
T = TypeVar("T")


def on_demand(function: Callable[P, T]) -> Callable[P, T]:
    """Makes each result once, when the first thread asks for it. Most runs never do."""
    lock = threading.Lock()
    remembered: Callable[..., T] = cache(function)

    def get(*arguments: P.args, **keywords: P.kwargs) -> T:
        with lock:
            return remembered(*arguments, **keywords)

    return get


class SharedBasis(NamedTuple):
    """One float32 basis that spans the covariates of every set of samples. It begins with the intercept."""

    rows: np.ndarray  # [n_covariates, n_samples]
    by_sample: np.ndarray  # their transpose, which has a carrier's values together
    of_set: list[np.ndarray]  # each set's own basis, in terms of `rows`

    @staticmethod
    def of(covariates: Array, weights: Array, bases: Sequence[Array]) -> "SharedBasis":
        """From the `covariates` with their intercept, and each set's `weights` and basis."""
        anyone = weights.any(axis=0)
        shared = orthonormal_basis(covariates, anyone)
        rows = on_host(shared.astype(np.float32))
        shared *= anyone
        return SharedBasis(rows, np.ascontiguousarray(rows.T), [on_host(basis @ shared.T) for basis in bases])


@dataclass(frozen=True)
class SampleNull:
    """One trait's null model. Arrays are float32 [n_samples], and 0 outside its samples.

    With x a variant adjusted for the covariates under `weights`, the score is x'residual, its variance is
    x'(variances * x), and beta is the score over x'(weights * x).
    """

    basis: SharedBasis
    residual: np.ndarray
    weights: np.ndarray
    variances: np.ndarray
    probabilities: np.ndarray | None = None
    """Of a binary trait."""

    @staticmethod
    def of_risks(basis: SharedBasis, cases: np.ndarray, probabilities: np.ndarray) -> "SampleNull":
        weights = probabilities * (1 - probabilities)
        return SampleNull(basis, cases - probabilities, weights, weights, probabilities)

    @cached_property
    def gram(self) -> np.ndarray:
        """Of the basis, under the weights."""
        return weighted_gram(self.basis.rows, self.weights)

    def moved(self, coefficients: np.ndarray) -> "SampleNull":
        """A binary trait's, with these multiples of the basis added to its log odds."""
        p = self.probabilities
        assert p is not None
        odds = p * np.exp(coefficients.astype(np.float32) @ self.basis.rows)
        return SampleNull.of_risks(self.basis, np.rint(self.residual + p), odds / (1 - p + odds))
