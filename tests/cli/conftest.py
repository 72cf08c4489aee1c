import json
import subprocess
import sys

import pytest


@pytest.fixture
def cli():
    """Runs the command as a real process, and checks its exit status."""

    def run(*args, status=0):
        command = [sys.executable, "-m", "tune_policies", *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        assert done.returncode == status, done.stdout + done.stderr
        return json.loads(done.stdout) if "--json" in args else done.stdout + done.stderr

    return run
