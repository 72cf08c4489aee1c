"""Choosing which of a framework's metrics to report."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tune_policies.rules.scores import suggest
from tune_policies.text import Once

Names: TypeAlias = str | Sequence[str] | Mapping[str, str] | None


class Selection:
    """All metrics, some by name, or some under new names: `{name in Tune: framework's name}`."""

    def __init__(self, names: Names) -> None:
        names = [names] if isinstance(names, str) else names or ()
        self._names = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
        self._once = Once()

    def pick(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        if not self._names:
            return dict(metrics)
        for name in self._names.values():
            if name not in metrics:
                self._once.warn(name, "There is no metric %r. %s", name, suggest(name, metrics))
        return {key: metrics[name] for key, name in self._names.items() if name in metrics}
