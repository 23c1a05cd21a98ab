"""What the exact model asks of a covariance among samples, whether or not it fits in a matrix.

    z = X'b + u + e,      Var(u) = s2 G,      G = sum of v_i G_i,      Var(e) = s2 / W

The *terms* G_i are positive semidefinite, with a mean diagonal of 1. The first is the relationship matrix without a
segment. The second is its square, which lets the leading components vary more than genes alone would make them, as
where each subpopulation has its own environment. The others are the environments of lines and families.

P is the inverse of Var(z) / s2 with X projected out. So P z is the residual, and s2 x'Px the variance of its product
with a variant x. All arrays are on the host.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from gwas_mpi.backend.layout import unpack
from gwas_mpi.backend.operator import VariantPlan

N_DIRECTIONS = 128
"""In which step 2 knows P. Each is one more column of the trait there."""
_NEGLIGIBLE = 1e-12
"""An eigenvalue of a Gram matrix under this share of the largest is taken for rounding error."""


class Projection(ABC):
    """P. Rows run over the samples that have the trait."""

    weights: np.ndarray

    @abstractmethod
    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """rows @ P."""

    def roughly(self, rows: np.ndarray) -> np.ndarray:
        """The same, well enough for rows that `leading` gave."""
        return self(rows)

    @abstractmethod
    def images(self, row: np.ndarray) -> np.ndarray:
        """row @ G_i, for each term."""

    @abstractmethod
    def traces(self) -> np.ndarray:
        """Of P G_i for each term, and lastly of P."""

    @abstractmethod
    def leading(self, count: int) -> np.ndarray:
        """Up to `count` rows that span the directions in which G is largest."""


class Covariance(ABC):
    """The terms, with one segment left out."""

    n_terms: int
    size: int
    """The rows of a term, were it a matrix."""
    most_variance: float
    """About the largest v_i that it can resolve."""

    @abstractmethod
    def projection(
        self, observed: np.ndarray, variances: np.ndarray, weights: np.ndarray, fixed: np.ndarray
    ) -> Projection:
        """The `weights` and the rows of `fixed`, which is X, run over the samples that are `observed`."""


class Relationships(ABC):
    """What a group's traits share."""

    n_typical: int
    """The variants of a segment at which x'Px can be afforded."""
    side_by_side: int | None
    """How many traits a rank's threads may fit at once. None if a projection is collective."""

    @abstractmethod
    def without(self, segment: int) -> Covariance:
        """Collective."""


def standardised(plan: VariantPlan, index: np.ndarray, codes: np.ndarray, n_samples: int) -> np.ndarray:
    """[n, n_samples] from the packed rows of the global variants `index`; a missing call is 0."""
    calls = unpack(codes, n_samples)
    return (calls - plan.mean[index, None]) * (calls >= 0) / np.sqrt(plan.variance[index, None])


def membership(label: np.ndarray) -> Any:
    """A sparse matrix [n_labels, n_samples] of 0 and 1."""
    from scipy.sparse import csr_array

    return csr_array((np.ones(len(label)), (label, np.arange(len(label)))))


def inverse_root(gram: np.ndarray) -> np.ndarray:
    """T such that T gram T' is the identity, without the directions in which `gram` is singular."""
    size = np.sqrt(np.maximum(gram.diagonal(), 1e-300))
    values, vectors = np.linalg.eigh(gram / size / size[:, None])
    kept = values > _NEGLIGIBLE * values.max(initial=0)
    return (vectors[:, kept] / np.sqrt(values[kept])).T / size
