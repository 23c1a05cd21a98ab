"""Simulated genotypes with LD, populations and relatives.

Each haplotype carries a point on a circle, and a variant is an arc: haplotypes whose point lies in the arc carry the
ALT allele. Variants with overlapping arcs are in LD, which decays as haplotypes redraw their points, mostly at
hotspots. Populations differ in the length of each arc (Balding-Nichols). A relative uses its partner's point where
the two are identical by descent. All draws are hashes of (variant, haplotype), so samples are independent work.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numba
import numpy as np

from gwas_mpi.backend.layout import HET, HOM_ALT, HOM_REF, MISSING
from gwas_mpi.jit import kernel, parallel_kernel
from gwas_mpi.options.simulation import DESIGNS, CohortDesign
from gwas_mpi.streams import hashed, stream

_TILE = 1024
_STEP = 4
"""Variants between chances to recombine."""
_CHROMOSOME_BASES = 130_000_000
_SWITCHES = 6.0
"""Expected redraws of identity by descent, per haplotype pair and chromosome."""


@dataclass(frozen=True)
class Pedigree:
    population: np.ndarray  # int32 [n_samples]
    family: np.ndarray  # [n_samples]: the first of a pair of relatives, or the sample itself
    degree: np.ndarray  # [n_samples]: 1 for full siblings, 2 for half siblings, 0 for the rest


def draw_pedigree(design: CohortDesign, seed: int) -> Pedigree:
    n, rng = design.samples, stream(seed, "pedigree")
    order, n_full = rng.permutation(n), int(design.siblings * n / 2)
    n_pairs = n_full + int(design.half_siblings * n / 2)
    family, degree = np.arange(n), np.zeros(n, np.int64)
    family[order[1 : 2 * n_pairs : 2]] = order[0 : 2 * n_pairs : 2]
    degree[order[: 2 * n_pairs]] = np.where(np.arange(2 * n_pairs) < 2 * n_full, 1, 2)
    return Pedigree(rng.integers(design.populations, size=n, dtype=np.int32)[family], family, degree)


def positions(design: CohortDesign, chromosome: int) -> np.ndarray:
    """Base-pair positions on `chromosome`, counted from 0."""
    low, high = ((chromosome + i) * design.variants // design.chromosomes for i in (0, 1))
    return (np.arange(high - low) + 1) * max(1, _CHROMOSOME_BASES // (high - low))


def genotype_rows(design: CohortDesign, pedigree: Pedigree, seed: int, chromosome: int) -> Iterator[np.ndarray]:
    """One chromosome as consecutive runs of .bed rows."""
    n_variants, n_samples = len(positions(design, chromosome)), design.samples
    rng = stream(seed, "variants", chromosome)
    arcs, redraw = _draw_arcs(design, n_variants, rng)
    switch = np.full(n_variants, min(1.0, _SWITCHES * _STEP / n_variants))
    redraw[0] = switch[0] = 1
    chances = np.stack([redraw, switch, np.full(n_variants, design.missing_rate)], axis=1)
    chances = np.rint(chances * 2**16).astype(np.uint32)
    keys = rng.integers(2**32, size=(n_variants, 3), dtype=np.uint32)

    n_wide = -(-n_samples // _TILE) * _TILE
    population, partners = np.zeros(n_wide, np.uint32), np.arange(2 * n_wide, dtype=np.uint32).reshape(2, -1)
    population[:n_samples] = pedigree.population
    partners[0, :n_samples] = pedigree.family
    partners[1, :n_samples] = n_wide + np.where(pedigree.degree == 1, pedigree.family, np.arange(n_samples))
    state = np.zeros((2, 4, n_wide), np.uint32)
    n_rows = _STEP * max(1, 2**24 // n_wide)
    for start in range(0, n_variants, n_rows):
        run = slice(start, start + n_rows)
        out = np.empty((len(keys[run]), n_wide // 4), np.uint8)
        _generate(arcs[run], chances[run], keys[run], population, partners, state, out)
        rows = np.ascontiguousarray(out[:, : -(-n_samples // 4)])
        rows[:, -1] &= 255 >> 2 * (-n_samples % 4)
        yield rows


def _draw_arcs(design: CohortDesign, n_variants: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """uint32 [n_variants, 1 + n_populations], each arc's start and lengths; and the chance of a redraw before each."""
    power = 1 - DESIGNS[design.design].spectrum
    low, high = sorted((design.least_maf**power, 0.5**power))
    frequency = rng.uniform(low, high, n_variants) ** (1 / power)
    start = rng.random(n_variants)
    drift = rng.random((n_variants, design.populations))
    for j, back in enumerate(np.where(rng.random(n_variants) < 0.5, rng.geometric(0.3, n_variants), 0).tolist()):
        if 0 < back <= j:  # on the same branch of the genealogy as a neighbour
            frequency[j] = min(0.5, max(design.least_maf, frequency[j - back] * (1 + 0.15 * rng.standard_normal())))
            start[j], drift[j] = start[j - back], drift[j - back]
    lengths = np.repeat(frequency[:, None], design.populations, axis=1)
    if design.fst > 0 and design.populations > 1:
        from scipy.special import betaincinv

        size = (1 - design.fst) / design.fst
        lengths = betaincinv(lengths * size, (1 - lengths) * size, drift)
    arcs = np.minimum(np.column_stack([start, lengths]) * 2.0**32, 2.0**32 - 1).astype(np.uint32)
    return arcs, np.where(rng.random(n_variants) < 0.1, 0.8, 0.03)


@kernel
def _redraw(points: np.ndarray, owners: np.ndarray, key: np.uint32, chance: np.uint32) -> None:
    for i in range(_TILE):
        draw = hashed(key, owners[i])
        points[i] = hashed(key, draw) if np.uint32(draw >> np.uint32(16)) < chance else points[i]


@kernel
def _generate_tile(variants: tuple, samples: tuple, out: np.ndarray, low: int) -> None:
    arcs, chances, keys = variants
    population, partners, state = samples
    selves, codes = np.empty((2, _TILE), np.uint32), np.empty(_TILE, np.uint8)
    for h in range(2):
        for i in range(_TILE):
            selves[h, i] = h * len(population) + low + i
    population, words = population[low:], codes.view(np.uint32)
    lengths = np.empty(_TILE, np.uint32)
    for j in range(len(arcs)):
        for h in range(2 if j % _STEP == 0 else 0):
            own, partners_own, shares = state[h, 0, low:], state[h, 1, low:], state[h, 2, low:]
            _redraw(own, selves[h], keys[j, 0], chances[j, 0])
            _redraw(partners_own, partners[h, low:], keys[j, 0], chances[j, 0])
            _redraw(shares, selves[h], keys[j, 1], chances[j, 1])
            carried = state[h, 3, low:]
            for i in range(_TILE):
                mine, theirs = own[i], partners_own[i]
                carried[i] = theirs if shares[i] & 1 else mine
        for p in range(arcs.shape[1] - 1):
            length = arcs[j, 1 + p]
            for i in range(_TILE):
                lengths[i] = length if population[i] == p else lengths[i]
        first, second, start = state[0, 3, low:], state[1, 3, low:], arcs[j, 0]
        key, missing, counters = keys[j, 2], chances[j, 2], selves[0]
        for i in range(_TILE):
            a, b = np.uint32(first[i] - start) < lengths[i], np.uint32(second[i] - start) < lengths[i]
            code = HOM_ALT if a & b else HET if a | b else HOM_REF
            codes[i] = MISSING if np.uint32(hashed(key, counters[i]) >> np.uint32(16)) < missing else code
        row = out[j, low // 4 :]
        for i in range(_TILE // 4):
            row[i] = np.uint32(words[i] * np.uint32(0x01041040)) >> np.uint32(24)  # gathers the four 2-bit fields


@parallel_kernel
def _generate(
    arcs: np.ndarray,
    chances: np.ndarray,
    keys: np.ndarray,
    population: np.ndarray,
    partners: np.ndarray,
    state: np.ndarray,
    out: np.ndarray,
) -> None:
    """state[haplotype] holds its own point, its partner's, whether it shares that one, and the point it carries."""
    for tile in numba.prange(len(population) // _TILE):
        _generate_tile((arcs, chances, keys), (population, partners, state), out, np.int64(tile) * _TILE)
