"""The core's view of the checkpoints that trials hold on their nodes.

It follows each hold from the request until the trial says that it was written, dropped or lost.
`driver/late_writes.py` carries the messages, and `worker/write_queue.py` has the copies.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from tune_policies.core import commands
from tune_policies.core.messages import HoldOutcome, HoldUpdates, Order
from tune_policies.core.records.types import Entry, ranked
from tune_policies.core.retention.displacing import Hold
from tune_policies.core.retention.index import CheckpointIndex
from tune_policies.core.rules.gate import is_resume_point
from tune_policies.text import Once, log


@dataclass(eq=False)
class _Sent:
    """A hold that a trial has been asked for or has reported, and whose outcome has not come."""

    hold: Hold
    path: str | None = None  # Where it is to be written. This is None until the copy is made.
    # The holds that it displaces are kept until the trial has made this copy.
    displaces: Sequence[Hold] = ()
    wanted: bool = True


class Holds:
    """The holds of one run. Each is known by its token, a name that is unique in the run."""

    def __init__(
        self,
        index: CheckpointIndex,
        send: Callable[[commands.Command], None],
        written: Callable[[Entry], None],
        delete: Callable[[Iterable[str]], None],
        now: Callable[[], float],
    ) -> None:
        self.losses = 0  # How many wanted checkpoints could not be stored.
        self._index, self._held = index, index.held
        self._send, self._written, self._delete, self._now = send, written, delete, now
        self._sent: dict[str, _Sent] = {}  # By token.
        # An outcome can arrive before the result or the answer that announces its hold.
        self._early: dict[str, HoldOutcome] = {}
        self._is_awaited = False
        self._once = Once()

    # Questions

    def __contains__(self, token: str) -> bool:
        return token in self._sent

    def has_any(self, folder: str) -> bool:
        """Whether a checkpoint of this trial may still reach storage."""
        return any(sent.hold.folder == folder for sent in self._sent.values())

    def wanted(self, folder: str | None = None) -> list[Hold]:
        """The holds that nothing has displaced, of one trial or of all."""
        found = (sent.hold for sent in self._sent.values() if sent.wanted)
        return [hold for hold in found if folder in (None, hold.folder)]

    def expected(self) -> list[str]:
        """The tokens of the holds that are due, so that their outcomes should come soon."""
        now = self._now()
        return [token for token, sent in self._sent.items() if sent.path and sent.hold.due <= now]

    def unclaimed(self) -> list[str]:
        """The paths that functions wrote for results that never reached Tune.

        Call this once the actors are gone.
        """
        return [outcome.path for outcome in self._early.values() if outcome.path]

    # From the core

    def request_copy(self, entry: Entry, within_s: float, channel: str) -> None:
        """Ask a class Trainable to copy its state, unless that copy would be displaced at once."""
        now = self._now()
        hold = Hold(entry, now + within_s, is_resume_point(within_s, own=False))
        if hold in (displaced := self._held.add(hold, now)):
            return self._drop(displaced)
        self._sent[hold.token] = _Sent(hold, displaces=displaced)
        order = Order(channel, entry.trial_id, hold.token, hold.due - now, self._index.most_held)
        return self._send(commands.CopyState(hold.folder, order))

    def on_reported_copy(self, entry: Entry, path: str, within_s: float, *, own: bool) -> None:
        """A function has reported a result whose checkpoint it has already copied."""
        now = self._now()
        hold = Hold(entry, now + within_s, is_resume_point(within_s, own=own))
        self._sent[hold.token] = _Sent(hold, displaces=self._held.add(hold, now))
        self.on_copy_made(hold.token, path)

    def drop_displaced(self) -> None:
        """Tell the trials to drop the holds that a newly stored checkpoint has displaced."""
        if self._sent:
            self._drop(self._held.displaced(self._now()))

    # Events

    def on_copy_made(self, token: str, path: str) -> None:
        """The trial has its copy, so the holds which that displaces can go."""
        sent = self._sent[token]
        sent.path = path
        self._drop(sent.displaces, also_tell=[sent.hold])
        if token in self._early:
            self.ended(self._early.pop(token))

    def make_due(self, token: str) -> None:
        """The hold's trial has stopped or paused, so its write is delayed no longer."""
        if (hold := self._sent[token].hold).due > (now := self._now()):
            hold.due = now
            self._tell([hold])

    def write_all_now(self) -> None:
        """Have every hold written without delay, because the run is stopping."""
        self._is_awaited, holds = True, [sent.hold for sent in self._sent.values()]
        for hold in holds:
            hold.due = min(hold.due, self._now())
        self._tell(holds)

    def ended(self, outcome: HoldOutcome) -> None:
        """A trial has said how a write went, or that it has dropped a hold."""
        if not outcome.is_final:
            self._once.warn(
                "retry",
                "A checkpoint did not reach storage: %s. Its copy stays on the trial's node, and "
                "the write is tried again.",
                outcome.problem,
            )
        elif (sent := self._sent.get(outcome.token)) is None or sent.path is None:
            self._early[outcome.token] = outcome
        elif outcome.problem is not None:
            self.lost(outcome.token, outcome.problem)
        else:
            self._close(sent)
            if outcome.path is not None:
                self._written(replace(sent.hold.entry, path=outcome.path))

    def lost(self, token: str, problem: str) -> None:
        """A hold will never be written. The holds that it was about to displace count again."""
        self._close(sent := self._sent[token])
        if sent.path is not None:
            self._delete([sent.path])  # A part of it may have been written.
        for hold in () if sent.path else sent.displaces:
            if hold.token in self._sent:
                self._held.reinstate(hold)
        if sent.wanted:
            self.losses += 1
            log.error(
                "The checkpoint of trial %s at iteration %d could not be stored, and is lost: %s. "
                "The stored checkpoints stay, and the score to beat falls back to theirs.",
                sent.hold.entry.trial_id,
                sent.hold.entry.iteration,
                problem,
            )

    def _close(self, sent: _Sent) -> None:
        del self._sent[sent.hold.token]
        self._held.remove(sent.hold)
        self._index.dirty.add(sent.hold.folder)

    def _drop(self, holds: Iterable[Hold], also_tell: Sequence[Hold] = ()) -> None:
        dropped = [hold for hold in holds if hold.token in self._sent]
        for hold in dropped:
            self._sent[hold.token].wanted = False
        self._tell([*dropped, *also_tell])

    def _tell(self, holds: Iterable[Hold]) -> None:
        """Send the trials of these holds their updates. A trial writes its best before the rest."""
        now = self._now()
        for folder, trial_id in dict.fromkeys((h.folder, h.entry.trial_id) for h in holds):
            own = [sent for sent in self._sent.values() if sent.hold.folder == folder]
            wanted = [sent.hold for sent in own if sent.wanted]
            entries = [hold.entry for hold in wanted]
            bests = {e.path for goal in self._index.objectives for e in ranked(entries, goal)[:1]}
            wanted.sort(key=lambda hold: hold.entry.path not in bests)
            updates = HoldUpdates(
                [sent.hold.token for sent in own if not sent.wanted],
                {hold.token: max(hold.due - now, 0) for hold in wanted},
                self._is_awaited,
            )
            self._send(commands.UpdateHolds(trial_id, updates))
