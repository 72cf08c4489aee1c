"""Experiments that never used the package."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from ray import tune

from tune_policies import best
from tune_policies.ray_compat.safe_pickle import Pickled

from support.sweeps import iterations_on_disk, named_by, on_disk, sweep
from support.trainables import Replay, read_model, replay_function

BY_SCORE = ("--metric", "score", "--mode", "max")
CURVES = [[9, 2, 1, 7, 1, float("nan"), 1, 3], [1, 4, 1, 8, 1, 5, 1, 6]]


class WithNumPy(Replay):
    def step(self):
        result = super().step()
        return {**result, "score": np.float32(result["score"]), "map": np.zeros((2, 2))}


@pytest.fixture(scope="module")
def made(ray_cluster, tmp_path_factory):
    class Local:
        """Pickled by value, as a class in a script is."""

    folder, config = tmp_path_factory.mktemp("stock"), {"model": Local()}
    keep = {"checkpoint_frequency": 2}
    sweep(folder, CURVES, trainable=WithNumPy, config=config, keep=keep, name="class")
    sweep(folder, CURVES, trainable=replay_function, name="function")
    return folder


@pytest.fixture
def stock(made, tmp_path):
    return Path(shutil.copytree(made, tmp_path / "moved"))


@pytest.mark.parametrize(("kind", "score", "iteration"), [("class", 8, 4), ("function", 9, 1)])
@pytest.mark.any_python
@pytest.mark.quick
def test_best_ls_fetch_and_mirror(cli, stock, tmp_path, kind, score, iteration):
    source = stock / kind
    found = cli("best", source, *BY_SCORE, "--json")
    assert (found["score"], found["iteration"]) == (score, iteration)
    assert score in found["config"]["curve"]

    rows = cli("ls", source, *BY_SCORE, "--json")
    assert {row["path"] for row in rows} == on_disk(source)
    for row in rows:
        assert read_model(row["path"]) == {key: row[key] for key in ("trial_id", "iteration")}
    assert rows[-1]["score"] is None

    assert found.pop("best_without_checkpoint", {"score": score})["score"] == 9
    assert cli("best", Path(found["path"]).parent, *BY_SCORE, "--json") == found
    cli("fetch", source, tmp_path / "model", *BY_SCORE)
    assert read_model(tmp_path / "model")["iteration"] == iteration
    cli("mirror", source, tmp_path / "mirror", *BY_SCORE)
    assert best(tmp_path / "mirror").score == score
    assert "all sound" in cli("verify", tmp_path / "mirror")


@pytest.mark.quick
def test_without_a_metric_or_with_a_wrong_one_it_says_what_to_give(cli, stock):
    assert "with --metric and --mode" in cli("best", stock / "class", status=1)
    said = cli("prune", stock / "class", "--keep=1", "--metric=scores", "--mode=max", status=1)
    assert "Did you mean 'score'?" in said
    assert "holds 2: class, function" in cli("fetch", stock, "model", *BY_SCORE, status=1)
    assert cli("best", stock, *BY_SCORE, "--json")["score"] == 9


@pytest.mark.any_ray
@pytest.mark.quick
def test_prune_keeps_what_it_cannot_score_and_tune_names_only_what_is_left(cli, stock):
    source = stock / "class"
    first, second = sorted(path.parent for path in source.glob("*/result.json"))
    unknown = shutil.copytree(second / "checkpoint_000000", second / "checkpoint_000050")

    answer = cli("prune", source, "--keep=1", "--scope=experiment", *BY_SCORE, "--delete", "--json")
    assert answer["bytes_freed"] == sum(row["size"] for row in answer["delete"]) > 0
    assert (iterations_on_disk(first), iterations_on_disk(second)) == ([6], [2, 4])
    loaded = tune.ResultGrid(tune.ExperimentAnalysis(str(source)))
    assert named_by(loaded) == on_disk(source) - {str(unknown)}
    assert cli("prune", source, "--keep=1", *BY_SCORE, "--json")["delete"] == []


def test_prune_spares_what_an_unfinished_trial_needs(ray_cluster, cli, tmp_path):
    curve = [9, 1, 2, {"score": 0, "fail_once": str(tmp_path / "failed")}]
    results = sweep(tmp_path, [curve], keep={"checkpoint_frequency": 1})
    prune = ("prune", results.experiment_path, "--keep=1", *BY_SCORE, "--delete")
    assert "its trial may still be running" in cli(*prune)
    assert iterations_on_disk(results[0].path) == [1, 2, 3]

    for snapshot in tmp_path.glob("sweep/experiment_state-*"):
        os.utime(snapshot, (1e9, 1e9))
    assert "resume point" in cli(*prune)
    assert iterations_on_disk(results[0].path) == [1, 3]
    restored = tune.Tuner.restore(results.experiment_path, Replay, resume_errored=True).fit()
    assert restored[0].metrics["iterations_since_restore"] == 1


@pytest.mark.quick
def test_a_function_is_read_from_a_damaged_result_json_when_the_snapshot_is_gone(cli, stock):
    source = stock / "function"
    next(source.glob("experiment_state-*")).unlink()
    log = sorted(source.glob("*/result.json"))[0]
    rows = log.read_text().splitlines()
    assert "NaN" in rows[5]
    log.write_text("\n".join([*rows[1:-1], rows[-1][:40]]))

    shown = cli("best", source, *BY_SCORE)
    assert "result.json: line 7 is cut off" in shown
    assert "8 (score, max)" in shown
    unscored = [row for row in cli("ls", source, *BY_SCORE, "--json") if row["score"] is None]
    assert [read_model(row["path"])["iteration"] for row in unscored] == [1, 6, 8]


@pytest.mark.quick
def test_a_class_with_no_snapshot_is_not_guessed_from_its_numbers(cli, stock):
    next(stock.glob("class/experiment_state-*")).write_text(json.dumps({"trial_data": [["{"]]}))
    said = cli("best", stock / "class", *BY_SCORE, status=1)
    assert "do not say which results its checkpoints belong to" in said


@pytest.mark.any_python
def test_nothing_in_a_snapshots_pickles_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert Pickled(pickle.dumps({"score": 1, "trap": Trap()})).value["score"] == 1
    assert not (tmp_path / "ran").exists()
