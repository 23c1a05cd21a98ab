"""Decodes the probabilities of one BGEN variant to `Dosages`. Every length is checked before it is trusted.

A sample's dosage is scaled to two copies whatever its ploidy, so that a male on X is 0 or 2, as in PLINK's formats.
"""

import numpy as np

from gwas_mpi.backend.layout import LEVEL
from gwas_mpi.jit import kernel

DAMAGED, COMPLETE, SOME_MISSING = -1, 0, 1
"""What decoding says of a variant."""
_PLOIDY = 63
_IS_MISSING = 128
"""The bits of a sample's byte in layout 2."""


@kernel
def _number(data: np.ndarray, at: int, n_bytes: int) -> int:
    """Little-endian. Bytes past the end are 0."""
    value = 0
    for i in range(min(n_bytes, len(data) - at)):
        value |= int(data[at + i]) << 8 * i
    return value


@kernel
def locate(data: np.ndarray, edges: np.ndarray, layout: int) -> np.ndarray:
    """For the records data[edges[j]:edges[j + 1]], [n, 3]: the position, allele count, and end of the alleles."""
    found = np.empty((len(edges) - 1, 3), np.int64)
    for j in range(len(found)):
        at = edges[j] + (4 if layout == 1 else 0)
        for _ in range(3):  # the variant's ID, rsid and chromosome
            at += 2 + _number(data, at, 2)
        position = _number(data, at, 4)
        n_alleles = 2 if layout == 1 else _number(data, at + 4, 2)
        at += 4 if layout == 1 else 6
        for _ in range(n_alleles):
            at += 4 + _number(data, at, 4)
        found[j, 0] = position
        found[j, 1] = n_alleles
        found[j, 2] = at
    return found


@kernel
def _diploid(pairs: np.ndarray, n_bits: int, phased: bool, allele: int, levels: np.ndarray, hets: np.ndarray) -> None:
    """Two alleles. Each of the unsigned `pairs` holds a sample's two numbers, of `n_bits` each."""
    top = np.int32(2**n_bits - 1)
    whole = np.float32(LEVEL)
    half = np.float32(0.5)
    unit = whole / np.float32(top)
    shift = np.uint32(n_bits & 31)
    for i in range(len(pairs)):
        first, second = np.float32(np.int32(pairs[i] & top)) * unit, np.float32(np.int32(pairs[i] >> shift)) * unit
        total = first + second if phased else first + first + second
        het = total - first * second * np.float32(2 / LEVEL) if phased else second
        level = min(np.int32(total + half), np.int32(2 * LEVEL))
        levels[i] = 2 * LEVEL - level if allele else level
        hets[i] = np.int32(het + half)


@kernel
def _diploid_bytes(pairs: np.ndarray, allele: int, levels: np.ndarray, hets: np.ndarray) -> None:
    """The same for unphased bytes, as in UK Biobank, in 16-bit arithmetic."""
    for i in range(len(pairs)):
        het = np.int16((pairs[i] >> 8) * (LEVEL // 255))
        level = min(np.int16((pairs[i] & 255) * (2 * LEVEL // 255) + het), np.int16(2 * LEVEL))
        levels[i] = 2 * LEVEL - level if allele else level
        hets[i] = het


@kernel
def _any_ploidy(
    data: np.ndarray,
    ploidies: np.ndarray,
    n_alleles: int,
    n_bits: int,
    phased: int,
    allele: int,
    levels: np.ndarray,
    hets: np.ndarray,
) -> bool:
    """Any number of alleles and bits. False unless `data` is as long as they need."""
    top = 2**n_bits - 1
    at = 0
    end = 8 * len(data)
    genotype = np.zeros(_PLOIDY + 2, np.int64)
    unit = 1 / top
    n_bytes = (n_bits + 14) // 8  # a number may start at any bit of its first byte
    for i in range(len(ploidies)):
        ploidy = ploidies[i] & _PLOIDY
        n_sets, size = (ploidy, 1) if phased else (min(ploidy, 1), ploidy)
        mean = 0.0
        none = 1.0
        only = 1.0
        for _ in range(n_sets):
            # The genotypes of `size` copies come in colexicographic order, and the last has what the others leave.
            for k in range(size):
                genotype[k] = 0
            genotype[size] = n_alleles
            left = top
            p_none = 0.0
            p_only = 0.0
            last = False
            while not last:
                last = genotype[0] == n_alleles - 1
                value = left
                if not last:
                    if at + n_bits > end:
                        return False
                    stored = (_number(data, at >> 3, n_bytes) >> (at & 7)) & top
                    value = min(stored, left)
                    at += n_bits
                left -= value
                p = value * unit
                count = 0
                for k in range(size):
                    count += genotype[k] == allele
                mean += p * count
                p_none += p * (count == 0)
                p_only += p * (count == size)
                k = 0
                while genotype[k] == genotype[k + 1]:
                    genotype[k] = 0
                    k += 1
                genotype[k] += 1
            none *= p_none
            only *= p_only
        levels[i] = int(2 * LEVEL * mean / max(ploidy, 1) + 0.5)
        hets[i] = int(LEVEL * max(1 - none - only, 0.0) + 0.5)
    return end - at < 8


@kernel
def _haploid_or_diploid_bytes(
    data: np.ndarray, ploidies: np.ndarray, allele: int, levels: np.ndarray, hets: np.ndarray
) -> None:
    """Unphased bytes of two alleles, as on chromosome X."""
    at = 0
    last = len(data) - 1
    for i in range(len(ploidies)):
        diploid = ploidies[i] >> 1 & 1
        het = data[min(at + 1, last)] * (LEVEL // 255) * diploid
        level = min(data[at] * (2 * LEVEL // 255) + het, 2 * LEVEL)
        levels[i] = 2 * LEVEL - level if allele else level
        hets[i] = het
        at += 1 + diploid


@kernel
def decode(block: np.ndarray, n_samples: int, n_alleles: int, allele: int, levels: np.ndarray, hets: np.ndarray) -> int:
    """A decompressed block of layout 2."""
    if len(block) < 10 + n_samples or _number(block, 0, 4) != n_samples or _number(block, 4, 2) != n_alleles:
        return DAMAGED
    ploidies = block[8 : 8 + n_samples]
    data = block[10 + n_samples :]
    phased = np.int64(block[8 + n_samples])
    n_bits = np.int64(block[9 + n_samples])
    if phased > 1 or not 1 <= n_bits <= 32 or allele >= n_alleles:
        return DAMAGED
    flags = np.uint8(0)
    least, most = np.uint8(_PLOIDY), np.uint8(0)
    for i in range(n_samples):
        ploidy = np.uint8(ploidies[i] & _PLOIDY)
        flags = np.uint8(flags | ploidies[i])
        least, most = min(least, ploidy), max(most, ploidy)
    usual = n_alleles == 2 and least == most == 2 and 4 * len(data) == n_bits * n_samples
    if usual and n_bits == 8 and not phased:
        _diploid_bytes(data.view(np.uint16), allele, levels, hets)
    elif usual and n_bits == 8:
        _diploid(data.view(np.uint16), n_bits, True, allele, levels, hets)
    elif usual and n_bits == 16:
        _diploid(data.view(np.uint32), n_bits, phased == 1, allele, levels, hets)
    elif n_alleles == 2 and n_bits == 8 and not phased and least == 1 and most <= 2:
        n_bytes = 0
        for i in range(n_samples):
            n_bytes += ploidies[i] & _PLOIDY
        if n_bytes != len(data):
            return DAMAGED
        _haploid_or_diploid_bytes(data, ploidies, allele, levels, hets)
    elif not _any_ploidy(data, ploidies, n_alleles, n_bits, phased, allele, levels, hets):
        return DAMAGED
    if flags < _IS_MISSING and least > 0:
        return COMPLETE
    for i in range(n_samples):
        missing = (ploidies[i] >= _IS_MISSING) | (ploidies[i] & _PLOIDY == 0)
        level = -1 if missing else levels[i]
        het = 0 if missing else hets[i]
        levels[i] = level
        hets[i] = het
    return SOME_MISSING


def decode_triples(block: np.ndarray, n_samples: int, _: int, allele: int, levels: np.ndarray, hets: np.ndarray) -> int:
    """A decompressed block of layout 1: three numbers a sample, in proportion, and all 0 if it is missing."""
    if len(block) != 6 * n_samples:
        return DAMAGED
    triples = block.view(np.uint16).reshape(-1, 3).T.astype(np.float32)
    total = triples.sum(axis=0)
    unit = LEVEL / np.maximum(total, 1)
    levels[:n_samples] = np.where(total > 0, np.rint((2 * triples[2 * allele] + triples[1]) * unit), -1)
    hets[:n_samples] = np.rint(triples[1] * unit)
    return COMPLETE if total.all() else SOME_MISSING
