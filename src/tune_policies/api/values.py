"""Checking `KeepBest`'s plain values, and making rules of them."""

import re
from collections.abc import Sequence
from typing import Any

from tune_policies.core.rules import arguments
from tune_policies.core.rules.arguments import Mode, Scope
from tune_policies.core.rules.keep import KeepRule, Latest, ParetoFront, TopK
from tune_policies.core.rules.scores import Objective

# humanfriendly reads a unit by its first letter, and would accept "20 gallons". So the text must
# match this first.
_SIZE = re.compile(
    r"\s*\d+(\.\d+)?\s*([kmgtp](i?b)?|b|((kilo|mega|giga|tera|peta)?)bytes?)?\s*", re.I
)


def keep_rules(
    k: int, scope: Scope, most: int | None, objective: Objective
) -> tuple[KeepRule, ...]:
    if objective.over is not None:
        return (TopK(k, "experiment"),)
    top: KeepRule = (
        ParetoFront._of(objective, scope) if objective.others else TopK(k, scope, per_trial=most)
    )
    return (top, Latest(1)) if scope == "trial" else (top,)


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


def repeats(owner: str, over: object, repeats: object) -> int | None:
    """Check `over` and `repeats`, which go together."""
    if over is None and repeats is None:
        return None
    if not isinstance(over, str) or not over:
        arguments.refuse(
            owner, "over", "the config key in which repeats differ, such as 'fold'", over
        )
    if repeats is None:
        raise ValueError(f"{owner}: over= needs repeats=, the number of trials in a full group.")
    return arguments.whole(owner, "repeats", repeats, 2)


def seconds_or_none(owner: str, name: str, value: object) -> float | None:
    return None if value is None else arguments.number(owner, name, value, 0)


def byte_count(owner: str, name: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():  # As in 20e9.
        value = int(value)
    if not isinstance(value, str):
        return arguments.whole(owner, name, value, 1)
    # The import is late, since a server's install lacks this package.
    from humanfriendly import InvalidSize, parse_size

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
