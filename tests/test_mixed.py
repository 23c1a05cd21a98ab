"""Each part of step 1, against a float64 reference or a known truth."""

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from support import operator_for, read_bed, read_table, simulate

from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.cpu.pairs import KEYS, close_in_buckets
from gwas_mpi.backend.layout import pack, padded
from gwas_mpi.checkpoints import Checkpoints
from gwas_mpi.core.covariates import orthonormal_basis, with_intercept
from gwas_mpi.core.designs import make_designs
from gwas_mpi.core.families import BINOMIAL, GAUSSIAN
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.traits import Trait
from gwas_mpi.mixed import loco
from gwas_mpi.mixed.cavi import CoordinateAscent
from gwas_mpi.mixed.ess import effective_share, unrelated_samples
from gwas_mpi.mixed.heritability import estimate_heritability, genotype_moments
from gwas_mpi.mixed.models import Models, Prior
from gwas_mpi.mixed.outcomes import Outcomes
from gwas_mpi.mixed.population import DENSE, find_structure
from gwas_mpi.mixed.selection import group_traits, in_hla, select_variants
from gwas_mpi.mixed.svi import StochasticAscent
from gwas_mpi.mixed.trainer import Trainer
from gwas_mpi.options.gwas import Fitting
from gwas_mpi.progress import Progress
from gwas_mpi.structure.components import distinct_components
from gwas_mpi.structure.ld import block_correlations
from gwas_mpi.structure.relatives import find_relatives
from gwas_mpi.structure.sample_bits import n_words, write_sample_bits


class Cohort:
    def __init__(self, folder, **design):
        study = simulate(folder, n_traits=1, min_maf=0.02, **design)
        dosages, chromosome = read_bed(study.geno[0])
        varies = np.nanstd(dosages, axis=1) > 0.1
        self.dosages, self.segment = dosages[varies], chromosome[varies].astype(int) - 1
        self.x, self.truth = reference.centred(self.dosages), read_table(study.samples)
        self.genotypes = operator_for(self.dosages, self.segment)
        self.y, self.n = read_table(study.pheno)["Y1"], design["samples"]

    def everyone(self, covariates=None):
        covariates = np.zeros((0, self.n)) if covariates is None else covariates
        return make_designs(
            self.genotypes, orthonormal_basis(with_intercept(covariates), np.ones(self.n)), np.ones((1, self.n))
        )


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    design = {"samples": 701, "variants": 1000, "chromosomes": 3, "fst": 0.1, "missing_rate": 0, "h2": 0.6}
    return Cohort(tmp_path_factory.mktemp("cohort"), **design)


@pytest.fixture(scope="module")
def problem(cohort):
    """An optimiser, and two designs: everyone, and a sample that leans to one population."""
    rng = np.random.default_rng(1)
    covariates = np.vstack([cohort.truth["population"], rng.standard_normal(cohort.n)])
    everyone = cohort.everyone(covariates)
    masks = np.vstack([np.ones(cohort.n), rng.random(cohort.n) < 0.5 + 0.45 * covariates[0]])
    optimiser = CoordinateAscent(
        cohort.genotypes, block_correlations(cohort.genotypes, everyone, Progress()), Progress()
    )
    return optimiser, make_designs(cohort.genotypes, everyone.covariates, masks), covariates


def fitted(cohort, problem, prior, design, optimiser=None):
    optimiser, designs = optimiser or problem[0], problem[1]
    values = cohort.y[None].astype(np.float32)
    outcomes = Outcomes(GAUSSIAN, values, 0 * values, designs.weights[[design]], np.ones(1))
    models = Models.cold(optimiser, outcomes, np.zeros(1, int), np.array([design]), [prior])
    optimiser.fit(models, designs, 1e-4 if optimiser is problem[0] else 0.005)
    assert models.converged.all()
    return models


def explicit(cohort, problem, prior, design):
    """The adjusted genotypes and trait of a design's samples, and the prior variance of each effect."""
    kept, variance = problem[1].weights[design] > 0, cohort.x.var(axis=1)
    x, y = (reference.adjusted(rows[..., kept], problem[2][:, kept])[0] for rows in (cohort.x, cohort.y))
    return kept, x, y, prior.h2 / prior.sparsity * variance**prior.exponent / (variance ** (1 + prior.exponent)).sum()


def ridge_inverse(x, slabs, noise):
    return np.linalg.inv(x.T * slabs @ x / noise + np.eye(x.shape[1]))


@pytest.mark.parametrize("design", [0, 1])
def test_with_no_spike_the_fit_is_ridge_regression(cohort, problem, design):
    prior = Prior(1.0, -0.5, 0.5)
    kept, x, y, slabs = explicit(cohort, problem, prior, design)
    residual = fitted(cohort, problem, prior, design).residual(0, problem[1])
    np.testing.assert_allclose(residual[kept], ridge_inverse(x, slabs, 0.5) @ y, atol=3e-3)
    assert not residual[~kept].any()


@pytest.mark.parametrize("design", [0, 1])
def test_the_sparse_fit_is_a_fixed_point_of_exact_coordinate_ascent(cohort, problem, design):
    prior = Prior(0.02, -0.25, 0.55)
    kept, x, y, slabs = explicit(cohort, problem, prior, design)
    models = fitted(cohort, problem, prior, design)
    effects, residual = reference.coordinate_ascent(x, y, slabs, 0.45, 0.02, 1, models.effects[0])
    np.testing.assert_allclose(models.effects[0], effects, atol=2e-3 * np.abs(effects).max())
    np.testing.assert_allclose(models.residual(0, problem[1])[kept], residual, atol=3e-3)
    assert residual.var() < 0.6 * y.var()


@pytest.mark.parametrize("prior", [Prior(1.0, -0.5, 0.5), Prior(0.02, -0.25, 0.55)])
def test_stochastic_vi_finds_what_coordinate_ascent_does(cohort, problem, prior):
    expected = fitted(cohort, problem, prior, 1).residual(0, problem[1])
    found = fitted(cohort, problem, prior, 1, StochasticAscent(cohort.genotypes, 0, Progress())).residual(0, problem[1])
    assert np.linalg.norm(found - expected) < (0.03 if prior.sparsity == 1 else 0.15) * np.linalg.norm(expected)
    assert found.var() == pytest.approx(expected.var(), rel=0.03)


def binary_problem(cohort, problem, cases, optimiser, prior):
    outcomes = Outcomes.of(CpuBackend(), [Trait("y", cases.astype(float), BINOMIAL)], problem[1].covariates)
    designs = make_designs(cohort.genotypes, problem[1].covariates, outcomes.curvature.astype(float))
    return Models.cold(optimiser, outcomes, np.zeros(1, int), np.zeros(1, int), [prior]), designs


@pytest.mark.parametrize("strong", [False, True])
def test_a_logistic_fit_solves_its_score_equations(cohort, problem, strong):
    rng, prior = np.random.default_rng(0), Prior(0.01 if strong else 1.0, -0.5, 0.4)
    rare = cohort.dosages[np.abs(cohort.dosages.mean(axis=1) - 0.1).argmin()]
    cases = rng.random(cohort.n) < expit(-5 + 4 * rare) if strong else cohort.y > 0.5
    models, designs = binary_problem(cohort, problem, cases, problem[0], prior)
    problem[0].fit(models, designs, 1e-4)
    assert models.converged.all()
    residual, effects, norm = cases - expit(models.predictor[0]), models.effects[0], designs.norm[0]
    np.testing.assert_allclose(problem[1].covariates @ residual, 0, atol=1e-3)
    assert reference.adjusted(models.predictor[0] - effects @ cohort.x, problem[2])[0].std() < 1e-3
    variance = cohort.x.var(axis=1)
    slabs = np.pi**2 / 3 * 0.4 / 0.6 / prior.sparsity * variance**-0.5 / (variance**0.5).sum() * norm**2
    expected = reference.spike_and_slab_mean(cohort.x @ residual / norm + norm * effects, slabs, 1, prior.sparsity)
    np.testing.assert_allclose(norm * effects, expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.parametrize("binary", [False, True])
def test_stochastic_gradients_match_finite_differences(cohort, problem, binary):
    """Of the expected log-likelihood, taken by quadrature, in each effect's posterior mean and variance."""
    optimiser, prior, rng = (
        StochasticAscent(cohort.genotypes, 0, Progress()),
        Prior(0.2, -0.5, 0.5),
        np.random.default_rng(0),
    )
    models, designs = binary_problem(cohort, problem, cohort.y > 0, optimiser, prior)
    if not binary:
        outcomes, designs = (
            Outcomes.of(CpuBackend(), [Trait("y", cohort.y, GAUSSIAN)], problem[1].covariates),
            problem[1],
        )
        models = Models.cold(optimiser, outcomes, np.zeros(1, int), np.zeros(1, int), [prior])
    models.latent[:] = 1.5 * rng.standard_normal(models.latent.shape)
    trainer, everyone = Trainer(cohort.genotypes, models, designs, models.predictor), slice(0, 768)
    draws = [trainer.gradients(everyone, *trainer.predict(everyone), key)[2:] for key in range(300)]
    gradient, curvature = np.mean(draws, axis=0)[:, 0]

    weights, y = designs.weights[0], models.outcomes.values[0]
    x = (cohort.x - cohort.x @ (designs.basis(0) * weights).T @ designs.basis(0)) / designs.norm[0][:, None]
    squares = cohort.x**2 / (cohort.x**2 @ weights)[:, None]
    nodes, masses = np.polynomial.hermite_e.hermegauss(30)

    def expected_log_likelihood(mean, variance):
        eta = models.predictor[0] + mean @ x + nodes[:, None] * np.sqrt(variance @ squares)
        return masses @ (y * eta - np.logaddexp(0, eta) if binary else -((y - eta) ** 2) / 2).sum(axis=1) / masses.sum()

    mean, variance = trainer.state.mean[0].astype(float), trainer.state.variance[0].astype(float)
    for j in rng.choice(len(x), 8):
        h = 1e-4 * np.eye(1, len(x), j)[0]
        by_mean = (expected_log_likelihood(mean + h, variance) - expected_log_likelihood(mean - h, variance)) / 2e-4
        by_variance = (expected_log_likelihood(mean, variance + h) - expected_log_likelihood(mean, variance - h)) / 2e-4
        assert gradient[j] == pytest.approx(by_mean, abs=0.03)
        assert curvature[j] == pytest.approx(-2 * by_variance, rel=0.06)


def test_relatives_are_worth_less_and_can_be_thinned_out():
    kinship = Kinship(
        np.ones(9), np.array([[0, 4], [4, 7], [2, 8], [1, 3], [3, 5], [1, 5]]), np.array([0.5, 0.25, 1, 0.5, 0.5, 0.5])
    )
    matrix = np.eye(9) + [kinship.between(row) for row in np.eye(9)]
    assert effective_share(kinship, 0.4) == pytest.approx(
        np.trace(np.linalg.solve(0.4 * matrix + 0.6 * np.eye(9), matrix)) / 9
    )
    assert np.flatnonzero(unrelated_samples(kinship)).tolist() == [0, 1, 2, 6, 7]


def test_loco_fits_match_exact_solves(cohort, problem, monkeypatch):
    monkeypatch.setattr(loco, "PROBES", 12)
    structure = find_structure(
        cohort.genotypes, problem[2], np.zeros(len(cohort.x), bool), None, 0, Progress(), Checkpoints()
    )
    assert not structure.loco_components.size
    prior = Prior(1.0, -1.0, 0.5)
    kept, x, y, slabs = explicit(cohort, problem, prior, 1)
    whole = fitted(cohort, problem, prior, 1)
    (fit,) = loco.fit_loco(problem[0], problem[1], whole, structure, seed=0)
    responses = []
    for segment, prediction in enumerate(fit.predictions[:-1]):
        own = cohort.segment == segment
        inverse = ridge_inverse(
            x[~own], slabs[~own], 0.5 + ((whole.effects[0, own] @ x[own]) ** 2).sum() / (kept.sum() - 3)
        )
        assert np.linalg.norm((cohort.y - prediction)[kept] - inverse @ y) < 0.015 * np.linalg.norm(inverse @ y)
        responses.append((x[own] @ inverse * x[own]).sum() / (x[own] ** 2).sum())
    assert fit.attenuation[:-1] == pytest.approx(responses, rel=0.04)
    assert fit.attenuation.max() < 0.85


def test_heritability_matches_exact_haseman_elston(cohort, problem, monkeypatch):
    monkeypatch.setattr("gwas_mpi.mixed.heritability.N_PROBES", 2000)
    everyone, (_, x, y, _) = cohort.everyone(problem[2]), explicit(cohort, problem, Prior(1, -1, 0.5), 0)
    nobody, dof = Kinship(np.ones(cohort.n), np.zeros((0, 2), int), np.zeros(0)), cohort.n - 3
    excluded = np.arange(len(x)) < 40
    moments = genotype_moments(cohort.genotypes, everyone, problem[0].correlations, nobody, excluded, 0, Progress())
    y = y / np.sqrt(y @ y / dof)
    found = estimate_heritability(moments, (x @ y) ** 2 / (x * x).sum(axis=1), y, dof)
    expected = reference.haseman_elston(x, y, dof, moments.bin_of)
    assert len(found.bins) >= 4
    assert (moments.bin_of[:40] == -1).all()
    np.testing.assert_allclose(found.by_bin, expected, atol=0.015)
    assert found.total == pytest.approx(expected.sum(), abs=0.01)


def test_relatives_are_found_and_ancestry_is_not_taken_for_kinship(tmp_path):
    cohort = Cohort(tmp_path, samples=1500, variants=12_000, populations=3, fst=0.1, siblings=0.3, half_siblings=0.3)
    components = distinct_components(cohort.genotypes, np.ones((1, 1500)) / np.sqrt(1500), seed=0)[0]
    assert len(components) == 2
    assert reference.adjusted(cohort.truth["population"], components)[0].var() < 0.01 * cohort.truth["population"].var()
    kinship = find_relatives(cohort.genotypes, cohort.everyone(components), 0, Progress())
    first, second = kinship.pairs.T
    true = cohort.truth["family"][first] == cohort.truth["family"][second]
    degree = cohort.truth["degree"][first] * true
    assert (degree == 1).sum() == 225
    assert (degree == 2).sum() >= 220
    assert (~true).sum() < 100  # of a million unrelated pairs
    assert kinship.values[degree == 1].mean() == pytest.approx(0.5, abs=0.02)
    assert kinship.values[degree == 2].mean() == pytest.approx(0.25, abs=0.02)


@given(st.integers(1, 200), st.integers(1, 1300), st.integers(0, 99))
def test_sample_bits_are_the_rows_transposed(n_variants, n_samples, seed):
    rng = np.random.default_rng(seed)
    codes, truth = rng.integers(4, size=(n_variants, n_samples)), rng.random((n_variants, 4)) < 0.5
    out = np.empty((padded(n_samples), n_words(codes)), np.uint64)
    write_sample_bits(pack(codes), truth, out, (1, out.shape[1]))
    found = np.unpackbits(out.view(np.uint8), axis=1, bitorder="little")[:n_samples]
    assert np.array_equal(found[:, :n_variants], np.take_along_axis(truth, codes, axis=1).T)
    assert not found[:, n_variants:].any()


@given(st.integers(1, 900), st.integers(1, 4), st.sampled_from([1, 30, 5000]), st.integers(0, 99))
def test_a_round_finds_every_close_pair_within_a_bucket(n_samples, n_hashes, n_buckets, seed):
    rng = np.random.default_rng(seed)
    rows, out = rng.integers(2**64, size=(n_samples, 2), dtype=np.uint64), np.empty((n_samples**2, 2), np.int32)
    keys = np.append(rng.integers(KEYS**n_hashes, size=n_buckets), -1).astype(np.int32)
    keys = rng.choice(keys, n_samples)
    found = np.zeros((n_samples, n_samples), int)
    np.add.at(found, tuple(np.sort(out[: close_in_buckets(rows, keys, n_hashes, 55, out)], axis=1).T), 1)
    close = np.triu(np.bitwise_count(rows[:, None] ^ rows).sum(axis=2) < 55, 1)
    assert (found <= close).all()
    assert (found >= close & (keys[:, None] == keys) & (keys >= 0)).all()


def test_rounds_of_rare_alleles_find_the_relatives_that_all_pairs_do(tmp_path, monkeypatch):
    cohort = Cohort(tmp_path, samples=1200, variants=16_000, populations=1, siblings=0.3, half_siblings=0.3)
    expected = find_relatives(cohort.genotypes, cohort.everyone(), 0, Progress())
    monkeypatch.setattr("gwas_mpi.structure.relatives._LEAST_FOR_ROUNDS", 0)
    monkeypatch.setattr("gwas_mpi.structure.relatives._WORTHWHILE", np.inf)
    monkeypatch.setattr(CpuBackend, "close_pairs", None)
    found = find_relatives(cohort.genotypes, cohort.everyone(), 0, Progress())
    kept = np.isin(expected.pairs @ [1200, 1], found.pairs @ [1200, 1])
    assert np.array_equal(found.values, expected.values[kept])
    assert kept[expected.values > 0.35].all()
    assert kept[(expected.values > 0.18) & (expected.values < 0.35)].mean() > 0.95


def test_ld_from_few_samples_is_not_trusted_for_a_group_that_they_miss(backend):
    rng, n = np.random.default_rng(0), 2**14
    dosages = rng.binomial(2, 0.3, (12, n)).astype(float)
    dosages[1] = np.where(rng.random(n) < 0.7, dosages[0], dosages[1])
    dosages[6:8] = dosages[6] * (np.arange(n) // 256 == 1)
    covariate = dosages[2] + dosages[3] + rng.standard_normal(n)
    genotypes = operator_for(dosages, np.arange(12) // 6, backend)
    everyone = make_designs(genotypes, orthonormal_basis(with_intercept(covariate[None]), np.ones(n)), np.ones((1, n)))
    found = backend.to_host(block_correlations(genotypes, everyone, Progress()))[:, :6, :6]
    expected = np.corrcoef(reference.adjusted(dosages, covariate[None])[0])
    assert 1e-3 < np.abs(found[0] - expected[:6, :6]).max() < 0.03
    np.testing.assert_allclose(found[1], expected[6:, 6:], atol=1e-3)


def test_many_samples_with_few_variants_are_not_taken_for_dense():
    n = 40_000
    dosages = np.random.default_rng(0).integers(3, size=(200, n)).astype(float)
    genotypes = operator_for(dosages, np.arange(200) // 50)
    everyone = make_designs(genotypes, np.full((1, n), n**-0.5), np.ones((1, n)))
    about = (everyone, block_correlations(genotypes, everyone, Progress()), Kinship.unrelated(n), np.zeros(200, bool))
    relatedness = [genotype_moments(genotypes, *about, seed, Progress()).relatedness for seed in range(5)]
    assert max(relatedness) < DENSE


def test_a_long_stretch_of_ld_is_not_taken_for_ancestry():
    rng = np.random.default_rng(0)
    dosages = rng.binomial(2, 0.3, (2000, 1000)).astype(float)
    dosages[:200] = dosages[0]
    assert not len(
        distinct_components(operator_for(dosages, np.arange(2000) // 400), np.ones((1, 1000)) / np.sqrt(1000), 0)[0]
    )


@given(st.integers(0, 999))
def test_the_basis_spans_the_covariates_of_the_samples_in_use(seed):
    rng = np.random.default_rng(seed)
    mask, (a, b, c) = rng.random(60) < 0.7, rng.standard_normal((3, 60))
    covariates = np.array([1e6 + a, 1e-6 * b, a - 2 * b, np.where(mask, 0.1, c), np.zeros(60), c])
    basis = orthonormal_basis(with_intercept(covariates), mask)[:, mask]
    np.testing.assert_allclose(basis @ basis.T, np.eye(4), atol=1e-8)
    np.testing.assert_allclose(reference.adjusted(basis, np.array([a, b, c])[:, mask])[0], 0, atol=1e-8)


def test_qc_thinning_and_scaffolds():
    good, rare, uncalled, all_het = [10, 0, 40, 50], [0, 0, 1, 99], [10, 20, 30, 40], [0, 0, 100, 0]
    counts = np.array([good, rare, uncalled, all_het] * 500)
    names, chromosome = [f"scaffold{i}" for i in range(100)], np.arange(2000)[::-1] // 20
    selection = select_variants(counts, names, chromosome, Fitting(model_variants=200))
    assert [count.n for count in selection.counts] == [2000, 1500, 500, 200]
    assert (selection.index % 4 == 0).all()
    assert selection.plan.n_segments == 40
    assert [selection.segment_of[names[c]] for c in chromosome[selection.index]] == selection.plan.segment.tolist()


def test_hla_is_left_out_of_human_genomes_only():
    chromosome, position = np.array([5, 5, 6]), np.array([30_000_000, 40_000_000, 30_000_000])
    assert in_hla([*map(str, range(1, 23)), "X"], chromosome, position).tolist() == [True, False, False]
    assert not in_hla([*map(str, range(1, 20)), "X"], chromosome, position).any()


def test_traits_on_different_samples_are_fitted_apart():
    spans = {"all": (0, 100), "most": (20, 100), "left": (0, 40), "more left": (0, 45), "right": (60, 100)}
    traits = [
        Trait(name, np.where(np.isin(np.arange(100), range(*span)), 1.0, np.nan), GAUSSIAN)
        for name, span in spans.items()
    ]
    groups = [(int(samples.sum()), [trait.name for trait in members]) for samples, members in group_traits(traits)]
    assert groups == [(100, ["all", "most"]), (45, ["more left", "left"]), (40, ["right"])]
