"""What a report takes from beyond the tables: the traits themselves, which may be gone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from gwas_mpi.errors import GwasError, StoppedError
from gwas_mpi.io.results import model_file
from gwas_mpi.io.results.findings import Findings, given_paths, model_folder
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.options.common import Tables
from gwas_mpi.reporting.statistics import adjusted, effective_gain
from gwas_mpi.study.groups import TraitGroup, align_model
from gwas_mpi.study.tables import read_study


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    """Turns an input that is gone or damaged into a sentence."""
    try:
        yield
    except StoppedError:
        raise
    except (GwasError, OSError) as error:
        problems.append(str(error))


@dataclass(frozen=True)
class Phenotype:
    """What a trait's own values say."""

    n: int
    n_cases: int | None
    values: np.ndarray
    """Adjusted for the covariates, over the genotyped samples; NaN where missing."""
    gain: float | None = None


class Phenotypes:
    """From the model of the latest analysis, or from its tables if it had none."""

    def __init__(self, findings: Findings, folders: list[Path], samples: Samples | None) -> None:
        record = findings.latest("run", "test") or findings.latest("fit", "finemap")
        self._model = None
        self._study = None
        self._groups: dict[str, TraitGroup] = {}
        self._n_samples = len(samples or ())
        self.analysed = np.arange(self._n_samples)
        self._last: tuple[int, model_file.StoredGroup] | None = None
        options = record["options"] if record else {}
        self._weighted = bool(options.get("weights"))
        recorded = model_folder(record) if record else None
        if recorded:
            folders = [recorded, *folders]
        paths = [folder / model_file.NAME for folder in folders if (folder / model_file.NAME).is_file()]
        if paths and not options.get("no_model"):
            self._model = model_file.ModelReader(paths[0])
            groups = align_model(self._model, samples)
            self._groups = {name: group for group in groups for name in group.traits}
            if samples:
                self.analysed = np.flatnonzero(np.any([group.has_sample for group in groups], axis=0))
        elif record and samples and options.get("pheno"):
            given = {item.name: options[item.name] for item in fields(Tables) if item.name in options}
            given |= {name: given_paths(record, name) for name in ("pheno", "covar")}
            self._study = read_study(samples, Tables(**given))

    def _group(self, index: int) -> model_file.StoredGroup:
        assert self._model
        if not self._last or self._last[0] != index:
            self._last = index, self._model.group(index)
        return self._last[1]

    def measure(self, name: str) -> Phenotype | None:
        gain = None
        analysed = self._study.traits if self._study else []
        trait = next((trait for trait in analysed if trait.name == name and trait.observed.any()), None)
        if self._model and name in self._groups:
            group = self._groups[name]
            stored = self._group(group.number)
            [trait] = self._model.traits([name])
            covariates = stored.covariates
            rows = group.rows
            if not self._weighted:
                segments = range(len(stored.loco_components) - 1)
                gain = effective_gain(trait, covariates, [self._model.offsets([name], s)[0] for s in segments])
        elif self._study and trait:
            covariates = self._study.covariates
            rows = np.arange(self._n_samples)
        else:
            return None
        own = adjusted(trait, covariates)
        values = np.full(self._n_samples, np.nan)
        values[rows >= 0] = own[rows[rows >= 0]]
        return Phenotype(int(trait.observed.sum()), trait.n_cases, values, gain)
