"""All that the core knows of one trial, apart from its checkpoints, which the index has."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tune_policies.core.records import layout
from tune_policies.core.rules.gate import Gate
from tune_policies.core.rules.scores import Result, iteration_of, seconds_of

Windows = dict[str, tuple[float, ...]]  # For each smoothed metric, a trial's last scores.


class Ending(NamedTuple):
    """How a trial ended."""

    last_result: Result
    last_score: float | None  # Tune's `get_best_result` compares trials by this.
    place: int = 0  # The trial's place in Tune's list, where the first wins a tie.
    cut_short: bool = False


@dataclass(eq=False)
class TrialRecord:
    folder: str
    trial_id: str
    config: Result
    is_function: bool = False
    can_save: bool = True
    has_snapshot: bool = False  # The class Trainable has `snapshot_checkpoint`.
    actor: Any = None  # The driver's handle of the trial's newest actor. The core never uses it.
    saved_at_s: float = 0.0  # The trial's training time at its newest checkpoint.
    gate: Gate | None = None  # The gate that the function was last sent.
    requested: int | None = None  # The iteration of the save that the core has asked for.
    reserved: int = 0  # The first checkpoint number after those of its holds and Tune's snapshot.
    borrowed: str | None = None  # Another trial's checkpoint, from which it is to resume.
    goes_back_to: str | None = None  # It resumes from this older checkpoint until it saves again.
    windows: Windows = field(default_factory=dict)
    # The windows at its last few results, by iteration, for saves that are still to land.
    earlier_windows: dict[int, Windows] = field(default_factory=dict)
    was_replaced: bool = False  # PBT may have replaced this trial's weights at its last result.
    iteration: int = 0  # The iteration of the trial's newest result.
    # The iteration at which `report` skipped or held a save, if nothing has been stored since.
    skipped_at: int | None = None
    # The result that labels the save that the function makes as it ends.
    end_label: Result | None = None
    ending: Ending | None = None

    def start_as(self, new: "TrialRecord", resumed: Result) -> None:
        """The trial starts, perhaps again. `resumed` labels the checkpoint that it loads."""
        self.trial_id, self.actor = new.trial_id, new.actor
        self.is_function, self.can_save = new.is_function, new.can_save
        self.has_snapshot = new.has_snapshot
        self.saved_at_s, self.iteration = seconds_of(resumed), iteration_of(resumed)
        self.gate = self.ending = self.skipped_at = self.end_label = None
        self.windows = {}

    def reserve(self, path: str) -> None:
        """Never give this checkpoint's number to another checkpoint."""
        self.reserved = max(self.reserved, layout.number_after([layout.name_of(path)]))
