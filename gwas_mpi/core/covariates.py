"""Covariates as an orthonormal basis, on a trait's own samples.

Arrays over samples may be on the host or on a GPU, all in one place. Transforms are small, and on the host.
"""

import numpy as np

from gwas_mpi.backend.arrays import cached_runs, namespace, on_host
from gwas_mpi.backend.layout import Array

LEAST_LEFT = 1e-3
"""A variant has no effect or test if the covariates leave less than this share of its variance."""
_COLLINEAR = 1e-9
"""A covariate is dropped when the earlier ones leave less than this share of its variance."""
_ROUNDING = 1e-22
"""A covariate whose variance is under this share of its squared mean is constant, but for rounding."""
_NEARLY_COLLINEAR = 1e-6
"""With less of its variance left than this, a covariate could be lost to rounding in some of the samples."""
_EXACT = 1e-12
"""What is left of a covariate is more than float64's rounding if it is this share of its size."""
_FAR_FROM_ZERO = 10
"""Standard deviations, as years and dates are."""


def with_intercept(covariates: Array) -> Array:
    xp = namespace(covariates)
    return xp.concatenate([xp.ones((1, covariates.shape[1])), covariates])


def whitener(covariates: Array, weights: Array, least_left: float = _COLLINEAR) -> tuple[np.ndarray, np.ndarray]:
    """T [n_kept, n_covariates] such that the rows of T @ covariates are orthonormal under `weights` [n_samples].

    The first covariate must be constant. Also returns which were kept: those not constant or collinear with earlier
    ones, among the samples of non-zero weight.
    """
    centre = covariates @ weights / weights.sum()
    means = on_host(centre).copy()
    centre[0] = 0
    centring = np.eye(len(covariates))
    centring[1:, 0] = -means[1:] / means[0]
    gram = weighted_gram(covariates, weights, centre)
    rounding = _ROUNDING * gram[0, 0] * (means / means[0]) ** 2
    transform, kept = _gram_schmidt(gram, np.maximum(least_left * np.diag(gram), rounding))
    return transform @ centring, kept


def well_conditioned(covariates: np.ndarray, analysed: np.ndarray) -> np.ndarray:
    """Covariates of the same span, in which a power such as a birth year's cube is what the others leave of it.

    A Gram matrix has half the digits of the data, so `whitener` would take such a power for collinear.
    """
    weights = analysed / analysed.sum()
    rows = with_intercept(covariates)
    transform, is_kept = whitener(rows, weights, _NEARLY_COLLINEAR)
    if is_kept.all():
        return covariates
    basis = transform @ rows
    for i in np.flatnonzero(~is_kept):
        own = rows[i, analysed]
        left = project_out(project_out(rows[i], basis, weights), basis, weights)  # twice, against rounding
        size = np.sqrt(left**2 @ weights)
        # What is left of any other is more likely the rounding of its decimals.
        is_exact = (own % 1 == 0).all() or abs(own.mean()) > _FAR_FROM_ZERO * own.std()
        if is_exact and size > _EXACT * np.abs(own).max():
            rows[i] = left * analysed
            basis = np.vstack([basis, rows[i] / size])
    return rows[1:]


def weighted_gram(rows: Array, weights: Array, centre: Array | None = None) -> np.ndarray:
    """[n_rows, n_rows], on the host: the weighted products of `rows`, each less its `centre`."""
    xp = namespace(rows)
    gram = xp.zeros((len(rows), len(rows)))
    for run in cached_runs(rows):
        roots = xp.sqrt(weights[run].astype(float, copy=False))
        if centre is None:
            scaled = rows[:, run] * roots
        else:
            scaled = rows[:, run] - centre[:, None]
            scaled *= roots
        gram += scaled @ scaled.T
    return on_host(gram)


def _gram_schmidt(gram: np.ndarray, floor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`whitener`'s results, from a Gram matrix. A row is kept if its squared length is left above its `floor`."""
    n = len(gram)
    transform = np.zeros((n, n))
    kept = np.zeros(n, bool)
    for i in range(n):
        row = np.eye(1, n, i)[0]
        for _ in range(2):  # the second round removes what rounding left
            row -= transform[:i].T @ (transform[:i] @ (gram @ row))
        left = row @ gram @ row
        if left > floor[i]:
            transform[i] = row / np.sqrt(left)
            kept[i] = True
    return transform[kept], kept


def transformed(transform: np.ndarray, rows: Array) -> Array:
    """transform @ rows, where the rows are."""
    return namespace(rows).asarray(transform) @ rows


def orthonormal_basis(covariates: Array, weights: Array) -> Array:
    """[n_kept, n_samples], orthonormal under `weights`; see `whitener`."""
    return transformed(whitener(covariates, weights)[0], covariates)


def further_basis(basis: Array, rows: Array, weights: Array) -> Array:
    """What `rows` add to an `orthonormal_basis`, as more orthonormal rows."""
    if not len(rows):
        return basis[:0]
    rows = rows.astype(float)
    floor = _COLLINEAR * (rows**2 @ weights)
    rows = project_out(rows, basis, weights)
    return transformed(_gram_schmidt(weighted_gram(rows, weights), on_host(floor))[0], rows)


def project_out(rows: Array, basis: Array, weights: Array | None = None) -> Array:
    """`rows` less their weighted least-squares fit on a `basis` that is orthonormal under `weights`."""
    if weights is None:
        loadings = rows @ basis.T
    elif rows.size <= basis.size:  # the smaller of the two takes the weights
        loadings = (rows * weights) @ basis.T
    else:
        loadings = rows @ (basis * weights).T
    fit = loadings @ basis
    return namespace(rows).subtract(rows, fit, out=fit)
