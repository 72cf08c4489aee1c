"""Promoting what a person, or a check of theirs, has chosen: a checkpoint, or a run's best."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from tune_policies import runtime
from tune_policies.core.records import layout
from tune_policies.core.records.types import Best, Entry
from tune_policies.errors import NoCheckpointError, StorageError
from tune_policies.experiment import codec, envelope
from tune_policies.experiment.checksums import mismatches
from tune_policies.experiment.envelope import unless_damaged
from tune_policies.experiment.reader.origin import Origin
from tune_policies.experiment.writer import promotion
from tune_policies.experiment.writer.destination import check_is_mirror, probe
from tune_policies.experiment.writer.file_cache import FileCache
from tune_policies.experiment.writer.promotion import Hand
from tune_policies.experiment.writer.upload import Uploader
from tune_policies.storage.store import Progress, Store, attempts


def promote_checkpoint(
    store: Store,
    origin: Origin,
    hand: Hand,
    tags: Mapping[str, str],
    replacing: Origin | None,
    progress: Progress,
) -> Best:
    """Upload it unless it is there, check it, and promote it, whatever its score."""
    check_is_mirror(store, unless_damaged(codec.read_best, store, layout.BEST))
    probe(store, must_exclude=hand.pin or replacing is not None)
    name = layout.best_record(origin.objective.metric)
    name = name if store.has(name) else layout.BEST  # A later policy's metric has its own.

    def check(current: Best | None) -> None:
        if replacing is not None and not _is_still(replacing, current):
            now = f"run {current.run}, with {current.named.score:.6g}" if current else "none"
            raise StorageError(
                f"Nothing was promoted: the best of {store.url()} is no longer the one to "
                f"replace. It is now {now}. Read it again, and compare."
            )

    check(current := unless_damaged(codec.read_best, store, name))  # Before a long upload.
    run = origin.provenance.run or layout.stand_in_run_id(origin.store)
    with promotion.claimed(store, run):
        best = _bring(store, origin, run, name, current, progress)
        best, entry = replace(best, tags={**best.tags, **tags}), best.entry
        with store.lock(layout.LOCK):
            _require_whole(store, entry, None)
            promotion.move(store, name, best, check, hand)
            moved = codec.read_best(store, name)
            promotion.refresh_best_dir(store, progress, create=current is None, check=True)
    return moved if moved and moved.entry.path == entry.path else best


def _require_whole(store: Store, entry: Entry, progress: Progress | None) -> None:
    """Given `progress`, by its checksums too."""
    if found := mismatches(store, entry.path, entry.files, progress):
        raise StorageError(f"Nothing was promoted. {store.url(entry.path)}: {found[0]}.")


def _is_still(replacing: Origin, current: Best | None) -> bool:
    made = replacing.provenance
    return (
        current is not None
        and current.entry.same_result(replacing.entry)
        and made.run in (None, current.run)
        and (not made.promoted or made.promotion == (current.promotion and current.promotion.id))
    )


def _bring(
    store: Store, origin: Origin, run: str, name: str, current: Best | None, progress: Progress
) -> Best:
    """A record of a checked copy in the mirror, in its run's folder there."""
    made, entry = origin.provenance, origin.entry
    prefix = f"{layout.RUNS}/{run}/promoted-"  # The run itself deletes none of these.
    own = unless_damaged(codec.read_best, store, layout.of_run(run, name))
    known = [own, current if current and current.entry.path.startswith(prefix) else None]
    whole = [
        copy
        for best in filter(None, known)
        for copy in filter(entry.same_result, best.entries)
        if not mismatches(store, copy.path, copy.files, progress)
    ]
    if own is not None and own.entry in whole and own.objective == origin.objective:
        return own
    if not whole:
        _require_whole(origin.store, entry, progress)
    files = FileCache(origin.store)
    files.learn(entry)
    (copy,) = Uploader(store, prefix).upload(files, [entry], whole, progress)
    if not whole:
        _require_whole(store, copy, progress)
    best = Best(
        run,
        "mirror",
        origin.objective,
        replace(copy, scores=entry.scores, reasons=()),
        made.mean,
        experiment=made.experiment,
        time=runtime.unix_time(),
        tags={**made.tags, **(own.tags if own else {})},
    )
    if own is None:
        with store.lock(layout.LOCK):  # The run may have written its record during the upload.
            if not store.has(record := layout.of_run(run, name)):
                store.write_if(record, envelope.encode(codec.dump_best(best)), None)
    return best


def promote_run(
    store: Store, run: str, hand: Hand, tags: Mapping[str, str], progress: Progress
) -> Best:
    """Check a run's files and promote its best by each metric. This is the rollback."""

    def read() -> dict[str, Best]:
        found = layout.best_records(store, f"{layout.RUNS}/{run}")
        names = [f"{layout.RECORDS}/{name}" for name in found]
        return {n: best for n in names if (best := codec.read_best(store, layout.of_run(run, n)))}

    if any(best.kind != "mirror" for best in read().values()):
        raise ValueError(f"promote takes a mirror, and {store.url()} is an experiment.")
    probe(store, must_exclude=hand.pin)
    with promotion.claimed(store, run), store.lock(layout.LOCK):
        records, is_first = read(), not store.has(layout.BEST)
        for _ in attempts(f"The run {run} changed while it was checked"):
            if layout.BEST not in records:
                raise NoCheckpointError(f"The run {run} has no best in {store.url()}.")
            problems = [
                f"{store.url(entry.path)}: {problem}"
                for best in records.values()
                for entry in best.entries
                for problem in mismatches(store, entry.path, entry.files, progress)
            ]
            move = partial(promotion.move, store, veto=lambda current: None, hand=hand)
            for name, best in () if problems else records.items():
                move(name, replace(best, tags={**best.tags, **tags}))
            # A run that is still going may have replaced its files meanwhile.
            checked, records = records, read()
            if checked == records:
                break
        if problems:
            raise StorageError(f"The run {run} was not promoted. {problems[0]}.")
        promotion.refresh_best_dir(store, progress, create=is_first, check=True)
    return replace(records[layout.BEST], tags={**records[layout.BEST].tags, **tags})
