"""Starts Ray's workers by forking a process that has already imported Tune.

A new worker spends two seconds on importing Tune, and ten more on the frameworks. The workers are
Ray's own in every other way. The raylet runs this file in place of its `setup_worker.py`.
"""

import argparse
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading

SOCKET = "TUNE_POLICIES_TEST_FORK_SERVER"


def serve(path, modules):
    for name in ("ray.tune", "tune_policies.api.callbacks", *modules):
        importlib.import_module(name)
    gc.freeze()  # Otherwise each worker's first collection copies every page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server = socket.socket(socket.AF_UNIX)
    server.bind(path)
    server.listen(64)
    while True:
        launcher, _ = server.accept()
        if os.fork() == 0:
            server.close()
            return launcher
        launcher.close()


def become_worker(launcher):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with launcher.makefile() as stream:
        sys.argv, environment = json.loads(stream.readline())
    os.environ.clear()
    os.environ.update(environment)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()

    def die_with_launcher():
        launcher.recv(1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=die_with_launcher, daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


def launch(arguments):
    """Stand in for the worker, which is the process that the raylet watches and kills."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", type=json.loads)
    parser.add_argument("--language")
    known, arguments = parser.parse_known_args(arguments)
    variables = (known.context or {}).get("env_vars", {})
    os.environ.update(variables)
    if "PYTHONPATH" in variables:  # It asks for other code than the server has imported.
        os.execv(sys.executable, [sys.executable, *arguments])
    server = socket.socket(socket.AF_UNIX)
    server.connect(os.environ[SOCKET])
    server.sendall(json.dumps([arguments, dict(os.environ)]).encode() + b"\n")
    server.recv(1)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        become_worker(serve(sys.argv[2], sys.argv[3:]))
    else:
        launch(sys.argv[1:])
