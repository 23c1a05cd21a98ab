"""Which loci `finemap` takes, for which traits."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.commands.hits import Hits
from gwas_mpi.errors import GwasError
from gwas_mpi.finemapping.loci import Positions
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.results.reading import read_table
from gwas_mpi.io.tables import chromosomes
from gwas_mpi.io.tables.variants import Variants
from gwas_mpi.options.common import Filters
from gwas_mpi.options.finemapping import Regions
from gwas_mpi.study.filters import VariantFilter

log = logging.getLogger(__name__)
_RIVAL_P = 1e-3
"""A far variant with a larger p in the table of the hits is too weak to cast a shadow, and is not read."""


class Locus(NamedTuple):
    """One trait at one locus."""

    trait: str
    chromosome: str
    region: str
    """Names the locus among the trait's."""
    variants: np.ndarray
    core: slice
    """Those of `variants` that are not in a window's margins."""
    before: np.ndarray
    after: np.ndarray
    """The variants on each side that may cast a shadow on it."""


def list_loci(
    files: GenotypeFiles, kept: np.ndarray, filters: Filters, options: Regions, traits: Sequence[str], hits: Hits | None
) -> list[Locus]:
    """In the genome's order, so that traits with the same locus are together. `kept` has applied any `--region`."""
    variants = files.variants
    names, chromosome = variants.chromosomes
    genome = Positions(chromosome, variants.position.to_numpy(), kept)
    listed = VariantFilter(filters)
    whole = Positions(chromosome, variants.position.to_numpy(), listed(variants)) if options.region else genome
    size = options.windows or len(variants)
    spans = list(genome.widened(size, round(options.margin * size)))
    placed: list[tuple[tuple[int, ...], Locus]] = []
    for trait in traits:
        has_signal = None
        if hits:
            tested = _Tested(read_table(hits.tables[trait]), variants)
            found = tested.hits(options.hit_p, listed, f"{trait} in {hits.tables[trait].parent}")
            loci = list(genome.around(chromosome[found], genome.position[found], options.flank))
            if hits.min_info and files.has_dosages:
                loci = tested.with_rows(loci)
            spans = [(members, slice(None)) for members in loci]
            has_signal = None if hits.of_region else tested.below(_RIVAL_P)
        seen = Counter[str]()
        for members, core in spans:
            first, last = members[core][[0, -1]]
            name = names[chromosome[first]]
            region = f"{name}:{genome.position[first]}-{genome.position[last]}"
            seen[region] += 1
            if seen[region] > 1:
                region = f"{region}_{seen[region]}"
            place = (chromosome[first], genome.position[first], first, len(placed))
            sides = [side if has_signal is None else side[has_signal[side]] for side in whole.beside(members)]
            placed.append((place, Locus(trait, name, region, members, core, *sides)))
    return [locus for _, locus in sorted(placed)]


class _Tested:
    """A trait's association table, beside the genotypes' variants."""

    def __init__(self, table: pa.Table, genotyped: Variants) -> None:
        self._genotyped = genotyped
        self._variants = _variants_of(table)
        self._chromosome = _chromosome_numbers(self._variants, genotyped)
        self._strength = table["neg_log_10_p_value"].cast(pa.float64()).fill_null(0).to_numpy()

    def _match(
        self, rows: np.ndarray, among: np.ndarray | None = None, by_id: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The genotyped variants that some of these `rows` name, and whether each row names any."""
        genotyped = self._genotyped
        tested = self._variants.take(rows)
        if among is None:
            among = np.flatnonzero(_is_in(genotyped.position, tested.position.cast(genotyped.position.type)))
        ours = _identities(genotyped.take(among), genotyped.chromosomes[1][among], by_id)
        theirs = _identities(tested, self._chromosome[rows], by_id)
        return among[_is_in(ours, theirs)], _is_in(theirs, ours)

    def _rows_below(self, limit: float) -> np.ndarray:
        return np.flatnonzero(self._strength > -np.log10(limit))

    def below(self, limit: float) -> np.ndarray:
        """Marks the genotyped variants whose p is below `limit`."""
        marked = np.zeros(len(self._genotyped), bool)
        marked[self._match(self._rows_below(limit))[0]] = True
        return marked

    def hits(self, limit: float, listed: VariantFilter, name: str) -> np.ndarray:
        """The same as indexes. Stops if the genotypes lack any that `--extract` and `--exclude` would leave."""
        rows = self._rows_below(limit)
        found, is_found = self._match(rows)
        # On another build, some other variant may happen to have a hit's position and alleles.
        ids = self._variants.rsid.take(rows)
        is_found &= ~_has_id_in(ids, self._genotyped) | self._match(rows, found, by_id=True)[1]
        absent = self._variants.take(rows[~is_found])
        if len(absent) and (is_wanted := listed(absent)).any():
            raise GwasError(_why_absent(absent.take(np.flatnonzero(is_wanted)), len(rows), self._genotyped, name))
        return found

    def with_rows(self, loci: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The loci, less the variants that are not in the table: it has none that failed `--min-info`."""
        if not loci:
            return []
        members = np.concatenate(loci)
        passed, _ = self._match(np.arange(len(self._variants)), members)
        log.info("%d variants of the loci are left out, as --hits has no row for them", len(members) - len(passed))
        left = (locus[np.isin(locus, passed)] for locus in loci)
        return [locus for locus in left if len(locus)]


def _why_absent(absent: Variants, n_hits: int, genotyped: Variants, name: str) -> str:
    names, own = absent.spellings
    first = f"{names[own[0]]}:{absent.position[0]} {absent.ref[0]}/{absent.alt[0]}"
    message = f"--hits: {len(absent):,} of the {n_hits:,} hits of {name} are not in --geno, the first at {first}"
    if n_moved := int(_has_id_in(absent.rsid, genotyped).sum()):
        message += f"; {n_moved:,} have their IDs at other positions or with other alleles, as on another genome build"
    return f"{message}; give all the genotypes that were tested, or name those hits in --exclude, or use --region"


def _has_id_in(ids: pa.Array, genotyped: Variants) -> np.ndarray:
    """The genotypes' IDs are many, so the few `ids` are the ones that are hashed."""
    known = genotyped.rsid.filter(pc.is_in(genotyped.rsid, ids))
    return _is_in(ids, known) & ~_is_in(ids, pa.array([".", "NA", "#NA"], ids.type))


def _is_in(values: pa.Array, others: pa.Array) -> np.ndarray:
    return pc.is_in(values, others).to_numpy(zero_copy_only=False)


def _variants_of(table: pa.Table) -> Variants:
    def text(name: str) -> pa.Array:
        return table[name].cast(pa.large_string()).combine_chunks()

    position = table["base_pair_location"].combine_chunks()
    return Variants(text("chromosome"), position, text("rsid"), text("effect_allele"), text("other_allele"))


def _chromosome_numbers(tested: Variants, genotyped: Variants) -> np.ndarray:
    """Of each tested variant, among the genotypes' chromosomes however they are spelt; or -1."""
    names, own = tested.spellings
    numbers = {name: number for number, name in enumerate(genotyped.chromosomes[0])}
    return np.array([numbers.get(chromosomes.find(name, numbers) or "", -1) for name in names], int)[own]


def _identities(variants: Variants, chromosome: np.ndarray, by_id: bool) -> pa.Array:
    """Text that names a variant in every layout, whichever allele is counted.

    GWAS-SSF drops most IDs, and has its alleles in capitals. So the ID counts only `by_id`, or where the
    position is unknown.
    """
    text = pa.large_string()
    alleles = pc.ascii_upper(variants.alt), pc.ascii_upper(variants.ref)
    rsid = pc.if_else((variants.position.to_numpy() > 0) & (not by_id), pa.scalar("", text), variants.rsid.cast(text))
    parts = (
        pa.array(chromosome),
        variants.position,
        rsid,
        pc.min_element_wise(*alleles),
        pc.max_element_wise(*alleles),
    )
    return pc.binary_join_element_wise(*(part.cast(text).fill_null("") for part in parts), pa.scalar(":", text))
