"""`Deadline` and `OnRequest`: the run returns, and a restore repeats no reported step."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from ray import tune

from tune_policies import Deadline, GlobalThreshold, KeepBest, OnRequest, best, stop_reason
from tune_policies.cli.main import main
from tune_policies.driver import suspension
from tune_policies.experiment import codec
from tune_policies.storage.locations import open_store

from support.sweeps import assert_sound, sweep, traced
from support.trainables import Replay, Snapshotting, replay_gated
from support.waiting import skip_ahead, until

pytestmark = pytest.mark.usefixtures("ray_cluster")

CURVES = [[number, 9 + number, 3, 2, 1, 0] for number in range(8)]


class After(tune.Callback):
    """Acts once, at a given result. A restore unpickles one that has nothing to do."""

    def __init__(self, results=0, action=None):
        self.left, self.action = results, action

    def __reduce__(self):
        return tune.Callback, ()

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.left -= 1
        if self.left == 0:
            self.action()


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    ("how", "trainable", "hold"),
    [
        ("signal", Replay, 0),
        ("signal", replay_gated, 600),
        ("signal", Replay, None),
        ("command", Snapshotting, 600),
        ("deadline", replay_gated, 0),
        pytest.param("command on s3", Replay, 0, marks=pytest.mark.slow),
    ],
)
def test_eight_trials_on_two_slots_are_suspended_and_finished(
    tmp_path, trace, request, monkeypatch, how, trainable, hold
):
    storage, query = str(tmp_path), ""
    if "s3" in how:
        storage = request.getfixturevalue("bucket").uri
        query = f"?endpoint_override={os.environ['AWS_ENDPOINT_URL'].removeprefix('http://')}&scheme=http"
    path, handler = f"{storage}/sweep{query}", signal.getsignal(signal.SIGTERM)

    def ask():
        assert main(["stop", path]) == 0
        until(lambda: codec.read_stop_request(open_store(path)) is None)  # The run has taken it.

    actions = {"signal": terminate, "deadline": lambda: skip_ahead(monkeypatch, suspension, 3600)}
    stop = Deadline(timedelta(hours=1), grace=30) if how == "deadline" else OnRequest()
    policy = (
        []
        if hold is None
        else [KeepBest("score", "max", hold_seconds=hold, mirror=tmp_path / "mirror")]
    )
    results = sweep(
        storage + query,
        CURVES,
        *policy,
        After(15, actions.get(how, ask)),
        trainable=trainable,
        config={"trace": str(trace)},
        tuning={"max_concurrent_trials": None, "reuse_actors": (how, hold) != ("signal", 0)},
        stop=stop | GlobalThreshold("score", 99, mode="max"),
    )
    assert {"signal": "SIGTERM", "deadline": "deadline (3600 s)"}.get(
        how, "tune-policies stop"
    ) in stop_reason(results)
    assert len(traced(trace, "step")) < 30
    assert signal.getsignal(signal.SIGTERM) == handler
    assert not policy or best(tmp_path / "mirror").score == best(results).score

    results = tune.Tuner.restore(path, trainable).fit()
    assert stop_reason(results) is None
    assert list(Counter(traced(trace, "step")).values()) == [6] * 8
    assert [result.metrics["training_iteration"] for result in results] == [6] * 8
    if policy and not query:
        assert best(results).score == best(tmp_path / "mirror").score == 16
        assert_sound(results)


@pytest.mark.any_ray
def test_a_step_longer_than_the_grace_does_not_hold_up_the_exit(tmp_path, said):
    release = tmp_path / "release"
    curve = [9, {"score": 1, "await": str(release)}]  # It waits for longer than Tune would.
    policy = KeepBest("score", "max", hold_seconds=600)
    results = sweep(
        tmp_path,
        [curve],
        policy,
        After(1, terminate),
        trainable=Snapshotting,
        stop=OnRequest(grace=0.2),
    )
    assert "did not save within 0.2 s" in said()[0]
    assert best(results).score == 9
    release.touch()
    assert (
        tune.Tuner.restore(results.experiment_path, Snapshotting)
        .fit()[0]
        .metrics["iterations_since_restore"]
        == 1
    )


def test_a_stale_request_stops_nothing_and_a_run_that_takes_none_says_so(
    tmp_path, cli, monkeypatch
):
    path, looks, real = tmp_path / "sweep", [], codec.read_stop_request
    monkeypatch.setattr("tune_policies.driver.stop_requests._POLL_S", 0.01)
    monkeypatch.setattr(
        codec, "read_stop_request", lambda store: looks.append(real(store)) or looks[-1]
    )
    sweep(tmp_path, [[1]], stop=OnRequest(signals=()))
    assert "already ended" in cli("stop", path, status=1)
    codec.write_stop_request(open_store(path), "for the first start")
    has_looked_twice = After(1, lambda: until(lambda: looks.count("for the first start") >= 2))
    results = sweep(tmp_path, [[1, 2, 3]], has_looked_twice, stop=OnRequest())
    assert (stop_reason(results), results[0].metrics["training_iteration"]) == (None, 3)
    answers = []
    sweep(
        tmp_path,
        [[1]],
        KeepBest("score", "max"),
        After(1, lambda: answers.append(cli("stop", path, status=1))),
    )
    assert "stop=OnRequest()" in answers[0]


@pytest.mark.quick
def test_a_win_during_the_grace_ends_the_run_for_good(tmp_path):
    stop = OnRequest() | GlobalThreshold("score", 9, mode="max")
    results = sweep(tmp_path, [[1, 9, 1], [1]], After(1, terminate), stop=stop)
    assert "reached 9" in stop_reason(results)


def test_off_the_main_thread_the_signals_are_warned_of_once(tmp_path, said):
    with ThreadPoolExecutor() as pool:
        pool.submit(sweep, tmp_path, [[1, 2, 3]], stop=OnRequest()).result()
    [warning] = said()
    assert "cannot catch SIGTERM" in warning
