"""What a cohort's chromosomes are, from what is noted of each file while its variants are listed."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.ploidy import Ploidy, is_diploid, ploidy_of
from gwas_mpi.io.tables.chromosomes import HUMAN, MORE_AUTOSOMES, ChromosomeSet, has_high_numbers, plain
from gwas_mpi.io.tables.variants import PLACE, Located

log = logging.getLogger(__name__)
_N_PROBES = 256
"""Variants read to judge a chromosome. Even of imputed ones, dozens are then common."""
_EVERYONE = np.ones(1, bool)
"""A mask of samples, which is broadcast."""
CountCodes = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""For some places and masks of samples, gives the counts [n_masks, n_places, 4] of each code."""


@dataclass
class Extent:
    """The variants of one file that spell their chromosome one way."""

    first: int
    last: int
    """Positions."""
    probes: list[np.ndarray] = field(default_factory=list)
    """Some of their places, if this may be X, Y or MT."""
    edges: list[np.ndarray] = field(default_factory=list)
    """Likewise: where each run of their records starts, and then where it stops."""


Survey = dict[str, Extent]
"""Of one file, by spelling."""


def note(survey: Survey, run: Located, presumed: ChromosomeSet) -> None:
    """Adds the file's next variants."""
    spellings, spelling = run.spellings
    position = run.position.to_numpy()
    order = np.argsort(spelling, kind="stable")
    for name, own in zip(spellings, np.split(order, np.cumsum(np.bincount(spelling))[:-1]), strict=True):
        first, last = int(position[own].min()), int(position[own].max())
        extent = survey.setdefault(name, Extent(first, last))
        extent.first, extent.last = min(first, extent.first), max(last, extent.last)
        if presumed.canonical(name) in ("X", "Y", "MT"):
            extent.probes.append(run.places[_spaced(own)])
            gaps = np.flatnonzero(np.diff(own) > 1)
            starts, stops = own[np.append(0, gaps + 1)], own[np.append(gaps, -1)]
            record = run.record.to_numpy()
            extent.edges.append(np.column_stack([record[starts], record[stops] + 1]).ravel())


def _spaced(values: np.ndarray) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(len(values), _N_PROBES)).round().astype(int)]


class Genome:
    """The chromosomes of all the files."""

    def __init__(
        self, surveys: Sequence[Survey], declared: ChromosomeSet | None, male: np.ndarray | None, count: CountCodes
    ) -> None:
        self.surveys = surveys
        self._male = male
        self._count = count
        spellings = list(dict.fromkeys(name for survey in surveys for name in survey))
        self.chromosome_set = species = declared or self._infer(set(map(plain, spellings)))
        alike: dict[str, list[str]] = {}
        for spelling in spellings:
            alike.setdefault(species.canonical(spelling), []).append(spelling)
        # Readers of a table would not know another species' number for X.
        renamed = () if species == HUMAN else species.numbers
        self.spelling_of = {
            name: own[0] if len(own) == 1 and not (name in renamed and plain(own[0]) != name) else name
            for name, own in alike.items()
        }
        """How results spell each canonical name: as the files do, if they agree."""
        self.is_respelt = any(own != [self.spelling_of[name]] for name, own in alike.items())
        self._halved = self._find_halved(alike.get("X", []))
        """If males are coded 0/1 on X: by file, the `edges` of its records on X."""

    def _infer(self, names: set[str]) -> ChromosomeSet:
        """Sheep, say, have autosomes 1 to 26, which only the genotypes tell from PLINK's numbers for a human."""
        if has_high_numbers(names):
            return MORE_AUTOSOMES
        if "23" not in names:
            return HUMAN
        males = self._males_on(self._probes({"23"}))
        if males in (Ploidy.HAPLOID, Ploidy.HALVED):
            return HUMAN
        if males is Ploidy.DIPLOID:
            log.info("Chromosome 23 is taken as an autosome, since males have two copies of it")
        elif self._ploidy(self._probes({"24", "26"}), _EVERYONE) is Ploidy.DIPLOID:
            log.info("Chromosomes 23 to 26 are taken as autosomes, since 24 or 26 has two copies, unlike Y and MT")
        elif "X" not in names:
            return HUMAN
        return MORE_AUTOSOMES

    def _find_halved(self, on_x: Collection[str]) -> dict[int, np.ndarray]:
        probes = self._probes(set(map(plain, on_x)))
        if self._male is None or self._males_on(probes) is not Ploidy.HALVED:
            return {}
        # The pseudoautosomal parts are short, and lie at the ends.
        places = np.concatenate([probes[:_N_PROBES], _spaced(probes), probes[-_N_PROBES:]])
        if len(diploid := places[is_diploid(self._count(places, self._male[None])[0])]):
            raise GwasError(
                f"males are coded 0/1 along chromosome X of the genotypes, but have two copies at position "
                f"{diploid['position'][0]}, so a 1 is ambiguous; give the pseudoautosomal variants the chromosome XY, "
                "PAR1 or PAR2, as `plink2 --split-par` does"
            )
        log.warning("Males have only one homozygote along X, as when coded 0/1, and are read as 0/2")
        edges = ([part for name in on_x if name in survey for part in survey[name].edges] for survey in self.surveys)
        return {number: np.sort(np.concatenate(parts)) for number, parts in enumerate(edges) if parts}

    def _probes(self, names: Collection[str]) -> np.ndarray:
        """Of the chromosomes with these `plain` names."""
        extents = (extent for survey in self.surveys for name, extent in survey.items() if plain(name) in names)
        return np.concatenate([np.empty(0, PLACE), *(part for extent in extents for part in extent.probes)])

    def _males_on(self, probes: np.ndarray) -> Ploidy:
        return Ploidy.UNKNOWN if self._male is None else self._ploidy(probes, self._male)

    def _ploidy(self, probes: np.ndarray, samples: np.ndarray) -> Ploidy:
        if not len(probes):
            return Ploidy.UNKNOWN
        return ploidy_of(*self._count(_spaced(probes), np.array([samples, ~samples])))

    def spelt(self, name: str) -> str:
        """How results spell a chromosome of the files, given by any of its names."""
        return self.spelling_of[self.chromosome_set.canonical(name)]

    def is_halved(self, places: np.ndarray) -> np.ndarray:
        """Which variants are on an X whose males are coded 0/1."""
        found = np.zeros(len(places), bool)
        for number, edges in self._halved.items():
            own = places["file"] == number
            found[own] = np.searchsorted(edges, places["record"][own], "right") % 2 == 1
        return found
