"""What a trial and the driver tell each other besides results."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

NOTES = "tune_policies_notes"  # The key in a function's result. The driver takes it out at once.

# These are the names of messages in the mailbox, which `ray_compat/mailbox.py` describes.
UPDATES = "updates/"  # A trial's id follows. The message is that trial's `HoldUpdates`.
PATIENCE = "patience"  # For how many seconds a failing write is retried once it is waited for.
SUSPENDING = "suspending"  # A function should save with its next result.
OUTCOMES = "outcomes/"
# A trial's id follows. The message has the placement groups of its Train workers.
WORKERS = "workers/"


class Notes(NamedTuple):
    """What a function's `report` tells the driver about a result, beyond its metrics."""

    forced: bool = False
    stale: tuple[str, ...] = ()  # These metrics are repeated from an earlier result.
    # These metrics are new, but other weights than the checkpoint's earned them.
    unearned: tuple[str, ...] = ()
    why_unranked: str = ""  # This warns the user when a ranked metric is among the unearned.
    token: str | None = None  # The token of the hold, if the checkpoint is held.
    path: str = ""  # The path that the held checkpoint gets if it is written.
    within_s: float = 0.0
    asked: bool = False  # The function called this package's `report`, and not Tune's.
    on_disk: bool = False  # The held copy is a folder on the node, and not a snapshot in memory.
    by_train: bool = False  # Train's workers wrote a checkpoint into Train's own folder.
    warnings: tuple[str, ...] = ()
    skipped: bool = False  # The function could have saved, and nothing wanted the checkpoint.

    def scored(self, result: Mapping[str, Any]) -> Mapping[str, Any]:
        """The part of the result that may label its checkpoint."""
        others = (*self.stale, *self.unearned)
        return {key: result[key] for key in result if key not in others} if others else result


def take_notes(result: MutableMapping[str, Any]) -> Notes:
    return Notes(*result.pop(NOTES, ()))


class Order(NamedTuple):
    """A request that a trial hold one checkpoint, and write it within `within_s` seconds."""

    channel: str
    trial_id: str
    token: str
    within_s: float
    most: int  # The trial may hold this many checkpoints at a time.


class HoldUpdates(NamedTuple):
    """All that the driver wants of one trial's holds, which it names by their tokens."""

    drop: Sequence[str]
    due_in_s: Mapping[str, float]  # The wanted holds, in the order in which to write them.
    is_awaited: bool = False  # The run is ending, and waits for them.


class HoldOutcome(NamedTuple):
    """How a hold ended: written to `path`, failed with `problem`, or else dropped."""

    token: str
    path: str | None = None
    problem: str | None = None
    is_final: bool = True  # If this is False, the failed write is tried again.
