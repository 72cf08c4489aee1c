"""Finding a score in a result, and comparing scores."""

import difflib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tune_policies.core.rules.arguments import Mode
from tune_policies.core.rules.conditions import Condition
from tune_policies.pickles import Stored

Result = Mapping[str, Any]
TieBreak = Literal["earliest", "latest"] | tuple[str, Mode]

MISSING: Any = object()
# A later timestamp than this, some three thousand years from now, is not a real one.
_LAST_TIME = 1e11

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


def without_scores(result: Result) -> Result:
    """The part of a result that says only which step it was."""
    left_out = ("done", "should_checkpoint", "checkpoint_dir_name")
    return {key: result[key] for key in result if key in _TUNES_OWN and key not in left_out}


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
    found = result.get("training_iteration")
    return found if type(found) is int else int(_finite(result, "training_iteration"))


def timestamp_of(result: Result) -> float:
    """In Unix time, or 0 where a script has put something else under that key."""
    found = _finite(result, "timestamp")
    return found if 0 < found < _LAST_TIME else 0.0


def _finite(result: Result, key: str) -> float:
    found = as_number(result.get(key))
    return found if found is not None and math.isfinite(found) else 0.0


def seconds_of(result: Result) -> float:
    """How long the trial had trained when it gave this result."""
    return _finite(result, "time_total_s")


def mean(scores: Sequence[float]) -> float:
    """Finite scores have a finite mean, even where their sum overflows."""
    found = sum(scores) / len(scores)
    if math.isinf(found):
        found = sum(score / len(scores) for score in scores)
        return min(max(found, min(scores)), max(scores))
    return found


def merit(score: float, mode: Mode) -> float:
    """The score, turned so that more is better."""
    return score if mode == "max" else -score


def margin(min_delta: float | str, reference: float) -> float:
    return float(min_delta[:-1]) / 100 * abs(reference) if isinstance(min_delta, str) else min_delta


def beats(score: float, bar: float | None, mode: Mode, min_delta: float | str = 0.0) -> bool:
    """Whether a score is better than the bar by more than `min_delta`. Any score beats no bar."""
    return bar is None or merit(score - bar, mode) > margin(min_delta, bar)


def shown(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:g}"


class Bar(NamedTuple):
    """The score to beat, and what a result with the same score must exceed: see `Objective.tie`."""

    score: float
    tie: float = 0.0
    partial: bool = False  # The score is the mean of a window that is not full.


def is_repeated_evaluation(metric: str, config: object, iteration: int) -> bool:
    """RLlib reports its last evaluation again at each step until the next one."""
    if not metric.startswith("evaluation/") or not isinstance(config, Mapping):
        return False
    kind = "offline_evaluation" if "/offline_eval" in metric else "evaluation"
    interval = config.get(f"{kind}_interval")
    return isinstance(interval, int) and interval > 1 and iteration % interval != 0


@dataclass(frozen=True)
class Objective(Stored):
    """What to read from a result, which way is better, and how scores are compared."""

    metric: str
    mode: Mode
    warmup: int = 0
    tie_break: TieBreak = "earliest"
    over: str | None = None  # The config key in which the trials of one group differ.
    repeats: int = 1
    smooth: int = 1  # How many of a trial's last scores make the mean that ranks a result.
    where: tuple[Condition, ...] = ()
    others: tuple[tuple[str, Mode], ...] = ()  # The further metrics of a Pareto front.

    def __str__(self) -> str:
        return f"{self.metric} ({self.mode})"

    @property
    def qualifiers(self) -> str:
        """Its smoothing and its conditions, in words that can follow its name."""
        smoothed = f", by the mean of the last {self.smooth}" * (self.smooth > 1)
        return smoothed + f", where {' and '.join(map(str, self.where))}" * bool(self.where)

    @property
    def bare(self) -> "Objective":
        """The metric and mode alone."""
        return Objective(self.metric, self.mode)

    def score(self, result: Result, iteration: int) -> float | None:
        """The result's score, or None where it has none that counts."""
        if self.warmup and iteration <= self.warmup:
            return None
        value = as_number(find(result, self.metric))
        if value is None or math.isnan(value) or merit(value, self.mode) == -math.inf:
            return None
        if is_repeated_evaluation(self.metric, result.get("config"), iteration):
            return None
        if self.where and self.unmet(result):
            return None
        for other in self.others:
            if Objective(*other).score(result, iteration) is None:
                return None
        return value

    def point(self, result: Result) -> tuple[float, float] | None:
        """The result's point in a plot: its score against its iteration, or against a front's
        second metric.
        """
        score = self.score(result, iteration := iteration_of(result))
        across = Objective(*self.others[0]).score(result, iteration) if self.others else iteration
        return None if score is None or across is None else (across, score)

    def unmet(self, result: Result) -> list[Condition]:
        return [one for one in self.where if not one.holds(as_number(find(result, one.key)))]

    def window(self, before: Sequence[float], score: float | None) -> tuple[float, ...]:
        """A trial's last scores, after one more result."""
        return tuple(before) if score is None else (*before, score)[-self.smooth :]

    def standing(self, score: float | None, window: Sequence[float]) -> tuple[float | None, bool]:
        """The score that ranks a result, which under `smooth` is the window's mean, and whether the
        window is not yet full.
        """
        if score is None or self.smooth == 1:
            return score, False
        return mean(window or [score]), len(window) < self.smooth

    def tie(self, result: Result, sequence: float) -> float:
        """The value that breaks a tie of scores.

        The higher value wins, and after that the earlier result.
        """
        if isinstance(self.tie_break, str):
            return sequence if self.tie_break == "latest" else 0.0
        second = Objective(*self.tie_break)
        value = second.score(result, iteration_of(result))
        return -math.inf if value is None else merit(value, second.mode)


def keys(result: Result, prefix: str = "") -> Iterator[str]:
    """The names by which the user's own values can be found."""
    for key, value in result.items():
        if not prefix and key in _TUNES_OWN:
            continue
        if isinstance(value, Mapping):
            yield from keys(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}"


def suggest(metric: str, seen: Iterable[str], holders: str = "Results") -> str:
    """The nearest key to a metric that was not usable, and the other keys."""
    names = sorted(set(seen) - {metric})
    nearest = difflib.get_close_matches(metric, names, n=1, cutoff=0.5) or [
        name for name in names if metric.lower() in name.lower()
    ]
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    more = f", and {len(names) - 30} more" if len(names) > 30 else ""
    return f"{guess}{holders} have: {', '.join(names[:30]) or 'nothing else'}{more}."
