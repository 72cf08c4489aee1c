"""Several runs in one mirror: which is promoted, and the way back."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tune_policies import NoCheckpointError, StorageError, TopK, best, ranking
from tune_policies.core.rules.scores import Objective
from tune_policies.experiment import codec
from tune_policies.experiment.writer import promotion
from tune_policies.storage.locations import open_store

from support.bare_run import BareRun, assert_whole
from support.waiting import until


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def mirror(request, tmp_path):
    return (
        request.getfixturevalue("bucket").uri if request.param == "s3" else str(tmp_path / "mirror")
    )


@pytest.fixture
def nightly(tmp_path, mirror):
    def run(name, *scores, succeeded=True, **settings):
        one = BareRun(
            tmp_path / name, mirror, keep=(TopK(settings.get("k", 1), "experiment"),), **settings
        )
        for score in scores:
            one.save("a", score)
        assert one.close(succeeded) == []
        shutil.rmtree(one.root)  # All that follows works from the mirror alone.
        return one.id

    return run


def assert_serves(mirror, score, scratch):
    assert best(mirror).score == score
    assert_whole(best(mirror), scratch / "served")
    assert "://" in mirror or float(Path(mirror, "best/score").read_text()) == score


def test_better_history_and_rollback(nightly, mirror, cli, tmp_path):
    runs = [
        nightly(name, *scores, promote="better", k=2)
        for name, scores in (("mon", [4, 5]), ("tue", [1, 3]), ("wed", [2, 7]))
    ]
    assert_serves(mirror, 7, tmp_path)
    assert [saved.score for saved in ranking(mirror)] == [7, 2]
    listed = [
        (r["experiment"], r["score"], r["promoted"]) for r in cli("history", mirror, "--json")
    ]
    assert listed == [("wed", 7, True), ("tue", 3, False), ("mon", 5, False)]
    assert cli("history", mirror).splitlines()[1].startswith(f"*  {runs[2]}")
    assert runs == sorted(runs)

    assert (
        cli("fetch", mirror, tmp_path / "old", "--run", runs[1], "--rank", 2, "--json")["score"]
        == 1
    )
    assert "no checkpoint of rank 3" in cli(
        "fetch", mirror, tmp_path / "old", "--rank", 3, status=1
    )
    assert "no run 'nope'" in cli("promote", mirror, "nope", status=1)
    cli("promote", mirror, runs[0])
    assert_serves(mirror, 5, tmp_path)
    assert "all sound" in cli("verify", mirror)
    with pytest.raises(ValueError, match="cannot compare"):
        nightly("thu", 1, promote="better", objective=Objective("score", "min"))


def test_final_waits_for_a_normal_end(nightly, mirror, tmp_path, cli):
    nightly("mon", 9, promote="final", succeeded=False)
    with pytest.raises(NoCheckpointError, match="No run there has been promoted"):
        best(mirror)
    nightly("tue", 2, promote="final")
    assert_serves(mirror, 2, tmp_path)
    assert len(cli("history", mirror, "--json")) == 2


def test_keep_runs_spares_the_promoted_run(nightly, mirror, cli):
    for name, score in zip("abcd", (9, 1, 2, 3), strict=True):
        nightly(name, score, promote="better", keep_runs=2)
    assert [row["score"] for row in cli("history", mirror, "--json")] == [3, 9]


def test_a_damaged_run_is_not_promoted(tmp_path, cli):
    for name, score in (("mon", 1), ("tue", 2)):
        run = BareRun(tmp_path / name, tmp_path / "mirror")
        run.save("a", score)
        run.close()
    first = cli("history", tmp_path / "mirror", "--json")[1]
    Path(first["path"], "a/b").write_text("x")
    assert "does not match its checksum" in cli(
        "promote", tmp_path / "mirror", first["run"], status=1
    )
    assert_serves(str(tmp_path / "mirror"), 2, tmp_path)


def test_the_first_releases_mirror_is_promoted_over_and_rolled_back_to(tmp_path, cli):
    mirror = shutil.copytree(
        Path(__file__).parents[1] / "data/format-1/mirror", tmp_path / "mirror"
    )
    [old] = cli("history", mirror, "--json")
    run = BareRun(tmp_path / "run", mirror, promote="better")
    run.save("a", 10)
    run.close()
    assert [path.name for path in mirror.iterdir() if "user" in path.name] == []
    assert_serves(str(mirror), 10, tmp_path)
    cli("promote", mirror, old["run"])
    assert (best(mirror).score, best(mirror, metric="loss").score) == (9, 1)
    assert json.loads((mirror / "best/model.json").read_text())["iteration"] == 2


WRITER = """
import sys
from support.bare_run import BareRun
from tune_policies.experiment.writer import background
background._REST_FACTOR = 0
for again in range(10**6 if sys.argv[3] == "0" else 1):  # The victim goes on until it is killed.
    run = BareRun(f"{sys.argv[1]}{again}", sys.argv[2], promote="better")
    for score in range(int(sys.argv[3]), int(sys.argv[4]), 3):
        run.save("a", score)
        run.settle()
    run.close()
"""


def test_a_reader_through_two_sweeps_at_once_and_a_kill(mirror, tmp_path):
    def start(name, first, last):
        return subprocess.Popen(
            [sys.executable, "-c", WRITER, tmp_path / name, mirror, str(first), str(last)]
        )

    writers, victim, seen = [start("a", 1, 12), start("b", 2, 12)], start("c", 0, 10), []
    while any(writer.poll() is None for writer in writers):
        try:
            assert_whole(saved := best(mirror), tmp_path / "read")
        except NoCheckpointError:
            assert not seen
            continue
        seen.append(saved.score)
        if saved.score > 3:
            victim.kill()
    assert victim.wait(60) == (-9 if os.name == "posix" else 1)
    assert [writer.returncode for writer in writers] == [0, 0]
    assert seen and seen == sorted(seen)
    assert_serves(mirror, 11, tmp_path)


def test_the_mirror_command_promotes_as_asked_and_survives_a_change_of_mode(tmp_path, mirror, cli):
    run = BareRun(tmp_path / "run", keep=(TopK(3),))
    for score in (1, 5, 3):
        run.save("a", score)
    run.close()
    for mode, score in (("min", 1), ("max", 5), ("min", 1), ("max", 5)):
        cli("mirror", run.root, mirror, "--metric", "score", "--mode", mode, "--promote=live")
        assert_serves(mirror, score, tmp_path)
    worse = BareRun(tmp_path / "worse")
    worse.save("a", 2)
    worse.close()
    assert "not promoted" in cli("mirror", worse.root, mirror, "--promote", "better")
    assert_serves(mirror, 5, tmp_path)
    assert "all sound" in cli("verify", mirror)


def test_on_best_skips_to_the_newest_keeps_its_files_and_may_raise(tmp_path, said):
    calls, go = [], threading.Event()

    def slow(saved, final):
        calls.append((saved.score, final))
        go.wait(60)
        assert os.path.exists(saved.path)

    run = BareRun(tmp_path, on_best=[slow, lambda saved, final: 1 / 0])
    first = run.save("a", 1)
    until(lambda: calls)
    second = run.save("a", 2)
    run.save("a", 3)
    until(lambda: best(tmp_path).score == 3 and not second.exists())
    assert first.exists()
    go.set()
    assert run.close() == []
    assert calls == [(1, False), (3, False), (3, True)]
    assert not first.exists()
    assert all("ZeroDivisionError" in line for line in said()) and len(said()) == 2


def test_the_mirror_command_never_shrinks_a_mirror(tmp_path, cli):
    run = BareRun(
        tmp_path / "run", mirror := tmp_path / "mirror", keep=(TopK(3, "experiment"),), k=3
    )
    for score in (1, 5, 3):
        run.save("a", score)
    run.end("a")
    run.close()
    cli("mirror", run.root, other := tmp_path / "other", "--k", 2)
    assert [saved.score for saved in ranking(other)] == [5, 3]
    for _ in range(2):
        cli("mirror", run.root, mirror)
        assert [saved.score for saved in ranking(mirror)] == [5, 3, 1]
        cli("prune", run.root, "--keep=1", "--delete")
    assert "all sound" in cli("verify", mirror)


def test_the_command_for_a_failed_upload_has_the_mirrors_settings(tmp_path, cli):
    run = BareRun(tmp_path / "run", tmp_path / "mirror", promote="final", k=2)
    [mirror] = run.writer.deliveries.mirrors
    for score in (1, 2):
        run.save("a", score)
    run.close(succeeded=False)
    assert "not promoted" in cli(
        "mirror", run.root, tmp_path / "later", *mirror.destination.flags()
    )
    assert len(list(tmp_path.glob("later/policies/runs/*/*/score"))) == 2


@pytest.mark.parametrize("takes", ["a bare tag", "no tag"])
def test_a_server_that_refuses_a_right_condition(tmp_path, bucket, proxy, said, takes):
    def refuses(method, headers):
        tag = headers["If-Match"]
        return tag and (takes == "no tag" or tag.startswith('"')) and "PreconditionFailed"

    proxy.refuses = refuses
    run = BareRun(tmp_path, bucket.uri, options={"endpoint_url": proxy.url}, promote="better")
    for score in (1, 2):
        run.save("a", score)
        run.settle()
    assert (run.close(), best(bucket.uri).score) == ([], 2)
    assert ["one at a time" in line for line in said()] == [True] * (takes == "no tag")


def test_a_condition_that_always_fails_is_not_tried_for_ever(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_POLICIES_WAIT_SECONDS", "0")
    monkeypatch.setattr("tune_policies.storage.store._ATTEMPTS", 3)
    run = BareRun(tmp_path / "run", tmp_path / "mirror", promote="better")
    monkeypatch.setattr(type(run.store), "write_if", lambda *arguments: False)
    run.save("a", 1)
    [task] = run.close()
    assert isinstance(task.error, StorageError) and "3 times in a row" in str(task.error)


def test_on_best_may_raise_what_is_no_exception(tmp_path, said):
    def cancelled(saved, final):
        raise asyncio.CancelledError

    run = BareRun(tmp_path, on_best=[cancelled])
    run.save("a", 1)
    assert run.close() == []
    assert "CancelledError" in said()[0]


@pytest.mark.minimums
def test_by_default_a_worse_run_is_not_served(nightly, mirror, cli, tmp_path):
    nightly("good", 1, 9)
    nightly("bad", 2, 3)
    unmirrored = BareRun(tmp_path / "unmirrored")
    unmirrored.save("a", 4)
    unmirrored.close()
    assert "does not beat 9" in cli("mirror", unmirrored.root, mirror)
    assert_serves(mirror, 9, tmp_path)


def test_keep_runs_spares_a_run_that_has_ended_and_is_about_to_promote(
    nightly, mirror, tmp_path, monkeypatch
):
    worse, real = nightly("worse", 5), promotion.move

    def move_after_the_other_run_has_tidied(store, *arguments):
        promotion.remove_old_runs(store, worse, 1)
        return real(store, *arguments)

    monkeypatch.setattr(promotion, "move", move_after_the_other_run_has_tidied)
    better = nightly("better", 9, promote="final_if_better")
    assert_serves(mirror, 9, tmp_path)
    assert not codec.read_best(open_store(mirror), f"policies/runs/{better}/best.json").running


def test_a_model_whose_files_are_gone_is_not_promoted(nightly, mirror, tmp_path):
    nightly("served", 5)
    store = open_store(mirror)
    lost = codec.read_best(store, f"policies/runs/{nightly('lost', 9, promote='never')}/best.json")
    store.remove(f"{lost.entry.path}/score")
    with pytest.raises(StorageError, match=r"Nothing was promoted.*score is missing"):
        promotion.move(store, "policies/best.json", lost, lambda current: None)
    assert_serves(mirror, 5, tmp_path)
