"""A Train worker's side of a joined run.

The trial decides for all ranks, in `link.py`, and each rank writes its own files.
"""

from collections.abc import Callable, Mapping
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ray.train

from tune_policies.core.messages import Notes
from tune_policies.ray_compat import train, worker
from tune_policies.runtime.threads import DaemonPool
from tune_policies.worker.capture import Save, stage
from tune_policies.worker.node_copies import Captured, NodeCopy
from tune_policies.worker.staging import remove_abandoned
from tune_policies.worker.train import relay

_joined: list["Rank"] = []
_writer = DaemonPool(1, "write this rank's part of a checkpoint")
_WAIT_S = 0.1


def joined() -> "Rank | None":
    """This process's rank, if it is a worker of a run from `run_config()`."""
    return _joined[-1] if _joined else None


def join(trial: Any, tells_train: bool) -> None:
    """Train calls this in each worker, before the training function."""
    remove_abandoned()
    rank = Rank(trial, ray.train.get_context().get_world_rank())
    real = train.wrap_report(rank.report_own)
    rank.tell_train = real if tells_train else None
    place, rank.reports, rank.ranked_metrics = rank.ask("hello")
    train.set_checkpoint(place and ray.train.Checkpoint(*place), unless_set=True)
    _joined.append(rank)


# The trial calls the next two in the worker's actor. Train's health check waits behind such a
# call, so neither may take long.


def write_held(_: Any, hold_id: str) -> bool:
    """Begin or go on writing this rank's part of a hold. Returns whether it is now on storage."""
    rank = _joined[-1]
    if (part := rank.held.get(hold_id)) is None:
        return True
    if hold_id not in rank.writes:
        rank.writes[hold_id] = _writer.submit(part.write)
    if futures.wait([rank.writes[hold_id]], _WAIT_S).not_done:
        return False
    rank.writes.pop(hold_id).result()
    return True


def keep_held(_: Any, hold_id: str) -> str | None:
    return part.keep() if (part := _joined[-1].held.get(hold_id)) is not None else None


def drop_held(_: Any, hold_id: str) -> None:
    if (part := _joined[-1].held.pop(hold_id, None)) is not None:
        part.discard()


@dataclass
class Rank:
    trial: Any
    number: int
    reports: int = 0  # The reports so far, with those before the checkpoint that it resumed from.
    ranked_metrics: frozenset[str] = frozenset()
    tell_train: Callable[..., None] | None = None
    held: dict[str, NodeCopy] = field(default_factory=dict)  # Its parts of the holds, by id.
    writes: dict[str, futures.Future[None]] = field(default_factory=dict)

    def ask(self, kind: str, content: Any = None) -> Any:
        return relay.ask(self.trial, kind, content, self.number)

    def should_save(self, metrics: Mapping[str, Any]) -> bool:
        return bool(self.ask("should_save", None if self.number else dict(metrics)))

    def report(
        self,
        metrics: Mapping[str, Any],
        notes: Notes,
        now: bool,
        write: Save | Path | None,
        capture: Callable[[], Captured] | None,
    ) -> None:
        """Report one result, which every rank must do.

        `write` is a save function, or a folder that the script has written.
        """
        if ray.train.get_context().get_world_size() > 1:
            # If a rank never comes, Train's barrier names it in a warning, and has a timeout.
            from ray.train.collective import barrier  # Older Rays lack it, and have no ranks.

            barrier()
        order = self.ask(
            "report", (None if self.number else dict(metrics), notes, now, bool(write))
        )
        part: relay.Part = []
        if order.action == "hold" and write and capture:
            part = self._hold(order, capture())
        elif order.action == "write" and write:
            _write(write, order.slot)
        if order.action != "skip":
            self.ask("done", part)  # The checkpoint counts only once every rank has said this.
        self.reports += 1
        if order.action == "write":
            train.set_checkpoint(ray.train.Checkpoint(*order.slot.place))
        elif order.is_resume_point:
            write_now = partial(self.ask, "write_now")
            train.set_checkpoint(worker.HeldCheckpoint(*order.slot.place, write=write_now))
        # Train must hear of the result too, for the user's callbacks. This waits for Train's poll.
        if self.tell_train is not None:
            self.tell_train(dict(metrics))

    def report_own(self, metrics: Mapping[str, Any], checkpoint: Any) -> None:
        """Handle a call of `ray.train.report`."""
        folder = Path(checkpoint.path) if checkpoint else None
        self.report(
            metrics, Notes(on_disk=True), False, folder, lambda: Path(checkpoint.path).absolute()
        )

    def _hold(self, order: Any, captured: Captured) -> relay.Part:
        held_bytes = sum(part.disk_bytes for part in list(self.held.values()))
        copy = NodeCopy(order.hold, captured, order.slot, held_bytes)
        if not copy.is_spare:
            copy.write_at_once()
            return []
        self.held[copy.hold_id] = copy
        return copy.on_nodes or None


def _write(source: Save | Path, slot: worker.Slot) -> None:
    if isinstance(source, Path):
        return slot.fill(source, move=False)
    staging = stage(source)
    try:
        return slot.fill(staging.folder, move=True)
    finally:
        staging.remove()
