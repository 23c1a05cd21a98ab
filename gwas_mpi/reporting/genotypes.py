"""The genotypes that a report measures LD in."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.layout import aligned_empty
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results.findings import Findings, Record, working_folder
from gwas_mpi.io.tables import chromosomes
from gwas_mpi.io.tables.variants import PLACE, Located
from gwas_mpi.options.common import Genotypes
from gwas_mpi.reporting.track import HASH_BITS, Track
from gwas_mpi.reporting.track_files import variant_keys

_ENTRY = np.dtype([("key", "i8"), ("record", "i8"), ("size", "i4"), ("file", "i4"), ("allele", "i2"), ("source", "i2")])
_CALLS, _DOSAGES = 4 * 10**9, 4 * 10**8
"""The most genotypes to read for a trait's clumps, and again for its plots."""


class GenotypeLdReference:
    """A `reporting.loci.LdReference`. The variants are listed when the first is looked for, at 28 bytes each."""

    def __init__(self, backend: Backend, sources: Sequence[GenotypeFiles], candidates: np.ndarray, most: int) -> None:
        """LD is measured in at most `most` of the `candidates`, evenly spaced. The `sources` have the same samples."""
        keep = np.zeros(len(sources[0].samples), bool)
        keep[candidates[np.linspace(0, len(candidates) - 1, min(most, len(candidates))).round().astype(int)]] = True
        self.backend = backend
        self._sources = sources
        self._subset = SampleSubset(keep)
        self.n_samples = self._subset.n_samples
        n_genotypes = _DOSAGES if any(files.has_dosages for files in sources) else _CALLS
        self.budget = int(np.clip(n_genotypes // len(keep), 2000, 200_000))

    def _listing(self) -> Iterator[tuple[int, Located]]:
        for source, files in enumerate(self._sources):
            yield from ((source, run) for number in range(len(files.files)) for run in files.listing(number))

    @cached_property
    def _index(self) -> tuple[dict[str, slice], np.ndarray, np.ndarray]:
        """Each chromosome's run of the entries, the entries in order of key, and those keys."""
        parts: dict[str, list[np.ndarray]] = {}
        for source, run in self._listing():
            names, chromosome = run.spellings
            entries = np.empty(len(run), _ENTRY)
            entries["key"] = variant_keys(run.position.to_numpy(), run.alt, run.ref, run.rsid)
            entries["source"] = source
            for name in ("record", "size", "file", "allele"):
                entries[name] = getattr(run, name).to_numpy()
            for c, name in enumerate(names):
                own = entries if len(names) == 1 else entries[chromosome == c]
                parts.setdefault(chromosomes.plain(name), []).append(own)
        whole = np.empty(sum(len(part) for own in parts.values() for part in own), _ENTRY)
        runs = {}
        start = 0
        for name in list(parts):
            joined = np.concatenate(parts.pop(name))
            runs[name] = slice(start, start + len(joined))
            start += len(joined)
            joined.take(np.argsort(joined["key"], kind="stable"), out=whole[runs[name]], mode="clip")
        return runs, whole, whole["key"].copy()

    def find(self, track: Track, rows: np.ndarray) -> np.ndarray:
        runs, _, keys = self._index
        chromosome = track.chromosome(rows)
        found = np.full(len(rows), -1)
        for c in np.unique(chromosome).tolist():
            if name := chromosomes.find(track.names[c], runs):
                wanted = track.key[rows[chromosome == c]]
                run = runs[name]
                at = np.minimum(run.start + np.searchsorted(keys[run], wanted), run.stop - 1)
                found[chromosome == c] = np.where(keys[at] == wanted, at, -1)
        return found

    def read(self, variants: np.ndarray, subset: SampleSubset | None = None) -> np.ndarray:
        entries = self._index[1][variants]
        places = np.empty(len(variants), PLACE)
        for name in PLACE.names or ():
            places[name] = entries["key"] >> HASH_BITS if name == "position" else entries[name]
        subset = subset or self._subset
        if len(self._sources) == 1:
            return self._sources[0].read(places, subset)
        rows = aligned_empty((len(places), subset.row_bytes), np.uint8)
        for source in np.unique(entries["source"]).tolist():
            own = entries["source"] == source
            rows[own] = self._sources[source].read(places[own], subset)
        return rows

    @cached_property
    def everyone(self) -> SampleSubset:
        return SampleSubset(np.ones(len(self._sources[0].samples), bool))


def recorded_genotypes(findings: Findings) -> list[GenotypeFiles]:
    """Those that the latest tests in each folder read, as they read them. Raises GwasError if gone or changed."""
    tests: dict[Path, Record] = {}
    for commands in (("run", "test"), ("finemap",)):
        for record in findings.records:
            if record["command"] in commands and record["options"].get("geno"):
                tests.setdefault(record["folder"], record)
    if not tests:
        raise GwasError("no run.json names them")
    names: dict[tuple[Path | None, bool], list[str]] = {}
    sizes = set()
    for record in tests.values():
        options = record["options"]
        base = working_folder(record) or Path()
        sample = (base / options["sample"]).resolve() if options.get("sample") else None
        alike = names.setdefault((sample, options.get("ref_last", False)), [])
        alike += [str((base / name).resolve()) for name in options.get("test_geno") or options["geno"]]
        sizes |= {*record["input_bytes"].values()}
    sources = [
        GenotypeFiles.of(Genotypes(geno=tuple(alike), sample=sample, ref_last=ref_last))
        for (sample, ref_last), alike in names.items()
    ]
    first = sources[0].samples
    for files in sources:
        if changed := [path for path in files.paths if path.stat().st_size not in sizes]:
            raise GwasError(f"{changed[0]} has changed since it was analysed")
        if (files.samples.iid, files.samples.fid) != (first.iid, first.fid):
            raise GwasError(f"{files.samples.source} and {first.source} do not list the same samples in one order")
    return sources
