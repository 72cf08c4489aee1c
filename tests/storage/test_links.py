"""Symbolic links in someone else's experiment lead the package nowhere."""

import os
import shutil

import pytest

from tune_policies import StorageError, best, promote

from support.bare_run import PER_TRIAL, BareRun, assert_whole, tree

pytestmark = pytest.mark.posix("symbolic links")


@pytest.fixture
def theirs(tmp_path):
    run = BareRun(tmp_path / "theirs", keep=PER_TRIAL)
    for trial, score in (("a", 9), ("a", 1), ("b", 3), ("b", 2)):
        run.save(trial, score)
    run.end("a", "b")
    run.close()
    (tmp_path / "mine").mkdir()
    return run.root


def lead_out(theirs, name):
    """Move a part of the experiment out of it, and leave a link in its place."""
    outside = theirs.with_name("mine") / "moved"
    shutil.move(theirs / name, outside)
    (theirs / name).symlink_to(outside)


@pytest.mark.parametrize(
    "name", ["a", "a/checkpoint_000001", "a/checkpoint_000001/a", "a/checkpoint_000001/score"]
)
def test_nothing_is_published_through_a_link(theirs, tmp_path, name):
    saved = best(theirs)
    lead_out(theirs, name)
    for copy in (
        lambda: promote(saved, tmp_path / "mirror"),
        lambda: saved.download(tmp_path / "got"),
    ):
        with pytest.raises(StorageError):
            copy()
    assert not [*tmp_path.glob("mirror/**/score"), *tmp_path.glob("got/**/score")]


@pytest.mark.parametrize(
    "name",
    ["b", "b/checkpoint_000003", "b/checkpoint_000003/a", "b/policies", "b/best", "policies"],
)
def test_prune_changes_nothing_through_a_link(theirs, tmp_path, name):
    from tune_policies.cli.main import main

    lead_out(theirs, name)
    before = tree(tmp_path / "mine")
    main(["prune", str(theirs), "--keep=1", "--scope=experiment", "--delete"])
    assert before and tree(tmp_path / "mine") == before


def test_a_link_to_a_trial_does_not_make_its_best_a_duplicate_to_delete(theirs, cli, tmp_path):
    (theirs / "0-favourite").symlink_to("a")
    shown = cli("prune", theirs, "--keep=1", "--scope=experiment", "--delete")
    assert "0-favourite is a link to a folder, and is skipped" in shown
    assert_whole(best(theirs), tmp_path / "got")


def test_the_source_and_the_download_may_be_links_and_so_may_a_file_inside(theirs, tmp_path):
    (tmp_path / "short").symlink_to(theirs)
    (tmp_path / "trial").symlink_to(theirs / "a")
    (tmp_path / "got").symlink_to(tmp_path / "mine")
    (theirs / "a/checkpoint_000001/score").rename(theirs / "a/score")
    (theirs / "a/checkpoint_000001/score").symlink_to("../score")
    for source in ("short", "trial"):
        assert_whole(best(tmp_path / source), tmp_path / "got")


def test_a_pipe_in_a_checkpoint_is_refused_and_not_waited_on(tmp_path):
    run = BareRun(tmp_path / "run")
    folder = run.save("a", 1, {"empty": b""})
    run.close()
    (folder / "empty").unlink()
    os.mkfifo(folder / "empty")
    with pytest.raises(StorageError, match="is a pipe"):
        best(run.root).download(tmp_path / "got")
