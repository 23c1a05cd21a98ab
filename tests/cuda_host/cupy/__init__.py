"""A test double for the parts of CuPy that gwas_mpi uses. Kernels are compiled for the host with emulation.h.

Like CuPy, it refuses to mix host and device arrays. Unlike CuPy, it also checks what a kernel is given: the types of
its arguments, and that arrays are contiguous. Fresh memory is filled with junk.
"""

import ctypes
import hashlib
import operator
import os
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

HEADER = Path(__file__).parents[1] / "emulation.h"
_POINTER_CODES = {"float32": "F", "float64": "D", "int32": "I", "int64": "L"}
_POINTER_CODES |= dict.fromkeys(("uint8", "int8", "int16", "uint16", "uint32", "uint64"), "U")


def _unwrap(value, host_allowed=False):
    if isinstance(value, ndarray):
        return value._data
    if isinstance(value, tuple | list):
        return type(value)(_unwrap(item, host_allowed) for item in value)
    if isinstance(value, np.ndarray) and value.ndim and not host_allowed:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value


def _lift(function):
    def lifted(*arguments, **options):
        result = function(*_unwrap(arguments), **{name: _unwrap(value) for name, value in options.items()})
        return ndarray(np.asarray(result)) if isinstance(result, np.ndarray | np.generic) else result

    return lifted


class ndarray:
    __array_ufunc__ = None

    def __init__(self, data):
        self._data = data

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __len__(self):
        return len(self._data)

    def __getitem__(self, key):
        return ndarray(np.asarray(self._data[_unwrap(key, host_allowed=True)]))

    def __setitem__(self, key, value):
        self._data[_unwrap(key, host_allowed=True)] = _unwrap(value)

    def __bool__(self):
        return bool(self._data)

    __cuda_array_interface__ = property(lambda self: self._data.__array_interface__)
    shape = property(lambda self: self._data.shape)
    dtype = property(lambda self: self._data.dtype)
    T = property(lambda self: ndarray(self._data.T))


for _name in ("astype", "copy", "sum", "max", "min", "any", "argmax", "transpose", "ravel", "reshape", "diagonal"):
    setattr(ndarray, _name, _lift(getattr(np.ndarray, _name)))
for _name in ("add", "sub", "mul", "truediv", "pow", "matmul", "and", "or", "lshift", "rshift"):
    for _form in ("", "r", "i"):
        setattr(ndarray, f"__{_form}{_name}__", _lift(getattr(np.ndarray, f"__{_form}{_name}__")))
for _name in ("neg", "gt", "lt", "ge", "le", "eq", "ne"):
    setattr(ndarray, f"__{_name}__", _lift(getattr(operator, _name)))
_FUNCTIONS = """abs arange ascontiguousarray clip concatenate exp fill_diagonal full log maximum minimum ones rint sqrt
stack take where zeros zeros_like"""
for _name in _FUNCTIONS.split():
    globals()[_name] = _lift(getattr(np, _name))


def empty(shape, dtype):
    data = np.empty(shape, dtype)
    data.view(np.uint8)[...] = 0xFF
    return ndarray(data)


def asarray(array):
    return array if isinstance(array, ndarray) else ndarray(np.array(array))


def asnumpy(array):
    return array._data.copy()


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


class RawModule:
    def __init__(self, code, options):
        names = re.findall(r'extern "C" __global__ void (?:__launch_bounds__\([\d, ]+\)\s+)?([a-z]\w+)\(', code)
        for stem in re.findall(r"(\w+)##", code):
            names += [stem + size for size in re.findall(r"^INSTANCE\((\d+)\)", code, re.MULTILINE)]
        source = HEADER.read_text() + code + "".join(f"EXPORT({name})\n" for name in names)
        flags = [*options, "-O1", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-shared", "-fPIC"]
        flags += os.environ.get("HOST_CUDA_FLAGS", "").split()
        cache = Path(os.environ["HOST_CUDA_CACHE"])
        library = cache / (hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:16] + ".so")
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                built = Path(scratch) / "kernel.so"
                subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", built], input=source.encode(), check=True)
                built.replace(library)
        self._library = ctypes.CDLL(str(library))

    def get_function(self, name):
        launcher = getattr(self._library, f"launch_{name}")

        def launch(grid, block, arguments):
            assert all(type(size) is int and size > 0 for size in (*grid, *block))
            assert all(size < 2**16 for size in grid[1:])
            cells, types = zip(*map(_argument, arguments), strict=True)
            shape = (ctypes.c_uint * 4)(*(*grid, 1, 1)[:3], *block)
            pointers = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
            status = launcher(shape, pointers, "".join(types).encode())
            assert status != 1, f"{name} was given arguments of the wrong types: {''.join(types)}"
            assert status != 2, f"{name} deadlocked"

        return launch


def _argument(value):
    if isinstance(value, ndarray):
        assert value._data.flags.c_contiguous, "a kernel was given a strided array"
        return np.array([value._data.ctypes.data], np.uint64), _POINTER_CODES[value.dtype.name]
    return np.array([value]), {np.int32: "i", np.float32: "f", np.float64: "d"}[type(value)]


cuda = SimpleNamespace(
    Device=lambda _: SimpleNamespace(use=lambda: None),
    runtime=SimpleNamespace(
        CUDARuntimeError=RuntimeError,
        memGetInfo=lambda: (2**34, 2**34),
        deviceSynchronize=lambda: None,
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda _: {"name": b"emulated on the host", "multiProcessorCount": 2},
    ),
)
