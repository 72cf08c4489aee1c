"""The one Ray that the tests share."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from support import fork_server
from support.waiting import until

_clusters = []


@contextmanager
def running():
    socket = os.environ[fork_server.SOCKET] = os.path.join(os.environ["HOME"], "fork")
    command = [sys.executable, "-m", "support.fork_server"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, **quiet) as server:
        try:
            until(Path(socket).exists)
            _start()
            yield
        finally:
            _stop()
            server.kill()


def _start():
    import ray
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 10**8}
    if tuple(map(int, ray.__version__.split(".")[:2])) >= (2, 61):
        # Older Rays read a worker's job from the environment when imported, so cannot be forked.
        node["setup_worker_path"] = fork_server.__file__
    _clusters.append(Cluster(True, head_node_args=node))
    ray.init(_clusters[0].address, log_to_driver=False)


def _stop():
    import ray

    ray.shutdown()
    while _clusters:
        _clusters.pop().shutdown()


def settle():
    """Wait until every CPU is free, and start afresh if one never is.

    Older Rays lose the CPU of a placement group that is removed while it is being made.
    """
    import ray

    try:
        until(lambda: ray.available_resources().get("CPU") == 2, timeout=20)
    except AssertionError:
        _stop()
        _start()
    for folder in _staged("*"):
        shutil.rmtree(folder, ignore_errors=True)


def wait_for_own_staging():
    """Tune stages files by name and second, so two runs that share both get each other's trials."""
    until(lambda: not _staged(time.strftime("%Y-%m-%d_%H-%M-%S")))


def _staged(second):
    sessions = [Path(cluster.head_node.get_session_dir_path()) for cluster in _clusters]
    return [path for one in sessions for path in one.glob(f"artifacts/{second}/*/driver_artifacts")]
