"""Holding a checkpoint in a Ray worker. The driver calls `hold_class` and `update` in the actor."""

import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tune_policies.core.messages import Notes, Order
from tune_policies.core.rules.gate import Gate
from tune_policies.ray_compat import worker
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.text import cause
from tune_policies.worker.capture import Save, stage, take_snapshot
from tune_policies.worker.holder import Holder
from tune_policies.worker.staging import Staging, remove_abandoned

_holders: list[Holder] = []  # The one of this process, once it has held anything.


class _Copy:
    def __init__(self, taken: Save | Staging, slot: worker.Slot) -> None:
        self._taken: Save | Staging | None = taken
        self._slot, self.path = slot, slot.path

    @property
    def takes_room(self) -> bool:
        return self._taken is not None

    def write(self) -> None:
        if callable(self._taken):
            self._taken = stage(self._taken)
        if self._taken is not None:
            self._slot.fill(self._taken.folder)

    def free_memory(self) -> None:
        if callable(self._taken):
            self._taken = None

    def discard(self) -> None:
        if isinstance(self._taken, Staging):
            self._taken.remove()
        self._taken = None


def holder_of(trainable: Any) -> Holder:
    if not _holders:
        remove_abandoned()
        _holders.append(Holder(Mailbox))
        worker.before_cleanup(trainable, _holders[0].drain)
    return _holders[0]


def hold(trainable: Any, order: Order, capture: Callable[[], Save | Staging]) -> str:
    """Returns the path that it will have if it is written."""
    return holder_of(trainable).hold(order, lambda: _Copy(capture(), worker.Slot(trainable)))


def hold_report(
    gate: Gate, within_s: float, capture: Callable[[], Save | Staging], notes: Notes, *, own: bool
) -> Notes:
    """Hold the checkpoint of a function's next report. Returns the notes to send with that."""
    order = Order(
        gate.channel, gate.trial_id, secrets.token_hex(8), within_s, gate.most_held(own=own)
    )
    path = hold(worker.own_trainable(), order, capture)
    return notes._replace(token=order.token, path=path, within_s=within_s)


def write_now(token: str) -> None:
    for holder in _holders:
        holder.drain([token])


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

    return hold(trainable, order, capture), problem


def update(trainable: Any, drop: Collection[str], within_s: Mapping[str, float]) -> None:
    for holder in _holders:
        holder.update(drop, within_s)
