import shutil
import signal
from pathlib import Path

import pytest
from ray import tune

from tune_policies import KeepBest, best, ranking, stop_reason
from tune_policies.core.records.layout import trial_folders
from tune_policies.experiment.reader.lookup import Reader, read_manifests
from tune_policies.storage.local import LocalStore

from support.kills import configure, driver, restore
from support.sweeps import assert_sound, iterations_on_disk, on_disk, traced
from support.trainables import Replay, read_model
from support.waiting import until

pytestmark = pytest.mark.usefixtures("ray_cluster")

PEAK = {"peak": [0, 3], "peak_score": 7}


def recorded(folder):
    reader = Reader(LocalStore(folder / "sweep"))
    return (record := reader.record()) and read_manifests(
        reader.store, record.run, trial_folders(reader.store)
    )


def kill_when_held(folder, number, **settings):
    """Kill the driver while one trial waits in its 13th step, with every save so far recorded."""
    with driver(folder, 1000, hold=[[number, 13]], **settings):
        until((folder / f"held-{number}").exists)

        def is_recorded():
            manifests = recorded(folder) or ()
            running = [manifest for manifest in manifests if not manifest.ended]
            points = [e for m in running for e in m.entries if e.config["number"] == number]
            named = [entry.path for manifest in manifests for entry in manifest.entries]
            named += [f"{m.folder}/{name}" for m in manifests for name in m.discarded]
            unnamed = on_disk(folder / "sweep") - {str(folder / "sweep" / path) for path in named}
            return len(running) == 1 and any(e.iteration >= 10 for e in points) and not unnamed

        until(is_recorded)


def first_iterations(results):
    return [
        int(r.metrics["training_iteration"] - r.metrics["iterations_since_restore"])
        for r in results
    ]


@pytest.mark.any_ray
def test_a_killed_run_is_moved_and_restored_from_checkpoints_that_tune_never_knew(tmp_path):
    kill_when_held(tmp_path, 1, trials=3, slots=1, **PEAK)
    moved = tmp_path / "moved"
    moved.mkdir()
    shutil.move(tmp_path / "sweep", moved)
    [second] = moved.glob("sweep/*_00001_*")
    (second / "checkpoint_000099").mkdir()
    (second / "checkpoint_000099/model.json").write_text("{half")

    results = restore(tmp_path, storage=str(moved), peak=None, scale=0.1)

    # The first trial had ended, and the second is newer than Tune's only snapshot.
    results_by_number = sorted(results, key=lambda result: result.config["number"])
    assert [result.metrics["training_iteration"] for result in results_by_number] == [20] * 3
    assert first_iterations(results_by_number) == [0, 10, 0]
    assert results_by_number[1].path == str(second)
    assert (best(results).score, read_model(best(results).path)["score"]) == (7, 7)
    shutil.rmtree(second / "checkpoint_000099")  # Nothing shows that Tune made it, so it stayed.
    assert on_disk(moved / "sweep") == {best(results).path}
    assert_sound(results)


@pytest.mark.slow
def test_the_best_outlasts_a_snapshot_that_was_cut_off_and_the_mirror_is_finished(tmp_path):
    mirror = tmp_path / "mirror"
    kill_when_held(tmp_path, 0, trials=1, function=True, policy={"mirror": str(mirror)}, **PEAK)
    shutil.rmtree(mirror)
    [snapshot] = tmp_path.glob("sweep/experiment_state-*")
    snapshot.write_text(snapshot.read_text()[:100])

    results = restore(tmp_path, peak=None, scale=0.1)
    assert results.num_errors == 0
    assert (best(results).score, best(mirror).score) == (7, 7)
    assert len(on_disk(tmp_path / "sweep")) <= 3  # With the leader's best and last.


@pytest.mark.slow
def test_after_ctrl_c_every_unfinished_trial_resumes(tmp_path):
    with driver(tmp_path, trials=2, hold=[[0, 13], [1, 8]], **PEAK) as process:
        until(lambda: (tmp_path / "held-0").exists() and (tmp_path / "held-1").exists())
        process.send_signal(signal.SIGINT)
        until(lambda: "Stop signal received" in (tmp_path / "driver.log").read_text())
        until(lambda: "Wrote the latest version" in (tmp_path / "driver.log").read_text())
        (tmp_path / "release").touch()
        assert process.wait(60) == 0
    assert "The run stopped because it was interrupted" in (tmp_path / "driver.log").read_text()
    assert_sound(tune.ResultGrid(tune.ExperimentAnalysis(str(tmp_path / "sweep"))))

    results = restore(tmp_path, peak=[1, 19], peak_score=8)
    assert sorted(first_iterations(results)) == [5, 10]
    assert best(results).score == 8
    assert_sound(results)


@pytest.mark.parametrize(
    ("options", "errors", "first"),
    [({}, 1, None), ({"resume_errored": True}, 0, 10), ({"restart_errored": True}, 0, 0)],
)
def test_a_failed_trials_best_counts_under_each_option(tmp_path, options, errors, first):
    from support.driver import run

    configure(tmp_path, trials=1, fail=[0, 13], **PEAK)
    assert iterations_on_disk(run(tmp_path)[0].path) == [3, 10]

    results = restore(tmp_path, options, fail=None, peak=None, scale=0.1)
    assert results.num_errors == errors
    assert first is None or first_iterations(results) == [first]
    assert (best(results).score, read_model(best(results).path)["score"]) == (7, 7)
    assert len(on_disk(tmp_path / "sweep")) == 1 + errors


@pytest.mark.slow
def test_unfinished_trials_can_be_left_as_they_are(tmp_path):
    kill_when_held(tmp_path, 0, trials=1, policy={"scope": "trial"}, **PEAK)
    results = restore(tmp_path, {"resume_unfinished": False})
    assert iterations_on_disk(results[0].path) == [3, 10]
    assert_sound(results)


@pytest.mark.slow
def test_a_stopper_that_had_fired_stays_fired(tmp_path):
    from support.driver import run

    stale = tmp_path / "stale"
    with driver(tmp_path, 1000, trials=3, slots=1, threshold=7, hold=[[0, 2]], **PEAK) as process:
        until(lambda: (tmp_path / "held-0").exists() and any(tmp_path.glob("sweep/basic-variant*")))
        shutil.copytree(
            tmp_path / "sweep",
            stale,
            ignore=lambda at, names: [name for name in names if Path(at, name).is_dir()],
        )
        (tmp_path / "release").touch()
        assert process.wait(60) == 0
    # As if it had been killed before Tune's last snapshot.
    shutil.copytree(stale, tmp_path / "sweep", dirs_exist_ok=True)
    (tmp_path / "started").unlink()

    configure(tmp_path, restore={})
    results = run(tmp_path)
    assert not (tmp_path / "started").exists()
    assert "score reached 7" in stop_reason(results)
    assert read_model(results[0].checkpoint.path)["score"] == 7
    assert_sound(results)


@pytest.mark.any_ray
@pytest.mark.quick
def test_tune_run_resumes_from_the_newest_whole_checkpoint(tmp_path, trace, said):
    curve = [1, 9, 2, 2, 2, 2, {"score": 3, "fail_once": str(tmp_path / "failed")}, 8]

    def run(resume):
        return tune.run(
            Replay,
            name="sweep",
            config={"curve": curve, "trace": str(trace)},
            callbacks=[KeepBest("score", "max", k=2, scope="experiment", recovery_iterations=3)],
            storage_path=str(tmp_path),
            resume=resume,
            raise_on_failed_trial=False,
            verbose=0,
        )

    trial = run("AUTO").trials[0]
    assert iterations_on_disk(trial.path) == [2, 3, 6]
    shutil.rmtree(trial.checkpoint.path)
    trace.unlink()

    results = tune.ResultGrid(run("AUTO+ERRORED"))
    assert len(traced(trace, "step")) == 5
    assert [saved.score for saved in ranking(results)] == [9, 8]
    assert "no longer counts: the folder is missing" in said()[0]
    assert sum(len(manifest.entries) for manifest in recorded(tmp_path)) == 2
    assert_sound(results)
