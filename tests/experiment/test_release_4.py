"""What release 0.4.0 stored must open in every later one. Never regenerate the fixture."""

import pickle
import shutil
from pathlib import Path

import pytest

from tune_policies import best, history, promote, ranking, status, stop_reason

from support.bare_run import tree
from support.sweeps import assert_labelled, sweep


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).parents[1] / "data/release-4", tmp_path / "stored"))


def test_an_extended_experiment_and_a_mirror_of_some_files_read(stored, cli, tmp_path):
    kept, served = ranking(stored / "extended"), best(stored / "mirror")
    assert [(one.score, one.iteration) for one in kept] == [(8, 4), (6, 2), (3, 5), (1, 5)]
    assert status(stored / "extended").state == "finished"
    for one in (*kept, served):
        assert_labelled(one)
    assert (kept[0].config["api_key"], served.config["api_key"]) == ("made-up", "<hidden>")
    assert (served.score, list(tree(served.download(tmp_path / "model")))) == (8, ["model.json"])
    assert len(cli("history", stored / "mirror", "--log", "--json")) == 3
    for source in ("extended", "mirror"):
        assert cli("verify", stored / source, "--json")["ok"]


def test_its_mirror_takes_a_promotion_and_its_rollback(stored):
    mirror = stored / "mirror"
    new = promote(ranking(stored / "extended")[1], mirror, replacing=best(mirror))
    assert best(mirror).score == 6
    assert promote(history(mirror)[0], mirror, replacing=new).score == best(mirror).score == 8


@pytest.mark.any_ray
@pytest.mark.any_python
@pytest.mark.quick
def test_its_pickles_still_run(ray_cluster, stored, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # The pickled mirror is "~/mirror".
    plugins = pickle.loads((stored / "plugins.pkl").read_bytes())
    results = sweep(tmp_path, [[1, 5, 2, 9, 99]], *plugins["callbacks"], stop=plugins["stop"])
    assert [one.score for one in ranking(results)] == [9, 5]
    assert best(tmp_path / "mirror").score == 9
    assert stop_reason(results).startswith("score reached 9")
