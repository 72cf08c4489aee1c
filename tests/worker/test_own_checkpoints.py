"""`hold_seconds` for a function that calls `tune.report` with checkpoints of its own."""

import errno
import logging
import os
import signal
import tempfile
from pathlib import Path

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler, PopulationBasedTraining

from tune_policies import CheckpointPolicy, KeepBest, OnRequest, best, ranking
from tune_policies.core.records import layout
from tune_policies.experiment import codec
from tune_policies.storage.locations import open_store

from support.kills import driver, restore
from support.sweeps import Seen, assert_sound, iteration_in, iterations_on_disk, sweep, traced
from support.trainables import climb, note, read_model, replay_stock, write_model
from support.waiting import until

pytestmark = pytest.mark.usefixtures("ray_cluster")
BY_SCORE = {"metric": "score", "mode": "max"}


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def storage(request, tmp_path):
    if request.param == "disk":
        return tmp_path
    return request.getfixturevalue("bucket").storage_path


def holding(seconds=600, **options):
    return KeepBest("score", "max", hold_seconds=seconds, **options)


def written(results):
    store = open_store(best(results).path).split()[0].split()[0]
    return codec.read_run(store, layout.RUN).counts["written"]


@pytest.mark.any_ray
@pytest.mark.quick
def test_one_folder_that_is_written_again_in_place(storage, tmp_path, trace, said):
    def train(config):
        (folder := Path("model")).mkdir()
        for iteration, score in enumerate([1, 2, 9, 3, 4, 5, 6], 1):
            write_model(folder, {}, tune.get_context().get_trial_id(), iteration)
            tune.report({"score": score}, checkpoint=tune.Checkpoint.from_directory(folder))
            assert read_model(folder)["iteration"] == iteration
            note(config, "held", len(list(Path(tempfile.gettempdir()).glob("*-held-*/checkpoint"))))

    results = sweep(
        storage, None, holding(), trainable=train, config={"trace": str(trace)}, tuning=BY_SCORE
    )
    assert read_model(best(results).download(tmp_path / "model"))["iteration"] == 3
    assert (iteration_in(results.get_best_result().checkpoint), written(results)) == (7, 2)
    assert max(map(int, traced(trace, "held"))) <= 1 + 3
    assert any("2 written, 5 skipped" in line for line in said(logging.INFO))


def test_what_the_script_counts_on_is_written(tmp_path):
    class Everything:
        def keep(self, checkpoints):
            return {checkpoint.id: "all" for checkpoint in checkpoints}

    curve = [1, 9, 2, 3, 4, 5, 6]
    for name, policy, keep, kept in (
        ("last three", holding(), {"num_to_keep": 3}, [2, 5, 6, 7]),
        (
            "all",
            CheckpointPolicy("score", "max", keep=Everything(), hold_seconds=600),
            {},
            range(1, 8),
        ),
        ("misspelt", KeepBest("scroe", "max", hold_seconds=600), {}, range(1, 8)),
    ):
        results = sweep(tmp_path, [curve], policy, trainable=replay_stock, keep=keep, name=name)
        assert iterations_on_disk(results[0].path) == list(kept)


@pytest.mark.any_ray
@pytest.mark.quick
def test_get_checkpoint_inside_the_function_and_after_an_exception(storage, tmp_path, trace):
    def train(config):
        replay_stock(config)
        note(config, "newest", iteration_in(tune.get_checkpoint()))

    curve = [9, 1, 2, {"score": 3, "fail_once": str(tmp_path / "failed")}, 4]
    options = {
        "failure_config": tune.FailureConfig(max_failures=1),
        "config": {"trace": str(trace)},
    }
    results = sweep(storage, [curve], holding(), trainable=train, **options)
    assert (len(traced(trace, "step")), traced(trace, "newest")) == (6, ["5"])
    assert (best(results).iteration, written(results)) == (1, 3)


def climb_unedited(config, every=1):
    trial_id, state = tune.get_context().get_trial_id(), {"height": 0.0, "iteration": 0}
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = read_model(folder)
    height = state["height"]
    for iteration in range(state["iteration"] + 1, 99):
        height, score = climb(height, config, iteration)
        with tempfile.TemporaryDirectory() as folder:
            write_model(folder, config, trial_id, iteration, height=height, score=score)
            checkpoint = tune.Checkpoint.from_directory(folder) if iteration % every == 0 else None
            tune.report({"score": score, "own_iteration": iteration}, checkpoint=checkpoint)


@pytest.mark.parametrize(
    "name", ["asha", "pbt", pytest.param("hyperband, saving now and then", marks=pytest.mark.slow)]
)
def test_under_a_scheduler_the_results_are_those_without_holding(storage, name):
    if "hyperband" in name and "://" in str(storage):
        pytest.skip("the same path as PBT's on S3")

    def run(hold):
        scheduler = {
            "asha": ASHAScheduler(max_t=7, grace_period=2, reduction_factor=2),
            "pbt": PopulationBasedTraining(
                "training_iteration",
                perturbation_interval=4,
                quantile_fraction=0.5,
                synch=True,
                custom_explore_fn=lambda config: {"rate": config["rate"] + 0.5},
            ),
        }.get(name) or HyperBandScheduler(max_t=9)
        rates = [7, 1] if name == "pbt" else [7, 1, 5, 3, 2]
        every, seen = 2 if "now" in name else 1, Seen()
        results = sweep(
            storage,
            None,
            holding(hold),
            seen,
            trainable=lambda config: climb_unedited(config, every),
            config={"rate": tune.grid_search(rates)},
            tuning={
                **BY_SCORE,
                "scheduler": scheduler,
                "max_concurrent_trials": 1 if name == "asha" else None,
            },
            stop={"training_iteration": 7},
            name=f"hold-{hold}",
        )
        steps = sorted((r["trial_id"][-5:], r["own_iteration"], r["score"]) for r in seen.results)
        if every > 1:
            # Which trial HyperBand pauses depends on timing. That one repeats only an unsaved step.
            assert all(steps.count(step) == 1 or step[1] % every for step in steps)
            steps = sorted(set(steps))
        last = iteration_in(results.get_best_result().checkpoint)
        return (steps, last, best(results).score), written(results)

    (held, fewer), (direct, writes) = run(600), run(None)
    assert held == direct
    assert fewer < writes


def test_a_suspension_repeats_no_step(storage, trace):
    class Terminate(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            if result["iterations_since_restore"] == result["training_iteration"] == 3:
                os.kill(os.getpid(), signal.SIGTERM)

    options = {"trainable": replay_stock, "config": {"trace": str(trace)}, "stop": OnRequest()}
    sweep(storage, [[9, 1, 2, 3, 4, 5, 6]], holding(), Terminate(), **options)
    assert len(traced(trace, "step")) < 7
    place, mark, query = str(storage).partition("?")
    results = tune.Tuner.restore(f"{place}/sweep{mark}{query}", replay_stock).fit()
    assert (len(traced(trace, "step")), best(results).iteration) == (7, 1)


def test_a_full_disk_and_other_storage_are_passed_on(tmp_path, said):
    def train(config):
        from pyarrow import fs

        def full(*arguments):
            raise OSError(errno.ENOSPC, "full")

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tune_policies.worker.node_copies.stage_copy", full)
            replay_stock(config)
        write_model(tmp_path, {}, tune.get_context().get_trial_id(), 3)
        (tmp_path / "there").mkdir()
        (tmp_path / "model.json").rename(tmp_path / "there/model.json")
        elsewhere = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
        tune.report({"score": 0}, checkpoint=tune.Checkpoint("there", elsewhere))

    results = sweep(tmp_path, [[1, 2]], holding(), trainable=train)
    assert (written(results), len(ranking(results))) == (3, 2)
    assert any("3 written, 0 skipped" in line for line in said(logging.INFO))
    assert_sound(results)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_driver_that_is_ended(tmp_path, how):
    policy = {"hold_seconds": 1 if how == signal.SIGKILL else 600, "recovery_iterations": None}
    settings = {"trials": 1, "hold": [[0, 13]], "peak": [0, 4], "peak_score": 7}
    with driver(tmp_path, policy=policy, function="unedited", **settings) as process:
        until((tmp_path / "held-0").exists)
        manifests = lambda: tmp_path.glob("sweep/*/policies/kept-*")  # noqa: E731
        until(
            lambda: (
                how == signal.SIGINT or any('"iteration": 12' in m.read_text() for m in manifests())
            )
        )
        process.send_signal(how)
        process.wait(60)
    assert read_model(best(tmp_path / "sweep").path)["score"] == 7
    results = restore(tmp_path, peak=None)
    assert results[0].metrics["iterations_since_restore"] == 8
    assert_sound(results, killed=True)
