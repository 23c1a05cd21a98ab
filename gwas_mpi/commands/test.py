"""`test`: streams variants past a model, and writes one table a trait."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.backend.layout import LEVEL
from gwas_mpi.commands.association_pass import DROPPED, AssociationPass, PassInputs, Tested
from gwas_mpi.commands.frames import TraitTables
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results import writing
from gwas_mpi.io.results.associations import LAYOUTS, TableMetadata
from gwas_mpi.io.results.model_file import ModelReader, StoredGroup, require_traits
from gwas_mpi.io.tables import chromosomes
from gwas_mpi.io.tables.variants import Located
from gwas_mpi.options.common import Filters
from gwas_mpi.options.gwas import Testing
from gwas_mpi.parallel.threads import in_threads, map_on_host
from gwas_mpi.runtime.checkpoint_log import CheckpointLog
from gwas_mpi.runtime.output import fingerprint
from gwas_mpi.runtime.session import Session
from gwas_mpi.study.chunks import list_chunks
from gwas_mpi.study.filters import VariantFilter, filter_samples
from gwas_mpi.study.plain import PlainModel
from gwas_mpi.study.tables import read_sample_weights

log = logging.getLogger(__name__)
_BATCH_BYTES, _BATCH_TRAITS = 2**31, 128
"""The most of a *batch* of traits, which share a record in the checkpoints. Tasks on any machine must agree on them."""
_SHARE_OF_GPU = 0.5
"""Of its free memory, for the traits of a scan. The rest is for the threads' genotypes."""
MAX_CONDITIONED = 500


@dataclass(frozen=True)
class TestResult(TraitTables):
    tables: dict[str, Path]
    """Each trait's association table. An array task has none until `merge`."""
    failed: dict[str, str]
    """Why each of the other traits has no results."""


class TestStep:
    """Reads and checks what it can without the model when it is made, so that `run` does not fit in vain."""

    def __init__(
        self,
        session: Session,
        files: GenotypeFiles,
        filters: Filters,
        options: Testing,
        model_identity: str,
        is_binary: dict[str, bool],
        traits: Sequence[str] = (),
    ) -> None:
        """`is_binary` lists the model's traits, of which `traits`, or else all, are tested."""
        self._session, self._files, self._options = session, files, options
        self._layout = LAYOUTS[options.format](options.coding, options.genome_build)
        require_traits(traits, is_binary)
        names = writing.file_names(list(is_binary), self._layout.suffix)
        self._names = {trait: names[trait] for trait in traits or is_binary}
        if options.weights and (binary := [trait for trait in self._names if is_binary[trait]]):
            raise GwasError(f"--weights is for quantitative traits; use --traits to leave out {few(binary)}")
        if len(options.condition) > MAX_CONDITIONED:
            raise GwasError(f"--condition names {len(options.condition):,} variants; the limit is {MAX_CONDITIONED}")
        self._weights = read_sample_weights(options.weights, files.samples) if options.weights else None
        self._samples, self._counts = filter_samples(files.samples, filters)
        inputs = [*files.paths, *filters.paths, *filter(None, [options.weights])]
        session.note_inputs(inputs)
        self._step = fingerprint(inputs, model_identity, filters, options, *files.settings)
        session.output.claim(list(self._names.values()), self._step)
        with session.progress.stage("Listing variants"):
            choose = VariantFilter(filters, options)
            self._list_variants(choose)
            if chromosomes.has_more_autosomes({chromosomes.plain(name) for name in choose.spans}):
                self._layout.check(choose.spans)
                choose.restart(choose.spans)  # 23 is not X after all
                self._list_variants(choose)
        spellings = list(choose.spans)
        self._x_names = frozenset(
            s for s, name in zip(spellings, chromosomes.canonical(spellings), strict=True) if name == "X"
        )

    def _list_variants(self, choose: VariantFilter) -> None:
        ranks, wanted = self._session.ranks, pa.array(self._options.condition, pa.large_string())
        tally, conditioned = Counter[str](), []

        def chosen(run: Located) -> np.ndarray:
            if len(wanted):
                conditioned.append(run.take(np.flatnonzero(pc.is_in(run.rsid, wanted))))
            tally["listed"] += len(run)
            kept = choose(run)
            tally["unfit"] += int((kept & ~(held := self._layout.can_hold(run))).sum())
            return kept & held

        self._chunks = list_chunks(self._files, chosen, self._layout.label, self._session.scratch(), ranks)
        self._counts |= {"variants to test from": sum(ranks.allgather(tally["listed"])), **choose.counts(ranks)}
        if sum(ranks.allgather(tally["unfit"])):
            self._counts["variants whose place and alleles suit --format"] = sum(u.n_variants for u in self._chunks)
        if not self._chunks:
            raise GwasError("--format ssf leaves no variants: it needs A, C, G and T, on human chromosomes")
        found = [run for own in ranks.allgather([run for run in conditioned if len(run)]) for run in own]
        self._conditioned = self._read_conditioned(found)

    def _read_conditioned(self, found: Sequence[Located]) -> np.ndarray:
        """Their dosages, with missing ones at the mean."""
        files = self._files
        rows = (
            zip(run.rsid.to_pylist(), run.chromosome.to_pylist(), run.position.to_pylist(), strict=True)
            for run in found
        )
        sites = Counter(name for name, *_ in {row for run in rows for row in run})
        if absent := [name for name in self._options.condition if name not in sites]:
            raise GwasError(f"--condition: {files.paths[0]} has no variant with the ID {few(absent)}")
        if repeated := [name for name, count in sites.items() if count > 1]:
            raise GwasError(f"--condition: variants at several positions have the ID {few(repeated)}")
        if not found:
            return np.zeros((0, len(files.samples)))
        everyone = SampleSubset(np.ones(len(files.samples), bool))
        levels = files.read_dosages(Located.join(found).places, everyone).levels[:, : len(files.samples)]
        called = (levels >= 0) & self._samples
        mean = (levels * called).sum(axis=1, keepdims=True) / np.maximum(called.sum(axis=1, keepdims=True), 1)
        return np.where(levels >= 0, levels, mean) / LEVEL

    def run(self, model: ModelReader | PlainModel) -> TestResult:
        session, files, chunks = self._session, self._files, self._chunks
        names = {trait: name for trait, name in self._names.items() if trait in model.is_binary}
        place = model.samples.find_in(files.samples)
        if n_absent := int((place < 0).sum()):
            log.warning("%d of the model's samples are not in %s, and are left out", n_absent, files.samples.source)
        if self._weights is not None:
            place[self._weights[place] == 0] = -1
            if n_unweighted := int((place < 0).sum()) - n_absent:
                log.warning("%d samples have no positive weight, and are left out", n_unweighted)
        place[~self._samples[place]] = -1
        tested = {
            "samples tested": int((place >= 0).sum()),
            "variants tested": sum(chunk.n_variants for chunk in chunks),
        }
        session.count(self._counts | tested)
        ledger, batches = session.checkpoints(fingerprint([], self._step, list(names))), list[list[TableMetadata]]()
        with session.progress.stage("Testing variants"):
            for scan, sizes in self._scans(model, names, place):
                edges = np.cumsum([0, *sizes]).tolist()
                own = {len(batches) + i: slice(*run) for i, run in enumerate(pairwise(edges))}
                self._run_scan(scan, own, ledger)
                batches += [[scan.about(trait) for trait in scan.traits[run]] for run in own.values()]
        if ledger.task.count > 1:
            return TestResult({}, model.failed)
        ledger.sync()
        with session.progress.stage("Writing tables"):
            self._publish(batches, ledger)
        return TestResult({trait: session.output.path / name for trait, name in names.items()}, model.failed)

    def _scans(
        self, model: ModelReader | PlainModel, names: dict[str, str], place: np.ndarray
    ) -> Iterator[tuple[AssociationPass, list[int]]]:
        """Each reading of the genotypes, with the sizes of its batches: one on a CPU, and on a GPU all that fit."""
        about = (self._session, self._files, self._options, self._layout, self._weights, self._conditioned)
        setting = PassInputs(*about, self._x_names, model)
        for group in map(model.group, range(model.n_groups)):
            size = int(np.clip(_BATCH_BYTES // _bytes_a_trait(group), 1, _BATCH_TRAITS))
            per_scan = size * max(1, self._traits_on_gpu(group) // size)
            for binary in (False, True):
                wanted = [trait for trait in group.traits if trait in names and model.is_binary[trait] == binary]
                for own in (wanted[start : start + per_scan] for start in range(0, len(wanted), per_scan)):
                    sizes = [len(own[start : start + size]) for start in range(0, len(own), size)]
                    yield AssociationPass(setting, group, own, place[group.samples]), sizes

    def _traits_on_gpu(self, group: StoredGroup) -> int:
        """The same on all ranks, and 0 if one has no GPU. Two chromosomes' columns are held at a time."""
        session = self._session
        free = _SHARE_OF_GPU * session.usable_memory()
        fitting = int(free // (2 * _bytes_a_trait(group, len(self._conditioned)))) if session.backend.card else 0
        return min(_BATCH_TRAITS, *session.ranks.allgather(fitting))

    def _run_scan(self, scan: AssociationPass, batches: dict[int, slice], ledger: CheckpointLog) -> None:
        """`batches` are the scan's traits, by the number of their batch."""
        session, sizes = self._session, np.array([chunk.n_variants for chunk in self._chunks])
        mine = session.own_work(sizes, lambda u: all(f"{number} {u}" in ledger for number in batches))

        def test_and_keep(u: int, test: Callable[[], Tested]) -> None:
            rows, dropped = test()
            for number, own in batches.items():
                ledger.put(f"{number} {u}", [*rows[own], dropped[own].astype("<i8").tobytes()])

        tests = zip(mine, scan.jobs([self._chunks[u] for u in mine]), strict=True)
        for done, _ in enumerate(in_threads((partial(test_and_keep, *job) for job in tests), len(mine))):
            session.progress.update(done + 1, len(mine))

    def _publish(self, batches: Sequence[Sequence[TableMetadata]], ledger: CheckpointLog) -> None:
        session, chunks = self._session, range(len(self._chunks))
        tables = [(number, part, about) for number, traits in enumerate(batches) for part, about in enumerate(traits)]
        trait_of = {self._names[about.trait]: about.trait for *_, about in tables}

        def write(table: int) -> None:
            number, part, about = tables[table]
            runs = (ledger.get(f"{number} {u}", part, len(batches[number]) + 1) for u in chunks)
            self._layout.write(folder / self._names[about.trait], about, runs)

        with session.output.staging(self._step, trait_of) as folder:
            map_on_host(write, session.ranks.share(len(tables)))
        for number, traits in enumerate(batches if session.ranks.rank == 0 else ()):
            counts = sum(
                np.frombuffer(ledger.get(f"{number} {u}", len(traits), len(traits) + 1), "<i8") for u in chunks
            )
            for about, row in zip(traits, np.reshape(counts, (len(traits), -1)).tolist(), strict=True):
                if any(row):
                    session.count(
                        {f"variants {why} {about.trait}": n for why, n in zip(DROPPED, row, strict=True) if n}
                    )


def _bytes_a_trait(group: StoredGroup, n_conditioned: int = 0) -> int:
    """At most: for a trait with samples or weights of its own, whose covariates are then its own too."""
    per_sample = 20 * (group.n_test_covariates + n_conditioned) + 4 * len(group.loco_components) + 50
    return per_sample * len(group.samples)
