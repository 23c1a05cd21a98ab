"""Population structure that the covariates leave, as principal components: orthonormal rows [n, n_samples].

Components, bases and effects are on the device.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gwas_mpi.backend.arrays import namespace, on_host
from gwas_mpi.backend.layout import Array
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.core.covariates import project_out, transformed
from gwas_mpi.core.designs import Designs
from gwas_mpi.parallel.threads import in_threads
from gwas_mpi.streams import stream

MAX_DISTINCT = 16
"""Components that may become covariates. More describe more populations, and widen the covariates' products."""
MAX_DENSE = 64
"""The same in a dense cohort, which may have many small populations, each with its own environment."""
_CHEAP_SHARE = 0.1
"""Of the genotypes' variance. Adjusting for components takes their share of each variant's signal too."""
_SPARE = 8
"""Further directions in the subspace, for convergence."""
_ITERATIONS = 4
"""Of the subspace. Each costs two products, and shrinks a component's error by about its eigenvalue's margin."""
_RIDGE = 0.1
"""Added to a block's correlations, which are singular where variants are in full LD."""
_BLOCKS_A_COPY = 64
"""16 MB of correlations."""
_MARKERS = 4096
_SAMPLES_PER_MARKER = 5
"""The iteration takes the larger count that these give. More markers resolve weaker structure, and take longer."""
_SAMPLES_PER_COMPONENT = 50
"""At least, so that components take at most 2% of the degrees of freedom."""
_DISTINCT = 3.0
"""A component stands clear of the rest if its eigenvalue is this many times the last of the subspace."""
_DOMINANT = 10.0
"""The same for one that stays a covariate even in a dense cohort."""
_NEGLIGIBLE = 1e-10
"""An eigenvalue of a Gram matrix under this share of the largest is taken for rounding error."""
_EVENNESS = 0.5
"""Three chromosomes in four must load on a component by this share of the mean."""


def _leading(genotypes: GenotypeOperator, basis: Array, count: int, seed: int) -> tuple[Array, np.ndarray]:
    """Up to `count`, by subspace iteration on evenly spaced markers less the covariates' `basis`; and the
    eigenvalues of the whole subspace."""
    plan = genotypes.plan
    n_samples = genotypes.n_samples
    n_markers = min(len(plan), max(_MARKERS, n_samples // _SAMPLES_PER_MARKER))
    markers = genotypes.local(np.arange(n_markers) * len(plan) // n_markers)
    weights = 1 / plan.variance[genotypes.shard] / n_markers
    rows = genotypes.backend.to_device(stream(seed, "components").standard_normal((count + _SPARE, n_samples)))
    for _ in range(_ITERATIONS):
        rows, _ = _principal(project_out(rows, basis))
        rows = genotypes.kinship_product(rows, markers, weights, n_slices=1)
    rows, eigenvalues = _principal(project_out(rows, basis))
    count = min(count, (n_samples - len(basis)) // _SAMPLES_PER_COMPONENT)
    return rows[:count], eigenvalues


def dense_components(genotypes: GenotypeOperator, basis: Array, seed: int) -> Array:
    """The first MAX_DISTINCT, and more while all of them together hold too little of the genotypes to cost power."""
    rows, eigenvalues = _leading(genotypes, basis, MAX_DENSE, seed)
    n_cheap = int((np.cumsum(eigenvalues) < _CHEAP_SHARE * genotypes.n_samples).sum())
    return rows[: max(MAX_DISTINCT, n_cheap)]


def distinct_components(genotypes: GenotypeOperator, basis: Array, seed: int) -> tuple[Array, int]:
    """Those that stand clear of the rest, often none; and how many stand very far above, as separate populations do.

    Most chromosomes must load on each, so that a long stretch of LD cannot become a covariate and hide its own signal.
    """
    plan = genotypes.plan
    rows, eigenvalues = _leading(genotypes, basis, MAX_DISTINCT, seed)
    margin = eigenvalues[: len(rows)] / eigenvalues.min(initial=np.inf)
    n_clear = int((margin > _DISTINCT).sum())
    if not n_clear:
        return rows[:0], 0
    loadings = on_host(genotypes.dot(rows[:n_clear]))
    weights = 1 / plan.variance[genotypes.shard]
    by_segment = np.array([np.bincount(genotypes.segment, x**2 * weights, plan.n_segments) for x in loadings], float)
    by_segment = genotypes.ranks.allreduce(by_segment) / np.bincount(plan.segment)
    lower_quartile = np.quantile(by_segment, 0.25, axis=1, method="lower")
    even = np.flatnonzero(lower_quartile > _EVENNESS * by_segment.mean(axis=1))
    if not len(even):
        return rows[:0], 0
    # One more step, on all variants, removes most of the noise that few markers leave.
    effects = genotypes.backend.to_device(loadings[even] * weights)
    distinct, _ = _principal(project_out(genotypes.combine(effects), basis))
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
    backend = genotypes.backend
    loadings = on_host(genotypes.dot(components)) * scale

    def solve(block: slice, correlation: np.ndarray) -> None:
        size = block.stop - block.start
        ridged = correlation[:size, :size].astype(float)
        ridged.flat[:: size + 1] += _RIDGE
        loadings[:, block] = np.linalg.solve(ridged, loadings[:, block].T).T

    def jobs() -> Iterator[Callable[[], None]]:
        for start in range(0, len(correlations), _BLOCKS_A_COPY):
            run = slice(start, start + _BLOCKS_A_COPY)
            (copied,) = backend.all_to_host([correlations[run]])
            for block, correlation in zip(genotypes.blocks[run], copied, strict=True):
                yield partial(solve, block, correlation)

    # Threads solve some blocks while the next ones come from the device.
    list(in_threads(jobs(), len(correlations)))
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
    order = np.flatnonzero(values > _NEGLIGIBLE * values.max(initial=0))[::-1]
    values = np.sqrt(values[order])
    vectors = vectors[:, order]
    if len(order):  # an eigenvector's sign is arbitrary, so its largest entry is made positive
        largest = np.abs(vectors).argmax(axis=0)
        vectors *= np.sign(vectors[largest, np.arange(len(order))])
    return transformed((vectors / values).T, rows), values
