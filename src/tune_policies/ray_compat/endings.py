"""Keeping back the end of a trial, and Tune's own saves, until the trial's held checkpoints are in.

Tune then never goes on as if a checkpoint were stored while it is not. To Tune, such a trial looks
like one whose step or save is slow, so its loop and the other trials go on.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from ray.exceptions import RayTaskError
from ray.tune.experiment import Trial

from tune_policies.core.records.types import Saved
from tune_policies.errors import StorageError
from tune_policies.ray_compat import actors
from tune_policies.ray_compat.checkpoint_lists import as_saved
from tune_policies.ray_compat.controller import Tune, actor_of, last_result


class Run(Protocol):
    """What `Endings` asks of the driver's session, and tells it."""

    def must_wait(self, trial: Trial, *, is_ending: bool) -> bool:
        """Hurry the trial's held checkpoints, and say whether any is still to be written."""

    def on_save_returned(self, trial: Trial, saved: Saved | None) -> None:
        """A save of Tune's own has returned. Tune has not registered it yet."""

    def before_snapshot(self, *, is_forced: bool) -> bool:
        """Tune may take a snapshot now. Returns whether to let it."""

    def before_cleanup(self) -> None:
        """Tune is about to end its actors, also after an exception in its loop."""


@dataclass
class _Waiting:
    """What Tune was about to do with one trial."""

    saves: list[tuple[Any, Any]] = field(default_factory=list)  # Each with the actor that made it.
    stops: bool = False
    failure: Exception | None = None
    refusals: list[str] = field(default_factory=list)  # Why storage has failed the trial.

    @property
    def ends(self) -> bool:
        return self.stops or self.failure is not None


class Endings:
    _run: Run

    def __init__(self, tune: Tune) -> None:
        self._controller = tune.controller
        self._waiting: dict[Trial, _Waiting] = {}
        self._tunes_own = type(tune.controller)

    def intercept(self, run: Run) -> None:
        """From now on, ask `run` before Tune ends a trial or registers a save."""
        self._run = run
        # Tune's snapshot has every attribute of the controller, but not its class. So this run's
        # controller gets a subclass, and a restore starts with a plain one.
        self._controller.__class__ = self._subclass()

    def fail(self, trial: Trial, error: Exception) -> None:
        """Fail a trial at the next call of `release`, as a save that raises does in Tune alone."""
        waiting = self._waiting.setdefault(trial, _Waiting())
        waiting.failure = waiting.failure or error

    def refuse(self, trial: Trial, message: str) -> None:
        """Fail a trial because of a checkpoint that could not be stored."""
        waiting = self._waiting.setdefault(trial, _Waiting())
        if waiting.failure is None or waiting.refusals:
            waiting.refusals.append(message)
            error = StorageError(" ".join(waiting.refusals))
            # Tune's results give an error its own type only if it came from a task.
            task_error = RayTaskError("save", f"StorageError: {error}", error)
            waiting.failure = task_error.as_instanceof_cause()

    def is_stopping(self, trial: Trial) -> bool:
        return trial in self._waiting and self._waiting[trial].stops

    def release(self) -> bool:
        """Let Tune go on with each trial that need wait no longer. Returns whether there was any.

        Call this after a review, which has pointed each trial at its newest checkpoint.
        """
        return any([self._release(trial) for trial in list(self._waiting)])  # noqa: C419

    def _release(self, trial: Trial) -> bool:
        if (waiting := self._waiting.get(trial)) is None:
            return False
        is_ending = waiting.ends or bool(last_result(trial).get("done"))
        if self._run.must_wait(trial, is_ending=is_ending):
            return False
        controller, own = self._controller, self._tunes_own
        while waiting.saves:
            actor, save = waiting.saves.pop(0)
            # Tune drops the save of a trial that it has stopped or replaced meanwhile.
            if trial.is_saving and actor_of(trial) in (actor, None):
                own._on_saving_result(controller, trial, save)
        if self._waiting.get(trial) is not waiting:
            return True  # The decision that Tune had kept for after the save has ended the trial.
        is_parked = trial.status in (Trial.PAUSED, Trial.PENDING)
        if waiting.failure is not None and is_parked and not waiting.stops:
            return False  # Tune can fail a trial only once it runs again.
        del self._waiting[trial]
        if waiting.failure is not None and not trial.is_finished():
            controller._set_trial_status(trial, Trial.RUNNING)
            own._trial_task_failure(controller, trial, waiting.failure)
        elif waiting.stops:
            own.stop_trial(controller, trial)
        return True

    def _wait(self, trial: Trial, note: Callable[[_Waiting], None]) -> None:
        """Note what Tune wants to do, and let it do that at once if nothing is in the way."""
        is_first = trial not in self._waiting
        note(self._waiting.setdefault(trial, _Waiting()))
        if is_first:
            self._release(trial)

    def _subclass(self) -> type:
        endings, run = self, self._run

        class Controller(self._tunes_own):  # type: ignore[misc, name-defined]
            def stop_trial(self, trial: Trial) -> None:
                endings._wait(trial, lambda waiting: setattr(waiting, "stops", True))

            def _trial_task_failure(self, trial: Trial, exception: Exception) -> None:
                endings._wait(trial, lambda _: endings.fail(trial, exception))

            def _on_saving_result(self, trial: Trial, checkpoint_value: Any) -> None:
                run.on_save_returned(trial, as_saved(checkpoint_value))
                save = actor_of(trial), checkpoint_value
                endings._wait(trial, lambda waiting: waiting.saves.append(save))

            def _execute_action(
                self, trial: Trial, decision: str, after_save: bool = False
            ) -> None:
                waiting = endings._waiting.get(trial)
                if waiting is None or not waiting.ends:
                    super()._execute_action(trial, decision, after_save)

            def _maybe_cache_trial_actor(self, trial: Trial) -> bool:
                # Tune does not notice the death of an actor that was only waiting for its writes.
                is_dead = (actor := actor_of(trial)) is not None and actors.is_dead(actor)
                return not is_dead and bool(super()._maybe_cache_trial_actor(trial))

            def checkpoint(self, force: bool = False, wait: bool = False) -> None:
                if run.before_snapshot(is_forced=force):
                    super().checkpoint(force, wait)

            def cleanup(self) -> None:
                try:
                    run.before_cleanup()
                finally:
                    super().cleanup()

        return Controller
