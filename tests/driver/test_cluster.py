"""Two nodes on loopback with storage on S3. Each trial's node is killed in mid-run."""

import json
import os
import subprocess
import sys

import pytest

from tune_policies import ranking

from support.sweeps import assert_labelled

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sys
from pathlib import Path
import ray
from ray import tune
from ray.cluster_utils import Cluster
from support.sweeps import Seen, iteration_in, named_by, sweep
from support.trainables import Replay, replay_gated
from tune_policies import KeepBest

storage, kind, trace = sys.argv[1:]
small = {"object_store_memory": 10**8}
cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
nodes = [cluster.add_node(num_cpus=1, **small)]
ray.init(cluster.address, log_to_driver=False)

# The fifth step waits until the background writes of these iterations have reached storage.
awaited, stored = {2, 4}, Path(f"{trace}.stored")

class Killer(Seen):
    def on_checkpoint(self, iteration, trials, trial, checkpoint, **info):
        awaited.discard(iteration_in(checkpoint))
        if not awaited:
            stored.touch()

    def on_trial_result(self, iteration, trials, trial, result, **info):
        super().on_trial_result(iteration, trials, trial, result)
        if len(self.results) == 6:
            cluster.remove_node(nodes[0], allow_graceful=False)
            cluster.add_node(num_cpus=1, **small)

    def __reduce__(self):
        return Seen, ()

killer = Killer()
results = sweep(
    storage,
    [[1, 9, 2, 3, {"score": 2, "await": str(stored)}, 2, 2, 8], [4, 5, 1]],
    KeepBest("score", "max", k=2, scope="experiment", recovery_iterations=4),
    killer,
    trainable=Replay if kind == "class" else replay_gated,
    config={"trace": trace},
    failure_config=tune.FailureConfig(max_failures=2),
)
steps = [result["training_iteration"] for result in killer.results]
with open(f"{trace}.json", "w") as file:
    json.dump([results.num_errors, steps, sorted(named_by(results))], file)
ray.shutdown()
cluster.shutdown()
"""


@pytest.mark.parametrize("kind", ["class", "function"])
def test_the_best_outlasts_its_node(tmp_path, bucket, trace, kind):
    endpoint = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
    storage = f"{bucket.uri}?endpoint_override={endpoint}&scheme=http"
    subprocess.run([sys.executable, "-c", SCRIPT, storage, kind, trace], check=True)
    errors, steps, named = json.loads(trace.with_suffix(".json").read_text())

    assert (errors, steps) == (0, [1, 2, 3, 4, 5, 6, 5, 6, 7, 8, 1, 2, 3])
    assert trace.read_text().count("save") == 5
    kept = ranking(f"{bucket.uri}/sweep")
    assert [saved.score for saved in kept] == [9, 8]
    for saved in kept:
        assert_labelled(saved, saved.download(tmp_path / "model"))
    stored = {key.rpartition("/")[0] for key in bucket.listing() if "/checkpoint_" in key}
    assert sorted(f"{bucket.name}/{folder}" for folder in stored) == named
    assert len(named) == 2


def test_a_hold_on_another_node_is_written_there_or_lost_with_it(tmp_path, bucket, trace):
    endpoint = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
    storage = f"{bucket.uri}?endpoint_override={endpoint}&scheme=http"
    script = SCRIPT.replace("recovery_iterations=4", "recovery_iterations=4, hold_seconds=600")
    script = script.replace('"score": 2,', '"score": 10,')
    ended = subprocess.run(
        [sys.executable, "-c", script, storage, "class", trace],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "at iteration 5 could not be stored: the node that held it is gone" in ended.stderr
    kept = ranking(f"{bucket.uri}/sweep")
    assert [saved.score for saved in kept] == [10, 9]  # The retry has reached 10 again.
    for saved in kept:
        assert_labelled(saved, saved.download(tmp_path / "model"))
