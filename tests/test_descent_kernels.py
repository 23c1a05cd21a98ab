"""The contract of the lasso's kernels, on every backend, against float64 NumPy."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit
from support import codes_of

from gwas_mpi.backend.descent import Quadratics, Responses, WorkingSets
from gwas_mpi.backend.layout import pack, pad_samples
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.backend.rows import Rows
from gwas_mpi.parallel import Ranks
from gwas_mpi.penalised.genome import Genome, GroupedPlan
from gwas_mpi.penalised.penalty import Penalty


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("n_samples", [37, 4500])
def test_predictions_and_gradients(backend, n_samples, binary):
    rng, put, get = np.random.default_rng(0), backend.to_device, backend.to_host
    codes, edges, models = rng.integers(4, size=(6, n_samples)), np.array([0, 5, 5, 7, 10]), [3, 1, 0]
    row, values, effects = rng.integers(6, size=10), rng.normal(size=(10, 4)), 4 * rng.normal(size=10)
    effects[1] = 0
    covariates, coefficients = rng.normal(size=(3, n_samples)), rng.normal(size=(4, 3))
    outcomes, weights = rng.integers(2, size=(4, n_samples)), rng.integers(3, size=(4, n_samples))
    sets = WorkingSets(put(pack(codes)), put(row, np.int32), put(values, np.float32), put(edges, np.int32))
    responses = Responses(*(put(pad_samples(x)) for x in (outcomes, weights, *np.full((3, 4, n_samples), 7))))
    chosen, basis = put(np.array(models, np.int32)), put(pad_samples(covariates))
    arguments = (put(effects, np.float32), basis, put(coefficients, np.float32), responses, binary)
    totals = get(backend.predict(sets, chosen, *arguments))
    slopes, covariate_slopes = map(get, backend.gradients(sets, chosen, basis, *responses[-2:]))
    x = np.take_along_axis(values, codes[row], axis=1)
    for place, m in enumerate(models):
        own = slice(edges[m], edges[m + 1])
        predictor = effects[own] @ x[own] + coefficients[m] @ covariates
        mean = expit(predictor) if binary else predictor
        residual, curvature = weights[m] * (outcomes[m] - mean), weights[m] * (mean * (1 - mean) if binary else 1)
        loss = np.logaddexp(0, predictor) - outcomes[m] * predictor if binary else (outcomes[m] - mean) ** 2 / 2
        for found, expected in zip(responses[2:], (predictor, residual, curvature), strict=True):
            np.testing.assert_allclose(get(found)[m, :n_samples], expected, atol=2e-5)
        np.testing.assert_allclose(totals[place], [weights[m] @ loss, curvature.sum()], rtol=1e-5)
        np.testing.assert_allclose(slopes[own].T, [x[own] @ residual, x[own] ** 2 @ curvature], rtol=1e-5, atol=1e-3)
        np.testing.assert_allclose(covariate_slopes[m], covariates @ residual, rtol=1e-5, atol=1e-3)
    assert (get(responses.residuals)[2, :n_samples] == 7).all()
    assert not slopes[5:7].any()


@pytest.mark.slow
def test_the_portable_decoder_meets_the_same_contract():
    command = [sys.executable, "-m", "pytest", "-q", "-k", "cpu and predictions", __file__]
    done = subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout.replace("passed", "ok")


def descend(backend, hessian, penalty, state, lambda_, max_updates=10_000):
    """As the second of two models."""
    put, n = backend.to_device, len(hessian)
    size, shares = np.zeros(n, np.int32), penalty.shares.repeat(penalty.sizes, axis=0)
    size[penalty.edges[:-1]] = penalty.sizes
    twice = (np.tile(hessian.ravel(), 2).astype(np.float32), np.array([0, n * n]), np.array([0, n, 2 * n], np.int32))
    problems = Quadratics(*map(put, (*twice, np.tile(size, 2), np.tile(shares, (2, 1)))))
    both, settings = put(np.tile(state, 2)), put(np.array([[lambda_, 1e-6]] * 2))
    backend.descend(problems, put(np.array([1], np.int32)), settings, both, max_updates)
    assert (backend.to_host(both)[:, :n] == state).all()
    return backend.to_host(both)[:2, n:]


@pytest.mark.parametrize(("sizes", "mix"), [([1] * 140, 1), ([1, 5, 1, 2, 9, 3] * 7, 0.5), ([4, 1, 6] * 3, 0)])
def test_descent_reaches_the_optimum(backend, sizes, mix):
    rng, n, lambda_ = np.random.default_rng(1), sum(sizes), 1.5 if mix else 2.2
    penalty, x = Penalty(np.cumsum([0, *sizes], dtype=np.int32), mix), rng.normal(size=(n, 400))
    x[1:] += 0.7 * x[:-1]
    x[2] = 0
    hessian, stretch = (x @ x.T / 400).astype(np.float32), rng.uniform(0.8, 1.2, n)
    start, stretched = rng.normal(size=n) * (rng.random(n) < 0.1) * x.any(axis=1), hessian * stretch * stretch[:, None]
    gradient = x @ rng.normal(size=400) / 20 * stretch - stretched @ start
    b, g = descend(backend, hessian, penalty, np.stack([start, gradient, stretch]), lambda_)
    np.testing.assert_allclose(g, gradient - stretched @ (b - start), atol=1e-9)
    opened = []
    for own, slope in zip(np.split(b, penalty.edges[1:-1]), np.split(g / lambda_, penalty.edges[1:-1]), strict=True):
        excess = np.maximum(np.abs(slope) - mix, 0)
        opened.append(own.any())
        if own.any():
            np.testing.assert_allclose(np.sign(slope) * excess, (1 - mix) * own / np.linalg.norm(own), atol=1e-5)
            assert (np.sign(own) * slope >= (mix - 1e-5) * (own != 0)).all()
        else:
            assert np.linalg.norm(excess) <= 1 - mix + 1e-5
    assert 0 < sum(opened) < len(opened)


def test_descent_is_greedy_and_takes_one_of_two_twins(backend):
    hessian, penalty = np.diag([1.0, 1, 9, 1]), Penalty(np.arange(5, dtype=np.int32))
    hessian[1, 3] = hessian[3, 1] = 1
    state = np.array([[0, 0, 0, 0], [2, -3, 5, -3], [1, 1, 1, 1.0]])
    assert descend(backend, hessian, penalty, state, 1, max_updates=1)[0].tolist() == [0, -2, 0, 0]
    assert descend(backend, hessian, penalty, state, 1)[0] == pytest.approx([1, -2, 4 / 9, 0])


@pytest.mark.parametrize("grouped", [False, True])
def test_a_precise_pass_bounds_every_entry_lambda_closely(backend, grouped):
    rng, n_samples = np.random.default_rng(2), 300
    dosages = rng.binomial(2, rng.uniform(0.03, 0.97, (150, 1)), (150, n_samples)).astype(float)
    residuals = rng.normal(size=(3, n_samples))
    residuals[1, 0] = 30
    dosages[(rng.random(dosages.shape) < 0.4) & (residuals[0] > 0)] = np.nan  # missing calls that go with the trait
    codes, edges = codes_of(dosages), np.cumsum([0, *([1, 4, 10] * 10 if grouped else [1] * 150)], dtype=np.int32)
    penalty, counts = Penalty(edges, 0.4, 0.5), np.stack([(codes == code).sum(axis=1) for code in range(4)], axis=1)
    plan, rows = GroupedPlan(counts, np.zeros(150, int), penalty), backend.to_device(pack(codes))
    genome = Genome(GenotypeOperator(backend, Ranks(), plan, n_samples, Rows(backend, rows)), penalty)
    x = np.nan_to_num(dosages - np.nanmean(dosages, axis=1, keepdims=True))
    n_best = np.array([200, 7, 1])
    for gradient, best, n in zip(
        residuals @ x.T / x.std(axis=1), genome.screen(residuals, n_best, True), n_best, strict=True
    ):
        exact = np.array([
            brentq(lambda t, g=g: np.linalg.norm(np.maximum(np.abs(g) - 0.4 * t, 0)) - 0.6 * len(g) ** 0.5 * t, 0, 1e4)
            for g in np.split(gradient, edges[1:-1])
        ])  # fmt: skip
        np.testing.assert_allclose(penalty.entry_lambdas(gradient), exact, rtol=1e-8)
        assert len(best.groups) == min(n, len(exact))
        assert (np.diff(best.scores) <= 0).all()
        assert (best.scores >= exact[best.groups]).all()
        assert (best.scores <= exact[best.groups] + 0.01 * exact.max()).all()
        assert np.delete(exact, best.groups).max(initial=0) <= best.scores[-1]
