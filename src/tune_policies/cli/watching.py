"""The commands that follow or address a run while it lasts: status, fetch and stop."""

import signal
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta, timezone

from tune_policies.api.replay.curves import draw_run
from tune_policies.cli import views
from tune_policies.cli.overview import overview, runs_named
from tune_policies.cli.terminal import Answer, progress_bar, show, table
from tune_policies.core.records import layout
from tune_policies.core.rules import selection
from tune_policies.errors import NoCheckpointError, StorageError
from tune_policies.experiment import codec
from tune_policies.experiment.reader import messages
from tune_policies.experiment.reader.download import Parts, check_link, download, linked, of_group
from tune_policies.experiment.reader.history import reader_of
from tune_policies.experiment.reader.listing import find, find_group
from tune_policies.experiment.reader.lookup import Reader
from tune_policies.experiment.reader.status import Status, read_status, read_undelivered
from tune_policies.ray_compat.snapshot import is_tunes
from tune_policies.storage.locations import open_store
from tune_policies.text import cause, log

_WATCH_S = 10.0


def status(args: Namespace) -> Answer:
    while True:
        if (runs := runs_named(args)) is None:
            answer = _status_of_one(Reader(open_store(args.sources[0])), args)
        else:
            answer = _with_undelivered(overview(runs, args), runs)
        states = [row["state"] for row in ([answer.data] if runs is None else answer.data)]
        if not args.watch or "running" not in states:
            return answer
        show(answer._replace(lines=[*answer.lines, ""]), as_json=args.json)
        time.sleep(_WATCH_S)


def _with_undelivered(answer: Answer, runs: list[Reader]) -> Answer:
    lines = []
    for reader in runs:
        with suppress(StorageError):  # The overview has named a damaged experiment already.
            for url in read_undelivered(reader.store, reader.run_record()):
                lines.append(f"{reader.store.split()[1]}: the mirror {views.lacks_the_best(url)}")
    return Answer(answer.data, [*answer.lines, *lines], ok=not lines)


def _status_of_one(reader: Reader, args: Namespace) -> Answer:
    found = read_status(reader)
    if args.plot:
        draw_run(reader, args.metric, args.mode).savefig(args.plot, dpi=120)
    data = {
        **vars(found),
        "best": found.best and views.as_data(found.best._locate()),
        "held": found.held and found.held._asdict(),
        **{k: v.isoformat() for k, v in vars(found).items() if isinstance(v, datetime)},
    }
    lacking = read_undelivered(reader.store, reader.run_record())
    return Answer(data, table(row for row in _rows(found, lacking) if row[1]), ok=not lacking)


def _rows(found: Status, lacking: list[str]) -> list[tuple[str, object]]:
    def span(moment: datetime) -> timedelta:
        return timedelta(seconds=round(abs((datetime.now(timezone.utc) - moment).total_seconds())))

    best, is_going = found.best, found.state == "running"
    why = "no heartbeat: it was probably killed" if found.state == "silent" else found.stop_reason
    times = {"last seen": found.last_seen, "last result": found.last_result}
    return [
        ("state", f"{found.state} ({why})" if why else found.state),
        ("trials", ", ".join(f"{count} {state}" for state, count in sorted(found.trials.items()))),
        ("best", views.brief(best._locate()) if best else "none is stored"),
        ("held", found.held),
        *(
            (name, moment and f"{span(moment)} ago")
            for name, moment in {**times, "last new best": found.last_best}.items()
        ),
        *(("threshold", f"{m} is {gap:.6g} away") for m, gap in found.thresholds.items() if gap),
        ("deadline", is_going and found.deadline and f"in {span(found.deadline)}"),
        *(
            ("mirror", f"{url} is {f'{lag:.0f} s behind' if lag else 'up to date'}")
            for url, lag in found.mirror_lag.items()
            if url not in lacking
        ),
        *(("mirror", views.lacks_the_best(url)) for url in lacking),
        ("checkpoints", f"{found.written} written, {found.skipped} skipped"),
    ]


def fetch(args: Namespace) -> Answer:
    patterns = selection.patterns("fetch", args.files)

    def once() -> Answer:
        reader = reader_of(open_store(args.source), args.run)
        if args.group:
            parts = of_group(find_group(reader, args.metric, args.mode, args.rank))
        else:
            parts = {"": find(reader, args.metric, args.mode, args.rank)[0]}
        total = sum(origin.entry.part(patterns).size for origin in parts.values())
        with progress_bar("Fetching", total) as progress:
            parts = download(parts, args.folder, progress, patterns, atomic=args.atomic)
        return _fetched(parts, open_store(args.folder).url(), patterns)

    if args.every is None:
        return once()
    if not args.atomic:
        raise ValueError("--every needs --atomic, or a reader could see a mix of two checkpoints.")
    check_link(args.folder)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        try:
            _follow(once, args)
        finally:
            signal.signal(signal.SIGTERM, before)
    return Answer({"stopped": True}, ["Stopped. The link stays."])


def _fetched(parts: Parts, folder: str, patterns: tuple[str, ...]) -> Answer:
    first = next(iter(parts.values()))
    data = {**views.as_data(first), "folder": folder}
    if "" in parts:
        hint = ["It is one member of a group. --group fetches them all."] * bool(
            first.objective.over
        )
        return Answer(data, [f"Fetched {views.brief(first, patterns)} into {folder}", *hint])
    members = {name: views.as_data(origin) for name, origin in parts.items()}
    mean = first.provenance.mean
    what = "an unfinished group" if mean is None else f"the group with the mean {mean:.6g}"
    lines = [f"  {name}: {views.brief(origin, patterns)}" for name, origin in parts.items()]
    return Answer({**data, "members": members}, [f"Fetched {what} into {folder}", *lines])


def _follow(once: Callable[[], Answer], args: Namespace) -> None:
    shown, is_failing = None, False
    while True:
        try:
            answer = once()
        except Exception as error:  # A store's client raises errors of its own.
            if type(error) is ValueError or isinstance(error, ImportError):
                raise
            if not is_failing:
                why = str(error).rstrip(".") if type(error) is NoCheckpointError else cause(error)
                log.warning("%s. The link stays as it is, and this is retried.", why)
            is_failing = True
        else:
            if is_failing:
                log.warning("%s can be read again.", args.source)
            if shown != (shown := linked(args.folder)):
                show(answer, as_json=args.json)
            is_failing = False
        time.sleep(args.every)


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
