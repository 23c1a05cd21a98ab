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
MISFIT, MEAN, DIVERGENCE = 0, 1, 3
TEMPERATURE = 0.1
DECAYS = (0.8, 0.95)
EPSILON = 0.1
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
    rng, widths = np.random.default_rng(0), (3, 2)

    def floats(*shape: int) -> Array:
        return backend.to_device(rng.uniform(-1, 1, shape), np.float32)

    def integers(values: object) -> Array:
        return backend.to_device(np.array(values), np.int32)

    local, shared = rng.uniform(-1, 1, (4, 4, 7, TILE)), rng.uniform(-1, 1, (2, 4, n_shared(widths)))
    local[:, GRADIENT:] = shared[:, GRADIENT:] = 0
    state = (backend.to_device(array, np.float32) for array in (local, shared, np.zeros((4, 4, TILE))))
    networks = Networks(integers(widths), integers([[0, 48], [3, 16]]), floats(2) ** 2, floats(4, 6, TILE), *state)
    backend.train_networks(networks, 3, 2, 0.01, 5)
    levels, centre = backend.to_device(rng.integers(-1, 2 * LEVEL, (5, 512)), np.int16), floats(5, 2)
    results = {
        "a network's fit": networks.fit,
        "a network's weights": networks.shared[:, VALUE],
        "sums of dosages": backend.feature_sums(levels, centre, floats(2, 512), True),
        "a combination of dosages": backend.combine_features(levels, centre, integers([3, 0]), floats(2, 2)),
    }
    return {name: backend.to_host(array) for name, array in results.items()}
