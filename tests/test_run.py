"""Whole runs through the Python API."""

import gzip
import json
import shutil

import h5py
import numpy as np
import pytest
import reference
from support import correlation, read_bed, read_table, run, simulate, value_columns, write_bed, write_table, z_scores

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.mixed import passes


def text(path):
    return gzip.decompress(path.read_bytes())


def step_two(out, model, geno, **options):
    return gwas_mpi.test(model=model, geno=geno, out=out, device="cpu", quiet=True, **options)


def test_tables_and_records(small, small_run):
    table, folder = read_table(small_run.tables["Y1"]), small_run.model.parent
    assert " ".join(table) == (
        "chromosome base_pair_location effect_allele other_allele beta standard_error effect_allele_frequency "
        "p_value neg_log_10_p_value rsid n test mac hwe_p_value"
    )
    dosages, _ = read_bed(small.geno[0])
    assert set(table["effect_allele"]) == {"A"}
    np.testing.assert_allclose(table["effect_allele_frequency"], np.nanmean(dosages, axis=1) / 2, rtol=1e-5)
    np.testing.assert_allclose(table["p_value"], 10 ** -table["neg_log_10_p_value"], rtol=2e-3)
    record = json.loads((folder / "run.json").read_text())
    assert (record["command"], record["ranks"], record["counts"]["variants tested"]) == ("run", 1, 1801)
    assert read_table(folder / "summary.tsv")["trait"].tolist() == ["Y1", "Y2", "Y3"]
    assert not list(folder.glob(".*"))


def test_results_are_the_regression_on_the_stored_loco_residual(small, small_run):
    (dosages, chromosome), y = read_bed(small.geno[0]), read_table(small.pheno)["Y2"]
    with h5py.File(small_run.model) as model:
        covariates = np.vstack([value_columns(small.covar), model["groups/0/components"]])
        per_segment = model["groups/0/loco_components"][:]
        predictions, ratios = model["traits/1/predictions"][:], model["traits/1/variance_ratio"][:]
    for segment in range(5):
        own = chromosome == str(segment + 1)
        expected = reference.score_test(
            dosages[own], y - predictions[segment], np.vstack([covariates, per_segment[segment]])
        )[1] / np.sqrt(ratios[segment])
        np.testing.assert_allclose(z_scores(small_run.tables["Y2"])[own], expected, atol=2e-4, rtol=2e-5)


def test_fit_then_test_is_run_whatever_the_threads(small, small_run, tmp_path):
    gwas_mpi.fit(
        geno=small.geno, pheno=small.pheno, covar=small.covar, out=tmp_path, threads=1, device="cpu", quiet=True
    )
    tested = step_two(tmp_path, tmp_path, small.geno, traits="Y3", threads=1)
    assert list(tested.tables) == ["Y3"]
    assert text(tested.tables["Y3"]) == text(small_run.tables["Y3"])
    assert json.loads((tmp_path / "run.json").read_text())["earlier"]["fit"]["options"]["threads"] == 1


def test_other_genotypes_in_another_order(small, small_run, tmp_path):
    (dosages, chromosome), rng = read_bed(small.geno[0]), np.random.default_rng(0)
    samples, variants = rng.permutation(1210), rng.permutation(1801)[:300]
    wider = np.hstack([dosages, np.zeros((1801, 7))])
    geno = write_bed(tmp_path / "g", wider[variants][:, samples], [f"chr{c}" for c in chromosome[variants]], samples)
    found = z_scores(step_two(tmp_path / "out", small_run.model, geno).tables["Y1"])
    np.testing.assert_allclose(
        found,
        z_scores(small_run.tables["Y1"])[variants[np.argsort(chromosome[variants], kind="stable")]],
        atol=1e-4,
        rtol=2e-5,
    )


def test_a_chromosome_outside_the_model_gets_the_whole_genome_prediction(small, small_run, tmp_path):
    dosages = np.random.default_rng(0).binomial(2, 0.3, (20, 1203)).astype(float)
    found = z_scores(
        step_two(tmp_path / "out", small_run.model, write_bed(tmp_path / "g", dosages, ["X"] * 20)).tables["Y1"]
    )
    with h5py.File(small_run.model) as model:
        residual = model["traits/0/values"][:] - model["traits/0/predictions"][-1]
        covariates = np.vstack([value_columns(small.covar), model["groups/0/loco_components"][-1]])
    assert correlation(found, reference.score_test(dosages, residual, covariates)[1]) > 0.999


def test_awkward_traits_among_others(small, small_run, tmp_path):
    (dosages, _), rng, y = read_bed(small.geno[0]), np.random.default_rng(0), read_table(small.pheno)["Y1"]
    hit = int(np.nanvar(dosages, axis=1).argmax())
    columns = {
        "../x": 1e6 + 1e-3 * y,
        "holes": np.where(rng.random(1203) < 0.2, np.nan, y),
        "few": np.where(np.arange(1203) < 300, y, np.nan),
        "strong": reference.centred(dosages)[hit] + 0.01 * rng.standard_normal(1203),
        "constant": np.ones(1203) * 7,
        "empty": np.full(1203, np.nan),
        "covariate": value_columns(small.covar)[1],
    }
    result = run(tmp_path / "out", geno=small.geno, pheno=write_table(tmp_path / "p", columns), covar=small.covar)
    assert set(result.failed) == {"constant", "empty", "covariate"}
    assert all(path.parent == tmp_path / "out" for path in result.tables.values())
    alone, rescaled = read_table(small_run.tables["Y1"]), read_table(result.tables["../x"])
    # Rounding can send one chromosome's fit to another local optimum.
    z = z_scores(result.tables["../x"]), z_scores(small_run.tables["Y1"])
    assert correlation(*z) > 0.9995
    assert np.nanmedian(np.abs(z[0] - z[1])) < 0.01
    assert np.nanmedian(rescaled["standard_error"] / alone["standard_error"]) == pytest.approx(1e-3, rel=0.01)
    assert correlation(z_scores(result.tables["holes"]), z_scores(small_run.tables["Y1"])) > 0.9
    assert read_table(result.tables["few"])["n"].max() == 300
    strong = read_table(result.tables["strong"])
    assert strong["neg_log_10_p_value"][hit] > 100
    assert strong["beta"][hit] == pytest.approx(1, rel=0.05)
    assert np.nanmin(strong["p_value"]) > 0


def test_a_trait_with_no_held_out_gain_gets_no_predictor(tmp_path):
    small = simulate(tmp_path / "study", samples=1203, variants=1801, populations=1, siblings=0)
    noise = np.random.default_rng(1).standard_normal((6, 1203))
    result = run(
        tmp_path / "out", geno=small.geno, pheno=write_table(tmp_path / "p", {f"N{i}": y for i, y in enumerate(noise)})
    )
    plain = [summary for summary in result.traits.values() if summary.held_out_r2 <= 0]
    assert len(plain) >= 2
    assert all(summary.sparsity is None and summary.response == 1 for summary in plain)
    expected = reference.score_test(read_bed(small.geno[0])[0], noise[int(plain[0].trait[1])], np.zeros((0, 1203)))[1]
    assert correlation(z_scores(result.tables[plain[0].trait]), expected) > 0.99


def test_a_tiny_cohort_with_awkward_variants_and_covariates(tmp_path):
    rng = np.random.default_rng(0)
    dosages, sex = rng.binomial(2, 0.4, (9, 41)).astype(float), rng.integers(2, size=41)
    dosages[0], dosages[1], dosages[2] = 0, 2 * sex, np.nan
    covar = write_table(tmp_path / "c", {"sex": sex, "twin": 1 - sex, "same": np.ones(41)})
    geno = write_bed(tmp_path / "g", dosages, [1, 1, 1, 1, 1, 2, 2, 1, 0])
    result = run(
        tmp_path / "out", geno=geno, pheno=write_table(tmp_path / "p", {"y": rng.standard_normal(41)}), covar=covar
    )
    assert np.isnan(z_scores(result.tables["y"])).tolist() == [False] + [True] * 3 + [False] * 5
    log = (tmp_path / "out/run.log").read_text()
    assert "y: dropped constant or collinear covariates twin, same" in log
    assert "6 in the model; 1 of those explained by the covariates" in log


def test_a_fit_that_does_not_converge_is_not_tested(small, tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "MAX_PASSES", 1)
    result = run(tmp_path, geno=small.geno, pheno=small.pheno, traits="Y1")
    assert (result.failed, result.tables) == ({"Y1": "its fit did not converge"}, {})


def test_one_chromosome_is_refused(small, tmp_path):
    geno = write_bed(tmp_path / "g", read_bed(small.geno[0])[0][:50], [7] * 50)
    with pytest.raises(GwasError, match=r"on 1 chromosome\(s\) \(7\)"):
        run(tmp_path / "out", geno=geno, pheno=small.pheno)


def test_other_results_are_not_overwritten(small, tmp_path):
    inputs = {"geno": small.geno, "pheno": small.pheno, "traits": "Y1"}
    before = text(run(tmp_path, **inputs).tables["Y1"])
    assert text(run(tmp_path, **inputs).tables["Y1"]) == before
    with pytest.raises(GwasError, match=r"holds model\.h5.* --overwrite"):
        run(tmp_path, **inputs, covar=small.covar)
    assert text(tmp_path / "Y1.assoc.tsv.gz") == before
    assert text(run(tmp_path, **inputs, covar=small.covar, overwrite=True).tables["Y1"]) != before


def test_a_full_disk_leaves_no_partial_table(small, small_run, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("gwas_mpi.io.results.writing.RowWriter.tables", full)
    with pytest.raises(OSError, match="No space"):
        step_two(tmp_path, small_run.model, small.geno)
    assert [path.name for path in tmp_path.iterdir()] == ["run.log"]


def test_a_model_that_cannot_be_used_is_named(small, small_run, tmp_path):
    path = tmp_path / "model.h5"
    with pytest.raises(GwasError, match="does not exist"):
        step_two(tmp_path, tmp_path, small.geno)
    path.write_bytes(small_run.model.read_bytes()[:5000])
    with pytest.raises(GwasError, match=r"model\.h5: damaged"):
        step_two(tmp_path, path, small.geno)
    shutil.copy(small_run.model, path)
    with pytest.raises(GwasError, match="has no trait bmi; it has Y1, Y2, Y3"):
        step_two(tmp_path, path, small.geno, traits="bmi")
    with h5py.File(path, "r+") as model:
        model.attrs["version"] = 99
    with pytest.raises(GwasError, match="format 99 is newer"):
        step_two(tmp_path, path, small.geno)
