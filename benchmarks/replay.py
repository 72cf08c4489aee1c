"""Trainables that replay real learning curves, with a checkpoint of a given size."""

import json
import time
from contextlib import redirect_stdout
from pathlib import Path

from ray import tune

from tune_policies import report

_FILE = Path(__file__).parents[1] / "tests/data/digits-curves.json"
CURVES = [run["accuracy"] for run in json.loads(_FILE.read_text())]


def write(folder, config, index):
    Path(folder, "weights").write_bytes(bytes(config["bytes"]))
    Path(folder, "score").write_text(f"{config['number']} {config['curve'][index]}")
    with open(config["tally"], "a") as tally:
        tally.write(".")


class Replay(tune.Trainable):
    def step(self):
        time.sleep(self.config["step_s"])
        curve = self.config["curve"]
        return {"accuracy": curve[self.iteration], "done": self.iteration + 1 == len(curve)}

    def save_checkpoint(self, folder):
        write(folder, self.config, self.iteration - 1)

    def reset_config(self, config):
        return True


def replay(config):
    for index, accuracy in enumerate(config["curve"]):
        time.sleep(config["step_s"])
        report({"accuracy": accuracy}, save=lambda folder, at=index: write(folder, config, at))


def fit(folder, curves, *, step_s=0, size=0, trainable=Replay, callbacks=(), **checkpoints):
    tuner = tune.Tuner(
        trainable,
        param_space={
            "number": tune.grid_search(range(len(curves))),
            "curve": tune.sample_from(lambda config: curves[config["number"]]),
            "step_s": step_s,
            "bytes": size,
            "tally": str(folder / "tally"),
        },
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(
            name="sweep",
            storage_path=str(folder),
            callbacks=list(callbacks),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False, **checkpoints),
            failure_config=tune.FailureConfig(fail_fast="raise"),
            verbose=0,
        ),
    )
    with redirect_stdout(None):  # Tune prints a banner at any verbosity.
        tuner.fit()
