"""A sweep to run each night. It replaces the served model only with one that passes a check.

    python examples/nightly.py s3://your-bucket/digits

A local folder works too. S3 needs the `s3` extra and your usual AWS settings. `reader.py` is the
other side, and `tune-policies history` and `promote` are the way back.
"""

import argparse
from datetime import datetime

import digits
from asha_optuna import train
from ray import tune

from tune_policies import KeepBest, Mirror, NoCheckpointError, best, promote, ranking
from tune_policies.integrations.torch import load_best


def announce(saved, final):
    if final:
        print(f"Tonight's best: {saved.score:.4f}, with {saved.config}")


def check(saved):
    """Score the files themselves. Give yours data that no sweep has seen."""
    load_best(saved, model := digits.convnet())
    return digits.accuracy(model, digits.load()[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination")
    destination = parser.parse_args().destination

    mirror = Mirror(destination, promote="never", k=3, keep_runs=7)
    policy = KeepBest("accuracy", "max", scope="experiment", mirror=mirror, on_best=announce)
    results = tune.Tuner(
        train,
        param_space={"lr": tune.loguniform(0.003, 0.2)},
        tune_config=tune.TuneConfig(num_samples=3, reuse_actors=True),
        run_config=tune.RunConfig(
            name=f"digits-{datetime.now():%Y-%m-%d-%H%M%S}", callbacks=[policy], verbose=0
        ),
    ).fit()

    candidate = max(ranking(results), key=check)
    try:
        current = best(mirror)
    except NoCheckpointError:
        current = None
    if current is None or check(candidate) > check(current) + 0.002:
        promote(candidate, mirror, replacing=current, note="passed the check")
    print(f"Being served: {best(mirror).score:.4f}")


if __name__ == "__main__":
    main()
