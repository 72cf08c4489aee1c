"""What a trial and the driver tell each other besides results."""

from collections.abc import MutableMapping
from typing import Any, NamedTuple

NOTES = "tune_policies_notes"  # The key in a function's result. The driver takes it out at once.

# Names in the mailbox.
WRITE_NOW = "write-now"  # Every hold is due, but for the tokens listed, which are displaced.
SUSPENDING = "suspending"  # A function should save with its next result.
OUTCOMES = "outcomes/"
WORKERS = "workers/"  # Under a trial's id: the placement groups of its Train workers.


class Notes(NamedTuple):
    """What `report` knows about a result and Tune does not carry."""

    forced: bool = False
    stale: tuple[str, ...] = ()  # Keys whose values were measured on earlier weights.
    save_s: float = 0.0
    token: str | None = None  # Of its hold, if its checkpoint is held.
    path: str = ""  # Where that would be written.
    within_s: float = 0.0
    asked: bool = False  # It came through `report`, which asks the gate.
    on_disk: bool = False  # What is held is a folder, and no snapshot.
    by_train: bool = False  # Train's workers wrote a checkpoint of Train's own for it.
    warnings: tuple[str, ...] = ()
    skipped: bool = False  # It could have saved, and nothing wanted that.


def take_notes(result: MutableMapping[str, Any]) -> Notes:
    return Notes(*result.pop(NOTES, ()))


class Order(NamedTuple):
    """To hold one checkpoint."""

    channel: str
    trial_id: str
    token: str
    within_s: float
    most: int  # How many the trial may hold at a time.
    replaces: tuple[str, ...] = ()  # The holds to drop, once this one is taken.


class HoldOutcome(NamedTuple):
    """How a hold ended: written to `path`, failed with `problem`, or else dropped."""

    token: str
    path: str | None = None
    problem: str | None = None
