"""A driver to kill: `python -m support.driver FOLDER` runs, or restores, FOLDER/settings.json.

Scores depend on the driver's life, as real training's do on chance: after a restore the same
steps score lower, so that an overwritten best shows.
"""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler, PopulationBasedTraining

import tune_policies

from support.link import Link
from support.trainables import read_model, write_model
from support.waiting import until

STEPS = 20


def score_of(config, iteration):
    def read():
        return json.loads(Path(config["folder"], "settings.json").read_text())

    def is_held():
        is_named = [config["number"], iteration] in read().get("hold", ())
        releases = "release", f"release-{config['number']}"
        return is_named and not any(Path(config["folder"], name).exists() for name in releases)

    settings = read()
    if [config["number"], iteration] in settings.get("hold", ()):
        Path(config["folder"], f"held-{config['number']}").touch()
        until(lambda: not is_held(), timeout=200)
    if [config["number"], iteration] == settings.get("fail"):
        raise RuntimeError("a planned failure")
    assert iteration <= config.get("steps", STEPS), "trained past the end"
    time.sleep(settings.get("step_s", 0))
    if [config["number"], iteration] == settings.get("peak"):
        return settings["peak_score"]
    chance = random.Random(f"{settings.get('seed')} {config['number']} {iteration}").random()
    return chance * settings.get("scale", 1)


def save(folder, config, trial_id, iteration, score):
    settings = json.loads(Path(config["folder"], "settings.json").read_text())
    if settings.get("peak_is_never_saved") and score == settings["peak_score"]:
        Path(config["folder"], "saving the peak").touch()
        time.sleep(200)
    write_model(folder, {"megabytes": 0.2}, trial_id, iteration, score=score)
    with Path(config["folder"], "saves").open("a") as file:
        print(time.time(), score, file=file)


class Model(tune.Trainable):
    def step(self):
        Path(self.config["folder"], "started").touch()
        self.score = score_of(self.config, self.iteration + 1)
        return {"score": self.score, "done": self.iteration + 1 == self.config.get("steps", STEPS)}

    def save_checkpoint(self, folder):
        save(folder, self.config, self.trial_id, self.iteration, self.score)

    def load_checkpoint(self, folder):
        assert read_model(folder)["iteration"] == self.iteration

    def reset_config(self, config):
        return True


def model(config):
    trial_id, start = tune.get_context().get_trial_id(), 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            start = read_model(folder)["iteration"]
    for iteration in range(start + 1, config.get("steps", STEPS) + 1):
        Path(config["folder"], "started").touch()
        score = score_of(config, iteration)
        if (
            json.loads(Path(config["folder"], "settings.json").read_text())["function"]
            == "unedited"
        ):
            with tempfile.TemporaryDirectory() as folder:
                save(folder, config, trial_id, iteration, score)
                tune.report({"score": score}, checkpoint=tune.Checkpoint.from_directory(folder))
            continue
        tune_policies.report(
            {"score": score},
            save=lambda folder, at=(iteration, score): save(folder, config, trial_id, *at),
        )


def tuning(name):
    """A scheduler or a searcher, by the name in the settings."""
    if name == "pbt":
        scheduler = PopulationBasedTraining(
            time_attr="training_iteration",
            perturbation_interval=4,
            quantile_fraction=0.5,
            custom_explore_fn=lambda config: {**config, "changed": True},
        )
        return {"scheduler": scheduler}
    if name == "hyperband":
        return {"scheduler": HyperBandScheduler(max_t=STEPS)}
    if name == "asha and optuna":
        from ray.tune.search.optuna import OptunaSearch

        scheduler = ASHAScheduler(max_t=STEPS, grace_period=8)
        return {"scheduler": scheduler, "search_alg": OptunaSearch(), "num_samples": 4}
    assert name is None, name
    return {}


def run(folder):
    settings = json.loads((folder / "settings.json").read_text())
    trainable = model if settings.get("function") else Model
    storage = settings.get("storage", str(folder))
    space = {"number": tune.grid_search(range(settings.get("trials", 4))), "folder": str(folder)}
    if "fail" not in settings:  # Ray's own restart_errored fails on an object in a config.
        space["odd"] = {"nan": float("nan"), "object": object()}  # A restore must know them again.
    chosen = tuning(settings.get("tuning"))
    if "search_alg" in chosen:
        space["number"] = tune.randint(0, 1000)
    link = Link(folder / "link").options if settings.get("link") else {}
    if more := settings.get("extend"):
        more["param_space"] = (
            {**space, "number": tune.grid_search(more.pop("numbers"))}
            if "numbers" in more
            else space
        )
        if "max_t" in more:
            more["scheduler"] = ASHAScheduler(max_t=more["max_t"], grace_period=more.pop("max_t"))
        return tune_policies.extend(folder / "sweep", trainable, **more).fit()
    if "restore" in settings:
        options = {"param_space": space, **link, **settings["restore"]}
        place, mark, query = storage.partition("?")
        return tune.Tuner.restore(f"{place}/sweep{mark}{query}", trainable, **options).fit()
    keep = settings.get("stock", {"checkpoint_at_end": False})
    policy = {"scope": "experiment", "recovery_iterations": 5, **settings.get("policy", {})}
    plugins = [] if "stock" in settings else [tune_policies.KeepBest("score", "max", **policy)]
    stop = None
    if threshold := settings.get("threshold"):
        stop = tune_policies.GlobalThreshold("score", threshold, mode="max")
    if "on_request" in settings:
        stop = tune_policies.OnRequest(**settings["on_request"])
    return tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(
            mode="max",
            metric="score",
            reuse_actors=True,
            max_concurrent_trials=settings.get("slots"),
            **chosen,
        ),
        run_config=tune.RunConfig(
            name="sweep",
            storage_path=storage,
            callbacks=plugins,
            stop=stop,
            checkpoint_config=tune.CheckpointConfig(**keep),
            verbose=0,
            **link,
        ),
    ).fit()


if __name__ == "__main__":
    from support import driver  # So that workers import the trainables by name.

    sys.modules["torch"] = None  # Tune's TensorBoard logger would spend two seconds on it.
    # The workers run the same release of the package as this process.
    other_release = {"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"]}}
    is_other = os.pathsep in os.environ["PYTHONPATH"]
    ray.init(log_to_driver=False, runtime_env=other_release if is_other else None)
    driver.run(Path(sys.argv[1]))
