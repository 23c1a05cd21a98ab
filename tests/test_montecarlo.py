import re
from pathlib import Path

import numpy as np
import pytest
import reference
from lasso_reference import Objective, standardised
from support import cli, read_bed, read_table, simulate, value_columns, write_bed, write_table, z_scores

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.core.families import BINOMIAL
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.traits import Trait
from gwas_mpi.montecarlo import Fit, Scan
from gwas_mpi.montecarlo.exchange import Exchange
from gwas_mpi.montecarlo.kin_groups import KinGroups, find_families
from gwas_mpi.montecarlo.permutation import adjusted_p_values, thresholds
from gwas_mpi.montecarlo.stability import false_selections, plan_stability

PLAIN = {"no_relatives": True, "no_ancestry": True}


@pytest.fixture(scope="module")
def inputs(small):
    return {"geno": small.geno, "pheno": small.pheno, "covar": small.covar, "device": "cpu", "quiet": True}


def test_the_documented_routine_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[1] / "docs/lasso.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    gain, favourite = capsys.readouterr().out.split()
    assert 0.15 < float(gain) < 0.5
    assert favourite in read_table("study/true_effects.tsv.gz")["rsid"]


def test_a_routine_may_mix_requests_in_any_batch(small, inputs, tmp_path):
    def routine(replicate):
        noise = replicate.rng.standard_t(1 + 30 * (replicate.index % 2), len(replicate.subject.trait.values))
        weights = replicate.rng.integers(2, size=len(noise))
        if replicate.index == 1:
            yield Fit(max_active=2)
        best, path = yield [Scan(noise, 3), Fit(values=noise, weights=weights, max_active=4)]
        point = path.points[0]
        return {"noise": noise, "weights": weights, **vars(best), **vars(point)}

    found, again = (
        gwas_mpi.monte_carlo(routine, 4, **inputs, **PLAIN, traits=traits, batch=batch, out=tmp_path)
        for traits, batch in (("Y2", 1), ("Y1,Y2", 3))
    )
    x, spread = standardised(read_bed(small.geno[0])[0])
    x, spread, covariates = x[spread > 0], spread[spread > 0], np.vstack([np.ones(1203), value_columns(small.covar)])
    assert len(found.variants["Y2"]) == len(x)
    assert not np.array_equal(*(again.replicates[trait][0]["noise"] for trait in ("Y1", "Y2")))
    for one, other in zip(found.replicates["Y2"], again.replicates["Y2"], strict=True):
        np.testing.assert_equal(one, other)
        scores = np.abs(x @ one["noise"]) / 1203
        assert one["groups"].tolist() == np.argsort(-scores)[:3].tolist()
        np.testing.assert_allclose(one["scores"], scores[one["groups"]], rtol=1e-5)
        b, objective = np.zeros(len(x)), Objective(x, one["noise"], covariates, False, weights=one["weights"])
        b[one["variants"]], root = one["beta"] * spread[one["variants"]], one["weights"]
        c = np.linalg.lstsq((covariates * root).T, (one["noise"] - b @ x) * root)[0]
        assert objective.violation(b, c, one["lambda_"]) < 2e-4
        assert len(one["variants"]) == 4


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (Fit(), "give lambdas or max_active"),
        (Fit(lambdas=[1, 2]), "must descend"),
        (Fit(max_active=3, weights=np.ones(5)), "weights must be an array of 1,203 finite numbers"),
        (Scan(np.full(1203, np.nan)), "residual must be an array"),
        ("lasso", "yielded a str"),
        (Scan(np.zeros(1203)), "returning a dict"),
    ],
)
def test_a_wrong_routine_is_told_why(inputs, tmp_path, asked, message):
    with pytest.raises(GwasError, match=message):
        gwas_mpi.monte_carlo(lambda _: (yield asked), 1, **inputs, **PLAIN, out=tmp_path)


def test_the_bounds_are_the_published_ones():
    assert plan_stability(25, 1_047_986, 1000, False, 0.05).threshold == 0.506
    # Shah and Samworth's at 50 pairs, by hand: 1 / (2 (0.2 - 0.01)), and 4 (0.1 + 0.01) / 1.02.
    np.testing.assert_allclose(false_selections(np.array([0.6, 0.9]), 10, 1000, 50), [0.263158, 0.0431373], rtol=1e-5)
    assert false_selections(np.array([0.51]), 10, 1000, 50) == pytest.approx(5)
    with pytest.raises(GwasError, match="lower --max-active"):
        plan_stability(200, 1000, 100, True, 1)


def test_stability_finds_causal_clumps_and_little_else(small, inputs, tmp_path):
    result = gwas_mpi.stability(**inputs, traits="Y1", replicates=40, max_active=20, clump_kb=5000, out=tmp_path)
    table, summary = read_table(result.tables["Y1"]), read_table(result.summaries["Y1"])
    probability, stable = table["selection_probability"], table["stable"] == 1
    assert not result.failed
    assert 19.5 < probability.sum() == pytest.approx(summary["mean_selected"][0])
    assert probability.sum() <= 20.0001
    assert (stable == (probability >= summary["threshold"])).all()
    assert summary["false_selections_bound"] <= 1
    effects = read_table(small.effects)
    assert np.isin(table["rsid"][stable], effects["rsid"][effects["trait"] == "Y1"]).sum() >= 6
    assert not stable[table["chromosome"] % 2 == 0].any()
    assert ((table["clump"] == "NA") == (probability == 0)).all()
    splits = 0
    for lead in set(table["clump"]) - {"NA"}:
        own = table["clump"] == lead
        [together] = set(table["clump_probability"][own])
        assert probability[table["rsid"] == lead] == probability[own].max() <= together <= probability[own].sum() + 1e-6
        splits += together > probability[own].max()
    assert splits


def test_bootstrap_intervals_have_the_width_of_least_squares(tmp_path):
    design = {"samples": 2000, "variants": 300, "chromosomes": 2, "polygenicity": 0.01, "populations": 1, "siblings": 0}
    study = simulate(tmp_path, **design, n_traits=1, h2=0.5, seed=1)
    effects, (dosages, _) = read_table(study.effects), read_bed(study.geno[0])
    (tmp_path / "causal.txt").write_text("\n".join(effects["rsid"]))
    about = {"geno": study.geno, "pheno": study.pheno, "extract": tmp_path / "causal.txt", "no_relatives": True}
    result = gwas_mpi.bootstrap(
        **about, lambda_=1e-3, replicates=300, level=0.9, out=tmp_path, device="cpu", quiet=True
    )
    table, [y] = read_table(result.tables["Y1"]), value_columns(study.pheno)
    x = reference.centred(dosages[np.isin(np.loadtxt(tmp_path / "cohort.bim", str, usecols=1), effects["rsid"])])
    beta = np.linalg.solve(x @ x.T, x @ y)
    error = np.sqrt(np.diag(np.linalg.inv(x @ x.T))) * (y - beta @ x).std()
    np.testing.assert_allclose(table["beta"], beta, atol=0.01)
    np.testing.assert_allclose(table["bootstrap_mean"], beta, atol=0.02)
    np.testing.assert_allclose(table["standard_error"], error, rtol=0.15)
    np.testing.assert_allclose(table["ci_upper"] - table["ci_lower"], 2 * 1.645 * error, rtol=0.2)
    assert table["selection_frequency"].min() > 0.9


def pedigree():
    """200 pairs of siblings, 30 trios, chains of every length from 4 to 23, and 440 unrelated samples."""
    pairs = [(i, i + 1) for i in range(0, 400, 2)] + [(i + k, i + 1) for i in range(400, 490, 3) for k in (0, 2)]
    starts = 490 + np.cumsum([0, *range(4, 24)])
    pairs += [(i, i + 1) for i in range(490, starts[-1]) if i + 1 not in starts]
    return Kinship(np.ones(1200), np.array(pairs), np.full(len(pairs), 0.5))


def test_splits_and_resamples_keep_families_and_cases():
    rng, kinship = np.random.default_rng(0), pedigree()
    cases = (rng.random(1200) < 0.1).astype(float)
    families = KinGroups(kinship, Trait("y", cases, BINOMIAL))
    halves, counts = np.array([families.split(rng, 2) for _ in range(50)]), families.resample(rng)
    for rows in (halves, counts[None]):
        assert (rows[:, kinship.pairs[:, 0]] == rows[:, kinship.pairs[:, 1]]).all()
    assert np.abs(halves.sum(axis=1) - 600).max() < 25
    assert np.abs(halves @ cases - cases.sum() / 2).max() <= 4
    assert np.abs(halves.mean(axis=0) - 0.5).max() < 0.3
    assert (counts == 0).mean() == pytest.approx(np.exp(-1), abs=0.1)


def test_too_large_a_family_is_cut_at_its_distant_relationships(caplog):
    kinship = Kinship(np.ones(9), np.stack([np.arange(8), np.arange(1, 9)], axis=1), np.tile([0.5, 0.12], 4))
    assert find_families(kinship, 9, "y")[0].tolist() == [0] * 9
    assert find_families(kinship, 8, "y")[0].tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4]
    assert "only the closest 4 pairs are kept together" in caplog.text


def test_permutations_keep_the_resemblance_of_relatives_and_each_level_of_risk():
    rng, kinship, covariance = np.random.default_rng(0), pedigree(), np.eye(1200)
    covariance[tuple(kinship.pairs.T)] = covariance[tuple(kinship.pairs.T[::-1])] = 0.4
    residual, risk = np.linalg.cholesky(covariance) @ rng.normal(size=1200), np.linspace(0, 1, 1200)
    exchange = Exchange(kinship, residual, risk, "y")
    drawn, risks = np.stack([exchange.permute(np.stack([residual, risk]), rng) for _ in range(100)], axis=1)
    products = drawn[:, kinship.pairs].prod(axis=2).mean(axis=0)
    for own in (slice(0, 200), slice(200, 260)):
        assert products[own].mean() == pytest.approx(residual[kinship.pairs[own]].prod(axis=1).mean())
    assert products[260:].mean() == pytest.approx(0.4, abs=0.1)
    assert abs((drawn * residual).mean()) < 0.05
    assert 0 < np.abs(risks - risk)[:, 760:].max() < 0.1


def test_ancestry_leaves_no_variant_associated(tmp_path):
    design = {"samples": 2000, "variants": 4400, "siblings": 0, "n_traits": 1, "seed": 7}
    study = simulate(tmp_path, **design)
    population = read_table(study.samples)["population"]
    pheno = write_table(tmp_path / "y.tsv", {"y": population + np.random.default_rng(0).normal(size=2000) / 1000})
    result = gwas_mpi.permute(geno=study.geno, pheno=pheno, replicates=1, out=tmp_path, device="cpu", quiet=True)
    # Even a trait that is nothing but ancestry. With plain components the largest is above 10.
    assert np.abs(read_table(result.tables["y"])["z"]).max() < 5


def test_p_values_and_thresholds_agree():
    maxima = np.arange(1.0, 100)
    assert adjusted_p_values(np.array([-100, 95.5, 95, 0]), maxima).tolist() == [0.01, 0.05, 0.06, 1]
    np.testing.assert_equal(thresholds(maxima), [90, 95, 99, np.nan])


def test_permute_matches_a_plain_permutation_test(small, inputs, tmp_path):
    rng, dosages, covariates = np.random.default_rng(0), read_bed(small.geno[0])[0], value_columns(small.covar)
    y = value_columns(small.pheno)[0]
    inputs = inputs | PLAIN | {"pheno": write_table(tmp_path / "y.tsv", {"Q": y, "B": (y > 0) * 1}), "replicates": 400}
    scores = gwas_mpi.permute(**inputs, out=tmp_path / "score")
    x, residual = reference.adjusted(reference.centred(dosages), covariates)[0], reference.adjusted(y, covariates)[0]
    x = x[np.nanstd(dosages, axis=1) > 0]
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    table = read_table(scores.tables["Q"])
    z = x @ residual / np.sqrt(residual @ residual / 1199)
    refitted = np.flatnonzero(~np.isclose(table["z"], z, 0, 2e-4))  # by chance, their missing samples stand out
    assert len(refitted) <= 2
    z[refitted] = reference.score_test_in_called(dosages[np.nanstd(dosages, axis=1) > 0][refitted], y, covariates)[1]
    np.testing.assert_allclose(table["z"], z, atol=2e-4)
    assert np.corrcoef(table["z"], read_table(scores.tables["B"])["z"])[0, 1] > 0.8
    expected = np.abs(x @ np.array([rng.permutation(residual) for _ in range(400)]).T).max(axis=0) / residual.std()
    for trait in "BQ":
        maxima = read_table(scores.nulls[trait])["maximum"]
        assert (maxima.mean(), maxima.std()) == pytest.approx((expected.mean(), expected.std()), abs=0.08)
    levels = read_table(scores.thresholds["Q"])
    assert levels["n_significant"][1] == (np.abs(table["z"]) > levels["threshold"][1]).sum() > 10

    entries = gwas_mpi.permute(**inputs, traits="Q", statistic="lasso", out=tmp_path / "lasso")
    table, maxima = read_table(entries.tables["Q"]), read_table(entries.nulls["Q"])["maximum"]
    assert maxima.mean() * np.sqrt(1203) / residual.std() == pytest.approx(expected.mean(), abs=0.08)
    assert np.nanmax(table["entry_lambda"]) == pytest.approx(
        np.abs(standardised(dosages)[0] @ residual).max() / 1203, rel=2e-3
    )
    assert 5 < (table["family_wise_p_value"] <= 0.05).sum() < levels["n_significant"][1]
    assert (table["family_wise_p_value"][np.isnan(table["entry_lambda"])] == 1).all()


def test_permute_with_a_model_has_the_statistics_of_its_tests(small, small_run, tmp_path):
    about = {"geno": small.geno, "model": small_run.model, "device": "cpu", "quiet": True, "out": tmp_path}
    result = gwas_mpi.permute(**about, traits="Y2", replicates=60, no_ancestry=True)
    expected = z_scores(small_run.tables["Y2"])
    np.testing.assert_allclose(read_table(result.tables["Y2"])["z"], expected[~np.isnan(expected)], atol=2e-3)
    assert 3.3 < read_table(result.nulls["Y2"])["maximum"].mean() < 3.7
    with pytest.raises(GwasError, match="its own traits and covariates"):
        gwas_mpi.permute(**about, pheno=small.pheno)


@pytest.mark.parametrize("command", ["stability", "permute"])
def test_ranks_threads_and_batches_give_the_same_bytes(small, inputs, tmp_path, command):
    expected = getattr(gwas_mpi, command)(**inputs, traits="Y2", replicates=10, threads=2, out=tmp_path / "one")
    options = ["--geno", small.geno[0], "--pheno", small.pheno, "--covar", small.covar, "--traits=Y2", "--device=cpu"]
    done = cli(command, *options, "--replicates=10", "--batch=3", "--threads=1", "--out", tmp_path / "two", ranks=2)
    assert done.returncode == 0, done.stderr
    assert not expected.failed
    files = list((tmp_path / "one").glob("Y2.*"))
    assert len(files) >= 2
    for path in files:
        assert (tmp_path / "two" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize(("command", "column"), [("stability", "clump_probability"), ("permute", "z")])
def test_cuda_gives_the_results_of_the_cpu(cuda_visible, tmp_path, command, column):
    study = simulate(tmp_path, samples=250, variants=40, chromosomes=2, n_traits=1, polygenicity=0.1)
    about = {"geno": study.geno, "pheno": study.pheno, "replicates": 4, "quiet": True} | PLAIN
    about |= {"max_active": 3, "clump_kb": 1e5} if command == "stability" else {}
    with cuda_visible():
        found, expected = (
            read_table(getattr(gwas_mpi, command)(**about, device=device, out=tmp_path / device).tables["Y1"])
            for device in ("cuda", "cpu")
        )
    assert np.nanmax(np.abs(expected[column])) >= 0.5
    np.testing.assert_allclose(found[column], expected[column], atol=1e-4)
    if command == "permute":
        np.testing.assert_array_equal(found["family_wise_p_value"], expected["family_wise_p_value"])


def test_a_heritable_disease_has_the_threshold_of_independent_normal_scores(tmp_path):
    rng = np.random.default_rng(1)
    calls = rng.binomial(2, 0.3, (1000, 3000)).astype(float)
    status = rng.random(3000) < 1 / (1 + np.exp(1 - 0.9 * (calls[50::100] - 0.6).sum(axis=0)))
    settings = {"geno": write_bed(tmp_path / "g", calls, np.arange(1000) // 200 + 1), "device": "cpu", "quiet": True}
    model = gwas_mpi.fit(pheno=write_table(tmp_path / "y.tsv", {"y": status.astype(int)}), **settings).model
    maxima = read_table(gwas_mpi.permute(model=model, replicates=400, **settings).nulls["y"])["maximum"]
    # Of 1,000 independent normal scores, the largest |z| has a median of 3.39 and a 95th centile of 4.05.
    assert np.median(maxima) == pytest.approx(3.39, abs=0.1)
    assert np.quantile(maxima, 0.95) == pytest.approx(4.05, abs=0.2)
