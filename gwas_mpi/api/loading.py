"""A study's traits, and its variants: held in memory as far as they fit, and streamed from disk beyond that."""

import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from gwas_mpi.backend.layout import BLOCK, Array, pack
from gwas_mpi.backend.operator import GenotypeOperator, VariantPlan
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.filters import filter_samples
from gwas_mpi.io.genotypes import GenotypeFiles
from gwas_mpi.io.memory import free_memory
from gwas_mpi.io.rows import ScratchRows
from gwas_mpi.io.study import Study, read_study
from gwas_mpi.io.subset import SampleSubset
from gwas_mpi.mixed.screening import unusable_traits
from gwas_mpi.options.common import Filters, Tables
from gwas_mpi.session import Session

log = logging.getLogger(__name__)


def read_usable_study(
    session: Session, files: GenotypeFiles, tables: Tables, filters: Filters
) -> tuple[Study, dict[str, str]]:
    """The traits that can be analysed on the samples that `filters` leave, and why each of the others cannot."""
    samples, sample_counts = filter_samples(files.samples, filters)
    study = read_study(files.samples, tables, samples)
    session.count({"samples genotyped": len(files.samples)} | sample_counts | study.counts)
    failed = unusable_traits(study.traits, study.covariates, study.covariate_names)
    if len(failed) == len(study.traits):
        reasons = [f"{name}: {reason}" for name, reason in failed.items()]
        raise GwasError(f"{tables.pheno}: no trait can be analysed; {few(reasons, 2)}")
    for name, reason in failed.items():
        log.warning("%s is left out: %s", name, reason)
    return replace(study, traits=[trait for trait in study.traits if trait.name not in failed]), failed


def counted_batches(
    session: Session, files: GenotypeFiles, index: np.ndarray, subset: SampleSubset
) -> Iterator[tuple[np.ndarray, Array, np.ndarray]]:
    """This rank's share of the variants `index`, in runs: their places in it, their rows on the device, and the
    counts [n, 4] of each code."""
    backend = session.backend
    mask = backend.to_device(pack(np.ones((1, subset.n_samples))))
    for done, places in files.batches(np.arange(len(index)), subset, session.ranks):
        codes = backend.to_device(files.read(index[places], subset))
        yield places, codes, backend.to_host(backend.count_codes(codes, mask))[0]
        session.progress.update(done, 1)


def count_codes(session: Session, files: GenotypeFiles, index: np.ndarray, subset: SampleSubset) -> np.ndarray:
    """[len(index), 4], on every rank; each counts its own share."""
    parts = [counts for _, _, counts in counted_batches(session, files, index, subset)]
    return session.ranks.concatenate(np.concatenate([np.zeros((0, 4), np.int32), *parts]))


def load_genotypes(
    session: Session,
    files: GenotypeFiles,
    index: np.ndarray,
    subset: SampleSubset,
    plan: VariantPlan,
    n_models: int,
    minibatches: bool,
) -> GenotypeOperator:
    """The variants `index` of `files`, which `plan` describes, for a fit of up to `n_models` at a time.

    With `minibatches`, the fit will take a run of samples at a time.
    """
    backend, ranks = session.backend, session.ranks
    mine, budget = index[plan.shard(ranks)], session.memory
    sharing = len(ranks.gather_on_node(None))
    if budget is None:
        free = backend.free_memory(sharing) or free_memory() // sharing
        working = 4 * (n_models * (10 * subset.n_samples + 3 * len(mine)) + 2 * BLOCK * len(mine)) + 2**29
        budget = max(0, int(0.9 * free) - working)
    rows = _Rows(session, files, mine, subset, min(len(mine), budget // subset.row_bytes))
    if len(rows.resident) < len(mine) and (minibatches or not subset.is_everyone):
        rows.copy_to_scratch(session.output.path, minibatches, ranks.size)
    if streamed := sum(ranks.gather(len(mine) - len(rows.resident))):
        log.info(
            "Memory holds %.0f%% of the genotypes; the rest are read at each pass", 100 - 100 * streamed / len(plan)
        )
    return GenotypeOperator(backend, ranks, plan, subset.n_samples, rows)


class _Rows:
    """The `Rows` of a shard, of which the first `n_resident` are on the device."""

    def __init__(
        self, session: Session, files: GenotypeFiles, index: np.ndarray, subset: SampleSubset, n_resident: int
    ) -> None:
        self._backend, self._files, self._index, self._subset = session.backend, files, index, subset
        self._scratch: ScratchRows | None = None
        self.resident, filled = session.backend.empty((n_resident, subset.row_bytes), np.uint8), 0
        for done, batch in files.batches(index[:n_resident], subset):
            self.resident[filled : filled + len(batch)] = self._backend.to_device(files.read(batch, subset))
            filled += len(batch)
            session.progress.update(done, 1)

    def copy_to_scratch(self, folder: Path, mapped: bool, n_ranks: int) -> None:
        """Repacks the rows once rather than at each pass, if that takes under half of the free disk."""
        files, subset = self._files, self._subset
        if 2 * n_ranks * len(self._index) * subset.row_bytes < shutil.disk_usage(folder).free:
            runs = (files.read(batch, subset) for _, batch in files.batches(self._index, subset))
            self._scratch = ScratchRows(folder, subset.row_bytes, runs, mapped)

    def __call__(self, chosen: slice | np.ndarray) -> Array:
        if (chosen.stop if isinstance(chosen, slice) else chosen.max(initial=-1) + 1) <= len(self.resident):
            return self.resident[chosen]
        if self._scratch:
            places = np.arange(chosen.start, chosen.stop) if isinstance(chosen, slice) else chosen
            return self._backend.to_device(self._scratch.read(places))
        return self._backend.to_device(self._files.read(self._index[chosen], self._subset))
