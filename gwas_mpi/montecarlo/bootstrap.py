"""The bootstrap of the lasso's coefficients at one lambda."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gwas_mpi.montecarlo.driver import Replicate, Result
from gwas_mpi.penalised.problem import Fit, Point

_CELLS = 2**22
"""Variants times replicates that are held as a dense matrix at a time."""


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
    place = np.searchsorted(variants, drawn)
    names = ("beta", "selection_frequency", "bootstrap_mean", "standard_error", "ci_lower", "ci_upper")
    columns = {name: np.zeros(len(variants)) for name in names}
    columns["beta"][np.searchsorted(variants, estimate.variants)] = estimate.beta
    size = max(1, _CELLS // len(results))
    for start in range(0, len(variants), size):
        run = slice(start, start + size)
        own = (run.start <= place) & (place < run.stop)
        draws = np.zeros((len(variants[run]), len(results)))
        draws[place[own] - start, replicate[own]] = beta[own]
        columns["selection_frequency"][run] = (draws != 0).mean(axis=1)
        columns["bootstrap_mean"][run] = draws.mean(axis=1)
        columns["standard_error"][run] = draws.std(axis=1, ddof=1)
        ends = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=1)
        columns["ci_lower"][run], columns["ci_upper"][run] = ends
    return variants, columns
