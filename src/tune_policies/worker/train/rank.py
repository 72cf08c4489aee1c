"""A Train worker's side. The trial decides for all ranks, and each writes its own files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ray.train

from tune_policies.core.messages import Notes
from tune_policies.ray_compat import train
from tune_policies.worker.capture import Save, stage
from tune_policies.worker.own_checkpoints import copy_folder
from tune_policies.worker.staging import Staging, remove_abandoned
from tune_policies.worker.train import relay

_joined: list["Rank"] = []


def joined() -> "Rank | None":
    """This process's rank, if it is a worker of a run from `run_config()`."""
    return _joined[-1] if _joined else None


def join(trial: Any, tells_train: bool) -> None:
    """Train calls this in each worker, before the training function."""
    remove_abandoned()
    rank = Rank(trial, ray.train.get_context().get_world_rank())
    real = train.wrap_report(rank.report_own)
    rank.tell_train = real if tells_train else None
    place, rank.reports = rank.ask("hello")
    train.set_checkpoint(place and ray.train.Checkpoint(*place), unless_set=True)
    _joined.append(rank)


def write_held(_: Any, token: str, slot: Any) -> None:
    """The trial calls this in each worker's actor, while training goes on in another thread."""
    if (taken := _joined[-1].held.pop(token)) is not None:
        _write(taken, slot)


@dataclass
class Rank:
    trial: Any
    number: int
    reports: int = 0  # Those behind the checkpoint that it was given, and its own since.
    tell_train: Callable[..., None] | None = None
    held: dict[str, Save | Staging | None] = field(default_factory=dict)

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
        capture: Callable[[], Save | Staging] | None,
    ) -> None:
        """`write` is a function, or a folder that the script has written. Every rank must call."""
        order = self.ask(
            "report", (None if self.number else dict(metrics), notes, now, bool(write))
        )
        for token in self.held.keys() - order.held:
            self.held.pop(token, None)
        if order.action == "hold":
            self.held[order.token] = capture() if write and capture else None
        elif order.action == "write" and write:
            _write(write, order.slot)
        if order.action != "skip":
            self.ask("done")  # Only when all have come this far does the checkpoint count.
        self.reports += 1
        if order.action == "write":
            train.set_checkpoint(ray.train.Checkpoint(*order.slot.place))
        if self.tell_train is not None:  # For the user's callbacks. It waits for Train's poll.
            self.tell_train(dict(metrics))

    def report_own(self, metrics: Mapping[str, Any], checkpoint: Any) -> None:
        """In the place of `ray.train.report`."""
        folder = Path(checkpoint.path) if checkpoint else None
        capture = partial(stage, partial(copy_folder, str(folder)))
        self.report(metrics, Notes(), False, folder, capture)


def _write(source: Save | Staging | Path, slot: Any) -> None:
    if isinstance(source, Path):
        return slot.add(source, move=False)  # type: ignore[no-any-return]
    staging = source if isinstance(source, Staging) else stage(source)
    try:
        return slot.add(staging.folder, move=True)  # type: ignore[no-any-return]
    finally:
        staging.remove()
