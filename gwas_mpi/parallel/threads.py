"""Whole pieces of work on each of a rank's threads, so that one's reading and writing overlap another's products."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numba

S = TypeVar("S")
T = TypeVar("T")


def map_on_host(function: Callable[[S], T], items: Sequence[S]) -> list[T]:
    """For work that calls no device and no collective."""
    return list(in_threads((partial(function, item) for item in items), len(items)))


def in_threads(jobs: Iterable[Callable[[], T]], n_jobs: int, start: Callable[[], None] = lambda: None) -> Iterator[T]:
    """The result of each of `jobs`, in order. Few are taken before they can run. `start` readies a new thread.

    An error, or a signal's, lets the jobs that have begun finish.
    """
    n_threads = numba.get_num_threads()
    # Numba's fallback for systems without OpenMP or TBB lets only one thread launch kernels.
    n_workers = 1 if numba.threading_layer() == "workqueue" else min(n_threads, n_jobs)
    if n_workers <= 1:
        yield from (job() for job in jobs)
        return

    def ready() -> None:
        numba.set_num_threads(n_threads // n_workers)
        start()

    pool, running = ThreadPoolExecutor(n_workers, initializer=ready), deque[Future[T]]()
    try:
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) > n_workers + n_workers // 2:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    finally:
        pool.shutdown(cancel_futures=True)
