"""What a function trainable needs to know to skip a checkpoint."""

from typing import NamedTuple

from tune_policies.core.rules.plan import Context, Plan
from tune_policies.core.rules.scores import Bar, Result, as_number, find, iteration_of, seconds_of
from tune_policies.core.rules.stop import AllMarks

# Tune stamps a result a moment after the worker has decided, so a pause timed in seconds can
# come slightly earlier than the worker's own reading suggests.
_CLOCK_MARGIN_S = 1.0


class Pause(NamedTuple):
    """The scheduler may pause or copy a trial once `attribute` has reached `at`."""

    attribute: str
    at: float

    def due(self, result: Result) -> bool:
        now = as_number(find(result, self.attribute))
        margin = _CLOCK_MARGIN_S if self.attribute == "time_total_s" else 1e-9
        return now is None or now + margin >= self.at


ALWAYS = Pause("training_iteration", float("-inf"))


class Gate(NamedTuple):
    """The driver's view at the start of a step. A bar that has since risen costs a write."""

    trial_id: str
    channel: str  # Names the run in the messages between its driver and its workers.
    bars: tuple[tuple[Plan, Bar | None], ...] = ()
    saved_at_s: float = 0.0
    marks: tuple[AllMarks, ...] = ()
    pause: Pause | None = ALWAYS
    may_suspend: bool = False
    contexts: tuple[Context, ...] = ()  # One for each bar.

    @property
    def hold_seconds(self) -> float:
        return min((plan.hold_seconds for plan, _ in self.bars if plan.hold_seconds), default=0.0)

    def most_held(self, *, own: bool) -> int:
        """A trial's bests and, of a function's own checkpoints, the newest too."""
        return sum(plan.most_per_trial for plan, _ in self.bars) + own

    def own_within(self, result: Result) -> float:
        """How many seconds a checkpoint that the function has made by itself may be held."""
        within = self.save_within(result) if self.hold_seconds else 0.0
        return self.hold_seconds if within is None else within

    def save_within(self, result: Result) -> float | None:
        """How many seconds this result's checkpoint may be held, or None if nothing wants one."""
        iteration, unsaved_s = iteration_of(result), seconds_of(result) - self.saved_at_s
        if self.pause is not None and self.pause.due(result):
            return 0.0
        if any(mark.reached(result, iteration) for mark in self.marks):
            return 0.0
        answers = (
            plan.save_within(self.trial_id, iteration, result, bar, unsaved_s, context)
            for (plan, bar), context in zip(self.bars, self.contexts, strict=True)
        )
        return min((within for within in answers if within is not None), default=None)
