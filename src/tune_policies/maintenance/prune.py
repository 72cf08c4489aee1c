"""Thinning an experiment from outside its run. A dry run is `plan` without `carry_out`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from tune_policies.errors import RecordError, StorageError
from tune_policies.ray_compat import snapshot
from tune_policies.reader.listing import Listing
from tune_policies.records import layout
from tune_policies.records.types import BORROWED, RESUME_POINT, WINNER, Entry, Manifest
from tune_policies.rules.keep import TopK
from tune_policies.stores.local import LocalStore
from tune_policies.stores.store import no_progress
from tune_policies.text import cause, log
from tune_policies.writer import best_dir
from tune_policies.writer.file_cache import FileCache
from tune_policies.writer.recorder import Recorder, trial_best


def plan(listing: Listing, rule: TopK) -> list[Entry]:
    """Every checkpoint, with the reasons for which it stays. One with none goes."""
    if listing.kind != "experiment":
        raise ValueError(f"prune takes an experiment's folder, and this is a {listing.kind}'s.")
    listing.require_scores()
    entries = sorted(listing.entries, key=lambda entry: entry.sequence)
    reasons: dict[str, list[str]] = defaultdict(list)
    watched = () if listing.is_stock or listing.run is None else listing.run.objectives
    for objective in dict.fromkeys((listing.objective, *watched)):
        for path, why in rule.keep([entry.candidate(objective) for entry in entries]).items():
            reasons[path].append(why)
    running = _may_be_running(listing)
    for manifest in listing.manifests:
        for path, why in _spared(listing, manifest, running):
            reasons[path].append(why)
    return [
        replace(entry, reasons=tuple(dict.fromkeys(reasons[entry.path])))
        for entry in listing.with_files(listing.entries)
    ]


def carry_out(listing: Listing, planned: list[Entry], deleted: Callable[[Entry], None]) -> None:
    """Unrecord what goes, and then delete it."""
    going = {entry.path: entry for entry in planned if not entry.reasons}
    if not going:
        return
    store = listing.store
    # A driver that is still going would undo an edit to its snapshot.
    if all(manifest.ended for manifest in listing.manifests) or not _may_be_running(listing):
        try:
            snapshot.strike_out(store, going)
        except OSError:
            raise
        except Exception as error:
            raise StorageError(
                f"Nothing was deleted, since Tune's snapshot cannot be updated: {cause(error)}."
            ) from None
    elif listing.is_stock:
        log.warning("If the run is still going, Tune's own results will name what is deleted.")
    if not listing.is_stock:
        _unrecord(listing, {entry.path: entry for entry in planned})
    for entry in going.values():
        store.remove_folder(entry.path)
        deleted(entry)


def _may_be_running(listing: Listing) -> bool:
    is_over = not listing.is_stock and listing.run is not None and listing.run.state != "running"
    return not is_over and snapshot.may_be_running(listing.store)


def _spared(listing: Listing, manifest: Manifest, running: bool) -> Iterator[tuple[str, str]]:
    for entry in manifest.entries:
        if entry.score(listing.objective) is None:
            yield entry.path, "its score is unknown"
        if layout.name_of(entry.path) in manifest.foreign:
            yield entry.path, "not this run's"
        for reason in entry.reasons:
            if reason in (RESUME_POINT, BORROWED) or reason.startswith(WINNER):
                yield entry.path, reason
        if running and not manifest.ended:
            yield entry.path, "its trial may still be running"
    if manifest.entries and not manifest.ended:
        yield manifest.entries[-1].path, RESUME_POINT


def _unrecord(listing: Listing, planned: dict[str, Entry]) -> None:
    file_cache = FileCache(listing.store)
    for before in listing.manifests:
        kept = tuple(planned[e.path] for e in before.entries if planned[e.path].reasons)
        if len(kept) == len(before.entries):
            continue
        recorder, after = Recorder(file_cache, before.run, ()), replace(before, entries=kept)
        recorder.learn(before)
        recorder.commit([after], [], no_progress)
        trial, best = listing.store.at(after.folder), trial_best(after)
        if best is not None and isinstance(trial, LocalStore) and _has_best_dir(trial):
            best_dir.refresh(trial, after.run, best, no_progress, link=True)


def _has_best_dir(trial: LocalStore) -> bool:
    try:
        return best_dir.read_marker(trial) is not None
    except RecordError:
        return False
