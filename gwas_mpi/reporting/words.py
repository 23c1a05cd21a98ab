"""Numbers as the page and the figures write them."""

import math
from collections.abc import Callable

from gwas_mpi.reporting.track import Row

_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def scientific(neg_log_10: float, digits: int) -> tuple[str, int]:
    """The mantissa and the exponent of a p-value, however small."""
    exponent = math.floor(-neg_log_10)
    mantissa, carry = f"{10 ** (-neg_log_10 - exponent):.{digits - 1}e}".split("e")
    return mantissa, exponent + int(carry)


def p_value(neg_log_10: float, raised: Callable[[int], str] = lambda n: str(n).translate(_RAISED)) -> str:
    if neg_log_10 < 3:
        return f"{10**-neg_log_10:.2g}"
    mantissa, exponent = scientific(neg_log_10, 2)
    return f"{mantissa.removesuffix('.0')} \N{MULTIPLICATION SIGN} 10{raised(exponent)}"


def number(value: float | None, form: str = ".3g") -> str:
    if value is None or not math.isfinite(value):
        return "\N{EN DASH}"
    return format(value, form).replace("-", "\N{MINUS SIGN}")


def counted(n: int, one: str, many: str = "") -> str:
    return f"{n:,} {one if n == 1 else many or one + 's'}"


def place(variant: Row) -> str:
    position = variant["base_pair_location"]
    return f"{variant['chromosome']}:{position:,}" if position > 0 else f"{variant['chromosome']}: no position"


def name(variant: Row) -> str:
    """Its ID, or its place if it has none."""
    return place(variant) if variant["rsid"] in ("", ".", "#NA") else variant["rsid"]


def association(variant: Row) -> str:
    effect = f"\nbeta {number(variant['beta'])} per {variant['effect_allele'][:12]}" if "beta" in variant else ""
    return f"{name(variant)}\n{place(variant)}\np = {p_value(variant['neg_log_10_p_value'])}{effect}"
