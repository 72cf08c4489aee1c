import os

import pytest
from ray import tune

from tune_policies import (
    GlobalThreshold,
    KeepBest,
    NoCheckpointError,
    best,
)
from tune_policies.ray_compat import checks

from support.sweeps import iterations_on_disk, sweep, traced
from support.trainables import Replay, replay_function, take_step, write_model

pytestmark = pytest.mark.usefixtures("ray_cluster")


class CannotSave(Replay):
    save_checkpoint = tune.Trainable.save_checkpoint


@pytest.mark.parametrize(
    ("trainable", "policies", "message"),
    [
        (CannotSave, [KeepBest("score", "max")], r"CannotSave has no save_checkpoint\(\). Add it"),
        (Replay, [KeepBest()], r"Pass them, as in KeepBest\('accuracy', 'max'\)"),
        (Replay, [KeepBest("score")], "Pass mode='max' or mode='min'"),
        (Replay, [KeepBest("score", "max"), KeepBest("score", "min")], "need the same mode"),
    ],
)
@pytest.mark.quick
def test_an_unusable_script_fails_before_training(tmp_path, trace, trainable, policies, message):
    with pytest.raises(ValueError, match=message):
        sweep(tmp_path, [[1]], *policies, trainable=trainable, config={"trace": str(trace)})
    assert traced(trace, "step") == []


def test_a_trial_cannot_take_the_folder_of_the_best(tmp_path, trace):
    tuning, config = {"trial_dirname_creator": lambda trial: "Best"}, {"trace": str(trace)}
    with pytest.raises(ValueError, match="Have trial_dirname_creator add the trial's id"):
        sweep(tmp_path, [[1]], KeepBest("score", "max"), tuning=tuning, config=config)
    assert traced(trace, "step") == []


@pytest.mark.quick
def test_a_ray_whose_private_parts_have_changed_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(checks._NEEDED, "controller", "_storage.renamed")
    for plugin in (
        {"callbacks": [KeepBest("a", "max")]},
        {"stop": GlobalThreshold("a", 1, mode="max")},
    ):
        with pytest.raises(RuntimeError, match=r"has no _storage\.renamed\. Upgrade tune-policies"):
            tune.run(Replay, config={"curve": [1]}, storage_path=str(tmp_path), verbose=0, **plugin)


def test_a_stopper_alone_does_not_fail_a_class_that_cannot_save(tmp_path, said):
    stop = GlobalThreshold("score", 2, mode="max")
    results = sweep(tmp_path, [[1, 2, 3]], trainable=CannotSave, stop=stop)
    assert (results.num_errors, results[0].metrics["score"]) == (0, 2)
    [message] = said()
    assert "has no save_checkpoint()" in message


@pytest.mark.quick
def test_a_function_that_reports_no_checkpoint(tmp_path, said):
    def train(config):
        for score in config["curve"]:
            tune.report({"score": score})

    results = sweep(tmp_path, [[1, 2], [3]], KeepBest("score", "max"), trainable=train)
    [message] = said()
    assert "reports no checkpoint" in message
    assert "tune_policies.report(metrics, save=" in message
    with pytest.raises(NoCheckpointError, match="no checkpoint with a score for 'score'"):
        best(results)


def test_a_best_that_a_function_did_not_save_raises_no_bar_and_is_reported(tmp_path, said):
    def train(config):
        trial_id = tune.get_context().get_trial_id()
        for index in range(3):
            write_model(".", config, trial_id, index + 1)
            checkpoint = None if index == 1 else tune.Checkpoint.from_directory(os.getcwd())
            tune.report(take_step(config, trial_id, index), checkpoint=checkpoint)

    results = sweep(tmp_path, [[1, 9, 2]], KeepBest("score", "max"), trainable=train)
    assert best(results).score == 2
    [message] = said()
    assert "The best score, 9 in trial" in message
    assert "at iteration 2, has no checkpoint" in message


@pytest.mark.quick
def test_a_misspelt_metric_gets_one_message_and_costs_no_checkpoint(tmp_path, said):
    curve = [{"val": {"acc": 1}, "loss": 2, "epoch": 0}] * 2
    results = sweep(
        tmp_path,
        [curve, curve],
        KeepBest("val_acc", "max", scope="experiment"),
        trainable=replay_function,
        stop=GlobalThreshold("val_acc", 1, mode="max"),
    )
    assert said() == [
        "KeepBest: no result has 'val_acc'. Did you mean 'val/acc'? "
        "Results have: epoch, loss, val/acc."
    ]
    assert [iterations_on_disk(result.path) for result in results] == [[1, 2], [1, 2]]


def test_a_value_that_is_no_number_gets_one_message(tmp_path, said):
    results = sweep(tmp_path, [["0.9", [1, 2], 0.5]], KeepBest("score", "max"))
    [message] = said()
    assert "'score' is a str ('0.9'), which is not a score" in message
    assert best(results).score == 0.5
