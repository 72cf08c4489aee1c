"""What a function trainable needs to know to skip a checkpoint."""

from typing import NamedTuple

from tune_policies.rules.plan import Plan
from tune_policies.rules.scores import Result, as_number, find, iteration_of, seconds_of
from tune_policies.rules.stop import Mark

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
    """The driver's view at the start of a step. Bars only rise, so a stale one costs a write."""

    trial_id: str
    bars: tuple[tuple[Plan, float | None], ...]
    saved_at_s: float
    marks: tuple[Mark, ...]
    pause: Pause | None

    def opens(self, result: Result) -> bool:
        iteration, unsaved_s = iteration_of(result), seconds_of(result) - self.saved_at_s
        return (
            (self.pause is not None and self.pause.due(result))
            or any(mark.reached(result, iteration) for mark in self.marks)
            or any(
                plan.wants(self.trial_id, iteration, result, bar, unsaved_s)
                for plan, bar in self.bars
            )
        )
