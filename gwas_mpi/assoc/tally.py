"""The columns that describe a variant in a trait's samples. They come from sums that every test has made already."""

from typing import NamedTuple

import numpy as np

from gwas_mpi.core.hardy_weinberg import mid_p_values
from gwas_mpi.core.schema import Kind, Schema

OF_ANY_TRAIT: Schema = {"mac": Kind.REAL, "hwe_p_value": Kind.P_VALUE}
OF_DISEASE: Schema = OF_ANY_TRAIT | dict.fromkeys(
    ("effect_allele_frequency_cases", "effect_allele_frequency_controls", "n_effective"), Kind.REAL
)


class Tally(NamedTuple):
    """Of some `SampleSets`. The last axis is of variants."""

    sums: np.ndarray
    """[3, n_tallied, n_variants]: the called samples, their ALT dosage out of two copies, and their heterozygotes."""
    alleles: np.ndarray
    alt: np.ndarray
    """[n_sets, n_variants]: all alleles, and those that are ALT. A haploid sample counts once."""
    knows_hets: np.ndarray
    """[n_sets, n_variants]. A fractional dosage without probabilities does not say how likely a heterozygote is."""

    def columns(self, set_of: np.ndarray, cases_of: np.ndarray | None) -> dict[str, np.ndarray]:
        """`OF_ANY_TRAIT` for traits that have these sets of samples, or `OF_DISEASE` given those of their cases."""
        n_sets = len(self.alt)
        # Hardy-Weinberg proportions are those of samples that have two copies for certain.
        diploid = self.sums[:, :n_sets] - self.sums[:, n_sets:] if self.sums.shape[1] > n_sets else self.sums
        mac = np.minimum(self.alt, self.alleles - self.alt)[set_of]
        tested = diploid if cases_of is None else diploid[:, set_of] - diploid[:, cases_of]
        p_values = mid_p_values(_rounded_counts(tested))
        p_values = np.where(self.knows_hets[set_of], p_values[set_of] if cases_of is None else p_values, np.nan)
        if cases_of is None:
            return {"mac": mac, "hwe_p_value": p_values}
        alleles, alt, called = (
            np.stack([sums[cases_of], sums[set_of] - sums[cases_of]]) for sums in (self.alleles, self.alt, self.sums[0])
        )
        in_cases, in_controls = np.clip(alt / np.where(alleles > 0, alleles, np.nan), 0, 1)
        return {
            "mac": mac,
            "hwe_p_value": p_values,
            "effect_allele_frequency_cases": in_cases,
            "effect_allele_frequency_controls": in_controls,
            "n_effective": 4 * called.prod(axis=0) / np.maximum(called.sum(axis=0), 1),
        }

    def genotype_counts(self, set_of: np.ndarray, cases_of: np.ndarray | None) -> np.ndarray:
        """[n_traits, 1 or 2, 3, n_variants]: samples with 0, 1 and 2 ALT; of all, or of cases and then controls."""
        whole = self.sums[:, set_of]
        parts = [whole] if cases_of is None else [self.sums[:, cases_of], whole - self.sums[:, cases_of]]
        return np.stack([_rounded_counts(sums).swapaxes(0, 1) for sums in parts], axis=1)


def _rounded_counts(sums: np.ndarray) -> np.ndarray:
    """[3, ...]: the expected numbers of samples with 0, 1 and 2 ALT, as whole numbers that add up to the called."""
    called, dosage, hets = sums
    twice = np.clip(np.rint((dosage - hets) / 2), 0, called)
    once = np.clip(np.rint(hets), 0, called - twice)
    return np.stack([called - once - twice, once, twice]).astype(np.int64)
