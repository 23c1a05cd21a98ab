"""Arrays and data frames as inputs. Each is written once, under a name made from its contents, and read as a file."""

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import ArrayLike

from gwas_mpi.backend.layout import HET, HOM_ALT, HOM_REF, MISSING, pack
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes import bed
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.options.base import Names, convert
from gwas_mpi.options.common import Genotypes
from gwas_mpi.parallel import world

GENOTYPES = ("geno", "test_geno")
TABLES = {"pheno": "Y", "covar": "C", "weights": "weight"}
"""With the stem of an unnamed column."""
LISTS = ("keep", "remove", "extract", "exclude", "unrelated")
_ID_NAMES = ("IID", "EID", "ID")
_GENOTYPES_A_RUN = 2**22
"""Dosages are converted this many at a time, which bounds the temporary arrays."""
_PLINK_MISSING = -9


@dataclass(frozen=True)
class Cohort:
    """Genotypes in memory. `dosages` [n_samples, n_variants] count ALT, from 0 to 2, with NaN where missing.

    By default the variants are v1, v2, ... at positions 1, 2, ... of chromosome 1, and the samples are 0, 1, ...; a
    data frame gives its column names and index instead.
    """

    dosages: ArrayLike
    chromosome: ArrayLike = "1"
    position: ArrayLike | None = None
    rsid: ArrayLike | None = None
    alt: ArrayLike = "A"
    ref: ArrayLike = "G"
    samples: ArrayLike | None = None


class ArrayData(Protocol):
    """A NumPy array, or a pandas or Arrow table or column."""

    def __array__(self) -> Any: ...


PathInput = str | os.PathLike[str]
PathsInput = PathInput | Sequence[PathInput]
GenotypeInput = PathsInput | Cohort | ArrayData
TableInput = PathInput | ArrayData | Mapping[str, Any] | Sequence[Any]
ListInput = PathInput | Iterable[Any]


def _is_path(value: Any) -> bool:
    return value is None or isinstance(value, str | os.PathLike)


def as_files(options: dict[str, Any], splits: bool) -> dict[str, Any]:
    """A function's options with files for its data in memory, and with a temporary folder if it has no `out`.

    `splits` says whether the command takes `task`.
    """
    if "geno" in options and options.get("out") is None:
        if world().size > 1:
            raise GwasError("under a launcher, give `out`: a folder that all ranks see")
        options["out"] = tempfile.mkdtemp(prefix="gwas-mpi-")
        atexit.register(shutil.rmtree, options["out"], ignore_errors=True)
        if splits:
            options["task"] = "1/1"  # no other task could find the folder
    if not options.get("out"):
        return options
    folder = Path(options["out"], "inputs")
    for name in options.keys() & GENOTYPES:
        value = options[name]
        if not _is_path(value) and not (isinstance(value, list | tuple) and all(map(_is_path, value))):
            options[name] = _write_cohort(value if isinstance(value, Cohort) else Cohort(value), folder)

    @functools.cache
    def samples() -> Samples:
        return GenotypeFiles.of(Genotypes(geno=options["geno"], sample=options.get("sample"))).samples

    for name in (name for name in TABLES if not _is_path(options.get(name))):
        table = _table(options[name], name, samples)
        coded = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
        categorical = [column for column in coded if column.upper() not in ("FID", *_ID_NAMES)]
        if name == "covar" and categorical:
            options["categorical"] = [*convert(options.get("categorical"), Names), *categorical]
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(table, text, pyarrow.csv.WriteOptions(delimiter="\t"))
        options[name] = _stored(folder, name, {".tsv": text.getvalue()})
    for name in (name for name in LISTS if not _is_path(options.get(name))):
        options[name] = _stored(folder, name, {".txt": "".join(f"{item}\n" for item in options[name]).encode()})
    return options


def _stored(folder: Path, stem: str, parts: Mapping[str, Any], write: Callable[[Path], None] | None = None) -> Path:
    """Files that differ in their suffix; `write` makes the first instead. Those that exist keep their time stamps."""
    digest = hashlib.sha256()
    for data in parts.values():
        digest.update(data)
    paths = [folder / f"{stem}-{digest.hexdigest()[:16]}{suffix}" for suffix in parts]

    def store() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for path, data in zip(paths, parts.values(), strict=True):
            if not path.exists():
                draft = path.with_name(f".partial-{os.getpid()}-{path.name}")
                if write and path == paths[0]:
                    write(draft)
                else:
                    draft.write_bytes(data)
                draft.replace(path)

    world().on_first(store)
    return paths[0]


def _has_ids(columns: Iterable[Any]) -> bool:
    return any(str(name).upper().lstrip("#") in _ID_NAMES for name in columns)


def _table(value: Any, option: str, samples: Callable[[], Samples]) -> pa.Table:
    """With an ID column: its own, a data frame's index, or else the genotypes' IDs, row for row."""
    stem = TABLES[option]
    is_pandas = hasattr(value, "iloc")
    ids: dict[str, Sequence[str]] = {}
    if is_pandas:
        index = value.index
        if value.ndim == 1:
            value = value.to_frame(stem + "1" if value.name is None else value.name)
        if not _has_ids(value.columns):
            if index.nlevels == 1 and (index.name is not None or index.dtype.kind not in "iu"):
                ids = {"IID": list(map(str, index))}
            elif index.nlevels > 1 or not np.array_equal(index, np.arange(len(index))):
                raise GwasError(f"{option}: its index may be IDs or row numbers; name it IID, or add an IID column")
    try:
        if is_pandas:
            table = pa.Table.from_pandas(value.rename(columns=str), preserve_index=False)
        elif isinstance(value, Mapping) or hasattr(value, "__arrow_c_stream__"):
            table = pa.table(value)
        else:
            rows: np.ndarray = np.atleast_2d(np.ma.filled(np.ma.asarray(value, float), np.nan).T)
            table = pa.table({f"{stem}{c + 1}": column for c, column in enumerate(rows)})
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise GwasError(f"{option}: not a path, an array or a table: {error}") from None
    table = table.cast(pa.schema([f.with_type(pa.int8()) if f.type == pa.bool_() else f for f in table.schema]))
    if not ids and not _has_ids(table.column_names):
        if len(table) != len(samples()):
            raise GwasError(f"{option} has {len(table):,} rows and no IDs, but there are {len(samples()):,} samples")
        ids = {"IID": samples().iid}
        if fid := samples().fid:
            ids["FID"] = fid
    for name, column in ids.items():
        table = table.add_column(0, name, pa.array(column))
    return table


def _lines(count: int, **columns: Any) -> bytes:
    cells = []
    for name, values in columns.items():
        if np.ndim(values) and np.shape(values) != (count,):
            raise GwasError(f"the genotypes' shape calls for {count:,} of `{name}`, not {np.shape(values)}")
        cells.append([str(value) for value in np.broadcast_to(values, count).tolist()])
        if bad := [cell for cell in cells[-1] if len(cell.split()) != 1]:
            raise GwasError(f"`{name}` must not be empty or hold spaces, as in {few(list(map(repr, bad)), 2)}")
    return "".join("\t".join(row) + "\n" for row in zip(*cells, strict=True)).encode()


def _write_cohort(cohort: Cohort, folder: Path) -> Path:
    """As a .bed if all are hard calls, and else as a .pgen."""
    given: Any = cohort.dosages
    try:
        dosages = np.asarray(given.astype(np.float32).filled(np.nan) if hasattr(given, "filled") else given)
        dosages = dosages if dosages.dtype.kind in "fiu" else dosages.astype(np.float32)
        n_samples, n_variants = dosages.shape
        outside = np.fmin.reduce(dosages, None) < 0 or np.fmax.reduce(dosages, None) > 2
    except (TypeError, ValueError) as error:
        raise GwasError(f"geno: not paths, or a matrix of samples by variants: {error}") from None
    if outside:
        raise GwasError("geno: dosages must be from 0 to 2, with NaN where missing")
    numbers = np.arange(1, n_variants + 1)
    if hasattr(given, "iloc"):
        default_rsid, default_ids = given.columns, given.index
    else:
        default_rsid, default_ids = np.char.add("v", numbers.astype(str)), np.arange(n_samples)
    rsid = default_rsid if cohort.rsid is None else cohort.rsid
    ids = default_ids if cohort.samples is None else cohort.samples
    position = numbers if cohort.position is None else cohort.position
    bim = _lines(
        n_variants, chromosome=cohort.chromosome, rsid=rsid, cm=0, position=position, alt=cohort.alt, ref=cohort.ref
    )
    fam = _lines(n_samples, family=0, samples=ids, father=0, mother=0, sex=0, trait=_PLINK_MISSING)
    others = {".bim": bim, ".fam": fam}
    step = max(1, _GENOTYPES_A_RUN // n_samples)
    runs = [dosages[:, start : start + step].T for start in range(0, n_variants, step)]
    if not any((np.abs(np.rint(run) - run) > 0).any() for run in runs if run.dtype.kind == "f"):
        codes = np.array([HOM_REF, HET, HOM_ALT, MISSING], np.uint8)  # by dosage; fmin turns NaN into 3
        row_bytes = (n_samples + 3) // 4
        rows = (pack(codes[np.fmin(run, 3).astype(np.uint8)])[:, :row_bytes].tobytes() for run in runs)
        return _stored(folder, "geno", {".bed": b"".join([bed.MAGIC, *rows]), **others})

    def floats(run: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.array(run, np.float32, order="C"), copy=False, nan=_PLINK_MISSING)

    def write(path: Path) -> None:
        import pgenlib

        with pgenlib.PgenWriter(bytes(path), n_samples, n_variants, False, dosage_present=True) as file:
            for run in runs:
                file.append_dosages_batch(floats(run))

    digests = b"".join(hashlib.sha256(floats(run).data).digest() for run in runs)
    return _stored(folder, "geno", {".pgen": digests, **others}, write)
