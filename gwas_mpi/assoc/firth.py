"""Firth's logistic regression with every coefficient free, for the few variants that move the null model.

With X the covariates and the variant, p the probabilities and W = p (1 - p), it maximises

    the log-likelihood + ln det(X W X') / 2

The likelihood-ratio test compares that with the maximum of the same function where the variant's effect is 0.
"""

from typing import NamedTuple

import numpy as np

from gwas_mpi.backend.arrays import cached_runs
from gwas_mpi.core.covariates import orthonormal_basis, weighted_gram

_LAST_DECREMENT = 1e-7
"""A step's squared length in standard errors. The fit ends with the first that is shorter."""
_MAX_STEP = 5.0
"""In any sample's log odds. The information vanishes far out, where a full step would overshoot."""
_MAX_STEPS = 200
"""Halved ones count too. Most fits take under ten."""
_LEAST_RISK = 1e-4
"""The start is kept this far from 0 and 1, since the penalty brings back samples that the covariates separate."""


class FirthFit(NamedTuple):
    estimate: float
    statistic: float
    """Twice the penalised log-likelihood ratio."""
    converged: bool


class _Maximum(NamedTuple):
    coefficients: np.ndarray
    objective: float
    converged: bool


def fit_firth(
    x: np.ndarray, cases: np.ndarray, covariates: np.ndarray, offset: np.ndarray, risks: np.ndarray
) -> FirthFit:
    """The effect of `x` on the log odds of `cases`, from a start at the null model's `risks`; all [n_samples].

    `covariates` [n_covariates, n_samples] begin with the intercept, and may be collinear.
    """
    basis = orthonormal_basis(covariates.astype(float), np.ones(len(x)))
    design = np.vstack([basis, x - basis @ x @ basis])
    risks = np.clip(risks.astype(float), _LEAST_RISK, 1 - _LEAST_RISK)
    start = np.append(basis @ (np.log(risks / (1 - risks)) - offset), 0.0)
    null = _maximise(design, cases, offset, start, n_free=len(basis))
    full = _maximise(design, cases, offset, null.coefficients, n_free=len(design))
    return FirthFit(full.coefficients[-1], 2 * (full.objective - null.objective), null.converged and full.converged)


def _maximise(design: np.ndarray, cases: np.ndarray, offset: np.ndarray, start: np.ndarray, n_free: int) -> _Maximum:
    """Over the first `n_free` coefficients, by scoring steps that are halved until they gain."""
    coefficients = start
    highest = -np.inf
    step = np.zeros(len(design))
    for _ in range(_MAX_STEPS):
        objective, gradient, curvature = _expansion(design, cases, offset + (coefficients + step) @ design)
        if not objective >= highest:
            step /= 2
            continue
        coefficients = coefficients + step
        highest = objective
        step[:n_free] = np.linalg.solve(curvature[:n_free, :n_free], gradient[:n_free])
        if step @ gradient < _LAST_DECREMENT:
            return _Maximum(coefficients + step, highest, converged=True)
        step /= max(1.0, np.abs(step @ design).max() / _MAX_STEP)
    return _Maximum(coefficients, highest, converged=False)


def _expansion(design: np.ndarray, cases: np.ndarray, log_odds: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The objective, its gradient, and its curvature if the leverages stayed as they are."""
    log_total = np.logaddexp(0, log_odds)
    p = np.exp(log_odds - log_total)
    weights = np.exp(log_odds - 2 * log_total)
    eigenvalues, vectors = np.linalg.eigh(weighted_gram(design, weights))
    if eigenvalues[0] <= 0:
        return -np.inf, np.zeros(0), np.zeros(0)
    whitener = (vectors / np.sqrt(eigenvalues)).T
    squares = [np.square(whitener @ design[:, run]).sum(axis=0) for run in cached_runs(design)]
    leverage = weights * np.concatenate(squares)
    objective = log_odds @ cases - log_total.sum() + np.log(eigenvalues).sum() / 2
    return objective, design @ (cases - p + leverage * (0.5 - p)), weighted_gram(design, weights * (1 + leverage))
