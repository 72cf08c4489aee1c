"""Telling the script's other callbacks of the checkpoints that Tune did not store itself.

This runs in the driver. Ray's loggers for W&B and Comet upload each checkpoint that they hear of.
"""

from collections.abc import Mapping
from typing import Any

from tune_policies.core.records.types import Entry
from tune_policies.ray_compat import checkpoint_lists
from tune_policies.ray_compat.controller import Tune, callbacks_of
from tune_policies.text import cause, log

# Tune's console output would print the checkpoint under the trial's newest iteration.
_LEFT_OUT = "tune_policies.", "ray.tune.experimental."


def announce(tune: Tune, trial: Any, entry: Entry, result: Mapping[str, Any]) -> None:
    """Call the callbacks while the trial looks as it did at the checkpoint's own result."""
    info = {"iteration": tune.controller._iteration, "trials": tune.trials, "trial": trial}
    with checkpoint_lists.as_latest(tune, trial, entry, result):
        for callback in callbacks_of(tune.controller):
            if type(callback).__module__.startswith(_LEFT_OUT):
                continue
            try:
                callback.on_checkpoint(checkpoint=trial.checkpoint, **info)
                callback.on_trial_save(**info)
            except Exception as error:
                name = type(callback).__name__
                log.warning("%s failed on the checkpoint %s: %s.", name, entry.path, cause(error))
