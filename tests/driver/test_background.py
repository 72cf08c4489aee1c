"""With default arguments, no trial waits for storage that is not its node's own disk."""

import logging
import os
import signal
import stat
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray import tune
from ray.tune.logger import LoggerCallback
from ray.tune.schedulers import HyperBandScheduler, PopulationBasedTraining

import tune_policies
from tune_policies import GlobalThreshold, KeepBest, best, ranking, winner
from tune_policies.ray_compat.controller import find_controller
from tune_policies.storage import disk

from support.kills import configure, driver, restore
from support.sweeps import (
    Seen,
    When,
    assert_labelled,
    held_folders,
    iteration_in,
    iterations_on_disk,
    on_disk,
    sweep,
    traced,
)
from support.trainables import (
    Climber,
    Replay,
    Snapshotting,
    climb_gated,
    note,
    read_model,
    replay_gated,
    replay_snapshots,
    replay_stock,
    write_model,
)
from support.waiting import until

pytestmark = pytest.mark.usefixtures("ray_cluster")
BY_SCORE = {"metric": "score", "mode": "max"}


def reached(iteration, trial=0):
    return lambda trials: (
        len(trials) > trial and trials[trial].last_result.get("training_iteration", 0) >= iteration
    )


def after_a_write_begins(link, tmp_path, score):
    """A point of a curve, and the callback that lets the trial get to it."""
    flag = tmp_path / "begun"
    return {"score": score, "await": str(flag)}, When(lambda _: link.begun, flag.touch)


def trial_folder(tmp_path, number=0):
    return next(tmp_path.glob(f"sweep/*_{number:05d}_*"))


@pytest.mark.parametrize("trainable", [replay_stock, replay_gated, Replay, replay_snapshots])
@pytest.mark.any_ray
def test_a_trial_runs_on_while_a_write_is_stuck(tmp_path, link, said, trainable):
    second, begun = after_a_write_begins(link, tmp_path, 2)
    copies = []

    class Count(tune.Callback):
        def on_trial_result(self, **info):
            copies.append(len(held_folders()))

    curve, free = [1, second, *range(3, 20), 5, 6], When(reached(21), link.unblock)
    callbacks = KeepBest("score", "max"), begun, free, Count()
    options = {"trainable": trainable, "tuning": BY_SCORE, **link.block().options}
    results = sweep(tmp_path, [curve], *callbacks, **options)
    saved, is_class = best(tmp_path / "sweep"), trainable is Replay
    assert_labelled(saved)
    assert (saved.score, len(link.begun), said()) == (19, 2 if is_class else 3, [])
    assert iteration_in(results.get_best_result().checkpoint) == (19 if is_class else 21)
    assert iterations_on_disk(trial_folder(tmp_path)) == ([19] if is_class else [19, 21])
    assert 0 < max(copies) <= 1 + 3
    assert not held_folders()


@pytest.mark.parametrize("trainable", [replay_stock, Replay])
def test_a_resume_point_is_written_in_the_background_too(tmp_path, link, trainable):
    second, begun = after_a_write_begins(link, tmp_path, 1)
    policy, free = KeepBest("score", "max", recovery_seconds=0), When(reached(4), link.unblock)
    options = {"trainable": trainable, **link.block().options}
    sweep(tmp_path, [[9, second, 2, 3]], policy, begun, free, **options)
    assert (iterations_on_disk(trial_folder(tmp_path)), 1 in link.begun) == ([1, 4], False)


@pytest.mark.parametrize(
    ("trainable", "hold", "is_local"),
    [
        (replay_stock, 0, True),
        (Replay, 0, True),
        (replay_stock, None, False),
        (Snapshotting, None, True),
    ],
)
def test_where_a_copy_is_no_quicker_or_not_wanted_tune_stores_at_once(
    tmp_path, link, trainable, hold, is_local
):
    class Stored(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            before = trial.checkpoint and iteration_in(trial.checkpoint)
            seen.append((before, len(held_folders())))

    seen, policy = [], KeepBest("score", "max", hold_seconds=hold)
    options = {} if is_local else link.options
    sweep(tmp_path, [[1, 2, 3]], policy, Stored(), trainable=trainable, **options)
    assert seen == [(None, 0), (1, 0), (2, 0)]


@pytest.mark.parametrize(
    ("kind", "is_own"),
    [("xfs", True), ("tmpfs", True), ("nfs4", False), ("lustre", False), ("fuse.gcsfuse", False)],
)
def test_a_mounted_network_disk_is_not_the_nodes_own(monkeypatch, kind, is_own):
    mounts = [
        SimpleNamespace(mountpoint=at, fstype=fstype, opts="rw")
        for at, fstype in (("/", "ext4"), (f"/{kind}", "autofs"), (f"/{kind}", kind))
    ]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    assert (disk.is_own(f"/{kind}/results"), disk.is_own(f"/{kind}-not/results")) == (is_own, True)


def test_a_folder_that_is_rewritten_in_place_and_get_checkpoint(tmp_path, link, trace):
    def train(config):
        (folder := Path("model")).mkdir()
        for iteration, score in enumerate([1, 2, 9, 3, 4], 1):
            write_model(folder, {}, tune.get_context().get_trial_id(), iteration)
            tune.report({"score": score}, checkpoint=tune.Checkpoint.from_directory(folder))
        write_model(folder, {}, "changed", 0)
        link.unblock()
        note(config, "newest", iteration_in(tune.get_checkpoint()))
        tune_policies.report({"score": 10}, save=lambda to: write_model(to, {}, "last", 6))
        note(config, "newest", iteration_in(tune.get_checkpoint()))

    options = {"trainable": train, "config": {"trace": str(trace)}, **link.block().options}
    sweep(tmp_path, None, KeepBest("score", "max", k=2), **options)
    assert traced(trace, "newest") == ["5", "6"]
    assert iterations_on_disk(trial_folder(tmp_path)) == [3, 6]


@pytest.mark.parametrize("trainable", [replay_stock, Replay])
@pytest.mark.quick
def test_a_write_that_fails_is_tried_again(tmp_path, link, said, trainable):
    sweep(tmp_path, [[9]], KeepBest("score", "max"), trainable=trainable, **link.fail(3).options)
    assert_labelled(best(tmp_path / "sweep"))
    assert (link.begun, said(logging.ERROR)) == ([0] * 4, [])
    assert "the link is down. Its copy stays" in said()[0]


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.any_ray
def test_a_failed_trials_write_holds_up_no_other_and_is_never_cut_off(
    tmp_path, link, trace, monkeypatch, retries
):
    monkeypatch.setenv("TUNE_FORCE_TRIAL_CLEANUP_S", "1")  # Then Tune kills a stopping actor.
    failed, freed, steps = tmp_path / "failed", tmp_path / "freed", []

    def train(config):
        if config["curve"]:
            return replay_stock(config)
        while not freed.exists():
            time.sleep(0.05)
            tune.report({"score": 0, "late": failed.exists()})
        return None

    def has_run_on(trials):
        if any(trial.last_result.get("late") for trial in trials):
            steps.append(time.monotonic())
        return steps and steps[-1] - steps[0] > 2

    def shorten_tunes_grace():
        find_controller()._actor_force_cleanup_timeout = 0

    results = sweep(
        tmp_path,
        [[9, 1, {"score": 2, "fail_once": str(failed)}], []],
        KeepBest("score", "max"),
        When(bool, shorten_tunes_grace),
        When(has_run_on, lambda: (link.unblock(), freed.touch())),
        trainable=train,
        config={"trace": str(trace)},
        tuning={"max_concurrent_trials": 2, "reuse_actors": False},
        failure_config=tune.FailureConfig(max_failures=retries),
        **link.block().options,
    )
    assert (results.num_errors, len(traced(trace, "step"))) == (1 - retries, 3 + retries)
    assert iterations_on_disk(trial_folder(tmp_path)) == [1, 2 + retries]


@pytest.mark.quick
def test_a_logger_hears_of_each_late_checkpoint_before_its_trial_ends(tmp_path, link):
    events = []

    class Logger(LoggerCallback):
        def on_checkpoint(self, iteration, trials, trial, checkpoint, **info):
            events.append(("checkpoint", iteration_in(checkpoint)))

        def log_trial_save(self, trial):
            events.append(("save", iteration_in(trial.checkpoint)))

        def log_trial_end(self, trial, failed=False):
            events.append("end")

    second, begun = after_a_write_begins(link, tmp_path, 9)
    callbacks = Logger(), KeepBest("score", "max"), begun, When(reached(4), link.unblock)
    options = {"trainable": replay_stock, "stop": {"training_iteration": 4}, **link.block().options}
    sweep(tmp_path, [[1, second, 2, 3]], *callbacks, **options)
    assert events == [*((e, n) for n in (1, 2, 4) for e in ("checkpoint", "save")), "end"]


@pytest.mark.parametrize("trainable", [replay_stock, replay_snapshots])
def test_a_late_checkpoint_has_the_modes_and_the_group_of_tunes_own(tmp_path, trainable):
    groups = [1] if os.getuid() == 0 else os.getgroups()
    os.chown(tmp_path, -1, max(groups, default=-1))
    tmp_path.chmod(0o2755)

    def access(hold):
        policy = KeepBest("score", "max", hold_seconds=hold)
        folder = Path(
            best(sweep(tmp_path, [[1]], policy, trainable=trainable, name=str(hold))).path
        )
        return [
            (stat.filemode(p.stat().st_mode), p.stat().st_gid) for p in (folder, *folder.iterdir())
        ]

    assert access(60) == access(None)


@pytest.mark.quick
def test_a_thresholds_winner_is_stored_and_nothing_is_left(tmp_path, link):
    curves, stop = [[1, 2, 3, 9, 0], list(range(-500, 0))], GlobalThreshold("score", 9)
    options = {"trainable": replay_stock, "tuning": {"max_concurrent_trials": 2}, **link.options}
    sweep(tmp_path, curves, KeepBest("score", "max"), stop=stop, **options)
    assert_labelled(saved := winner(tmp_path / "sweep"))
    assert (saved.score, held_folders()) == (9, set())
    assert on_disk(tmp_path / "sweep") == {one.path for one in ranking(tmp_path / "sweep")}


@pytest.mark.parametrize("trainable", [Climber, climb_gated])
@pytest.mark.parametrize("name", ["pbt", pytest.param("hyperband", marks=pytest.mark.slow)])
def test_a_scheduler_finds_the_checkpoints_that_it_expects(tmp_path, link, trainable, name):
    def run(hold):
        scheduler = HyperBandScheduler(max_t=9)
        if name == "pbt":
            scheduler = PopulationBasedTraining(
                "training_iteration",
                perturbation_interval=3,
                quantile_fraction=0.5,
                synch=True,
                custom_explore_fn=lambda config: {"rate": config["rate"] + 0.5},
            )
        sweep(
            tmp_path,
            None,
            KeepBest("score", "max", hold_seconds=hold),
            seen := Seen(),
            trainable=trainable,
            config={"rate": tune.grid_search([7, 1] if name == "pbt" else [7, 1, 5, 3, 2])},
            tuning={**BY_SCORE, "scheduler": scheduler, "max_concurrent_trials": None},
            stop={"training_iteration": 7},
            name=str(hold),
            **link.options,
        )
        saved = best(tmp_path / str(hold))
        assert read_model(saved.path)["score"] == saved.score
        return saved.score, sorted((r["trial_id"][-5:], r["score"]) for r in seen.results)

    assert run(0) == run(None)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_driver_that_is_ended_in_mid_upload(tmp_path, link, how):
    settings = {"trials": 1, "hold": [[0, 5]], "peak": [0, 3], "peak_score": 7, "link": True}
    with driver(tmp_path, 0.2, function="unedited", **settings) as process:
        until(
            lambda: any('"iteration": 4' in m.read_text() for m in tmp_path.glob("sweep/*/*/kept*"))
        )
        link.block()
        until((tmp_path / "held-0").exists)
        (tmp_path / "held-0").unlink()
        configure(tmp_path, peak=[0, 6], peak_score=8, hold=[[0, 9]])
        until((tmp_path / "held-0").exists)
        process.send_signal(how)
        if how == signal.SIGINT:
            link.unblock()
        process.wait(60)
    link.unblock()
    score, steps_left = (8, 12) if how == signal.SIGINT else (7, 16)
    assert read_model(best(tmp_path / "sweep").path)["score"] == score
    results = restore(tmp_path, peak=None)
    assert (results[0].metrics["iterations_since_restore"], best(results).score) == (
        steps_left,
        score,
    )
