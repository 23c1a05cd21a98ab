"""Compiles the kernels in kernels/ on first use, and launches them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gwas_mpi.backend.cuda.card import Card
from gwas_mpi.backend.cuda.source import OPTIONS, kernel_source
from gwas_mpi.errors import GwasError

THREADS = 128
"""In every block; the kernels are written for this many."""
WARPS = THREADS // 32
"""In every block."""
_BLOCKS_TO_FILL = 4
"""Blocks a multiprocessor at which the card counts as full."""
_LEAST_SPAN = 4
"""Chunks a block. With fewer there are more blocks, but each spends more of its time on adding up its sums."""
_INTEGERS = (int, np.integer, np.bool_)
"""Flags are among them, since the kernels take those as int."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class Launcher(Card):
    def __init__(self, local_rank: int) -> None:
        super().__init__(local_rank)
        self._kernels: dict[str, Any] = {}
        self._modules: dict[str, Any] = {}

    def _span(self, grid: tuple[int, int], n_chunks: int, most: int) -> int:
        """Chunks of samples a block. Few variants would leave the card idle, so samples are split until it is full."""
        n_splits = max(1, _BLOCKS_TO_FILL * self._n_multiprocessors // max(1, grid[0] * grid[1]))
        return min(max(ceil_div(n_chunks, n_splits), _LEAST_SPAN), most)

    def _kernel(self, file: str, name: str | None = None, *, grid: tuple[int, ...]) -> Callable[..., None]:
        """A function that launches the kernel `name` of kernels/`file`.cu, by default the one named as the file is.

        Every integer goes as int32, and one that does not fit raises OverflowError. An empty grid launches nothing.
        """
        name = name or file
        kernel = self._kernels.get(name) or self._compile(file, name)

        def launch(*arguments: Any) -> None:
            if all(grid):
                values = [np.int32(int(value)) if isinstance(value, _INTEGERS) else value for value in arguments]
                kernel(tuple(map(int, grid)), (THREADS,), tuple(values))

        return launch

    def _compile(self, file: str, name: str) -> Any:
        if file not in self._modules:
            self._modules[file] = self.xp.RawModule(code=kernel_source(file), options=OPTIONS)
        try:
            with self.explaining_errors():
                self._kernels[name] = self._modules[file].get_function(name)
        except GwasError:
            raise
        except Exception as error:  # too old a driver and too old a card raise differently
            raise GwasError(f"{file}.cu does not compile for {self.description} ({error}); use --device cpu") from error
        return self._kernels[name]
