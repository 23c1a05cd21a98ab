"""Whole runs with binary traits, the other engine and calibration, weights, scores, the store and little memory."""

import gzip
import subprocess

import numpy as np
import pytest
import reference
from support import (
    cli,
    correlation,
    read_bed,
    read_table,
    run,
    simulate,
    value_columns,
    write_bed,
    write_table,
    z_scores,
)

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.io.tables.relatives import read_kinship
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.runtime.memory import cgroup_free

QUIET = {"device": "cpu", "quiet": True}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    design = {"samples": 3000, "variants": 3000, "chromosomes": 6, "siblings": 0.5, "fst": 0.05, "h2": 0.6}
    study = simulate(tmp_path_factory.mktemp("mixed"), **design, n_traits=2, prevalence=[0, 0.3], polygenicity=0.01)
    return study, {"geno": study.geno, "pheno": study.pheno, "covar": study.covar}


@pytest.fixture(scope="module")
def mixed_run(mixed, tmp_path_factory):
    return run(tmp_path_factory.mktemp("mixed_run"), **mixed[1])


def assert_agree(found, expected, least, tolerance):
    for trait, path in found.tables.items():
        z = z_scores(path), z_scores(expected.tables[trait])
        assert correlation(*z) > least
        assert np.nanmean(z[0] ** 2) == pytest.approx(np.nanmean(z[1] ** 2), rel=tolerance)


def test_one_run_takes_both_kinds_of_trait(mixed, mixed_run):
    table, summary = read_table(mixed_run.tables["Y2"]), mixed_run.traits["Y2"]
    assert list(table)[10:14] == ["n", "n_cases", "n_controls", "test"]
    assert list(read_table(mixed_run.tables["Y1"]))[10:] == ["n", "test", "mac", "hwe_p_value"]
    assert summary.n_cases == read_table(mixed[0].pheno)["Y2"].sum() == table["n_cases"].max()
    assert summary.sparsity < 0.2  # the sparse prior stays on among relatives and populations
    assert summary.held_out_r2 > 0.15
    assert {"score", "firth"} <= set(table["test"])


def test_too_few_cases_and_separation_affect_only_that_trait(mixed, tmp_path):
    cases, covariates = read_table(mixed[0].pheno)["Y2"], value_columns(mixed[0].covar)
    columns = {
        "one sex": cases * covariates[0] + 1,
        "few": 1 * (np.arange(3000) < 9),
        "separated": 1 * (covariates[1] > 1),
    }
    result = run(tmp_path, **mixed[1] | {"pheno": write_table(tmp_path / "p", columns)}, correction="spa")
    assert result.failed == {
        "few": "it has 9 cases and 2,991 controls, and needs 10 of each",
        "separated": "the covariates separate its cases from its controls",
    }
    assert "one sex: the covariates separate" in (tmp_path / "run.log").read_text()
    table = read_table(result.tables["one sex"])
    assert "spa" in table["test"]
    assert np.nanmean(z_scores(result.tables["one sex"])[table["chromosome"] % 2 == 0] ** 2) == pytest.approx(
        1, abs=0.2
    )


def test_stochastic_vi_agrees_with_coordinate_ascent(mixed, mixed_run, tmp_path):
    result = run(tmp_path, **mixed[1], engine="svi")
    assert list(result.tables) == ["Y1", "Y2"]
    assert_agree(result, mixed_run, 0.98, 0.05)


@pytest.mark.slow
def test_stochastic_vi_does_not_depend_on_the_ranks(small, tmp_path):
    cases = write_table(tmp_path / "p", {"y": 1 * (read_table(small.pheno)["Y1"] > 0)})
    for ranks in (1, 2):
        options = ["--engine", "svi", "--device", "cpu", "--threads", 1, "--out", tmp_path / str(ranks)]
        done = cli("run", "--geno", small.geno[0], "--pheno", cases, *options, ranks=ranks)
        assert done.returncode == 0, done.stderr
    assert correlation(*(z_scores(tmp_path / f"{ranks}/y.assoc.tsv.gz") for ranks in (1, 2))) > 0.9995


def test_ess_matching_with_given_relatives(mixed, mixed_run, tmp_path):
    family = read_table(mixed[0].samples)["family"].astype(int)
    second = np.flatnonzero(family != np.arange(3000))
    (tmp_path / "k").write_text(
        "ID1 ID2 HetHet IBS0 Kinship\n" + "".join(f"S{i + 1} S{family[i] + 1} 0 0 0.25\n" for i in second)
    )
    (tmp_path / "u").write_text("".join(f"S{i + 1}\n" for i in np.unique(family)))
    given = run(tmp_path / "given", **mixed[1], calibration="ess", kinship=tmp_path / "k", unrelated=tmp_path / "u")
    assert "750 pairs of relatives" in (tmp_path / "given/run.log").read_text()
    assert "of 2,250 unrelated samples" in (tmp_path / "given/run.log").read_text()
    assert_agree(given, mixed_run, 0.995, 0.3)
    assert_agree(run(tmp_path / "derived", **mixed[1], calibration="ess", traits="Y1"), mixed_run, 0.995, 0.3)


def test_ess_matching_follows_its_formula(tmp_path):
    study = simulate(
        tmp_path / "study",
        samples=4000,
        variants=3000,
        chromosomes=6,
        populations=1,
        siblings=0,
        n_traits=1,
        min_maf=0.03,
    )
    (tmp_path / "u").write_text("".join(f"S{i + 1}\n" for i in range(2000)))
    result = run(tmp_path, geno=study.geno, pheno=study.pheno, calibration="ess", unrelated=tmp_path / "u")
    y = np.where(np.arange(4000) < 2000, read_table(study.pheno)["Y1"], np.nan)
    dosages, chromosome = read_bed(study.geno[0])
    plain, found = reference.score_test(dosages, y, np.zeros((0, 4000)))[1] ** 2, z_scores(result.tables["Y1"]) ** 2
    gains = {c: (found[chromosome == c].mean() - 1) / (2 * (plain[chromosome == c].mean() - 1)) for c in "1235"}
    # Leaving out a null chromosome costs none of the held-out R2, and one of the three others a third of it.
    r2 = result.traits["Y1"].held_out_r2
    assert gains["2"] == pytest.approx(1 / (1 - r2), rel=0.03)
    assert np.mean([1 / gains[c] for c in "135"]) == pytest.approx(1 - r2 * 2 / 3, rel=0.03)


@pytest.mark.parametrize(
    "text",
    [
        "FID1\tID1\tFID2\tID2\tN_SNP\tKinship\nf\tb\tf\ta\t9\t0.25\nf\ta\tf\tb\t9\t0.25\nf\ta\tg\tc\t9\t0.01\nf\tb\tx\ty\t9\t0.2\n",
        "#IID1\tIID2\tNSNP\tKINSHIP\na\tb\t9\t0.25\nc\tc\t9\t0.5\n",
        "ID1 ID2 HetHet IBS0 Kinship\r\na b 0.1 0 0.25\r\n-1 c 0.1 0 0.25\r\n",
    ],
)
def test_kinship_tables(tmp_path, text):
    (tmp_path / "k").write_text(text)
    kinship = read_kinship(tmp_path / "k", Samples("fam", ["a", "b", "c"], ["f", "f", "g"]))
    assert (kinship.pairs.tolist(), kinship.values.tolist()) == ([[0, 1]], [0.5])


def test_weights_undo_participation_bias(tmp_path):
    rng, n = np.random.default_rng(0), 12_000
    dosages, y = rng.binomial(2, 0.4, (400, n)).astype(float), rng.standard_normal(n)
    chance = 1 / (1 + np.exp(-(y + 1.2 * (dosages[0] - 0.8))))  # taking part is a collider
    joined = rng.random(n) < chance
    inputs = {"geno": write_bed(tmp_path / "g", dosages[:, joined], np.arange(400) // 100 + 1)}
    inputs["pheno"] = write_table(tmp_path / "p", {"y": y[joined]})
    plain = run(tmp_path / "plain", **inputs)
    weights = write_table(tmp_path / "w", {"weight": 1 / chance[joined]})
    weighted = gwas_mpi.test(
        model=plain.model, geno=inputs["geno"], weights=weights, out=tmp_path / "weighted", **QUIET
    )
    assert z_scores(plain.tables["y"])[0] < -8
    assert abs(z_scores(weighted.tables["y"])[0]) < 3
    assert np.mean(z_scores(weighted.tables["y"]) ** 2) == pytest.approx(1, abs=0.2)


def test_bad_weights_stop_a_run_before_it_fits(mixed, tmp_path):
    with pytest.raises(GwasError, match=r"quantitative traits; .* leave out Y2"):
        run(tmp_path, **mixed[1], weights=write_table(tmp_path / "w", {"w": np.ones(3000)}))
    with pytest.raises(GwasError, match="gives S1 the negative weight -1"):
        run(tmp_path, **mixed[1], traits="Y1", weights=write_table(tmp_path / "w", {"w": np.arange(3000) - 1}))
    assert not (tmp_path / "model.h5").exists()


def test_scores_are_weighted_sums_that_predict(small, small_run, tmp_path):
    result = gwas_mpi.score(model=small_run.model.parent, geno=small.geno, out=tmp_path, **QUIET)
    dosages, weights = read_bed(small.geno[0])[0], read_table(small_run.model.with_name("Y1.pgs.tsv.gz"))
    dosages = dosages[np.isin(read_table(small_run.tables["Y1"])["rsid"], weights["rsid"])]
    expected = weights["beta"] @ np.where(np.isnan(dosages), np.nanmean(dosages, axis=1, keepdims=True), dosages)
    np.testing.assert_allclose(read_table(result.table)["Y1"], expected, atol=1e-5)
    assert np.polyfit(result.scores["Y1"], read_table(small.samples)["Y1"], 1)[0] == pytest.approx(1, abs=0.1)
    assert correlation(result.scores["Y1"], read_table(small.samples)["Y1"]) > 0.9


def test_scores_match_alleles(tmp_path):
    dosages = np.random.default_rng(0).integers(3, size=(7, 30)).astype(float)
    geno = write_bed(tmp_path / "g", dosages, [1] * 7)
    bim = [
        "1 same 0 1 A G",
        "1 swapped 0 2 G A",
        "1 strand 0 3 T C",
        "chr1 . 0 4 a g",
        "1 moved 0 99 A G",
        "1 other 0 6 A C",
        "1 at 0 7 T A",
    ]
    (tmp_path / "g.bim").write_text("\n".join(bim))
    names = ["same", "swapped", "strand", "renamed", "moved", "other", "at", "absent"]
    rows = [f"1\t{i + 1}\tA\t{'T' if name == 'at' else 'G'}\t{10**i}\t{name}\n" for i, name in enumerate(names)]
    (tmp_path / "w.tsv").write_text(
        "chromosome\tbase_pair_location\teffect_allele\tother_allele\tbeta\trsid\n" + "".join(rows)
    )
    found = gwas_mpi.score(pgs=tmp_path / "w.tsv", geno=geno, out=tmp_path, **QUIET).scores["w.tsv"]
    dosages[1] = 2 - dosages[1]
    # The SNPs are on both strands, so the A/T variant is left out.
    np.testing.assert_allclose(found, np.array([1, 10, 100, 1e3, 1e4, 0, 0]) @ dosages, atol=0.4)


@pytest.mark.needs("plink2")
def test_plink2_gives_the_same_scores(small, small_run, tmp_path):
    ours = gwas_mpi.score(model=small_run.model, geno=small.geno, traits="Y2", out=tmp_path, **QUIET).scores["Y2"]
    score = ["--score", small_run.model.with_name("Y2.pgs.tsv.gz"), "6", "3", "5", "header", "cols=scoresums"]
    subprocess.run(
        ["plink2", "--bfile", small.geno[0][:-4], *score, "--out", tmp_path / "p"], check=True, capture_output=True
    )
    np.testing.assert_allclose(ours, read_table(tmp_path / "p.sscore")["SCORE1_SUM"], atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("memory", [None, "200K", "0M"])
def test_the_store_and_little_memory_change_nothing(small, small_run, tmp_path, memory):
    store = gwas_mpi.convert(geno=small.geno, out=tmp_path / "store", **QUIET)
    result = run(
        tmp_path, geno=small.geno if memory == "200K" else store, pheno=small.pheno, covar=small.covar, memory=memory
    )
    assert ("read at each pass" in (tmp_path / "run.log").read_text()) == bool(memory)
    for trait, path in result.tables.items():
        assert gzip.decompress(path.read_bytes()) == gzip.decompress(small_run.tables[trait].read_bytes())


@pytest.mark.parametrize("engine", ["cavi", "svi"])
def test_streaming_some_samples_changes_nothing_and_leaves_nothing(small, tmp_path, engine):
    pheno = write_table(tmp_path / "p", {"y": np.where(np.arange(1203) % 9, read_table(small.pheno)["Y1"], np.nan)})
    results = [
        run(tmp_path / size, geno=small.geno, pheno=pheno, engine=engine, memory=size) for size in ("1G", "200K")
    ]
    np.testing.assert_array_equal(*(z_scores(result.tables["y"]) for result in results))
    assert not list((tmp_path / "200K").glob(".*"))


def test_a_damaged_store_is_named(small, small_run, tmp_path):
    store = gwas_mpi.convert(geno=small.geno, out=tmp_path, **QUIET)
    store.write_bytes(store.read_bytes()[:-100])
    with pytest.raises(GwasError, match=r"genotypes\.h5: damaged"):
        run(tmp_path, geno=store, pheno=small.pheno)
    with pytest.raises(GwasError, match=r"model\.h5: not a gwas-mpi genotype store"):
        run(tmp_path, geno=small_run.model, pheno=small.pheno)


def test_a_cgroup_limit_counts_the_disk_cache_as_free(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert cgroup_free(tmp_path) is None
    (tmp_path / "memory.max").write_text("1000\n")
    assert cgroup_free(tmp_path) == 700
