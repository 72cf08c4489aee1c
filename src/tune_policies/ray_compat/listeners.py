"""Telling the script's other callbacks of the checkpoints that Tune did not store itself.

This runs in the driver. Ray's loggers for W&B and Comet upload each checkpoint that they hear of.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from ray.tune import Callback
from ray.tune.experiment import Trial
from ray.tune.logger import LoggerCallback

from tune_policies.core.records.types import Entry
from tune_policies.ray_compat import checkpoint_lists
from tune_policies.ray_compat.controller import Tune, callbacks_of
from tune_policies.text import cause, log


class Listeners:
    """The callbacks that listen for checkpoints.

    A logger closes a trial's log when the trial ends. So a listener hears of that end only after
    the trial's last checkpoint.
    """

    def __init__(self, tune: Tune, is_writing: Callable[[Trial], bool]) -> None:
        self._tune, self._is_writing = tune, is_writing
        self._endings: list[tuple[Trial, Callable[[], None]]] = []
        for event in ("on_trial_complete", "on_trial_error"):
            setattr(tune.controller._callbacks, event, partial(self._on_end, event))

    def announce(self, trial: Any, entry: Entry) -> None:
        info = {"iteration": self._tune.controller._iteration, "trials": self._tune.trials}
        for callback in filter(_listens, callbacks_of(self._tune.controller)):
            with checkpoint_lists.as_latest(self._tune, trial, entry):
                try:
                    callback.on_checkpoint(trial=trial, checkpoint=trial.checkpoint, **info)
                    callback.on_trial_save(trial=trial, **info)
                except Exception as error:
                    name = type(callback).__name__
                    log.warning(
                        "%s failed on the checkpoint %s: %s.", name, entry.path, cause(error)
                    )

    def tell_endings(self) -> None:
        """Pass on the end of each trial whose last checkpoint has now been announced."""
        for ending in [one for one in self._endings if not self._is_writing(one[0])]:
            self._endings.remove(ending)
            ending[1]()

    def _on_end(self, event: str, **info: Any) -> None:
        for callback in callbacks_of(self._tune.controller):
            tell = partial(getattr(callback, event), **info)
            if _listens(callback) and self._is_writing(info["trial"]):
                self._endings.append((info["trial"], tell))
            else:
                tell()


def _listens(callback: Callback) -> bool:
    kind = type(callback)
    # Tune's console output would print the checkpoint under the trial's newest iteration.
    if kind.__module__.startswith(("tune_policies.", "ray.tune.experimental.")):
        return False
    base = LoggerCallback if isinstance(callback, LoggerCallback) else Callback
    events = "on_checkpoint", "on_trial_save", "log_trial_save"
    return any(getattr(kind, event, None) is not getattr(base, event, None) for event in events)
