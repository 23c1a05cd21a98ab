"""Decodes the probabilities of one BGEN variant to `Dosages`. Every length is checked before it is trusted.

A sample's dosage is scaled to two copies whatever its ploidy, so that a male on X is 0 or 2, as in PLINK's formats.
"""

import numpy as np

from gwas_mpi.backend.layout import LEVEL
from gwas_mpi.jit import kernel

DAMAGED, COMPLETE, SOME_MISSING = -1, 0, 1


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
        for _ in range(3):
            at += 2 + _number(data, at, 2)
        found[j, 0], found[j, 1] = _number(data, at, 4), 2 if layout == 1 else _number(data, at + 4, 2)
        at += 4 if layout == 1 else 6
        for _ in range(found[j, 1]):
            at += 4 + _number(data, at, 4)
        found[j, 2] = at
    return found


@kernel
def _diploid(pairs: np.ndarray, n_bits: int, phased: bool, allele: int, levels: np.ndarray, hets: np.ndarray) -> None:
    """Two alleles. Each of the unsigned `pairs` holds a sample's two numbers, of `n_bits` each."""
    top, whole, half = np.int32(2**n_bits - 1), np.float32(LEVEL), np.float32(0.5)
    unit, shift = whole / np.float32(top), np.uint32(n_bits & 31)
    for i in range(len(pairs)):
        first, second = np.float32(np.int32(pairs[i] & top)) * unit, np.float32(np.int32(pairs[i] >> shift)) * unit
        total = first + second if phased else first + first + second
        het = total - first * second * np.float32(2 / LEVEL) if phased else second
        level = min(np.int32(total + half), np.int32(2 * LEVEL))
        levels[i], hets[i] = 2 * LEVEL - level if allele else level, np.int32(het + half)


@kernel
def _diploid_bytes(pairs: np.ndarray, allele: int, levels: np.ndarray, hets: np.ndarray) -> None:
    """The same for unphased bytes, as in UK Biobank, in 16-bit arithmetic."""
    for i in range(len(pairs)):
        het = np.int16((pairs[i] >> 8) * (LEVEL // 255))
        level = min(np.int16((pairs[i] & 255) * (2 * LEVEL // 255) + het), np.int16(2 * LEVEL))
        levels[i], hets[i] = 2 * LEVEL - level if allele else level, het


@kernel
def _any_ploidy(
    data: np.ndarray, ploidies: np.ndarray, about: tuple[int, int, int, int], levels: np.ndarray, hets: np.ndarray
) -> bool:
    """Any number of alleles and bits. False unless `data` is as long as they need."""
    n_alleles, n_bits, phased, allele = about
    top, at, end = 2**n_bits - 1, 0, 8 * len(data)
    genotype, unit, n_bytes = np.zeros(65, np.int64), 1 / top, (n_bits + 14) // 8
    for i in range(len(ploidies)):
        ploidy = ploidies[i] & 63
        n_sets, size = (ploidy, 1) if phased else (min(ploidy, 1), ploidy)
        mean, none, only = 0.0, 1.0, 1.0
        for _ in range(n_sets):
            # The genotypes of `size` copies come in colexicographic order, and the last has what the others leave.
            for k in range(size):
                genotype[k] = 0
            genotype[size], left, p_none, p_only, last = n_alleles, top, 0.0, 0.0, False
            while not last:
                last, value = genotype[0] == n_alleles - 1, left
                if not last:
                    if at + n_bits > end:
                        return False
                    value, at = min(_number(data, at >> 3, n_bytes) >> (at & 7) & top, left), at + n_bits
                count, p, left = 0, value * unit, left - value
                for k in range(size):
                    count += genotype[k] == allele
                mean, p_none, p_only = mean + p * count, p_none + p * (count == 0), p_only + p * (count == size)
                k = 0
                while genotype[k] == genotype[k + 1]:
                    genotype[k], k = 0, k + 1
                genotype[k] += 1
            none, only = none * p_none, only * p_only
        levels[i] = int(2 * LEVEL * mean / max(ploidy, 1) + 0.5)
        hets[i] = int(LEVEL * max(1 - none - only, 0.0) + 0.5)
    return end - at < 8


@kernel
def _haploid_or_diploid_bytes(
    data: np.ndarray, ploidies: np.ndarray, allele: int, levels: np.ndarray, hets: np.ndarray
) -> None:
    """Unphased bytes of two alleles, as on chromosome X."""
    at, last = 0, len(data) - 1
    for i in range(len(ploidies)):
        diploid = ploidies[i] >> 1 & 1
        het = data[min(at + 1, last)] * (LEVEL // 255) * diploid
        level = min(data[at] * (2 * LEVEL // 255) + het, 2 * LEVEL)
        levels[i], hets[i], at = 2 * LEVEL - level if allele else level, het, at + 1 + diploid


@kernel
def decode(block: np.ndarray, n_samples: int, n_alleles: int, allele: int, levels: np.ndarray, hets: np.ndarray) -> int:
    """A decompressed block of layout 2."""
    if len(block) < 10 + n_samples or _number(block, 0, 4) != n_samples or _number(block, 4, 2) != n_alleles:
        return DAMAGED
    ploidies, data = block[8 : 8 + n_samples], block[10 + n_samples :]
    phased, n_bits = np.int64(block[8 + n_samples]), np.int64(block[9 + n_samples])
    if phased > 1 or not 1 <= n_bits <= 32 or allele >= n_alleles:
        return DAMAGED
    flags, least, most = np.uint8(0), np.uint8(63), np.uint8(0)
    for i in range(n_samples):
        ploidy = np.uint8(ploidies[i] & 63)
        flags, least, most = np.uint8(flags | ploidies[i]), min(least, ploidy), max(most, ploidy)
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
            n_bytes += ploidies[i] & 63
        if n_bytes != len(data):
            return DAMAGED
        _haploid_or_diploid_bytes(data, ploidies, allele, levels, hets)
    elif not _any_ploidy(data, ploidies, (n_alleles, n_bits, phased, allele), levels, hets):
        return DAMAGED
    if flags < 128 and least > 0:
        return COMPLETE
    for i in range(n_samples):
        missing = (ploidies[i] >= 128) | (ploidies[i] & 63 == 0)
        levels[i], hets[i] = -1 if missing else levels[i], 0 if missing else hets[i]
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
