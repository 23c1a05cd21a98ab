"""`test --no-model`: traits and covariates in the shape of a stored model that predicts nothing."""

from collections.abc import Sequence

import numpy as np

from gwas_mpi.assoc.base import LocoOffset
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.traits import Trait
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.results.model_file import StoredGroup
from gwas_mpi.options.common import Filters, Tables
from gwas_mpi.runtime.output import fingerprint
from gwas_mpi.runtime.session import Session
from gwas_mpi.study.loading import read_usable_study


class PlainModel:
    """Has what step 2 uses of a `ModelReader`."""

    n_groups = 1

    def __init__(self, session: Session, files: GenotypeFiles, tables: Tables, filters: Filters) -> None:
        study, self.failed = read_usable_study(session, files, tables, filters)
        inputs = [*filter(None, (tables.pheno, tables.covar))]
        session.note_inputs(inputs)
        self._analysed = np.flatnonzero(np.any([trait.observed for trait in study.traits], axis=0))
        self._traits, self._covariates = {trait.name: trait for trait in study.traits}, study.covariates
        self.identity, self.samples = fingerprint(inputs, tables), files.samples.take(self._analysed)
        self.is_binary = {trait.name: trait.binary for trait in study.traits}

    def group(self, index: int) -> StoredGroup:
        n = len(self._analysed)
        covariates = self._covariates[:, self._analysed]
        return StoredGroup(np.arange(n), covariates, np.zeros((1, 0, n)), Kinship.unrelated(n), {}, list(self._traits))

    def traits(self, names: Sequence[str]) -> list[Trait]:
        return [self._traits[name].take(self._analysed) for name in names]

    def nulls(self, names: Sequence[str], segment: int) -> list[LocoOffset]:
        return [LocoOffset(np.zeros(len(self._analysed), np.float32), 1.0, 1.0)] * len(names)
