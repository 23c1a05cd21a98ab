"""`test`: streams variants past a model, and writes one table a trait."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gwas_mpi.commands.association_pass import AssociationPass, Tested
from gwas_mpi.commands.association_records import AssociationRecords
from gwas_mpi.commands.base import command
from gwas_mpi.commands.frames import AssociationTables
from gwas_mpi.commands.pass_part import PassPart
from gwas_mpi.core.families import FAMILIES, GAUSSIAN, Family
from gwas_mpi.core.records import samples_left, variants_left
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.results.layouts import Layouts
from gwas_mpi.io.results.model_file import ModelReader
from gwas_mpi.options.common import Filters, Genotypes
from gwas_mpi.options.gwas import TestedModel, Testing
from gwas_mpi.parallel.threads import in_threads, map_on_host
from gwas_mpi.runtime.fingerprints import Recipe, fingerprint
from gwas_mpi.runtime.session import Session
from gwas_mpi.study.dataset import Dataset
from gwas_mpi.study.groups import TraitGroup
from gwas_mpi.study.view import GroupView

BATCH_BYTES = 2**31
BATCH_TRAITS = 128
"""The most of a *batch* of traits, which share a record in the checkpoints. Tasks on any machine must agree on both."""
_SHARE_OF_GPU = 0.5
"""Of its free memory, for the traits of a pass. The rest is for the threads' genotypes."""
_PASS_GROUPS = 8
"""The most in a pass. Each thread holds a piece of genotypes for each, of about 16 MB."""
_MASKED_CALLS, _MASKED_DOSAGES = 0.9, 0.6
"""Above this share of the files' samples, masking the others out of the products costs less than copying the rest."""


@dataclass(frozen=True)
class TestResult(AssociationTables):
    tables: dict[str, Path]
    """Each trait's association table. An array task has none until `merge`."""
    failed: dict[str, str]
    """Why each of the other traits has no results."""


class _PlannedPart(NamedTuple):
    """A `PassPart` whose traits are not in memory yet."""

    view: GroupView
    is_read: np.ndarray
    names: list[str]
    batch_size: int
    n_bytes: int


@command
def test(session: Session, source: Genotypes, given: TestedModel, filters: Filters, testing: Testing) -> TestResult:
    """Step 2: tests every variant of `geno` against a stored `model`, or with `no_model` on `pheno`."""
    dataset = Dataset(session, GenotypeFiles.of(source), filters, testing.weights)
    model = ModelReader(given.model) if given.model else None
    dataset.choose_traits(given, model)
    inputs = [model.path] if model else given.paths
    recipe = session.recipe(inputs, given)
    identity = model.identity if model else recipe
    named = list(model.families if model else dataset.families)
    return TestStep(dataset, filters, testing, identity, dataset.families, named).run()


class TestStep:
    """Lists the variants and claims the tables when it is made, so that `run` does not fit in vain."""

    def __init__(
        self,
        dataset: Dataset,
        filters: Filters,
        options: Testing,
        model_identity: str | Recipe,
        families: Mapping[str, Family],
        all_traits: Sequence[str],
    ) -> None:
        """`families` has the traits that may be tested. Their files' names differ from those of `all_traits`."""
        self._dataset = dataset
        self._session = session = dataset.session
        if isinstance(model_identity, str):
            session.record["model_identity"] = model_identity
        self._options = options
        self._layouts = Layouts(options, all_traits)
        if options.weights and (others := [trait for trait, family in families.items() if family is not GAUSSIAN]):
            raise GwasError(f"--weights is for quantitative traits; use --traits to leave out {few(others)}")
        inputs = [*dataset.paths, options.weights] if options.weights else dataset.paths
        outputs = {name: trait for trait in families for name in self._layouts.files(trait)}
        self._step = session.claim(outputs, inputs, model_identity, filters, options, *dataset.files.settings)
        with session.progress.stage("Listing variants"):
            self._chunks, self._counts = dataset.chunks(options, self._layouts.listing)

    def run(self) -> TestResult:
        """Once the dataset has its traits."""
        session = self._session
        dataset = self._dataset
        n_samples = np.any([group.has_sample for group in dataset.groups], axis=0).sum()
        session.count(
            *self._counts,
            samples_left("samples tested", n_samples, "without any usable trait, or not in the tested genotypes"),
            variants_left("variants tested", sum(chunk.n_variants for chunk in self._chunks)),
        )
        log = session.checkpoints(fingerprint(self._step, list(dataset.families)))
        records = AssociationRecords(log, self._layouts, self._chunks)
        with session.progress.stage("Testing variants"):
            for planned in self._passes():
                self._run_pass(planned, records)
        if session.task.count > 1:
            return TestResult({}, session.failed)
        log.sync()
        with session.progress.stage("Writing tables"):
            with session.output.staging(self._step, records.trait_of) as folder:
                map_on_host(partial(records.write, folder), session.ranks.share(len(records.places)))
            if session.ranks.rank == 0:
                for counts in records.counts():
                    session.count(*counts)
        paths = {trait: session.output.path / self._layouts.files(trait)[0] for trait in dataset.families}
        return TestResult(paths, session.failed)

    def _passes(self) -> Iterator[list[_PlannedPart]]:
        """Each reading of the genotypes: as many consecutive parts as fit together. They are the same on all ranks."""
        session = self._session
        # A GPU holds two chromosomes' columns at a time.
        free = int(_SHARE_OF_GPU * session.usable_memory()) // 2
        on_gpus = session.ranks.allgather(free if session.backend.card else None)
        most_bytes = min(BATCH_BYTES if own is None else own for own in on_gpus)
        parts: list[_PlannedPart] = []
        for part in self._parts(bytes_on_gpu=0 if None in on_gpus else most_bytes):
            if parts and not _fit_together([*parts, part], most_bytes):
                yield parts
                parts = []
            parts.append(part)
        if parts:
            yield parts

    def _parts(self, bytes_on_gpu: int) -> Iterator[_PlannedPart]:
        """On a CPU each has one batch, and on a GPU all that fit."""
        dataset = self._dataset
        for group in dataset.groups:
            is_read = self._samples_to_read(group)
            view = GroupView(dataset, group, is_read, self._session.backend)
            # The size of a batch is part of the checkpoints' format, and does not count `--condition`.
            unconditioned = _bytes_a_trait(view, view.n_covariates - len(dataset.conditioned), group.size)
            batch_size = int(np.clip(BATCH_BYTES // unconditioned, 1, BATCH_TRAITS))
            bytes_a_trait = _bytes_a_trait(view, view.n_covariates, group.size)
            n_batches = max(1, min(BATCH_TRAITS, bytes_on_gpu // bytes_a_trait) // batch_size)
            size = n_batches * batch_size
            for family in FAMILIES:
                names = [trait for trait in group.traits if dataset.families[trait] is family]
                for start in range(0, len(names), size):
                    own = names[start : start + size]
                    yield _PlannedPart(view, is_read, own, batch_size, len(own) * bytes_a_trait)

    def _samples_to_read(self, group: TraitGroup) -> np.ndarray:
        least_share = _MASKED_DOSAGES if self._dataset.files.has_dosages else _MASKED_CALLS
        if self._dataset.weights is None and group.has_sample.mean() > least_share:
            return np.ones(len(group.rows), bool)
        return group.has_sample

    def _run_pass(self, planned: Sequence[_PlannedPart], records: AssociationRecords) -> None:
        session = self._session
        batches: dict[PassPart, dict[int, slice]] = {}  # each part's traits, by the number of their batch
        for view, is_read, names, batch_size, _ in planned:
            part = PassPart(self._dataset, view, is_read, names, self._options)
            runs = (slice(start, start + batch_size) for start in range(0, len(names), batch_size))
            batches[part] = {records.add_batch(part.tables[traits]): traits for traits in runs}

        def lacking(chunk: int) -> list[PassPart]:
            return [part for part, own in batches.items() if not all(records.has(batch, chunk) for batch in own)]

        def test_and_keep(chunk: int, test_chunk: Callable[[], dict[PassPart, Tested]]) -> None:
            for part, tested in test_chunk().items():
                for batch, own in batches[part].items():
                    records.put(batch, chunk, tested, own)

        sizes = np.array([chunk.n_variants for chunk in self._chunks])
        mine = session.own_work(sizes, lambda chunk: not lacking(chunk))
        one_pass = AssociationPass(self._dataset, list(batches), self._options, self._layouts)
        tests = zip(mine, one_pass.jobs([(self._chunks[chunk], lacking(chunk)) for chunk in mine]), strict=True)
        jobs = (partial(test_and_keep, chunk, test_chunk) for chunk, test_chunk in tests)
        for n_done, _ in enumerate(in_threads(jobs, len(mine)), 1):
            session.progress.update(n_done, len(mine))


def _fit_together(parts: Sequence[_PlannedPart], most_bytes: int) -> bool:
    return (
        sum(part.n_bytes for part in parts) <= most_bytes
        and sum(len(part.names) for part in parts) <= BATCH_TRAITS  # each thread holds a chunk's rows for each
        and len({part.view for part in parts}) <= _PASS_GROUPS
    )


def _bytes_a_trait(view: GroupView, n_covariates: int, n_samples: int) -> int:
    """At most: for a trait with samples or weights of its own, whose covariates are then its own too."""
    return (20 * n_covariates + 4 * (view.n_segments + 1) + 50) * n_samples
