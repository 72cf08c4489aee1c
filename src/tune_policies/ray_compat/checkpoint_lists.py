"""Tune's list of each trial's checkpoints, which its results and its restores read.

Paths here are relative to the experiment: "<trial folder>/checkpoint_000003".
"""

import copy
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ray.tune import Checkpoint

from tune_policies.core.records.plain import with_live_values
from tune_policies.core.records.types import Entry, Saved
from tune_policies.core.rules.scores import merit
from tune_policies.ray_compat import checks
from tune_policies.ray_compat.controller import Tune

with checks.private_imports():
    from ray.train._internal.session import _TrainingResult


def relative(checkpoint: Any) -> str:
    return "/".join(checkpoint.path.replace(os.sep, "/").rstrip("/").split("/")[-2:])


def as_saved(registration: Any) -> Saved | None:
    if registration is None or registration.checkpoint is None:
        return None
    return Saved(relative(registration.checkpoint), registration.metrics)


def registered(trial: Any) -> list[Saved]:
    return list(filter(None, map(as_saved, _manager(trial)._checkpoint_results)))


def latest(trial: Any) -> Saved | None:
    """What the trial would resume from. Under PBT it may be another trial's."""
    return as_saved(_manager(trial)._latest_checkpoint_result)


def take_over_retention(tune: Tune, trial: Any) -> None:
    """Stop Tune from deleting and sorting this trial's checkpoints.

    It would delete a best, and its sort fails on a missing score.
    """
    manager = _manager(trial)
    config = manager._checkpoint_config = copy.copy(manager._checkpoint_config)
    config.num_to_keep = None
    if not os.environ.get("TUNE_ONLY_STORE_CHECKPOINT_SCORE_ATTRIBUTE"):
        config.checkpoint_score_attribute = None
    tune.controller._checkpoint_manager._sync_every_n_trial_checkpoints = None
    tune.changed(trial)


def set_all(tune: Tune, trial: Any, entries: Sequence[Entry]) -> None:
    """Make Tune's results name exactly these, in the order that Tune would give them."""
    manager, goal = _manager(trial), tune.settings.script.keeps_by
    known = {relative(r.checkpoint): r for r in manager._checkpoint_results}

    def rank(entry: Entry) -> float:
        score = goal.score(entry.metrics, entry.iteration) if goal else None
        return -math.inf if goal is None or score is None else merit(score, goal.mode)

    manager._checkpoint_results = [
        known.get(entry.path) or _registration(tune, trial, entry)
        for entry in sorted(entries, key=rank)
    ]
    tune.changed(trial)


def strike_out(tune: Tune, trial: Any, paths: Collection[str]) -> None:
    """Take these paths out of Tune's list. The search starts at the end, where they usually are."""
    for path in paths:
        if (place := _place(trial, path)) is not None:
            del _manager(trial)._checkpoint_results[place]
    tune.changed(trial)


def set_latest(tune: Tune, trial: Any, entry: Entry | None) -> None:
    manager, place = _manager(trial), _place(trial, entry.path) if entry else None
    known = None if place is None else manager._checkpoint_results[place]
    manager._latest_checkpoint_result = entry and (known or _registration(tune, trial, entry))
    tune.changed(trial)


@contextmanager
def as_latest(tune: Tune, trial: Any, entry: Entry, result: Mapping[str, Any]) -> Iterator[None]:
    """For a moment, make `trial.checkpoint` give this entry, and `trial.last_result` its result."""
    manager, state = _manager(trial), trial.run_metadata
    real = manager._latest_checkpoint_result, state.last_result
    manager._latest_checkpoint_result, state.last_result = _registration(tune, trial, entry), result
    try:
        yield
    finally:
        manager._latest_checkpoint_result, state.last_result = real


def _manager(trial: Any) -> Any:
    return trial.run_metadata.checkpoint_manager


def _place(trial: Any, path: str) -> int | None:
    found = _manager(trial)._checkpoint_results
    places = reversed(range(len(found)))
    return next((at for at in places if relative(found[at].checkpoint) == path), None)


def _registration(tune: Tune, trial: Any, entry: Entry) -> Any:
    checkpoint = Checkpoint(f"{tune.settings.path}/{entry.path}", tune.settings.filesystem)
    config = with_live_values(entry.config, trial.config)
    return _TrainingResult(checkpoint, {**entry.metrics, "config": config})
