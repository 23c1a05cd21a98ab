"""Population structure that the covariates leave, as principal components: orthonormal rows [n, n_samples].

Components, bases and effects are on the device.
"""

from functools import partial

import numpy as np

from gwas_mpi.backend.arrays import namespace, on_host
from gwas_mpi.backend.layout import Array
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.core.covariates import project_out, transformed
from gwas_mpi.core.designs import Designs
from gwas_mpi.parallel.threads import in_threads
from gwas_mpi.streams import stream

MAX_DISTINCT, _MAX_DENSE = 16, 64
_CHEAP_SHARE = 0.1
_SPARE = 8
"""Further directions in the subspace, for convergence."""
_ITERATIONS = 4
_RIDGE = 0.1
_BLOCKS_A_COPY = 64
"""16 MB of correlations."""
_MARKERS = 4096
_SAMPLES_PER_COMPONENT = 50
_DISTINCT, _DOMINANT = 3.0, 10.0
"""Eigenvalues, over the last of the subspace."""
_EVENNESS = 0.5
"""Three chromosomes in four must load on a component by this share of the mean."""


def _leading(genotypes: GenotypeOperator, basis: Array, count: int, seed: int) -> tuple[Array, np.ndarray]:
    """Up to `count`, by subspace iteration on evenly spaced markers less the covariates' `basis`; and the
    eigenvalues of the whole subspace."""
    plan, n_samples = genotypes.plan, genotypes.n_samples
    n_markers = min(len(plan), max(_MARKERS, n_samples // 5))
    markers = genotypes.local(np.arange(n_markers) * len(plan) // n_markers)
    rows = genotypes.backend.to_device(stream(seed, "components").standard_normal((count + _SPARE, n_samples)))
    for _ in range(_ITERATIONS):
        rows, _ = _principal(project_out(rows, basis))
        rows = genotypes.kinship_product(rows, markers, 1 / plan.variance[genotypes.shard] / n_markers, n_slices=1)
    rows, eigenvalues = _principal(project_out(rows, basis))
    count = min(count, (n_samples - len(basis)) // _SAMPLES_PER_COMPONENT)
    return rows[:count], eigenvalues


def dense_components(genotypes: GenotypeOperator, basis: Array, seed: int) -> Array:
    """The first MAX_DISTINCT, and more while all of them together hold too little of the genotypes to cost power."""
    rows, eigenvalues = _leading(genotypes, basis, _MAX_DENSE, seed)
    return rows[: max(MAX_DISTINCT, int((np.cumsum(eigenvalues) < _CHEAP_SHARE * genotypes.n_samples).sum()))]


def distinct_components(genotypes: GenotypeOperator, basis: Array, seed: int) -> tuple[Array, int]:
    """Those that stand clear of the rest, often none; and how many stand very far above, as separate populations do.

    Most chromosomes must load on each, so that a long stretch of LD cannot become a covariate and hide its own signal.
    """
    plan, (rows, eigenvalues) = genotypes.plan, _leading(genotypes, basis, MAX_DISTINCT, seed)
    margin = eigenvalues[: len(rows)] / eigenvalues.min(initial=np.inf)
    if not (margin > _DISTINCT).any():
        return rows[:0], 0
    loadings = on_host(genotypes.dot(rows[: int((margin > _DISTINCT).sum())]))
    weights = 1 / plan.variance[genotypes.shard]
    by_segment = np.array([np.bincount(genotypes.segment, x**2 * weights, plan.n_segments) for x in loadings], float)
    by_segment = genotypes.ranks.allreduce(by_segment) / np.bincount(plan.segment)
    even = np.flatnonzero(np.quantile(by_segment, 0.25, axis=1, method="lower") > _EVENNESS * by_segment.mean(axis=1))
    if not len(even):
        return rows[:0], 0
    # One more step, on all variants, removes most of the noise that few markers leave.
    effects = genotypes.backend.to_device(loadings[even] * weights)
    distinct = _principal(project_out(genotypes.combine(effects), basis))[0]
    return distinct, int((margin[even] > _DOMINANT).sum())


def plain_effects(genotypes: GenotypeOperator, components: Array) -> Array:
    """[n, n_variants]: the effects that rebuild `components`, up to a factor."""
    return genotypes.dot(components) / genotypes.backend.to_device(genotypes.plan.variance[genotypes.shard])


def effects_freed_of_ld(genotypes: GenotypeOperator, components: Array, designs: Designs, correlations: Array) -> Array:
    """The same, but a stretch of LD counts once. `designs` and its `correlations` adjust for the components.

    A plain component counts it many times over. Adjusting for that leaves the stretch's noise in a trait that follows
    ancestry, where it looks like signal, and takes away part of the stretch's true signal.
    """
    scale = np.sqrt(genotypes.n_samples * designs.inverse_square_norm(0))
    backend, loadings = genotypes.backend, on_host(genotypes.dot(components)) * scale

    def solve(block: slice, correlation: np.ndarray) -> None:
        size = block.stop - block.start
        ridged = correlation[:size, :size].astype(float)
        ridged.flat[:: size + 1] += _RIDGE
        loadings[:, block] = np.linalg.solve(ridged, loadings[:, block].T).T

    # Threads solve some blocks while the next ones come from the device.
    runs = (slice(start, start + _BLOCKS_A_COPY) for start in range(0, len(correlations), _BLOCKS_A_COPY))
    jobs = (
        partial(solve, block, correlation)
        for run in runs
        for block, correlation in zip(genotypes.blocks[run], *backend.all_to_host([correlations[run]]), strict=True)
    )
    list(in_threads(jobs, len(correlations)))
    return backend.to_device(loadings * scale)


def loco_components(genotypes: GenotypeOperator, effects: Array) -> Array:
    """float32 [n_segments + 1, n, n_samples]: components rebuilt without each segment, and lastly from them all.

    A component's noise is made of the variants themselves. Adjusting for it leaves that noise in a trait that follows
    ancestry, where it looks like signal; adjusting for these as well takes out the tested segment's part.
    """
    parts = genotypes.combine_by_segment(effects.astype(np.float32))
    whole = parts.sum(axis=0)
    return namespace(parts).concatenate([whole - parts, whole[None]]) / len(genotypes.plan)


def _principal(rows: Array) -> tuple[Array, np.ndarray]:
    """The right singular vectors of `rows`, with their singular values, from the largest down to negligible ones."""
    values, vectors = np.linalg.eigh(on_host(rows @ rows.T))
    order = np.flatnonzero(values > 1e-10 * values.max(initial=0))[::-1]
    values, vectors = np.sqrt(values[order]), vectors[:, order]
    vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(len(order))]) if len(order) else 1
    return transformed((vectors / values).T, rows), values
