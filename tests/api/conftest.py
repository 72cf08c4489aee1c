import pytest
from ray import tune

from tune_policies import KeepBest

from support.sweeps import sweep
from support.trainables import rising


@pytest.fixture
def first(tmp_path, trace):
    """Runs a sweep in which a trial's score is its rate times its epoch."""

    def run(
        trainable=rising,
        rates=(1, 3, 2),
        policy=None,
        config=None,
        tuning=None,
        storage=tmp_path,
        **run,
    ):
        space = {
            "rate": tune.grid_search(rates),
            "epochs": 2,
            "trace": str(trace),
            **(config or {}),
        }
        policies = [KeepBest("score", "max", **(policy or {}))] * (policy is not False)
        tuning = {"metric": "score", "mode": "max", **(tuning or {})}
        return sweep(
            storage, None, *policies, trainable=trainable, config=space, tuning=tuning, **run
        )

    return run
