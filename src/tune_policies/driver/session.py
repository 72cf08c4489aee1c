"""The one callback that does the work of every plugin in a run.

The plugins that users write are plain settings, safe to pickle and to use again. The first of
them that Tune calls adds a session to the run, and the others find it there.
"""

import secrets
from collections.abc import Sequence
from typing import Any

from ray.tune import Callback
from ray.tune.experiment import Trial

from tune_policies.driver import at_exit, setup
from tune_policies.driver.decisions import Decisions
from tune_policies.driver.keeper import Keeper
from tune_policies.driver.reporter import Reporter
from tune_policies.driver.restore import Restore
from tune_policies.driver.run_state import RunState
from tune_policies.driver.saving import Saving
from tune_policies.driver.stopping import OwnStopper, Stopping
from tune_policies.driver.suspension import Suspension
from tune_policies.driver.winners import Winners
from tune_policies.ray_compat import checkpoint_lists, restoring, stopping
from tune_policies.ray_compat.controller import Tune, callbacks_of, last_result
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.ray_compat.schedulers import Scheduler
from tune_policies.retention.index import CheckpointIndex
from tune_policies.rules.scores import Result, iteration_of
from tune_policies.stores.arrow import from_arrow
from tune_policies.text import log, show_log
from tune_policies.writer.background import patience


def session_of(controller: Any) -> "Session | None":
    return next((c for c in reversed(callbacks_of(controller)) if type(c) is Session), None)


class Session(Callback):
    """Hands each of Tune's events to the parts that it concerns."""

    def __init__(
        self,
        tune: Tune,
        policies: Sequence[setup.ResolvedPolicy] = (),
        stoppers: Sequence[OwnStopper] = (),
    ) -> None:
        show_log()
        settings, scheduler = tune.settings, Scheduler(tune)
        setup.check(tune, scheduler, policies)
        store = from_arrow(settings.filesystem, settings.path)
        run, carries_on = setup.identify(tune, store, policies)
        writer = setup.make_writer(store, run, policies, restored=carries_on)
        plans = [policy.plan for policy in policies]
        index = CheckpointIndex(run.id, plans, settings.script) if plans else None
        mailbox = Mailbox(secrets.token_hex(8))

        self.tune, self._scheduler, self._writer, self._mailbox = tune, scheduler, writer, mailbox
        self.state, self.winners = RunState(run, writer), Winners()
        self.reporter = Reporter(self.state, writer, index, policies, settings.staging_path)
        self._keeper = Keeper(tune, scheduler, index, writer, self.winners) if index else None
        self._decisions = Decisions(index, scheduler, self.reporter.misses, mailbox.channel)
        self._saving = Saving(
            tune, self._keeper, self._decisions, self.winners, self.reporter, mailbox
        )
        self.suspension = Suspension(tune, store, self.state, mailbox)
        self.stopping = Stopping(tune, run.stop_reason, stoppers, self._before_stop)
        self._restore: Restore | None = None
        self._active: list[Trial] = []  # Those that had a result in this step.
        self._checkpointed = False
        self._skipped: dict[Trial, bool] = {}  # Whether `report` skipped each one's last save.
        tune.stamp(run.id)
        if self._keeper is not None:
            self._keeper.was_cut_short = lambda trial: (
                not (self.stopping.ended_by_itself(trial) or scheduler.has_run_out(trial))
            )
            writer.recorder.write_run(run)
            if carries_on:
                self._restore = Restore(tune, self._keeper, self.winners)
        if run.stop_reason is not None:
            log.info("The experiment had already stopped: %s.", run.stop_reason)
            stopping.drop_waiting(tune)
        tune.add_callback(self)
        for stopper in self.stopping.own_stoppers:
            stopper._join(self)
        at_exit.watch(settings.path, self._on_exit)
        if settings.resumed and tune.is_finished():
            self._finish()

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if self._restore is not None:
            self._restore.claim()

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        restoring.forget_decision(self.tune, trial)
        if self._keeper is not None:
            self._keeper.started(trial)
        self._decisions.started(trial)
        self._update_gate(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: Result, **info: Any
    ) -> None:
        self._active.append(trial)
        self._skipped[trial] = self.stopping.notes.skipped
        self.reporter.on_result(result)
        self._saving.on_result(
            trial,
            self.stopping.scored(result),
            self.stopping.notes,
            must=self.suspension.active,
            may_hold=self.stopping.reason is None,
        )
        self._update_gate(trial)

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Any, **info: Any
    ) -> None:
        # on_trial_save follows the registration, but also comes when nothing was saved.
        self._checkpointed = True
        if self._keeper is None:
            self.winners.hide_from_tune(trial)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.winners.show_to_tune()
        if self._checkpointed:
            self._saving.on_registered(trial)
        self._checkpointed = False
        self.suspension.saved(trial)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.reporter.conclude()
        self._decisions.ended(trial)
        if self._keeper is not None:
            self._keeper.touch(trial)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self._saving.write_holds(trial)  # A retry resumes from the newest.
        if self._keeper is not None:
            self._keeper.numbering.leave_gap(trial)
            self._keeper.touch(trial)

    on_trial_recover = on_trial_error

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        at_exit.note_step()
        self._scheduler.release_stuck()
        self._review()
        if self.stopping.reason is not None:
            self.stopping.kill_busy()
            self._record_stop()
        elif not self.tune.is_finished() and (due := self.suspension.due()):
            self._suspend(*due)
        if self.tune.is_finished():
            self._finish()
        elif self.tune.interrupted.is_set():
            self._before_stop()
            self._review()

    def get_state(self) -> None:
        """Tune's last snapshot calls this, which is the last chance after a Ctrl-C."""
        if self.tune.interrupted.is_set():
            self._saving.write_holds()

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        at_exit.forget(self.tune.settings.path)
        try:
            self._saving.write_holds()
            self._saving.step([])
            if (keeper := self._keeper) is not None:
                keeper.review(final=True)
                holds = self._saving.holds
                self._writer.deleter.add(
                    [*keeper.numbering.unreported(), *(holds.unclaimed() if holds else ())]
                )
            self._mailbox.clear()
            self._close()
        finally:
            self.suspension.close()

    def _update_gate(self, trial: Trial) -> None:
        if self._saving.is_function(trial):
            self._decisions.update_gate(trial, self.stopping.marks, self.suspension.is_possible)

    def _review(self) -> None:
        watches_all = self._scheduler.lends or self.suspension.active
        self._saving.step(list(self.tune.running) if watches_all else self._active)
        self._active.clear()
        change, holds = self._keeper.step() if self._keeper else None, self._saving.holds
        self.reporter.on_step(change, self.tune.running, holds.count if holds else None)

    def _before_stop(self) -> None:
        """Tune is about to stop every running trial."""
        self._saving.write_holds()
        for trial in self.tune.running:
            if self._keeper is not None and self._saving.is_function(trial):
                self._keeper.numbering.follow_last_step(trial)

    def _record_stop(self) -> None:
        """Only once the winner is safe: a restore that finds a stop trains no further."""
        stop = self.stopping
        if self.state.run.stop_reason is not None or self.winners.is_saving(stop.fired):
            return
        if self._keeper is None:
            self.tune.snapshot()  # With no policy, only Tune knows the winner's checkpoint.
        entry = self.winners.of(stop.fired)
        if (awaited := self.winners.awaited.get(stop.fired or "")) and self._saving.is_function(
            awaited[0]
        ):
            self.reporter.misses.winner_unsaved()
        winner = entry and (stop.rules[stop.fired or ""][0].objective.bare, entry)
        self.state.record(stop_reason=stop.reason, resumable=stop.resumable, winner=winner)

    def _suspend(self, reason: str, grace_s: float) -> None:
        if self._saving.holds is not None:
            self._saving.holds.hurry()
        late = self.suspension.wind_down(reason, grace_s, self._review)
        self._saving.write_holds()
        if self.stopping.ask() or self.tune.is_finished():
            return  # It has ended by itself meanwhile.
        stopping.kill_busy(stopping.ping(late), 0)
        self.state.record(stop_reason=reason, resumable=True)
        self.tune.interrupted.set()

    def _finish(self) -> None:
        self.state.finished = True
        self._saving.step([], patience())
        self._saving.write_holds()
        if self._keeper is not None:
            self._keeper.finish()
            leader = self._keeper.trials.get(self._keeper.index.needs.leader or "")
            if leader is not None and self._skipped.get(leader):
                latest = checkpoint_lists.latest(leader)
                saved = iteration_of(latest.result) if latest else 0
                self.reporter.lag = saved, iteration_of(last_result(leader))
        if self.stopping.reason is not None:
            self._record_stop()

    def _on_exit(self, ray_is_up: bool) -> None:
        """A SIGTERM ends the process without a word to the callbacks."""
        if ray_is_up:
            self._saving.write_holds()
        if self._keeper is not None:
            self._writer.hand_over(self._keeper.index, drop=False)
        self._close()

    def _close(self) -> None:
        finished = self.state.finished
        self.state.record(
            state="finished" if finished else "interrupted",
            failed=self.tune.fails_fast,
            hints=self.reporter.hints(),
        )
        self.reporter.close(self._why(), self._writer.close())

    def _why(self) -> str:
        if self.state.run.stop_reason is not None:
            return self.state.run.stop_reason
        if not self.state.finished:
            return "the run was interrupted"
        if self.tune.fails_fast:
            return "a trial failed, and fail_fast is set"
        return "a stopper ended the run" if self.tune.was_cut_short() else "every trial has ended"
