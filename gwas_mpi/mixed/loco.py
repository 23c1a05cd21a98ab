"""Leave-one-chromosome-out fits, warm-started from the whole-genome one, and how much of a tested effect they keep."""

from dataclasses import dataclass, replace

import numpy as np

from gwas_mpi.backend.arrays import namespace, on_host
from gwas_mpi.backend.layout import Array
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.core.covariates import project_out
from gwas_mpi.core.designs import Designs
from gwas_mpi.core.logistic import expit, fit_logistic
from gwas_mpi.mixed.models import Models, Optimiser
from gwas_mpi.mixed.outcomes import Outcomes
from gwas_mpi.mixed.population import PopulationStructure
from gwas_mpi.streams import stream

TOLERANCE = 0.01
PROBES, _DENSE_PROBES = 2, 16
_PROBE_SIZE = 0.2
"""The standard deviation of a made-up effect, in residual standard deviations or in log odds."""
_MAJOR = 0.25
"""A segment that adds this share to the residual variance is fitted so differently that it gets its own probes."""


@dataclass(frozen=True)
class LocoFit:
    """Rows leave out each segment in turn; the last leaves out none."""

    effects: Array  # [n_variants] on the device, of the whole-genome fit
    predictions: Array  # float32 [n_segments + 1, n_samples], on the device
    attenuation: np.ndarray  # [n_segments + 1]
    """The share of a tested variant's effect that stays in the residual; the other chromosomes absorb the rest."""
    converged: bool


def no_predictor(genotypes: GenotypeOperator, outcomes: Outcomes, outcome: int) -> LocoFit:
    xp, n_rows = genotypes.backend.xp, genotypes.plan.n_segments + 1
    predictions = xp.stack([outcomes.baseline[outcome]] * n_rows)
    return LocoFit(xp.zeros(genotypes.n_variants, np.float32), predictions, np.ones(n_rows), converged=True)


def loco_size(n_segments: int, is_dense: bool) -> int:
    """The models of a trait with one major segment."""
    return n_segments + 2 * (_DENSE_PROBES if is_dense else PROBES)


def fit_loco(
    optimiser: Optimiser, designs: Designs, whole: Models, structure: PopulationStructure, seed: int
) -> list[LocoFit]:
    """Converged fits without each segment, for each of the whole-genome models `whole`.

    The attenuation is measured: a few of the fits get a twin whose trait has a made-up effect, a *probe*, added on the
    segment that both leave out.
    """
    genotypes, outcomes, traits = optimiser.genotypes, whole.outcomes, range(len(whole))
    backend, xp = genotypes.backend, genotypes.backend.xp
    n_segments, n_probes = genotypes.plan.n_segments, _DENSE_PROBES if structure.is_dense else PROBES
    removed = genotypes.combine_by_segment(whole.effects, n_slices=2)

    def adjust_removed(t: int) -> np.ndarray:
        """Returns the variance that each segment explains."""
        design = whole.design[t]
        basis, weights = designs.basis(design).astype(np.float32), designs.weights[design].astype(np.float32)
        removed[:, t] = adjusted = project_out(removed[:, t], basis, weights)
        return on_host(xp.square(adjusted, out=adjusted) @ weights) / designs.degrees_of_freedom(design)

    added_noise = backend.map(adjust_removed, traits)
    major = [np.flatnonzero(added > _MAJOR * noise) for added, noise in zip(added_noise, whole.noise, strict=True)]
    probed = [np.concatenate([spread_over_segments(genotypes, n_probes, own), own.repeat(n_probes)]) for own in major]
    sizes = [n_segments + len(segments) for segments in probed]
    models = whole.take(np.repeat(traits, sizes))
    members = [slice(stop - size, stop) for stop, size in zip(np.cumsum(sizes), sizes, strict=True)]
    made_up = _made_up_effects(genotypes, n_probes, np.unique(np.concatenate(probed)), seed)
    lost, segment = backend.empty(models.predictor.shape, np.float32), backend.to_device(genotypes.segment)

    def start(t: int) -> Array:
        """Returns the probes."""
        own, basis, weights = members[t], designs.basis(whole.design[t]), designs.weights[whole.design[t]]
        models.left_out[own] = left_out = np.concatenate([np.arange(n_segments), probed[t]])
        if not outcomes.family.is_logistic:  # what a segment explained is noise to the fit that leaves it out
            models.noise[own] += added_noise[t][left_out]
        models.effects[own] *= segment != backend.to_device(left_out[:, None])
        further = {s: structure.test_basis(basis, s, weights) for s in set(probed[t].tolist())}
        units = [_unit_probe(made_up[s][i % n_probes], (basis, further[s]), weights) for i, s in enumerate(probed[t])]
        probes = backend.to_device(_PROBE_SIZE * np.sqrt(models.noise[own][n_segments:, None])) * xp.stack(units)
        lost[own][:n_segments], lost[own][n_segments:] = removed[:, t], removed[probed[t], t] + probes
        models.predictor[own] -= lost[own]
        return probes

    probes = backend.map(start, traits)
    removed = removed[:0].copy()
    # A dense cohort's calibration repeats these fits from a cold start, and they must stop as those do.
    optimiser.fit(replace(models, lost=None if structure.is_dense else lost), designs, TOLERANCE)

    def finish(t: int) -> LocoFit:
        observed, fitted = designs.weights[whole.design[t]] > 0, models.predictor[members[t]]
        plain, shape = fitted[probed[t]], (1 + len(major[t]), -1)
        kept, total = (
            on_host(
                (probes[t] * observed * (outcomes.family.mean(plain) - outcomes.family.mean(other)))
                .reshape(shape)
                .sum(axis=1)
            )
            for other in (fitted[n_segments:], plain - probes[t])
        )
        shares = np.clip(np.divide(kept, total, out=np.ones_like(total), where=total > 0), 0.02, 1)
        attenuation = np.full(n_segments + 1, shares[0])
        attenuation[major[t]] = shares[1:]
        predictions = xp.concatenate([fitted[:n_segments], whole.predictor[t : t + 1]])
        if outcomes.family.is_logistic:
            outcome, basis = whole.outcome[t], designs.basis(whole.design[t])
            _leave_own_status_out(predictions, outcomes.values[outcome], observed, backend.to_device(attenuation))
            _rescale(predictions, outcomes, outcome, basis)
            attenuation[:] = 1
        converged = bool(models.converged[members[t]].all() and whole.converged[t])
        return LocoFit(whole.effects[t], predictions, attenuation, converged)

    return backend.map(finish, traits)


def _leave_own_status_out(predictions: Array, values: Array, observed: Array, attenuation: Array) -> None:
    """Takes from each sample's log odds the part that its own status put there.

    Tail corrections need a status that is a fair draw from its probability. With v the posterior variance of the log
    odds and W = p (1 - p), that part is v (y - p), and the attenuation is the W-weighted mean of 1 / (1 + v W).
    """
    xp = namespace(predictions)
    # The equation is solved on evenly spaced samples, which give the mean well enough.
    samples = xp.flatnonzero(observed)
    p = expit(predictions[:, samples[:: 1 + len(samples) // 2**15]])
    weights, variance = (p * (1 - p)).astype(float), xp.zeros(len(predictions))
    target = attenuation * weights.sum(axis=1)
    for _ in range(8):  # Newton's method, from below on a convex function
        kept = weights / (1 + variance[:, None] * weights)
        variance += (kept.sum(axis=1) - target) / (kept * kept).sum(axis=1)
    for predictor, own in zip(predictions, variance.astype(np.float32), strict=True):
        predictor -= own * (values - expit(predictor)) * observed


def _rescale(predictions: Array, outcomes: Outcomes, outcome: int, basis: Array) -> None:
    """Shrinks overconfident log odds, as a prior chosen on few cases gives, by the slope that the statuses show."""
    baseline, weights = outcomes.baseline[outcome], outcomes.curvature[outcome]
    genetic = project_out(predictions, basis.astype(np.float32), weights)
    if (size := float(genetic[-1] ** 2 @ weights) ** 0.5) > 1e-3:
        wider = namespace(basis).concatenate([basis, genetic[-1:] / size])
        fitted = fit_logistic(outcomes.values[outcome], baseline, wider, weights > 0)
        slope = float((fitted - baseline) * weights @ genetic[-1]) / size**2
        predictions[:] = baseline + np.float32(np.clip(slope, 0, 1)) * genetic


def spread_over_segments(genotypes: GenotypeOperator, count: int, avoided: np.ndarray | None = None) -> np.ndarray:
    """`count` segments, each about as often as its share of the variants; none `avoided`, if that leaves any."""
    segment = genotypes.plan.segment
    if avoided is not None and len(avoided) < genotypes.plan.n_segments:
        segment = segment[~np.isin(segment, avoided)]
    return segment[(2 * np.arange(count) + 1) * len(segment) // (2 * count)]


def _made_up_effects(genotypes: GenotypeOperator, count: int, segments: np.ndarray, seed: int) -> dict[int, Array]:
    """For each of `segments`, `count` random combinations of its variants."""
    draws = stream(seed, "response").standard_normal((count, len(genotypes.plan)), np.float32)[:, genotypes.shard]
    parts = genotypes.combine_by_segment(genotypes.backend.to_device(draws), segments=segments.tolist())
    return dict(zip(segments.tolist(), parts, strict=True))


def _unit_probe(probe: Array, bases: tuple[Array, ...], weights: Array) -> Array:
    """Adjusted as a tested variant is, with variance 1."""
    xp = namespace(probe)
    for basis in filter(len, bases):
        probe = project_out(probe, basis, weights)
    return probe / xp.sqrt(xp.maximum(probe**2 @ weights / weights.sum(), 1e-30))
