"""MLflow on a local SQLite store, and Weights & Biases offline, each beside Ray's own callback."""

import json
from pathlib import Path

import pytest

from tune_policies import KeepBest

from support.sweeps import sweep
from support.trainables import read_model

pytestmark = [pytest.mark.slow, pytest.mark.minimums, pytest.mark.usefixtures("ray_cluster")]

HIDING = 'Outside the experiment, the secrets under these keys become "<hidden>": '
IMPROVING = [list(range(1, 101))]


@pytest.fixture
def uri(tmp_path, monkeypatch):
    """The database is made before the test, since MLflow 2 then replaces the log's handlers."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    from mlflow import MlflowClient

    MlflowClient(uri := f"sqlite:///{tmp_path}/mlflow.db")
    return uri


def test_mlflow_gets_one_model_from_a_hundred_improvements(tmp_path, uri, said):
    from mlflow import MlflowClient
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    from tune_policies.integrations.mlflow import LogBest

    policy = KeepBest("score", "max", on_best=LogBest(experiment_name="digits", tracking_uri=uri))
    theirs = MLflowLoggerCallback(tracking_uri=uri, experiment_name="digits")
    sweep(tmp_path, IMPROVING, policy, theirs, config={"net": {"size": 3, "api_key": "a"}})

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("digits").experiment_id])
    [ours] = [run for run in runs if client.list_artifacts(run.info.run_id)]
    assert (len(runs), said()) == (2, [HIDING + "net/api_key."])
    assert ours.data.params["net/api_key"] == "<hidden>"
    assert (ours.data.metrics, ours.data.params["net/size"]) == ({"score": 100}, "3")
    assert read_model(client.download_artifacts(ours.info.run_id, "model"))["iteration"] == 100


def test_wandb_gets_one_model_from_a_hundred_improvements(tmp_path, monkeypatch, said):
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DATA_DIR": str(tmp_path / "data"),
    }
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    import wandb
    from ray.air.integrations.wandb import WandbLoggerCallback

    from tune_policies.integrations.wandb import LogBest

    policy = KeepBest("score", "max", on_best=LogBest(project="digits", dir=str(tmp_path / "ours")))
    excludes = ["customer", "config/data/owner"]
    theirs = WandbLoggerCallback(
        project="digits", mode="offline", dir=str(tmp_path / "theirs"), excludes=excludes
    )
    private = {"customer": "private-1", "data": {"owner": "private-2"}, "hf_token": "private-3"}
    try:
        sweep(tmp_path, IMPROVING, policy, theirs, config={"note": "from-the-config", **private})
    finally:
        wandb.teardown()

    [log] = tmp_path.glob("ours/wandb/offline-run-*/*.wandb")
    assert all(
        word in log.read_bytes() for word in (b"best-model", b"model.json", b"from-the-config")
    )
    assert b"private-" not in log.read_bytes()
    [staged] = Path(offline["WANDB_DATA_DIR"]).glob("artifacts/staging/*")
    assert (json.loads(staged.read_text())["iteration"], said()) == (100, [HIDING + "hf_token."])
    assert list(tmp_path.glob("theirs/wandb/offline-run-*"))
