"""Commands that are given the same study take the same samples, variants and null models from it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from bgen_files import certain, write_probabilities
from support import read_table, write_bed, write_table, z_scores

import gwas_mpi

QUIET = {"device": "cpu", "quiet": True}


@pytest.fixture
def sexed(tmp_path):
    """A trait that differs by sex, and null variants on X whose dosages do too: males are coded 0 or 2."""
    rng = np.random.default_rng(1)
    male = rng.random(2000) < 0.5
    dosages = np.where(male, 2 * rng.binomial(1, 0.3, (40, 2000)), rng.binomial(2, 0.3, (40, 2000)))
    dosages[0] = np.where(male, 2 * rng.binomial(1, 0.6, 2000), dosages[0])
    geno = write_bed(tmp_path / "x", dosages.astype(float), ["X"] * 40)
    Path(f"{geno}.fam").write_text("".join(f"0 S{i + 1} 0 0 {2 - is_male} -9\n" for i, is_male in enumerate(male)))
    return {"geno": geno, "pheno": write_table(tmp_path / "y.tsv", {"y": male + rng.normal(size=2000)})} | QUIET


def test_finemap_adjusts_x_for_sex_as_test_does(sexed):
    tested = read_table(gwas_mpi.test(**sexed, no_model=True).tables["y"])
    mapped = gwas_mpi.finemap(**sexed, region="X:1-99000000")
    assert mapped.sets["y"].read_text().count("\n") == 1
    found = read_table(mapped.tables["y"])["neg_log_10_p_value"]
    np.testing.assert_allclose(found, tested["neg_log_10_p_value"], atol=0.01)


def test_permute_adjusts_x_for_sex_as_test_does(sexed):
    tested = gwas_mpi.test(**sexed, no_model=True)
    permuted = read_table(gwas_mpi.permute(**sexed, replicates=50, no_ancestry=True, no_relatives=True).tables["y"])
    np.testing.assert_allclose(permuted["z"], z_scores(tested.tables["y"]), atol=0.01)


def test_a_model_s_trait_is_checked_again_when_filters_take_its_cases(small, tmp_path):
    status = np.arange(1203) < 400
    pheno = write_table(tmp_path / "y.tsv", {"ill": status.astype(int), "height": read_table(small.pheno)["Y1"]})
    model = gwas_mpi.fit(geno=small.geno, pheno=pheno, **QUIET).model
    two_cases = {"geno": small.geno, "keep": [f"S{i + 1}" for i in range(398, 1203)]} | QUIET
    results = [
        gwas_mpi.test(**two_cases, model=model),
        gwas_mpi.test(**two_cases, pheno=pheno, no_model=True),
        gwas_mpi.finemap(**two_cases, model=model, region="1:1-5000000"),
    ]
    for result in results:
        assert list(result.tables) == ["height"]
        assert result.failed == results[1].failed
        assert "2 cases" in result.failed["ill"]


def test_finemap_finds_a_relative_model_from_another_folder(small, small_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(small_run.model.parent, "step1")
    gwas_mpi.test(geno=small.geno, model="step1", traits="Y1", out="step2", **QUIET)
    expected = gwas_mpi.finemap(geno=small.geno, hits="step2", **QUIET).tables["Y1"]
    monkeypatch.chdir(tmp_path.parent)
    found = gwas_mpi.finemap(geno=small.geno, hits=tmp_path / "step2", **QUIET).tables["Y1"]
    assert found.read_bytes() == expected.read_bytes()


@pytest.mark.parametrize("layout", ["native", "ssf"])
def test_finemap_takes_the_filters_of_its_hits(tmp_path, monkeypatch, layout):
    rng = np.random.default_rng(2)
    calls = rng.binomial(2, np.where(np.arange(12) == 3, 0.005, 0.3)[:, None], (12, 600)).astype(float)
    probabilities = certain(calls)
    probabilities[5] = 0.2 * probabilities[5] + 0.8 * np.array([0.5, 0.4, 0.1])
    monkeypatch.chdir(tmp_path)
    geno = write_probabilities(tmp_path / "g.bgen", probabilities, ["chr1"] * 12)
    pheno = write_table(tmp_path / "y.tsv", {"y": calls[0] + rng.normal(size=600)})
    Path("withdrawn.txt").write_text("".join(f"S{i + 1}\n" for i in range(100)))
    Path("failed.txt").write_text("v7\n")
    filters = {"remove": "withdrawn.txt", "exclude": "failed.txt", "min_mac": 20, "min_info": 0.8}
    inputs = {"geno": geno, "pheno": pheno, "no_model": True} | QUIET
    gwas_mpi.test(**inputs, **filters, format=layout, out="hits")
    monkeypatch.chdir(tmp_path.parent)

    table = read_table(gwas_mpi.finemap(**inputs, hits=tmp_path / "hits").tables["y"])
    assert table["rsid"].tolist() == [f"v{j}" for j in range(12) if j not in (3, 5, 7)]
    assert set(table["n"]) == {500}
    table = read_table(gwas_mpi.finemap(**inputs, hits=tmp_path / "hits", remove=["S1"]).tables["y"])
    assert set(table["n"]) == {599}
    (tmp_path / "withdrawn.txt").unlink()
    with pytest.raises(gwas_mpi.GwasError, match=r"tested with --remove .*withdrawn.txt, which is gone"):
        gwas_mpi.finemap(**inputs, hits=tmp_path / "hits")


def test_a_variant_too_rare_for_the_hits_has_no_effect(small, small_run, tmp_path):
    gwas_mpi.test(geno=small.geno, model=small_run.model, traits="Y1", min_maf=0.2, out=tmp_path, **QUIET)
    table = read_table(gwas_mpi.finemap(geno=small.geno, hits=tmp_path, flank=5_000_000, **QUIET).tables["Y1"])
    is_rare = np.abs(table["effect_allele_frequency"] - 0.5) > 0.3
    assert is_rare.any()
    assert not table["pip"][is_rare].any()
    assert table["pip"][~is_rare].max() > 0.5
