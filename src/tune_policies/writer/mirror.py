"""Publishing a checkpoint to a mirror: a fresh generation, then the record, then the sweep."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tune_policies.errors import NewerFormatError, RecordError, StorageError
from tune_policies.records import codec, layout
from tune_policies.records.checksums import mismatches
from tune_policies.records.types import Best, Entry, File, Run
from tune_policies.rules.scores import Objective, beats
from tune_policies.stores.local import LocalStore
from tune_policies.stores.store import CHUNK, Progress, Store, each
from tune_policies.text import cause, log
from tune_policies.writer import best_dir
from tune_policies.writer.file_cache import FileCache

# A file this large is sent in parts, on threads of its own, and so waits its turn.
_LARGE = 4 * CHUNK


class Mirror:
    """One run's copy of its best, by one metric, at one destination."""

    def __init__(
        self,
        store: Store,
        run: str,
        objective: Objective,
        *,
        first: bool = True,
        plain_folder: bool = True,
    ) -> None:
        self.store, self.objective = store, objective
        self.arrived: Entry | None = None  # The source of what the record names.
        self._run = run
        self._record = layout.best_record(None if first else objective.metric)
        self._plain_folder = first and plain_folder
        self._home = f"{layout.RUNS}/{run}"
        self._generation_prefix = f"{layout.tag(objective.metric)}-"
        self._published: Entry | None = None
        self._inherited: Entry | None = None
        self._attempt: tuple[str, str, set[str]] | None = None
        self._may_have_uploads = True

    @staticmethod
    def record_at(store: Store) -> Best | None:
        """What a destination holds now, as far as can be told before `prepare`."""
        try:
            return codec.read_best(store, layout.BEST)
        except OSError:
            return None

    def prepare(self) -> None:
        """Prove that the destination works, and see what is there. Raises `StorageError`."""
        probe = f"{self._home}/probe"
        try:
            self.store.write(f"{probe}/probe", b"probe")
            if self.store.read(f"{probe}/probe") != b"probe" or not self.store.walk(probe):
                raise StorageError("a file that was just written there did not come back")
            self.store.remove_folder(probe)
            current = self._read(self._record)
            own = self._read(layout.of_run(self._run, self._record))
            if own and own.objective == self.objective and self._is_whole(own.entry):
                self._inherited = own.entry
        except NewerFormatError:
            raise
        except Exception as error:
            raise StorageError(f"Cannot mirror to {self.store.url()}: {cause(error)}.") from None
        if current is not None and current.kind != "mirror":
            raise StorageError(
                f"Cannot mirror to {self.store.url()}: it is the folder of a Tune "
                f"{current.kind}. Choose a folder of its own."
            )
        if current is not None and current.run != self._run:
            log.warning(
                "%s holds the best of an earlier run (%s). This run takes over its best.json; "
                "the earlier files and records stay.",
                self.store.url(),
                current.run,
            )

    def publish(self, source: FileCache, entry: Entry, progress: Progress) -> None:
        """Make the mirror's record name a whole copy of `entry`. After a failure, call again."""
        if self.arrived is not None and self.arrived.path == entry.path:
            return
        copy = self._inherited if self._covers(entry) else None
        copy = copy or self._upload(source, entry, progress)
        best = Best(self._run, "mirror", self.objective, copy)
        codec.write_best(self.store, layout.of_run(self._run, self._record), best)
        codec.write_best(self.store, self._record, best)
        self.arrived, self._published = entry, copy

    def publish_run(self, run: Run) -> None:
        codec.write_run(self.store, layout.of_run(self._run, layout.RUN), run)

    def tidy(self, progress: Progress, *, alone: bool = True) -> None:
        """After `publish`: delete this run's other generations, and refresh `best/`.

        Unless `alone`, the run may be uploading from another process, so only the generation
        that was replaced goes.
        """
        if self._published is None:
            return
        if alone:
            names = [item.name for item in self.store.children(self._home) if item.is_folder]
        else:
            names = [layout.name_of(self._inherited.path)] if self._inherited else []
        for name in names:
            path = f"{self._home}/{name}"
            if name.startswith(self._generation_prefix) and path != self._published.path:
                self.store.remove_folder(path)
        if alone and self._may_have_uploads:
            self.store.abort_uploads(f"{self._home}/{self._generation_prefix}")
            self._may_have_uploads = False
        if self._plain_folder and isinstance(self.store, LocalStore):
            best_dir.refresh(self.store, self._run, self._published, progress, link=False)

    def _covers(self, entry: Entry) -> bool:
        """Whether what this run left here before a restart is `entry` itself, or better."""
        if self._inherited is None:
            return False
        there, here = self._inherited.score(self.objective), entry.score(self.objective)
        return self._inherited.same_result(entry) or (
            there is not None and beats(there, here, self.objective.mode)
        )

    def _upload(self, source: FileCache, entry: Entry, progress: Progress) -> Entry:
        entry = source.listed(entry)
        if self._attempt is None or self._attempt[0] != entry.path:
            name = self._generation_prefix + secrets.token_hex(4)
            self._attempt = (entry.path, f"{self._home}/{name}", set())
        _, generation, sent = self._attempt
        folder = source.store.at(entry.path)

        def send(file: File) -> None:
            if file.name in sent:
                progress(file.size)
                return
            self.store.receive(f"{generation}/{file.name}", folder, file.name, file.size, progress)
            sent.add(file.name)

        had_uploads, self._may_have_uploads = self._may_have_uploads, True
        self.store.make_folder(generation)
        with ThreadPoolExecutor(1, "tune-policies") as beside:
            hashing = beside.submit(source.hashed, entry, lambda _: progress(0))
            each(self.store, send, [file for file in entry.files if file.size < _LARGE])
            for file in entry.files:
                if file.size >= _LARGE:
                    send(file)
            copy = replace(hashing.result(), path=generation)
        self.store.flush(generation)
        if found := mismatches(self.store, generation, copy.files):
            sent.clear()
            raise StorageError(f"the copy is not whole: {found[0]}")
        self._may_have_uploads = had_uploads
        return copy

    def _is_whole(self, entry: Entry) -> bool:
        ours = layout.folder_of(entry.path) == self._home
        return ours and not mismatches(self.store, entry.path, entry.files)

    def _read(self, record: str) -> Best | None:
        try:
            return codec.read_best(self.store, record)
        except RecordError as error:
            log.warning("%s", str(error))
            return None
