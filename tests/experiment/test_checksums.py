import errno
from collections import Counter

import pytest

from tune_policies.core.records import layout
from tune_policies.experiment import codec
from tune_policies.experiment.checksums import is_hashed
from tune_policies.experiment.writer import best_dir
from tune_policies.runtime.threads import MANY_FILES
from tune_policies.storage.local import LocalStore

from support.bare_run import OBJECTIVE, PER_TRIAL, BareRun

# The copy of so many files to best/ is put off, so the hashing of an ended trial could come first.
FILES = {f"part{number}": b"w" for number in range(MANY_FILES)}


def hashed(run):
    """The scores of the checkpoints whose manifest has their checksums."""
    store = LocalStore(run.root)
    manifests = [codec.read_manifest(store, trial, run.id) for trial in layout.trial_folders(store)]
    entries = [entry for manifest in manifests if manifest for entry in manifest.entries]
    return {entry.score(OBJECTIVE) for entry in entries if is_hashed(entry.files)}


@pytest.mark.parametrize("scores", [[1], [2, 1], [1, 2, 3]])
def test_a_checkpoint_is_hashed_in_the_reading_that_copies_it(tmp_path, monkeypatch, scores):
    reads, real_open = Counter(), LocalStore.open

    def counting_open(store, path):
        reads[store.url(path)] += 1
        return real_open(store, path)

    monkeypatch.setattr(LocalStore, "open", counting_open)
    run, folders = BareRun(tmp_path, keep=PER_TRIAL), []
    for score in scores:
        folders.append(run.save(f"trial{score}", score, FILES))
        run.end(f"trial{score}")
    run.settle()
    assert run.close() == []
    # Each is read for its trial's best/, and the experiment's best for that one too.
    counts = [reads[str(folder / "part0")] for folder in folders]
    assert counts[scores.index(max(scores))] == 2
    assert all(count <= 2 for count in counts)
    assert len(scores) != 2 or counts == [2, 1]
    assert hashed(run) == set(scores)
    assert (tmp_path / "best/score").read_text() == str(max(scores))


def test_a_best_that_cannot_be_copied_is_still_hashed(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalStore, "_copy", full)
    run = BareRun(tmp_path)
    run.save("a", 1)
    run.end("a")
    assert [task.purpose for task in run.close()] == ["copy and hash the best score"]
    assert hashed(run) == {1}


def test_a_trials_best_is_copied_once_when_its_records_are_rewritten_meanwhile(
    tmp_path, monkeypatch
):
    """Each copy has the records rewritten, so a copy for each rewriting would never end."""
    run, copies, refresh = BareRun(tmp_path, keep=PER_TRIAL), [], best_dir.refresh

    def refresh_during_a_rewriting(files, folder, *rest, **options):
        if folder == "a" and len(copies) < 5:
            copies.append(folder)
            run.writer._pending.touch(folder)
            run.writer.tasks.wait_for(run.writer._records)
        return refresh(files, folder, *rest, **options)

    monkeypatch.setattr(best_dir, "refresh", refresh_during_a_rewriting)
    run.save("a", 1)
    run.end("a")
    run.settle()
    assert copies == ["a"]
    assert run.close() == []
    assert (tmp_path / "a/best/score").read_text() == "1"
