"""Filters of samples and variants, and the inverse-normal transform."""

import gzip

import numpy as np
import pytest
from scipy.stats import norm, rankdata
from support import read_bed, read_table, run, write_bed, write_table

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.io.tables.lists import read_sample_list
from gwas_mpi.io.tables.samples import Samples


def lines(path):
    return gzip.decompress(path.read_bytes()).decode().splitlines()[1:]


def listing(path, names):
    path.write_text("".join(f"{name}\n" for name in names))
    return path


def step_two(out, small, small_run, **options):
    return gwas_mpi.test(model=small_run.model, geno=small.geno, out=out, device="cpu", quiet=True, **options)


@pytest.mark.parametrize("text", ["a\nc\n", "#FID IID\nf a\ng\tc\n\n", 'IID\r\n"a"\r\n"c"\r\nc\r\n', "f, a\ng;c;\n"])
def test_sample_lists(tmp_path, text):
    (tmp_path / "u").write_text(text)
    samples = Samples("fam", ["a", "b", "c"], ["f", "f", "g"])
    assert read_sample_list(tmp_path / "u", samples).tolist() == [True, False, True]


def test_filters_give_the_results_of_files_that_hold_no_more(small, tmp_path):
    dosages, chromosome = read_bed(small.geno[0])
    whole = write_bed(tmp_path / "whole", dosages, chromosome)
    samples, variants = np.arange(100, 1100), np.setdiff1d(np.arange(1500), np.arange(0, 1500, 7))
    part = write_bed(
        tmp_path / "part", dosages[variants][:, samples], chromosome[variants], samples, [f"v{j}" for j in variants]
    )
    filters = {
        "keep": [f"S{i + 1}" for i in range(1100)],
        "remove": [f"0 S{i + 1}" for i in range(100)],
        "extract": [f"v{j}" for j in range(1500)],
        "exclude": [f"v{j}" for j in range(0, 1801, 7)],
    }
    inputs = {"pheno": small.pheno, "covar": small.covar, "traits": "Y1"}
    found = run(
        tmp_path / "a", geno=whole, **inputs, **{name: listing(tmp_path / name, ids) for name, ids in filters.items()}
    )
    found, expected = read_table(found.tables["Y1"]), read_table(run(tmp_path / "b", geno=part, **inputs).tables["Y1"])
    for column in ("rsid", "n", "beta", "standard_error"):
        np.testing.assert_array_equal(found[column], expected[column])
    log = (tmp_path / "a/run.log").read_text()
    assert "1,100 samples after --keep; 1,000 samples after --remove" in log
    assert "1,500 variants after --extract; 1,285 variants after --exclude" in log


def test_step_two_chooses_rows(small, small_run, tmp_path):
    table, rows = read_table(small_run.tables["Y1"]), np.array(lines(small_run.tables["Y1"]))
    maf = np.minimum(table["effect_allele_frequency"], 1 - table["effect_allele_frequency"])
    position, chromosome = table["base_pair_location"], table["chromosome"]
    cases = [
        ({"chr": "chr2,05"}, np.isin(chromosome, [2, 5])),
        ({"region": "3:10,000,000-40000000"}, (chromosome == 3) & (position >= 1e7) & (position <= 4e7)),
        ({"min_maf": 0.2}, maf >= 0.2),
        ({"min_mac": 100}, np.rint(2 * table["n"] * maf) >= 100),
        ({"min_mac": 10_000}, maf > 1),
    ]
    for i, (options, kept) in enumerate(cases):
        assert lines(step_two(tmp_path / str(i), small, small_run, **options).tables["Y1"]) == rows[kept].tolist()
    assert f"{(maf < 0.2).sum():,} variants too rare for Y1" in (tmp_path / "2/run.log").read_text()
    fewer = step_two(tmp_path / "fewer", small, small_run, remove=listing(tmp_path / "r", ["S1", "S2", "S3"]))
    assert read_table(fewer.tables["Y1"])["n"].max() <= 1200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chr": "X"}, "no chromosome X; they have 1, 2, 3, 4, 5"),
        ({"region": "2:1-2"}, "holds no variant; that chromosome's run from"),
        ({"region": "2"}, "must look like"),
        ({"region": "2:1-999999999", "chr": "1"}, "--region leaves no variants"),
    ],
)
def test_an_empty_choice_is_refused_before_the_fit(small, tmp_path, options, message):
    with pytest.raises(GwasError, match=message):
        run(tmp_path, geno=small.geno, pheno=small.pheno, **options)
    assert not (tmp_path / "model.h5").exists()


def test_inverse_normal_ranks_the_analysed_samples(small, tmp_path):
    skewed = np.exp(read_table(small.pheno)["Y1"]).round(1)  # with ties
    skewed[:50] = np.nan
    removed = listing(tmp_path / "r", [f"S{i + 1}" for i in range(100)])
    scores = np.concatenate([np.full(100, np.nan), norm.ppf((rankdata(skewed[100:]) - 0.375) / (1103 + 0.25))])
    found = run(
        tmp_path / "a",
        geno=small.geno,
        pheno=write_table(tmp_path / "p", {"y": skewed}),
        remove=removed,
        inverse_normal=True,
    )
    expected = run(tmp_path / "b", geno=small.geno, pheno=write_table(tmp_path / "q", {"y": scores}))
    np.testing.assert_allclose(*(read_table(result.tables["y"])["beta"] for result in (found, expected)), atol=1e-4)
