"""What release 0.3.0 stored must open in every later one. Never regenerate the fixture."""

import pickle
import shutil
from pathlib import Path

import pytest

from tune_policies import best, history, promote, ranking, status

from support.sweeps import assert_labelled, sweep


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).parents[1] / "data/release-3", tmp_path / "stored"))


def test_it_reads(stored, cli):
    saved, state = best(stored / "smoothed"), status(stored / "smoothed")
    assert (saved.score, saved.mean, saved.experiment) == (8, 7, "smoothed")
    assert (state.state, state.trials) == ("finished", {"terminated": 1})
    assert [one.score for one in ranking(stored / "front")] == [99, 9, 1]
    served = best(stored / "mirror")
    assert_labelled(served)
    assert (served.score, served.tags, served.promoted) == (8, {"commit": "a1b2"}, True)
    (logged,) = cli("history", stored / "mirror", "--log", "--json")
    assert (logged["note"], logged["pin"]) == ("checked", True)
    assert "pinned" in cli("mirror", stored / "front", stored / "mirror")
    for source in ("smoothed", "front", "mirror"):
        assert cli("verify", stored / source, "--json")["ok"]


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_an_earlier_releases_mirror_takes_a_promotion_and_its_rollback(stored, tmp_path, release):
    mirror = shutil.copytree(
        Path(__file__).parents[1] / "data" / release / "mirror", tmp_path / "m"
    )
    old = best(mirror)
    assert (old.promoted, old.tags) == (True, {})
    new = promote(best(stored / "smoothed"), mirror, replacing=old)
    assert promote(history(mirror)[-1], mirror, replacing=new) == old


@pytest.mark.any_ray
@pytest.mark.any_python
@pytest.mark.quick
def test_its_pickles_still_run(ray_cluster, stored, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # The pickled mirror is "~/mirror".
    plugins = pickle.loads((stored / "plugins.pkl").read_bytes())
    curve = [{"score": score, "ms": 1} for score in (1, 9, 1, 6, 7, 8, 0, 0, 0, 99)]
    results = sweep(tmp_path, [curve], *plugins["callbacks"], stop=plugins["stop"])
    assert (best(tmp_path / "mirror").mean, best(tmp_path / "mirror").tags) == (7, {"night": "1"})
    assert results[0].metrics["training_iteration"] == 8
    assert (plugins["saved"].mean, plugins["saved"].experiment) == (7, "smoothed")
