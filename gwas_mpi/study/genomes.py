"""The variants of a penalised analysis, for one set of samples: chosen, put in order, and loaded."""

import logging
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gwas_mpi.backend.layout import MISSING, alt_mean, dosage_variance
from gwas_mpi.core.records import Count, samples_left, variants_left
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.tables.groups import read_groups
from gwas_mpi.options.penalised import Candidates
from gwas_mpi.penalised.genome import Genome, GroupedPlan, in_runs
from gwas_mpi.penalised.penalty import Penalty
from gwas_mpi.penalised.problem import MAX_GROUP, TraitError
from gwas_mpi.study.dataset import Dataset
from gwas_mpi.study.loading import GenotypeLoader

log = logging.getLogger(__name__)
_WORKING_BYTES = 2**29
_BYTES_A_SAMPLE = 2**13
"""The device memory that is kept free of genotypes, for the solver: a fixed part, and a part for each sample."""
_MAF_TOLERANCE = 1e-12
"""So that rounding does not drop a variant whose frequency is exactly --min-maf."""


@dataclass(frozen=True)
class Loaded:
    genome: Genome
    index: np.ndarray
    """Each variant's place in the files."""


class GenomeSource:
    def __init__(self, dataset: Dataset, options: Candidates) -> None:
        self._session = dataset.session
        self._files = files = dataset.files
        self._options = options
        kept = dataset.choose_variants()
        if files.has_dosages:
            log.info("Each dosage is taken at its nearest hard call")
        self._candidates = np.flatnonzero(kept).astype(np.int32)
        self._group: np.ndarray | None = None
        if options.groups:
            group, self._names = read_groups(options.groups, files.variants)
            self._group = group if options.mix < 1 else None
        pa.default_memory_pool().release_unused()  # reading a million variants' names leaves over 100 MB there

    def load(self, keep: np.ndarray, heading: str) -> Loaded:
        """For the samples that `keep` marks. Variants lie by chromosome, or by group, and else in the files' order."""
        session = self._session
        subset = SampleSubset(keep)
        working = _WORKING_BYTES + 3 * session.backend.workspace_bytes + _BYTES_A_SAMPLE * subset.n_samples
        loader = GenotypeLoader(session, self._files, subset, working)
        with session.progress.stage("Checking variants"):
            counts = loader.count(self._candidates, self._is_usable if self._group is None else None)
        varies = in_runs(dosage_variance, counts) > 0
        usable = in_runs(self._is_usable, counts)
        if not usable.any():
            raise TraitError("no variant that varies in its samples is left, after --min-maf and --min-mac")
        chosen = np.flatnonzero(usable)
        order, penalty = self._arrange(self._candidates[chosen])
        session.count(
            samples_left("samples", subset.n_samples, "without the trait"),
            variants_left("variants that vary", varies.sum(), "constant in these samples"),
            variants_left("common enough", len(order), "too rare, or constant"),
            Count("of those in groups", int(penalty.sizes[penalty.sizes > 1].sum())),
            group=heading,
        )
        index = self._candidates[chosen[order]]
        counts = counts[chosen[order]]
        plan = GroupedPlan(counts, np.zeros(len(index), np.int8), penalty)
        del chosen, order
        with session.progress.stage("Reading genotypes"):
            genotypes = loader.load(index, plan)
        return Loaded(Genome(genotypes, penalty), index)

    def _is_usable(self, counts: np.ndarray) -> np.ndarray:
        n_alleles = 2 * (counts.sum(axis=1) - counts[:, MISSING])
        mac = np.rint(n_alleles / 2 * (1 - np.abs(1 - alt_mean(counts))))
        common = (mac >= self._options.min_mac) & (mac >= self._options.min_maf * n_alleles * (1 - _MAF_TOLERANCE))
        return common & (dosage_variance(counts) > 0)

    def _arrange(self, index: np.ndarray) -> tuple[np.ndarray, Penalty]:
        """The order in which to hold the variants `index`, and their penalty in that order."""
        options = self._options
        if self._group is None:
            order = np.argsort(self._files.variants.chromosomes[1][index], kind="stable")
            return order, Penalty(np.arange(len(index) + 1, dtype=np.int32))
        group = self._group[index]
        distinct, first, place, sizes = np.unique(group, return_index=True, return_inverse=True, return_counts=True)
        sizes[distinct < 0] = 0  # the variants in no group
        if sizes.max() > MAX_GROUP:
            raise GwasError(
                f"--groups: {self._names[distinct[sizes.argmax()]]} in {options.groups} has {sizes.max():,} variants, "
                f"but the limit is {MAX_GROUP:,}; split it"
            )
        first_of_group = np.where(group < 0, np.arange(len(index)), first[place])
        order = np.argsort(first_of_group, kind="stable")
        edges = np.flatnonzero(np.diff(first_of_group[order], prepend=-1, append=-1)).astype(np.int32)
        return order, Penalty(edges, options.mix, size_exponent=0.5 if options.group_weight == "sqrt" else 0.0)
