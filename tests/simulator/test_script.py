"""The scripted Tune gives the core every order of events that real sweeps give it."""

from collections import defaultdict
from itertools import pairwise

import pytest
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from tune_policies import GlobalThreshold, KeepBest
from tune_policies.core.core import Core

from simulator.run import simulate
from support.sweeps import sweep
from support.trainables import Climber, Replay, climb_gated

pytestmark = pytest.mark.any_ray


@pytest.fixture
def orders(monkeypatch):
    """Gives each pair of events that followed one another in one trial, since it was last asked."""
    seen = defaultdict(lambda: ["new"])

    def watch(event, real):
        def method(self, trial, *arguments, **options):
            seen[self, getattr(trial, "folder", trial)].append(event)
            return real(self, trial, *arguments, **options)

        monkeypatch.setattr(Core, event, method)

    for event in ("started", "result", "saved", "gave_up", "returned", "completing"):
        watch(event, getattr(Core, event))

    def take():
        found = {pair for events in seen.values() for pair in pairwise(events)}
        seen.clear()
        return found

    return take


def test_real_sweeps_take_no_turn_that_the_script_lacks(ray_cluster, tmp_path, orders):
    for seed in range(250):
        simulate(seed)
    scripted = orders()
    for name, trainable in (("a", Climber), ("b", climb_gated)):
        scheduler = PopulationBasedTraining(
            "training_iteration",
            perturbation_interval=2,
            quantile_fraction=0.5,
            custom_explore_fn=dict,
            synch=trainable is Climber,
        )
        tuning = {
            "scheduler": scheduler,
            "metric": "score",
            "mode": "max",
            "max_concurrent_trials": None,
        }
        config, stop = {"rate": tune.grid_search([1, 2, 3])}, {"training_iteration": 5}
        sweep(
            tmp_path,
            None,
            KeepBest(),
            trainable=trainable,
            config=config,
            tuning=tuning,
            stop=stop,
            name=name,
        )
    curve = [1, {"score": 0, "die_once": str(tmp_path / "died")}, 9, 0]
    retry, stop = tune.FailureConfig(max_failures=1), GlobalThreshold("score", 9, mode="max")
    sweep(
        tmp_path,
        [curve],
        KeepBest("score", "max"),
        trainable=Replay,
        failure_config=retry,
        stop=stop,
    )
    real = orders()
    assert {("saved", "started"), ("gave_up", "started"), ("saved", "completing")} <= real
    assert real - scripted == set()
