"""Reading the outcome of a run."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from tune_policies.errors import NoCheckpointError
from tune_policies.reader.lookup import Reader, explain_no_records, is_tunes
from tune_policies.reader.saved import SavedCheckpoint
from tune_policies.stores.locations import open_store

if TYPE_CHECKING:
    from ray.tune import ExperimentAnalysis, Result, ResultGrid

Source: TypeAlias = "str | os.PathLike[str] | ResultGrid | ExperimentAnalysis | Result"


def best(
    source: Source, *, metric: str | None = None, storage_options: Mapping[str, Any] | None = None
) -> SavedCheckpoint:
    """The best checkpoint of an experiment, a trial or a mirror, as storage has it now.

    Args:
        source: Tune's results, or a path or URI. A path or URI needs no Ray.
        metric: Which policy to ask, where the run had several. By default, the first.
        storage_options: For a URI, as in `KeepBest`.

    Raises:
        NoCheckpointError: There is none; the message says why.
        StorageError: The source cannot be read, or is damaged.
    """
    return SavedCheckpoint(_reader(source, storage_options).best(metric))


def ranking(
    source: Source, *, metric: str | None = None, storage_options: Mapping[str, Any] | None = None
) -> list[SavedCheckpoint]:
    """Every kept checkpoint that has a score, best first. Arguments and errors are `best`'s."""
    return list(map(SavedCheckpoint, _reader(source, storage_options).ranking(metric)))


def stop_reason(source: Source, *, storage_options: Mapping[str, Any] | None = None) -> str | None:
    """Why a stopper ended the experiment, or None if none did."""
    reader = _reader(source, storage_options)
    run = reader.run_record()
    if run is None and reader.record() is None and not is_tunes(reader.store):
        raise NoCheckpointError(explain_no_records(reader.store))
    return run.stop_reason if run else None


def _reader(source: Source, options: Mapping[str, Any] | None) -> Reader:
    if isinstance(source, str | os.PathLike):
        return Reader(open_store(source, options))
    from tune_policies.ray_compat.ray_private import locate
    from tune_policies.stores.arrow import from_arrow

    filesystem, path, run = locate(source)
    return Reader(from_arrow(filesystem, path), run)
