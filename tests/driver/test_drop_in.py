"""The fifth promise: the script's own code gets what it would get without the pack."""

import json
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTrainingReplay
from ray.tune.stopper import CombinedStopper, MaximumIterationStopper

import tune_policies
from tune_policies import (
    GlobalPlateau,
    GlobalThreshold,
    KeepBest,
    NoCheckpointError,
    best,
    ranking,
    stop_reason,
    winner,
)

from support.sweeps import assert_sound, iterations_on_disk, on_disk, sweep
from support.trainables import (
    CURVES,
    Climber,
    Replay,
    climb_gated,
    read_model,
    replay_function,
    replay_gated,
    replay_stock,
    write_model,
)
from support.waiting import until

pytestmark = pytest.mark.usefixtures("ray_cluster")

BY_SCORE = {"metric": "score", "mode": "max"}


def keep_best(**options):
    return KeepBest("score", "max", **{"scope": "experiment", **options})


def last_lines(results):
    """The trial's number and the iteration behind each of the usual ways to the best model."""
    leader = results.get_best_result()
    analysis = tune.ExperimentAnalysis(
        results.experiment_path, default_metric="score", default_mode="max"
    )
    checkpoints = (
        leader.checkpoint,
        leader.get_best_checkpoint("score", "max"),
        analysis.best_checkpoint,
    )
    models = [read_model(checkpoint.path) for checkpoint in checkpoints]
    return [(model["trial_id"][-5:], model["iteration"]) for model in models]


@pytest.mark.parametrize(
    ("curves", "trainable", "keep"),
    [
        ([[0.1, 0.9, 0.2], [0.5, 0.6, 0.7]], replay_stock, {}),
        ([[0.9, 0.5], [0.6, 0.5], [0.7, 0.5]], replay_stock, {}),
        pytest.param([curve[:9] for curve in CURVES[:6]], replay_stock, {}, marks=pytest.mark.slow),
        ([[0.1, 0.9, 0.2], [0.5, 0.8, 0.7]], Replay, {"checkpoint_frequency": 1, "num_to_keep": 3}),
    ],
)
@pytest.mark.any_ray
def test_the_scripts_last_lines_give_what_they_give_without_the_pack(
    tmp_path, curves, trainable, keep
):
    def run(name, *callbacks):
        tuning = {**BY_SCORE, "scheduler": ASHAScheduler(max_t=9, grace_period=3)}
        return sweep(
            tmp_path, curves, *callbacks, trainable=trainable, tuning=tuning, keep=keep, name=name
        )

    stock = run("stock")
    for scope, hold in (("trial", 600), ("experiment", 0)):
        results = run(scope, keep_best(scope=scope, hold_seconds=hold))
        assert last_lines(results) == last_lines(stock)
        assert best(results).score == max(r.metrics_dataframe["score"].max() for r in stock)
        assert_sound(results)
    assert len(on_disk(results.experiment_path)) <= (6 if keep else 3)


@pytest.mark.parametrize("trainable", [Climber, climb_gated])
@pytest.mark.any_ray
def test_a_replay_of_pbt_runs_to_its_end(tmp_path, trainable):
    (log := tmp_path / "pbt_policy.txt").write_text(
        json.dumps(["a", "b", 3, 3, {"rate": 1}, {"rate": 2}])
    )
    tuning = {"scheduler": PopulationBasedTrainingReplay(str(log)), "reuse_actors": False}
    stop = {"training_iteration": 8}
    results = sweep(tmp_path, None, keep_best(k=8), trainable=trainable, tuning=tuning, stop=stop)
    assert results[0].metrics["training_iteration"] == 8
    assert (best(results).score, best(results).config["rate"]) == (13, 2)
    assert_sound(results)


class Both(tune.Stopper):
    def __init__(self, first):
        self.first, self.holds = first, False

    def __call__(self, trial_id, result):
        self.holds = self.first(trial_id, result) and result["training_iteration"] >= 3
        return self.holds

    def stop_all(self):
        return self.holds


@pytest.mark.parametrize(("second", "ends"), [([1, 1, 1], False), ([1, 9, 8, 1], True)])
def test_inside_a_users_stopper_ours_acts_only_when_that_ends_the_run(tmp_path, second, ends):
    stop = Both(GlobalThreshold("score", 5, mode="max"))
    results = sweep(tmp_path, [[6, 1, 1], second, [1]], keep_best(), stop=stop)
    assert [r.metrics["training_iteration"] for r in results] == ([3, 3] if ends else [3, 3, 1])
    if ends:
        assert "reached 8" in stop_reason(results)
        assert read_model(winner(results).path)["iteration"] == 3
    else:
        assert stop_reason(results) is None


def test_inside_combined_stopper_a_win_is_not_missed(tmp_path):
    stop = CombinedStopper(MaximumIterationStopper(2), GlobalThreshold("score", 5, mode="max"))
    results = sweep(tmp_path, [[1, 6, 1], [1, 1, 1]], stop=stop)
    assert (len(results), winner(results).score) == (1, 6)


@pytest.mark.quick
def test_fail_fast_records_no_stopper_and_promotes_nothing(tmp_path):
    mirror = tune_policies.Mirror(tmp_path / "mirror", promote="final")
    results = sweep(
        tmp_path,
        [[1, {"fail_once": str(tmp_path / "failed")}], [9]],
        keep_best(mirror=mirror),
        stop=GlobalThreshold("score", 5, mode="max"),
        failure_config=tune.FailureConfig(fail_fast=True),
    )
    assert (stop_reason(results), best(results).score) == (None, 1)
    with pytest.raises(NoCheckpointError, match="No run there has been promoted"):
        best(tmp_path / "mirror")


@pytest.mark.quick
def test_a_live_result_gives_the_real_config_and_a_saved_checkpoint_pickles(tmp_path):
    config = {"sizes": (64, 32), "layer": Replay, "inner": {"shape": (1, 2)}}
    results = sweep(tmp_path, [[1]], keep_best(), config=config)
    for saved in (
        best(results),
        ranking(results)[0],
        best(results[0]),
        pickle.loads(pickle.dumps(best(results))),
    ):
        assert saved.config == {**config, "curve": [1]}
        assert read_model(saved.download(tmp_path / "copy"))["iteration"] == 1
    assert best(results.experiment_path).config["sizes"] == [64, 32]


@pytest.mark.quick
def test_num_to_keep_does_not_delete_a_plateaus_winner(tmp_path):
    stop = GlobalPlateau("score", mode="max", patience=3)
    results = sweep(
        tmp_path, [[1, 9, 2, 3, 4, 5]], trainable=replay_stock, stop=stop, keep={"num_to_keep": 1}
    )
    assert read_model(winner(results).path)["iteration"] == 2
    assert iterations_on_disk(results[0].path) == [2, 5]


@pytest.mark.parametrize("trainable", [Replay, replay_function])
def test_a_plateaus_winner_from_before_a_restore_stays(tmp_path, trainable):
    fails = {"score": 3, "fail_once": str(tmp_path / "failed")}
    keep = {"num_to_keep": 1, "checkpoint_frequency": int(trainable is Replay)}
    stop = GlobalPlateau("score", mode="max", patience=4)
    first = sweep(tmp_path, [[1, 9, 2, fails, 4, 5, 6]], trainable=trainable, stop=stop, keep=keep)
    results = tune.Tuner.restore(first.experiment_path, trainable, resume_errored=True).fit()
    assert read_model(winner(results).path)["iteration"] == 2
    assert iterations_on_disk(results[0].path) == [2, 6]


def test_folders_that_the_script_made_itself_stay(tmp_path):
    def function(config):
        Path("checkpoint_100000").mkdir()
        Path("checkpoint_100000/mine").write_text("mine")
        replay_gated(config)

    class SavesItself(Replay):
        def step(self):
            if self.iteration == 2:
                self.save()
            return super().step()

    syncing = tune.SyncConfig(sync_artifacts=True)
    results = sweep(tmp_path, [[1, 2]], keep_best(), trainable=function, sync_config=syncing)
    tune.Tuner.restore(results.experiment_path, function).fit()
    assert Path(results[0].path, "checkpoint_100000/mine").read_text() == "mine"
    results = sweep(tmp_path, [[9, 1, 1]], keep_best(), trainable=SavesItself, name="class")
    tune.Tuner.restore(results.experiment_path, SavesItself).fit()
    assert iterations_on_disk(results[0].path) == [1, 2]


@pytest.mark.parametrize(("trainable", "losers"), [(replay_stock, []), (replay_function, [3])])
def test_an_export_stays_with_a_top_trial_and_a_forced_one_with_any(tmp_path, trainable, losers):
    curves = [[*scores, {"exported": 1}] for scores in ([0.1, 0.9], [0.2, 0.3])]
    results = sweep(tmp_path, curves, keep_best(), trainable=trainable)
    assert [iterations_on_disk(result.path) for result in results] == [[2, 3], losers]
    assert_sound(results)


def test_a_failed_listing_is_no_evidence_against_an_earlier_runs_best(tmp_path):
    tuning = {"trial_dirname_creator": lambda trial: "same"}
    first = best(sweep(tmp_path, [[9]], keep_best(), tuning=tuning))
    real, failures = tune_policies.core.records.layout.checkpoints_in, [OSError(5, "I/O error")]

    def listing(store, folder):
        if failures:
            raise failures.pop()
        return real(store, folder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tune_policies.core.records.layout, "checkpoints_in", listing)
        second = sweep(tmp_path, [[1, 2]], keep_best(), tuning=tuning)
    tune.Tuner.restore(second.experiment_path, Replay).fit()
    assert not failures
    assert read_model(first.path)["trial_id"] == first.trial_id


def test_a_script_that_keeps_only_its_newest_folder_does_not_cost_the_best(tmp_path):
    mirror, go = tmp_path / "mirror", tmp_path / "go"

    class Tidy(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            if result["training_iteration"] == 2:
                until(lambda: (mirror / "best").exists() and (tmp_path / "sweep/best").exists())
                shutil.rmtree(best(tmp_path / "sweep").path)
                go.touch()

    curve = [9, 1, {"score": 2, "await": str(go)}]
    results = sweep(tmp_path, [curve], keep_best(mirror=mirror), Tidy(), trainable=replay_stock)
    for _ in ("at the end", "after a restore"):
        for place in (results, mirror):
            assert (best(place).score, read_model(best(place).path)["iteration"]) == (9, 1)
        assert read_model(tmp_path / "sweep/best")["iteration"] == 1
        shutil.rmtree(best(results).path)
        assert best(results).path == str(tmp_path / "sweep/best")
        assert all(Path(saved.path).exists() for saved in ranking(results))
        results = tune.Tuner.restore(results.experiment_path, replay_stock).fit()


def resumable(tmp_path, curve, *callbacks, resume="AUTO+ERRORED"):
    analysis = tune.run(
        Replay,
        name="sweep",
        config={"curve": curve},
        callbacks=list(callbacks),
        storage_path=str(tmp_path),
        resume=resume,
        raise_on_failed_trial=False,
        verbose=0,
    )
    return analysis.trials[0].path


@pytest.mark.parametrize("changed", [("scroe", "max"), ("score", "min")])
def test_a_restore_under_another_ranking_deletes_nothing(tmp_path, said, changed):
    resumable(tmp_path, [1, 9, 5], keep_best(k=2))
    path = resumable(tmp_path, [1, 9, 5], KeepBest(*changed, scope="experiment"), resume="AUTO")
    assert iterations_on_disk(path) == [2, 3]
    assert any("score (max)" in line and "{} ({})".format(*changed) in line for line in said())


def test_what_a_start_without_the_pack_saved_is_ranked_by_the_next(tmp_path):
    failures = [{"score": 1, "fail_once": str(tmp_path / name)} for name in "ab"]
    curve = [1, 2, 3, failures[0], {"score": 9, "should_checkpoint": True}, failures[1], 1]
    for callbacks in ([keep_best()], [], [keep_best()]):
        resumable(tmp_path, curve, *callbacks)
    saved = best(tmp_path / "sweep")
    assert (saved.score, read_model(saved.path)["iteration"]) == (9, 5)


def test_files_that_users_add_are_moved_aside_and_metadata_is_no_damage(tmp_path, said):
    class WithMetadata(Replay):
        def save_checkpoint(self, folder):
            super().save_checkpoint(folder)
            tune.Checkpoint.from_directory(folder).set_metadata({"a": 1})

    results = sweep(tmp_path, [[1]], keep_best(), trainable=WithMetadata)
    best(results).checkpoint.update_metadata({"exported": "to ONNX"})
    assert best(results).download(tmp_path / "copy").joinpath(".metadata.json").exists()
    (tmp_path / "sweep/best/model.onnx").write_text("mine")
    sweep(tmp_path, [[2]], keep_best())
    assert (tmp_path / "sweep/user-files/best/model.onnx").read_text() == "mine"
    assert any("model.onnx" in line and "moved" in line for line in said())
    with pytest.raises(ValueError, match="inside a best/ folder"):
        sweep(tmp_path, [[3]], keep_best(mirror=tmp_path / "sweep/best/mirror"))


def test_an_evaluation_that_rllib_repeats_is_no_score(tmp_path):
    curve = [{"evaluation": {"return": value}} for value in (0, 0, 5, 5, 5, 1)]
    stop = GlobalThreshold("evaluation/return", 5, mode="max", confirm=2)
    policy = KeepBest("evaluation/return", "max", k=3, recovery_iterations=1)
    results = sweep(tmp_path, [curve], policy, config={"evaluation_interval": 3}, stop=stop)
    assert [saved.iteration for saved in ranking(results)] == [3, 6]
    assert stop_reason(results) is None


@pytest.mark.quick
def test_scores_and_checkpoints_in_separate_reports_are_kept_and_explained(tmp_path, said):
    def train(config):
        for step, score in enumerate([1, 3, 2]):
            tune.report({"score": score})
            with tempfile.TemporaryDirectory() as folder:
                write_model(folder, {}, "t", step)
                tune.report({}, checkpoint=tune.Checkpoint.from_directory(folder))

    results = sweep(tmp_path, None, keep_best(), trainable=train)
    assert len(on_disk(results.experiment_path)) == 3
    assert "separate reports" in said()[0]
    with pytest.raises(NoCheckpointError, match=r"best score was 3.*tune\.report\(\{'score'"):
        best(results)


def test_with_no_checkpoint_the_error_names_the_best_result(tmp_path):
    def train(config):
        tune.report({"score": config["x"]})

    results = sweep(
        tmp_path, None, keep_best(), trainable=train, config={"x": tune.grid_search([4, 7])}
    )
    with pytest.raises(
        NoCheckpointError, match=r'was 7, in trial \w+_00001 .*\{"x": 7\}.*report\('
    ):
        best(results.experiment_path)


def test_a_metric_that_is_only_none_is_not_listed_as_present(tmp_path, said):
    sweep(tmp_path, [[{"score": None, "loss": 1}]], keep_best())
    assert said()[0].endswith("no result has a value for 'score'. Results have: loss.")


def test_a_vanished_trial_folder_holds_up_no_other_trials_deletes(tmp_path):
    class Remover(tune.Callback):
        def on_trial_start(self, iteration, trials, trial, **info):
            if trial is not trials[0]:
                shutil.rmtree(trials[0].path, ignore_errors=True)

    results = sweep(tmp_path, [[1, 2], [3, 4, 5]], keep_best(), Remover())
    assert on_disk(results.experiment_path) == {best(results).path}
