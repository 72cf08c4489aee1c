"""What the tests of `extend` share."""

from collections import Counter

from support.sweeps import traced


def steps(trace):
    """How many steps each trial has trained, in the order of their starts."""
    return list(Counter(traced(trace, "step")).values())


def iterations(results):
    return [
        r.metrics["training_iteration"]
        for r in sorted(results, key=lambda r: r.metrics["trial_id"])
    ]


def optuna():
    from ray.tune.search.optuna import OptunaSearch

    return OptunaSearch(seed=1)


def hyperopt():
    from ray.tune.search.hyperopt import HyperOptSearch

    return HyperOptSearch(random_state_seed=1, n_initial_points=2)
