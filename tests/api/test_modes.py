"""A plugin's mode agrees with the script's, or comes from it."""

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import ConcurrencyLimiter

from tune_policies import GlobalPlateau, GlobalThreshold, KeepBest, TrialPatience, winner

from support.sweeps import sweep, traced

pytestmark = pytest.mark.usefixtures("ray_cluster")


def settings(place):
    from ray.tune.search.optuna import OptunaSearch

    goal = {"metric": "score", "mode": "max"}
    front = {"metric": ["loss", "score"], "mode": ["min", "max"]}
    return {
        "TuneConfig": {"tuning": goal},
        "CheckpointConfig": {"keep": {"checkpoint_score_attribute": "score"}},
        "AsyncHyperBandScheduler": {"tuning": {"scheduler": ASHAScheduler(**goal)}},
        "OptunaSearch": {"tuning": {"search_alg": ConcurrencyLimiter(OptunaSearch(**front), 1)}},
    }[place]


@pytest.mark.parametrize(
    ("plugin", "place"),
    [
        (KeepBest("score", "min"), "TuneConfig"),
        (KeepBest("score", "min"), "CheckpointConfig"),
        (KeepBest("score", "min"), "OptunaSearch"),
        (KeepBest(["loss", "score"], ["min", "min"]), "OptunaSearch"),
        pytest.param(
            KeepBest("score", "min"), "AsyncHyperBandScheduler", marks=pytest.mark.any_ray
        ),
        (GlobalThreshold("score", 1, mode="min"), "TuneConfig"),
        (TrialPatience("score", mode="min") | {"training_iteration": 1}, "TuneConfig"),
    ],
)
def test_the_opposite_mode_is_refused_before_training(tmp_path, trace, plugin, place):
    policies, stop = ([plugin], None) if isinstance(plugin, KeepBest) else ([], plugin)
    config = {"trace": str(trace), "curve": [1], "lr": tune.uniform(0, 1)}
    with pytest.raises(ValueError, match=f"mode='min' for 'score', but the script's {place} has"):
        sweep(tmp_path, None, *policies, config=config, stop=stop, **settings(place))
    assert traced(trace, "step") == []
    assert not (tmp_path / "sweep/policies").exists()


def test_a_stopper_takes_its_mode_from_each_script_or_policy_anew(tmp_path):
    stop = GlobalThreshold("score", 5) | GlobalPlateau("score", patience=9) | TrialPatience("score")
    falling = sweep(tmp_path / "a", [[7, 4, 1]], KeepBest("score", "min"), stop=stop)
    rising = sweep(tmp_path / "b", [[4, 7, 9]], stop=stop, **settings("AsyncHyperBandScheduler"))
    assert (winner(falling).score, winner(rising).score) == (4, 7)
    with pytest.raises(ValueError, match="does not say whether more 'score' is better"):
        sweep(tmp_path / "c", [[1]], stop=stop)
