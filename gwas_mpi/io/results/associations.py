"""The layouts of an association table. Each turns runs of rows into bytes, and joins those into a file."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi import __version__
from gwas_mpi.core.schema import Kind, Schema
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.results import htp, writing
from gwas_mpi.io.results.record import read_record
from gwas_mpi.io.tables import chromosomes
from gwas_mpi.io.tables.variants import Variants
from gwas_mpi.options.gwas import Testing

ResultColumns = dict[str, np.ndarray]
"""Results [n_traits, n_variants], under the native table's names: those of `LEADING` and of a test's schema."""
Encoder = Callable[[ResultColumns, np.ndarray], list[bytes]]
"""Gives each trait's bytes, of the rows that a mask keeps."""
LEADING: Schema = {
    "beta": Kind.REAL,
    "standard_error": Kind.REAL,
    "effect_allele_frequency": Kind.REAL,
    "p_value": Kind.P_VALUE,
    "neg_log_10_p_value": Kind.REAL,
}
"""The columns that every test has, between the variant's own and its rsid."""
LEAST_P = 1e-300
"""Smaller p-values are written as this, since other tools read them as 0. neg_log_10_p_value stays exact."""
_TEXT = pa.large_string()
_PARQUET_TYPES = {Kind.REAL: pa.float32(), Kind.P_VALUE: pa.float64(), Kind.COUNT: pa.int32(), Kind.TEXT: pa.string()}
_ROW_GROUP = 2**18
"""Rows: enough to compress well, and few enough for a reader to skip to a region."""


@dataclass(frozen=True)
class TableMetadata:
    """What a table's file says of its trait."""

    trait: str
    schema: Schema
    """Of the columns after `LEADING` and rsid."""
    n: int
    n_cases: int | None
    has_model: bool


class NativeLayout:
    suffix = ".assoc.tsv.gz"
    _hashes_missing = False

    def __init__(self, options: Testing) -> None:
        self._options = options

    def label(self, chromosome: str) -> str:
        """What the table calls a chromosome; empty if it has no name for it."""
        return chromosome

    def check(self, names: Iterable[str]) -> None:
        """Takes note that these are the chromosomes of a genome that is not human, and stops if it cannot."""

    def can_hold(self, variants: Variants) -> np.ndarray:
        return np.ones(len(variants), bool)

    def can_hold_results(self, columns: ResultColumns) -> np.ndarray:
        return np.ones(columns["n"].shape, bool)

    def _labels(self, variants: Variants) -> pa.Array:
        names, chromosome = variants.spellings
        return pa.array([self.label(name) for name in names], _TEXT).take(chromosome)

    def encoder(self, variants: Variants, tables: Sequence[TableMetadata]) -> Encoder:
        """For traits that share a schema."""
        schema = tables[0].schema
        writer = writing.RowWriter(variants, hashes_missing=self._hashes_missing)

        def encode(columns: ResultColumns, kept: np.ndarray) -> list[bytes]:
            return writer.tables([columns[name] for name in LEADING], [columns[name] for name in schema], kept)

        return encode

    def header(self, about: TableMetadata) -> bytes:
        return writing.header([*LEADING, "rsid", *about.schema])

    def write(self, path: Path, about: TableMetadata, runs: Iterable[bytes]) -> None:
        with path.open("wb") as file:
            file.write(self.header(about))
            file.writelines(runs)
            file.write(writing.END_OF_FILE)


class SsfLayout(NativeLayout):
    """Strict GWAS-SSF 1.0, which has no room for a variant without results, a place or nucleotide alleles."""

    suffix = ".ssf.tsv.gz"
    _hashes_missing = True

    def label(self, chromosome: str) -> str:
        return str(chromosomes.human_code(chromosome) or "")

    def check(self, names: Iterable[str]) -> None:
        shown = few(sorted(names, key=chromosomes.genome_order), 30)
        raise GwasError(f"--format ssf numbers chromosomes as in humans, but those of the genotypes are not: {shown}")

    def can_hold(self, variants: Variants) -> np.ndarray:
        names, chromosome = variants.spellings
        valid = np.array([bool(chromosomes.human_code(name)) for name in names])[chromosome]
        for allele in (variants.alt, variants.ref):
            valid &= pc.match_substring_regex(allele, "^[ACGTacgt]+$").to_numpy(zero_copy_only=False)
        return valid & (variants.position.to_numpy() > 0)

    def can_hold_results(self, columns: ResultColumns) -> np.ndarray:
        return np.isfinite(columns["beta"] + columns["standard_error"] + columns["p_value"])

    def encoder(self, variants: Variants, tables: Sequence[TableMetadata]) -> Encoder:
        rsid = pc.if_else(pc.match_substring_regex(variants.rsid, "^rs[0-9]+$"), variants.rsid, "#NA")
        alleles = (pc.ascii_upper(variants.alt), pc.ascii_upper(variants.ref))
        return super().encoder(Variants(self._labels(variants), variants.position, rsid, *alleles), tables)

    def write(self, path: Path, about: TableMetadata, runs: Iterable[bytes]) -> None:
        super().write(path, about, runs)
        with path.open("rb") as file:
            checksum = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        sample: dict[str, object] = {"sample_size": about.n, "case_control_study": about.n_cases is not None}
        if about.n_cases is not None:
            sample |= {"case_count": about.n_cases, "control_count": about.n - about.n_cases}
        entries = {
            "trait_description": [about.trait],
            "genome_assembly": self._options.genome_build,
            "coordinate_system": "1-based",
            "samples": [sample],
            "data_file_name": path.name,
            "file_type": "GWAS-SSF v1.0",
            "data_file_md5sum": checksum,
            "analysis_software": f"gwas-mpi {__version__}",
            "author_notes": f"{self._options.coding} coding",
        }
        # JSON's values are YAML's too.
        lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in entries.items()]
        lines += ["is_harmonised: false", "is_sorted: true", f"date_metadata_last_modified: {date.today()}", ""]
        path.with_name(path.name + "-meta.yaml").write_text("\n".join(lines), encoding="utf-8")


class RegenieLayout(NativeLayout):
    """REGENIE's own columns, whatever the test's."""

    suffix = ".regenie.gz"
    _x_names: tuple[str, ...] = ("X", *chromosomes.PSEUDOAUTOSOMAL)

    def label(self, chromosome: str) -> str:
        name = chromosomes.plain(chromosome)
        if name.isdecimal():
            return name
        return "23" if name in self._x_names else chromosome

    def check(self, names: Iterable[str]) -> None:
        self._x_names = ()

    def encoder(self, variants: Variants, tables: Sequence[TableMetadata]) -> Encoder:
        leading = (self._labels(variants), variants.position, variants.rsid, variants.ref, variants.alt)
        test = pa.repeat(pa.scalar(self._options.coding[:3].upper(), _TEXT), len(variants))
        writer = writing.RowWriter(variants, leading, test, " ")

        def encode(columns: ResultColumns, kept: np.ndarray) -> list[bytes]:
            beta = columns["beta"]
            error = columns["standard_error"]
            extra = np.full(kept.shape, b"NA")
            before = [columns[name] for name in ("effect_allele_frequency", "info", "n") if name in columns]
            return writer.tables(before, [beta, error, (beta / error) ** 2, columns["neg_log_10_p_value"], extra], kept)

        return encode

    def header(self, about: TableMetadata) -> bytes:
        info = "INFO " if "info" in about.schema else ""
        return writing.compress(
            f"CHROM GENPOS ID ALLELE0 ALLELE1 A1FREQ {info}N TEST BETA SE CHISQ LOG10P EXTRA\n".encode()
        )


class HtpLayout(RegenieLayout):
    """What REGENIE writes with --htp."""

    suffix = ".htp.gz"

    def _model(self, about: TableMetadata) -> str:
        test = "LR" if about.n_cases is None else self._options.correction
        return f"{self._options.coding[:3]}{'-WGR' if about.has_model else ''}-{test}".upper()

    def encoder(self, variants: Variants, tables: Sequence[TableMetadata]) -> Encoder:
        leading = (variants.rsid, self._labels(variants), variants.position, variants.ref)
        writer = writing.RowWriter(variants, leading, variants.alt)

        def encode(columns: ResultColumns, trait: int, kept: np.ndarray) -> bytes:
            labels = (tables[trait].trait, self._options.cohort, self._model(tables[trait]))
            cells = htp.cells({name: column[trait] for name, column in columns.items()}, labels)
            joints = ["\t", *(joint for joint, _ in cells)]
            return writer.tables([], [column[None] for _, column in cells], kept[None], joints)[0]

        return lambda columns, kept: [encode(columns, trait, own) for trait, own in enumerate(kept)]

    def header(self, about: TableMetadata) -> bytes:
        return writing.compress(f"{htp.HEADER}\n".encode())


class ParquetLayout(NativeLayout):
    suffix = ".assoc.parquet"

    @staticmethod
    def _schema(own: Schema) -> pa.Schema:
        described = dict.fromkeys(writing.VARIANT_COLUMNS, pa.string()) | {"base_pair_location": pa.int64()}
        results = LEADING | {"rsid": Kind.TEXT} | own
        return pa.schema(described | {name: _PARQUET_TYPES[kind] for name, kind in results.items()})

    def encoder(self, variants: Variants, tables: Sequence[TableMetadata]) -> Encoder:
        fields = self._schema(tables[0].schema)
        described = (variants.chromosome, variants.position, variants.alt, variants.ref)
        shared = dict(zip(writing.VARIANT_COLUMNS, described, strict=True)) | {"rsid": variants.rsid}

        def encode(columns: ResultColumns, trait: int, kept: np.ndarray) -> bytes:
            own = (name for name in fields.names if name not in shared)
            arrays = shared | {name: pa.array(columns[name][trait], from_pandas=True) for name in own}
            rows = pa.record_batch([arrays[f.name].cast(f.type, safe=False) for f in fields], fields).filter(kept)
            plain = rows.serialize()
            return pa.compress(plain, "lz4", asbytes=True) + len(plain).to_bytes(8, "little")

        return lambda columns, kept: [encode(columns, trait, own) for trait, own in enumerate(kept)]

    def write(self, path: Path, about: TableMetadata, runs: Iterable[bytes]) -> None:
        import pyarrow.parquet

        schema = self._schema(about.schema)
        repeating = ["chromosome", "effect_allele", "other_allele"]
        repeating += [name for name, kind in about.schema.items() if kind in (Kind.COUNT, Kind.TEXT)]
        waiting = []
        with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd", use_dictionary=repeating) as file:
            for run in runs:
                plain = pa.decompress(run[:-8], int.from_bytes(run[-8:], "little"), "lz4")
                waiting.append(pa.ipc.read_record_batch(plain, schema))
                if sum(map(len, waiting)) >= _ROW_GROUP:
                    file.write_table(pa.Table.from_batches(waiting))
                    waiting.clear()
            if waiting:
                file.write_table(pa.Table.from_batches(waiting))


LAYOUTS = {
    "native": NativeLayout,
    "parquet": ParquetLayout,
    "regenie": RegenieLayout,
    "htp": HtpLayout,
    "ssf": SsfLayout,
}
"""In the order of `FORMATS`."""


def association_files(folder: Path) -> dict[str, Path]:
    """Each trait's table in the output folder of `run` or `test`; of several layouts, the first of `LAYOUTS`."""
    trait_of = read_record(folder).get("trait_of", {})
    found: dict[str, Path] = {}
    for layout in LAYOUTS.values():
        for path in sorted(folder.glob(f"*{layout.suffix}"), key=lambda path: chromosomes.natural_order(path.name)):
            found.setdefault(trait_of.get(path.name, path.name.removesuffix(layout.suffix)), path)
    return found
