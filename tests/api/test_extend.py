"""`extend`, on real Ray."""

import logging
import shutil
from pathlib import Path
from unittest import mock

import numpy
import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler, PopulationBasedTraining
from ray.tune.search import BasicVariantGenerator

import tune_policies
from tune_policies import (
    GlobalThreshold,
    NoCheckpointError,
    TrialPatience,
    best,
    extend,
    plot,
    ranking,
    status,
    stop_reason,
    winner,
)

from support.bare_run import tree
from support.extensions import hyperopt, iterations, optuna, steps
from support.kills import configure, driver, restore
from support.sweeps import When, assert_sound
from support.trainables import Rising, rising
from support.waiting import until

pytestmark = pytest.mark.usefixtures("ray_cluster")
SLOW = pytest.mark.slow


@pytest.mark.any_ray
@pytest.mark.parametrize(
    ("trainable", "on_s3"),
    [
        (rising, False),
        (Rising, False),
        *(pytest.param(t, True, marks=SLOW) for t in (rising, Rising)),
    ],
)
def test_the_best_trials_train_on_and_then_more_are_drawn(
    first, tmp_path, trace, said, request, trainable, on_s3
):
    storage = request.getfixturevalue("bucket").storage_path if on_s3 else tmp_path
    results = first(trainable, policy={"k": 2, "mirror": tmp_path / "mirror"}, storage=storage)
    before = tree(tmp_path)
    tuner = extend(results, trainable, top=2, config={"epochs": 4})
    assert tree(tmp_path) == before
    results = tuner.fit()
    assert steps(trace) == iterations(results) == [2, 4, 4]
    assert [(s.score, s.config["epochs"]) for s in ranking(results) if s.config["rate"] != 2] == [
        (12, 4),
        (9, 4),
        (2, 2),
        (1, 2),
    ]

    place, mark, query = str(storage).partition("?")
    weakest = min(result.metrics["trial_id"] for result in results)
    results = extend(
        f"{place}/sweep{mark}{query}", trainable, top=[weakest], samples=1, config={"epochs": 5}
    ).fit()
    assert steps(trace) == iterations(results) == [5, 4, 4, 5, 5, 5]
    assert (best(results).score, best(tmp_path / "mirror").score, said()) == (15, 15, [])
    assert (status(results).state, status(results).trials) == ("finished", {"terminated": 6})
    if not on_s3:
        assert_sound(results)


@pytest.mark.parametrize("trainable", [rising, Rising])
def test_a_higher_goal_completes_the_trials_and_the_search(first, tmp_path, trace, trainable):
    stop = GlobalThreshold("score", 6)
    results = first(trainable, (1, 3, 2, 5, 4), config={"epochs": 3}, stop=stop)
    assert steps(trace) == [3, 2]
    for arguments, message in (
        ({"samples": 1}, "that rule would stop it again"),
        ({"stop": stop}, "is already met by trial"),
        ({"stop": GlobalThreshold("score", 0, mode="min")}, "Give both the same mode"),
    ):
        with pytest.raises(ValueError, match=message):
            extend(results, trainable, **arguments)

    results = extend(results, trainable, stop=GlobalThreshold("score", 10)).fit()
    assert (steps(trace), winner(results).score) == ([3, 3, 3, 2], 10)
    assert stop_reason(results).startswith("score reached 10")

    (tmp_path / "elsewhere").mkdir()
    shutil.move(tmp_path / "sweep", moved := tmp_path / "elsewhere/moved")
    results = extend(moved, trainable, stop=GlobalThreshold("score", 99)).fit()
    assert (steps(trace), stop_reason(results), best(moved).score) == ([3] * 5, None, 15)
    assert "stop" not in [text.get_text() for text in plot(results).legends[0].get_texts()]
    with pytest.raises(NoCheckpointError, match="no winner"):
        winner(results)
    assert tune.Tuner.restore(str(moved), trainable).fit().num_errors == 0
    assert steps(trace) == [3] * 5
    assert_sound(results)


def test_an_extension_that_does_worse_changes_no_best(first, tmp_path, cli):
    results = first(policy={"scope": "experiment", "mirror": tmp_path / "mirror"})
    before = best(results), tree(tmp_path / "sweep/best"), best(tmp_path / "mirror")
    promotions = cli("history", tmp_path / "mirror", "--log", "--json")
    results = extend(results, rising, top=1, samples=1, config={"epochs": 3, "rate": -1}).fit()
    assert (best(results), tree(tmp_path / "sweep/best"), best(tmp_path / "mirror")) == before
    assert cli("history", tmp_path / "mirror", "--log", "--json") == promotions
    assert_sound(results)


@pytest.mark.parametrize(
    "searcher",
    [
        lambda: None,
        lambda: BasicVariantGenerator(random_state=1),
        optuna,
        pytest.param(hyperopt, marks=SLOW),
    ],
    ids=["numpy's seed", "seeded", "optuna", "hyperopt"],
)
def test_no_sample_is_drawn_twice(first, caplog, searcher):
    numpy.random.seed(1)
    search = {"search_alg": searcher(), "num_samples": 2}
    results = first(config={"rate": tune.uniform(1, 2)}, tuning=search)
    numpy.random.seed(1)
    logging.getLogger("ray.tune.search").addHandler(caplog.handler)
    try:
        results = extend(results, rising, top=1, samples=2, config={"epochs": 3}).fit()
    finally:
        logging.getLogger("ray.tune.search").removeHandler(caplog.handler)
    assert len({result.config["rate"] for result in results}) == len(results) == 4
    assert sorted(iterations(results)) == [2, 3, 3, 3]
    assert "already finished" not in caplog.text
    if searcher is optuna:
        import pickle

        newest = max(Path(results.experiment_path).glob("searcher-state-*.pkl"))
        assert len(pickle.loads(newest.read_bytes())["_ot_study"].trials) == 4


def test_a_function_of_the_search_space_is_not_drawn_again(first):
    space = {"rate": tune.sample_from(lambda _: numpy.random.uniform(1, 2)), "epochs": 2}
    results = first(config=space)
    rate = results[0].config["rate"]
    with pytest.raises(ValueError, match="Pass it again as param_space"):
        extend(results, rising, samples=1)
    space["trace"] = results[0].config["trace"]
    results = extend(
        results, rising, top=1, samples=1, config={"epochs": 3}, param_space=space
    ).fit()
    rates = [result.config["rate"] for result in results]
    assert (iterations(results), rates[0], rates[1] != rate) == ([3, 3], rate, True)


@pytest.mark.quick
def test_asha_does_not_judge_the_chosen_trials_again(first, trace):
    scheduler = ASHAScheduler(max_t=2, grace_period=1, reduction_factor=2)
    results = first(Rising, (3, 1, 2), config={"epochs": 99}, tuning={"scheduler": scheduler})
    for arguments in ({}, {"config": {"epochs": 5}}, {"stop": GlobalThreshold("score", 99)}):
        with pytest.raises(ValueError, match="AsyncHyperBandScheduler's max_t does not apply"):
            extend(results, Rising, top=3, **arguments)
    results = extend(results, Rising, top=3, samples=1, stop={"training_iteration": 5}).fit()
    assert steps(trace)[:3] == [5, 5, 5]
    assert steps(trace)[3:] == [2, 1, 2]


@SLOW
def test_pbt_and_hyperband(first, trace):
    pbt = PopulationBasedTraining(
        "training_iteration", perturbation_interval=1, custom_explore_fn=dict, synch=True
    )
    together = {"max_concurrent_trials": None}
    results = first(rates=(1, 2), tuning={"scheduler": pbt, **together})
    with pytest.raises(ValueError, match="PopulationBasedTraining trains one population"):
        extend(results, rising, samples=1)
    results = extend(results, rising, top=1, config={"epochs": 4}).fit()
    assert (sorted(iterations(results)), best(results).score) == ([2, 4], 8)
    results = first(tuning={"scheduler": HyperBandScheduler(max_t=2), **together}, name="other")
    with pytest.raises(ValueError, match="state of HyperBandScheduler"):
        extend(results, rising, top=1, config={"epochs": 4})
    more = {"top": 1, "config": {"epochs": 9}, "scheduler": ASHAScheduler(max_t=4)}
    assert best(extend(results, rising, **more).fit()).iteration == 4


@pytest.mark.quick
def test_a_call_that_could_do_nothing_is_refused(first, tmp_path):
    stop = TrialPatience("score") | {"training_iteration": 3}
    results = first(
        policy={"scope": "experiment", "k": 3}, rates=(9, 1, 1), config={"epochs": 9}, stop=stop
    )
    no_metric = {"metric": None, "mode": None}
    plain = first(policy=False, rates=[1], name="plain", tuning=no_metric)
    before = tree(tmp_path)
    for source, arguments, message in (
        (results, {}, "Pass top= to train its best trials on"),
        (results, {"stop": {"training_iteration": 5}}, "no stopper of tune-policies cut it short"),
        (results, {"top": 3}, "only 1 trial kept a checkpoint.*k=3 with per_trial=1"),
        (results, {"top": 1, "config": {"epochs": 60}}, "the limit training_iteration=3"),
        (results, {"top": 1, "stop": lambda _, result: True}, "the limit of <lambda>"),
        (results, {"top": ["x"]}, "no trial has the id 'x'"),
        (results, {"top": results[1].metrics["trial_id"]}, "has no kept checkpoint"),
        (results, {"top": -1}, "top must be"),
        (results, {"samples": 1, "config": {"a": {"b": tune.uniform(0, 1)}}}, "no search space"),
        (results, {"samples": -1}, "Pass time_budget_s="),
        (results, {"samples": 1, "time_budget_s": 0}, "time_budget_s must be above 0"),
        (results, {"samples": 1, "start": "best"}, "Pass top= too"),
        (results, {"top": 1, "start": "last"}, "start must be 'newest' or 'best'"),
        (results, {"samples": 1, "scheduler": HyperBandScheduler()}, "got a HyperBandScheduler"),
        (results, {"samples": 1, "scheduler": ASHAScheduler(metric="a")}, "must be stated once"),
        (results, {"samples": 1, "param_space": results[0].config}, "has been trained already"),
        (results, {"resume_errored": True, "restart_errored": True}, "not both"),
        (plain, {"samples": 1}, "had no policy.*tune-policies run"),
        (tmp_path / "typo", {"samples": 1}, "has no tuner.pkl"),
    ):
        with pytest.raises(ValueError, match=message):
            extend(source, rising, **arguments)
    with pytest.raises(TypeError, match=r"no argument 'num_samples'.* samples, .* resume_errored"):
        extend(results, rising, num_samples=1)
    with (
        mock.patch("ray.util.client.ray.is_connected", lambda: True),
        pytest.raises(ValueError, match="cannot run under Ray Client"),
    ):
        extend(results, rising, samples=1)
    assert tree(tmp_path) == before


def test_a_function_that_starts_again_or_has_nothing_left_is_named(first, said):
    def train(config):
        for epoch in range(1, 3):
            tune_policies.report(
                {"score": epoch}, save=lambda folder: (folder / "w").write_text("w")
            )

    extend(first(train, [1]), train, top=1).fit()
    extend(first(rising, [1], name="done"), rising, top=1).fit()
    starts_again, nothing_left = said()
    assert "did not load the checkpoint" in starts_again
    assert "ended without a new result" in nothing_left


def test_a_running_experiment_is_refused(first, tmp_path):
    results, errors = first(rates=[1]), []
    early, running = (extend(results, rising, top=1, config={"epochs": 3}) for _ in range(2))

    def try_again():
        with pytest.raises(ValueError, match="is still running") as refused:
            extend(results, rising, samples=1)
        errors.append(refused)

    running._local_tuner._run_config.callbacks.append(When(bool, try_again))
    running.fit()
    with pytest.raises(ValueError, match="has changed since"):
        early.fit()
    assert (len(errors), status(results).state, best(results).score) == (1, "finished", 3)


@SLOW
@pytest.mark.parametrize(
    ("function", "at", "number"),
    [(True, 21, None), (False, 21, None), (False, 24, None), (True, 24, 4)],
)
def test_a_restore_carries_a_killed_extension_on(release, tmp_path, function, at, number):
    """`number` is that of the release which ran the sweep and started the extension."""
    source = number and release(number)
    settings = {"trials": 2, "slots": 1, "peak": [0, 3], "peak_score": 7, "function": function}
    with driver(
        tmp_path, "auto", source, policy={"scope": "trial", "recovery_iterations": 1}, **settings
    ) as process:
        assert process.wait(120) == 0
    more = {"top": 1, "samples": 1, "config": {"steps": 25}}
    with driver(tmp_path, 600, source, extend=more, hold=[[0, at]]):
        until((tmp_path / "held-0").exists)
        until(
            lambda: any(
                f'"iteration": {at - 1}' in m.read_text()
                for m in tmp_path.glob("sweep/*_00000_*/*/kept*")
            )
        )
    assert best(tmp_path / "sweep").score == 7
    results = restore(tmp_path, extend=None)
    assert iterations(results) == [25, 20, 25, 25]
    chosen = min(results, key=lambda result: result.metrics["trial_id"])
    assert chosen.metrics["iterations_since_restore"] == 26 - at
    assert_sound(results, killed=True)


@SLOW
@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_a_run_of_an_earlier_release(release, tmp_path, number):
    settings = {"trials": 3, "slots": 1, "peak": [1, 3], "peak_score": 7, "threshold": 7}
    with driver(tmp_path, "auto", release(number), function=number == 2, **settings) as process:
        assert process.wait(120) == 0
    configure(tmp_path, extend={"stop": {"training_iteration": 8}})
    results = restore(tmp_path)
    assert (iterations(results), best(results).score, stop_reason(results)) == ([20, 8, 8], 7, None)
    assert_sound(results)
