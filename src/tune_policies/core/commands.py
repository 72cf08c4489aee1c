"""What the core asks of whoever drives it: Tune's session, a replay or the simulator."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tune_policies.core.messages import Order
from tune_policies.core.records.types import Entry
from tune_policies.core.rules.gate import Gate
from tune_policies.core.rules.scores import Result


class Save(NamedTuple):
    """Have a class save the result in hand. The answer is `saved`."""

    folder: str


class Hold(NamedTuple):
    """Have a class copy its state before its next step. The answer is `holds.taken`."""

    folder: str
    order: Order


class UpdateHolds(NamedTuple):
    """By their tokens: drop some holds, and write others within so many seconds."""

    drop: Sequence[str]
    sooner: Mapping[str, float]


class WriteNow(NamedTuple):
    """Every hold is due, even in the middle of a step, but for those that are displaced."""

    displaced: Sequence[str]


class SendGate(NamedTuple):
    folder: str
    gate: Gate


class NumberFrom(NamedTuple):
    """The trial's next checkpoint must have this number or a higher one."""

    folder: str
    number: int
    starting: bool = False  # Its actor has a copy of the counter already.


class ListCheckpoints(NamedTuple):
    """Make Tune's results for a trial name these checkpoints, and have it resume from `latest`."""

    folder: str
    entries: Sequence[Entry] | None  # None for a long list, from which only `gone` are taken.
    gone: Sequence[str]
    latest: Entry | None
    ends_loan: bool  # Otherwise a trial that is to resume from another's checkpoint still does.


class EndTrial(NamedTuple):
    """After a restore: it ended, with this result, since Tune's snapshot was taken."""

    folder: str
    result: Result


Command: TypeAlias = (
    Save | Hold | UpdateHolds | WriteNow | SendGate | NumberFrom | ListCheckpoints | EndTrial
)
