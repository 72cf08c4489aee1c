"""`tune-policies run` on scripts that do not know of the package."""

import os
import signal
import subprocess
import sys

import pytest

from tune_policies import best, ranking, stop_reason
from tune_policies.cli import flags
from tune_policies.ray_compat.trainables import takes_callbacks_from_environment

from support.sweeps import Seen, sweep
from support.trainables import replay_stock

RUN = [sys.executable, "-m", "tune_policies", "run"]
needs_the_variable = pytest.mark.skipif(not takes_callbacks_from_environment(), reason="an old Ray")

SCRIPT = """
import sys
from ray import tune
from support.trainables import Replay
tune.run(Replay, name="sweep", storage_path=sys.argv[1], metric="score", mode="max", verbose=0,
         config={"curve": tune.grid_search([[1, 5, 2, 99], [3, 9, 1, 1], [1]])},
         stop={"training_iteration": 3}, max_concurrent_trials=1)
print(sys.argv[2:])
sys.exit(3)
"""


@needs_the_variable
def test_it_gives_what_the_two_lines_give_and_passes_the_rest_through(ray_cluster, tmp_path):
    import ray

    environment = {**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    options = ["--k", "2", "--scope", "experiment", "--stop-at", "9", "--mirror", tmp_path / "a b"]
    command = [*RUN, *options, "--", sys.executable, "-c", SCRIPT, tmp_path, "--k", "a b", "--"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.splitlines()[-1]) == (3, "['--k', 'a b', '--']")
    assert "never started" not in ended.stderr
    assert [saved.score for saved in ranking(tmp_path / "sweep")] == [9, 5]
    assert "reached 9" in stop_reason(tmp_path / "sweep")
    assert best(tmp_path / "a b").score == 9


@needs_the_variable
@pytest.mark.quick
def test_the_variables_alone_attach_it_unless_the_script_has_a_policy(
    ray_cluster, tmp_path, monkeypatch, said
):
    from tune_policies import KeepBest

    monkeypatch.setenv("RAY_TUNE_CALLBACKS", flags.CALLBACK)
    monkeypatch.setenv("TUNE_POLICIES_FLAGS", "--metric score --mode min --tie-break loss:min")
    seen, curve = (
        Seen(),
        [{"score": score, "loss": loss} for score, loss in ((1, 2), (1, 1), (5, 0))],
    )
    assert best(sweep(tmp_path, [curve], seen, trainable=replay_stock)).iteration == 2
    assert len(seen.results) == 3
    assert best(sweep(tmp_path, [curve], KeepBest("score", "max"), name="own")).score == 5
    assert said() == ["The script already has a checkpoint policy, so the flags are not used."]


@needs_the_variable
@pytest.mark.posix("sh and signals")
def test_a_signal_reaches_the_command_and_one_that_never_starts_tune_is_told():
    command = [*RUN, "--", "sh", "-c", "echo; exec sleep 100"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert "never started Tune" in process.communicate()[1]
    assert process.returncode == -signal.SIGTERM


@pytest.mark.any_ray
def test_wrong_use_is_refused_before_the_command_starts(cli):
    assert "give the command" in cli("run", "--k", 2, status=2)
    assert "max_bytes must be" in cli("run", "--max-bytes", "lots", "--", "true", status=2)
    if takes_callbacks_from_environment():
        assert "-- python train.py" in cli("run", "--", "train.py", status=1)
    else:
        assert "callbacks=[KeepBest(k=2)]" in cli("run", "--k", 2, "--", "true", status=2)


def test_flags_survive_the_variable():
    settings = {
        "metric": "-a b'c",
        "tie_break": ("x:y", "min"),
        "recovery_seconds": None,
        "mirror": ["a", "b c"],
        "no_best_dir": True,
        "stop_at": -1e-9,
    }
    assert flags.from_text(flags.to_text(settings)) == settings
