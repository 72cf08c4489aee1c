import json
import time
from pathlib import Path

import pytest
from ray import tune
from ray.tune.schedulers import HyperBandScheduler

from tune_policies import GlobalPlateau, GlobalThreshold, KeepBest, best, stop_reason, winner

from support.sweeps import Seen, assert_sound, iterations_on_disk, sweep, traced
from support.trainables import Climber, Replay, read_model, replay_function, replay_gated

pytestmark = pytest.mark.usefixtures("ray_cluster")


class Exporting(Replay):
    def _export_model(self, formats, folder):
        Path(self.config["export"]).write_text(json.dumps([self.trial_id, self.iteration]))
        return {}


@pytest.mark.parametrize(("trainable", "mode"), [(Exporting, "min"), (replay_function, "max")])
def test_the_winner_is_saved_and_nothing_else_holds_up_the_end(tmp_path, trace, trainable, mode):
    sign, busy, export = 1 if mode == "max" else -1, str(tmp_path / "busy"), tmp_path / "export"
    winner = [{"score": sign * 0.2, "await": busy}, sign * 0.97, sign * 0.1]
    # Its second step ends only if the test has timed out.
    slow = [{"score": 0, "touch": busy}, {"score": 0, "await": str(tmp_path / "never")}]
    curves, seen = [winner, slow, *[[0]] * 198], Seen()

    analysis = tune.run(
        trainable,
        config={
            "curve": tune.grid_search(curves),
            "save_s": 1,
            "trace": str(trace),
            "export": str(export),
        },
        stop=GlobalThreshold("score", sign * 0.96, mode=mode),
        callbacks=[seen],
        export_formats=["model"] if trainable is Exporting else None,
        storage_path=str(tmp_path),
        verbose=0,
    )

    first, second = (trial.trial_id for trial in analysis.trials[:2])
    for loaded in (analysis, tune.ExperimentAnalysis(analysis.experiment_path)):
        result = tune.ResultGrid(loaded).get_best_result("score", mode)
        assert read_model(result.checkpoint.path) == {"trial_id": first, "iteration": 2}
    assert seen.completed == [first]
    assert set(traced(trace, "step")) == {first, second}
    assert {trial.status for trial in analysis.trials} == {"TERMINATED"}
    assert len([r for r in seen.results if r["trial_id"] == second]) == 1
    if trainable is Exporting:
        assert json.loads(export.read_text()) == [first, 2]
    reason = f"score reached {sign * 0.97} ({'>=' if sign > 0 else '<='} {sign * 0.96})"
    assert stop_reason(analysis) == f"{reason} in trial {first} at iteration 2"
    assert stop_reason(analysis.experiment_path) == stop_reason(analysis)


@pytest.mark.any_ray
@pytest.mark.quick
def test_another_trials_save_in_flight_lands(tmp_path):
    saving = tmp_path / "saving"

    class SlowSaver(Replay):
        def save_checkpoint(self, folder):
            if self.config["curve"][0] == 0.5:
                saving.touch()
                time.sleep(1.5)
            super().save_checkpoint(folder)

    results = sweep(
        tmp_path,
        [[0.5, 0.5], [{"score": 1, "await": str(saving)}, 1]],
        KeepBest("score", "max"),
        trainable=SlowSaver,
        tuning={"max_concurrent_trials": 2},
        stop=GlobalThreshold("score", 1, mode="max"),
    )
    assert [iterations_on_disk(result.path) for result in results] == [[1], [1]]
    assert_sound(results)


@pytest.mark.any_ray
def test_confirm_and_warmup_and_a_functions_last_result_counts_once(tmp_path):
    stop = GlobalThreshold("score", 1, mode="max", confirm=2, warmup=1)
    curves = [[1, 1, 0, 1], [0, 1, {"other": 0}, 1, 1], [1]]
    results = sweep(tmp_path, curves, trainable=replay_function, stop=stop)
    assert [result.metrics["training_iteration"] for result in results] == [4, 4]
    assert "2 times in a row" in stop_reason(results)


@pytest.mark.quick
def test_a_plateau_keeps_its_winner_and_starts_afresh_in_each_run(tmp_path):
    stop = GlobalPlateau("score", mode="min", patience=4)
    for name in ("first", "second"):
        results = sweep(tmp_path, [[3, 1, 2], [2, 2, 2, 0], [0]], stop=stop, name=name)
        assert [result.metrics["training_iteration"] for result in results] == [3, 3]
        assert read_model(results[0].checkpoint.path)["iteration"] == 2
        assert stop_reason(results) == "score did not improve on 1 in 4 scores"


@pytest.mark.quick
def test_a_union_shows_every_result_to_every_member(tmp_path):
    class Counting(tune.Stopper):
        calls = 0

        def __call__(self, trial_id, result):
            self.calls += 1
            return False

        def stop_all(self):
            return self.calls == 6

    counting = Counting()
    never = GlobalThreshold("score", 99, mode="max")
    stop = {"training_iteration": 3} | never | (lambda _, result: result["score"] < 0) | counting
    results = sweep(tmp_path, [[1] * 5, [-1] * 5, [1] * 5, [1]], stop=stop)
    assert [result.metrics["training_iteration"] for result in results] == [3, 1, 2]
    assert stop_reason(results) == "Counting ended the experiment"


@pytest.mark.parametrize("trainable", [Replay, replay_gated])
@pytest.mark.quick
def test_the_winner_stays_though_the_policy_watches_another_metric(tmp_path, trainable):
    curve = [{"acc": acc, "loss": loss} for acc, loss in [(1, 1), (2, 5), (9, 7), (9, 0)]]
    results = sweep(
        tmp_path,
        [curve],
        KeepBest("loss", "min", scope="experiment"),
        trainable=trainable,
        stop=GlobalThreshold("acc", 9, mode="max"),
        tuning={"time_budget_s": 1000},  # Tune then wraps the stopper in one of its own.
    )
    assert iterations_on_disk(results[0].path) == [1, 3]
    assert read_model(results[0].checkpoint.path)["iteration"] == 3
    assert_sound(results)


@pytest.mark.any_ray
def test_the_winner_completes_while_hyperband_has_others_paused(tmp_path):
    scheduler = HyperBandScheduler(metric="score", mode="max", max_t=9)
    results = sweep(
        tmp_path,
        None,
        KeepBest("score", "max", scope="experiment"),
        trainable=Climber,
        config={"rate": tune.grid_search([1] * 8 + [50])},
        tuning={"scheduler": scheduler, "max_concurrent_trials": None},
        stop=GlobalThreshold("score", 50, mode="max"),
    )
    assert best(results).score == 50
    assert_sound(results)


def test_a_winner_in_the_policys_warm_up_has_its_score(tmp_path):
    stop = GlobalThreshold("score", 5, mode="max")
    results = sweep(tmp_path, [[1, 6, 7]], KeepBest("score", "max", warmup=2), stop=stop)
    assert (winner(results).score, winner(results.experiment_path).iteration) == (6, 2)


def test_prune_spares_the_winner_of_a_run_with_no_policy(tmp_path, cli):
    curve = [{"score": score, "loss": loss} for score, loss in [(1, 1), (2, 2), (9, 3), (0, 0)]]
    stop, keep = GlobalThreshold("score", 9, mode="max"), {"checkpoint_frequency": 1}
    path = sweep(tmp_path, [curve], stop=stop, keep=keep).experiment_path
    pruned = cli("prune", path, "--metric=loss", "--mode=min", "--keep=1", "--delete", "--json")
    assert [row["iteration"] for row in pruned["delete"]] == [2]
    assert winner(path).iteration == 3


@pytest.mark.any_ray
def test_a_resumed_run_says_that_a_new_stop_rule_is_not_used(tmp_path, said):
    def run(limit, **options):
        stop = GlobalThreshold("score", 5, mode="max") | (lambda trial_id, result: False)
        stop |= {"training_iteration": limit}
        where = {"name": "sweep", "storage_path": str(tmp_path), "verbose": 0}
        tune.run(Replay, config={"curve": [1, 2]}, stop=stop, **where, **options)

    run(5)
    run(5, resume=True, callbacks=[KeepBest("score", "max")])
    assert not said()
    run(7, resume=True, callbacks=[KeepBest("score", "max")])
    [warning] = said()
    assert warning.index("7.0}") < warning.index("is not used") < warning.index("5.0}")
