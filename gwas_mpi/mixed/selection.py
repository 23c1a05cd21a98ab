"""Which traits are fitted together, and which variants enter their model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.layout import MISSING, alt_mean, dosage_variance
from gwas_mpi.backend.operator import VariantPlan
from gwas_mpi.core.records import Count, variants_left
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError, few
from gwas_mpi.options.gwas import Fitting

MIN_COVERAGE = 0.6
"""The least share of its group's samples that a trait has. Traits share their group's Gram matrices, and above one
half the rescaled matrix is at least half the trait's own in every direction, so that no update overshoots by 2x."""
MAX_SEGMENTS = 40
"""A segment is what one LOCO fit leaves out. Each costs a model a trait, so further chromosomes share segments."""
_NOT_MODELLED = ("0", "Y", "XY", "MT", "PAR1", "PAR2")
_NOT_AUTOSOMES = {*_NOT_MODELLED, "X"}
_HLA_START, _HLA_END = 28_400_000, 33_500_000
"""On chromosome 6. The region's LD reaches beyond the blocks in which LD is measured."""


class NoModelError(GwasError):
    """These samples leave too few variants for a model. Every rank raises it at the same point."""


def group_traits(traits: Sequence[Trait]) -> list[tuple[np.ndarray, list[Trait]]]:
    """Groups of traits that cover much the same samples, each with the mask of all its samples."""
    groups: list[tuple[np.ndarray, list[Trait]]] = []
    for trait in sorted(traits, key=lambda trait: -trait.observed.sum()):
        observed = trait.observed
        for samples, members in groups:
            if observed.sum() >= MIN_COVERAGE * (samples | observed).sum():
                samples |= observed
                members.append(trait)
                break
        else:
            groups.append((observed, [trait]))
    return groups


def modelled_variants(names: Sequence[str], chromosome: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Those of the variants `kept` on chromosomes that may enter a model. Stops if LOCO would leave nothing to fit."""
    allowed = np.array([name not in _NOT_MODELLED for name in names])
    allowed &= np.bincount(chromosome[kept], minlength=len(names)) > 0
    _need_two_chromosomes([name for name, use in zip(names, allowed, strict=True) if use], "the genotypes have")
    return np.flatnonzero(allowed[chromosome] & kept)


def _need_two_chromosomes(names: Sequence[str], subject: str) -> None:
    if len(names) < 2:
        raise NoModelError(
            f"{subject} variants for the model on {len(names)} chromosome(s) ({few(names) or 'none'}), but each "
            "chromosome is tested against a fit of the others; give --geno at least two"
        )


@dataclass(frozen=True)
class Selection:
    plan: VariantPlan
    index: np.ndarray
    """Each planned variant's place among the candidates."""
    segment_of: dict[str, int]
    """By chromosome."""
    counts: list[Count]


def passes_qc(counts: np.ndarray, options: Fitting) -> np.ndarray:
    """From code `counts` [n, 4]."""
    frequency = alt_mean(counts) / 2
    common = (np.minimum(frequency, 1 - frequency) >= options.model_maf) & (dosage_variance(counts) > 0)
    return _called_often(counts, options) & common


def _called_often(counts: np.ndarray, options: Fitting) -> np.ndarray:
    return counts[:, MISSING] <= (1 - options.model_call_rate) * counts.sum(1) + 1e-9


def select_variants(counts: np.ndarray, names: Sequence[str], chromosome: np.ndarray, options: Fitting) -> Selection:
    """QC and thinning, from each candidate's code `counts` [n, 4] and its `chromosome`, a place in `names`."""
    index = np.flatnonzero(passes_qc(counts, options))
    left = [
        variants_left("variants on modelled chromosomes", len(counts), "on chromosome 0, Y, XY, PAR or MT"),
        variants_left("called often enough", _called_often(counts, options).sum(), "under --model-call-rate"),
        variants_left("common enough", len(index), "too rare, or constant"),
    ]
    index = index[np.argsort(chromosome[index], kind="stable")]
    if len(index) > options.model_variants:
        index = index[np.arange(options.model_variants) * len(index) // options.model_variants]
    left.append(variants_left("in the model", len(index), "thinned to --model-variants"))
    present, place, sizes = np.unique(chromosome[index], return_inverse=True, return_counts=True)
    _need_two_chromosomes([names[i] for i in present], "after --model-maf and --model-call-rate there are")
    segment = np.arange(len(present))
    if len(present) > MAX_SEGMENTS:  # an assembly in scaffolds: neighbours are left out together
        middles = np.cumsum(sizes) - sizes // 2 - 1
        segment = np.unique(middles * MAX_SEGMENTS // len(index), return_inverse=True)[1]
    segment_of = {names[i]: int(s) for i, s in zip(present, segment, strict=True)}
    return Selection(VariantPlan(counts[index], segment[place]), index, segment_of, left)


def in_hla(names: Sequence[str], chromosome: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Which variants lie in the HLA region, if the genome has the 22 autosomes of a human one."""
    if set(names) - _NOT_AUTOSOMES != {str(i + 1) for i in range(22)}:
        return np.zeros(len(position), bool)
    return (chromosome == list(names).index("6")) & (position >= _HLA_START) & (position <= _HLA_END)
