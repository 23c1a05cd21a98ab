"""A run of variants under test, as hard calls or dosages, with missing ones imputed at each trait's own mean."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from gwas_mpi.assoc.base import Associations
from gwas_mpi.assoc.columns import Bundle, Columns, SampleSets
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.cpu.missing import MissingCalls
from gwas_mpi.backend.dosages import SQUARE_BITS, WORD, Dosages, Plane
from gwas_mpi.backend.layout import HET, HOM_ALT, LEVEL, MISSING, Array
from gwas_mpi.covariates import LEAST_LEFT

_VALUES = {"additive": (2, 0, 1, 0), "dominant": (1, 0, 1, 0), "recessive": (1, 0, 0, 0)}
"""Of each code."""


class Batch(ABC):
    """Attributes that describe samples are [n_sets, n_variants].

    x is the coded variant, or its mirror image where that is the rarer, so that rounding errors scale with the
    carriers and not with the cohort.
    """

    info: np.ndarray | None = None

    def _describe(self, sets: SampleSets, called: np.ndarray, total: np.ndarray, hets: np.ndarray) -> np.ndarray:
        """From the sums of ALT and of heterozygotes in `sets.tallied`. Returns how many samples have one copy."""
        n = len(sets.masks)
        self.called, alleles, alt, single = called[:n], 2.0 * called[:n], total[:n], np.zeros(called[:n].shape)
        if len(called) > n:
            # Pseudoautosomal variants are often listed on X, so a variant must show that these samples are haploid.
            n_called, dosage, n_hets = (sums[n:].sum(axis=0) for sums in (called, total, hets))
            haploid = n_hets <= dosage * (2 * n_called - dosage) / np.maximum(4 * n_called, 1)
            single = called[n:] * haploid
            alleles, alt = alleles - single, alt - total[n:] * haploid / 2
        self.frequency = alt / np.where(alleles > 0, alleles, np.nan)
        self.minor_count = np.minimum(alt, alleles - alt)
        return single

    def _code(self, top: int, total: np.ndarray, squares: np.ndarray) -> None:
        """From the sums of the coded variant, which runs from 0 to `top`, and of its square."""
        mean = total / np.maximum(self.called, 1)
        self.top, self.squares = top, np.maximum(squares - total * mean, 0)
        """The centred sum of squares."""
        self.flipped = 2 * total.sum(axis=0) > top * self.called.sum(axis=0)
        self.sign = np.where(self.flipped, -1, 1)
        """Turns an effect of x into one of ALT."""
        self.minor_mean = np.where(self.flipped, top - mean, mean)

    def results(self, s: int, beta: np.ndarray, error: np.ndarray, **more: Any) -> Associations:
        """Of a trait with the samples of set `s`, from its effects of x."""
        info = None if self.info is None else self.info[s]
        return Associations(
            beta * self.sign, error, self.frequency[s], self.called[s], self.minor_count[s], info, **more
        )

    @abstractmethod
    def dot(self, columns: Columns, power: int = 1) -> np.ndarray:
        """columns @ x^power, [n_rows, n_variants]."""

    @abstractmethod
    def on_host(self, index: np.ndarray, s: int) -> tuple[np.ndarray, np.ndarray]:
        """The packed codes or the levels of the variants `index`; and x at each code, or at 0, missing and 2 LEVEL."""


class VariantBatch(Batch):
    """Of packed hard calls."""

    def __init__(self, backend: Backend, codes: np.ndarray, sets: SampleSets) -> None:
        self._backend, self._host_codes, self._codes = backend, codes, backend.to_device(codes)
        counts = backend.to_host(backend.count_codes(self._codes, sets.packed))
        hom, het, values = counts[..., HOM_ALT], counts[..., HET], np.array(_VALUES[sets.reading.coding], np.uint8)
        self._describe(sets, sets.sizes - counts[..., MISSING], 2 * hom + het, het)
        self.counts, (top, _, middle, _) = counts[: len(sets.masks)], values.tolist()
        hom, het = hom[: len(sets.masks)], het[: len(sets.masks)]
        self._code(top, top * hom + middle * het, top**2 * hom + middle * het)
        self.minor_tables = np.where(self.flipped[:, None], top - values, values)
        self.minor_tables[:, MISSING] = 0
        self._has_missing = bool(self.counts[..., MISSING].any())
        self._sparse = MissingCalls.find(codes, backend.sparse_share) if self._has_missing else None

    def _dot(self, tables: np.ndarray, columns: Columns) -> Array:
        return self._backend.to_host(self._backend.dot(self._codes, self._backend.to_device(tables), columns.digits))

    def dot(self, columns: Columns, power: int = 1) -> np.ndarray:
        product = self._dot(self.minor_tables**power, columns)
        if self._has_missing:
            uncalled = np.zeros_like(self.minor_tables)
            uncalled[:, MISSING] = 1
            missing = (
                self._sparse.dot(columns.by_sample, len(product)) if self._sparse else self._dot(uncalled, columns)
            )
            product += missing * self.minor_mean[columns.set_of_row] ** power
        return product

    def on_host(self, index: np.ndarray, s: int) -> tuple[np.ndarray, np.ndarray]:
        values = self.minor_tables[index].astype(np.float64)
        values[:, MISSING] = self.minor_mean[s, index]
        return self._host_codes[index], values


class DosageBatch(Batch):
    def __init__(self, backend: Backend, dosages: Dosages, sets: SampleSets, bundle: Bundle | None = None) -> None:
        self._backend, self._any_missing, n = backend, dosages.any_missing, len(sets.masks)
        self._host_levels, self._levels = dosages.levels, backend.to_device(dosages.levels)
        self._sparse = MissingCalls.find(dosages.levels, backend.sparse_share) if dosages.any_missing else None
        self._ready: dict[Columns, np.ndarray] = {}
        if bundle and sets.reading.coding == "additive":
            sums = self._product(bundle.words, 2, len(sets.tallied))
            self._ready = {columns: sums[:, rows] for columns, rows in bundle.rows.items()}
        missing, total, squares = self._sums(sets.columns, 2)
        hets = dosages.hets
        if hets.dtype == np.int16:
            hets = backend.to_host(
                backend.dot_words(backend.to_device(hets), (Plane.LEVEL,), sets.columns.words.words)
            )[0]
        hets = hets / LEVEL
        single = self._describe(sets, sets.sizes - missing.astype(int), total, hets)
        total, squares, hets = total[:n], squares[:n], hets[:n]
        # IMPUTE's measure needs the probabilities; without them MaCH's r2 is the usual one.
        frequency = total / np.maximum(2 * self.called, 1)
        expected = 2 * frequency * (1 - frequency) * (self.called + single)
        expected[expected <= 0] = np.nan
        impute, mach = 1 - (2 * total - hets - squares) / expected, (squares - 2 * frequency * total) / expected
        self.info = np.clip(np.where(dosages.has_probabilities, impute, mach), 0, 1)
        if (coding := sets.reading.coding) != "additive":
            twice = dosages.levels + (dosages.hets if coding == "dominant" else -dosages.hets)
            self._host_levels = np.maximum(twice, np.minimum(dosages.levels, 0)) >> 1
            self._levels = backend.to_device(self._host_levels)
            _, total, squares = (sums[:n] for sums in self._sums(sets.columns, 2))
        self._code(max(_VALUES[coding]), total, squares)

    def _product(self, words: Array, power: int, n_squared: int | None = None) -> np.ndarray:
        planes = (Plane.LEVEL, Plane.SQUARE_LOW, Plane.SQUARE_HIGH)[: 2 * power - 1]
        planes += (Plane.MISSING,) * (self._any_missing and not self._sparse)
        return self._backend.to_host(self._backend.dot_words(self._levels, planes, words, n_squared))

    def _sums(self, columns: Columns, power: int) -> list[np.ndarray]:
        """The products of `columns` with the missing indicator, and with each power of the other dosages."""
        (words, scale, _), dense = columns.words, self._any_missing and not self._sparse
        sums = self._ready.pop(columns) if columns in self._ready else self._product(words, power)
        sums = (sums if len(words) == len(scale) else sums[:, ::2] + WORD * sums[:, 1::2]) * scale[:, None]
        missing = sums[-1] if dense else np.zeros(sums.shape[1:])
        if self._sparse:
            missing += self._sparse.dot(columns.by_sample, len(scale))
        squares = [(sums[1] + 2**SQUARE_BITS * sums[2] - missing) / LEVEL**2] if power == 2 else []
        return [missing, (sums[0] + missing) / LEVEL, *squares]

    def dot(self, columns: Columns, power: int = 1) -> np.ndarray:
        (missing, first, *second), total = self._sums(columns, power), columns.words.total
        called, mean = total[:, None] - missing, self.minor_mean[columns.set_of_row] ** power
        if power == 1:
            product = np.where(self.flipped, self.top * called - first, first)
        else:
            product = second[0] + self.flipped * (self.top**2 * called - 2 * self.top * first)
        # Rounding a column with few values shifts its sum, and that is undone at the mean.
        return product + (missing + (columns.total - total)[:, None]) * mean

    def on_host(self, index: np.ndarray, s: int) -> tuple[np.ndarray, np.ndarray]:
        at_zero = self.top * self.flipped[index]
        values = np.stack([at_zero, self.minor_mean[s, index], at_zero + 2 * self.sign[index]], axis=1)
        return self._host_levels[index], values


def batch_of(
    backend: Backend, genotypes: np.ndarray | Dosages, sets: SampleSets, bundle: Bundle | None = None
) -> Batch:
    if isinstance(genotypes, Dosages):
        return DosageBatch(backend, genotypes, sets, bundle)
    return VariantBatch(backend, genotypes, sets)


class WeightedAdjustment:
    """Adjusts variants for covariates where each trait has its own weights, which are 0 outside its samples."""

    def __init__(
        self,
        backend: Backend,
        bases: Sequence[np.ndarray],
        weights: np.ndarray,
        set_of: np.ndarray,
        dosages: bool = False,
    ) -> None:
        """`bases` are orthonormal under `weights`, and each begins with the constant."""
        self._sizes, self._set_of = [len(basis) for basis in bases], set_of
        rows = np.concatenate([basis * weight for basis, weight in zip(bases, weights, strict=True)], dtype=np.float32)
        self._covariates = Columns(backend, rows, set_of.repeat(self._sizes), 2, dosages)
        self._weights = Columns(backend, weights, set_of, None, dosages)

    def __call__(self, batch: Batch) -> tuple[list[np.ndarray], np.ndarray]:
        """Each trait's loadings [n_covariates, n_variants], and the weighted sums of squares that they leave."""
        loadings = np.split(batch.dot(self._covariates), np.cumsum(self._sizes)[:-1])
        squares = batch.dot(self._weights, power=2)
        left = squares - [(rows**2).sum(axis=0) for rows in loadings]
        return loadings, np.where((left > LEAST_LEFT * squares) & (batch.squares[self._set_of] > 1e-6), left, np.nan)
