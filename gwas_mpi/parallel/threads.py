"""Whole pieces of work on each of a rank's threads, so that one's reading and writing overlap another's products."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import numba

from gwas_mpi.checkpoints import stop_if_asked

S = TypeVar("S")
T = TypeVar("T")
Submit = Callable[[Callable[[], object]], object]
_BACKLOG = 64
"""Jobs that may wait in the background, each with its data. A batch of traits is no larger."""


def map_on_host(function: Callable[[S], T], items: Sequence[S]) -> list[T]:
    """For work that calls no device and no collective."""
    return list(in_threads((partial(function, item) for item in items), len(items)))


def in_threads(jobs: Iterable[Callable[[], T]], n_jobs: int) -> Iterator[T]:
    """The result of each of `jobs`, in order. Few are taken before they can run.

    An error, or a signal's, lets the jobs that have begun finish.
    """
    n_threads = numba.get_num_threads()
    # Numba's fallback for systems without OpenMP or TBB lets only one thread launch kernels.
    n_workers = 1 if numba.threading_layer() == "workqueue" else min(n_threads, n_jobs)
    if n_workers <= 1:
        for job in jobs:
            stop_if_asked()
            yield job()
        return

    take_share_of_threads = partial(numba.set_num_threads, n_threads // n_workers)
    pool = ThreadPoolExecutor(n_workers, initializer=take_share_of_threads)
    running = deque[Future[T]]()
    most_taken = n_workers + n_workers // 2  # a few spare, so that workers go on while the oldest job is awaited
    try:
        for job in jobs:
            stop_if_asked()
            running.append(pool.submit(job))
            if len(running) > most_taken:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    finally:
        pool.shutdown(cancel_futures=True)


def at_once(job: Callable[[], object]) -> None:
    """The `Submit` that has no other thread."""
    job()


@contextmanager
def in_background(in_order: bool) -> Iterator[Submit]:
    """For writing, which the caller need not wait for. Jobs call no device, collective or threaded kernel.

    All are done when the block ends, however it ends. A job's error is raised at a later job, or at the end.
    """
    if numba.get_num_threads() == 1:
        yield at_once
        return
    waiting = deque[Future[object]]()

    def submit(job: Callable[[], object]) -> None:
        while waiting and (waiting[0].done() or len(waiting) >= _BACKLOG):
            waiting.popleft().result()
        waiting.append(pool.submit(job))

    with ThreadPoolExecutor(1 if in_order else numba.get_num_threads()) as pool:
        yield submit
    for future in waiting:
        future.result()
