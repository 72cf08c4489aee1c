"""Whether a result gets a checkpoint. A function gets the same facts in advance, in a gate."""

from collections.abc import Sequence

from ray.tune.experiment import Trial

from tune_policies.observers.warnings import MissWatch
from tune_policies.ray_compat import actors, checkpoint_lists
from tune_policies.ray_compat.controller import folder_of
from tune_policies.ray_compat.schedulers import Scheduler
from tune_policies.retention.index import CheckpointIndex
from tune_policies.rules.gate import Gate
from tune_policies.rules.plan import Plan
from tune_policies.rules.scores import Bar, Result, iteration_of, seconds_of
from tune_policies.rules.stop import AllMarks
from tune_policies.text import Once, cause


class Decisions:
    def __init__(
        self, index: CheckpointIndex | None, scheduler: Scheduler, misses: MissWatch, channel: str
    ) -> None:
        self._index, self._scheduler, self._misses = index, scheduler, misses
        self._channel = channel
        self._saved_at_s: dict[Trial, float] = {}
        self._gates: dict[Trial, Gate] = {}
        self._once = Once()

    def started(self, trial: Trial) -> None:
        latest = checkpoint_lists.latest(trial)
        self._saved_at_s[trial] = seconds_of(latest.result) if latest else 0.0
        self._gates.pop(trial, None)

    def saved(self, trial: Trial, result: Result) -> None:
        if trial in self._saved_at_s:
            self._saved_at_s[trial] = max(self._saved_at_s[trial], seconds_of(result))

    def ended(self, trial: Trial) -> None:
        self._saved_at_s.pop(trial, None)
        self._gates.pop(trial, None)

    def save_within(self, trial: Trial, result: Result) -> float | None:
        """How many seconds this result's checkpoint may be held, or None if no policy wants one."""
        iteration, answers = iteration_of(result), []
        unsaved_s = seconds_of(result) - self._saved_at_s.get(trial, 0.0)
        for plan, bar in self._bars(trial):
            try:
                within = plan.save_within(trial.trial_id, iteration, result, bar, unsaved_s)
            except Exception as error:
                within = 0.0
                self._once.warn(
                    plan.objective, "A save rule failed, so it saves: %s.", cause(error)
                )
            if within is not None:
                answers.append(within)
                self._misses.wanted(plan.objective, trial.trial_id, result)
        return min(answers, default=None)

    def update_gate(self, trial: Trial, marks: tuple[AllMarks, ...], may_suspend: bool) -> None:
        gate = Gate(trial.trial_id, self._channel)  # With no policy, a function always saves.
        if self._index is not None:
            gate = gate._replace(
                bars=tuple(self._bars(trial)),
                saved_at_s=self._saved_at_s.get(trial, 0.0),
                marks=marks,
                pause=self._scheduler.next_pause(trial),
                may_suspend=may_suspend,
            )
        if gate != self._gates.get(trial):
            self._gates[trial] = gate
            actors.send_gate(trial, gate)

    def _bars(self, trial: Trial) -> Sequence[tuple[Plan, Bar | None]]:
        if self._index is None:
            return ()
        return list(zip(self._index.plans, self._index.bars(folder_of(trial)), strict=True))
