"""Linkage disequilibrium within each block of variants, after the covariates."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from gwas_mpi.backend.layout import BLOCK, CHUNK, UNIT, Array
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.core.covariates import orthonormal_basis
from gwas_mpi.core.designs import Designs
from gwas_mpi.progress import Progress

_CHUNKS = 32
"""Correlations only guide the steps of a fit, and these many chunks of samples do that as well as all."""
_N_FEW = CHUNK * _CHUNKS
"""The samples in those chunks."""
_THINNING_FROM = 1.4
"""Times _N_FEW. With fewer samples, copying some of them out would save little."""


def _is_thinned(n_samples: int) -> bool:
    return n_samples > _THINNING_FROM * _N_FEW


def ld_degrees_of_freedom(everyone: Designs) -> int:
    """Of `block_correlations`, in most blocks."""
    n_samples = everyone.weights.shape[1]
    n_left_out = n_samples - _N_FEW if _is_thinned(n_samples) else 0
    return everyone.degrees_of_freedom(0) - n_left_out


def _runs_of_blocks(genotypes: GenotypeOperator) -> Iterator[tuple[slice, Array, Array]]:
    """As many blocks as are worth a call: their numbers, their variants [n, BLOCK], and which of those they do have."""
    backend = genotypes.backend
    size = max(1, backend.cells_at_a_time // BLOCK**2)
    edges = np.array([(block.start, block.stop) for block in genotypes.blocks], int).reshape(-1, 2)
    variants = edges[:, :1] + np.arange(BLOCK)
    present = backend.to_device(variants < edges[:, 1:])
    variants = backend.to_device(np.minimum(variants, edges[:, 1:] - 1))
    for start in range(0, len(edges), size):
        run = slice(start, min(start + size, len(edges)))
        yield run, variants[run], present[run]


def block_correlations(genotypes: GenotypeOperator, everyone: Designs, progress: Progress) -> Array:
    """float32 [n_blocks, BLOCK, BLOCK] on the device, 0 beyond a block's variants."""
    backend = genotypes.backend
    xp = backend.xp
    n_samples = genotypes.n_samples
    norm = backend.to_device(UNIT * everyone.norm[0])
    grams = _Grams(genotypes, everyone)
    out = backend.empty((len(genotypes.blocks), BLOCK, BLOCK), np.float32)
    rows = genotypes.rows.each(genotypes.blocks)
    for run, variants, present in _runs_of_blocks(genotypes):
        blocks = genotypes.blocks[run]
        matrices = out[run]
        lengths = norm[variants] * present
        diagonals = matrices.reshape(len(blocks), -1)[:, :: BLOCK + 1]
        matrices[:] = 0
        if _is_thinned(n_samples):
            grams.of_few(blocks, islice(rows, len(blocks)), matrices)
            # A variant that is rare, or whose carriers lie together in the files, may be all but absent from the few.
            half_expected = _N_FEW / n_samples / 2 * lengths**2
            is_missed = (diagonals < half_expected) & (lengths > 0)
            for i in np.flatnonzero(backend.to_host(is_missed.any(axis=1))).tolist():
                grams.of_all(blocks[i], genotypes.rows(blocks[i]), matrices[i])
        else:
            for block, matrix in zip(blocks, matrices, strict=True):
                grams.of_all(block, next(rows), matrix)
        scale = (lengths > 0) / xp.sqrt(xp.maximum(diagonals, 1e-9))
        matrices *= scale[:, None, :]
        matrices *= scale[:, :, None]
        diagonals[:] = present
        progress.update(run.stop, len(out))
    return out


class _Grams:
    """X'X less the covariates' part, over all samples or over a few evenly spaced chunks of them."""

    def __init__(self, genotypes: GenotypeOperator, everyone: Designs) -> None:
        self._genotypes = genotypes
        self._backend = genotypes.backend
        self._everyone = everyone
        self._mask = genotypes.backend.to_padded(everyone.weights, np.uint8)[0]
        if _is_thinned(genotypes.n_samples):
            chunks = np.linspace(0, genotypes.n_samples // CHUNK - 1, _CHUNKS).astype(int)
            samples = (CHUNK * chunks[:, None] + np.arange(CHUNK)).ravel()
            few = everyone.covariates[:, samples]
            self._basis = genotypes.to_digits(orthonormal_basis(few, self._backend.xp.ones(_N_FEW)), 2)
            self._chunks = self._backend.to_device(chunks)

    def of_all(self, block: slice, codes: Array, out: Array) -> None:
        loadings = UNIT * self._everyone.loadings[0, :, block].astype(float)
        loadings[0] += self._genotypes.n_samples**0.5 * self._genotypes.centre[block]  # the first covariate is constant
        self._write(codes, block, self._mask, loadings, out)

    def of_few(self, blocks: list[slice], rows: Iterator[Array], out: Array) -> None:
        """For neighbouring blocks."""
        xp = self._backend.xp
        genotypes = self._genotypes
        run = slice(blocks[0].start, blocks[-1].stop)
        by_chunk = (codes.view(np.uint64).reshape(len(codes), -1, CHUNK // 32) for codes in rows)
        thin = xp.concatenate([xp.take(words, self._chunks, axis=1) for words in by_chunk])
        thin = thin.reshape(len(thin), -1).view(np.uint8)
        loadings = self._backend.dot(thin, genotypes.tables[run], self._basis)
        for block, matrix in zip(blocks, out, strict=True):
            own = slice(block.start - run.start, block.stop - run.start)
            self._write(thin[own], block, self._mask[:_N_FEW], loadings[:, own], matrix)

    def _write(self, codes: Array, block: slice, mask: Array, loadings: Array, out: Array) -> None:
        """`loadings` are those of X before it is centred."""
        gram = self._backend.gram(codes, self._genotypes.tables[block], mask)
        out[: len(codes), : len(codes)] = gram - loadings.T @ loadings


def local_ld(genotypes: GenotypeOperator, correlations: Array, members: np.ndarray, dof: int) -> np.ndarray:
    """Global [n_variants, n_sets]: squared correlations with the `members` of each set in the block, less chance."""
    backend = genotypes.backend
    xp = backend.xp
    own = backend.to_device(members[genotypes.shard], np.float32)
    scores = [own[:0]]
    for run, variants, present in _runs_of_blocks(genotypes):
        by_block = (xp.square(correlations[run]) - 1 / dof) @ (own[variants] * present[:, :, None])
        scores.append(by_block[present])
    return genotypes.ranks.concatenate(backend.to_host(xp.concatenate(scores)))
