"""What the manifests say between the writes of one change, where a kill may leave them."""

from dataclasses import replace

import pytest

from tune_policies.core.records.types import Entry, Manifest
from tune_policies.experiment import codec
from tune_policies.experiment.writer.file_cache import FileCache
from tune_policies.experiment.writer.recorder import Recorder
from tune_policies.storage.store import no_progress

from support.bare_run import OBJECTIVE, BareRun


@pytest.mark.parametrize("had_one", [True, False])
def test_a_drop_is_listed_after_every_addition_and_stays_listed(tmp_path, had_one):
    run, states = BareRun(tmp_path), []
    recorder = Recorder(FileCache(run.store), run.id, [OBJECTIVE])

    def manifest(trial, *scores):
        saves = [run.write(trial, score) for score in scores]
        entries = tuple(Entry.label(*save, [OBJECTIVE], 0) for save in saves)
        return Manifest(
            run=run.id, folder=trial, trial_id=trial, objectives=(OBJECTIVE,), entries=entries
        )

    def look(_):
        a, b = (codec.read_manifest(run.store, folder, run.id) for folder in "ab")
        states.append((a.discarded, b is not None))

    deleting = frozenset({"checkpoint_000050"})
    dropped = deleting | {"checkpoint_000051"}
    recorder.commit([replace(manifest("a", *[1] * had_one), discarded=deleting)], [], no_progress)
    recorder.commit([replace(manifest("a", 2), discarded=dropped), manifest("b", 3)], [], look)
    run.close()
    assert list(dict.fromkeys(states)) == [(deleting, False), (deleting, True), (dropped, True)]
