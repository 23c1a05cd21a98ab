"""A run of variants under test, as hard calls or dosages, with missing ones imputed at each trait's own mean."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from gwas_mpi.assoc.columns import CODED_VALUES, Bundle, Columns, SampleSets
from gwas_mpi.assoc.results import Associations
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.cpu.missing import MissingCalls
from gwas_mpi.backend.dosages import SQUARE_BITS, WORD, Dosages, Plane
from gwas_mpi.backend.layout import HET, HOM_ALT, LEVEL, MISSING, Array
from gwas_mpi.core.covariates import LEAST_LEFT


class Batch(ABC):
    """Attributes that describe samples are [n_sets, n_variants].

    x is the coded variant, or its mirror image where that is the rarer, so that rounding errors scale with the
    carriers and not with the cohort.
    """

    info: np.ndarray | None = None
    genotypes: np.ndarray
    """The packed codes or the levels, on the host."""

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

    def results(self, set_of: np.ndarray, beta: np.ndarray, error: np.ndarray, **more: Any) -> Associations:
        """Of traits that have the samples of these sets, from their effects of x."""
        info = None if self.info is None else self.info[set_of]
        described = (self.frequency[set_of], self.called[set_of], self.minor_count[set_of])
        return Associations(beta * self.sign, error, *described, info, **more)

    @abstractmethod
    def dot(self, columns: Columns) -> np.ndarray:
        """columns @ x, or columns @ x^2 for those that the bundle squares; [n_rows, n_variants]."""

    @abstractmethod
    def values(self, sets: np.ndarray, variants: np.ndarray) -> np.ndarray:
        """For each pair of a set and a variant: x at each code, or at 0, missing and 2 LEVEL."""


class VariantBatch(Batch):
    """Of packed hard calls."""

    def __init__(self, backend: Backend, codes: np.ndarray, bundle: Bundle) -> None:
        self.genotypes, self._powers, sets, n_sets = codes, bundle.powers, bundle.sets, len(bundle.sets.masks)
        on_device, (top, middle) = backend.to_device(codes), CODED_VALUES[sets.coding.mode]
        counts = backend.count_codes(on_device, sets.packed)
        # The device chooses x as `_code` will, and a GPU takes missing calls for granted, so that it need not be asked.
        plain, mirrored, uncalled = sets.tables_on_device
        totals = (counts[:n_sets].sum(axis=0)[:, None] * sets.tables_on_device[:2]).sum(axis=2)
        tables = backend.xp.where(totals[:, :1] > totals[:, 1:], mirrored, plain)
        may_lack = bool(backend.card or counts[:n_sets, :, MISSING].any())
        self._sparse = MissingCalls.find(codes, backend.sparse_share) if may_lack else None
        products = [backend.dot(on_device, tables**power, columns.digits) for columns, power in self._powers.items()]
        if may_lack and not self._sparse:
            uncalled = backend.to_device(backend.xp.broadcast_to(uncalled, tables.shape))
            products += [backend.dot(on_device, uncalled, columns.digits) for columns in self._powers]
        counts, *products = backend.all_to_host([counts, *products])
        self._products = dict(zip(self._powers, products, strict=False))
        self._missing = dict(zip(self._powers, products[len(self._powers) :], strict=False))

        hom, het = counts[..., HOM_ALT], counts[..., HET]
        self._describe(sets, sets.sizes - counts[..., MISSING], 2 * hom + het, het)
        hom, het = hom[:n_sets], het[:n_sets]
        self._code(top, top * hom + middle * het, top**2 * hom + middle * het)
        self._tables = sets.tables

    def dot(self, columns: Columns) -> np.ndarray:
        product = self._products[columns]
        missing = self._sparse.dot(columns.by_sample, len(product)) if self._sparse else self._missing.get(columns)
        if missing is None:
            return product
        return product + missing * (self.minor_mean ** self._powers[columns])[columns.set_of_row]

    def values(self, sets: np.ndarray, variants: np.ndarray) -> np.ndarray:
        values = self._tables[self.flipped[variants].astype(int)].astype(np.float64)
        values[:, MISSING] = self.minor_mean[sets, variants]
        return values


class DosageBatch(Batch):
    def __init__(self, backend: Backend, dosages: Dosages, bundle: Bundle) -> None:
        self._bundle, sets, n_sets = bundle, bundle.sets, len(bundle.sets.masks)
        self._sparse = MissingCalls.find(dosages.levels, backend.sparse_share) if dosages.any_missing else None
        self._is_dense = dosages.any_missing and not self._sparse
        planes = (Plane.LEVEL, Plane.SQUARE_LOW, Plane.SQUARE_HIGH, *([Plane.MISSING] if self._is_dense else []))
        masks, is_recoded = sets.columns.words.words, sets.coding.mode != "additive"
        self.genotypes = _recoded(dosages, sets.coding.mode) if is_recoded else dosages.levels
        wanted = {"coded": backend.dot_words(backend.to_device(self.genotypes), planes, bundle.words, bundle.n_squared)}
        if is_recoded:
            wanted["alt"] = backend.dot_words(backend.to_device(dosages.levels), planes, masks)
        if dosages.hets.dtype == np.int16:
            wanted["hets"] = backend.dot_words(backend.to_device(dosages.hets), (Plane.LEVEL,), masks)[0]
        found = dict(zip(wanted, backend.all_to_host(list(wanted.values())), strict=True))
        self._products = found["coded"]
        hets = (found["hets"] if dosages.hets.dtype == np.int16 else dosages.hets) / LEVEL

        coded = self._sums(sets.columns, self._products[:, bundle.rows[sets.columns]])
        missing, total, squares = self._sums(sets.columns, found["alt"]) if is_recoded else coded
        single = self._describe(sets, sets.sizes - missing.astype(int), total, hets)
        total, squares, hets = total[:n_sets], squares[:n_sets], hets[:n_sets]
        # IMPUTE's measure needs the probabilities; without them MaCH's r2 is the usual one.
        frequency = total / np.maximum(2 * self.called, 1)
        expected = 2 * frequency * (1 - frequency) * (self.called + single)
        expected[expected <= 0] = np.nan
        impute, mach = 1 - (2 * total - hets - squares) / expected, (squares - 2 * frequency * total) / expected
        self.info = np.clip(np.where(dosages.has_probabilities, impute, mach), 0, 1)
        self._code(CODED_VALUES[sets.coding.mode][0], coded[1][:n_sets], coded[2][:n_sets])

    def _sums(self, columns: Columns, by_plane: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The products of `columns` with the missing indicator, with the other dosages, and with their squares."""
        words, scale, _ = columns.words
        sums = (by_plane if len(words) == len(scale) else by_plane[:, ::2] + WORD * by_plane[:, 1::2]) * scale[:, None]
        missing = sums[-1] if self._is_dense else np.zeros(sums.shape[1:])
        if self._sparse:
            missing += self._sparse.dot(columns.by_sample, len(scale))
        return missing, (sums[0] + missing) / LEVEL, (sums[1] + 2**SQUARE_BITS * sums[2] - missing) / LEVEL**2

    def dot(self, columns: Columns) -> np.ndarray:
        power, total = self._bundle.powers[columns], columns.words.total
        missing, first, second = self._sums(columns, self._products[:, self._bundle.rows[columns]])
        called, mean = total[:, None] - missing, self.minor_mean[columns.set_of_row] ** power
        if power == 1:
            product = np.where(self.flipped, self.top * called - first, first)
        else:
            product = second + self.flipped * (self.top**2 * called - 2 * self.top * first)
        # Rounding a column with few values shifts its sum, and that is undone at the mean.
        return product + (missing + (columns.total - total)[:, None]) * mean

    def values(self, sets: np.ndarray, variants: np.ndarray) -> np.ndarray:
        at_zero = self.top * self.flipped[variants]
        return np.stack([at_zero, self.minor_mean[sets, variants], at_zero + 2 * self.sign[variants]], axis=1)


def _recoded(dosages: Dosages, coding: str) -> np.ndarray:
    """The levels of the chance to carry ALT, or to carry it twice."""
    twice = dosages.levels + (dosages.hets if coding == "dominant" else -dosages.hets)
    return np.maximum(twice, np.minimum(dosages.levels, 0)) >> 1


def batch_of(backend: Backend, genotypes: np.ndarray | Dosages, bundle: Bundle) -> Batch:
    if isinstance(genotypes, Dosages):
        return DosageBatch(backend, genotypes, bundle)
    return VariantBatch(backend, genotypes, bundle)


class WeightedAdjustment:
    """Adjusts variants for covariates where each trait has its own weights, which are 0 outside its samples."""

    def __init__(self, backend: Backend, rows: Array, weights: Array, set_of: np.ndarray, dosages: bool) -> None:
        """`rows` [n_traits, n, n_samples] are each trait's orthonormal basis times its weights, and then any zeros."""
        self._set_of, (n_traits, size, n_samples) = set_of, rows.shape
        self.covariates = Columns(backend, rows.reshape(n_traits * size, n_samples), set_of.repeat(size), 2, dosages)
        self.weights = Columns(backend, weights, set_of, None, dosages)
        """A bundle must square these."""

    def __call__(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The loadings [n_traits, n, n_variants], and the weighted sums of squares that they leave."""
        squares = batch.dot(self.weights)
        loadings = batch.dot(self.covariates).reshape(len(squares), -1, squares.shape[1])
        left = squares - np.einsum("tcv,tcv->tv", loadings, loadings)
        return loadings, np.where((left > LEAST_LEFT * squares) & (batch.squares[self._set_of] > 1e-6), left, np.nan)
