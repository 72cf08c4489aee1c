"""Thinning an experiment from outside its run. A dry run is `plan` without `carry_out`."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tune_policies.core.records import layout
from tune_policies.core.records.types import PAGE_SIZE, Entry, Manifest, Page, ranked
from tune_policies.core.retention.index import CheckpointIndex
from tune_policies.core.rules import reasons
from tune_policies.core.rules.groups import MEMBER
from tune_policies.core.rules.keep import TopK
from tune_policies.core.rules.plan import Plan
from tune_policies.errors import StorageError
from tune_policies.experiment import codec
from tune_policies.experiment.envelope import unless_damaged
from tune_policies.experiment.reader.listing import Listing
from tune_policies.experiment.reader.lookup import Reader
from tune_policies.experiment.writer import best_dir
from tune_policies.experiment.writer.file_cache import FileCache
from tune_policies.experiment.writer.recorder import Recorder, trial_best
from tune_policies.experiment.writer.user_files import spare_added
from tune_policies.ray_compat import snapshot
from tune_policies.storage.store import no_progress
from tune_policies.text import cause, log


def may_be_running(listing: Listing) -> bool:
    """A killed run cannot be told from one that is in a long step."""
    if listing.is_stock or listing.run is None:
        return snapshot.may_be_running(listing.store)
    return listing.run.state == "running"


def plan(listing: Listing, rule: TopK, *, running: bool) -> list[Entry]:
    """Every checkpoint, best first, with the reasons for which it stays. One with none goes."""
    if listing.kind != "experiment":
        raise ValueError(f"prune takes an experiment's folder, and this is a {listing.kind}'s.")
    listing.require_scores()
    watched = () if listing.is_stock or listing.run is None else listing.run.objectives
    goals = [
        goal if rule.scope == "experiment" else replace(goal, over=None)
        for goal in dict.fromkeys((listing.objective, *watched))
    ]
    # The run's own index decides, with this rule in place of the policy's and the script's.
    index = CheckpointIndex("prune", [Plan(goal, (), (rule,)) for goal in goals], script=None)
    winners = [(path, f"{reasons.WINNER}a stopper") for path in _winners(listing)]
    for manifest in listing.manifests:
        index.needs.spared[manifest.folder] = [*winners, *_spared(listing, manifest, running)]
        index.put(
            replace(manifest, entries=tuple(replace(e, reasons=()) for e in manifest.entries))
        )
    if not running:
        index.close_groups()
    index.review()
    found = {e.path: e.reasons for one in index.manifests.values() for e in one.all_entries}
    found.update({entry.path: ("the last copy",) for entry in listing.copies})
    return [
        replace(e, reasons=found.get(e.path, ())) for e in listing.with_files(listing.best_first())
    ]


def carry_out(
    listing: Listing, planned: list[Entry], deleted: Callable[[Entry], None], *, running: bool
) -> None:
    """Unrecord what goes, and then delete it."""
    going = {entry.path: entry for entry in planned if not entry.reasons}
    if not going:
        return
    store = listing.store
    # A driver that is still going would undo an edit to its snapshot.
    if all(manifest.ended for manifest in listing.manifests) or not running:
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
        spare_added(store, entry.path, entry.files)
        store.remove_folder(entry.path)
        deleted(entry)


def _winners(listing: Listing) -> Iterator[str]:
    """With no policy, the first two releases named a winner only in the run's own record."""
    for run in layout.runs_in(listing.store) if listing.is_stock else ():
        record = Reader(listing.store, run).run_record()
        if record is not None and record.winner is not None:
            yield record.winner[1].path


def _spared(listing: Listing, manifest: Manifest, running: bool) -> Iterator[tuple[str, str]]:
    for entry in manifest.entries:
        if entry.score(listing.objective) is None:
            yield entry.path, "its score is unknown"
        for reason in entry.reasons:  # Only the run knew of these.
            if reasons.is_need(reason) and not reason.startswith(reasons.EARLIER):
                yield entry.path, reason
        if running and not manifest.ended:
            yield entry.path, "its trial may still be running"


def _unrecord(listing: Listing, planned: dict[str, Entry]) -> None:
    files = FileCache(listing.store)
    for before in listing.manifests:
        kept = [e for e in before.entries if planned[e.path].reasons]
        if len(kept) == len(before.entries):
            continue
        for entry in kept:
            files.learn(entry)
        recorder = Recorder(files, before.run, ())
        recorder.learn(codec.read_manifest(listing.store, before.folder, before.run) or before)
        after = _paged(before, [_with_reasons(e, planned[e.path].reasons) for e in kept])
        recorder.commit([after], [], no_progress)
        trial, best = listing.store.at(after.folder), trial_best(after)
        if best is None and trial.local:
            best_dir.remove(trial, after.run, unless=[layout.name_of(e.path) for e in kept])
        elif best and trial.local and unless_damaged(codec.read_marker, trial):
            best_dir.refresh(trial, after.run, best, no_progress, link=True)


def _with_reasons(entry: Entry, new: tuple[str, ...]) -> Entry:
    """Those that a restore or `groups()` reads stay."""
    lasting = [why for why in entry.reasons if reasons.is_lasting(why)]
    if not any(why.startswith(MEMBER) for why in new):
        lasting += [why for why in entry.reasons if why.startswith(MEMBER)]
    return replace(entry, reasons=(*new, *lasting))


def _paged(manifest: Manifest, entries: list[Entry]) -> Manifest:
    """A long list goes into pages, which keeps each record under the limit on its size."""
    if len(entries) <= 8 * PAGE_SIZE:
        return replace(manifest, entries=tuple(entries))
    best = [e for goal in manifest.objectives[:1] for e in ranked(entries, goal)[:1]] or entries[
        -1:
    ]
    rest = [entry for entry in entries if entry is not best[0]]
    pages = [Page(tuple(rest[at : at + PAGE_SIZE])) for at in range(0, len(rest), PAGE_SIZE)]
    return replace(manifest, entries=tuple(best), pages=tuple(pages))
