"""What format 1 stored must open in every later release. Never regenerate the fixture."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from tune_policies import KeepBest, StorageError, best, ranking, stop_reason
from tune_policies.experiment.reader.lookup import Reader
from tune_policies.experiment.verify import verify
from tune_policies.storage.local import LocalStore
from tune_policies.storage.store import no_progress

from support.bare_run import PER_TRIAL, BareRun
from support.sweeps import assert_labelled, iterations_on_disk, sweep


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).parents[1] / "data/format-1", tmp_path / "stored"))


@pytest.mark.parametrize("source", ["sweep", "sweep/t1", "mirror"])
def test_it_reads(stored, tmp_path, source):
    saved = best(stored / source)
    assert (saved.metric, saved.mode, saved.score, saved.iteration) == ("score", "max", 9, 2)
    assert saved.config["limit"] == float("inf")
    assert_labelled(saved, saved.download(tmp_path / "model"))
    assert best(stored / source, metric="loss").score == 1
    assert stop_reason(stored / source).startswith("score reached 9 (>= 9) in trial")
    assert verify(LocalStore(stored / source), no_progress).findings == []


def test_its_ranking_carries_on(stored):
    root = stored / "sweep"
    assert [saved.score for saved in ranking(root)] == [9, 5, 4, 2]
    run_id = Reader(LocalStore(root)).record().run
    run = BareRun(root, stored / "mirror", keep=PER_TRIAL, run_id=run_id).resume()
    run.save("t2", 7)
    assert run.close() == []
    # 4 stays as the winner of a stopper.
    assert [saved.score for saved in ranking(root)] == [9, 7, 5, 4, 2]


@pytest.mark.any_python
@pytest.mark.quick
def test_its_pickled_plugins_still_run(ray_cluster, stored, tmp_path):
    plugins = pickle.loads((stored / "plugins.pkl").read_bytes())
    curve = [
        {"score": score, "loss": loss} for score, loss in [(3, 5), (2, 1), (1, 4), (9, 4), (0, 0)]
    ]
    results = sweep(tmp_path, [curve], *plugins["callbacks"], stop=plugins["stop"])
    assert iterations_on_disk(results[0].path) == [2, 4]
    assert stop_reason(results).startswith("score reached 9")


def test_a_plugin_pickled_by_a_later_release_is_refused(stored):
    data = (stored / "plugins.pkl").read_bytes()
    newer = data.replace(b"format\x94K\x01", b"format\x94K\x63")
    with pytest.raises(StorageError, match="saved in format 99, which is newer"):
        pickle.loads(newer)


def shape(value):
    """The keys of a record and the types of their values, apart from the user's own data."""
    if isinstance(value, list):
        return [shape(value[0])] if value and isinstance(value[0], dict) else list
    if isinstance(value, dict):
        opaque = ("config", "metrics", "scores", "last_result", "stop_reason")
        return {key: shape(inner) for key, inner in value.items() if key not in opaque}
    return type(value)


def is_part(old, new):
    """A record may gain keys, at any depth."""
    if isinstance(old, dict):
        return all(key in new and is_part(inner, new[key]) for key, inner in old.items())
    return is_part(old[0], new[0]) if isinstance(old, list) else old == new


@pytest.mark.quick
def test_written_records_still_have_the_keys_of_format_1(ray_cluster, stored, tmp_path):
    sweep(tmp_path, [[1, 3, 2]], KeepBest("score", "max", mirror=tmp_path / "mirror"))
    for pattern in (
        "sweep/policies/best.json",
        "sweep/policies/run.json",
        "sweep/policies/best-dir.json",
        "sweep/*/policies/best.json",
        "sweep/*/policies/kept-*.json",
        "mirror/policies/best.json",
    ):
        old, new = (json.loads(next(root.glob(pattern)).read_text()) for root in (stored, tmp_path))
        assert is_part(shape(old), shape(new))
