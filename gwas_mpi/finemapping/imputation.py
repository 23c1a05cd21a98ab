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
_MOST = 256
"""Variants that are imputed for one fit, those of the largest chi-square first."""
_PANEL = 16
"""Variants whose tags are looked for at a time."""
_N_TAGS = 12
"""The most correlated variants that a regression takes. More add little in a block of LD."""
_SAME_BATCH = 0.8
"""A tag is of no use if its call rate where it is needed is under this share of its usual one."""
_RIDGE = 0.1
"""In squared alleles. It settles the coefficients of copies, and is small beside a single carrier."""


def contenders(features: Features, missingness: Missingness, ensemble: Ensemble) -> np.ndarray:
    """The variants, not yet imputed, whose missing calls may have changed the fit."""
    if not ensemble.effects:
        return np.zeros(0, int)
    kept = missingness.kept
    lost = 1 - kept
    marginal = (ensemble.marginal**2).sum(axis=0)
    chi_squares = np.array([marginal, *(effect.chi_square for effect in ensemble.effects)])
    largest = chi_squares.max(axis=0)
    # The most that z could be with all calls: its expectation, and three standard errors.
    reach = (np.sqrt(chi_squares) + 3 * np.sqrt(lost)) ** 2 / kept
    contends = reach > chi_squares.max(axis=1, keepdims=True) - OUT_OF_REACH
    has_rival = (contends & (contends.sum(axis=1, keepdims=True) > 1)).any(axis=0)
    needed = has_rival & (largest * lost > _HARMLESS_LOSS)
    needed |= contends.any(axis=0) & (np.sqrt(largest) * lost > _HARMLESS_Z)
    needed = (needed | missingness.informative) & (largest > _SUSPECT)
    needed[[one.variant for one in features.imputations]] = False
    index = np.flatnonzero(needed)
    return index[np.argsort(-largest[index], kind="stable")[:_MOST]]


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
        strengths = np.nan_to_num(features.correlations(panel, everyone) ** 2) * is_useful
        for k, variant in enumerate(panel.tolist()):
            tags = np.union1d(np.argsort(-strengths[k], kind="stable")[:_N_TAGS], leads)
            tags = tags[is_useful[k, tags]]
            rows = _centred(features, tags, features.dosages(tags)).reshape(-1, len(observed))
            if informative[variant]:
                rows = np.vstack([rows, null.covariates[1:] * np.sqrt(features.n_samples)])
            targets = _centred(features, panel[k : k + 1], dosages[k : k + 1])[:, 0]
            samples = np.flatnonzero(is_missing[k])
            yield Imputation(variant, samples, _predicted(targets, rows, observed & ~is_missing[k], samples))


def _centred(features: Features, index: np.ndarray, dosages: np.ndarray) -> np.ndarray:
    """[2, len(index), n_samples], and 0 where a call is missing."""
    both = np.array([dosages, 1 - np.abs(dosages - 1)]) - features.mean[:, index, None]
    both[:, np.isnan(dosages)] = 0
    return both


def _predicted(targets: np.ndarray, rows: np.ndarray, is_called: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """[2, len(samples)]: by the least-squares fit of `targets` to `rows` and an intercept, where they are called."""
    rows = np.vstack([np.ones(rows.shape[1]), rows])
    known = rows * is_called
    ridge = _RIDGE * np.diag(np.arange(len(rows)) > 0)
    return np.linalg.solve(known @ known.T + ridge, known @ targets.T).T @ rows[:, samples]
