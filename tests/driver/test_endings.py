"""A trial ends only once its wanted checkpoints are stored."""

import logging
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from ray import tune

from tune_policies import KeepBest, StorageError, best, stop_reason

from support.kills import driver, restore
from support.sweeps import Seen, When, held_folders, iteration_in, iterations_on_disk, sweep, traced
from support.trainables import Replay, read_model, replay_gated, replay_stock
from support.waiting import until

pytestmark = pytest.mark.usefixtures("ray_cluster")
BY_SCORE = {"metric": "score", "mode": "max"}


class Exports(tune.Callback):
    """What a script's own callback sees."""

    def __init__(self):
        self.events = []

    def on_trial_start(self, iteration, trials, trial, **info):
        self.events.append("start")

    def on_checkpoint(self, iteration, trials, trial, checkpoint, **info):
        self.events.append((trial.last_result["training_iteration"], iteration_in(checkpoint)))

    def on_trial_complete(self, iteration, trials, trial, **info):
        self.events.append(f"complete with {iteration_in(trial.checkpoint)}")


@pytest.mark.parametrize("trainable", [replay_stock, Replay])
@pytest.mark.any_ray
@pytest.mark.quick
def test_callbacks_and_the_next_trial_wait_for_the_writes(tmp_path, link, trainable):
    turns = []

    def has_waited(trials):
        """The first trial has had its last result, and Tune's loop has gone on since."""
        turns.extend(trial.status for trial in trials if trial.last_result.get("done"))
        return len(turns) > 3

    callbacks = KeepBest("score", "max"), (exports := Exports()), When(has_waited, link.unblock)
    options = {"trainable": trainable, "keep": {"checkpoint_at_end": trainable is Replay}}
    sweep(tmp_path, [[9, 1], [5]], *callbacks, **options, **link.block().options)
    assert turns == ["RUNNING"] * 4
    first, second = (
        ["start", (1, 1), (2, 2), "complete with 2"],
        ["start", (1, 1), "complete with 1"],
    )
    assert exports.events == first + second


@pytest.mark.parametrize("trainable", [replay_stock, Replay])
@pytest.mark.any_ray
def test_a_checkpoint_that_storage_refuses_fails_its_trial_and_stays_on_the_node(
    tmp_path, link, monkeypatch, said, trainable
):
    monkeypatch.setenv("TUNE_POLICIES_WAIT_SECONDS", "0")
    retry = tune.FailureConfig(max_failures=1)
    options = {"trainable": trainable, "failure_config": retry, **link.fail(999).options}
    results = sweep(tmp_path, [[9]], KeepBest("score", "max"), seen := Seen(), **options)
    kept = held_folders()
    try:
        [error] = results.errors
        assert isinstance(error, StorageError)
        assert "iteration 1 could not be stored: the link is down" in str(error)
        assert (
            read_model(re.search(r"Its files stay in (\S+) on ", str(error))[1])["iteration"] == 1
        )
        assert (len(seen.results), seen.completed, len(kept)) == (2, [], 2)
        assert "2 checkpoints that the policy wanted could not be" in said(logging.ERROR)[-1]
        assert iterations_on_disk(results[0].path) == []
    finally:
        for folder in kept:
            shutil.rmtree(folder)


@pytest.mark.parametrize("trainable", [replay_stock, replay_gated, Replay])
@pytest.mark.any_ray
def test_what_a_killed_process_held_is_stored_and_its_retry_resumes_from_there(
    tmp_path, link, trace, said, trainable
):
    died = tmp_path / "died"
    results = sweep(
        tmp_path,
        [[1, 5, 9, {"score": 2, "die_once": str(died)}]],
        KeepBest("score", "max"),
        When(lambda trials: died.exists(), link.unblock),
        trainable=trainable,
        config={"trace": str(trace)},
        failure_config=tune.FailureConfig(max_failures=1),
        **link.block().options,
    )
    assert (results.num_errors, len(traced(trace, "step")), said()) == (0, 5, [])
    assert (read_model(best(results.experiment_path).path)["iteration"], held_folders()) == (
        3,
        set(),
    )


@pytest.mark.quick
def test_a_death_while_a_trial_waits_to_end_costs_neither_it_nor_the_next(tmp_path, link):
    def kill():
        os.kill(seen.results[0]["pid"], signal.SIGKILL)
        until(lambda: not Path(f"/proc/{seen.results[0]['pid']}").exists())
        link.unblock()

    seen, ending = Seen(), When(lambda trials: trials[0].last_result.get("done"), kill)
    options = {"trainable": replay_stock, **link.block().options}
    results = sweep(tmp_path, [[9], [5]], KeepBest("score", "max"), seen, ending, **options)
    assert [(one.error, iteration_in(one.checkpoint)) for one in results] == [(None, 1)] * 2


@pytest.mark.parametrize("limit", [{}, {"max_bytes": 1}])
def test_report_saves_for_as_long_as_no_result_has_the_metric(tmp_path, limit):
    results = sweep(
        tmp_path, [[3, 2, 1]] * 2, KeepBest("scroe", "max", **limit), trainable=replay_gated
    )
    assert [iterations_on_disk(one.path) for one in results] == [[3] if limit else [1, 2, 3]] * 2


@pytest.mark.quick
def test_report_skips_again_once_the_metric_has_come(tmp_path, trace):
    curve = [{"loss": 1}, 9, {"loss": 1}, 9.5]
    options = {"trainable": replay_gated, "config": {"trace": str(trace)}}
    results = sweep(tmp_path, [curve], KeepBest("score", "max"), **options)
    assert (len(traced(trace, "save")), iterations_on_disk(results[0].path)) == (3, [4])


@pytest.mark.any_ray
def test_a_ctrl_c_as_a_leader_returns_leaves_a_run_that_restores(tmp_path, trace):
    def saves_as_it_ends(trials):
        return trials[0].is_saving and trials[0].last_result.get("done")

    ctrl_c = When(saves_as_it_ends, lambda: signal.raise_signal(signal.SIGINT))
    options = {"trainable": replay_gated, "config": {"trace": str(trace)}, "tuning": BY_SCORE}
    sweep(tmp_path, [[9, 5]], KeepBest(), ctrl_c, **options)
    assert ctrl_c.has_run
    [result] = tune.Tuner.restore(str(tmp_path / "sweep"), replay_gated).fit()
    assert (result.metrics["score"], iteration_in(result.checkpoint)) == (5, 2)
    assert len(traced(trace, "step")) == 2


@pytest.mark.slow
def test_a_stop_that_a_kill_undoes_leaves_no_trial_cut_short(tmp_path):
    def has_ended(manifest):
        return '"ended": true' in manifest.read_text()

    winning = {"peak": [0, 3], "peak_score": 7, "threshold": 7, "peak_is_never_saved": True}
    settings = {"trials": 3, "slots": 2, "policy": {"scope": "trial"}, **winning}
    with driver(tmp_path, 0.01, hold=[[0, 2], [1, 2]], **settings):
        until(lambda: (tmp_path / "held-0").exists() and (tmp_path / "held-1").exists())
        (tmp_path / "release-0").touch()
        until((tmp_path / "saving the peak").exists)
        (tmp_path / "release").touch()
        until(lambda: any(map(has_ended, tmp_path.glob("sweep/*_00001_*/policies/kept-*.json"))))
    results = restore(tmp_path, peak=None, peak_is_never_saved=False)
    assert [result.metrics["training_iteration"] for result in results] == [20] * 3
    assert stop_reason(results) is None
