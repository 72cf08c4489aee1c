"""One worker on each of two nodes, storage on S3, and a driver that is killed and restored."""

import os
import subprocess
import sys

import pytest

from tune_policies import best

from support.sweeps import traced

pytestmark = [pytest.mark.slow, pytest.mark.release]

DRIVER = """
import os, sys
from pathlib import Path
import ray
from ray import tune
from support import distributed
from support.sweeps import When, sweep
from support.waiting import until
from tune_policies import KeepBest, status

storage, trace, address = sys.argv[1:]
ray.init(address, log_to_driver=False)

# Tune's loop records the background writes, so the test asks at each turn and never blocks it.
def is_recorded(trials):
    is_stalled = any(trial.last_result.get("epoch") == 4 for trial in trials)
    return is_stalled and (saved := status(uri).best) and saved.score == 3

class NotRestored(When):
    def __reduce__(self):
        return tune.Callback, ()

uri = os.environ["EXPERIMENT"]
if Path(trace).exists():
    until(lambda: ray.available_resources().get("CPU") == 2)
    assert not tune.Tuner.restore(storage, distributed.trainable).fit().errors
else:
    config = {"trace": trace, "fsdp": True, "cpus": 0.6, "stalls_at": 5}
    callbacks = KeepBest("score", "max"), NotRestored(is_recorded, lambda: os.kill(os.getpid(), 9))
    sweep(storage, [[1, 2, 3, 0, 9]], *callbacks, trainable=distributed.trainable, config=config)
"""

CLUSTER = """
import subprocess, sys
from ray.cluster_utils import Cluster

driver, storage, experiment, trace = sys.argv[1:]
small = {"object_store_memory": 10**8}
cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
try:
    for _ in range(2):
        cluster.add_node(num_cpus=1, **small)
    for place, status in ((storage, -9), (experiment, 0)):
        done = subprocess.run([sys.executable, "-c", driver, place, trace, cluster.address])
        assert done.returncode == status
finally:
    cluster.shutdown()
"""


def test_the_workers_resume_after_a_kill(bucket, trace):
    from support import distributed

    uri, (base, mark, query) = f"{bucket.uri}/runs/sweep", bucket.storage_path.partition("?")
    places = bucket.storage_path, f"{base}/sweep{mark}{query}"
    environment = {**os.environ, "EXPERIMENT": uri, "TUNE_GLOBAL_CHECKPOINT_S": "1"}
    subprocess.run(
        [sys.executable, "-c", CLUSTER, DRIVER, *places, trace], env=environment, check=True
    )
    assert traced(trace, "start0") == traced(trace, "start1") == ["0", "3"]
    assert best(uri).score == 9
    distributed.assert_is_of_its_epoch(best(uri))
