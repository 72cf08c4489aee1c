"""`files=` on mirrors and downloads."""

import logging
import os
import shutil

import pytest

from tune_policies import Mirror, NoCheckpointError, StorageError, TopK, best, promote, ranking
from tune_policies.storage.locations import open_store

from support.bare_run import BareRun, tree

HAS_LINKS = os.name == "posix"
SERVED = ("checkpoint-*/*", "!*/optimizer.pt")


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def mirror(request, tmp_path):
    is_s3 = request.param == "s3"
    return request.getfixturevalue("bucket").uri if is_s3 else str(tmp_path / "mirror")


def trainers_files(score):
    names = "config.json", "weights/model", "optimizer.pt"
    return {f"checkpoint-{score}0/{name}": f"{name} {score}".encode() for name in names}


def served(score):
    return {name: f"{name} {score}".encode() for name in ("config.json", "weights/model")}


def night(folder, scores, *mirrors, **settings):
    run = BareRun(folder, *mirrors, keep=(TopK(9, "experiment"),), **settings)
    for score in scores:
        run.save("a", score, trainers_files(score))
    return run, run.close()


def test_a_partial_mirror_keeps_the_promises_of_a_whole_one(tmp_path, mirror, cli):
    first, _ = night(tmp_path / "first", [1, 5], mirror, files=SERVED, k=2)
    night(tmp_path / "second", [7], mirror, files=SERVED)
    assert tree(best(mirror).download(tmp_path / "model", atomic=HAS_LINKS)) == served(7)
    assert not [name for name in open_store(mirror).walk("") if "optimizer" in name]
    assert cli("verify", mirror, "--json")["without_checksums"] == []

    cli("promote", mirror, first.id, "--pin")
    night(tmp_path / "third", [9], mirror, files=SERVED)
    assert tree(
        best(mirror).download(tmp_path / "model", atomic=HAS_LINKS, files=SERVED)
    ) == served(5)
    assert [saved.score for saved in ranking(mirror)] == [5, 1]

    open_store(best(mirror).path).write("config.json", b"config.json 0")
    assert "does not match its checksum" in cli("verify", mirror, status=1)


def test_promoting_by_hand_uses_the_mirrors_patterns(tmp_path, mirror):
    night(tmp_path / "run", [1, 5], mirror)
    for saved in (ranking(tmp_path / "run")[1], best(tmp_path / "run")):
        copy = promote(saved, Mirror(mirror, files=SERVED))
        assert tree(copy.download(tmp_path / "model")) == served(int(saved.score))
    with pytest.raises(StorageError, match="checkpoint-10/config"):
        promote(ranking(tmp_path / "run")[1], Mirror(mirror, files="*.bin"))
    assert best(mirror).score == 5


def test_downloads_and_the_commands(tmp_path, cli):
    night(run := tmp_path / "run", [5])
    saved, model = best(run), tmp_path / "model"
    assert tree(saved.download(model, files=SERVED)) == served(5)
    with pytest.raises(ValueError, match="matches no file"):
        saved.download(model, files="model")
    assert tree(model) == served(5)
    assert "score" in tree(saved.download(model))

    cli("mirror", run, tmp_path / "mirror", "--files", *SERVED)
    assert tree(tmp_path / "mirror/best") == served(5)
    for pattern, name in (("**/*.json", "config.json"), ("**/model", "model")):
        cli("fetch", run, tmp_path / "link", *["--atomic"] * HAS_LINKS, "--files", pattern)
        assert list(tree(tmp_path / "link")) == [name]
    assert "The checkpoint has: " in cli("fetch", run, model, "--files", "x", status=1)


def test_patterns_that_match_nothing_leave_the_served_model(tmp_path, mirror, said):
    night(tmp_path / "first", [5], mirror, files=SERVED)
    _, (task,) = night(tmp_path / "second", [9], mirror, files=("chekpoint-*",))
    assert "'chekpoint-*' matches no file" in str(task.error)
    assert "checkpoint-90/config.json" in said(logging.WARNING)[0]
    assert tree(best(mirror).download(tmp_path / "model")) == served(5)


def test_a_partial_copy_never_stands_in_for_a_lost_checkpoint(tmp_path):
    root, mirror = tmp_path / "run", tmp_path / "mirror"
    run, _ = night(root, [5], mirror, files=("!**/optimizer.pt",))
    for folder in (best(root).path, root / "best", root / "a/best"):
        shutil.rmtree(folder, ignore_errors=True)
    again = BareRun(root, mirror, run_id=run.id, files=("!**/optimizer.pt",)).resume()
    again.close()
    assert (again.core.index.count(), list(root.glob("a/checkpoint_*")), best(mirror).score) == (
        0,
        [],
        5,
    )
    with pytest.raises((NoCheckpointError, StorageError)):
        best(root)
