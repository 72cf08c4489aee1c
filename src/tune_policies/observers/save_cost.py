"""Noticing when saving is a large part of a run, and what `hold_seconds` would spare."""

from collections.abc import Collection, Iterable

from tune_policies import runtime
from tune_policies.records.types import Entry
from tune_policies.rules.scores import Result, as_number
from tune_policies.text import log

_HOLD_S = 60
_SHARE = 0.2


class SaveCost:
    def __init__(self) -> None:
        self._trials_s = self._saving_s = 0.0
        self._writes = self._needless = 0
        self._recent: dict[str, float] = {}  # When each was saved, by path, oldest first.

    def stepped(self, result: Result) -> None:
        self._trials_s += as_number(result.get("time_this_iter_s")) or 0.0

    def saved(self, path: str, seconds: float, *, outside_steps: bool = False) -> None:
        """A save that a policy asked for. A class's is not part of its step's time."""
        self._writes += 1
        self._saving_s += seconds
        self._trials_s += seconds * outside_steps
        now = self._recent[path] = runtime.now()
        while now - self._recent[oldest := next(iter(self._recent))] > _HOLD_S:
            del self._recent[oldest]

    def dropped(self, entries: Iterable[Entry], running: Collection[str]) -> None:
        """One that goes soon, while its trial is running, would have been displaced while held."""
        for entry in entries:
            age = runtime.now() - self._recent.pop(entry.path, -_HOLD_S)
            self._needless += age < _HOLD_S and entry.trial_id in running

    def advise(self) -> None:
        if self._needless and self._saving_s > _SHARE * self._trials_s > 0:
            log.info(
                "Saving took %.0f%% of the trials' time. With hold_seconds=%d, about %d of the %d "
                "writes would have been spared.",
                100 * min(self._saving_s / self._trials_s, 1),
                _HOLD_S,
                self._needless,
                self._writes,
            )
