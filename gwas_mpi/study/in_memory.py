"""Arrays, data frames and pipes as inputs. Each is written once, under a name made from its contents, as a file."""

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
from numpy.typing import ArrayLike

from gwas_mpi.backend.layout import HET, HOM_ALT, HOM_REF, MISSING, pack
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes import bed
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.options.common import Genotypes
from gwas_mpi.parallel import world
from gwas_mpi.study.data_frames import is_frame, list_text, table_text

GENOTYPES = ("geno", "test_geno")
TABLES = {"pheno": "Y", "covar": "C", "weights": "weight"}
"""With the stem of an unnamed column."""
LISTS = ("keep", "remove", "extract", "exclude", "unrelated")
_OTHER_TEXTS = ("kinship", "groups", "sample")
_TEXT_SUFFIXES = (".txt", ".tsv", ".csv", ".gz", ".list", ".snplist")
"""A list of words that end so is of files, and not of IDs."""
_PIPE_BYTES = 2**20
"""Copied at a time."""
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

    for name in (*TABLES, *LISTS, *_OTHER_TEXTS):
        if options.get(name) is None:
            continue
        files = []
        for value in _several(options[name], name in TABLES):
            if _is_path(value):
                files.append(world().on_first(functools.partial(_spooled, Path(value), folder, name)))
            elif name in TABLES:
                files.append(_stored(folder, name, {".tsv": table_text(value, name, TABLES[name], options, samples)}))
            else:
                files.append(_stored(folder, name, {".txt": list_text(value, name)}))
        options[name] = files[0] if len(files) == 1 else files
    return options


def _several(value: Any, is_table: bool) -> Sequence[Any]:
    """The files or data frames of a list of them; anything else is one input."""
    if not isinstance(value, list | tuple) or not value:
        return [value]
    if is_table:
        return value if all(item is not None and (_is_path(item) or is_frame(item)) for item in value) else [value]
    if not all(isinstance(item, str | os.PathLike) for item in value):
        return [value]
    is_named = any(not isinstance(item, str) or item.endswith(_TEXT_SUFFIXES) for item in value)
    return value if is_named or all(os.path.isfile(item) for item in value) else [value]  # noqa: PTH113 (IDs can be long)


def _spooled(path: Path, folder: Path, stem: str) -> Path:
    """A pipe's contents as a file, since they are read more than once, and by every rank. Any other path as it is."""
    if not path.is_fifo():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    draft = folder / f".partial-{os.getpid()}-{stem}"
    with path.open("rb") as pipe, draft.open("wb") as file:
        while data := pipe.read(_PIPE_BYTES):
            digest.update(data)
            file.write(data)
    copy = folder / f"{stem}-{digest.hexdigest()[:16]}{path.suffix or '.txt'}"
    if copy.exists():
        draft.unlink()
        return copy
    return draft.replace(copy)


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
