"""Numbers as they are written in any locale."""

import pyarrow as pa
import pyarrow.compute as pc

NUMBER = r"^[-+−]?[\d.,'’ \x{a0}\x{202f}]*\d[.,]?([eE][-+]?\d+)?%?$"  # noqa: RUF001
"""What a person means as a number, so that a column of them is refused rather than taken for words."""
_SPACER = r"['’ \x{a0}\x{202f}]"  # noqa: RUF001
"""Between thousands, in Switzerland and France."""
_GLANCE = 100
"""Cells that are matched first, since they usually settle the matter."""


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return all(
        pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py() for part in (cells[:_GLANCE], cells)
    )


def _is_written_with(cells: pa.Array, decimal: str, thousands: str) -> bool:
    grouped = rf"[1-9]\d?\d?(([{thousands}]|{_SPACER})\d\d\d)+"
    return _all_match(cells, rf"^[-+−]?(\d*|{grouped})([{decimal}]\d*)?([eE][-+]?\d+)?$")  # noqa: RUF001


def ambiguous_cell(cells: pa.Array, delimiter: str) -> int | None:
    """The first cell like 1,234 or 1.234, if nothing in its column or the `delimiter` says which mark that is."""
    if not _all_match(cells, r"^[-+]?(\d+|[1-9]\d?\d?[.,]\d\d\d)$"):
        return None
    usual, unusual = ",." if delimiter == ";" else ".,"
    if (row := pc.index(pc.match_substring(cells, unusual), True).as_py()) >= 0:
        return row
    # Thousands would leave the smaller numbers bare. Excel's tabs go with either decimal mark, but mostly with a point.
    is_marked = pc.match_substring(cells, usual)
    bare = pc.unique(cells.filter(pc.invert(is_marked))).to_pylist()
    is_doubtful = bool(bare) if delimiter == ";" else delimiter == "\t" and sum(len(cell) == 3 for cell in bare) > 2
    row = pc.index(is_marked, True).as_py()
    if not is_doubtful or row < 0 or any(len(cell.lstrip("+-")) > 3 for cell in bare):
        return None
    return row


def with_points(cells: pa.Array, delimiter: str) -> pa.Array:
    """With decimal points and no marks between thousands; or as they are, unless all are written one way."""
    for decimal, thousands in (",.", ".,") if delimiter == ";" else (".,", ",."):
        if _is_written_with(cells, decimal, thousands):
            cells = pc.replace_substring_regex(cells, f"[{thousands}]|{_SPACER}", "")
            return pc.replace_substring(pc.replace_substring(cells, decimal, "."), "−", "-")  # noqa: RUF001
    return cells
