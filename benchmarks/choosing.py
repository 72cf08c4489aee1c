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
    "smooth=3": {"smooth": 3},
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
    """The (epoch, net) of each checkpoint that `KeepBest` would rank, best first."""
    plan = (
        KeepBestSettings("accuracy", "max", scope="experiment", **settings)._resolve(Script()).plan
    )
    player = Player(plan, None, 0, lambda entry: None)
    for net in range(NETS):
        for epoch in range(EPOCHS):
            result = {"accuracy": float(accuracy[epoch, net]), "loss": float(loss[epoch, net])}
            player.take(
                Event(
                    0,
                    net,
                    str(net),
                    {**result, "training_iteration": epoch + 1},
                    epoch + 1 == EPOCHS,
                )
            )
    kept = ranked(
        (e for m in player.core.index.manifests.values() for e in m.entries), plan.objective
    )
    return [(entry.iteration - 1, int(entry.trial_id)) for entry in kept]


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
        top = picks(accuracy, loss, k=5, per_trial=1)
        found = {"Tune's pick, by last score": test[-1, accuracy[-1].argmax()]}
        found |= {name: test[picks(accuracy, loss, **rule)[0]] for name, rule in RULES.items()}
        found["five trials' bests, scored again"] = test[max(top, key=lambda at: again[at])]
        # Against data that is labelled as the validation set is, so that only luck differs.
        luck = {"the best's score, less its score on fresh data": accuracy[top[0]] - again[top[0]]}
        yield {name: score - test[top[0]] for name, score in found.items()} | luck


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
