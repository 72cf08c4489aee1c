"""Which checkpoint tests best: the real rules, replayed on sweeps of small nets."""

import numpy as np
from measure import table
from sklearn.datasets import load_breast_cancer, load_digits

from tune_policies.api.replay.events import Event
from tune_policies.api.replay.player import Player
from tune_policies.api.settings import KeepBestSettings
from tune_policies.core.records.types import ranked
from tune_policies.core.rules.script import Script

NETS, EPOCHS, WIDTH, BATCH = 16, 40, 32, 50
# The sizes of the training set and of the two validation sets. What is left after a second set of
# the larger size is the test set.
DATA = {
    "digits": (load_digits, 400, (100, 400)),
    "breast cancer": (load_breast_cancer, 100, (40, 120)),
}
RULES = {
    "tie_break by loss": {"tie_break": ("loss", "min")},
    "smooth=5": {"smooth": 5},
}


def train(x, y, training, chance):
    """Yields, after each epoch, every net's log-probabilities for every example."""
    classes, rate = y.max() + 1, 10 ** chance.uniform(-2.5, -0.5, (NETS, 1, 1)).astype("float32")
    shapes = [(x.shape[1], WIDTH), (1, WIDTH), (WIDTH, classes), (1, classes)]
    weights = [
        (chance.normal(size=(NETS, *s)) * (s[0] > 1) / np.sqrt(s[0])).astype("float32")
        for s in shapes
    ]
    speeds = [np.zeros_like(one) for one in weights]

    def forward(rows):
        hidden = np.maximum(rows @ weights[0] + weights[1], 0)
        out = hidden @ weights[2] + weights[3]
        out -= out.max(2, keepdims=True)
        return hidden, out - np.log(np.exp(out).sum(2, keepdims=True))

    for _ in range(EPOCHS):
        for batch in chance.permutation(training).reshape(-1, BATCH):
            hidden, logs = forward(x[batch])
            error = (np.exp(logs) - np.eye(classes, dtype="float32")[y[batch]]) / BATCH
            back = error @ weights[2].transpose(0, 2, 1) * (hidden > 0)
            slopes = (
                x[batch].T @ back,
                back.sum(1, keepdims=True),
                hidden.transpose(0, 2, 1) @ error,
                error.sum(1, keepdims=True),
            )
            for weight, speed, slope in zip(weights, speeds, slopes, strict=True):
                speed[:] = 0.9 * speed + slope
                weight -= rate * speed
        yield forward(x[training:])[1]


def picks(accuracy, loss, **settings):
    """The (epoch, net) of each checkpoint that `KeepBest` would keep, best first.

    The script saves at each trial's end, as a Tuner has a class do.
    """
    plan = KeepBestSettings("accuracy", "max", **settings)._resolve(Script()).plan
    player = Player(plan, None, 0, lambda entry: None, Script(at_end=True))
    for net, epoch in np.ndindex(NETS, EPOCHS):
        result = {"accuracy": float(accuracy[epoch, net]), "loss": float(loss[epoch, net])}
        result["training_iteration"] = epoch + 1
        player.take(Event(0, net, str(net), result, epoch + 1 == EPOCHS))
    player.finish()
    kept = ranked(player.core.index.entries(), plan.objective)
    return [(entry.iteration - 1, int(entry.trial_id)) for entry in kept]


def finalists(kept):
    """Of the trials' bests the top five, and of their newest checkpoints the top five."""
    bests, newest = {}, {}
    for epoch, net in kept:
        bests.setdefault(net, epoch)
        newest[net] = max(newest.get(net, 0), epoch)
    return [[(e, net) for e, net in kept if kind[net] == e][:5] for kind in (bests, newest)]


def one_sweep(x, y, training, sizes, noise, chance):
    """For each size of validation set, each way's test accuracy less the plain best's."""
    order = chance.permutation(len(y))
    x, true = x[order], y[order]
    x = ((x - x[:training].mean(0)) / (x[:training].std(0) + x.std() / 100)).astype("float32")
    wrong = (true + chance.integers(1, y.max() + 1, len(y))) % (y.max() + 1)
    labels = np.where(chance.random(len(y)) < noise, wrong, true)
    labels[training + 2 * sizes[1] :] = true[training + 2 * sizes[1] :]  # The test set is clean.
    logs, rest = np.stack(list(train(x, labels, training, chance))), labels[training:]
    right, losses = logs.argmax(3) == rest, -logs[..., np.arange(len(rest)), rest]
    again, test = right[..., sizes[1] : 2 * sizes[1]].mean(2), right[..., 2 * sizes[1] :].mean(2)
    for size in sizes:
        accuracy, loss = right[..., :size].mean(2), losses[..., :size].mean(2)
        bests, newest = finalists(top := picks(accuracy, loss))
        both_sets = size * accuracy + sizes[1] * again
        found = {
            "five bests and five newest, by both sets": max(
                bests + newest, key=both_sets.__getitem__
            ),
            "five bests, by the fresh set alone": max(bests, key=again.__getitem__),
            "Tune's pick, by last score": (-1, accuracy[-1].argmax()),
            **{name: picks(accuracy, loss, **rule)[0] for name, rule in RULES.items()},
        }
        # Against data that is labelled as the validation set is, so that only luck differs.
        luck = {"the best's score, less its score on fresh data": accuracy[top[0]] - again[top[0]]}
        yield {name: test[at] - test[top[0]] for name, at in found.items()} | luck


def run(scratch, settings):
    count = 2 if settings.small else 100
    for name, (load, training, sizes) in DATA.items():
        x, y = load(return_X_y=True)
        columns = {}
        for noise in (0, 0.2):
            sweeps = [
                list(one_sweep(x, y, training, sizes, noise, np.random.default_rng(n)))
                for n in range(count)
            ]
            for size, found in zip(sizes, zip(*sweeps, strict=True), strict=True):
                columns[f"{size}, {noise:.0%}"] = {
                    way: 100 * np.array([one[way] for one in found]) for way in found[0]
                }
        rows = [
            [
                way,
                *(
                    f"{c[way].mean():+.2f} ± {c[way].std() / count**0.5:.2f}"
                    for c in columns.values()
                ),
            ]
            for way in next(iter(columns.values()))
        ]
        print(f"\n{name}:\n")
        table(["validation examples, label noise", *columns], rows)
