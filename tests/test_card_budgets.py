"""What keeps a GPU busy, counted on the stand-in. Most budgets are on the difference between two sizes."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from support import batches_of_eight, operator_for, simulate, write_table, z_scores

import gwas_mpi
from gwas_mpi.backend.base import SLAB
from gwas_mpi.backend.cuda import CudaBackend
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.commands import association_pass
from gwas_mpi.core.covariates import orthonormal_basis, with_intercept
from gwas_mpi.core.designs import designs_for, make_designs
from gwas_mpi.core.families import GAUSSIAN
from gwas_mpi.core.traits import Trait
from gwas_mpi.mixed.cavi import CoordinateAscent
from gwas_mpi.mixed.memory import FitMemory
from gwas_mpi.mixed.models import Models, Prior
from gwas_mpi.mixed.outcomes import Outcomes
from gwas_mpi.mixed.passes import Coordinator, Sweeper
from gwas_mpi.progress import Progress
from gwas_mpi.structure.ld import block_correlations

pytestmark = pytest.mark.stand_in
CUDA = {"device": "cuda", "quiet": True}


@pytest.fixture
def cupy(cuda_visible):
    with cuda_visible():
        import cupy

        yield cupy


@contextmanager
def counting(cupy):
    before, found = cupy.counters.copy(), Counter()
    yield found
    found.update(cupy.counters - before)


def operator(n_variants, n_segments=1, n_samples=200):
    dosages = np.random.default_rng(0).binomial(2, 0.4, (n_variants, n_samples)).astype(float)
    return operator_for(dosages, np.arange(n_variants) * n_segments // n_variants, CudaBackend(0))


def everyone_of(genotypes, n_covariates=0):
    covariates, ones = (
        np.random.default_rng(1).random((n_covariates, genotypes.n_samples)),
        np.ones(genotypes.n_samples),
    )
    return make_designs(genotypes, orthonormal_basis(with_intercept(covariates), ones), ones[None])


def passes(n_blocks, n_models):
    genotypes = operator(4 * n_blocks, n_blocks)
    designs, trait = everyone_of(genotypes), Trait("y", np.random.default_rng(2).standard_normal(200), GAUSSIAN)
    optimiser = CoordinateAscent(genotypes, block_correlations(genotypes, designs, Progress()), Progress())
    outcomes, first = Outcomes.of(genotypes.backend, [trait], designs.covariates), np.zeros(n_models, int)
    models = Models.cold(optimiser, outcomes, first, first, [Prior(0.1, -0.5, 0.5)] * n_models)
    return Sweeper(genotypes, optimiser.correlations, models, designs), Coordinator(genotypes, models, designs, 0)


def test_a_block_of_a_sweep_takes_four_launches_and_nothing_else(cupy):
    found = []
    for n_blocks in (2, 5):
        sweeper, coordinator = passes(n_blocks, 2)
        panel = coordinator.start_pass(np.arange(2))
        with counting(cupy) as counts:
            sweeper.sweep(panel)
        found.append(counts)
    assert found[1] - found[0] == {"launches": 3 * 4}
    assert found[1]["syncs"] == 0


def test_a_panel_waits_once_however_many_models_it_has(cupy, monkeypatch):
    monkeypatch.setattr(CudaBackend, "cells_at_a_time", 1)
    sweeper, coordinator = passes(1, 20)
    for _ in range(5):  # swings are looked for from the fourth pass on
        with counting(cupy) as counts:
            panel = coordinator.start_pass(np.arange(20))
            sweeper.sweep(panel)
            assert len(coordinator.finish_pass(panel)) == 20
        assert counts["syncs"] == 1


def test_a_slab_adds_at_most_four_launches_to_a_combination_and_no_wait_to_a_product(cupy):
    found = []
    for n_slabs in (1, 2):
        genotypes = operator(n_slabs * SLAB)
        with counting(cupy) as combining:
            genotypes.combine(cupy.ones((2, n_slabs * SLAB), np.float32), n_slices=3)
        with counting(cupy) as multiplying:
            genotypes.dot(cupy.ones((2, 200), np.float32))
        assert (combining["syncs"], multiplying["syncs"]) == (0, 0)
        found.append(combining["launches"])
    assert found[1] - found[0] <= 4


@pytest.mark.parametrize(("n_designs", "n_passes"), [(2, 2), (64, 2), (65, 4)])
def test_designs_share_two_passes_for_each_256_rows(cupy, monkeypatch, n_designs, n_passes):
    genotypes, calls, slabs = operator(8), [], GenotypeOperator._slabs
    everyone = everyone_of(genotypes, n_covariates=3)
    weights = (np.random.default_rng(0).random((n_designs, 200)) < 0.9).astype(np.float32)
    monkeypatch.setattr(GenotypeOperator, "_slabs", lambda *arguments: calls.append(1) or slabs(*arguments))
    _, index = designs_for(genotypes, everyone, cupy.asarray(np.vstack([weights, weights[:1]])))
    assert index.tolist() == [*range(n_designs), 0]
    assert len(calls) == n_passes


def counts_by_stage(cupy, monkeypatch):
    stage, found = Progress.stage, {}

    @contextmanager
    def counted(progress, name):
        cupy.devices[0].peak = 0
        with counting(cupy) as counts, stage(progress, name):
            yield
        found.setdefault(name, Counter()).update(counts)
        found[name]["peak"] = cupy.devices[0].peak  # of the last time

    monkeypatch.setattr(Progress, "stage", counted)
    return found


@pytest.mark.parametrize("prevalence", [0, 0.4])
def test_a_fit_downloads_little_more_than_its_results_and_stays_in_its_reserve(cupy, tmp_path, monkeypatch, prevalence):
    n_samples, n_variants, n_segments = 701, 48, 3
    design = {"samples": n_samples, "variants": n_variants, "chromosomes": n_segments, "polygenicity": 0.2, "h2": 0.7}
    study = simulate(tmp_path / "study", **design, n_traits=3, siblings=0, prevalence=prevalence, n_covariates=2)
    monkeypatch.setattr("gwas_mpi.mixed.search._ROUNDS", 1)
    monkeypatch.setattr("gwas_mpi.mixed.population.DENSE", np.inf)
    monkeypatch.setattr("gwas_mpi.io.genotypes.files.GenotypeFiles.batches", batches_of_eight)
    # Without the allowances that do not grow with the cohort, the reserve is as tight as a biobank's.
    monkeypatch.setattr("gwas_mpi.structure.candidates._PER_SAMPLE", 1)
    monkeypatch.setattr("gwas_mpi.mixed.memory._SMALL_ARRAYS", 0)
    monkeypatch.setattr(CudaBackend, "cells_at_a_time", 8 * n_samples)
    stages, rows, peaks = counts_by_stage(cupy, monkeypatch), [], []
    for traits in ("Y1", "Y1,Y2,Y3"):
        with counting(cupy) as counts:
            gwas_mpi.fit(
                geno=study.geno, pheno=study.pheno, covar=study.covar, traits=traits, out=tmp_path / traits, **CUDA
            )
        rows.append(counts["rows down", (n_samples,)] + counts["rows down", (768,)])
        peaks.append({name: counts["peak"] for name, counts in stages.items()})
    assert n_segments < (rows[1] - rows[0]) / 2 <= n_segments + 8
    loading = stages["Checking variants"] + stages["Reading genotypes"]
    assert loading["syncs"] <= 2 * 2
    assert loading["rows up", (768 // 4,)] == 2 * n_variants
    memory = FitMemory(n_samples, n_variants, 1, 2, n_segments, "cavi", CudaBackend.max_models, 8 * n_samples)
    assert max(peaks[0].values()) < memory.needed(1)
    growth = max(peaks[1][name] - peaks[0][name] for name in stages)
    assert 0 < growth < memory.needed(3) - memory.needed(1)


@pytest.mark.parametrize("binary", [False, True])
def test_step_two_uploads_each_genotype_once_and_waits_once_a_batch(cupy, tmp_path, monkeypatch, binary):
    study = simulate(tmp_path / "study", samples=250, variants=12, chromosomes=3, n_traits=1, missing_rate=0.05)
    values = np.random.default_rng(0).standard_normal((50, 250))
    values = {f"T{t}": (row > 0).astype(int) if binary else row for t, row in enumerate(values)}
    inputs = {"no_model": True, "geno": study.geno, "pheno": write_table(tmp_path / "p", values), "covar": study.covar}
    monkeypatch.setattr("gwas_mpi.commands.test.BATCH_BYTES", 14 * 250 * 100)  # about as in a biobank
    monkeypatch.setattr("gwas_mpi.parallel.Ranks.n_cores", lambda _: 1)
    test_unit, batches = association_pass.AssociationPass._test_chunk, []

    def counted(*arguments):
        with counting(cupy) as counts:
            tested = test_unit(*arguments)
        batches.append((counts["syncs"], counts["rows up", (64,)]))
        return tested

    expected = gwas_mpi.test(**inputs, out=tmp_path / "cpu", device="cpu", quiet=True)
    monkeypatch.setattr(association_pass.AssociationPass, "_test_chunk", counted)
    assert not gwas_mpi.test(**inputs, out=tmp_path / "gpu", task="1/2", **CUDA).tables
    gwas_mpi.test(**inputs, out=tmp_path / "gpu", task="2/2", **CUDA)
    assert batches == [(1, 4)] * 3
    # A machine with no GPU, which would read the files several times, finds every record that it looks for.
    monkeypatch.setattr(association_pass.AssociationPass, "_test_chunk", None)
    merged = gwas_mpi.merge(out=tmp_path / "gpu", device="cpu", quiet=True)
    for trait in values:
        np.testing.assert_allclose(z_scores(merged.tables[trait]), z_scores(expected.tables[trait]), atol=1e-4)
