"""The server's install, as the docs give it, reads a mirror on S3."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tune_policies import TopK
from tune_policies.core.rules.scores import Objective

from support.bare_run import BareRun

ROOT = Path(__file__).parents[1]
SERVED = ROOT / "tests/support/served.py"
LACKED = "ray pandas pyarrow fsspec humanfriendly psutil tensorboardX"


def publish(folder, mirror, files=lambda score: None):
    goal = Objective("score", "max", over="fold", repeats=2)
    run = BareRun(folder, mirror, objective=goal, keep=(TopK(1, "experiment"),))
    for fold in (1, 2):
        run.start(trial := f"fold-{fold}", {"fold": fold})
        run.save(trial, fold, files(fold))
        run.end(trial)
    assert run.close() == []


@pytest.mark.slow
def test_load_best_needs_no_ray(bucket, tmp_path):
    import torch

    def weights(score):
        state = {"weight": torch.ones(1, 1), "bias": torch.tensor([float(score)])}
        torch.save(state, file := io.BytesIO())
        return {"model.pt": file.getvalue()}

    publish(tmp_path / "run", bucket.uri, weights)
    hide = f"sys.modules.update(dict.fromkeys({LACKED.split()}))"
    script = f"import runpy, sys; {hide}; runpy.run_path({str(SERVED)!r}, run_name='__main__')"
    subprocess.run([sys.executable, "-c", script, bucket.uri, tmp_path], check=True)


@pytest.mark.slow
@pytest.mark.skipif("TUNE_POLICIES_TEST_SERVER" not in os.environ, reason="run by `.ci/run server`")
def test_the_documented_install_reads_a_mirror(bucket, tmp_path):
    python = Path(os.environ["TUNE_POLICIES_TEST_SERVER"], "bin/python")
    listed = subprocess.check_output([python, "-m", "pip", "freeze"], text=True)
    assert not set(LACKED.split()) & set(re.findall(r"^[\w-]+", listed, re.MULTILINE))
    publish(tmp_path / "run", bucket.uri)
    subprocess.run([python, "-I", SERVED, bucket.uri, tmp_path], check=True, cwd=tmp_path)
