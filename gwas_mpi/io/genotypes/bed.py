"""PLINK 1 genotypes: a .bed with its .bim and .fam."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.rows import RowFile
from gwas_mpi.io.genotypes.source import PackedFile
from gwas_mpi.io.tables.samples import Samples, males
from gwas_mpi.io.tables.text import column_runs, first_unparsed, read_columns
from gwas_mpi.io.tables.variants import Located, Variants

MAGIC = b"\x6c\x1b\x01"
"""The last byte says that the file is variant-major."""


class BedFile(PackedFile):
    def __init__(self, path: Path) -> None:
        self.paths = [path, path.with_suffix(".bim"), path.with_suffix(".fam")]
        with path.open("rb") as file:
            magic = file.read(3)
        if magic == MAGIC[:2] + b"\0":
            raise GwasError(f"{path}: a sample-major .bed is not supported; rewrite it with plink --make-bed")
        if magic != MAGIC:
            raise GwasError(f"{path}: not a PLINK .bed file (it starts with bytes {magic.hex(' ') or 'none'})")
        self.samples = read_fam(self.paths[2])
        self.rows = RowFile(path, len(MAGIC), -(-len(self.samples) // 4))

    def listing(self) -> Iterator[Located]:
        path, bim, fam = self.paths
        n_variants = 0
        for chromosome, rsid, _, position, alt, ref in column_runs(bim, range(6)):
            variants = Variants(chromosome, positions(position, bim, n_variants), rsid, alt, ref)
            yield Located.of(variants, np.arange(n_variants, n_variants + len(variants)))
            n_variants += len(variants)
        expected = len(MAGIC) + self.rows.row_bytes * n_variants
        size = path.stat().st_size
        if size != expected:
            raise GwasError(
                f"{path}: {size:,} bytes, but {n_variants:,} variants ({bim.name}) of {len(self.samples):,} "
                f"samples ({fam.name}) take {expected:,}; it is truncated, or the three files do not belong together"
            )


def read_fam(path: Path) -> Samples:
    fid, iid, sex = read_columns(path, (0, 1, 4), n_needed=2)
    return Samples(str(path), iid.to_pylist(), fid.to_pylist(), males(sex))


def positions(text: pa.Array, path: Path, n_before: int) -> pa.Array:
    """The positions of the variants that follow the first `n_before` of `path`."""
    # Through floats, because R writes 99000000 as 9.9e+07.
    for kind in (pa.float64(), pa.int64()):
        try:
            text = text.cast(kind)
        except pa.ArrowInvalid:
            row = first_unparsed(text, kind)
            raise GwasError(
                f"{path}, variant {n_before + row + 1}: position {text[row].as_py()!r} is not an integer"
            ) from None
    return text
