"""The one callback that does the work of every plugin in a run.

The plugins that users write are plain settings, safe to pickle and to use again. The first of
them that Tune calls adds a session to the run, and the others find it there.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.tune import Callback
from ray.tune.experiment import Trial

from tune_policies.core.core import Core
from tune_policies.core.messages import WORKERS, take_notes
from tune_policies.core.records import layout
from tune_policies.core.records.types import Saved
from tune_policies.core.rules.scores import Result, iteration_of, timestamp_of
from tune_policies.driver import at_exit, checks
from tune_policies.driver.extension import Extending
from tune_policies.driver.progress import LiveStatus
from tune_policies.driver.reporter import Picked, Reporter
from tune_policies.driver.saves_in_flight import result_of
from tune_policies.driver.stopping import OwnStopper, Stopping
from tune_policies.driver.summary import ALL_ENDED
from tune_policies.driver.suspension import Suspension
from tune_policies.driver.trials import Trials
from tune_policies.driver.undelivered import Undelivered
from tune_policies.errors import StorageError
from tune_policies.experiment import start
from tune_policies.experiment.restore import Restore
from tune_policies.experiment.writer.background import patience
from tune_policies.ray_compat import checkpoint_lists, extending, restoring, saves, stopping, train
from tune_policies.ray_compat.controller import (
    Tune,
    actor_of,
    callbacks_of,
    folder_of,
    last_result,
    stamp_of,
)
from tune_policies.ray_compat.endings import Endings
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.ray_compat.schedulers import Scheduler
from tune_policies.storage.arrow import from_arrow
from tune_policies.text import log, show_log
from tune_policies.worker import staging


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
        # A stopper that has no mode of its own takes it from the script, or else from a policy.
        goals = tuple((policy.name, policy.plan.objective) for policy in policies)
        self._script = replace(settings.script, searches_by=settings.script.searches_by + goals)
        self.tune = tune
        checks.check_modes(tune, [goal for policy in policies for goal in checks.goals_of(policy)])
        self._extending = Extending(tune)
        checks.check_stop_rule(tune, self._script)
        for stopper in (*stopping.members(tune), *stoppers):
            # Refuse a bad stopper before any file is written.
            if isinstance(stopper, OwnStopper) and not settings.resumed:
                self.check_stopper(stopper)
        store = from_arrow(settings.filesystem, settings.path)
        run, carries_on = start.identify(
            store,
            policies,
            stamp_of(tune.trials),
            resumed=settings.resumed,
            asked_to_resume=settings.asked_to_resume,
        )
        writer = start.make_writer(store, run, policies, restored=carries_on)
        mailbox, plans = Mailbox(staging.new_channel()), [policy.plan for policy in policies]

        self._scheduler, self._writer, self._mailbox = scheduler, writer, mailbox
        self.core = core = Core(
            run, plans, settings.script, writer, mailbox.channel, patience_s=patience()
        )
        self._undelivered = Undelivered(core, writer)
        self._endings = Endings(tune, self)
        self._trials = trials = Trials(
            tune, core, mailbox, self._endings, self._ended_before_restore
        )
        self.reporter = Reporter(core, writer, policies, settings.staging_path, trials.kind)
        self.suspension = Suspension(tune, store, core, mailbox)
        self._restore: Restore | None = None
        self._active: list[Trial] = []  # The trials that reported in this step of Tune's loop.
        # Tune calls `on_trial_complete` before it ends a trial, which may still save.
        self._completing: list[Trial] = []
        self._last_steps: list[tuple[str, int, stopping.Work]] = []
        # Each trial's newest actor. A scheduler may take it away before a callback sees its result.
        self._actors: dict[Trial, Any] = {}
        self._is_set_up = False

        tune.stamp(run.id)
        with self._extending.beginning(store, run.id):
            writer.recorder.write_run(run)
        self._extending.carry_on(store)
        # A class on another node may reach the same folder over the network.
        self._own_disks_node = ray.util.get_node_ip_address() if store.is_own_disk else None
        if carries_on:
            known = [trials.remembered(trial) for trial in tune.trials if folder_of(trial)]
            extensions = extending.extension_of(tune).number
            self._restore = Restore(core, writer, known, settings.resumes_finished, extensions)
        stop_reason = core.run.stop_reason
        self.stopping = Stopping(
            tune, core.stops, stop_reason, stoppers, self._before_stop, self._returned
        )
        for stopper in self.stopping.own_stoppers:
            stopper._join(self)
        trials.carry_out()
        self._extending.limit_concurrency()
        if stop_reason is not None:
            log.info("The experiment had already stopped: %s.", stop_reason)
            stopping.drop_waiting(tune)
        tune.add_callback(self)
        # With no policy, the session is made only after Tune has started some trials.
        for trial in list(tune.running):
            self.on_trial_start(0, [], trial)
        self._progress = LiveStatus(tune, core, writer, self.stopping, self.suspension)
        at_exit.watch(settings.path, self._on_exit)
        self._is_set_up = True
        if settings.resumed and tune.is_finished():
            self._finish()

    def check_stopper(self, stopper: OwnStopper) -> None:
        """Fill in and check a stopper's modes.

        A stopper inside a user's own `Stopper` is checked only when Tune first calls it.
        """
        checks.check_modes(self.tune, stopper._goals(self._script))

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
        self._actors[trial] = actor_of(trial)
        self._extending.on_trial_start(trial, is_function=record.is_function)
        latest = checkpoint_lists.latest(trial)
        self.core.started(record, latest, saves.next_number(trial))
        if latest and (entry := self.core.index.entry(latest.path)) and entry.at_end:
            restoring.resume_with_scores(trial)
        self._before_step(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: Any, **info: Any
    ) -> None:
        core, stop, folder = self.core, self.stopping, folder_of(trial)
        scored = stop.scored(result)
        self.reporter.on_result(result)
        self._progress.on_result(scored)
        # The trial belongs to another experiment of the same call, so only a winner is saved.
        if not self.tune.owns(trial):
            result["should_checkpoint"] = bool(
                core.stops.take_wins() or result.get("should_checkpoint")
            )
            return
        self._active.append(trial)
        self._extending.on_trial_result(trial)
        self._trials.holds.take_answers()
        is_replaced = actor_of(trial) is None
        core.result(
            folder,
            scored,
            stop.notes,
            tune_saves=is_replaced or saves.is_due(trial, scored),
            must=self.suspension.active,
            may_hold=stop.reason is None,
            is_own_disk=self._own_disks_node == result.get("node_ip", ""),
            is_stopped=stop.stopped_trials[-1:] == [trial.trial_id],
        )
        if (hold := core.holds.get(stop.notes.token or "")) is not None:
            hold.actor = self._actors[trial]
        # The scheduler has taken the trial's actor away. PBT's replay saves just before that, and
        # tells no callback.
        latest = checkpoint_lists.latest(trial) if is_replaced else None
        is_own = latest is not None and layout.folder_of(latest.path) == folder
        if latest and is_own and iteration_of(latest.result) == iteration_of(result):
            core.saved(folder, latest.path, scored)
        self._before_step(trial, scored)
        if result.get("done") and not is_replaced:
            self._trials.about_to_end(trial, result, scored, returned=False)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        if self.tune.owns(trial):  # Tune has added to its list, which a review then corrects.
            self.core.index.dirty.add(folder_of(trial))
        self._trials.save_ended(trial)
        self.suspension.saved(trial)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.reporter.conclude()
        self.core.stops.trial_ended(trial.trial_id)
        self._extending.on_trial_complete(trial)
        self._completing.append(trial)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        if self._trials.by_folder.get(folder := folder_of(trial)) is trial:
            self.core.failed(folder, saves.next_number(trial))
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
        if self.tune.interrupted.is_set():
            self._before_stop()
        if self.tune.is_finished():
            self._finish()

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        at_exit.forget(self.tune.settings.path)
        try:
            self._take_saves([])
            self._trials.holds.take_outcomes()
            self._free_workers("")
            self._mailbox.clear()
            problems = self._close(self._unreported())
            staging.remove_abandoned(self._mailbox.channel)  # A killed trial may have left some.
            self._trials.carry_out()
        finally:
            self.suspension.close()
        # The session is Tune's last callback, so everything else has been stored and closed.
        if problems and self.core.finished:
            raise StorageError("\n".join(problems))

    # What `Endings` calls

    def must_wait(self, trial: Trial, *, is_ending: bool) -> bool:
        self._trials.holds.take_answers()
        if self._trials.holds.must_wait(trial, is_ending=is_ending):
            return True
        # A checkpoint that has just been written may not be in Tune's list of the trial's yet.
        if is_ending and self.core.trials.get(folder_of(trial)) and self.core.reviews.is_due:
            self._review_checkpoints()
        return False

    def on_save_returned(self, trial: Trial, saved: Saved | None) -> None:
        if saved is None or not self.tune.owns(trial):
            return
        self._trials.in_flight.arrived(trial, saved)
        take_notes(saved.result)
        record = self.core.trials[folder_of(trial)]
        # A function's checkpoint came with its result, and may have been dropped since.
        if not (record.is_function and saved.result.get("checkpoint_dir_name")):
            self.core.saved(record.folder, saved.path, result_of(trial, saved.result))
            self._trials.carry_out()

    def before_snapshot(self, *, is_forced: bool) -> bool:
        if not self._is_set_up:
            return True
        if self.tune.interrupted.is_set():
            self._write_all()
        # After a kill, the trials that a stop had ended would stay ended although the stop is lost.
        return is_forced or not self.stopping.has_cut_trials

    def before_cleanup(self) -> None:
        self._trials.holds.wait()
        if self._is_set_up:
            self._progress.note_last_states()

    def _returned(self, trial: Trial) -> None:
        """A trial's function has returned, and Tune is about to end the trial."""
        if self.tune.owns(trial):
            result = last_result(trial)
            self._trials.about_to_end(trial, result, result, returned=True)

    def _ended_before_restore(self, trial: Trial) -> None:
        """Tell the stoppers of a trial that ended after Tune's snapshot.

        If a new best came later, it has reset their count, and the trial is left out.
        """
        bests = [timestamp_of(entry.metrics) for entry in self.core.stops.winners.values()]
        if timestamp_of(last_result(trial)) >= max(bests, default=0):
            self.core.stops.trial_ended(trial.trial_id)

    def _before_step(self, trial: Trial, result: Result | None = None) -> None:
        self.core.trials_per_node = self.tune.trials_per_node(trial)
        if self.core.trials[folder := folder_of(trial)].is_function:
            pause, may_suspend = self._scheduler.next_pause(trial), self.suspension.is_possible
            self.core.update_gate(folder, pause, may_suspend)
        self._trials.carry_out(result)

    def _take_saves(self, active: list[Trial], timeout_s: float = 0) -> None:
        """Watch the saves of the `active` trials, and tell the core of saves that Tune did not
        register.
        """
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
        """At the end of each step of Tune's loop, bring the core, the records and the log up to
        date.
        """
        watches_all = self._scheduler.lends or self.suspension.active
        self._take_saves(list(self.tune.running) if watches_all else self._active)
        self._active.clear()
        self._review_checkpoints()
        if self._endings.release():
            self._review_checkpoints()
        self._progress.on_step()

    def _review_checkpoints(self) -> None:
        self._take_endings(self._completing)
        change = None
        if self.core.reviews.is_due:
            self._take_loans()
            change = self.core.reviews.review()
        self._trials.carry_out()
        self.reporter.on_step(change)

    def _write_all(self) -> None:
        """Wait for every held checkpoint, and let Tune do what it had kept back for them."""
        self._trials.holds.wait()
        self._review()

    def _take_loans(self) -> None:
        """Tell the core which checkpoints the scheduler is handing from one trial to another."""
        if self._scheduler.lends:
            self.core.lent(self._scheduler.donors(), self._trials.borrowed())

    def _before_stop(self) -> None:
        """Tune is about to stop every trial.

        Write the holds, and note each function's step in progress, which may store a checkpoint
        whose result never arrives.
        """
        self._write_all()
        for trial in filter(self.tune.owns, self.tune.running):
            folder = folder_of(trial)
            if self.core.trials[folder].is_function:
                step = stopping.work_of(self.tune, trial)
                self._last_steps.append((folder, self.core.first_free(folder), step))

    def _free_workers(self, prefix: str) -> None:
        """Free the Train workers of killed trials, which could not end their Train
        runs themselves.
        """
        for group in self._mailbox.take_all(WORKERS + prefix):
            train.free(group)

    def _unreported(self) -> list[str]:
        """The checkpoints that functions stored in the steps that the stop cut off."""
        return [
            layout.join(folder, name)
            for folder, first_free, step in self._last_steps
            for name in step.checkpoint_names()
            if layout.number_after([name]) > first_free
        ]

    def _record_stop(self) -> None:
        """Record the stop, unless the winner is still being saved."""
        stop, awaited = self.stopping, self.core.stops.awaited.get(self.stopping.fired or "")
        is_saving = awaited is not None and self._trials.by_folder[awaited[0]].is_saving
        if stop.reason is not None and self.core.run.stop_reason is None and not is_saving:
            self.core.stopped(stop.reason, stop.fired, resumable=stop.resumable)
            self._trials.carry_out()

    def _suspend(self, reason: str, grace_s: float) -> None:
        self.core.holds.hurry(self.core.holds.pending(), is_ending=True)
        self._trials.carry_out()
        late = self.suspension.wind_down(reason, grace_s, self._review)
        self._write_all()
        if self.stopping.ask() or self.tune.is_finished():
            return  # The run has ended by itself in the meantime.
        stopping.kill_busy([stopping.work_of(self.tune, trial) for trial in late], 0)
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
        """Close the records as the process exits. After a SIGTERM, Tune calls no callback."""
        if ray_is_up:
            self._trials.holds.wait()
        self._close([])

    def _close(self, unreported: list[str]) -> list[str]:
        """Close the records and the log. Returns a message for each mirror that lacks the best."""
        if self.stopping.fired is not None:
            self.core.record(stopped_trials=tuple(self.stopping.stopped_trials))
        self.core.close(unreported, failed=self.tune.fails_fast, all_failed=self.tune.all_failed)
        given_up = self._writer.close(self.core.holds.outage_s)
        lacking = self._undelivered.messages(self.reporter.why_unscored)
        self._progress.close(lacking)
        failed = [trial.trial_id for trial in self.tune.trials if trial.status == Trial.ERROR]
        picked = None
        if self.core.finished and (pick := self._trials.tunes_pick()) is not None:
            picked = Picked(folder_of(pick), last_result(pick), checkpoint_lists.latest(pick))
        unreached = self._progress.unreached() if self.core.finished else []
        self.reporter.close(self._why(), given_up, lacking, failed, picked, unreached)
        return list(lacking.values())

    def _why(self) -> str:
        """Why the run ended, in the words of the closing log."""
        if self.core.run.stop_reason is not None:
            return self.core.run.stop_reason
        if not self.core.finished:
            return "it was interrupted"
        if self.tune.fails_fast:
            return "a trial failed, and fail_fast is set"
        if self.core.run.all_failed:
            return "every trial failed"
        return "a stopper ended it" if self.tune.was_cut_short() else ALL_ENDED
