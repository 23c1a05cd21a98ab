"""PLINK's lists of variants and samples: .bim, .pvar, .fam and .psam."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.cohort import SexedSamples
from gwas_mpi.io.tables.chromosomes import ChromosomeSet
from gwas_mpi.io.tables.text import column_runs, commented_header, first_unparsed, lines_of, read_columns
from gwas_mpi.io.tables.variants import Variants

_NAMES = ("CHROM", "POS", "ID", "ALT", "REF")
_WITH_CENTIMORGANS, _WITHOUT_CENTIMORGANS = (0, 3, 1, 4, 5), (0, 2, 1, 3, 4)
"""Where those are in a file without a header."""
_LINES_SEEN = 100
"""A file has no centimorgans only if none of this many lines has, so that one short line is reported as such."""
_CHROMOSOME_SET = re.compile(r"##chrSet=<.*?[aA]utosome(?:Pair)?Ct=(\d{1,9})")
_PASSED = r"(?i)^((PASS|\.|IMPUTED|(GENO)?TYPED(_ONLY)?);?)+$"
"""Minimac says under FILTER where a variant came from, which is no failure."""


def companion(path: Path, *suffixes: str) -> Path:
    """The first that exists, perhaps compressed; or else the first, for the error that will name it."""
    candidates = [path.with_suffix(suffix + packing) for suffix in suffixes for packing in ("", ".zst", ".gz")]
    return next((candidate for candidate in candidates if candidate.exists()), candidates[0])


class VariantList:
    """A .bim or a .pvar."""

    def __init__(self, path: Path) -> None:
        self.path = path
        header, self._n_comments = commented_header(path)
        lines = list(islice(lines_of(path), self._n_comments + _LINES_SEEN))
        declared = next(filter(None, map(_CHROMOSOME_SET.match, lines[: self._n_comments])), None)
        self.chromosome_set = ChromosomeSet(int(declared[1])) if declared else None
        if not header:
            widths = {len(line.split()) for line in lines[self._n_comments :] if line.strip()}
            self._columns = list(_WITHOUT_CENTIMORGANS if widths == {len(_NAMES)} else _WITH_CENTIMORGANS)
        elif absent := [name for name in _NAMES if name not in header]:
            raise GwasError(f"{path}: the header has no column {few(absent)}")
        else:
            self._columns = [header.index(name) for name in (*_NAMES, "FILTER") if name in header]

    def runs(self) -> Iterator[tuple[int, Variants, np.ndarray]]:
        """How many records came before a run, the run, and which of its records failed a FILTER."""
        n_before = 0
        for chromosome, position, rsid, alt, ref, *verdict in column_runs(self.path, self._columns, self._n_comments):
            records = Variants(chromosome, self._positions(position, n_before), rsid, alt, ref)
            yield n_before, records, _has_failed(verdict[0]) if verdict else np.zeros(len(records), bool)
            n_before += len(records)

    def _positions(self, text: pa.Array, n_before: int) -> pa.Array:
        # Through floats, because R writes 99000000 as 9.9e+07.
        for kind in (pa.float64(), pa.int64()):
            try:
                text = text.cast(kind)
            except pa.ArrowInvalid:
                row = first_unparsed(text, kind)
                raise GwasError(
                    f"{self.path}, variant {n_before + row + 1}: position {text[row].as_py()!r} is not an integer"
                ) from None
        return text


def _has_failed(verdicts: pa.Array) -> np.ndarray:
    encoded = pc.dictionary_encode(verdicts)
    passed = pc.match_substring_regex(encoded.dictionary, _PASSED).to_numpy(zero_copy_only=False)
    return ~passed[encoded.indices.to_numpy()]


def read_samples(path: Path, may_have_header: bool) -> SexedSamples:
    """A .fam or a .psam."""
    header, n_lines = commented_header(path) if may_have_header else ([], 0)
    if not header:
        fid, iid, sex = read_columns(path, (0, 1, 4), n_needed=2)
        return SexedSamples.of(path, iid, fid, sex)
    if "IID" not in header:
        raise GwasError(f"{path}: the header has no column IID")
    names = [name for name in ("FID", "IID", "SEX") if name in header]
    found = dict(zip(names, read_columns(path, [header.index(name) for name in names], skip=n_lines), strict=True))
    return SexedSamples.of(path, found["IID"], found.get("FID"), found.get("SEX"))
