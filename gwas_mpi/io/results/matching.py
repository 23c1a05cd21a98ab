"""Which genotype records count the effect allele of each row of a score file."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.io.tables.variants import Variants

_CONSENSUS = 0.99
"""The share of SNPs that settles the strand or the order of alleles. A change of genome build inverts fewer than
the rest, and about as few of the variants that follow the SNPs are then wrong."""
_MIN_REVERSED = 20
"""SNPs that must show the opposite order of alleles. Fewer may all be swapped by chance."""
_POSITIONAL_ID = r"^(chr)?([0-9]+|X|Y|XY|MT?)[:_][0-9]+$"
"""An ID such as 1:100, which does not tell an insertion from a deletion."""
_BASES = pa.array(list("ACGT"), pa.large_string())
"""In this order, the complement of the base at index i is at 3 - i."""
_NAMES = ("id_and_site", "id", "site")
"""What a row may share with its record besides the alleles, from the surest to the least sure."""


class _Convention(Enum):
    """How the strand, or the order of alleles, of a score file compares with that of the genotypes."""

    SAME = auto()
    OPPOSITE = auto()
    MIXED = auto()

    @classmethod
    def shown_by(cls, is_opposite: np.ndarray, *, at_least: int = 1) -> "_Convention":
        """SAME also if there are no SNPs to show it."""
        n_snps = len(is_opposite)
        n_opposite = int(is_opposite.sum())
        if n_snps - n_opposite >= _CONSENSUS * n_snps:
            return cls.SAME
        return cls.OPPOSITE if n_opposite >= max(_CONSENSUS * n_snps, at_least) else cls.MIXED


@dataclass(frozen=True)
class Match:
    """Row i's effect allele has `offset[i]` copies, plus `sign` times the ALT dosage at `place` for its terms."""

    row: np.ndarray
    """[n_terms], like `place` and `sign`. A row that matches nothing has no terms."""
    place: np.ndarray
    sign: np.ndarray
    offset: np.ndarray
    """[n_rows]"""
    found: np.ndarray
    """[n_rows]"""
    n_unknown_strand: int
    """A/T and C/G variants that are left out because the other SNPs are on both strands."""
    n_unknown_indels: int
    """Indels that are left out because their record may be the opposite change."""


class _Coded(NamedTuple):
    """Variants as integers, which number the target's names and alleles. -1 is none of them."""

    id_and_site: np.ndarray
    id: np.ndarray
    site: np.ndarray
    alt: np.ndarray
    """The bases are 0 to 3."""
    ref: np.ndarray

    def take(self, index: np.ndarray) -> Self:
        return type(self)(*(column[index] for column in self))

    def swapped(self) -> Self:
        return self._replace(alt=self.ref, ref=self.alt)

    def complemented(self) -> Self:
        """Only SNPs can match on the other strand, where an indel has another anchor base."""
        alt, ref = np.where(self.is_snp, [3 - self.alt, 3 - self.ref], -1)
        return self._replace(alt=alt, ref=ref)

    @property
    def is_snp(self) -> np.ndarray:
        return (np.minimum(self.alt, self.ref) >= 0) & (np.maximum(self.alt, self.ref) < len(_BASES))


class _Index:
    """Finds the places of integer keys, which may repeat. A negative key equals none."""

    def __init__(self, keys: np.ndarray) -> None:
        self.order = np.argsort(keys, kind="stable")
        self._sorted = keys[self.order]

    def runs(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each key starts in `order`, and how often it occurs."""
        start = np.searchsorted(self._sorted, keys)
        stop = np.searchsorted(self._sorted, keys, "right")
        return start, np.where(keys < 0, 0, stop - start)

    def all_of(self, start: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For every entry of these runs, the number of its run and its place."""
        run = np.repeat(np.arange(len(start)), count)
        within = np.arange(len(run)) - np.searchsorted(run, run)
        return run, self.order[start[run] + within]

    def first(self, keys: np.ndarray) -> np.ndarray:
        start, count = self.runs(keys)
        return np.where(count > 0, self.order.take(start, mode="clip"), -1)

    def in_turn(self, keys: np.ndarray) -> np.ndarray:
        """The k-th use of a key gets its k-th place, starting over if there are too few; or -1."""
        asked = _Index(keys)
        start, count = self.runs(asked._sorted)
        turn = np.arange(len(keys)) - np.searchsorted(asked._sorted, asked._sorted)
        found = count > 0
        place = np.full(len(keys), -1)
        place[asked.order[found]] = self.order[start[found] + turn[found] % count[found]]
        return place


class AlleleMatcher:
    """Finds variants among `target`: by ID, which also bridges genome builds, and else by position."""

    def __init__(self, target: Variants, count_missing: Callable[[np.ndarray], np.ndarray]) -> None:
        """`count_missing` gives the missing calls at some ascending places. It is asked only about duplicates."""
        self._count_missing = count_missing
        self._ids = pc.unique(target.rsid)
        self._sites = pc.unique(_sites(target))
        self._alleles = pc.unique(pa.concat_arrays([_BASES, *_alleles(target)]))
        ids, sites = self._names(target)
        self._ids_and_sites = _Index(_paired(ids, sites))
        self._target = coded = self._coded(target, ids, sites)
        # An ID that the target has at several sites does not say which is meant.
        moved = sites != sites[_Index(ids).first(ids)]
        by_name = coded._replace(id=np.where(np.isin(coded.id, ids[moved]), -1, coded.id))
        self._allele_pairs = _Index(_paired(coded.alt, coded.ref))
        self._indexes = {name: _Index(self._keys(by_name, name)) for name in _NAMES}

    def __call__(self, variants: Variants) -> Match:
        """`variants` have the effect allele as ALT.

        SNPs other than A/T and C/G match in either order and on either strand. They show the strand of the A/T
        and C/G variants, and the order of alleles for the indels that have no ID of their own in the target.
        """
        coded = self._coded(variants, *self._names(variants))
        is_indel = _is_indel(variants)
        is_palindrome = coded.is_snp & (coded.alt + coded.ref == 3)
        place, swapped, flipped = self._find(coded, ~is_indel & ~is_palindrome, strands=(False, True))
        is_witness = (place >= 0) & coded.is_snp
        strand = _Convention.shown_by(flipped[is_witness])
        order = _Convention.shown_by(swapped[is_witness], at_least=_MIN_REVERSED)

        palindromes = self._find(coded, is_palindrome, strands=(strand is _Convention.OPPOSITE,))
        if strand is not _Convention.MIXED:
            place[is_palindrome] = palindromes[0][is_palindrome]
            swapped[is_palindrome] = palindromes[1][is_palindrome]

        indels = np.flatnonzero(is_indel)
        is_positional = _mask(pc.match_substring_regex(variants.rsid.take(indels), _POSITIONAL_ID, ignore_case=True))
        place[indels], swapped[indels] = self._find_indels(coded.take(indels), is_positional, order)

        found = place >= 0
        rows = np.flatnonzero(found)
        place[rows] = self._best_called(place[rows])
        # Where the files agree on the order, a weight on ALT is for that record alone, as in the cohort of a fit.
        maybe_ref = rows[swapped[rows]] if order is _Convention.SAME else rows
        owner, rivals, rival_is_alt = self._rival_alleles(place[maybe_ref], swapped[maybe_ref])
        return Match(
            row=np.concatenate([rows, maybe_ref[owner]]),
            place=np.concatenate([place[rows], rivals]),
            sign=np.where(np.concatenate([swapped[rows], rival_is_alt]), -1, 1),
            offset=2 * (found & swapped) - 2 * np.bincount(maybe_ref[owner[~rival_is_alt]], minlength=len(found)),
            found=found,
            n_unknown_strand=int((~found & (palindromes[0] >= 0)).sum()),
            n_unknown_indels=int((self._find(coded, is_indel & ~found)[0] >= 0).sum()),
        )

    def _find(
        self,
        coded: _Coded,
        wanted: np.ndarray,
        *,
        names: tuple[str, ...] = _NAMES,
        strands: tuple[bool, ...] = (False,),
        orders: tuple[bool, ...] = (False, True),
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's record, or -1; whether its effect allele is REF there; and whether it is on the other strand."""
        place = np.full(len(wanted), -1)
        swapped, flipped = np.zeros((2, len(wanted)), bool)
        left = np.flatnonzero(wanted)
        for name, is_flipped, is_swapped in product(names, strands, orders):
            rows = coded.take(left)
            rows = rows.complemented() if is_flipped else rows
            rows = rows.swapped() if is_swapped else rows
            place[left] = self._indexes[name].in_turn(self._keys(rows, name))
            swapped[left] = is_swapped
            flipped[left] = is_flipped
            left = left[place[left] < 0]
        return place, swapped, flipped

    def _find_indels(
        self, indels: _Coded, is_positional: np.ndarray, order: _Convention
    ) -> tuple[np.ndarray, np.ndarray]:
        """An insertion with its alleles swapped reads as the deletion at its site, so the ID or `order` must decide."""
        keys = self._keys(indels, "id")
        mirrors = self._keys(indels.swapped(), "id")
        in_target = self._indexes["id"].first
        has_both = (in_target(keys) >= 0) & (in_target(mirrors) >= 0)
        # The target may have only one order of the alleles, so the rows are compared without regard to order.
        either = np.maximum(keys, mirrors)
        is_forward = keys > mirrors
        has_both |= np.isin(either, either[is_forward]) & np.isin(either, either[~is_forward])
        has_own_id = (indels.id >= 0) & ~is_positional & ~has_both
        place, swapped, _ = self._find(indels, has_own_id, names=("id_and_site", "id"))
        if order is _Convention.MIXED:
            return place, swapped
        is_reversed = order is _Convention.OPPOSITE
        named = place[place >= 0]
        left = place < 0
        place[left] = self._find(indels, left, orders=(is_reversed,))[0][left]
        swapped[left] = is_reversed
        place[left & np.isin(place, named)] = -1  # that record has its own weight, under its own ID
        return place, swapped

    def _best_called(self, place: np.ndarray) -> np.ndarray:
        """Where only one of several records that read alike is used, the one with the fewest missing calls.

        A fit that gave them a single weight has dropped the others, most likely for their call rate.
        """
        index = self._indexes["id_and_site"]
        used, use = np.unique(place, return_inverse=True)
        start, count = index.runs(self._keys(self._target.take(used), "id_and_site"))
        has_choice = (count > 1) & (np.bincount(start)[start] == 1)
        if not has_choice.any():
            return place
        owner, candidates = index.all_of(start[has_choice], count[has_choice])
        ascending, back = np.unique(candidates, return_inverse=True)
        ranked = np.lexsort((self._count_missing(ascending)[back], owner))
        used[has_choice] = candidates[ranked[np.unique(owner, return_index=True)[1]]]
        return used[use]

    def _rival_alleles(self, place: np.ndarray, is_ref: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The further alleles that other records of a site set against an allele of the record at `place`.

        A split record counts those as the allele that the records share. For each one, this gives its index in
        `place`, one record that has it, and whether it is that record's ALT.
        """
        target = self._target
        n_at_site = np.bincount(target.site + 1)[target.site + 1]
        is_split = (n_at_site > 1) & (target.site >= 0)
        # A .bim may list REF first. Only SNPs are read both ways, since a swapped indel is another variant.
        forward = np.flatnonzero(is_split)
        backward = np.flatnonzero(is_split & target.is_snp)
        records = np.concatenate([forward, backward])
        shared = np.concatenate([target.ref[forward], target.alt[backward]])
        rival = np.concatenate([target.alt[forward], target.ref[backward]])
        groups = _paired(target.site[records], shared)
        group_numbers = np.unique(groups, return_inverse=True)[1]
        distinct = np.unique(_paired(group_numbers, rival), return_index=True)[1]
        index = _Index(groups[distinct])

        own = target.take(place)
        effect, other = np.where(is_ref, [own.ref, own.alt], [own.alt, own.ref])
        start, count = index.runs(np.where(is_ref | own.is_snp, _paired(own.site, effect), -1))
        owner, members = index.all_of(start, count)
        entry = distinct[members]
        is_further = rival[entry] != other[owner]
        entry = entry[is_further]
        return owner[is_further], records[entry], entry < len(forward)

    def _names(self, variants: Variants) -> tuple[np.ndarray, np.ndarray]:
        return _numbered(variants.rsid, self._ids), _numbered(_sites(variants), self._sites)

    def _coded(self, variants: Variants, ids: np.ndarray, sites: np.ndarray) -> _Coded:
        has_id = _mask(pc.not_equal(variants.rsid, "."))
        has_site = variants.position.to_numpy() > 0
        alt, ref = (_numbered(allele, self._alleles) for allele in _alleles(variants))
        return _Coded(
            id_and_site=np.where(has_id | has_site, self._ids_and_sites.first(_paired(ids, sites)), -1),
            id=np.where(has_id, ids, -1),
            site=np.where(has_site, sites, -1),
            alt=alt,
            ref=ref,
        )

    def _keys(self, coded: _Coded, name: str) -> np.ndarray:
        return _paired(getattr(coded, name), self._allele_pairs.first(_paired(coded.alt, coded.ref)))


def _paired(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """One integer for two of 31 bits, which is negative if either is."""
    return high << 32 | low


def _numbered(values: pa.Array, known: pa.Array) -> np.ndarray:
    return pc.index_in(values, known).fill_null(-1).to_numpy().astype(np.int64)


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def _alleles(variants: Variants) -> list[pa.Array]:
    return [pc.utf8_upper(variants.alt), pc.utf8_upper(variants.ref)]


def _is_indel(variants: Variants) -> np.ndarray:
    """Some files write the shorter allele as a dash."""
    alt, ref = (pc.binary_length(pc.utf8_trim(allele, "-")) for allele in (variants.alt, variants.ref))
    return _mask(pc.not_equal(alt, ref))


def _sites(variants: Variants) -> pa.Array:
    names, chromosome = variants.chromosomes
    parts = pa.array(names, pa.large_string()).take(chromosome), variants.position.cast(pa.large_string())
    return pc.binary_join_element_wise(*parts, pa.scalar(" ", pa.large_string()))
