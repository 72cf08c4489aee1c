"""What this script's checkpoints cost as it stands, and the one edit that would spare more."""

from collections.abc import Collection, Iterable

from tune_policies import runtime
from tune_policies.core.records.types import Entry
from tune_policies.core.rules.scores import Result, as_number
from tune_policies.text import log

_HOLD_S = 60
_SHARE = 0.2


class SaveCost:
    def __init__(self) -> None:
        self.own = 0  # The checkpoints that a function made by itself, for `tune.report`.
        self.by_train = 0  # Those that Train's workers wrote into Train's own folders.
        self.by_trainer = 0  # Those that the workers of a Train V1 Trainer stored.
        self.periodic = 0  # Those that `checkpoint_frequency` made.
        self._own_wanted = self._own_held = self._held_on_disk = 0
        self._trials_s = self._saving_s = 0.0
        self._writes = self._needless = 0
        self._recent: dict[str, float] = {}  # When each was saved, by path, oldest first.

    def stepped(self, result: Result) -> None:
        self._trials_s += as_number(result.get("time_this_iter_s")) or 0.0

    def made_by_script(self, *, wanted: bool, held: bool) -> None:
        self.own += 1
        self._own_wanted += wanted
        self._own_held += held

    def held(self, *, on_disk: bool) -> None:
        self._held_on_disk += on_disk

    def saved(self, path: str, seconds: float, *, outside_steps: bool = False) -> None:
        """A save that holding could spare. A class's is not part of its step's time."""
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

    def advise(self, written: int, *, is_holding: bool) -> None:
        if self.by_train:
            log.info(
                "Train's workers wrote %d checkpoints into Train's own folders, and the wanted "
                "ones were copied from there. With ray_train.run_config() and "
                "tune_policies.report in the workers, only the wanted ones are written, once.",
                self.by_train,
            )
        elif self.by_trainer:
            log.info(
                "The Trainer's workers stored all %d of their checkpoints: under Train V1 a policy "
                "neither skips nor holds one. Under Train V2, ray_train.run_config() does both.",
                self.by_trainer,
            )
        elif self.own and not is_holding and self._needless:
            log.info(
                "The function stored all %d of its own checkpoints, so the policy spared no write. "
                "With hold_seconds=%d and no other edit, about %d would reach storage.",
                self.own,
                _HOLD_S,
                self.own - self._needless,
            )
        elif self.own > self._own_wanted:
            log.info(
                "The function wrote %d checkpoints of its own, %s. With tune_policies.report("
                "metrics, save=...) in place of tune.report, it would write about %d.",
                self.own,
                f"and {written} reached storage"
                if self._own_held or not is_holding
                else "and none was held: they lay on other storage, the scheduler could pause at "
                "each, or the nodes lack room or this package",
                self._own_wanted,
            )
        elif self.periodic:
            log.info(
                "checkpoint_frequency made %d of the writes, which the policy neither skips nor "
                "holds. Leave it out, and use recovery_iterations if resume points are needed.",
                self.periodic,
            )
        elif self._held_on_disk > written:
            log.info(
                "Holding kept %d checkpoints off storage, but each was written to its node's disk. "
                "A snapshot, such as State.snapshot, would spare those writes too.",
                self._held_on_disk - written,
            )
        elif not is_holding and self._needless and self._saving_s > _SHARE * self._trials_s > 0:
            log.info(
                "Saving took %.0f%% of the trials' time. With hold_seconds=%d, about %d of the %d "
                "writes would have been spared.",
                100 * min(self._saving_s / self._trials_s, 1),
                _HOLD_S,
                self._needless,
                self._writes,
            )
