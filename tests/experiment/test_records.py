import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune_policies import NoCheckpointError, StorageError, best, migrations, ranking, stop_reason
from tune_policies.core.records.plain import from_json, plain, to_json
from tune_policies.core.rules.reasons import Why

from support.bare_run import PER_TRIAL, BareRun, assert_whole, forge


@pytest.fixture
def run(tmp_path):
    run = BareRun(tmp_path / "run", tmp_path / "mirror", keep=PER_TRIAL)
    for trial, score in [("a", 3), ("b", 5), ("a", 1)]:
        run.save(trial, score)
    run.close()
    return run


def test_a_moved_experiment_trial_or_mirror_still_reads(tmp_path, run):
    for name, source, scores in [
        ("trial", run.root / "a", [3, 1]),
        ("experiment", run.root, [5, 3, 1]),
        ("copy", tmp_path / "mirror", [5]),
    ]:
        moved = shutil.copytree(source, tmp_path / "elsewhere" / name)
        assert [saved.score for saved in ranking(moved)] == scores
        assert best(moved).path.startswith(str(moved))
        assert_whole(best(moved), tmp_path / name)
        assert stop_reason(moved) is None


def test_reading_a_path_imports_no_ray_and_unpickles_nothing(run):
    script = (
        "import sys; sys.addaudithook(lambda event, _: event.startswith('pickle') and 1 / 0)\n"
        "from tune_policies import best, ranking, stop_reason\n"
        "print(best(sys.argv[1]).score, len(ranking(sys.argv[1])), stop_reason(sys.argv[1]),"
        " {'ray', 'pyarrow', 'boto3', 'numpy'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, run.root], text=True)
    assert output == "5.0 3 None set()\n"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace("5.0", "9.0"),
    ],
)
def test_a_damaged_record_is_named_and_a_restart_writes_it_again(run, damage):
    record = run.root / "policies/best.json"
    record.write_text(damage(record.read_text()))
    with pytest.raises(StorageError, match=re.escape(f"{record} is cut off or was edited")):
        best(run.root)
    BareRun(run.root, keep=PER_TRIAL, run_id=run.id).resume().close()
    assert best(run.root).score == 5


def test_nothing_is_deleted_on_the_word_of_an_edited_manifest(run, said):
    [manifest] = run.root.glob("a/policies/kept-*.json")
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "checkpoints": []}))
    before = set(run.root.glob("*/checkpoint_*"))
    BareRun(run.root, keep=PER_TRIAL, run_id=run.id).resume().close()
    assert set(run.root.glob("*/checkpoint_*")) == before
    assert str(manifest) in said()[0]


def test_a_record_that_an_editor_only_reformatted_still_reads(run):
    record = run.root / "policies/best.json"
    text = json.dumps(json.loads(record.read_text()), indent=8, sort_keys=True)
    record.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert best(run.root).score == 5


def test_a_newer_format_is_refused_as_such(tmp_path, run):
    for place in (run.root, tmp_path / "mirror"):
        (place / "policies/best.json").write_text('{"format": 3}')
    for attempt in (
        lambda: best(run.root),
        lambda: BareRun(run.root, run_id=run.id).resume(),
        lambda: BareRun(tmp_path / "next", tmp_path / "mirror"),
    ):
        with pytest.raises(StorageError, match=r"format 3, which is newer .* Upgrade"):
            attempt()


@pytest.mark.parametrize(
    "name", ["../escaped", "a/../../escaped", "/escaped", "..\\x", "C:\\x", ""]
)
def test_a_file_name_that_leads_outside_is_refused_on_download(tmp_path, run, name):
    forge(run.root / "policies/best.json", lambda d: d["files"][0].update(name=name))
    with pytest.raises(StorageError, match="leads outside the folder"):
        best(run.root).download(tmp_path / "deep/model")
    assert not (tmp_path / "deep").exists()


@pytest.mark.parametrize("path", ["../../precious", "precious", "checkpoint_000001/../precious"])
def test_a_path_that_leads_outside_is_refused_on_delete(tmp_path, run, path):
    precious = [tmp_path / "precious", run.root / "a/precious", tmp_path / "mirror/precious"]
    for folder in precious:
        folder.mkdir()
    [manifest] = run.root.glob("a/policies/kept-*.json")
    forge(manifest, lambda d: d["checkpoints"][0].update(path=path, files=[], scores={"score": -9}))
    for record in (tmp_path / "mirror").glob("policies/**/best.json"):
        forge(record, lambda d: d.update(path=path, files=[]))

    again = BareRun(run.root, tmp_path / "mirror", keep=PER_TRIAL, run_id=run.id, promote="live")
    again.resume().save("a", 9)
    again.close()
    assert all(folder.exists() for folder in precious)
    assert best(tmp_path / "mirror").score == 9


def test_a_download_checks_every_file_and_leaves_the_folder_alone_if_one_is_wrong(tmp_path, run):
    saved, folder = best(run.root), tmp_path / "model"
    folder.mkdir()
    (folder / "score").write_text("mine")
    (run.root / "b/checkpoint_000002/a/b").write_bytes(b"x")
    with pytest.raises(StorageError, match="a/b does not match its checksum"):
        saved.download(folder)
    assert [(file.name, file.read_text()) for file in folder.iterdir()] == [("score", "mine")]


def test_a_best_whose_files_are_gone_is_not_handed_out(run):
    path = best(run.root).path
    shutil.rmtree(path)
    assert best(run.root).path == str(run.root / "best")
    shutil.rmtree(run.root / "best")
    shutil.rmtree(Path(path).with_name("best"), ignore_errors=True)
    with pytest.raises(StorageError, match="not as it was recorded: the folder is missing"):
        best(run.root)


def test_a_source_that_is_none_says_what_it_is(tmp_path, run):
    for source, message in [
        (tmp_path / "typo", "There is nothing at"),
        (run.root / "best", "is not the folder of an experiment, a trial or a mirror"),
    ]:
        for ask in (best, ranking, stop_reason):
            with pytest.raises(NoCheckpointError, match=message):
                ask(source)
    with pytest.raises(NoCheckpointError, match="is not an experiment, but holds 2: mirror, run"):
        stop_reason(tmp_path)


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text("ab\x00é\ud800")
values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@given(values)
def test_plain_data_survives_strict_json(value):
    stored = json.dumps(to_json(plain(value)), allow_nan=False)
    assert repr(from_json(json.loads(stored))) == repr(value)


def test_what_json_cannot_hold_becomes_a_description():
    class Hostile:
        def __repr__(self):
            raise RuntimeError

    loop = [math.inf]
    loop.append(loop)
    config = {"loop": loop, 1: Hostile(), "big": list(range(5000)), "db": "pg://me:hunter2@host/x"}
    assert plain(config) == {
        "loop": [math.inf, "..."],
        "1": "<Hostile>",
        "big": "<list of 5000 items>",
        "db": "pg://me:hunter2@host/x",
    }


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("winner of GlobalPlateau('a', patience=2)", Why.WINNER("GlobalPlateau('a', patience=2)")),
        ("winner of its trial", Why.RULE("winner of its trial")),
        ("top 3 loss of the experiment", Why.TOP_OF_EXPERIMENT("top 3 loss")),
        ("member of the best group, cut short", Why.GROUP_MEMBER("the best group, cut short")),
        ("kept by an earlier start, for a (max)", Why.EARLIER_METRIC("a (max)")),
        ("last of the trial", Why.RULE("newest of the trial")),
        ("resume point", Why.RESUME_POINT()),
    ],
)
def test_a_reason_that_was_stored_as_words_gets_its_kind(words, reason):
    assert migrations.reason(words) == (reason.kind.name, reason.detail)
