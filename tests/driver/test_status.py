"""Seeing a run: its status, its plot and its log."""

import logging
import subprocess
import sys
from dataclasses import replace

import pytest
from ray import tune

import tune_policies
from tune_policies import (
    Deadline,
    GlobalThreshold,
    KeepBest,
    NoCheckpointError,
    groups,
    runtime,
    status,
)
from tune_policies.core.records import layout
from tune_policies.core.records.types import Heartbeat, Run
from tune_policies.experiment import codec
from tune_policies.storage.locations import open_store

from support.sweeps import sweep
from support.waiting import until


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path):
    return request.getfixturevalue("bucket").uri if request.param == "s3" else str(tmp_path)


def test_the_six_states(place, cli, monkeypatch):
    store, run, now = open_store(place), Run(id="a"), runtime.unix_time()
    cases = {
        "suspended": {"state": "interrupted", "stop_reason": "a deadline", "resumable": True},
        "interrupted": {"state": "interrupted"},
        "stopped": {"state": "finished", "stop_reason": "a threshold"},
        "finished": {"state": "finished"},
        "running": {},
    }
    for state, changes in cases.items():
        codec.write_run(store, layout.RUN, replace(run, **changes))
        assert (status(place).state, cli("status", place, "--json")["state"]) == (state, state)
    monkeypatch.setattr(runtime, "unix_time", lambda: now + 119)
    assert "silent (no heartbeat" in cli("status", place)
    codec.write_heartbeat(
        store, Heartbeat(run="a", time=now + 60, counts={}, trials={"running": 2})
    )
    assert (status(place).state, status(place).trials) == ("running", {"running": 2})
    script = f"import sys, tune_policies as t; t.status({place!r}); assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.quick
def test_a_run_whose_loop_is_blocked_is_alive_and_says_what_it_holds(
    ray_cluster, tmp_path, cli, said, monkeypatch
):
    monkeypatch.setattr("tune_policies.experiment.writer.heartbeat._FIRST_S", 0.01)
    monkeypatch.setattr("tune_policies.experiment.writer.heartbeat.HEARTBEAT_S", 0.05)
    monkeypatch.setattr("tune_policies.driver.progress._LOOK_EVERY_S", 0)
    path, seen = tmp_path / "sweep", {}

    class Look(tune.Callback):
        def __reduce__(self):
            return tune.Callback, ()

        def on_trial_result(self, iteration, trials, trial, result, **info):
            if result["training_iteration"] == 4:
                until(lambda: (held := status(path).held) and held.score == 7)
                first = seen["status"] = status(path)
                until(lambda: status(path).last_seen > first.last_seen)
                seen["log"] = said(logging.INFO)
                seen["said"] = cli("best", path, status=1), cli("ls", path), cli("status", path)

    stop = GlobalThreshold("score", 9, mode="max") | Deadline(600)
    sweep(tmp_path, [[1, 7, 2, 2, 9]], KeepBest("score", "max", hold_seconds=60), Look(), stop=stop)
    going, over = seen["status"], status(path)
    assert (going.state, going.best, going.thresholds) == ("running", None, {"score": 2})
    assert going.trials == {"running": 1} and going.deadline > going.last_result
    assert all("score 7 (trial" in text and "held" in text for text in seen["said"])
    assert sum(line.startswith("New best score") for line in seen["log"]) == 1
    assert (over.state, over.held, over.best.score) == ("stopped", None, 9)
    assert (over.trials, over.written, over.skipped) == ({"terminated": 1}, 1, 4)
    with pytest.raises(NoCheckpointError, match="Name the experiment's folder"):
        status(over.best.path.rpartition("/")[0])


def marks(figure):
    return {one.get_label(): one.get_offsets().tolist() for one in figure.axes[0].collections}


@pytest.mark.minimums
def test_the_plot_has_what_happened(ray_cluster, tmp_path, cli, said):
    policy, stop = (
        KeepBest("score", "max", scope="experiment"),
        GlobalThreshold("score", 9, mode="max"),
    )
    results = sweep(tmp_path, [[1, 3, 2], [2, 9, 1]], policy, stop=stop)
    assert marks(tune_policies.plot(results)) == {
        "saved": [[1, 1], [2, 3], [2, 9]],
        **{name: [[2, 9]] for name in ("kept", "best", "stop")},
    }
    cli("status", results.experiment_path, "--plot", tmp_path / "run.png")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    curve = [{"score": score, "ms": ms} for score, ms in [(1, 5), (9, 50), (2, 60)]]
    front = sweep(tmp_path, [curve], KeepBest(["score", "ms"], ["max", "min"]), name="front")
    assert marks(tune_policies.plot(front))["kept"][:2] == [[50, 9], [5, 1]]


def test_groups_in_a_table_and_in_a_folder(ray_cluster, tmp_path):
    policy, folds = KeepBest("score", "max", over="curve", repeats=2), [[1, 4], [2, 0]]
    results = sweep(tmp_path, folds, policy)
    first = tune_policies.table(results).iloc[0]
    assert list(first[["group", "mean", "trial_state", "metrics/score"]]) == [1, 3, "ended", 4]
    (group,) = groups(results)
    assert repr(group) == "Group(mean=3, std=1.41, 2 members, full=True)"
    assert [(one.mean, one.experiment) for one in group.members] == [(3, "sweep")] * 2
    assert [(f / "model.json").exists() for f in group.download(tmp_path / "all")] == [True] * 2


def test_the_closing_log_names_ties_and_failed_trials(ray_cluster, tmp_path, said):
    class Flat(tune.Trainable):
        def step(self):
            return {"score": 1 / self.config["curve"][0], "done": self.iteration == 2}

        def save_checkpoint(self, folder):
            return {"weights": 1}

    policy, tuning = KeepBest("score", "max"), {"reuse_actors": False}
    results = sweep(tmp_path, [[1], [0]], policy, trainable=Flat, tuning=tuning)
    log = "\n".join(said(logging.INFO))
    assert "2 other results had the same score as the best" in log
    assert f"1 trial failed: {results[1].metrics['trial_id']}." in log
    assert status(results).trials == {"terminated": 1, "error": 1}
