"""Telling codes for a missing value, such as -999, from measurements.

A floor, a ceiling or a heap of rounded values is repeated too, but has the other values close beside it.
"""

import re

import numpy as np

_CODE = re.compile(r"9+|9+[78]|8{2,}|7{2,}|6{3,}|9{2,}\.9+")
"""Without its sign, as questionnaires and statistics packages have them."""
_MOST_CODES = 6
"""At one end of a column. UK Biobank's fields have up to four."""
_REPEATED = 5
"""A code that is rarer than this must be `_FAR` ranges of the other values away."""
_FAR = 3
_TAIL = 20
"""A gap is measured against the spread of at least so many values beside it."""
_MANY_LEVELS = 10
_SPIKE = 10
"""Among whole numbers, a code is this many times as common as any other value."""
_INNER_CODES = (-1, -3, -7)
"""UK Biobank's, which a centred trait hides among its values."""


def is_code(value: float) -> bool:
    return bool(_CODE.fullmatch(f"{abs(value):.12g}"))


def suspected_codes(values: np.ndarray, may_be_binary: bool = False) -> list[float]:
    """The values that are probably codes, in ascending order. `values` may hold NaN."""
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if levels.tolist() == [-1, 0, 1]:  # a scale, unless a trait has few at -1
        return [-1.0] if may_be_binary and 2 * counts[0] < counts[1:].min() else []
    if len(levels) < 2 or np.array_equal(levels, -levels[::-1]):
        return []
    negative = levels[levels < 0]
    is_signed = len(negative) > _MOST_CODES or (negative % 1 != 0).any()
    low = [
        is_code(level) or (not is_signed if level >= -9 else level % 1 == 0 and count >= _REPEATED)
        for level, count in zip(negative[:_MOST_CODES], counts, strict=False)
    ]
    # 7 and 8 are codes only beside 9.
    high = [level > 0 and (is_code(level) or (level in (7, 8) and 9 in levels)) for level in levels[::-1][:_MOST_CODES]]
    n_low = [*low, False].index(False)
    n_high = [*high, False].index(False)
    inner = levels[n_low : len(levels) - n_high].tolist()
    if inner in ([0, 1], [1, 2]) and (np.diff(levels) > 1).any():
        return [level for level in levels.tolist() if level not in inner]
    # Each end is judged without the other's codes, which would widen the range.
    top = len(levels) - _n_apart(levels[n_low:], counts[n_low:], n_high)
    bottom = _n_apart(-levels[:top][::-1], counts[:top][::-1], n_low)
    if n_low and not is_signed and (bottom or _lacks_other_negatives(levels[:top], counts[:top])):
        bottom = n_low
    if not bottom and levels[0] == -9 and levels[1] >= 0 and len(levels) > 2:
        bottom = 1  # PLINK's code, even once
    spikes = _spikes(levels[bottom:top], counts[bottom:top])
    return [*levels[:bottom].tolist(), *spikes, *levels[top:].tolist()]


def _n_apart(levels: np.ndarray, counts: np.ndarray, n_possible: int) -> int:
    """How many of the last `n_possible` of the ascending `levels` lie beyond a gap."""
    for n in range(min(n_possible, len(levels) - 1), 0, -1):
        rest = levels[:-n]
        gap = levels[-n] - rest[-1]
        count = counts[-n:].sum()
        if len(rest) == 1:
            is_apart = abs(rest[0]) <= 2 and levels[-n] >= 9
        elif count < _REPEATED:
            is_apart = gap > _FAR * (rest[-1] - rest[0])
        else:
            # Had the values beyond the gap been measured, as many again would lie about as far below it.
            depth = np.searchsorted(np.cumsum(counts[:-n][::-1]), max(count, _TAIL))
            spread = rest[-1] - rest[::-1][min(depth, len(rest) - 1)]
            step = np.diff(rest[-4:]).max()
            is_apart = gap > spread and gap >= 2 * step
        if is_apart:
            return n
    return 0


def _lacks_other_negatives(levels: np.ndarray, counts: np.ndarray) -> bool:
    """Whether a few whole numbers below 0 are repeated, in a column that does not count down to them."""
    rest = levels[levels >= 0]
    if len(rest) <= _MANY_LEVELS or counts[levels < 0].max() < _REPEATED:
        return False
    is_alone = (np.diff(levels) > np.diff(rest).min()) & (levels[:-1] < 0) & (counts[:-1] >= _REPEATED)
    return bool((rest % 1 != 0).any() or is_alone.any())


def _spikes(levels: np.ndarray, counts: np.ndarray) -> list[float]:
    """Codes among the other values, which are far more common than any of those."""
    repeated = np.flatnonzero((counts >= _REPEATED) & (levels % 1 == 0))
    whole = repeated[(levels[repeated] < 0) | (levels[repeated] >= 999)]
    codes = [i for i in whole.tolist() if is_code(levels[i]) or levels[i] in _INNER_CODES]
    if not codes or len(codes) == len(levels):
        return []
    most = np.delete(counts, codes).max()
    least = _SPIKE * most if (levels % 1 == 0).all() else 2 + 2 * most
    spikes = [i for i in codes if counts[i] > least]
    is_inner = any(0 < i < len(levels) - 1 for i in spikes)
    return levels[spikes].tolist() if is_inner else []
