"""Device arrays: NumPy's, behind a wall."""

import operator

import numpy as np

from . import machine
from .machine import Block, counters, current_stream


def _unwrap(value, found, host_allowed=False):
    """Adds the device arrays within `value` to `found`."""
    if isinstance(value, ndarray):
        found.append(value)
        return value._data
    if isinstance(value, tuple | list):
        return type(value)(_unwrap(item, found, host_allowed) for item in value)
    if isinstance(value, np.ndarray) and value.ndim and not host_allowed:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value


def _launch(read, written):
    counters["launches"] += 1
    current_stream().run([array._block for array in read], [array._block for array in written])


def _result(data, inputs):
    """A view of one of `inputs`, which costs nothing, or a new array and the kernel that fills it."""
    for array in inputs:
        if data is array._data or (data.base is not None and np.may_share_memory(data, array._data)):
            return ndarray(data, array._block)
    out = ndarray(data)
    _launch(inputs, [out])
    return out


def _lift(function, library="nvrtc", in_place=False, waits=False):
    """If it `waits`, the size of the result depends on the data, and CuPy has to ask the device for it."""

    def lifted(*arguments, **options):
        machine.require(library)
        inputs, target = [], arguments[0] if in_place else options.get("out")
        result = function(*_unwrap(arguments, inputs), **{k: _unwrap(v, inputs) for k, v in options.items()})
        if target is not None:
            _launch(inputs, [target])
            return target
        if waits:
            current_stream().synchronize()
        return result if result is NotImplemented else _result(np.asarray(result), inputs)

    return lifted


def _index(key, inputs):
    key = _unwrap(key, inputs, host_allowed=True)
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, np.ndarray) and part.dtype == bool:
            current_stream().synchronize()
    return key


class ndarray:
    __array_ufunc__ = None

    def __init__(self, data, block=None):
        self._data, self._block = data, block or Block(data.nbytes)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __len__(self):
        return len(self._data)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        inputs = [self]
        key = _index(key, inputs)
        parts = key if isinstance(key, tuple) else (key,)
        # With a last ellipsis, one element is a view too.
        return _result(self._data[key if any(part is ... for part in parts) else (*parts, ...)], inputs)

    def __setitem__(self, key, value):
        inputs = []
        self._data[_index(key, inputs)] = _unwrap(value, inputs)
        _launch(inputs, [self])

    def get(self, out=None, blocking=True):
        stream, data = current_stream(), self._data.copy()
        out = np.empty_like(data) if out is None else out
        assert (out.shape, out.dtype) == (data.shape, data.dtype)
        counters["bytes down"] += data.nbytes
        counters["rows down", data.shape[-1:]] += data.size // max(1, *data.shape[-1:], 1)
        stream.run([self._block])
        stream.when_finished(lambda: np.copyto(out, data))
        if blocking:
            stream.synchronize()
        return out

    def set(self, array, stream=None):
        assert (array.shape, array.dtype, self._data.flags.c_contiguous) == (self.shape, self.dtype, True)
        stream = stream or current_stream()
        self._copy_in(array, stream)
        if (buffer := machine.pinned_at(array.ctypes.data)) is not None:
            machine.watch_upload(stream, buffer)

    def _copy_in(self, array, stream):
        counters["bytes up"] += array.nbytes
        counters["rows up", array.shape[-1:]] += array.size // max(1, *array.shape[-1:], 1)
        stream.run(written=[self._block])
        self._data[...] = array

    @property
    def __cuda_array_interface__(self):
        """For MPI, which knows nothing of streams."""
        assert machine.Stream(True).follows(*self._block.writer), "MPI was given memory that may still be in use"
        return self._data.__array_interface__

    T = property(lambda self: ndarray(self._data.T, self._block))


for _name in ("shape", "dtype", "size", "ndim", "nbytes"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_data.{_name}")))
for _kind in (bool, int, float):
    setattr(ndarray, f"__{_kind.__name__}__", lambda self, kind=_kind: kind(self.get()))
_METHODS = "all any argmax astype copy diagonal max mean min ravel reshape std sum transpose var view"
for _name in _METHODS.split():
    setattr(ndarray, _name, _lift(getattr(np.ndarray, _name)))
for _name in ("add", "sub", "mul", "truediv", "mod", "pow", "matmul", "and", "or", "lshift", "rshift"):
    _library = "cublas" if _name == "matmul" else "nvrtc"
    for _form in ("", "r", "i"):
        _method = getattr(np.ndarray, f"__{_form}{_name}__")
        setattr(ndarray, f"__{_form}{_name}__", _lift(_method, _library, in_place=_form == "i"))
for _name in ("neg", "invert", "gt", "lt", "ge", "le", "eq", "ne"):
    setattr(ndarray, f"__{_name}__", _lift(getattr(operator, _name)))
_NAMES = """abs arange ascontiguousarray broadcast_to clip concatenate count_nonzero einsum exp full isfinite isnan log
log1p maximum minimum ones partition rint sqrt square stack subtract take where zeros zeros_like"""
FUNCTIONS = {name: _lift(getattr(np, name)) for name in _NAMES.split()}
FUNCTIONS["flatnonzero"] = _lift(np.flatnonzero, waits=True)


def empty(shape, dtype):
    data = np.empty(shape, dtype)
    data.reshape(-1).view(np.uint8)[...] = 0xFF
    return ndarray(data)


def asarray(array):
    """CuPy itself keeps the source, or a copy, until it has been read."""
    if isinstance(array, ndarray):
        return array
    array = np.asarray(array)
    out = ndarray(np.empty_like(array))
    out._copy_in(array, current_stream())
    return out
