"""Samples sorted into lines and families. A covariance made of such blocks is positive semidefinite."""

from collections.abc import Callable

import numpy as np

from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.core.designs import Designs
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.streams import stream
from gwas_mpi.structure.relatives import screen_bits

_CLONES = 0.1
"""Clones differ in at most this share of the bits in which strangers do, which leaves room for errors."""
_LEVELS = (0.9, 2**-1.5, 2**-2.5, 2**-3.5, 2**-4.5)
"""The least correlation within a line, a sibship, a half-sibship and two sizes of subpopulation. Each of those may
share an environment."""
_FEWER_FAMILIES = 0.9
"""A level counts if it has at most this share of the last one's families. Otherwise the two cannot be told apart."""
_VOTES = 4
"""Rounds in which each sample joins the family of most of its relatives. They unite one that lacks many pairs."""


def find_lines(genotypes: GenotypeOperator, everyone: Designs, most: int, seed: int) -> np.ndarray | None:
    """Each sample's line of clones, unless there are more than `most`.

    Each line starts from the sample that is farthest from all earlier starts.
    """
    n_samples = genotypes.n_samples
    bits, _ = screen_bits(genotypes, everyone, seed)
    strangers = bits[:, stream(seed, "strangers").permutation(n_samples)]
    close_enough = _CLONES * np.bitwise_count(bits ^ strangers).sum() / n_samples
    line = np.zeros(n_samples, int)
    distance = np.full(n_samples, np.inf)
    for number in range(most):
        to_start = np.bitwise_count(bits ^ bits[:, [distance.argmax()]]).sum(axis=0, dtype=np.int32)
        line[to_start < distance] = number
        distance = np.minimum(distance, to_start)
        if distance.max() <= close_enough:
            return line
    return None


def families_of_matrix(products: np.ndarray, n_samples: int) -> list[np.ndarray]:
    """Each row's family, at each level that counts. Average linkage keeps a chain of relatives from being one."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    if len(products) < 2:
        return []
    length = np.sqrt(np.maximum(products.diagonal(), 1e-30))
    tree = linkage(squareform(np.maximum(1 - products / length / length[:, None], 0), checks=False), "average")
    return _levels(lambda least: fcluster(tree, 1 - least, "distance"), n_samples)


def families_of_pairs(kinship: Kinship) -> list[np.ndarray]:
    """The same for each sample, in a time that is linear in the pairs."""
    from scipy.sparse import csr_array, eye_array

    n_samples = len(kinship.diagonal)
    correlation = kinship.values / np.sqrt(np.maximum(kinship.diagonal, 1e-30))[kinship.pairs].prod(axis=1)

    def families(least: float) -> np.ndarray:
        first, second = kinship.pairs[correlation > least].T
        links = csr_array((np.ones(len(first)), (first, second)), shape=(n_samples, n_samples))
        links = links + links.T + eye_array(n_samples)
        family = np.arange(n_samples)
        for _ in range(_VOTES):
            votes = links @ csr_array((np.ones(n_samples), (np.arange(n_samples), family)))
            votes.sort_indices()  # so that relatives break a tie in the same way
            family = votes.argmax(axis=1)
        return family

    return _levels(families, n_samples)


def _levels(families: Callable[[float], np.ndarray], n_samples: int) -> list[np.ndarray]:
    levels = []
    n_families = n_samples
    for least in _LEVELS:
        names, family = np.unique(families(least), return_inverse=True)
        if 1 < len(names) <= _FEWER_FAMILIES * n_families:
            levels.append(family)
            n_families = len(names)
    return levels
