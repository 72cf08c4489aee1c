"""Following a class Trainable's saves from the driver, so that each checkpoint gets the result that
it belongs to.
"""

import time
from collections.abc import Iterator
from typing import Any

from ray.tune.experiment import Trial

from tune_policies.core.records.types import Saved
from tune_policies.core.rules.scores import Result
from tune_policies.ray_compat import saves
from tune_policies.ray_compat.controller import last_result

_RESULT_STAMP = ("trial_id", "training_iteration", "time_total_s")
# An actor that builds its own config, as RLlib's do, never learns its trial's id, and gives this.
_NO_TRIAL_ID = "default"


def result_of(trial: Trial, saved: Result) -> Result:
    """The label of a class's checkpoint, from the result that the actor stored with it."""
    last = last_result(trial)
    if saved.get("trial_id") == _NO_TRIAL_ID and saved.get("pid") == last.get("pid"):
        saved = {**saved, "trial_id": trial.trial_id}
    is_last = all(saved.get(key) == last.get(key) for key in _RESULT_STAMP)
    if is_last or "training_iteration" not in saved:
        saved = {**saved, **last}  # It is the same result, so add what the driver has put into it.
    # A reused actor that has not stepped yet still holds another trial's result.
    return saved if saved.get("trial_id") == trial.trial_id else {}


class SavesInFlight:
    """Tune drops a save in flight when it stops or replaces a trial, but the actor completes it.

    Following the save turns what would be a stray folder, and perhaps the lost best, into a
    checkpoint like any other.
    """

    def __init__(self) -> None:
        self._in_flight: dict[Trial, Any] = {}
        self._cancelled: list[tuple[Trial, Any]] = []
        self._newly_cancelled: list[Trial] = []

    def __bool__(self) -> bool:
        return bool(self._in_flight or self._cancelled or self._newly_cancelled)

    def watch(self, trial: Trial) -> None:
        save, known = saves.in_flight(trial), self._in_flight.get(trial)
        if save is known:
            return
        if known is not None:
            self._cancelled.append((trial, self._in_flight.pop(trial)))
            self._newly_cancelled.append(trial)
        if save is not None:
            self._in_flight[trial] = save

    def arrived(self, trial: Trial, saved: Saved) -> None:
        """A save has returned to Tune. If the trial had a second one, that is still watched."""
        if (save := self._in_flight.get(trial)) is not None:
            landed = saves.landed(save, 0)
            if isinstance(landed, tuple) and landed.path == saved.path:
                del self._in_flight[trial]

    def newly_cancelled(self) -> list[Trial]:
        for trial in list(self._in_flight):
            self.watch(trial)
        trials, self._newly_cancelled = self._newly_cancelled, []
        return trials

    def collect(self, timeout_s: float) -> Iterator[tuple[Trial, Saved]]:
        """The cancelled saves that have landed, or do so within the time."""
        deadline = time.monotonic() + timeout_s
        waiting, self._cancelled = self._cancelled, []
        for trial, save in waiting:
            landed = saves.landed(save, max(deadline - time.monotonic(), 0))
            if landed is False:
                self._cancelled.append((trial, save))
            elif isinstance(landed, tuple):
                yield trial, landed
