"""Trainables that replay given scores. Each model says which result it was saved for."""

import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

from ray import tune

import tune_policies

from support.waiting import until

CURVES = [
    run["accuracy"]
    for run in json.loads((Path(__file__).parents[1] / "data/digits-curves.json").read_text())
]


def note(config, event, trial_id):
    """Leave a trace that the test can count."""
    if "trace" in config:
        with open(config["trace"], "a") as file:
            file.write(f"{event} {trial_id}\n")


def write_model(folder, config, trial_id, iteration, **extra):
    note(config, "save", trial_id)
    time.sleep(config.get("save_s", 0))
    model = {"trial_id": trial_id, "iteration": iteration, **extra}
    Path(folder, "model.json").write_text(json.dumps(model))
    if megabytes := config.get("megabytes"):
        Path(folder, "weights.bin").write_bytes(bytes([iteration % 256]) * int(megabytes * 1e6))


def read_model(folder):
    return json.loads(Path(folder, "model.json").read_text())


def take_step(config, trial_id, index):
    """The result of one step: a curve holds scores, whole results, or orders."""
    note(config, "step", trial_id)
    time.sleep(config.get("step_s", 0))
    point = config["curve"][index]
    if not isinstance(point, dict):
        return {"score": point}
    point = dict(point)
    if "await" in point:
        until(Path(point.pop("await")).exists, timeout=200)
    if "touch" in point:
        Path(point.pop("touch")).touch()
    if "die_once" in point and not (marker := Path(point.pop("die_once"))).exists():
        marker.touch()
        os._exit(1)
    if "fail_once" in point and not (marker := Path(point.pop("fail_once"))).exists():
        marker.touch()
        raise RuntimeError("a planned failure")
    return point


class Replay(tune.Trainable):
    def step(self):
        result = take_step(self.config, self.trial_id, self.iteration)
        return {**result, "done": self.iteration + 1 == len(self.config["curve"])}

    def save_checkpoint(self, folder):
        write_model(folder, self.config, self.trial_id, self.iteration)

    def load_checkpoint(self, folder):
        assert read_model(folder)["iteration"] == self.iteration

    def reset_config(self, config):
        return True


class Snapshotting(Replay):
    def snapshot_checkpoint(self):
        note(self.config, "snapshot", self.trial_id)
        return partial(
            write_model, config=self.config, trial_id=self.trial_id, iteration=self.iteration
        )


def replay_function(config, gated=False, snapshots=False):
    trial_id, start = tune.get_context().get_trial_id(), 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            start = read_model(folder)["iteration"]
    for index in range(start, len(config["curve"])):
        save = partial(write_model, config=config, trial_id=trial_id, iteration=index + 1)
        how = {"snapshot": lambda save=save: save} if snapshots else {"save": save}
        tune_policies.report(take_step(config, trial_id, index), force=not gated, **how)


def replay_snapshots(config):
    replay_function(config, gated=True, snapshots=True)


def replay_stock(config):
    """Tune alone: a checkpoint with every result."""
    trial_id, start = tune.get_context().get_trial_id(), 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            start = read_model(folder)["iteration"]
    for index in range(start, len(config["curve"])):
        with tempfile.TemporaryDirectory() as folder:
            write_model(folder, config, trial_id, index + 1)
            checkpoint = tune.Checkpoint.from_directory(folder)
            tune.report(take_step(config, trial_id, index), checkpoint=checkpoint)


def replay_gated(config):
    replay_function(config, gated=True)


def climb(height, config, iteration):
    """Up at the config's rate, with dips, so that a trial's best is often not its last."""
    height += config["rate"]
    return height, height - (2.5 * config["rate"] if iteration % 3 == 0 else 0)


class Climber(tune.Trainable):
    """Its state is in its checkpoint, so a scheduler that copies one has an effect."""

    def setup(self, config):
        self.height = self.score = 0.0

    def step(self):
        note(self.config, "step", self.trial_id)
        self.height, self.score = climb(self.height, self.config, self.iteration + 1)
        return {"score": self.score}

    def save_checkpoint(self, folder):
        state = {"height": self.height, "score": self.score, "rate": self.config["rate"]}
        write_model(folder, self.config, self.trial_id, self.iteration, **state)

    def load_checkpoint(self, folder):
        self.height = read_model(folder)["height"]

    def reset_config(self, config):
        self.setup(config)
        return True


def climb_gated(config, snapshots=False):
    trial_id, state = tune.get_context().get_trial_id(), {"height": 0.0, "iteration": 0}
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = read_model(folder)
    height, iteration = state["height"], state["iteration"]
    while True:
        iteration += 1
        note(config, "step", trial_id)
        height, score = climb(height, config, iteration)
        state = {"iteration": iteration, "height": height, "score": score, "rate": config["rate"]}
        save = partial(write_model, config=config, trial_id=trial_id, **state)
        how = {"snapshot": lambda save=save: save} if snapshots else {"save": save}
        tune_policies.report({"score": score, "own_iteration": iteration}, **how)


class Rising(Replay):
    """Its score is its rate times its epoch, and its config says how many epochs it trains."""

    def step(self):
        note(self.config, "step", self.trial_id)
        epoch = self.iteration + 1
        return {"score": self.config["rate"] * epoch, "done": epoch >= self.config["epochs"]}


def rising(config):
    curve = [config["rate"] * epoch for epoch in range(1, config["epochs"] + 1)]
    replay_gated({**config, "curve": curve})
