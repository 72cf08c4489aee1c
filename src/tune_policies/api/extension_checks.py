"""Refusing an extension whose stop rule or scheduler would end it at once, or never."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ray import cloudpickle
from ray.tune import Stopper, schedulers
from ray.tune.experiment import Trial
from ray.tune.stopper import NoopStopper, TimeoutStopper

from tune_policies.api.stoppers import AnyStopper, GlobalThreshold
from tune_policies.api.suspenders import OnRequest
from tune_policies.core.rules.scores import Result, as_number, find, iteration_of
from tune_policies.driver.stopping import OwnStopper
from tune_policies.experiment.reader.listing import Listing
from tune_policies.ray_compat import searching, snapshot, stopping
from tune_policies.ray_compat.controller import last_result

_JUDGE_ONE_BY_ONE = (
    schedulers.FIFOScheduler,
    schedulers.ASHAScheduler,
    schedulers.MedianStoppingRule,
)


def _parts(rule: Sequence[Any]) -> Iterator[Any]:
    """The single stoppers, functions and dicts of limits in a stop rule."""
    for member in rule:
        if isinstance(member, AnyStopper):
            yield from _parts(member._members)
        elif (members := stopping.members_of(member)) != [member]:
            yield from _parts(members)
        elif not isinstance(member, TimeoutStopper):  # An extension has its time budget afresh.
            yield member


def check_rule(rule: Sequence[Any], listing: Listing, old_reason: str | None) -> None:
    """Refuse a stop rule that would end the whole run before anything is trained."""
    if old_reason is not None:
        raise ValueError(
            f"extend: the run stopped because {old_reason}, and that rule would stop it again at "
            "once. Pass a new stop=, such as a higher threshold."
        )
    script = snapshot.read_script(listing.store)
    watched = [("policy", goal) for goal in listing.run.objectives] if listing.run else []
    script = replace(script, searches_by=tuple(watched))
    for part in _parts(rule):
        if isinstance(part, OwnStopper):
            for owner, goal in part._goals(script):
                for message in script.contradictions(owner, goal):
                    raise ValueError(message)
        elif isinstance(part, Stopper) and _copy(part).stop_all():
            raise ValueError(
                f"extend: {type(part).__name__} would end the run at once. Pass another stop=."
            )
        for entry in listing.ranked() if isinstance(part, GlobalThreshold) else ():
            if part._is_met_by(entry):
                raise ValueError(
                    f"extend: {part!r} is already met by trial {entry.trial_id} at iteration "
                    f"{entry.iteration}. Pass a stop= with a higher goal."
                )


def limit_met(rule: Sequence[Any], trial_id: str, last: Result) -> str | None:
    """The part of the stop rule that the result from which a trial goes on meets, in words."""
    if not iteration_of(result := {**last, "done": False}):
        return None
    for part in _parts(rule):
        if isinstance(part, Mapping):
            for key, limit in part.items():
                if (value := as_number(find(result, key))) is not None and value >= limit:
                    return f"the limit {key}={limit:g}"
        elif not isinstance(part, OwnStopper) and _copy(part)(trial_id, dict(result)):
            return f"the limit of {getattr(part, '__name__', type(part).__name__)}"
    return None


def _copy(stopper: Any) -> Any:
    """A copy of the stopper is needed, since a call may change its state."""
    return cloudpickle.loads(cloudpickle.dumps(stopper))


def limits_in(rule: Sequence[Any]) -> list[str]:
    """The parts of a stop rule that end a trial in time, in words. A threshold may never be met."""
    endless = NoopStopper | GlobalThreshold | OnRequest
    return [
        repr(part)
        if isinstance(part, Mapping | OwnStopper)
        else getattr(part, "__name__", type(part).__name__)
        for part in _parts(rule)
        if part and not isinstance(part, endless)
    ]


def check_new_scheduler(scheduler: Any, tune_config: Any) -> None:
    name = type(scheduler).__name__
    if type(scheduler) not in _JUDGE_ONE_BY_ONE:
        raise ValueError(
            f"extend: scheduler= takes an ASHAScheduler, a MedianStoppingRule or a FIFOScheduler, "
            f"and got a {name}. The others cannot judge trials that join a finished sweep."
        )
    trial_run = _copy(scheduler)
    is_set = trial_run.set_search_properties(tune_config.metric, tune_config.mode)
    if type(scheduler) is not schedulers.FIFOScheduler and not (is_set and trial_run.metric):
        raise ValueError(
            f"extend: the metric and mode of {name} must be stated once. Leave them out if the "
            "sweep's TuneConfig has them, and pass them to the scheduler if it does not."
        )


def check_scheduler(scheduler: Any, *, has_top: bool, has_others: bool, samples: int) -> None:
    """`has_others` means that trials beside the `top` ones will run."""
    name = type(scheduler).__name__
    if isinstance(scheduler, schedulers.PopulationBasedTraining):
        if samples or (has_top and has_others):
            raise ValueError(
                f"extend: {name} trains one population together, and new or separately chosen "
                "trials would not be part of it. Pass top= alone, or stop= alone, or replace it "
                "with scheduler=."
            )
    elif scheduler is not None and type(scheduler) not in _JUDGE_ONE_BY_ONE:
        raise ValueError(
            f"extend: Tune does not store the state of {name}, so it cannot judge an extension "
            "fairly. Replace it, as with scheduler=ASHAScheduler(max_t=...)."
        )


def check_top_trials_end(
    scheduler: Any, trials: Sequence[Trial], *, may_end_itself: bool, was_cut: bool
) -> None:
    """Call this if nothing limits the `top` trials, to which the stored `max_t` does not apply.

    `may_end_itself` means that the trainable is a function, and has been given a new config.
    """
    if may_end_itself or (limit := searching.max_t_of(scheduler)) is None:
        return
    # ASHA lets its longest trial run to max_t, so a shorter one has ended by itself.
    longest = max(as_number(find(last_result(trial), limit[0])) or 0 for trial in trials)
    if was_cut or longest >= limit[1]:
        raise ValueError(
            f"extend: {type(scheduler).__name__}'s max_t does not apply to the trials that go on, "
            "so nothing may end them. Say how long they train, as with "
            "stop={'training_iteration': 60} or scheduler=ASHAScheduler(max_t=60). For a function "
            "that reads its length from its config, config= will do."
        )
