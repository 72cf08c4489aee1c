"""Pointing a mirror's `best.json` at one run's best, while other writers may do the same."""

from collections.abc import Iterable
from dataclasses import replace

from tune_policies import runtime
from tune_policies.errors import NoCheckpointError, StorageError
from tune_policies.files.checksums import mismatches
from tune_policies.reader.history import read_history
from tune_policies.records import codec, envelope, layout
from tune_policies.records.envelope import unless_damaged
from tune_policies.records.types import Best
from tune_policies.rules.promote import replaces, surplus_runs
from tune_policies.rules.scores import Objective
from tune_policies.stores.store import Progress, Store, attempts
from tune_policies.text import log
from tune_policies.writer import best_dir

# A run that was killed looks as if it were still running. After this long it counts as ended.
_ABANDONED_S = 2 * 24 * 3600


def is_comparable(one: Objective, other: Objective) -> bool:
    first, second = ((g.bare, g.over is None, g.smooth, set(g.where)) for g in (one, other))
    return first == second


def promote(store: Store, name: str, best: Best) -> None:
    """Call with the store's lock held."""
    codec.write_best(store, name, replace(best, running=False))


def promote_if_better(store: Store, name: str, best: Best) -> bool:
    """Call with the store's lock held. Where there is none, the write is conditional."""
    data = envelope.encode(codec.dump_best(replace(best, running=False)))
    for _ in attempts(f"{store.url(name)} refused a conditional write"):
        version, current = store.version(name), codec.read_best(store, name)
        if current is not None and mismatches(store, current.entry.path, current.entry.files):
            current = None
        if current is not None and not is_comparable(current.objective, best.objective):
            log.warning(
                "%s is now ranked by %s, so this run is not promoted.",
                store.url(),
                str(current.objective),
            )
            return False
        same_run = current is not None and current.run == best.run
        standing = current.standing if current else None
        if not replaces(best.standing, standing, best.objective.mode, same_run=same_run):
            return False
        if store.write_if(name, data, version):
            break
    return True


def promote_run(store: Store, run: str, progress: Progress) -> Best:
    """Check a run's files and promote it, whatever its score. This is the rollback."""
    home = f"{layout.RUNS}/{run}"

    def read() -> dict[str, Best]:
        names = [f"{layout.RECORDS}/{name}" for name in layout.best_records(store, home)]
        return {n: best for n in names if (best := codec.read_best(store, layout.of_run(run, n)))}

    with store.lock(layout.LOCK):
        records = read()
        for _ in attempts(f"The run {run} changed while it was checked"):
            if layout.BEST not in records:
                raise NoCheckpointError(f"The run {run} has no best in {store.url()}.")
            if records[layout.BEST].kind != "mirror":
                raise ValueError(f"promote takes a mirror, and {store.url()} is an experiment.")
            problems = [
                f"{store.url(entry.path)}: {problem}"
                for best in records.values()
                for entry in best.entries
                for problem in mismatches(store, entry.path, entry.files, progress)
            ]
            for name, best in () if problems else records.items():
                promote(store, name, best)
            # A run that is still going may have replaced its files meanwhile.
            checked, records = records, read()
            if checked == records:
                break
        if problems:
            raise StorageError(f"The run {run} was not promoted. {problems[0]}.")
        refresh_best_dir(store, progress, create=False, check=True)
    return records[layout.BEST]


def refresh_best_dir(store: Store, progress: Progress, *, create: bool, check: bool) -> None:
    """Call with the store's lock held. It follows `best.json`, whoever wrote that."""
    if store.local and (create or unless_damaged(codec.read_marker, store) is not None):
        best = unless_damaged(codec.read_best, store, layout.BEST)
        if best is not None and not mismatches(store, best.entry.path, best.entry.files):
            best_dir.refresh(store, best.run, best.entry, progress, check=check)


def records_in(store: Store, folder: str) -> Iterable[Best]:
    paths = (f"{folder}/{name}" for name in layout.best_records(store, folder))
    return list(filter(None, (unless_damaged(codec.read_best, store, path) for path in paths)))


def remove_old_runs(store: Store, own: str, limit: int) -> None:
    """Call with the store's lock held."""
    history = read_history(store)
    spared = {own, *(best.run for best in records_in(store, layout.RECORDS))}
    spared |= {
        b.run for b in history if b.running and runtime.unix_time() - (b.time or 0) < _ABANDONED_S
    }
    for run in surplus_runs([best.run for best in history], spared, limit):
        # Its record goes first, so that `history` never lists a run whose files are going.
        store.remove(layout.of_run(run, layout.BEST))
        store.remove_folder(f"{layout.RUNS}/{run}")
