"""What each command does. Each returns its answer twice: as data, and as lines for people."""

import json
from argparse import Namespace
from dataclasses import fields
from typing import Any, NamedTuple

from tune_policies.cli.terminal import progress_bar, table
from tune_policies.maintenance import prune as pruning
from tune_policies.maintenance import verify as verifying
from tune_policies.reader.listing import Listing, find_best, read_listing
from tune_policies.reader.lookup import Reader
from tune_policies.reader.saved import Origin, SavedCheckpoint, download
from tune_policies.records.types import Entry, Run, ranked
from tune_policies.rules.keep import TopK
from tune_policies.stores.locations import open_store
from tune_policies.text import size
from tune_policies.writer.file_cache import FileCache
from tune_policies.writer.mirror import Mirror

_CONFIG_WIDTH = 400  # A framework's config, such as RLlib's, would fill several screens.


class Answer(NamedTuple):
    data: Any
    lines: list[str]
    ok: bool = True


def best(args: Namespace) -> Answer:
    store = open_store(args.source)
    origin, run_id = find_best(store, args.metric, args.mode)
    run = Reader(store, run_id).run_record() or Reader(store).run_record()
    saved = SavedCheckpoint(origin)
    rows = [
        ("score", f"{saved.score:.6g} ({saved.metric}, {saved.mode})"),
        ("trial", saved.trial_id),
        ("iteration", saved.iteration),
        ("config", _shortened(json.dumps(saved.config, ensure_ascii=False))),
        ("path", saved.path),
        *([("stopped", _stopped(run))] if run else []),
    ]
    return Answer({**_fields(origin), "stop_reason": run and run.stop_reason}, table(rows))


def ls(args: Namespace) -> Answer:
    listing = read_listing(open_store(args.source), args.metric, args.mode)
    if args.metric is not None:
        listing.require_scores()
    entries = _best_first(listing, listing.with_files(listing.entries))
    rows = [
        (*_cells(listing, entry), ", ".join(entry.reasons) or "kept by Tune") for entry in entries
    ]
    total = f"{_count(entries)}, {size(sum(e.size for e in entries))}, in {listing.store.url()}"
    return Answer(
        [_listed(listing, entry) for entry in entries],
        [*table([(*_heading(listing), "kept because"), *rows], right=(0, 2, 3)), total],
    )


def fetch(args: Namespace) -> Answer:
    origin, _ = find_best(open_store(args.source), args.metric, args.mode)
    with progress_bar("Fetching", origin.entry.size) as progress:
        origin = download(origin, args.folder, progress)
    folder = open_store(args.folder).url()
    return Answer(
        {**_fields(origin), "folder": folder}, [f"Fetched {_brief(origin)} into {folder}"]
    )


def mirror(args: Namespace) -> Answer:
    store, destination = open_store(args.source), open_store(args.destination)
    origin, run_id = find_best(store, args.metric, args.mode)
    if destination.url() == store.url():
        raise ValueError("The destination is the source. Name another place.")
    run, there = Reader(store, run_id).run_record(), Mirror.record_at(destination)
    beside = there is not None and there.run == run_id and there.objective != origin.objective
    copy = Mirror(destination, run_id, origin.objective, first=not beside)
    copy.prepare()
    while True:
        file_cache = FileCache(origin.store)
        file_cache.learn(origin.entry)
        try:
            with progress_bar("Mirroring", origin.entry.size) as progress:
                copy.publish(file_cache, origin.entry, progress)
            break
        except OSError:
            current = origin.reread() if origin.reread else origin.entry
            if current.path == origin.entry.path:
                raise
            origin = origin._replace(entry=current)  # The run has found a better one meanwhile.
    if run is not None and run.stop_reason is not None:
        copy.publish_run(run)
    with progress_bar("Tidying") as progress:
        copy.tidy(progress, alone=run is None or run.state != "running")
    data = {**_fields(origin), "destination": destination.url()}
    return Answer(data, [f"Mirrored {_brief(origin)} to {destination.url()}"])


def verify(args: Namespace) -> Answer:
    with progress_bar("Checking") as progress:
        report = verifying.verify(open_store(args.source), progress)
    unhashed = sorted(url for url, hashed in report.checked.items() if not hashed)
    note = f" ({len(unhashed)} by size alone, having no checksums)" if unhashed else ""
    verdict = _plural(len(report.findings), "problem") if report.findings else "all sound"
    data = {
        "ok": not report.findings,
        "records": report.records,
        "folders": len(report.checked),
        "without_checksums": unhashed,
        "findings": report.findings,
    }
    checked = f"{_plural(report.records, 'record')} and {_plural(len(report.checked), 'folder')}"
    return Answer(
        data, [*report.findings, f"Checked {checked}{note}: {verdict}."], data["ok"] is True
    )


def prune(args: Namespace) -> Answer:
    listing = read_listing(open_store(args.source), args.metric, args.mode)
    planned = _best_first(listing, pruning.plan(listing, TopK(args.keep, args.scope)))
    going = [entry for entry in planned if not entry.reasons]
    freed = sum(entry.size for entry in going)
    if args.delete:
        with progress_bar("Deleting", freed) as progress:
            pruning.carry_out(listing, planned, lambda entry: progress(entry.size))
    outside = f"not in the top {args.keep} of the {args.scope}"
    rows = [
        ("keep" if e.reasons else "delete", *_cells(listing, e), ", ".join(e.reasons) or outside)
        for e in planned
    ]
    if args.delete:
        total = f"Deleted {_count(going)} and freed {size(freed)}."
    else:
        total = f"Would delete {_count(going)} and free {size(freed)}."
        total += " Add --delete to do it." if going else ""
    data = {
        "deleted": args.delete,
        "bytes_freed": freed,
        "keep": [_listed(listing, entry) for entry in planned if entry.reasons],
        "delete": [{**_listed(listing, entry), "reasons": [outside]} for entry in going],
    }
    return Answer(data, [*table([("", *_heading(listing), "why"), *rows], right=(1, 3, 4)), total])


def _stopped(run: Run) -> str:
    states = {"running": "not yet, or it was killed", "interrupted": "it was interrupted"}
    return run.stop_reason or states.get(run.state, "no trial was left to run")


def _shortened(text: str) -> str:
    return text if len(text) <= _CONFIG_WIDTH else f"{text[:_CONFIG_WIDTH]}... (--json has it all)"


def _fields(origin: Origin) -> dict[str, Any]:
    saved = SavedCheckpoint(origin)
    return {field.name: getattr(saved, field.name) for field in fields(saved)}


def _brief(origin: Origin) -> str:
    saved = SavedCheckpoint(origin)
    return (
        f"{saved.metric} {saved.score:.6g} (trial {saved.trial_id}, iteration {saved.iteration}, "
        f"{size(origin.entry.size)})"
    )


def _best_first(listing: Listing, entries: list[Entry]) -> list[Entry]:
    unscored = [entry for entry in entries if entry.score(listing.objective) is None]
    return ranked(entries, listing.objective) + unscored


def _heading(listing: Listing) -> tuple[str, ...]:
    return listing.objective.metric, "trial", "iteration", "size", "checkpoint"


def _cells(listing: Listing, entry: Entry) -> tuple[object, ...]:
    score = entry.score(listing.objective)
    return (
        "-" if score is None else f"{score:.6g}",
        entry.trial_id,
        entry.iteration or "-",
        size(entry.size),
        entry.path.rpartition("/")[2],
    )


def _listed(listing: Listing, entry: Entry) -> dict[str, Any]:
    return {
        "score": entry.score(listing.objective),
        "metric": listing.objective.metric,
        "trial_id": entry.trial_id,
        "iteration": entry.iteration or None,
        "size": entry.size,
        "reasons": list(entry.reasons),
        "path": listing.store.url(entry.path),
    }


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _count(entries: list[Entry]) -> str:
    return _plural(len(entries), "checkpoint")
