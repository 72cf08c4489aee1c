"""The one callback that does the work of every plugin in a run.

The plugins that users write are plain settings, safe to pickle and to use again. The first of
them that Tune calls adds a session to the run, and the others find it there.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ray.tune import Callback
from ray.tune.experiment import Trial

from tune_policies.driver import setup
from tune_policies.driver.keeper import Keeper
from tune_policies.driver.restore import Restore
from tune_policies.observers import summary
from tune_policies.observers.tensorboard import TensorBoardRun
from tune_policies.observers.warnings import MetricWatch, MissWatch
from tune_policies.ray_compat import ray_private
from tune_policies.ray_compat.ray_private import Tune
from tune_policies.records.types import WINNER
from tune_policies.retention.index import Change
from tune_policies.rules.scores import Result
from tune_policies.rules.stop import StopRule
from tune_policies.stores.arrow import from_arrow
from tune_policies.text import log, show_log
from tune_policies.writer.writer import Writer

_HEARTBEAT_S = 10.0
_STEP_GRACE_S = 1.0  # A trial whose step ends this soon after the stop still gets its cleanup().


def session_of(controller: Any) -> "Session | None":
    callbacks = reversed(ray_private.callbacks_of(controller))
    return next((callback for callback in callbacks if type(callback) is Session), None)


class Session(Callback):
    def __init__(self, tune: Tune, policies: Sequence[setup.Policy] = ()) -> None:
        show_log()
        setup.check(tune, policies)
        store = from_arrow(tune.filesystem, tune.path)
        self.run, carries_on = setup.identify(tune, store, policies)
        self.stop_reason = self.run.stop_reason
        self._tune = tune
        self._writer = Writer(
            store,
            self.run,
            mirrors=setup.prepare_mirrors(store, self.run, policies),
            best_dir=bool(policies) and policies[0].best_dir,
            trial_dirs=bool(policies) and policies[0].best_dir and policies[0].plan.ranks_trials,
        )
        self._board = TensorBoardRun(tune.staging_path)
        self._misses = MissWatch()
        self._watches = {
            p.plan.objective.metric: MetricWatch(p.name, p.plan.objective.metric) for p in policies
        }
        self._stop_rules: dict[str, StopRule] = {}
        self._leads: list[str] = []  # The stoppers whose winner is the result in hand.
        self._winner: Trial | None = None
        self._checkpointed = self._has_stepped = self._finished = False
        self._earlier, self._results = self.run.counts, 0
        self._heartbeat = time.monotonic()
        self._keeper: Keeper | None = None
        self._restore: Restore | None = None

        tune.stamp(self.run.id)
        if policies:
            plans = [policy.plan for policy in policies]
            self._keeper = Keeper(tune, store, self.run.id, plans, self._misses)
            self._writer.recorder.write_run(self.run)
            for policy in policies:
                summary.opening(policy)
            if carries_on:
                self._restore = Restore(tune, self._keeper)
                self._restore.load(self._writer)
        if self.stop_reason is not None:
            log.info("The experiment had already stopped: %s.", self.stop_reason)
            tune.drop_waiting()
        tune.add_callback(self)
        if tune.resumed and tune.is_finished():
            self._finish()

    # What the stoppers call

    def join(self, name: str, rule: StopRule) -> None:
        if self._stop_rules.get(name) is not rule:
            self._stop_rules[name] = rule
            metric = rule.objective.metric
            self._watches.setdefault(metric, MetricWatch(name.partition("(")[0], metric))

    def lead(self, name: str) -> None:
        self._leads.append(name)

    def fire(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def drained(self) -> bool:
        """Whether the experiment can now be stopped without losing a save."""
        if self.stop_reason is None:
            return False
        self._tune.drop_waiting()
        if any(trial.is_saving for trial in self._tune.running):
            return False
        self._tune.note_busy()
        return True

    # What Tune calls

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if self._restore is not None:
            self._restore.claim()

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        if self._keeper is not None:
            self._keeper.started(trial)
            self._update_gate(self._keeper, trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: Result, **info: Any
    ) -> None:
        self._results += 1
        for watch in self._watches.values():
            watch.see(result)
        keeper, tune, name = self._keeper, self._tune, trial.trainable_name
        wanted = keeper is not None and keeper.wants(trial, result)
        leads, self._leads = self._leads, []
        if leads:
            wanted, self._winner = True, trial
            if keeper is not None:
                keeper.leads([WINNER + stopper for stopper in leads], trial, result)

        if not tune.is_function(name):
            if wanted and tune.can_save(name) and tune.request_save(trial, result) and keeper:
                keeper.requested(trial, result)
            return
        folder = result.get("checkpoint_dir_name")
        self._misses.function_reported(result, wanted=wanted)
        if leads and not folder and self.stop_reason is not None:
            self._misses.winner_unsaved()
        if keeper is not None:
            if folder:
                keeper.reported(trial, folder, result)
            self._update_gate(keeper, trial)

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Any, **info: Any
    ) -> None:
        # on_trial_save follows the registration, but also comes when nothing was saved.
        self._checkpointed = True

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        if self._checkpointed and self._keeper is not None:
            self._keeper.saved(trial)
        self._checkpointed = False

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self._conclude()
        if self._keeper is not None:
            self._keeper.touch(trial)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        if self._keeper is not None:
            self._keeper.failed(trial)

    on_trial_recover = on_trial_error

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._has_stepped = True
        self._leads.clear()
        self._tune.release_stuck()
        change = self._keeper.step() if self._keeper else None
        if change is not None:
            self._writer.submit(change)
        if self.stop_reason is not None:
            self._tune.kill_busy(_STEP_GRACE_S)
            self._record_stop()
        if self._tune.is_finished():
            self._finish()
        elif time.monotonic() - self._heartbeat >= _HEARTBEAT_S:
            self._heartbeat = time.monotonic()
            self._record_run()
            self._plot()
        elif change is not None and any(manifest.entries for manifest in change.manifests):
            self._plot()

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        keeper = self._keeper
        if keeper is not None:
            if not self._finished:
                self._writer.submit(keeper.interrupt())
            self._writer.submit(Change(dropped=keeper.leftovers()))
        self._record_run(state="finished" if self._finished else "interrupted")
        given_up = self._writer.close()
        self._plot(self._why())
        if not given_up:
            self._board.upload(self._writer.store)

        self._conclude()
        if keeper is not None:
            for objective in keeper.index.objectives:
                self._misses.compare(objective, keeper.index.best(objective))
            summary.closing(keeper.index, self._writer, self._counts(), self._why())
        elif self.stop_reason is not None:
            log.info("Stopped because %s.", self.stop_reason)
        summary.unfinished(keeper.index if keeper else None, self._writer, given_up)

    def _update_gate(self, keeper: Keeper, trial: Trial) -> None:
        # Stoppers join in the first step. Until then there is no gate, and a function saves.
        if self._has_stepped and self._tune.is_function(trial.trainable_name):
            keeper.update_gate(trial, tuple(rule.mark() for rule in self._stop_rules.values()))

    def _record_stop(self) -> None:
        """Only once the winner is safe: a restore that finds a stop trains no further."""
        if self.run.stop_reason is None and not (self._winner and self._winner.is_saving):
            if self._keeper is None:
                self._tune.snapshot()  # With no policy, only Tune knows the winner's checkpoint.
            self._record_run(stop_reason=self.stop_reason)

    def _record_run(self, **changes: Any) -> None:
        self.run = replace(self.run, counts=self._counts(), **changes)
        self._writer.submit(Change(), self.run)

    def _finish(self) -> None:
        self._finished = True
        if self._keeper is not None:
            self._writer.submit(self._keeper.finish())

    def _conclude(self) -> None:
        for watch in self._watches.values():
            watch.conclude()
        self._misses.conclude()

    def _counts(self) -> dict[str, int]:
        results = self._earlier.get("results", 0) + self._results
        written = self._earlier.get("written", 0) + (self._keeper.written if self._keeper else 0)
        return {"results": results, "written": written, "skipped": max(results - written, 0)}

    def _why(self) -> str:
        if self.stop_reason is not None:
            return self.stop_reason
        if not self._finished:
            return "the run was interrupted"
        if self._tune.was_cut_short():
            return "Tune ended the run (a time budget, fail_fast or another stopper)"
        return "every trial has ended"

    def _plot(self, why: str | None = None) -> None:
        counts, scalars = self._counts(), {}
        if self._keeper is not None:
            index, lags = self._keeper.index, [f.lag_s for f in self._writer.mirrors.values()]
            for goal in index.objectives:
                if (best := index.best(goal)) is not None:
                    tag = "best_score" if goal == index.objectives[0] else f"best/{goal.metric}"
                    scalars[tag] = best.score(goal) or 0.0
            scalars["checkpoints_written"] = counts["written"]
            scalars["checkpoints_skipped"] = counts["skipped"]
            scalars["bytes_kept"] = self._writer.file_cache.total_size
            scalars.update({"mirror_lag_seconds": max(lags)} if lags else {})
        if scalars or why:
            self._board.add(counts["results"], scalars, why)
