"""Covariates as an orthonormal basis, on a trait's own samples."""

from collections.abc import Iterator

import numpy as np

LEAST_LEFT = 1e-3
"""A variant has no effect or test if the covariates leave less than this share of its variance."""
_COLLINEAR = 1e-9
"""A covariate is dropped when the earlier ones leave less than this share of its variance."""


def cached_runs(rows: np.ndarray) -> Iterator[slice]:
    """Runs of samples, short enough that what is made from `rows` stays in the cache."""
    size = max(1024, 2**15 // max(1, len(rows)))
    return (slice(start, start + size) for start in range(0, rows.shape[1], size))


def with_intercept(covariates: np.ndarray) -> np.ndarray:
    return np.vstack([np.ones(covariates.shape[1]), covariates])


def whitener(covariates: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """T [n_kept, n_covariates] such that the rows of T @ covariates are orthonormal under `weights` [n_samples].

    The first covariate must be constant. Also returns which were kept: those not constant or collinear with earlier
    ones, among the samples of non-zero weight.
    """
    n, total = len(covariates), weights.sum()
    means = covariates @ weights / total
    centring = np.eye(n)
    centring[1:, 0] = -means[1:] / means[0]
    gram = _gram(covariates, weights, np.append(0, means[1:]))
    transform, kept = _gram_schmidt(gram, np.maximum(_COLLINEAR * np.diag(gram), 1e-22 * total * means**2))
    return transform @ centring, kept


def _gram(rows: np.ndarray, weights: np.ndarray, centre: np.ndarray) -> np.ndarray:
    gram = np.zeros((len(rows), len(rows)))
    for run in cached_runs(rows):
        centred = rows[:, run] - centre[:, None]
        centred *= np.sqrt(weights[run], dtype=float)
        gram += centred @ centred.T
    return gram


def _gram_schmidt(gram: np.ndarray, floor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    n = len(gram)
    transform, kept = np.zeros((n, n)), np.zeros(n, bool)
    for i in range(n):
        row = np.eye(1, n, i)[0]
        for _ in range(2):  # the second round removes what rounding left
            row -= transform[:i].T @ (transform[:i] @ (gram @ row))
        left = row @ gram @ row
        if left > floor[i]:
            transform[i], kept[i] = row / np.sqrt(left), True
    return transform[kept], kept


def orthonormal_basis(covariates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[n_kept, n_samples], orthonormal under `weights`; see `whitener`."""
    return whitener(covariates, weights)[0] @ covariates


def further_basis(basis: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """What `rows` add to an `orthonormal_basis`, as more orthonormal rows."""
    if not len(rows):
        return basis[:0]
    rows = rows.astype(float)
    floor, rows = _COLLINEAR * (rows**2 @ weights), project_out(rows, basis, weights)
    return _gram_schmidt(_gram(rows, weights, np.zeros(len(rows))), floor)[0] @ rows


def project_out(rows: np.ndarray, basis: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """`rows` less their weighted least-squares fit on a `basis` that is orthonormal under `weights`."""
    if weights is None:
        loadings = rows @ basis.T
    else:
        loadings = (rows * weights) @ basis.T if rows.size <= basis.size else rows @ (basis * weights).T
    fit = loadings @ basis
    return np.subtract(rows, fit, out=fit)
