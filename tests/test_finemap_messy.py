"""Fine-mapping where LD reaches far, traits are not normal, and calls are missing; against the known truth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from support import cli, read_table, write_bed, write_table

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.backend import open_backend
from gwas_mpi.finemapping.encodings import features_of
from gwas_mpi.finemapping.features import Imputation
from gwas_mpi.io.genotypes.matrix import encode

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
QUIET = {"device": "cpu", "quiet": True}
METHODS = ("susie", "auto", "esnn")
N = 4000


def finemap(genotypes, trait, **options):
    return gwas_mpi.finemap(genotypes, trait, **{"device": "cpu"} | options)


def sets_of(genotypes, trait, **options):
    return sorted(sorted(members.tolist()) for members in finemap(genotypes, trait, **options).sets)


def tag(rng, calls, share):
    """Has the same call in this share of the samples, and a random one in the rest."""
    return np.where(rng.random(len(calls)) < share, calls, rng.permutation(calls))


def with_tags(rng, shares):
    """Ten variants, of which the first is tagged by the next few."""
    x = rng.binomial(2, 0.3, (N, 10)).astype(float)
    for j, share in enumerate(shares, 1):
        x[:, j] = tag(rng, x[:, 0], share)
    return x


def rare_variants(rng):
    return rng.binomial(2, np.geomspace(0.0003, 0.01, 150), (N, 150)).astype(float)


def write_cohort(prefix, calls, shift=0):
    """Variants are 100 kb apart."""
    geno = write_bed(prefix, calls.astype(float), ["1"] * len(calls))
    rows = (f"1 v{j} 0 {100_000 * (j + 1) + shift} A G\n" for j in range(len(calls)))
    prefix.with_suffix(".bim").write_text("".join(rows))
    return geno


@pytest.fixture(scope="module")
def shadowed(tmp_path_factory):
    """v20 is strong, and v40, v60 and v80 tag it weakly. v80 has an effect of its own."""
    folder = tmp_path_factory.mktemp("shadows")
    rng = np.random.default_rng(1)
    calls = rng.binomial(2, 0.3, (100, N))
    for j in (40, 60, 80):
        calls[j] = tag(rng, calls[20], 0.35)
    genetic = 1.2 * calls[20] + 0.35 * calls[80]
    traits = {"y": genetic + rng.normal(size=N), "ill": (1.8 * genetic + rng.logistic(size=N) > 2).astype(int)}
    inputs = {"geno": write_cohort(folder / "g", calls), "pheno": write_table(folder / "y.tsv", traits)}
    gwas_mpi.test(**inputs, no_model=True, out=folder / "hits", **QUIET)
    return inputs, folder / "hits", calls


def leads_of(result):
    return [read_table(path).get("lead", np.zeros(0)).tolist() for path in result.sets.values()]


@pytest.mark.parametrize("method", METHODS)
def test_far_tags_get_no_set_and_a_far_signal_keeps_its_own(shadowed, tmp_path, method):
    inputs, hits, _ = shadowed
    result = gwas_mpi.finemap(**inputs, hits=hits, method=method, out=tmp_path, **QUIET)
    assert leads_of(result) == [["v20", "v80"]] * 2
    table = read_table(result.tables["y"])
    assert len(set(table["region"])) == 4
    assert len(set(table["rsid"])) == len(table["rsid"]) == 44
    assert table["additive_effect"][table["rsid"] == "v80"] == pytest.approx(0.35, abs=0.07)


@pytest.mark.parametrize(
    ("loci", "leads"),
    [
        ({"region": "1:3600000-6600000"}, []),
        ({"region": "1:5600000-8600000"}, ["v80"]),
        ({"windows": 10}, ["v20", "v80"]),
    ],
    ids=str,
)
def test_regions_and_windows_are_fitted_with_the_signals_beyond_them(shadowed, tmp_path, loci, leads):
    result = gwas_mpi.finemap(**shadowed[0], **loci, out=tmp_path, **QUIET)
    assert [[line.split("\t")[7] for line in path.read_text().splitlines()[1:]] for path in result.sets.values()] == [
        leads
    ] * 2


def test_rivals_do_not_depend_on_ranks_or_tasks(shadowed, tmp_path):
    inputs, hits, _ = shadowed
    whole = gwas_mpi.finemap(**inputs, hits=hits, out=tmp_path / "whole", **QUIET)
    words = ["--geno", inputs["geno"], "--pheno", inputs["pheno"], "--hits", hits, "--device", "cpu"]
    done = cli("finemap", *words, "--out", tmp_path / "ranks", ranks=2)
    assert done.returncode == 0, done.stderr
    for task in ("2/3", "1/3", "3/3"):
        gwas_mpi.finemap(**inputs, hits=hits, task=task, out=tmp_path / "tasks", **QUIET)
    gwas_mpi.merge(out=tmp_path / "tasks", **QUIET)
    for path in (*whole.tables.values(), *whole.sets.values()):
        assert {(tmp_path / folder / path.name).read_bytes() for folder in ("ranks", "tasks")} == {path.read_bytes()}


def test_a_copy_beyond_the_region_shares_the_set(tmp_path):
    rng = np.random.default_rng(2)
    calls = rng.binomial(2, 0.3, (40, N))
    calls[30] = calls[5]
    pheno = write_table(tmp_path / "y.tsv", {"y": 0.4 * calls[30] + rng.normal(size=N)})
    geno = write_cohort(tmp_path / "g", calls)
    result = gwas_mpi.finemap(geno=geno, pheno=pheno, region="1:1-1000000", out=tmp_path, **QUIET)
    assert read_table(result.sets["y"])["variants"].tolist() == ["v5,v30"]


def test_hits_that_the_genotypes_lack_are_refused(shadowed, tmp_path):
    inputs, hits, calls = shadowed
    options = {"pheno": inputs["pheno"], "hits": hits, "traits": "y", "out": tmp_path / "out"} | QUIET
    with pytest.raises(GwasError, match=r"4 of the 4 hits of y .* 4 have their IDs .* another genome build"):
        gwas_mpi.finemap(geno=write_cohort(tmp_path / "moved", calls, shift=100_000), **options)
    cut = write_cohort(tmp_path / "cut", calls[:70])
    with pytest.raises(GwasError, match=r"1 of the 4 hits of y .* are not in --geno, the first at 1:8100000 G/A; give"):
        gwas_mpi.finemap(geno=cut, **options)
    assert not list(tmp_path.glob("out/*.tsv*"))
    bim = tmp_path / "cut.bim"
    bim.write_text(bim.read_text().replace("A G", "G A"))
    assert leads_of(gwas_mpi.finemap(geno=cut, exclude=["v80"], **options)) == [["v20"]]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("n_homozygotes", "heterozygosity"), [(1, 0), (1, 0.02), (3, 0.02)])
@pytest.mark.parametrize("outlier", [7, 12, 500])
def test_one_outlier_in_a_rare_homozygote_gives_no_set(method, n_homozygotes, heterozygosity, outlier):
    rng = np.random.default_rng(3)
    x = with_tags(rng, [])
    x[:, 5] = rng.random(N) < heterozygosity
    x[:n_homozygotes, 5] = 2
    y = rng.normal(size=N)
    y[0] = outlier
    assert sets_of(x, y, method=method) == []


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("is_imputed", [False, True])
def test_skewed_traits_give_no_sets_at_null_rare_variants(method, is_imputed):
    rng = np.random.default_rng(4)
    x = rare_variants(rng)
    x = 0.8 * x + 0.03 * rng.random(x.shape) ** 4 if is_imputed else x
    traits = [*np.exp(1.5 * rng.normal(size=(3, N))), *(rng.random((3, N)) < 0.03) * rng.exponential(size=(3, N))]
    assert [sets_of(x, y, method=method) for y in traits] == [[]] * 6


def test_effects_on_a_skewed_trait_are_found_in_its_units():
    rng = np.random.default_rng(5)
    x = np.column_stack([with_tags(rng, [0.7]), rare_variants(rng)])
    y = 0.6 * x[:, 0] + 15 * x[:, 100] + np.exp(rng.normal(size=N))
    found = finemap(x, y)
    assert sorted(members.tolist() for members in found.sets) == [[0], [100]]
    np.testing.assert_allclose(found.additive_effect[[0, 100]], [0.6, 15], rtol=0.15)


def test_an_outlier_does_not_hide_a_rare_effect():
    rng = np.random.default_rng(6)
    x = rare_variants(rng)
    y = 2.5 * x[:, 100] + rng.normal(size=N)
    y[x[:, 100].argmin()] = 30
    assert sets_of(x, y) == [[100]]


def test_a_strong_effect_that_multiplies_a_trait_leaves_no_set_at_its_tags():
    rng = np.random.default_rng(7)
    sets = []
    for _ in range(30):
        x = with_tags(rng, [0.99, 0.98, 0.97, 0.95, 0.93, 0.9, 0.8, 0.7])
        sets += sets_of(x, np.exp(1.2 * x[:, 0] + rng.normal(size=N)))
    assert sum(0 in members for members in sets) >= 28
    assert len(sets) <= 32


@pytest.mark.parametrize("quiet_deviation", [0, 0.3])
def test_a_noisy_group_gives_no_sets_and_hides_no_effect(quiet_deviation):
    rng = np.random.default_rng(8)
    is_noisy = rng.random(N) < 0.15
    x = rng.binomial(2, np.where(is_noisy[:, None], 0.3, 0.01), (N, 100)).astype(float)
    x[:, 0] = rng.binomial(2, 0.3, N)
    for _ in range(4):
        # The effect is too small to see among the noisy, unless they alone vary.
        y = np.where(is_noisy, 3, quiet_deviation) * rng.normal(size=N)
        y += 0.08 * x[:, 0] if quiet_deviation else 1.5 * x[:, 0] * is_noisy
        assert sets_of(x, y, covariates=is_noisy) == [[0]]


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_a_causal_variant_with_missing_calls_is_the_only_set(method, is_binary):
    rng = np.random.default_rng(9)
    x = with_tags(rng, [0.985, 0.9, 0.8])
    y = 2.5 * x[:, 0] + (rng.logistic if is_binary else rng.normal)(size=N)
    x[rng.random(N) < 0.05, 0] = np.nan
    found = finemap(x, y > 2 if is_binary else y, method=method)
    assert [members.tolist() for members in found.sets] == [[0]]
    assert found.additive_effect[0] == pytest.approx(2.5, rel=0.06)


@pytest.mark.parametrize("prevalence", [0.1, 0.5])
@pytest.mark.parametrize("lacking", ["cases", "controls"])
def test_calls_missing_by_status_give_right_tests_and_no_sets(prevalence, lacking):
    rng = np.random.default_rng(10)
    x = rng.binomial(2, np.geomspace(0.003, 0.4, 400), (N, 400)).astype(float)
    is_case = rng.random(N) < prevalence
    is_called = (is_case != (lacking == "cases")) | (rng.random(N) < 0.15)
    x[~is_called] = np.nan
    found = finemap(x, is_case)
    assert found.sets == []
    np.testing.assert_allclose(found.z[0], finemap(x[is_called], is_case[is_called]).z[0], atol=0.15)


def test_calls_missing_by_status_leave_no_ancestry_in_a_score():
    rng = np.random.default_rng(11)
    is_minority = rng.random(N) < 0.3
    x = rng.binomial(2, np.where(is_minority[:, None], 0.7, 0.05), (N, 20)).astype(float)
    is_case = rng.random(N) < expit(-4 + 3 * is_minority)
    x[~is_case & (rng.random(N) < 0.8)] = np.nan
    assert sets_of(x, is_case, covariates=is_minority) == []


def test_a_batch_of_its_own_mean_and_variance_gives_right_tests_and_sets():
    rng = np.random.default_rng(12)
    in_batch = rng.random(N) < 0.35
    x = rng.binomial(2, np.geomspace(0.005, 0.4, 400), (N, 400)).astype(float)
    x[~in_batch] = np.nan
    found = finemap(x, in_batch + np.where(in_batch, 2, 0.5) * rng.normal(size=N))
    assert found.sets == []
    assert np.nanmean(found.z[0] ** 2) == pytest.approx(1, abs=0.2)
    for _ in range(6):
        x = with_tags(rng, [0.9, 0.8])
        y = 0.1 * x[:, 0] + np.where(in_batch, 2, 0.3) * rng.normal(size=N)
        x[~in_batch, 5] = np.nan
        assert sets_of(x, y) == [[0]]


@given(st.integers(0, 10**6), st.booleans())
def test_imputed_features_are_those_of_plain_arrays(seed, are_dosages):
    rng = np.random.default_rng(seed)
    x = rng.binomial(2, 0.3, (6, 300)).astype(float)
    x = np.abs(x - 0.2 * rng.random(x.shape)) if are_dosages else x
    x[rng.random(x.shape) < 0.3] = np.nan
    observed = rng.random(300) < 0.9
    features = features_of(open_backend("cpu"), encode(x.T)[0], observed)
    features.fill_exactly(np.arange(6))
    plain = np.array([x, 1 - np.abs(x - 1)])
    plain = np.nan_to_num(plain - np.nanmean(plain[..., observed], axis=2, keepdims=True))
    for j in (1, 4):
        samples = np.flatnonzero(np.isnan(x[j]) & observed)
        plain[:, j, samples] = values = rng.random((2, len(samples)))
        features.impute([Imputation(j, samples, values)])
    plain = (plain - plain[..., observed].mean(axis=2, keepdims=True)) * observed
    weights, effects = rng.random(300) * observed, rng.normal(size=(2, 6))
    np.testing.assert_allclose(features.dot(weights[None], 3)[:, 0], plain @ weights, atol=0.02)
    np.testing.assert_allclose(features.moments(weights), plain[[0, 0, 1]] * plain[[0, 1, 1]] @ weights, atol=0.05)
    np.testing.assert_allclose(features.combine(effects), np.einsum("fj,fjs->s", effects, plain), atol=0.005)
    expected = np.corrcoef(plain[0][:, observed])[:2]
    np.testing.assert_allclose(features.correlations(np.arange(2), np.arange(6)), expected, atol=1e-3)


def test_cuda_imputes_as_the_cpu_does(cuda_visible):
    rng = np.random.default_rng(13)
    x = with_tags(rng, [0.9])[:400, :4]
    y = 2 * x[:, 0] + np.exp(rng.normal(size=400))
    in_batch = rng.random(400) < 0.3
    x[in_batch, 0] = np.nan
    expected = finemap(x, y + 4 * in_batch, max_effects=1)
    with cuda_visible():
        found = finemap(x, y + 4 * in_batch, max_effects=1, device="cuda")
    np.testing.assert_allclose(found.additive_effect[0], expected.additive_effect[0], rtol=1e-3)
    np.testing.assert_allclose(found.pip, expected.pip, atol=0.01)
