"""Clean-up that fails is a warning, delays nothing, and is finished by a later run."""

import logging

import pytest

from tune_policies import best

from support import faults
from support.bare_run import BareRun


def undeletable(folder):
    def refuse(event, paths):
        if (
            event == "shutil.rmtree"
            and paths.startswith(folder.as_posix())
            and "probe" not in paths
        ):
            raise faults.held_open(32)

    return faults.injected(refuse)


def copies_in(mirror):
    return sorted(file.read_text() for file in mirror.glob("policies/**/score"))


@pytest.mark.parametrize(("keep_runs", "left"), [(None, ["2", "3", "4"]), (1, ["4"])])
def test_a_later_run_deletes_what_a_mirror_would_not_let_go(tmp_path, said, keep_runs, left):
    mirror = tmp_path / "mirror"
    with undeletable(mirror):
        for scores in ((1, 2), (3,)):
            run = BareRun(tmp_path / str(scores), mirror, keep_runs=keep_runs)
            for score in scores:
                run.save("a", score)
                run.settle()
            assert run.close() == []
    assert best(mirror).score == 3 and (mirror / "best/score").read_text() == "3"
    assert "1" in copies_in(mirror) and "Could not clean up" in said()[0]
    assert said(logging.ERROR) == []

    later = BareRun(tmp_path / "later", mirror, keep_runs=keep_runs)
    later.save("a", 4)
    later.close()
    assert copies_in(mirror) == left
    assert not (mirror / "policies/leftovers").exists()


def test_a_restore_deletes_what_the_experiment_would_not_let_go(tmp_path):
    run = BareRun(tmp_path)
    with undeletable(first := run.save("a", 1)):
        run.settle()
        run.save("a", 2)
        assert [task.is_clean_up for task in run.close()] == [True]
    assert first.exists() and best(tmp_path).score == 2
    BareRun(tmp_path, run_id=run.id).resume().close()
    assert not first.exists()
