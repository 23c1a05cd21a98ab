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
"""Samples in one thread's task, few enough that their state stays in the cache from one variant to the next."""
_STEP = 4
"""Variants between chances to recombine."""
_CHROMOSOME_BASES = 130_000_000
"""About the mean length of a human autosome."""
_SWITCHES = 6.0
"""Expected redraws of identity by descent, per haplotype pair and chromosome."""
_HOTSPOT_SHARE = 0.1
"""Of the places where a haplotype may redraw its point. Between hotspots lie the blocks of LD."""
_REDRAW_AT_HOTSPOT = 0.8
_REDRAW_ELSEWHERE = 0.03
"""The chances of a redraw. Higher ones make LD decay faster."""
_SAME_BRANCH = 0.5
"""The chance that a variant takes the arc of an earlier neighbour, which puts the two in strong LD."""
_RUN_GENOTYPES = 2**24
"""A run of rows has about _STEP times this many, which bounds its memory."""
_OWN, _PARTNERS, _SHARES, _CARRIED = range(4)
"""A haplotype's state: its own point, its partner's, whether it shares that one, and the point that it carries."""


@dataclass(frozen=True)
class Pedigree:
    population: np.ndarray  # int32 [n_samples]
    family: np.ndarray  # [n_samples]: the first of a pair of relatives, or the sample itself
    degree: np.ndarray  # [n_samples]: 1 for full siblings, 2 for half siblings, 0 for the rest


def draw_pedigree(design: CohortDesign, seed: int) -> Pedigree:
    n = design.samples
    rng = stream(seed, "pedigree")
    order = rng.permutation(n)
    n_full = int(design.siblings * n / 2)
    n_pairs = n_full + int(design.half_siblings * n / 2)
    firsts = order[0 : 2 * n_pairs : 2]
    seconds = order[1 : 2 * n_pairs : 2]
    family = np.arange(n)
    family[seconds] = firsts
    degree = np.zeros(n, np.int64)
    degree[firsts] = degree[seconds] = np.where(np.arange(n_pairs) < n_full, 1, 2)
    population = rng.integers(design.populations, size=n, dtype=np.int32)[family]
    return Pedigree(population, family, degree)


def positions(design: CohortDesign, chromosome: int) -> np.ndarray:
    """Base-pair positions on `chromosome`, counted from 0."""
    low, high = ((chromosome + i) * design.variants // design.chromosomes for i in (0, 1))
    spacing = max(1, _CHROMOSOME_BASES // (high - low))
    return (np.arange(high - low) + 1) * spacing


def genotype_rows(design: CohortDesign, pedigree: Pedigree, seed: int, chromosome: int) -> Iterator[np.ndarray]:
    """One chromosome as consecutive runs of .bed rows."""
    n_variants = len(positions(design, chromosome))
    n_samples = design.samples
    rng = stream(seed, "variants", chromosome)
    arcs, redraw = _draw_arcs(design, n_variants, rng)
    switch = np.full(n_variants, min(1.0, _SWITCHES * _STEP / n_variants))
    redraw[0] = switch[0] = 1
    chances = np.stack([redraw, switch, np.full(n_variants, design.missing_rate)], axis=1)
    chances = np.rint(chances * 2**16).astype(np.uint32)  # against the high 16 bits of a hash
    keys = rng.integers(2**32, size=(n_variants, 3), dtype=np.uint32)

    n_wide = -(-n_samples // _TILE) * _TILE
    population = np.zeros(n_wide, np.uint32)
    partners = np.arange(2 * n_wide, dtype=np.uint32).reshape(2, -1)
    population[:n_samples] = pedigree.population
    partners[0, :n_samples] = pedigree.family
    partners[1, :n_samples] = n_wide + np.where(pedigree.degree == 1, pedigree.family, np.arange(n_samples))
    state = np.zeros((2, 4, n_wide), np.uint32)
    n_rows = _STEP * max(1, _RUN_GENOTYPES // n_wide)
    for start in range(0, n_variants, n_rows):
        run = slice(start, start + n_rows)
        out = np.empty((len(keys[run]), n_wide // 4), np.uint8)
        _generate(arcs[run], chances[run], keys[run], population, partners, state, out)
        rows = np.ascontiguousarray(out[:, : -(-n_samples // 4)])
        n_unused = -n_samples % 4
        rows[:, -1] &= 255 >> (2 * n_unused)
        yield rows


def _draw_arcs(design: CohortDesign, n_variants: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """uint32 [n_variants, 1 + n_populations], each arc's start and lengths; and the chance of a redraw before each."""
    power = 1 - DESIGNS[design.design].spectrum
    low, high = sorted((design.least_maf**power, 0.5**power))
    frequency = rng.uniform(low, high, n_variants) ** (1 / power)
    start = rng.random(n_variants)
    drift = rng.random((n_variants, design.populations))
    on_same_branch = rng.random(n_variants) < _SAME_BRANCH
    steps_back = np.where(on_same_branch, rng.geometric(0.3, n_variants), 0)
    for j, back in enumerate(steps_back.tolist()):
        if 0 < back <= j:  # on the same branch of the genealogy as a neighbour
            similar = frequency[j - back] * (1 + 0.15 * rng.standard_normal())
            frequency[j] = min(0.5, max(design.least_maf, similar))
            start[j] = start[j - back]
            drift[j] = drift[j - back]
    lengths = np.repeat(frequency[:, None], design.populations, axis=1)
    if design.fst > 0 and design.populations > 1:
        from scipy.special import betaincinv

        size = (1 - design.fst) / design.fst
        lengths = betaincinv(lengths * size, (1 - lengths) * size, drift)
    arcs = np.minimum(np.column_stack([start, lengths]) * 2.0**32, 2.0**32 - 1).astype(np.uint32)
    is_hotspot = rng.random(n_variants) < _HOTSPOT_SHARE
    return arcs, np.where(is_hotspot, _REDRAW_AT_HOTSPOT, _REDRAW_ELSEWHERE)


@kernel
def _redraw(points: np.ndarray, owners: np.ndarray, key: np.uint32, chance: np.uint32) -> None:
    for i in range(_TILE):
        draw = hashed(key, owners[i])
        points[i] = hashed(key, draw) if np.uint32(draw >> np.uint32(16)) < chance else points[i]


@kernel
def _generate_tile(variants: tuple, samples: tuple, out: np.ndarray, low: int) -> None:
    arcs, chances, keys = variants
    population, partners, state = samples
    selves = np.empty((2, _TILE), np.uint32)
    codes = np.empty(_TILE, np.uint8)
    for h in range(2):
        for i in range(_TILE):
            selves[h, i] = h * len(population) + low + i
    population = population[low:]
    words = codes.view(np.uint32)
    lengths = np.empty(_TILE, np.uint32)
    for j in range(len(arcs)):
        if j % _STEP == 0:
            for h in range(2):
                own = state[h, _OWN, low:]
                partners_own = state[h, _PARTNERS, low:]
                shares = state[h, _SHARES, low:]
                _redraw(own, selves[h], keys[j, 0], chances[j, 0])
                _redraw(partners_own, partners[h, low:], keys[j, 0], chances[j, 0])
                _redraw(shares, selves[h], keys[j, 1], chances[j, 1])
                carried = state[h, _CARRIED, low:]
                for i in range(_TILE):
                    mine, theirs = own[i], partners_own[i]
                    carried[i] = theirs if shares[i] & 1 else mine
        for p in range(arcs.shape[1] - 1):
            length = arcs[j, 1 + p]
            for i in range(_TILE):
                lengths[i] = length if population[i] == p else lengths[i]
        first, second = state[0, _CARRIED, low:], state[1, _CARRIED, low:]
        start = arcs[j, 0]
        key = keys[j, 2]
        missing = chances[j, 2]
        counters = selves[0]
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
    """`chances` and `keys` have a column each for redrawing a point, for redrawing IBD, and for a missing call."""
    for tile in numba.prange(len(population) // _TILE):
        _generate_tile((arcs, chances, keys), (population, partners, state), out, np.int64(tile) * _TILE)
