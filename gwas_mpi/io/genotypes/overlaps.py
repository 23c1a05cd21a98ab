"""Refusing a variant that is in two files. Only files whose spans of a chromosome meet are listed again."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.survey import Genome
from gwas_mpi.io.tables.variants import Located

_POSITION_BITS = 40
"""A site is a chromosome's number, and then its position. Sites that collide are told apart with their alleles."""
_FIRST_SITES = 4096
"""These are compared before the rest, so that two copies of a whole file are refused without holding their names."""


def refuse_overlaps(genome: Genome, listing: Callable[[int], Iterator[Located]], paths: Sequence[Path]) -> None:
    """A variant is its place and its alleles, or if it has no place, its ID and its alleles."""
    number_of = {name: number for number, name in enumerate(genome.spelling_of)}
    spans = _shared_spans(genome, number_of)

    def sites(run: Located) -> np.ndarray:
        names, chromosome = run.chromosomes
        return _site(np.array([number_of[name] for name in names])[chromosome], run.position.to_numpy())

    def distinct_sites(file: int) -> np.ndarray:
        low, high = np.sort(spans[file], axis=0).T
        found = (sites(run) for run in listing(file))
        inside = [site[np.searchsorted(low, site, "right") > np.searchsorted(high, site)] for site in found]
        return np.unique(np.concatenate(inside))

    if not spans:
        return
    ordered = np.sort(np.concatenate([distinct_sites(file) for file in spans]))
    shared = np.unique(ordered[1:][np.diff(ordered) == 0])
    for wanted in filter(len, np.split(shared, [_FIRST_SITES])):
        seen: dict[int, pa.Array] = {}
        for file in spans:
            found = Located.join([run.take(np.flatnonzero(_is_in(sites(run), wanted))) for run in listing(file)])
            own = _identities(found)
            for earlier, theirs in seen.items():
                if len(twice := pc.indices_nonzero(pc.is_in(own, theirs, skip_nulls=True))):
                    at = twice[0].as_py()
                    raise GwasError(
                        f"{paths[earlier]} and {paths[file]} both hold the variant {found.rsid[at]} at "
                        f"{found.chromosome[at]}:{found.position[at]}, which would count twice; give --geno files "
                        "that do not overlap, or merge them"
                    )
            seen[file] = own


def _site(chromosome: np.ndarray | int, position: np.ndarray) -> np.ndarray:
    return (chromosome << _POSITION_BITS) + np.clip(position, 0, 2**_POSITION_BITS - 1)


def _is_in(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    return ascending.take(np.searchsorted(ascending, values), mode="clip") == values


def _shared_spans(genome: Genome, number_of: dict[str, int]) -> dict[int, list[tuple[int, int]]]:
    """By file: the first and last site of each stretch that another file covers too."""
    extents = sorted(
        (*_site(number_of[genome.chromosome_set.canonical(name)], np.array([own.first, own.last])).tolist(), file)
        for file, survey in enumerate(genome.surveys)
        for name, own in survey.items()
    )
    spans: dict[int, list[tuple[int, int]]] = {}
    open_ends: list[tuple[int, int]] = []
    for first, last, file in extents:
        open_ends = [(end, other) for end, other in open_ends if end >= first]
        for end, other in open_ends:
            for either in (other, file) if other != file else ():
                spans.setdefault(either, []).append((first, min(end, last)))
        open_ends.append((last, file))
    return dict(sorted(spans.items()))


def _identities(variants: Located) -> pa.Array:
    """Null for a variant with neither a place nor an ID. A SNP's alleles may be in either order; an indel's may not."""
    text = pa.large_string()
    names, chromosome = variants.chromosomes
    is_placed = (variants.position.to_numpy() > 0) & (np.array(names, str) != "0")[chromosome]
    rsid = pc.if_else(pc.equal(variants.rsid, "."), pa.scalar(None, text), variants.rsid)
    alt, ref = pc.ascii_upper(variants.alt), pc.ascii_upper(variants.ref)
    is_swapped = pc.and_(pc.equal(pc.binary_length(alt), pc.binary_length(ref)), pc.less(alt, ref))
    parts = (
        pa.array(names, text).take(chromosome),
        pc.if_else(is_placed, variants.position.cast(text), rsid),
        pc.if_else(is_swapped, ref, alt),
        pc.if_else(is_swapped, alt, ref),
    )
    return pc.binary_join_element_wise(*parts, pa.scalar(" ", text))
