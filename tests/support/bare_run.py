"""A run without Ray: it writes checkpoints where Tune would, and drives the storage layer."""

import json
from pathlib import Path

from tune_policies import Latest, TopK
from tune_policies.maintenance.recovery import orphans, scan
from tune_policies.records import codec, layout
from tune_policies.records.types import Run
from tune_policies.retention.index import Change, CheckpointIndex
from tune_policies.rules.plan import Plan
from tune_policies.rules.scores import Objective
from tune_policies.rules.script import Script
from tune_policies.stores.local import LocalStore
from tune_policies.stores.locations import open_store
from tune_policies.writer.mirror import Mirror
from tune_policies.writer.writer import Writer

from support.waiting import until

OBJECTIVE = Objective("score", "max")
BEST_ONLY, PER_TRIAL = (TopK(1, "experiment"),), (TopK(1), Latest(1))
AWKWARD = {
    "deep/er/empty": b"",
    "née à 1+1 = 50%?.bin": b"x",
    "logs.gz": b"not gzip",
    "[a]#b": b"y",
}


def tree(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


class BareRun:
    def __init__(self, root, *mirrors, keep=BEST_ONLY, run_id=None, options=None):
        self.root, self.id = Path(root), run_id or layout.new_run_id()
        self.store, self.run = LocalStore(root), Run(id=self.id, objectives=(OBJECTIVE,))
        self.index = CheckpointIndex(self.id, [Plan(OBJECTIVE, (), keep)], Script())
        copies = [Mirror(open_store(place, options), self.id, OBJECTIVE) for place in mirrors]
        for copy in copies:
            copy.prepare()
        self.writer = Writer(
            self.store, self.run, mirrors=copies, best_dir=True, trial_dirs=keep == PER_TRIAL
        )
        self._count = 0

    def write(self, trial, score, files=None):
        """What a worker does. Returns the arguments of `enter`."""
        self._count += 1
        path = f"{trial}/checkpoint_{self._count:06d}"
        for name, data in {"score": str(score).encode(), **(files or {"a/b": b"w"})}.items():
            (self.root / path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path / name).write_bytes(data)
        return path, trial, {"score": score, "training_iteration": self._count}

    def enter(self, *checkpoint):
        self.index.admit(*checkpoint)
        self.writer.submit(self.index.review(lambda manifest: ()))

    def save(self, trial, score, files=None):
        checkpoint = self.write(trial, score, files)
        self.enter(*checkpoint)
        return self.root / checkpoint[0]

    def resume(self):
        leftovers = []
        for folder, found in scan(self.store, self.id, [OBJECTIVE]).items():
            if found.stored:
                self.writer.recorder.learn(found.stored)
            self.index.put(found.manifest)
            leftovers += orphans(folder, found.present, found.manifest)
        self.writer.submit(self.index.review(lambda manifest: ()))
        self.writer.submit(Change(dropped=leftovers))
        self._count = 100
        return self

    def close(self):
        finished = Run(id=self.id, objectives=(OBJECTIVE,), state="finished")
        self.writer.submit(Change(), finished)
        return self.writer.close()

    def die(self):
        """Stop every thread where it is, with no more retries."""
        workers = self.writer._tasks.workers
        with self.writer._tasks.changed:
            for worker in workers:
                worker.abandoned = True
            self.writer._tasks.changed.notify_all()
        until(lambda: not any(worker._running for worker in workers))

    @property
    def idle(self):
        """Nothing is left but hashes that wait for their trial to settle."""
        with self.writer._tasks.changed:
            hasher = self.writer._hasher
            busy = [w for w in self.writer._tasks.workers if w.busy and w is not hasher._worker]
            return not busy and not hasher._to_link


def assert_whole(saved, folder):
    """The files pass their checks, and are the ones that earned the score."""
    assert float((saved.download(folder) / "score").read_text()) == saved.score


def forge(record, change):
    """Edit a record as someone would who also fixes its checksum."""
    document = json.loads(record.read_text())
    change(document)
    record.write_text(json.dumps({**document, "checksum": codec.checksum(document)}))
