"""Joining rules with `|`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tune_policies.core.rules import arguments
from tune_policies.pickles import Stored


class Joinable(Stored):
    """Lets a rule be joined with `|` to any object that has the same `wants` or `keep` method."""

    _method: ClassVar[str]

    def __or__(self, other: object) -> "AnyOf":
        return AnyOf(members("|", "each side", (self, other), self._kind()))

    def __ror__(self, other: object) -> "AnyOf":
        return AnyOf(members("|", "each side", (other, self), self._kind()))

    def _kind(self) -> str:
        return self._method


@dataclass(frozen=True, repr=False)
class AnyOf(Joinable):
    """Several save rules or several keep rules.

    A checkpoint is saved or kept if any of them wants it.
    """

    rules: tuple[Any, ...]

    def _kind(self) -> str:
        return "wants" if all(hasattr(rule, "wants") for rule in self.rules) else "keep"

    def __repr__(self) -> str:
        return " | ".join(map(repr, self.rules))


def members(owner: str, name: str, rule: object, method: str) -> tuple[Any, ...]:
    """The single rules in a rule, a union or a list, each checked to have `method`."""
    if isinstance(rule, AnyOf):
        rule = rule.rules
    if isinstance(rule, list | tuple) and rule:
        return tuple(one for part in rule for one in members(owner, name, part, method))
    if isinstance(rule, type) or not callable(getattr(rule, method, None)):
        example = "OnImprovement()" if method == "wants" else "TopK(1)"
        arguments.refuse(owner, name, f"a rule with a {method}() method, such as {example}", rule)
    return (rule,)
