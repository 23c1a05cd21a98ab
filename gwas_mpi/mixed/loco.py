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
"""Tighter than the other fits', since a LOCO fit that stops too soon overstates the signal on its segment."""
PROBES, _DENSE_PROBES = 2, 16
"""Made-up effects behind one attenuation; each costs one more model. A dense cohort absorbs more of them."""
_PROBE_SIZE = 0.2
"""The standard deviation of a made-up effect, in residual standard deviations or in log odds."""
_MAJOR = 0.25
"""A segment that adds this share to the residual variance is fitted so differently that it gets its own probes."""
_LEAST_ATTENUATION = 0.02
"""Effects are divided by the attenuation, so its noise must not take it to 0."""
_FEW_SEGMENTS = 10
"""With no more, each fit's log odds get their own slope. With more, that of the whole genome suits them all."""
_SAMPLES_FOR_MEAN = 2**15
"""So many evenly spaced samples give a mean over all of them well enough."""


@dataclass(frozen=True)
class LocoFit:
    """Rows leave out each segment in turn; the last leaves out none."""

    effects: Array  # [n_variants] on the device, of the whole-genome fit
    predictions: Array  # float32 [n_segments + 1, n_samples], on the device
    attenuation: np.ndarray  # [n_segments + 1]
    """The share of a tested variant's effect that stays in the residual; the other chromosomes absorb the rest."""
    converged: bool
    probes: tuple[Array, Array] | None = None
    """The made-up effects on a minor segment, and what the residual kept of each. They are on the device."""


def no_predictor(genotypes: GenotypeOperator, outcomes: Outcomes, outcome: int) -> LocoFit:
    xp = genotypes.backend.xp
    n_rows = genotypes.plan.n_segments + 1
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
    genotypes = optimiser.genotypes
    backend, xp = genotypes.backend, genotypes.backend.xp
    outcomes = whole.outcomes
    traits = range(len(whole))
    n_segments = genotypes.plan.n_segments
    n_probes = _DENSE_PROBES if structure.is_dense else PROBES
    removed = genotypes.combine_by_segment(whole.effects, n_slices=2)

    def adjust_removed(t: int) -> np.ndarray:
        """Returns the variance that each segment explains."""
        design = whole.design[t]
        basis = designs.basis(design).astype(np.float32)
        weights = designs.weights[design].astype(np.float32)
        removed[:, t] = adjusted = project_out(removed[:, t], basis, weights)
        return on_host(xp.square(adjusted, out=adjusted) @ weights) / designs.degrees_of_freedom(design)

    added_noise = backend.map(adjust_removed, traits)
    major = [np.flatnonzero(added > _MAJOR * noise) for added, noise in zip(added_noise, whole.noise, strict=True)]
    probed = [np.concatenate([spread_over_segments(genotypes, n_probes, own), own.repeat(n_probes)]) for own in major]
    sizes = [n_segments + len(segments) for segments in probed]
    models = whole.take(np.repeat(traits, sizes))
    members = [slice(stop - size, stop) for stop, size in zip(np.cumsum(sizes), sizes, strict=True)]
    made_up = _made_up_effects(genotypes, n_probes, np.unique(np.concatenate(probed)), seed)
    lost = backend.empty(models.predictor.shape, np.float32)
    segment = backend.to_device(genotypes.segment)

    def start(t: int) -> Array:
        """Takes the left-out segments from a trait's models, and returns its probes."""
        own = members[t]
        basis = designs.basis(whole.design[t])
        weights = designs.weights[whole.design[t]]
        models.left_out[own] = left_out = np.concatenate([np.arange(n_segments), probed[t]])
        if not outcomes.family.is_logistic:  # what a segment explained is noise to the fit that leaves it out
            models.noise[own] += added_noise[t][left_out]
        models.effects[own] *= segment != backend.to_device(left_out[:, None])
        further = {s: structure.test_basis(basis, s, weights) for s in set(probed[t].tolist())}
        units = [_unit_probe(made_up[s][i % n_probes], (basis, further[s]), weights) for i, s in enumerate(probed[t])]
        probes = backend.to_device(_PROBE_SIZE * np.sqrt(models.noise[own][n_segments:, None])) * xp.stack(units)
        lost[own][:n_segments] = removed[:, t]
        lost[own][n_segments:] = removed[probed[t], t] + probes
        models.predictor[own] -= lost[own]
        return probes

    probes = backend.map(start, traits)
    removed = removed[:0].copy()  # frees its memory for the fit
    # A dense cohort's calibration repeats these fits from a cold start, and they must stop as those do.
    optimiser.fit(replace(models, lost=None if structure.is_dense else lost), designs, TOLERANCE)

    def finish(t: int) -> LocoFit:
        observed = designs.weights[whole.design[t]] > 0
        fitted = models.predictor[members[t]]
        plain = fitted[probed[t]]

        def along_probes(other: Array) -> np.ndarray:
            """The probes' product with the change in the trait's mean: for the minor segments, then each major one."""
            products = probes[t] * observed * (outcomes.family.mean(plain) - outcomes.family.mean(other))
            return on_host(products.reshape(1 + len(major[t]), -1).sum(axis=1))

        kept = along_probes(fitted[n_segments:])
        total = along_probes(plain - probes[t])
        shares = np.clip(np.divide(kept, total, out=np.ones_like(total), where=total > 0), _LEAST_ATTENUATION, 1)
        attenuation = np.full(n_segments + 1, shares[0])
        attenuation[major[t]] = shares[1:]
        predictions = xp.concatenate([fitted[:n_segments], whole.predictor[t : t + 1]])
        if outcomes.family.is_logistic:
            outcome = whole.outcome[t]
            _leave_own_status_out(predictions, outcomes.values[outcome], observed, backend.to_device(attenuation))
            _rescale(predictions, outcomes, outcome, designs.basis(whole.design[t]))
            attenuation[:] = 1
        converged = bool(models.converged[members[t]].all() and whole.converged[t])
        minor = (probes[t][:n_probes], (plain - fitted[n_segments:])[:n_probes])
        return LocoFit(whole.effects[t], predictions, attenuation, converged, minor)

    return backend.map(finish, traits)


def _leave_own_status_out(predictions: Array, values: Array, observed: Array, attenuation: Array) -> None:
    """Takes from each sample's log odds the part that its own status put there.

    Tail corrections need a status that is a fair draw from its probability. With v the posterior variance of the log
    odds and W = p (1 - p), that part is v (y - p), and the attenuation is the W-weighted mean of 1 / (1 + v W).
    """
    xp = namespace(predictions)
    samples = xp.flatnonzero(observed)
    p = expit(predictions[:, samples[:: 1 + len(samples) // _SAMPLES_FOR_MEAN]])
    weights = (p * (1 - p)).astype(float)
    variance = xp.zeros(len(predictions))
    target = attenuation * weights.sum(axis=1)
    for _ in range(8):  # Newton's method, from below on a convex function
        kept = weights / (1 + variance[:, None] * weights)
        variance += (kept.sum(axis=1) - target) / (kept * kept).sum(axis=1)
    for predictor, own in zip(predictions, variance.astype(np.float32), strict=True):
        predictor -= own * (values - expit(predictor)) * observed


def _rescale(predictions: Array, outcomes: Outcomes, outcome: int, basis: Array) -> None:
    """Shrinks overconfident log odds, as a prior chosen on few cases gives, by the slope that the statuses show."""
    baseline = outcomes.baseline[outcome]
    weights = outcomes.curvature[outcome]
    genetic = project_out(predictions, basis.astype(np.float32), weights)
    n_rows = len(predictions)
    runs = [slice(row, row + 1) for row in range(n_rows)] if n_rows <= _FEW_SEGMENTS + 1 else [slice(0, n_rows)]
    for run in runs:
        last = genetic[run][-1:]
        size = float(last[0] ** 2 @ weights) ** 0.5
        if size > 1e-3:  # a flat prediction has no slope
            wider = namespace(basis).concatenate([basis, last / size])
            fitted = fit_logistic(outcomes.values[outcome], baseline, wider, weights > 0)
            slope = float((fitted - baseline) * weights @ last[0]) / size**2
            predictions[run] = baseline + np.float32(np.clip(slope, 0, 1)) * genetic[run]


def spread_over_segments(genotypes: GenotypeOperator, count: int, avoided: np.ndarray | None = None) -> np.ndarray:
    """`count` segments, each about as often as its share of the variants; none `avoided`, if that leaves any."""
    segment = genotypes.plan.segment
    if avoided is not None and len(avoided) < genotypes.plan.n_segments:
        segment = segment[~np.isin(segment, avoided)]
    return segment[(2 * np.arange(count) + 1) * len(segment) // (2 * count)]


def typical_effects(genotypes: GenotypeOperator, seed: int) -> Array:
    """Made-up effects that vary among relatives as any variant does."""
    [effects] = _made_up_effects(genotypes, PROBES, spread_over_segments(genotypes, 1), seed).values()
    return effects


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
