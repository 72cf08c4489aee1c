"""Score the sweep's finalists again on fresh digits, and promote the one that does best on both."""

import tempfile

import digits
import torch
from ray import tune

from tune_policies import KeepBest, best, promote, ranking
from tune_policies.integrations.torch import State, load_best


def load():
    """Half of the held-out digits rank the checkpoints. The sweep never sees the other half."""
    training, (images, labels) = digits.load()
    return training, (images[::2], labels[::2]), (images[1::2], labels[1::2])


def train(config):
    """It reports a checkpoint at every epoch, so that the trial's newest is its last."""
    training, validation, _ = load()
    model = digits.convnet()
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.8)
    for _ in range(10):
        digits.train_epoch(model, optimizer, training)
        with tempfile.TemporaryDirectory() as folder:
            State(model=model).save(folder)
            metrics = {"accuracy": digits.accuracy(model, validation)}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def finalists(results):
    """The top five of the trials' bests, and the top five of their newest checkpoints."""
    kept = ranking(results)
    bests = {saved.trial_id: saved for saved in reversed(kept)}
    newest = {saved.trial_id: saved for saved in sorted(kept, key=lambda saved: saved.iteration)}
    for kind in (bests, newest):
        yield from [saved for saved in kept if saved is kind[saved.trial_id]][:5]


def main():
    results = tune.Tuner(
        train,
        param_space={"lr": tune.loguniform(0.02, 0.3)},
        tune_config=tune.TuneConfig(num_samples=8, reuse_actors=True),
        run_config=tune.RunConfig(callbacks=[KeepBest("accuracy", "max")], verbose=0),
    ).fit()
    (_, validation, fresh), model = load(), digits.convnet()

    def on_both_sets(saved):
        load_best(saved, model)
        return (saved.score + digits.accuracy(model, fresh)) / 2  # The sets are equally large.

    chosen = max(finalists(results), key=on_both_sets)
    for name, saved in (("The plain best", best(results)), ("The chosen one", chosen)):
        print(f"{name} has {on_both_sets(saved):.4f} on both sets.")
    promote(chosen, "served-digits", note="chosen by the validation set and a fresh one")

    served = load_best("served-digits", model)
    again = digits.accuracy(model, validation)
    print(f"Recorded accuracy {served.score:.4f}, scored again {again:.4f}")


if __name__ == "__main__":
    main()
