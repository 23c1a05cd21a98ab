"""The samples and variants that a user's filters leave, with a count after each."""

import logging
import re
from collections import Counter

import numpy as np

from gwas_mpi.core.records import Count, Counted
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.tables import chromosomes
from gwas_mpi.io.tables.lists import VariantList, read_sample_list, read_variant_list
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.io.tables.variants import Variants
from gwas_mpi.options.base import each
from gwas_mpi.options.common import Filters
from gwas_mpi.options.gwas import Testing
from gwas_mpi.parallel import Ranks

log = logging.getLogger(__name__)


def filter_samples(samples: Samples, filters: Filters) -> tuple[np.ndarray, list[Count]]:
    kept = np.ones(len(samples), bool)
    counts = []
    for flag, paths in (("--keep", filters.keep), ("--remove", filters.remove)):
        if paths:
            listed = np.zeros(len(samples), bool)
            for path in each(paths):
                own = read_sample_list(path, samples)
                log.info("%s %s lists %s of the genotyped samples", flag, path, f"{own.sum():,}")
                listed |= own
            kept &= listed if flag == "--keep" else ~listed
            counts.append(_left(int(kept.sum()), Counted.SAMPLES, flag))
    return kept, counts


class VariantFilter:
    """Marks the variants that stay, a run at a time, and counts them. `options` adds `--chr` and `--region`."""

    def __init__(self, filters: Filters, options: Testing | None = None) -> None:
        listings = (("--extract", filters.extract), ("--exclude", filters.exclude))
        self._lists: dict[str, set[str]] = {}
        self._doubtful: dict[str, VariantList] = {}
        """Lists that may be of ranges, by their option and file."""
        for flag, path in ((flag, path) for flag, paths in listings for path in each(paths)):
            listed = read_variant_list(path)
            self._lists.setdefault(flag, set()).update(listed.ids)
            if listed.odd_words:
                self._doubtful[f"{flag}: {path}"] = listed
        self._wanted = {"--chr": list(options.chr)} if options and options.chr else {}
        self._region = options.region if options else None
        if self._region:
            name, self._start, self._end = parse_region(self._region)
            self._wanted["--region"] = [name]
        self.restart(chromosomes.HUMAN)

    def restart(self, species: chromosomes.ChromosomeSet) -> None:
        """Forgets the counts. The `species` tells whether 23 is X."""
        self._species = species
        self._left: Counter[str] = Counter()
        self.spans: dict[str, tuple[int, int]] = {}
        """The first and last position of each chromosome seen, as it is spelt."""

    def _is_wanted(self, spelling: str, flag: str) -> bool:
        return any(self._species.includes(wanted, spelling) for wanted in self._wanted[flag])

    def __call__(self, variants: Variants) -> np.ndarray:
        names, chromosome = variants.spellings
        position = variants.position.to_numpy()
        limits = np.iinfo(np.int64)
        low, high = np.full(len(names), limits.max), np.full(len(names), limits.min)
        np.minimum.at(low, chromosome, position)
        np.maximum.at(high, chromosome, position)
        self._widen({name: (int(low[c]), int(high[c])) for c, name in enumerate(names)})
        kept = np.ones(len(variants), bool)
        for flag, rsids in self._lists.items():
            listed = np.array([rsid in rsids for rsid in variants.rsid.to_pylist()], bool)
            kept &= listed if flag == "--extract" else ~listed
            self._left[flag] += int(kept.sum())
        for source, doubtful in self._doubtful.items():
            self._left[source] += len(doubtful.odd_words.intersection(variants.rsid.to_pylist()))
        for flag in self._wanted:
            chosen = np.array([self._is_wanted(name, flag) for name in names])[chromosome]
            if flag == "--region":
                chosen &= (position >= self._start) & (position <= self._end)
                self._left["inside"] += int(chosen.sum())
            kept &= chosen
            self._left[flag] += int(kept.sum())
        return kept

    def _widen(self, spans: dict[str, tuple[int, int]]) -> None:
        for name, (low, high) in spans.items():
            first, last = self.spans.get(name, (low, high))
            self.spans[name] = min(low, first), max(high, last)

    def counts(self, ranks: Ranks) -> list[Count]:
        """Collective: how many are left after each filter. Stops if one names what is absent, or leaves nothing."""
        left: Counter[str] = Counter()
        for theirs, spans in ranks.allgather((self._left, dict(self.spans))):
            left.update(theirs)
            self._widen(spans)
        for source, doubtful in self._doubtful.items():
            if not left[source]:
                raise GwasError(f"{source} holds ranges or positions, as {doubtful.example!r}; list variant IDs")
        names = list(dict.fromkeys(map(self._species.canonical, sorted(self.spans, key=chromosomes.genome_order))))
        for flag, wanted in self._wanted.items():
            if absent := [name for name in wanted if not any(self._species.includes(name, own) for own in names)]:
                raise GwasError(f"{flag}: the genotypes have no chromosome {few(absent)}; they have {few(names, 30)}")
        if self._region and not left["inside"]:
            ends = [end for name, span in self.spans.items() if self._is_wanted(name, "--region") for end in span]
            raise GwasError(
                f"--region {self._region} holds no variant; that chromosome's run from {min(ends)} to {max(ends)}"
            )
        return [_left(left[flag], Counted.VARIANTS, flag) for flag in (*self._lists, *self._wanted)]


def parse_region(region: str) -> tuple[str, int, int]:
    parts = re.fullmatch(r"(.+):(\d[\d,]*)-(\d[\d,]*)", region.replace(" ", ""))
    if not parts:
        raise GwasError(f"--region must look like 17:30000000-38000000, not {region!r}")
    return parts[1], int(parts[2].replace(",", "")), int(parts[3].replace(",", ""))


def _left(count: int, what: Counted, flag: str) -> Count:
    if not count:
        raise GwasError(f"{flag} leaves no {what}")
    return Count(f"{what} after {flag}", count, what, f"by {flag}")
