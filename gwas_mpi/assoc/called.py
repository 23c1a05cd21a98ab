"""Tests in just the samples that have a call.

A missing call takes its variant's mean, which is right where calls are missing at random. `CallScreen` finds the tests
in which the samples that lack a call differ from the others, as they do by array, batch, sex or case status. `refit`
then fits the null model again without those samples.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gwas_mpi.assoc.batch import Batch
from gwas_mpi.assoc.called_sums import CalledSums, Solved, solve
from gwas_mpi.assoc.columns import Columns
from gwas_mpi.assoc.host import SampleNull
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import LEAST_LEFT

_CLEAR_Z = 4.0
"""Calls that are missing at random pass this in about 1 test of 10,000, and those only cost time."""
_LEAST_CHANGE, _MOST_CHANGE = 0.015, 0.05
"""In the variance of a score. A smaller change does no harm, and a larger one is refitted even if it may be chance."""
_LEAST_SHIFT = 0.25
"""In z^2 times the odds of a missing call. With less, what ancestry makes of the residual's shift is under 0.1 in z."""
_INTERCEPT_STEP, _COVARIATE_STEP = 0.02, 0.25
"""In the log odds of the sample that moves most. A binary null model moves by whole steps, so that variants with alike
calls share it, and yet no result depends on another variant. A score's variance is then right to 1%."""
_MAX_MOVE = 2.0
"""In log odds. A full Newton step from a rare disease's risks would overshoot."""
_MAX_ROUNDS = 10
"""They reach any prevalence. A batch that is left without cases would never settle."""
_NEAR = 0.6
"""Of a step. It is over a half, so that an optimum between two places is not chased to and fro."""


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
    dispersion: np.ndarray  # of a quantitative trait among the called, over that one
    degrees_of_freedom: np.ndarray


def refit(batch: Batch, variants: np.ndarray, sample_set: int, null: SampleNull) -> Iterator[CalledFit]:
    """Scores these variants of the batch for one trait. A binary null model takes Newton steps on a grid first."""
    values = batch.values(np.full(len(variants), sample_set), variants, missing=np.nan)
    peaks = null.basis.peaks
    grid = np.where(np.arange(len(peaks)) == 0, _INTERCEPT_STEP, _COVARIATE_STEP) / peaks
    places = np.zeros((len(variants), len(peaks)))
    waiting = np.arange(len(variants))
    for rounds_left in reversed(range(_MAX_ROUNDS)):
        limits = _NEAR * grid if null.probabilities is not None and rounds_left else np.full(len(grid), np.inf)
        distinct, place_of = np.unique(places[waiting], axis=0, return_inverse=True)
        is_left = np.zeros(len(variants), bool)
        for number, place in enumerate(distinct):
            own = waiting[place_of == number]
            moved = null.moved(place * grid) if place.any() else null
            found = solve(CalledSums.of(moved), batch.genotypes.view(np.uint64), variants[own], values[own], limits)
            longest = np.abs(found.steps * peaks).max(axis=1, keepdims=True)
            places[own] += np.rint(found.steps / np.maximum(longest / _MAX_MOVE, 1) / grid)
            is_left[own] = ~found.is_scored
            if len(scored := own[found.is_scored]):
                yield _fit(moved, variants[scored], values[scored], found)
        waiting = np.flatnonzero(is_left)
        if not len(waiting):
            return


def _fit(null: SampleNull, variants: np.ndarray, values: np.ndarray, found: Solved) -> CalledFit:
    scores, information, variances, explained, dispersion, degrees_of_freedom = found.results[found.is_scored].T
    has_test = (information > LEAST_LEFT * explained) & (degrees_of_freedom > 1)
    if null.probabilities is None:
        has_test &= dispersion > LEAST_LEFT**2  # or else the trait is constant among the called
    return CalledFit(
        null=null,
        variants=variants,
        values=values,
        coefficients=found.coefficients[found.is_scored],
        scores=scores,
        information=np.where(has_test, information, np.nan),
        variances=variances,
        dispersion=dispersion,
        degrees_of_freedom=degrees_of_freedom,
    )
