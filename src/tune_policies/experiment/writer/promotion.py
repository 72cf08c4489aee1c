"""Promotion: changing a mirror's `best.json`, while other processes may be doing the same."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from tune_policies import runtime
from tune_policies.core.records import layout
from tune_policies.core.records.types import Best, Entry, Promotion
from tune_policies.core.rules.promote import (
    Promote,
    compares,
    is_comparable,
    replaces,
    surplus_runs,
)
from tune_policies.errors import RecordError, StorageError
from tune_policies.experiment import codec, envelope
from tune_policies.experiment.checksums import mismatches
from tune_policies.experiment.envelope import unless_damaged
from tune_policies.experiment.reader.history import read_history
from tune_policies.experiment.writer import best_dir, leftovers
from tune_policies.experiment.writer.file_cache import FileCache
from tune_policies.storage.store import Item, Progress, Store, attempts

# A run that was killed looks as if it were still running. After this long it counts as ended.
_ABANDONED_S = 2 * 24 * 3600
_CLAIM = "promoting-"


class Hand(NamedTuple):
    """What a person adds to a promotion."""

    note: str | None = None
    pin: bool = False


def move(
    store: Store,
    name: str,
    best: Best,
    veto: Callable[[Best | None], str | None],
    hand: Hand | None = None,
) -> str | None:
    """Make the record `name` that of `best`, unless `veto` gives a reason, which is returned.

    Every promotion comes through here, and raises `StorageError` unless its files are there. Call
    with the store's lock held. Where there is none, the write is conditional. The log's entry goes
    first, so the log has each one that took effect.
    """
    best, promotion = replace(best, running=False), None
    for _ in attempts(f"{store.url(name)} refused a conditional write"):
        version, current = store.version(name), None
        with suppress(RecordError):
            current = codec.read_best(store, name)
        in_effect = current.promotion if current else None
        if promotion and in_effect and in_effect.id == promotion.id:
            break  # The client has repeated a request that had succeeded.
        if (reason := veto(current)) is not None:
            return reason
        for entry in best.entries:
            require_whole(store, entry)
        if hand is None and current and current.entry.path == best.entry.path:
            # The best is the same, and only the rest of the top k differs.
            promotion, record = None, replace(best, promotion=in_effect)
        else:
            promotion = _log(store, best, current, hand)
            record = replace(best, promotion=promotion)
        if record == current:
            break
        if store.write_if(name, envelope.encode(codec.dump_best(record)), version):
            break
    if promotion is not None:
        # The mark is optional: `best.json` names this promotion, and so will the next one.
        with suppress(OSError):
            store.write(f"{layout.PROMOTIONS}/{promotion.id}.done", b"")
    return None


def require_whole(store: Store, entry: Entry, hashing: Progress | None = None) -> None:
    """Refuse to promote files that differ from their record in size, or with `hashing` in hash."""
    if found := mismatches(store, entry.path, entry.files, hashing):
        raise StorageError(f"Nothing was promoted. {store.url(entry.path)}: {found[0]}.")


def sweeps_veto(store: Store, promote: Promote, best: Best, current: Best | None) -> str | None:
    """Why a sweep may not promote `best` over the mirror's `current` best, or None if it may."""
    if current is not None and current.is_pinned:
        return f"the mirror is pinned to run {current.run}"
    if not compares(promote):
        return None
    if current is not None and mismatches(store, current.entry.path, current.entry.files):
        current = None
    if current is not None and not is_comparable(current.objective, best.objective):
        return f"the mirror is now ranked by {current.objective}{current.objective.qualifiers}"
    score, bar = best.standing, current.standing if current else None
    if replaces(
        score, bar, best.objective.mode, same_run=bool(current and current.run == best.run)
    ):
        return None
    if score is None or current is None:
        return f"its {'group' if best.objective.over else 'window of scores'} is not full"
    return f"its {best.objective.metric}, {score:.6g}, does not beat {bar:.6g} of run {current.run}"


def _log(store: Store, best: Best, current: Best | None, hand: Hand | None) -> Promotion:
    promotion = Promotion(
        id=layout.new_id(),
        time=runtime.unix_time(),
        by_hand=hand is not None,
        new=best.named,
        old=current.named if current else None,
        previous=current.promotion.id if current and current.promotion else None,
        tags=dict(best.tags),
        **(hand or Hand())._asdict(),
    )
    path = f"{layout.PROMOTIONS}/{promotion.id}.json"
    envelope.write(store, path, codec.dump_promotion(promotion))
    return promotion


@contextmanager
def claimed(store: Store, run: str) -> Iterator[None]:
    """Keep a run's files from being deleted while one of them is promoted, with or without a lock.

    Read the run's record only after this. Whoever deletes changes that record first, then looks
    for a claim, and then reads the mirror's own record. So one of the two sees the other.
    """
    claim = f"{layout.RUNS}/{run}/{_CLAIM}{runtime.unix_time():.0f}-{runtime.token(4)}"
    store.write(claim, b"")
    try:
        yield
    finally:
        with suppress(OSError):
            store.remove(claim)


def has_claim(items: Iterable[Item]) -> bool:
    """Whether a run's folder has a claim among these items.

    A claim that a kill left behind expires.
    """
    times = (re.match(rf"{_CLAIM}(\d+)-", item.name) for item in items)
    return any(time and runtime.unix_time() - int(time[1]) < _ABANDONED_S for time in times)


def refresh_best_dir(store: Store, progress: Progress, *, create: bool, check: bool) -> None:
    """Make a local mirror's `best/` a copy of what its `best.json` names.

    Call this with the store's lock held.
    """
    if store.local and (create or unless_damaged(codec.read_marker, store) is not None):
        best = unless_damaged(codec.read_best, store, layout.BEST)
        if best is not None and not mismatches(store, best.entry.path, best.entry.files):
            files = FileCache(store, [best.entry])
            best_dir.refresh(files, "", best.run, best.entry, progress, check=check)


def records_in(store: Store, folder: str) -> Iterable[Best]:
    paths = (f"{folder}/{name}" for name in layout.best_records(store, folder))
    return list(filter(None, (unless_damaged(codec.read_best, store, path) for path in paths)))


def remove_old_runs(store: Store, own: str, limit: int) -> None:
    """Apply `keep_runs`. Call this with the store's lock held."""
    history = {best.run: best for best in read_history(store)}
    now, spared = runtime.unix_time(), {own, *_promoted(store)}
    spared |= {b.run for b in history.values() if b.running and now - (b.time or 0) < _ABANDONED_S}
    for run in surplus_runs(list(history), spared, limit):
        # Its record goes first, so that `history` never lists a run whose files are going.
        store.remove(record := layout.of_run(run, layout.BEST))
        items = store.children(home := f"{layout.RUNS}/{run}")
        if has_claim(items) or run in _promoted(store):
            codec.write_best(store, record, history[run])
            continue
        for item in sorted(items, key=lambda item: item.is_folder):  # The other records go first.
            if item.is_folder:
                leftovers.discard(store, f"{home}/{item.name}")
            else:
                store.remove(f"{home}/{item.name}")
        with suppress(OSError):  # A copy that is left has been noted.
            store.remove_folder(home)


def _promoted(store: Store) -> set[str]:
    return {best.run for best in records_in(store, layout.RECORDS)}
