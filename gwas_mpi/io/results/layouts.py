"""The layouts that one pass over the genotypes writes, and their files."""

from collections.abc import Iterable, Sequence

import numpy as np

from gwas_mpi.io.results import writing
from gwas_mpi.io.results.associations import LAYOUTS, NativeLayout
from gwas_mpi.io.tables.chromosomes import genome_order
from gwas_mpi.io.tables.variants import Variants
from gwas_mpi.options.gwas import Testing


class Layouts:
    """Each table has the rows, in the order, that it would have if its layout were the only one."""

    def __init__(self, options: Testing, all_traits: Sequence[str]) -> None:
        """No two of `all_traits` get the same file."""
        self.each = [LAYOUTS[name](options) for name in options.format]
        """The fullest first."""
        self.listing: NativeLayout = _Union(self.each, options)
        """Chooses and sorts the variants for all."""
        self._stem_of = writing.file_names(all_traits, "")

    def files(self, trait: str) -> list[str]:
        return [self._stem_of[trait] + layout.suffix for layout in self.each]

    def order(self, layout: int, chromosomes: Sequence[str]) -> list[int]:
        """That in which a layout takes the chunks of `listing`, which are of these chromosomes."""
        place = {name: genome_order(self.each[layout].label(name)) for name in set(chromosomes)}
        return sorted(range(len(chromosomes)), key=lambda chunk: place[chromosomes[chunk]])


class _Union(NativeLayout):
    """Has each variant that any of the layouts holds, and sorts together the chromosomes that any of them joins."""

    def __init__(self, layouts: Sequence[NativeLayout], options: Testing) -> None:
        super().__init__(options)
        self._layouts = layouts

    def label(self, chromosome: str) -> str:
        # A later layout joins all that an earlier one does, of the chromosomes that it has a name for.
        labels = (layout.label(chromosome) for layout in reversed(self._layouts))
        return next(filter(None, labels), chromosome)

    def check(self, names: Iterable[str]) -> None:
        names = list(names)
        for layout in self._layouts:
            layout.check(names)

    def can_hold(self, variants: Variants) -> np.ndarray:
        return np.logical_or.reduce([layout.can_hold(variants) for layout in self._layouts])
