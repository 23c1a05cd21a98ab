"""The single-effect neural network of Cheng, Ramachandran and Crawford (2022), trained on a locus's `Evidence`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.networks import DIVERGENCE, MEAN, MISFIT, TILE, VALUE, Networks, n_shared
from gwas_mpi.finemapping.effects import Effect, normalised
from gwas_mpi.finemapping.evidence import Evidence
from gwas_mpi.streams import stream

_STEPS = 400
"""Of Adam, each with one antithetic pair of draws."""
_FIRST_RATE = 0.1
_LAST_RATE = 0.05
"""The learning rate decays to this over the largest z-score, which sets how finely the weights must settle."""
_FINAL_PAIRS = 32
"""Of draws that estimate the trained network's fit, from which alpha follows."""
_LEAST_GAIN = 1.0
"""In the ELBO, for an effect to be kept."""
_OUT_OF_REACH = 15
"""A variant is not trained if the most that it could gain trails the best by this, plus the log of their number."""


class _Problem(NamedTuple):
    variants: np.ndarray
    """The variants that the network may select."""
    evidence: np.ndarray  # [6, len(variants)], as in `Networks`
    ceiling: np.ndarray
    """|z|^2 / 2: what a perfect fit would gain."""
    size: float
    """About the largest |z|. A network's outputs are in this unit."""


class SingleEffectNetwork:
    """A `SingleEffectModel`. Every fit starts from the same weights and takes the same draws."""

    n_features = 2
    tolerance = 0.5
    searches = True

    def __init__(self, backend: Backend, widths: Sequence[int], seed: int) -> None:
        self._backend = backend
        self._widths = widths
        rng = stream(seed, "networks")
        self._training_key, self._final_key = rng.integers(2**31, size=2).tolist()
        # Units of both signs, bent both ways, so that any shape of effect has a gradient from the start.
        unit = np.arange(widths[0])
        parts = [np.array([1, 1, -1, -1, 0])[unit % 5] * 0.8 + 0.05 * rng.standard_normal(len(unit))]
        for below, width in pairwise(widths):
            # A later layer starts near the identity, folded to fit its shape.
            period = min(below, width)
            folded = np.arange(width)[:, None] % period == np.arange(below) % period
            weights = folded / np.sqrt(folded.sum(axis=1, keepdims=True)) + 0.1 * rng.standard_normal(folded.shape)
            parts.append(np.column_stack([weights, np.zeros(width)]).ravel())
        self._shared = np.concatenate([*parts, np.full(widths[-1], widths[-1] ** -0.5)])
        self._means = np.array([0.3, -0.3])[unit % 2]

    def fit(self, evidence: Sequence[Evidence]) -> list[Effect | None]:
        backend = self._backend
        problems = [_problem_of(one) for one in evidence]
        starts = TILE * np.cumsum([0] + [-(-len(problem.variants) // TILE) for problem in problems])
        networks = self._untrained(problems, starts)
        backend.train_networks(networks, n_steps=_STEPS, n_pairs=1, rate=_FIRST_RATE, key=self._training_key)
        backend.train_networks(networks, n_steps=1, n_pairs=_FINAL_PAIRS, rate=0.0, key=self._final_key)
        fit = backend.to_host(networks.fit).transpose(1, 0, 2).reshape(4, -1).astype(float)
        return [
            _posterior(one, problem, fit[:, start : start + len(problem.variants)])
            for one, problem, start in zip(evidence, problems, starts, strict=False)
        ]

    def _untrained(self, problems: Sequence[_Problem], starts: np.ndarray) -> Networks:
        put = self._backend.to_device
        width = self._widths[0]
        n_tiles = starts[-1] // TILE
        rows = np.zeros((6 + 2 * width + 1, starts[-1]), np.float32)
        evidence, means, log_deviations, logits = np.split(rows, [6, 6 + width, 6 + 2 * width])
        means[:] = self._means[:, None]
        for problem, start in zip(problems, starts, strict=False):
            own = slice(start, start + len(problem.variants))
            evidence[:, own] = problem.evidence
            log_deviations[:, own] = -np.log(problem.size)
            logits[:, own] = (problem.ceiling - problem.ceiling.max()) * (1 - problem.size**-2)
        tiles = rows.reshape(len(rows), n_tiles, TILE).transpose(1, 0, 2)
        local = np.zeros((n_tiles, 4, 2 * width + 1, TILE), np.float32)
        local[:, VALUE] = tiles[:, 6:]
        shared = np.zeros((len(problems), 4, n_shared(self._widths)), np.float32)
        shared[:, VALUE] = self._shared
        spans = np.column_stack([starts[:-1] // TILE, [len(problem.variants) for problem in problems]])
        decay = np.array([(_LAST_RATE / problem.size / _FIRST_RATE) ** (1 / _STEPS) for problem in problems])
        return Networks(
            widths=put(np.array(self._widths), np.int32),
            spans=put(spans, np.int32),
            decay=put(decay, np.float32),
            evidence=put(tiles[:, :6], np.float32),
            local=put(local, np.float32),
            shared=put(shared, np.float32),
            fit=put(np.zeros((n_tiles, 4, TILE)), np.float32),
        )


def _problem_of(evidence: Evidence) -> _Problem:
    z, root = evidence
    ceiling = (z * z).sum(axis=0) / 2
    reach = ceiling.max() - _OUT_OF_REACH - np.log(len(ceiling))
    variants = np.flatnonzero((root.first > 0) & (ceiling >= reach))
    z = z[:, variants]
    first, corner, second = (part[variants] for part in root)
    # Column k is u where homozygote k alone differs from the heterozygote. Each is scaled to one length, as SuSiE
    # standardises its variants, which also keeps a rare homozygote as easy to fit as a common one.
    corner = np.where(second > 0, corner, 0)
    columns = np.array([[-first - corner, first - corner], [-second, -second]])
    size = float(np.sqrt(2 * ceiling.max() + 2))
    columns *= size / np.sqrt((columns**2).sum(axis=0))
    # The prior does not mind which allele is counted. Counting the one that raises the trait makes training agree.
    columns = np.where(z[0] < 0, columns[:, ::-1], columns)
    return _Problem(variants, np.concatenate([z, columns.reshape(4, -1)]), ceiling[variants], size)


def _posterior(evidence: Evidence, problem: _Problem, fit: np.ndarray) -> Effect | None:
    """Given each variant's weights, the best probabilities of selection have a closed form."""
    shares, total = normalised(problem.ceiling - fit[MISFIT] - fit[DIVERGENCE])
    gain = total - np.log((evidence.root.first > 0).sum())
    if gain <= _LEAST_GAIN:
        return None
    means = fit[MEAN : MEAN + 2]
    variance = np.maximum(2 * fit[MISFIT] - ((problem.evidence[:2] - means) ** 2).sum(axis=0), 0)
    alpha = np.zeros(evidence.z.shape[1])
    alpha[problem.variants] = shares
    mean = np.zeros(evidence.z.shape)
    mean[:, problem.variants] = means
    return Effect(alpha, mean, float(shares @ ((means**2).sum(axis=0) + variance)), float(gain))
