"""Step 1 for a group of traits, from genotypes to calibrated LOCO predictions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from gwas_mpi.checkpoints import Arrays, Checkpoints, with_prefix, without_prefix
from gwas_mpi.core.designs import Designs, designs_for
from gwas_mpi.core.families import FAMILIES, GAUSSIAN
from gwas_mpi.core.null_model import Absorption
from gwas_mpi.core.records import Cause, Failure
from gwas_mpi.core.traits import Trait
from gwas_mpi.mixed import loco
from gwas_mpi.mixed.calibration import dense_factor, kinship_ratios
from gwas_mpi.mixed.ess import ess_ratios
from gwas_mpi.mixed.exact import direct
from gwas_mpi.mixed.exact.iterative import ImplicitRelationships
from gwas_mpi.mixed.exact.model import ExactModel
from gwas_mpi.mixed.gls import RelativeWeighting
from gwas_mpi.mixed.heritability import Heritability, estimate_heritability
from gwas_mpi.mixed.models import Models, Optimiser, Prior
from gwas_mpi.mixed.outcomes import Outcomes
from gwas_mpi.mixed.population import PopulationStructure
from gwas_mpi.mixed.search import ChosenPrior, search_priors
from gwas_mpi.parallel.threads import Submit, map_on_host
from gwas_mpi.progress import Progress
from gwas_mpi.structure.families import find_lines

_WHOLE_TOLERANCE = 0.02
"""The LOCO fits go on from the whole-genome one, and have their own."""
_LEAST_BINARY_RATIO = 0.1
"""A lower variance ratio says that relatives all but fix each other's status, as clones do. It is then mostly error."""


@dataclass(frozen=True)
class TraitFit:
    """Rows of the last three arrays leave out each segment in turn; their last row leaves out none."""

    trait: Trait
    heritability: Heritability
    prior: Prior | None
    """None if no prior predicted held-out samples; the trait then has no predictor."""
    held_out_r2: float
    converged: bool
    effects: np.ndarray  # global [n_variants]: whole-genome posterior means per ALT allele, in trait units or log odds
    predictions: np.ndarray  # float32 [n_segments + 1, n_samples], in the same units, up to the covariates
    variance_ratio: np.ndarray  # [n_segments + 1]: Var(x'r) under the null, over what independent samples would give
    attenuation: np.ndarray  # [n_segments + 1]: see `LocoFit`
    absorptions: Sequence[Absorption] = ()
    """One for each row, under the exact model."""

    @property
    def failure(self) -> Failure | None:
        """Why the trait cannot be tested against this fit."""
        if not self.converged:
            return Failure(Cause.NOT_CONVERGED, "its fit did not converge")
        least = _LEAST_BINARY_RATIO if self.trait.family.is_logistic else 0
        ratio = self.variance_ratio / self.attenuation
        if not (np.isfinite(ratio) & (ratio > least)).all():
            return Failure(Cause.BEYOND_LIMITS, "its samples are so closely related that no test can be calibrated")
        return None

    def as_arrays(self) -> Arrays:
        """The keys are a format."""
        arrays = {
            "held_out_r2": self.held_out_r2,
            "converged": self.converged,
            "effects": self.effects,
            "predictions": self.predictions,
            "variance_ratio": self.variance_ratio,
            "response": self.attenuation,
        }
        for row, absorption in enumerate(self.absorptions):
            arrays |= with_prefix(f"absorption {row}", vars(absorption))
        prior = vars(self.prior) if self.prior else {}
        return arrays | with_prefix("prior", prior) | with_prefix("h2", vars(self.heritability))

    @staticmethod
    def from_arrays(saved: Arrays, trait: Trait) -> "TraitFit":
        plain = {name: array if array.ndim and name != "h2 bins" else array.tolist() for name, array in saved.items()}
        prior = without_prefix("prior", plain)
        absorptions = [without_prefix(f"absorption {row}", saved) for row in range(len(plain["predictions"]))]
        return TraitFit(
            trait=trait,
            heritability=Heritability(**without_prefix("h2", plain)),
            prior=Prior(**prior) if prior else None,
            held_out_r2=plain["held_out_r2"],
            converged=plain["converged"],
            effects=plain["effects"],
            predictions=plain["predictions"],
            variance_ratio=plain["variance_ratio"],
            attenuation=plain["response"],
            absorptions=[Absorption(**arrays) for arrays in absorptions if arrays],
        )


@dataclass(frozen=True)
class GroupFitter:
    """Collective."""

    optimiser: Optimiser
    structure: PopulationStructure
    unrelated: np.ndarray | None
    """The reference samples of effective-sample-size matching, or None to calibrate by kinship."""
    seed: int
    progress: Progress
    checkpoints: Checkpoints
    submit: Submit
    """Takes the writing of checkpoints, and does it in order."""

    def fit(self, traits: Sequence[Trait], size: int) -> Iterator[TraitFit]:
        """Fits up to `size` traits of one kind at a time."""
        for family in FAMILIES:
            members = [trait for trait in traits if trait.family is family]
            if members:
                for batch in np.array_split(np.arange(len(members)), math.ceil(len(members) / size)):
                    yield from self._load_or_fit([members[i] for i in batch])

    def _load_or_fit(self, traits: Sequence[Trait]) -> list[TraitFit]:
        kind = "exact trait" if self.structure.is_exact else "trait"
        saved = [self.checkpoints.load(f"{kind} {trait.name}") for trait in traits]
        if all(saved):
            return [TraitFit.from_arrays(arrays or {}, trait) for arrays, trait in zip(saved, traits, strict=True)]
        self.optimiser.checkpoints = self.checkpoints.within(repr([trait.name for trait in traits]))
        fits = self._fit_batch(traits)
        for fit in fits:
            self.submit(partial(self.checkpoints.save_for_later, f"{kind} {fit.trait.name}", fit.as_arrays()))
        self.submit(self.optimiser.checkpoints.forget_loops)
        return fits

    def _fit_batch(self, traits: Sequence[Trait]) -> list[TraitFit]:
        genotypes = self.optimiser.genotypes
        backend = genotypes.backend
        structure = self.structure
        with self.progress.stage("Learning the priors"):
            outcomes = Outcomes.of(backend, traits, structure.everyone.covariates)
            designs, design = designs_for(genotypes, structure.everyone, outcomes.curvature)
            heritabilities = self._heritabilities(traits, outcomes, designs, design)
            guesses = [heritability.apparent for heritability in heritabilities]
            choices = search_priors(self.optimiser, structure.everyone, outcomes, guesses, self.seed)
        if structure.is_exact:
            whole = self._fit_whole(outcomes, designs, design, dict(enumerate(choices)))
            return self._fit_exactly(traits, whole, heritabilities, choices)
        # Where everyone is related the predictor is also what controls confounding, so it stays.
        predicted = [t for t, choice in enumerate(choices) if choice.held_out_r2 > 0 or structure.is_dense]
        locos = self._fit_locos(outcomes, designs, design, {t: choices[t] for t in predicted}) if predicted else {}

        fits = []
        with self.progress.stage("Calibrating"):
            for t in range(len(traits)):
                locos[t] = locos.get(t) or loco.no_predictor(genotypes, outcomes, t)
                locos[t].predictions[:] *= np.float32(outcomes.scale[t])
            if outcomes.family is GAUSSIAN and self._weighting:
                locos = self._weigh_relatives(self._weighting, traits, locos)
            if self.unrelated is None:
                by_kinship = partial(kinship_ratios, structure, structure.kinship.on(backend))
                ratios = backend.map(
                    lambda t: by_kinship(traits[t].on(backend), locos[t].predictions), range(len(traits))
                )
            for t, (trait, choice) in enumerate(zip(traits, choices, strict=True)):
                fit = locos[t]
                if self.unrelated is None:
                    ratio = ratios[t]
                    if structure.is_dense:
                        ratio *= dense_factor(self.optimiser, structure, trait, choice.prior, self.seed)
                else:
                    chosen = choice if t in predicted else None
                    h2 = heritabilities[t].total
                    ratio = ess_ratios(genotypes, structure, trait, fit.predictions, chosen, h2, self.unrelated)
                result = TraitFit(
                    trait=trait,
                    heritability=heritabilities[t],
                    prior=choice.prior if t in predicted else None,
                    held_out_r2=choice.held_out_r2,
                    converged=fit.converged,
                    effects=genotypes.ranks.concatenate(backend.to_host(fit.effects)) * outcomes.scale[t],
                    predictions=backend.to_host(fit.predictions),
                    variance_ratio=ratio,
                    attenuation=fit.attenuation,
                )
                fits.append(result)
                self.progress.update(t + 1, len(traits))
        return fits

    @cached_property
    def _weighting(self) -> RelativeWeighting | None:
        """A dense cohort's simulated factor is that of the plain residual."""
        if self.structure.is_dense or not RelativeWeighting.may_gain(self.structure.kinship):
            return None
        return RelativeWeighting(self.optimiser.genotypes.backend, self.structure)

    def _weigh_relatives(
        self, weighting: RelativeWeighting, traits: Sequence[Trait], fits: dict[int, loco.LocoFit]
    ) -> dict[int, loco.LocoFit]:
        genotypes = self.optimiser.genotypes
        backend = genotypes.backend
        probes = None if all(fit.probes for fit in fits.values()) else loco.typical_effects(genotypes, self.seed)
        weighted = backend.map(lambda t: weighting(traits[t].on(backend), fits[t], probes), range(len(traits)))
        return dict(enumerate(weighted))

    @cached_property
    def _exact_model(self) -> ExactModel:
        genotypes = self.optimiser.genotypes
        everyone = self.structure.everyone
        with self.progress.stage("Measuring relationships"):
            unit: np.ndarray | None = np.arange(genotypes.n_samples)
            if genotypes.n_samples > direct.MAX_UNITS:
                unit = find_lines(genotypes, everyone, direct.MAX_UNITS, self.seed)
            relationships = (
                ImplicitRelationships(genotypes, self.structure.kinship, self.seed)
                if unit is None
                else direct.UnitRelationships(genotypes, unit, self.seed)
            )
        return ExactModel(genotypes, relationships, genotypes.backend.to_host(everyone.covariates))

    def _fit_exactly(
        self,
        traits: Sequence[Trait],
        whole: Models,
        heritabilities: Sequence[Heritability],
        choices: Sequence[ChosenPrior],
    ) -> list[TraitFit]:
        """The sparse prior's fit `whole` gives the polygenic weights, and proposes the major loci."""
        genotypes = self.optimiser.genotypes
        model = self._exact_model
        effects = genotypes.ranks.concatenate(genotypes.backend.to_host(whole.effects), axis=1)
        with self.progress.stage("Leaving out each chromosome"):
            results = model.fit(traits, effects, self.progress)
        return [
            TraitFit(
                trait=traits[t],
                heritability=heritabilities[t],
                prior=choices[t].prior,
                held_out_r2=choices[t].held_out_r2,
                converged=converged and bool(whole.converged[t]),
                effects=effects[t] * whole.outcomes.scale[t],
                predictions=np.stack([offset.prediction for offset in offsets]),
                variance_ratio=np.array([offset.variance_ratio for offset in offsets]),
                attenuation=np.array([offset.attenuation for offset in offsets]),
                absorptions=[offset.absorption for offset in offsets if offset.absorption],
            )
            for t, (offsets, converged) in enumerate(results)
        ]

    def _fit_whole(
        self, outcomes: Outcomes, designs: Designs, design: np.ndarray, choices: dict[int, ChosenPrior]
    ) -> Models:
        index = np.array(list(choices))
        priors = [choice.prior for choice in choices.values()]
        with self.progress.stage("Fitting the whole genome"):
            whole = Models.cold(self.optimiser, outcomes, index, design[index], priors)
            for model, choice in enumerate(choices.values()):
                whole.start_from(model, choice.models, source=0)
            self.optimiser.fit(whole, designs, _WHOLE_TOLERANCE)
        return whole

    def _fit_locos(
        self, outcomes: Outcomes, designs: Designs, design: np.ndarray, choices: dict[int, ChosenPrior]
    ) -> dict[int, loco.LocoFit]:
        whole = self._fit_whole(outcomes, designs, design, choices)
        with self.progress.stage("Leaving out each chromosome"):
            fits = loco.fit_loco(self.optimiser, designs, whole, self.structure, self.seed)
        return dict(zip(choices, fits, strict=True))

    def _heritabilities(
        self, traits: Sequence[Trait], outcomes: Outcomes, designs: Designs, design: np.ndarray
    ) -> list[Heritability]:
        """A binary trait's is on the observed scale, of 0 and 1."""
        genotypes = self.optimiser.genotypes
        moments = self.structure.moments
        if outcomes.family is not GAUSSIAN or moments.everyone is not self.structure.everyone:
            quantitative = [replace(trait, family=GAUSSIAN) for trait in traits]
            outcomes = Outcomes.of(genotypes.backend, quantitative, moments.everyone.covariates)
            designs, design = designs_for(genotypes, moments.everyone, outcomes.curvature)
        products = genotypes.backend.to_host(genotypes.dot(outcomes.values, n_slices=3))
        products = genotypes.ranks.concatenate(products, axis=1)
        norm = genotypes.ranks.concatenate(designs.norm, axis=1)
        values = genotypes.backend.to_host(outcomes.values)

        def estimate(t: int) -> Heritability:
            chi2 = (products[t] / np.where(norm[design[t]] > 0, norm[design[t]], np.nan)) ** 2
            return estimate_heritability(moments, chi2, values[t], designs.degrees_of_freedom(design[t]))

        return map_on_host(estimate, range(len(traits)))
