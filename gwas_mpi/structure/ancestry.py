"""Principal components as covariates of a whole genome at once, where none can leave a chromosome out."""

import numpy as np

from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.core.covariates import further_basis
from gwas_mpi.core.designs import make_designs
from gwas_mpi.progress import Progress
from gwas_mpi.structure.components import distinct_components, effects_freed_of_ld
from gwas_mpi.structure.ld import block_correlations

_ROUNDS = 2
"""Of freeing the loadings of LD. Each starts from the last one's components, and costs two passes over the markers."""


def ancestry_components(markers: GenotypeOperator, basis: np.ndarray, seed: int, progress: Progress) -> np.ndarray:
    """The `distinct_components` beyond the orthonormal covariates `basis`, with their loadings freed of LD."""
    backend = markers.backend
    xp = backend.xp
    basis = backend.to_device(basis)
    ones = xp.ones((1, markers.n_samples))
    components, _ = distinct_components(markers, basis, seed)
    if len(components):
        designs = make_designs(markers, xp.concatenate([basis, components]), ones)
        correlations = block_correlations(markers, designs, progress)
        for _ in range(_ROUNDS):
            rebuilt = markers.combine(effects_freed_of_ld(markers, components, designs, correlations))
            components = further_basis(basis, rebuilt, ones[0])
    return backend.to_host(components)
