"""The variants that go best with a residual."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gwas_mpi.errors import GwasError
from gwas_mpi.penalised.genome import Best, Genome
from gwas_mpi.penalised.problem import Regression, check_rows
from gwas_mpi.penalised.workspace import working_sets

_N_SPARE = 8
"""More candidates than are asked for, since the pass that names them is rough."""
_MAX_PEAK = 8
"""A residual whose peak is over this many times its root mean square gets a precise pass."""


@dataclass(frozen=True)
class Scan:
    """Asks for the variants with the largest |mean(x * residual)|, x being standardised.

    That is the lambda at which a variant would enter a lasso with this residual. With groups, it is the groups' own.
    """

    residual: np.ndarray
    n_best: int = 1
    scale: np.ndarray | None = None
    """[n_variants]: multiplies each centred dosage, in place of 1 / its standard deviation."""
    within: range | None = None
    """The only variants, or groups, to look at."""

    def check(self, regression: Regression) -> None:
        check_rows(regression, "Scan", residual=self.residual)
        if self.n_best < 1 or (self.scale is not None and np.shape(self.scale) != (len(regression.genome),)):
            raise GwasError("Scan: n_best must be at least 1, and a scale must have one entry a variant")


def scan(regression: Regression, scans: Sequence[Scan]) -> list[Best]:
    """Collective. Scans of the same variants on the same scale share a pass."""
    kinds: dict[tuple, list[int]] = {}
    for i, one in enumerate(scans):
        precise = np.abs(one.residual).max() ** 2 * len(one.residual) > _MAX_PEAK**2 * np.square(one.residual).sum()
        kinds.setdefault((id(one.scale), one.within, bool(precise)), []).append(i)
    found: dict[int, Best] = {}
    for (_, _, precise), members in kinds.items():
        found.update(zip(members, _scan_together(regression.genome, [scans[i] for i in members], precise), strict=True))
    return [found[i] for i in range(len(scans))]


def _scan_together(genome: Genome, scans: Sequence[Scan], precise: bool) -> list[Best]:
    """A pass names candidates, and their exact gradients rank them."""
    backend = genome.backend
    scale = scans[0].scale
    residuals = np.array([one.residual for one in scans], np.float32)
    n_best = _N_SPARE + np.array([one.n_best for one in scans])
    candidates = genome.screen(residuals, n_best, precise, scale, scans[0].within)
    parts = [genome.penalty.take(best.groups) for best in candidates]
    sets = working_sets(genome, [variants for _, variants in parts])
    rows = backend.to_padded(residuals)
    models = backend.to_device(np.arange(len(scans), dtype=np.int32))
    sums, _ = backend.gradients(sets, models, covariates=rows[:0], residuals=rows, curvatures=rows)
    gradients = backend.to_host(sums)[:, 0] / genome.n_samples
    found = []
    start = 0
    for one, best, (penalty, variants) in zip(scans, candidates, parts, strict=True):
        gradient = gradients[start : start + len(variants)]
        start += len(variants)
        if scale is not None:
            gradient = gradient * (scale[variants] / genome.scale[variants])
        scores = penalty.entry_lambdas(gradient)
        order = np.lexsort((best.groups, -scores))[: one.n_best]
        found.append(Best(best.groups[order], scores[order]))
    return found
