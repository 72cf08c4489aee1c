"""With each real library: the model that best() names scores what its record says."""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import ray.train
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from tune_policies import GlobalThreshold, KeepBest, best, report

from support.sweeps import on_disk, sweep

pytestmark = [pytest.mark.slow, pytest.mark.frameworks, pytest.mark.usefixtures("ray_cluster")]

# One rate learns, one overshoots so that its best is not its last, and one barely moves.
RATES = {"lr": tune.grid_search([0.2, 1.2, 0.001])}


def under_asha(tmp_path, trainable, metric, config=RATES, **tuning):
    scheduler = ASHAScheduler(
        metric=metric, mode="min", max_t=5, grace_period=2, reduction_factor=2
    )
    results = sweep(
        tmp_path,
        None,
        KeepBest(metric, "min"),
        trainable=trainable,
        config=config,
        tuning={"scheduler": scheduler, **tuning},
    )
    assert results.num_errors == 0
    assert min(result.metrics["training_iteration"] for result in results) < 5
    return results


def assert_rescored(results, metric, rescore):
    for result in results:
        saved = best(result.path)
        assert saved.score == pytest.approx(result.metrics_dataframe[metric].min())
        assert rescore(saved) == pytest.approx(saved.score, rel=1e-4)


def make_toy():
    """Local, so that it is pickled by value: workers cannot import a test module."""
    import torch

    class Toy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor([3.0]))

        def forward(self):
            return self.weight.square().sum()

    return Toy


def test_torch(tmp_path):
    import torch

    from tune_policies.integrations.torch import State, load_best

    toy = make_toy()

    def train(config):
        model = toy()
        optimizer = torch.optim.SGD(model.parameters(), lr=np.float64(config["lr"]))
        state = State(model=model, optimizer=optimizer)
        for _ in range(state.resume(), 9):
            optimizer.zero_grad()
            model().backward()
            optimizer.step()
            report({"val": {"loss": model()}, "weights": torch.zeros(2)}, save=state.save)

    def rescore(saved):
        load_best(Path(saved.path).parent, model := toy())
        State(optimizer=torch.optim.SGD(model.parameters())).load(saved.path)
        return model().item()

    assert_rescored(under_asha(tmp_path, train, "val/loss"), "val/loss", rescore)


def test_torch_resumes_exactly_where_it_was(tmp_path):
    import torch

    from tune_policies.integrations.torch import State

    toy = make_toy()

    def train(config):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        model, noise = toy(), torch.Generator().manual_seed(1)
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        state = State(model=model, optimizer=optimizer, schedule=schedule, noise=noise)
        start = state.resume()
        for epoch in range(start, 6):
            if (epoch, start) == (config["fail_at"], 0):
                raise RuntimeError("a planned failure")
            chance = (
                random.random() + np.random.rand() + torch.rand(1) + torch.rand(1, generator=noise)
            )
            optimizer.zero_grad()
            (model() * chance).backward()
            optimizer.step()
            schedule.step()
            report({"loss": model(), "chance": chance}, save=state.save)

    whole, resumed = sweep(
        tmp_path,
        None,
        KeepBest("loss", "min"),
        trainable=train,
        config={"fail_at": tune.grid_search([-1, 3])},
        failure_config=tune.FailureConfig(max_failures=1),
    )
    assert resumed.metrics["iterations_since_restore"] == 3
    for key in ("loss", "chance", "training_iteration"):
        assert resumed.metrics[key] == whole.metrics[key]


@pytest.mark.parametrize(("on", "every"), [("validation_end", 1), ("train_epoch_end", 2)])
def test_lightning(tmp_path, on, every):
    import lightning
    import torch

    from tune_policies.integrations.lightning import TuneReportCheckpointCallback

    toy = make_toy()

    def train(config):
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.toy = toy()

            def training_step(self, batch):
                self.log("epochs", float(self.current_epoch))
                return self.toy()

            def validation_step(self, batch):
                self.log("val/loss", self.toy(), batch_size=1)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=config["lr"])

        lightning.Trainer(
            max_epochs=6,
            check_val_every_n_epoch=every,
            callbacks=[TuneReportCheckpointCallback(on=on)],
            logger=False,
            enable_checkpointing=False,
        ).fit(Module(), [0], [0])

    def rescore(saved):
        state = torch.load(Path(saved.path, "checkpoint"), weights_only=True)["state_dict"]
        return state["toy.weight"].square().item()

    if every == 1:
        results = under_asha(tmp_path, train, "val/loss")
    else:
        results = sweep(tmp_path, None, KeepBest("val/loss", "min"), trainable=train, config=RATES)
        assert list(results[0].metrics_dataframe["val/loss"].notna()) == [False] + [True] * 5
    assert_rescored(results, "val/loss", rescore)


def test_lightning_under_its_older_name_alone():
    script = (
        "import sys; sys.modules['lightning'] = None; import pytorch_lightning as pl; "
        "from tune_policies.integrations.lightning import TuneReportCheckpointCallback as Ours; "
        "assert issubclass(Ours, pl.Callback)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_xgboost(tmp_path):
    import xgboost

    from tune_policies.integrations.xgboost import TuneReportCheckpointCallback

    x = np.random.default_rng(0).normal(size=(60, 3))

    def train(config):
        data = xgboost.DMatrix(x, x[:, 0])
        callbacks = [TuneReportCheckpointCallback({"error": "val-rmse"})]
        xgboost.train({"eta": config["lr"]}, data, 9, evals=[(data, "val")], callbacks=callbacks)

    def rescore(saved):
        booster = TuneReportCheckpointCallback.get_model(saved.download(tmp_path / "model"))
        return np.sqrt(np.mean((booster.predict(xgboost.DMatrix(x)) - x[:, 0]) ** 2))

    assert_rescored(under_asha(tmp_path, train, "error"), "error", rescore)


def test_xgboosts_estimator_with_early_stopping(tmp_path):
    import xgboost

    from tune_policies.integrations.xgboost import TuneReportCheckpointCallback

    x = np.random.default_rng(0).normal(size=(60, 3))

    def train(config):
        callbacks = [TuneReportCheckpointCallback({"error": "validation_0-rmse"})]
        model = xgboost.XGBRegressor(n_estimators=4, early_stopping_rounds=2, callbacks=callbacks)
        model.fit(x, x[:, 0], eval_set=[(x, x[:, 0])])
        assert model.best_iteration == 3

    def rescore(saved):
        (model := xgboost.XGBRegressor()).load_model(Path(saved.path, "model.ubj"))
        return np.sqrt(np.mean((model.predict(x) - x[:, 0]) ** 2))

    results = sweep(tmp_path, None, KeepBest("error", "min"), trainable=train)
    assert results.num_errors == 0
    assert_rescored(results, "error", rescore)


def test_transformers(tmp_path):
    import torch
    import transformers

    from tune_policies.integrations.transformers import TuneCheckpointCallback

    data = [{"input_ids": torch.tensor([n % 2 + 1] * 4), "labels": n % 2} for n in range(8)]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 4}
    config = transformers.BertConfig(intermediate_size=8, **sizes)
    arguments = transformers.TrainingArguments(
        tmp_path / "output",
        eval_strategy="epoch",
        save_strategy="no",
        num_train_epochs=6,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )

    class Pushing(transformers.Trainer):
        def init_hf_repo(self, *args, **kwargs):
            pass

        def _push_from_checkpoint(self, folder):
            raise AssertionError("a save that only Tune wanted was pushed")

        def _finish_current_push(self):
            assert self.args.push_to_hub

    arguments.push_to_hub = True
    trainer = Pushing(
        model_init=lambda: transformers.BertForSequenceClassification(config),
        args=arguments,
        train_dataset=data,
        eval_dataset=data,
    )
    trainer.add_callback(TuneCheckpointCallback(trainer))
    analysis = trainer.hyperparameter_search(
        hp_space=lambda _: {"learning_rate": tune.grid_search([0.03, 3.0, 30.0])},
        n_trials=1,
        backend="ray",
        callbacks=[KeepBest("objective", "min")],
        scheduler=ASHAScheduler(metric="objective", mode="min", max_t=5, grace_period=3),
        storage_path=str(tmp_path),
        max_concurrent_trials=1,
        reuse_actors=True,
        verbose=0,
    ).run_summary

    def rescore(saved):
        [folder] = Path(saved.path).glob("checkpoint-*")
        model = transformers.BertForSequenceClassification.from_pretrained(folder).eval()
        return model(**torch.utils.data.default_collate(data)).loss.item()

    results = tune.ResultGrid(analysis)
    assert min(result.metrics["training_iteration"] for result in results) < 5
    assert any(result.metrics_dataframe["checkpoint_dir_name"].isna().any() for result in results)
    assert not list(tmp_path.glob("output/*/checkpoint-*"))
    assert_rescored(results, "objective", rescore)


def test_rllib(tmp_path, said):
    import torch
    from ray.rllib.algorithms.ppo import PPO, PPOConfig
    from ray.rllib.core.rl_module import RLModule

    metric = "env_runners/episode_return_mean"
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    config.training(train_batch_size_per_learner=128, num_epochs=1)
    results = sweep(
        tmp_path,
        None,
        KeepBest(metric, "max", scope="experiment"),
        trainable=PPO,
        config={**config.to_dict(), "seed": tune.grid_search([0, 1])},
        tuning={"reuse_actors": False, "max_concurrent_trials": 2},
        stop=GlobalThreshold(metric, 1000, mode="max") | {"training_iteration": 4},
    )
    saved = best(results)
    assert saved.score == max(result.metrics_dataframe[metric].max() for result in results)
    assert (on_disk(results.experiment_path), said()) == ({saved.path}, [])
    algorithm = PPO.from_checkpoint(f"{results.experiment_path}/best")
    assert (algorithm.iteration, algorithm.config.seed) == (saved.iteration, saved.config["seed"])
    algorithm.stop()
    policy = saved.download(tmp_path / "model") / "learner_group/learner/rl_module/default_policy"
    served = RLModule.from_checkpoint(policy).forward_inference({"obs": torch.zeros(1, 4)})
    assert served["action_dist_inputs"].shape == (1, 2)


def train_with(make_run_config, storage):
    """A trial that runs Ray Train, which keeps only its newest checkpoint."""

    def loop(config):
        for loss in config["curve"]:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "loss").write_text(str(loss))
                ray.train.report({"loss": loss}, ray.train.Checkpoint.from_directory(folder))

    def train(config):
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
        from ray.tune.integration.ray_train import TuneReportCallback

        run = make_run_config(
            name=tune.get_context().get_trial_id(),
            storage_path=str(storage),
            callbacks=[TuneReportCallback()],
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
        )
        DataParallelTrainer(loop, train_loop_config=config, run_config=run).fit()

    return train


def test_ray_train(tmp_path, said):
    from tune_policies.integrations.ray_train import run_config

    scheduler = ASHAScheduler(metric="loss", mode="min", grace_period=3, reduction_factor=2)
    results = sweep(
        tmp_path,
        [[5, 1, 3, 4], [9, 7, 8, 8, 8]],
        KeepBest("loss", "min", mirror=tmp_path / "mirror"),
        trainable=train_with(run_config, tmp_path / "train"),
        tuning={"scheduler": scheduler, "reuse_actors": False},
    )
    assert [result.metrics["training_iteration"] for result in results] == [4, 3]
    assert (results.num_errors, said()) == (0, [])
    assert_rescored(results, "loss", lambda saved: float(Path(saved.path, "loss").read_text()))
    assert (tmp_path / "mirror/best/loss").read_text() == "1"
    assert list(tmp_path.glob("train/*/checkpoint_*")) == []  # The workers wrote to the trial.


def test_rays_own_train_callback_is_noticed(tmp_path, said):
    trainable = train_with(ray.train.RunConfig, tmp_path / "train")
    sweep(tmp_path, [[2, 1]], KeepBest("loss", "min"), trainable=trainable)
    [message] = said()
    assert "Use run_config() from tune_policies.integrations.ray_train" in message
