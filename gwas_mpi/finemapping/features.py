"""A locus as one trait sees it: each variant's dosage and heterozygosity, centred on the trait's samples.

Any effect of one variant lies in the span of these two *features*. A dosage x between two genotypes counts as a mix
of those two, so its heterozygosity is 1 - |x - 1|. A missing call takes the means.
"""

from abc import ABC, abstractmethod

import numpy as np

from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.layout import HET, LEVEL, MISSING, UNIT, Array, alt_mean, imputed_tables, pack, pad_samples

_NEGLIGIBLE = 1e-7
"""`combine` skips an effect under this share of the largest, since a float32 sum would lose it."""
_PANEL_CELLS = 2**22
"""Dosages that are held as floats at a time."""


class Features(ABC):
    """Arguments and results are on the host. Rows over samples must be 0 outside the trait's samples."""

    mean: np.ndarray
    """[2, n_variants]"""
    squares: np.ndarray
    """[3, n_variants]: `moments` with unit weights."""
    n_called: np.ndarray
    frequency: np.ndarray

    def __init__(self, backend: Backend, observed: np.ndarray) -> None:
        self._backend = backend
        self._observed = observed
        self.n_samples = int(observed.sum())

    @abstractmethod
    def dot(self, rows: np.ndarray, n_slices: int, n_features: int = 2) -> np.ndarray:
        """[2, n_rows, n_variants]: each feature's product with each row; 0 beyond the first `n_features`."""

    @abstractmethod
    def moments(self, weights: np.ndarray) -> np.ndarray:
        """[3, n_variants]: the weighted sums of aa, ad and dd, for the features a and d."""

    @abstractmethod
    def _combine(self, index: np.ndarray, effects: np.ndarray) -> Array:
        """[n_padded], on the device."""

    @abstractmethod
    def _cross_products(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """[len(first), len(second)], of the centred dosages."""

    def combine(self, effects: np.ndarray) -> np.ndarray:
        """[n_samples]: the features times `effects` [2, n_variants]."""
        size = np.abs(effects[0]) * np.sqrt(self.squares[0]) + np.abs(effects[1]) * np.sqrt(self.squares[2])
        index = np.flatnonzero(size > _NEGLIGIBLE * size.max())
        return self._backend.to_host(self._combine(index, effects[:, index]))[: len(self._observed)] * self._observed

    def correlations(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """[len(first), len(second)], of dosages; NaN for a constant variant. `first` is the shorter list."""
        length = np.sqrt(np.where(self.squares[0] > 1e-9, self.squares[0], np.nan))
        return np.clip(self._cross_products(first, second) / np.outer(length[first], length[second]), -1, 1)

    def class_sums(self, products: np.ndarray, totals: np.ndarray) -> np.ndarray:
        """[3, n_variants, n_rows]: rows' sums over each genotype, from their `dot` products and their totals."""
        dosage, heterozygous = products.transpose(0, 2, 1) + self.mean[..., None] * totals
        homozygous = (dosage - heterozygous) / 2
        return np.array([totals - heterozygous - homozygous, heterozygous, homozygous])

    def _upload(self, rows: np.ndarray) -> Array:
        return self._backend.to_device(pad_samples(rows))


def features_of(backend: Backend, genotypes: Array, observed: np.ndarray) -> Features:
    """`genotypes` are on the device: packed rows, or int16 levels."""
    kind = _Calls if genotypes.dtype == np.uint8 else _Dosages
    return kind(backend, genotypes, observed)


class _Calls(Features):
    def __init__(self, backend: Backend, codes: Array, observed: np.ndarray) -> None:
        super().__init__(backend, observed)
        counts = backend.to_host(backend.count_codes(codes, backend.to_device(pack(observed[None]))))[0]
        self.n_called = self.n_samples - counts[:, MISSING]
        self.frequency = alt_mean(counts) / 2
        tables = np.stack([imputed_tables(2 * self.frequency), np.zeros_like(counts, np.uint8)])
        tables[1, :, HET] = UNIT
        tables[1, :, MISSING] = np.rint(UNIT * counts[:, HET] / np.maximum(self.n_called, 1))
        self.mean = (tables * counts).sum(axis=2) / (UNIT * self.n_samples)
        self._codes = codes
        self._tables = backend.to_device(tables)
        self._centres = backend.to_device(UNIT * self.mean)
        a, d = tables / UNIT - self.mean[..., None]
        self._products = np.array([a * a, a * d, d * d])
        self.squares = (self._products * counts).sum(axis=2)

    def dot(self, rows: np.ndarray, n_slices: int, n_features: int = 2) -> np.ndarray:
        backend = self._backend
        out = np.zeros((2, len(rows), len(self._codes)))
        digits = backend.to_digits(self._upload(rows), n_slices)
        for f in range(n_features):
            out[f] = backend.to_host(backend.dot(self._codes, self._tables[f], digits, self._centres[f])) / UNIT
        return out

    def moments(self, weights: np.ndarray) -> np.ndarray:
        backend = self._backend
        out = np.zeros_like(self.squares)
        digits = backend.to_digits(self._upload(weights[None]), 2)
        for code, indicator in enumerate(np.eye(4, dtype=np.uint8)):
            tables = backend.to_device(np.tile(indicator, (len(self._codes), 1)))
            out += self._products[..., code] * backend.to_host(backend.dot(self._codes, tables, digits))
        return out

    def _combine(self, index: np.ndarray, effects: np.ndarray) -> Array:
        backend = self._backend
        chosen = self._choose(index)
        codes = self._codes[chosen]
        out = backend.xp.zeros((1, 4 * self._codes.shape[1]), np.float32)
        whole = np.zeros((2, len(self._codes)))
        whole[:, index] = effects / UNIT
        for f in np.flatnonzero(effects.any(axis=1)).tolist():
            values = backend.to_device(whole[f : f + 1])[:, chosen]
            backend.add_product(codes, self._tables[f][chosen], self._centres[f][chosen], values, 2, out)
        return out[0]

    def _choose(self, index: np.ndarray) -> Array:
        """`index` on the device; or every variant, where copying the rows would cost more than it saves."""
        return slice(None) if 2 * len(index) > len(self._codes) else self._backend.to_device(index)

    def _cross_products(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        backend = self._backend
        tables = self._tables[0]
        own = backend.to_device(first)
        others = self._choose(second)
        mask = backend.to_device(pad_samples(self._observed[None], np.uint8)[0])
        digits = backend.expand(self._codes[own], tables[own], mask)
        sums = backend.to_host(backend.dot_digits(self._codes[others], tables[others], digits))
        sums = sums[:, second] if isinstance(others, slice) else sums
        return sums / UNIT**2 - self.n_samples * np.outer(self.mean[0, first], self.mean[0, second])


class _Dosages(Features):
    def __init__(self, backend: Backend, levels: Array, observed: np.ndarray) -> None:
        super().__init__(backend, observed)
        self._levels = levels
        self.mean = np.zeros((2, len(levels)))
        # The second round finds what float32 lost of the means, so that a constant variant has no variance.
        for _ in range(2):
            self._centres = backend.to_device(self.mean.T, np.float32)
            sums = self._sums(observed[None], moments=True)[:, 0]
            n_called = sums[5]
            shift = sums[:2] / np.maximum(n_called, 1)
            self.mean = self.mean.astype(np.float32) + shift
        self._centres = backend.to_device(self.mean.T, np.float32)
        self.n_called = np.rint(n_called).astype(np.int32)
        self.frequency = self.mean[0] / 2
        self.squares = sums[2:5] - n_called * shift[[0, 0, 1]] * shift[[0, 1, 1]]
        self.squares[::2] = np.maximum(self.squares[::2], 0)

    def _sums(self, rows: np.ndarray, moments: bool) -> np.ndarray:
        sums = self._backend.feature_sums(self._levels, self._centres, self._upload(rows), moments)
        return self._backend.to_host(sums)

    def dot(self, rows: np.ndarray, n_slices: int, n_features: int = 2) -> np.ndarray:
        sums = self._sums(rows, moments=False)
        sums[n_features:] = 0
        return sums

    def moments(self, weights: np.ndarray) -> np.ndarray:
        return self._sums(weights[None], moments=True)[2:5, 0]

    def _combine(self, index: np.ndarray, effects: np.ndarray) -> Array:
        put = self._backend.to_device
        return self._backend.combine_features(
            self._levels, self._centres, put(index, np.int32), put(effects.T, np.float32)
        )

    def _cross_products(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if len(first) == 1:
            effects = np.zeros((2, len(self._levels)))
            effects[0, first] = 1
            return self.dot(self.combine(effects)[None], n_slices=2)[0][:, second]
        out = np.zeros((len(first), len(second)))
        mask = self._upload(self._observed[None])
        step = max(256, _PANEL_CELLS // len(second))
        for start in range(0, mask.shape[1], step):
            samples = slice(start, start + step)
            left = self._centred(first, samples) * mask[:, samples]
            out += self._backend.to_host(left @ self._centred(second, samples).T)
        return out

    def _centred(self, index: np.ndarray, samples: slice) -> Array:
        chosen = self._backend.to_device(index)
        levels = self._levels[:, samples][chosen].astype(np.float32)
        return (levels / LEVEL - self._centres[chosen][:, :1]) * (levels >= 0)
