"""What a group's traits share: ancestry, relatives, LD, and how related everyone is to everyone else."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.device import Device
from gwas_mpi.backend.layout import Array
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.checkpoints import Arrays, Checkpoints
from gwas_mpi.core.covariates import further_basis, orthonormal_basis, with_intercept
from gwas_mpi.core.designs import Designs, make_designs
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.records import Failure
from gwas_mpi.core.screening import unusable_traits
from gwas_mpi.core.traits import Trait
from gwas_mpi.mixed.heritability import Moments, genotype_moments
from gwas_mpi.mixed.selection import NoModelError
from gwas_mpi.progress import Progress
from gwas_mpi.structure.components import (
    dense_components,
    distinct_components,
    effects_freed_of_ld,
    loco_components,
    plain_effects,
)
from gwas_mpi.structure.ld import block_correlations
from gwas_mpi.structure.relatives import find_relatives

DENSE = 0.05
"""A cohort is dense if `Moments.relatedness` is above this. Below, it moves a null mean by about 2% at most."""
_VERY_DENSE = 0.5
"""Above this any cohort gets the exact model. Below, as in a biobank, the sparse prior is worth more."""
_SMALL = 1000
"""Up to this many samples the exact model takes a second or two a trait, and a simulated factor is at its noisiest."""


@dataclass(frozen=True)
class PopulationStructure:
    """The components and the correlations are on the device."""

    components: Array  # [n_components, n_samples]: covariates of both steps
    loco_components: Array  # [n_segments + 1, n, n_samples]: more covariates of the tests
    everyone: Designs
    """One design, of all samples, with the user's covariates and `components`."""
    correlations: Array
    kinship: Kinship
    moments: Moments
    is_exact: bool
    """Whether the tests get the exact mixed model."""

    @property
    def is_dense(self) -> bool:
        return self.moments.relatedness > DENSE

    def test_basis(self, basis: Array, segment: int, weights: Array) -> Array:
        """What the tests on `segment` adjust for beyond `basis`, which spans the covariates under `weights`."""
        return further_basis(basis, self.loco_components[segment], weights)

    def unusable_traits(self, device: Device, traits: Sequence[Trait]) -> dict[str, Failure]:
        """Those that the components leave no test on any segment, though the user's covariates alone do."""
        if not self.loco_components.size:
            return {}
        failures: dict[str, Failure] = {}
        for further in self.loco_components:
            failures = unusable_traits(device, traits, device.xp.concatenate([self.everyone.covariates[1:], further]))
            traits = [trait for trait in traits if trait.name in failures]
            if not traits:
                break
        return {name: Failure(f.cause, f"with the principal components, {f.message}") for name, f in failures.items()}


def find_structure(
    genotypes: GenotypeOperator,
    covariates: np.ndarray,
    excluded: np.ndarray,
    kinship: Kinship | None,
    seed: int,
    progress: Progress,
    checkpoints: Checkpoints,
    allow_exact: bool = True,
) -> PopulationStructure:
    """`excluded` marks the global variants that stay out of the heritability estimate.

    Relatives are found from the genotypes unless `kinship` is given. Only if `allow_exact` may the result be exact.
    """
    backend, xp = genotypes.backend, genotypes.backend.xp
    ones = xp.ones((1, genotypes.n_samples))

    def find_components() -> Arrays:
        rows, n_dominant = distinct_components(genotypes, basis, seed)
        return {"rows": backend.to_host(rows), "dominant": n_dominant}

    with progress.stage("Finding population structure"):
        basis = orthonormal_basis(with_intercept(backend.to_device(covariates)), ones[0])
        saved = checkpoints.kept("components", find_components)
        distinct = backend.to_device(saved["rows"])
        n_dominant = int(saved["dominant"])
        everyone = make_designs(genotypes, xp.concatenate([basis, distinct]), ones)
    if not any(genotypes.ranks.allgather(everyone.norm.any())):
        raise NoModelError("the covariates explain every variant of the model")
    if kinship is None:
        with progress.stage("Finding relatives"):
            saved = checkpoints.kept("kinship", lambda: vars(find_relatives(genotypes, everyone, seed, progress)))
            kinship = Kinship(**saved)
    with progress.stage("Measuring LD"):
        correlations = block_correlations(genotypes, everyone, progress)
    with progress.stage("Estimating heritability"):
        saved = checkpoints.kept(
            "moments",
            lambda: genotype_moments(genotypes, everyone, correlations, kinship, excluded, seed, progress).as_arrays(),
        )
        moments = Moments.from_arrays(saved, kinship, everyone)
    dense = moments.relatedness > DENSE
    least = DENSE if genotypes.n_samples <= _SMALL else _VERY_DENSE
    is_exact = allow_exact and (moments.relatedness > least or kinship.is_crowded)
    with progress.stage("Separating ancestry by chromosome"):
        # In a dense cohort a component is partly one chromosome's own haplotypes, and as a covariate it would hide
        # their signal. So the model absorbs the components, and the tests adjust for versions that leave it out.
        # The exact model needs no such versions.
        components = distinct[:n_dominant] if dense or is_exact else distinct
        per_segment = xp.zeros((genotypes.plan.n_segments + 1, 0, genotypes.n_samples), np.float32)
        if dense and not is_exact:
            leading = dense_components(genotypes, basis, seed)
            if len(leading):  # a few dozen samples can spare no degree of freedom for one
                per_segment = loco_components(genotypes, plain_effects(genotypes, leading))
        elif len(components) and not is_exact:
            per_segment = loco_components(genotypes, effects_freed_of_ld(genotypes, components, everyone, correlations))
        if len(components) < len(distinct):
            everyone = make_designs(genotypes, xp.concatenate([basis, components]), ones)
            correlations = None  # there may be no room for both
            correlations = block_correlations(genotypes, everyone, progress)
    return PopulationStructure(components, per_segment, everyone, correlations, kinship, moments, is_exact)
