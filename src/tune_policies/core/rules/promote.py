"""When a run's best becomes a mirror's best, and which old runs leave the mirror."""

from collections.abc import Collection, Sequence
from typing import Literal

from tune_policies.core.rules.arguments import Mode
from tune_policies.core.rules.scores import Objective, beats

Promote = Literal["live", "final", "better", "final_if_better", "never"]

PROMOTE: tuple[Promote, ...] = ("live", "final", "better", "final_if_better", "never")


def compares(promote: Promote) -> bool:
    return promote in ("better", "final_if_better")


def why_not_due(promote: Promote, *, succeeded: bool) -> str | None:
    if promote == "never":
        return "promote is 'never'"
    waits = promote in ("final", "final_if_better") and not succeeded
    return "the run has not ended normally" if waits else None


def is_comparable(one: Objective, other: Objective) -> bool:
    first, second = ((g.bare, g.over is None, g.smooth, set(g.where)) for g in (one, other))
    return first == second


def replaces(score: float | None, current: float | None, mode: Mode, *, same_run: bool) -> bool:
    """Where the two are compared. A score is None for an unfinished group, which beats nothing."""
    if score is None:
        return False
    return beats(score, current, mode) or (same_run and score == current)


def surplus_runs(newest_first: Sequence[str], spared: Collection[str], limit: int) -> list[str]:
    """The runs to remove so that `limit` are left. The spared count, and stay even beyond it."""
    room = max(limit - sum(run in spared for run in newest_first), 0)
    return [run for run in newest_first if run not in spared][room:]
