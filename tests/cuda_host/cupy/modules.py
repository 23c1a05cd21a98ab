"""CUDA sources, compiled with g++ and launched on the host."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np

from . import machine
from .arrays import _launch, ndarray

HEADER = Path(__file__).parents[1] / "emulation.h"
_POINTER_CODES = {"float32": "F", "float64": "D", "int32": "I", "int64": "L"}
_POINTER_CODES |= dict.fromkeys(("uint8", "int8", "int16", "uint16", "uint32", "uint64"), "U")
_SCALAR_CODES = {np.int32: "i", np.float32: "f", np.float64: "d"}
_FAULTS = {1: "was given arguments of the wrong types", 2: "deadlocked", 3: "used a misaligned address"}


class RawModule:
    def __init__(self, code, options):
        self._code, self._options = code, options

    @cached_property
    def _library(self):
        code = self._code
        names = re.findall(r'extern "C" __global__ void (?:__launch_bounds__\([\d, ]+\)\s+)?([a-z]\w+)\(', code)
        for stem in re.findall(r"(\w+_)##", code):
            names += [stem + size for size in re.findall(r"^INSTANCE\((\d+)\)", code, re.MULTILINE)]
        source = HEADER.read_text() + code + "".join(f"EXPORT({name})\n" for name in names)
        flags = [*self._options, "-O1", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-fsanitize=alignment"]
        flags += ["-shared", "-fPIC", "-Wl,-Bsymbolic", *os.environ.get("HOST_CUDA_FLAGS", "").split()]
        cache = Path(os.environ["HOST_CUDA_CACHE"])
        library = cache / (hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:16] + ".so")
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                built = Path(scratch) / "kernel.so"
                subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", built], input=source.encode(), check=True)
                built.replace(library)
        return ctypes.CDLL(str(library))

    def get_function(self, name):
        machine.require("nvrtc")
        launcher, writes = (getattr(self._library, f"{prefix}_{name}") for prefix in ("launch", "writes"))

        def launch(grid, block, arguments):
            assert all(type(size) is int and size > 0 for size in (*grid, *block))
            assert all(size < 2**16 for size in grid[1:])
            cells, types = zip(*map(_argument, arguments), strict=True)
            arrays = [(i, value) for i, value in enumerate(arguments) if isinstance(value, ndarray) and value.size]
            _launch([array for _, array in arrays], [array for i, array in arrays if writes(i)])
            shape = (ctypes.c_uint * 4)(*(*grid, 1, 1)[:3], *block)
            pointers = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
            with machine.lock:  # the emulation's threads and shared memory are static
                status = launcher(shape, pointers, "".join(types).encode())
            assert not status, f"{name}({''.join(types)}) {_FAULTS[status]}"

        return launch


def _argument(value):
    """A card would take any scalar's bytes as they are, whatever the kernel expects."""
    if isinstance(value, ndarray):
        assert value._data.flags.c_contiguous, "a kernel was given a strided array"
        return np.array([value._data.ctypes.data], np.uint64), _POINTER_CODES[value.dtype.name]
    assert type(value) in _SCALAR_CODES, f"a kernel was given a {type(value).__name__}"
    return np.array([value]), _SCALAR_CODES[type(value)]
