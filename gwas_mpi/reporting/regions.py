"""Which stretches of the genome get a locus plot, and what each shows."""

from dataclasses import dataclass, field

import numpy as np

from gwas_mpi.backend.layout import unpack
from gwas_mpi.io.tables import chromosomes
from gwas_mpi.reporting.loci import LdReference, Loci, r2_with
from gwas_mpi.reporting.track import HASH_BITS, Row, Track

LEAST_GROUP = 5
"""The mean of fewer samples says little, and too much about each of them."""


@dataclass(frozen=True)
class CredibleSet:
    summary: Row
    """Its row in the table of sets."""
    keys: np.ndarray
    members: list[Row]
    """The most probable first."""


@dataclass
class Region:
    """Rows are those of the track of p-values."""

    chromosome: int
    start: int
    end: int
    centre: int
    variant: Row
    """The centre's details."""
    leads: list[int] = field(default_factory=list)
    sets: list[CredibleSet] = field(default_factory=list)


def credible_sets(pips: Track, summaries: list[Row]) -> list[CredibleSet]:
    """Strongest first. A variant in several sets is shown in its most probable."""
    inside: dict[tuple[str, int], list[tuple[int, Row]]] = {}
    rows = pips.strongest(pips.described)
    for row, variant in zip(rows.tolist(), pips.describe(rows), strict=True):
        inside.setdefault((variant["region"], variant["credible_set"]), []).append((row, variant))
    sets = []
    for summary in sorted(summaries, key=lambda summary: -summary["log_10_bayes_factor"]):
        if own := inside.get((summary["region"], summary["credible_set"])):
            sets.append(CredibleSet(summary, pips.key[[row for row, _ in own]], [variant for _, variant in own]))
    return sets


def choose_regions(track: Track, loci: Loci | None, sets: list[CredibleSet], window: int, most: int) -> list[Region]:
    """Around the strongest leads, and then around the sets that those plots leave out."""
    regions: list[Region] = []

    def around(centre: int, first: int, last: int, variant: Row | None = None) -> Region | None:
        """The region that shows the row `centre`. A new one, if there is room for it, spans `first` to `last`."""
        c, at = int(track.chromosome(centre)), int(track.position(centre))
        shown = next((r for r in regions if r.chromosome == c and r.start <= at <= r.end), None)
        if shown or at <= 0 or len(regions) >= most:
            return shown
        start = min(first - window // 8, at - window // 3)
        end = max(last + window // 8, at + window // 3)
        regions.append(Region(c, max(start, 1), end, centre, variant or track.describe(np.array([centre]))[0]))
        return regions[-1]

    if loci:
        for lead, first, last in zip(loci.leads.tolist(), loci.start, loci.end, strict=True):
            if region := around(lead, int(first), int(last)):
                region.leads.append(lead)
    known = list(map(chromosomes.plain, track.names))
    region_of_fit: dict[str, Region] = {}
    for one in sets:
        placed = [i for i, member in enumerate(one.members) if member["base_pair_location"] > 0]
        name = chromosomes.find(one.members[0]["chromosome"], known)
        if not placed or not name:
            continue
        at = [one.members[i]["base_pair_location"] for i in placed]
        here = track.between(known.index(name), at[0], at[0])
        same = here.start + np.flatnonzero(track.key[here] == one.keys[placed[0]])
        region = around(int(same[0]), min(at), max(at), one.members[placed[0]]) if len(same) else None
        if region:
            region_of_fit.setdefault(one.summary["region"], region)
            region.sets.append(one)
    for one in sets:  # a set with no place goes beside the strongest other of its fit
        region = region_of_fit.get(one.summary["region"])
        if region and one.keys.max() >> HASH_BITS <= 0:
            region.sets = sorted([*region.sets, one], key=lambda one: -one.summary["log_10_bayes_factor"])
    return regions


def region_r2(track: Track, region: Region, reference: LdReference | None, most: int) -> np.ndarray:
    """Of each variant in the region with its centre, or NaN. Only the `most` strongest are read."""
    rows = track.between(region.chromosome, region.start, region.end)
    r2 = np.full(rows.stop - rows.start, np.nan)
    if reference:
        chosen = np.sort(track.strongest(np.arange(rows.start, rows.stop))[:most])
        variants = reference.find(track, np.append(region.centre, chosen))
        centre, others = variants[0], variants[1:]
        known = others >= 0
        if centre >= 0 and known.any():
            r2[chosen[known] - rows.start] = r2_with(reference, centre, others[known])
    return r2


def genotype_means(packed: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[3, 3]: the count, mean and standard error of `values`, at 0, 1 and 2 effect alleles of one packed row."""
    calls = unpack(packed[None], len(values))[0]
    table = np.full((3, 3), np.nan)
    for dosage in range(3):
        group = values[(calls == dosage) & ~np.isnan(values)]
        table[0, dosage] = len(group)
        if len(group) >= LEAST_GROUP:
            table[1:, dosage] = group.mean(), group.std(ddof=1) / np.sqrt(len(group))
    return table
