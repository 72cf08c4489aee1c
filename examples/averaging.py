"""Average the five best checkpoints of each trial, and score that on digits that chose nothing."""

from statistics import mean

import digits
import torch
from ray import tune

from tune_policies import KeepBest, ranking, report
from tune_policies.integrations.torch import State, average, load_best


def load():
    """Half of the held-out digits rank the checkpoints. The other half is the test."""
    training, (images, labels) = digits.load()
    return training, (images[::2], labels[::2]), (images[1::2], labels[1::2])


def train(config):
    torch.manual_seed(config["seed"])
    training, validation, _ = load()
    model = digits.convnet()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.15, momentum=0.8)
    state = State(model=model)
    for _ in range(20):
        digits.train_epoch(model, optimizer, training)
        report({"accuracy": digits.accuracy(model, validation)}, snapshot=state.snapshot)


def main():
    results = tune.Tuner(
        train,
        param_space={"seed": tune.grid_search(range(8))},
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(
            callbacks=[KeepBest("accuracy", "max", k=5, hold_seconds=60)], verbose=0
        ),
    ).fit()

    (_, validation, test), model = load(), digits.convnet()

    def tested(state):
        model.load_state_dict(state)
        return digits.accuracy(model, test)

    tops = [ranking(result)[:5] for result in results]
    print(f"Test accuracy, mean of {len(tops)} trials:")
    print(f"  the best checkpoint:      {mean(tested(average(top[:1])) for top in tops):.4f}")
    print(f"  the average of the top 5: {mean(tested(average(top)) for top in tops):.4f}")
    print(f"The average of the trials' bests: {tested(average(top[0] for top in tops)):.4f}")
    saved = load_best(results, model)
    again = digits.accuracy(model, validation)
    print(f"Recorded accuracy {saved.score:.4f}, scored again {again:.4f}")


if __name__ == "__main__":
    main()
