"""For algebra that is written once, and runs wherever its arrays are: on the host, or on a GPU."""

import sys
from typing import Any

import numpy as np

from gwas_mpi.backend.layout import Array

_CACHED_CELLS = 2**15
"""A few float64 arrays of this size fit in a core's own cache."""
_LEAST_RUN = 1024
"""On fewer samples, NumPy's calls cost more than their work."""


def is_on_host(array: Array) -> bool:
    return isinstance(array, np.ndarray | np.generic)


def namespace(array: Array) -> Any:
    """NumPy or CuPy, whichever made `array`."""
    return np if is_on_host(array) else sys.modules["cupy"]


def on_host(array: Array) -> np.ndarray:
    """`array` itself, or a copy from the GPU, for which the host must wait."""
    return array if is_on_host(array) else array.get()


def cached_runs(rows: Array) -> list[slice]:
    """Runs of samples, short enough that what is made from `rows` stays in a CPU's cache. A GPU takes all at once."""
    size = max(_LEAST_RUN, _CACHED_CELLS // max(1, len(rows))) if is_on_host(rows) else rows.shape[1]
    return [slice(start, start + size) for start in range(0, rows.shape[1], size)]
