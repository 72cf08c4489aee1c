"""The one callback that does the work of every plugin in a run.

The plugins that users write are plain settings, safe to pickle and to use again. The first of
them that Tune calls adds a session to the run, and the others find it there.
"""

import secrets
from collections.abc import Sequence
from typing import Any

from ray.tune import Callback
from ray.tune.experiment import Trial

from tune_policies.core.core import Core
from tune_policies.core.messages import WORKERS, take_notes
from tune_policies.core.records import layout
from tune_policies.core.rules.scores import Result, iteration_of
from tune_policies.driver import at_exit, checks
from tune_policies.driver.progress import Progress
from tune_policies.driver.reporter import Reporter
from tune_policies.driver.saves_in_flight import result_of
from tune_policies.driver.stopping import OwnStopper, Stopping
from tune_policies.driver.suspension import Suspension
from tune_policies.driver.trials import Trials
from tune_policies.experiment import start
from tune_policies.experiment.restore import Restore
from tune_policies.experiment.writer.background import patience
from tune_policies.ray_compat import checkpoint_lists, restoring, saves, stopping, train
from tune_policies.ray_compat.controller import Tune, actor_of, callbacks_of, folder_of, stamp_of
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.ray_compat.schedulers import Scheduler
from tune_policies.storage.arrow import from_arrow
from tune_policies.text import log, show_log
from tune_policies.worker.staging import remove_abandoned


def session_of(controller: Any) -> "Session | None":
    return next((c for c in reversed(callbacks_of(controller)) if type(c) is Session), None)


class Session(Callback):
    """Turns each of Tune's events into the core's."""

    def __init__(
        self,
        tune: Tune,
        policies: Sequence[start.ResolvedPolicy] = (),
        stoppers: Sequence[OwnStopper] = (),
    ) -> None:
        show_log()
        settings, scheduler = tune.settings, Scheduler(tune)
        checks.check(tune, scheduler, policies)
        store = from_arrow(settings.filesystem, settings.path)
        run, carries_on = start.identify(
            store,
            policies,
            stamp_of(tune.trials),
            resumed=settings.resumed,
            asked_to_resume=settings.asked_to_resume,
        )
        writer = start.make_writer(store, run, policies, restored=carries_on)
        mailbox, plans = Mailbox(secrets.token_hex(8)), [policy.plan for policy in policies]

        self.tune, self._scheduler, self._writer, self._mailbox = tune, scheduler, writer, mailbox
        self.core = core = Core(run, plans, settings.script, writer, mailbox.channel)
        self._trials = trials = Trials(tune, core, mailbox)
        self.reporter = Reporter(core, writer, policies, settings.staging_path)
        self.suspension = Suspension(tune, store, core, mailbox)
        self.stopping = Stopping(tune, run.stop_reason, stoppers, self._before_stop)
        self._restore: Restore | None = None
        self._active: list[Trial] = []  # Those that had a result in this step.
        self._completing: list[Trial] = []  # Tune says so before it ends one, and may yet export.
        self._last_steps: list[tuple[str, int, Any]] = []
        self._checkpointed = False

        tune.stamp(run.id)
        writer.recorder.write_run(run)
        if any(plan.hold_seconds for plan in plans):
            remove_abandoned()
        if carries_on:
            known = [trials.remembered(trial) for trial in tune.trials if folder_of(trial)]
            self._restore = Restore(core, writer, known, settings.resumes_finished)
            trials.carry_out()
        if run.stop_reason is not None:
            log.info("The experiment had already stopped: %s.", run.stop_reason)
            stopping.drop_waiting(tune)
        tune.add_callback(self)
        for trial in list(tune.running):  # A stopper alone is first asked after Tune's first step.
            self.on_trial_start(0, [], trial)
        for stopper in self.stopping.own_stoppers:
            stopper._join(self)
        self._progress = Progress(tune, core, writer, self.stopping, self.suspension)
        at_exit.watch(settings.path, self._on_exit)
        if settings.resumed and tune.is_finished():
            self._finish()

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        while self._restore is not None and (new := restoring.new_trials(self.tune)):
            for trial in new:
                if folder := self._restore.claim(trial.trial_id, trial.config):
                    restoring.assign_folder(trial, folder)
                    self._trials.adopt(trial)
                    self._trials.carry_out()

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        if not self.tune.owns(trial):
            return
        restoring.forget_decision(self.tune, trial)
        record = self._trials.adopt(trial)
        self.core.started(record, checkpoint_lists.latest(trial), saves.next_number(trial))
        self._before_step(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: Any, **info: Any
    ) -> None:
        core, stop, folder = self.core, self.stopping, folder_of(trial)
        wins, scored = stop.take_wins(), stop.scored(result)
        self.reporter.on_result(result)
        self._progress.on_result(scored)
        if not self.tune.owns(trial):  # Only its winner is looked after.
            result["should_checkpoint"] = result.get("should_checkpoint") or bool(wins)
            return
        self._active.append(trial)
        self._trials.holds.take_answers()
        if stop.notes.token:
            self._trials.holds.told(trial, stop.notes.token, actor_of(trial))
        is_replaced = actor_of(trial) is None
        must_wait = core.result(
            folder,
            scored,
            stop.notes,
            wins=wins,
            tune_saves=is_replaced or saves.is_due(trial, scored),
            must=self.suspension.active,
            may_hold=stop.reason is None,
        )
        # The scheduler has just replaced it. A replay of PBT saves first, behind Tune's back.
        latest = checkpoint_lists.latest(trial) if is_replaced else None
        is_own = latest is not None and layout.folder_of(latest.path) == folder
        if latest and is_own and iteration_of(latest.result) == iteration_of(result):
            core.saved(folder, latest.path, scored)
        self._before_step(trial, scored)
        if must_wait:
            self._trials.holds.wait(folder)
            self._take_loans()
            core.reviews.review()
            self._trials.carry_out()

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Any, **info: Any
    ) -> None:
        # on_trial_save follows the registration, but also comes when nothing was saved.
        self._checkpointed = self.tune.owns(trial)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        checkpointed, self._checkpointed = self._checkpointed, False
        if checkpointed and (latest := checkpoint_lists.latest(trial)) is not None:
            self._trials.in_flight.arrived(trial)
            take_notes(latest.result)
            record = self.core.trials[folder_of(trial)]
            self.core.index.dirty.add(record.folder)
            # A function's checkpoint came with its result, and may have been dropped since.
            if not (record.is_function and latest.result.get("checkpoint_dir_name")):
                self.core.saved(record.folder, latest.path, result_of(trial, latest.result))
                self._trials.carry_out()
        self.suspension.saved(trial)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.reporter.conclude()
        self.stopping.trial_ended(trial.trial_id)
        self._completing.append(trial)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        if self._trials.by_folder.get(folder := folder_of(trial)) is trial:
            self._trials.holds.wait(folder)  # A retry resumes from the newest.
            self.core.gave_up(folder, saves.next_number(trial))
            self._free_workers(f"{trial.trial_id}/")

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
            self._trials.holds.wait()

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        at_exit.forget(self.tune.settings.path)
        try:
            self._trials.holds.wait()
            self._take_saves([])
            self._trials.holds.take_outcomes()
            self._free_workers("")
            self._mailbox.clear()
            self._close(self._unreported())
            self._trials.carry_out()
        finally:
            self.suspension.close()

    def _before_step(self, trial: Trial, result: Result | None = None) -> None:
        if self.core.trials[folder := folder_of(trial)].is_function:
            pause, may_suspend = self._scheduler.next_pause(trial), self.suspension.is_possible
            self.core.update_gate(folder, self.stopping.marks, pause, may_suspend)
        self._trials.carry_out(result)

    def _take_saves(self, active: list[Trial], timeout_s: float = 0) -> None:
        """Follow the saves of the `active` trials, and take in what has landed outside Tune."""
        core, in_flight = self.core, self._trials.in_flight
        for trial in active:
            if (
                trial.is_saving
                and self.tune.owns(trial)
                and not core.trials[folder_of(trial)].is_function
            ):
                in_flight.watch(trial)
        if in_flight:
            for trial in in_flight.newly_cancelled():
                core.gave_up(folder_of(trial), saves.next_number(trial))
            for trial, (path, result) in in_flight.collect(timeout_s):
                core.saved(folder_of(trial), path, result_of(trial, result))
        self._trials.holds.poll()

    def _take_endings(self, trials: list[Trial]) -> None:
        self._completing = [trial for trial in trials if trial.status == Trial.RUNNING]
        for trial in trials:
            record = self.core.trials.get(folder_of(trial))
            if record and record.ending is None and trial.status == Trial.TERMINATED:
                is_whole = self.stopping.ended_by_itself(trial) or self._scheduler.has_run_out(
                    trial
                )
                self.core.ended(record.folder, self._trials.ending(trial, not is_whole))

    def _review(self) -> None:
        watches_all = self._scheduler.lends or self.suspension.active
        self._take_saves(list(self.tune.running) if watches_all else self._active)
        self._active.clear()
        self._take_endings(self._completing)
        change = None
        if self.core.reviews.is_due:
            self._take_loans()
            change = self.core.reviews.review()
        self._trials.carry_out()
        self.reporter.on_step(change, self.tune.running)
        self._progress.on_step()

    def _take_loans(self) -> None:
        if self._scheduler.lends:
            self.core.lent(self._scheduler.donors(), self._trials.borrowed())

    def _before_stop(self) -> None:
        """Tune is about to stop every trial. A function may yet store what no result will name."""
        self._trials.holds.wait()
        for trial in filter(self.tune.owns, self.tune.running):
            folder = folder_of(trial)
            if self.core.trials[folder].is_function and (step := saves.last_reported(trial)):
                self._last_steps.append((folder, self.core.first_free(folder), step))

    def _free_workers(self, prefix: str) -> None:
        """A trial whose process was killed could not end its Train run by itself."""
        for group in self._mailbox.take_all(WORKERS + prefix):
            train.free(group)

    def _unreported(self) -> list[str]:
        return [
            saved.path
            for folder, first_free, step in self._last_steps
            if isinstance(saved := saves.landed(step, 0), tuple)
            and layout.folder_of(saved.path) == folder
            and layout.number_after([layout.name_of(saved.path)]) > first_free
        ]

    def _record_stop(self) -> None:
        stop, awaited = self.stopping, self.core.winners.awaited.get(self.stopping.fired or "")
        is_saving = awaited is not None and self._trials.by_folder[awaited[0]].is_saving
        if stop.reason is not None and self.core.run.stop_reason is None and not is_saving:
            winner = (stop.fired, stop.rules[stop.fired][0].objective) if stop.fired else None
            self.core.stopped(stop.reason, winner, resumable=stop.resumable)
            self._trials.carry_out()

    def _suspend(self, reason: str, grace_s: float) -> None:
        self.core.holds.hurry()
        self._trials.carry_out()
        late = self.suspension.wind_down(reason, grace_s, self._review)
        self._trials.holds.wait()
        if self.stopping.ask() or self.tune.is_finished():
            return  # It has ended by itself meanwhile.
        stopping.kill_busy(stopping.ping(late), 0)
        self.core.stopped(reason, resumable=True)
        self.tune.interrupted.set()

    def _finish(self) -> None:
        self._take_saves([], patience())
        self._trials.holds.wait()
        self._take_endings(list(self._trials.by_folder.values()))
        self._take_loans()
        self.core.finish()
        self._trials.carry_out()
        self._record_stop()

    def _on_exit(self, ray_is_up: bool) -> None:
        """A SIGTERM ends the process without a word to the callbacks."""
        if ray_is_up:
            self._trials.holds.wait()
        self._close([])

    def _close(self, unreported: list[str]) -> None:
        self.core.close(unreported, failed=self.tune.fails_fast)
        given_up = self._writer.close()
        self._progress.close(wait=not given_up)
        failed = [trial.trial_id for trial in self.tune.trials if trial.status == Trial.ERROR]
        self.reporter.close(self._why(), given_up, failed)

    def _why(self) -> str:
        if self.core.run.stop_reason is not None:
            return self.core.run.stop_reason
        if not self.core.finished:
            return "the run was interrupted"
        if self.tune.fails_fast:
            return "a trial failed, and fail_fast is set"
        return "a stopper ended the run" if self.tune.was_cut_short() else "every trial has ended"
