"""The genotype store: 2-bit genotypes with their samples and variants, in one HDF5 file. See docs/formats.md."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa

from gwas_mpi.backend.layout import padded
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.cohort import SexedSamples
from gwas_mpi.io.genotypes.hdf5 import Format, get_samples, put_checked, put_samples, put_text, text_runs
from gwas_mpi.io.genotypes.rows import RowFile
from gwas_mpi.io.genotypes.source import LISTED, PackedFile
from gwas_mpi.io.tables.chromosomes import ChromosomeSet
from gwas_mpi.io.tables.variants import Located, Variants
from gwas_mpi.jit import kernel

NAME = "genotypes.h5"
FORMAT = Format("gwas-mpi genotype store", 2)
_CHECKSUM = np.dtype("<u8")
_TEXT = ("chromosome", "rsid", "alt", "ref")
"""The columns of `Variants` that are stored as text."""


def write_store(
    path: Path, samples: SexedSamples, variants: Located, rows: Iterable[np.ndarray], declared: ChromosomeSet | None
) -> None:
    """`rows` are consecutive runs of packed, padded variants."""
    with FORMAT.create(path) as file:
        if declared:
            file.attrs["n_autosomes"] = declared.n_autosomes
        put_samples(file, samples)
        if samples.female is not None:
            put_checked(file, "female", samples.female)
        for name in _TEXT:
            put_text(file, name, getattr(variants, name).to_pylist())
        put_checked(file, "position", variants.position.to_numpy())
        put_checked(file, "failed", variants.failed.to_numpy().astype(bool))
        codes = file.create_dataset("codes", (len(variants), padded(len(samples)) // 4), np.uint8)
        checksums = file.create_dataset("checksums", len(variants), _CHECKSUM)
        filled = 0
        for run in rows:
            file.check()
            end = filled + len(run)
            codes[filled:end] = run
            checksums[filled:end] = _checksums(run.view(np.uint32), np.arange(filled, end))
            filled = end


class StoreFile(PackedFile):
    def __init__(self, path: Path) -> None:
        self.paths = [path]
        with FORMAT.read(path) as file:
            female = file["female"][:] if "female" in file else None
            listed = get_samples(file, path)
            self.samples = SexedSamples(listed.source, listed.iid, listed.fid, male=listed.male, female=female)
            if "n_autosomes" in file.attrs:
                self.chromosome_set = ChromosomeSet(int(file.attrs["n_autosomes"]))
            self.rows = _row_file(path, file, "codes", padded(len(self.samples)) // 4)
            self._is_checked = file.attrs["version"] >= 2
            if self._is_checked:
                self._checksums = _row_file(path, file, "checksums", _CHECKSUM.itemsize)

    def listing(self) -> Iterator[Located]:
        with FORMAT.read(self.paths[0]) as file:
            columns = (text_runs(file, name, LISTED) for name in _TEXT)
            for start, *runs in zip(range(0, len(file["position"]), LISTED), *columns, strict=True):
                text = {name: pa.array(run, pa.large_string()) for name, run in zip(_TEXT, runs, strict=True)}
                variants = Variants(position=pa.array(file["position"][start : start + LISTED]), **text)
                failed = file["failed"][start : start + LISTED] if self._is_checked else 0
                yield Located.of(variants, np.arange(start, start + len(variants)), failed=failed)

    def read_codes(self, places: np.ndarray, out: np.ndarray) -> None:
        super().read_codes(places, out)
        if not self._is_checked:
            return
        records = np.ascontiguousarray(places["record"])
        stored = np.empty((len(records), 1), _CHECKSUM)
        self._checksums.read(records, stored.view(np.uint8))
        if len(damaged := records[_checksums(out.view(np.uint32), records) != stored[:, 0]]):
            raise GwasError(
                f"{self.paths[0]}: damaged; the genotypes of variant {damaged[0] + 1:,} fail their checksum, "
                "so copy it or convert it again"
            )


def _row_file(path: Path, file: h5py.File, name: str, row_bytes: int) -> RowFile:
    """A dataset with a row for each variant, to be read without HDF5, which lets only one thread in at a time."""
    offset = file[name].id.get_offset()
    n_variants = len(file["position"])
    if offset is None or (len(file[name]), file[name].nbytes) != (n_variants, n_variants * row_bytes):
        raise GwasError(f"{path}: its genotypes are not laid out as `convert` wrote them; convert again")
    return RowFile(path, offset, row_bytes)


@kernel
def _checksums(words: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Each row's number from 1, plus its words times 1, 3, 5 and so on. Moved or zeroed words change the sum."""
    found = np.empty(len(words), np.uint64)
    for j in range(len(words)):
        row = words[j]
        total = np.uint64(records[j] + 1)
        for i in range(len(row)):
            total += np.uint64(row[i]) * np.uint64(np.uint32(2 * i + 1))
        found[j] = total
    return found
