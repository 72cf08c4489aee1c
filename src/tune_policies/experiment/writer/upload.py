"""Copying checkpoints to a mirror, each into a fresh folder of its own: a generation."""

from collections.abc import Sequence
from dataclasses import replace

from tune_policies import runtime
from tune_policies.core.records.types import Entry
from tune_policies.errors import StorageError
from tune_policies.experiment.checksums import mismatches
from tune_policies.experiment.copying import copy_files
from tune_policies.experiment.writer.file_cache import FileCache
from tune_policies.runtime.threads import DaemonPool
from tune_policies.storage.store import Progress, Store, no_progress


class Uploader:
    """After a failure, call `upload` again: it carries on from the last whole file."""

    def __init__(self, store: Store, prefix: str) -> None:
        self.prefix = prefix  # The path of each generation starts so.
        self.may_have_parts = True  # Whether an unfinished multipart upload may be left.
        self._store = store
        self._attempts: dict[str, tuple[str, set[str]]] = {}

    def upload(
        self,
        source: FileCache,
        entries: Sequence[Entry],
        there: Sequence[Entry],
        progress: Progress,
    ) -> list[Entry]:
        """A whole copy of each entry. Those in `there` that are still whole are used again."""
        self._attempts = {e.path: a for e in entries if (a := self._attempts.get(e.path))}

        def copy_of(entry: Entry) -> Entry:
            for copy in filter(entry.same_result, there):
                if not mismatches(self._store, copy.path, copy.files):
                    return copy
            return self._upload(source, entry, progress)

        copies = list(map(copy_of, entries))
        self._attempts.clear()
        return copies

    def _upload(self, source: FileCache, entry: Entry, progress: Progress) -> Entry:
        entry, fresh = source.listed(entry), (self.prefix + runtime.token(4), set[str]())
        generation, sent = self._attempts.setdefault(entry.path, fresh)
        had_parts, self.may_have_parts = self.may_have_parts, True
        with DaemonPool(1) as beside:
            hashing = beside.submit(source.hashed, entry, no_progress)
            copy_files(
                source.store.at(entry.path), self._store.at(generation), entry.files, progress, sent
            )
            copy = replace(hashing.result(), path=generation)
        self._store.flush(generation)
        if found := mismatches(self._store, generation, copy.files):
            sent.clear()
            raise StorageError(f"the copy is not whole: {found[0]}")
        self.may_have_parts = had_parts
        return copy
