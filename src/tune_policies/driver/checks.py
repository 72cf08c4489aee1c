"""Checks of the script's settings, which the driver makes before training starts."""

import re
from collections.abc import Sequence
from typing import Any

from ray.tune import Stopper

from tune_policies.core.rules.scores import Objective
from tune_policies.core.rules.script import Script
from tune_policies.driver.stopping import OwnStopper
from tune_policies.experiment.start import ResolvedPolicy
from tune_policies.ray_compat import extending, stopping
from tune_policies.ray_compat.controller import Tune
from tune_policies.ray_compat.schedulers import Scheduler
from tune_policies.ray_compat.trainables import Trainables
from tune_policies.text import log


def check_policies(tune: Tune, scheduler: Scheduler, policies: Sequence[ResolvedPolicy]) -> None:
    name, trainable = policies[0].name if policies else "A stopper", tune.settings.trainable_name
    if policies and tune.settings.experiments > 1:
        raise ValueError(f"{name}: run one experiment at a time, so that each has its own ranking.")
    if isinstance(trainable, str) and not Trainables().can_save(trainable):
        fix = f"{trainable} has no save_checkpoint(). Add it, with load_checkpoint()"
        if policies:
            raise ValueError(f"{name}: {fix}, so that there is a model to keep.")
        log.warning("%s. Otherwise the winner's model cannot be saved.", fix)
    objectives = {policy.plan.objective for policy in policies}
    if len({objective.metric for objective in objectives}) < len(objectives):
        raise ValueError(
            f"{name}: two policies on one metric need the same mode, warmup, tie_break, groups, "
            "smooth and where."
        )
    if scheduler.changes_configs and any(objective.over for objective in objectives):
        raise ValueError(
            f"{name}: over= groups trials by their configs, which this scheduler changes. "
            "Leave out over=, or use another scheduler."
        )
    if scheduler.early_stopper and any(objective.over for objective in objectives):
        log.warning(
            "%s: %s stops each trial by its own score, so the folds of one group can train for "
            "different lengths. They still count, and are marked as cut short. For a fair mean, "
            "leave out the scheduler, or loop over the folds inside one trial.",
            name,
            scheduler.early_stopper,
        )
    if tune.stop_buffering():
        log.warning(
            "TUNE_RESULT_BUFFER_LENGTH is ignored: with buffering, a checkpoint would hold "
            "later weights than its score."
        )
    check_modes(tune, [goal for policy in policies for goal in _goals_of(policy)])


def check_stoppers(tune: Tune, script: Script, added: Sequence[OwnStopper]) -> None:
    """Refuse a bad stop rule before any file is written."""
    _check_stop_rule(tune, script)
    for stopper in (*stopping.members(tune), *added):
        if isinstance(stopper, OwnStopper) and not tune.settings.resumed:
            check_modes(tune, stopper._goals(script))


def check_modes(tune: Tune, goals: Sequence[tuple[str, Objective]]) -> None:
    """Refuse a plugin that wants a metric to go the opposite way from the script."""
    for owner, goal in goals:
        for message in tune.settings.script.contradictions(owner, goal):
            if not tune.settings.resumed:
                raise ValueError(message)
            log.warning("%s", message)  # A restore cannot change its stored plugins.


def _goals_of(policy: ResolvedPolicy) -> list[tuple[str, Objective]]:
    goal = policy.plan.objective
    pairs = [*goal.others, *([] if isinstance(goal.tie_break, str) else [goal.tie_break])]
    fronts = [one for front in policy.plan.fronts for one in front.goals]
    return [(policy.name, one) for one in (goal, *(Objective(*pair) for pair in pairs), *fronts)]


def _check_stop_rule(tune: Tune, script: Script) -> None:
    """Under `tune.run(resume=...)`, Tune ignores the script's stop rule for the one it stored."""
    # An extension's rule is meant to differ from the one that the script began with.
    if extending.extension_of(tune).number or (rules := stopping.replaced_rule(tune)) is None:
        return
    (stored, _), (typed, _) = rules
    was, now = (_describe(*rule) for rule in rules)
    if (new := _scoring_stoppers(typed, script)) and new != _scoring_stoppers(stored, script):
        raise ValueError(
            f"This run began with the stop rule {was}, and Tune cannot resume it with {now}. "
            "Resume it with the earlier rule, or start a new run."
        )
    if was != now:
        log.warning(
            "The script's stop rule (%s) is not used: Tune carries on with the one that it stored "
            "with the experiment (%s). To use the new one, start a new run.",
            now,
            was,
        )


def _scoring_stoppers(stoppers: Sequence[Stopper], script: Script) -> set[str]:
    """The stoppers that watch a metric.

    A `Deadline` is left out, since a requeued job states a new one at each start.
    """
    parts = [part for one in stoppers if isinstance(one, OwnStopper) for part in one._parts()]
    return {repr(part) for part in parts if isinstance(part, OwnStopper) and part._goals(script)}


def _describe(stoppers: Sequence[Stopper], criteria: dict[str, Any]) -> str:
    """A stop rule in words. Only this package's stoppers show their settings."""
    names = [repr(s) if isinstance(s, OwnStopper) else type(s).__name__ for s in stoppers]
    shown = [name for name in names if name != "NoopStopper"] + [str(criteria)] * bool(criteria)
    return re.sub(r" at 0x\w+", "", " | ".join(shown)) or "none"
