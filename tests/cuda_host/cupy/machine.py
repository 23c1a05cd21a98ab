"""Devices, their memory and their streams.

Each stream counts its operations, and knows how far the others had come when it last waited for them. Memory remembers
who wrote it, so a missing wait is an error however the threads happen to run.
"""

import ctypes
import os
import threading
import weakref
import zlib
from collections import Counter

counters = Counter()
lock = threading.RLock()
_thread = threading.local()
_pinned = weakref.WeakValueDictionary()
_late_errors = []


class OutOfMemoryError(MemoryError):
    pass


class RaceError(AssertionError):
    pass


def require(library):
    if os.environ.get("HOST_CUDA_MISSING") == library:
        raise ImportError(f"lib{library}.so.13: cannot open shared object file: No such file or directory")


class Event:
    def __init__(self, seen):
        self.seen = seen

    def synchronize(self):
        counters["event waits"] += 1
        self.complete()

    def complete(self):
        with lock:
            for stream, clock in self.seen.items():
                stream.finish(clock)


class Stream:
    def __init__(self, non_blocking, device=None):
        assert non_blocking, "streams that wait for the default one by themselves are not emulated"
        self.device, self.seen, self._finished, self._at_finish = device or current_device(), Counter(), 0, []

    def __enter__(self):
        self._outer, _thread.stream = getattr(_thread, "stream", None), self
        return self

    def __exit__(self, *_):
        _thread.stream = self._outer

    @property
    def done(self):
        return self._finished == self.seen[self]

    def record(self):
        return Event(self.seen.copy())

    def wait_event(self, event):
        self.seen |= event.seen

    def synchronize(self):
        counters["syncs"] += 1
        self.record().complete()

    def follows(self, other, clock):
        return clock <= max(self.seen[other], other._finished)

    def run(self, read=(), written=()):
        """Notes one operation on these blocks of memory."""
        with lock:
            if _late_errors:
                raise RaceError(_late_errors.pop())
            self.seen[self] += 1
            for block in (*read, *written):
                if block.device is not self.device or current_device() is not self.device:
                    raise ValueError("The device where the array resides is different from the current device")
                if not self.follows(*block.writer):
                    raise RaceError("a stream uses memory that another may still be writing")
                block.users[self] = self.seen[self]
            for block in written:
                block.writer = self, self.seen[self]

    def when_finished(self, action):
        """Calls `action` only once the host has waited for the last operation."""
        with lock:
            self._at_finish.append((self.seen[self], action))

    def finish(self, clock):
        self._finished = max(self._finished, clock)
        while self._at_finish and self._at_finish[0][0] <= clock:
            self._at_finish.pop(0)[1]()


class Device:
    def __init__(self, slot):
        self.bus_id, self.size = f"0000:{slot:02X}:00.0", int(os.environ.get("HOST_CUDA_MEMORY", 2**34))
        self.live = self.peak = 0
        self.has_context, self.default_stream = False, Stream(True, self)

    def use(self):
        _thread.device = self

    def memory_info(self):
        return self.size - self.live, self.size


class Block:
    """An allocation. As in CuPy's pool, its stream may still be using the memory for whatever it held before."""

    def __init__(self, n_bytes):
        self.device, self.stream, self.users, self.n_bytes = current_device(), current_stream(), {}, 0
        n_bytes = -(-n_bytes // 512) * 512
        with lock:
            if self.device.live + n_bytes > self.device.size:
                raise OutOfMemoryError(f"Out of memory allocating {n_bytes:,} bytes")
            self.n_bytes, self.device.has_context = n_bytes, True
            self.device.live += n_bytes
            self.device.peak = max(self.device.peak, self.device.live)
            self.writer = self.stream, self.stream.seen[self.stream]
            counters["allocations"] += 1

    def __del__(self):
        with lock:
            self.device.live -= self.n_bytes
            if not all(self.stream.follows(*use) for use in self.users.items()):
                _late_errors.append("memory went back to its pool while another stream may still have been using it")


def alloc_pinned_memory(n_bytes):
    current_device().has_context = True
    buffer = (ctypes.c_uint8 * n_bytes)()
    ctypes.memset(buffer, 0xFF, n_bytes)
    with lock:
        _pinned[ctypes.addressof(buffer)] = buffer
    return buffer


def pinned_at(address):
    with lock:
        return next((buffer for start, buffer in _pinned.items() if 0 <= address - start < len(buffer)), None)


def watch_upload(stream, buffer):
    """A copy from pinned memory goes on after the call, so the buffer must live, unchanged, until it is awaited."""
    alive, checksum = weakref.ref(buffer), zlib.crc32(buffer)

    def check():
        if alive() is None or zlib.crc32(alive()) != checksum:
            raise RaceError("a pinned buffer was freed or changed while a copy may still have been reading it")

    stream.when_finished(check)


def current_device():
    return getattr(_thread, "device", devices[0])


def current_stream():
    return getattr(_thread, "stream", None) or current_device().default_stream


def _visible_slots():
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [int(slot) for slot in listed.split(",")]
    return range(int(os.environ.get("HOST_CUDA_DEVICES", 1)))


devices = [Device(slot) for slot in _visible_slots()]
