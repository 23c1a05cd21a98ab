"""PLINK 1 genotypes: a .bed with its .bim and .fam."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.plink_text import VariantList, companion, read_samples
from gwas_mpi.io.genotypes.rows import RowFile
from gwas_mpi.io.genotypes.source import PackedFile
from gwas_mpi.io.tables.variants import Located

MAGIC = b"\x6c\x1b\x01"
"""The last byte says that the file is variant-major."""


class BedFile(PackedFile):
    def __init__(self, path: Path) -> None:
        self.paths = [path, companion(path, ".bim", ".pvar"), companion(path, ".fam", ".psam")]
        with path.open("rb") as file:
            magic = file.read(3)
        if magic == MAGIC[:2] + b"\0":
            raise GwasError(f"{path}: a sample-major .bed is not supported; rewrite it with plink --make-bed")
        if magic != MAGIC:
            raise GwasError(f"{path}: not a PLINK .bed file (it starts with bytes {magic.hex(' ') or 'none'})")
        self.samples = read_samples(self.paths[2], may_have_header=".psam" in self.paths[2].suffixes)
        self._variants = VariantList(self.paths[1])
        self.chromosome_set = self._variants.chromosome_set
        self.rows = RowFile(path, len(MAGIC), -(-len(self.samples) // 4))

    def listing(self) -> Iterator[Located]:
        path, bim, fam = self.paths
        n_variants = 0
        for n_before, variants, failed in self._variants.runs():
            n_variants = n_before + len(variants)
            yield Located.of(variants, np.arange(n_before, n_variants), failed=failed)
        expected = len(MAGIC) + self.rows.row_bytes * n_variants
        size = path.stat().st_size
        if size != expected:
            raise GwasError(
                f"{path}: {size:,} bytes, but {n_variants:,} variants ({bim.name}) of {len(self.samples):,} "
                f"samples ({fam.name}) take {expected:,}; it is truncated, or the three files do not belong together"
            )
