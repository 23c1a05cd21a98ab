"""Null means and tail error rates, for binary traits, families and a cohort in which everyone is related.

The tested variants are a second draw down the pedigree that gave the model's variants. So all of them are null, and
given a trait their tests are independent. Each bound allows the bias that the README states, plus the sampling error
at a chance of 1 in 100,000.
"""

from dataclasses import dataclass

import h5py
import numpy as np
import pytest
from scipy import optimize, special, stats

import gwas_mpi

SEED = 0
CPU = {"device": "cpu", "quiet": True}
COMMON, RARE = (0.1, 0.5), (0.004, 0.02)
"""Ranges of allele frequency in the founders."""
LEVELS = (1e-2, 1e-3, 1e-4)
CHANCE = 1e-5
BIAS = 0.02
DENSE_ERROR = 0.05
"""The standard deviation of one trait's null mean in a dense cohort, whose factor is simulated to a few percent."""


@dataclass(frozen=True)
class Pedigree:
    n_founders: int
    generations: list[np.ndarray]
    """Each is [2, n]: the places of everyone's parents in the generation before. The last one is the cohort."""

    def draw(self, rng, n_variants, frequencies, n_chromosomes=4):
        """Unlinked variants, inherited by Mendel's rule."""
        frequency = rng.uniform(*frequencies, n_variants)
        alleles = rng.random((2, self.n_founders, n_variants), np.float32) < frequency
        for parents in self.generations:
            first = rng.integers(2, size=(*parents.shape, n_variants), dtype=bool)
            alleles = (first & alleles[0][parents]) | (~first & alleles[1][parents])
        chromosome = 1 + np.arange(n_variants) * n_chromosomes // n_variants
        return gwas_mpi.Cohort(alleles.sum(axis=0, dtype=np.int8), chromosome.astype(str))


def sibships(n_samples, size):
    family = np.arange(n_samples) // size
    return Pedigree(2 * n_samples // size, [np.stack([2 * family, 2 * family + 1])])


def closed_colony(rng, n_samples, n_breeders):
    """Random mating among a few, for three generations."""
    return Pedigree(n_breeders, [rng.integers(n_breeders, size=(2, n)) for n in (n_breeders, n_breeders, n_samples)])


def fit(folder, rng, pedigree, *, n_variants, n_traits, h2, shared=0.0, prevalence=None, n_chromosomes=4):
    """Of polygenic traits with one covariate. `shared` is the share of the variance common to a mother's children."""
    cohort = pedigree.draw(rng, n_variants, COMMON, n_chromosomes)
    mother = pedigree.generations[-1][0]
    genetic = cohort.dosages @ rng.standard_normal((n_variants, n_traits))
    home = rng.standard_normal((mother.max() + 1, n_traits))
    covariate = rng.standard_normal((len(mother), 1))
    traits = np.sqrt(h2) * stats.zscore(genetic) + np.sqrt(shared) * home[mother] + 0.3 * covariate
    traits += np.sqrt(1 - h2 - shared) * rng.standard_normal(traits.shape)
    if prevalence:
        traits = (traits > np.quantile(traits, 1 - prevalence, axis=0)).astype(float)
    return gwas_mpi.fit(geno=cohort, pheno=traits, covar=covariate, out=folder, **CPU).model


def null_chi_squares(model, variants, folder, **options):
    """[n_traits, n_variants], from the p-values. NaN marks a variant that nobody carries."""
    result = gwas_mpi.test(model=model, geno=variants, out=folder, **options, **CPU)
    p = np.array([result.to_pandas(trait)["p_value"] for trait in result.tables])
    assert np.isnan(p).mean() < 0.01
    return special.ndtri(p / 2) ** 2


def assert_calibrated(chi_squares, trait_error=0.0):
    """`trait_error` is the standard deviation of a trait's own null mean, beyond the sampling of its variants."""
    systematic = trait_error**2 / len(chi_squares)
    sampling = 2 / chi_squares.size  # a chi-square has variance 2
    z = stats.norm.isf(CHANCE)
    assert np.nanmean(chi_squares) == pytest.approx(1, abs=BIAS + z * np.sqrt(systematic + sampling))
    assert_tails(chi_squares, scale_error=BIAS + z * np.sqrt(systematic))


def assert_tails(chi_squares, scale_error=BIAS, least_share=1.0):
    """Counts of small p-values are binomial, at the rate that a chi-square too large or small by `scale_error` has."""
    tested = chi_squares[~np.isnan(chi_squares)]
    for level in LEVELS:
        threshold = stats.chi2.isf(level, 1)
        least = stats.binom.ppf(CHANCE, len(tested), least_share * stats.chi2.sf(threshold / (1 - scale_error), 1))
        most = stats.binom.isf(CHANCE, len(tested), stats.chi2.sf(threshold / (1 + scale_error), 1))
        assert least <= (tested > threshold).sum() <= most, f"p < {level}, of which {len(tested) * level:.0f} are due"


@pytest.mark.parametrize("prevalence", [None, 0.1])
def test_siblings_who_share_a_home_do_not_inflate(tmp_path, prevalence):
    """The predictor cannot take up a shared environment, so this rests on the variance ratio."""
    rng, pedigree = np.random.default_rng(SEED), sibships(2000, 4)
    design = {"n_variants": 4000, "n_traits": 16, "h2": 0.2, "shared": 0.6}
    model = fit(tmp_path / "model", rng, pedigree, **design, prevalence=prevalence)
    assert_calibrated(null_chi_squares(model, pedigree.draw(rng, 6000, COMMON), tmp_path / "tests"))


@pytest.mark.parametrize("prevalence", [None, 0.2])
def test_a_cohort_in_which_everyone_is_related_does_not_inflate(tmp_path, monkeypatch, prevalence):
    """Close relatives account for only part of the scores' variance, so this rests on the dense factor.

    The cohort stands in for one that is too large, and too thinly related, to get the exact model.
    """
    monkeypatch.setattr("gwas_mpi.mixed.population._SMALL", 0)
    monkeypatch.setattr("gwas_mpi.mixed.population._VERY_DENSE", np.inf)
    monkeypatch.setattr("gwas_mpi.core.kinship._CROWDED", np.inf)
    rng = np.random.default_rng(SEED)
    pedigree = closed_colony(rng, 1000, 100)
    model = fit(tmp_path / "model", rng, pedigree, n_variants=2000, n_traits=32, h2=0.6, prevalence=prevalence)
    assert "is dense" in (tmp_path / "model/run.log").read_text()
    assert_calibrated(null_chi_squares(model, pedigree.draw(rng, 4000, COMMON), tmp_path / "tests"), DENSE_ERROR)


@pytest.fixture(scope="module")
def rare_variants():
    """Of 2,000 unrelated samples, with about 15 to 80 carriers each."""
    return sibships(2000, 1).draw(np.random.default_rng([SEED, 1]), 12_000, RARE)


@pytest.fixture(scope="module")
def rare_disease(tmp_path_factory):
    design = {"n_variants": 800, "n_traits": 32, "h2": 0.3, "prevalence": 0.02}
    return fit(tmp_path_factory.mktemp("rare"), np.random.default_rng(SEED), sibships(2000, 1), **design)


@pytest.mark.parametrize("correction", ["firth", "spa"])
def test_few_cases_keep_the_tails_of_rare_variants(rare_disease, rare_variants, tmp_path, correction):
    """About one carrier is a case, so the normal tail is far too light.

    Such a score takes few values, and a valid test of it cannot use all of its level. It must use half.
    """
    assert_tails(null_chi_squares(rare_disease, rare_variants, tmp_path, correction=correction), least_share=0.5)


def test_a_strong_predictor_keeps_the_tails_of_rare_variants(rare_variants, tmp_path):
    """The variance ratio mends the mean of an overfitted predictor, but the tails need each own status left out."""
    design = {"n_variants": 800, "n_traits": 48, "h2": 0.8, "prevalence": 0.1}
    model = fit(tmp_path / "model", np.random.default_rng(SEED), sibships(2000, 1), **design)
    assert_tails(null_chi_squares(model, rare_variants, tmp_path / "tests"), least_share=0.5)


def log_likelihood(status, offset, covariates):
    """Of the logistic regression on an intercept and the covariates, at its maximum."""
    x = np.vstack([np.ones(len(status)), covariates])

    def loss(coefficients):
        log_odds = offset + coefficients @ x
        return np.logaddexp(0, log_odds).sum() - status @ log_odds

    return -optimize.minimize(loss, np.zeros(len(x))).fun


@pytest.mark.parametrize("n_chromosomes", [4, 22])
def test_the_stored_log_odds_predict_no_worse_than_none(tmp_path, n_chromosomes):
    """A prior chosen on few cases is often too wide, so the log odds are shrunk. The p-values barely show that.

    If statuses are fair draws from their probabilities, another model is k times as likely with a chance under 1 / k.
    """
    design = {"n_variants": 880, "n_chromosomes": n_chromosomes, "n_traits": 64, "h2": 0.3, "prevalence": 0.03}
    with h5py.File(fit(tmp_path, np.random.default_rng(SEED), sibships(1000, 1), **design)) as model:
        covariates = model["covariates"][:]
        traits = [(trait["values"][:], trait["predictions"][0]) for trait in model["traits"].values()]
    gains = [log_likelihood(y, loco, covariates) - log_likelihood(y, 0, covariates) for y, loco in traits]
    assert min(gains) > np.log(CHANCE / len(gains))
    assert sum(gains) > 0  # which dropping every predictor would not give
