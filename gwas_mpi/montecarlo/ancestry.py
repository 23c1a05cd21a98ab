"""Principal components as covariates of a whole genome at once, where none can leave a chromosome out."""

import numpy as np

from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.covariates import orthonormal_basis
from gwas_mpi.mixed.designs import block_correlations, make_designs
from gwas_mpi.mixed.structure import distinct_components
from gwas_mpi.progress import Progress

_RIDGE = 0.1
_ROUNDS = 2


def ancestry_components(markers: GenotypeOperator, basis: np.ndarray, seed: int, progress: Progress) -> np.ndarray:
    """The `distinct_components` beyond the orthonormal covariates `basis`, with their loadings freed of LD.

    A plain component counts a block of LD many times over. Adjusting for it then leaves that block's noise in a trait
    that follows ancestry, where it looks like signal.
    """
    components, ones = distinct_components(markers, basis, seed)[0], np.ones((1, markers.n_samples))
    if not len(components):
        return components
    designs = make_designs(markers, np.vstack([basis, components]), ones)
    correlations = markers.backend.to_host(block_correlations(markers, designs, progress))
    scale = np.sqrt(designs.inverse_square_norm(0))
    for _ in range(_ROUNDS):
        loadings = markers.dot(components) * scale
        for block, correlation in zip(markers.blocks, correlations, strict=True):
            n = block.stop - block.start
            loadings[:, block] = np.linalg.solve(correlation[:n, :n] + _RIDGE * np.eye(n), loadings[:, block].T).T
        components = orthonormal_basis(np.vstack([basis, markers.combine(loadings * scale)]), ones[0])[len(basis) :]
    return components
