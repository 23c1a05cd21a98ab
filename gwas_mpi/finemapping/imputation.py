"""Imputes the missing calls of the variants that contend for an effect, from their neighbours.

With the mean for its missing calls, a causal variant explains too little. A fully called tag may then beat it, or take
the rest as a second effect. A regression on the tags leaves nothing that they could explain.
"""

from collections.abc import Iterator

import numpy as np

from gwas_mpi.core.null_model import NullModel
from gwas_mpi.finemapping.features import Features, Imputation
from gwas_mpi.finemapping.ibss import Ensemble
from gwas_mpi.finemapping.missing import Missingness

OUT_OF_REACH = 20
"""A variant whose chi-square trails the best by this has under 1 / 20,000 of its probability."""
_HARMLESS_LOSS = 1
"""Of a chi-square, to missing calls. It changes the odds between two variants by no more than 1.6 times."""
_HARMLESS_Z = 0.5
"""What the missing calls of a variant without a rival may leave at its tags."""
_SUSPECT = 9
"""A chi-square from which a variant is imputed in any case, if its missing calls depend on the trait."""
_LEAST_R2 = 0.5
"""With an effect's lead, in the samples that have both calls, for a variant to contend with it."""
_MOST = 256
"""Variants that are imputed for one fit, those of the largest chi-square first."""
_PANEL = 16
"""Variants whose tags are looked for at a time."""
_N_TAGS = 12
"""The most correlated variants that a regression takes. More add little in a block of LD."""
_SAME_BATCH = 0.8
"""A tag is of no use if its call rate where it is needed is under this share of its usual one."""
_RIDGE = 2
"""In squared alleles. It shares the coefficient among near copies, which only a few samples tell apart."""


def contenders(features: Features, missingness: Missingness, ensemble: Ensemble) -> np.ndarray:
    """The variants, not yet imputed, whose missing calls may have changed the fit."""
    if not ensemble.effects or (missingness.kept == 1).all():
        return np.zeros(0, int)
    is_new = np.ones(len(missingness.kept), bool)
    is_new[[one.variant for one in features.imputations]] = False
    marginal = (ensemble.marginal**2).sum(axis=0)
    priority = np.zeros(len(marginal))
    for chi_square in (marginal, *(effect.chi_square for effect in ensemble.effects)):
        is_suspect = missingness.informative & (chi_square > _SUSPECT)
        is_needed = is_suspect | _contends(features, missingness.kept, chi_square, marginal, is_new)
        priority = np.maximum(priority, (is_needed & is_new) * (1 + chi_square / missingness.kept))
    return np.argsort(-priority, kind="stable")[: min(_MOST, np.count_nonzero(priority))]


def _contends(
    features: Features, kept: np.ndarray, chi_square: np.ndarray, marginal: np.ndarray, is_new: np.ndarray
) -> np.ndarray:
    """Marks the variants that may be the cause of one effect, and have lost enough of it to matter."""
    lead = np.array([chi_square.argmax()])
    best = chi_square[lead]
    lost = 1 - kept
    # The most that z could be with all calls: its expectation, and three standard errors.
    contends = (np.sqrt(chi_square) + 3 * np.sqrt(lost)) ** 2 / kept > best - OUT_OF_REACH
    whole = np.maximum(best, marginal)
    matters = (np.sqrt(whole) * lost > _HARMLESS_Z) | ((whole * lost > _HARMLESS_LOSS) & (contends.sum() > 1))
    needed = contends & matters & is_new & (best > _SUSPECT)
    if needed.any():
        call_rate = features.n_called / features.n_samples
        squared = features.correlations(lead, np.arange(len(kept)))[0] ** 2
        needed &= squared > _LEAST_R2 * call_rate * call_rate[lead]
    return needed


def imputations(
    features: Features, null: NullModel, index: np.ndarray, leads: np.ndarray, informative: np.ndarray
) -> Iterator[Imputation]:
    """Of the variants `index`. The `leads` of the effects are among every variant's tags.

    So are the covariates for a variant that is `informative`, as they are not orthogonal to the trait in its samples.
    """
    observed = null.trait.observed
    everyone = np.arange(len(features.n_called))
    call_rate = features.n_called / features.n_samples
    for start in range(0, len(index), _PANEL):
        panel = index[start : start + _PANEL]
        dosages = features.dosages(panel)
        is_missing = np.isnan(dosages) & observed
        rates = 1 - features.missing_sums(is_missing) / is_missing.sum(axis=1, keepdims=True)
        is_useful = rates > _SAME_BATCH * call_rate
        strengths = features.cross_products(panel, everyone) ** 2 / np.maximum(features.squares[0], 1e-9) * is_useful
        for k, variant in enumerate(panel.tolist()):
            tags = np.union1d(np.argsort(-strengths[k], kind="stable")[:_N_TAGS], leads)
            tags = tags[is_useful[k, tags]]
            additive, dominance = _centred(features, tags, features.dosages(tags))
            if informative[variant]:
                additive = np.vstack([additive, null.covariates[1:] * np.sqrt(features.n_samples)])
            dosage, heterozygosity = _centred(features, panel[k : k + 1], dosages[k : k + 1])[:, 0]
            is_called = observed & ~is_missing[k]
            samples = np.flatnonzero(is_missing[k])
            # Alleles travel on haplotypes, so a dosage is linear in the tags' dosages.
            values = [
                _predicted(dosage, additive, is_called, samples),
                _predicted(heterozygosity, np.vstack([additive, dominance]), is_called, samples),
            ]
            yield Imputation(variant, samples, np.array(values))


def _centred(features: Features, index: np.ndarray, dosages: np.ndarray) -> np.ndarray:
    """[2, len(index), n_samples], and 0 where a call is missing."""
    both = np.array([dosages, 1 - np.abs(dosages - 1)]) - features.mean[:, index, None]
    both[:, np.isnan(dosages)] = 0
    return both


def _predicted(target: np.ndarray, rows: np.ndarray, is_called: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """In `samples`, by the least-squares fit of `target` to `rows` and an intercept, where it is called."""
    rows = np.vstack([np.ones(rows.shape[1]), rows])
    known = rows * is_called
    ridge = _RIDGE * np.diag(np.arange(len(rows)) > 0)
    return np.linalg.solve(known @ known.T + ridge, known @ target) @ rows[:, samples]
