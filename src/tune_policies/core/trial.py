"""All that the core knows of one trial, apart from its checkpoints, which the index has."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tune_policies.core.rules.gate import Gate
from tune_policies.core.rules.scores import Result

Windows = dict[str, tuple[float, ...]]  # Under `smooth`, by metric: a trial's last scores.


class Ending(NamedTuple):
    last_result: Result
    last_score: float | None  # What `get_best_result` compares.
    place: int = 0  # In Tune's list of trials, where the first wins a tie.
    cut_short: bool = False


@dataclass(eq=False)
class TrialRecord:
    folder: str
    trial_id: str
    config: Result
    is_function: bool = False
    can_save: bool = True
    has_snapshot: bool = False  # For a class.
    is_trainer: bool = False  # Of Train V1. Its workers store its checkpoints, and ask no gate.
    saved_at_s: float = 0.0  # Its training time at its newest checkpoint.
    gate: Gate | None = None  # The last that it was sent.
    requested: tuple[int, float] | None = None  # The iteration of a save in flight, and since when.
    reserved: int = 0  # The first checkpoint number after those of its holds and Tune's snapshot.
    borrowed: str | None = None  # Another trial's checkpoint, from which it is to resume.
    windows: Windows = field(default_factory=dict)
    # The windows at its last few results, by iteration, for saves that are still to land.
    earlier_windows: dict[int, Windows] = field(default_factory=dict)
    was_replaced: bool = False  # Whether the scheduler may have lent it that at its newest result.
    skipped_last: bool = False  # Whether `report` skipped the save of its newest result.
    ending: Ending | None = None  # Its manifest follows once its holds are written.
