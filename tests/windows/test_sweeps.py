"""A few real sweeps for `.ci/run windows`. They start a Ray of their own, in the usual way."""

import logging
import os
import time
from contextlib import suppress

import pytest
from ray import tune

from tune_policies import KeepBest, best, extend, report, status

pytestmark = [
    pytest.mark.skipif(os.name != "nt", reason="runs on Windows"),
    pytest.mark.timeout(600),
]


@pytest.fixture(scope="module", autouse=True)
def own_ray():
    import ray

    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=10**8, log_to_driver=False)
    yield
    with suppress(SystemError):  # Wine cannot send the Ctrl-Break with which Ray ends a process.
        ray.shutdown()


def trainable():
    def train(config):
        done = 0
        if checkpoint := tune.get_checkpoint():
            with checkpoint.as_directory() as folder, open(f"{folder}/step") as file:
                done = int(file.read())
        for step in range(done + 1, config["steps"] + 1):
            if step == config.get("waits_at"):
                while not os.path.exists(config["until"]):
                    time.sleep(0.1)
            if step == config.get("fails_at") and not done:
                raise RuntimeError("planned")
            report({"score": step}, save=lambda to, n=step: (to / "step").write_text(str(n)))

    return train


def fit(folder, config, *callbacks):
    run = tune.RunConfig(name="né à", storage_path=str(folder), callbacks=[*callbacks], verbose=0)
    return tune.Tuner(trainable(), param_space=config, run_config=run).fit()


def test_a_held_best_is_mirrored_and_the_run_is_restored_and_extended(tmp_path, cli):
    policy = KeepBest("score", "max", hold_seconds=60, mirror=tmp_path / "mirror")
    results = fit(tmp_path, {"steps": 4, "fails_at": 3}, policy)
    assert (results.num_errors, best(tmp_path / "mirror").score) == (1, 2)
    results = tune.Tuner.restore(results.experiment_path, trainable(), resume_errored=True).fit()
    assert (results.num_errors, best(results).iteration) == (0, 4)
    extend(results, trainable(), top=1, config={"steps": 5}).fit()
    assert (best(tmp_path / "mirror").download(tmp_path / "model") / "step").read_text() == "5"
    for source in (results.experiment_path, tmp_path / "mirror"):
        cli("verify", source)


def test_a_reader_that_keeps_the_old_best_open_delays_nothing(tmp_path, said):
    mirror, go_on, opened = tmp_path / "mirror", tmp_path / "go-on", []

    class Reader(tune.Callback):
        def on_step_end(self, iteration, trials, **info):
            if not opened and (mirror / "best/step").exists():
                opened.append(open(os.path.join(best(mirror).path, "step")))  # noqa: SIM115
                go_on.touch()

        def __reduce__(self):
            return tune.Callback, ()

    config = {"steps": 2, "waits_at": 2, "until": str(go_on)}
    results = fit(tmp_path, config, KeepBest("score", "max", mirror=mirror), Reader())
    with opened[0] as old:
        assert old.read() == "1"
    assert best(mirror).score == 2 and (mirror / "best/step").read_text() == "2"
    assert status(results.experiment_path).trials == {"terminated": 1}
    assert any("Could not clean up" in line for line in said()) and not said(logging.ERROR)
