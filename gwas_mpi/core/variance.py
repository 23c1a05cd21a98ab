"""How a quantitative trait's residual variance differs between samples, as by ancestry, sex or batch.

With c a sample's covariates, ln var = c'g. The estimate is a gamma regression of the squared residuals, in which each
direction of the covariates is shrunk by its own evidence. A trait that shows no differences has no model.
"""

import math
from collections.abc import Sequence

import numpy as np

from gwas_mpi.backend.arrays import namespace, on_host
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.null_model import NullModel

_CLEAR = 9.0
"""A squared z-score that chance passes three times in a thousand."""
_LEAST_CAP = 36.0
"""No normal sample is six standard deviations out, so its square is never capped."""
_CAPPED_SHARE = 1e-3
"""Capping this share of the squares keeps a few outliers from deciding the fit, but spares a trait's rare events."""
_NO_SPREAD = 1e-9
"""Squares that vary less than this are all equal, but for rounding."""
_LEAST_DIFFERENCE = 0.03
"""In ln var. If no sample differs by this much, neither can a null mean."""
_WIDEST = math.log(1000)
"""Variances stay within this factor of 1, since a group in which the trait is constant has no finite estimate."""
_TOLERANCE = 0.01
"""In ln var: the fit ends when no sample moves this far."""
_MAX_STEPS = 20
"""A step moves a sample's ln var by 1 at most, so these cover the widest range."""


def relative_variances(nulls: Sequence[NullModel]) -> list[Array | None]:
    """Each sample's residual variance over the trait's mean, and 1 where it is missing; or None if all are alike.

    The null models have the same samples and covariates, and equal weights. Results are where their arrays are.
    """
    basis = nulls[0].covariates
    if len(basis) == 1:
        return [None] * len(nulls)
    xp = namespace(basis)
    observed = nulls[0].weights > 0
    squares = xp.stack([null.scaled_residual for null in nulls])
    xp.square(squares, out=squares)
    has_outliers = np.flatnonzero(on_host(squares.max(axis=1)) > _LEAST_CAP)
    for row in has_outliers.tolist():
        _cap(squares[row], observed)
    evidence = _evidence(squares, basis, observed)
    if len(has_outliers):  # they drown a difference in the squares, which the sizes still show
        sizes = xp.stack([_sizes(nulls[row].scaled_residual, observed) for row in has_outliers.tolist()])
        evidence[has_outliers] = np.maximum(evidence[has_outliers], _evidence(sizes, basis, observed))
    shares = [_kept_shares(own) for own in evidence]
    return [_fit(null, observed, kept) if kept.any() else None for null, kept in zip(nulls, shares, strict=True)]


def _cap(squares: Array, observed: Array) -> None:
    """Lowers the very largest of `squares`, whose mean is 1."""
    xp = namespace(squares)
    last_whole = -1 - math.ceil(_CAPPED_SHARE * int(observed.sum()))
    xp.minimum(squares, xp.maximum(xp.partition(squares, last_whole)[last_whole], _LEAST_CAP), out=squares)


def _sizes(residual: Array, observed: Array) -> Array:
    """|residual|, with the noise that the fitted mean adds to it where most residuals have one sign."""
    mean_sign = ((residual > 0).sum() - (residual < 0).sum()) / observed.sum()
    return namespace(residual).abs(residual) - mean_sign * residual


def _evidence(rows: Array, basis: Array, observed: Array) -> np.ndarray:
    """The squared z-scores of each row's regression on the `basis`, without the intercept's."""
    xp = namespace(rows)
    n_observed = observed.sum()
    loadings = rows @ basis.T
    variances = (xp.einsum("ts,ts->t", rows, rows) - loadings[:, 0] ** 2) / n_observed
    return on_host(loadings[:, 1:] ** 2 / xp.maximum(variances, _NO_SPREAD)[:, None])


def _kept_shares(evidence: np.ndarray) -> np.ndarray:
    """How much of each direction's estimate to keep, from their squared z-scores.

    Directions that stand out are shrunk one by one, and the rest together, as James and Stein do.
    """
    stands_out = evidence > _CLEAR + 2 * math.log(len(evidence))
    n_rest = int((~stands_out).sum())
    total = evidence[~stands_out].sum()
    is_rest_clear = math.sqrt(total) > math.sqrt(n_rest) + math.sqrt(_CLEAR / 2)  # a chi's variance is about a half
    return np.where(stands_out, 1 - 1 / np.maximum(evidence, 1), 1 - n_rest / total if is_rest_clear else 0)


def _fit(null: NullModel, observed: Array, kept: np.ndarray) -> Array | None:
    """Fisher scoring, under the ridge penalty that keeps these shares. The basis makes the information 1."""
    xp = namespace(observed)
    basis = null.covariates[1:][xp.asarray(np.flatnonzero(kept))]
    shares = xp.asarray(kept[kept > 0])
    squares = null.scaled_residual**2
    coefficients = xp.zeros(len(basis))
    log_variance = xp.zeros(len(squares))
    for _ in range(_MAX_STEPS):
        standardised = squares * xp.exp(-log_variance)
        standardised *= observed.sum() / standardised.sum()
        _cap(standardised, observed)
        gradient = basis @ standardised * (observed.sum() / standardised.sum())
        step = shares * gradient - (1 - shares) * coefficients
        wanted = xp.clip((coefficients + step) @ basis * observed, -_WIDEST, _WIDEST)
        move = float(xp.abs(wanted - log_variance).max())
        coefficients += step / max(1.0, move)
        log_variance = xp.clip(coefficients @ basis * observed, -_WIDEST, _WIDEST) if move > 1 else wanted
        if move < _TOLERANCE:
            break
    if float(xp.abs(log_variance).max()) < _LEAST_DIFFERENCE:
        return None
    variances = xp.exp(log_variance)
    return xp.where(observed, variances * (observed.sum() / (variances * observed).sum()), 1.0)
