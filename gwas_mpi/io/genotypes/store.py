"""The genotype store: 2-bit genotypes with their samples and variants, in one HDF5 file. See docs/formats.md."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from gwas_mpi.backend.layout import padded
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.hdf5 import Format, get_samples, put_samples, put_text, text_runs
from gwas_mpi.io.genotypes.rows import RowFile
from gwas_mpi.io.genotypes.source import LISTED, PackedFile
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.io.tables.variants import Located, Variants

NAME = "genotypes.h5"
FORMAT = Format("gwas-mpi genotype store", 1)
_TEXT = ("chromosome", "rsid", "alt", "ref")
"""The columns of `Variants` that are stored as text."""


def write_store(path: Path, samples: Samples, variants: Variants, rows: Iterable[np.ndarray]) -> None:
    """`rows` are consecutive runs of packed, padded variants."""
    with FORMAT.create(path) as file:
        put_samples(file, samples)
        for name in _TEXT:
            put_text(file, name, getattr(variants, name).to_pylist())
        file["position"] = variants.position.to_numpy()
        codes = file.create_dataset("codes", (len(variants), padded(len(samples)) // 4), np.uint8)
        filled = 0
        for run in rows:
            file.check()
            codes[filled : filled + len(run)] = run
            filled += len(run)


class StoreFile(PackedFile):
    def __init__(self, path: Path) -> None:
        self.paths = [path]
        with FORMAT.read(path) as file:
            self.samples = get_samples(file, path)
            n_variants = len(file["position"])
            shape = file["codes"].shape
            offset = file["codes"].id.get_offset()
        if offset is None or shape != (n_variants, padded(len(self.samples)) // 4):
            raise GwasError(f"{path}: its genotypes are not laid out as `convert` wrote them; convert again")
        self.rows = RowFile(path, offset, shape[1])

    def listing(self) -> Iterator[Located]:
        with FORMAT.read(self.paths[0]) as file:
            columns = (text_runs(file, name, LISTED) for name in _TEXT)
            for start, *runs in zip(range(0, len(file["position"]), LISTED), *columns, strict=True):
                text = {name: pa.array(run, pa.large_string()) for name, run in zip(_TEXT, runs, strict=True)}
                variants = Variants(position=pa.array(file["position"][start : start + LISTED]), **text)
                yield Located.of(variants, np.arange(start, start + len(variants)))
