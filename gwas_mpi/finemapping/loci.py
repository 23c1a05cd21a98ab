"""Divides variants into loci. A locus is an array of variants of one chromosome, in order of position."""

from collections.abc import Iterator

import numpy as np

_REACH_BASES = 5_000_000
_REACH_VARIANTS = 20_000
"""LD is looked for within the farther of these from a locus. On an array or in a cross, that is tens of megabases."""


class Positions:
    """The variants that `kept` marks. One of unknown position (under 1) lies at the one before it in the file."""

    def __init__(self, chromosome: np.ndarray, position: np.ndarray, kept: np.ndarray) -> None:
        self.chromosome = chromosome
        self.position = position.copy()
        self._runs: dict[int, np.ndarray] = {}
        """Each chromosome's kept variants, in order of position."""
        order = np.argsort(chromosome, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(chromosome[order])) + 1):
            known = position[own] > 0
            last_known = np.maximum.accumulate(np.where(known, np.arange(len(own)), known.argmax()))
            self.position[own] = np.maximum(position[own][last_known], 0)
            own = own[kept[own]]
            if len(own):
                self._runs[int(chromosome[own[0]])] = own[np.argsort(self.position[own], kind="stable")]
        self._along = {number: self.position[own] for number, own in self._runs.items()}
        self._place = np.zeros(len(position), int)
        for own in self._runs.values():
            self._place[own] = np.arange(len(own))

    def windows(self, most: int) -> list[np.ndarray]:
        """Each chromosome in the fewest windows of equal size, since a short last one would hold only tags."""
        return [locus for locus, _ in self.widened(most, 0)]

    def widened(self, most: int, margin: int) -> Iterator[tuple[np.ndarray, slice]]:
        """Each of the `windows` with up to `margin` more variants on each side, and where it lies among them."""
        for own in self._runs.values():
            for places in np.array_split(np.arange(len(own)), -(-len(own) // most)):
                start, stop = int(places[0]), int(places[-1]) + 1
                first = max(0, start - margin)
                yield own[first : stop + margin], slice(start - first, stop - first)

    def beside(self, locus: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The variants within reach of a locus's LD: those before it, and those after. Its ends must be `kept`."""
        own = self._runs[int(self.chromosome[locus[0]])]
        along = self._along[int(self.chromosome[locus[0]])]
        start, last = self._place[locus[[0, -1]]]
        low, high = np.searchsorted(along, [along[start] - _REACH_BASES, along[last] + _REACH_BASES + 1])
        low = max(0, min(low, start - _REACH_VARIANTS))
        return own[low:start], own[last + 1 : max(high, last + 1 + _REACH_VARIANTS)]

    def around(self, chromosome: np.ndarray, position: np.ndarray, flank: int) -> Iterator[np.ndarray]:
        """The variants within `flank` of some hits. Stretches that overlap make one locus."""
        for number, own in self._runs.items():
            hits = np.sort(position[chromosome == number])
            if not len(hits):
                continue
            along = self._along[number]
            for group in np.split(hits, np.flatnonzero(np.diff(hits) > 2 * flank) + 1):
                start, stop = np.searchsorted(along, [group[0] - flank, group[-1] + flank + 1])
                if stop > start:
                    yield own[start:stop]
