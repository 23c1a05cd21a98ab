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
    return [
        CredibleSet(summary, pips.key[[row for row, _ in own]], [variant for _, variant in own])
        for summary in sorted(summaries, key=lambda summary: -summary["log_10_bayes_factor"])
        if (own := inside.get((summary["region"], summary["credible_set"])))
    ]


def choose_regions(track: Track, loci: Loci | None, sets: list[CredibleSet], window: int, most: int) -> list[Region]:
    """Around the strongest leads, and then around the sets that those plots leave out."""
    regions: list[Region] = []

    def around(centre: int, first: int, last: int, variant: Row | None = None) -> Region | None:
        c, at = int(track.chromosome(centre)), int(track.position(centre))
        shown = next((r for r in regions if r.chromosome == c and r.start <= at <= r.end), None)
        if shown or at <= 0 or len(regions) >= most:
            return shown
        start, end = min(first - window // 8, at - window // 3), max(last + window // 8, at + window // 3)
        regions.append(Region(c, max(start, 1), end, centre, variant or track.describe(np.array([centre]))[0]))
        return regions[-1]

    for lead, first, last in zip(loci.leads.tolist(), loci.start, loci.end, strict=True) if loci else ():
        if region := around(lead, int(first), int(last)):
            region.leads.append(lead)
    known, beside = list(map(chromosomes.plain, track.names)), dict[str, Region]()
    for one in sets:
        placed = [i for i, member in enumerate(one.members) if member["base_pair_location"] > 0]
        if placed and (name := chromosomes.find(one.members[0]["chromosome"], known)):
            at = [one.members[i]["base_pair_location"] for i in placed]
            here = track.between(known.index(name), at[0], at[0])
            same = here.start + np.flatnonzero(track.key[here] == one.keys[placed[0]])
            if len(same) and (region := around(int(same[0]), min(at), max(at), one.members[placed[0]])):
                beside.setdefault(one.summary["region"], region)
                region.sets.append(one)
    for one in sets:  # a set with no place goes beside the strongest other of its fit
        if one.keys.max() >> HASH_BITS <= 0 and (region := beside.get(one.summary["region"])):
            region.sets = sorted([*region.sets, one], key=lambda one: -one.summary["log_10_bayes_factor"])
    return regions


def region_r2(track: Track, region: Region, linkage: LdReference | None, most: int) -> np.ndarray:
    """Of each variant in the region with its centre, or NaN. Only the `most` strongest are read."""
    rows = track.between(region.chromosome, region.start, region.end)
    r2 = np.full(rows.stop - rows.start, np.nan)
    if linkage:
        chosen = np.sort(track.strongest(np.arange(rows.start, rows.stop))[:most])
        centre, *_ = variants = linkage.find(track, np.append(region.centre, chosen))
        if centre >= 0 and (known := variants[1:] >= 0).any():
            r2[chosen[known] - rows.start] = r2_with(linkage, centre, variants[1:][known])
    return r2


def genotype_means(packed: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[3, 3]: the count, mean and standard error of `values`, at 0, 1 and 2 effect alleles of one packed row."""
    calls = unpack(packed[None], len(values))[0]
    groups = (values[(calls == count) & ~np.isnan(values)] for count in range(3))
    return np.array(
        [
            (len(g), g.mean(), g.std(ddof=1) / np.sqrt(len(g))) if len(g) >= LEAST_GROUP else (len(g), np.nan, np.nan)
            for g in groups
        ]
    ).T
