"""Stop at a threshold, extend to a higher one, and then give the best two trials more epochs."""

import digits
import torch
from ray import tune

from tune_policies import GlobalThreshold, KeepBest, best, extend, report, stop_reason
from tune_policies.integrations.torch import State, load_best


def train(config):
    training, validation = digits.load()
    model = digits.convnet()
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.8)
    state = State(model=model, optimizer=optimizer)
    for _ in range(state.resume(), config["epochs"]):  # An extension goes on from a checkpoint.
        digits.train_epoch(model, optimizer, training)
        report({"accuracy": digits.accuracy(model, validation)}, save=state.save)


def show(results):
    print(f"Best {best(results).score:.4f}. Stopped because {stop_reason(results) or 'all ended'}.")


def main():
    results = tune.Tuner(
        train,
        param_space={"lr": tune.grid_search([0.003, 0.005, 0.01]), "epochs": 10},
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(
            callbacks=[KeepBest("accuracy", "max")],
            stop=GlobalThreshold("accuracy", 0.3),
            verbose=0,
        ),
    ).fit()
    show(results)

    # The trials that the first threshold cut short go on, and those that it dropped start.
    results = extend(results, train, stop=GlobalThreshold("accuracy", 0.995)).fit()
    show(results)

    results = extend(results, train, top=2, config={"epochs": 20}).fit()
    show(results)

    saved = load_best(results, model := digits.convnet())
    again = digits.accuracy(model, digits.load()[1])
    print(f"Recorded accuracy {saved.score:.4f}, scored again {again:.4f}")


if __name__ == "__main__":
    main()
