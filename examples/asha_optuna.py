"""A function under ASHA and Optuna that writes only the checkpoints that matter."""

import digits
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from tune_policies import KeepBest, check, report
from tune_policies.integrations.torch import State, load_best


def train(config):
    training, validation = digits.load()
    model = digits.convnet()
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.8)
    state = State(model=model, optimizer=optimizer)
    for _ in range(state.resume(), 20):
        digits.train_epoch(model, optimizer, training)
        report({"accuracy": digits.accuracy(model, validation)}, save=state.save)


def main():
    space = {"lr": tune.loguniform(0.001, 0.3)}
    check(train, space)
    results = tune.Tuner(
        train,
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="accuracy",
            mode="max",
            search_alg=OptunaSearch(),
            scheduler=ASHAScheduler(max_t=20, grace_period=2),
            num_samples=12,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(callbacks=[KeepBest(k=3, scope="experiment")], verbose=0),
    ).fit()

    model = digits.convnet()
    winner = load_best(results, model)
    again = digits.accuracy(model, digits.load()[1])
    print(f"Recorded accuracy {winner.score:.4f}, scored again {again:.4f}")


if __name__ == "__main__":
    main()
