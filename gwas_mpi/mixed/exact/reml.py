"""The variances of a mixed model, by restricted maximum likelihood. `covariance` has the notation.

For a quantitative trait z is the trait and W is 1. For a binary one, z and W are the working response and weights of
penalised quasi-likelihood, and s2 is 1.
"""

from dataclasses import dataclass

import numpy as np

from gwas_mpi.core.covariates import orthonormal_basis, project_out
from gwas_mpi.core.logistic import expit
from gwas_mpi.core.traits import Trait
from gwas_mpi.mixed.exact.covariance import Covariance, Projection

_LAST_GAIN, _FULL_SIZE = 0.05, 1000
"""A step is not taken if it promises less log-likelihood: the variances are then within a third of their standard
error. A smaller covariance has larger errors and cheaper steps, so it goes on in proportion."""
_LAST_MOVE = 0.005
"""Of any sample's log odds, in standard deviations of its working response."""
_LONGEST_MOVE = 3.0
"""In log odds. Newton's method overshoots where the risk is low."""
_MAX_STEPS, _MAX_VARIANCE_STEPS = 60, 40
"""The model is valid at any variances, so the last steps only settle the log odds."""
_STEEPEST_FALL = 0.02
"""A step leaves at least this share of a variance, since steps from above overshoot."""
_HEADROOM = 10
"""How far a step may take a v_i past what the floor on s2 implies."""
_MOST_LOGISTIC = 10.0
"""A bound on v_i in log odds, which would grow without end where relatives always share their status."""


@dataclass(frozen=True)
class Estimate:
    variances: np.ndarray  # the v_i
    predictor: np.ndarray  # X'b + u


@dataclass(frozen=True)
class Solution:
    estimate: Estimate
    projection: Projection
    residual: np.ndarray
    scale: float  # s2
    trace: float  # of P
    converged: bool


def fit_mixed(trait: Trait, fixed: np.ndarray, covariance: Covariance, start: Estimate) -> Solution:
    """By average-information steps. Rows run over the samples that have the trait; the first of `fixed` is constant."""
    family = trait.family
    variances, predictor = start.variances, start.predictor
    values = trait.values[trait.observed]
    weights = np.ones(len(values))
    fixed = orthonormal_basis(fixed, weights)
    response = values
    degrees_of_freedom = len(values) - len(fixed)
    # Replicates may share a trait exactly. So s2 has a floor, which keeps each v_i near the most that is allowed.
    least_scale = project_out(values, fixed).var() / covariance.most_variance
    most = _MOST_LOGISTIC if family.is_logistic else _HEADROOM * covariance.most_variance
    step, length = np.zeros(len(variances)), 1.0
    for n_steps in range(_MAX_STEPS):
        if family.is_logistic:
            risk = expit(predictor)
            weights = risk * (1 - risk)
            response = predictor + (values - risk) / weights
        projection = covariance.projection(trait.observed, variances, weights, fixed)
        adjusted = project_out(response, fixed)  # P would do this too, but less precisely
        [residual] = projection(adjusted[None])
        scale = family.dispersion(float(residual @ adjusted), degrees_of_freedom)
        is_profiled = not family.is_logistic and scale > least_scale
        scale = scale if family.is_logistic else max(scale, least_scale)
        move = response - residual / weights - predictor
        is_settled = not family.is_logistic or (np.abs(move) * np.sqrt(weights)).max() < _LAST_MOVE
        predictor = predictor + (move if is_settled else np.clip(move, -_LONGEST_MOVE, _LONGEST_MOVE))

        images = projection.images(residual)
        found = images @ residual / scale
        expected, [trace] = np.split(projection.traces(), [-1])
        information = projection(images) @ images.T / scale
        if is_profiled:
            information -= np.outer(found, found) / degrees_of_freedom
        last = step
        step, gain = _bounded_step((found - expected) / 2, information / 2, variances, most)
        if gain > _LAST_GAIN * min(1, covariance.size / _FULL_SIZE) and n_steps < _MAX_VARIANCE_STEPS:
            length = length / 2 if step @ information @ last < 0 else min(1, 1.5 * length)
            variances = variances + length * step
        elif is_settled:
            break
    # At the maximum these two agree. A variance that is held at its bound leaves the residual larger than expected.
    if variances.max() > most / 2:
        scale *= max(1, (variances @ found) / (variances @ expected))
    return Solution(Estimate(variances, predictor), projection, residual, scale, float(trace), bool(is_settled))


def _bounded_step(
    gradient: np.ndarray, information: np.ndarray, variances: np.ndarray, most: float
) -> tuple[np.ndarray, float]:
    """The step that maximises the quadratic model within the bounds, and the gain that it promises."""
    from scipy.optimize import lsq_linear

    size = np.sqrt(np.maximum(information.diagonal(), 1e-12))
    values, vectors = np.linalg.eigh(information / size / size[:, None])
    roots = np.sqrt(np.maximum(values, 1e-4))  # covariances may be all but proportional
    bounds = ((_STEEPEST_FALL - 1) * variances * size, (most - variances) * size)
    step = lsq_linear((vectors * roots).T, (gradient / size) @ vectors / roots, bounds, method="bvls").x / size
    return step, float(gradient @ step - step @ information @ step / 2)
