"""A script that ends without an error has delivered its best."""

import shlex
import shutil

import pytest
from ray import tune

from tune_policies import KeepBest, Mirror, StorageError, best, groups, status

from support.sweeps import When, sweep

pytestmark = pytest.mark.usefixtures("ray_cluster")


class Ended(tune.Callback):
    was_called = False

    def on_experiment_end(self, trials, **info):
        self.was_called = True


@pytest.mark.quick
def test_a_mirror_that_is_lost_fails_fit_after_all_else_is_done(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_POLICIES_WAIT_SECONDS", "1")
    volume, sound, experiment = tmp_path / "volume", tmp_path / "sound", tmp_path / "sweep"

    def lose():
        shutil.rmtree(volume)
        volume.write_text("gone")

    policy, last = KeepBest("score", "max", mirror=[volume / "served", sound]), Ended()
    with pytest.raises(
        StorageError, match=r"did not reach the mirror .*served.*still gives"
    ) as got:
        sweep(tmp_path, [[1, 3, 2]], policy, When(lambda _: True, lose), last)
    assert last.was_called and best(experiment).score == best(sound).score == 3
    now = status(experiment)
    assert (now.state, now.trials) == ("finished", {"terminated": 1})
    assert now.mirror_lag[str(sound)] == 0 < now.mirror_lag[str(volume / "served")]
    for command in (["status", experiment], ["status", tmp_path], ["verify", experiment]):
        assert "served lacks this run's best" in cli(*command, status=1)

    volume.unlink()
    cli(*shlex.split(str(got.value).rpartition("run this: tune-policies ")[2]))
    assert best(volume / "served").score == 3
    assert "lacks" not in cli("status", experiment)


@pytest.mark.quick
def test_a_misspelt_metric_fails_fit_only_if_a_mirror_got_nothing(cli, tmp_path):
    with pytest.raises(StorageError, match=r"Nothing was sent .* 'scor'.*'score'"):
        sweep(tmp_path, [[1, 2]], KeepBest("scor", "max", mirror=tmp_path / "mirror"))
    assert "lacks" in cli("status", tmp_path / "sweep", status=1)


@pytest.mark.quick
def test_a_group_that_arrived_unpromoted_is_no_error_and_the_log_fetches_it(cli, tmp_path, said):
    mirror = Mirror(tmp_path / "mirror", promote="never")
    policy = KeepBest("score", "max", over="curve", repeats=2, mirror=mirror)
    results = sweep(tmp_path, [[1, 3], [5]], policy)
    assert groups(results)[0].mean == 4
    (line,) = (line for line in said(0) if line.endswith("--group"))
    words = shlex.split(line.partition("tune-policies ")[2])
    cli(*(tmp_path / word if word == "model" else word for word in words))
    assert len(list(tmp_path.glob("model/trial-*"))) == 2


def test_the_budget_counts_the_copies_in_the_trials_best_folders(tmp_path):
    def train(config):
        from tune_policies import report

        report({"score": config["curve"]}, save=lambda to: (to / "w").write_bytes(bytes(1000)))

    sweep(tmp_path, [1, 2, 3, 4], KeepBest("score", "max", max_bytes=4500), trainable=train)
    assert len(list(tmp_path.glob("sweep/train*/*/w"))) == 4
    assert len(list(tmp_path.glob("sweep/train*/best/w"))) == 2
