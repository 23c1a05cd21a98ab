"""Family-wise p-values from the largest statistic in the genome, under permutations of the null model's residuals."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gwas_mpi.core.covariates import LEAST_LEFT
from gwas_mpi.core.logistic import expit
from gwas_mpi.core.null_model import NullModel
from gwas_mpi.montecarlo.driver import Replicate, TraitData
from gwas_mpi.montecarlo.exchange import Exchange
from gwas_mpi.montecarlo.scans import Scan
from gwas_mpi.penalised.problem import Fit, Path, Regression
from gwas_mpi.penalised.solver import solve

ALPHAS = (0.1, 0.05, 0.01, 0.001)
_TIE = 1e-5
"""Statistics this close, relatively, are equal to within the rounding of single precision."""
_COARSE_STEP, _FINE_STEP = 0.95, 0.995
"""Ratios of successive lambdas: above every null maximum, where no p-value depends on the step, and among them."""
_MAX_ENTRIES = 2_000
"""Active variants at which the trait's own path stops, which bounds its cost."""
_LEAST_VARIANCE = 1e-6
"""A variant with less than this left after the covariates is not tested."""


@dataclass(frozen=True)
class Segment:
    """Variants that are tested against one null model."""

    within: range
    null: NullModel
    is_calibrated: bool = False
    """Whether a mixed model found the variance ratio of its scores. If not, that comes from the close relatives."""


class _Residuals:
    """A segment's null model, and what becomes of other residuals under it."""

    def __init__(self, subject: TraitData, segment: Segment) -> None:
        self.segment = segment
        self._null = segment.null
        self._kinship = subject.kinship
        self.weights = segment.null.weights
        self.basis = segment.null.basis
        self.root_weights = np.sqrt(self.weights)
        self.residual = self.adjust(segment.null.residual)

    @property
    def calibrated(self) -> NullModel:
        if self.segment.is_calibrated:
            return self._null
        ratio = float(self._kinship.variance_ratio(self.residual, np.ones(len(self.residual))))
        return replace(self._null, offset=replace(self._null.offset, variance_ratio=ratio))

    def adjust(self, residual: np.ndarray) -> np.ndarray:
        return residual - self.weights * (self.basis @ residual @ self.basis)

    def standard_error(self, residual: np.ndarray, ratio: float | None = None) -> float:
        """The standard deviation of x . residual, for an adjusted variant x of unit weighted length."""
        variance = self._null.trait.family.dispersion(residual @ residual, len(residual) - len(self.basis))
        return np.sqrt(variance * (ratio or self._kinship.variance_ratio(residual, np.ones(len(residual)))))


class Permutation:
    """Each replicate gives the lasso's largest entry lambda; or, once `score_tests` has run, the largest |z|."""

    def __init__(self, subject: TraitData, segments: Sequence[Segment]) -> None:
        self._subject = subject
        self._nulls = [_Residuals(subject, segment) for segment in segments]
        self._pearson = np.array([null.residual / null.root_weights for null in self._nulls])
        # A residual of one segment is extreme where that segment's own risk is, so each has its own strata.
        log_odds = [segment.null.predictor for segment in segments if segment.null.predictor is not None]
        risks = expit(np.array(log_odds)) if log_odds else None
        standardised = self._pearson[0] / self._pearson[0].std()
        self.exchange = Exchange(subject.kinship, standardised, risks, subject.trait.name)
        self._standard_error = self._nulls[0].standard_error(self._nulls[0].residual)
        self._scale: np.ndarray | None = None
        """[n_variants]: what turns a score into z; 0 for a variant that is not tested."""

    def calibrated_nulls(self) -> list[NullModel]:
        """Of the segments, each with the variance ratio of its scores."""
        return [null.calibrated for null in self._nulls]

    def score_tests(self) -> np.ndarray:
        """Collective: each variant's z, or NaN. From now on, replicates give the largest |z|."""
        genome = self._subject.regression.genome
        found = np.zeros((2, len(genome)))
        for null in self._nulls:
            residual = null.residual / null.standard_error(null.residual, null.calibrated.offset.variance_ratio)
            rows = np.vstack([residual, null.basis * null.weights])
            for place, sums in genome.moments(rows, null.weights, null.segment.within):
                scores, loadings, squares = sums[0], sums[1:-1], sums[-1]
                variance = squares - (loadings**2).sum(axis=0)
                usable = (variance > LEAST_LEFT * squares) & (variance > _LEAST_VARIANCE)
                found[:, place] = scores, np.where(usable, 1 / np.sqrt(np.maximum(variance, _LEAST_VARIANCE)), 0)
        scores, self._scale = genome.ranks.allreduce(found)
        return np.where(self._scale > 0, scores * self._scale, np.nan)

    def routine(self, replicate: Replicate) -> Generator[list[Scan], Any, dict[str, Any]]:
        scans = []
        for null, row in zip(self._nulls, self.exchange.permute(self._pearson, replicate.rng), strict=True):
            residual = null.adjust(row * null.root_weights)
            # Each statistic is put on the trait's own scale, which allows for any relatives that were parted. A scan
            # takes a mean over the samples, where z needs their sum.
            target = self._standard_error if self._scale is None else len(residual)
            residual *= target / null.standard_error(residual)
            scans.append(Scan(residual, scale=self._scale, within=null.segment.within))
        found = yield scans
        return {"maximum": max(best.scores.max(initial=0) for best in found)}


def entry_lambdas(regression: Regression, maxima: np.ndarray) -> tuple[np.ndarray, Path]:
    """Collective: the lambda by which each variant has entered the trait's path, or NaN.

    The path runs down to the least of the null's `maxima`, in finer steps once it is among them.
    """
    lambda_max = solve(regression, [Fit(lambdas=[1], relative=True)])[0].lambda_max
    lambdas = [(1 - 1e-3) * lambda_max]  # just below it, so that the first variant has entered
    while lambdas[-1] > max(maxima.min(), 1e-3 * lambda_max):
        step = _COARSE_STEP if lambdas[-1] * _COARSE_STEP > maxima.max() else _FINE_STEP
        lambdas.append(lambdas[-1] * step)
    path = solve(regression, [Fit(lambdas=lambdas, max_active=_MAX_ENTRIES)])[0]
    entry = np.full(len(regression.genome), np.nan)
    for point in path.points[::-1]:
        entry[point.variants] = point.lambda_
    return entry, path


def adjusted_p_values(statistics: np.ndarray, maxima: np.ndarray) -> np.ndarray:
    """(1 + exceedances) / (1 + replicates). A tie, to within rounding, counts as an exceedance."""
    below = np.searchsorted(np.sort(maxima), np.abs(statistics) * (1 - _TIE))
    return np.where(np.isnan(statistics), np.nan, (1 + len(maxima) - below) / (1 + len(maxima)))


def thresholds(maxima: np.ndarray) -> np.ndarray:
    """For each of ALPHAS, what a statistic must exceed for an adjusted p-value that low; NaN if none can."""
    allowed = np.floor(np.array(ALPHAS) * (1 + len(maxima)) + 1e-9).astype(int)
    return np.where(allowed > 0, np.sort(maxima)[-allowed], np.nan)
