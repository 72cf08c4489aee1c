import errno
import logging
import os
import re
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

import fsspec
import pyarrow.fs
import pytest
from ray import tune

from tune_policies import (
    GlobalThreshold,
    KeepBest,
    NoCheckpointError,
    StorageError,
    best,
    ranking,
    stop_reason,
)

from support import s3
from support.faults import injected
from support.loopback import KEY, SECRET
from support.sweeps import Seen, assert_labelled, named_by, sweep, traced
from support.trainables import Replay, replay_gated
from support.waiting import until

pytestmark = pytest.mark.usefixtures("ray_cluster")


def query(endpoint):
    return f"?endpoint_override={endpoint.removeprefix('http://')}&scheme=http&region=us-east-1"


@pytest.mark.slow
def test_a_reader_polling_during_a_run_always_gets_a_whole_checkpoint(tmp_path, bucket):
    places, done, seen, problems = [f"{bucket.uri}/models", tmp_path / "copy"], [], set(), []

    def poll(place, folder):
        while not done:
            try:
                saved = best(place)
                assert_labelled(saved, saved.download(folder))
                assert saved.score == saved.iteration
                seen.add((place, saved.score))
            except NoCheckpointError:
                time.sleep(0.01)
            except Exception as error:
                problems.append(error)

    readers = [
        threading.Thread(target=poll, args=(place, tmp_path / f"model{n}"))
        for n, place in enumerate([*places, tmp_path / "sweep"])
    ]
    for reader in readers:
        reader.start()
    try:
        sweep(
            tmp_path,
            [list(range(1, 60))],
            KeepBest("score", "max", mirror=places),
            config={"step_s": 0.05, "megabytes": 0.2},
            stop=GlobalThreshold("score", 50, mode="max"),
        )
    finally:
        done.append(True)
        for reader in readers:
            reader.join()

    assert problems == []
    for place in places:
        assert len({score for where, score in seen if where == place}) > 1
        assert best(place).score == 50
        assert "score reached 50" in stop_reason(place)
    assert len(bucket.generations()) == 1
    assert_labelled(best(places[1]), tmp_path / "copy/best")


@pytest.mark.quick
def test_an_unusable_destination_fails_before_training(tmp_path, trace, bucket):
    (tmp_path / "file").touch()
    cases = [
        ("s3://no-such-bucket/x", "The bucket does not exist"),
        (tmp_path / "file/below", "Cannot mirror to .*file/below"),
        ("nonsense://x", "Protocol not known"),
        (tmp_path / "sweep", "is the experiment's own folder"),
        *[(f"s3://{KEY}:wrong@{bucket.name}", "The secret key is wrong")] * bool(s3.GIVEN),
    ]
    for mirror, message in cases:
        with pytest.raises((StorageError, ValueError), match=message):
            sweep(
                tmp_path,
                [[1]],
                KeepBest("score", "max", mirror=mirror),
                config={"trace": str(trace)},
            )
    assert traced(trace, "step") == []


@pytest.mark.parametrize(
    ("fault", "seconds"),
    [("hang", 0), *(pytest.param(f, 10, marks=pytest.mark.slow) for f in ("hang", "gone", "503"))],
)
def test_training_runs_to_its_end_while_the_server_is_out(tmp_path, bucket, proxy, fault, seconds):
    during = []

    class Outage(tune.Callback):
        """The server comes back only after the last step, so training cannot have waited for it."""

        def on_trial_result(self, iteration, trials, trial, result, **info):
            if result["score"] == 2:
                until(lambda: any(key.endswith("policies/best.json") for key in bucket.listing()))
                proxy.fault = fault
            if result["done"]:
                during.append(best(bucket.uri).score)
                threading.Timer(seconds, proxy.heal).start()

        def __reduce__(self):
            return tune.Callback, ()

    policy = KeepBest(
        "score", "max", mirror=bucket.uri, storage_options={"endpoint_url": proxy.url}
    )
    sweep(tmp_path, [list(range(1, 21))], policy, Outage())
    assert during == [1]
    assert (best(bucket.uri).score, len(bucket.generations())) == (20, 1)


def test_a_dead_destination_costs_a_bounded_wait_and_one_loud_message(
    tmp_path, bucket, proxy, said, monkeypatch
):
    class Cut(tune.Callback):
        def on_trial_start(self, *args, **info):
            proxy.cut_off(after=0, takes_effect=False)

        def __reduce__(self):
            return tune.Callback, ()

    monkeypatch.setenv("TUNE_POLICIES_WAIT_SECONDS", "1")
    mirror = f"{bucket.uri}/models{query(proxy.url)}"
    with pytest.raises(StorageError, match="did not reach the mirror") as raised:
        sweep(tmp_path, [[1, 2]], KeepBest("score", "max", mirror=mirror), Cut())
    message = str(raised.value)
    assert said(logging.ERROR) == [message]

    proxy.heal()
    command = shlex.split(message.partition("run this: ")[2])
    subprocess.run([sys.executable, "-m", "tune_policies", *command[1:]], check=True)
    assert best(f"{bucket.uri}/models").score == 2


def test_no_secret_is_in_any_log_record_or_file(tmp_path, bucket, monkeypatch, said, capfd):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    policy = KeepBest(
        "score",
        "max",
        mirror=[f"s3://{KEY}:{SECRET}@{bucket.name}/a", f"{bucket.uri}/b"],
        storage_options={"key": KEY, "secret": SECRET},
    )
    results = sweep(tmp_path, [[1, 2]], policy)
    written = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    written += [bucket.read(key) for key in bucket.listing()]
    written += [text.encode() for text in (*said(logging.INFO), *capfd.readouterr())]
    for secret in (SECRET.encode(), SECRET.encode().hex().encode()):
        assert not any(secret in data for data in written)

    # A restored run has only its environment's credentials.
    def restore():
        return tune.Tuner.restore(results.experiment_path, Replay).fit()

    monkeypatch.setenv("TUNE_POLICIES_WAIT_SECONDS", "0")
    restore()
    assert "Unable to locate credentials" in said(logging.ERROR)[0]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert best(restore()).score == best(f"{bucket.uri}/a").score == 2


def test_an_experiment_on_s3_is_pruned_recorded_and_copied_on_the_server(tmp_path, bucket, caplog):
    caplog.set_level(logging.DEBUG, "botocore.endpoint")
    ending = query(os.environ["AWS_ENDPOINT_URL"])
    storage, mirror = (f"{bucket.uri}/{name}{ending}" for name in ("runs", "models"))
    policy = KeepBest("score", "max", k=2, scope="experiment", mirror=mirror)
    results = sweep(storage, [[1, 5, 2], [3, 9, 4], [0]], policy, trainable=replay_gated)

    for source in (results, f"{bucket.uri}/runs/sweep"):
        assert [saved.score for saved in ranking(source)] == [9, 5]
        for saved in ranking(source):
            assert_labelled(saved, saved.download(tmp_path / "model"))
    stored = {key.rpartition("/")[0] for key in bucket.listing("runs") if "/checkpoint_" in key}
    assert {f"{bucket.name}/{folder}" for folder in stored} == named_by(results)
    assert len(stored) == 3  # The top two, and the leader's last.
    assert not any("/best/" in key for key in bucket.listing())
    assert (
        best(best(results).path.replace(f"/{Path(best(results).checkpoint.path).name}", "")).score
        == 9
    )

    assert_labelled(best(mirror), best(mirror).download(tmp_path / "model"))
    sent = re.findall(r"name=(\w+)\) with params: {'url_path': '[^']*/model.json'", caplog.text)
    assert set(sent) == {"CopyObject", "HeadObject", "GetObject"}


@pytest.mark.parametrize("own_handler", [False, True])
def test_an_experiment_with_a_file_system_of_its_own(tmp_path, own_handler):
    class Handler(pyarrow.fs.FSSpecHandler):
        pass

    inner = fsspec.filesystem("dir", path=str(tmp_path), fs=fsspec.filesystem("file"))
    handler = Handler(inner) if own_handler else pyarrow.fs.FSSpecHandler(inner)
    filesystem = pyarrow.fs.PyFileSystem(handler)
    policy = KeepBest("score", "max", scope="experiment", mirror=tmp_path / "mirror")
    results = sweep("runs", [[1, 5, 2], [3]], policy, storage_filesystem=filesystem)
    assert len(list(tmp_path.glob("runs/sweep/*/checkpoint_*"))) == 1
    for source in (results, tmp_path / "runs/sweep", tmp_path / "mirror"):
        assert best(source).score == 5
        assert_labelled(best(source), best(source).download(tmp_path / "model"))


@pytest.mark.quick
def test_training_goes_on_when_the_records_cannot_be_written(tmp_path, said):
    seen, full = Seen(), tmp_path / "full"

    def fault(event, paths):
        if (
            event == "open"
            and f"{tmp_path}/sweep" in paths
            and "/policies/" in paths
            and full.exists()
        ):
            raise OSError(errno.ENOSPC, "No space left on device")

    class Fill(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            if result["score"] == 2:
                until((tmp_path / "sweep/best/model.json").exists)
                until(lambda: 'sha256": "' in (tmp_path / "sweep/policies/best.json").read_text())
                full.touch()

    with injected(fault):
        results = sweep(tmp_path, [[1, 2, 3]], KeepBest("score", "max"), seen, Fill())
    assert (results.num_errors, len(seen.results)) == (0, 3)
    assert best(results).score == 1
    assert_labelled(best(results))
    assert "No space left" in said()[0]
    assert "A restore tries again" in said(logging.ERROR)[0]

    assert best(tune.Tuner.restore(results.experiment_path, Replay).fit()).score == 3


def test_a_restore_goes_on_without_its_mirror_and_catches_it_up(tmp_path, bucket, proxy):
    class Heal(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            if result["training_iteration"] == 3:
                (tmp_path / "trained").touch()

    policy = KeepBest("score", "max", mirror=f"{bucket.uri}{query(proxy.url)}")
    results = sweep(
        tmp_path, [[1, {"score": 2, "fail_once": str(tmp_path / "failed")}, 9]], policy, Heal()
    )
    proxy.cut_off(after=0, takes_effect=False)
    healer = threading.Thread(target=lambda: until((tmp_path / "trained").exists) and proxy.heal())
    healer.start()
    tune.Tuner.restore(results.experiment_path, Replay, resume_errored=True).fit()
    healer.join()
    assert best(bucket.uri).score == 9


def test_an_on_best_that_cannot_be_pickled_is_called_and_a_restore_says_that_it_is_gone(
    tmp_path, said
):
    calls, lock = [], threading.Lock()

    def notify(saved, final):
        with lock:
            calls.append((saved.score, final))

    results = sweep(tmp_path, [[1, 9]], KeepBest("score", "max", on_best=notify))
    assert calls[-2:] == [(9, False), (9, True)]
    tune.Tuner.restore(results.experiment_path, Replay).fit()
    assert "notify could not be pickled" in said()[0]
