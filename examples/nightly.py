"""A sweep to run each night. It replaces the served model only with a better one.

    python examples/nightly.py s3://your-bucket/digits

A local folder works too. S3 needs the `s3` extra and your usual AWS settings. `reader.py` is the
other side, and `tune-policies history` and `promote` are the way back.
"""

import argparse
from datetime import datetime

from asha_optuna import train
from ray import tune

from tune_policies import KeepBest, Mirror, best


def announce(saved, final):
    if final:
        print(f"Tonight's best: {saved.score:.4f}, with {saved.config}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination")
    destination = parser.parse_args().destination

    mirror = Mirror(destination, promote="better", keep_runs=7)
    policy = KeepBest("accuracy", "max", scope="experiment", mirror=mirror, on_best=announce)
    tune.Tuner(
        train,
        param_space={"lr": tune.loguniform(0.003, 0.2)},
        tune_config=tune.TuneConfig(num_samples=3, reuse_actors=True),
        run_config=tune.RunConfig(
            name=f"digits-{datetime.now():%Y-%m-%d-%H%M%S}", callbacks=[policy], verbose=0
        ),
    ).fit()
    print(f"Being served: {best(destination).score:.4f}")


if __name__ == "__main__":
    main()
