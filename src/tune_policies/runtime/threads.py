"""Threads that never keep the process from exiting, and that take turns at many small files."""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import Any, TypeVar

from tune_policies import runtime

_R = TypeVar("_R")

MANY_FILES = 200
_LONGEST_WAIT_PER_FILE_S = 0.001
_turn = threading.RLock()


@contextmanager
def in_turn(files: int) -> Iterator[None]:
    """Let one thread at a time go through many files on a disk.

    Side by side they hand over the GIL at each system call, and take three times as long in all.
    The wait is bounded, since the other thread may be stuck on a mount that does not answer.
    """
    is_mine = files >= MANY_FILES and _turn.acquire(timeout=files * _LONGEST_WAIT_PER_FILE_S)
    try:
        yield
    finally:
        if is_mine:
            _turn.release()


class DaemonPool(Executor):
    """A pool of daemon threads.

    Python joins a `ThreadPoolExecutor`'s threads at exit, even one that is stuck on a dead server.
    """

    def __init__(self, max_workers: int, purpose: str = "transfer files") -> None:
        self._limit, self._purpose = max_workers, purpose
        self._work: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, fn: Callable[..., _R], /, *args: Any, **kwargs: Any) -> Future[_R]:
        future: Future[_R] = Future()
        if len(self._threads) < self._limit and (new := runtime.start(self._purpose, self._serve)):
            self._threads.append(new)
        if self._threads:
            self._work.put((future, fn, args, kwargs))
        else:
            _run(future, fn, args, kwargs)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for _ in self._threads:
            self._work.put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def _serve(self) -> None:
        for work in iter(self._work.get, None):
            _run(*work)


def _run(future: Future[Any], fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(fn(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)
