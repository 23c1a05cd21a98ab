"""The bootstrap of the lasso's coefficients at one lambda."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gwas_mpi.montecarlo.driver import Replicate, Result
from gwas_mpi.penalised.problem import Fit, Point

_CELLS = 2**22


@dataclass(frozen=True)
class Bootstrap:
    lambda_: float

    def routine(self, replicate: Replicate) -> Generator[Fit, Any, dict[str, Any]]:
        path = yield Fit(weights=replicate.subject.families.resample(replicate.rng), lambdas=[self.lambda_])
        if not path.points:
            return {"variants": np.zeros(0, np.int64), "beta": np.zeros(0), "solved": False, "converged": False}
        point = path.points[0]
        return {"variants": point.variants, "beta": point.beta, "solved": True, "converged": path.converged}


def intervals(estimate: Point, results: Sequence[Result], level: float) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The variants that were ever active, and their columns. Intervals are percentiles, with zeros counted."""
    drawn, beta = (np.concatenate([result[name] for result in results]) for name in ("variants", "beta"))
    replicate = np.repeat(np.arange(len(results)), [len(result["beta"]) for result in results])
    variants = np.union1d(estimate.variants, drawn)
    place, out = np.searchsorted(variants, drawn), np.zeros((6, len(variants)))
    out[0, np.searchsorted(variants, estimate.variants)] = estimate.beta
    size = max(1, _CELLS // len(results))
    for start in range(0, len(variants), size):
        own, draws = place // size == start // size, np.zeros((len(variants[start : start + size]), len(results)))
        draws[place[own] - start, replicate[own]] = beta[own]
        ends = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=1)
        out[1:, start : start + size] = (draws != 0).mean(axis=1), draws.mean(axis=1), draws.std(axis=1, ddof=1), *ends
    names = ("beta", "selection_frequency", "bootstrap_mean", "standard_error", "ci_lower", "ci_upper")
    return variants, dict(zip(names, out, strict=True))
