"""Fine-mapping of arrays, against plain float64 references and known truth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.finemapping.effects import DOMINANCE
from gwas_mpi.finemapping.loci import Positions

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
METHODS = ("susie", "auto", "esnn")


def finemap(genotypes, trait, **options):
    return gwas_mpi.finemap(genotypes, trait, **{"device": "cpu"} | options)


def draw_genotypes(rng, n_samples, n_variants, rho=0.9):
    latent = rng.standard_normal((n_variants, 2, n_samples))
    for j in range(1, n_variants):
        latent[j] = rho * latent[j - 1] + np.sqrt(1 - rho**2) * latent[j]
    return (latent > rng.uniform(-1, 1, (n_variants, 1, 1))).sum(axis=1).T.astype(float)


def adjusted(values, covariates):
    basis = np.linalg.qr(np.column_stack([np.ones(len(values)), covariates]))[0]
    return values - basis @ (basis.T @ values)


def reference_susie(x, y, n_effects, freedom):
    """Wang et al. (2020), on centred data."""
    x = x / np.sqrt((x**2).sum(axis=0))
    alpha, mean, square = np.zeros((3, n_effects, x.shape[1]))
    noise = y @ y / (freedom - 1)
    for _ in range(60):
        for k in range(n_effects):
            z = x.T @ (y - x @ np.delete(alpha * mean, k, axis=0).sum(axis=0)) / np.sqrt(noise)

            def log_factors(log_t, z=z):
                return (z**2 * special.expit(log_t) - np.log1p(np.exp(log_t))) / 2

            best = optimize.minimize_scalar(lambda t: -special.logsumexp(log_factors(t)), bounds=(-8, 10))
            shrinkage = special.expit(best.x)
            alpha[k] = special.softmax(log_factors(best.x)) * (-best.fun > np.log(len(z)))
            mean[k] = shrinkage * z * np.sqrt(noise)
            square[k] = mean[k] ** 2 + shrinkage * noise
        fits = (alpha * mean) @ x.T
        noise = (((y - fits.sum(axis=0)) ** 2).sum() - (fits**2).sum() + (alpha * square).sum()) / freedom
    return 1 - (1 - alpha).prod(axis=0), (alpha * mean).sum(axis=0)


@pytest.mark.parametrize("form", ["calls", "dosages", "any numbers"])
def test_susie_is_the_published_algorithm_on_what_covariates_leave(form):
    rng = np.random.default_rng(1)
    x = draw_genotypes(rng, 701, 43)
    x = {"calls": x, "dosages": np.abs(x - 0.3 * rng.random(x.shape)), "any numbers": 7 * x + rng.normal(size=x.shape)}[
        form
    ]
    covariates = np.column_stack([x[:, 20] + rng.normal(size=701), rng.normal(size=701)])
    y = 50 + (x[:, 5] - x[:, 30]) * 0.22 / x.std() + covariates @ [1, -2] + rng.normal(size=701)
    found = finemap(x, y, covariates=covariates, method="susie", max_effects=3)
    left = adjusted(x, covariates)
    pip, effects = reference_susie(left, adjusted(y, covariates), 3, 699)
    np.testing.assert_allclose(found.pip, pip, atol=2e-3)
    np.testing.assert_allclose(found.pip * found.additive_effect, effects / np.linalg.norm(left, axis=0), atol=1e-3)
    assert sorted(5 in members and 30 not in members for members in found.sets) == [False, True]
    correlations = np.corrcoef(x.T)
    np.testing.assert_allclose(found.r2, correlations[found.sets[0][0]] ** 2, atol=1e-3)
    np.testing.assert_allclose(found.purity, [np.abs(correlations[np.ix_(s, s)]).min() for s in found.sets], atol=1e-3)


def test_one_effect_with_dominance_is_the_exact_posterior():
    rng = np.random.default_rng(2)
    x = draw_genotypes(rng, 3000, 12, 0.98)
    y = 0.12 * x[:, 4] + 0.15 * (x[:, 4] == 1) + rng.normal(size=3000)
    found, y = finemap(x, y, max_effects=1, min_purity=0), y - y.mean()
    bases = [np.linalg.qr(np.column_stack([np.ones(3000), column, column == 1]))[0][:, 1:] for column in x.T]
    noise = y.var() - max(((y @ basis) ** 2).sum() for basis in bases) / 3000

    def odds(t):
        models = [(w, 1 + t * np.array(shape)) for w, shape in zip(DOMINANCE.weights, DOMINANCE.shapes, strict=True)]
        scores = np.array([y @ basis for basis in bases]) / np.sqrt(noise)
        return sum(w * (stats.norm.pdf(scores, 0, np.sqrt(v)) / stats.norm.pdf(scores)).prod(axis=1) for w, v in models)

    best = odds(optimize.minimize_scalar(lambda t: -np.log(odds(t).sum()), bounds=(1, 200)).x)
    np.testing.assert_allclose(found.pip, best / best.sum(), atol=5e-3)
    np.testing.assert_allclose(found.log_bayes_factor, [np.log(best.mean())], atol=0.05)


def test_a_binary_trait_has_the_likelihood_ratios_of_logistic_regression():
    rng = np.random.default_rng(3)
    x, age = rng.binomial(2, [0.002, 0.01, 0.1, 0.4, 0.4], (8000, 5)).astype(float), rng.normal(size=8000)
    offset = 0.7 * rng.normal(size=8000)
    y = (rng.random(8000) < special.expit(-4.5 + offset + 0.5 * age + x @ [3.5, 1.5, 0.8, -0.7, 0])).astype(float)

    def log_likelihood(*columns):
        design, beta = np.column_stack([np.ones(8000), age, *columns]), np.zeros(2 + len(columns))
        for _ in range(40):
            p = special.expit(offset + design @ beta)
            beta += np.clip(np.linalg.solve(design.T * p * (1 - p) @ design, design.T @ (y - p)), -1, 1)
        return stats.bernoulli.logpmf(y, p).sum()

    found, null = finemap(x, y, covariates=age, offset=offset), log_likelihood()
    additive = [np.sqrt(2 * (log_likelihood(column) - null)) for column in x.T]
    np.testing.assert_allclose(np.abs(found.z[0]), additive, rtol=0.04, atol=0.03)
    both = [2 * (log_likelihood(column, column == 1) - null) for column in x.T[2:]]
    np.testing.assert_allclose((found.z[:, 2:] ** 2).sum(axis=0), both, rtol=0.04, atol=0.1)
    np.testing.assert_allclose(found.neg_log_10_p_value, -np.log10(stats.chi2.sf(found.z[0] ** 2, 1)), rtol=1e-6)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("options", [{}, {"method": "esnn"}, {"method": "esnn", "hidden": "6,4"}], ids=str)
def test_dominant_recessive_and_additive_effects_are_found_and_sized(options, binary):
    rng = np.random.default_rng(4)
    x = draw_genotypes(rng, 20_000, 60)
    x[:, 10] = rng.binomial(2, 0.5, 20_000)
    effects = {10: (0.6, 0.0), 30: (0.0, -0.8), 50: (0.3, 0.6)}
    genetic = sum(het * (x[:, j] == 1) + hom * (x[:, j] == 2) for j, (het, hom) in effects.items())
    y = genetic + rng.logistic(size=20_000)
    x[rng.random(x.shape) < 0.01] = np.nan
    found = finemap(x, y > 1 if binary else y, **options)
    assert found.converged
    assert sorted(members.tolist() for members in found.sets) == [[10], [30], [50]]
    sizes = np.column_stack([found.heterozygote_effect, found.homozygote_effect])[list(effects)]
    np.testing.assert_allclose(sizes, list(effects.values()), atol=0.17)
    assert finemap(x, y > 1 if binary else y, method="susie").pip[10] < 0.5


def test_a_tag_of_two_causal_variants_fools_susie_alone():
    rng = np.random.default_rng(5)
    alleles = rng.random((2, 4000, 20)) < 0.15
    alleles[..., 0] = (alleles[..., 1] | alleles[..., 2]) ^ (rng.random((2, 4000)) < 0.02)
    x = alleles.sum(axis=0)
    y = 0.4 * (x[:, 1] + x[:, 2]) + rng.normal(size=4000)
    assert finemap(x, y, method="susie").pip[0] > 0.95
    for method in ("auto", "esnn"):
        assert sorted(members.tolist() for members in finemap(x, y, method=method).sets) == [[1], [2]]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dosages", [False, True])
def test_copies_share_an_effect_and_constants_have_none(method, dosages):
    rng = np.random.default_rng(6)
    x = draw_genotypes(rng, 900, 50)
    x = np.abs(x - 0.1 * rng.random(x.shape)) if dosages else x
    x[:, 1:21], x[:, 21], x[:, 22], x[:, 23], x[:, 24] = x[:, :1], 2 - x[:, 0], 0, 1.7 if dosages else 1, np.nan
    found = finemap(x, x[:, 0] + rng.normal(size=900), method=method)
    assert [len(members) for members in found.sets] == [21 if method == "susie" else 22]
    assert found.sets[0].max() < 22
    np.testing.assert_allclose(found.pip[:22], 1 / 22, atol=0.01)
    assert found.additive_effect[21] == pytest.approx(-found.additive_effect[0], rel=0.01)
    assert found.purity[0] == pytest.approx(1, abs=1e-4)
    assert not found.pip[22:25].any()
    assert np.isnan([found.r2[22:25], found.neg_log_10_p_value[22:25]]).all()
    nothing = finemap(x[:, 22:25], rng.normal(size=900), method=method)
    assert (nothing.pip.tolist(), nothing.sets) == ([0, 0, 0], [])


@pytest.mark.parametrize("method", METHODS)
def test_null_loci_give_almost_no_sets_even_for_a_rare_disease(method):
    rng = np.random.default_rng(7)
    x = np.column_stack([draw_genotypes(rng, 3000, 50), rng.binomial(2, 0.001, (3000, 50))]).astype(np.int8)
    traits = [*rng.normal(size=(15, 3000)), *(rng.random((15, 3000)) < 0.01)]
    assert sum(len(finemap(x, y, method=method).sets) for y in traits) <= 1


@pytest.mark.parametrize("method", METHODS)
def test_a_variant_that_explains_everything_is_the_only_set(method):
    x = draw_genotypes(np.random.default_rng(9), 1000, 40)
    for y in (1.5 * x[:, 7], x[:, 7] > 0):
        found = finemap(x, y, method=method)
        assert ([members.tolist() for members in found.sets], found.converged) == ([[7]], True)
        assert 1.49 < found.additive_effect[7] < 20


@given(st.integers(0, 10**6), st.sampled_from(METHODS), st.booleans(), st.integers(1, 40), st.floats(0, 3))
def test_results_ignore_units_order_and_samples_without_the_trait(seed, method, binary, n_variants, size):
    rng = np.random.default_rng(seed)
    x = draw_genotypes(rng, 300, n_variants)
    y = size * (x[:, 0] - x[:, 0].mean()) + rng.normal(size=300)
    y = (y > 0).astype(float) if binary else y
    found = finemap(x, y, method=method)
    assert ((found.pip >= 0) & (found.pip <= 1)).all()
    for alpha, members in zip(found.alpha, found.sets, strict=True):
        assert alpha[members].sum() >= 0.95 > alpha[alpha > alpha[members].min() * 1.001].sum()
    order = rng.permutation(340)
    more = (
        np.vstack([x, draw_genotypes(rng, 40, n_variants)])[order],
        np.append(1e4 * y - 7, np.full(40, np.nan))[order],
    )
    np.testing.assert_allclose(finemap(*more, method=method).pip, found.pip, atol=0.02)


@pytest.mark.parametrize(
    ("method", "binary", "dosages"), [("esnn", False, False), ("auto", True, True), ("susie", True, False)]
)
def test_cuda_matches_the_cpu(cuda_visible, method, binary, dosages):
    rng = np.random.default_rng(8)
    x = draw_genotypes(rng, 250, 9, 0.99)
    x[:, 1] = x[:, 2] = x[:, 3]
    y = x[:, 3] + rng.normal(size=250)
    x, y = np.abs(x - 0.1 * rng.random(x.shape)) if dosages else x, y > 1 if binary else y
    expected = finemap(x, y, method=method, max_effects=2)
    with cuda_visible():
        found = finemap(x, y, method=method, max_effects=2, device="cuda")
    assert len(expected.sets[0]) > 2
    for name in ("pip", "purity", "r2", "z"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=0.02)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trait": np.ones(99)}, "100 samples in their rows, but the trait has the shape"),
        ({"trait": np.ones(100)}, "the same value in every sample"),
        ({"trait": np.full(100, np.inf)}, "infinite value"),
        ({"genotypes": np.full((100, 2), np.inf)}, "column 0 of the genotypes"),
        ({"genotypes": np.ones(100)}, "a matrix of samples by variants"),
        ({"genotypes": [["A"]]}, "must be numbers"),
        ({"binary": True}, "has 100 values"),
        ({"method": "esnn", "hidden": "5,17"}, "--hidden takes"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    with pytest.raises(GwasError, match=message):
        finemap(**{"genotypes": np.eye(100), "trait": np.arange(100.0)} | change)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(-9, 300)), min_size=1, max_size=60), st.integers(1, 30))
def test_windows_and_hits_divide_the_genome(variants, size):
    chromosome, position = np.array(variants).T
    genome = Positions(chromosome, position, np.ones(len(variants), bool))
    windows = genome.windows(size)
    assert sorted(np.concatenate(windows)) == list(range(len(variants)))
    assert all(len(window) <= size and np.ptp(chromosome[window]) == 0 for window in windows)
    hits = np.arange(len(variants))[::5]
    near = (chromosome[:, None] == chromosome[hits]) & (
        np.abs(genome.position[:, None] - genome.position[hits]) <= size
    )
    loci = list(genome.around(chromosome[hits], genome.position[hits], size))
    assert sorted(np.concatenate(loci)) == np.flatnonzero(near.any(axis=1)).tolist()
