"""A sweep of Ray Train runs, each with two workers."""

import shutil
import tempfile

import ray.train
from measure import in_turn, measured, table
from ray import tune
from ray.train.torch import TorchTrainer
from ray.tune.integration.ray_train import TuneReportCallback
from trainables import CURVES, model_of, take_step

from tune_policies import KeepBest, report
from tune_policies.integrations import ray_train
from tune_policies.integrations.torch import State

NO_SAVING = "Train, no saving"


def loop(config):
    state, way = State(model=model_of(config["bytes"])), config["way"]
    for index in range(len(config["curve"])):
        metrics = take_step(config, index)
        if way == "snapshot":
            report(metrics, snapshot=state.snapshot)
        elif way == "stock":
            with tempfile.TemporaryDirectory() as folder:
                state.save(folder)
                ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder))
        else:
            ray.train.report(metrics)


def train(config):
    keep = ray.train.CheckpointConfig(1, "accuracy")
    name = tune.get_context().get_trial_id()
    stock = ray.train.RunConfig(
        name, config["folder"], checkpoint_config=keep, callbacks=[TuneReportCallback()]
    )
    scaling = ray.train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5})
    run = ray_train.run_config() if config["joined"] else stock
    TorchTrainer(loop, train_loop_config=config, scaling_config=scaling, run_config=run).fit()


def run(scratch, settings):
    size, steps = (10**5, 2) if settings.small else (2 * 10**8, 10)

    def once(contender):
        way, joined = contender
        policy = [KeepBest("accuracy", "max", scope="experiment", hold_seconds=60)] * (
            way == "snapshot"
        )
        space = {
            "number": tune.grid_search([0] if settings.small else [0, 1]),
            "curve": tune.sample_from(lambda config: CURVES[8 + config["number"]][:steps]),
            "way": way,
            "joined": joined,
            "bytes": size,
            "step_s": 0.3,
            "folder": str(scratch / "run"),
        }
        with measured() as found:
            tune.Tuner(
                train,
                param_space=space,
                tune_config=tune.TuneConfig(max_concurrent_trials=1),
                run_config=tune.RunConfig(
                    "sweep",
                    str(scratch / "run"),
                    callbacks=policy,
                    verbose=0,
                    failure_config=tune.FailureConfig(fail_fast="raise"),
                ),
            ).fit()
        shutil.rmtree(scratch / "run")
        return found

    contenders = {
        NO_SAVING: ("none", False),
        "stock Train, every step": ("stock", False),
        "run_config(), no saving": ("none", True),
        "run_config(), experiment, snapshot": ("snapshot", True),
    }
    medians = in_turn(contenders, settings.repeats, once)
    base = medians[NO_SAVING]["seconds"]
    rows = [[name, one["time"], f"{one['seconds'] / base:.2f}"] for name, one in medians.items()]
    table(["contender", "seconds", f"time / {NO_SAVING}"], rows)
