"""Two-sided tail probabilities as -log10 p, finite however strong the evidence. Arguments are not negative."""

import math

import numpy as np

from gwas_mpi.jit import kernel

NOMINAL_Z = 1.959964
"""p = 0.05. Nobody acts on a weaker result, so its tail is not corrected."""


@kernel
def _normal(z: float) -> float:
    if z > 30:  # erfc would soon underflow, and its asymptotic series takes over
        w = 1 / z**2
        return (z**2 / 2 - math.log(math.sqrt(2 * w / math.pi) * (1 - w + 3 * w**2))) / math.log(10)
    return abs(math.log10(math.erfc(z / math.sqrt(2))))


@kernel
def normal_tails(z: np.ndarray) -> np.ndarray:
    out = np.empty(len(z))
    for i in range(len(z)):
        out[i] = _normal(z[i])
    return out


@kernel
def student_tails(t: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Right to four digits from 10 degrees of freedom on."""
    out = np.empty(len(t))
    for i in range(len(t)):
        d = degrees[i]
        if math.isinf(d):
            out[i] = _normal(t[i])
        elif t[i] > 6:  # the incomplete beta function, as a series in d / t^2
            w = d / t[i] ** 2
            a = d / 2
            series = 1.0
            for k in range(6, 0, -1):
                series = 1 - series * w * (k - 0.5) / (a + k)
            log_p = math.lgamma(a + 0.5) - math.lgamma(a + 1) - a * math.log1p(1 / w)
            out[i] = -(log_p + math.log(series * math.sqrt((1 + w) / math.pi))) / math.log(10)
        else:  # Hill's normal deviate (1970)
            y = (d - 0.5) * math.log1p(t[i] ** 2 / d)
            b = 48 * (d - 0.5) ** 2
            shift = y + 3 - (((0.4 * y + 3.3) * y + 24) * y + 85.5) / (0.8 * y**2 + 100 + b)
            out[i] = _normal(math.sqrt(y) * (1 + shift / b))
    return out


def normal_deviates(log_p: np.ndarray) -> np.ndarray:
    """The |z| that has each two-sided p-value, given as its natural logarithm. It is never quite 0."""
    from scipy.special import ndtri_exp

    return -ndtri_exp(np.minimum(log_p, -1e-6) - np.log(2))
