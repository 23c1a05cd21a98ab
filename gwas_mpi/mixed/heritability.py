"""Randomised Haseman-Elston regression for many traits, in bins of allele frequency and LD.

With K_k the relationship matrix of bin k and z a random probe, the cross-moments tr((K_k - I)(K_l - I)) are means of
((K_k - I) z) . ((K_l - I) z). They are shared by all traits, and rescaled to each trait's sample size. The other side
of the normal equations is each bin's mean chi-square, less 1.
"""

import copy
from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.layout import MISSING, UNIT, Array
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.checkpoints import Arrays
from gwas_mpi.core.covariates import project_out
from gwas_mpi.core.designs import Designs
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.jit import kernel
from gwas_mpi.parallel.threads import map_on_host
from gwas_mpi.progress import Progress
from gwas_mpi.streams import stream
from gwas_mpi.structure.ld import ld_degrees_of_freedom, local_ld

N_PROBES = 50
"""The noise of the cross-moments falls with the square root of this, and their cost grows in proportion."""
_COMMON = 0.05
"""The MAF that parts the two classes of frequency. The bins' names quote it."""
_LEAST_PER_BIN = 100
"""Variants. A smaller bin's mean chi-square would be mostly noise."""
_LEAST_PAIRS = 50
"""Of relatives, to estimate their shared environment from."""
_PAIRS_ERROR = 0.15
"""By up to this share, the noise in true pairs' relationships overstates their squares."""
_JACKKNIFE_BLOCKS = 100
_LEAST_PER_BLOCK = 20
"""Variants. Where there are too few for `_JACKKNIFE_BLOCKS` such blocks, there are fewer blocks."""


@dataclass(frozen=True)
class Heritability:
    total: float
    standard_error: float
    bins: list[str]
    by_bin: np.ndarray
    by_bin_standard_error: np.ndarray
    apparent: float
    """The total if relatives' shared environment is taken for genetic, as a predictor will take it."""


@dataclass(frozen=True)
class Moments:
    """What the normal equations need of the genotypes. Arrays over variants are global."""

    bins: list[str]
    bin_of: np.ndarray  # [n_variants], -1 where left out
    tagging: np.ndarray  # [n_variants, n_components]: expected chi-square above 1, per sample and unit of variance
    family: np.ndarray | None
    """The same for the relatives' shared environment, which is one more component if there are enough pairs."""
    kinship: Kinship
    everyone: Designs
    """The design that the moments are of."""
    n_independent: float
    """About how many variants in no LD would say as much."""
    relatedness: float
    """A sample's summed squared relationships that neither the covariates nor `kinship` account for, or that
    `kinship` has in excess; less two standard errors."""

    def as_arrays(self) -> Arrays:
        shared = ("kinship", "everyone")
        return {name: value for name, value in vars(self).items() if name not in shared and value is not None}

    @staticmethod
    def from_arrays(saved: Arrays, kinship: Kinship, everyone: Designs) -> "Moments":
        return Moments(
            bins=list(map(str, saved["bins"])),
            bin_of=saved["bin_of"],
            tagging=saved["tagging"],
            family=saved.get("family"),
            kinship=kinship,
            everyone=everyone,
            n_independent=float(saved["n_independent"]),
            relatedness=float(saved["relatedness"]),
        )


def genotype_moments(
    genotypes: GenotypeOperator,
    everyone: Designs,
    correlations: Array,
    kinship: Kinship,
    excluded: np.ndarray,
    seed: int,
    progress: Progress,
) -> Moments:
    """One pass over the genotypes. `excluded` marks global variants to leave out."""
    plan = genotypes.plan
    backend, xp = genotypes.backend, genotypes.backend.xp
    basis = everyone.basis(0).astype(np.float32)
    dof = everyone.degrees_of_freedom(0)
    usable = (genotypes.ranks.concatenate(everyone.norm[0]) > 0) & ~excluded
    ld_dof = ld_degrees_of_freedom(everyone)
    ld_score = local_ld(genotypes, correlations, usable[:, None], ld_dof)[:, 0]
    bins, bin_of = _assign_bins(np.minimum(plan.mean, 2 - plan.mean) / 2, ld_score, usable)
    n_independent = float((1 / np.maximum(ld_score[usable], 1)).sum())
    members = bin_of[:, None] == np.arange(len(bins))
    sizes = members.sum(0)

    probes = stream(seed, "probes").integers(2, size=(N_PROBES, genotypes.n_samples), dtype=np.int8)
    probes = project_out(2 * backend.to_device(probes).astype(np.float32) - 1, basis)
    has_family = len(kinship.values) >= _LEAST_PAIRS
    n_components = len(bins) + 1 if has_family else len(bins)
    weights = dof * everyone.inverse_square_norm(0)
    images = xp.zeros((len(bins), *probes.shape), np.float32)  # K_k z, times the bin's size
    first_half = xp.zeros_like(probes)  # the same for alternate chromosomes, over all bins
    in_half = plan.segment % 2 == 0
    for k in range(len(bins)):
        first, second = (genotypes.local(np.flatnonzero(members[:, k] & half)) for half in (in_half, ~in_half))
        images[k] = genotypes.kinship_product(probes, first, weights, n_slices=1)
        first_half += images[k]
        images[k] += genotypes.kinship_product(probes, second, weights, n_slices=1)
        progress.update(k + 1, len(bins))
    n_first = int((usable & in_half).sum())
    across_halves = xp.zeros(N_PROBES)
    counts = backend.to_device(np.array([*sizes, n_first, sizes.sum() - n_first], np.float32)[:, None])
    if has_family:
        between = map_on_host(lambda row: kinship.between(row).astype(np.float32), list(backend.to_host(probes)))

    def moments_of(p: int) -> Array:
        """The cross-moments of the components from one probe. Also fills its entry of `across_halves`."""
        own = images[:, p]
        rows = project_out(xp.concatenate([own, xp.stack([first_half[p], own.sum(axis=0) - first_half[p]])]), basis)
        rows /= xp.maximum(counts, 1)
        rows -= probes[p] * (counts > 0)
        across_halves[p] = rows[-2] @ rows[-1]
        if has_family:
            rows[-2] = backend.to_device(between[p])
        return rows[:n_components] @ rows[:n_components].T

    cross = backend.to_host(xp.stack(backend.map(moments_of, range(N_PROBES)))).mean(axis=0, dtype=float) / dof**2
    across_halves = backend.to_host(across_halves)

    # Alternate chromosomes have independent sampling noise, so their product keeps only true relationships.
    # The probes' own noise grows with the samples over the variants, and must not pass for relatedness.
    error = across_halves.std() / np.sqrt(N_PROBES)
    least, most = _known_products(genotypes, kinship, np.stack([usable & in_half, usable & ~in_half]))
    # Pairs that the two halves do not confirm are chance sharing, as within a few large families.
    unconfirmed = min(least - across_halves.mean() - 2 * error, 2 * kinship.values @ kinship.values)
    relatedness = float(max(across_halves.mean() - 2 * error - most, unconfirmed, 0)) / dof

    # The jackknife needs each variant's part of the cross-moments: its LD within its block, plus an even share.
    tagging = np.zeros((len(plan), n_components))
    tagging[:, : len(bins)] = local_ld(genotypes, correlations, members, ld_dof) / sizes
    for k in range(len(bins)):
        tagging[members[:, k]] += cross[k] - tagging[members[:, k]].mean(axis=0)
    family = cross[-1] if has_family else None
    return Moments(bins, bin_of, tagging, family, kinship, everyone, n_independent, relatedness)


def _known_products(genotypes: GenotypeOperator, kinship: Kinship, halves: np.ndarray) -> tuple[float, float]:
    """The least and the most that `kinship` adds to the product of the halves' relationship matrices less I.

    `halves` mark global variants. Unlike `kinship`, those matrices shrink with a sample's missing calls.
    """
    backend = genotypes.backend
    called = np.ones((2, genotypes.n_samples))
    if genotypes.plan.counts[:, MISSING].any():
        marks = copy.copy(genotypes)  # the same codes, read as the indicator of a missing call
        marks.tables = backend.to_device(np.tile(UNIT * (np.arange(4) == MISSING), (marks.n_variants, 1)), np.uint8)
        marks.centre = 0 * genotypes.centre
        n_missing = backend.to_host(marks.combine(backend.to_device(halves[:, genotypes.shard], np.float32), 1))
        called -= n_missing / np.maximum(halves.sum(axis=1, keepdims=True), 1)
    usual = called.mean(axis=1, keepdims=True)
    selves = kinship.diagonal * called / usual - 1
    # Two relatives lack different markers, or the same ones.
    ends = called[:, kinship.pairs]
    apart, alike = (kinship.values * shared / usual for shared in (ends.prod(axis=2), ends.min(axis=2)))
    diagonal = float(selves[0] @ selves[1])
    return diagonal + 2 * (1 - _PAIRS_ERROR) * float(apart[0] @ apart[1]), diagonal + 2 * float(alike[0] @ alike[1])


def _assign_bins(maf: np.ndarray, ld_score: np.ndarray, usable: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Two classes of frequency times four of LD score, or fewer where bins would be tiny."""
    classes = {"MAF <= 5%": usable & (maf <= _COMMON), "MAF > 5%": usable & (maf > _COMMON)}
    if min(mask.sum() for mask in classes.values()) < _LEAST_PER_BIN:
        classes = {"any MAF": usable}
    bins: list[str] = []
    bin_of = np.full(len(maf), -1)
    for name, mask in classes.items():
        index = np.flatnonzero(mask)
        parts = np.array_split(index[np.argsort(ld_score[index], kind="stable")], 4)
        for quartile, part in enumerate(parts if len(index) >= 4 * _LEAST_PER_BIN else [index]):
            bin_of[part] = len(bins)
            bins.append(f"{name}, LD quartile {quartile + 1}" if len(part) < len(index) else name)
    return bins, bin_of


def estimate_heritability(moments: Moments, chi2: np.ndarray, outcome: np.ndarray, dof: int) -> Heritability:
    """From a trait's plain `chi2` at every global variant (NaN where it has none), and its adjusted `outcome`.

    `outcome` has variance 1 and is 0 where missing. Standard errors are a jackknife over stretches of the genome.
    """
    n_bins, n_components = len(moments.bins), moments.tagging.shape[1]
    used = np.flatnonzero((moments.bin_of >= 0) & ~np.isnan(chi2))
    n_blocks = int(np.clip(len(used) // _LEAST_PER_BLOCK, 2, _JACKKNIFE_BLOCKS))
    block = np.arange(len(used)) * n_blocks // max(1, len(used))
    cell = block * n_bins + moments.bin_of[used]
    sums = np.zeros((n_blocks * n_bins, n_components + 2))
    _sum_by_cell(moments.tagging, chi2.astype(float), used, cell, sums)
    sums[:, :n_components] *= dof
    sums = sums.reshape(n_blocks, n_bins, -1)
    sums = np.concatenate([sums.sum(0, keepdims=True), sums.sum(0) - sums])  # all, then each leave-one-out
    equations = sums[..., :-1] / np.maximum(sums[..., -1:], 1)
    apparent = float((np.linalg.pinv(equations[0, :, :n_bins]) @ equations[0, :, -1]).sum())
    if moments.family is not None:
        row = np.append(dof * moments.family, outcome @ moments.kinship.between(outcome) / dof)
        equations = np.concatenate([equations, np.broadcast_to(row, (len(sums), 1, n_components + 1))], axis=1)
    shares = (np.linalg.pinv(equations[..., :-1]) @ equations[..., -1:])[:, :n_bins, 0]
    shares = np.column_stack([shares, shares.sum(axis=1)])
    errors = shares[1:].std(axis=0) * np.sqrt(n_blocks - 1)
    return Heritability(float(shares[0, -1]), float(errors[-1]), moments.bins, shares[0, :-1], errors[:-1], apparent)


@kernel
def _sum_by_cell(tagging: np.ndarray, chi2: np.ndarray, used: np.ndarray, cell: np.ndarray, sums: np.ndarray) -> None:
    """Adds each `used` variant's tagging, its chi-square less 1, and 1, to its cell's row."""
    for i in range(len(used)):
        row = sums[cell[i]]
        for k in range(tagging.shape[1]):
            row[k] += tagging[used[i], k]
        row[-2] += chi2[used[i]] - 1
        row[-1] += 1
