"""Tests in just the samples that have a call.

A missing call takes its variant's mean, which is right where calls are missing at random. `CallScreen` finds the tests
in which the samples that lack a call differ from the others, as they do by array, batch, sex or case status. `refit`
then fits the null model again without those samples.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gwas_mpi.assoc.batch import Batch
from gwas_mpi.assoc.columns import Columns
from gwas_mpi.assoc.host import SampleNull
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import LEAST_LEFT

_CLEAR_Z = 3.5
"""Calls that are missing at random pass this in 1 test of 2,000, and those only cost time."""
_LEAST_CHANGE, _MOST_CHANGE = 0.015, 0.05
"""In the variance of a score. A smaller change does no harm, and a larger one is refitted even if it may be chance."""
_LEAST_SHIFT = 0.25
"""In z^2 times the odds of a missing call. With less, what ancestry makes of the residual's shift is under 0.1 in z."""
_RIDGE = 1e-7
"""Of the mean information. It drops a covariate that is constant among the called, as sex is on Y."""
_INTERCEPT_STEP, _COVARIATE_STEP = 0.02, 0.25
"""In the log odds of the sample that moves most. A binary null model moves by whole steps, so that variants with alike
calls share it, and yet no result depends on another variant. A score's variance is then right to 1%."""
_MAX_MOVE = 2.0
"""In log odds. A full Newton step from a rare disease's risks would overshoot."""
_MAX_ROUNDS = 10
"""They reach any prevalence. A batch that is left without cases would never settle."""
_BLOCK_CELLS = 2**22
"""Genotypes that are decoded at a time."""
_KEPT_NULLS = 16
"""Enough for the rounds of two patterns of calls that alternate."""


class CallScreen:
    def __init__(self, backend: Backend, residuals: Array, variances: Array, set_of: np.ndarray, dosages: bool) -> None:
        """Takes the rows of the scores, and what each sample's square is expected to be; [n_traits, n_samples]."""
        self._set_of = set_of
        excess = residuals * residuals
        squares = excess.sum(axis=1, keepdims=True)
        excess /= squares
        excess -= variances / variances.sum(axis=1, keepdims=True)
        noise = backend.xp.einsum("ts,ts->t", excess, excess)[:, None]
        self._squares, self._noise = backend.all_to_host([squares, noise])
        self.columns = Columns(backend, excess, set_of, n_slices=2, dosages=dosages)
        """A bundle must sum these over the missing calls."""

    def __call__(self, batch: Batch, residuals: Columns) -> np.ndarray:
        """Marks the tests [n_traits, n_variants] that need `refit`."""
        excess = batch.dot_missing(self.columns)
        sums = batch.dot_missing(residuals)
        if excess is None or sums is None:
            return np.zeros((len(self._set_of), len(batch.genotypes)), bool)
        called = batch.called_share[self._set_of]
        chance = called * (1 - called)  # the variance of a sum over random missing calls, per sum of squares
        clear_change = _CLEAR_Z * np.sqrt(self._noise * chance)
        varies_otherwise = np.abs(excess) > np.clip(clear_change, _LEAST_CHANGE * called, _MOST_CHANGE * called)
        is_shifted = sums**2 > self._squares * np.maximum(_CLEAR_Z**2 * chance, _LEAST_SHIFT * called**2)
        return (varies_otherwise | is_shifted) & (chance > 0)


class CalledFit(NamedTuple):
    """Of some variants that share a null model; arrays run over them. Information is NaN where there is no test."""

    null: SampleNull
    variants: np.ndarray
    values: np.ndarray  # from `Batch.values`, with NaN for a missing call
    coefficients: np.ndarray  # [n, n_covariates]: of each one's regression on the null model's basis
    scores: np.ndarray
    information: np.ndarray
    variances: np.ndarray  # of the scores, at the null model's dispersion
    dispersion: np.ndarray  # among the called, over that one
    degrees_of_freedom: np.ndarray


def refit(batch: Batch, variants: np.ndarray, sample_set: int, null: SampleNull) -> Iterator[CalledFit]:
    """Scores these variants of the batch for one trait."""
    n_covariates, n_samples = null.basis.rows.shape
    peaks = np.maximum(null.basis.rows.max(axis=1), -null.basis.rows.min(axis=1))
    steps = np.where(np.arange(n_covariates) == 0, _INTERCEPT_STEP, _COVARIATE_STEP)

    @lru_cache(_KEPT_NULLS)
    def sums_at(place: tuple[int, ...]) -> _CalledSums:
        return _CalledSums(null.moved(np.array(place) * steps / peaks) if any(place) else null)

    for block in np.array_split(variants, min(len(variants), 1 + len(variants) * n_samples // _BLOCK_CELLS)):
        values = batch.values(np.full(len(block), sample_set), block, missing=np.nan)
        rows = batch.rows(block, values, n_samples)
        missing = np.isnan(rows)
        rows[missing] = 0
        waiting = {(0,) * n_covariates: list(range(len(block)))}
        for round_left in reversed(range(_MAX_ROUNDS)):
            moved = defaultdict(list)
            for place, members in waiting.items():
                sums = sums_at(place)
                settled = {}
                for j in members:
                    solution = sums.solve(missing[j])
                    move = solution.step * peaks
                    n_steps = move / max(1.0, np.abs(move).max() / _MAX_MOVE) / steps
                    # Beyond a half, so that an optimum between two places is not chased to and fro.
                    if null.probabilities is not None and round_left and np.abs(n_steps).max() > 0.6:
                        moved[tuple((place + np.rint(n_steps).astype(int)).tolist())].append(j)
                    else:
                        settled[j] = solution
                if own := list(settled):
                    yield _score(sums.null, block[own], values[own], rows[own], ~missing[own], list(settled.values()))
            waiting = moved


class _Solution(NamedTuple):
    """The null model's least-squares problem among the called."""

    inverse: np.ndarray  # of the basis's Gram matrix
    step: np.ndarray  # to the best coefficients
    gain: float  # in the weighted sum of squares
    rank: float


class _CalledSums:
    """Goes from one variant's called samples to the next's by those that differ, who are few within an array."""

    def __init__(self, null: SampleNull) -> None:
        self.null = null
        self._missing = np.zeros(len(null.weights), bool)
        self._gram = null.gram.copy()
        self._gradient = (null.basis.rows @ null.residual).astype(float)
        self._ridge = _RIDGE * np.diag(null.gram).mean()

    def solve(self, missing: np.ndarray) -> _Solution:
        changed = np.flatnonzero(missing != self._missing)
        self._missing = missing
        rows = self.null.basis.by_sample[changed].astype(float)
        signs = np.where(missing[changed], -1.0, 1.0)
        self._gram += rows.T * (signs * self.null.weights[changed]) @ rows
        self._gradient += signs * self.null.residual[changed] @ rows
        inverse = np.linalg.inv(self._gram + self._ridge * np.eye(len(self._gram)))
        step = inverse @ self._gradient
        return _Solution(inverse, step, step @ self._gradient, len(step) - self._ridge * np.trace(inverse))


def _score(
    null: SampleNull,
    variants: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    called: np.ndarray,
    solutions: list[_Solution],
) -> CalledFit:
    """`rows` [n, n_samples] are the variants, with 0 where they are not `called`. They are overwritten."""
    inverses, _, gains, ranks = map(np.array, zip(*solutions, strict=True))
    loadings = (rows * null.weights) @ null.basis.by_sample
    coefficients = (inverses @ loadings[:, :, None])[:, :, 0]
    rows -= coefficients.astype(np.float32) @ null.basis.rows
    rows *= called
    scores = (rows @ null.residual).astype(float)
    rows *= rows
    information = (rows @ null.weights).astype(float)
    variances = information if null.variances is null.weights else (rows @ null.variances).astype(float)
    # Under the weights that least squares gives each sample: how many there are, their squares, and the expected ones.
    observed = null.weights > 0
    by_sample = np.array([null.weights, null.residual, null.variances], float)
    by_sample[1] **= 2
    by_sample /= np.where(observed, null.weights, 1)
    n_called, squares, expected = by_sample @ called.T
    degrees_of_freedom = n_called - np.rint(ranks)
    dispersion = np.ones(len(scores))
    if null.probabilities is None:
        dispersion = (squares - gains) * n_called / np.maximum(expected * degrees_of_freedom, 1e-30)
    explained = (loadings * coefficients).sum(axis=1)
    has_test = (information > LEAST_LEFT * explained) & (degrees_of_freedom > 1) & (dispersion > LEAST_LEFT**2)
    information = np.where(has_test, information, np.nan)
    return CalledFit(
        null, variants, values, coefficients, scores, information, variances, dispersion, degrees_of_freedom
    )
