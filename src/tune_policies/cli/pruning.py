"""The prune command, for one experiment or for many."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tune_policies.cli import views
from tune_policies.cli.overview import runs_named
from tune_policies.cli.terminal import Answer, progress_bar, table
from tune_policies.core.records.types import Entry
from tune_policies.core.rules.keep import TopK
from tune_policies.core.rules.reasons import Why
from tune_policies.errors import NoCheckpointError
from tune_policies.experiment import prune as pruning
from tune_policies.experiment.reader import many
from tune_policies.experiment.reader.history import reader_of
from tune_policies.experiment.reader.listing import Listing, other_runs, read_listing
from tune_policies.experiment.reader.lookup import Reader
from tune_policies.experiment.reader.rows import row_of
from tune_policies.experiment.reader.status import read_state
from tune_policies.storage.locations import open_store
from tune_policies.text import size

# Below this share of the checkpoints' bytes, the command names a flag that frees more.
_LITTLE = 0.25


class _Target(NamedTuple):
    listing: Listing
    running: bool = False
    # This run is not pruned. It only takes part in the ranking of all experiments.
    is_spared: bool = False


def prune(args: Namespace) -> Answer:
    if (runs := runs_named(args)) is not None:
        return _prune_many(_targets(runs, args), args)
    listing = read_listing(reader_of(open_store(args.sources[0]), args.run), args.metric, args.mode)
    target = _Target(listing, not args.not_running and pruning.may_be_running(listing))
    (planned,) = _plans([target], args.keep, args.scope)
    more = _flag_that_frees_more([target], [planned], args)
    data = _carry_out(target, planned, args)
    rows = [
        (
            "keep" if e.reasons else "delete",
            *views.cells(listing, e),
            e.reasons_text or _outside(args),
        )
        for e in planned
    ]
    lines = table([("", *views.heading(listing), "why"), *rows], right=views.numbers(listing, 1))
    others = other_runs(listing)
    for other in others:
        advice = f" To prune it, add --run {other.run.id}." if other.run else ""
        lines.append(f"{views.run_name(other)} keeps {views.count(other.entries)} here.{advice}")
    named = {entry.path for other in others for entry in other.entries}
    data["unrecorded"] = [
        listing.store.url(path) for path in listing.unrecorded if path not in named
    ]
    if data["unrecorded"]:
        lines.append(
            "No record names these folders, so they stay. Look at them, and delete by hand:"
        )
        lines += [f"  {url}" for url in data["unrecorded"]]
    if target.running and not all(manifest.ended for manifest in listing.manifests):
        lines.append("The run may still be going. If it was killed, add --not-running.")
    return Answer(data, [*lines, *more, _total(data, args)])


def _targets(runs: list[Reader], args: Namespace) -> list[_Target]:
    """An experiment that may be running is spared whole, with the earlier runs in its folder."""
    if args.scope == "all":
        runs = many.common_goal(runs, args.metric, args.mode)[0]

    def read(reader: Reader) -> _Target:
        listing = read_listing(reader, args.metric, args.mode)
        listing.require_scores()
        if listing.kind != "experiment":
            raise NoCheckpointError(f"It is a {listing.kind}, and prune takes experiments.")
        newest = Reader(reader.store).run_record()
        state = read_state(reader.store, newest) if newest else None
        may_run = state == "silent" or (listing.is_stock and pruning.may_be_running(listing))
        return _Target(listing, is_spared=state == "running" or (may_run and not args.not_running))

    if not (targets := [target for _, target in many.side_by_side(runs, read)]):
        raise NoCheckpointError("None of these experiments can be pruned.")
    return targets


def _prune_many(targets: list[_Target], args: Namespace) -> Answer:
    plans = _plans(targets, args.keep, args.scope)
    more = _flag_that_frees_more(targets, plans, args)
    data: dict[str, Any] = {"deleted": args.delete, "bytes_freed": 0, "keep": [], "delete": []}
    rows: list[Sequence[object]] = [("experiment", "keep", "delete", "frees", "run")]
    for target, planned in zip(targets, plans, strict=True):
        own, listing = _carry_out(target, planned, args), target.listing
        for key in ("bytes_freed", "keep", "delete"):
            data[key] += own[key]
        counts = len(own["keep"]), len(own["delete"]), size(own["bytes_freed"])
        rows.append((listing.experiment, *counts, listing.run.id if listing.run else "-"))
    data["running"] = sorted({str(one.listing.experiment) for one in targets if one.is_spared})
    if data["running"]:
        names = ", ".join(data["running"])
        more.append(
            f"These may be running, and were not pruned: {names}. If killed, add --not-running."
        )
    return Answer(data, [*table(rows, right=(1, 2, 3)), *more, _total(data, args)])


def _plans(targets: Sequence[_Target], keep: int, scope: str) -> list[list[Entry]]:
    listings, rule = (
        [target.listing for target in targets],
        TopK(keep, "trial" if scope == "trial" else "experiment"),
    )
    chosen = pruning.best_of_all(listings, keep) if scope == "all" else [None] * len(targets)
    spared = (Why.RULE("its experiment may be running"),)
    return [
        [replace(entry, reasons=spared) for entry in listing.with_files(listing.best_first())]
        if is_spared
        else pruning.plan(listing, rule, running=running, only=only)
        for (listing, running, is_spared), only in zip(targets, chosen, strict=True)
    ]


def _carry_out(target: _Target, planned: list[Entry], args: Namespace) -> dict[str, Any]:
    """Delete, if the command was told to. Returns what stays and what goes."""
    listing, going = target.listing, [entry for entry in planned if not entry.reasons]
    freed = pruning.bytes_freed(listing, planned)
    if args.delete:
        with progress_bar("Deleting", sum(entry.size for entry in going)) as progress:
            pruning.carry_out(listing, planned, lambda e: progress(e.size), running=target.running)
    return {
        "deleted": args.delete,
        "bytes_freed": freed,
        "keep": [row_of(listing, entry) for entry in planned if entry.reasons],
        "delete": [{**row_of(listing, entry), "reasons": [_outside(args)]} for entry in going],
    }


def _flag_that_frees_more(
    targets: Sequence[_Target], plans: Sequence[list[Entry]], args: Namespace
) -> list[str]:
    def freed(plans: Sequence[list[Entry]]) -> int:
        return sum(pruning.bytes_freed(t.listing, p) for t, p in zip(targets, plans, strict=True))

    if (now := freed(plans)) >= _LITTLE * sum(entry.size for plan in plans for entry in plan):
        return []
    are_comparable = len(targets) > 1 and len({t.listing.objective.bare for t in targets}) == 1
    wider = {"trial": ["experiment"], "experiment": []}.get(args.scope)
    scopes = [] if wider is None else wider + ["all"] * are_comparable
    choices = {f"--scope {scope}": (args.keep, scope) for scope in scopes} | {
        "--keep 1": (1, args.scope)
    }
    for flag, choice in choices.items():
        if (more := freed(_plans(targets, *choice))) > now:
            return [f"With {flag}, it would free {size(more)}."]
    return []


def _outside(args: Namespace) -> str:
    return f"not in the top {args.keep} of {'all' if args.scope == 'all' else f'the {args.scope}'}"


def _total(data: Mapping[str, Any], args: Namespace) -> str:
    count, freed = views.count(data["delete"]), size(data["bytes_freed"])
    if args.delete:
        return f"Deleted {count} and freed {freed}."
    return (
        f"Would delete {count} and free {freed}.{' Add --delete to do it.' * bool(data['delete'])}"
    )
