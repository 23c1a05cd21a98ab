"""Which loci `finemap` takes, for which traits."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.commands.hits import Hits
from gwas_mpi.finemapping.loci import Positions
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.results.reading import read_table
from gwas_mpi.io.tables import chromosomes
from gwas_mpi.io.tables.variants import Variants
from gwas_mpi.options.finemapping import Regions

log = logging.getLogger(__name__)


class Locus(NamedTuple):
    """One trait at one locus."""

    trait: str
    chromosome: str
    region: str
    """Names the locus among the trait's."""
    variants: np.ndarray
    core: slice
    """Those of `variants` that are not in a window's margins."""


def list_loci(
    files: GenotypeFiles, kept: np.ndarray, options: Regions, traits: Sequence[str], hits: Hits | None
) -> list[Locus]:
    """In the genome's order, so that traits with the same locus are together. `kept` has applied any `--region`."""
    variants = files.variants
    names, chromosome = variants.chromosomes
    genome = Positions(chromosome, variants.position.to_numpy(), kept)
    size = options.windows or len(variants)
    spans = list(genome.widened(size, round(options.margin * size)))
    placed: list[tuple[tuple[int, ...], Locus]] = []
    for trait in traits:
        if hits:
            table = read_table(hits.tables[trait])
            loci = list(genome.around(*_hits(variants, genome, table, trait, options.hit_p), options.flank))
            if hits.min_info and files.has_dosages:
                loci = _with_rows(loci, variants, table)
            spans = [(members, slice(None)) for members in loci]
        seen = Counter[str]()
        for members, core in spans:
            first, last = members[core][[0, -1]]
            name = names[chromosome[first]]
            region = f"{name}:{genome.position[first]}-{genome.position[last]}"
            seen[region] += 1
            if seen[region] > 1:
                region = f"{region}_{seen[region]}"
            place = (chromosome[first], genome.position[first], first, len(placed))
            placed.append((place, Locus(trait, name, region, members, core)))
    return [locus for _, locus in sorted(placed)]


def _hits(
    variants: Variants, genome: Positions, table: pa.Table, trait: str, limit: float
) -> tuple[np.ndarray, np.ndarray]:
    """Their chromosomes and positions. They need not be among `variants`, unless their position is unknown."""
    table = table.filter(pc.greater(table["neg_log_10_p_value"], -np.log10(limit)))
    tested = _variants_of(table)
    rsid = tested.rsid
    position = tested.position.to_numpy()
    chromosome = _chromosome_numbers(tested, variants)
    if n_absent := int((chromosome < 0).sum()):
        log.warning("%s: %d hits are on chromosomes that the genotypes lack", trait, n_absent)
    unplaced = pc.is_in(variants.rsid, rsid.filter(position <= 0)).to_numpy(zero_copy_only=False)
    unplaced = unplaced & (variants.position.to_numpy() <= 0)
    return (
        np.concatenate([chromosome[position > 0], genome.chromosome[unplaced]]),
        np.concatenate([position[position > 0], genome.position[unplaced]]),
    )


def _with_rows(loci: Sequence[np.ndarray], variants: Variants, table: pa.Table) -> list[np.ndarray]:
    """The loci, less the variants that are not in the table: it has none that failed `--min-info`."""
    if not loci:
        return []
    members = np.concatenate(loci)
    tested = _variants_of(table)
    ours = _identities(variants.take(members), variants.chromosomes[1][members])
    theirs = _identities(tested, _chromosome_numbers(tested, variants))
    passed = members[pc.is_in(ours, theirs).to_numpy(zero_copy_only=False)]
    log.info("%d variants of the loci are left out, as --hits has no row for them", len(members) - len(passed))
    left = (locus[np.isin(locus, passed)] for locus in loci)
    return [locus for locus in left if len(locus)]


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


def _identities(variants: Variants, chromosome: np.ndarray) -> pa.Array:
    """Text that names a variant in every layout. GWAS-SSF drops most IDs, and has its alleles in capitals."""
    parts = (pa.array(chromosome), variants.position, pc.ascii_upper(variants.alt), pc.ascii_upper(variants.ref))
    text = pa.large_string()
    return pc.binary_join_element_wise(*(part.cast(text) for part in parts), pa.scalar(":", text))
