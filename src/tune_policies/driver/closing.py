"""Ending a run, whatever the cause: its last records, its mirrors and its closing log."""

from ray.tune.experiment import Trial

from tune_policies.core.messages import WORKERS
from tune_policies.core.outside import Driver
from tune_policies.driver.parts import Parts
from tune_policies.driver.reporter import Picked
from tune_policies.driver.summary import ALL_ENDED
from tune_policies.ray_compat import checkpoint_lists, train
from tune_policies.ray_compat.controller import folder_of, last_result
from tune_policies.worker import staging


def close(run: Parts, *, has_actors: bool, has_ray: bool = True) -> list[str]:
    """Returns a message for each mirror that lacks the best.

    Tune ends its actors before it ends a run. They are still there if the process is exiting.
    """
    core, tune, unreported = run.core, run.tune, []
    try:
        if has_ray:
            core.write_holds()
            run.trials.take_dropped_saves(0)
            run.trials.holds.close()
        else:
            core.connect(Driver())  # No command can reach a trial any more.
        if not has_actors:
            free_workers(run, "")
            run.mailbox.clear()
            unreported = run.stopping.unreported()
        if run.stopping.has_own_fired:
            core.record(stopped_trials=tuple(run.stopping.stopped_trials))
        core.close(unreported, failed=tune.fails_fast, all_failed=tune.all_failed)
        problems = _close_storage_and_log(run)
        if not has_actors:
            staging.remove_abandoned(run.mailbox.channel)  # A killed trial may have left copies.
    finally:
        run.suspension.close()
    return problems


def free_workers(run: Parts, prefix: str) -> None:
    """Free the Train workers of killed trials, which could not end their Train runs themselves."""
    for group in run.mailbox.take_all(WORKERS + prefix):
        train.free(group)


def _close_storage_and_log(run: Parts) -> list[str]:
    given_up = run.writer.close(run.core.outage_s)
    lacking = run.undelivered.messages(run.reporter.why_unscored)
    run.status.close(lacking)
    failed = [trial.trial_id for trial in run.tune.trials if trial.status == Trial.ERROR]
    picked = None
    if run.core.finished and (pick := run.trials.tunes_pick()) is not None:
        picked = Picked(folder_of(pick), last_result(pick), checkpoint_lists.latest(pick))
    unreached = run.status.unreached() if run.core.finished else []
    run.reporter.close(_why(run), given_up, lacking, failed, picked, unreached)
    return list(lacking.values())


def _why(run: Parts) -> str:
    """Why the run ended, in the words of the closing log."""
    if run.core.run.stop_reason is not None:
        return run.core.run.stop_reason
    if not run.core.finished:
        return "it was interrupted"
    if run.tune.fails_fast:
        return "a trial failed, and fail_fast is set"
    if run.core.run.all_failed:
        return "every trial failed"
    return "a stopper ended it" if run.tune.was_cut_short() else ALL_ENDED
