"""Stoppers that suspend the run, so that `Tuner.restore` carries on with it.

Tune calls them in the driver and pickles them with the run, so their state is a stored format.
"""

import signal
import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from tune_policies.api.stoppers import JoinableStopper
from tune_policies.core.rules import arguments
from tune_policies.driver.parts import Parts
from tune_policies.text import Once

_A_TIME = "seconds, a timedelta or a datetime that lies ahead"
_UNIX_TIME = 1e9  # Over thirty years is no duration.


class _Suspender(JoinableStopper):
    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self._live_run()
        return False

    def stop_all(self) -> bool:
        self._live_run()
        return False


class Deadline(_Suspender):
    """Suspends the run at a set time. A restore starts a fresh clock.

    Example:
        stop=Deadline(3600, grace=60)

    Args:
        when: Seconds or a `timedelta` from the start of the run, or a `datetime`. One with no
            time zone is local time.
        grace: From then on, how many seconds each running trial has to finish its step and save.
    """

    def __init__(
        self, when: float | timedelta | datetime, *, grace: float | timedelta = 60
    ) -> None:
        self._grace_s = _seconds("Deadline", "grace", grace)
        self._at: float | None = None
        self._after_s = 0.0
        self._said: set[object] = set()
        if isinstance(when, datetime):
            self._at = when.timestamp()
            self._text = when.isoformat(" ", "seconds")
        else:
            self._after_s = _seconds("Deadline", "when", when, _A_TIME)
            self._text = f"{self._after_s:g} s"
        if not 0 < (self._after_s if self._at is None else self._at - time.time()) < _UNIX_TIME:
            arguments.refuse("Deadline", "when", _A_TIME, when)

    def __repr__(self) -> str:
        return f"Deadline({self._text}, grace={self._grace_s:g})"

    def _join(self, run: Parts) -> None:
        started = run.suspension.started
        at = started + self._after_s if self._at is None else self._at
        if at <= started and run.tune.settings.resumed:
            Once(self._said).warn(
                started, "%s has passed, so this restore has no deadline.", repr(self)
            )
        else:
            run.suspension.at(at, self._grace_s, f"the deadline ({self._text}) was reached")


class OnRequest(_Suspender):
    """Suspends the run on a signal, or on `tune-policies stop EXPERIMENT`.

    Example:
        stop=OnRequest(signals=("SIGTERM",), grace=25)

    Args:
        signals: Names or numbers. They are caught while the run lasts. It may be empty.
        grace: How many seconds each running trial has to finish its step and save.
    """

    def __init__(
        self,
        *,
        signals: str | int | Sequence[str | int] = ("SIGTERM",),
        grace: float | timedelta = 25,
    ) -> None:
        given = (
            [signals] if isinstance(signals, str) or not isinstance(signals, Sequence) else signals
        )
        self._signals = list(map(_signal_name, given))
        self._grace_s = _seconds("OnRequest", "grace", grace)

    def __repr__(self) -> str:
        return f"OnRequest(signals={tuple(self._signals)}, grace={self._grace_s:g})"

    def _join(self, run: Parts) -> None:
        run.suspension.on_request(self._signals, self._grace_s)


def _seconds(
    owner: str, name: str, value: object, expected: str = "seconds or a timedelta, 0 or more"
) -> float:
    try:
        return arguments.number(
            owner, name, value.total_seconds() if isinstance(value, timedelta) else value, 0
        )
    except ValueError:
        arguments.refuse(owner, name, expected, value)


def _signal_name(given: object) -> str:
    catchable = [one for one in signal.Signals if one.name not in ("SIGKILL", "SIGSTOP")]
    typed = given.strip().upper() if isinstance(given, str) else given
    names = [one.name for one in catchable if typed in (one.name, one.name[3:], one.value)]
    if not names or typed is True:
        arguments.refuse(
            "OnRequest", "each of signals", "a signal that can be caught, such as 'SIGTERM'", given
        )
    return names[0]
