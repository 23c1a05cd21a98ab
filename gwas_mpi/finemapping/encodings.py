"""The `Features` of hard calls and of dosages, by the kernels of each."""

import numpy as np

from gwas_mpi.backend.base import Backend, Int8Rows
from gwas_mpi.backend.layout import (
    HET,
    LEVEL,
    MISSING,
    UNIT,
    Array,
    alt_mean,
    imputed_tables,
    pack,
    pad_samples,
    unpack,
)
from gwas_mpi.finemapping.features import Features, products_of

_PANEL_CELLS = 2**22
"""Dosages that are held as floats at a time."""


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
        self._rounded_mean = (tables * counts).sum(axis=2) / (UNIT * self.n_samples)
        self.mean = self._rounded_mean.copy()
        self._codes = codes
        self._tables = backend.to_device(tables)
        self._centres = backend.to_device(UNIT * self.mean)
        self._counts = counts
        self._exact = np.zeros(0, int)
        """The variants whose missing calls have the exact means, where the tables round them."""
        self._set_values(tables / UNIT - self.mean[..., None])

    def _set_values(self, values: np.ndarray) -> None:
        """`values` [2, n_variants, 4] are the features of each code."""
        self._values = values
        self._fill = values[..., MISSING]
        self._products = products_of(values)
        self.squares = (self._products * self._counts).sum(axis=2)

    def fill_exactly(self, index: np.ndarray) -> None:
        self._exact = index
        self._rounding = -self._fill[:, index] * self.n_samples / np.maximum(self.n_called[index], 1)
        shift = self._rounding * self._missing_share[index]
        self.mean[:, index] += shift
        self._values[:, index] -= shift[..., None]
        self._values[:, index, MISSING] = 0
        self._set_values(self._values)

    @property
    def _missing_share(self) -> np.ndarray:
        return 1 - self.n_called / self.n_samples

    def _indicator(self, code: int, n_variants: int) -> Array:
        return self._backend.to_device(np.tile(np.eye(4, dtype=np.uint8)[code], (n_variants, 1)))

    def _code_sums(self, code: int, codes: Array, digits: Int8Rows) -> np.ndarray:
        return self._backend.to_host(self._backend.dot(codes, self._indicator(code, len(codes)), digits))

    def missing_sums(self, rows: np.ndarray) -> np.ndarray:
        return self._code_sums(MISSING, self._codes, self._backend.to_digits(self._upload(rows), 2))

    def dosages(self, index: np.ndarray) -> np.ndarray:
        backend = self._backend
        calls = unpack(backend.to_host(self._codes[backend.to_device(index)]), len(self._observed))
        return np.where(calls < 0, np.float32(np.nan), calls)

    def _dot(self, rows: np.ndarray, n_slices: int, n_features: int = 2) -> np.ndarray:
        backend = self._backend
        out = np.zeros((2, len(rows), len(self._codes)))
        digits = backend.to_digits(self._upload(rows), n_slices)
        for f in range(n_features):
            out[f] = backend.to_host(backend.dot(self._codes, self._tables[f], digits, self._centres[f])) / UNIT
        if len(exact := self._exact):
            sums = self._code_sums(MISSING, self._codes[backend.to_device(exact)], digits)
            sums = sums - np.outer(rows.sum(axis=1, dtype=float), self._missing_share[exact])
            out[:n_features, :, exact] += self._rounding[:n_features, None] * sums
        return out

    def _moments(self, weights: np.ndarray) -> np.ndarray:
        backend = self._backend
        out = np.zeros_like(self.squares)
        digits = backend.to_digits(self._upload(weights[None]), 2)
        for code in range(4):
            out += self._products[..., code] * self._code_sums(code, self._codes, digits)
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
        if len(exact := self._exact):
            put = backend.to_device
            values = put(UNIT * (whole[:, exact] * self._rounding).sum(axis=0)[None])
            tables = self._indicator(MISSING, len(exact))
            backend.add_product(self._codes[put(exact)], tables, put(self._missing_share[exact]), values, 2, out)
        return out[0]

    def _choose(self, index: np.ndarray) -> Array:
        """`index` on the device; or every variant, where copying the rows would cost more than it saves."""
        return slice(None) if 2 * len(index) > len(self._codes) else self._backend.to_device(index)

    def cross_products(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        backend = self._backend
        tables = self._tables[0]
        own = backend.to_device(first)
        others = self._choose(second)
        mask = backend.to_device(pad_samples(self._observed[None], np.uint8)[0])
        digits = backend.expand(self._codes[own], tables[own], mask)
        sums = backend.to_host(backend.dot_digits(self._codes[others], tables[others], digits))
        sums = sums[:, second] if isinstance(others, slice) else sums
        return sums / UNIT**2 - self.n_samples * np.outer(self._rounded_mean[0, first], self._rounded_mean[0, second])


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
        self._fill = np.zeros_like(self.mean)

    def fill_exactly(self, index: np.ndarray) -> None:
        """The means of dosages are never rounded."""

    def missing_sums(self, rows: np.ndarray) -> np.ndarray:
        return rows.sum(axis=1, dtype=float)[:, None] - self._sums(rows, moments=True)[5]

    def dosages(self, index: np.ndarray) -> np.ndarray:
        backend = self._backend
        levels = backend.to_host(self._levels[backend.to_device(index)])[:, : len(self._observed)]
        return np.where(levels < 0, np.float32(np.nan), levels / np.float32(LEVEL))

    def _sums(self, rows: np.ndarray, moments: bool) -> np.ndarray:
        sums = self._backend.feature_sums(self._levels, self._centres, self._upload(rows), moments)
        return self._backend.to_host(sums)

    def _dot(self, rows: np.ndarray, n_slices: int, n_features: int = 2) -> np.ndarray:
        sums = self._sums(rows, moments=False)
        sums[n_features:] = 0
        return sums

    def _moments(self, weights: np.ndarray) -> np.ndarray:
        return self._sums(weights[None], moments=True)[2:5, 0]

    def _combine(self, index: np.ndarray, effects: np.ndarray) -> Array:
        put = self._backend.to_device
        return self._backend.combine_features(
            self._levels, self._centres, put(index, np.int32), put(effects.T, np.float32)
        )

    def cross_products(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if len(first) == 1:
            return self._dot(self._combined(first, np.eye(2, 1))[None], n_slices=2)[0][:, second]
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
