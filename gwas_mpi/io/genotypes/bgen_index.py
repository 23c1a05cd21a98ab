"""A BGEN file's header, samples and list of variants: from its .bgi if that is current, and else from the file."""

import logging
import os
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.cohort import SexedSamples
from gwas_mpi.io.genotypes.source import MAX_SAMPLES
from gwas_mpi.io.tables.text import first_line, read_columns

log = logging.getLogger(__name__)
MAX_ALLELE = 2**24
"""Bytes of a variant's names and alleles. A longer one is taken for damage, so that a bad length is not allocated."""
_LEAST_RECORD = 20
"""Bytes; no variant's record is shorter."""
_ID_BYTES = 1024
"""A sample's ID may take this many on average, which bounds what a damaged header makes us read."""
Entry = tuple[int, int, str, int, str, list[str]]
"""A variant's first byte, size, chromosome, position, rsid and alleles."""
_UINT16 = struct.Struct("<H").unpack_from
_UINT32 = struct.Struct("<I").unpack_from


@dataclass(frozen=True)
class Header:
    path: Path
    size: int
    first_record: int
    length: int
    """Of the header block."""
    n_variants: int
    n_samples: int
    compression: int
    """0 for none, 1 for zlib and 2 for zstd."""
    layout: int
    has_ids: bool

    @staticmethod
    def read(path: Path) -> "Header":
        with path.open("rb") as file:
            offset, length, n_variants, n_samples, magic = struct.unpack("<4I4s", file.read(20).ljust(20, b"?"))
            if magic not in (b"bgen", bytes(4)) or not 20 <= length <= offset:
                raise GwasError(f"{path}: not a BGEN file")
            file.seek(length)
            flags = int.from_bytes(file.read(4), "little")
            size = path.stat().st_size
        compression = flags & 3
        layout = (flags >> 2) & 15
        has_ids = flags >= 2**31
        if compression == 3 or layout not in (1, 2):
            raise GwasError(f"{path}: damaged, or not BGEN 1.1 to 1.3 (its flags are {flags:#x})")
        if not 0 < n_samples <= MAX_SAMPLES or not n_variants:
            raise GwasError(f"{path}: {n_variants:,} variants of {n_samples:,} samples; the limit is {MAX_SAMPLES:,}")
        first_record = offset + 4
        if first_record + _LEAST_RECORD * n_variants > size:
            raise GwasError(f"{path}: truncated; {size:,} bytes cannot hold its {n_variants:,} variants")
        return Header(path, size, first_record, length, n_variants, n_samples, compression, layout, has_ids)


def read_samples(header: Header, sample_file: Path | None) -> SexedSamples:
    """From an Oxford .sample file if there is one, and else those in the BGEN."""
    if not sample_file and not header.has_ids:
        raise GwasError(f"{header.path} holds no sample IDs; name its .sample file with --sample")
    own = _own_ids(header) if header.has_ids else None
    if sample_file:
        samples = _read_sample_file(header, sample_file)
        if own:
            _refuse_another_order(header, own, samples)
        return samples
    if not own:
        raise GwasError(f"{header.path}: its sample IDs are damaged")
    return SexedSamples(str(header.path), own, None)


def _read_sample_file(header: Header, path: Path) -> SexedSamples:
    names = [name.upper() for name in first_line(path).split()]
    has_fids = "ID_2" in names[1:2]
    wanted = [0, 1 if has_fids else 0]
    if "SEX" in names:
        wanted.append(names.index("SEX"))
    fid, iid, *sex = read_columns(path, wanted, skip=1)
    if fid[0].as_py() != "0" or len(iid) - 1 != header.n_samples:
        raise GwasError(
            f"{path}: {len(iid) + 1:,} lines, but {header.path.name} needs a header, a line of types that "
            f"starts with 0, and {header.n_samples:,} samples"
        )
    return SexedSamples.of(path, iid[1:], fid[1:] if has_fids else None, sex[0][1:] if sex else None)


def _refuse_another_order(header: Header, own: list[str], listed: SexedSamples) -> None:
    """A .sample may rename the samples. But if most of its IDs are the BGEN's `own`, those must be in their places."""

    def spellings() -> Iterator[list[str]]:
        yield listed.iid
        if listed.fid:
            yield from (list(map(mark.join, zip(listed.fid, listed.iid, strict=True))) for mark in "_ ")
            yield listed.fid

    if own in spellings():
        return
    known = set(own)
    for ids in spellings():
        if 2 * len(known.intersection(ids)) < len(own):
            continue
        for row, (name, expected) in enumerate(zip(ids, own, strict=True)):
            if name != expected and name in known:
                raise GwasError(
                    f"{listed.source} lists the samples of {header.path} in another order: its sample {row + 1} is "
                    f"{name}, but the BGEN's is {expected}; give the .sample that was written with the BGEN, or none"
                )
        return


def _own_ids(header: Header) -> list[str] | None:
    """None if they are damaged."""
    with header.path.open("rb") as file:
        file.seek(4 + header.length)
        block = file.read(min(header.first_record - 4 - header.length, 8 + _ID_BYTES * header.n_samples))
    return _parse_ids(block, header.n_samples)


@lru_cache(maxsize=1)  # each chromosome's file has the same
def _parse_ids(block: bytes, n_samples: int) -> list[str] | None:
    with suppress(struct.error, UnicodeDecodeError):
        ids = []
        at = 8
        for _ in range(n_samples):
            start = at + 2
            at = start + _UINT16(block, at)[0]
            ids.append(block[start:at].decode())
        if at <= len(block) and _UINT32(block, 4)[0] == n_samples:
            return ids
    return None


def _parse(header: Header, handle: int, start: int) -> Entry:
    """The variant whose record begins at byte `start`. Reads more and more, until it is past the alleles."""
    size = 256
    while True:
        data = os.pread(handle, size, start)
        at = 4 if header.layout == 1 else 0  # layout 1 repeats the number of samples
        try:
            texts = []
            for _ in range(3):
                begin = at + 2
                at = begin + _UINT16(data, at)[0]
                texts.append(data[begin:at])
            _, rsid, chromosome = texts
            position = _UINT32(data, at)[0]
            n_alleles = 2 if header.layout == 1 else _UINT16(data, at + 4)[0]
            at += 4 if header.layout == 1 else 6
            alleles = []
            for _ in range(n_alleles):
                begin = at + 4
                at = begin + _UINT32(data, at)[0]
                alleles.append(data[begin:at])
            length = _UINT32(data, at)[0] + 4 if header.layout == 2 or header.compression else 6 * header.n_samples
            if start + at + length <= header.size and n_alleles:
                return start, at + length, chromosome.decode(), position, rsid.decode(), [a.decode() for a in alleles]
        except struct.error:
            if len(data) == size and at < MAX_ALLELE:
                size = 2 * max(size, at)
                continue
        except UnicodeDecodeError:
            pass
        raise GwasError(f"{header.path}: truncated or damaged in the variant at byte {start:,} of {header.size:,}")


def entries(header: Header) -> Iterator[Entry]:
    """Every variant, in file order."""
    index = next((p for p in (Path(f"{header.path}.bgi"), header.path.with_suffix(".bgi")) if p.is_file()), None)
    with header.path.open("rb", buffering=0) as file:
        if index:
            try:
                # Immutable, so that no lock or journal is made beside it.
                with closing(sqlite3.connect(f"{index.resolve().as_uri()}?immutable=1", uri=True)) as database:
                    if _is_current(database, header, file.fileno()):
                        yield from _indexed(database, header, file.fileno())
                        return
            except sqlite3.Error as error:
                raise GwasError(
                    f"{index}: damaged, or not a BGEN index ({error}); delete it, or make it anew"
                ) from None
            log.warning("%s does not describe all of %s as it now is, and is not used", index, header.path.name)
        start = header.first_record
        for _ in range(header.n_variants):
            entry = _parse(header, file.fileno(), start)
            yield entry
            start += entry[1]
        if start != header.size:
            raise GwasError(f"{header.path}: damaged; it goes on after the {header.n_variants:,} variants it declares")


def _is_current(database: sqlite3.Connection, header: Header, handle: int) -> bool:
    query = "SELECT count(*), max(file_start_position + size_in_bytes) FROM Variant"
    if database.execute(query).fetchone() != (header.n_variants, header.size):
        return False
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'Metadata'").fetchone():
        return True
    opening = os.pread(handle, 1000, 0)
    return all(row[0] == opening for row in database.execute("SELECT first_1000_bytes FROM Metadata"))


def _indexed(database: sqlite3.Connection, header: Header, handle: int) -> Iterator[Entry]:
    columns = "file_start_position, size_in_bytes, chromosome, position, rsid, number_of_alleles, allele1, allele2"
    expected = header.first_record
    for start, size, chromosome, position, rsid, n_alleles, *alleles in database.execute(
        f"SELECT {columns} FROM Variant ORDER BY file_start_position"
    ):
        if start != expected:
            raise sqlite3.DataError(f"it has a variant at byte {start}, not {expected}")
        yield (start, size, chromosome, position, rsid, alleles) if n_alleles == 2 else _parse(header, handle, start)
        expected += size
