"""A test double for the parts of CuPy that gwas_mpi uses. Kernels are compiled for the host with emulation.h.

It computes at once, but refuses what a card would get wrong: host and device arrays mixed, arrays of two devices mixed,
a stream that did not wait for another, and a kernel's arguments of the wrong type or alignment. Fresh memory is junk.

    HOST_CUDA_CACHE       the folder for compiled kernels
    HOST_CUDA_FLAGS       more options for g++
    HOST_CUDA_MEMORY      the bytes of each device; 16 GiB by default
    HOST_CUDA_DEVICES     how many the node has, of which CUDA_VISIBLE_DEVICES may hide some
    HOST_CUDA_MISSING     nvrtc or cublas, which then does not load

`counters` tallies launches, allocations, syncs, and bytes each way; `devices` have their live and peak bytes.
"""

from types import SimpleNamespace

from . import arrays, machine
from .arrays import asarray, empty, ndarray
from .machine import counters, devices
from .modules import RawModule

__all__ = ["RawModule", "asarray", "counters", "cuda", "devices", "empty", "get_default_memory_pool", "ndarray"]
globals().update(arrays.FUNCTIONS)


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None, get_limit=lambda: 0)


cuda = SimpleNamespace(
    Device=lambda number: devices[number],
    Stream=machine.Stream,
    get_current_stream=machine.current_stream,
    alloc_pinned_memory=machine.alloc_pinned_memory,
    pinned_memory=SimpleNamespace(is_memory_pinned=lambda address: machine.pinned_at(address) is not None),
    memory=SimpleNamespace(OutOfMemoryError=machine.OutOfMemoryError),
    runtime=SimpleNamespace(
        CUDARuntimeError=RuntimeError,
        memGetInfo=lambda: machine.current_device().memory_info(),
        getDeviceCount=lambda: len(devices),
        deviceGetPCIBusId=lambda number: devices[number].bus_id,
        getDeviceProperties=lambda _: {"name": b"emulated on the host", "multiProcessorCount": 2},
    ),
)
