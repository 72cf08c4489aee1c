"""What the second release stored must open in every later one. Never regenerate the fixture."""

import pickle
import shutil
from pathlib import Path

import pytest

from tune_policies import best, groups, ranking, stop_reason, winner

from support.sweeps import assert_labelled, sweep


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).parents[1] / "data/format-2", tmp_path / "stored"))


def test_it_reads(stored, cli):
    assert len(ranking(stored / "paged")) == 19
    for saved in ranking(stored / "paged"):
        assert_labelled(saved)
    assert (winner(stored / "paged").score, best(stored / "paged").score) == (18, 18)
    assert [member.score for member in groups(stored / "mirror")[0].members] == [4, 2]
    assert cli("history", stored / "mirror", "--json")[0]["experiment"] == "folds"
    for source in ("paged", "mirror"):
        assert cli("verify", stored / source, "--json")["ok"]


@pytest.mark.any_ray
@pytest.mark.any_python
@pytest.mark.quick
def test_its_pickles_still_run(ray_cluster, stored, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # The pickled mirror is "~/mirror".
    plugins = pickle.loads((stored / "plugins.pkl").read_bytes())
    curve = [{"score": score, "loss": loss} for score, loss in [(9, 5), (9, 4), (8, 1), (0, 0)]]
    results = sweep(tmp_path, [curve], *plugins["callbacks"], stop=plugins["stop"])
    assert (best(tmp_path / "mirror").iteration, winner(results).iteration) == (2, 3)
    assert " and loss reached 1" in stop_reason(results)
    assert (plugins["saved"].score, plugins["saved"].iteration) == (18, 19)
