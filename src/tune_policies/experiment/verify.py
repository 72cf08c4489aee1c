"""Checking every record of a source, and every file that the records name."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry, File
from tune_policies.errors import NoCheckpointError, StorageError
from tune_policies.experiment import codec, envelope
from tune_policies.experiment.checksums import is_hashed, mismatches
from tune_policies.experiment.reader import messages
from tune_policies.experiment.reader.lookup import Reader
from tune_policies.experiment.reader.status import read_undelivered
from tune_policies.storage.store import Progress, Store

_ATTEMPTS = 5


@dataclass
class Report:
    records: int = 0
    checked: dict[str, bool] = field(default_factory=dict)  # Whether each folder had checksums.
    findings: list[str] = field(default_factory=list)


def verify(store: Store, progress: Progress) -> Report:
    if not store.children(layout.RECORDS):
        raise NoCheckpointError(messages.no_records(store, can_rank=False))
    try:
        run = Reader(store).run_record()
    except StorageError:
        run = None  # The damaged record is reported below, with the others.
    checker, report = (
        _Checker(progress, running=run is not None and run.state == "running"),
        Report(),
    )
    is_experiment = any(item.name == "run.json" for item in store.children(layout.RECORDS))
    for folder in ["", *(layout.trial_folders(store) if is_experiment else ())]:
        # A running experiment deletes files while they are being read, so a finding counts only if
        # a second look repeats it.
        part = checker.folder(store.at(folder))
        for _ in range(_ATTEMPTS):
            if not part.findings:
                break
            previous, part = part, checker.folder(store.at(folder))
            if part.findings == previous.findings:
                break
        report.records += part.records
        report.checked.update(part.checked)
        report.findings += [found for found in part.findings if found not in report.findings]
    report.findings += [
        f"The mirror {url} lacks this run's best." for url in read_undelivered(store, run)
    ]
    return report


class _Checker:
    def __init__(self, progress: Progress, running: bool) -> None:
        self._progress, self._running = progress, running
        self._sound: set[tuple[str, tuple[File, ...]]] = set()

    def folder(self, store: Store) -> Report:
        report, best = Report(), None
        for record in _records(store):
            report.records += 1
            try:
                entries = _entries(store, record)
            except StorageError as error:
                report.findings.append(str(error))
                continue
            for entry in entries:
                self._files(store, entry.path, entry, report)
            if record == layout.BEST and entries:
                best = entries[0]
        if best is not None and store.local:
            self._best_dir(store, best, report)
        return report

    def _best_dir(self, store: Store, best: Entry, report: Report) -> None:
        try:
            marker = codec.read_marker(store)
        except StorageError:
            return  # The damaged marker is reported with the other records.
        if marker is not None and marker.path == best.path:
            self._files(store, layout.BEST_DIR, best, report)
        elif marker is not None and not self._running:
            report.findings.append(
                f"{store.url(layout.BEST_DIR)} is older than the best, {store.url(best.path)}."
            )

    def _files(self, store: Store, path: str, entry: Entry, report: Report) -> None:
        url = store.url(path)
        report.checked[url] = is_hashed(entry.files)
        if (url, entry.files) not in self._sound:
            found = mismatches(store, path, entry.files, self._progress)
            report.findings += [f"{url}: {mismatch}." for mismatch in found]
            if not found:
                self._sound.add((url, entry.files))


def _records(store: Store) -> Iterator[str]:
    runs = [f"{layout.RUNS}/{item.name}" for item in store.children(layout.RUNS) if item.is_folder]
    for folder in (layout.RECORDS, *sorted(runs)):
        for item in sorted(store.children(folder)):
            if item.name.endswith(".json") and not item.is_folder:
                yield f"{folder}/{item.name}"


def _entries(store: Store, record: str) -> tuple[Entry, ...]:
    name = layout.name_of(record)
    if run := layout.run_of_manifest(name):
        manifest = codec.read_manifest(store, "", run)
        return manifest.all_entries if manifest else ()
    if name.startswith("best") and record != layout.BEST_DIR_MARKER:
        best = codec.read_best(store, record)
        return best.entries if best else ()
    envelope.read(store, record, dict)
    return ()
