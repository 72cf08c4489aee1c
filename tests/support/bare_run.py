"""A run without Ray: it writes checkpoints where Tune would, and drives the storage layer."""

import json
from dataclasses import replace
from pathlib import Path

from tune_policies import Latest, TopK
from tune_policies.records import envelope, layout
from tune_policies.records.types import Run
from tune_policies.retention.index import CheckpointIndex
from tune_policies.rules.plan import Plan
from tune_policies.rules.scores import Objective
from tune_policies.rules.script import Script
from tune_policies.stores.local import LocalStore
from tune_policies.stores.locations import open_store
from tune_policies.writer.destination import Destination
from tune_policies.writer.inventory import take_stock
from tune_policies.writer.mirror import MirrorWriter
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
    """Its trials never need a resume point, so only the keep rules keep a checkpoint."""

    def __init__(
        self,
        root,
        *mirrors,
        keep=BEST_ONLY,
        run_id=None,
        options=None,
        on_best=(),
        objective=OBJECTIVE,
        store=None,
        **settings,
    ):
        self.root, self.id = Path(root), run_id or layout.new_run_id()
        self.store, self.run = store or LocalStore(root), Run(id=self.id, objectives=(objective,))
        plan = Plan(objective, (), keep, mirrored=settings.get("k", 1))
        self.index = CheckpointIndex(self.id, [plan], Script())
        copies = []
        for store in (open_store(place, options) for place in mirrors):
            destination = Destination(store.url(), lambda store=store: store, **settings)
            copies.append(MirrorWriter(destination, self.id, objective, experiment=self.root.name))
            copies[-1].prepare()
        self.writer = Writer(
            self.store,
            self.run,
            mirrors=copies,
            on_best=[(objective, call) for call in on_best],
            best_dir=True,
            trial_dirs=keep == PER_TRIAL,
        )
        self.index.needs.of = lambda manifest, **facts: ()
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
        self.index.admit(self.index.label(*checkpoint, requested=True))
        self.writer.hand_over(self.index)

    def save(self, trial, score, files=None):
        checkpoint = self.write(trial, score, files)
        self.enter(*checkpoint)
        return self.root / checkpoint[0]

    def resume(self):
        found = take_stock(self.writer, self.index)
        self.writer.hand_over(self.index)
        self.writer.deleter.add(path for there in found.values() for path in there.half_deleted)
        self._count = 100
        return self

    def close(self, succeeded=True):
        self.writer.check(self.index)
        while self.writer.has_news_for(self.index):
            self.writer.hand_over(self.index)
            self.writer.flush()
        self.writer.record_run(replace(self.run, state="finished" if succeeded else "interrupted"))
        return self.writer.close()

    def die(self):
        """Stop every thread where it is, with no more retries."""
        self.writer.tasks.abandon()

    @property
    def idle(self):
        """Nothing is left but hashes that wait for their trial to settle."""
        return self.writer.tasks.is_idle()

    def settle(self):
        """Take in what the writer has found, as the driver's next steps would."""

        def settled():
            if self.writer.has_news_for(self.index):
                self.writer.hand_over(self.index)
            return self.idle and not self.writer.has_news_for(self.index)

        until(settled)


def assert_whole(saved, folder):
    """The files pass their checks, and are the ones that earned the score."""
    assert float((saved.download(folder) / "score").read_text()) == saved.score


def forge(record, change):
    """Edit a record as someone would who also fixes its checksum."""
    document = json.loads(record.read_text())
    change(document)
    record.write_text(json.dumps({**document, "checksum": envelope.checksum(document)}))
