"""The one Ray that the tests share."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from support import fork_server
from support.waiting import until

_FRAMEWORKS = "torch._dynamo torch.distributed.fsdp lightning transformers.trainer peft keras"
_clusters, _servers = [], {}


@contextmanager
def running():
    os.environ[fork_server.SOCKET] = os.path.join(os.environ["HOME"], "fork")
    try:
        fork_workers(with_frameworks=False)
        _start()
        yield
    finally:
        _stop()
        while _servers:
            _, server = _servers.popitem()
            server.kill()
            server.wait()


def fork_workers(with_frameworks):
    """Choose the server from which new workers are forked, and start it if it is not running."""
    if not _can_fork():
        return
    link = Path(os.environ[fork_server.SOCKET])
    socket = link.with_name("frameworks" if with_frameworks else "tune")
    if socket not in _servers:
        socket.unlink(missing_ok=True)
        modules = _FRAMEWORKS.split() if with_frameworks else []
        _servers[socket] = subprocess.Popen(
            [sys.executable, "-m", "support.fork_server", "serve", socket, *modules],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        until(socket.exists, timeout=200)
    (new := link.with_name("new")).symlink_to(socket)
    new.replace(link)


def _can_fork():
    """Older Rays read a worker's job from the environment when they are imported."""
    return tuple(map(int, version("ray").split(".")[:2])) >= (2, 61)


def _start():
    import ray
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 10**8}
    if _can_fork():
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
