"""Each trait's exact mixed model, with each segment left out in turn. Its major loci are fixed effects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist
from typing import TypeVar

import numpy as np
import threadpoolctl

from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.core.covariates import LEAST_LEFT, orthonormal_basis, project_out
from gwas_mpi.core.null_model import LocoOffset
from gwas_mpi.core.traits import Trait
from gwas_mpi.mixed.calibration import DETERMINED
from gwas_mpi.mixed.exact.absorption import describe
from gwas_mpi.mixed.exact.covariance import Covariance, Relationships, standardised
from gwas_mpi.mixed.exact.reml import Estimate, Solution, fit_mixed
from gwas_mpi.mixed.models import WHOLE_GENOME
from gwas_mpi.parallel.threads import map_on_host
from gwas_mpi.progress import Progress

T = TypeVar("T")
_CANDIDATES = 128
"""The variants with the largest effects under the sparse prior, from which the major loci are chosen."""
_MAX_LOCI = 32
_FALSE_LOCI = 0.05
"""The chance that a trait with no major locus is given one."""
_FIRST_VARIANCES = (0.5, 0.05)
"""Of the genetic values, and of each other term."""


@dataclass(frozen=True)
class _Subject:
    """A trait, with rows over the samples that have it."""

    trait: Trait
    covariates: np.ndarray
    loci: np.ndarray
    segment_of_loci: np.ndarray
    start: Estimate

    def solve(self, covariance: Covariance, left_out: int) -> Solution:
        fixed = np.concatenate([self.covariates, self.loci[self.segment_of_loci != left_out]])
        return fit_mixed(self.trait, fixed, covariance, self.start)

    def offset(self, covariance: Covariance, left_out: int, typical: np.ndarray) -> tuple[LocoOffset, bool]:
        """And whether its fit converged."""
        observed = self.trait.observed
        solution = self.solve(covariance, left_out)
        basis = orthonormal_basis(self.covariates, solution.projection.weights)
        loci = self.loci[self.segment_of_loci != left_out]
        absorption, attenuation, outside = describe(solution.projection, basis, loci, typical[:, observed], observed)
        residual = solution.residual
        dispersion = self.trait.family.dispersion(float(residual @ residual), len(residual) - len(basis))
        prediction = np.zeros(len(observed), np.float32)
        predictor = solution.estimate.predictor
        # A trait's mean may be far too large for float32.
        prediction[observed] = predictor if self.trait.family.is_logistic else project_out(predictor, basis)
        ratio = attenuation * solution.scale / dispersion
        if self.trait.family.is_logistic:
            ratio *= _status_spread(solution, outside / attenuation, attenuation)
        return LocoOffset(prediction, ratio, attenuation, absorption), solution.converged


@dataclass(frozen=True)
class ExactModel:
    """Collective. Its arrays are on the host."""

    genotypes: GenotypeOperator
    relationships: Relationships
    covariates: np.ndarray
    """The first is constant."""

    def fit(
        self, traits: Sequence[Trait], effects: np.ndarray, progress: Progress
    ) -> list[tuple[list[LocoOffset], bool]]:
        """Each trait's offsets, without each segment and lastly with all; and whether they converged.

        `effects` [n_traits, n_variants] are global, and come from the sparse prior.
        """
        plan = self.genotypes.plan
        ranks = self.genotypes.ranks
        mine = range(ranks.rank, len(traits), ranks.size) if self.relationships.side_by_side else range(len(traits))
        covariance = self.relationships.without(WHOLE_GENOME)
        largest = [np.sort(np.argsort(-(own**2) * plan.variance)[:_CANDIDATES]) for own in effects]
        codes = [self.genotypes.gather_rows(index) for index in largest]
        subjects = self._run([partial(self._subject, traits[t], covariance, largest[t], codes[t]) for t in mine])
        by_segment = []
        for segment in [WHOLE_GENOME, *range(plan.n_segments)]:
            if segment != WHOLE_GENOME:
                covariance = self.relationships.without(segment)
            typical = self._typical_variants(segment)
            by_segment.append(self._run([partial(own.offset, covariance, segment, typical) for own in subjects]))
            progress.update(len(by_segment), plan.n_segments + 1)
        results = dict(zip(mine, map(_in_order, zip(*by_segment, strict=True)), strict=True))
        if self.relationships.side_by_side:
            results = {t: result for part in ranks.allgather(results) for t, result in part.items()}
        return [results[t] for t in range(len(traits))]

    def _run(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        size = self.relationships.side_by_side
        if not size:
            return [job() for job in jobs]
        runs = (jobs[start : start + size] for start in range(0, len(jobs), size))
        with threadpoolctl.threadpool_limits(1, "blas"):  # SciPy's own was loaded after the session set its limit
            return [result for run in runs for result in map_on_host(lambda job: job(), run)]

    def _typical_variants(self, segment: int) -> np.ndarray:
        genotypes = self.genotypes
        index = np.flatnonzero((genotypes.plan.segment == segment) | (segment == WHOLE_GENOME))
        count = min(len(index), self.relationships.n_typical)
        index = index[np.arange(count) * len(index) // count]
        return standardised(genotypes.plan, index, genotypes.gather_rows(index), genotypes.n_samples)

    def _subject(self, trait: Trait, covariance: Covariance, index: np.ndarray, codes: np.ndarray) -> _Subject:
        """With its major loci from among the variants `index`, and the whole genome's estimate as a start."""
        plan = self.genotypes.plan
        observed = trait.observed
        null = trait.family.fit_one(trait, orthonormal_basis(self.covariates, observed.astype(float)))
        predictor = np.zeros(len(observed)) if null.predictor is None else null.predictor
        genetic, other = _FIRST_VARIANCES
        start = Estimate(np.array([genetic] + [other] * (covariance.n_terms - 1)), predictor[observed])
        candidates = standardised(plan, index, codes, len(observed))[:, observed]
        subject = _Subject(trait, null.covariates[:, observed], candidates[:0], index[:0], start)
        solution = subject.solve(covariance, WHOLE_GENOME)
        # A fixed effect could separate the cases of a binary trait from its controls.
        loci = [] if trait.family.is_logistic else _major_loci(solution, candidates, len(plan))
        segments = plan.segment[index[loci]]
        subject = replace(subject, loci=candidates[loci], segment_of_loci=segments, start=solution.estimate)
        return replace(subject, start=subject.solve(covariance, WHOLE_GENOME).estimate) if loci else subject


def _in_order(results: Sequence[tuple[LocoOffset, bool]]) -> tuple[list[LocoOffset], bool]:
    """The whole genome's goes last. It serves variants outside the model, and so takes the others' typical shares."""
    whole, *offsets = [offset for offset, _ in results]
    attenuation = float(np.mean([offset.attenuation for offset in offsets]))
    rests = [offset.absorption.shares[-1] for offset in offsets if offset.absorption]
    if whole.absorption:
        whole.absorption.shares[-1] = np.mean(rests)
    ratio = whole.variance_ratio * attenuation / whole.attenuation
    whole = replace(whole, variance_ratio=ratio, attenuation=attenuation)
    return [*offsets, whole], all(converged for _, converged in results)


def _status_spread(solution: Solution, share_outside: float, attenuation: float) -> float:
    """Statuses stray less from their fitted risks than the working model says, which lowers a score's variance.

    That holds for the part of a variant that is each sample's own: at most its Mendelian half, and at most its share
    of x'Px outside the leading directions. The variances were fitted to the part that relatives share.
    """
    own = min(share_outside, solution.trace / 2 / (attenuation * solution.projection.weights.sum()))
    spread = float(solution.residual @ solution.residual) / solution.trace
    return 1.0 if spread < DETERMINED else 1 + own * (spread - 1)


def _major_loci(solution: Solution, candidates: np.ndarray, n_variants: int) -> list[int]:
    """By forward selection, among those that are significant over the whole genome."""
    least = NormalDist().inv_cdf(_FALSE_LOCI / n_variants / 2) ** 2 * solution.scale
    gram = solution.projection(candidates) @ candidates.T
    floor = np.maximum(LEAST_LEFT * gram.diagonal(), 1e-9)
    scores = candidates @ solution.residual
    chosen: list[int] = []
    while len(chosen) < _MAX_LOCI:
        gains = scores**2 / np.where(gram.diagonal() > floor, gram.diagonal(), np.inf)
        best = int(gains.argmax())
        if gains[best] <= least:
            break
        chosen.append(best)
        slopes = gram[best] / gram[best, best]
        scores = scores - slopes * scores[best]
        gram = gram - np.outer(slopes, gram[best])
    return chosen
