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
    if isinstance(source, str | os.PathLike):
        if not (folder := Path(source).expanduser()).is_dir():
            raise FileNotFoundError(
                f"{folder} is not a folder. Pass the folder that download() returned."
            )
        yield folder
    elif isinstance(source, SavedCheckpoint):
        # An error's traceback may still hold mapped tensors, and must not be replaced by another.
        with tempfile.TemporaryDirectory(prefix="tune-policies-", ignore_cleanup_errors=True) as at:
            yield source.download(Path(at, "files"))
    else:
        with source.as_directory() as at:
            yield Path(at)
