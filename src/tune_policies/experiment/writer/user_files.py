"""Moving a user's own files out of a folder that is about to be replaced or deleted."""

import itertools
from collections.abc import Iterable, Sequence

from tune_policies.core.records import layout
from tune_policies.core.records.types import File
from tune_policies.experiment.checksums import added
from tune_policies.storage.store import Store
from tune_policies.text import log


def spare_added(store: Store, path: str, recorded: Iterable[File]) -> None:
    """Set aside the files in a folder that its record does not name."""
    set_aside(store, path, added(store, path, recorded))


def set_aside(store: Store, path: str, names: Sequence[str]) -> None:
    """Move these files into a fresh folder under `user-files/`, beside the folder that they were
    in.
    """
    if not names:
        return
    home, name = layout.join(layout.folder_of(path), layout.USER_FILES), layout.name_of(path)
    taken = {item.name for item in store.children(home)}
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    fresh = next(one for one in itertools.chain([name], numbered) if one not in taken)
    for file in names:
        store.move(f"{path}/{file}", f"{home}/{fresh}/{file}")
    log.warning(
        "%s held files that were not saved with it (%s), so they were moved to %s.",
        store.url(path),
        ", ".join(names[:3]) + (", ..." if len(names) > 3 else ""),
        store.url(f"{home}/{fresh}"),
    )
