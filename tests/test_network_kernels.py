"""The kernels of fine-mapping, on each backend, against float64 NumPy."""

import numpy as np
import pytest
from scipy.special import softmax

from gwas_mpi import GwasError
from gwas_mpi.backend import networks as contract
from gwas_mpi.backend.cuda import CudaBackend
from gwas_mpi.backend.layout import LEVEL
from gwas_mpi.backend.networks import GRADIENT, TEMPERATURE, TILE, VALUE, Networks, n_shared
from gwas_mpi.backend.selfcheck import verify
from gwas_mpi.streams import hashed

KEY, N_PAIRS = 11, 2


def uniforms(counter, count):
    key = np.uint32(hashed(np.uint32(KEY), counter))
    return np.array([((hashed(key, i) >> 9) + 0.5) / 2**23 for i in range(count)])


def network(widths, shared, inputs):
    units, rest = np.tanh(inputs + shared[: widths[0]]), shared[widths[0] :]
    for width in widths[1:]:
        layer, rest = np.split(rest, [width * (units.shape[-1] + 1)])
        layer = layer.reshape(width, -1)
        units = np.tanh(units @ layer[:, :-1].T + layer[:, -1])
    return units @ rest


def reference_fit(widths, evidence, local, shared):
    """`Networks.fit` at the first step, for arrays with a row a variant."""
    width, draws = widths[0], uniforms(0, 2 * N_PAIRS * widths[0])
    noise = (np.sqrt(-2 * np.log(draws[::2])) * np.cos(2 * np.pi * draws[1::2])).reshape(N_PAIRS, 1, width)
    mean, spread = local[:, :width], np.exp(local[:, width:-1])
    weights = mean + spread * np.concatenate([noise, -noise])
    low, middle, high = (network(widths, shared, weights * x) for x in (-1, 0, 1))
    u = np.einsum("jfk,kdj->djf", evidence[:, 2:].reshape(-1, 2, 2), np.array([low - middle, high - middle]))
    misfit = ((evidence[:, :2] - u) ** 2).sum(axis=2).mean(axis=0) / 2
    divergence = (spread**2 + mean**2 - 1 - 2 * np.log(spread)).sum(axis=1) / 2
    return np.column_stack([misfit, u.mean(axis=0), divergence])


def differences(function, point):
    steps = 1e-5 * np.eye(point.size).reshape(-1, *point.shape)
    return np.array([function(point + step) - function(point - step) for step in steps]).reshape(point.shape) / 2e-5


def by_variant(tiles, span):
    rows = np.moveaxis(tiles, -1, 1).reshape(-1, *tiles.shape[1:-1]).astype(float)
    return rows[TILE * span[0] : TILE * span[0] + span[1]]


def random_networks(backend, widths, spans):
    rng, n_tiles = np.random.default_rng(1), spans[-1][0] + -(-spans[-1][1] // TILE)
    local = rng.uniform(-1, 0.7, (n_tiles, 4, 2 * widths[0] + 1, TILE))
    shared = rng.uniform(-1, 1, (len(spans), 4, n_shared(widths))) / np.sqrt(max(widths) / 3)
    local[:, GRADIENT:] = shared[:, GRADIENT:] = 0
    floats = (
        np.full(len(spans), 0.9),
        rng.normal(size=(n_tiles, 6, TILE)),
        local,
        shared,
        np.zeros((n_tiles, 4, TILE)),
    )
    integers = (backend.to_device(np.array(values), np.int32) for values in (widths, spans))
    return Networks(*integers, *(backend.to_device(array, np.float32) for array in floats))


@pytest.mark.parametrize(
    ("widths", "spans"),
    [((5,), [(0, 1), (1, 135)]), ((1,), [(0, 16)]), ((3, 4, 2), [(0, 19), (2, 7)]), ((16, 16), [(0, 3)])],
)
def test_gradients_are_the_finite_differences_of_the_objective(backend, widths, spans):
    networks = random_networks(backend, widths, spans)
    backend.train_networks(networks, 1, N_PAIRS, 0.0, KEY)
    found = Networks(*map(backend.to_host, networks))
    for span, shared in zip(spans, found.shared.astype(float), strict=True):
        check_gradients(widths, *(by_variant(a, span) for a in (found.evidence, found.local, found.fit)), shared)


def check_gradients(widths, evidence, local, fit, shared):
    values, logits, gumbel = local[:, VALUE], local[:, VALUE, -1], -np.log(-np.log(uniforms(1, len(local))))

    def gains(values=values, parameters=shared[VALUE]):
        return -reference_fit(widths, evidence, values, parameters)[:, [0, 3]].sum(axis=1)

    def relaxed(logits):
        return softmax((logits + gumbel) / TEMPERATURE) @ gains() - softmax(logits) @ np.log(softmax(logits))

    close = {"rtol": 2e-3, "atol": 1e-3}
    np.testing.assert_allclose(fit, reference_fit(widths, evidence, values, shared[VALUE]), **close)
    for row, step in enumerate(1e-5 * np.eye(values.shape[1])[:-1]):
        np.testing.assert_allclose(
            local[:, GRADIENT, row], (gains(values + step) - gains(values - step)) / 2e-5, **close
        )
    np.testing.assert_allclose(local[:, GRADIENT, -1], differences(relaxed, logits), **close)
    drawn = (logits + gumbel).argmax()
    expected = differences(lambda parameters: gains(parameters=parameters)[drawn], shared[VALUE])
    np.testing.assert_allclose(shared[GRADIENT], expected, **close)
    assert np.abs(expected).max() > 0.05


def test_steps_are_adams(backend):
    def after(n_steps):
        networks = random_networks(backend, (3, 2), [(0, 32)])
        backend.train_networks(networks, n_steps, N_PAIRS, 0.05, KEY)
        local, shared = backend.to_host(networks.local), backend.to_host(networks.shared)
        return np.hstack([np.moveaxis(local, 1, 0).reshape(4, -1), shared[0]]).astype(float)

    factor = np.ones((2, 7, TILE))
    factor[:, -1] = contract.LOGIT_RATE
    factor = np.append(factor, np.ones(n_shared((3, 2))))
    (value, _, first, second), (a, b) = after(0), contract.DECAYS
    for step in (1, 2, 3):
        found = after(step)
        first, second = a * first + (1 - a) * found[GRADIENT], b * second + (1 - b) * found[GRADIENT] ** 2
        direction = first / (1 - a**step) / (np.sqrt(second / (1 - b**step)) + contract.EPSILON)
        value = value + 0.05 * 0.9 ** (step - 1) * factor * direction
        np.testing.assert_allclose(found[VALUE], value, atol=1e-5)


@pytest.mark.parametrize(("n_variants", "n_padded"), [(1, 256), (7, 4352)])
def test_products_with_the_features_of_dosages(backend, n_variants, n_padded):
    rng, put = np.random.default_rng(2), backend.to_device
    levels = np.maximum(rng.integers(-500, 2 * LEVEL + 1, (n_variants, n_padded)), -1)
    centre, rows, effects = rng.random((n_variants, 2)), rng.normal(size=(6, n_padded)), rng.normal(size=(4, 2))
    index, called = rng.integers(n_variants, size=4), levels >= 0
    a, d = (levels / LEVEL - centre[:, :1]) * called, (1 - np.abs(levels / LEVEL - 1) - centre[:, 1:]) * called
    about = (put(levels, np.int16), put(centre, np.float32))
    sums = backend.to_host(backend.feature_sums(*about, put(rows, np.float32), True))
    np.testing.assert_allclose(sums, [rows @ x.T for x in (a, d, a * a, a * d, d * d, called)], atol=1e-3)
    plain = backend.to_host(backend.feature_sums(*about, put(rows, np.float32), False))
    np.testing.assert_allclose(plain, [rows @ a.T, rows @ d.T], atol=1e-3)
    combined = backend.to_host(backend.combine_features(*about, put(index, np.int32), put(effects, np.float32)))
    np.testing.assert_allclose(combined, effects[:, 0] @ a[index] + effects[:, 1] @ d[index], atol=1e-5)


def test_the_self_check_passes_the_cuda_kernels_and_stops_a_wrong_one(cuda_visible, monkeypatch):
    with cuda_visible():
        verify(CudaBackend(0), contract.exercise)
        monkeypatch.setattr("gwas_mpi.backend.cuda.networks.EPSILON", 0.2)
        with pytest.raises(GwasError, match="a network's fit disagrees"):
            verify(CudaBackend(0), contract.exercise)
