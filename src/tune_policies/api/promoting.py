"""Choosing by hand what a mirror serves, and seeing what it has."""

import os
from collections.abc import Mapping

from tune_policies.api.mirrors import Location, Mirror
from tune_policies.api.results import Opened, Options, Source
from tune_policies.core.records import layout
from tune_policies.core.rules import arguments
from tune_policies.errors import NoCheckpointError
from tune_policies.experiment import codec
from tune_policies.experiment.envelope import unless_damaged
from tune_policies.experiment.reader import messages
from tune_policies.experiment.reader.history import origin_in_history, read_history
from tune_policies.experiment.reader.origin import Origin
from tune_policies.experiment.reader.saved import SavedCheckpoint
from tune_policies.experiment.writer.by_hand import promote_checkpoint
from tune_policies.experiment.writer.destination import check_apart
from tune_policies.experiment.writer.promotion import Hand
from tune_policies.storage.store import no_progress


def promote(
    saved: SavedCheckpoint,
    mirror: Mirror | Location,
    *,
    replacing: SavedCheckpoint | None = None,
    pin: bool = False,
    note: str | None = None,
    tags: Mapping[str, str | float] | None = None,
    storage_options: Options = None,
) -> SavedCheckpoint:
    """Make a checkpoint the best of a mirror, whatever its score. Returns the mirror's copy.

    Args:
        saved: From `best()`, `ranking()` or `history()`. It is uploaded unless it is there.
        mirror: A `Mirror`, or a path or URI.
        replacing: The mirror's best that `saved` was compared with.
        pin: No sweep replaces it, until the next promotion by hand.
        note: For the log of promotions.
        tags: Added to those of the run and of the `Mirror`.
        storage_options: For the mirror, as in `KeepBest`.

    Raises:
        StorageError: Something else has replaced `replacing`, or the files are not as recorded.
    """
    for name, given in (("saved", saved), ("replacing", saved if replacing is None else replacing)):
        if not isinstance(given, SavedCheckpoint):
            arguments.refuse("promote", name, "what best() or ranking() gives", type(given))
    if not isinstance(mirror, Mirror | str | os.PathLike) or not str(mirror).strip():
        arguments.refuse("promote", "mirror", "a Mirror, or a path or URI", mirror)
    destination = (mirror if isinstance(mirror, Mirror) else Mirror(mirror))._destination(
        storage_options or {}
    )
    hand, tagged = Hand(arguments.note("promote", note), bool(pin)), arguments.tags("promote", tags)
    store, origin = destination.open(), saved._locate()
    if origin.store.url() != store.url():
        check_apart(store, origin.store)
        tagged = {**destination.tags, **tagged}
    best = promote_checkpoint(
        store, origin, hand, tagged, replacing._locate() if replacing else None, no_progress
    )
    return SavedCheckpoint(Origin.of(store, best, promoted=True))


def history(source: Source, *, storage_options: Options = None) -> list[SavedCheckpoint]:
    """Each run's best in a mirror or an experiment's folder, newest first.

    Raises:
        NoCheckpointError: No run has a best there.
    """
    store = Opened(source, storage_options).reader.store
    if not (bests := read_history(store)):
        raise NoCheckpointError(messages.no_records(store))
    current = unless_damaged(codec.read_best, store, layout.BEST)
    return [SavedCheckpoint(origin_in_history(store, best, current)) for best in bests]
