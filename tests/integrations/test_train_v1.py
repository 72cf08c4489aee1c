"""Older Rays hand a Trainer straight to the Tuner, and its workers store Tune's checkpoints."""

import logging
import tempfile
from pathlib import Path

import pytest
import ray.train
from ray.train.v2._internal.constants import is_v2_enabled

from tune_policies import KeepBest, best, report

from support.sweeps import on_disk, sweep

pytestmark = pytest.mark.skipif(is_v2_enabled(), reason="Train is V2")


@pytest.mark.any_ray
def test_a_trainer_given_to_the_tuner_has_its_checkpoints_ranked(tmp_path, said):
    from ray.train.data_parallel_trainer import DataParallelTrainer

    def loop():
        for score in (1, 5, 2):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "score").write_text(str(score))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
                ray.train.report({"score": score}, checkpoint=checkpoint)

    trainer = DataParallelTrainer(loop, scaling_config=ray.train.ScalingConfig(num_workers=1))
    policy = KeepBest("score", "max", scope="experiment")
    results = sweep(tmp_path, None, policy, trainable=trainer, keep={"checkpoint_at_end": None})
    saved = best(results)
    assert (saved.score, Path(saved.path, "score").read_text()) == (5, "5")
    assert (on_disk(results.experiment_path), said()) == (
        {saved.path, results[0].checkpoint.path},
        [],
    )
    assert "no checkpoint is skipped or held" in said(logging.INFO)[1]


@pytest.mark.any_ray
def test_report_saves_in_a_worker(tmp_path):
    from ray.train.data_parallel_trainer import DataParallelTrainer

    def loop():
        report({"score": 1}, save=lambda folder: (folder / "score").write_text("1"), force=True)

    trainer = DataParallelTrainer(loop, scaling_config=ray.train.ScalingConfig(num_workers=1))
    results = sweep(
        tmp_path,
        None,
        KeepBest("score", "max"),
        trainable=trainer,
        keep={"checkpoint_at_end": None},
    )
    assert Path(best(results).path, "score").read_text() == "1"
