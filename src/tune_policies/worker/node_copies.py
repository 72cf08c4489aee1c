"""Holding a checkpoint in a Ray worker. The driver calls `hold_class` in a class's actor."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from tune_policies.core.messages import Notes, Order
from tune_policies.core.rules.gate import Gate, is_resume_point
from tune_policies.ray_compat import worker
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.text import cause
from tune_policies.worker.capture import Save, stage, take_snapshot
from tune_policies.worker.staging import Staging, remove_abandoned
from tune_policies.worker.write_queue import Unwritable, WriteQueue

_MOST_TRIES_OF_A_WRITER = 3
_holders: list[WriteQueue] = []  # This process's one holder, once it has held anything.


class NodeCopy:
    """A held snapshot or staged folder, with the checkpoint number that is reserved for it."""

    def __init__(self, taken: Save | Staging, slot: worker.Slot) -> None:
        self._taken: Save | Staging | None = taken
        self._slot, self.path, self._tries = slot, slot.path, 0

    @property
    def takes_room(self) -> bool:
        return self._taken is not None

    def write(self) -> None:
        if callable(self._taken):
            self._tries += 1
            try:
                self._taken = stage(self._taken)
            except BaseException as error:
                # A disk may recover, but a fault in the user's writer will not.
                if isinstance(error, OSError) or self._tries < _MOST_TRIES_OF_A_WRITER:
                    raise
                raise Unwritable(cause(error)) from error
        if self._taken is not None:
            self._slot.fill(self._taken.folder, move=True)

    def free_memory(self) -> None:
        if callable(self._taken):
            self._taken = None

    def discard(self) -> None:
        if isinstance(self._taken, Staging):
            self._taken.remove()
        self._taken = None


def holder_of(trainable: Any) -> WriteQueue:
    if not _holders:
        remove_abandoned()
        _holders.append(WriteQueue(Mailbox))
        worker.before_cleanup(trainable, _holders[0].drain)
    return _holders[0]


def has_holds() -> bool:
    return any(not holder.is_empty for holder in _holders)


def write_now(*tokens: str) -> None:
    """Write these holds, or else all, and wait until they are on storage."""
    for holder in _holders:
        holder.drain(tokens or None)


def hold_report(
    gate: Gate, within_s: float, capture: Callable[[], Save | Staging], notes: Notes
) -> Notes:
    """Hold the checkpoint of a function's next report. Returns the notes to send with that."""
    order = Order(gate.channel, gate.trial_id, secrets.token_hex(8), within_s, gate.most_held)
    path = _hold(worker.own_trainable(), order, capture)
    if is_resume_point(within_s, own=not notes.asked):
        worker.set_newest(path, partial(write_now, order.token))
    return notes._replace(token=order.token, path=path, within_s=within_s)


def hold_class(trainable: Any, order: Order) -> tuple[str, str | None]:
    """Hold a class Trainable's state.

    Returns the hold's path and, if its snapshot failed so that `save_checkpoint` was used, the
    cause.
    """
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

    return _hold(trainable, order, capture), problem


def _hold(trainable: Any, order: Order, capture: Callable[[], Save | Staging]) -> str:
    return holder_of(trainable).hold(order, lambda: NodeCopy(capture(), worker.Slot(trainable)))
