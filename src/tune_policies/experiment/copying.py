"""Copying the files of a checkpoint from one store to another."""

from collections.abc import Sequence

from tune_policies.core.records.types import File
from tune_policies.storage.store import CHUNK, Progress, Store, each

# A file this large is uploaded in parts on several threads, so only one goes at a time.
_LARGE = 4 * CHUNK


def copy_files(
    source: Store,
    target: Store,
    files: Sequence[File],
    progress: Progress,
    done: set[str] | None = None,
    digests: dict[str, str] | None = None,
) -> None:
    """Copy these files.

    Names in `done` are skipped and each copied name is added, so a retry carries on.
    `digests` gets the SHA-256 of each file that the target could hash as it copied.
    """
    done = set() if done is None else done

    def copy(file: File) -> None:
        if file.is_folder:
            target.make_empty_folder(file.name[:-1])
        elif file.name not in done:
            if digests is None:
                target.receive(file.name, source, file.name, file.size, progress)
            elif digest := target.receive_hashed(file.name, source, file.size, progress):
                digests[file.name] = digest
            done.add(file.name)
        elif file.size:
            progress(file.size)
        progress(0)

    target.make_folder("")
    one_by_one = [f for f in files if f.size >= _LARGE and target.local is None]
    together = [f for f in files if f.size < _LARGE or target.local is not None]
    each(source if target.local else target, copy, together)
    for file in one_by_one:
        copy(file)
