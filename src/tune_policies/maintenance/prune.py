"""Thinning an experiment from outside its run. A dry run is `plan` without `carry_out`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from tune_policies.errors import RecordError, StorageError
from tune_policies.ray_compat import snapshot
from tune_policies.reader.listing import Catalog
from tune_policies.records import layout
from tune_policies.records.types import BORROWED, RESUME_POINT, WINNER, Entry, Ledger
from tune_policies.rules.keep import TopK
from tune_policies.stores.local import LocalStore
from tune_policies.stores.store import no_progress
from tune_policies.text import cause, log
from tune_policies.writer import best_dir
from tune_policies.writer.file_cache import Inventory
from tune_policies.writer.recorder import Recorder, trial_best


def plan(catalog: Catalog, rule: TopK) -> list[Entry]:
    """Every checkpoint, with the reasons for which it stays. One with none goes."""
    if catalog.kind != "experiment":
        raise ValueError(f"prune takes an experiment's folder, and this is a {catalog.kind}'s.")
    catalog.require_scores()
    entries = sorted(catalog.entries, key=lambda entry: entry.sequence)
    reasons: dict[str, list[str]] = defaultdict(list)
    watched = () if catalog.is_stock or catalog.run is None else catalog.run.objectives
    for objective in dict.fromkeys((catalog.objective, *watched)):
        for path, why in rule.keep([entry.candidate(objective) for entry in entries]).items():
            reasons[path].append(why)
    running = _may_be_running(catalog)
    for ledger in catalog.ledgers:
        for path, why in _spared(catalog, ledger, running):
            reasons[path].append(why)
    return [
        replace(entry, reasons=tuple(dict.fromkeys(reasons[entry.path])))
        for entry in catalog.with_files(catalog.entries)
    ]


def carry_out(catalog: Catalog, planned: list[Entry], deleted: Callable[[Entry], None]) -> None:
    """Unrecord what goes, and then delete it."""
    going = {entry.path: entry for entry in planned if not entry.reasons}
    if not going:
        return
    store = catalog.store
    # A driver that is still going would undo an edit to its snapshot.
    if all(ledger.ended for ledger in catalog.ledgers) or not _may_be_running(catalog):
        try:
            snapshot.strike_out(store, going)
        except OSError:
            raise
        except Exception as error:
            raise StorageError(
                f"Nothing was deleted, since Tune's snapshot cannot be updated: {cause(error)}."
            ) from None
    elif catalog.is_stock:
        log.warning("If the run is still going, Tune's own results will name what is deleted.")
    if not catalog.is_stock:
        _unrecord(catalog, {entry.path: entry for entry in planned})
    for entry in going.values():
        store.remove_folder(entry.path)
        deleted(entry)


def _may_be_running(catalog: Catalog) -> bool:
    is_over = not catalog.is_stock and catalog.run is not None and catalog.run.state != "running"
    return not is_over and snapshot.may_be_running(catalog.store)


def _spared(catalog: Catalog, ledger: Ledger, running: bool) -> Iterator[tuple[str, str]]:
    for entry in ledger.entries:
        if entry.score(catalog.objective) is None:
            yield entry.path, "its score is unknown"
        if layout.name_of(entry.path) in ledger.foreign:
            yield entry.path, "not this run's"
        for reason in entry.reasons:
            if reason in (RESUME_POINT, BORROWED) or reason.startswith(WINNER):
                yield entry.path, reason
        if running and not ledger.ended:
            yield entry.path, "its trial may still be running"
    if ledger.entries and not ledger.ended:
        yield ledger.entries[-1].path, RESUME_POINT


def _unrecord(catalog: Catalog, planned: dict[str, Entry]) -> None:
    inventory = Inventory(catalog.store)
    for before in catalog.ledgers:
        kept = tuple(planned[e.path] for e in before.entries if planned[e.path].reasons)
        if len(kept) == len(before.entries):
            continue
        recorder, after = Recorder(inventory, before.run, ()), replace(before, entries=kept)
        recorder.learn(before)
        recorder.commit([after], [], no_progress)
        trial, best = catalog.store.at(after.folder), trial_best(after)
        if best is not None and isinstance(trial, LocalStore) and _has_best_dir(trial):
            best_dir.refresh(trial, after.run, best, no_progress, link=True)


def _has_best_dir(trial: LocalStore) -> bool:
    try:
        return best_dir.read_marker(trial) is not None
    except RecordError:
        return False
