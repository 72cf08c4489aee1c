"""The holds of one worker process, and the thread that writes each when it is due."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from tune_policies import runtime
from tune_policies.in_trial.capture import Save, stage, take_snapshot
from tune_policies.in_trial.messages import OUTCOMES, WRITE_NOW, HoldOutcome, Order
from tune_policies.in_trial.staging import Staging, remove_abandoned
from tune_policies.ray_compat import worker
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.text import cause

_POLL_S = 0.25
_MOST_UNTOLD = 50
_MOST_TRIES = 20


@dataclass(eq=False)
class _Held:
    order: Order
    slot: worker.Slot
    due: float
    content: Save | Staging | None
    dropped: bool = False
    writing: bool = False


class Holder:
    """It outlasts a trial: a reused actor starts the next while the last one's best is written."""

    def __init__(self) -> None:
        self._changed = runtime.condition()
        self._held: list[_Held] = []
        self._untold: list[HoldOutcome] = []
        self._started = False

    def hold(self, trainable: Any, order: Order, capture: Callable[[], Save | Staging]) -> str:
        """Returns the path that it will have if it is written."""
        due = runtime.now() + order.within_s
        if not self._started:
            self._started = True
            remove_abandoned()
            worker.before_cleanup(trainable, self.drain)
            runtime.start("write the held checkpoints", self._serve)
        self._make_room(order)
        content = capture()
        held = _Held(order, worker.Slot(trainable), due, content)
        with self._changed:
            self._held.append(held)
            self.update(order.replaces, {})
        return held.slot.path

    def update(self, drop: Collection[str], within_s: Mapping[str, float]) -> None:
        """Drop some holds, and bring others forward."""
        with self._changed:
            for held in self._held:
                if held.order.token in drop and not held.writing:
                    held.dropped, held.due = True, -math.inf
                    if not isinstance(held.content, Staging):
                        held.content = None  # Its memory is free for the next snapshot.
                elif held.order.token in within_s:
                    held.due = min(held.due, runtime.now() + within_s[held.order.token])
            self._changed.notify_all()

    def drain(self) -> None:
        with self._changed:
            self.update((), {held.order.token: 0 for held in self._held})
            self._changed.wait_for(lambda: not self._held)

    def _make_room(self, order: Order) -> None:
        """With the new one, a trial has `most + 1` copies, beside one of an earlier trial's."""
        with self._changed:
            while True:
                live = [held for held in self._held if not held.dropped]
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
                self._tell(Mailbox(held.order.channel))
            with self._changed:
                self._held.remove(held)
                self._changed.notify_all()

    def _tell(self, mailbox: Mailbox) -> None:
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
            if (displaced := Mailbox(first.order.channel).get(WRITE_NOW)) is not None:
                with self._changed:
                    self.update(displaced, {held.order.token: 0 for held in self._held})


def _finish(held: _Held) -> HoldOutcome:
    content, held.content = held.content, None
    try:
        if held.dropped or content is None:
            return HoldOutcome(held.order.token)
        content = content if isinstance(content, Staging) else stage(content)
        held.slot.fill(content.folder)
        return HoldOutcome(held.order.token, held.slot.path)
    except BaseException as error:  # A user's writer may even call sys.exit.
        return HoldOutcome(held.order.token, problem=cause(error))
    finally:
        if isinstance(content, Staging):
            content.remove()


@cache
def holder() -> Holder:
    return Holder()


# What the driver calls in a trial's actor


def hold_class(trainable: Any, order: Order) -> tuple[str, str | None]:
    """Returns the hold's path, and why its snapshot failed if `save_checkpoint` stood in."""
    problem = None

    def capture() -> Save | Staging:
        nonlocal problem
        if (snapshot := getattr(trainable, "snapshot_checkpoint", None)) is not None:
            try:
                write = take_snapshot(snapshot, "snapshot_checkpoint()")
                return lambda folder: write(str(folder))  # type: ignore[arg-type]
            except Exception as error:
                problem = cause(error)
        return stage(lambda folder: worker.save_into(trainable, folder))

    return holder().hold(trainable, order, capture), problem


def update(trainable: Any, drop: Collection[str], within_s: Mapping[str, float]) -> None:
    holder().update(drop, within_s)
