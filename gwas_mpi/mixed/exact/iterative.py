"""Covariances that are never formed, so that time and memory grow linearly with the samples.

The relationship matrix is a product with the genotypes, its square is cut to the leading components, and families are
blocks. Conjugate gradients apply P, with the leading components as the preconditioner. Methods are collective.
"""

import numpy as np

from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.mixed.exact.covariance import (
    N_DIRECTIONS,
    Covariance,
    Projection,
    Relationships,
    inverse_root,
    membership,
)
from gwas_mpi.streams import stream
from gwas_mpi.structure.families import families_of_pairs

_PROBES = 16
"""Of a trace. They add about 1 / _PROBES to the sampling variance of each v_i."""
_TOLERANCE = 1e-3
"""Of a solve's residual over its right side, both in the preconditioner's norm."""
_MAX_ITERATIONS = 500
"""Far more than a solve takes within the bound on the variances."""


class ImplicitRelationships(Relationships):
    n_typical = 32
    side_by_side = None

    def __init__(self, genotypes: GenotypeOperator, kinship: Kinship, seed: int) -> None:
        self._genotypes = genotypes
        self._families = families_of_pairs(kinship)
        self._seed = seed

    def without(self, segment: int) -> Covariance:
        return _Products(self._genotypes, segment, self._families, self._seed)


class _Products(Covariance):
    most_variance = 100.0

    def __init__(self, genotypes: GenotypeOperator, segment: int, families: list[np.ndarray], seed: int) -> None:
        plan = genotypes.plan
        self._genotypes = genotypes
        self._index = np.flatnonzero(genotypes.segment != segment)
        self._factors = 1 / plan.variance[genotypes.shard] / (plan.segment != segment).sum()
        self._families = [membership(family) for family in families]
        self.size = genotypes.n_samples
        self.n_terms = 2 + len(families)
        rng = stream(seed, "directions")
        self.probes = rng.choice([-1.0, 1.0], (_PROBES, genotypes.n_samples))
        image = rng.standard_normal((N_DIRECTIONS, genotypes.n_samples))
        for _ in range(3):  # subspace iteration
            rows = inverse_root(image @ image.T) @ image
            image = self._genetic(rows)
        values, vectors = np.linalg.eigh(image @ rows.T)
        self.components = vectors[:, ::-1].T @ rows
        values = values[::-1]
        self._squares = values**2 * genotypes.n_samples / (values @ values)
        sums = [members @ self.components.T for members in self._families]
        self.on_components = np.array([np.diag(values), np.diag(self._squares), *(own.T @ own for own in sums)])
        """Each term, between the components."""

    def _genetic(self, rows: np.ndarray) -> np.ndarray:
        backend = self._genotypes.backend
        product = self._genotypes.kinship_product(backend.to_device(rows), self._index, self._factors, n_slices=2)
        return backend.to_host(product).astype(float)

    def images(self, rows: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """[n_terms, *rows.shape]: rows @ G_i, among the samples that are `observed`."""
        whole = np.zeros((len(rows), len(observed)))
        whole[:, observed] = rows
        images = [self._genetic(whole), whole @ self.components.T * self._squares @ self.components]
        images += [(members.T @ (members @ whole.T)).T for members in self._families]
        return np.stack([image[:, observed] for image in images])

    def projection(
        self, observed: np.ndarray, variances: np.ndarray, weights: np.ndarray, fixed: np.ndarray
    ) -> Projection:
        return _Solver(self, observed, variances, weights, fixed)


class _Solver(Projection):
    def __init__(
        self, terms: _Products, observed: np.ndarray, variances: np.ndarray, weights: np.ndarray, fixed: np.ndarray
    ) -> None:
        self.weights = weights
        self._terms = terms
        self._observed = observed
        self._variances = variances
        # The preconditioner is P for a G that is right between the components, and the same in all other directions.
        values, vectors = np.linalg.eigh(np.tensordot(variances, terms.on_components, 1))
        elsewhere = max(variances.sum() - values.sum() / len(observed), 0)
        self._diagonal = weights / (1 + elsewhere * weights)
        random = (vectors * np.sqrt(np.maximum(values - elsewhere, 0))).T @ terms.components[:, observed]
        rows = np.concatenate([fixed, random])
        penalty = np.diag(np.arange(len(rows)) >= len(fixed))
        self._low_rank = inverse_root(rows * self._diagonal @ rows.T + penalty) @ rows * self._diagonal

    def roughly(self, rows: np.ndarray) -> np.ndarray:
        return rows * self._diagonal - rows @ self._low_rank.T @ self._low_rank

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """The preconditioner projects X out, so every iterate is orthogonal to it."""
        solution = np.zeros(rows.shape)
        left = rows.astype(float)
        direction = self.roughly(left)
        squares = (direction * left).sum(axis=1)
        # A row that X spans leaves only rounding error.
        enough = np.maximum(_TOLERANCE**2 * squares, 1e-12 * (left**2 @ self._diagonal))
        for _ in range(_MAX_ITERATIONS):
            own = np.flatnonzero(squares > enough)
            if not len(own):
                break
            along = direction[own]
            image = along / self.weights + np.tensordot(self._variances, self._terms.images(along, self._observed), 1)
            length = (squares[own] / (along * image).sum(axis=1))[:, None]
            solution[own] += length * along
            left[own] -= length * image
            descent = self.roughly(left[own])
            last, squares[own] = squares[own], (descent * left[own]).sum(axis=1)
            direction[own] = descent + (squares[own] / last)[:, None] * along
        return solution

    def images(self, row: np.ndarray) -> np.ndarray:
        return self._terms.images(row[None], self._observed)[:, 0]

    def traces(self) -> np.ndarray:
        probes = self._terms.probes[:, self._observed]
        roots = np.sqrt(self.weights)
        images = np.concatenate([self._terms.images(probes * roots, self._observed), [probes * roots]])
        return np.tensordot(images, self(probes / roots), 2) / _PROBES

    def leading(self, count: int) -> np.ndarray:
        return self._terms.components[:count, self._observed]
