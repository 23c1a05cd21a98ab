"""Runs every kernel of two backends on one tiny problem, and stops if they disagree."""

from collections.abc import Callable

import numpy as np

from gwas_mpi.backend import descent, networks
from gwas_mpi.backend.base import AdamState, Backend, Residuals, SweepBlock, SweepModels, SweepVariants
from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.dosages import Plane, to_words
from gwas_mpi.backend.layout import BLOCK, CHUNK, LEVEL, UNIT, imputed_tables, pack
from gwas_mpi.errors import GwasError

_N_SAMPLES = 2 * CHUNK
"""More than one chunk, so that a kernel must step from one to the next."""
_N_VARIANTS = 70
"""No multiple of a tile, so that the ragged end is checked too."""
_WIDTHS = (3, 9, 17, 33)
"""Rows in a product; one for each tile that the GPU has."""
_TOLERANCE = 1e-4
"""Relative. Devices may take float32 sums in different orders."""
_SWEEP_TOLERANCE = 0.02
"""A sweep rounds its update to 1/127 of the largest change, and two devices may round one entry differently."""


def _exercise(backend: Backend) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    put = backend.to_device

    def floats(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    mean = np.ones(_N_VARIANTS, np.float32)
    codes = put(rng.integers(256, size=(_N_VARIANTS, _N_SAMPLES // 4), dtype=np.uint8))
    tables = put(imputed_tables(rng.uniform(0, 2, _N_VARIANTS)))
    centre = put(UNIT * mean)
    results = {"counts": backend.count_codes(codes, masks=codes[:2] & 0x55)}
    for width in _WIDTHS:
        rows = put(floats(width, _N_SAMPLES))
        results[f"X'R at {width} columns"] = backend.dot(codes, tables, backend.to_digits(rows, 1), centre)
        n_slices = 2 if width < 10 else 3  # effects in float32, and in float64
        backend.add_product(codes, tables, centre, put(floats(width, _N_VARIANTS)), n_slices, rows)
        results[f"XB at {width} columns"] = rows
    levels = put(rng.integers(-1, 2 * LEVEL + 1, size=(_N_VARIANTS, CHUNK), dtype=np.int16))
    for width, plane in ((9, Plane.LEVEL), *((3, plane) for plane in Plane)):
        words = put(to_words(floats(width, CHUNK), 1).words)
        results[f"dosage product {plane.name} at {width} columns"] = backend.dot_words(levels, (plane,), words)
    mask = put(rng.integers(2, size=_N_SAMPLES, dtype=np.uint8))
    results["Gram matrix"] = backend.gram(codes[:8], tables[:8], mask)

    residuals = Residuals(put(floats(2, _N_SAMPLES)), put(floats(2, _N_SAMPLES) ** 2), put([1, 0], np.int32), 2)
    variants = SweepVariants(put(mean), put(-mean), put(16 * mean[None]), put(floats(1, 1, _N_VARIANTS)))
    index = np.array([[0, 0, -1], [1, 0, -1]], np.int32)
    prior = np.array([[3, 0.01, -0.5, 0.6, 1]] * 2, np.float32)
    models = SweepModels(put(0.01 * floats(2, _N_VARIANTS)), put(floats(2, 1)), put(index), put(prior))
    correlation = put(0.5 ** np.abs(np.arange(BLOCK)[:, None] - np.arange(BLOCK)), np.float32)
    halves = (slice(0, _N_VARIANTS // 2), slice(_N_VARIANTS // 2, None))
    blocks = [SweepBlock(codes[half], tables[half], correlation, half.start, segment=0) for half in halves]
    backend.sweep_blocks(blocks, residuals, variants, models, n_sweeps=2)
    results["sweep"] = models.effects

    drawn_residuals, drawn_curvatures = backend.draw_gradients(
        values=put(floats(2, _N_SAMPLES) > 0, np.float32),
        masks=put(np.ones((1, _N_SAMPLES), np.float32)),
        mean=put(floats(2, CHUNK)),
        variance=put(floats(2, CHUNK) ** 2),
        index=put(index),
        first_sample=CHUNK,
        key=7,
        binary=True,
    )
    results["sampling"] = drawn_residuals + drawn_curvatures

    state = AdamState(
        centre=put(floats(2, _N_VARIANTS)),
        precision=put(1 + floats(2, _N_VARIANTS) ** 2),
        moments=put(floats(2, 4, _N_VARIANTS) ** 2),
        ratio=put(floats(2, _N_VARIANTS) ** 2),
        prior=put(prior[:, [0, 3]]),
        mean=put(floats(2, _N_VARIANTS)),
        variance=put(floats(2, _N_VARIANTS)),
    )
    gradient = put(floats(2, _N_VARIANTS))
    curvature = put(floats(2, _N_VARIANTS) ** 2)
    backend.adam_step(state, gradient, curvature, rate=put(mean[:2]), step=3)
    results["Adam step"] = state.mean + state.variance

    found = {name: backend.to_host(array) for name, array in results.items()}
    n_compared = 40
    bits = put(rng.integers(2**63, size=(2, n_compared), dtype=np.uint64))
    pairs = backend.close_pairs(bits, start=0, stop=n_compared, limit=58, capacity=n_compared**2)
    return found | {"close pairs": np.sort(backend.to_host(pairs) @ np.array([n_compared, 1]))}


def check_products(backend: Backend) -> None:
    """Stops unless X'R, XB and the dosage product agree with plain NumPy."""
    rng = np.random.default_rng(0)
    put = backend.to_device
    codes = rng.integers(4, size=(_N_VARIANTS, _N_SAMPLES))
    tables = imputed_tables(np.ones(_N_VARIANTS))
    x = tables[0, codes].astype(float)
    rows = rng.random((13, _N_SAMPLES), np.float32)
    effects = rng.random((13, _N_VARIANTS))
    words = to_words(rows, 1).words
    out = put(np.zeros_like(rows))
    packed = put(pack(codes))
    device_tables = put(tables)
    backend.add_product(packed, device_tables, put(np.zeros(_N_VARIANTS)), put(effects), 3, out)
    for name, found, expected in (
        ("X'R", backend.dot(packed, device_tables, backend.to_digits(put(rows), 3)), rows @ x.T),
        ("XB", out, effects @ x),
        ("the dosage product", backend.dot_words(put(x, np.int16), (Plane.LEVEL,), put(words))[0], words @ x.T),
    ):
        if not np.allclose(backend.to_host(found), expected, rtol=_TOLERANCE):
            raise GwasError(f"{name} is wrong on {backend.description}; delete Numba's cache, and please report this")


def verify_methods(backend: Backend) -> None:
    """`verify` for the kernels that only some commands use."""
    for module in (descent, networks):
        verify(backend, module.exercise)


def verify(backend: Backend, exercise: Callable[[Backend], dict[str, np.ndarray]] = _exercise) -> None:
    """Stops unless `exercise` gives on a GPU what it gives on the CPU. A method passes one for its own kernels."""
    if isinstance(backend, CpuBackend):
        return
    found = exercise(backend)
    for name, expected in exercise(CpuBackend()).items():
        tolerance = (_SWEEP_TOLERANCE if name == "sweep" else _TOLERANCE) * np.abs(expected).max()
        if found[name].shape != expected.shape or not (np.abs(found[name] - expected) <= tolerance).all():
            raise GwasError(
                f"the self-check of {backend.description} failed: {name} disagrees with the CPU; "
                "use --device cpu, and please report this with the card's name and the driver's version"
            )
