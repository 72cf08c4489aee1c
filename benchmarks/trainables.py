"""Trainables that replay real learning curves, with a PyTorch state of a given size."""

import copy
import json
import os
import tempfile
import time
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import torch
from ray import tune

from tune_policies import report
from tune_policies.integrations.torch import State

_FILE = Path(__file__).parents[1] / "tests/data/digits-curves.json"
CURVES = [run["accuracy"] for run in json.loads(_FILE.read_text())]


@cache
def model_of(size):
    """One for each process, so that no contender pays for making it in each trial."""
    model = torch.nn.Module()
    model.register_buffer("weights", torch.ones(size // 4 + 1))
    model.register_buffer("earned", torch.zeros(2, dtype=torch.float64))
    return model


def take_step(config, index):
    """The model notes its trial and its score, so that a checkpoint can be checked."""
    time.sleep(config["step_s"])
    score, earned = config["curve"][index], model_of(config["bytes"]).earned
    earned[0], earned[1] = config["number"], score
    return {"accuracy": score}


def counted(config, write):
    def count_and_write(folder):
        with open(config["tally"], "a") as tally:
            tally.write(".")
        write(folder)

    return count_and_write


class Unchanged(tune.Trainable):
    @property
    def state(self):
        return State(model=model_of(self.config["bytes"]))

    def step(self):
        done = self.iteration + 1 == len(self.config["curve"])
        return {**take_step(self.config, self.iteration), "done": done}

    def save_checkpoint(self, folder):
        counted(self.config, self.state.save)(folder)

    def reset_config(self, config):
        return True


class Snapshotting(Unchanged):
    def snapshot_checkpoint(self):
        return counted(self.config, self.state.snapshot())


class ByHand(Unchanged):
    """What an expert would write: a copy of the best state, saved once at the trial's end."""

    def step(self):
        result = super().step()
        if self.iteration == 0 or result["accuracy"] > self.best[0]:
            self.best = (
                result["accuracy"],
                copy.deepcopy(model_of(self.config["bytes"]).state_dict()),
            )
        return {**result, "should_checkpoint": result["done"]}

    def save_checkpoint(self, folder):
        counted(self.config, lambda to: torch.save(self.best[1], Path(to, "model.pt")))(folder)


def function(config):
    state = State(model=model_of(config["bytes"]))
    for index in range(len(config["curve"])):
        report(take_step(config, index), snapshot=lambda: counted(config, state.snapshot()))


def function_with_save(config):
    save = counted(config, State(model=model_of(config["bytes"])).save)
    for index in range(len(config["curve"])):
        report(take_step(config, index), save=save)


def unedited(config):
    """The commonest script: a temporary folder and `tune.report` at every step."""
    save = counted(config, State(model=model_of(config["bytes"])).save)
    for index in range(len(config["curve"])):
        metrics = take_step(config, index)
        with tempfile.TemporaryDirectory() as folder:
            save(folder)
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def with_rays_lightning_callback(config):
    import lightning
    from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model_of(config["bytes"])

        def training_step(self, batch):
            self.score = take_step(config, self.current_epoch)["accuracy"]

        def validation_step(self, batch):
            self.log("accuracy", self.score, batch_size=1)

        def configure_optimizers(self):
            return None

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        max_epochs=len(config["curve"]),
        num_sanity_val_steps=0,
        callbacks=[TuneReportCheckpointCallback()],
        **quiet,
    )
    trainer.fit(Module(), [0], [0])


def with_rays_xgboost_callback(config):
    import numpy
    import xgboost
    from ray.tune.integration.xgboost import TuneReportCheckpointCallback

    steps = iter(range(len(config["curve"])))

    class Padded(TuneReportCheckpointCallback):
        """A booster of this size would take hours to train, so its folder is filled up."""

        def _save_and_report_checkpoint(self, report_dict, model):
            with self._get_checkpoint(model=model) as checkpoint:
                State(model=model_of(config["bytes"])).save(checkpoint.path)
                tune.report(report_dict, checkpoint=checkpoint)

    data = xgboost.DMatrix(numpy.eye(3), label=numpy.arange(3))
    callback = Padded(
        frequency=1,
        checkpoint_at_end=False,
        results_postprocessing_fn=lambda _: take_step(config, next(steps)),
    )
    xgboost.train(
        {},
        data,
        len(config["curve"]),
        evals=[(data, "val")],
        verbose_eval=False,
        callbacks=[callback],
    )


def floor(config, scope):
    """Only the writes that must survive. It knows the curves, so it copies and deletes nothing."""
    curve, number = config["curve"], config["number"]
    last_best = max(map(max, config["curves"])) if scope == "experiment" else max(curve)
    is_first = scope == "trial" or all(max(one) < last_best for one in config["curves"][:number])
    for index in range(len(curve)):
        metrics = take_step(config, index)
        if is_first and last_best in curve and index == curve.index(last_best):
            folder = Path(config["tally"]).with_name("sweep") / f"floor-{number}/checkpoint_000000"
            folder.mkdir(parents=True)
            counted(config, State(model=model_of(config["bytes"])).save)(folder)
            with open(folder / "model.pt", "rb") as file:
                os.fsync(file.fileno())
        tune.report(metrics)


def fit(
    folder,
    curves,
    *,
    step_s=0,
    size=0,
    trainable=Unchanged,
    callbacks=(),
    storage=None,
    **checkpoints,
):
    tuner = tune.Tuner(
        trainable,
        param_space={
            "number": tune.grid_search(range(len(curves))),
            "curve": tune.sample_from(lambda config: curves[config["number"]]),
            **({"curves": curves} if getattr(trainable, "func", None) is floor else {}),
            "step_s": step_s,
            "bytes": size,
            "tally": str(folder / "tally"),
        },
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(
            name="sweep",
            storage_path=storage or str(folder),
            callbacks=list(callbacks),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False, **checkpoints),
            failure_config=tune.FailureConfig(fail_fast="raise"),
            verbose=0,
        ),
    )
    with redirect_stdout(None):  # Tune prints a banner at any verbosity.
        return tuner.fit()
