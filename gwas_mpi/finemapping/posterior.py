"""What is reported of a locus: inclusion probabilities, effects and credible sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from gwas_mpi.core.distributions import normal_tails
from gwas_mpi.finemapping.features import Features
from gwas_mpi.finemapping.ibss import Ensemble, Fitted
from gwas_mpi.finemapping.likelihoods import Likelihood
from gwas_mpi.options.finemapping import Finemapping

_PANEL = 64
"""Members of a set whose correlations with the rest are computed at a time."""
_TIE = 0.999
"""A variant whose alpha is at least this share of the last member's counts as its copy, and joins the set too."""


@dataclass(frozen=True)
class Posterior:
    """Every field is an array, over variants unless noted. Effects are of ALT, in the trait's units or log odds."""

    pip: np.ndarray
    additive_effect: np.ndarray
    """Half the difference between the homozygotes, given that the variant is causal; NaN where the PIP is 0."""
    dominance_effect: np.ndarray
    """How far the heterozygote lies above their midpoint, given the same."""
    z: np.ndarray
    """[2, n_variants]: the marginal additive z-score, and that of dominance given it; NaN where there is none."""
    r2: np.ndarray
    """With the top variant: the lead of the first set, or without a set the one of largest additive |z|."""
    frequency: np.ndarray
    n_called: np.ndarray
    alpha: np.ndarray
    """[n_sets, n_variants]: the probability that a set's effect is each variant's. The strongest effect is first."""
    members: np.ndarray
    """bool [n_sets, n_variants]"""
    purity: np.ndarray
    """[n_sets]: the smallest absolute correlation between two members."""
    log_bayes_factor: np.ndarray
    """[n_sets]: of the effect, given the others. A network's is a lower bound."""
    n_sweeps: np.ndarray
    converged: np.ndarray

    @property
    def heterozygote_effect(self) -> np.ndarray:
        return self.additive_effect + self.dominance_effect

    @property
    def homozygote_effect(self) -> np.ndarray:
        return 2 * self.additive_effect

    @property
    def neg_log_10_p_value(self) -> np.ndarray:
        """Of the marginal additive test."""
        return normal_tails(np.abs(self.z[0]))

    @property
    def neg_log_10_p_genotypic(self) -> np.ndarray:
        """Of the marginal test of both effects; or of the additive one, where the variant cannot be dominant."""
        return np.where(np.isnan(self.z[1]), self.neg_log_10_p_value, (self.z**2).sum(axis=0) / (2 * np.log(10)))

    @property
    def sets(self) -> list[np.ndarray]:
        """Each credible set's variants, the most probable first."""
        return [_ranked(alpha)[: members.sum()] for alpha, members in zip(self.alpha, self.members, strict=True)]

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> "Posterior":
        return Posterior(**{field.name: arrays[field.name] for field in fields(Posterior)})


def summarise(
    likelihood: Likelihood, ensemble: Ensemble, tests: np.ndarray, core: slice, options: Finemapping
) -> Posterior:
    """Only the sets whose most probable variant is in `core` are kept."""
    features = likelihood.features
    n_variants = len(features.frequency)
    pip = np.zeros(n_variants)
    beta = np.zeros((2, n_variants))
    for effect in ensemble.effects:
        pip += effect.alpha * (1 - pip)
        beta += effect.alpha * effect.beta
    beta *= likelihood.null.unit / np.where(pip > 1e-290, pip, np.nan)
    own = range(n_variants)[core]
    own_effects = [effect for effect in ensemble.effects if int(effect.alpha.argmax()) in own]
    sets = _credible_sets(features, own_effects, options)[: int(options.max_effects)]
    top = sets[0].effect.alpha.argmax() if sets else own[np.abs(np.nan_to_num(tests[0, core])).argmax()]
    return Posterior(
        pip=np.minimum(pip, 1),
        additive_effect=beta[0],
        dominance_effect=beta[1],
        z=tests,
        r2=features.correlations(np.array([top]), np.arange(n_variants))[0] ** 2,
        frequency=np.where(features.n_called > 0, features.frequency, np.nan),
        n_called=features.n_called,
        alpha=np.array([one.effect.alpha for one in sets]).reshape(-1, n_variants),
        members=np.array([one.members for one in sets], bool).reshape(-1, n_variants),
        purity=np.array([one.purity for one in sets]),
        log_bayes_factor=np.array([one.effect.gain for one in sets]),
        n_sweeps=np.array(ensemble.n_sweeps),
        converged=np.array(ensemble.converged),
    )


def _ranked(alpha: np.ndarray) -> np.ndarray:
    return np.argsort(-alpha, kind="stable")


class _CredibleSet(NamedTuple):
    effect: Fitted
    members: np.ndarray  # bool [n_variants]
    purity: float


def _credible_sets(features: Features, effects: Sequence[Fitted], options: Finemapping) -> list[_CredibleSet]:
    """The distinct sets that are pure enough, the strongest first."""
    sets: dict[bytes, _CredibleSet] = {}
    for effect in sorted(effects, key=lambda effect: -effect.gain):
        order = _ranked(effect.alpha)
        ranked = effect.alpha[order]
        size = min(np.searchsorted(np.cumsum(ranked), options.coverage) + 1, (ranked > 0).sum())
        if options.method != "susie":  # susieR cuts between equal variants, though nothing tells them apart
            size = (ranked >= _TIE * ranked[size - 1]).sum()
        members = np.zeros(len(order), bool)
        members[order[:size]] = True
        if members.tobytes() not in sets:
            sets[members.tobytes()] = _CredibleSet(effect, members, _purity(features, order[:size], options.min_purity))
    return [one for one in sets.values() if one.purity >= options.min_purity]


def _purity(features: Features, index: np.ndarray, least: float) -> float:
    """Over all pairs, but it stops once under `least`, which the first variant usually shows of a diffuse set."""
    purity = 1.0
    start = 0
    while start < len(index) - 1 and purity >= least:
        stop = start + (_PANEL if start else 1)
        purity = min(purity, np.abs(features.correlations(index[start:stop], index[start:])).min())
        start = stop
    return float(purity)
