"""Ordinary relatives: found in spite of missing calls, and used as information."""

import numpy as np
import pytest
from support import operator_for
from test_calibration import COMMON, CPU, null_chi_squares, sibships
from test_exact_model import traits_of

import gwas_mpi
from gwas_mpi.checkpoints import Checkpoints
from gwas_mpi.core.designs import make_designs
from gwas_mpi.mixed.population import find_structure
from gwas_mpi.progress import Progress
from gwas_mpi.structure.relatives import screen_bits


@pytest.mark.parametrize("patchy_markers", [0.5, 1.0])
def test_missing_calls_neither_make_relatives_nor_hide_them(patchy_markers):
    """Two batches each lack half of the markers that are patchy at all. Everyone has one sibling."""
    rng = np.random.default_rng(0)
    dosages = sibships(1200, 2).draw(rng, 4000, COMMON).dosages.T.astype(float)
    half = rng.integers(2, size=4000) + 2 * (rng.random(4000) > patchy_markers)
    dosages[half == 0, :200] = dosages[half == 1, 200:400] = np.nan
    genotypes = operator_for(dosages, np.arange(4000) // 1000)
    found = find_structure(genotypes, np.zeros((0, 1200)), np.zeros(4000, bool), None, 0, Progress(), Checkpoints())
    first, second = found.kinship.pairs.T
    are_siblings = first // 2 == second // 2
    assert are_siblings.sum() >= 595
    assert (~are_siblings).sum() < 20
    assert found.kinship.values[are_siblings & (first < 400)].mean() == pytest.approx(0.5, abs=0.02)
    assert found.kinship.diagonal[:400].mean() == pytest.approx(1, abs=0.02)
    assert not len(found.components)
    assert found.moments.relatedness < 0.01


def test_the_screen_finds_a_batch_no_closer_than_strangers():
    dosages = sibships(1000, 1).draw(np.random.default_rng(2), 1000, COMMON).dosages.T.astype(float)
    dosages[:600, :80] = np.nan
    genotypes = operator_for(dosages, np.arange(1000) // 250)
    bits, _ = screen_bits(genotypes, make_designs(genotypes, np.ones((1, 1000)), np.ones((1, 1000))), 0)
    distances = np.bitwise_count(bits[:, ::2] ^ bits[:, 1::2]).sum(axis=0)
    assert distances[:40].mean() == pytest.approx(distances[40:].mean(), rel=0.04)


@pytest.mark.parametrize("has_predictor", [False, True])
def test_siblings_add_power_and_leave_beta_unbiased(tmp_path, monkeypatch, has_predictor):
    if not has_predictor:
        monkeypatch.setattr("gwas_mpi.mixed.search._Yardstick.r2", lambda *_: -1.0)
    rng, pedigree = np.random.default_rng(1), sibships(1600, 2)
    cohort, tested = pedigree.draw(rng, 3000, COMMON), pedigree.draw(rng, 12, (0.4, 0.5))
    traits = traits_of(rng, cohort.dosages, np.arange(1600) // 2, 12, h2=0.3, shared=0.6) + 0.4 * tested.dosages
    traits[rng.random(traits.shape) < 0.05] = np.nan

    def hits(name):
        model = gwas_mpi.fit(geno=cohort, pheno=traits, out=tmp_path / name, **CPU).model
        result = gwas_mpi.test(model=model, geno=tested, out=tmp_path / name / "tests", **CPU)
        rows = [result.to_pandas(trait).iloc[t] for t, trait in enumerate(result.tables)]
        return model, np.mean([row.beta for row in rows]), np.mean([row.standard_error for row in rows])

    model, beta, error = hits("weighted")
    monkeypatch.setattr("gwas_mpi.mixed.gls._LEAST_GAIN", np.inf)
    assert error < 0.9 * hits("plain")[2]
    assert beta == pytest.approx(0.4, rel=0.06)
    assert null_chi_squares(model, pedigree.draw(rng, 3000, COMMON), tmp_path / "null").mean() == pytest.approx(
        1, abs=0.03
    )
