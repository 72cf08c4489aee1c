"""Reopening the trials and the search of a restored run, for `extend`.

An extension lives in Tune's own snapshot: `reopen` changes the restored trials, searcher and
stopper, and marks them. After a kill, an ordinary restore finds the marks and carries on.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
from ray import cloudpickle
from ray.tune import Stopper
from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import BasicVariantGenerator
from ray.tune.stopper import CombinedStopper, NoopStopper, TimeoutStopper
from ray.tune.utils import merge_dicts

from tune_policies.core.records.types import Reopened
from tune_policies.ray_compat import checks, snapshot, stopping
from tune_policies.ray_compat.controller import Tune, last_result
from tune_policies.storage.store import Store

# These attributes of the controller and of the trials are stored in Tune's snapshot.
_EXTENSIONS = "tune_policies_extensions"  # How many there have been.
_FOR_NEW_TRIALS = "tune_policies_new_trials"  # The pickled config and limits that new trials get.
_REOPENED = "tune_policies_reopened"
_CONFIG = "tune_policies_config"  # What is laid over this trial's config, pickled.
_IS_COMPLETE = "tune_policies_is_complete"  # The searcher has been told of this trial's end.
_FUNCTION, _OBJECT = "__fn_ph", "__ref_ph"  # Tune's placeholders in a stored search space.


@dataclass(frozen=True)
class Extension:
    """What `extend` has decided."""

    number: int
    trials: Mapping[str, Reopened]  # The trials that go on, by their ids.
    samples: int
    config: Mapping[str, Any]
    replaces_stop: bool
    completes_search: bool  # The samples that a stopper kept from being drawn are drawn too.


class Stored(NamedTuple):
    """What a restored `Tuner` holds before `fit()`."""

    trials: list[Trial]
    scheduler: Any
    run_config: Any


def stored_in(tuner: Any) -> Stored:
    checks.require("tuner", tuner)
    inner = tuner._local_tuner
    trials = tuner.get_results()._experiment_analysis.trials
    return Stored(trials, inner._tune_config.scheduler, inner._run_config)


def stored_stoppers(store: Store) -> list[Stopper]:
    """The stoppers in Tune's newest snapshot. Like a restore, this unpickles them."""
    state = json.loads(store.read(snapshot.snapshots(store)[-1].name))
    pickled = bytes.fromhex(state["runner_data"]["_stopper"]["value"])
    return stopping.members_of(cloudpickle.loads(pickled))


def needs_search_space(trial: Any) -> bool:
    """Whether its search space has objects or functions, which Tune does not store."""
    return any(mark in repr(trial._Trial__unresolved_config) for mark in (_FUNCTION, _OBJECT))


def extensions_of(tune: Tune) -> int:
    return int(getattr(tune.controller, _EXTENSIONS, 0))


def reopened(trial: Trial) -> Reopened | None:
    return Reopened(*mark) if (mark := getattr(trial, _REOPENED, None)) else None


def reopen(tune: Tune, extension: Extension) -> bool:
    """Change the restored run in memory. Returns whether it now has anything to train."""
    controller = tune.controller
    config, limits = _for_new_trials(tune)
    if extension.replaces_stop:  # `extend` has put the new rule where the script's own was.
        controller._stopper = tune.experiment.stopper or NoopStopper()
        limits = tune.experiment.spec["stop"]
    elif (budget := tune.experiment.spec.get("time_budget_s")) is not None:
        others = [one for one in stopping.members(tune) if not isinstance(one, TimeoutStopper)]
        controller._stopper = CombinedStopper(*others, TimeoutStopper(budget))
    for trial in tune.trials:
        if trial.is_finished():
            _reopen_trial(tune, trial, extension.trials.get(trial.trial_id))
        if not trial.is_finished():
            _change(tune, trial, extension.config, limits)
    setattr(controller, _EXTENSIONS, extension.number)
    setattr(
        controller, _FOR_NEW_TRIALS, _pickled((merge_dicts(config, dict(extension.config)), limits))
    )
    has_samples = _reopen_search(controller._search_alg, extension)
    return has_samples or not all(trial.is_finished() for trial in tune.trials)


def take_snapshot(tune: Tune) -> None:
    tune.controller.checkpoint(force=True, wait=True)


def carry_on(tune: Tune) -> None:
    """Apply what Tune's snapshot has only as marks. Call this at each start of an extended run."""
    controller = tune.controller
    for trial in tune.trials:
        if hasattr(trial, _CONFIG):
            _change(tune, trial, {}, None)
    chosen = {trial.trial_id for trial in tune.trials if is_chosen(trial)}
    complete = {trial.trial_id for trial in tune.trials if hasattr(trial, _IS_COMPLETE)}
    controller._scheduler_alg = _SchedulerWithout(controller._scheduler_alg, chosen)
    controller._search_alg = _SearchWithout(controller._search_alg, complete)


def is_chosen(trial: Trial) -> bool:
    return bool((how := reopened(trial)) and how.is_chosen)


def prepare_new(tune: Tune, trial: Trial) -> None:
    """The searcher still draws from the run's first config and stop rule."""
    if extensions_of(tune):
        _change(tune, trial, *_for_new_trials(tune))


def _for_new_trials(tune: Tune) -> tuple[dict[str, Any], dict[str, Any] | None]:
    return _unpickled(getattr(tune.controller, _FOR_NEW_TRIALS, None)) or ({}, None)


def _reopen_trial(tune: Tune, trial: Any, how: Reopened | None) -> None:
    controller = tune.controller
    if trial.status == Trial.ERROR or last_result(trial).get("done"):
        setattr(trial, _IS_COMPLETE, True)
    if how is not None:
        setattr(trial, _REOPENED, how._replace(is_chosen=how.is_chosen or is_chosen(trial)))
        trial.run_metadata.error_filename = trial.run_metadata.pickled_error_filename = None
        trial.run_metadata.last_result.pop("done", None)
        controller._set_trial_status(trial, Trial.PENDING)
        controller._live_trials.add(trial)
    elif not hasattr(trial, _IS_COMPLETE):
        # Tune stopped it unannounced, so it would still take one of `max_concurrent_trials`.
        controller._search_alg.on_trial_complete(trial.trial_id)
        setattr(trial, _IS_COMPLETE, True)
    tune.changed(trial)


def _change(
    tune: Tune, trial: Any, config: Mapping[str, Any], limits: dict[str, Any] | None
) -> None:
    """Lay a config over the trial's. A copy is kept, since a restore may rebuild the trial's."""
    laid = merge_dicts(_unpickled(getattr(trial, _CONFIG, None)) or {}, dict(config))
    setattr(trial, _CONFIG, _pickled(laid))
    drawn = _drawn(trial._Trial__unresolved_config, last_result(trial).get("config"))
    trial.set_config(merge_dicts(merge_dicts(trial.config, drawn), laid))
    if limits is not None:
        trial.stopping_criterion = dict(limits)
    tune.changed(trial)


def _drawn(unresolved: Any, used: Any) -> dict[str, Any]:
    """The values that `tune.sample_from` gave a trial. A restore calls those functions again."""
    found = {}
    for key in unresolved.keys() & used.keys() if isinstance(used, dict) else ():
        if isinstance(value := unresolved[key], dict):
            found[key] = _drawn(value, used[key])
        elif isinstance(value, list | tuple) and _FUNCTION in map(str, value[:1]):
            found[key] = used[key]
    return found


def _reopen_search(search: Any, extension: Extension) -> bool:
    """Returns whether the search has samples left to draw."""
    is_variants = isinstance(search, BasicVariantGenerator)
    checks.require("variant generator" if is_variants else "search generator", search)
    drops_rest, search._finished = search._finished and not extension.completes_search, False
    if not is_variants:
        search._total_samples = search._counter if drops_rest else search._total_samples
        search._total_samples += extension.samples
        return bool(search._counter < search._total_samples)
    *_, draws = search._iterators
    size_of_grid = max(search._total_samples // max(draws.num_samples, 1), 1)
    if drops_rest:
        draws.num_samples_left, draws.variants, draws.points_to_evaluate = 0, None, []
    draws.num_samples += extension.samples
    draws.num_samples_left += extension.samples
    search._total_samples += extension.samples * size_of_grid
    # A script that seeds NumPy's global generator would otherwise draw its first samples again.
    draws.random_state = numpy.random.default_rng(
        [draws.random_state.integers(2**31), draws.counter]
    )
    return bool(draws.num_samples_left > 0 or (draws.variants and draws.variants.has_next()))


class _Without:
    """Stands in for a scheduler or a search, and keeps some trials from it."""

    def __init__(self, inner: Any, trial_ids: Collection[str]) -> None:
        self._inner, self._trial_ids = inner, trial_ids

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class _SchedulerWithout(_Without):
    def on_trial_result(self, controller: Any, trial: Trial, result: Any) -> Any:
        if trial.trial_id in self._trial_ids:
            return TrialScheduler.CONTINUE
        return self._inner.on_trial_result(controller, trial, result)

    def on_trial_complete(self, controller: Any, trial: Trial, result: Any) -> None:
        if trial.trial_id not in self._trial_ids:
            self._inner.on_trial_complete(controller, trial, result)


class _SearchWithout(_Without):
    """A searcher takes each trial's end only once."""

    def on_trial_result(self, trial_id: str, result: Any) -> None:
        if trial_id not in self._trial_ids:
            self._inner.on_trial_result(trial_id, result)

    def on_trial_complete(self, trial_id: str, *arguments: Any, **options: Any) -> None:
        if trial_id not in self._trial_ids:
            self._inner.on_trial_complete(trial_id, *arguments, **options)


def _pickled(value: object) -> str:
    return str(cloudpickle.dumps(value).hex())


def _unpickled(text: str | None) -> Any:
    return None if text is None else cloudpickle.loads(bytes.fromhex(text))
