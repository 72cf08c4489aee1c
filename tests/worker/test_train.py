"""Ray Train's workers under `run_config()`."""

import logging
import os
import re
import signal
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from tune_policies import GlobalThreshold, KeepBest, OnRequest, best, ranking
from tune_policies.storage.locations import open_store

from support.link import Link
from support.sweeps import When, held_folders, sweep, traced
from support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.frameworks, pytest.mark.usefixtures("ray_cluster")]
RELEASE = pytest.mark.release


@pytest.fixture(autouse=True)
def _with_train():
    global distributed
    from support import distributed


@pytest.fixture
def run(tmp_path, trace, request):
    def run(curves, *callbacks, on_s3=False, config=None, tuning=None, **options):
        storage = request.getfixturevalue("bucket").storage_path if on_s3 else tmp_path
        config = {"trace": str(trace), **(config or {})}
        options.setdefault("trainable", distributed.trainable)
        tuning = {"reuse_actors": False, **(tuning or {})}
        results = sweep(storage, curves, *callbacks, config=config, tuning=tuning, **options)
        until(lambda: ray.available_resources().get("CPU") == 2, timeout=15)
        return results

    return run


def stored(results):
    experiment = open_store(best(results).path).split()[0].split()[0]
    return {
        found[0]
        for name in experiment.walk("")
        if (found := re.match(r".*/checkpoint_\d[^/]*/", name))
    }


@pytest.mark.parametrize(
    ("fsdp", "hold", "on_s3"),
    [
        (False, None, False),
        (True, 60, True),
        *(
            pytest.param(*case, marks=RELEASE)
            for case in [(True, None, False), (False, 60, False), (False, None, True)]
        ),
    ],
)
def test_only_the_wanted_are_written_once_and_load_in_one_process(
    run, trace, said, fsdp, hold, on_s3
):
    curves = [[1, 2, 7, 3, 3, 3, 3, 3, 3, 3], [1, 1, 1, 1, 1, 8, 9, 1, 1, 1]]
    policy = KeepBest("score", "max", scope="experiment", hold_seconds=hold)
    results = run(curves, policy, on_s3=on_s3, config={"fsdp": fsdp})
    writes = ["3", "7"] if hold else ["1", "2", "3", "6", "7"]
    assert traced(trace, "write0") == traced(trace, "write1") == writes
    assert traced(trace, "wanted0") == traced(trace, "wanted1")
    assert any(
        f"{len(writes)} written, {20 - len(writes)} skipped" in line for line in said(logging.INFO)
    )
    assert (results.num_errors, said(), best(results).score) == (0, [], 9)
    assert len(stored(results)) == len(ranking(results)) <= 2
    distributed.assert_is_of_its_epoch(best(results))


@pytest.mark.parametrize("fsdp", [pytest.param(False, marks=RELEASE), True])
def test_a_rank_that_dies_in_a_save_and_trains_own_retry(run, trace, fsdp):
    config = {"fsdp": fsdp, "retries": 1, "dies_saving": 3}
    results = run([[1, 2, 9, 10]], KeepBest("score", "max", k=9, hold_seconds=None), config=config)
    assert (results.num_errors, traced(trace, "start1")) == (0, ["0", "2"])
    assert [saved.iteration for saved in ranking(results)] == [4, 3, 2, 1]
    assert len(stored(results)) == 4
    for saved in ranking(results):
        distributed.assert_is_of_its_epoch(saved)


@pytest.mark.parametrize("fsdp", [False, pytest.param(True, marks=RELEASE)])
def test_tunes_retry_resumes_from_what_was_held(run, trace, fsdp):
    policy, retry = KeepBest("score", "max", hold_seconds=60), tune.FailureConfig(max_failures=1)
    results = run(
        [[1, 2, 3, 4]], policy, config={"fsdp": fsdp, "raises_at": 3}, failure_config=retry
    )
    assert (results.num_errors, traced(trace, "start0")) == (0, ["0", "2"])
    distributed.assert_is_of_its_epoch(best(results))


class Terminate(tune.Callback):
    def __init__(self, *epochs):
        self.epochs = epochs

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if result["epoch"] in self.epochs:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("fsdp", [pytest.param(False, marks=RELEASE), True])
def test_a_suspension_resumes_on_one_worker_and_on_three(run, tmp_path, trace, fsdp):
    curve, policy = [5, 0, 0, 0, 0, 0, 0, 0, 9], KeepBest("score", "max")
    results = run([curve], policy, Terminate(2, 5), config={"fsdp": fsdp}, stop=OnRequest(grace=60))
    for workers in (3, 1):
        reached = results[0].metrics["epoch"]
        Path(f"{trace}.workers").write_text(str(workers))
        results = tune.Tuner.restore(results.experiment_path, distributed.trainable).fit()
        assert traced(trace, "start0")[-1] == str(reached)
    assert (results.num_errors, best(results).iteration, len(traced(trace, "wanted0"))) == (0, 9, 9)
    distributed.assert_is_of_its_epoch(best(results))


def light_loop(config):
    """An unedited loop, with no PyTorch to import."""
    for score in config["curve"]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, f"rank-{ray.train.get_context().get_world_rank()}").write_text(str(score))
            ray.train.report({"score": score}, ray.train.Checkpoint.from_directory(folder))


def light(make_run, workers=2):
    def train(config):
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        scaling = ray.train.ScalingConfig(
            num_workers=workers, resources_per_worker={"CPU": 0.75 / workers}
        )
        DataParallelTrainer(
            loop, train_loop_config=config, scaling_config=scaling, run_config=make_run()
        ).fit()

    loop = type(light_loop)(
        light_loop.__code__,
        {"tempfile": tempfile, "Path": Path, "ray": ray, "__name__": "__main__"},
    )
    return tune.with_resources(train, {"cpu": 0.25})


def logs():
    """By name, since Ray moves the logs of workers that have ended."""
    session = ray._private.worker._global_node.get_logs_dir_path()
    return {f.name: f.read_text(errors="replace") for f in Path(session).rglob("worker-*.err")}


def tracebacks_since(before):
    new = [text[len(before.get(name, "")) :] for name, text in logs().items()]
    # One error may be a chain of tracebacks, which a line of explanation joins.
    errors = [one for text in new for one in re.split(r"(?<!:\n\n)(?=Traceback \()", text)[1:]]
    # Train's own cleaner of placement groups fails if it finds several Rays on the machine.
    return [error for error in errors if "multiple active Ray" not in error]


@RELEASE
def test_asha_over_eight_trials_on_resources_for_two(run):
    from tune_policies.integrations.ray_train import run_config

    before, curves = logs(), [[9 - n] * 4 for n in range(8)]
    scheduler = ASHAScheduler("training_iteration", "score", "max", 4, 1, 2)
    tuning = {"scheduler": scheduler, "max_concurrent_trials": 2}
    policy = KeepBest("score", "max", hold_seconds=60)
    results = run(curves, policy, trainable=light(run_config, workers=1), tuning=tuning)
    assert (results.num_errors, best(results).score) == (0, 9)
    assert sum(result.metrics["training_iteration"] for result in results) < 20
    assert tracebacks_since(before) == []


def test_a_threshold_ends_the_workers_quietly(run, said):
    from tune_policies.integrations.ray_train import run_config

    before, stop = logs(), GlobalThreshold("score", 9, mode="max")
    results = run(
        [[2, 1, 9, *[0] * 500]], KeepBest("score", "max"), trainable=light(run_config), stop=stop
    )
    assert {file.name: file.read_text() for file in Path(best(results).path).iterdir()} == {
        "rank-0": "9",
        "rank-1": "9",
    }
    assert tracebacks_since(before) == []
    assert said() == []
    assert any("3 written, 0 skipped" in line for line in said(logging.INFO))


def test_a_long_write_stops_no_worker_fails_no_health_check_and_leaves_nothing(run, tmp_path, said):
    from tune_policies.integrations.ray_train import run_config

    link, times = Link(tmp_path / "link").block().fail(1), []

    def impatient():
        limit = "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S"
        os.environ[limit] = "3"  # Train hands its own variables on to its controller.
        return run_config()

    def has_waited(trials):
        if trials and trials[0].last_result.get("training_iteration") == 6:
            times.append(time.monotonic())
        return times and times[-1] - times[0] > 6

    callbacks = KeepBest("score", "max"), When(has_waited, link.unblock)
    results = run([[1, 2, 3, 9, 4, 5]], *callbacks, trainable=light(impatient), **link.options)
    files = Path(best(tmp_path / "sweep").path).iterdir()
    assert {file.name: file.read_text() for file in files} == {"rank-0": "9", "rank-1": "9"}
    assert (results.num_errors, said(logging.ERROR), held_folders()) == (0, [], set())
    assert len(set(link.begun)) <= 3


def test_a_run_of_train_alone_is_read_and_resumed(tmp_path, trace, cli):
    from ray.train.torch import TorchTrainer

    result = TorchTrainer(
        distributed.loop,
        train_loop_config={"trace": str(trace), "curve": [1, 9, 2], "fsdp": True, "raises_at": 3},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            "alone", str(tmp_path), failure_config=ray.train.FailureConfig(1)
        ),
    ).fit()
    assert traced(trace, "start0")[-1] in ("1", "2")  # Train's poll may have missed the second.
    assert cli("best", result.path, "--metric=score", "--mode=max", "--json")["score"] == 9
    for saved in ranking(result, metric="score", mode="max"):
        distributed.assert_is_of_its_epoch(saved)


def test_lightning_and_transformers(run, tmp_path):
    import lightning
    import torch
    import transformers
    from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment

    from tune_policies.integrations import lightning as ours
    from tune_policies.integrations.torch import load_best
    from tune_policies.integrations.transformers import RayTrainReportCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            return -self.weight.sum()

        def validation_step(self, batch):
            self.log("eval_loss", (self.weight - 2).abs().item(), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 4}
    bert = partial(
        transformers.BertForSequenceClassification,
        transformers.BertConfig(intermediate_size=8, **sizes),
    )
    data = [{"input_ids": torch.tensor([n % 2 + 1] * 4), "labels": n % 2} for n in range(8)]

    def loop(config):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        if config["curve"] == "lightning":
            plugins = {"strategy": RayDDPStrategy(), "plugins": [RayLightningEnvironment()]}
            trainer = lightning.Trainer(
                max_epochs=4,
                callbacks=[ours.RayTrainReportCallback()],
                devices=1,
                **plugins,
                **quiet,
            )
            return trainer.fit(Module(), [0], [0])
        arguments = transformers.TrainingArguments(
            tmp_path / "output",
            eval_strategy="epoch",
            save_strategy="no",
            num_train_epochs=4,
            learning_rate=3.0,
            use_cpu=True,
            average_tokens_across_devices=False,  # It would double this model's eval_loss.
            report_to=[],
        )
        callbacks = [RayTrainReportCallback()]
        transformers.Trainer(
            bert(), arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks
        ).train()
        return None

    trainable = tune.with_resources(partial(distributed.train, loop=loop), {"cpu": 0.25})
    results = run(
        ["lightning", "transformers"],
        KeepBest("eval_loss", "min", hold_seconds=60),
        trainable=trainable,
    )
    assert results.errors == []
    assert [result.metrics["training_iteration"] for result in results] == [4, 4]
    first, second = (best(result.path) for result in results)
    load_best(first, module := Module())
    assert (first.score, first.iteration, module.weight.item()) == (0, 2, 2)
    load_best(second, model := bert().eval())
    assert model(**torch.utils.data.default_collate(data)).loss.item() == pytest.approx(
        second.score, rel=1e-3
    )
    assert second.score == results[1].metrics_dataframe["eval_loss"].min()
    assert not list(tmp_path.glob("output/checkpoint-*"))


def test_lightnings_shards_come_from_every_node_and_earn_the_steps_loss(run, tmp_path):
    import lightning
    import torch

    from tune_policies.integrations.torch import load_best

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 2, bias=False)
            torch.nn.init.ones_(self.layer.weight)

        def configure_model(self):
            torch.distributed.fsdp.fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            self.log("loss", loss := self.layer(torch.ones(1)).square().sum())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.25)

    def loop(config):
        from ray.train.lightning import RayLightningEnvironment

        from tune_policies.integrations.lightning import RayTrainReportCallback

        # As on two nodes, one path leads each rank to a folder that the other cannot see.
        (node := tmp_path / f"node-{ray.train.get_context().get_world_rank()}").mkdir()
        os.chdir(node)
        tempfile.tempdir = "/proc/self/cwd"
        lightning.Trainer(
            devices=2,
            max_epochs=4,
            strategy=lightning.pytorch.strategies.ModelParallelStrategy(2, 1),
            plugins=[RayLightningEnvironment()],
            callbacks=[RayTrainReportCallback(checkpoint_frequency=2)],
            logger=False,
            enable_checkpointing=False,
        ).fit(Module(), [0])

    trainable = tune.with_resources(partial(distributed.train, loop=loop), {"cpu": 0.25})
    results = run([None], KeepBest("loss", "min"), trainable=trainable)
    assert list(results[0].metrics_dataframe["epoch"]) == [1, 3]
    saved = load_best(results, module := Module())
    assert module.layer(torch.ones(1)).square().sum().item() == saved.score == 2 / 64
    assert not list(tmp_path.glob("node-*/tune-policies-shards-*"))


def test_a_rank_that_reports_alone_meets_trains_timeout(run):
    def loop(config):
        if ray.train.get_context().get_world_rank() == 0:
            ray.train.report({"score": 1})

    def train(config):
        os.environ["RAY_TRAIN_COLLECTIVE_TIMEOUT_S"] = "2"
        distributed.train(config, loop)

    results = run(
        [None], KeepBest("score", "max"), trainable=tune.with_resources(train, {"cpu": 0.25})
    )
    assert "timed out" in str(results.errors[0])
