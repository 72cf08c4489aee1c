"""The checkpoints that trials hold on their nodes, from the order to the outcome."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from tune_policies.core import commands
from tune_policies.core.messages import HoldOutcome, Order
from tune_policies.core.records.types import Entry
from tune_policies.core.retention.held import Hold
from tune_policies.core.retention.index import CheckpointIndex
from tune_policies.text import log


@dataclass(eq=False)
class _Sent:
    hold: Hold
    is_taken: bool  # Whether the trial has said that it has the copy.
    displaces: Sequence[Hold] = ()  # Those stay until it has.
    wanted: bool = True
    released: bool = False  # Whether the trial has left the actor that has it.


class Holds:
    def __init__(
        self,
        index: CheckpointIndex,
        send: Callable[[commands.Command], None],
        written: Callable[[Entry], None],
        now: Callable[[], float],
    ) -> None:
        self._index, self._held = index, index.held
        self._send, self._written, self._now = send, written, now
        self._sent: dict[str, _Sent] = {}  # By token.
        self._early: dict[str, HoldOutcome] = {}  # Those that came before their hold was known.

    # Questions

    def __contains__(self, token: str) -> bool:
        return token in self._sent

    def wanted(self, folder: str | None = None) -> list[Hold]:
        found = (sent.hold for sent in self._sent.values() if sent.wanted)
        return [hold for hold in found if folder in (None, hold.folder)]

    def expected(self) -> list[str]:
        """The tokens of those whose outcome should come at any moment."""
        now = self._now()
        return [
            token
            for token, sent in self._sent.items()
            if sent.is_taken and (sent.released or sent.hold.due <= now)
        ]

    def unclaimed(self) -> list[str]:
        """Once the actors are gone: what functions wrote for results that never reached Tune."""
        return [outcome.path for outcome in self._early.values() if outcome.path]

    # From the core

    def ask(self, entry: Entry, within_s: float, channel: str) -> None:
        """Have a class copy its state."""
        now = self._now()
        hold = Hold(entry, now + within_s)
        if hold in (displaced := self._held.add(hold, now)):
            return self._drop(displaced)
        self._sent[hold.token] = _Sent(hold, False, displaced)
        own = tuple(other.token for other in displaced if other.folder == hold.folder)
        most = sum(plan.most_per_trial for plan in self._index.plans)
        order = Order(channel, entry.trial_id, hold.token, hold.due - now, most, own)
        return self._send(commands.Hold(hold.folder, order))

    def told(self, entry: Entry, within_s: float, *, own: bool) -> None:
        """A function has taken its copy already."""
        now = self._now()
        hold = Hold(entry, now + within_s, own)
        self._sent[hold.token] = _Sent(hold, True)
        displaced = self._held.add(hold, now)
        self._drop(displaced, {hold.token: hold.due - now} if hold.due < now + within_s else {})
        self._take_early(hold.token)

    def drop_displaced(self) -> None:
        if self._sent:
            self._drop(self._held.displaced(self._now()))

    # Events

    def taken(self, token: str, *, replaced: bool = True) -> None:
        """A class has its copy. Unless it saved at once, it has dropped its own displaced ones."""
        sent = self._sent[token]
        sent.is_taken = True
        self._drop(sent.displaces, knows=sent.hold.folder if replaced else None)
        self._take_early(token)

    def released(self, token: str) -> None:
        """Its trial has stopped or paused, so it is due."""
        if not (sent := self._sent[token]).released:
            sent.released = True
            if sent.wanted:
                sent.hold.due = self._now()
                self._send(commands.UpdateHolds((), {token: 0}))

    def hurry(self) -> None:
        if self._sent:
            self._send(commands.WriteNow([t for t, sent in self._sent.items() if not sent.wanted]))
        for sent in self._sent.values():
            sent.hold.due = -math.inf

    def ended(self, outcome: HoldOutcome) -> None:
        if (sent := self._sent.get(outcome.token)) is None or not sent.is_taken:
            self._early[outcome.token] = outcome
        elif outcome.problem is not None:
            self.lost(outcome.token, outcome.problem)
        else:
            self._close(sent)
            if outcome.path is not None:
                self._written(replace(sent.hold.entry, path=outcome.path))

    def lost(self, token: str, problem: str) -> None:
        self._close(sent := self._sent[token])
        for hold in () if sent.is_taken else sent.displaces:
            if hold.token in self._sent:
                self._held.reinstate(hold)
        if sent.wanted:
            log.warning(
                "The checkpoint that trial %s held for iteration %d is lost: %s. The stored "
                "checkpoints stay, and the score to beat falls back to theirs.",
                sent.hold.entry.trial_id,
                sent.hold.entry.iteration,
                problem,
            )

    def _close(self, sent: _Sent) -> None:
        del self._sent[sent.hold.token]
        self._held.remove(sent.hold)
        self._index.dirty.add(sent.hold.folder)

    def _take_early(self, token: str) -> None:
        if token in self._early:
            self.ended(self._early.pop(token))

    def _drop(
        self,
        holds: Iterable[Hold],
        sooner: dict[str, float] | None = None,
        knows: str | None = None,
    ) -> None:
        tokens = []
        for sent in filter(None, (self._sent.get(hold.token) for hold in holds)):
            sent.wanted = False
            if sent.released:
                self._index.dirty.add(sent.hold.folder)
            if sent.hold.folder != knows:
                tokens.append(sent.hold.token)
        if tokens or sooner:
            self._send(commands.UpdateHolds(tokens, sooner or {}))
