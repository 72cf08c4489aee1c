"""Each integration takes the arguments of Ray's, and labels the weights that earned the score."""

import ast
import inspect
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from ray import tune

from tune_policies import GlobalThreshold, KeepBest, best, ranking, stop_reason

from support.sweeps import on_disk, sweep

pytestmark = [pytest.mark.slow, pytest.mark.frameworks, pytest.mark.usefixtures("ray_cluster")]

X = np.random.default_rng(0).normal(size=(200, 3)).astype("float32")
EARNED = [3.0, 9.0, 1.0, 7.0, 2.0, 5.0]  # After each of three epochs' two batches.


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("lightning.TuneReportCheckpointCallback", "tune/integration/pytorch_lightning.py"),
        ("lightning.RayTrainReportCallback", "train/lightning/_lightning_utils.py"),
        ("xgboost.TuneReportCheckpointCallback", "tune/integration/xgboost.py"),
        (
            "lightgbm.TuneReportCheckpointCallback",
            "train/lightgbm/_lightgbm_utils.py:RayReportCallback",
        ),
        ("keras.TuneReportCheckpointCallback", "train/tensorflow/keras.py:RayReportCallback"),
        (
            "transformers.RayTrainReportCallback",
            "train/huggingface/transformers/_transformers_utils.py",
        ),
    ],
)
def test_the_arguments_are_those_of_rays_callback(ours, theirs):
    """Ray's source is read and not imported, since its Keras callback needs TensorFlow."""
    (module, name), (file, _, their_name) = ours.split("."), theirs.partition(":")
    tree = ast.parse(Path(find_spec("ray").origin).parent.joinpath(file).read_text())
    [found] = [node for node in tree.body if getattr(node, "name", "") == (their_name or name)]
    [init] = [node for node in found.body if getattr(node, "name", "") == "__init__"]
    callback = getattr(import_module(f"tune_policies.integrations.{module}"), name)
    parameters = list(inspect.signature(callback).parameters.values())
    assert [one.name for one in parameters] == [one.arg for one in init.args.args[1:]]
    for one, default in zip(parameters, init.args.defaults, strict=True):
        assert one.default == getattr(default, "value", None) or one.name == "filename"


def test_lightnings_train_callback_refuses_by_name_what_it_cannot_honour():
    from ray.train import CheckpointUploadMode

    from tune_policies.integrations.lightning import RayTrainReportCallback

    RayTrainReportCallback(CheckpointUploadMode.SYNC, False, 2)
    refused = {"checkpoint_upload_mode": CheckpointUploadMode.ASYNC, "validation": True}
    for name, value in {**refused, "checkpoint_frequency": 0}.items():
        with pytest.raises(ValueError, match=f"RayTrainReportCallback: {name}"):
            RayTrainReportCallback(**{name: value})


def lightning_trial(config):
    import lightning
    import torch

    from tune_policies.integrations.lightning import TuneReportCheckpointCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))
            self.register_buffer("earned", torch.tensor(0.0))

        def maybe_log(self, hook):
            if hook == config["logs_in"]:
                self.log("score", self.earned.item(), batch_size=1)

        def training_step(self, batch):
            self.earned.fill_(EARNED[self.global_step])
            self.maybe_log("training_step")
            if config["logs_in"] == "on_epoch" and self.global_step % 2:
                self.log("score", self.earned.item(), on_step=False, on_epoch=True, batch_size=1)
            return self.weight.sum()

        def validation_step(self, batch):
            self.maybe_log("validation_step")

        def on_train_batch_end(self, *args):
            self.maybe_log("on_train_batch_end")

        def on_validation_epoch_end(self):
            self.maybe_log("on_validation_epoch_end")

        def on_train_epoch_end(self):
            self.maybe_log("on_train_epoch_end")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    callback = TuneReportCheckpointCallback(
        ["score"], "checkpoint", config.get("saves", True), config["on"]
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=3, callbacks=[callback], **quiet).fit(Module(), [0, 0], [0])


def by_value(function):
    """Workers cannot import a test module."""
    return type(function)(function.__code__, {"EARNED": EARNED, "__name__": "__main__"})


@pytest.mark.parametrize("hold", [0, 600])
def test_lightning_labels_the_weights_that_earned_the_score_from_every_hook(tmp_path, hold):
    import torch

    places = [
        "training_step",
        "on_train_batch_end",
        "validation_step",
        "on_validation_epoch_end",
        "on_train_epoch_end",
        "on_epoch",
    ]
    hooks = [
        "train_epoch_end",
        "validation_end",
        "validation_epoch_end",
        "train_batch_end",
        "train_epoch_start",
        ["train_end", "before_backward"],
    ]
    config = {
        "logs_in": tune.grid_search(places),
        "on": tune.grid_search(hooks[:2] if hold else hooks),
    }
    policy = KeepBest("score", "max", k=9, hold_seconds=hold)
    results = sweep(tmp_path, None, policy, trainable=by_value(lightning_trial), config=config)
    assert results.num_errors == 0
    found = {}
    for saved in ranking(results):
        assert torch.load(Path(saved.path, "checkpoint"))["state_dict"]["earned"] == saved.score
        found.setdefault((saved.config["logs_in"], str(saved.config["on"])), []).append(saved.score)
    for place in places[:-1]:
        assert found[place, "train_epoch_end"] == [9, 7, 5]
    assert ("on_epoch", "train_epoch_end") not in found  # A mean over steps has no weights.
    assert found["on_validation_epoch_end", "validation_end"] == [9, 7, 5]
    assert hold or found["on_validation_epoch_end", "validation_epoch_end"] == [9, 7, 5]
    assert hold or found["on_train_batch_end", "train_batch_end"] == sorted(EARNED, reverse=True)


def test_lightning_can_report_alone(tmp_path):
    config = {"logs_in": "validation_step", "on": ["validation_end"], "saves": False}
    results = sweep(tmp_path, None, trainable=by_value(lightning_trial), config=config)
    assert (list(results[0].metrics_dataframe["score"]), on_disk(tmp_path / "sweep")) == (
        [9, 7, 5],
        set(),
    )


@pytest.mark.parametrize("hold", [0, 600])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_booster(tmp_path, library, hold):
    x, noise = X, np.random.default_rng(1).normal(size=200) * 2
    callback = import_module(f"tune_policies.integrations.{library}").TuneReportCheckpointCallback

    def train(config):
        module = import_module(library)
        ours = [
            callback(
                {"e": "val-rmse"}, results_postprocessing_fn=lambda found: {"error": found["e"]}
            )
        ]
        if library == "xgboost":
            data, val = module.DMatrix(x, x[:, 0] + noise), module.DMatrix(x, x[:, 0])
            module.train({"eta": 0.4, "nthread": 1}, data, 12, evals=[(val, "val")], callbacks=ours)
        else:
            settings = {
                "learning_rate": 0.4,
                "metric": "rmse",
                "min_data_in_leaf": 2,
                "num_threads": 1,
            }
            data = module.Dataset(x, x[:, 0] + noise)
            module.train(
                settings, data, 12, [data.create_valid(x, x[:, 0])], ["val"], callbacks=ours
            )

    def rescore(checkpoint):
        inputs = import_module(library).DMatrix(x) if library == "xgboost" else x
        return np.sqrt(np.mean((callback.get_model(checkpoint).predict(inputs) - x[:, 0]) ** 2))

    results = sweep(tmp_path, None, KeepBest("error", "min", hold_seconds=hold), trainable=train)
    saved, errors = best(results), results[0].metrics_dataframe["error"]
    assert saved.iteration < 12
    assert rescore(saved.checkpoint) == pytest.approx(saved.score, rel=1e-4) == errors.min()
    assert rescore(results[0].checkpoint) == pytest.approx(results[0].metrics["error"], rel=1e-4)
    assert results[0].metrics_dataframe["checkpoint_dir_name"].count() == saved.iteration + 1


def test_xgboosts_closing_report_confirms_nothing(tmp_path):
    import xgboost

    from tune_policies.integrations.xgboost import TuneReportCheckpointCallback

    x = X

    def train(config):
        data = xgboost.DMatrix(x, x[:, 0])
        xgboost.train(
            {}, data, 1, evals=[(data, "val")], callbacks=[TuneReportCheckpointCallback()]
        )

    stop = GlobalThreshold("val-rmse", 99, mode="min", confirm=2)
    results = sweep(tmp_path, None, KeepBest("val-rmse", "min", k=2), trainable=train, stop=stop)
    assert (len(results[0].metrics_dataframe), len(ranking(results)), stop_reason(results)) == (
        2,
        1,
        None,
    )


def test_keras(tmp_path):
    x = X

    def train(config):
        import keras

        from tune_policies.integrations.keras import TuneReportCheckpointCallback

        model = keras.Sequential(
            [keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="zeros")]
        )
        model.compile(keras.optimizers.SGD(0.15), "mse")
        callbacks = [
            keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
            TuneReportCheckpointCallback(["epoch_end", "train_end"], metrics={"error": "val_loss"}),
        ]
        model.fit(x, x[:, 0], 200, 8, 0, callbacks, validation_data=(x, x[:, 0] / 2))

    results = sweep(tmp_path, None, KeepBest("error", "min", k=2), trainable=train)
    from tune_policies.integrations.keras import TuneReportCheckpointCallback

    frame = results[0].metrics_dataframe
    assert (len(frame), best(results).score) == (9, frame["error"].min())
    assert frame["checkpoint_dir_name"].count() < 6
    for saved in ranking(results):
        model = TuneReportCheckpointCallback.get_model(saved.checkpoint)
        assert model.evaluate(x, x[:, 0] / 2, 200, 0) == pytest.approx(saved.score, rel=1e-3)


def swapping_module():
    import lightning
    import torch

    class Module(lightning.LightningModule):
        """It validates an average of 0.125 in place of its weight of 1."""

        def __init__(self, kind, part=None):
            super().__init__()
            self.save_hyperparameters("kind", logger=False)
            self.hparams.part = part
            self.weight, self.aside = torch.nn.Parameter(torch.ones(1)), torch.tensor([0.125])
            if kind != "unsaved":
                self.register_buffer("average", self.aside.clone())

        def on_validation_start(self):
            if self.hparams.kind == "copied":
                self.aside = self.average.clone()
            self.on_validation_end()

        def on_validation_end(self):
            other = self.average if self.hparams.kind == "exchanged" else self.aside
            weight = self.weight.data.clone()
            self.weight.data.copy_(other)
            other.copy_(weight)

        def training_step(self, batch):
            if self.hparams.kind == "fails once" and not hasattr(self, "failed"):
                self.failed = True
                raise KeyError
            return self.weight.sum()

        def validation_step(self, batch):
            self.log("score", self.weight.item(), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    return Module


QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


@pytest.mark.parametrize("hold", [0, 600])
def test_lightning_with_averaged_weights_a_module_for_a_setting_and_a_second_fit(tmp_path, hold):
    import lightning
    import torch

    Module = swapping_module()

    def train(config):
        from tune_policies.integrations.lightning import TuneReportCheckpointCallback

        on = "train_epoch_end" if config["kind"] == "fails once" else "validation_end"
        callbacks = [TuneReportCheckpointCallback(on=on)]
        trainer = lightning.Trainer(max_epochs=2, callbacks=callbacks, **config["quiet"])
        module = Module(config["kind"], torch.nn.utils.weight_norm(torch.nn.Linear(1, 1)))
        try:
            trainer.fit(module, [0], [0])
        except KeyError:
            trainer.fit(module, [0], [0])

    config = {"kind": tune.grid_search(["exchanged", "copied", "unsaved", "fails once"])}
    policy = KeepBest("score", "min", hold_seconds=hold)
    results = sweep(tmp_path, None, policy, trainable=train, config={**config, "quiet": QUIET})
    assert results.errors == []
    assert [result.metrics["training_iteration"] for result in results] == [2] * 4
    saved = {r.config["kind"]: Path(best(r.path).path, "checkpoint") for r in results}
    for kind in ("exchanged", "copied"):
        module = Module.load_from_checkpoint(saved[kind], weights_only=False)
        assert lightning.Trainer(**QUIET).validate(module, [0], verbose=False) == [{"score": 0.125}]
    for kind in ("exchanged", "copied", "unsaved"):
        assert Module.load_from_checkpoint(saved[kind], weights_only=False).weight == 0.125
