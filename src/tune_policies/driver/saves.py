"""Following saves that Tune has stopped waiting for."""

import time
from collections.abc import Iterator
from typing import Any

from ray.tune.experiment import Trial

from tune_policies.ray_compat.ray_private import Tune
from tune_policies.rules.scores import Result


class Saves:
    """Tune drops a save in flight when it stops or replaces a trial, but the actor completes it.

    Holding on to the save turns what would be a stray folder, and perhaps the lost best, into a
    checkpoint like any other.
    """

    def __init__(self, tune: Tune) -> None:
        self._tune = tune
        self._in_flight: dict[Trial, Any] = {}
        self._cancelled: list[tuple[Trial, Any]] = []
        self._newly_cancelled: list[Trial] = []

    def __bool__(self) -> bool:
        return bool(self._in_flight or self._cancelled or self._newly_cancelled)

    def watch(self, trial: Trial) -> None:
        save, known = self._tune.save_in_flight(trial), self._in_flight.get(trial)
        if save is known:
            return
        if known is not None:
            self._cancelled.append((trial, self._in_flight.pop(trial)))
            self._newly_cancelled.append(trial)
        if save is not None:
            self._in_flight[trial] = save

    def arrived(self, trial: Trial) -> None:
        """Tune has taken a save. If the trial had two under way, the other stays watched."""
        save = self._in_flight.get(trial)
        if save is not None:
            landed, latest = self._tune.landed(save, 0), self._tune.latest(trial)
            if isinstance(landed, tuple) and latest is not None and landed[0] == latest[0]:
                del self._in_flight[trial]

    def newly_cancelled(self) -> list[Trial]:
        for trial in list(self._in_flight):
            self.watch(trial)
        trials, self._newly_cancelled = self._newly_cancelled, []
        return trials

    def collect(self, timeout_s: float = 0) -> Iterator[tuple[Trial, str, Result]]:
        """The cancelled saves that have landed, or do so within the time."""
        deadline = time.monotonic() + timeout_s
        waiting, self._cancelled = self._cancelled, []
        for trial, save in waiting:
            landed = self._tune.landed(save, max(deadline - time.monotonic(), 0))
            if landed is False:
                self._cancelled.append((trial, save))
            elif isinstance(landed, tuple):
                yield trial, *landed
