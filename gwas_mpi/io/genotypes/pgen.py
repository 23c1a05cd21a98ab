"""PLINK 2 genotypes: a .pgen, read by pgenlib, with its .pvar and .psam."""

import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from gwas_mpi.backend.layout import HET, HOM_ALT, HOM_REF, LEVEL, MISSING
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.plink_text import VariantList, companion, read_samples
from gwas_mpi.io.genotypes.source import GenotypeFile
from gwas_mpi.io.tables.variants import Located, one_for_each_alt
from gwas_mpi.jit import kernel

_BLOCK = 2**16
"""Variants in a block of the header."""
_DOSAGE_BITS = 0x60
"""Of a variant's type, either of which says that it has dosages."""
_MAGIC = b"\x6c\x1b"
_OWN_HEADER, _INDEXED, _INDEX = 1, 2, 3
"""The high bits of the mode, for records of variable width: in a whole .pgen, one with a .pgi, and that .pgi."""
_opened = threading.local()
"""Each thread keeps one reader, for the file that it read last."""


class PgenFile(GenotypeFile):
    def __init__(self, path: Path) -> None:
        pvar = companion(path, ".pvar", ".bim")
        psam = companion(path, ".psam", ".fam")
        header = _file_with_header(path)
        self.paths = list(dict.fromkeys([path, pvar, psam, header]))
        self.samples = read_samples(psam, may_have_header=True)
        self._variants = VariantList(pvar)
        self.chromosome_set = self._variants.chromosome_set
        self._n_variants, n_samples, self.has_dosages = _read_header(header)
        self.has_probabilities = not self.has_dosages
        if n_samples != len(self.samples):
            raise GwasError(f"{path} has {n_samples:,} samples, but {psam.name} lists {len(self.samples):,}")
        self._multiallelic: np.ndarray | None = None

    def listing(self) -> Iterator[Located]:
        path, pvar, *_ = self.paths
        n_variants = 0
        multiallelic = []
        for n_before, records, failed in self._variants.runs():
            variants, parent, place = one_for_each_alt(records, pc.split_pattern(records.alt, ","))
            n_alleles = 1 + np.bincount(parent)[parent]
            yield Located.of(variants, n_before + parent, size=n_alleles, allele=1 + place, failed=failed[parent])
            multiallelic.append(n_before + parent[place > 0])
            n_variants += len(records)
        if n_variants != self._n_variants:
            raise GwasError(f"{path} has {self._n_variants:,} variants, but {pvar.name} lists {n_variants:,}")
        self._multiallelic = np.concatenate(multiallelic)
        with self._reader() as reader:  # a truncated file fails at its last record
            reader.read(n_variants - 1, np.empty(len(self.samples), np.int8))

    @contextmanager
    def _reader(self) -> Iterator[Any]:
        import pgenlib

        if self._multiallelic is None:
            for _ in self.listing():
                pass
        try:
            if getattr(_opened, "file", None) is not self:
                offsets = None
                if self._multiallelic is not None and len(self._multiallelic):
                    n_alleles = 2 + np.bincount(self._multiallelic, minlength=self._n_variants)
                    offsets = np.concatenate([[0], np.cumsum(n_alleles)]).astype(np.uintp)
                _opened.reader = pgenlib.PgenReader(bytes(self.paths[0]), allele_idx_offsets=offsets)
                _opened.file = self
            yield _opened.reader
        except RuntimeError as error:
            raise GwasError(f"{self.paths[0]}: truncated or damaged ({str(error).strip()})") from error

    def read_codes(self, places: np.ndarray, out: np.ndarray) -> None:
        if self.has_dosages:  # its own hard calls are missing wherever the dosage is in doubt
            return super().read_codes(places, out)
        counts = np.zeros(4 * self.row_bytes, np.int8)
        with self._reader() as reader:
            for record, allele, row in zip(places["record"].tolist(), places["allele"].tolist(), out, strict=True):
                reader.read(record, counts, allele)
                _pack_counts(counts, row)

    def read_dosages(self, places: np.ndarray, levels: np.ndarray, hets: np.ndarray) -> bool:
        n_samples = len(self.samples)
        n_missing = 0
        dosages = np.empty(n_samples, np.float32)
        counts = np.empty(n_samples, np.int8)
        with self._reader() as reader:
            for j, (_, record, n_alleles, allele, _) in enumerate(places.tolist()):
                if n_alleles > 2:  # the format has no multiallelic dosages
                    reader.read(record, counts, allele)
                    dosages[:] = counts
                else:
                    reader.read_dosages(record, dosages, 1)
                n_missing += _to_levels(dosages, levels[j], hets[j])
        return n_missing > 0


def _file_with_header(path: Path) -> Path:
    """A .pgen that was written in one pass keeps its header in a .pgen.pgi."""
    with path.open("rb") as file:
        magic, mode = struct.unpack("<2sB", file.read(3).ljust(3, b"\0"))
    if magic != _MAGIC or mode >> 4 != _INDEXED:
        return path
    index = Path(f"{path}.pgi")
    if not index.is_file():
        raise GwasError(f"{index}: no such file, but {path.name} was written with it, and cannot be read without it")
    return index


def _read_header(path: Path) -> tuple[int, int, bool]:
    """The numbers of variants and samples, and whether any variant has dosages, which pgenlib does not tell."""
    with path.open("rb") as file:
        magic, mode, n_variants, n_samples, control = struct.unpack("<2sBIIB", file.read(12).ljust(12, b"\0"))
        if magic != _MAGIC or mode < 2:
            raise GwasError(f"{path}: not a PLINK 2 .pgen file; a .bed must keep that name")
        has_variable_width = mode >> 4 in (_OWN_HEADER, _INDEX)
        if not has_variable_width:
            return n_variants, n_samples, mode > 2  # mode 2 is hard calls alone
        has_byte_types = control & 12 == 4  # shorter types have no room for the dosage bits
        if not has_byte_types:
            return n_variants, n_samples, False
        # A block holds a byte for each variant's type, then their lengths, allele counts and REF flags.
        length_bytes = 1 + (control & 3)
        allele_count_bytes = (control >> 4) & 3
        has_ref_flags = control >> 6 == 3
        n_blocks = -(-n_variants // _BLOCK)
        file.seek(8 * n_blocks, os.SEEK_CUR)  # past the blocks' offsets
        for start in range(0, n_variants, _BLOCK):
            count = min(_BLOCK, n_variants - start)
            types = np.frombuffer(file.read(count), np.uint8)
            if (types & _DOSAGE_BITS).any():
                return n_variants, n_samples, True
            flag_bytes = -(-count // 8) if has_ref_flags else 0
            file.seek(count * (length_bytes + allele_count_bytes) + flag_bytes, os.SEEK_CUR)
    return n_variants, n_samples, False


@kernel
def _pack_counts(counts: np.ndarray, out: np.ndarray) -> None:
    """Overwrites the ALT `counts`, of which -9 is missing."""
    for i in range(len(counts)):
        counts[i] = HOM_REF if counts[i] == 0 else HET if counts[i] == 1 else HOM_ALT if counts[i] == 2 else MISSING
    words = counts.view(np.uint32)
    for i in range(len(words)):
        out[i] = words[i] | words[i] >> 6 | words[i] >> 12 | words[i] >> 18


@kernel
def _to_levels(dosages: np.ndarray, levels: np.ndarray, hets: np.ndarray) -> int:
    n_missing = 0
    for i in range(len(dosages)):
        level = np.int32(min(dosages[i], np.float32(2)) * np.float32(LEVEL) + np.float32(0.5))
        levels[i] = max(level, -1)
        hets[i] = max(min(level, 2 * LEVEL - level), 0)
        n_missing |= int(level < 0)
    return n_missing
