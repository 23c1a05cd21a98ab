"""The kernels of greedy coordinate descent, as every device provides them.

Many *models* are fitted side by side, each on a *working set* of variants of its own. An axis of *coordinates* holds
the working sets end to end. A kernel is given int32 `models`, the ones to work on, and leaves the others alone. What
it gives for a model depends neither on the other models nor on the thread count.
"""

from abc import abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gwas_mpi.backend.layout import Array, imputed_tables

if TYPE_CHECKING:
    from gwas_mpi.backend.base import Backend, Int8Rows

PLACE_BITS = 16
"""A working set has fewer than 2 to this power coordinates, so that a gain and its place compare as one integer."""
NEWCOMER = 0.99
"""Discounts the gain of a coordinate at zero, so that of identical variants only one enters."""


class WorkingSets(NamedTuple):
    codes: Array  # uint8 [n_rows, n_padded / 4], shared by the models
    row: Array  # int32 [n_coordinates], in `codes`
    values: Array  # float32 [n_coordinates, 4]: the value x of each code
    edges: Array  # int32 [n_models + 1]: where each model's coordinates begin


class Responses(NamedTuple):
    """float32 [n_models, n_padded]. Weights are 0 in the padding."""

    outcomes: Array
    weights: Array
    predictors: Array
    residuals: Array
    curvatures: Array


class Quadratics(NamedTuple):
    """Each model's Hessian and penalty. A group's coordinates are consecutive."""

    hessians: Array  # float32: the models' square matrices, end to end
    offsets: Array  # int64 [n_models], in `hessians`
    edges: Array  # int32 [n_models + 1]
    size: Array  # int32 [n_coordinates]: of the group, at its first coordinate; 0 at its others
    shares: Array  # float64 [n_coordinates, 2]: l1 and l2, over lambda; l2 is 0 in a group of one


class Screened(NamedTuple):
    """A run of whole groups of variants."""

    about: Array  # float64 [n_variants, 4]: mean dosage, scale, gap and slack
    edges: Array  # int32 [n_groups + 1]: where each group begins, counted from edges[0]
    shares: Array  # float64 [n_groups, 2], as in `Quadratics`


class DescentKernels:
    """Part of a `Backend`."""

    cells_at_a_time: int
    """Entries of a matrix that are worth making and using in one piece."""
    workspace_bytes: int
    """Of the Hessians and packed rows of the models that are worth solving side by side."""

    @abstractmethod
    def predict(
        self,
        sets: WorkingSets,
        models: Array,
        effects: Array,
        covariates: Array,
        coefficients: Array,
        responses: Responses,
        binary: bool,
    ) -> Array:
        """Fills in the last three of `responses`. Returns float64 [len(models), 2]: the loss and the total curvature.

        `effects` [n_coordinates], `covariates` [n_covariates, n_padded] and `coefficients` [n_models, n_covariates]
        are float32. With p the outcome's expectation at the predictor, and the loss logistic or half the squared error,

            residual = weight (outcome - p)         curvature = weight p (1 - p), or the weight if not binary
        """

    @abstractmethod
    def gradients(
        self, sets: WorkingSets, models: Array, covariates: Array, residuals: Array, curvatures: Array
    ) -> tuple[Array, Array]:
        """float64 [n_coordinates, 2]: x . residual and x^2 . curvature; and [n_models, n_covariates]: the first of
        these for each covariate. Both are 0 for the other models."""

    @abstractmethod
    def descend(self, problems: Quadratics, models: Array, settings: Array, state: Array, max_updates: int) -> None:
        """Greedy coordinate descent on  -g.d + d'Hd / 2 + sum over groups of l1 |b + d|_1 + l2 |b + d|_2.

        float64 `settings` [n_models, 2] holds lambda and a tolerance, and `state` [3, n_coordinates] the effects b,
        the gradient g and a stretch s, by which H[j, k] = s[j] s[k] hessian[j, k]. b and g are updated in place.

        Each round scores these steps by how much they lower the objective, and takes the best. With h = H[j, j],
        R = |b|_2 of the group, and S the soft threshold:

            alone:              d = S(h b + g, l1) / h - b
            b != 0 in a group:  d = (g - l1 sign(b) - l2 b / R) / (h + (1 - b^2 / R^2) l2 / R), stopping at b + d = 0
            b = 0, R > 0:       d = S(g, l1) / (h + l2 / R)
            a whole group:      d = max(0, 1 - l2 / |u|_2) u / L - b,     u = S(L b + g, l1)

        L is the largest absolute row sum of the group's block of H. Only the last step can open or close a group. A
        coordinate with h = 0 never moves alone. Stops when no gain is above tolerance^2 / (2 max L).
        """

    @abstractmethod
    def screen(
        self, sums: Array, missed: Array, residuals: "Int8Rows", variants: Screened, floors: Array
    ) -> tuple[np.ndarray, np.ndarray]:
        """The groups whose entry lambda reaches a residual's float32 floor and is not 0, on the host, in any order:
        row * n_groups + group, and the float32 lambda.

        `sums` is `dot_digits` of the residuals with imputed tables. With two slices, `missed` is that of the higher one
        with the indicator of a missing call, or has no rows. In units of the residual's scale, a variant has

            a = scale * (|sum / UNIT + 256 gap missed - mean total| + slack)

        where the slack counts only with two slices. The entry lambda solves |S(a, l1 lambda)|_2 = l2 lambda.
        """


def exercise(backend: "Backend") -> dict[str, np.ndarray]:
    """Runs each kernel on a tiny problem, for `selfcheck.verify`."""
    rng = np.random.default_rng(0)
    put = backend.to_device
    get = backend.to_host

    def floats(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    n_samples = 512
    n_variants = 9
    models = put(np.array([1, 0], np.int32))
    edges = put(np.array([0, 3, n_variants], np.int32))
    codes = put(rng.integers(256, size=(n_variants, n_samples // 4), dtype=np.uint8))
    covariates = put(floats(2, n_samples))
    sets = WorkingSets(codes, put(rng.permutation(n_variants), np.int32), put(floats(n_variants, 4)), edges)
    outcomes = floats(2, n_samples) > 0
    weights = floats(2, n_samples) ** 2
    responses = Responses(*(put(rows, np.float32) for rows in (outcomes, weights, *floats(3, 2, n_samples))))
    effects = put(floats(n_variants))
    coefficients = put(floats(2, 2))
    totals = backend.predict(sets, models, effects, covariates, coefficients, responses, binary=True)
    of_variants, of_covariates = backend.gradients(sets, models, covariates, responses.residuals, responses.curvatures)
    results = {
        "lasso loss": get(totals),
        "lasso gradients": get(of_variants),
        "covariates' gradients": get(of_covariates),
    }

    size = np.array([1, 1, 1, 1, 3, 0, 0, 2, 0], np.int32)
    shares = np.where(size[:, None] == 1, [1.0, 0.0], 0.5)
    hessians = np.concatenate([np.cov(floats(n, 30)).ravel() for n in (3, 6)], dtype=np.float32)
    problems = Quadratics(put(hessians), put(np.array([0, 9], np.int64)), edges, put(size), put(shares))
    state = put(np.stack([floats(n_variants), floats(n_variants), np.linspace(1, 2, n_variants)]))
    settings = put(np.array([[0.5, 1e-6]] * 2))
    backend.descend(problems, models, settings, state, max_updates=1000)

    digits = backend.to_digits(responses.residuals, 2)
    tables = put(imputed_tables(np.ones(n_variants)))
    sums = backend.dot_digits(codes, tables, digits.digits)
    group_edges = np.array([0, 1, 2, 3, 4, 7, 9], np.int32)
    variants = Screened(put(floats(n_variants, 4) ** 2, np.float64), put(group_edges), put(shares[size > 0]))
    cells, scores = backend.screen(sums, sums[:2], digits, variants, put(np.zeros(2, np.float32)))
    return results | {"greedy descent": get(state), "screening": scores[np.argsort(cells)]}
