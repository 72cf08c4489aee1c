"""Folders as users really have them: used twice, half copied, renamed, or full of failures."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest
from ray.tune import grid_search

from tune_policies import KeepBest, groups, ranking, table

from support.sweeps import on_disk, sweep
from support.trainables import replay_gated

BY_SCORE = ("--metric", "score", "--mode", "max")


@pytest.mark.parametrize("first_is_stock", [False, True])
def test_two_runs_under_one_name(ray_cluster, tmp_path, cli, first_is_stock):
    first = [] if first_is_stock else [KeepBest("score", "max", k=2)]
    sweep(tmp_path, [[8, 9]], *first, keep={"checkpoint_frequency": 1})
    for snapshot in tmp_path.glob("sweep/experiment_state-*"):  # Tune names them by the second.
        snapshot.rename(snapshot.with_name("experiment_state-2020-01-01_00-00-00.json"))
    path = sweep(tmp_path, [[1, 2, 0]], KeepBest("score", "max")).experiment_path
    rows = cli("ls", path, "--json")
    assert [row["score"] for row in rows] == [2, 9, 8]
    assert "had the same name" in cli("ls", path)
    pruned = cli("prune", path, "--keep=1", "--delete")
    assert "keeps 2 checkpoints here" in pruned and "by hand" not in pruned
    assert len(on_disk(path)) == 3
    replayed = cli("replay", path, "--json")
    assert (replayed["results"], replayed["best_score"]) == (3, 2)
    if not first_is_stock:
        assert cli("replay", path, "--run", rows[1]["run"], "--json")["best_score"] == 9
        cli("prune", path, "--keep=1", "--delete", "--run", rows[1]["run"])
        assert [row["score"] for row in cli("ls", path, "--json")] == [2, 9]


def test_old_trials_that_all_call_themselves_default_and_were_copied_alone(tmp_path, cli):
    trials = sorted(Path(__file__).parents[1].glob("data/ray-2.6/class/*/result.json"))
    for name, log in zip("ab", trials, strict=True):
        shutil.copytree(log.parent, tmp_path / name)
    for file in tmp_path.glob("*/*/.tune_metadata"):
        metadata = pickle.loads(file.read_bytes())
        metadata["last_result"]["trial_id"] = "default"
        file.write_bytes(pickle.dumps(metadata))
    assert "at least 4" in cli("replay", tmp_path, *BY_SCORE)
    kept = cli("prune", tmp_path, *BY_SCORE, "--keep=1", "--scope=trial", "--json")["keep"]
    assert {row["score"] for row in kept} >= {7, 8}
    assert {row["trial_id"] for row in kept} == {"685c4_00000", "685c4_00001"}
    assert "with --metric and --mode" in cli("best", tmp_path, status=1)


@pytest.mark.parametrize("time", [float("nan"), float("inf"), 1e300, "noon"])
def test_replay_takes_any_timestamp_and_names_a_trial_with_no_log(tmp_path, cli, time):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "params.json").write_text("{}")
    rows = [{"training_iteration": n, "score": n, "timestamp": time} for n in (1, 2)]
    (tmp_path / "a/result.json").write_text("\n".join(map(json.dumps, rows)))
    shown = cli("replay", tmp_path, *BY_SCORE)
    assert "2 results of 1 trial" in shown
    assert f"1 trial whose result.json has no result, such as {tmp_path / 'b'}" in shown


def test_a_plain_run_gives_its_metric_its_missed_best_and_its_errors(ray_cluster, tmp_path, cli):
    tuning, keep = {"metric": "score", "mode": "min"}, {"checkpoint_at_end": True}
    path = sweep(tmp_path, [[5, 1, 7]], tuning=tuning, keep=keep).experiment_path
    assert cli("replay", path, "--json")["best_score"] == 1
    shown = cli("best", path, "--metric=score", "--mode=min")
    assert "A better result has no checkpoint: 1, in trial" in shown
    assert "no checkpoint" not in cli("best", path, *BY_SCORE)
    for name, policies in (("plain", []), ("ranked", [KeepBest("score", "max")])):
        path = sweep(
            tmp_path, None, *policies, trainable=lambda c: 1 / 0, name=name
        ).experiment_path
        [error] = Path(path).glob("*/error.txt")
        assert f"Every trial failed: see {error}" in cli("best", path, *BY_SCORE, status=1)


def test_no_finite_score_makes_reading_raise(ray_cluster, tmp_path, cli):
    most = sys.float_info.max

    def train(config):
        curve = [-most, {"score": [most, most, -most][config["fold"]], "counts": [10**400, ""]}]
        replay_gated({"curve": curve})

    policy = KeepBest("score", "max", over="fold", repeats=3, mirror=tmp_path / "mirror")
    config = {"fold": grid_search([0, 1, 2])}
    path = sweep(tmp_path, None, policy, trainable=train, config=config).experiment_path
    assert groups(path)[0].mean == pytest.approx(most / 3)
    assert list(table(path)["score"]) == [saved.score for saved in ranking(path)]
    for command in (
        ["best"],
        ["ls"],
        ["prune", "--keep=1"],
        ["replay", "--plot", tmp_path / "a.png"],
    ):
        assert "1.79769e+308" in cli(command[0], path, *command[1:])
        assert cli(command[0], path, *command[1:], "--json")
    assert cli("history", tmp_path / "mirror", "--json")[0]["score"] == most
