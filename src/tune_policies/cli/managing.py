"""The commands that act on an experiment: prune and stop."""

from argparse import Namespace

from tune_policies.cli import views
from tune_policies.cli.terminal import Answer, progress_bar, table
from tune_policies.core.records import layout
from tune_policies.core.rules.keep import TopK
from tune_policies.errors import NoCheckpointError
from tune_policies.experiment import codec
from tune_policies.experiment import prune as pruning
from tune_policies.experiment.reader import messages
from tune_policies.experiment.reader.history import reader_of
from tune_policies.experiment.reader.listing import other_runs, read_listing
from tune_policies.experiment.reader.rows import row_of
from tune_policies.ray_compat.snapshot import is_tunes
from tune_policies.storage.locations import open_store
from tune_policies.text import size


def prune(args: Namespace) -> Answer:
    listing = read_listing(reader_of(open_store(args.source), args.run), args.metric, args.mode)
    running = not args.not_running and pruning.may_be_running(listing)
    planned = pruning.plan(listing, TopK(args.keep, args.scope), running=running)
    going = [entry for entry in planned if not entry.reasons]
    freed = sum(entry.size for entry in going)
    if args.delete:
        with progress_bar("Deleting", freed) as progress:
            pruning.carry_out(listing, planned, lambda entry: progress(entry.size), running=running)
    outside = f"not in the top {args.keep} of the {args.scope}"
    rows = [
        (
            "keep" if e.reasons else "delete",
            *views.cells(listing, e),
            ", ".join(e.reasons) or outside,
        )
        for e in planned
    ]
    lines = table([("", *views.heading(listing), "why"), *rows], right=views.numbers(listing, 1))
    others = other_runs(listing)
    for other in others:
        advice = f" To prune it, add --run {other.run.id}." if other.run else ""
        lines.append(f"{views.run_name(other)} keeps {views.count(other.entries)} here.{advice}")
    named = {entry.path for other in others for entry in other.entries}
    unrecorded = [listing.store.url(path) for path in listing.unrecorded if path not in named]
    if unrecorded:
        lines.append(
            "No record names these folders, so they stay. Look at them, and delete by hand:"
        )
        lines += [f"  {url}" for url in unrecorded]
    if running and not all(manifest.ended for manifest in listing.manifests):
        lines.append("The run may still be going. If it was killed, add --not-running.")
    if args.delete:
        lines.append(f"Deleted {views.count(going)} and freed {size(freed)}.")
    else:
        advice = " Add --delete to do it." if going else ""
        lines.append(f"Would delete {views.count(going)} and free {size(freed)}.{advice}")
    data = {
        "deleted": args.delete,
        "bytes_freed": freed,
        "keep": [row_of(listing, entry) for entry in planned if entry.reasons],
        "delete": [{**row_of(listing, entry), "reasons": [outside]} for entry in going],
        "unrecorded": unrecorded,
    }
    return Answer(data, lines)


def stop(args: Namespace) -> Answer:
    store = open_store(args.source)
    run = codec.read_run(store, layout.RUN)
    if run is None and not is_tunes(store):
        raise NoCheckpointError(messages.no_records(store))
    if run is not None and run.state != "running":
        raise NoCheckpointError(f"The run in {store.url()} has already ended.")
    if run is None or run.listener is None:
        raise NoCheckpointError(
            f"No run in {store.url()} takes requests. Name the experiment's folder, and give its "
            "script stop=OnRequest()."
        )
    codec.write_stop_request(store, run.listener)
    line = (
        f"Asked the run in {store.url()} to suspend. Its trials finish their steps and save first."
    )
    return Answer({"run": run.id, "requested": True}, [line])
