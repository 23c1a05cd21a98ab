"""A short description of P, from which step 2 gets each variant's x'Px / x'Wx. That is the variant's attenuation."""

import numpy as np

from gwas_mpi.core.covariates import LEAST_LEFT, project_out
from gwas_mpi.core.null_model import Absorption
from gwas_mpi.mixed.exact.covariance import N_DIRECTIONS, Projection, inverse_root


def describe(
    projection: Projection, basis: np.ndarray, loci: np.ndarray, typical: np.ndarray, observed: np.ndarray
) -> tuple[Absorption, float, float]:
    """Also gives the mean attenuation of the `typical` variants, and the part of it that lies outside the directions.

    Rows run over the samples that are `observed`. `basis` is that of the covariates under the projection's weights,
    and `loci` are its other fixed effects.
    """
    weights = projection.weights
    rows = _adjusted(np.concatenate([loci, projection.leading(N_DIRECTIONS - len(loci))]), basis, weights)
    rows = inverse_root(rows * weights @ rows.T) @ rows
    shares, vectors = np.linalg.eigh(projection.roughly(rows) @ rows.T)
    shares = np.clip(shares, 0, 1)
    directions = vectors.T @ rows

    variants = _adjusted(typical, basis, weights)
    rest = attenuation = outside = 1.0
    if len(variants):
        attenuation = float((projection(variants) * variants).sum(axis=1).mean())
        along = ((variants * weights @ directions.T) ** 2).mean(axis=0)
        outside = max(attenuation - float(along @ shares), 0)
        if along.sum() < 1 - LEAST_LEFT:
            rest = float(np.clip(outside / (1 - along.sum()), shares.min(initial=1), 1))
    stored = np.zeros((len(directions), len(observed)), np.float16)
    stored[:, observed] = directions / np.abs(directions).max(axis=1, keepdims=True)
    return Absorption(stored, np.append(shares, rest)), attenuation, outside


def _adjusted(rows: np.ndarray, basis: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Those that the covariates do not explain, less their fit and with length 1."""
    adjusted = project_out(rows, basis, weights)
    squares = adjusted**2 @ weights
    varies = squares > LEAST_LEFT * (rows**2 @ weights)
    return adjusted[varies] / np.sqrt(squares[varies, None])
