"""Several layouts from one pass, and REGENIE's HTP."""

import gzip
import shlex

import numpy as np
import pytest
from bgen_files import certain, write_probabilities
from scipy import stats
from support import cli, read_table, write_bed, write_table

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.io.results import reading
from gwas_mpi.io.results.associations import LAYOUTS, association_files
from gwas_mpi.options import gwas

CPU = {"device": "cpu", "quiet": True}


@pytest.fixture(scope="module")
def messy(tmp_path_factory):
    """Chromosomes that each layout names and sorts in its own way, and variants that GWAS-SSF cannot hold."""
    folder, rng = tmp_path_factory.mktemp("messy"), np.random.default_rng(0)
    dosages = rng.binomial(2, 0.3, (80, 200)).astype(float)
    dosages[8], chromosomes = 0, ["chr10", "X", "Y", "0", "XY", "MT", "scaffold2", "scaffold1"] * 10
    dosages[rng.random(dosages.shape) < 0.02] = np.nan
    write_bed(folder / "g", dosages, chromosomes)
    rows = (f"{chromosomes[j]} rs{j} 0 {1000 - j} {'I' if j == 16 else 'A'} G\n" for j in range(80))
    (folder / "g.bim").write_text("".join(rows))
    traits = {"y": rng.standard_normal(200), "z": rng.standard_normal(200), "a/b": rng.integers(2, size=200)}
    return {"no_model": True, "geno": folder / "g", "pheno": write_table(folder / "p", traits), **CPU}


def same_tables(found, expected):
    assert [path.name for path in found.values()] == [path.name for path in expected.values()]
    for trait, path in found.items():
        assert reading.read_table(path).equals(reading.read_table(expected[trait]))


@pytest.mark.parametrize("formats", [list(LAYOUTS), ["ssf", "native"], ["htp", "parquet"], ["ssf", "regenie"]])
def test_each_table_is_the_one_that_its_layout_gives_alone(messy, tmp_path, formats):
    result = gwas_mpi.test(**messy, format=formats, out=tmp_path / "all")
    for name in formats:
        same_tables(result.tables_in(name), gwas_mpi.test(**messy, format=name, out=tmp_path / name).tables)
    assert result.tables == association_files(tmp_path / "all")
    assert len(result.to_pandas("y")) == 80
    # 30 variants are on no human chromosome, one has no result, and one has the allele I.
    assert ("96 rows that the .ssf.tsv.gz" in (tmp_path / "all/run.log").read_text()) == ("ssf" in formats)


def test_an_array_and_two_ranks_write_every_layout(messy, tmp_path):
    whole = gwas_mpi.test(**messy, format="ssf,htp", out=tmp_path / "whole")
    for task in ("1/2", "2/2"):
        gwas_mpi.test(**messy, format=["htp", "ssf"] if task == "1/2" else "ssf,htp", task=task, out=tmp_path / "parts")
    merged = gwas_mpi.merge(out=tmp_path / "parts", **CPU)
    inputs = ["--no-model", "--geno", messy["geno"], "--pheno", messy["pheno"], "--device", "cpu", "--threads", 1]
    done = cli("test", *inputs, "--format", "ssf,htp", "--out", tmp_path / "ranks", ranks=2)
    assert done.returncode == 0, done.stderr
    for name in ("ssf", "htp"):
        expected = whole.tables_in(name)
        same_tables(merged.tables_in(name), expected)
        same_tables({trait: tmp_path / "ranks" / path.name for trait, path in expected.items()}, expected)
    with pytest.raises(GwasError, match="add parquet to --format"):
        merged.tables_in("parquet")


def test_job_scripts_pass_the_formats_on(small, tmp_path):
    result = gwas_mpi.slurm(
        geno=small.geno, pheno=small.pheno, format=["ssf", "htp"], cohort="A B", out=tmp_path, **CPU
    )
    assert {"--format=htp,ssf", "--cohort=A B"} <= set(shlex.split(result.scripts["test"].read_text(), comments=True))


def test_one_format_keeps_its_fingerprint():
    released = "Testing(correction='firth', weights=None, chr=(), region=None, min_mac=0, min_maf=0.0"
    assert gwas.Testing(format=["native"]).identity() == gwas.Testing(format="native").identity() == released + ")"
    assert gwas.Testing(format=["ssf", "ssf"]).identity() == released + ", format='ssf')"
    assert tuple(LAYOUTS) == gwas.FORMATS


@pytest.mark.parametrize("formats", ["", "ssf,csv", []])
def test_an_unknown_format_is_refused(formats):
    with pytest.raises(GwasError, match="--format must be one or more of native, parquet"):
        gwas.Testing(format=formats)


def test_gwas_ssf_marks_missing_numbers_in_its_own_way(messy, tmp_path):
    table = read_table(gwas_mpi.test(**messy, format="ssf", out=tmp_path).tables["a/b"])
    is_on_x = table["base_pair_location"] % 8 == 7  # and the file gives no sexes
    assert ((table["hwe_p_value"] == "#NA") == ((table["chromosome"] > 23) | is_on_x)).all()
    assert b"\tNA" not in gzip.decompress(next(tmp_path.glob("a_b*.gz")).read_bytes())


@pytest.mark.parametrize("has_dosages", [False, True])
def test_the_htp_text(tmp_path, has_dosages):
    rng = np.random.default_rng(0)
    dosages = rng.binomial(2, 0.3, (6, 300)).astype(float)
    y = rng.standard_normal(300) + dosages[0]
    dosages[rng.random(dosages.shape) < 0.05] = np.nan
    dosages[5], chromosomes = 0, [1] * 5 + ["X"]
    if has_dosages:
        geno = write_probabilities(tmp_path / "g.bgen", certain(dosages), chromosomes)
    else:
        geno = write_bed(tmp_path / "g", dosages, chromosomes)
    pheno = write_table(tmp_path / "p", {"größe": y, "ill": 1 * (y > 1)})
    options = {"format": "native,htp", "cohort": "My\tstudy", "correction": "spa"}
    result = gwas_mpi.test(no_model=True, geno=geno, pheno=pheno, out=tmp_path / "o", **options, **CPU)
    for trait, model, groups in (("größe", "ADD-LR", [y == y]), ("ill", "ADD-SPA", [y > 1, y <= 1])):
        table, native = read_table(result.tables_in("htp")[trait]), read_table(result.tables[trait])
        assert " ".join(table) == (
            "Name Chr Pos Ref Alt Trait Cohort Model Effect LCI_Effect UCI_Effect Pval AAF Num_Cases Cases_Ref "
            "Cases_Het Cases_Alt Num_Controls Controls_Ref Controls_Het Controls_Alt Info"
        )
        columns = list(table.values())
        assert [column[5] for column in columns[:8]] == ["v5", 23, 6000, "G", "A", trait, "My study", model]
        beta, error = native["beta"], native["standard_error"]
        limits = beta + np.outer(stats.norm.ppf([0.5, 0.025, 0.975]), error)
        np.testing.assert_allclose(np.log(columns[8:11]) if trait == "ill" else columns[8:11], limits, atol=2e-5)
        counts = np.full((8, 6), np.nan)
        for g, group in enumerate(groups):
            own = [(dosages[:, group] == copies).sum(axis=1) for copies in range(3)]
            counts[4 * g : 4 * g + 4] = [sum(own), *own]
        np.testing.assert_array_equal(columns[13:21], counts)
        expected = {"REGENIE_BETA": beta} if trait == "ill" else {}
        expected |= {"REGENIE_SE": error} | ({"INFO": native["info"]} if has_dosages else {})
        expected |= {"MAC": native["mac"], "SCORE": beta / error**2, "SKATV": error**-2}
        expected["LOG10P"] = native["neg_log_10_p_value"]
        for j, text in enumerate(table["Info"]):
            info = dict(entry.split("=") for entry in text.replace("=NA", "=nan").split(";"))
            assert list(info) == list(expected)
            np.testing.assert_allclose([*map(float, info.values())], [v[j] for v in expected.values()], rtol=3e-5)
        read_back = reading.read_table(result.tables_in("htp")[trait])
        assert ("info" in read_back.column_names) == has_dosages
        for name in read_back.column_names[1:]:
            np.testing.assert_array_equal(read_back[name].to_numpy(), native[name])


def test_report_and_finemap_take_htp_tables(small, small_run, tmp_path):
    found = []
    for name in ("native", "htp,ssf"):
        out = tmp_path / name
        result = gwas_mpi.test(model=small_run.model, geno=small.geno, traits="Y1", format=name, out=out, **CPU)
        loci = read_table(gwas_mpi.report(out=out, locus_plots=0, **CPU).loci)
        mapped = gwas_mpi.finemap(hits=out, geno=small.geno, method="susie", out=tmp_path / f"{name}-fine", **CPU)
        found.append((loci, read_table(mapped.tables["Y1"])))
    assert len(found[0][0]["rsid"])
    np.testing.assert_equal(*found)
    assert set(read_table(result.tables["Y1"])["Model"]) == {"ADD-WGR-LR"}
