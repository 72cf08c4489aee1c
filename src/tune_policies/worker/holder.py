"""The holds of one worker process, and the thread that writes each when it is due."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tune_policies import runtime
from tune_policies.core.messages import OUTCOMES, WRITE_NOW, HoldOutcome, Order
from tune_policies.text import cause

_POLL_S = 0.25
_MOST_UNTOLD = 50
_MOST_TRIES = 20


class Content(Protocol):
    """A checkpoint on the node, and the place on storage that is set aside for it."""

    path: str

    def write(self) -> None: ...

    def discard(self) -> None: ...

    def free_memory(self) -> None:
        """It is dropped. This must be quick: its files are deleted on the holder's thread."""

    @property
    def takes_room(self) -> bool: ...


class Post(Protocol):
    def put(self, name: str, value: object) -> bool: ...
    def get(self, name: str) -> Any: ...


@dataclass(eq=False)
class _Held:
    order: Order
    content: Content
    due: float
    dropped: bool = False
    writing: bool = False


class Holder:
    """It outlasts a trial: a reused actor starts the next while the last one's best is written."""

    def __init__(self, mailbox: Callable[[str], Post]) -> None:
        self._mailbox, self._changed = mailbox, runtime.condition()
        self._held: list[_Held] = []
        self._untold: list[HoldOutcome] = []
        runtime.start("write the held checkpoints", self._serve)

    def hold(self, order: Order, capture: Callable[[], Content]) -> str:
        """Returns the path that it will have if it is written."""
        due = runtime.now() + order.within_s
        self.make_room(order)
        content = capture()
        with self._changed:
            self._held.append(_Held(order, content, due))
        self.update(order.replaces, {})
        return content.path

    def update(self, drop: Collection[str], within_s: Mapping[str, float]) -> None:
        """Drop some holds, and bring others forward."""
        with self._changed:
            for held in self._held:
                if held.order.token in drop and not held.writing:
                    held.dropped, held.due = True, -math.inf
                    held.content.free_memory()
                elif held.order.token in within_s:
                    held.due = min(held.due, runtime.now() + within_s[held.order.token])
            self._changed.notify_all()

    def drain(self, tokens: Collection[str] | None = None) -> None:
        """Write these holds, or all, and wait for that."""

        def left() -> list[str]:
            return [h.order.token for h in self._held if tokens is None or h.order.token in tokens]

        with self._changed:
            self.update((), dict.fromkeys(left(), 0))
            self._changed.wait_for(lambda: not left())

    def make_room(self, order: Order) -> None:
        """With the new one, a trial has `most + 1` copies, beside one of an earlier trial's."""
        with self._changed:
            while True:
                live = [held for held in self._held if held.content.takes_room]
                own = [held for held in live if held.order.trial_id == order.trial_id]
                if len(own) <= order.most and len(live) <= order.most + 1:
                    return
                self.update((), {min(live, key=lambda held: held.due).order.token: 0})
                self._changed.wait()

    def _serve(self) -> None:
        while True:
            held = self._next_due()
            self._untold.append(_finish(held))
            # Drops are many and the driver is in no hurry for them, so they are told in batches.
            if not held.dropped or len(self._held) == 1 or len(self._untold) >= _MOST_UNTOLD:
                self._tell(self._mailbox(held.order.channel))
            with self._changed:
                self._held.remove(held)
                self._changed.notify_all()

    def _tell(self, mailbox: Post) -> None:
        """What does not get through goes with the next message."""
        name = OUTCOMES + runtime.token(8)
        if any(mailbox.put(name, self._untold) for _ in range(_MOST_TRIES)):
            self._untold = []

    def _next_due(self) -> _Held:
        poll_at = runtime.now() + _POLL_S
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._held)
                first, now = min(self._held, key=lambda held: held.due), runtime.now()
                if first.due <= now:
                    first.writing = True
                    return first
                if now < poll_at:
                    self._changed.wait(min(first.due, poll_at) - now)
                    continue
            poll_at = now + _POLL_S
            if (displaced := self._mailbox(first.order.channel).get(WRITE_NOW)) is not None:
                self.update(displaced, {held.order.token: 0 for held in list(self._held)})


def _finish(held: _Held) -> HoldOutcome:
    try:
        if held.dropped:
            return HoldOutcome(held.order.token)
        held.content.write()
        return HoldOutcome(held.order.token, held.content.path)
    except BaseException as error:  # A user's writer may even call sys.exit.
        return HoldOutcome(held.order.token, problem=cause(error))
    finally:
        held.content.discard()
