"""A run of variants under test, as hard calls or dosages, with missing ones imputed at each trait's own mean."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from gwas_mpi.assoc.columns import CODED_VALUES, Bundle, Columns, SampleSets
from gwas_mpi.assoc.results import Associations
from gwas_mpi.assoc.tally import Tally
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.cpu.carriers import decode_rows
from gwas_mpi.backend.cpu.missing import MissingCalls
from gwas_mpi.backend.dosages import SQUARE_BITS, WORD, Dosages, Plane
from gwas_mpi.backend.layout import HET, HOM_ALT, LEVEL, MISSING, Array
from gwas_mpi.core.covariates import LEAST_LEFT

_CONSTANT = 1e-6
"""A variant with no more than this centred sum of squares does not vary, but for rounding."""
_NEARLY_CERTAIN = 0.25
"""Dosages whose variances add up to no more than this leave about one sample's genotype in doubt."""


class Batch(ABC):
    """Attributes that describe samples are [n_sets, n_variants].

    x is the coded variant, or its mirror image where that is the rarer, so that rounding errors scale with the
    carriers and not with the cohort.
    """

    info: np.ndarray | None = None
    genotypes: np.ndarray
    """The packed codes or the levels, on the host."""

    def _count_alleles(self, sets: SampleSets, called: np.ndarray, total: np.ndarray, hets: np.ndarray) -> np.ndarray:
        """From the sums of ALT and of heterozygotes in `sets.tallied`. Returns how many samples have one copy."""
        n_sets = len(sets.masks)
        self.called = called[:n_sets]
        self.called_share = self.called / np.maximum(sets.sizes[:n_sets], 1)
        alleles = 2.0 * self.called
        alt = total[:n_sets]
        n_haploid = np.zeros(self.called.shape)
        if len(called) > n_sets:
            # Pseudoautosomal variants are often listed on X, so a variant must show that these samples are haploid:
            # by having at most half of the heterozygotes that Hardy-Weinberg equilibrium would give them.
            n_called, dosage, n_hets = (sums[n_sets:].sum(axis=0) for sums in (called, total, hets))
            is_haploid = n_hets <= dosage * (2 * n_called - dosage) / np.maximum(4 * n_called, 1)
            n_haploid = np.where(is_haploid, called[n_sets:], 0)
            alleles = alleles - n_haploid
            alt = alt - np.where(is_haploid, total[n_sets:], 0) / 2
        self.frequency = alt / np.where(alleles > 0, alleles, np.nan)
        self.minor_count = np.minimum(alt, alleles - alt)
        self.tally = Tally(np.stack([called, total, hets], dtype=float), alleles, alt, np.ones(alt.shape, bool))
        return n_haploid

    def _orient(self, top: int, total: np.ndarray, squares: np.ndarray) -> None:
        """Chooses x, from the sums of the coded variant, which runs from 0 to `top`, and of its square."""
        mean = total / np.maximum(self.called, 1)
        self.top = top
        self.squares = np.maximum(squares - total * mean, 0)
        """The centred sum of squares."""
        self.flipped = 2 * total.sum(axis=0) > top * self.called.sum(axis=0)
        self.sign = np.where(self.flipped, -1, 1)
        """Turns an effect of x into one of ALT."""
        self.minor_mean = np.where(self.flipped, top - mean, mean)

    def results(self, set_of: np.ndarray, beta: np.ndarray, error: np.ndarray, **more: Any) -> Associations:
        """Of traits that have the samples of these sets, from their effects of x."""
        return Associations(
            beta=beta * self.sign,
            standard_error=error,
            frequency=self.frequency[set_of],
            n=self.called[set_of],
            minor_count=self.minor_count[set_of],
            info=None if self.info is None else self.info[set_of],
            tally=self.tally,
            **more,
        )

    @abstractmethod
    def dot(self, columns: Columns) -> np.ndarray:
        """columns @ x, or columns @ x^2 for those that the bundle squares; [n_rows, n_variants]."""

    @abstractmethod
    def dot_missing(self, columns: Columns) -> np.ndarray | None:
        """Each row's sum over each variant's missing calls; None if the batch has none."""

    @abstractmethod
    def _values(self, variants: np.ndarray) -> np.ndarray:
        """`values`, with anything in the place of a missing call's."""

    def values(self, sets: np.ndarray, variants: np.ndarray, missing: float | None = None) -> np.ndarray:
        """For each pair of a set and a variant: x at each code, or at 0, missing and 2 LEVEL.

        A `missing` call takes the set's mean by default.
        """
        values = self._values(variants).astype(np.float32)
        values[:, MISSING] = self.minor_mean[sets, variants] if missing is None else missing
        return values

    def rows(self, variants: np.ndarray, values: np.ndarray, n_samples: int) -> np.ndarray:
        """x in every sample, from their `values`; float32."""
        return decode_rows(self.genotypes.view(np.uint64), variants, values, n_samples)


class VariantBatch(Batch):
    """Of packed hard calls."""

    def __init__(self, backend: Backend, codes: np.ndarray, bundle: Bundle) -> None:
        self.genotypes = codes
        self._powers = bundle.powers
        sets = bundle.sets
        n_sets = len(sets.masks)
        on_device = backend.to_device(codes)
        counts = backend.count_codes(on_device, sets.packed)
        # The device chooses x as `_orient` will, and a GPU assumes missing calls, so that it need not be asked.
        plain, mirrored, uncalled = sets.tables_on_device
        totals = (counts[:n_sets].sum(axis=0)[:, None] * sets.tables_on_device[:2]).sum(axis=2)
        tables = backend.xp.where(totals[:, :1] > totals[:, 1:], mirrored, plain)
        may_lack = bool(backend.card or counts[:n_sets, :, MISSING].any())
        self._sparse = MissingCalls.find(codes, backend.sparse_share) if may_lack else None
        products = [backend.dot(on_device, tables**power, columns.digits) for columns, power in self._powers.items()]
        if may_lack and not self._sparse:
            uncalled = backend.to_device(backend.xp.broadcast_to(uncalled, tables.shape))
            products += [backend.dot(on_device, uncalled, columns.digits) for columns in bundle.all]
        counts, *products = backend.all_to_host([counts, *products])
        self._products = dict(zip(self._powers, products, strict=False))
        self._missing = dict(zip(bundle.all, products[len(self._powers) :], strict=False))

        hom, het = counts[..., HOM_ALT], counts[..., HET]
        self._count_alleles(sets, sets.sizes - counts[..., MISSING], 2 * hom + het, het)
        hom, het = hom[:n_sets], het[:n_sets]
        top, middle = CODED_VALUES[sets.coding.mode]
        self._orient(top, top * hom + middle * het, top**2 * hom + middle * het)
        self._tables = sets.tables

    def dot(self, columns: Columns) -> np.ndarray:
        product = self._products[columns]
        missing = self.dot_missing(columns)
        if missing is None:
            return product
        return product + missing * (self.minor_mean ** self._powers[columns])[columns.set_of_row]

    def dot_missing(self, columns: Columns) -> np.ndarray | None:
        if self._sparse and columns not in self._missing:
            self._missing[columns] = self._sparse.dot(columns.by_sample, len(columns.set_of_row))
        return self._missing.get(columns)

    def _values(self, variants: np.ndarray) -> np.ndarray:
        return self._tables[self.flipped[variants].astype(np.intp)]


class DosageBatch(Batch):
    def __init__(self, backend: Backend, dosages: Dosages, bundle: Bundle) -> None:
        self._bundle = bundle
        sets = bundle.sets
        n_sets = len(sets.masks)
        self._sparse = MissingCalls.find(dosages.levels, backend.sparse_share) if dosages.any_missing else None
        self._has_missing_plane = dosages.any_missing and not self._sparse
        planes: tuple[Plane, ...] = (Plane.LEVEL, Plane.SQUARE_LOW, Plane.SQUARE_HIGH)
        if self._has_missing_plane:
            planes += (Plane.MISSING,)
        masks = sets.columns.words.words
        is_recoded = sets.coding.mode != "additive"
        self.genotypes = _recoded(dosages, sets.coding.mode) if is_recoded else dosages.levels
        words = bundle.words if self._has_missing_plane else bundle.words[: bundle.n_multiplied]
        wanted = {"coded": backend.dot_words(backend.to_device(self.genotypes), planes, words, bundle.n_squared)}
        if is_recoded:
            wanted["alt"] = backend.dot_words(backend.to_device(dosages.levels), planes, masks)
        if dosages.hets.dtype == np.int16:  # otherwise the reader has summed them
            wanted["hets"] = backend.dot_words(backend.to_device(dosages.hets), (Plane.LEVEL,), masks)[0]
        found = dict(zip(wanted, backend.all_to_host(list(wanted.values())), strict=True))
        self._products = found["coded"]
        hets = (found["hets"] if dosages.hets.dtype == np.int16 else dosages.hets) / LEVEL

        coded = self._sums(sets.columns, self._products[:, bundle.rows[sets.columns]])
        missing, total, squares = self._sums(sets.columns, found["alt"]) if is_recoded else coded
        n_haploid = self._count_alleles(sets, sets.sizes - missing.astype(int), total, hets)
        total, squares, hets = total[:n_sets], squares[:n_sets], hets[:n_sets]
        # IMPUTE's measure needs the probabilities; without them MaCH's r2 is the usual one.
        frequency = total / np.maximum(2 * self.called, 1)
        expected = 2 * frequency * (1 - frequency) * (self.called + n_haploid)
        expected[expected <= 0] = np.nan
        uncertainty = 2 * total - hets - squares
        self.tally.knows_hets[:] = dosages.has_probabilities | (uncertainty <= _NEARLY_CERTAIN)
        impute = 1 - uncertainty / expected
        mach = (squares - 2 * frequency * total) / expected
        self.info = np.clip(np.where(dosages.has_probabilities, impute, mach), 0, 1)
        top, _ = CODED_VALUES[sets.coding.mode]
        _, coded_total, coded_squares = coded
        self._orient(top, coded_total[:n_sets], coded_squares[:n_sets])

    def _sums(self, columns: Columns, by_plane: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The products of `columns` with the missing indicator, with the other dosages, and with their squares."""
        words, scale, _ = columns.words
        if len(words) != len(scale):  # two words to a row
            by_plane = by_plane[:, ::2] + WORD * by_plane[:, 1::2]
        sums = by_plane * scale[:, None]
        missing = sums[-1] if self._has_missing_plane else np.zeros(sums.shape[1:])
        if self._sparse:
            missing += self._sparse.dot(columns.by_sample, len(scale))
        return missing, (sums[0] + missing) / LEVEL, (sums[1] + 2**SQUARE_BITS * sums[2] - missing) / LEVEL**2

    def dot(self, columns: Columns) -> np.ndarray:
        power = self._bundle.powers[columns]
        total = columns.words.total
        missing, first, second = self._sums(columns, self._products[:, self._bundle.rows[columns]])
        called = total[:, None] - missing
        mean = self.minor_mean[columns.set_of_row] ** power
        if power == 1:
            product = np.where(self.flipped, self.top * called - first, first)
        else:
            product = second + np.where(self.flipped, self.top**2 * called - 2 * self.top * first, 0)
        # Rounding a column with few values shifts its sum, and that is undone at the mean.
        return product + (missing + (columns.total - total)[:, None]) * mean

    def dot_missing(self, columns: Columns) -> np.ndarray | None:
        if self._has_missing_plane:
            return self._sums(columns, self._products[:, self._bundle.rows[columns]])[0]
        return self._sparse.dot(columns.by_sample, len(columns.set_of_row)) if self._sparse else None

    def _values(self, variants: np.ndarray) -> np.ndarray:
        at_zero = np.where(self.flipped[variants], self.top, 0)
        return np.stack([at_zero, at_zero, at_zero + 2 * self.sign[variants]], axis=1)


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
        self._set_of = set_of
        n_traits, size, n_samples = rows.shape
        rows = rows.reshape(n_traits * size, n_samples)
        self.covariates = Columns(backend, rows, set_of.repeat(size), n_slices=2, dosages=dosages)
        self.weights = Columns(backend, weights, set_of, dosages=dosages)
        """A bundle must square these."""

    def __call__(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The loadings [n_traits, n, n_variants], and the weighted sums of squares that they leave."""
        squares = batch.dot(self.weights)
        loadings = batch.dot(self.covariates).reshape(len(squares), -1, squares.shape[1])
        left = squares - np.einsum("tcv,tcv->tv", loadings, loadings)
        varies = (left > LEAST_LEFT * squares) & (batch.squares[self._set_of] > _CONSTANT)
        return loadings, np.where(varies, left, np.nan)
