import os
import subprocess
import sys

import pytest


def run_with_train_v2(script, folder):
    environment = {**os.environ, "RAY_TRAIN_V2_ENABLED": "1"}
    command = [sys.executable, "-c", script, folder]
    return subprocess.check_output(command, env=environment, text=True)


@pytest.mark.slow
def test_run_config_refuses_train_v1(monkeypatch):
    from tune_policies.integrations.ray_train import run_config

    monkeypatch.setenv("RAY_TRAIN_V2_ENABLED", "0")
    with pytest.raises(RuntimeError, match="Set RAY_TRAIN_V2_ENABLED=1"):
        run_config()


SWEPT = """
import pathlib, sys, tempfile
import ray, ray.train
from ray import tune
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from tune_policies import KeepBest, best
from tune_policies.integrations.ray_train import run_config

def loop():
    for loss in (5, 1, 3):
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "loss").write_text(str(loss))
            ray.train.report({"loss": loss}, ray.train.Checkpoint.from_directory(folder))

def train(config):
    scaling = ray.train.ScalingConfig(num_workers=1)
    DataParallelTrainer(loop, scaling_config=scaling, run_config=run_config()).fit()

ray.init(address="local", num_cpus=3, include_dashboard=False)
run = tune.RunConfig(storage_path=sys.argv[1], callbacks=[KeepBest("loss", "min")])
saved = best(tune.Tuner(train, run_config=run).fit())
print("the best has", saved.score, pathlib.Path(saved.path, "loss").read_text())
"""


@pytest.mark.slow
@pytest.mark.minimums
@pytest.mark.release  # On the newest Ray, test_train.py covers the same.
def test_run_config_keeps_the_best_on_every_ray(tmp_path):
    assert "the best has 1.0 1" in run_with_train_v2(SWEPT, tmp_path)


RETRIED = """
import sys, tempfile
import ray, ray.train, torch
from ray.train.torch import TorchTrainer
from tune_policies.integrations.torch import State

def loop():
    state = State(model=torch.nn.Linear(1, 1))
    start = state.resume()
    for epoch in range(start, 3):
        assert start or epoch < 2, "a planned failure"
        with tempfile.TemporaryDirectory() as folder:
            state.save(folder)
            ray.train.report({"start": start}, ray.train.Checkpoint.from_directory(folder))

ray.init(address="local", num_cpus=2, include_dashboard=False)
run = ray.train.RunConfig(storage_path=sys.argv[1], failure_config=ray.train.FailureConfig(1))
scaling = ray.train.ScalingConfig(num_workers=1)
result = TorchTrainer(loop, scaling_config=scaling, run_config=run).fit()
print("resumed at", result.metrics["start"])
"""


@pytest.mark.slow
@pytest.mark.minimums
@pytest.mark.release  # On the newest Ray, test_train.py covers the same.
def test_state_counts_the_reports_of_a_plain_train_worker(tmp_path):
    assert "resumed at 2" in run_with_train_v2(RETRIED, tmp_path)
