import os

import pytest

from tune_policies import ranking

from support.kills import driver, fetched, kill, restore, round_with_the_pack
from support.sweeps import named_by, on_disk
from support.waiting import until

pytestmark = pytest.mark.slow
RELEASE = pytest.mark.release


@pytest.mark.parametrize(
    "seed", [pytest.param(100, marks=RELEASE), pytest.param(101, marks=RELEASE), 104]
)
def test_killed_at_a_random_moment(ray_cluster, tmp_path, seed):
    round_with_the_pack(tmp_path, seed)


@pytest.mark.parametrize("seed", [102, pytest.param(103, marks=RELEASE)])
def test_killed_at_a_random_moment_with_a_mirror(ray_cluster, tmp_path, bucket, seed):
    round_with_the_pack(tmp_path, seed, f"{bucket.uri}/models")
    assert len(bucket.generations()) == 1


@RELEASE
def test_killed_with_the_experiment_on_s3(ray_cluster, tmp_path, bucket):
    endpoint = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
    storage = f"{bucket.uri}?endpoint_override={endpoint}&scheme=http"
    with driver(tmp_path, seed=300, step_s=0.1, storage=storage):
        until(lambda: "sweep/policies/best.json" in bucket.listing())
    before = fetched(f"{bucket.uri}/sweep", tmp_path / "after-kill")
    assert before > 0
    assert restore(tmp_path, scale=0.1).num_errors == 0
    assert fetched(f"{bucket.uri}/sweep", tmp_path / "after-restore") >= before
    assert len(ranking(f"{bucket.uri}/sweep")) == 1


@pytest.mark.parametrize(
    "tuning",
    ["pbt", *(pytest.param(name, marks=RELEASE) for name in ("hyperband", "asha and optuna"))],
)
def test_killed_under_a_scheduler(ray_cluster, tmp_path, tuning):
    owed = kill(tmp_path, 200, tuning=tuning)
    before = fetched(tmp_path / "sweep", tmp_path / "after-kill") or 0
    results = restore(tmp_path, scale=0.1)
    assert fetched(tmp_path / "sweep", tmp_path / "after-restore") >= before >= (owed or 0)
    assert results.num_errors == 0
    assert named_by(results) <= on_disk(results.experiment_path)
