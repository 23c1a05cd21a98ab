"""`test`: streams variants past a stored model, and writes one table a trait."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gwas_mpi.assoc import logistic
from gwas_mpi.assoc.base import Associations, AssociationTest, NullModel
from gwas_mpi.assoc.linear import LinearTest
from gwas_mpi.assoc.weighted import WeightedTest
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io import results
from gwas_mpi.io.filters import filter_samples, tested_variants
from gwas_mpi.io.genotypes import GenotypeFiles
from gwas_mpi.io.model_file import ModelReader, StoredGroup, StoredTrait
from gwas_mpi.io.output import SharedFiles, fingerprint
from gwas_mpi.io.study import read_sample_weights
from gwas_mpi.io.subset import SampleSubset
from gwas_mpi.options.common import Filters
from gwas_mpi.options.gwas import Testing
from gwas_mpi.session import Session
from gwas_mpi.traits import Trait

log = logging.getLogger(__name__)
SUFFIX = ".assoc.tsv.gz"
COLUMNS = ("beta", "standard_error", "effect_allele_frequency", "p_value", "neg_log_10_p_value", "rsid", "n")
_LEAST_P = 1e-300
"""Smaller p-values are written as this, since other tools read them as 0. neg_log_10_p_value stays exact."""
_BATCH_BYTES = 2**31
"""For the predictions and covariates of the traits that one pass over the genotypes tests."""
_BATCH_TRAITS = 128


@dataclass(frozen=True)
class TestResult:
    tables: dict[str, Path]
    """Each trait's association table."""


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
        if absent := [name for name in traits if name not in is_binary]:
            raise GwasError(f"--traits: the model has no trait {few(absent)}; it has {few(list(is_binary), 20)}")
        names = results.file_names(list(is_binary), SUFFIX)
        self._names = {trait: names[trait] for trait in traits or is_binary}
        if options.weights and (binary := [trait for trait in self._names if is_binary[trait]]):
            raise GwasError(f"--weights is for quantitative traits; use --traits to leave out {few(binary)}")
        self._weights = read_sample_weights(options.weights, files.samples) if options.weights else None
        self._samples, sample_counts = filter_samples(files.samples, filters)
        variants, variant_counts = tested_variants(files.variants, filters, options)
        self._index, self._counts = np.flatnonzero(variants), sample_counts | variant_counts
        inputs = [*files.paths, *filters.paths, *filter(None, [options.weights])]
        session.note_inputs(inputs)
        self._step = fingerprint(inputs, model_identity, filters, options)
        session.output.claim(list(self._names.values()), self._step)

    def run(self, model: ModelReader) -> TestResult:
        session, files = self._session, self._files
        names = {trait: name for trait, name in self._names.items() if trait in model.is_binary}
        place = model.samples.find_in(files.samples)
        if n_absent := int((place < 0).sum()):
            log.warning("%d of the model's samples are not in %s, and are left out", n_absent, files.samples.source)
        if self._weights is not None:
            place[self._weights[place] == 0] = -1
            if n_unweighted := int((place < 0).sum()) - n_absent:
                log.warning("%d samples have no positive weight, and are left out", n_unweighted)
        place[~self._samples[place]] = -1
        session.count(self._counts | {"samples tested": int((place >= 0).sum()), "variants tested": len(self._index)})
        with session.output.staging(self._step) as folder, session.progress.stage("Testing variants"):
            shared = SharedFiles(folder, session.ranks)
            for trait, name in names.items():
                shared.begin(name, results.header(COLUMNS + logistic.COLUMNS * model.is_binary[trait]))
            for group in map(model.group, range(model.n_groups)):
                per_sample = 20 * len(group.test_covariates(0)) + 4 * len(group.loco_components) + 50
                size = int(np.clip(_BATCH_BYTES // (per_sample * len(group.samples)), 1, _BATCH_TRAITS))
                for binary in (False, True):
                    wanted = [trait for trait in group.traits if trait in names and model.is_binary[trait] == binary]
                    for start in range(0, len(wanted), size):
                        stored = [model.trait(trait) for trait in wanted[start : start + size]]
                        self._scan(group, stored, place[group.samples], shared)
            shared.finish(list(names.values()))
        return TestResult({trait: session.output.path / name for trait, name in names.items()})

    def _scan(self, group: StoredGroup, stored: Sequence[StoredTrait], place: np.ndarray, shared: SharedFiles) -> None:
        """One pass over this rank's variants. `place` is where each of the group's samples is in the files, or -1."""
        session, files = self._session, self._files
        order = np.argsort(place)[(place < 0).sum() :]
        traits = [entry.trait.take(order) for entry in stored]
        for trait in traits:
            values = trait.values[trait.observed]
            if len(values) < len(group.test_covariates(0)) + 3 or np.ptp(values) == 0:
                raise GwasError(f"{trait.name}: the {len(values)} samples left to test are too few, or all alike")
        subset = SampleSubset(np.isin(np.arange(len(files.samples)), place))
        chromosomes, chromosome = files.variants.chromosomes
        segment = np.array([group.segment_of.get(name, -1) for name in chromosomes])[chromosome]
        current, n_rare = None, np.zeros(len(traits), int)
        for done, index in files.batches(self._index, subset, session.ranks):
            pieces = []
            for s in dict.fromkeys(segment[index].tolist()):
                if s != current:
                    if current is None or group.loco_components.size:
                        test = self._make_test(group, traits, s, order, place)
                    test.set_nulls(
                        [NullModel(e.predictions[s, order], e.variance_ratio[s], e.response[s]) for e in stored]
                    )
                    current = s
                own = index[segment[index] == s]
                pieces.append((own, test.run(files.read(own, subset))))
            in_file_order = np.argsort(np.concatenate([own for own, _ in pieces]), kind="stable")
            writer = results.RowWriter(files.variants.take(index))
            for t, trait in enumerate(traits):
                parts = zip(*(_columns(found[t]) for _, found in pieces), strict=True)
                columns = [np.concatenate(part)[in_file_order] for part in parts]
                split = COLUMNS.index("rsid")
                rare = self._too_rare(columns[COLUMNS.index("effect_allele_frequency")], n=columns[split])
                n_rare[t] += rare.sum()
                shared.append(self._names[trait.name], writer.rows(columns[:split], columns[split:], skipped=rare))
            session.progress.update(done, 1)
        if self._options.min_mac or self._options.min_maf:
            counts = zip(traits, session.ranks.sum(n_rare).tolist(), strict=True)
            session.count({f"variants too rare for {trait.name}": count for trait, count in counts})

    def _too_rare(self, frequency: np.ndarray, n: np.ndarray) -> np.ndarray:
        count = np.rint(2 * n * np.nan_to_num(np.minimum(frequency, 1 - frequency)))
        return (count < self._options.min_mac) | (count / np.maximum(2 * n, 1) < self._options.min_maf)

    def _make_test(
        self, group: StoredGroup, traits: Sequence[Trait], segment: int, order: np.ndarray, place: np.ndarray
    ) -> AssociationTest:
        about = (self._session.backend, traits, group.test_covariates(segment)[:, order])
        if traits[0].binary:
            return logistic.LogisticTest(*about, self._options.correction)
        if self._weights is not None:
            return WeightedTest(*about, self._weights[place[order]], group.kinship.take(order))
        return LinearTest(*about)


def _columns(found: Associations) -> list[np.ndarray]:
    neg_log10_p = found.neg_log10_p
    p_value = np.maximum(10.0**-neg_log10_p, _LEAST_P)
    return [found.beta, found.standard_error, found.frequency, p_value, neg_log10_p, found.n, *found.more.values()]
