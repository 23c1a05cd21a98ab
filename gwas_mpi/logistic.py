"""Logistic regression on covariates alone, with an offset: the null model of a binary trait."""

from typing import Any

import numpy as np

from gwas_mpi.backend.layout import Array
from gwas_mpi.covariates import cached_runs

_MAX_STEPS = 50


def expit(predictor: Array, xp: Any = np) -> Array:
    return 1 / (1 + xp.exp(-xp.clip(predictor, -30, 30)))


def log_loss(outcome: np.ndarray, predictor: np.ndarray) -> np.ndarray:
    """The negative log-likelihood of each sample."""
    return np.maximum(predictor, 0) + np.log1p(np.exp(-np.abs(predictor))) - outcome * predictor


def fit_logistic(outcome: np.ndarray, offset: np.ndarray, basis: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """The linear predictor of every sample, by Newton's method on those `observed`. `basis` has full rank there.

    Samples that the covariates separate end with a probability of practically 0 or 1, and so with no weight.
    """
    outcome, predictor = np.where(observed, outcome, 0), offset.astype(np.float64)
    loss, gradient, hessian = _expansion(outcome, predictor, basis, observed)
    for _ in range(_MAX_STEPS):
        direction = np.linalg.solve(hessian + 1e-13 * np.trace(hessian) * np.eye(len(basis)), gradient)
        step = direction @ basis
        # So short a step leaves an error of at most half its square.
        if direction @ gradient < 1e-5 or max(step.max(), -step.min()) < 3e-3:
            return predictor + step
        while (tried := _expansion(outcome, predictor + step, basis, observed))[0] > loss * (1 + 1e-12) + 1e-9:
            step /= 2
        predictor, (loss, gradient, hessian) = predictor + step, tried
    return predictor


def _expansion(outcome: np.ndarray, predictor: np.ndarray, basis: np.ndarray, observed: np.ndarray) -> tuple:
    """The loss, minus its gradient, and its Hessian."""
    loss, gradient, hessian = 0.0, np.zeros(len(basis)), np.zeros((len(basis), len(basis)))
    for run in cached_runs(basis[:4]):
        p, y, kept = expit(predictor[run]), outcome[run], observed[run].astype(float)
        scaled = basis[:, run] * np.sqrt(p * (1 - p) * kept)
        loss += log_loss(y, predictor[run]) @ kept
        gradient += basis[:, run] @ ((y - p) * kept)
        hessian += scaled @ scaled.T
    return loss, gradient, hessian
