"""Saving a function's state as its trial ends, although `report` skipped or held that save.

`report` leaves its save function here. If the trial turns out to be the one that Tune's
`get_best_result()` picks, the driver calls `save_at_end` in the trial's actor.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import tune

from tune_policies import runtime
from tune_policies.ray_compat import worker
from tune_policies.text import cause
from tune_policies.worker.capture import Save, stage

_KEY = "tune_policies_skipped_save"
_LONGEST_PAUSE_S = 1.0


@dataclass
class _SkippedSave:
    write: Save
    is_in_report: bool = True  # Whether the function's thread still waits inside that `report`.
    is_wanted: bool = False
    give_up_s: float = 0.0  # For how long a write that storage refuses is tried again.
    slot: worker.Slot | None = None
    problem: str | None = None

    def run(self) -> None:
        slot = worker.next_slot(worker.own_trainable())
        try:
            staging = stage(self.write)
            try:
                self._store(staging.folder, slot)
            finally:
                staging.remove()
            self.slot = slot
        except Exception as error:  # The trial has done its work, so this must not fail it.
            self.problem = cause(error)
            slot.remove()

    def _store(self, folder: Path, slot: worker.Slot) -> None:
        """Ride out a short outage, as the write of a held checkpoint does."""
        deadline, failures = time.monotonic() + self.give_up_s, 0
        while True:
            try:
                return slot.fill(folder, move=True)
            except OSError:
                if time.monotonic() >= deadline:
                    raise
            failures += 1
            time.sleep(runtime.back_off(failures, _LONGEST_PAUSE_S))


@contextmanager
def available(write: Save) -> Iterator[None]:
    """Put this around the call of `tune.report` whose save was skipped or held."""
    worker.set_session_value(_KEY, skipped := _SkippedSave(write))
    yield
    if skipped.is_wanted:
        skipped.run()
        tune.report({})  # This wakes `save_at_end`. Tune then ends the function here.
    skipped.is_in_report = False


def forget() -> None:
    """A newer checkpoint has been saved, so the older save function can be freed."""
    worker.set_session_value(_KEY, None)


def save_at_end(trainable: Any, give_up_s: float) -> tuple[Any, str | None]:
    """Returns the checkpoint on storage, or else None and why there is none."""
    if (skipped := worker.session_value(_KEY)) is None:
        return None, None
    skipped.give_up_s = give_up_s
    if skipped.is_in_report:  # The save runs on the function's thread, whose locks it may need.
        skipped.is_wanted = True
        worker.run_to_next_report()
    else:
        skipped.run()
    forget()
    return skipped.slot and tune.Checkpoint(*skipped.slot.place), skipped.problem
