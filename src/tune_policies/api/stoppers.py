"""Stoppers that end the whole experiment and keep the winner.

Tune calls them in the driver and pickles them with the run, so their state is a stored format.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, TypeAlias, cast

from ray.tune import Stopper

from tune_policies.core.records.types import Entry
from tune_policies.core.rules import arguments
from tune_policies.core.rules.arguments import Mode
from tune_policies.core.rules.reasons import Why
from tune_policies.core.rules.scores import Objective, as_number, find, iteration_of, shown
from tune_policies.core.rules.script import Script
from tune_policies.core.rules.stop import Patience, Plateau, StopRule, Threshold, judge
from tune_policies.driver.parts import Parts
from tune_policies.driver.session import Session, session_of
from tune_policies.driver.stopping import OwnStopper
from tune_policies.pickles import Stored
from tune_policies.ray_compat.controller import Tune, find_controller
from tune_policies.text import Once, log, show_log

StopCondition: TypeAlias = Stopper | Mapping[str, float] | Callable[[str, dict[str, Any]], bool]

_DEFAULTS = {"warmup": 0, "confirm": 1, "min_delta": 0, "unit": "results"}


class JoinableStopper(Stored, OwnStopper):
    def __or__(self, other: StopCondition) -> "AnyStopper":
        return AnyStopper(self, other)

    def __ror__(self, other: StopCondition) -> "AnyStopper":
        return AnyStopper(other, self)

    def __and__(self, other: "GlobalThreshold") -> "GlobalThreshold":
        raise ValueError(
            f"& joins thresholds that one result must all reach, and ({self!r}) & ({other!r}) has "
            "something else in it. Use | to stop when either holds."
        )

    __rand__ = __and__

    def _live_run(self) -> Parts | None:
        """The run that is calling. In a run with no policy, the first stopper starts it."""
        if (controller := find_controller()) is None:
            return None
        run = (session_of(controller) or Session(Tune(controller))).parts
        self._join(run)
        return run


class _Global(JoinableStopper):
    """A stopper that ends every trial. It makes a new copy of its rules for each run."""

    def __init__(self, name: str, rule: StopRule) -> None:
        self._name, self._fresh = name, rule
        self._fresh_others: Sequence[StopRule] = ()  # After `&`, these must hold as well.
        self._start(None)

    def __repr__(self) -> str:
        return self._name

    def _start(self, run: str | None) -> None:
        self._run, self._rule = run, copy.deepcopy(self._fresh)
        self._others = copy.deepcopy(self._fresh_others)
        self._iterations: dict[str, int] = {}
        self._fired_alone = False

    def _goals(self, script: Script) -> list[tuple[str, Objective]]:
        rules, typed = (self._rule, *self._others), (self._fresh, *self._fresh_others)
        return [_filled(self, r, t.objective, script) for r, t in zip(rules, typed, strict=True)]

    def _join(self, run: Parts) -> None:
        if run.core.run.id != self._run:
            self._start(run.core.run.id)
        known = run.core.stoppers.get(self._name)
        if known is None or known[0] is not self._rule:
            run.check_stopper(self)
            run.core.stopper_joined(self._name, rules := (self._rule, *self._others))
            run.reporter.stopper_joined(self._name)
            for rule in rules:
                run.reporter.watch(self._name.partition("(")[0], rule.objective.metric)

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        run = self._live_run()
        if self._fired_alone:
            return True
        iteration = iteration_of(result)
        # Tune shows a function's last result a second time, marked as done.
        is_repeat = result.get("done") and self._iterations.get(trial_id) == iteration
        self._iterations[trial_id] = iteration
        if is_repeat:
            return False
        if run is not None:
            return run.stopping.observe(self._name, trial_id, result)
        self._goals(Script())  # This refuses a mode that was left out.
        wins, reason = judge((self._rule, *self._others), trial_id, iteration, result)
        self._act_alone(result, wins, reason)
        return reason is not None

    def stop_all(self) -> bool:
        run = self._live_run()
        return run is not None and run.stopping.has_fired(self._name)

    def _act_alone(self, result: dict[str, Any], wins: bool, reason: str | None) -> None:
        """Stop trial by trial, when something other than Tune calls this stopper.

        Saves cannot be seen then, so no step is cut off.
        """
        if wins:
            result["should_checkpoint"] = True
        if reason is not None:
            self._fired_alone = True
            show_log()
            log.warning(
                "Stopping because %s. %s was not called by Tune itself, so each trial, queued "
                "ones too, stops only at its next result.",
                reason,
                self._name,
            )


class GlobalThreshold(_Global):
    """Stops every trial once one reaches a score, after saving that trial's checkpoint.

    Example:
        stop=GlobalThreshold("accuracy", 0.96, mode="max") | {"training_iteration": 100}

    `a & b` stops when one result reaches both thresholds.

    Args:
        metric: A key of the results. A result with NaN, None or no such key is passed over.
        threshold: Reached at `>=` for mode "max", and at `<=` for "min".
        mode: By default, the one that the script or a policy has for this metric.
        warmup: Results up to this iteration do not count.
        confirm: How many scored results in a row, from one trial, must reach it.
    """

    def __init__(
        self,
        metric: str,
        threshold: float,
        *,
        mode: Mode | None = None,
        warmup: int = 0,
        confirm: int = 1,
    ) -> None:
        name = "GlobalThreshold"
        rule = Threshold(
            _objective(name, metric, mode, warmup),
            arguments.number(name, "threshold", threshold),
            arguments.whole(name, "confirm", confirm, 1),
        )
        super().__init__(
            _describe(name, rule.objective, threshold=threshold, confirm=confirm), rule
        )

    def __and__(self, other: "GlobalThreshold") -> "GlobalThreshold":
        if not isinstance(other, GlobalThreshold):
            return super().__and__(other)
        both = copy.copy(self)
        both._name = f"{self._name} & {other._name}"
        both._fresh_others = (*self._fresh_others, other._fresh, *other._fresh_others)
        both._start(None)
        return both

    def _is_met_by(self, entry: Entry) -> bool:
        """Whether a kept checkpoint shows that this stopper has nothing left to wait for."""
        rules = cast(list[Threshold], [self._rule, *self._others])
        if any(rule.confirm > 1 for rule in rules):
            return Why.WINNER(self._name) in entry.reasons
        return all(rule.mark().reached(entry.result, entry.iteration) for rule in rules)


class GlobalPlateau(_Global):
    """Stops every trial once `patience` scores, from all trials together, bring no new best.

    Its winner is the best result so far, so it has each new overall best saved.

    Example:
        stop=GlobalPlateau("loss", mode="min", patience=200, min_delta=0.001)

    Args:
        metric: A key of the results. A result with NaN, None or no such key is passed over.
        mode: By default, the one that the script or a policy has for this metric.
        min_delta: The gain that restarts the count must be more than this, such as 0.001 or "1%".
            Small gains add up.
        unit: With "trials", `patience` counts the trials that end without having set a new best.
        warmup: Results up to this iteration do not count.
    """

    def __init__(
        self,
        metric: str,
        *,
        mode: Mode | None = None,
        patience: int,
        min_delta: float | str = 0.0,
        warmup: int = 0,
        unit: Literal["results", "trials"] = "results",
    ) -> None:
        name = "GlobalPlateau"
        if unit not in ("results", "trials"):
            arguments.refuse(name, "unit", "'results' or 'trials'", unit)
        rule = Plateau(
            _objective(name, metric, mode, warmup),
            arguments.whole(name, "patience", patience, 1),
            arguments.delta(name, min_delta),
            by_trials=unit == "trials",
        )
        super().__init__(
            _describe(name, rule.objective, patience=patience, min_delta=rule.min_delta, unit=unit),
            rule,
        )


class TrialPatience(JoinableStopper):
    """Stops one trial once `patience` of its scores in a row bring it no new best.

    Example:
        stop=TrialPatience("loss", mode="min", patience=5) | {"training_iteration": 100}

    Args:
        metric: A key of the results. A result with NaN, None or no such key is passed over.
        mode, min_delta: As in `GlobalPlateau`.
        warmup: Results up to this iteration do not count.
    """

    def __init__(
        self,
        metric: str,
        *,
        mode: Mode | None = None,
        patience: int = 5,
        min_delta: float | str = 0.0,
        warmup: int = 0,
    ) -> None:
        name = type(self).__name__
        self._rule = rule = Patience(
            _objective(name, metric, mode, warmup),
            arguments.whole(name, "patience", patience, 1),
            arguments.delta(name, min_delta),
        )
        self._name = _describe(name, rule.objective, patience=patience, min_delta=rule.min_delta)
        self._run: str | None = None
        self._typed = rule.objective  # This stays as the user gave it, perhaps with no mode.

    def __repr__(self) -> str:
        return self._name

    def _goals(self, script: Script) -> list[tuple[str, Objective]]:
        return [_filled(self, self._rule, self._typed, script)]

    def _join(self, run: Parts) -> None:
        if run.core.run.id != self._run:
            self._run, self._rule.trials = run.core.run.id, {}
        if run.stopping.is_new(self):
            run.check_stopper(self)
            run.reporter.watch(type(self).__name__, self._rule.objective.metric)
            for entry in run.core.index.entries():
                self._rule.catch_up(entry.trial_id, entry.iteration, entry.result)

    def _reopen(self, trial_ids: Collection[str]) -> None:
        for trial_id in self._rule.trials.keys() & trial_ids:
            best, _, iteration = self._rule.trials[trial_id]
            self._rule.trials[trial_id] = best, 0, iteration

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if (run := self._live_run()) is None:
            self._goals(Script())  # This refuses a mode that was left out.
        news = run.stopping.news(result) if run else result  # It labels no checkpoint.
        return self._rule.is_out(trial_id, iteration_of(result), news)

    def stop_all(self) -> bool:
        self._live_run()
        return False


class AnyStopper(JoinableStopper):
    """What `|` makes. Unlike Tune's `CombinedStopper`, it shows every result to every member."""

    def __init__(self, *members: StopCondition) -> None:
        self._members: list[Any] = []
        self._missing: set[object] = set()
        for member in members:
            if isinstance(member, AnyStopper):
                self._members += member._members
            elif isinstance(member, Mapping):
                self._members.append(_limits(member))
            elif callable(member) and not isinstance(member, type):
                self._members.append(member)
            else:
                arguments.refuse("|", "each side", "a Stopper, a dict or a function", member)

    def __repr__(self) -> str:
        return " | ".join(map(repr, self._members))

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        answers = [
            self._exceeds(member, result) if isinstance(member, dict) else member(trial_id, result)
            for member in self._members
        ]
        return any(answers)

    def stop_all(self) -> bool:
        self._live_run()
        return any(part.stop_all() for part in self._parts())

    def _parts(self) -> Sequence[Stopper]:
        stoppers = [member for member in self._members if isinstance(member, Stopper)]
        return sorted(stoppers, key=lambda stopper: not isinstance(stopper, OwnStopper))

    def _goals(self, script: Script) -> list[tuple[str, Objective]]:
        own = [member for member in self._members if isinstance(member, OwnStopper)]
        return [goal for member in own for goal in member._goals(script)]

    def _join(self, run: Parts) -> None:
        for member in self._members:
            if isinstance(member, OwnStopper):
                member._join(run)

    def _exceeds(self, limits: dict[str, float], result: dict[str, Any]) -> bool:
        for key, limit in limits.items():
            value = as_number(find(result, key))
            if value is None:
                Once(self._missing).warn(
                    key, "A result lacks the number %r, which the stop rule needs.", key
                )
            elif value >= limit:
                return True
        return False


def _limits(limits: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for key, value in limits.items():
        if (number := as_number(value)) is None:
            arguments.refuse("|", f"the limit for {key!r}", "a number (nest keys with '/')", value)
        numbers[key] = number
    return numbers


def _filled(
    stopper: Stopper, rule: StopRule | Patience, typed: Objective, script: Script
) -> tuple[str, Objective]:
    """Give the rule the objective that was typed, with the script's mode if it had none."""
    owner = type(stopper).__name__
    rule.objective = script.objective(owner, typed.metric, typed.mode, typed.warmup)
    return owner, rule.objective


def _objective(owner: str, metric: str, mode: Mode | None, warmup: int) -> Objective:
    """A mode that is left out stays None until the run starts, and `_filled` supplies it."""
    return Objective(
        arguments.metric(owner, metric),
        cast(Mode, None) if mode is None else arguments.mode(owner, mode),
        arguments.whole(owner, "warmup", warmup, 0),
    )


def _describe(name: str, objective: Objective, **settings: float | str) -> str:
    settings["warmup"] = objective.warmup
    given = {
        k: repr(v) if isinstance(v, str) else shown(v)
        for k, v in settings.items()
        if v != _DEFAULTS.get(k)
    }
    words = ", ".join(f"{key}={value}" for key, value in given.items())
    mode = f"mode={objective.mode!r}, " if objective.mode else ""
    return f"{name}({objective.metric!r}, {mode}{words})"
