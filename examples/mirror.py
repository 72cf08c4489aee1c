"""Mirror the best while training, then load it from there as another machine would.

    python examples/mirror.py s3://your-bucket/digits

A local folder works too. S3 needs the `s3` extra and your usual AWS settings.
"""

import argparse

import digits
from asha_optuna import train
from ray import tune

from tune_policies import KeepBest
from tune_policies.integrations.torch import load_best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination")
    destination = parser.parse_args().destination

    policy = KeepBest("accuracy", "max", scope="experiment", mirror=destination)
    tune.Tuner(
        train,
        param_space={"lr": tune.grid_search([0.003, 0.03, 0.1])},
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(callbacks=[policy], verbose=0),
    ).fit()

    model = digits.convnet()
    winner = load_best(destination, model)
    again = digits.accuracy(model, digits.load()[1])
    print(f"Recorded accuracy {winner.score:.4f}, scored again {again:.4f}, from {winner.path}")


if __name__ == "__main__":
    main()
