"""Logistic regression on covariates alone, with an offset: the null model of a binary trait.

Arrays over samples may be on the host or on a GPU, all in one place.
"""

import numpy as np

from gwas_mpi.backend.arrays import cached_runs, namespace, on_host
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import transformed

_MAX_STEPS = 50
_MAX_LOG_ODDS = 30
"""Keeps exp finite in float32, and a float64 probability strictly between 0 and 1."""
_RIDGE = 1e-13
"""Of the Hessian's trace. It keeps the Hessian invertible where the covariates separate samples."""
_LAST_DECREMENT = 1e-5
"""A step is the last if it promises to lower the deviance by less."""
_LAST_STEP = 3e-3
"""Or if it moves no sample's log odds by this much: so short a step leaves an error of at most half its square."""


def expit(predictor: Array) -> Array:
    xp = namespace(predictor)
    return 1 / (1 + xp.exp(-xp.clip(predictor, -_MAX_LOG_ODDS, _MAX_LOG_ODDS)))


def log_loss(outcome: Array, predictor: Array) -> Array:
    """The negative log-likelihood of each sample."""
    xp = namespace(predictor)
    return xp.maximum(predictor, 0) + xp.log1p(xp.exp(-xp.abs(predictor))) - outcome * predictor


def fit_logistic(outcome: Array, offset: Array, basis: Array, observed: Array) -> Array:
    """The linear predictor of every sample, by Newton's method on those `observed`. `basis` has full rank there.

    Samples that the covariates separate end with a probability of practically 0 or 1, and so with no weight.
    """
    xp = namespace(offset)
    outcome = xp.where(observed, outcome, 0)
    predictor = offset.astype(np.float64)
    kept = observed.astype(np.float64)
    loss, gradient, hessian = _expansion(outcome, predictor, basis, kept)
    for _ in range(_MAX_STEPS):
        direction = np.linalg.solve(hessian + _RIDGE * np.trace(hessian) * np.eye(len(basis)), gradient)
        step = transformed(direction, basis)
        if direction @ gradient < _LAST_DECREMENT or xp.abs(step).max() < _LAST_STEP:
            return predictor + step
        highest = loss * (1 + 1e-12) + 1e-9  # allows for rounding
        loss, gradient, hessian = _expansion(outcome, predictor + step, basis, kept)
        while loss > highest:
            step /= 2
            loss, gradient, hessian = _expansion(outcome, predictor + step, basis, kept)
        predictor = predictor + step
    return predictor


def _expansion(outcome: Array, predictor: Array, basis: Array, kept: Array) -> tuple[float, np.ndarray, np.ndarray]:
    """The loss, minus its gradient, and its Hessian; on the host."""
    xp = namespace(basis)
    sums = xp.zeros((len(basis) + 2, len(basis)))  # all three, so that one copy brings them from a GPU
    for run in cached_runs(basis[:4]):
        p = expit(predictor[run])
        y = outcome[run]
        scaled = basis[:, run] * xp.sqrt(p * (1 - p) * kept[run])
        sums[0] += log_loss(y, predictor[run]) @ kept[run]
        sums[1] += basis[:, run] @ ((y - p) * kept[run])
        sums[2:] += scaled @ scaled.T
    sums = on_host(sums)
    return sums[0, 0], sums[1], sums[2:]
