"""Checking `KeepBest`'s plain values, and making rules of them."""

import re
from collections.abc import Sequence
from typing import Any

from humanfriendly import InvalidSize, parse_size

from tune_policies.core.rules import arguments
from tune_policies.core.rules.arguments import Mode, Scope
from tune_policies.core.rules.keep import KeepRule, Latest, ParetoFront, TopK
from tune_policies.core.rules.save import Every, OnImprovement, SaveRule
from tune_policies.core.rules.scores import Objective

# The library reads any word by its first letter, and so would take "20 gallons".
_SIZE = re.compile(
    r"\s*\d+(\.\d+)?\s*([kmgtp](i?b)?|b|((kilo|mega|giga|tera|peta)?)bytes?)?\s*", re.I
)


def save_rules(
    owner: str, min_delta: object, iterations: object, seconds: object
) -> list[SaveRule]:
    rules: list[SaveRule] = [OnImprovement(arguments.delta(owner, min_delta))]
    if iterations is not None:
        rules.append(Every(iterations=arguments.whole(owner, "recovery_iterations", iterations, 1)))
    if seconds is not None:
        rules.append(Every(seconds=arguments.number(owner, "recovery_seconds", seconds, 0)))
    return rules


def keep_rules(
    k: int, scope: Scope, most: int | None, objective: Objective
) -> tuple[KeepRule, ...]:
    if objective.over is not None:
        return (TopK(k, "experiment"),)
    top: KeepRule = front(objective, scope) if objective.others else TopK(k, scope, per_trial=most)
    return (top, Latest(1)) if scope == "trial" else (top,)


def front(objective: Objective, scope: Scope) -> ParetoFront:
    return ParetoFront(dict([(objective.metric, objective.mode), *objective.others]), scope)


def goals(
    owner: str, metric: object, mode: object
) -> tuple[str | None, Mode | None, tuple[tuple[str, Mode], ...]]:
    """The first metric and its mode, and the others of a front."""
    metrics, modes = (
        v if isinstance(v, Sequence) and not isinstance(v, str) else [v] for v in (metric, mode)
    )
    if len(metrics) != len(modes) or len(set(map(str, metrics))) != len(metrics) or not metrics:
        raise ValueError(
            f"{owner}: give different metrics with a mode for each, as in "
            f"(['accuracy', 'latency'], ['max', 'min']); got {metric!r} and {mode!r}."
        )
    if len(metrics) == 1 and modes[0] is None:
        return None if metrics[0] is None else arguments.metric(owner, metrics[0]), None, ()
    checked = [arguments.mode(owner, one) for one in modes]
    (first, its_mode), *others = zip(
        (arguments.metric(owner, m) for m in metrics), checked, strict=True
    )
    return first, its_mode, tuple(others)


def refuse_with_a_front(owner: str, **is_given: bool) -> None:
    for name in (name for name, given in is_given.items() if given):
        raise ValueError(
            f"{owner}: several metrics keep their whole Pareto front, so {name} does not apply. "
            "Leave it out. To bound the front, use max_bytes or where."
        )


def covering(rules: tuple[KeepRule, ...], mirrored: int) -> tuple[KeepRule, ...]:
    """The rules, widened so that they save and keep all that a mirror is to hold."""
    tops = [rule for rule in rules if isinstance(rule, TopK)]
    if mirrored <= max((top.k for top in tops), default=1):
        return rules
    most = min((top.per_trial for top in tops if top.per_trial), default=None)
    return (*rules, TopK(mirrored, "experiment", per_trial=most))


def per_trial(owner: str, value: object, scope: Scope, over: object) -> int | None:
    if value is None:
        return None
    if over is not None:
        raise ValueError(f"{owner}: with over=, each trial keeps one best. Leave out per_trial.")
    if scope == "trial":
        raise ValueError(
            f"{owner}: per_trial limits a trial's share of the experiment's top k. Pass "
            "scope='experiment', or use k alone for the top k of each trial."
        )
    return arguments.whole(owner, "per_trial", value, 1)


def grouping(
    owner: str, over: object, repeats: object, keep: Sequence[KeepRule] = ()
) -> tuple[str | None, int]:
    if over is None and repeats is None:
        return None, 1
    if not isinstance(over, str) or not over:
        arguments.refuse(
            owner, "over", "the config key in which repeats differ, such as 'fold'", over
        )
    if repeats is None:
        raise ValueError(f"{owner}: over= needs repeats=, the number of trials in a full group.")
    for rule in keep:
        per_trial(owner, getattr(rule, "per_trial", None), "experiment", over)
    return over, arguments.whole(owner, "repeats", repeats, 2)


def byte_count(owner: str, name: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():  # As in 20e9.
        value = int(value)
    if not isinstance(value, str):
        return arguments.whole(owner, name, value, 1)
    try:
        count = int(parse_size(value)) if _SIZE.fullmatch(value) else 0
    except InvalidSize:
        count = 0
    if count < 1:
        arguments.refuse(owner, name, "a size such as '20GB', '500 mb' or '1.5GiB'", value)
    return count


def callables(owner: str, name: str, value: object) -> list[Any]:
    given = list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    for one in [] if value is None else given:
        if not callable(one) or isinstance(one, type):
            arguments.refuse(owner, name, "a function (saved, final), or a list of them", one)
    return [] if value is None else given
