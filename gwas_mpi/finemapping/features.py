"""A locus as one trait sees it: each variant's dosage and heterozygosity, centred on the trait's samples.

Any effect of one variant lies in the span of these two *features*. A dosage x between two genotypes counts as a mix
of those two, so its heterozygosity is 1 - |x - 1|. A missing call takes the means, unless it is imputed.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.layout import Array, pad_samples

_NEGLIGIBLE = 1e-7
"""`combine` skips an effect under this share of the largest, since a float32 sum would lose it."""


class Imputation(NamedTuple):
    """The missing calls of one variant."""

    variant: int
    samples: np.ndarray
    values: np.ndarray  # [2, len(samples)]: the features, less their `mean`


def products_of(features: np.ndarray) -> np.ndarray:
    """aa, ad and dd, of the features a and d along the first axis."""
    return features[[0, 0, 1]] * features[[0, 1, 1]]


class Features(ABC):
    """Arguments and results are on the host. Rows over samples must be 0 outside the trait's samples."""

    mean: np.ndarray
    """[2, n_variants]"""
    squares: np.ndarray
    """[3, n_variants]: `moments` with unit weights."""
    n_called: np.ndarray
    frequency: np.ndarray
    _fill: np.ndarray
    """[2, n_variants]: what the kernels take for the features of a missing call."""

    def __init__(self, backend: Backend, observed: np.ndarray) -> None:
        self._backend = backend
        self._observed = observed
        self.n_samples = int(observed.sum())
        self.imputations: list[Imputation] = []

    @abstractmethod
    def fill_exactly(self, index: np.ndarray) -> None:
        """Spares these variants' missing calls any rounding of the means. Called at most once, before `impute`."""

    @abstractmethod
    def missing_sums(self, rows: np.ndarray) -> np.ndarray:
        """[n_rows, n_variants]: each row's sum over the samples that have no call."""

    @abstractmethod
    def dosages(self, index: np.ndarray) -> np.ndarray:
        """float32 [len(index), n_samples], NaN where missing."""

    @abstractmethod
    def _dot(self, rows: np.ndarray, n_slices: int, n_features: int = 2) -> np.ndarray:
        """`dot`, without the imputations."""

    @abstractmethod
    def _moments(self, weights: np.ndarray) -> np.ndarray:
        """`moments`, without them."""

    @abstractmethod
    def _combine(self, index: np.ndarray, effects: np.ndarray) -> Array:
        """[n_padded], on the device."""

    @abstractmethod
    def cross_products(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """[len(first), len(second)], of the centred dosages, without the imputations."""

    def impute(self, imputations: Sequence[Imputation]) -> None:
        """For variants that have none yet. Their features are centred again."""
        for one in imputations:
            self.mean[:, one.variant] += self._change(one).sum(axis=1) / self.n_samples
        self.imputations += imputations
        index = [one.variant for one in imputations]
        self.squares[:, index] = self.moments(self._observed.astype(float))[:, index]

    def _change(self, imputation: Imputation) -> np.ndarray:
        return imputation.values - self._fill[:, imputation.variant, None]

    def dot(self, rows: np.ndarray, n_slices: int, n_features: int = 2) -> np.ndarray:
        """[2, n_rows, n_variants]: each feature's product with each row; 0 beyond the first `n_features`."""
        out = self._dot(rows, n_slices, n_features)
        row_means = rows.sum(axis=1, dtype=float) / self.n_samples if self.imputations else 0
        for one in self.imputations:
            out[:n_features, :, one.variant] += self._change(one)[:n_features] @ (rows[:, one.samples].T - row_means)
        return out

    def moments(self, weights: np.ndarray) -> np.ndarray:
        """[3, n_variants]: the weighted sums of aa, ad and dd, for the features a and d."""
        out = self._moments(weights)
        if not self.imputations:
            return out
        total = weights.sum()
        means = self.dot(weights[None], n_slices=2)[:, 0] / total
        for one in self.imputations:
            j = one.variant
            out[:, j] += (products_of(one.values) - products_of(self._fill[:, j, None])) @ weights[one.samples]
            shift = self._change(one).sum(axis=1) / self.n_samples
            out[:, j] += total * (products_of(means[:, j]) - products_of(means[:, j] + shift))
        return out

    def combine(self, effects: np.ndarray) -> np.ndarray:
        """[n_samples]: the features times `effects` [2, n_variants]."""
        size = np.abs(effects[0]) * np.sqrt(self.squares[0]) + np.abs(effects[1]) * np.sqrt(self.squares[2])
        index = np.flatnonzero(size > _NEGLIGIBLE * size.max())
        out = self._combined(index, effects[:, index])
        shift = 0.0
        for one in self.imputations:
            change = effects[:, one.variant] @ self._change(one)
            out[one.samples] += change
            shift += float(change.sum()) / self.n_samples
        return out - shift * self._observed if shift else out

    def _combined(self, index: np.ndarray, effects: np.ndarray) -> np.ndarray:
        return self._backend.to_host(self._combine(index, effects))[: len(self._observed)] * self._observed

    def correlations(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """[len(first), len(second)], of dosages; NaN for a constant variant. `first` is the shorter list."""
        if np.isin([one.variant for one in self.imputations], np.concatenate([first, second])).any():
            products = np.array([self._products_with(variant)[second] for variant in first])
        else:
            products = self.cross_products(first, second)
        length = np.sqrt(np.where(self.squares[0] > 1e-9, self.squares[0], np.nan))
        return np.clip(products / np.outer(length[first], length[second]), -1, 1)

    def _products_with(self, variant: int) -> np.ndarray:
        effects = np.zeros_like(self.mean)
        effects[0, variant] = 1
        return self.dot(self.combine(effects)[None], n_slices=2, n_features=1)[0, 0]

    def class_sums(self, products: np.ndarray, totals: np.ndarray) -> np.ndarray:
        """[3, n_variants, n_rows]: rows' sums over each genotype, from their `dot` products and their totals."""
        dosage, heterozygous = products.transpose(0, 2, 1) + self.mean[..., None] * totals
        homozygous = (dosage - heterozygous) / 2
        return np.array([totals - heterozygous - homozygous, heterozygous, homozygous])

    def _upload(self, rows: np.ndarray) -> Array:
        return self._backend.to_device(pad_samples(rows))
