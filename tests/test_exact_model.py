"""The exact mixed model against dense float64 algebra, and whole runs in cohorts that need it."""

import numpy as np
import pytest
from scipy import optimize, stats
from support import cli, operator_for, write_bed, write_table, z_scores
from test_calibration import COMMON, CPU, Pedigree, closed_colony, null_chi_squares, sibships

import gwas_mpi
from gwas_mpi.core.families import GAUSSIAN
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.traits import Trait
from gwas_mpi.mixed.exact.direct import UnitRelationships
from gwas_mpi.mixed.exact.iterative import ImplicitRelationships
from gwas_mpi.mixed.exact.reml import Estimate, fit_mixed
from gwas_mpi.structure.families import families_of_pairs

EXACT = "the tests get an exact mixed model"


def relationship_matrix(dosages):
    z = stats.zscore(dosages.astype(float))
    return z @ z.T / z.shape[1]


def dense_projection(covariance, fixed):
    inverse = np.linalg.inv(covariance)
    return inverse - inverse @ fixed.T @ np.linalg.solve(fixed @ inverse @ fixed.T, fixed @ inverse)


def varying(dosages):
    return dosages[:, dosages.std(axis=0) > 0.2]


@pytest.mark.parametrize("kind", ["samples", "lines", "implicit"])
def test_a_projection_matches_dense_algebra(kind):
    rng = np.random.default_rng(0)
    line = np.arange(120) // 3
    dosages = varying(sibships(40, 5).draw(rng, 600, COMMON).dosages)[line]
    segment = np.arange(dosages.shape[1]) * 3 // dosages.shape[1]
    genotypes = operator_for(dosages.T.astype(float), segment)
    if kind == "implicit":
        pairs = np.argwhere(np.triu(line[:, None] == line, 1))
        relationships = ImplicitRelationships(genotypes, Kinship(np.ones(120), pairs, np.ones(len(pairs))), 0)
    else:
        relationships = UnitRelationships(genotypes, line if kind == "lines" else np.arange(120), 0)
    covariance = relationships.without(1)
    genetic = relationship_matrix(dosages[:, segment != 1])
    observed = (rng.random(120) < 0.8) & (line != 7)
    terms = [genetic, genetic @ genetic / (genetic**2).sum() * 120, line[:, None] == line]
    terms = np.array([term[np.ix_(observed, observed)] for term in terms])
    weights, rows = rng.uniform(0.1, 1, observed.sum()), rng.normal(size=(3, observed.sum()))
    fixed = np.stack([np.ones(len(weights)), rng.normal(size=len(weights))])
    variances = np.array([0.8, 0.3, 0.5] + [0] * (covariance.n_terms - 3))
    expected = dense_projection(np.diag(1 / weights) + np.tensordot(variances[:3], terms, 1), fixed)

    projection = covariance.projection(observed, variances, weights, fixed)
    is_exact = kind != "implicit"
    np.testing.assert_allclose(projection(rows), rows @ expected, atol=1e-9 if is_exact else 5e-3)
    np.testing.assert_allclose(projection.images(rows[0])[:3], rows[0] @ terms, atol=1e-9 if is_exact else 1e-2)
    traces = [*(expected * terms).sum(axis=(1, 2)), expected.trace()]
    np.testing.assert_allclose(projection.traces()[[0, 1, 2, -1]], traces, rtol=1e-9 if is_exact else 0.15)


def test_the_variances_maximise_the_restricted_likelihood():
    rng = np.random.default_rng(1)
    dosages = varying(closed_colony(rng, 150, 12).draw(rng, 500, COMMON).dosages)
    genotypes = operator_for(dosages.T.astype(float), np.arange(dosages.shape[1]) % 1)
    covariance = UnitRelationships(genotypes, np.arange(150), 0).without(-1)
    y = stats.zscore(dosages @ rng.normal(size=dosages.shape[1])) + rng.normal(size=150)
    ones = np.ones((1, 150))

    def deviance(variances):
        matrix = np.eye(150) + np.tensordot(variances, np.array(covariance.terms), 1)
        logs = np.linalg.slogdet(matrix)[1] + np.log(np.linalg.inv(matrix).sum())
        return logs + 149 * np.log(y @ dense_projection(matrix, ones) @ y)

    start = np.full(covariance.n_terms, 0.1)
    best = optimize.minimize(deviance, start, bounds=[(0, None)] * len(start)).fun
    solution = fit_mixed(Trait("y", y, GAUSSIAN), ones, covariance, Estimate(start, np.zeros(150)))
    assert deviance(solution.estimate.variances) < best + 0.05 < deviance(start)


def test_votes_unite_a_family_that_lacks_half_of_its_pairs():
    family = np.arange(600) // 100
    kept = np.random.default_rng(2).random((600, 600)) < 0.5
    pairs = np.argwhere(np.triu(kept & (family[:, None] == family), 1))
    [found] = families_of_pairs(Kinship(np.ones(600), pairs, np.full(len(pairs), 0.5)))
    assert np.array_equal(found[:, None] == found, family[:, None] == family)


def traits_of(rng, dosages, home, n_traits, h2=0.5, shared=0.25):
    genetic = stats.zscore(dosages @ rng.normal(size=(dosages.shape[1], n_traits)))
    environment = rng.normal(size=(home.max() + 1, n_traits))[home]
    return h2**0.5 * genetic + shared**0.5 * environment + (1 - h2 - shared) ** 0.5 * rng.normal(size=genetic.shape)


def fitted(folder, cohort, traits):
    result = gwas_mpi.fit(geno=cohort, pheno=traits, out=folder, **CPU)
    assert EXACT in (folder / "run.log").read_text()
    return result.model


def assert_null(chi_squares):
    assert np.nanmean(chi_squares) == pytest.approx(1, abs=0.03)
    assert np.nanmean(chi_squares, axis=1).max() < 1.2
    assert (chi_squares > stats.chi2.isf(1e-3, 1)).mean() < 1.5e-3


class Lines:
    """Inbred lines in four groups, each measured several times."""

    def __init__(self, n_lines, n_replicates):
        self.line = np.arange(n_lines * n_replicates) // n_replicates

    def draw(self, rng, n_variants, frequencies):
        shared = rng.uniform(*frequencies, n_variants)
        of_lines = rng.beta(6 * shared, 6 * (1 - shared), (4, n_variants))[np.arange(self.line[-1] + 1) % 4]
        dosages = 2 * (rng.random(of_lines.shape) < of_lines).astype(np.int8)
        return gwas_mpi.Cohort(dosages[self.line], (1 + np.arange(n_variants) * 4 // n_variants).astype(str))


@pytest.fixture
def few_units(monkeypatch):
    """Makes these small cohorts take the paths of large ones."""
    monkeypatch.setattr("gwas_mpi.mixed.exact.direct.MAX_UNITS", 80)


@pytest.mark.parametrize("binary", [False, True])
def test_replicated_lines_with_their_own_environments_are_calibrated(tmp_path, few_units, binary):
    rng, lines = np.random.default_rng(3), Lines(60, 20)
    cohort = lines.draw(rng, 1000, (0.3, 0.5))
    traits = traits_of(rng, cohort.dosages, lines.line, 12)
    traits = (traits > 0.5) * 1.0 if binary else traits
    traits[rng.random(traits.shape) < 0.2] = np.nan
    model = fitted(tmp_path / "model", cohort, traits)
    assert_null(null_chi_squares(model, lines.draw(rng, 3000, (0.3, 0.5)), tmp_path / "tests"))


def test_a_trait_that_is_the_same_in_every_replicate_is_calibrated(tmp_path):
    rng, lines = np.random.default_rng(4), Lines(60, 5)
    cohort = lines.draw(rng, 1000, (0.3, 0.5))
    model = fitted(tmp_path / "model", cohort, traits_of(rng, cohort.dosages[::5], np.arange(60), 6)[lines.line])
    assert_null(null_chi_squares(model, lines.draw(rng, 3000, (0.3, 0.5)), tmp_path / "tests"))


@pytest.mark.parametrize(("binary", "implicit"), [(False, False), (False, True), (True, False)])
def test_large_sibships_that_share_a_home_are_calibrated(tmp_path, request, binary, implicit):
    if implicit:
        request.getfixturevalue("few_units")
    rng, pedigree = np.random.default_rng(5), sibships(500, 25)
    cohort = pedigree.draw(rng, 1500, COMMON)
    traits = traits_of(rng, cohort.dosages, np.arange(500) // 25, 8)
    model = fitted(tmp_path / "model", cohort, (traits > 0.3) * 1.0 if binary else traits)
    assert_null(null_chi_squares(model, pedigree.draw(rng, 4000, COMMON), tmp_path / "tests"))


def test_each_variant_gets_its_own_attenuation(tmp_path):
    """A variant that parts the groups keeps far less of its effect than one that varies within them."""
    rng, lines = np.random.default_rng(6), Lines(48, 4)
    cohort = lines.draw(rng, 800, (0.3, 0.5))
    tested = lines.draw(rng, 40, (0.4, 0.5)).dosages
    tested[:, :20] = 2 * ((lines.line % 4 < 2)[:, None] ^ (rng.random((48, 20)) < 0.05)[lines.line])
    traits = traits_of(rng, cohort.dosages, lines.line % 4, 1) + 0.01 * tested[:, [0, 20]].T[:, :, None]
    traits = np.column_stack([traits[0] - 0.01 * tested[:, :1], *traits])
    model = fitted(tmp_path / "model", cohort, traits)
    result = gwas_mpi.test(model=model, geno=gwas_mpi.Cohort(tested, np.full(40, "1")), out=tmp_path / "t", **CPU)
    plain, between, within = (result.to_pandas(trait) for trait in result.tables)
    assert (between.beta - plain.beta)[0] == pytest.approx(0.01, rel=0.15)
    assert (within.beta - plain.beta)[20] == pytest.approx(0.01, rel=0.15)
    assert plain.standard_error[:20].mean() > 1.3 * plain.standard_error[20:].mean()


def test_a_major_locus_is_taken_out_of_the_other_chromosomes_tests(tmp_path):
    rng = np.random.default_rng(7)
    cohort = closed_colony(rng, 300, 20).draw(rng, 800, (0.3, 0.5))
    plain = traits_of(rng, cohort.dosages, np.arange(300), 1)
    traits = np.column_stack([plain, plain + 3 * cohort.dosages[:, :1]])
    result = gwas_mpi.test(model=fitted(tmp_path / "model", cohort, traits), geno=cohort, out=tmp_path / "t", **CPU)
    without, with_locus = (result.to_pandas(trait) for trait in result.tables)
    assert np.nanmedian((with_locus.standard_error / without.standard_error)[200:]) < 1.05
    assert with_locus.beta[0] - without.beta[0] == pytest.approx(3, rel=0.05)


def test_two_ranks_give_the_results_of_one(tmp_path):
    rng = np.random.default_rng(8)
    parents = rng.integers(8, size=(2, 150))
    cohort = Pedigree(8, [parents]).draw(rng, 1200, COMMON)
    geno = write_bed(tmp_path / "g", cohort.dosages.T.astype(float), 1 + np.arange(1200) // 300)
    traits = traits_of(rng, cohort.dosages, parents[0], 3)
    pheno = write_table(tmp_path / "p.tsv", dict(zip("abc", traits.T, strict=True)))
    gwas_mpi.run(geno=geno, pheno=pheno, out=tmp_path / "1", no_report=True, **CPU)
    done = cli("run", "--geno", geno, "--pheno", pheno, "--out", tmp_path / "2", "--no-report", "--device=cpu", ranks=2)
    assert EXACT in done.stderr + done.stdout
    for trait in "abc":
        one, two = (z_scores(tmp_path / ranks / f"{trait}.assoc.tsv.gz") for ranks in "12")
        np.testing.assert_allclose(two, one, atol=0.05)


@pytest.mark.parametrize("family_size", [2, 25, "implicit"])
def test_a_card_gives_the_results_of_the_cpu(tmp_path, cuda_visible, request, family_size):
    if family_size == "implicit":
        request.getfixturevalue("few_units")
    rng, size = np.random.default_rng(9), 2 if family_size == 2 else 25
    cohort = sibships(100 + 200 * (size == 2), size).draw(rng, 1500 if size == 2 else 200, COMMON, n_chromosomes=2)
    trait = traits_of(rng, cohort.dosages, np.arange(len(cohort.dosages)) // size, 1, h2=0.2, shared=0.6)
    z = {}
    for device in ("cpu", "cuda"):
        with cuda_visible():
            options = {"device": device, "no_report": True, "quiet": True}
            result = gwas_mpi.run(geno=cohort, pheno=trait, out=tmp_path / device, **options)
        [z[device]] = map(z_scores, result.tables.values())
        assert (EXACT in (tmp_path / device / "run.log").read_text()) == (size > 2)
    np.testing.assert_allclose(z["cuda"], z["cpu"], atol=0.05)
