"""When a run's best becomes a mirror's best, and which old runs leave the mirror."""

from collections.abc import Collection, Sequence
from typing import Literal

from tune_policies.core.rules.arguments import Mode
from tune_policies.core.rules.scores import Objective, beats

Promote = Literal["live", "final", "better", "final_if_better", "never"]

PROMOTE: tuple[Promote, ...] = ("live", "final", "better", "final_if_better", "never")
DEFAULT_PROMOTE: Promote = "better"


def compares(promote: Promote) -> bool:
    """Whether this setting promotes a run only if it beats the mirror's current best."""
    return promote in ("better", "final_if_better")


def why_not_due(promote: Promote, *, succeeded: bool) -> str | None:
    """Why the setting allows no promotion now, or None if it allows one."""
    if promote == "never":
        return "promote is 'never'"
    waits = promote in ("final", "final_if_better") and not succeeded
    return "the run has not ended normally" if waits else None


def is_comparable(one: Objective, other: Objective) -> bool:
    """Whether scores under these two objectives mean the same."""
    first, second = ((g.bare, g.over is None, g.smooth, set(g.where)) for g in (one, other))
    return first == second


def replaces(score: float | None, current: float | None, mode: Mode, *, same_run: bool) -> bool:
    """Whether a run's best beats the mirror's current best.

    The score of an unfinished group is None, and beats nothing.
    """
    if score is None:
        return False
    return beats(score, current, mode) or (same_run and score == current)


def surplus_runs(newest_first: Sequence[str], spared: Collection[str], limit: int) -> list[str]:
    """The runs to remove so that `limit` are left.

    Spared runs count, and stay even beyond the limit.
    """
    room = max(limit - sum(run in spared for run in newest_first), 0)
    return [run for run in newest_first if run not in spared][room:]
