"""The interface that methods are written against: each device's kernels, and the products built on them.

Products are integer sums. A row of floats is split into signed base-256 digits (*slices*) under one scale, and each
slice is multiplied exactly. Results therefore do not depend on the device, the thread count or the order of sums.
Below, X is the [n_samples, n_variants] matrix of table entries.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gwas_mpi.backend.arrays import namespace, on_host
from gwas_mpi.backend.descent import DescentKernels
from gwas_mpi.backend.device import Device
from gwas_mpi.backend.dosages import DosageKernels
from gwas_mpi.backend.layout import Array
from gwas_mpi.backend.networks import NetworkKernels

MAX_SLICES = 4
"""A value is rounded to an int32 before it is split into slices."""
ADAM_DECAYS = (0.7, 0.98)
"""Of the two moments in `adam_step`. Lower ones follow a moving gradient sooner, and average less noise."""
SLAB = 2048
"""The most variants that `add_digits` takes; they share one scale."""


class Int8Rows(NamedTuple):
    """Rows over samples in fixed point: row k is scale[k] * sum over s of 256^s digits[k * n_slices + s]."""

    digits: Array  # int8 [n_rows * n_slices, n_padded], samples in the backend's own order
    scale: Array  # float32 [n_rows]
    total: Array  # int64 [n_rows]: each row's sum, in units of its scale


class Update(NamedTuple):
    """A change to rows over samples: row k gains offset[k] + sum over its slices s of scale[s] * X digits[s]."""

    digits: Array  # int8 [n_rows * n_slices, padded(n_variants)]
    scale: Array  # float32 [n_rows * n_slices]
    offset: Array  # float32 [n_rows]


class SweepVariants(NamedTuple):
    """What a sweep knows of the variants. A *design* is a set of samples with its covariates."""

    mean: Array  # float32 [n_variants]: mean dosage
    log_variance: Array  # float32 [n_variants]
    norm: Array  # float32 [n_designs, n_variants]: length of the adjusted variant; 0 keeps it out of the model
    loadings: Array  # float32 [n_designs, n_covariates, n_variants]: on the design's orthonormal covariates


class SweepModels(NamedTuple):
    """What a sweep knows of the models that it updates."""

    effects: Array  # float32 [n_all_models, n_variants], per allele; updated in place
    drift: Array  # float32 [n_models, n_covariates]: the residual's loadings on the covariates; updated in place
    index: Array  # int32 [n_models, 3]: row of `effects`, design, and the segment left out (or -1)
    prior: Array  # float32 [n_models, 5]: (1 - a) / a, slab, exponent, residual variance, step length


class SweepBlock(NamedTuple):
    """One block of variants, as `Backend.sweep` describes it."""

    codes: Array
    tables: Array
    correlation: Array
    start: int
    segment: int


class Residuals(NamedTuple):
    """Of the models in a sweep. Products take rows[k] * weights[weight_of_row[k]], rounded to `n_slices`."""

    rows: Array  # float32 [n_models, n_padded]; updated in place
    weights: Array  # float32 [n_designs, n_padded]
    weight_of_row: Array  # int32 [n_models]
    n_slices: int


class AdamState(NamedTuple):
    """Stochastic VI's float32 arrays, [n_models, n_variants] unless noted, for u = norm * effect.

    The posterior of u is its prior times exp(-precision (u - centre)^2 / (2 s2)), with s2 the residual variance.
    """

    centre: Array
    precision: Array
    moments: Array  # [n_models, 4, n_variants]: Adam's first and second, for the centre and then for the precision
    ratio: Array  # the slab's variance, over s2; 0 keeps a variant out of the model
    prior: Array  # [n_models, 2]: (1 - a) / a, and s2
    mean: Array  # of the posterior
    variance: Array


def digit_limit(n_slices: int) -> int:
    """The largest magnitude that `n_slices` digits are asked to hold."""
    return 127 * 256 ** (n_slices - 1)


def slices_for(rows: Array, precision: float) -> int:
    """The fewest slices that resolve a typical entry of each of `rows` to `precision`, whatever its outliers.

    The typical entry is the upper quartile of those that are not 0.
    """
    xp = namespace(rows)
    sizes = xp.abs(rows)
    peaks = sizes.max(axis=1, keepdims=True)
    counts = [xp.count_nonzero(sizes, axis=1)]
    for n_slices in range(1, MAX_SLICES):
        least_resolved = peaks / (precision * digit_limit(n_slices))
        counts.append(xp.count_nonzero(sizes >= least_resolved, axis=1))
    n_nonzero, *n_resolved = on_host(xp.stack(counts))
    n_needed = n_nonzero - 3 * (n_nonzero - 1) // 4
    for n_slices, count in enumerate(n_resolved, 1):
        if ((count >= n_needed) | (n_nonzero == 0)).all():
            return n_slices
    return MAX_SLICES


class Backend(Device, DosageKernels, DescentKernels, NetworkKernels, ABC):
    """Kernels on one device. Arguments are C-contiguous arrays of that device, unless a docstring says otherwise."""

    name: str
    description: str
    gram_panel: int
    """Rows of a Gram matrix to compute at a time; a narrow panel skips more of the mirrored half."""
    max_models: int
    """How many models are worth fitting in one pass."""
    sparse_share = 0.0
    """Up to this share of genotypes, the host sums missing calls one by one faster than a product does."""
    compares_all_pairs = True
    """Whether `close_pairs` is so fast that the host should never look for a way around it."""

    @abstractmethod
    def count_codes(self, codes: Array, masks: Array) -> Array:
        """int32 [n_masks, n_variants, 4]: how many samples of each mask have each code. `masks` is `pack`ed 0/1."""

    @abstractmethod
    def quantize(self, rows: Array, n_slices: int, weights: Array, weight_of_row: Array) -> Int8Rows:
        """rows[k] * weights[weight_of_row[k]] in fixed point. Both are float32 [n, n_padded]; the index is int32."""

    @abstractmethod
    def expand(self, codes: Array, tables: Array, mask: Array) -> Array:
        """X' as one slice of digits [n_variants, n_padded], times uint8 `mask` [n_padded]; at most 127."""

    @abstractmethod
    def dot_digits(self, codes: Array, tables: Array, digits: Array, first_sample: int = 0) -> Array:
        """int64 [n_digit_rows, n_variants]: digits @ X. The digits may cover just some chunks, from `first_sample`."""

    @abstractmethod
    def to_update(self, effects: Array, centre: Array, n_slices: int) -> Update:
        """The change effects @ (X - centre)', with each row of `effects` rounded to `n_slices` under its own scale.

        `effects` is float32 or float64, and is rounded in its own precision.
        """

    @abstractmethod
    def add_digits(self, codes: Array, tables: Array, update: Update, out: Array, first_sample: int = 0) -> None:
        """Applies `update`, over at most SLAB variants, to float32 `out`, whose rows begin at `first_sample`."""

    @abstractmethod
    def sweep(
        self,
        sums: Array,
        residuals: Int8Rows,
        correlation: Array,
        variants: SweepVariants,
        models: SweepModels,
        start: int,
        segment: int,
        n_sweeps: int,
    ) -> Update:
        """Coordinate ascent for the spike-and-slab effects of one block, in every model.

        The block is variants start to start + sums.shape[1], and lies in `segment`. `sums` is `dot_digits` of it with
        `residuals`; `correlation` is float32 [BLOCK, BLOCK]. With x a variant's centred dosages and r the residual,

            z = (x'r - loadings . drift) / norm - (correlation @ changes so far) + u,      u = norm * effect
            t = slab * exp(exponent * log_variance) * norm^2,      k = t / (t + s2),       s2 = residual variance
            u <- k z / (1 + (1 - a) / a * sqrt(1 + t / s2) * exp(-k z^2 / (2 s2)))

        for each variant in turn, `n_sweeps` times; t is 0 in a model that leaves the segment out. The change in the
        effects, times the step length, is rounded to one slice, and exactly that is added to the effects. Returns
        the matching change to the residuals. Later visits make up for the rounding.

        `sums` and the residuals' totals may be overwritten.
        """

    @abstractmethod
    def draw_gradients(
        self,
        mean: Array,
        variance: Array,
        values: Array,
        masks: Array,
        index: Array,
        first_sample: int,
        key: int,
        binary: bool,
    ) -> tuple[Array, Array]:
        """Residuals and curvatures [n_models, n_batch] at the antithetic pair mean +/- e sqrt(variance), e ~ N(0, 1).

        int32 `index` [n_models, 3] names each model's row of `values`, its row of `masks` (both over all samples) and
        its random stream. Over the pair, with p the outcome's expectation at a draw, the means

            residual = y - p            curvature = p (1 - p), or 1 for a quantitative trait

        are unbiased for s2 times the expected log-likelihood's derivative in the mean, and (by Price's theorem) for
        -2 s2 times that in the variance.
        """

    @abstractmethod
    def adam_step(self, state: AdamState, gradient: Array, curvature: Array, rate: Array, step: int) -> None:
        """Step number `step` up the ELBO, and then the posterior's mean and variance; step 0 gives only those.

        `gradient` and `curvature` are `draw_gradients` carried to u. The natural gradient of the ELBO is

            centre: (gradient + curvature (mean - centre)) / precision            precision: curvature - precision

        Adam takes the first in units of s = sqrt(s2), with an epsilon of 1 and a `rate` for each model. The centre
        moves by that times max(s, |centre| / 8), so that a large effect is soon reached, and the precision by a tenth.
        """

    @abstractmethod
    def close_pairs(self, bits: Array, start: int, stop: int, limit: int, capacity: int) -> Array | None:
        """int32 [n_pairs, 2], in any order: the pairs i < j, with start <= i < stop, that differ in under `limit` bits.

        `bits` is uint64 [n_words, n_samples]. Returns None if there are more than `capacity`.
        """

    def sweep_blocks(
        self,
        blocks: Iterable[SweepBlock],
        residuals: Residuals,
        variants: SweepVariants,
        models: SweepModels,
        n_sweeps: int,
    ) -> None:
        """For each block in turn: X'R, a `sweep`, and its update of the residuals."""
        for codes, tables, correlation, start, segment in blocks:
            digits = self.quantize(residuals.rows, residuals.n_slices, residuals.weights, residuals.weight_of_row)
            sums = self.dot_digits(codes, tables, digits.digits)
            update = self.sweep(sums, digits, correlation, variants, models, start, segment, n_sweeps)
            self.add_digits(codes, tables, update, residuals.rows)

    def to_digits(self, rows: Array, n_slices: int) -> Int8Rows:
        """`quantize` with unit weights."""
        weights = self.xp.ones((1, rows.shape[1]), np.float32)
        weight_of_row = self.xp.zeros(len(rows), np.int32)
        return self.quantize(rows, n_slices, weights, weight_of_row)

    def dot(
        self, codes: Array, tables: Array, rows: Int8Rows, centre: Array | None = None, first_sample: int = 0
    ) -> Array:
        """float64 [n_rows, n_variants]: rows @ (X - centre), that is X'R. `centre` has one entry a variant."""
        n_slices = len(rows.digits) // len(rows.scale)
        sums = self.dot_digits(codes, tables, rows.digits, first_sample)
        product = sums[::n_slices].astype(np.float64)
        for s in range(1, n_slices):
            product += sums[s::n_slices] * 256.0**s
        if centre is not None:
            product -= rows.total.astype(np.float64)[:, None] * centre
        product *= rows.scale[:, None]
        return product

    def add_product(
        self,
        codes: Array,
        tables: Array,
        centre: Array,
        effects: Array,
        n_slices: int,
        out: Array,
        first_sample: int = 0,
    ) -> None:
        """Adds effects @ (X - centre)', that is XB, to float32 `out` [n_rows, n_padded]."""
        precision = np.float32 if n_slices <= 2 else np.float64  # float32 holds no third slice
        for start in range(0, len(codes), SLAB):
            slab = slice(start, start + SLAB)
            update = self.to_update(self.to_device(effects[:, slab], precision), centre[slab], n_slices)
            self.add_digits(codes[slab], tables[slab], update, out, first_sample)

    def gram(self, codes: Array, tables: Array, mask: Array) -> Array:
        """int64 [n_variants, n_variants]: X'X, with samples weighted by uint8 `mask`; see `expand`."""
        if len(codes) <= self.gram_panel:
            return self.dot_digits(codes, tables, self.expand(codes, tables, mask))
        gram = self.xp.empty((len(codes), len(codes)), np.int64)
        for start in range(0, len(codes), self.gram_panel):
            stop = start + self.gram_panel
            digits = self.expand(codes[start:stop], tables[start:stop], mask)
            panel = self.dot_digits(codes[:stop], tables[:stop], digits)
            gram[start:stop, :stop] = panel
            gram[:stop, start:stop] = panel.T
        return gram
