"""Promoting only what was checked, and serving it through a link."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tune_policies import (
    Mirror,
    NoCheckpointError,
    StorageError,
    TopK,
    best,
    history,
    promote,
    ranking,
)
from tune_policies.core.records.types import Run, Top
from tune_policies.experiment.reader.lookup import Reader
from tune_policies.experiment.writer.by_hand import promote_checkpoint
from tune_policies.experiment.writer.destination import Destination
from tune_policies.experiment.writer.file_cache import FileCache
from tune_policies.experiment.writer.mirror import MirrorWriter
from tune_policies.experiment.writer.promotion import Hand
from tune_policies.storage.locations import open_store
from tune_policies.storage.store import no_progress

from support.bare_run import BareRun, assert_whole, tree
from support.waiting import until


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def mirror(request, tmp_path):
    is_s3 = request.param == "s3"
    return request.getfixturevalue("bucket").uri if is_s3 else str(tmp_path / "mirror")


@pytest.fixture
def night(tmp_path):
    def run(name, scores, *mirrors, succeeded=True, **settings):
        one = BareRun(tmp_path / name, *mirrors, keep=(TopK(9, "experiment"),), **settings)
        for score in scores:
            one.save("a", score, {"twin": str(score).encode()})
        one.settle()
        if succeeded is not None:
            assert one.close(succeeded) == []
        return one

    return run


def refusal(run):
    (mirror,) = run.writer.deliveries.mirrors
    return mirror.refusal


@pytest.mark.parametrize(
    ("when", "score", "succeeded", "why"),
    [
        ("never", 9, True, "promote is 'never'"),
        ("final_if_better", 9, False, "has not ended normally"),
        ("final_if_better", 4, True, "its score, 4, does not beat 5 of run"),
        ("final_if_better", 9, True, None),
    ],
)
def test_a_reader_sees_no_change_during_the_sweep(night, mirror, when, score, succeeded, why):
    night("mon", [5], mirror)
    run = night("tue", [1, score], mirror, succeeded=None, promote=when)
    assert (best(mirror).score, history(mirror)[0].score) == (5, score)
    run.close(succeeded)
    assert best(mirror).score == (5 if why else score)
    assert why in refusal(run) if why else refusal(run) is None


def test_the_second_of_a_run_with_no_mirror_is_promoted_and_stays(night, mirror, cli, tmp_path):
    run = night("mon", [1, 2, 3])
    second = pickle.loads(pickle.dumps(ranking(run.root)[1]))
    copy = promote(second, Mirror(mirror, tags={"n": 1}), pin=True, note="ok", tags={"by": "NaN"})
    for name in ("tue", "wed", "thu"):
        night(name, [7], mirror, keep_runs=1)
    served = best(Mirror(mirror))
    assert served == copy and (served.score, served.promoted) == (2, True)
    assert (served.run, served.experiment) == (run.id, "mon")
    assert served.tags == {"n": "1", "by": "NaN"}
    assert [(one.experiment, one.promoted) for one in history(mirror)] == [
        ("thu", False),
        ("mon", True),
    ]
    assert_whole(served, tmp_path / "served")
    assert cli("verify", mirror, "--json")["ok"]


def test_a_runs_own_cleaning_spares_what_was_promoted_from_it(night, mirror, tmp_path):
    run = night("mon", [1], mirror, succeeded=None, promote="never")
    promote(history(mirror)[0], mirror)
    run.save("a", 2)
    run.close()
    assert (best(mirror).score, history(mirror)[0].score) == (1, 2)
    assert_whole(best(mirror), tmp_path / "served")
    assert promote(history(mirror)[0], mirror).path == history(mirror)[0].path
    assert len({saved.path for saved in (best(run.root), best(mirror))}) == 2


def test_a_slow_promotion_leaves_the_record_that_its_run_wrote_meanwhile(night, mirror):
    run = night("mon", [1], succeeded=None)
    first, store, sweeps = Reader(open_store(str(run.root))).best(), open_store(mirror), []

    def progress(*_):
        if not sweeps:
            sweeps.append(MirrorWriter(Destination(mirror, lambda: store, "never"), run.id, goal))
            run.save("a", 2)
            run.close()
            top = Top(goal, [[Reader(first.store).best().entry]], None)
            sweeps[0].publish(FileCache(first.store), top, Run(id=run.id), no_progress)

    goal = first.objective
    promote_checkpoint(store, first, Hand(), {}, None, progress)
    assert (best(mirror).score, history(mirror)[0].score) == (1, 2)


def test_an_edited_checkpoint_is_not_promoted(night, mirror):
    night("mon", [5], mirror)
    saved = best(night("tue", [7]).root)
    Path(saved.path, "score").write_text("8")
    with pytest.raises(StorageError, match="Nothing was promoted"):
        promote(saved, mirror)
    assert best(mirror).score == 5


def test_of_two_that_replace_the_same_one_wins(night, mirror):
    night("mon", [5], mirror)
    candidates, ready = ranking(night("tue", [6, 7]).root), threading.Barrier(2)

    def attempt(saved, current):
        ready.wait()
        return promote(saved, mirror, replacing=current).score

    for _ in range(5):
        current = best(mirror)
        with ThreadPoolExecutor(2) as pool:
            tries = [pool.submit(attempt, saved, current) for saved in candidates]
        (won,) = (one.result() for one in tries if not one.exception())
        (error,) = filter(None, (one.exception() for one in tries))
        assert best(mirror).score == won and "no longer the one to replace" in str(error)


@pytest.mark.parametrize("when", ["live", "better"])
def test_a_pin_holds_against_a_sweep_that_is_running(night, mirror, cli, when):
    night("mon", [5], mirror)
    run = night("tue", [6], mirror, succeeded=None, promote=when)
    cli("promote", mirror, "mon", "--pin", "--note", "=bad\x1b[2J data", "--tag", "a=b=c")
    run.save("a", 9)
    run.close()
    assert (best(mirror).score, best(mirror).tags) == (5, {"a": "b=c"})
    assert "pinned" in refusal(run) and "pinned" in cli("history", mirror)
    cli("promote", mirror, "tue")
    night("wed", [10], mirror, promote=when)
    logged = cli("history", mirror, "--log", "--json")[::-1]
    assert [(x["old"] and x["old"]["score"], x["new"]["score"], x["by_hand"]) for x in logged] == [
        (None, 5, False),
        (5, 6, False),
        (6, 5, True),
        (5, 9, True),
        (9, 10, False),
    ]
    assert "=bad\\x1b[2J data" in cli("history", mirror, "--log")


@pytest.mark.parametrize(
    "given",
    [
        {"note": "x" * 4001},
        {"note": 3},
        {"tags": {"a": "x" * 4001}},
        {"tags": {str(n): n for n in range(101)}},
        {"tags": {"a": None}},
        {"tags": ["a"]},
        {"replacing": "mon"},
    ],
)
def test_bad_arguments_are_refused_before_any_upload(night, tmp_path, given):
    with pytest.raises(ValueError, match=r"^promote"):
        promote(best(night("mon", [1]).root), tmp_path / "mirror", **given)
    assert not (tmp_path / "mirror").exists()


SWAPPING = """
import itertools, sys
from tune_policies import ranking
for saved in itertools.cycle(ranking(sys.argv[1])):
    saved.download(sys.argv[2], atomic=True)
    print(flush=True)
"""


@pytest.mark.posix("symbolic links")
def test_a_reader_of_the_link_never_sees_a_mix(night, tmp_path):
    run, link, seen = night("mon", [1, 2, 3]), tmp_path / "serving/model", set()
    command = [sys.executable, "-c", SWAPPING, run.root, link]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as swapping:
        swapping.stdout.readline()
        counting = threading.Thread(target=swapping.stdout.read, args=[200])
        counting.start()
        while counting.is_alive():
            folder = link.resolve()
            try:
                seen.add(((folder / "score").read_text(), (folder / "twin").read_text()))
            except FileNotFoundError:
                assert link.resolve() != folder  # Two moves came in between.
        swapping.kill()
    assert seen == {(n, n) for n in "123"}
    assert (link / "score").read_text() == (link / "twin").read_text()
    for saved in ranking(run.root):
        saved.download(link, atomic=True)
    assert len([f for f in link.resolve().parent.iterdir() if f.is_dir()]) == 2
    with pytest.raises(StorageError, match="atomic=True"):
        saved.download(link)


@pytest.mark.posix("symbolic links")
def test_an_atomic_download_leaves_an_ordinary_folder_alone(night, tmp_path):
    saved = best(night("mon", [1]).root)
    before = tree(folder := saved.download(tmp_path / "model"))
    with pytest.raises(StorageError, match="folder with files"):
        saved.download(folder, atomic=True)
    assert tree(folder) == before and not folder.is_symlink()
    (empty := tmp_path / "empty").mkdir()
    assert tree(saved.download(empty, atomic=True)) == before


def test_an_exact_download_never_gives_a_newer_best(tmp_path):
    run = BareRun(tmp_path / "mon")
    run.save("a", 1)
    run.settle()
    saved = best(run.root)
    run.save("a", 2)
    run.close()
    with pytest.raises(StorageError, match="Cannot download"):
        saved.download(tmp_path / "model", exact=True)
    assert (saved.download(tmp_path / "model") / "score").read_text() == "2"


@pytest.mark.posix("symbolic links")
def test_fetch_follows_the_mirror_through_an_outage(night, tmp_path):
    mirror, link = tmp_path / "mirror", tmp_path / "model"
    night("mon", [1], mirror)
    command = [sys.executable, "-m", "tune_policies", "fetch", mirror, link, "--atomic"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--every=0.01"], **pipes) as fetching:
        assert "Fetched score 1" in fetching.stdout.readline()
        os.rename(mirror, tmp_path / "away")
        assert "this is retried" in fetching.stderr.readline()
        assert (link / "score").read_text() == "1"
        os.rename(tmp_path / "away", mirror)
        assert "can be read again" in fetching.stderr.readline()
        promote(best(night("tue", [2]).root), mirror)
        assert "Fetched score 2" in fetching.stdout.readline()
        until(lambda: (link / "score").read_text() == "2")
        fetching.send_signal(signal.SIGTERM)
        assert fetching.communicate() == ("Stopped. The link stays.\n", "")
    assert fetching.returncode == 0


def test_an_empty_place_has_no_history(tmp_path):
    with pytest.raises(NoCheckpointError, match="nothing at"):
        history(tmp_path)
