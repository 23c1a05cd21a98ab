"""All that the page shows of one trait."""

from dataclasses import dataclass, field, replace

import numpy as np

from gwas_mpi.reporting.drawing import Drawing
from gwas_mpi.reporting.statistics import Quantiles
from gwas_mpi.reporting.track import Row


@dataclass(frozen=True)
class Note:
    heading: str
    text: str
    warns: bool = False


@dataclass
class Chapter:
    """What no command has made is None or empty. Rows have the columns of their tables."""

    name: str
    summary: Row
    figures: dict[str, Drawing] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What could not be read."""
    gain: float | None = None
    """In effective sample size."""
    quantiles: Quantiles | None = None
    classes: dict[int, Quantiles] = field(default_factory=dict)
    """By class of minor allele frequency."""
    n_missing: int = 0
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    best: Row | None = None
    window: int = 0
    loci: list[Row] = field(default_factory=list)
    regions: list[Row] = field(default_factory=list)
    """The variant at the centre of each locus plot."""
    sets: list[Row] | None = None
    lasso: list[Row] = field(default_factory=list)
    stability: Row | None = None
    stable: list[Row] = field(default_factory=list)
    thresholds: list[Row] = field(default_factory=list)
    bootstrap: Row | None = None

    @property
    def n_warnings(self) -> int:
        return sum(note.warns for note in self.notes)

    def brief(self) -> "Chapter":
        """Without the bulk that only the trait's own part of the page needs."""
        quantiles = self.quantiles
        if quantiles:
            quantiles = replace(quantiles, expected=np.empty(0), observed=np.empty(0))
        return replace(self, figures={}, quantiles=quantiles, classes={}, regions=[], lasso=[], stable=[])
