"""Deciding whether a stopper has really ended the run, and letting the saves in flight land.

A stopper of this package only claims a stop. Inside a user's own Stopper that may not be enough,
so nothing happens until the stopper that Tune holds says that the run is over.
"""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ray.tune import Stopper
from ray.tune.experiment import Trial
from ray.tune.stopper import TimeoutStopper

from tune_policies.core.messages import Notes, take_notes
from tune_policies.core.records import layout
from tune_policies.core.rules.scores import Result
from tune_policies.core.rules.stop import AllMarks, Plateau, StopRule
from tune_policies.ray_compat import stopping
from tune_policies.ray_compat.controller import Tune
from tune_policies.text import log

if TYPE_CHECKING:
    from tune_policies.driver.session import Session

_STEP_GRACE_S = 1.0  # A trial whose step ends this soon after the stop still gets its cleanup().


class OwnStopper(Stopper):
    """A stopper of this package."""

    def _join(self, session: "Session") -> None:
        """Tell the session about itself. It may be called many times."""

    def _parts(self) -> Sequence[Stopper]:
        return [self]


class Stopping:
    def __init__(
        self,
        tune: Tune,
        reason: str | None,
        added: Sequence[OwnStopper],
        before_stop: Callable[[], None],
    ) -> None:
        self.reason = reason
        self.resumable = False  # Whether a restore may train on.
        self.fired: str | None = None  # The name of the stopper whose claim ended the run.
        self.rules: dict[str, Sequence[StopRule]] = {}  # By the names of their stoppers.
        self.notes = Notes()  # Those that came with the result in hand.
        self._tune, self._before_stop = tune, before_stop
        self._members = [*stopping.intercept(tune, self._on_result, self._on_step), *added]
        self._claims: dict[str, str] = {}
        self._wins: list[str] = []
        self._deciding: str | None = None  # The claim that was made or consulted last.
        self._pings: list[tuple[Any, Any]] = []
        self._at_their_end: set[str] = set()  # The trials that were done, or hit their own limit.
        if (typed := stopping.replaced_rule(tune)) is not None:
            was, now = (_describe(*rule) for rule in typed)
            if was != now:
                log.warning(
                    "The script's stop rule (%s) is not used: Tune carries on with the one that "
                    "it stored with the experiment (%s). To use the new one, start a new run.",
                    now,
                    was,
                )

    def trial_ended(self, trial_id: str) -> None:
        for rule in (rule for rules in self.rules.values() for rule in rules):
            if isinstance(rule, Plateau):
                rule.trial_ended(trial_id)

    def ended_by_itself(self, trial: Trial) -> bool:
        return trial.trial_id in self._at_their_end or stopping.has_met_criteria(trial)

    @property
    def own_stoppers(self) -> list[OwnStopper]:
        return [member for member in self._members if isinstance(member, OwnStopper)]

    @property
    def marks(self) -> tuple[AllMarks, ...]:
        return tuple(AllMarks(tuple(r.mark() for r in rules)) for rules in self.rules.values())

    def scored(self, result: Result) -> Result:
        """The result in hand, less the values that were measured on earlier weights."""
        stale = self.notes.stale
        return {k: v for k, v in result.items() if k not in stale} if stale else result

    def win(self, name: str) -> None:
        """The result in hand is this stopper's winner, unless a later one is."""
        self._wins.append(name)

    def take_wins(self) -> list[str]:
        wins, self._wins = self._wins, []
        return wins

    def claim(self, name: str, reason: str) -> None:
        self._claims[name], self._deciding = reason, name

    def has_claim(self, name: str) -> bool:
        if name in self._claims:
            self._deciding = name
        return name in self._claims

    def ask(self) -> bool:
        """Whether the run is to end now. Sets the reason, where one is known."""
        if self.reason is not None:
            return True
        for member in self.own_stoppers:
            for part in member._parts():
                if self._ends(part):
                    self.reason = self.reason or f"{type(part).__name__} ended the experiment"
                    return True
        return any(self._ends(m) for m in self._members if not isinstance(m, OwnStopper))

    def kill_busy(self) -> None:
        """Call once Tune has stopped the trials."""
        pings, self._pings = self._pings, []
        stopping.kill_busy(pings, _STEP_GRACE_S)

    def _ends(self, stopper: Stopper) -> bool:
        if not stopper.stop_all():
            return False
        if isinstance(stopper, TimeoutStopper):
            if stopper in self._members:
                self.reason, self.resumable = "Tune's time budget (time_budget_s) ran out", True
        elif self._deciding is not None:
            self.fired, self.reason = self._deciding, self._claims[self._deciding]
        return True

    def _on_result(self, trial_id: str, result: dict[str, Any]) -> bool:
        self.notes, self._deciding = take_notes(result), None
        if self.notes.token and not self.notes.asked:  # Tune's logs read as without holding.
            result["checkpoint_dir_name"] = layout.name_of(self.notes.path)
        if result.get("done"):
            self._at_their_end.add(trial_id)
        if self.reason is not None:
            return True
        stops = False
        for member in self._members:
            # As in CombinedStopper, the first True ends the asking. But a win must not be missed.
            if not stops or isinstance(member, OwnStopper):
                stops |= bool(member(trial_id, result))
        if stops and self._deciding is None:
            self._at_their_end.add(trial_id)
        return stops

    def _on_step(self) -> bool:
        ends = self.ask()
        if self.reason is not None and not self.resumable:
            stopping.drop_waiting(self._tune)
            if any(trial.is_saving for trial in self._tune.running) and not self._tune.fails_fast:
                return False
            self._before_stop()
            self._pings = stopping.ping(self._tune.running)
        elif ends or self._tune.fails_fast:
            self._before_stop()
        return ends


def _describe(stoppers: Sequence[Stopper], criteria: dict[str, Any]) -> str:
    """Only this package's stoppers show their settings."""
    names = [repr(s) if isinstance(s, OwnStopper) else type(s).__name__ for s in stoppers]
    shown = [name for name in names if name != "NoopStopper"] + [str(criteria)] * bool(criteria)
    return re.sub(r" at 0x\w+", "", " | ".join(shown)) or "none"
