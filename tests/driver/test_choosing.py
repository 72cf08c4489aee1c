"""Groups, ties, a share for each trial, a byte budget, and two thresholds at once."""

import math
from pathlib import Path

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from ray.tune.search import BasicVariantGenerator, Repeater, Searcher

from tune_policies import (
    CheckpointPolicy,
    GlobalPlateau,
    GlobalThreshold,
    KeepBest,
    Mirror,
    NoCheckpointError,
    TopK,
    TrialPatience,
    best,
    groups,
    ranking,
    stop_reason,
    table,
    winner,
)

from support.sweeps import Seen, assert_sound, iterations_on_disk, on_disk, sweep, traced
from support.trainables import Replay, Snapshotting, read_model, replay_gated

pytestmark = pytest.mark.usefixtures("ray_cluster")

PEAKS = {"A": [0.99, 0.50, 0.51], "B": [0.80, 0.81, 0.82]}


class Fold(Replay):
    def step(self):
        fold = self.config.get("fold", self.config.get("__trial_index__"))
        fails = (self.config["name"], fold, self.iteration) == (
            "B",
            2,
            1,
        ) and "fail_once" in self.config
        if fails and not (marker := Path(self.config["fail_once"])).exists():
            marker.touch()
            raise RuntimeError("a planned failure")
        peak = PEAKS[self.config["name"]][fold]
        return {"score": [0.1, peak, 0.2][self.iteration], "done": self.iteration == 2}


def fold_function(config):
    replay_gated({"curve": [0.1, PEAKS[config["name"]][config["fold"]], 0.2]})


def cross_validate(
    tmp_path, trainable=Fold, names="AB", folds_first=False, config=None, tuning=None, **options
):
    keys = ["name", "fold"]
    pairs = [(name, fold) for name in names for fold in range(3)]
    points = [
        dict(zip(keys, pair, strict=True))
        for pair in sorted(pairs, key=lambda p: p[1] * folds_first)
    ]
    space = {"name": tune.choice("AB"), "fold": tune.randint(0, 3), **(config or {})}
    tuning = {
        "search_alg": BasicVariantGenerator(points, max_concurrent=1),
        "num_samples": 6,
        "max_concurrent_trials": None,
        **(tuning or {}),
    }
    policy = KeepBest("score", "max", **{"over": "fold", "repeats": 3, **options})
    return sweep(tmp_path, None, policy, trainable=trainable, config=space, tuning=tuning)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"folds_first": True, "hold_seconds": 600},
        {"trainable": fold_function, "names": "BA"},
    ],
)
def test_the_best_group_wins_and_not_the_luckiest_fold(tmp_path, cli, options):
    results = cross_validate(tmp_path, mirror=tmp_path / "mirror", **options)
    for source in (results, tmp_path / "mirror"):
        [group] = groups(source)
        assert (group.config, group.mean, group.std) == (
            {"name": "B"},
            pytest.approx(0.81),
            pytest.approx(0.01),
        )
        assert [member.score for member in group.members] == [0.82, 0.81, 0.80]
        assert best(source).score == 0.82
    # A function that leads by last score also keeps what it saved as it ended.
    assert len(on_disk(results.experiment_path)) == 3 + ("trainable" in options)
    assert "mean 0.81, 3 of 3 trials" in cli("best", results.experiment_path)
    assert_sound(results)


@pytest.mark.quick
def test_a_group_is_of_the_trials_own_configs(tmp_path, cli):
    def train(config):
        fold, config["seen"] = config.pop("fold"), tune.get_context().get_trial_id()
        replay_gated({"curve": [config["scores"]()[fold]]})

    grid = [lambda: [0.9, 0.1], lambda: [0.6, 0.7]]
    config = {"scores": tune.grid_search(grid), "fold": tune.grid_search([0, 1])}
    policy = KeepBest("score", "max", over="fold", repeats=2, mirror=tmp_path / "mirror")
    results = sweep(tmp_path, None, policy, trainable=train, config=config)
    for source in (results, tmp_path / "mirror"):
        assert [[m.score for m in group.members] for group in groups(source)] == [[0.7, 0.6]]
    assert best(results).config["scores"]() == [0.6, 0.7]
    replayed = cli("replay", results.experiment_path, "--over=fold", "--repeats=2", "--json")
    assert replayed["replayed"]["best"]["score"] == 0.7


def test_folds_that_a_scheduler_or_stopper_cuts_short_are_warned_of_and_marked(tmp_path, cli, said):
    def train(config):
        replay_gated(
            {"curve": [[5, 5, 5, 5, 5], [1, 1, 1, 1], [6, 6, 6], [7, 9, 0]][config["fold"]]}
        )

    results = sweep(
        tmp_path,
        None,
        KeepBest("score", "max", over="fold", repeats=4),
        trainable=train,
        config={"fold": tune.grid_search([0, 1, 2, 3])},
        tuning={"scheduler": ASHAScheduler("training_iteration", "score", "max", 4, 1, 2)},
        stop=GlobalThreshold("score", 9, mode="max"),
    )
    scheduler, stopper = said()
    assert "AsyncHyperBandScheduler stops each trial by its own score" in scheduler
    assert "one fold can end the run" in stopper
    frame = table(results)
    assert sorted(frame[frame["reasons"].str.contains("cut short")]["config/fold"]) == [1, 3]
    assert "4 of 4 trials, 2 cut short" in cli("ls", results.experiment_path)


def test_a_failed_attempt_does_not_stand_for_a_fold_that_was_run_again(tmp_path):
    def train(config):
        is_first = config["fold"] == 1 and not (tmp_path / "failed").exists()
        failure = {"score": 0, "fail_once": str(tmp_path / "failed")}
        replay_gated({"curve": [0.99, failure] if is_first else [0.5 + config["fold"] / 10]})

    policy = KeepBest("score", "max", over="fold", repeats=2)
    path = sweep(
        tmp_path, None, policy, trainable=train, config={"fold": tune.grid_search([0, 1])}
    ).experiment_path
    [group] = groups(tune.Tuner.restore(path, train, restart_errored=True).fit())
    assert ([member.score for member in group.members], group.full) == ([0.6, 0.5], True)
    assert best(path).score == 0.6


def test_groups_through_repeater(tmp_path):
    class Names(Searcher):
        names = "AB"

        def suggest(self, trial_id):
            name, self.names = self.names[:1], self.names[1:]
            return {"name": name} if name else Searcher.FINISHED

        def on_trial_complete(self, trial_id, result=None, error=False):
            pass

    tuning = {
        "search_alg": Repeater(Names("score", "max"), 3),
        "num_samples": 6,
        "max_concurrent_trials": None,
    }
    policy = KeepBest("score", "max", over="__trial_index__", repeats=3)
    results = sweep(tmp_path, None, policy, trainable=Fold, tuning=tuning)
    assert [saved.score for saved in ranking(results)] == [0.82, 0.81, 0.80]


def test_a_failed_fold_leaves_its_group_unfinished_until_a_restore(tmp_path, cli, said):
    results = cross_validate(tmp_path, config={"fail_once": str(tmp_path / "failed")})
    assert [(group.config["name"], group.full) for group in groups(results)] == [
        ("A", True),
        ("B", False),
    ]
    assert "1 group did not fill" in said()[-1]
    assert "unfinished" in cli("ls", results.experiment_path)
    results = tune.Tuner.restore(results.experiment_path, Fold, resume_errored=True).fit()
    assert [saved.score for saved in ranking(results)] == [0.82, 0.81, 0.80]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"over": "flod"}, "Did you mean 'fold'?"),
        ({"config": {"lr": tune.uniform(0, 1)}}, "constant_grid_search"),
    ],
)
def test_when_no_group_can_fill_every_trials_best_stays(tmp_path, said, options, message):
    results = cross_validate(tmp_path, **options)
    [warning] = said()
    assert message in warning
    assert len(ranking(results)) == 6


@pytest.mark.parametrize(
    ("trainable", "hold", "tie_break", "step", "saves"),
    [
        (Replay, 0, "earliest", 1, 1),
        (Snapshotting, 600, "latest", 3, 1),
        (replay_gated, 0, ("loss", "min"), 2, 3),  # It also saves as it ends.
    ],
)
@pytest.mark.quick
def test_a_tie(tmp_path, trace, trainable, hold, tie_break, step, saves):
    curve = [{"score": 0.9, "loss": loss} for loss in (0.3, 0.1, 0.2)]
    policy = KeepBest("score", "max", scope="experiment", tie_break=tie_break, hold_seconds=hold)
    results = sweep(tmp_path, [curve], policy, trainable=trainable, config={"trace": str(trace)})
    assert read_model(best(results.experiment_path).path)["iteration"] == step
    assert len(traced(trace, "save")) == saves


@pytest.mark.quick
def test_per_trial_gives_three_different_models(tmp_path):
    mirror = Mirror(tmp_path / "mirror", k=3)
    policy = KeepBest("score", "max", k=3, scope="experiment", per_trial=1, mirror=mirror)
    results = sweep(tmp_path, [[1], [7, 8, 9], [3, 2], [4]], policy, trainable=replay_gated)
    for source in (results, tmp_path / "mirror"):
        assert [saved.score for saved in ranking(source)] == [9, 4, 3]
    frame = table(results)
    assert list(frame["score"]) == [9, 4, 3]
    assert list(frame["config/curve"]) == [[7, 8, 9], [4], [3, 2]]


@pytest.mark.quick
def test_a_byte_budget_leaves_the_best_that_fit(tmp_path, cli):
    most = []

    class Watch(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            most.append(len(on_disk(tmp_path / "sweep")))

    policy = KeepBest("score", "max", k=10, scope="experiment", max_bytes="3.5MB")
    curves = [[1, 5, 2, 8], [3, 4, 6, 9]]
    results = sweep(
        tmp_path,
        curves,
        policy,
        Watch(),
        config={"megabytes": 1, "step_s": 0.1},
    )
    assert [saved.score for saved in ranking(results)] == [9, 8, 6]
    assert max(most) <= 3 + 3  # A resume point, and two on their way in or out.
    assert "3 checkpoints, 4.0 MB with the copies in best/" in cli("ls", results.experiment_path)
    assert_sound(results)


def test_the_best_stays_over_a_budget_with_a_warning(tmp_path, said):
    results = sweep(tmp_path, [[1, 5, 2]], KeepBest("score", "max", k=3, max_bytes=10))
    assert iterations_on_disk(results[0].path) == [2]
    assert "over max_bytes (10 B)" in said()[0]


@pytest.mark.parametrize("trainable", [Replay, replay_gated])
def test_two_thresholds_must_hold_in_one_result(tmp_path, trainable):
    def run(name, *pairs):
        curve = [{"score": score, "latency": latency} for score, latency in pairs]
        stop = GlobalThreshold("score", 5, mode="max") & GlobalThreshold("latency", 20, mode="min")
        policy = KeepBest("score", "max", scope="experiment")
        return sweep(tmp_path, [curve], policy, trainable=trainable, stop=stop, name=name)

    results = run("never together", (1, 30), (9, 30), (1, 30), (1, 10), (1, 30))
    assert (stop_reason(results), results[0].metrics["training_iteration"]) == (None, 5)
    with pytest.raises(NoCheckpointError, match="no winner"):
        winner(results)
    results = run("together", (9, 30), (6, 10), (7, 10))
    assert (best(results).score, winner(results).score) == (9, 6)
    assert read_model(winner(results.experiment_path).path)["iteration"] == 2
    assert "score reached 6 (>= 5) and latency reached 10 (<= 20) in trial" in stop_reason(results)


@pytest.mark.quick
def test_an_unclear_combination_is_refused(tmp_path):
    threshold = GlobalThreshold("a", 1, mode="max")
    for other in (GlobalPlateau("a", mode="max", patience=1), {"training_iteration": 3}):
        with pytest.raises(ValueError, match=r"Use \| to stop when either holds"):
            threshold & other
    with pytest.raises(ValueError, match="Leave out per_trial"):
        CheckpointPolicy(
            "a", "max", keep=TopK(2, "experiment", per_trial=1), over="fold", repeats=2
        )
    pbt = PopulationBasedTraining(metric="score", mode="max", custom_explore_fn=dict)
    with pytest.raises(ValueError, match="which this scheduler changes"):
        cross_validate(tmp_path, tuning={"scheduler": pbt})


@pytest.mark.parametrize("trainable", [Replay, replay_gated])
def test_smoothing_goes_on_from_the_checkpoint_after_a_retry(tmp_path, trace, cli, trainable):
    curve = [0.1, 0.9, 0.1, 0.6, 0.7, {"score": 0.8, "fail_once": str(tmp_path / "failed")}]
    policy = KeepBest("score", "max", smooth=3, scope="experiment", mirror=tmp_path / "mirror")
    path = sweep(
        tmp_path, [curve], policy, trainable=trainable, config={"trace": str(trace)}
    ).experiment_path
    results = tune.Tuner.restore(path, trainable, resume_errored=True).fit()
    for saved in (best(results), best(tmp_path / "mirror")):
        assert (saved.iteration, saved.score, saved.mean) == (6, 0.8, pytest.approx(0.7))
    assert len(traced(trace, "save")) == 5
    assert cli("ls", path).split()[:2] == ["score", "mean"]


@pytest.mark.quick
def test_a_condition(tmp_path, trace, said):
    curve = [{"score": 0.9, "latency": 50}, {"score": 0.8, "latency": 20}]
    options = {"trainable": replay_gated, "config": {"trace": str(trace), "width": 8}}
    policy = KeepBest("score", "max", where=["latency <= 25", "config/width<9"])
    assert best(sweep(tmp_path, [curve], policy, **options)).score == 0.8
    assert (len(traced(trace, "save")), said()) == (1, [])
    results = sweep(tmp_path, [curve], KeepBest("score", "max", where="latency<10"), name="none")
    with pytest.raises(
        NoCheckpointError, match=r"The nearest had latency 20, in trial \w+ at iteration 2"
    ):
        best(results)


def test_the_front_of_a_search_on_two_metrics(tmp_path, trace, cli):
    from ray.tune.search.optuna import OptunaSearch

    def train(config):
        size = config["size"]
        curve = [
            {"score": size * n % 7 + size / 2, "latency": math.nan if n == 2 else size + n}
            for n in (1, 2, 3)
        ]
        replay_gated({**config, "curve": curve})

    goal, seen = (["score", "latency"], ["max", "min"]), Seen()
    results = sweep(
        tmp_path,
        None,
        KeepBest(*goal, scope="experiment", mirror=tmp_path / "mirror"),
        seen,
        trainable=train,
        config={"size": tune.randint(1, 30), "trace": str(trace)},
        tuning={"search_alg": OptunaSearch(metric=goal[0], mode=goal[1], seed=0), "num_samples": 8},
    )
    points = [(r["score"], r["latency"]) for r in seen.results if not math.isnan(r["latency"])]
    entered = [
        p
        for n, p in enumerate(points)
        if not any(q[0] >= p[0] and q[1] <= p[1] for q in points[:n])
    ]
    front = [
        p for p in entered if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points)
    ]
    assert len(traced(trace, "save")) == len(entered) > len(front) > 1
    for source in (results, tmp_path / "mirror"):
        assert [(s.score, s.metrics["latency"]) for s in ranking(source)] == sorted(
            front, reverse=True
        )
    assert cli("ls", results.experiment_path).split()[:2] == goal[0]
    assert cli("replay", results.experiment_path, "--scope=experiment", "--json")["replayed"][
        "writes"
    ] == len(entered)


def test_patience_ends_one_trial_and_carries_on_after_a_restore(tmp_path, cli):
    fails = {"score": 2, "fail_once": str(tmp_path / "failed")}
    curves, policy = [[9, 1, 1, fails, 1, 1, 1], [1, 2, 3, 4, 5, 6, 7]], KeepBest("score", "max")
    stop = TrialPatience("score", mode="max", patience=3) | {"training_iteration": 6}
    path = sweep(tmp_path, curves, policy, stop=stop).experiment_path
    results = tune.Tuner.restore(path, Replay, resume_errored=True).fit()
    assert sorted(result.metrics["training_iteration"] for result in results) == [4, 6]
    assert ([saved.score for saved in ranking(results)], stop_reason(results)) == ([9, 6], None)
    assert cli("replay", path, "--patience=1", "--json")["replayed"]["writes"] == 7


def test_a_plateau_of_trials(tmp_path):
    stop = GlobalPlateau("score", mode="max", patience=2, unit="trials", min_delta="10%")
    results = sweep(tmp_path, [[1, 10], [2, 2, 2], [10.5, 1], [99]], stop=stop)
    assert stop_reason(results) == "score did not improve on 10 by more than 10% in 2 trials"
    assert winner(results).score == 10.5
