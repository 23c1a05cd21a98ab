"""Packed genotypes: held in memory as far as they fit, and streamed from disk beyond that."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from gwas_mpi.backend import Backend
from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.layout import Array, aligned_empty, pack
from gwas_mpi.backend.operator import GenotypeOperator, VariantPlan
from gwas_mpi.backend.rows import Rows, take_rows
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.rows import ScratchRows
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.parallel import Ranks
from gwas_mpi.parallel.threads import in_threads
from gwas_mpi.runtime.session import Session

log = logging.getLogger(__name__)
_SHARE_OF_HOST = 0.5
"""Of its free memory, for rows that miss a GPU. The rest is for results, pinned buffers and the disk cache."""


def _read_batches(
    session: Session, files: GenotypeFiles, index: np.ndarray, subset: SampleSubset, ranks: Ranks
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """A rank's share of the variants `index`, in runs: their places in it, their staged rows, and their counts.

    The threads that read also count, so that nothing has to come back from a GPU.
    """
    counter = CpuBackend()
    everyone = pack(np.ones((1, subset.n_samples)))
    batches = list(files.batches(np.arange(len(index)), subset, ranks))
    sites = files.variants.places[index]

    def read(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        codes = files.read(sites[places], subset, session.backend.staging)
        return codes, counter.count_codes(codes, everyone)[0]

    found = in_threads((partial(read, places) for _, places in batches), len(batches))
    for (done, places), (codes, counts) in zip(batches, found, strict=True):
        yield places, codes, counts
        session.progress.update(done, 1)


def counted_batches(
    session: Session, files: GenotypeFiles, index: np.ndarray, subset: SampleSubset
) -> Iterator[tuple[np.ndarray, Array, np.ndarray]]:
    """This rank's share of the variants `index`, in runs: their places in it, their rows on the device, and the
    counts [n, 4] of each code."""
    batches = _read_batches(session, files, index, subset, session.ranks)
    for codes, (places, counts) in session.backend.uploads((codes, (at, counts)) for at, codes, counts in batches):
        yield places, codes, counts


def count_codes(session: Session, files: GenotypeFiles, index: np.ndarray, subset: SampleSubset) -> np.ndarray:
    """[len(index), 4], on every rank; each counts its own share."""
    parts = [counts for _, _, counts in _read_batches(session, files, index, subset, session.ranks)]
    return session.ranks.concatenate(np.concatenate([np.zeros((0, 4), np.int32), *parts]))


@dataclass(frozen=True)
class _Kept:
    """The first rows of the variants `index`: some on the device, and then, beside a GPU, some on the host."""

    index: np.ndarray
    resident: Array
    on_host: np.ndarray

    def __len__(self) -> int:
        return len(self.resident) + len(self.on_host)


class GenotypeLoader:
    """Counts some variants' codes, and then loads those that are chosen. One rank alone need read them only once."""

    def __init__(self, session: Session, files: GenotypeFiles, subset: SampleSubset, working_bytes: int) -> None:
        """The method needs `working_bytes` of the device beside the genotypes."""
        self._session = session
        self._files = files
        self._subset = subset
        on_device = max(0, session.usable_memory() - working_bytes)
        on_host = session.free_memory(on_host=True)
        if session.memory is not None:
            on_device = min(session.memory, on_device) if session.backend.card else session.memory
        self._n_resident = on_device // subset.row_bytes
        self._n_on_host = int(_SHARE_OF_HOST * on_host) // subset.row_bytes if session.backend.card else 0
        self._kept: _Kept | None = None

    def count(self, index: np.ndarray, is_wanted: Callable[[np.ndarray], np.ndarray] | None) -> np.ndarray:
        """`count_codes`. `is_wanted` tells from the counts which variants `load` will take, if that is known."""
        session = self._session
        if not is_wanted or session.ranks.size > 1:
            return count_codes(session, self._files, index, self._subset)
        counts = np.empty((len(index), 4), np.int32)
        wanted = np.empty(len(index), bool)

        def runs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for places, codes, found in _read_batches(session, self._files, index, self._subset, session.ranks):
                counts[places] = found
                wanted[places] = is_wanted(found)
                yield codes, np.flatnonzero(wanted[places])

        resident, on_host = self._keep(runs(), len(index))
        self._kept = _Kept(index[wanted], resident, on_host)
        return counts

    def load(self, index: np.ndarray, plan: VariantPlan, minibatches: bool = False) -> GenotypeOperator:
        """The variants `index`, which `plan` describes. With `minibatches`, a fit takes a run of samples at a time."""
        session = self._session
        subset = self._subset
        ranks = session.ranks
        mine = index[plan.shard(ranks)]
        kept = self._kept if self._kept is not None and np.array_equal(self._kept.index, mine) else None
        self._kept = None
        if kept is None:
            first = mine[: self._n_resident + self._n_on_host]
            batches = _read_batches(session, self._files, first, subset, Ranks())
            runs = ((codes, np.arange(len(codes))) for _, codes, _ in batches)
            resident, on_host = self._keep(runs, len(first))
            kept = _Kept(mine, resident, on_host)
        others = _OtherRows(session.backend, self._files, subset, kept)
        if len(kept) < len(mine) and (minibatches or not subset.is_everyone):
            mapped = minibatches and not session.backend.card
            others.copy_to_scratch(session.output.path, mapped, ranks.size)
        n_streamed = sum(ranks.allgather(len(mine) - len(kept.resident)))
        if n_streamed:
            place = "The GPU" if session.backend.card else "Memory"
            share = 100 - 100 * n_streamed / len(plan)
            log.info("%s holds %.0f%% of the genotypes; the rest are read at each pass", place, share)
        rows = Rows(session.backend, kept.resident, others.read if len(kept.resident) < len(mine) else None)
        return GenotypeOperator(session.backend, ranks, plan, subset.n_samples, rows)

    def _keep(self, runs: Iterable[tuple[np.ndarray, np.ndarray]], most: int) -> tuple[Array, np.ndarray]:
        """The chosen rows of each staged run, on the device and then on the host, for as long as there is room."""
        backend = self._session.backend
        row_bytes = self._subset.row_bytes
        # On the host, the rows that stay empty take no memory.
        resident = backend.empty((min(most, self._n_resident), row_bytes), np.uint8)
        on_host = aligned_empty((min(most - len(resident), self._n_on_host), row_bytes), np.uint8)
        n_resident = n_on_host = 0

        def for_device() -> Iterator[tuple[np.ndarray, tuple[np.ndarray, Array]]]:
            nonlocal n_resident, n_on_host
            for codes, chosen in runs:
                to_device, to_host = np.split(chosen, [len(resident) - n_resident])
                to_host = to_host[: len(on_host) - n_on_host]
                take_rows(codes, to_host, on_host[n_on_host : n_on_host + len(to_host)])
                if len(to_device):
                    yield codes, (to_device, resident[n_resident : n_resident + len(to_device)])
                n_resident += len(to_device)
                n_on_host += len(to_host)

        for codes, (to_device, target) in backend.uploads(for_device()):
            take_rows(codes, to_device, target)
        return resident[:n_resident], on_host[:n_on_host]


class _OtherRows:
    """The rows of a shard that are not on the device: from the host's memory, a scratch file or the genotypes."""

    def __init__(self, backend: Backend, files: GenotypeFiles, subset: SampleSubset, kept: _Kept) -> None:
        self._backend = backend
        self._files = files
        self._subset = subset
        self._kept = kept
        self._scratch: ScratchRows | None = None

    def copy_to_scratch(self, folder: Path, mapped: bool, n_ranks: int) -> None:
        """Repacks the rows on disk once rather than at each pass, if that takes under half of the free disk."""
        files, subset = self._files, self._subset
        index = self._kept.index[len(self._kept) :]
        if 2 * n_ranks * len(index) * subset.row_bytes < shutil.disk_usage(folder).free:
            runs = (files.read(batch, subset) for _, batch in files.batches(index, subset))
            self._scratch = ScratchRows(folder, subset.row_bytes, runs, mapped)

    def read(self, places: np.ndarray) -> np.ndarray:
        kept = self._kept
        held, on_disk = np.split(places, [np.searchsorted(places, len(kept))])
        if not len(held):
            return self._from_disk(on_disk)
        out = self._backend.staging((len(places), self._subset.row_bytes), np.uint8)
        take_rows(kept.on_host, held - len(kept.resident), out[: len(held)])
        if len(on_disk):
            out[len(held) :] = self._from_disk(on_disk)
        return out

    def _from_disk(self, places: np.ndarray) -> np.ndarray:
        if self._scratch:
            return self._scratch.read(places - len(self._kept), self._backend.staging)
        return self._files.read(self._kept.index[places], self._subset, self._backend.staging)
