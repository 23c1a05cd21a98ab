"""The variants as each model sees them: on its own samples, and adjusted for the covariates there."""

from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.layout import BLOCK, CHUNK, UNIT, Array, pad_samples, padded
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.covariates import LEAST_LEFT, orthonormal_basis, whitener
from gwas_mpi.parallel.threads import map_on_host
from gwas_mpi.progress import Progress

_LD_CHUNKS = 32
"""Correlations only guide the steps of a fit, and these many chunks of samples do that as well as all."""


@dataclass(frozen=True)
class Designs:
    """A design weights the samples; 0 leaves one out. X is never adjusted in memory: these stand in for that."""

    covariates: np.ndarray  # [n_covariates, n_samples], shared; the first is constant
    weights: np.ndarray  # [n_designs, n_samples]
    whiteners: np.ndarray  # [n_designs, n_covariates, n_covariates]; a dropped covariate leaves a last row of zeros
    loadings: np.ndarray  # [n_designs, n_covariates, n_variants]: X on each design's orthonormal covariates
    norm: np.ndarray  # [n_designs, n_variants]: the weighted length of the adjusted variant, or 0

    def basis(self, design: int) -> np.ndarray:
        """The design's covariates, orthonormal under its weights."""
        transform = self.whiteners[design]
        return transform[transform.any(axis=1)] @ self.covariates

    def degrees_of_freedom(self, design: int) -> int:
        return int((self.weights[design] > 0).sum() - self.whiteners[design].any(axis=1).sum())

    def inverse_square_norm(self, design: int) -> np.ndarray:
        """1 / norm^2, or 0 for a variant that is left out."""
        squares = self.norm[design].astype(np.float64) ** 2
        return np.divide(1, squares, out=np.zeros_like(squares), where=squares > 0)


def make_designs(genotypes: GenotypeOperator, covariates: np.ndarray, weights: np.ndarray) -> Designs:
    n_designs, n_covariates = len(weights), len(covariates)
    whiteners = np.zeros((n_designs, n_covariates, n_covariates))
    loadings = np.zeros((n_designs, n_covariates, genotypes.n_variants), np.float32)
    for d, transform in enumerate(map_on_host(lambda weight: whitener(covariates, weight)[0], list(weights))):
        whiteners[d, : len(transform)] = transform
        rows = transform @ covariates
        loadings[d, : len(transform)] = genotypes.dot(np.multiply(rows, weights[d], out=rows))
    totals = weights.sum(axis=1, keepdims=True)
    squares = genotypes.dot_squares(weights, loadings[:, 0] * np.sqrt(totals))
    left = squares - np.einsum("dcv,dcv->dv", loadings, loadings)
    one_carrier = totals / (weights > 0).sum(axis=1, keepdims=True)
    norm = np.sqrt(np.where((left > LEAST_LEFT * squares) & (left > one_carrier / 4), left, 0))
    return Designs(covariates, weights, whiteners, loadings, norm.astype(np.float32))


def designs_for(genotypes: GenotypeOperator, everyone: Designs, weights: np.ndarray) -> tuple[Designs, np.ndarray]:
    """One design for each distinct row of `weights` [..., n_samples], and which one each row has."""
    rows = weights.reshape(-1, weights.shape[-1])
    first: dict[bytes, int] = {}
    distinct, index = np.unique([first.setdefault(row.tobytes(), i) for i, row in enumerate(rows)], return_inverse=True)
    designs = (
        everyone if (rows == 1).all() else make_designs(genotypes, everyone.covariates, rows[distinct].astype(float))
    )
    return designs, index.reshape(weights.shape[:-1])


def _thins_ld(n_samples: int) -> bool:
    return n_samples > 1.4 * CHUNK * _LD_CHUNKS


def ld_degrees_of_freedom(everyone: Designs) -> int:
    """Of `block_correlations`, in most blocks."""
    n_samples = everyone.weights.shape[1]
    return everyone.degrees_of_freedom(0) - _thins_ld(n_samples) * (n_samples - CHUNK * _LD_CHUNKS)


def block_correlations(genotypes: GenotypeOperator, everyone: Designs, progress: Progress) -> Array:
    """float32 [n_blocks, BLOCK, BLOCK] on the device: correlations within each block, after the covariates."""
    backend, xp, n_samples = genotypes.backend, genotypes.backend.xp, genotypes.n_samples
    norm, mask = (
        backend.to_device(UNIT * everyone.norm[0]),
        backend.to_device(pad_samples(everyone.weights, np.uint8)[0]),
    )
    if _thins_ld(n_samples):
        chunks, n_few = np.linspace(0, n_samples // CHUNK - 1, _LD_CHUNKS).astype(int), CHUNK * _LD_CHUNKS
        few = everyone.covariates[:, (CHUNK * chunks[:, None] + np.arange(CHUNK)).ravel()]
        basis = backend.to_digits(genotypes.upload(orthonormal_basis(few, np.ones(n_few))), 2)
        chunks = backend.to_device(chunks)

    def adjusted_gram(codes: Array, block: slice, loadings: Array, count: int) -> Array:
        loadings[0] += count**0.5 * genotypes.centre[block]  # the first covariate is constant
        gram = backend.gram(codes, genotypes.tables[block], mask[: padded(count)])
        return (gram - loadings.T @ loadings).astype(np.float32)

    out = xp.zeros((len(genotypes.blocks), BLOCK, BLOCK), np.float32)
    for i, block in enumerate(genotypes.blocks):
        codes, gram = genotypes.rows(block), None
        if _thins_ld(n_samples):
            thin = xp.take(codes.reshape(len(codes), -1, CHUNK // 4), chunks, axis=1).reshape(len(codes), -1)
            gram = adjusted_gram(
                thin, block, backend.dot(thin, genotypes.tables[block], basis, genotypes.centre[block]), n_few
            )
        # A variant that is rare, or whose carriers lie together in the files, may be all but absent from the few.
        if gram is None or ((gram.diagonal() < n_few / n_samples / 2 * norm[block] ** 2) & (norm[block] > 0)).any():
            gram = adjusted_gram(
                codes, block, backend.to_device(UNIT * everyone.loadings[0, :, block], float), n_samples
            )
        scale = (norm[block] > 0) / xp.sqrt(xp.maximum(gram.diagonal(), 1e-9))
        gram *= scale
        gram *= scale[:, None]
        xp.fill_diagonal(gram, 1)
        out[i, : len(gram), : len(gram)] = gram
        progress.update(i + 1, len(out))
    return out
