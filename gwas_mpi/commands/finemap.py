"""`finemap`: forms loci, fits each for its traits, and writes inclusion probabilities and credible sets."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gwas_mpi.backend.device import Device
from gwas_mpi.backend.layout import Array
from gwas_mpi.backend.networks import exercise
from gwas_mpi.backend.selfcheck import verify
from gwas_mpi.checkpoints import Arrays
from gwas_mpi.commands.base import command
from gwas_mpi.commands.finemap_arrays import finemap_arrays
from gwas_mpi.commands.frames import TraitTables
from gwas_mpi.commands.hits import Hits
from gwas_mpi.commands.loci import Locus, list_loci
from gwas_mpi.commands.signatures import either_of
from gwas_mpi.core.records import Count
from gwas_mpi.errors import GwasError, few
from gwas_mpi.finemapping.baseline import Baseline
from gwas_mpi.finemapping.posterior import Posterior
from gwas_mpi.finemapping.revision import Problem
from gwas_mpi.finemapping.solver import Solution, Solver
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results import credible_sets, writing
from gwas_mpi.io.results.model_file import ModelReader
from gwas_mpi.options.common import Filters, Genotypes
from gwas_mpi.options.finemapping import Finemapping, Regions, Sources
from gwas_mpi.options.gwas import Testing
from gwas_mpi.parallel import weighted_share
from gwas_mpi.runtime.output import SharedFiles
from gwas_mpi.runtime.session import Session
from gwas_mpi.study.dataset import Dataset
from gwas_mpi.study.view import GroupView

log = logging.getLogger(__name__)
_BATCH_BYTES = 2**28
_BATCH_LOCI = 256
"""Loci are solved side by side up to these, so that their networks share each launch."""
_SHARE_FOR_NULLS = 1 / 4
"""Of the host's free memory, for the null models that the loci of a chromosome share."""
_READ_BYTES = 2**20
"""Of packed rows, for the dosages that are decoded at a time."""


@dataclass(frozen=True)
class FinemapResult(TraitTables):
    tables: dict[str, Path]
    """Each trait's variants, with their inclusion probabilities."""
    sets: dict[str, Path]
    """Each trait's credible sets."""
    failed: dict[str, str]
    """Why each of the other traits has no results."""


@command
def _finemap(
    session: Session, source: Genotypes, regions: Regions, sources: Sources, method: Finemapping, filters: Filters
) -> FinemapResult:
    """Fine-maps the loci of `hits`, `region` or `windows`."""
    files = GenotypeFiles.of(source)
    hits = Hits(regions.hits) if regions.hits else None
    if hits:
        filters = hits.inherit_lists(filters)
        regions = hits.inherit_limits(regions)
        session.record["options"] |= asdict(filters) | asdict(regions)
    return FinemapStep(Dataset(session, files, filters), hits, regions, sources, method, filters).run()


@either_of(_finemap, finemap_arrays)
def finemap(*arrays: Any, **options: Any) -> FinemapResult | Posterior:
    return finemap_arrays(*arrays, **options) if arrays else _finemap(**options)


class FinemapStep:
    """Reads and checks the inputs when it is made."""

    def __init__(
        self,
        dataset: Dataset,
        hits: Hits | None,
        regions: Regions,
        sources: Sources,
        method: Finemapping,
        filters: Filters,
    ) -> None:
        self._dataset = dataset
        self._session = session = dataset.session
        self._files = files = dataset.files
        self._n_effects = int(method.max_effects)
        model = _find_model(hits, sources)
        kept = dataset.choose_variants(Testing(region=regions.region))
        dataset.choose_traits(sources, model, among_hits=hits.tables if hits else None)
        self._take_traits()
        names = list(dataset.families)
        self._loci = list_loci(files, kept, filters, regions, names, hits)
        session.count(Count("loci", len(self._loci)))
        self._check_memory()
        self._tables = writing.file_names(names, credible_sets.SUFFIX)
        self._sets = writing.file_names(names, credible_sets.SETS_SUFFIX)
        inputs = [*dataset.paths, *sources.paths, *([model.path] if model else [])]
        loci_of_hits: list[object] = [(locus.trait, locus.region) for locus in self._loci] if hits else []
        if hits and hits.min_info:
            loci_of_hits.append(hits.min_info)
        settings = (regions, sources, method, filters, session.seed, loci_of_hits, *files.settings)
        self._step = session.claim([*self._tables.values(), *self._sets.values()], inputs, *settings)
        verify(session.backend, exercise)
        self._solver = Solver(session.backend, method, session.seed, regions.min_mac, regions.min_maf)
        self._nulls: dict[tuple[str, str], Baseline] = {}

    def _take_traits(self) -> None:
        """All of them over the same samples, so that they share each reading of a locus."""
        dataset = self._dataset
        traits = dataset.traits()
        keep = np.any([trait.observed for trait in traits], axis=0)
        self._subset = SampleSubset(keep)
        self._traits = {trait.name: trait.take(keep) for trait in traits}
        self._view_of = functools.cache(lambda group: GroupView(dataset, group, keep, Device()))

    def _bytes(self, locus: Locus) -> int:
        """About the most that a locus holds at once."""
        genotypes = self._subset.row_bytes * (8 if self._files.has_dosages else 1.5)
        by_variant = genotypes + 3000 + 64 * self._n_effects
        by_sample = 8 * (self._n_effects + 30)
        return int(len(locus.variants) * by_variant + self._subset.n_samples * by_sample)

    def _check_memory(self) -> None:
        session = self._session
        free = min(session.ranks.allgather(session.memory or session.free_memory()))
        self._batch_bytes = min(_BATCH_BYTES, free // 2)
        self._null_bytes = _SHARE_FOR_NULLS * session.free_memory(on_host=True)
        largest = max(self._loci, key=self._bytes, default=None)
        if largest and self._bytes(largest) > free:
            raise GwasError(
                f"the locus {largest.region} has {len(largest.variants):,} variants and needs "
                f"{self._bytes(largest) / 2**20:,.1f} MB, but a rank has {free / 2**20:,.1f} MB; choose smaller loci"
            )

    def run(self) -> FinemapResult:
        """Solves the loci of this task that are not among the checkpoints. A whole run then writes the tables."""
        session = self._session
        sizes = np.array([len(locus.variants) for locus in self._loci], int)
        records = session.checkpoints(self._step)
        with session.progress.stage("Fine-mapping"):
            mine = session.own_work(sizes, lambda number: _key(number) in records)
            for number, solution in zip(mine, self._solve([self._loci[number] for number in mine]), strict=True):
                records.put_arrays(_key(number), solution.to_arrays())
        if session.task.count > 1:
            return FinemapResult({}, {}, session.failed)
        records.sync()
        share = weighted_share(sizes, session.ranks.rank, session.ranks.size)
        return self._write((self._loci[number], records.get_arrays(_key(number))) for number in share)

    def _solve(self, loci: Sequence[Locus]) -> Iterator[Solution]:
        """Not collective. A result depends on its own locus alone."""
        start = 0
        while start < len(loci):
            sizes = np.cumsum([self._bytes(locus) for locus in loci[start : start + _BATCH_LOCI]])
            stop = start + max(1, int(np.searchsorted(sizes, self._batch_bytes)))
            yield from self._solver.solve(list(self._problems(loci[start:stop])))
            start = stop
            self._session.progress.update(start, len(loci))

    def _problems(self, loci: Sequence[Locus]) -> Iterator[Problem]:
        read = _remembering_last(self._read)  # so that the traits of a locus share it
        for locus in loci:
            baseline = self._baseline(locus.trait, locus.chromosome)
            yield Problem(read, locus.variants, baseline, locus.core, locus.before, locus.after)

    def _baseline(self, name: str, chromosome: str) -> Baseline:
        """Those of the current chromosome are kept, while they fit."""
        if (name, chromosome) not in self._nulls:
            kept = {key: baseline for key, baseline in self._nulls.items() if key[1] == chromosome}
            taken = sum(2 * baseline.null.covariates.nbytes for baseline in kept.values())  # each has its `basis` too
            self._nulls = kept if taken < self._null_bytes else {}
            view = self._view_of(self._dataset.group_of(name))
            self._nulls[name, chromosome] = Baseline.of(view.null_model(self._traits[name], view.stratum(chromosome)))
        return self._nulls[name, chromosome]

    def _read(self, variants: np.ndarray) -> Array:
        backend = self._session.backend
        if not self._files.has_dosages:
            return backend.to_device(self._files.read(variants, self._subset))
        levels = backend.empty((len(variants), 4 * self._subset.row_bytes), np.int16)
        step = max(16, _READ_BYTES // self._subset.row_bytes)
        for start in range(0, len(variants), step):
            run = slice(start, start + step)
            levels[run] = backend.to_device(self._files.read_dosages(variants[run], self._subset).levels)
        return levels

    def _write(self, solved: Iterable[tuple[Locus, Arrays]]) -> FinemapResult:
        """Collective. Rank after rank, `solved` must cover the loci in their order."""
        session = self._session
        n_sets = 0
        unsettled = []
        trait_of = {name: trait for names in (self._tables, self._sets) for trait, name in names.items()}
        with session.output.staging(self._step, trait_of) as folder, session.progress.stage("Writing tables"):
            shared = SharedFiles(folder, session.ranks)
            for trait in self._tables:
                shared.begin(self._tables[trait], writing.header(credible_sets.COLUMNS))
                shared.begin(self._sets[trait], credible_sets.SETS_HEADER)
            for locus, arrays in solved:
                fitted, core, posterior = Solution.from_arrays(arrays)
                variants = self._files.variants.take(fitted)
                rows = credible_sets.variant_rows(
                    variants, locus.region, posterior, core, np.isin(fitted, locus.variants)
                )
                shared.append(self._tables[locus.trait], rows)
                shared.append(self._sets[locus.trait], credible_sets.set_rows(variants, locus.region, posterior))
                n_sets += len(posterior.purity)
                if not posterior.converged:
                    unsettled.append(f"{locus.trait} at {locus.region}")
            shared.finish(list(self._tables.values()))
            shared.finish(list(self._sets.values()), trailer=b"")
        session.count(Count("credible sets", sum(session.ranks.allgather(n_sets))))
        unsettled = [name for own in session.ranks.allgather(unsettled) for name in own]
        if unsettled:
            log.warning("The fit did not settle for %s", few(unsettled))
        session.record["not_converged"] = unsettled
        tables = {trait: session.output.path / name for trait, name in self._tables.items()}
        sets = {trait: session.output.path / name for trait, name in self._sets.items()}
        return FinemapResult(tables, sets, session.failed)


def _key(number: int) -> str:
    """Of a locus's checkpoint. One under any other key was fitted without its rivals, and is not used."""
    return f"locus {number}"


def _remembering_last(read: Callable[[np.ndarray], Array]) -> Callable[[np.ndarray], Array]:
    cached = functools.lru_cache(1)(lambda key: read(np.frombuffer(key, np.int64)))
    return lambda variants: cached(variants.astype(np.int64).tobytes())


def _find_model(hits: Hits | None, sources: Sources) -> ModelReader | None:
    path = sources.model
    if hits and not path and not sources.no_model:
        path = hits.model
    if not path and not sources.pheno:
        raise GwasError("give the traits: --model, or --pheno with any --covar")
    if not path and not sources.no_model:
        log.info("Without --model, only the covariates guard against relatives and ancestry")
    return ModelReader(path) if path else None
