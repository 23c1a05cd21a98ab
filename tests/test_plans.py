"""An analysis plan from one wide table, and options that are given more than once."""

import json
import os
import shlex
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm, rankdata
from support import cli, read_bed, read_table, run, write_table, z_scores

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.options.common import Filters, Tables
from gwas_mpi.study.tables import read_study

CPU = {"device": "cpu", "quiet": True}
N = 1203
IDS = [f"S{i + 1}" for i in range(N)]
PLAN = {"traits": "Height, cm", "covariates": "age,sex,age^2,age:sex,PC1-PC3"}


@pytest.fixture(scope="module")
def frame(small):
    rng = np.random.default_rng(0)
    columns = {"person_id": IDS, "age": rng.integers(40, 70, N), "sex": rng.choice(["F", "M"], N)}
    columns["Height, cm"] = read_table(small.pheno)["Y1"] + 0.1 * columns["age"] * (columns["sex"] == "M")
    columns |= {"PC1": rng.normal(size=N), "notes": rng.choice(np.array(["a, b", 7, 'say "x"\n'], object), N)}
    columns |= {"PC2": rng.normal(size=N), "PC3": rng.normal(size=N), "skewed": rng.lognormal(size=N).round(1)}
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def wide(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("wide") / "study.csv"
    frame.sample(frac=1, random_state=0).to_csv(path, index=False)
    return path


def design(frame):
    age, male = frame["age"], 1 * (frame["sex"] == "M")
    return {"age": age, "male": male, "age2": age**2, "both": age * male, **frame[["PC1", "PC2", "PC3"]]}


def planned(pheno, **options):
    return read_study(Samples("cohort.fam", IDS, None), Tables(pheno=pheno, **options))


def plain_test(small, **options):
    return gwas_mpi.test(no_model=True, geno=small.geno, **CPU, **options)


def test_terms_are_the_columns_that_one_would_derive(frame, wide):
    found = planned(wide, **PLAN)
    assert found.covariate_names == ["age", "sex=M", "age^2", "age:sex=M", "PC1", "PC2", "PC3"]
    np.testing.assert_array_equal(found.covariates, list(design(frame).values()))
    for covariates, names in [
        ("age:sex", ["age:sex=F", "age:sex=M"]),  # a slope for each, since there is none for all
        ("PC1-2:age^2,age:age", ["PC1:age^2", "PC2:age^2", "age^2"]),
        ("age-sex,Height, cm^2", ["age", "sex=M", "Height, cm^2"]),
    ]:
        assert planned(wide, traits="skewed", covariates=covariates).covariate_names == names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": "age*sex"}, r"no column age\*sex; .* a product as age:sex"),
        ({"covariates": "PC1-PC5"}, "no column PC4, PC5"),
        ({"covariates": "PC3-PC1"}, "runs backwards"),
        ({"covariates": "sex^2"}, "sex is categorical"),
        ({"by": "PC1"}, "has 1,203 values"),
        ({"inverse_normal": True, "inverse_normal_traits": "skewed"}, "not both"),
    ],
)
def test_a_bad_plan_is_named(wide, options, message):
    with pytest.raises(GwasError, match=message):
        planned(wide, traits="skewed", **options)


def test_a_column_is_a_trait_or_a_covariate(frame, tmp_path):
    path = write_table(tmp_path / "t", frame[["age", "sex", "PC1", "skewed"]].to_dict("list"))
    assert planned(path, covar=path, traits="skewed").covariate_names == ["age", "sex=M", "PC1"]
    names = [trait.name for trait in planned(path, covariates="age,PC1", by="sex").traits]
    assert names == ["skewed", "skewed.sex_F", "skewed.sex_M"]
    with pytest.raises(GwasError, match="both --pheno and --covar"):
        planned(path, covar=path)


def test_normal_scores_of_named_traits_and_of_residuals(frame, wide):
    def scores(values):
        return norm.ppf((rankdata(values) - 3 / 8) / (len(values) + 1 / 4))

    options = {"traits": "PC1,skewed", "covariates": "age,sex", "inverse_normal_traits": "skewed", "by": "sex"}
    found = {trait.name: trait.values for trait in planned(wide, **options).traits}
    np.testing.assert_array_equal(found["PC1"], frame["PC1"])
    np.testing.assert_allclose(found["skewed"], scores(frame["skewed"]))
    found = {trait.name: trait.values for trait in planned(wide, **options, inverse_normal_residuals=True).traits}
    for name, kept in (("skewed", np.ones(N, bool)), ("skewed.sex_F", frame["sex"] == "F")):
        x = np.column_stack([np.ones(N), frame["age"], frame["sex"] == "M"])[kept]
        y = frame["skewed"][kept].to_numpy()
        np.testing.assert_allclose(found[name][kept], scores((y - x @ np.linalg.lstsq(x, y)[0]).round(9)), atol=1e-9)
        assert np.isnan(found[name][~kept]).all()


def test_a_plan_gives_the_results_of_prepared_files(small, frame, wide, tmp_path):
    y = frame["Height, cm"]
    prepared = {"all": y, "F": y.where(frame["sex"] == "F"), "M": y.where(frame["sex"] == "M")}
    inputs = {"pheno": write_table(tmp_path / "p", prepared), "covar": write_table(tmp_path / "c", design(frame))}
    expected = run(tmp_path / "prepared", geno=small.geno, **inputs)
    found = run(tmp_path / "plan", geno=small.geno, pheno=wide, by="sex", **PLAN)
    assert list(found.tables) == ["Height, cm", "Height, cm.sex_F", "Height, cm.sex_M"]
    for ours, theirs in zip(found.tables.values(), expected.tables.values(), strict=True):
        assert not set(ours.name) & set(", ")
        np.testing.assert_allclose(z_scores(ours), z_scores(theirs), atol=0.02)
    again = gwas_mpi.test(geno=small.geno, model=found.model, traits="Height, cm.sex_F", chr=1, **CPU)
    assert list(again.tables) == ["Height, cm.sex_F"]


def test_a_frame_is_matched_by_its_column_of_ids(small, frame, wide):
    expected = plain_test(small, pheno=wide, **PLAN).to_pandas()
    shuffled = frame.sample(frac=1, random_state=1)
    for pheno in (shuffled, shuffled.reset_index(drop=True), shuffled.rename(columns={"person_id": "barcode"})):
        pd.testing.assert_frame_equal(plain_test(small, pheno=pheno, **PLAN).to_pandas(), expected)
    found = plain_test(small, pheno=shuffled.reset_index(drop=True), traits="Height, cm", chr=1).to_pandas()
    dosages = read_bed(small.geno[0])[0][0]
    slope = np.polyfit(np.nan_to_num(dosages, nan=np.nanmean(dosages)), frame["Height, cm"], 1)[0]
    assert found["beta"][0] == pytest.approx(slope, abs=0.02)
    with pytest.raises(GwasError, match="no sample IDs in common"):
        plain_test(small, pheno=frame.assign(person_id=range(N)), traits="skewed")


def test_every_command_takes_a_plan(small, wide):
    inputs = {"geno": small.geno, "pheno": wide, "by": "sex", "inverse_normal_residuals": True, **PLAN, **CPU}
    for result in (gwas_mpi.finemap(region="1:1-20000000", **inputs), gwas_mpi.lasso(max_active=3, **inputs)):
        assert list(result.tables) == ["Height, cm", "Height, cm.sex_F", "Height, cm.sex_M"]


def listing(path, names):
    path.write_text("".join(f"{name}\n" for name in names))
    return path


def test_lists_and_files_add_up(small, frame, tmp_path):
    columns = design(frame)
    first, second = listing(tmp_path / "a", IDS[:100]), listing(tmp_path / "b", IDS[50:200])
    covar = [write_table(tmp_path / name, {name: columns[name]}) for name in ("age", "male")]
    options = ["--remove", first, "--remove", second, "--covar", covar[0], "--covar", covar[1]]
    options += ["--traits", "Y1", "--traits", "Y3", "--chr", 1, "--chr", "2,3", "--pheno", small.pheno]
    done = cli("test", "--no-model", "--geno", small.geno[0], *options, "--device", "cpu", "--out", tmp_path / "cli")
    assert done.returncode == 0, done.stderr
    same = {"pheno": small.pheno, "traits": "Y1,Y3", "chr": "1,2,3"}
    both = write_table(tmp_path / "both", {name: columns[name] for name in ("age", "male")})
    for result in (
        plain_test(small, **same, remove=IDS[:200], covar=both),
        plain_test(small, **same, remove=[str(first), str(second)], covar=[covar[0], frame[["person_id", "sex"]]]),
    ):
        for path in result.tables.values():
            np.testing.assert_array_equal(z_scores(tmp_path / "cli" / path.name), z_scores(path))
    gwas_mpi.finemap(geno=small.geno, pheno=small.pheno, hits=tmp_path / "cli", out=tmp_path / "fine", **CPU)
    assert "1,003 samples after --remove" in (tmp_path / "fine/run.log").read_text()
    page = gwas_mpi.report(out=tmp_path / "cli", **CPU)
    assert str(second) in Path(page.page).read_text()


def test_job_scripts_repeat_the_files(small, wide, tmp_path):
    lists = [listing(tmp_path / name, [name]) for name in ("S1", "S2")]
    scripts = gwas_mpi.slurm(geno=small.geno, pheno=wide, remove=lists, by="sex", out=tmp_path, **PLAN, **CPU).scripts
    words = shlex.split(scripts["fit"].read_text(), comments=True)
    assert {*(f"--remove={path}" for path in lists), "--by=sex", f"--covariates={PLAN['covariates']}"} <= {*words}


def test_ranges_are_not_variant_ids(small, tmp_path):
    for text in ("1 1000 5000000 HLA\n", "chr,start,end\nchr1,1000,5000000\n", "1:1000-5000000\n"):
        with pytest.raises(GwasError, match=r"--exclude: .* holds ranges"):
            plain_test(small, pheno=small.pheno, exclude=listing(tmp_path / "r", [text]))


def test_a_pipe_is_read_once_for_all_its_readers(small, small_run, tmp_path):
    rsids = read_table(small_run.tables["Y1"])["rsid"]
    contents = {"pheno": small.pheno.read_text(), "exclude": ",".join(rsids[:900])}
    for name, text in contents.items():
        os.mkfifo(tmp_path / name)
        threading.Thread(target=(tmp_path / name).write_text, args=[text], daemon=True).start()
    found = run(tmp_path / "out", geno=small.geno, traits="Y1", **{name: tmp_path / name for name in contents})
    assert read_table(found.tables["Y1"])["rsid"].tolist() == rsids[900:].tolist()


def test_released_options_keep_their_fingerprints_and_records(small, tmp_path):
    assert Filters(keep=["k"]).identity() == "Filters(keep=PosixPath('k'), remove=None, extract=None, exclude=None)"
    assert Tables(pheno="p", covar=["c"], traits="a, b").identity() == (
        "Tables(pheno=PosixPath('p'), covar=PosixPath('c'), traits=('a', 'b'), categorical=(), quantitative=(), "
        "binary=(), missing=(), inverse_normal=False)"
    )
    plain_test(small, pheno=small.pheno, covar=small.covar, traits="Y1", out=tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    gwas_mpi.report(out=tmp_path, **CPU)
    record["outputs"] = json.loads((tmp_path / "run.json").read_text())["outputs"]
    (n_warnings,) = read_table(tmp_path / "report.tsv")["n_warnings"]
    assert record["options"]["covar"] == str(small.covar)
    for added in ("covariates", "by", "id_column", "inverse_normal_traits", "inverse_normal_residuals"):
        del record["options"][added]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert f"{N:,}" in gwas_mpi.report(out=tmp_path, overwrite=True, **CPU).page.read_text()
    assert read_table(tmp_path / "report.tsv")["n_warnings"].tolist() == [n_warnings]
