"""Choose a learning rate by the mean of three folds, and keep that rate's three models."""

import digits
import torch
from ray import tune
from ray.tune.search import BasicVariantGenerator

from tune_policies import KeepBest, groups, report
from tune_policies.integrations.torch import State, load_best

FOLDS = 3


def split(fold):
    images, labels = digits.load()[0]
    held_out = torch.arange(len(labels)) % FOLDS == fold
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def train(config):
    training, validation = split(config["fold"])
    model = digits.convnet()
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.8)
    state = State(model=model, optimizer=optimizer)
    for _ in range(state.resume(), 12):
        digits.train_epoch(model, optimizer, training)
        report({"accuracy": digits.accuracy(model, validation)}, snapshot=state.snapshot)


def main():
    policy = KeepBest("accuracy", "max", over="fold", repeats=FOLDS, hold_seconds=60)
    results = tune.Tuner(
        train,
        param_space={"lr": tune.loguniform(0.003, 0.2), "fold": tune.grid_search(range(FOLDS))},
        tune_config=tune.TuneConfig(
            num_samples=3,
            # Without this, each fold would get a learning rate of its own.
            search_alg=BasicVariantGenerator(constant_grid_search=True),
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(callbacks=[policy], verbose=0),
    ).fit()

    group = groups(results)[0]
    print(f"Best group: {group.config}, mean accuracy {group.mean:.4f} +- {group.std:.4f}")
    for member in group.members:
        load_best(member, model := digits.convnet())
        again = digits.accuracy(model, split(member.config["fold"])[1])
        print(f"Recorded accuracy {member.score:.4f}, scored again {again:.4f}")


if __name__ == "__main__":
    main()
