"""The traits of `finemap`, from tables or a stored model, and what each is adjusted for."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gwas_mpi.backend.device import Device
from gwas_mpi.core.covariates import orthonormal_basis, with_intercept
from gwas_mpi.core.screening import MIN_DEGREES_OF_FREEDOM, report_unusable, unusable_traits, why_unusable
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError, few
from gwas_mpi.finemapping.baseline import Baseline
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results.model_file import NAME, ModelReader, StoredGroup
from gwas_mpi.io.results.record import read_record
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.options.finemapping import Regions, Sources
from gwas_mpi.study.tables import read_study

log = logging.getLogger(__name__)
_OUTLIER = 8


def find_model(regions: Regions, sources: Sources) -> ModelReader | None:
    """The model named, or else the one in the folder of hits, or the one that `test` took to find them."""
    path = sources.model
    if regions.hits and not path and not sources.no_model:
        candidates = [regions.hits / NAME]
        with contextlib.suppress(KeyError, TypeError):
            record = read_record(regions.hits)
            tested = record if record["command"] == "test" else record["earlier"]["test"]
            candidates.append(Path(tested["options"]["model"]))
        path = next((candidate for candidate in candidates if candidate.exists()), None)
    if not path and not sources.pheno:
        raise GwasError("give the traits: --model, or --pheno with any --covar")
    if not path and not sources.no_model:
        log.info("Without --model, only the covariates guard against relatives and ancestry")
    return ModelReader(path) if path else None


class AdjustedTraits:
    """With both a model and tables, a trait keeps the samples that both have, and takes the covariates of both."""

    def __init__(
        self,
        samples: Samples,
        allowed: np.ndarray,
        options: Sources,
        model: ModelReader | None,
        wanted: Sequence[str] | None,
    ) -> None:
        """Unless `options` name the traits, they are those of the tables or the model that are `wanted`, or all."""
        self._model, self._groups = model, dict[str, tuple[StoredGroup, np.ndarray]]()
        study = read_study(samples, options, allowed) if options.pheno else None
        self._covariates = study.covariates if study else np.zeros((0, len(samples)))
        self.counts = study.counts if study else {}
        traits = {trait.name: trait for trait in study.traits} if study else {}
        names = list(traits) or list(dict.fromkeys(options.traits)) or list(model.is_binary if model else ())
        if wanted is not None:
            if absent := [name for name in options.traits or names if name not in wanted]:
                if options.traits or len(absent) == len(names):
                    raise GwasError(f"--hits has no results for {few(absent)}; it has {few(wanted, 20)}")
                log.info("--hits has no results for %s", few(absent))
            names = [name for name in names if name in wanted]
        if model:
            if absent := [name for name in names if name not in model.is_binary]:
                raise GwasError(
                    f"{model.path} has no trait {few(absent)}; choose with --traits: {few([*model.is_binary], 20)}"
                )
            place = model.samples.find_in(samples)
            if n_absent := int((place < 0).sum()):
                log.warning("%d of the model's samples are not in %s, and are left out", n_absent, samples.source)
            place[~allowed[place]] = -1
            for group in map(model.group, range(model.n_groups)):
                self._groups |= dict.fromkeys(group.traits, (group, place[group.samples]))
            traits = {name: self._stored(model, name, traits.get(name), options) for name in names}
        keep = np.any([traits[name].observed for name in names], axis=0)
        self._samples = np.flatnonzero(keep)
        self._traits = {name: traits[name].take(self._samples) for name in names}
        self.failed = self._screen(study.covariate_names if study else [])
        self.names = [name for name in names if name not in self.failed]
        report_unusable(self.failed, len(names), model.path if model else options.pheno)
        for trait in (self._traits[name] for name in self.names if not self._traits[name].binary):
            if (far := np.abs(trait.less(np.zeros(1))).max() / np.nanstd(trait.values)) > _OUTLIER:
                advice = "which can give false sets among rare genotypes; consider --inverse-normal"
                log.warning("%s has a value %.0f standard deviations from its mean, %s", trait.name, far, advice)
        self.subset = SampleSubset(keep)

    def _spread(self, name: str, rows: np.ndarray, fill: float = 0.0) -> np.ndarray:
        """Rows over the samples of a trait's group, as rows over all genotyped samples."""
        place = self._groups[name][1]
        out = np.full((*rows.shape[:-1], self._covariates.shape[1]), fill)
        out[..., place[place >= 0]] = rows[..., place >= 0]
        return out

    def _stored(self, model: ModelReader, name: str, given: Trait | None, options: Sources) -> Trait:
        [stored] = model.traits([name])
        trait = replace(stored, values=self._spread(name, stored.values, np.nan))
        if given is None:
            return trait
        both = given.observed & trait.observed
        ours, theirs = given.values[both], trait.values[both]
        # Normal scores depend on which samples were ranked, so only their order can be compared.
        same = (np.diff(theirs[np.argsort(ours)]) >= 0).all() if options.inverse_normal else np.allclose(ours, theirs)
        if given.binary != trait.binary or not same:
            raise GwasError(
                f"{name} in {options.pheno} is not the trait that {model.path} was fitted to; "
                "leave out --pheno to take the model's, or do without the model"
            )
        return replace(trait, values=np.where(both, trait.values, np.nan))

    def _screen(self, covariate_names: list[str]) -> dict[str, str]:
        if not self._model:
            covariates = self._covariates[:, self._samples]
            return unusable_traits(Device(), list(self._traits.values()), covariates, covariate_names)
        failed = {}
        for name, trait in self._traits.items():
            covariates = with_intercept(self._all_covariates(name, -1))
            if (n := int(trait.observed.sum())) <= MIN_DEGREES_OF_FREEDOM:
                failed[name] = f"only {n} of its samples are left"
            elif reason := why_unusable(trait, orthonormal_basis(covariates, trait.observed)):
                failed[name] = reason
        return failed

    def _all_covariates(self, name: str, segment: int) -> np.ndarray:
        stored = self._spread(name, self._groups[name][0].test_covariates(segment))
        return np.vstack([stored, self._covariates])[:, self._samples]

    def baseline(self, name: str, chromosome: str) -> Baseline:
        """Over the samples of `subset`."""
        if not self._model:
            return Baseline.of(self._traits[name], self._covariates[:, self._samples])
        stored, segment = self._model.trait(name), self._groups[name][0].segment(chromosome)
        prediction = self._spread(name, stored.predictions[segment])[self._samples]
        calibration = (float(stored.variance_ratio[segment]), float(stored.response[segment]))
        return Baseline.of(self._traits[name], self._all_covariates(name, segment), prediction, *calibration)
