"""One GPU as a `Device`: its memory, its copies and its streams."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from math import prod
from typing import Any, TypeVar

import numpy as np

from gwas_mpi.backend.device import Device
from gwas_mpi.backend.layout import Array
from gwas_mpi.errors import GwasError

S = TypeVar("S")
T = TypeVar("T")
EXTRAS = "install the cuda12 or cuda13 extra, as suits the driver"
_COPIES_IN_FLIGHT = 3
"""Enough to keep the bus busy. The host then waits, so that pinned memory stays bounded."""
_MOST_PINNED = 2**24
"""CuPy pins a copy of what it uploads, and keeps that memory. For a larger array this costs more than it gains."""
_DRIVER_OUT_OF_MEMORY = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED")
"""What is raised where the memory is not CuPy's own: for a context, a kernel's code or cuBLAS."""


def why_no_gpu() -> str | None:
    """None if CuPy sees one."""
    try:
        import cupy
    except ImportError:
        return f"CuPy does not load; {EXTRAS}"
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "CuPy sees no GPU"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"CuPy sees no GPU ({error})"


def gpu_names() -> list[str]:
    import cupy

    runtime = cupy.cuda.runtime
    return [runtime.getDeviceProperties(device)["name"].decode() for device in range(runtime.getDeviceCount())]


class Card(Device):
    """The first thread works on the default stream. No other stream waits for that one unless it is told to."""

    def __init__(self, local_rank: int) -> None:
        """A node's ranks take the GPUs that they see in turn."""
        import cupy

        self.xp = cupy
        runtime = cupy.cuda.runtime
        self._number = local_rank % runtime.getDeviceCount()
        properties = runtime.getDeviceProperties(self._number)
        self.description = f"GPU {self._number}, {properties['name'].decode()}"
        self.card = runtime.deviceGetPCIBusId(self._number)
        self._n_multiprocessors = properties["multiProcessorCount"]
        # CuPy keeps freed memory for the stream that had it, so streams are used again.
        self._idle_streams: deque[Any] = deque()
        with self.explaining_errors():
            self._use()

    def _use(self) -> None:
        """Each thread has its own current device, which is at first GPU 0."""
        self.xp.cuda.Device(self._number).use()

    def why_unusable(self) -> str | None:
        """CuPy loads NVRTC and cuBLAS only when they are first needed, so each is tried."""
        for library, attempt in (("NVRTC", lambda x: x + x), ("cuBLAS", lambda x: x @ x)):
            try:
                attempt(self.to_device(np.ones((2, 2), np.float32))).get()
            except Exception as error:  # each version of CuPy raises something else for a missing library
                if self._is_out_of_memory(error):
                    return self._memory_advice()
                cause = (str(error).strip() or type(error).__name__).splitlines()[0]
                return f"{library} does not work for {self.description} ({cause}); {EXTRAS}"
        return None

    def free_memory(self) -> int:
        pool = self.xp.get_default_memory_pool()
        pool.free_all_blocks()
        free = self.xp.cuda.runtime.memGetInfo()[0]
        limit = pool.get_limit()
        return max(0, min(free, limit - pool.total_bytes())) if limit else free

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._is_out_of_memory(error):
                raise GwasError(self._memory_advice()) from error
            raise

    def _is_out_of_memory(self, error: Exception) -> bool:
        if isinstance(error, self.xp.cuda.memory.OutOfMemoryError):
            return True
        return any(name in str(error) for name in _DRIVER_OUT_OF_MEMORY)

    def _memory_advice(self) -> str:
        return (
            f"{self.description} is out of memory; end other programs on it, keep fewer genotypes there with "
            "--memory, share the job among more GPUs, or use --device cpu"
        )

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.xp.empty(shape, dtype)

    def staging(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        self._use()
        count = prod(shape)
        pinned = self.xp.cuda.alloc_pinned_memory(max(1, count) * np.dtype(dtype).itemsize)
        return np.frombuffer(pinned, dtype, count).reshape(shape)

    def to_device(self, array: Array, dtype: Any = None) -> Array:
        if isinstance(array, self.xp.ndarray):
            return self.xp.ascontiguousarray(array, dtype)
        array = np.ascontiguousarray(array, dtype)
        if array.nbytes <= _MOST_PINNED or self.xp.cuda.pinned_memory.is_memory_pinned(array.ctypes.data):
            return self.xp.asarray(array)
        out = self.empty(array.shape, array.dtype)
        out.set(array)  # from pageable memory, the driver returns only when it has read the array
        return out

    def uploads(self, runs: Iterable[tuple[np.ndarray, T]]) -> Iterator[tuple[Array, T]]:
        working = self.xp.cuda.get_current_stream()
        in_flight = deque[tuple[Any, np.ndarray]]()

        def start(staged: np.ndarray, tag: T) -> tuple[Array, T, Any]:
            out = self.empty(staged.shape, staged.dtype)
            copying.wait_event(working.record())  # kernels may still be using what this memory last held
            out.set(staged, copying)
            done = copying.record()
            in_flight.append((done, staged))
            if len(in_flight) > _COPIES_IN_FLIGHT:
                oldest, _ = in_flight[0]
                oldest.synchronize()
                in_flight.popleft()
            return out, tag, done

        with self._borrowed_stream() as copying:
            # Taking them in pairs starts each copy before the array before it is used.
            started: Iterator[Any] = chain((start(staged, tag) for staged, tag in runs), [None])
            for (out, tag, done), _next in pairwise(started):
                working.wait_event(done)
                yield out, tag

    def to_host(self, array: Array) -> np.ndarray:
        return array.get()

    def all_to_host(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        copies = [self.staging(array.shape, array.dtype) for array in arrays]
        for array, copy in zip(arrays, copies, strict=True):
            array.get(out=copy, blocking=False)
        self.wait()
        return copies

    def for_mpi(self, array: Array, direct: bool) -> Array:
        if not direct:
            return self.to_host(array)
        self.wait()  # MPI knows nothing of streams
        return array

    def wait(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        self._use()
        with self._borrowed_stream() as stream, stream:
            yield

    @contextmanager
    def _borrowed_stream(self) -> Iterator[Any]:
        try:
            stream = self._idle_streams.pop()
        except IndexError:
            stream = self.xp.cuda.Stream(non_blocking=True)
        try:
            yield stream
        finally:
            if not stream.done:
                stream.synchronize()
            self._idle_streams.append(stream)

    def map(self, function: Callable[[S], T], items: Sequence[S]) -> list[T]:
        return [function(item) for item in items]
