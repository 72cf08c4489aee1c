import errno
import logging
import os
import shutil
import threading

import pytest

from tune_policies import StorageError, best
from tune_policies.experiment.writer import trial_folders
from tune_policies.worker.memory import room_in_cgroups
from tune_policies.worker.staging import Staging, remove_abandoned

from support.bare_run import PER_TRIAL, BareRun, assert_whole
from support.faults import held_open, injected
from support.waiting import until


@pytest.fixture
def run(tmp_path):
    run = BareRun(tmp_path / "run", keep=PER_TRIAL)
    run.save("a", 1)
    until(lambda: run.idle)
    return run


@pytest.fixture(autouse=True)
def _without_settling(monkeypatch):
    monkeypatch.setattr(trial_folders, "_SETTLE_S", 0)


@pytest.mark.parametrize("code", [5, 32])
@pytest.mark.parametrize(
    ("event", "held"),
    [
        ("os.rename", "run/policies/best.json"),
        ("os.rename", "run/best "),
        ("os.rename", "run/a/best "),
        ("shutil.rmtree", "checkpoint_000001"),
    ],
)
def test_a_file_held_open_on_windows_is_waited_for(tmp_path, run, said, code, event, held):
    def windows(its_event, paths):
        if its_event == event and held in paths:
            raise held_open(code)

    with injected(windows):
        run.save("a", 2)
        until(said)
        assert_whole(best(run.root), tmp_path / "during")
        if held.endswith(" "):
            assert (tmp_path / held.strip() / "score").read_text() == "1"
        else:
            assert (run.root / "a/checkpoint_000001/score").read_text() == "1"
    assert run.close() == []

    assert [(run.root / f / "best/score").read_text() for f in ("", "a")] == ["2", "2"]
    assert [path.name for path in run.root.glob("a/checkpoint_*")] == ["checkpoint_000002"]
    [message] = said()
    assert "being used by another process" in message


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_writes_keeps_the_old_best_and_still_mirrors(tmp_path, said, code):
    run = BareRun(tmp_path / "run", tmp_path / "mirror")
    old = run.save("a", 1)
    until(lambda: run.idle)
    better = run.write("b", 2)

    def refuse(event, paths):
        if event != "read" and run.root.as_posix() in paths:
            raise OSError(code, os.strerror(code))

    with injected(refuse):
        run.enter(*better)
        [worker] = run.close()
    assert worker.purpose.startswith("write the records")
    assert (best(run.root).path, best(tmp_path / "mirror").score) == (str(old), 2)
    assert_whole(best(run.root), tmp_path / "model")
    [message] = said()
    assert os.strerror(code) in message


def test_a_disk_that_has_room_again_catches_up(run, said):
    def full(event, paths):
        if event == "open" and "policies" in paths:
            raise OSError(errno.ENOSPC, "No space left on device")

    with injected(full):
        run.save("a", 2)
        run.save("a", 3)
        until(said)
    assert run.close() == []
    assert (best(run.root).score, len(list(run.root.glob("a/checkpoint_*")))) == (3, 1)
    assert "possible again" in said(logging.INFO)[-1]


def test_editing_any_best_folder_harms_no_checkpoint(run):
    assert run.close() == []
    for folder in ("best", "a/best"):
        (run.root / folder / "score").write_text("9")
    assert (run.root / "a/checkpoint_000001/score").read_text() == "1"


def test_a_restore_replaces_the_hard_links_of_an_earlier_release(run):
    run.close()
    (link := run.root / "a/best/score").unlink()
    os.link(run.root / "a/checkpoint_000001/score", link)
    assert BareRun(run.root, keep=PER_TRIAL, run_id=run.id).resume().close() == []
    assert (link.read_text(), link.stat().st_nlink) == ("1", 1)


def test_a_burst_of_bests_costs_a_trial_one_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(trial_folders, "_SETTLE_S", 600)
    burst, swaps = BareRun(tmp_path / "burst", keep=PER_TRIAL), []
    with injected(lambda event, paths: paths.endswith("burst/a/best") and swaps.append(event)):
        for score in range(10):
            burst.save("a", score)
            until(lambda: len(list(burst.root.glob("a/checkpoint_*"))) == 1)
        burst.end("a")
        until(lambda: (burst.root / "a/best/score").exists())
        burst.close()
    assert swaps.count("os.rename") == 1
    assert (burst.root / "a/best/score").read_text() == "9"


def test_editing_the_experiments_best_folder_harms_nothing(tmp_path, run):
    run.close()
    (run.root / "best/score").write_text("9")
    assert_whole(best(run.root), tmp_path / "model")


def test_a_best_folder_of_the_users_own_is_moved_and_not_deleted(tmp_path, said):
    (tmp_path / "best").mkdir()
    (tmp_path / "best/notes").write_text("mine")
    run = BareRun(tmp_path)
    run.save("a", 1)
    run.close()
    assert (tmp_path / f"best-before-{run.id}/notes").read_text() == "mine"
    assert "was not made by tune-policies" in said()[0]


def test_a_source_stays_while_it_is_copied_and_the_bests_between_are_skipped(tmp_path):
    copying, go_on, copied = threading.Event(), threading.Event(), []

    def slow_mirror(event, paths):
        if event == "open" and "/mirror/policies/runs" in paths and "/score" in paths:
            copied.append(paths)
            copying.set()
            go_on.wait(60)

    run = BareRun(tmp_path / "run", tmp_path / "mirror")
    with injected(slow_mirror):
        first = run.save("a", 1)
        copying.wait(60)
        second, *_ = [run.save("a", score) for score in (2, 3, 4)]
        until(lambda: not second.exists())
        assert first.exists()
        go_on.set()
        assert run.close() == []
    assert (len(copied), best(tmp_path / "mirror").score, first.exists()) == (2, 4, False)


@pytest.mark.parametrize("with_mirror", [False, True])
def test_an_edited_copy_never_stands_for_the_best(tmp_path, with_mirror):
    mirrors = [tmp_path / "mirror"] * with_mirror
    run = BareRun(tmp_path / "run", *mirrors)
    folder = run.save("a", 5)
    run.close()
    (run.root / "best/score").write_text("7")
    shutil.rmtree(folder)
    with pytest.raises(StorageError, match="not as it was recorded"):
        best(run.root)
    BareRun(run.root, *mirrors, run_id=run.id).resume().close()
    assert folder.exists() == with_mirror
    if with_mirror:
        assert (folder / "score").read_text() == (run.root / "best/score").read_text() == "5"


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS])
@pytest.mark.posix("flock")
def test_a_disk_with_no_locks(tmp_path, monkeypatch, said, code):
    def refuse(*arguments):
        raise OSError(code, "no locks")

    monkeypatch.setattr("fcntl.flock", refuse)
    run = BareRun(tmp_path / "run", tmp_path / "mirror", promote="better")
    run.save("a", 1)
    assert (run.close(), best(tmp_path / "mirror").score) == ([], 1)
    assert "neither locks nor conditional writes" in said()[0]
    staging = Staging()
    remove_abandoned()
    assert staging.folder.exists()


@pytest.mark.parametrize(
    ("line", "top", "names"),
    [
        ("0::/slurm/job/step", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/slurm/job/step",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_limit_on_a_cgroup_further_down_is_seen(tmp_path, line, top, names):
    job = tmp_path / "sys/fs/cgroup" / top / "slurm/job"
    for folder, limit in ((job, "1000"), (job / "step", "max")):
        folder.mkdir(parents=True)
        (folder / names[0]).write_text(limit)
        (folder / names[1]).write_text("700\n")
        (folder / "memory.stat").write_text(f"anon 1\n{names[2]} 50\n")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu:/other\n{line}\n")
    assert list(room_in_cgroups(tmp_path)) == [350]
