"""Finding a score in a result, and comparing scores."""

import difflib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tune_policies.rules.arguments import Mode

Result = Mapping[str, Any]

MISSING: Any = object()

# What Tune adds to every result. A list of keys for the user leaves these out.
_TUNES_OWN = frozenset(
    {
        "checkpoint_dir_name",
        "config",
        "date",
        "done",
        "experiment_tag",
        "hostname",
        "iterations_since_restore",
        "node_ip",
        "pid",
        "should_checkpoint",
        "time_since_restore",
        "time_this_iter_s",
        "time_total_s",
        "timestamp",
        "training_iteration",
        "trial_id",
    }
)


def find(result: Result, key: str) -> Any:
    """The value of a literal key, else of a nested one, else `MISSING`."""
    if key in result:
        return result[key]
    cut = key.find("/")
    while cut != -1:
        inner = result.get(key[:cut])
        if isinstance(inner, Mapping) and (value := find(inner, key[cut + 1 :])) is not MISSING:
            return value
        cut = key.find("/", cut + 1)
    return MISSING


def as_number(value: Any) -> float | None:
    """A number, or the one element of an array or tensor, as a float. Anything else is None."""
    if type(value) is float:
        return value
    try:
        value = value.item() if hasattr(value, "item") else value
        return float(value) if hasattr(value, "__float__") else None
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def iteration_of(result: Result) -> int:
    found = as_number(result.get("training_iteration"))
    return int(found) if found is not None and math.isfinite(found) else 0


def seconds_of(result: Result) -> float:
    """How long the trial had trained when it gave this result."""
    return as_number(result.get("time_total_s")) or 0.0


def merit(score: float, mode: Mode) -> float:
    """The score, turned so that more is better."""
    return score if mode == "max" else -score


def beats(score: float, bar: float | None, mode: Mode, min_delta: float = 0.0) -> bool:
    return bar is None or merit(score - bar, mode) > min_delta


@dataclass(frozen=True)
class Objective:
    """What to read from a result, and which way is better."""

    metric: str
    mode: Mode
    warmup: int = 0

    def score(self, result: Result, iteration: int) -> float | None:
        """The result's score, or None where it has none that counts."""
        if self.warmup and iteration <= self.warmup:
            return None
        value = as_number(find(result, self.metric))
        if value is None or math.isnan(value) or merit(value, self.mode) == -math.inf:
            return None
        return value


def keys(result: Result, prefix: str = "") -> Iterator[str]:
    """The names by which the user's own values can be found."""
    for key, value in result.items():
        if not prefix and key in _TUNES_OWN:
            continue
        if isinstance(value, Mapping):
            yield from keys(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}"


def suggest(metric: str, seen: Iterable[str]) -> str:
    """The nearest key to a metric that was not usable, and the keys that there are."""
    names = sorted(set(seen))
    others = [name for name in names if name != metric]
    nearest = difflib.get_close_matches(metric, others, n=1, cutoff=0.5) or [
        name for name in others if metric.lower() in name.lower()
    ]
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    more = f", and {len(names) - 30} more" if len(names) > 30 else ""
    return f"{guess}Results have: {', '.join(names[:30]) or 'nothing'}{more}."
