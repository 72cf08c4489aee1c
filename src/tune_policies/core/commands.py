"""The commands that the core gives to its `Driver`. A command names a trial by its folder."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tune_policies.core.messages import HoldUpdates, Order
from tune_policies.core.records.types import Entry
from tune_policies.core.retention.index import Change
from tune_policies.core.rules.gate import Gate
from tune_policies.core.rules.scores import Result

if TYPE_CHECKING:
    from tune_policies.core.holds import Hold


class Save(NamedTuple):
    """Make a class Trainable save the result that it has just reported.

    The driver answers with `Core.saved`.
    """

    folder: str
    result: Result


class SaveAtEnd(NamedTuple):
    """Make a function run the save that `report` last skipped.

    The driver answers with `Core.saved`.
    """

    folder: str
    label: Result


class CopyState(NamedTuple):
    """Make a class Trainable copy its state before its next step.

    The driver answers with `Core.copy_made`.
    """

    hold: "Hold"
    order: Order


class UpdateHolds(NamedTuple):
    """Tell a trial, even in mid-step, which holds to drop and when to write the rest."""

    trial_id: str
    updates: HoldUpdates


class WakeTrial(NamedTuple):
    """Have a trial that is between two steps read its `UpdateHolds` now."""

    folder: str


class AnnounceSave(NamedTuple):
    """Tell the script's other callbacks that a held checkpoint has reached storage."""

    folder: str
    entry: Entry
    result: Result


class FailTrial(NamedTuple):
    """Fail a trial, because one of its wanted checkpoints could not be stored."""

    folder: str
    message: str


class SendGate(NamedTuple):
    """Give a function the gate with which it decides whether to save its next result."""

    folder: str
    gate: Gate


class NumberFrom(NamedTuple):
    """The trial's next checkpoint must have this number or a higher one."""

    folder: str
    number: int
    starting: bool = False  # The trial's new actor already has its own copy of Tune's counter.


class ListCheckpoints(NamedTuple):
    """Make Tune's results for a trial name these checkpoints, and have it resume from `latest`."""

    folder: str
    # For a long list this is None, and only the paths in `gone` are taken out.
    entries: Sequence[Entry] | None
    gone: Sequence[str]
    latest: Entry | None
    # If this is False, a trial that is to resume from another trial's checkpoint still does.
    replaces_borrowed: bool


class ResumeWithScores(NamedTuple):
    """The trial resumes from a save that has no score, so Tune must keep its last result's."""

    folder: str


class EndTrial(NamedTuple):
    """After a restore, tell Tune that a trial ended with this result after the last snapshot."""

    folder: str
    result: Result


class ShowChange(NamedTuple):
    """Show the user what a review has changed."""

    change: Change


Command: TypeAlias = (
    Save
    | SaveAtEnd
    | CopyState
    | UpdateHolds
    | WakeTrial
    | AnnounceSave
    | FailTrial
    | SendGate
    | NumberFrom
    | ListCheckpoints
    | ResumeWithScores
    | EndTrial
    | ShowChange
)
