"""Which loci `finemap` takes, for which traits."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.finemapping.loci import Positions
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
    variants: Variants,
    kept: np.ndarray,
    options: Regions,
    traits: Sequence[str],
    associations: Mapping[str, Callable[[], pa.Table]],
) -> list[Locus]:
    """In the genome's order, so that traits with the same locus are together. `kept` has applied any `--region`."""
    names, chromosome = variants.chromosomes
    genome = Positions(chromosome, variants.position.to_numpy(), kept)
    size = options.windows or len(variants)
    spans = list(genome.widened(size, round(options.margin * size)))
    placed: list[tuple[tuple[int, ...], Locus]] = []
    for trait in traits:
        if options.hits:
            hits = _hits(variants, genome, associations[trait](), trait, options.hit_p)
            spans = [(members, slice(None)) for members in genome.around(*hits, options.flank)]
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
    spelled, rsid = (table[name].cast(pa.large_string()).combine_chunks() for name in ("chromosome", "rsid"))
    position = table["base_pair_location"].to_numpy()
    names, own = Variants(spelled, pa.array(position), rsid, rsid, rsid).spellings
    numbers = {name: number for number, name in enumerate(variants.chromosomes[0])}
    chromosome = np.array([numbers.get(chromosomes.find(name, numbers) or "", -1) for name in names], int)[own]
    if n_absent := int((chromosome < 0).sum()):
        log.warning("%s: %d hits are on chromosomes that the genotypes lack", trait, n_absent)
    unplaced = pc.is_in(variants.rsid, rsid.filter(position <= 0)).to_numpy(zero_copy_only=False)
    unplaced = unplaced & (variants.position.to_numpy() <= 0)
    return (
        np.concatenate([chromosome[position > 0], genome.chromosome[unplaced]]),
        np.concatenate([position[position > 0], genome.position[unplaced]]),
    )
