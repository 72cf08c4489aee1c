"""Answering questions from the records, while the run goes on or long after."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tune_policies.core.records import layout
from tune_policies.core.records.types import Best, Entry, Manifest, Run, ranked
from tune_policies.errors import NoCheckpointError, RecordError, StorageError
from tune_policies.experiment import codec
from tune_policies.experiment.checksums import is_copy, is_hashed, mismatches
from tune_policies.experiment.reader import messages
from tune_policies.experiment.reader.origin import Origin
from tune_policies.storage.store import Store, each

ATTEMPTS = 50


@dataclass(frozen=True)
class Reader:
    """Reads an experiment's folder, a trial's folder or a mirror, for one run or else for the
    current one.
    """

    store: Store
    run: str | None = None

    def record(self, name: str = layout.BEST) -> Best | None:
        best = codec.read_best(self.store, name)
        if self.run is not None and (best is None or best.run != self.run):
            return codec.read_best(self.store, layout.of_run(self.run, name))
        return best

    def best(self, metric: str | None = None) -> Origin:
        """The best checkpoint, after checking that its files are there."""

        def reread() -> Origin:
            best = self.best_record(metric)
            return Origin.of(self.store, best, promoted=self.is_own(best))._replace(reread=reread)

        origin = reread()
        for _ in range(ATTEMPTS):
            if not (found := mismatches(self.store, origin.entry.path, origin.entry.files)):
                return origin
            # A running experiment may have replaced it between the two reads.
            previous, origin = origin, reread()
            if origin.entry.path == previous.entry.path:
                break
        if (copy := self.copy_of(origin.entry)) is not None:
            return origin._replace(entry=copy, reread=None)
        raise StorageError(
            f"The best checkpoint, {self.store.url(origin.entry.path)}, is not as it was recorded: "
            f"{found[0]}. `tune-policies ls` shows what else is kept."
        )

    def is_own(self, best: Best) -> bool:
        """Whether this is the source's own `best.json`, and not the copy that it
        keeps for one run.
        """
        return self.run is None or best.promotion is not None

    def best_record(self, metric: str | None) -> Best:
        first = self.record()
        if first is not None and metric in (None, first.objective.metric):
            return first
        if metric is not None and (other := self.record(layout.best_record(metric))):
            return other
        if metric is not None and (run := self._trials_run()):
            for manifest in read_manifests(self.store, first.run if first else run, [""]):
                for objective in (goal for goal in manifest.objectives if goal.metric == metric):
                    for entry in ranked(manifest.entries, objective):
                        return Best(manifest.run, "trial", objective, entry)
        run_record = self.run_record()
        if first is None and run_record is None:
            raise NoCheckpointError(messages.no_records(self.store))
        raise NoCheckpointError(messages.no_best(self.store, metric, run_record, first))

    def copy_of(self, entry: Entry) -> Entry | None:
        """The same entry with the path of a `best/` that is a whole copy of it, for when its own
        folder is gone.
        """
        for folder in dict.fromkeys(("", layout.folder_of(entry.path))):
            try:
                marker = codec.read_marker(self.store.at(folder))
            except RecordError:
                continue
            if marker is None or layout.join(folder, marker.path or "") != entry.path:
                continue
            # The marker has the hashes even if a kill kept them from the entry's own record.
            files = entry.files if is_hashed(entry.files) else (marker.entry or entry).files
            path = layout.join(folder, layout.BEST_DIR)
            if self.run in (None, marker.run) and is_copy(self.store, path, files):
                return replace(entry, path=path, files=files)
        return None

    def run_record(self) -> Run | None:
        """The record of the run. For a trial's folder it is in the folder above."""
        if self.run is None and (run := codec.read_run(self.store, layout.RUN)):
            return run
        run_id = self.run or ((best := self.record()) and best.run) or self._trials_run()
        if not run_id:
            return None
        name = layout.of_run(run_id, layout.RUN)
        return codec.read_run(self.store, name) or (
            codec.read_run(self.store.split()[0], name) if self._trials_run() else None
        )

    def _trials_run(self) -> str | None:
        """The run that last wrote a manifest here. The first release's ids do not sort by time."""
        items = [
            (item, layout.run_of_manifest(item.name))
            for item in self.store.children(layout.RECORDS)
        ]
        return max(((item.modified or 0, run) for item, run in items if run), default=(0, None))[1]


def read_manifests(store: Store, run: str, folders: Sequence[str]) -> list[Manifest]:
    found = each(store, lambda folder: codec.read_manifest(store, folder, run), folders)
    return [manifest.unpaged() for manifest in found if manifest is not None]
