"""Heritability on the scale of a normal liability, above whose threshold a sample is a case (Lee et al. 2011)."""

from statistics import NormalDist


def liability_factor(prevalence: float, case_share: float) -> float:
    """Turns a heritability on a sample's 0/1 scale, or its standard error, into that of the liability.

    With K the population's `prevalence`, P the sample's `case_share`, and phi the normal density at the threshold, it
    is K^2 (1 - K)^2 / (P (1 - P) phi^2).
    """
    normal = NormalDist()
    density = normal.pdf(normal.inv_cdf(prevalence))
    return (prevalence * (1 - prevalence) / density) ** 2 / (case_share * (1 - case_share))
