"""The gate, which decides whether a result is saved, and how soon.

Tune cannot make a function save, so the driver sends each function a gate before every step, and
the function asks it in its own process. For a class, the core asks a gate in the driver.
"""

from collections.abc import Callable
from typing import NamedTuple

from tune_policies.core.rules.plan import AT_ONCE, Context, Plan
from tune_policies.core.rules.scores import (
    Bar,
    Objective,
    Result,
    as_number,
    find,
    iteration_of,
    seconds_of,
)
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
    """The driver's view of the run at the start of a trial's step.

    If the score to beat rises during the step, the function may write a checkpoint that is then
    deleted.
    """

    trial_id: str
    channel: str  # The run's name in the mailbox between the driver and the trials.
    bars: tuple[tuple[Plan, Bar | None], ...] = ()
    saved_at_s: float = 0.0
    marks: tuple[AllMarks, ...] = ()
    pause: Pause | None = ALWAYS
    may_suspend: bool = False
    contexts: tuple[Context, ...] = ()  # There is one context for each of the bars.
    most_held: int = 1  # How many checkpoints may wait on the trial's node.
    trials_per_node: int = 1  # So many trials may share the node's temporary directory.
    unseen: tuple[str, ...] = ()  # The policies' metrics that no result of the run has had yet.

    @property
    def hold_seconds(self) -> float:
        return min((plan.hold_seconds for plan, _ in self.bars), default=AT_ONCE)

    @property
    def metrics(self) -> frozenset[str]:
        """The metrics by which a policy or a stopper chooses a checkpoint."""
        marks = (mark.objective for joined in self.marks for mark in joined.marks)
        return frozenset(
            goal.metric for goal in (*(plan.objective for plan, _ in self.bars), *marks)
        )

    def may_pause(self, result: Result) -> bool:
        return self.pause is not None and self.pause.due(result)

    def wanted_by(
        self, result: Result, on_error: Callable[[Objective, Exception], None] | None = None
    ) -> list[tuple[Objective, float]]:
        """The objective of each policy that wants this result saved, with its `save_within`."""
        iteration, unsaved_s = iteration_of(result), seconds_of(result) - self.saved_at_s
        answers = []
        for (plan, bar), context in zip(self.bars, self.contexts, strict=True):
            try:
                within = plan.save_within(self.trial_id, iteration, result, bar, unsaved_s, context)
            except Exception as error:  # When a user's rule fails, it is safer to save.
                within = AT_ONCE
                if on_error is not None:
                    on_error(plan.objective, error)
            if within is not None:
                answers.append((plan.objective, within))
        return answers

    def save_within(self, result: Result, *, own: bool = False) -> float | None:
        """How many seconds this result's checkpoint may be held, or None if nothing wants one.

        `own` means that the function has made the checkpoint by itself, so it is always wanted.
        """
        if self.may_pause(result) or any(
            m.reached(result, iteration_of(result)) for m in self.marks
        ):
            return AT_ONCE
        answers = [within for _, within in self.wanted_by(result)]
        # The metric may be misspelt, which must not cost the script its models.
        if not own and any(as_number(find(result, metric)) is None for metric in self.unseen):
            answers.append(min(self.hold_seconds, 0.0))
        return min([*answers, self.hold_seconds]) if own else min(answers, default=None)


def unless_no_quicker(within: float, *, is_own_disk: bool, has_snapshot: bool) -> float:
    """Save at once where a copy on the node would take as long as the write itself.

    That is so when the storage is the node's own disk, and the copy is not made in memory. A
    delay is still worth a copy, since it spares the writes of what is displaced meanwhile.
    """
    return AT_ONCE if within == 0 and is_own_disk and not has_snapshot else within


def is_resume_point(within: float, *, own: bool) -> bool:
    """Whether a held checkpoint stays as its trial's newest, even if its score is beaten.

    Only a best that the user has asked to delay does not.
    """
    return own or within == 0
