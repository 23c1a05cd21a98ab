"""The parts of `gpu.py kernels`: the card's peaks, and then each kernel as a share of the peak that bounds it."""

import json
import statistics
import time
from functools import partial

import numpy as np

from gwas_mpi.backend import open_backend
from gwas_mpi.backend.base import SLAB, Residuals, SweepBlock, SweepModels, SweepVariants
from gwas_mpi.backend.layout import BLOCK, imputed_tables, padded

IS_TIMED = True
SAMPLES, ROWS = 405_000, (1, 24, 256, 1200)
N_COVARIATES, N_BLOCKS = 12, 200


def median_seconds(setting, backend, function, repeats=9):
    """By CUDA events, after one call that compiles."""
    function()
    if setting.toy:
        return 1.0
    cuda, seconds = backend.xp.cuda, []
    for _ in range(repeats):
        # The first call keeps the card busy while the host queues the second, so that no launch gap is timed.
        function()
        start = cuda.get_current_stream().record()
        function()
        stop = cuda.get_current_stream().record()
        stop.synchronize()
        seconds.append(cuda.get_elapsed_time(start, stop) / 1000)
    return statistics.median(seconds)


def random_bytes(backend, shape):
    """Zeros would draw less power, and so run faster than real data."""
    rng, out = np.random.default_rng(0), backend.empty(shape, np.uint8)
    piece = backend.to_device(rng.integers(256, size=(min(shape[0], BLOCK), shape[1]), dtype=np.uint8))
    for start in range(0, len(out), len(piece)):
        out[start : start + len(piece)] = piece[: len(out) - start]
    return out


def int8_product(backend, a, b, out):
    """CuPy's own `@` does not take tensor cores for bytes."""
    from cupy_backends.cuda.api import runtime
    from cupy_backends.cuda.libs import cublas

    (one, zero), n = np.array([[1], [0]], np.int32), len(a)
    factors = (a.data.ptr, runtime.CUDA_R_8I, n, b.data.ptr, runtime.CUDA_R_8I, n)
    result = (out.data.ptr, runtime.CUDA_R_32I, n, cublas.CUBLAS_COMPUTE_32I, cublas.CUBLAS_GEMM_DEFAULT)
    handle = backend.xp.cuda.device.get_cublas_handle()
    cublas.gemmEx(handle, 1, 0, n, n, n, one.ctypes.data, *factors, zero.ctypes.data, *result)


def peaks(setting):
    backend, side = open_backend("cuda"), 32 if setting.toy else 8192
    timed, source = partial(median_seconds, setting, backend), random_bytes(backend, (4 * side, 4 * side))
    pinned, square = backend.staging(source.shape, np.uint8), source[:side, :side].copy()
    pinned[:] = 1
    halves, sums = (square / 256 - 0.5).astype(np.float16), backend.empty((side, side), np.int32)
    whole = (lambda: square @ square) if setting.toy else partial(int8_product, backend, square, square, sums)
    found = {
        "copy_bytes": 2 * source.nbytes / timed(source.copy),
        "pinned_bytes": source.nbytes / timed(lambda: source.set(pinned), 3),
        "fp16_products": side**3 / timed(lambda: halves @ halves),
        "int8_products": side**3 / timed(whole),
    }
    setting.record(**found)
    (setting.work.parent / "peaks.json").write_text(json.dumps(found))


class Problem:
    """Random genotypes, and random residuals of `n_rows` models."""

    def __init__(self, backend, n_samples, n_variants, n_rows):
        rng, xp, put = np.random.default_rng(0), backend.xp, partial(backend.to_device, dtype=np.float32)
        self.n_padded, self.codes = padded(n_samples), random_bytes(backend, (n_variants, padded(n_samples) // 4))
        self.tables, self.centre = backend.to_device(imputed_tables(np.ones(n_variants))), xp.full(n_variants, 16.0)
        rows = random_bytes(backend, (n_rows, self.n_padded)).astype(np.float32) / 64 - 2
        self.residuals = Residuals(rows, xp.ones((1, self.n_padded), np.float32), xp.zeros(n_rows, np.int32), 1)
        ones, loadings = np.ones(n_variants), rng.standard_normal((1, N_COVARIATES, n_variants))
        self.variants = SweepVariants(put(ones), put(-ones), put((n_samples / 2) ** 0.5 * ones[None]), put(loadings))
        index = backend.to_device([(row, 0, -1) for row in range(n_rows)], np.int32)
        state = (xp.zeros((n_rows, n_variants), np.float32), xp.zeros((n_rows, N_COVARIATES), np.float32))
        self.models = SweepModels(*state, index, put([[3, 1e-6, -0.5, 0.6, 0.1]] * n_rows))
        self.correlation = put(np.eye(BLOCK))
        self.effects = put(rng.standard_normal((n_rows, n_variants)) / 1000)


def products(setting):
    backend, peak = open_backend("cuda"), json.loads((setting.work.parent / "peaks.json").read_text())
    n_samples, sizes = (200, (16,)) if setting.toy else (SAMPLES, (BLOCK, SLAB))

    def report(kernel, n_rows, n_variants, function, n_bytes, n_products=0):
        seconds = median_seconds(setting, backend, function)
        floors = {"memory": n_bytes / peak["copy_bytes"], "tensor cores": n_products / peak["int8_products"]}
        bound = max(floors, key=floors.get)
        shape = {"kernel": kernel, "rows": n_rows, "variants": n_variants}
        setting.record(**shape, microseconds=round(1e6 * seconds), bound=bound, share=round(floors[bound] / seconds, 3))

    def time_all(n_rows):
        p = Problem(backend, n_samples, sizes[-1], n_rows)
        rows, cells = p.residuals.rows, n_rows * p.n_padded
        digits = backend.to_digits(rows, 1)
        report("quantize", n_rows, 0, partial(backend.quantize, rows, 1, *p.residuals[1:3]), 9 * cells)
        for n in sizes:
            codes, tables = p.codes[:n], p.tables[:n]
            update = backend.to_update(backend.to_device(p.effects[:, :n]), p.centre[:n], 1)
            dot, add = partial(backend.dot_digits, codes, tables), partial(backend.add_digits, codes, tables)
            report("X'R", n_rows, n, partial(dot, digits.digits), codes.nbytes + cells, n * cells)
            report("XB", n_rows, n, partial(add, update, rows), codes.nbytes + 8 * cells, n * cells)
        sums = backend.dot_digits(p.codes[: sizes[0]], p.tables[: sizes[0]], digits.digits)
        sweep = partial(backend.sweep, sums, digits, p.correlation, p.variants, p.models, 0, 0, 2)
        report("sweep", n_rows, sizes[0], sweep, p.correlation.nbytes + sums.nbytes)

    for n_rows in ROWS[:1] if setting.toy else ROWS:
        time_all(n_rows)


def passes(setting):
    """A whole pass's launches, for each block: the time on the card, beside the time that the host takes to queue."""
    backend = open_backend("cuda")
    n_samples, size, n_blocks = (200, 16, 2) if setting.toy else (SAMPLES, BLOCK, N_BLOCKS)
    for n_rows in ROWS[:1] if setting.toy else ROWS:
        p = Problem(backend, n_samples, size * n_blocks, n_rows)
        starts = range(0, size * n_blocks, size)
        blocks = [SweepBlock(p.codes[j : j + size], p.tables[j : j + size], p.correlation, j, 0) for j in starts]
        sweep = partial(backend.sweep_blocks, blocks, p.residuals, p.variants, p.models, 2)
        on_card = median_seconds(setting, backend, sweep, 1)
        start = time.perf_counter()
        sweep()
        queued = time.perf_counter() - start
        backend.wait()
        seconds = {"card": on_card, "queueing": queued, "wall": time.perf_counter() - start}
        setting.record(rows=n_rows, **{f"{k}_microseconds": round(1e6 * s / n_blocks) for k, s in seconds.items()})


PARTS = {part.__name__: part for part in (peaks, products, passes)}
