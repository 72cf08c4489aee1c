"""What all the frameworks' checkpoints have in common. A server without Ray can import this."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from tune_policies.experiment.reader.saved import SavedCheckpoint

if TYPE_CHECKING:
    from ray.tune import Checkpoint

# The name under which a checkpoint holds the weights to resume from, where they differ.
TRAINING_WEIGHTS = "training_weights"

ModelSource: TypeAlias = "Checkpoint | SavedCheckpoint | str | os.PathLike[str]"


@contextmanager
def as_folder(source: ModelSource) -> Iterator[Path]:
    """A checkpoint's files in a local folder. A temporary one is deleted afterwards.

    Windows refuses to delete a file that is mapped into memory, so drop such tensors first.
    """
    if isinstance(source, SavedCheckpoint):
        # An error's traceback may still hold mapped tensors, and must not be replaced by another.
        with tempfile.TemporaryDirectory(prefix="tune-policies-", ignore_cleanup_errors=True) as at:
            yield source.download(Path(at, "files"))
    elif hasattr(source, "as_directory"):  # Ray's Checkpoint looks like a path, but is none.
        with source.as_directory() as at:
            yield Path(at)
    elif (folder := Path(source).expanduser()).is_dir():
        yield folder
    else:
        raise FileNotFoundError(f"{folder} is not a folder. Pass the one that download() returned.")
