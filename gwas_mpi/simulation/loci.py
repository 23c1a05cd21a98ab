"""A few causal variants in one locus, after the designs of the ESNN paper."""

import numpy as np

from gwas_mpi.errors import GwasError

LEAST_MAF = 0.025
"""Of a causal variant."""


def draw_effects(counts: np.ndarray, inheritance: str, rng: np.random.Generator) -> np.ndarray:
    """The value [n_causal, 3] of 0, 1 and 2 ALT alleles, up to a factor, from the `counts` [n_causal, 3] of each.

    With beta the effect of one minor allele and omega that of two, "dominance" has beta = -2 omega n_2 / n_1, which
    leaves little of an additive effect. "independent" draws both, and "additive" has omega = 2 beta.
    """
    flipped = (counts[:, 2] > counts[:, 0])[:, None]
    minor = np.where(flipped, counts[:, ::-1], counts)
    beta, omega = rng.standard_normal((2, len(counts)))
    if inheritance == "dominance":
        beta = -2 * omega * minor[:, 2] / np.maximum(minor[:, 1], 1)
    elif inheritance == "additive":
        omega = 2 * beta
    values = np.column_stack([np.zeros(len(counts)), beta, omega])
    return np.where(flipped, values[:, ::-1] - omega[:, None], values)


def draw_genetic(
    calls: np.ndarray, inheritance: str, h2: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """`draw_effects` for `calls` [n_causal, n_samples], and the centred values that they give, of variance `h2`.

    A missing call, which is negative, has the mean value.
    """
    counts = np.column_stack([(calls == k).sum(axis=1) for k in range(3)])
    effects = draw_effects(counts, inheritance, rng)
    centred = effects - (effects * counts).sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True)
    genetic = np.zeros(calls.shape[1])
    for values, variant in zip(centred, calls, strict=True):
        genetic += np.append(values, 0)[variant]  # a missing call, -1, takes the 0
    if not genetic.any():
        raise GwasError("no sample is homozygous for a causal allele, so none has an effect; raise --samples")
    scale = np.sqrt(h2) / genetic.std()
    return effects * scale, genetic * scale


def draw_outcome(genetic: np.ndarray, h2: float, link: str, prevalence: float, rng: np.random.Generator) -> np.ndarray:
    """A liability of variance 1; or, given a `prevalence`, who is above its threshold.

    Under the "logistic" `link` the rest of the liability is logistic, and else it is normal.
    """
    logistic = prevalence and link == "logistic"
    noise = rng.logistic(0, np.sqrt(3) / np.pi, len(genetic)) if logistic else rng.standard_normal(len(genetic))
    liability = genetic + np.sqrt(1 - h2) * noise
    return (liability > np.quantile(liability, 1 - prevalence)).astype(float) if prevalence else liability


def ascertain(status: np.ndarray, n_each: int, rng: np.random.Generator) -> np.ndarray:
    """Ascending samples: `n_each` cases and as many controls."""
    groups = [np.flatnonzero(status == value) for value in (1, 0)]
    if min(map(len, groups)) < n_each:
        cases, controls = groups
        found = f"{len(cases):,} cases and {len(controls):,} controls"
        raise GwasError(f"--cases asks for {n_each:,} of each, but the cohort has {found}; raise --samples")
    return np.sort(np.concatenate([rng.choice(group, n_each, replace=False) for group in groups]))
