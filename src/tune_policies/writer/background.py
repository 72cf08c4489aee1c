"""Threads that retry their work, and the bounded wait for them."""

import errno
import os
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from tune_policies.rules import arguments
from tune_policies.stores.local import is_held_open
from tune_policies.text import Once, cause, log, size

_T = TypeVar("_T")

_PATIENCE = "TUNE_POLICIES_WAIT_SECONDS"
_LONGEST_PAUSE_S = 15.0
_REPORT_EVERY_S = 5.0
_REST_FACTOR = 10
_LONGEST_COPY_REST_S = 15.0
# One flush or one request shows no progress from outside, so work that is not failing gets longer.
_SILENCE_FACTOR = 10
_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOENT)


class _Abandoned(Exception):
    pass


def patience() -> float:
    """How many seconds the end of a run waits for work that is getting nowhere."""
    text = os.environ.get(_PATIENCE, "60")
    try:
        return arguments.number("tune-policies", _PATIENCE, float(text), 0)
    except ValueError:
        arguments.refuse("tune-policies", _PATIENCE, "a number of seconds", text)


class TaskGroup:
    """Workers that wake each other, and so must be waited for together."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.workers: list[Task] = []
        self.closing = False
        self._patience = patience()

    def close(self) -> None:
        """Wait until each worker is idle or has stopped getting anywhere."""
        reported = time.monotonic()
        with self.changed:
            self.closing = True
            for worker in self.workers:
                worker.hurry()
            while busy := [worker for worker in self.workers if worker.busy]:
                for worker in busy:
                    if worker.is_hopeless(self._patience):
                        worker.abandoned = True
                if time.monotonic() - reported >= _REPORT_EVERY_S:
                    reported = time.monotonic()
                    log.info("Waiting to %s.", "; to ".join(w.status() for w in busy))
                self.changed.wait(0.05)


class Task:
    """Runs `step` off the caller's thread whenever woken, and again after a failure.

    `step` does whatever is outstanding. It may return seconds after which it wants another turn.
    After a turn the worker rests for a multiple of the time that it took, up to `longest_rest_s`,
    so that a burst of bests, most of them soon displaced, does not take the machine from training.
    """

    def __init__(
        self,
        tasks: TaskGroup,
        task: str,
        step: Callable[[], float | None],
        longest_rest_s: float = 0,
    ) -> None:
        self.task = task
        self.error: Exception | None = None
        self.abandoned = False
        self.expected = 0
        self._tasks, self._step = tasks, step
        self._once = Once()
        self._longest_rest_s, self._rested_at = longest_rest_s, 0.0
        self._running = False
        self._due: float | None = None
        self._failures = 0
        self._advanced = time.monotonic()
        self._moved = self._most_moved = 0
        tasks.workers.append(self)

    @property
    def busy(self) -> bool:
        return self._running and not self.abandoned

    def wake(self) -> None:
        with self._tasks.changed:
            if self._due is None or not self._failures:
                self._due = 0.0
            if not self._running and not self.abandoned:
                self._running, self._advanced = True, time.monotonic()
                threading.Thread(target=self._loop, name="tune-policies", daemon=True).start()
            self._tasks.changed.notify_all()

    def hurry(self) -> None:
        self._failures, self._advanced = 0, time.monotonic()
        if self._due is not None:
            self.wake()

    def progress(self, count: int) -> None:
        """Count bytes moved. Only an attempt that gets further than the last is an advance."""
        if self.abandoned:
            raise _Abandoned
        self._moved += count
        if self._moved > self._most_moved:
            self._most_moved, self._advanced = self._moved, time.monotonic()

    def is_hopeless(self, patience_s: float) -> bool:
        error = self.error
        if getattr(error, "errno", None) in _LASTING and error and not is_held_open(error):
            patience_s = 0 if self._failures >= 2 else patience_s
        stalled_s = time.monotonic() - self._advanced
        return stalled_s > (patience_s if error else patience_s * _SILENCE_FACTOR)

    def status(self) -> str:
        if self.error is not None:
            return f"{self.task} (retrying after: {cause(self.error)})"
        if self.expected:
            moved = min(self._moved, self.expected)
            return f"{self.task} ({size(moved)} of {size(self.expected)})"
        return self.task

    def _loop(self) -> None:
        while self._await_turn():
            self._moved, started = 0, time.monotonic()
            try:
                pause = self._step()
            except _Abandoned:
                continue
            except Exception as error:
                pause = self._failed(error)
            else:
                if self.error is not None and self._once.said:
                    log.info("It is possible again to %s.", self.task)
                self.error, self._failures, self._most_moved = None, 0, 0
                now = self._advanced = time.monotonic()
                self._rested_at = now + min((now - started) * _REST_FACTOR, self._longest_rest_s)
            with self._tasks.changed:
                if pause is not None and (self._due is None or self._failures):
                    # A step's own wish to wait lapses at the end of the run.
                    hurried = self._tasks.closing and not self._failures
                    self._due = 0.0 if hurried else time.monotonic() + pause

    def _failed(self, error: Exception) -> float:
        self.error = error
        self._failures += 1
        if not self.abandoned:
            self._once.warn(
                "failure",
                "Could not %s: %s. Training goes on, what is stored stays, and this is retried.",
                self.task,
                cause(error),
            )
        longest = 1.0 if self._tasks.closing else _LONGEST_PAUSE_S
        return min(0.05 * 2.0 ** min(self._failures, 10), longest)

    def _await_turn(self) -> bool:
        with self._tasks.changed:
            while self._due is not None and not self.abandoned:
                due = self._due if self._tasks.closing else max(self._due, self._rested_at)
                if (wait := due - time.monotonic()) <= 0:
                    self._due = None
                    return True
                self._tasks.changed.wait(wait)
            self._running = False
            self._tasks.changed.notify_all()
            return False


class Follower(Generic[_T]):
    """Delivers the newest thing offered. Those offered while it was busy are skipped."""

    def __init__(
        self,
        tasks: TaskGroup,
        task: str,
        deliver: Callable[[_T, Task], None],
        released: Callable[[], None],
    ) -> None:
        self.worker = Task(tasks, task, self._step, _LONGEST_COPY_REST_S)
        self._deliver, self._released = deliver, released
        self._lock = threading.Lock()
        self._next: _T | None = None
        self._current: _T | None = None
        self._offers = 0
        self._behind_since: float | None = None

    def offer(self, item: _T) -> None:
        with self._lock:
            self._next = item
            self._offers += 1
            self._behind_since = self._behind_since or time.monotonic()
        self.worker.wake()

    def in_use(self) -> list[_T]:
        with self._lock:
            return [item for item in (self._current, self._next) if item is not None]

    @property
    def lag_s(self) -> float:
        since = self._behind_since
        return 0.0 if since is None else time.monotonic() - since

    def _step(self) -> None:
        with self._lock:
            item = self._current = self._next
            offers = self._offers
        if item is None:
            return
        started = time.monotonic()
        try:
            self._deliver(item, self.worker)
            with self._lock:
                if self._offers == offers:
                    self._next = None
                self._behind_since = None if self._next is None else started
        finally:
            with self._lock:
                self._current = None
            self._released()
