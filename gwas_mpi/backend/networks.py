"""The kernels of fine-mapping's single-effect models, as every device provides them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gwas_mpi.backend.layout import LEVEL, Array

if TYPE_CHECKING:
    from gwas_mpi.backend.base import Backend

TILE = 16
"""Variants that lie side by side in the arrays of `Networks`."""
VALUE, GRADIENT, FIRST_MOMENT, SECOND_MOMENT = range(4)
"""What Adam keeps of a parameter: the second axis of `Networks.local` and `Networks.shared`."""
MISFIT = 0
MEAN = 1
DIVERGENCE = 3
"""These three are rows of `Networks.fit`. MEAN is the first of two."""
TEMPERATURE = 0.1
"""Of the Gumbel-softmax. A lower one is nearer to the discrete draw, and has noisier gradients."""
DECAYS = (0.8, 0.95)
"""Of Adam's first and second moments. Lower ones follow a moving gradient sooner, and average less noise."""
EPSILON = 0.1
"""Adam's. A gradient well below it gives a step in proportion, rather than one of full length."""
LOGIT_RATE = 2.0
"""The logits' learning rate, over that of the other parameters."""


class Networks(NamedTuple):
    """Single-effect networks of one architecture, in training. Arrays are float32 unless noted.

    A network has its own run of tiles, with a place for each variant that it may select. With H the first layer's
    width and x the dosage less 1,

        h_1 = tanh(w_j x + b_1)        h_k = tanh(W_k h_(k-1) + b_k)        f(x) = v'h_last
        w_j ~ N(m_j, diag(s_j^2))      u_j = M_j (f(-1) - f(0), f(1) - f(0))'

    u_j is the effect in coordinates where the variant's scores z_j have unit variance.
    """

    widths: Array  # int32 [n_layers]
    spans: Array  # int32 [n_networks, 2]: the first tile, and the number of variants
    decay: Array  # [n_networks]: of the learning rate, at each step
    evidence: Array  # [n_tiles, 6, TILE]: z, then M by rows
    local: Array  # [n_tiles, 4, 2 H + 1, TILE]: VALUE to SECOND_MOMENT, of m, ln s and the logit theta
    shared: Array  # [n_networks, 4, n_shared]: the same of b_1; of each later unit's weights and bias; and of v
    fit: Array  # [n_tiles, 4, TILE]: MISFIT E|z - u|^2 / 2, the two MEANs of u, and the DIVERGENCE of w from N(0, I)


def n_shared(widths: Sequence[int]) -> int:
    """The parameters that a network's variants share; see `Networks.shared`."""
    return widths[0] + sum((below + 1) * width for below, width in pairwise(widths)) + widths[-1]


class NetworkKernels(ABC):
    """Part of a `Backend`.

    A variant's two *features* are its dosage x and its heterozygosity 1 - |x - 1|, each less its `centre`
    (float32 [n_variants, 2]). Both are 0 where the dosage is missing.
    """

    @abstractmethod
    def train_networks(self, networks: Networks, n_steps: int, n_pairs: int, rate: float, key: int) -> None:
        """Takes `n_steps` of Adam up each network's ELBO, and leaves the last step's gradients and `fit`.

        A step draws `n_pairs` antithetic pairs w = m +/- e s, with one e for all variants so that equal variants
        fare equally, and a Gumbel variable g for each variant. With l = -(misfit + divergence) and
        alpha = softmax(theta), the gradients are those of

            m_j, ln s_j:   l_j, without the factor alpha_j, so that a variant out of favour still learns
            shared:        l_c at c = argmax(theta + g)
            theta:         softmax((theta + g) / TEMPERATURE) . l - alpha . ln(alpha)

        which is the straight-through estimator. Draws depend on `key`, the step and the place within a network alone.
        """

    @abstractmethod
    def feature_sums(self, levels: Array, centre: Array, rows: Array, moments: bool) -> Array:
        """float64 [2, n_rows, n_variants]: float32 `rows` times a and d.

        a and d are the features of int16 `levels` [n_variants, n_padded]. With `moments` there are four more sums:
        of aa, ad, dd and the indicator of a call.
        """

    @abstractmethod
    def combine_features(self, levels: Array, centre: Array, index: Array, effects: Array) -> Array:
        """float32 [n_padded]: the features of the variants int32 `index`, times float32 `effects` [len(index), 2]."""


def exercise(backend: "Backend") -> dict[str, np.ndarray]:
    """Runs these kernels on a tiny problem, for `selfcheck.verify`."""
    rng = np.random.default_rng(0)
    widths = (3, 2)

    def floats(*shape: int) -> Array:
        return backend.to_device(rng.uniform(-1, 1, shape), np.float32)

    def integers(values: object) -> Array:
        return backend.to_device(np.array(values), np.int32)

    local = rng.uniform(-1, 1, (4, 4, 2 * widths[0] + 1, TILE))
    shared = rng.uniform(-1, 1, (2, 4, n_shared(widths)))
    local[:, GRADIENT:] = shared[:, GRADIENT:] = 0
    networks = Networks(
        widths=integers(widths),
        spans=integers([[0, 48], [3, 16]]),
        decay=floats(2) ** 2,
        evidence=floats(4, 6, TILE),
        local=backend.to_device(local, np.float32),
        shared=backend.to_device(shared, np.float32),
        fit=backend.to_device(np.zeros((4, 4, TILE)), np.float32),
    )
    backend.train_networks(networks, n_steps=3, n_pairs=2, rate=0.01, key=5)
    levels = backend.to_device(rng.integers(-1, 2 * LEVEL, (5, 512)), np.int16)
    centre = floats(5, 2)
    results = {
        "a network's fit": networks.fit,
        "a network's weights": networks.shared[:, VALUE],
        "sums of dosages": backend.feature_sums(levels, centre, floats(2, 512), moments=True),
        "a combination of dosages": backend.combine_features(levels, centre, integers([3, 0]), floats(2, 2)),
    }
    return {name: backend.to_host(array) for name, array in results.items()}
