"""A study's traits, and its variants: held in memory as far as they fit, and streamed from disk beyond that."""

import logging
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from gwas_mpi.backend import Backend
from gwas_mpi.backend.layout import Array, pack
from gwas_mpi.backend.operator import GenotypeOperator, VariantPlan
from gwas_mpi.io.filters import filter_samples
from gwas_mpi.io.genotypes import GenotypeFiles
from gwas_mpi.io.rows import ScratchRows
from gwas_mpi.io.study import Study, read_study
from gwas_mpi.io.subset import SampleSubset
from gwas_mpi.mixed.screening import report_unusable, unusable_traits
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
    report_unusable(failed, len(study.traits), tables.pheno)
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


class GenotypeLoader:
    """Counts some variants' codes, and then loads those that are chosen. One rank alone need read them only once."""

    def __init__(self, session: Session, files: GenotypeFiles, subset: SampleSubset, working_bytes: int) -> None:
        """The method needs `working_bytes` beside the genotypes."""
        self._session, self._files, self._subset = session, files, subset
        budget = max(0, int(0.9 * session.free_memory()) - working_bytes) if session.memory is None else session.memory
        self._most_rows = budget // subset.row_bytes
        self._held: tuple[np.ndarray, Array] | None = None

    def count(self, index: np.ndarray, is_wanted: Callable[[np.ndarray], np.ndarray] | None) -> np.ndarray:
        """`count_codes`. `is_wanted` tells from the counts which variants `load` will take, if that is known."""
        session, backend = self._session, self._session.backend
        if not is_wanted or session.ranks.size > 1 or len(index) > self._most_rows:
            return count_codes(session, self._files, index, self._subset)
        # On the host, the rows that stay empty take no memory.
        rows, filled = backend.empty((len(index), self._subset.row_bytes), np.uint8), 0
        counts, wanted = np.empty((len(index), 4), np.int32), np.empty(len(index), bool)
        for places, codes, found in counted_batches(session, self._files, index, self._subset):
            counts[places], wanted[places] = found, (own := is_wanted(found))
            for start, stop in np.flatnonzero(np.diff(own, prepend=False, append=False)).reshape(-1, 2).tolist():
                rows[filled : filled + stop - start] = codes[start:stop]
                filled += stop - start
        self._held = index[wanted], rows[:filled]
        return counts

    def load(self, index: np.ndarray, plan: VariantPlan, minibatches: bool = False) -> GenotypeOperator:
        """The variants `index`, which `plan` describes. With `minibatches`, a fit takes a run of samples at a time."""
        session, subset, ranks = self._session, self._subset, self._session.ranks
        mine = index[plan.shard(ranks)]
        resident = self._held[1] if self._held and np.array_equal(self._held[0], mine) else None
        self._held = None
        resident = self._read(mine[: self._most_rows]) if resident is None else resident
        rows = _Rows(session.backend, self._files, mine, subset, resident)
        if len(resident) < len(mine) and (minibatches or not subset.is_everyone):
            rows.copy_to_scratch(session.output.path, minibatches, ranks.size)
        if streamed := sum(ranks.gather(len(mine) - len(resident))):
            share = 100 - 100 * streamed / len(plan)
            log.info("Memory holds %.0f%% of the genotypes; the rest are read at each pass", share)
        return GenotypeOperator(session.backend, ranks, plan, subset.n_samples, rows)

    def _read(self, index: np.ndarray) -> Array:
        backend, files, subset = self._session.backend, self._files, self._subset
        rows, filled = backend.empty((len(index), subset.row_bytes), np.uint8), 0
        for done, batch in files.batches(index, subset):
            rows[filled : filled + len(batch)] = backend.to_device(files.read(batch, subset))
            filled += len(batch)
            self._session.progress.update(done, 1)
        return rows


class _Rows:
    """The `Rows` of a shard, of which the first are `resident` on the device."""

    def __init__(
        self, backend: Backend, files: GenotypeFiles, index: np.ndarray, subset: SampleSubset, resident: Array
    ) -> None:
        self._backend, self._files, self._index, self._subset, self._resident = backend, files, index, subset, resident
        self._scratch: ScratchRows | None = None

    def copy_to_scratch(self, folder: Path, mapped: bool, n_ranks: int) -> None:
        """Repacks the rows once rather than at each pass, if that takes under half of the free disk."""
        files, subset = self._files, self._subset
        if 2 * n_ranks * len(self._index) * subset.row_bytes < shutil.disk_usage(folder).free:
            runs = (files.read(batch, subset) for _, batch in files.batches(self._index, subset))
            self._scratch = ScratchRows(folder, subset.row_bytes, runs, mapped)

    def __call__(self, chosen: slice | np.ndarray) -> Array:
        if (chosen.stop if isinstance(chosen, slice) else chosen.max(initial=-1) + 1) <= len(self._resident):
            return self._resident[chosen]
        if self._scratch:
            places = np.arange(chosen.start, chosen.stop) if isinstance(chosen, slice) else chosen
            return self._backend.to_device(self._scratch.read(places))
        return self._backend.to_device(self._files.read(self._index[chosen], self._subset))
