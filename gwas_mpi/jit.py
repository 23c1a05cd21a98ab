"""How every Numba function is compiled, and cached on disk.

Numba's own cache numbers its files through an index, which ranks that start together, perhaps on different CPUs, can
leave pointing at the wrong code. Here a file is named by all that it depends on, and there is no index.
"""

import functools
import hashlib
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching
from numba.core.runtime import rtsys

from gwas_mpi.checkpoints import stop_if_asked

log = logging.getLogger(__name__)


@functools.cache
def _source_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def _backend_hash() -> list[str]:
    """The backend's code and constants end up in other modules' kernels."""
    folder = Path(__file__).with_name("backend")
    leaves = [folder.with_name("streams.py"), folder.with_name("limits.py")]
    return [_source_hash(path) for path in sorted([*leaves, *folder.glob("*.py"), *folder.glob("cpu/*.py")])]


@functools.cache
def _announce() -> None:
    log.info("Compiling kernels for this CPU; later runs will start at once")


class _Cache(caching.FunctionCache):
    def _name_of(self, signature: Any, codegen: Any) -> str:
        sources = (_source_hash(Path(self._py_func.__code__.co_filename)), _backend_hash())
        dependencies = (str(signature), codegen.magic_tuple(), numba.__version__, sys.version, sources)
        digest = hashlib.sha256(repr(dependencies).encode()).hexdigest()
        return f"{self._impl.filename_base}.{digest[:20]}.nbc"

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            data = self._cache_file._load_data(self._name_of(signature, context.codegen()))
        except Exception:  # absent, or cut short by a crash; either way it is compiled again
            stop_if_asked()  # compiling them all takes minutes
            _announce()
            return None
        rtsys.initialize(context)  # all that loaded code needs; the compiler's tables would take 0.3 s
        return self._impl.rebuild(context, data)

    def save_overload(self, signature: Any, result: Any) -> None:
        if self._impl.check_cachable(result):
            with suppress(OSError):  # a full disk costs only the next run's time
                self._impl.locator.ensure_cache_path()
                name = self._name_of(signature, result.codegen)
                self._cache_file._save_data(name, self._impl.reduce(result))


def _compiled(function: Callable[..., Any], **options: bool) -> Any:
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", **options)
    # Numba tries NUMBA_CACHE_DIR, the package's folder and the user's cache folder, and raises if none can be written.
    with suppress(RuntimeError):
        dispatcher._cache = _Cache(function)
    return dispatcher


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles `function` on first use, and caches it on disk."""
    return _compiled(function)


def parallel_kernel(function: Callable[..., Any]) -> Any:
    """A `kernel` whose `numba.prange` loops are threaded."""
    return _compiled(function, parallel=True)


def fast_kernel(function: Callable[..., Any]) -> Any:
    """A `kernel` that may reorder floating-point sums, so that they vectorise. It must meet no NaN or infinity."""
    return _compiled(function, fastmath=True)
