"""Writing a change to the records, in the order that makes a crash harmless."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from tune_policies.errors import RecordError
from tune_policies.records import codec, layout
from tune_policies.records.types import Best, Entry, Ledger, Run, ranked
from tune_policies.rules.scores import Objective
from tune_policies.stores.local import LocalStore
from tune_policies.stores.store import Progress
from tune_policies.writer import best_dir
from tune_policies.writer.file_cache import Inventory


@contextmanager
def collecting(errors: list[Exception]) -> Iterator[None]:
    """Keep one bad folder from holding up the others."""
    try:
        yield
    except OSError as error:
        errors.append(error)


def trial_best(ledger: Ledger) -> Entry | None:
    """A trial's best by the first policy, with its path in the trial's own folder."""
    for entry in ranked(ledger.entries, ledger.objectives[0]):
        return replace(entry, path=layout.name_of(entry.path))
    return None


class Recorder:
    """Writes only what differs from what it last wrote. One thread uses it at a time."""

    def __init__(self, inventory: Inventory, run: str, objectives: Sequence[Objective]) -> None:
        self._store, self._inventory = inventory.store, inventory
        self._run, self._objectives = run, objectives
        self.ledgers: dict[str, Ledger] = {}  # As they stand on storage.
        self.bests: dict[Objective, Entry] = {}
        self._trial_bests: dict[str, Entry | None] = {}
        self._run_record: Run | None = None

    def learn(self, ledger: Ledger) -> None:
        """Take a ledger that is on storage already."""
        self.ledgers[ledger.folder] = ledger
        for entry in ledger.entries:
            self._inventory.learn(entry)

    def commit(
        self,
        ledgers: Sequence[Ledger],
        bests: Sequence[tuple[Objective, Entry]],
        progress: Progress,
    ) -> None:
        """Record all that is new, and only then unrecord what goes.

        Between any two writes, each checkpoint that was worth keeping, or its better, is named.
        """
        errors: list[Exception] = []
        for objective, entry in bests:
            with collecting(errors):
                self._write_best(objective, self._inventory.listed(entry))
        listed = []
        for ledger in ledgers:
            with collecting(errors):
                listed.append(self._add(ledger, last=ledger is ledgers[-1] and not errors))
            progress(1)
        if errors:
            raise errors[0]
        for ledger in listed:
            with collecting(errors):
                self._write_trial_best(ledger)
                self._write_ledger(ledger)
            progress(1)
        if errors:
            raise errors[0]

    def write_run(self, run: Run) -> None:
        if run != self._run_record:
            codec.write_run(self._store, layout.of_run(run.id, layout.RUN), run)
            codec.write_run(self._store, layout.RUN, run)
            self._run_record = run

    def retire(self, folder: str) -> None:
        """Remove the ledger of a trial that has ended with nothing."""
        self._store.remove(layout.join(folder, layout.ledger(self._run)))
        self.ledgers.pop(folder, None)
        self._trial_bests.pop(folder, None)

    def _add(self, ledger: Ledger, *, last: bool) -> Ledger:
        """Record a ledger's new entries beside its old ones. Returns it with its files."""
        written = self.ledgers.get(ledger.folder)
        old = {entry.path: entry for entry in written.entries} if written else {}
        entries = ledger.entries
        if written and written.ended and entries:
            # `tune-policies prune` may have been here since.
            present = layout.checkpoints_in(self._store, ledger.folder)
            entries = tuple(e for e in entries if layout.name_of(e.path) in present)
        ledger = replace(ledger, entries=tuple(map(self._inventory.listed, entries)))
        new = {entry.path: entry for entry in ledger.entries}
        if new.keys() - old.keys():
            # Once every other addition is recorded, this ledger can lose its old entries too.
            both = replace(ledger, entries=tuple({**old, **new}.values()))
            self._write_ledger(ledger if last else both)
        return ledger

    def _write_ledger(self, ledger: Ledger) -> None:
        if ledger != self.ledgers.get(ledger.folder):
            codec.write_ledger(self._store, ledger)
            self.ledgers[ledger.folder] = ledger

    def _write_best(self, objective: Objective, entry: Entry) -> None:
        entry = replace(entry, reasons=())
        if entry != self.bests.get(objective):
            first = objective == self._objectives[0]
            record = layout.best_record(None if first else objective.metric)
            best = Best(self._run, "experiment", objective, entry)
            codec.write_best(self._store, record, best)
            codec.write_best(self._store, layout.of_run(self._run, record), best)
            self.bests[objective] = entry

    def _write_trial_best(self, ledger: Ledger) -> None:
        best, trial = trial_best(ledger), self._store.at(ledger.folder)
        best = best and replace(best, reasons=())
        if ledger.folder not in self.ledgers and best is None:
            self._trial_bests[ledger.folder] = None
        if self._trial_bests.get(ledger.folder, False) == best:
            return
        if best is not None:
            codec.write_best(
                trial, layout.BEST, Best(self._run, "trial", ledger.objectives[0], best)
            )
        else:
            if isinstance(trial, LocalStore):
                best_dir.remove(trial, self._run)
            with suppress(RecordError):
                record = codec.read_best(trial, layout.BEST)
                if record is not None and record.run == self._run:
                    trial.remove(layout.BEST)
        self._trial_bests[ledger.folder] = best
