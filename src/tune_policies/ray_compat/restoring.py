"""Correcting the trials of a restored run before they start."""

import copy
from collections.abc import Mapping
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.utils import flatten_dict

from tune_policies.ray_compat.controller import Tune, last_result


def forget_decision(tune: Tune, trial: Trial) -> None:
    """A trial that was stopped or snapshotted during a save keeps a decision for its next save.

    It would end there, after a restore or after `PopulationBasedTrainingReplay` has changed it.
    """
    tune.controller._cached_trial_decisions.pop(trial.trial_id, None)
    tune.controller._queued_trial_decisions.pop(trial.trial_id, None)


def new_trials(tune: Tune) -> list[Trial]:
    """Have the searcher make its next trials now, while they have no folders yet."""
    count = len(tune.trials)
    tune.controller._maybe_update_trial_queue()
    for trial in tune.trials[count:]:
        # A restored searcher remembers where the experiment was, which may have moved.
        trial.storage = copy.copy(tune.controller._storage)
    return tune.trials[count:]


def resume_with_scores(trial: Any) -> None:
    """Call this if the trial resumes from the save that it made after its function had returned.

    Tune takes that save's metrics as the trial's last result, and would fail on their lack of a
    score if the function has nothing left to do.
    """
    manager = trial.run_metadata.checkpoint_manager
    latest = manager._latest_checkpoint_result = copy.copy(manager._latest_checkpoint_result)
    latest.metrics = {**last_result(trial), **latest.metrics}


def assign_folder(trial: Any, folder: str) -> None:
    trial.relative_logdir = trial.storage.trial_dir_name = folder


def finish(tune: Tune, trial: Any, result: Mapping[str, Any]) -> None:
    """End a waiting trial that is known to have ended after the snapshot."""
    controller, result = tune.controller, {**result, "config": trial.config}
    trial.update_last_result(result)
    controller._search_alg.on_trial_complete(trial.trial_id, result=flatten_dict(result))
    controller._scheduler_alg.on_trial_remove(controller._wrapped(), trial)
    controller._schedule_trial_stop(trial)
    controller._live_trials.discard(trial)
