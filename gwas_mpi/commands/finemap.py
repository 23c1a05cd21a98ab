"""`finemap`: forms loci, fits each for its traits, and writes inclusion probabilities and credible sets."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gwas_mpi.backend.layout import Array
from gwas_mpi.backend.networks import exercise
from gwas_mpi.backend.selfcheck import verify
from gwas_mpi.commands.finemap_loci import Locus, list_jobs
from gwas_mpi.commands.frames import TraitTables
from gwas_mpi.errors import GwasError, few
from gwas_mpi.finemapping.baseline import Baseline
from gwas_mpi.finemapping.posterior import Posterior
from gwas_mpi.finemapping.solver import Problem, Solver
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.results import credible_sets, writing
from gwas_mpi.io.results.associations import read_associations
from gwas_mpi.options import parse
from gwas_mpi.options.common import Filters
from gwas_mpi.options.finemapping import Finemapping, Regions, Sources
from gwas_mpi.options.gwas import Testing
from gwas_mpi.parallel import weighted_share
from gwas_mpi.runtime.output import SharedFiles, fingerprint
from gwas_mpi.runtime.session import Session, open_session
from gwas_mpi.study.filters import filter_samples, filter_variants
from gwas_mpi.study.finemapping_traits import AdjustedTraits, find_model

log = logging.getLogger(__name__)
Result = dict[str, np.ndarray]
"""A `Posterior`'s arrays."""
_BATCH_BYTES = 2**28
_BATCH_JOBS = 256


@dataclass(frozen=True)
class FinemapResult(TraitTables):
    tables: dict[str, Path]
    """Each trait's variants, with their inclusion probabilities."""
    sets: dict[str, Path]
    """Each trait's credible sets."""
    failed: dict[str, str]
    """Why each of the other traits has no results."""


def finemap(genotypes: Any = None, trait: Any = None, /, **options: Any) -> Any:
    """Fine-maps the loci of `hits`, `region` or `windows`, and returns a `FinemapResult`. Needs `geno` and `out`.

    Given two arrays first, as in `finemap(X, y)`, it is `finemap_arrays`, and returns a `Posterior`.
    """
    if genotypes is not None or trait is not None:
        from gwas_mpi.commands.finemap_arrays import finemap_arrays

        return finemap_arrays(genotypes, trait, **options)
    source, regions, sources, method, filters, splitting, common = parse("finemap", options)
    with open_session("finemap", common, source, regions, sources, method, filters, splitting) as session:
        step = FinemapStep(session, GenotypeFiles.of(source), regions, sources, method, filters)
        return step.run()


class FinemapStep:
    """Reads and checks the inputs when it is made."""

    def __init__(
        self,
        session: Session,
        files: GenotypeFiles,
        regions: Regions,
        sources: Sources,
        method: Finemapping,
        filters: Filters,
    ) -> None:
        self._session, self._files, self._n_effects = session, files, int(method.max_effects)
        associations = read_associations(regions.hits) if regions.hits else {}
        if regions.hits and not associations:
            raise GwasError(
                f"--hits: {regions.hits} has no association table; give the output folder of `run` or `test`"
            )
        model = find_model(regions, sources)
        samples, sample_counts = filter_samples(files.samples, filters)
        kept, variant_counts = filter_variants(files.variants, filters, Testing(region=regions.region))
        wanted = list(associations) if regions.hits else None
        self._traits = traits = AdjustedTraits(files.samples, samples, sources, model, wanted)
        self.jobs = list_jobs(files.variants, kept, regions, traits.names, associations)
        session.count({"samples genotyped": len(files.samples)} | sample_counts | traits.counts)
        session.count({"variants genotyped": len(files.variants)} | variant_counts | {"loci": len(self.jobs)})
        self._check_memory()
        inputs = [
            *files.paths,
            *filters.paths,
            *filter(None, (sources.pheno, sources.covar, model.path if model else None)),
        ]
        session.note_inputs(inputs)
        loci = [(job.trait, job.region) for job in self.jobs if regions.hits]
        self.identity = fingerprint(inputs, regions, sources, method, filters, session.seed, loci, *files.settings)
        self._tables = writing.file_names(traits.names, credible_sets.SUFFIX)
        self._sets = writing.file_names(traits.names, credible_sets.SETS_SUFFIX)
        session.output.claim([*self._tables.values(), *self._sets.values()], self.identity)
        verify(session.backend, exercise)
        self._solver = Solver(session.backend, method, session.seed, regions.min_mac, regions.min_maf)
        self._baselines: dict[tuple[str, str], Baseline] = {}

    def _bytes(self, job: Locus) -> int:
        """About the most that a job holds at once."""
        subset = self._traits.subset
        row = subset.row_bytes * (8 if self._files.has_dosages else 1.5)
        return int(
            len(job.variants) * (row + 3000 + 64 * self._n_effects) + 8 * subset.n_samples * (self._n_effects + 30)
        )

    def _check_memory(self) -> None:
        session = self._session
        free = session.memory or session.free_memory()
        free, largest = min(session.ranks.allgather(free)), max(self.jobs, key=self._bytes, default=None)
        self._batch_bytes, self._baseline_bytes = min(_BATCH_BYTES, free // 2), session.free_memory(on_host=True) // 4
        if largest and self._bytes(largest) > free:
            raise GwasError(
                f"the locus {largest.region} has {len(largest.variants):,} variants and needs "
                f"{self._bytes(largest) / 2**20:,.1f} MB, but a rank has {free / 2**20:,.1f} MB; choose smaller loci"
            )

    def run(self) -> FinemapResult:
        """Solves the jobs of this task that are not among the checkpoints. A whole run then writes the tables."""
        session, sizes = self._session, np.array([len(job.variants) for job in self.jobs], int)
        ledger = session.checkpoints(self.identity)
        with session.progress.stage("Fine-mapping"):
            mine = session.own_work(sizes, lambda number: str(number) in ledger)
            for number, (_, arrays) in zip(mine, self.solve([self.jobs[number] for number in mine]), strict=True):
                ledger.put_arrays(str(number), arrays)
        if session.task.count > 1:
            return FinemapResult({}, {}, self._traits.failed)
        ledger.sync()
        ours = weighted_share(sizes, session.ranks.rank, session.ranks.size)
        return self.write((self.jobs[number], ledger.get_arrays(str(number))) for number in ours)

    def solve(self, jobs: Sequence[Locus]) -> Iterator[tuple[Locus, Result]]:
        """Not collective. A result depends on its own job alone."""
        start = 0
        while start < len(jobs):
            sizes = np.cumsum([self._bytes(job) for job in jobs[start : start + _BATCH_JOBS]])
            batch = jobs[start : start + max(1, int(np.searchsorted(sizes, self._batch_bytes)))]
            found = self._solver.solve(list(self._problems(batch)))
            yield from zip(batch, map(Posterior.to_arrays, found), strict=True)
            start += len(batch)
            self._session.progress.update(start, len(jobs))

    def _problems(self, jobs: Sequence[Locus]) -> Iterator[Problem]:
        variants, genotypes = np.zeros(0, int), None
        for job in jobs:
            if not np.array_equal(job.variants, variants):
                variants, genotypes = job.variants, self._read(job.variants)
            if (key := (job.trait, job.chromosome)) not in self._baselines:
                kept = {other: b for other, b in self._baselines.items() if other[1] == job.chromosome}
                self._baselines = kept if sum(b.basis.nbytes for b in kept.values()) < self._baseline_bytes else {}
                self._baselines[key] = self._traits.baseline(*key)
            yield Problem(genotypes, self._baselines[key], job.core)

    def _read(self, variants: np.ndarray) -> Array:
        backend, files, subset = self._session.backend, self._files, self._traits.subset
        if not files.has_dosages:
            return backend.to_device(files.read(variants, subset))
        levels = backend.empty((len(variants), 4 * subset.row_bytes), np.int16)
        step = max(16, 2**20 // subset.row_bytes)
        for start in range(0, len(variants), step):
            run = slice(start, start + step)
            levels[run] = backend.to_device(files.read_dosages(variants[run], subset).levels)
        return levels

    def write(self, solved: Iterable[tuple[Locus, Result]]) -> FinemapResult:
        """Collective. Rank after rank, `solved` must cover the jobs in their order."""
        session, n_sets, unsettled = self._session, 0, []
        trait_of = {name: trait for names in (self._tables, self._sets) for trait, name in names.items()}
        with session.output.staging(self.identity, trait_of) as folder, session.progress.stage("Writing tables"):
            shared = SharedFiles(folder, session.ranks)
            for trait in self._tables:
                shared.begin(self._tables[trait], writing.header(credible_sets.COLUMNS))
                shared.begin(self._sets[trait], credible_sets.SETS_HEADER)
            for job, arrays in solved:
                about = (self._files.variants.take(job.variants), job.region, Posterior.from_arrays(arrays))
                shared.append(self._tables[job.trait], credible_sets.variant_rows(*about, job.core))
                shared.append(self._sets[job.trait], credible_sets.set_rows(*about))
                n_sets += len(about[2].purity)
                unsettled += [] if about[2].converged else [f"{job.trait} at {job.region}"]
            shared.finish(list(self._tables.values()))
            shared.finish(list(self._sets.values()), trailer=b"")
        session.count({"credible sets": sum(session.ranks.allgather(n_sets))})
        if unsettled := [name for part in session.ranks.allgather(unsettled) for name in part]:
            log.warning("The fit did not settle for %s", few(unsettled))
        session.record.update(failed=self._traits.failed, not_converged=unsettled)
        tables, sets = ({t: session.output.path / n for t, n in names.items()} for names in (self._tables, self._sets))
        return FinemapResult(tables, sets, self._traits.failed)
