import gzip
import struct

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gwas_mpi.core.schema import Kind
from gwas_mpi.io.results import writing
from gwas_mpi.io.results.associations import LAYOUTS, LEADING, TableMetadata
from gwas_mpi.io.results.reading import read_table
from gwas_mpi.io.tables.variants import Variants
from gwas_mpi.options import gwas


def writer(n):
    text = pa.array(["x"] * n, pa.large_string())
    return writing.RowWriter(Variants(text, pa.array([99_000_000] * n), text, text, text))


@settings(max_examples=200)
@given(st.lists(st.floats(-1e300, 1e300).filter(lambda x: x == 0 or abs(x) >= 1e-300), min_size=1, max_size=20))
@example([0.0, 1.0, -0.5, 999999.5, 99999.95, 1e-4, 9.999999e-5, 1e-300, 123456.0, 100000.0, 1e6, 0.1 + 0.2])
def test_floats_keep_six_digits(values):
    lines = gzip.decompress(writer(len(values)).rows([np.array(values)])).decode().splitlines()
    for line, value in zip(lines, values, strict=True):
        cell = line.split("\t")[4]
        assert abs(float(cell) - value) <= 5.001e-6 * abs(value)
        assert len(cell) <= len(f"{float(cell):.6g}")


def test_numbers_are_written_as_printf_writes_them():
    rng = np.random.default_rng(0)
    exponents = np.concatenate([np.arange(-300, 309), rng.integers(-7, 8, 5000)])
    mantissas = rng.uniform(1, 1.7, len(exponents)), rng.integers(-179, 180, len(exponents)) / 100, 1, 0.99999999
    values = np.concatenate([mantissa * 10.0**exponents for mantissa in mantissas])
    counts = rng.integers(2**53, size=len(values)) // 10 ** rng.integers(17, size=len(values))
    counts[:16] = (-10) ** np.arange(16)
    lines = gzip.decompress(writer(len(values)).rows([values], [counts])).decode().splitlines()
    assert lines == [f"x\t99000000\tx\tx\t{value:.6g}\tx\t{count}" for value, count in zip(values, counts, strict=True)]


def test_a_row():
    rows = writer(2).rows([np.array([np.nan, 1.25e-7])], [np.array([0, 12_345_678]), np.array([b"score", b"spa"])])
    assert (
        gzip.decompress(rows) == b"x\t99000000\tx\tx\tNA\tx\t0\tscore\nx\t99000000\tx\tx\t1.25e-07\tx\t12345678\tspa\n"
    )


def test_blocks_carry_their_sizes_as_bgzf_asks():
    text = np.random.default_rng(0).bytes(200_000)
    data, at, sizes = writing.compress(text) + writing.END_OF_FILE, 0, []
    while at < len(data):
        assert data[at + 12 : at + 14] == b"BC"
        sizes.append(struct.unpack_from("<H", data, at + 16)[0] + 1)
        at += sizes[-1]
    assert (at, len(sizes), sizes[-1]) == (len(data), 5, 28)
    assert gzip.decompress(data) == text


@given(st.lists(st.text(min_size=1, max_size=300), unique=True))
@example(["a/b", "a_b", "../x", "<b>", "BMI", "bmi", ".", "-rf"])
def test_file_names_are_safe_and_distinct(names):
    stems = writing.file_names(names, "").values()
    assert len({stem.lower() for stem in stems}) == len(names)
    assert all(stem[0] not in ".-" and not set(stem) & set("/\\<>$ \0") and len(stem.encode()) < 200 for stem in stems)


@pytest.mark.parametrize("layout", ["native", "ssf", "parquet"])
def test_a_writer_follows_any_schema(tmp_path, layout):
    schema = {"mask": Kind.TEXT, "rho": Kind.REAL, "n": Kind.COUNT, "method": Kind.TEXT, "p_joint": Kind.P_VALUE}
    own = {
        "p_joint": [1e-200, 0.5],
        "method": [b"davies", b"a"],
        "n": [1_234_567, 0],
        "rho": [0.73, -2.5],
        "mask": [b"lof", b"missense"],
    }
    columns = {name: np.array([values]) for name, values in (own | dict.fromkeys(LEADING, (0.25, 0.5))).items()}
    names, alleles = (pa.array([text] * 2, pa.large_string()) for text in ("1", "A"))
    writer = LAYOUTS[layout](gwas.Testing())
    about = TableMetadata("y", schema, 10, None, has_model=False)
    rows = writer.encoder(Variants(names, pa.array([5, 6]), names, alleles, alleles), [about])
    path = tmp_path / f"y{writer.suffix}"
    writer.write(path, about, rows(columns, np.ones((1, 2), bool)))
    table = read_table(path).to_pydict()
    assert list(table)[-6:] == ["rsid", *schema]
    assert (table["mask"], table["method"], table["n"]) == (["lof", "missense"], ["davies", "a"], own["n"])
    for name in ("rho", "p_joint"):
        np.testing.assert_allclose(table[name], own[name], rtol=1e-6)
