"""The variants that go best with a residual."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gwas_mpi.errors import GwasError
from gwas_mpi.penalised.genome import Best
from gwas_mpi.penalised.problem import Regression, check_rows
from gwas_mpi.penalised.workspace import working_sets

_SPARE = 8
"""More candidates than are asked for, since the pass that names them is rough."""
_MOST_SPREAD = 8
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
        spread = np.abs(one.residual).max() ** 2 * len(one.residual) > _MOST_SPREAD**2 * np.square(one.residual).sum()
        kinds.setdefault((id(one.scale), one.within, bool(spread)), []).append(i)
    found: dict[int, Best] = {}
    for (_, _, precise), members in kinds.items():
        found.update(zip(members, _scan_together(regression, [scans[i] for i in members], precise), strict=True))
    return [found[i] for i in range(len(scans))]


def _scan_together(regression: Regression, scans: Sequence[Scan], precise: bool) -> list[Best]:
    genome, scale, backend = regression.genome, scans[0].scale, regression.genome.backend
    residuals = np.array([one.residual for one in scans], np.float32)
    rough = genome.screen(residuals, _SPARE + np.array([one.n_best for one in scans]), precise, scale, scans[0].within)
    parts = [genome.penalty.take(best.groups) for best in rough]
    sets, rows = working_sets(regression, [variants for _, variants in parts]), genome.backend.to_padded(residuals)
    models = backend.to_device(np.arange(len(scans), dtype=np.int32))
    slopes = backend.to_host(backend.gradients(sets, models, rows[:0], rows, rows)[0])[:, 0] / genome.n_samples
    found, start = [], 0
    for one, best, (penalty, variants) in zip(scans, rough, parts, strict=True):
        gradient, start = slopes[start : start + len(variants)], start + len(variants)
        scores = penalty.entry_lambdas(gradient * (1 if scale is None else scale[variants] / genome.scale[variants]))
        order = np.lexsort((best.groups, -scores))[: one.n_best]
        found.append(Best(best.groups[order], scores[order]))
    return found
