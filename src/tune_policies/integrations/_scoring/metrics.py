"""Choosing which of a framework's metrics to report, and when."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from tune_policies.core.rules import arguments
from tune_policies.core.rules.scores import suggest
from tune_policies.text import Once

Names: TypeAlias = str | Sequence[str] | Mapping[str, str] | None
Postprocess: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]


class Selection:
    """All metrics, some by name, or some under new names: `{name in Tune: framework's name}`."""

    def __init__(self, names: Names) -> None:
        names = [names] if isinstance(names, str) else names or ()
        self._names = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
        self._once = Once()

    def pick(self, metrics: Mapping[str, Any], *, quiet: bool = False) -> dict[str, Any]:
        """The chosen metrics.

        Pass `quiet` for a part of the metrics, which may lack a chosen one without a warning.
        """
        if not self._names:
            return dict(metrics)
        for name in self._names.values():
            if name not in metrics and not quiet:
                self._once.warn(name, "There is no metric %r. %s", name, suggest(name, metrics))
        return {key: metrics[name] for key, name in self._names.items() if name in metrics}

    def renamed(self, names: Collection[str]) -> list[str]:
        """What Tune calls these metrics of the framework's."""
        return (
            [key for key, name in self._names.items() if name in names]
            if self._names
            else list(names)
        )


def hooks(owner: str, name: str, value: object, known: Sequence[str]) -> list[str]:
    given = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    for hook in given:
        if hook not in known:
            arguments.refuse(owner, name, f"one of {', '.join(known)}, or a list of them", hook)
    return list(map(str, given))
