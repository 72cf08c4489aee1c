"""A background task that keeps something up to date with the head of the ranking."""

import threading
from collections.abc import Callable

from tune_policies import runtime
from tune_policies.core.records.types import Top
from tune_policies.experiment.writer.background import Task, TaskGroup
from tune_policies.experiment.writer.in_use import InUse
from tune_policies.runtime.threads import MANY_FILES

LONGEST_COPY_REST_S = 15.0
_DELAY_PER_FILE_S = 0.001


def delay_for(files: int) -> float:
    """How long a copy of many files is put off, since a better checkpoint often follows at once."""
    return min(files * _DELAY_PER_FILE_S, LONGEST_COPY_REST_S) if files >= MANY_FILES else 0.0


class Follower:
    """Delivers the newest `Top` that it was offered.

    Older offers that came while it was busy are skipped.
    """

    def __init__(
        self,
        tasks: TaskGroup,
        purpose: str,
        deliver: Callable[[Top, Task], None],
        in_use: InUse,
        *,
        longest_rest_s: float = LONGEST_COPY_REST_S,
        delay: Callable[[Top], float] = lambda top: 0.0,
        remote: bool = False,
    ) -> None:
        self.task = Task(tasks, purpose, self._step, longest_rest_s, remote=remote)
        self.offered: tuple[object, ...] | None = None
        self._deliver, self._in_use, self._delay = deliver, in_use, delay
        self._lock = threading.Lock()
        self._next: Top | None = None
        self._offers = 0
        self._behind_since: float | None = None

    def offer(self, top: Top, *, again: bool = False) -> None:
        with self._lock:
            if top.identity == self.offered and not again:
                return
            self._next, self.offered = top, top.identity
            self._in_use.set((self, "next"), (entry.path for entry in top.entries))
            self._offers += 1
            self._behind_since = self._behind_since or runtime.now()
        self.task.wake()

    def is_due(self, path: str) -> bool:
        """Whether this checkpoint is still to be delivered."""
        top = self._next
        return top is not None and any(entry.path == path for entry in top.entries)

    @property
    def lag_s(self) -> float:
        since = self._behind_since
        return 0.0 if since is None else runtime.now() - since

    def _step(self) -> float | None:
        with self._lock:
            if (top := self._next) is None:
                return None
            self._in_use.set((self, "current"), (entry.path for entry in top.entries))
            offers = self._offers
        started = runtime.now()
        try:
            if (wait := self._delay(top) - self.lag_s) > 0:
                return wait
            self._deliver(top, self.task)
            with self._lock:
                if self._offers == offers:
                    self._next = None
                    self._in_use.set((self, "next"))
                self._behind_since = None if self._next is None else started
            return None
        finally:
            self._in_use.set((self, "current"))
