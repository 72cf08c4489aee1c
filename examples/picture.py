"""Draw the manual's picture from a real run: python examples/picture.py docs/run.png"""

import sys

import matplotlib.pyplot as plt
from asha_optuna import train
from ray import tune

from tune_policies import GlobalThreshold, KeepBest, best, ranking

THRESHOLD = 0.975


class Timeline(tune.Callback):
    def __init__(self):
        self.results = []

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.results.append(dict(result))


def draw(results, kept, winner, file):
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    points = {(r["trial_id"], r["training_iteration"]): (n, r) for n, r in enumerate(results, 1)}

    def series(keys):
        return [points[key][0] for key in keys], [points[key][1]["accuracy"] for key in keys]

    for index, trial in enumerate(dict.fromkeys(trial for trial, _ in points)):
        curve = series([key for key in points if key[0] == trial])
        axes.plot(*curve, color="0.65", linewidth=1.2, label=None if index else "a trial")
    saved = [key for key, (_, result) in points.items() if result["checkpoint_dir_name"]]
    axes.scatter(*series(saved), s=14, zorder=3, label=f"saved: {len(saved)} of {len(points)}")
    final = series([(checkpoint.trial_id, checkpoint.iteration) for checkpoint in kept])
    axes.scatter(*final, s=90, facecolors="none", edgecolors="C1", lw=1.6, zorder=4, label="kept")
    axes.axhline(THRESHOLD, color="C3", linewidth=0.8, linestyle=":", label=f"goal: {THRESHOLD}")
    stop = points[winner.trial_id, winner.iteration][0]
    axes.axvline(stop, color="C3", linewidth=1, label="every trial stops")
    axes.set(xlabel="results, in order of arrival", ylabel="validation accuracy", ylim=(0.6, 1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(file, dpi=130)


def main(file):
    timeline = Timeline()
    results = tune.Tuner(
        train,
        param_space={"lr": tune.grid_search([0.01, 0.003, 0.02, 0.005, 0.015, 0.008, 0.15, 0.1])},
        tune_config=tune.TuneConfig(reuse_actors=True, num_samples=3),
        run_config=tune.RunConfig(
            name="digits",
            callbacks=[KeepBest("accuracy", "max", k=3, scope="experiment"), timeline],
            stop=GlobalThreshold("accuracy", THRESHOLD, mode="max"),
            verbose=0,
        ),
    ).fit()
    draw(timeline.results, ranking(results), best(results), file)


if __name__ == "__main__":
    main(sys.argv[1])
