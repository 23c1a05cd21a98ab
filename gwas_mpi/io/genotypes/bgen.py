"""BGEN 1.1 to 1.3, at any bit depth, phasing, ploidy and number of alleles."""

import os
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import deflate
import numpy as np
import pyarrow as pa
import zstandard

from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes import bgen_blocks, bgen_index
from gwas_mpi.io.genotypes.source import LISTED, GenotypeFile, masked_sums
from gwas_mpi.io.tables.variants import Located, Variants, one_for_each_alt

MAX_BLOCK = 2**28
"""The most bytes that one variant may unpack to, beyond 9 a sample."""


class BgenFile(GenotypeFile):
    has_dosages = True

    def __init__(self, path: Path, sample_file: Path | None, ref_last: bool) -> None:
        self._header = bgen_index.Header.read(path)
        self._ref_last = ref_last
        if not sample_file and path.with_suffix(".sample").is_file():
            sample_file = path.with_suffix(".sample")
        self.paths = [path, sample_file] if sample_file else [path]
        self.samples = bgen_index.read_samples(self._header, sample_file)

    def listing(self) -> Iterator[Located]:
        entries = bgen_index.entries(self._header)
        text = pa.large_string()
        ref_place = -1 if self._ref_last else 0
        first_alt = 0 if self._ref_last else 1
        while run := list(islice(entries, LISTED)):
            start, size, chromosome, position, rsid, alleles = zip(*run, strict=True)
            ref = pa.array([names[ref_place] or "." for names in alleles], text)
            alts = pa.array([names[:-1] if self._ref_last else names[1:] for names in alleles], pa.list_(text))
            records = Variants(
                chromosome=pa.array([name or "0" for name in chromosome], text),
                position=pa.array(position, pa.int64()),
                rsid=pa.array([name or "." for name in rsid], text),
                alt=ref,  # until it is replaced below
                ref=ref,
            )
            variants, parent, place = one_for_each_alt(records, alts)
            yield Located.of(variants, np.array(start)[parent], np.array(size)[parent], allele=first_alt + place)

    def read_dosages(self, places: np.ndarray, levels: np.ndarray, hets: np.ndarray) -> bool:
        some_missing = list(self._decode(places, levels, hets))  # `any` alone would stop the decoding early
        return any(some_missing)

    def tally_dosages(self, places: np.ndarray, levels: np.ndarray, masks: np.ndarray, sums: np.ndarray) -> bool:
        hets = np.zeros(levels.shape[1], np.int16)
        any_missing = False
        for some_missing, out in zip(self._decode(places, levels, [hets] * len(places)), sums, strict=True):
            masked_sums(hets, masks, out)
            any_missing |= some_missing
        return any_missing

    def _decode(self, places: np.ndarray, levels: np.ndarray, hets: np.ndarray | list[np.ndarray]) -> Iterator[bool]:
        """One variant at each step, saying whether it has missing samples."""
        header = self._header
        unpack = self._unpacker()
        decode = bgen_blocks.decode if header.layout == 2 else bgen_blocks.decode_triples
        data, edges = self._records(places)
        located = bgen_blocks.locate(data, edges, header.layout).tolist()
        stops = edges[1:].tolist()
        view = data.data
        for j, (_, record, _, allele, expected) in enumerate(places.tolist()):
            position, n_alleles, start = located[j]
            try:
                block = np.frombuffer(unpack(view[start : stops[j]]), np.uint8)
                status = decode(block, header.n_samples, n_alleles, allele, levels[j], hets[j])
            except (ValueError, deflate.DeflateError, zstandard.ZstdError):
                status = bgen_blocks.DAMAGED
            if status == bgen_blocks.DAMAGED or position != expected:
                raise GwasError(f"{header.path}: the variant at byte {record:,} (position {expected}) is damaged")
            yield status == bgen_blocks.SOME_MISSING

    def _records(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The records end to end, and their edges. Neighbours are read in one call."""
        start = places["record"]
        edges = np.concatenate([[0], np.cumsum(places["size"])])
        data = np.empty(edges[-1], np.uint8)
        gaps = np.flatnonzero(np.diff(start) != places["size"][:-1]) + 1
        with self._header.path.open("rb", buffering=0) as file:
            for low, high in pairwise([0, *gaps.tolist(), len(places)]):
                target = data[edges[low] : edges[high]]
                if os.preadv(file.fileno(), [target.data], start[low]) != len(target):
                    raise GwasError(f"{self._header.path}: the file became shorter while it was being read")
        return data, edges

    def _unpacker(self) -> Callable[[memoryview], Any]:
        """Turns what follows a variant's alleles into its block, or raises ValueError."""
        header = self._header
        zstd = zstandard.ZstdDecompressor() if header.compression == 2 else None

        def unpack(stored: memoryview) -> Any:
            # Layout 2 begins with its stored length and, if compressed, its unpacked length. Layout 1 has the first
            # only if it is compressed, and never the second. Each takes four bytes.
            if not header.compression:
                return stored[4:] if header.layout == 2 else stored
            if header.layout == 1:
                size = 6 * header.n_samples
                body = stored[4:]
            else:
                size = int.from_bytes(stored[4:8], "little")
                body = stored[8:]
            if not 0 < size <= MAX_BLOCK + 9 * header.n_samples:
                raise ValueError
            if not zstd:
                return deflate.zlib_decompress(body, size)
            block = bytearray(size)
            with zstd.stream_reader(body) as stream:
                if stream.readinto(block) != size:
                    raise ValueError
            return block

        return unpack
