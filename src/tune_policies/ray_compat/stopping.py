"""Seeing Tune's questions to its stopper, and ending or suspending the trials."""

import operator
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray
from ray.tune import Stopper
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.stopper import CombinedStopper
from ray.tune.utils import flatten_dict

from tune_policies.ray_compat.controller import Tune, actor_of, last_result

Ask = Callable[[str, dict[str, Any]], bool]


class _Relay(Stopper):
    """Stands where the script's stopper stood. Tune's snapshot gets the script's stopper alone."""

    def __init__(self, original: Stopper, on_result: Ask, on_step: Callable[[], bool]) -> None:
        self._original, self._on_result, self._on_step = original, on_result, on_step

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self._on_result(trial_id, result)

    def stop_all(self) -> bool:
        return self._on_step()

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._original,), 0)


def intercept(tune: Tune, on_result: Ask, on_step: Callable[[], bool]) -> list[Stopper]:
    """Answer in the stopper's place from now on. Returns the stoppers that Tune would ask."""
    original = tune.controller._stopper
    tune.controller._stopper = _Relay(original, on_result, on_step)
    return list(_members(original))


def _members(stopper: Any) -> Iterator[Stopper]:
    if type(stopper) is CombinedStopper:
        for member in stopper._stoppers:
            yield from _members(member)
    else:
        yield stopper


Rule = tuple[list[Stopper], dict[str, Any]]  # The stoppers, and the dict of limits.


def replaced_rule(tune: Tune) -> tuple[Rule, Rule] | None:
    """In a resumed run: the stop rule that Tune stored, and the script's, which it replaces."""
    if not tune.settings.resumed or not tune.trials:
        return None
    stored = list(_members(tune.controller._stopper._original)), tune.trials[0].stopping_criterion
    typed = tune.experiment.stopper
    return stored, ([] if typed is None else list(_members(typed)), tune.experiment.spec["stop"])


def has_met_criteria(trial: Trial) -> bool:
    """Whether its last result reached a limit in the script's `stop` dict."""
    return bool(trial.should_stop(flatten_dict({**last_result(trial), "done": False})))


def drop_waiting(tune: Tune) -> None:
    """Start nothing more: no new trial, no queued one, no paused one."""
    controller = tune.controller
    controller._search_alg.set_finished()
    # HyperBand fails the next trial to complete if others have left its bracket unannounced.
    controller._scheduler_alg = FIFOScheduler()
    for trial in (*controller._pending_trials, *controller._paused_trials):
        controller._schedule_trial_stop(trial)


def ping(trials: Iterable[Trial]) -> list[tuple[Any, Any]]:
    """Call before Tune stops these trials, so that `kill_busy` can tell which are in a step."""
    return [(actor, actor.__ray_ready__.remote()) for actor in filter(None, map(actor_of, trials))]


def kill_busy(pings: Iterable[tuple[Any, Any]], grace_s: float) -> None:
    """Tune would wait ten seconds for such an actor, and then kill it."""
    deadline = time.monotonic() + grace_s
    for actor, idle in pings:
        if not ray.wait([idle], timeout=max(deadline - time.monotonic(), 0))[0]:
            ray.kill(actor)


def cancel_starts(tune: Tune) -> None:
    """Trials whose actors are on their way go back to the queue."""
    controller = tune.controller
    for trial in [t for t in controller._pending_trials if t in controller._trial_to_actor]:
        controller._schedule_trial_stop(trial)
        controller._set_trial_status(trial, Trial.PENDING)


def take_event(tune: Tune) -> None:
    """Let Tune handle one result, save or failure, without starting a trial."""
    tune.controller._actor_manager.next(timeout=0.05)


def withhold_next_step(tune: Tune, trial: Trial) -> None:
    """Call from `on_trial_save`. The trial stays RUNNING, which a restore takes for unfinished."""
    queued = tune.controller._queued_trial_decisions
    if queued.get(trial.trial_id) == TrialScheduler.CONTINUE:
        queued[trial.trial_id] = TrialScheduler.NOOP
