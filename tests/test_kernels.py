"""The contract of every kernel, on each backend, against float64 NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import spike_and_slab_mean
from scipy.special import expit
from scipy.stats import kstest
from support import unpack

from gwas_mpi.backend.base import (
    ADAM_DECAYS,
    MAX_SLICES,
    SLAB,
    AdamState,
    Backend,
    Residuals,
    SweepBlock,
    SweepModels,
    SweepVariants,
    digit_limit,
    slices_for,
)
from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.dosages import Plane, to_words
from gwas_mpi.backend.layout import BLOCK, LEVEL, UNIT, pack, pad_samples, padded

SHAPES = [(1, 1, 1), (37, 300, 3), (256, 513, 7), (261, 256, 13), (130, 1300, 35), (19, 255, 70), (309, 3100, 12)]


def problem(backend, n_variants, n_samples, seed=0):
    """Random codes (junk in the padding too) and tables on the device, and the matrix that they stand for."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(256, size=(n_variants, padded(n_samples) // 4), dtype=np.uint8)
    tables = rng.integers(2 * UNIT + 1, size=(n_variants, 4), dtype=np.uint8)
    x = np.take_along_axis(tables, unpack(codes, n_samples), axis=1).astype(float)
    return rng, backend.to_device(codes), backend.to_device(tables), x


def assert_close(found, expected, tolerance):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize(("n_variants", "n_samples", "n_rows"), SHAPES)
def test_whole_numbers_are_multiplied_exactly(backend, n_variants, n_samples, n_rows):
    rng, codes, tables, x = problem(backend, n_variants, n_samples)
    rows = rng.integers(-32512, 32513, size=(n_rows, n_samples))
    rows[:, 0] = digit_limit(2)
    digits = backend.to_digits(backend.to_device(pad_samples(rows)), 2)
    assert np.array_equal(backend.to_host(backend.dot(codes, tables, digits)), rows @ x.T)
    assert np.array_equal(backend.to_host(digits.total), rows.sum(axis=1))


@settings(max_examples=12)
@given(st.integers(1, 300), st.integers(2, 700), st.integers(1, 9), st.integers(1, 4), st.integers(0, 99))
def test_products_match_float64(backend, n_variants, n_samples, n_rows, n_slices, seed):
    rng, codes, tables, x = problem(backend, n_variants, n_samples, seed)
    rows, effects = rng.standard_normal((n_rows, n_samples)), rng.standard_normal((n_rows, n_variants))
    weights = rng.random((2, n_samples)) * (rng.random((2, n_samples)) < 0.8)
    weight_of_row, centre = rng.integers(2, size=n_rows, dtype=np.int32), rng.uniform(0, 32, n_variants)
    x -= centre[:, None]
    precision = max(1 / digit_limit(n_slices), 2e-6)

    on_device = backend.to_device(pad_samples(rows))
    digits = backend.quantize(
        on_device, n_slices, backend.to_device(pad_samples(weights)), backend.to_device(weight_of_row)
    )
    found = backend.to_host(backend.dot(codes, tables, digits, backend.to_device(centre)))
    bound = 2 * precision * np.abs(rows).max() * np.linalg.norm(x, axis=1)
    assert (np.abs(found - rows * weights[weight_of_row] @ x.T) <= bound).all()

    backend.add_product(codes, tables, backend.to_device(centre), backend.to_device(effects), n_slices, on_device)
    bound = 2 * precision * np.abs(effects).max() * 32 * np.sqrt(n_variants)
    assert (np.abs(backend.to_host(on_device)[:, :n_samples] - rows - effects @ x) <= bound).all()


@pytest.mark.parametrize(("n_variants", "n_samples", "n_rows"), [*SHAPES, (SLAB + 5, 200, 2)])
def test_xb(backend, n_variants, n_samples, n_rows):
    rng, codes, tables, x = problem(backend, n_variants, n_samples)
    effects, centre = rng.standard_normal((n_rows, n_variants)), np.full(n_variants, 7.5)
    out = backend.xp.ones((n_rows, padded(n_samples)), np.float32)
    backend.add_product(codes, tables, backend.to_device(centre), backend.to_device(effects), 3, out)
    assert_close(backend.to_host(out)[:, :n_samples], 1 + effects @ (x - 7.5), 1e-5)


def test_the_largest_values_do_not_overflow(backend):
    n_samples = 2**19 + 256  # 32 * 128 * n_samples passes 2^31
    codes, tables = backend.xp.zeros((4, n_samples // 4), np.uint8), backend.to_device(np.full((4, 4), 32, np.uint8))
    digits = backend.to_device(np.full((1, n_samples), -128, np.int8))
    assert backend.to_host(backend.dot_digits(codes, tables, digits)).tolist() == [[-128 * 32 * n_samples] * 4]


@pytest.mark.parametrize("n_threads", [1, 2, 3])
def test_many_columns_on_the_cpu_are_exact_over_many_samples(n_threads):
    backend = CpuBackend()
    backend._n_threads = n_threads
    rng, codes, tables, x = problem(backend, 50, 2**15 + 700)
    rows = rng.integers(-127, 128, size=(25, x.shape[1] - 256))
    rows[:, 0] = 127
    found = backend.dot(codes, tables, backend.to_digits(pad_samples(rows), 1), first_sample=256)
    assert np.array_equal(found, rows @ x[:, 256:].T)


def test_an_outlier_does_not_cost_other_samples_their_precision(backend):
    rng, codes, tables, x = problem(backend, 20, 500)
    rows = rng.standard_normal((1, 500)).astype(np.float32)
    rows[0, 7] = 1e4
    digits = backend.to_digits(backend.to_device(pad_samples(rows)), slices_for(rows, 1e-5))
    # Centred on the outlier's own genotype, the product is that of the other samples alone.
    found = backend.to_host(backend.dot(codes, tables, digits, backend.to_device(x[:, 7])))
    assert_close(found, rows @ (x - x[:, 7:8]).T, 1e-4)


@pytest.mark.parametrize(("n_variants", "n_samples"), [(1, 5), (50, 777), (256, 256)])
def test_gram(backend, n_variants, n_samples):
    rng, codes, tables, x = problem(backend, n_variants, n_samples)
    mask = rng.random(n_samples) < 0.7
    gram = backend.gram(codes, tables, backend.to_device(pad_samples(mask[None], np.uint8)[0]))
    assert np.array_equal(backend.to_host(gram), x * mask @ x.T)


@pytest.mark.parametrize(("n_variants", "n_samples", "n_masks"), [(1, 1, 1), (41, 2500, 3)])
def test_counts(backend, n_variants, n_samples, n_masks):
    rng, codes, _, _ = problem(backend, n_variants, n_samples)
    masks, plain = rng.random((n_masks, n_samples)) < 0.6, unpack(backend.to_host(codes), n_samples)
    expected = [[np.bincount(row[mask], minlength=4) for row in plain] for mask in masks]
    assert np.array_equal(backend.to_host(backend.count_codes(codes, backend.to_device(pack(masks)))), expected)


@pytest.mark.parametrize(
    ("n_words", "n_samples", "start", "stop"), [(1, 2, 0, 2), (3, 301, 17, 290), (35, 140, 0, 140)]
)
def test_close_pairs(backend, n_words, n_samples, start, stop):
    bits = np.random.default_rng(0).integers(2**64, size=(n_words, n_samples), dtype=np.uint64)
    bits[:, -1] = bits[:, start]
    distance = np.bitwise_count(bits[:, :, None] ^ bits[:, None, :]).sum(axis=0)
    limit = int(32 * n_words - 6 * np.sqrt(n_words))
    expected = [[i, j] for i, j in np.argwhere(np.triu(distance < limit, 1)).tolist() if start <= i < stop]
    found = backend.close_pairs(backend.to_device(bits), start, stop, limit, len(expected))
    assert sorted(backend.to_host(found).tolist()) == expected
    assert backend.close_pairs(backend.to_device(bits), start, stop, limit, len(expected) - 1) is None


@pytest.mark.parametrize(("size", "n_models", "n_slices", "n_sweeps"), [(1, 1, 1, 1), (67, 19, 2, 3), (256, 5, 1, 2)])
def test_sweep(backend, size, n_models, n_slices, n_sweeps):
    n_samples, start, n_variants, put = 300, 11, size + 15, backend.to_device
    rng, codes, tables, x = problem(backend, size, n_samples)
    block = slice(start, start + size)
    mean, log_variance = rng.uniform(0, 2, n_variants), rng.uniform(-3, 0, n_variants)
    norm, loadings = rng.uniform(8, 12, (2, n_variants)), rng.standard_normal((2, 3, n_variants))
    norm[1, start + size // 2] = 0
    effects = 0.05 * rng.standard_normal((n_models + 2, n_variants))
    drift, step = rng.standard_normal((n_models, 3)), rng.choice([0.5, 1], n_models)
    index = np.column_stack(
        [rng.permutation(n_models + 2)[:n_models], np.arange(n_models) % 2, np.arange(n_models) % 3 + 3]
    )
    sparsity, exponent = rng.choice([1e-3, 0.1, 1], n_models), rng.uniform(-1, 0, n_models)
    slab, noise = rng.uniform(0.01, 0.1, n_models), rng.uniform(0.3, 1, n_models)
    correlation = np.zeros((BLOCK, BLOCK))
    correlation[:size, :size] = np.corrcoef(np.cumsum(rng.standard_normal((size, 400)), axis=0) % 7).reshape(size, size)
    rows = rng.integers(-127, 128, (n_models, n_samples))
    rows[:, 0] = 127
    rows = rows / 32

    residuals = backend.to_digits(put(pad_samples(rows)), n_slices)
    variants = SweepVariants(*(put(array, np.float32) for array in (mean, log_variance, norm, loadings)))
    prior = np.column_stack([(1 - sparsity) / sparsity, slab, exponent, noise, step])
    models = SweepModels(put(effects, np.float32), put(drift, np.float32), put(index, np.int32), put(prior, np.float32))
    sums = backend.dot_digits(codes, tables, residuals.digits)
    update = backend.sweep(sums, residuals, put(correlation, np.float32), variants, models, start, 4, n_sweeps)
    out = backend.xp.zeros((n_models, padded(n_samples)), np.float32)
    backend.add_digits(codes, tables, update, out)

    x = x / UNIT - mean[block, None]
    changes = backend.to_host(models.effects) - effects.astype(np.float32)
    assert not changes[:, :start].any()
    assert not changes[:, block.stop :].any()
    assert changes.any(axis=1).sum() == n_models
    for k, (row, design, left_out) in enumerate(index):
        s, own = norm[design, block], loadings[design, :, block]
        first = (x @ rows[k] - drift[k] @ own) / np.maximum(s, 1e-9)
        u, moved = s * effects[row, block], np.zeros(size)
        slabs = slab[k] * np.exp(exponent[k] * log_variance[block]) * s**2 * (left_out != 4)
        for j in list(range(size)) * n_sweeps:
            z = first[j] - correlation[j, :size] @ moved + u[j] + moved[j]
            moved[j] = spike_and_slab_mean(z, slabs[j], noise[k], sparsity[k]) - u[j]
        change = changes[row, block]
        assert_close(change, step[k] * moved / np.maximum(s, 1e-9), 0.6 / 127)
        assert_close(backend.to_host(out)[k, :n_samples], -change @ x, 1e-4)
        assert_close(backend.to_host(models.drift)[k], drift[k] - own @ change, 1e-4)


@pytest.mark.parametrize(("n_models", "n_slices", "n_covariates"), [(1, 1, 1), (9, 2, 35), (67, 1, 3)])
def test_a_run_of_blocks_gives_the_bits_of_its_separate_kernels(backend, n_models, n_slices, n_covariates):
    n_samples, n_variants, edges = 300, 60, [(0, 40), (40, 41), (41, 60)]
    rng, codes, tables, _ = problem(backend, n_variants, n_samples)

    def floats(*shape):
        return backend.to_device(rng.uniform(0.5, 1.5, shape), np.float32)

    correlation = backend.to_device(0.5 ** np.abs(np.arange(BLOCK)[:, None] - np.arange(BLOCK)), np.float32)
    blocks = [SweepBlock(codes[low:high], tables[low:high], correlation, low, low) for low, high in edges]
    norm, loadings = 12 * floats(2, n_variants), floats(2, n_covariates, n_variants) / 10
    variants = SweepVariants(floats(n_variants), floats(n_variants), norm, loadings)
    design = np.arange(n_models) % 2
    index = backend.to_device(np.column_stack([np.arange(n_models), design, np.full(n_models, 40)]), np.int32)
    prior = backend.to_device([[3, 0.01, -0.5, 0.6, 1]] * n_models, np.float32)
    weights, start = backend.to_padded(floats(2, n_samples)), rng.standard_normal((n_models, n_samples))
    found = []
    for sweep_blocks in (type(backend).sweep_blocks, Backend.sweep_blocks):
        residuals = Residuals(backend.to_padded(start), weights, backend.to_device(design, np.int32), n_slices)
        state = [backend.xp.zeros((n_models, length), np.float32) for length in (n_variants, n_covariates)]
        sweep_blocks(backend, blocks, residuals, variants, SweepModels(*state, index, prior), 2)
        found.append([backend.to_host(array) for array in (*state, residuals.rows)])
    for fused, separate in zip(*found, strict=True):
        np.testing.assert_array_equal(fused, separate)
    effects, drift, _ = found[0]
    assert not effects[:, 40].any()
    assert_close(drift, -np.einsum("mv,mcv->mc", effects, backend.to_host(loadings)[design]), 1e-4)


@pytest.mark.parametrize(("precision", "n_slices"), [(np.float32, 1), (np.float32, 2), (np.float64, 4)])
def test_effects_are_rounded_alike_on_each_device(backend, precision, n_slices):
    rng = np.random.default_rng(0)
    effects, centre = rng.standard_normal((3, 300)).astype(precision), rng.uniform(0, 32, 300)
    effects[1] = 0
    digits, scale, offset = map(
        backend.to_host, backend.to_update(*map(backend.to_device, (effects, centre)), n_slices)
    )
    rounded = (digits * scale[:, None].astype(float)).reshape(3, n_slices, -1).sum(axis=1)
    assert_close(rounded[:, :300], effects, max(0.51 / digit_limit(n_slices), 1e-7))
    assert_close(offset, -rounded[:, :300] @ centre, 1e-5)
    np.testing.assert_array_equal(digits, CpuBackend().to_update(effects, centre, n_slices).digits)


@given(st.integers(1, 60), st.floats(0, 6), st.sampled_from([0.05, 1e-5]), st.integers(0, 99))
def test_slices_resolve_the_upper_quartile(n, skew, precision, seed):
    rng = np.random.default_rng(seed)
    rows = rng.lognormal(0, skew, (2, n)) * rng.integers(-1, 2, (2, n))
    used = [np.abs(row[row != 0]) for row in rows if row.any()]
    spread = max([1, *(sizes.max() / np.quantile(sizes, 0.75, method="lower") for sizes in used)])
    enough = [n_slices for n_slices in (1, 2, 3) if spread / digit_limit(n_slices) <= precision]
    assert slices_for(rows, precision) == min([*enough, MAX_SLICES])


def test_products_on_a_run_of_samples(backend):
    rng, codes, tables, x = problem(backend, 45, 1280)
    rows, effects, x = rng.standard_normal((3, 512)), rng.standard_normal((3, 45)), x[:, 256:768]
    on_device = backend.to_device(rows, np.float32)
    assert_close(
        backend.to_host(backend.dot(codes, tables, backend.to_digits(on_device, 3), None, 256)), rows @ x.T, 1e-5
    )
    backend.add_product(codes, tables, backend.xp.zeros(45), backend.to_device(effects), 3, on_device, 256)
    assert_close(backend.to_host(on_device), rows + effects @ x, 1e-5)


def test_draw_gradients(backend):
    rng, put = np.random.default_rng(0), lambda array: backend.to_device(array, np.float32)
    mean, variance = np.full((3, 1024), 1.0), np.full((3, 1024), 2.25)
    values, masks = rng.random((2, 1280)) < 0.5, np.vstack([np.ones(1280), rng.random(1280) < 0.5])
    index = backend.to_device(np.array([[0, 0, 5], [1, 0, -1], [1, 1, 5]]), np.int32)

    def draw(binary=True, key=3, first=256):
        found = backend.draw_gradients(put(mean), put(variance), put(values), put(masks), index, first, key, binary)
        return [backend.to_host(array) for array in found]

    y, mask = values[[0, 1, 1], 256:], masks[[0, 0, 1], 256:]
    assert_close(np.array(draw(binary=False)), mask * np.array([y - mean, np.ones_like(mean)]), 1e-6)
    residuals, curvatures = draw()
    # The pair's mean probability falls with |e|, so it gives the draw away.
    grid = np.linspace(6, 0, 6001)
    pair = expit(1 + 1.5 * grid * np.array([[1], [-1]]))
    sizes = np.interp((y - residuals)[:2], pair.mean(axis=0), grid)
    assert kstest(sizes.ravel(), "halfnorm").pvalue > 0.01
    assert_close(curvatures[:2], np.interp(-sizes, -grid, (pair * (1 - pair)).mean(axis=0)), 1e-3)
    np.testing.assert_array_equal(curvatures[2], curvatures[0] * mask[2])  # one stream, one draw a sample
    np.testing.assert_array_equal(draw(first=0)[1][0, 256:], curvatures[0, :768])
    assert np.abs(np.corrcoef([*curvatures[:2], draw(key=4)[1][0]]) - np.eye(3)).max() < 0.12


def posterior(centre, precision, slab, noise, sparsity):
    """The mean, the second moment and the KL divergence from the prior, written out as in the paper."""
    s2 = 1 / (1 / slab + precision / noise)
    mu = s2 * centre * precision / noise
    psi = expit(np.log(sparsity / (1 - sparsity)) + np.log(s2 / slab) / 2 + mu**2 / s2 / 2)
    kl = psi * np.log(psi / sparsity) + (1 - psi) * np.log((1 - psi) / (1 - sparsity))
    return np.array([psi * mu, psi * (mu**2 + s2), kl + psi / 2 * ((mu**2 + s2) / slab - 1 - np.log(s2 / slab))])


def test_adam_follows_the_natural_gradient_of_the_elbo(backend):
    rng, shape, put = np.random.default_rng(0), (2, 601), lambda array: backend.to_device(array, np.float32)
    noise, sparsity, rate = np.array([[0.6], [1.0]]), np.array([[0.01], [0.4]]), np.array([[0.2], [0.1]])
    start, slab = np.array([rng.uniform(-4, 4, shape), rng.uniform(0.5, 1.5, shape)]), rng.uniform(0.5, 5, shape)
    pull, bend = rng.standard_normal(shape), rng.uniform(0.5, 1.5, shape)

    def terms(parameters):
        mean, second, kl = posterior(*parameters, slab, noise, sparsity)
        return np.array([mean, second, (pull * mean - bend * second / 2) / noise - kl])

    prior = np.hstack([1 / sparsity - 1, noise])
    arrays = (*start, np.zeros((2, 4, 601)), slab / noise, prior, np.zeros(shape), np.zeros(shape))
    state = AdamState(*map(put, arrays))
    backend.adam_step(state, put(pull), put(bend), put(rate[:, 0]), 0)
    mean, second, _ = terms(start)
    assert_close(backend.to_host(state.mean), mean, 1e-4)
    assert_close(backend.to_host(state.variance), second - mean**2, 1e-4)

    backend.adam_step(state, put(pull - bend * mean), put(bend), put(rate[:, 0]), 1)
    by_centre, by_precision = backend.to_host(state.moments)[:, [0, 2]].swapaxes(0, 1) / (1 - ADAM_DECAYS[0])
    # A natural gradient, written in the exponent's two coefficients, is the gradient in the two moments.
    in_moments = np.array([by_centre * np.sqrt(noise) * start[1] + start[0] * by_precision, -by_precision / 2]) / noise
    for step in 1e-5 * np.eye(2)[:, :, None, None]:
        slopes = (terms(start + step) - terms(start - step)) / 2e-5
        assert_close((in_moments * slopes[:2]).sum(axis=0), slopes[2], 1e-3)
    moves = [rate * natural / (np.abs(natural) + 1) for natural in (by_centre, by_precision)]
    after = start + np.array([moves[0] * np.sqrt(noise), moves[1] / 10])
    assert_close(np.array([backend.to_host(state.centre), backend.to_host(state.precision)]), after, 1e-5)
    assert_close(backend.to_host(state.mean), terms(after)[0], 1e-4)


@pytest.mark.parametrize(("n_variants", "n_samples", "n_rows"), [(1, 1, 1), (7, 300, 13), (131, 700, 35), (4, 9000, 2)])
def test_the_dosage_product_is_exact(backend, n_variants, n_samples, n_rows):
    rng = np.random.default_rng(0)
    levels, rows = rng.integers(-1, 2 * LEVEL + 1, (n_variants, n_samples)), rng.standard_normal((n_rows, n_samples))
    levels[0], levels[-1, ::3], rows[0] = 2 * LEVEL, -1, 1  # the largest sums there can be
    words = to_words(rows, 2)
    np.testing.assert_allclose(
        (words.words[::2] + 4096.0 * words.words[1::2])[:, :n_samples] * words.scale[:, None], rows, atol=1e-6
    )
    sums = backend.dot_words(
        backend.to_device(pad_samples(levels, np.int16)), tuple(Plane), backend.to_device(words.words)
    )
    planes = np.array([levels, levels**2 % 2**13, levels**2 // 2**13, levels < 0])
    np.testing.assert_array_equal(backend.to_host(sums), words.words[:, :n_samples] @ planes.transpose(0, 2, 1))
    fewer, expected = (
        backend.dot_words(
            backend.to_device(pad_samples(levels, np.int16)), tuple(Plane), backend.to_device(words.words), 1
        ),
        backend.to_host(sums),
    )
    expected[1:3, 1:] = 0
    np.testing.assert_array_equal(backend.to_host(fewer), expected)
