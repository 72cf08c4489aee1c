"""The checkpoints that one worker process holds, and the writing of them in the background.

`node_copies.py` supplies the copies. One thread writes them, one at a time. A second thread reads the
driver's updates from the mailbox, deletes the copies that the driver drops, and posts the outcomes.
So a write that is slow, or stuck, keeps neither the trial nor the clean-up waiting.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

from tune_policies import runtime
from tune_policies.core.messages import OUTCOMES, PATIENCE, UPDATES, HoldOutcome, HoldUpdates, Order
from tune_policies.text import cause

_POLL_S = 0.25
_LONGEST_PAUSE_S, _LONGEST_AWAITED_PAUSE_S = 15.0, 1.0  # Between two tries of a failing write.


class Unwritable(Exception):
    """A write has failed for a reason that no further try can mend."""


class Content(Protocol):
    """A checkpoint on the node, and the place on storage that is set aside for it."""

    path: str

    def write(self) -> None:
        """After a failure, this is called again."""

    def discard(self) -> None: ...

    def free_memory(self) -> None:
        """Free a dropped snapshot. This must be quick, so `discard` deletes any files."""

    @property
    def takes_room(self) -> bool: ...


class Post(Protocol):
    """The mailbox, as the holder uses it."""

    def put(self, name: str, value: object) -> bool: ...

    def get(self, name: str) -> Any: ...


@dataclass(eq=False)
class _Held:
    order: Order
    content: Content
    due: float
    place: float = math.inf  # Of a trial's holds that are due, the lowest is written first.
    dropped: bool = False
    writing: bool = False
    awaited_since: float = math.inf  # From when on something has been waiting for its write.
    failures: int = 0
    failing_since: float = math.inf
    problem: str | None = None  # Why its last write failed.
    retry_at: float = -math.inf

    @property
    def next_try(self) -> float:
        return math.inf if self.dropped else max(self.due, self.retry_at)

    def hurry(self) -> None:
        """Something now waits for this hold, so its write is not put off any more."""
        if self.awaited_since == math.inf:
            self.awaited_since = now = runtime.now()
            self.due, self.retry_at = min(self.due, now), -math.inf


class WriteQueue:
    """Keeps a process's holds.

    It outlasts a trial, since a reused actor starts the next trial while the last one's best is
    still being written.
    """

    def __init__(self, mailbox: Callable[[str], Post]) -> None:
        self._mailbox, self._changed = mailbox, runtime.condition()
        self._held: list[_Held] = []
        self._untold: list[tuple[str, HoldOutcome]] = []  # Each with the channel of its run.
        runtime.start("write the held checkpoints", self._write_in_turn)
        runtime.start("keep in touch with the driver", self._keep_in_touch)

    @property
    def is_empty(self) -> bool:
        return not self._held

    def hold(self, order: Order, capture: Callable[[], Content]) -> str:
        """Make a copy with `capture`, and hold it. Returns the path at which it will be stored."""
        due = runtime.now() + order.within_s
        self.make_room(order)
        content = capture()
        with self._changed:
            self._held.append(_Held(order, content, due))
            self._changed.notify_all()
        return content.path

    def drain(self, tokens: Collection[str] | None = None) -> None:
        """Write these holds, or all, and wait until the driver can know how that went."""

        def left() -> list[_Held]:
            return [held for held in self._held if tokens is None or held.order.token in tokens]

        self._read_updates()
        with self._changed:
            for held in left():
                held.hurry()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not left() and not self._untold)

    def make_room(self, order: Order) -> None:
        """Wait until this trial holds few enough copies to take another.

        The trial may have `order.most` copies that wait, and one that is being written or deleted.
        A reused actor may have as many again from its earlier trials.
        """
        self._read_updates()
        with self._changed:
            while True:
                live = [held for held in self._held if held.content.takes_room]
                own = [held for held in live if held.order.trial_id == order.trial_id]
                for some, most in ((own, order.most), (live, 2 * order.most + 1)):
                    waiting = [held for held in some if not (held.dropped or held.writing)]
                    if len(waiting) > most:
                        min(waiting, key=lambda held: held.due).hurry()
                self._changed.notify_all()
                if len(own) <= order.most + 1 and len(live) <= 2 * (order.most + 1):
                    return
                self._changed.wait(_POLL_S)

    # The driver's updates

    def _read_updates(self) -> None:
        with self._changed:
            orders = [held.order for held in self._held if not held.dropped]
        for channel, trial_id in dict.fromkeys((one.channel, one.trial_id) for one in orders):
            if (message := self._mailbox(channel).get(UPDATES + trial_id)) is not None:
                self._apply(trial_id, HoldUpdates(*message))

    def _apply(self, trial_id: str, updates: HoldUpdates) -> None:
        with self._changed:
            now, places = runtime.now(), list(updates.due_in_s)
            own = [held for held in self._held if held.order.trial_id == trial_id]
            for held in (held for held in own if not held.dropped):
                if (token := held.order.token) in updates.drop:
                    held.dropped = True
                    if not held.writing:
                        held.content.free_memory()
                        if held.due <= now:  # The newest takes the turn that this one had.
                            own[-1].due = min(own[-1].due, held.due)
                elif token in places:
                    held.place = places.index(token)
                    held.due = min(held.due, now + updates.due_in_s[token])
                    if updates.is_awaited:
                        held.hurry()
            self._changed.notify_all()

    def _keep_in_touch(self) -> None:
        def dropped() -> list[_Held]:
            return [held for held in self._held if held.dropped and not held.writing]

        read_at = runtime.now()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._held or self._untold)
                if not (self._untold or dropped()):
                    self._changed.wait(max(read_at + _POLL_S - runtime.now(), 0))
                finished = dropped()
            self._tell()
            for held in finished:
                self._end(held, HoldOutcome(held.order.token, problem=held.problem))
            if runtime.now() >= read_at + _POLL_S:
                read_at = runtime.now()
                self._read_updates()

    def _tell(self) -> None:
        """Post the outcomes so far. Those that do not get through are sent with the next ones."""
        untold = list(self._untold)
        # The driver reads the messages in the order of their names.
        name = f"{OUTCOMES}{runtime.now():020.6f}-{runtime.token(8)}"
        sent = (
            self._mailbox(channel).put(name, [one for its, one in untold if its == channel])
            for channel in dict(untold)
        )
        if untold and all(sent):
            with self._changed:
                del self._untold[: len(untold)]
                self._changed.notify_all()

    # Writing

    def _write_in_turn(self) -> None:
        while True:
            held = self._next_due()
            try:
                held.content.write()
            except BaseException as error:  # A user's writer may even call sys.exit.
                self._failed(held, error)
            else:
                self._end(held, HoldOutcome(held.order.token, held.content.path))

    def _next_due(self) -> _Held:
        """Wait for a hold that is due and, by the driver's latest word, still wanted."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not all(held.dropped for held in self._held))
                if (wait := min(held.next_try for held in self._held) - runtime.now()) > 0:
                    self._changed.wait(wait)
                    continue
            self._read_updates()
            with self._changed:
                if due := [held for held in self._held if held.next_try <= runtime.now()]:
                    # An earlier trial of this actor goes first, since its end waits for that.
                    own = [held for held in due if held.order.trial_id == due[0].order.trial_id]
                    first = min(own, key=lambda held: held.place)
                    first.writing = True
                    return first

    def _failed(self, held: _Held, error: BaseException) -> None:
        """Try again for as long as nothing waits for the hold, and then for the run's patience."""
        token, now = held.order.token, runtime.now()
        if isinstance(error, Unwritable):
            return self._end(held, HoldOutcome(token, problem=str(error)))
        held.failures, held.problem = held.failures + 1, cause(error)
        held.failing_since = min(held.failing_since, now)
        patience = self._mailbox(held.order.channel).get(PATIENCE) or math.inf
        if now - max(held.awaited_since, held.failing_since) > patience:
            return self._end(held, HoldOutcome(token, problem=held.problem))
        with self._changed:
            if held.failures == 1:
                notice = HoldOutcome(token, problem=held.problem, is_final=False)
                self._untold.append((held.order.channel, notice))
            longest = (
                _LONGEST_PAUSE_S if held.awaited_since == math.inf else _LONGEST_AWAITED_PAUSE_S
            )
            held.retry_at = now + min(0.05 * 2.0 ** min(held.failures, 10), longest)
            held.writing = False
            self._changed.notify_all()
        return None

    def _end(self, held: _Held, outcome: HoldOutcome) -> None:
        held.content.discard()
        with self._changed:
            self._held.remove(held)
            self._untold.append((held.order.channel, outcome))
            self._changed.notify_all()
