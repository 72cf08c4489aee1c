"""What code inside a trial needs from Ray."""

import copy
import os
import queue
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyarrow.fs import LocalFileSystem
from ray import cloudpickle
from ray.tune import Checkpoint, Trainable

from tune_policies.core.rules.gate import Gate
from tune_policies.ray_compat import checks

with checks.private_imports():
    from ray._private.utils import estimate_available_memory
    from ray._private.worker import global_worker
    from ray.train._internal.session import _TrainingResult, _TrainSession, get_session
    from ray.train._internal.storage import StorageContext
    from ray.tune.trainable import FunctionTrainable

GATE = "tune_policies_gate"


def check_names() -> None:
    """Called on the driver, so that a Ray that lacks one fails before training."""
    checks.require_of_class("worker", type(global_worker))
    checks.require_of_class("session", _TrainSession)
    checks.require_of_class("storage", StorageContext)
    checks.require_of_class("trainable", Trainable)
    checks.require_of_class("function", FunctionTrainable)


def in_function_trainable() -> bool:
    session = get_session()
    return session is not None and session.world_rank is None


def in_train_worker() -> bool:
    """In a worker of Ray Train, V1 or V2."""
    if (session := get_session()) is not None:
        return session.world_rank is not None
    context = sys.modules.get("ray.train.v2._internal.execution.context")
    return getattr(context, "_train_context", None) is not None


def received_gate() -> Gate | None:
    session: Any = get_session()
    payload = session.get_state(GATE) if in_function_trainable() else None
    return cloudpickle.loads(payload) if payload else None


def own_trainable() -> Any:
    return global_worker.actors[global_worker.actor_id]


def trial_progress() -> tuple[int, float, float]:
    """The iterations that this function's trial has reported, their seconds, and this one's."""
    session: Any = get_session()
    trainable = own_trainable()
    return trainable.iteration, trainable._time_total, time.time() - session.last_report_time


def free_memory() -> int:
    """In bytes, within a container's limit, as Ray's own memory monitor counts it."""
    return int(estimate_available_memory())


def save_into(trainable: Any, folder: Path) -> None:
    """Have a class write its checkpoint into a folder, and nowhere else."""
    storage, trainable._storage = trainable._storage, None
    try:
        trainable.save(str(folder))
    finally:
        trainable._storage = storage


def before_cleanup(trainable: Any, action: Callable[[], None]) -> None:
    """Tune calls this one object's `cleanup` when it gives up the actor, even after an error."""
    cleanup = trainable.cleanup

    def both() -> None:
        action()
        cleanup()

    trainable.cleanup = both


def before_leaving(trainable: Any, action: Callable[[], None]) -> None:
    """As `before_cleanup`, and also before the actor is used for another trial."""
    before_cleanup(trainable, action)
    reset = trainable.reset_config

    def both(config: Any) -> Any:
        action()
        return reset(config)

    trainable.reset_config = both


def end_function_quietly(cause: Callable[[], None], timeout_s: float) -> None:
    """Tune has stopped the trial. `cause` makes its function raise, which is then no error."""
    session: Any = get_session()
    session.pause_reporting()
    cause()
    if session.training_thread.is_alive():
        session.training_thread.join(timeout_s)
    with suppress(queue.Empty):
        session.error_queue.get_nowait()


def report_stored(metrics: Mapping[str, Any], slot: "Slot") -> None:
    """`tune.report`, for a checkpoint that other processes have written in its place."""
    session: Any = get_session()
    result = {**session._auto_fill_metrics(dict(metrics)), "checkpoint_dir_name": slot.name}
    session._report_training_result(_TrainingResult(Checkpoint(*slot.place), result))


def rewind(iteration: int) -> None:
    """Count the trial's next result as the one after this, as Tune does after its own retry."""
    own_trainable()._iteration = iteration


def trial_place() -> tuple[str, Any]:
    storage = own_trainable()._storage
    return storage.trial_fs_path, storage.storage_filesystem


Report = Callable[[Mapping[str, Any], Any], None]


def wrap_report(wrapper: Callable[[Report, Mapping[str, Any], Any], None]) -> None:
    """`tune.report` calls this one object's `report`, in every trial that its actor runs."""
    session: Any = get_session()
    real = session.report

    def report(metrics: Mapping[str, Any], checkpoint: Any = None) -> None:
        is_local = checkpoint and isinstance(checkpoint.filesystem, LocalFileSystem)
        # Tune adds a session's metadata to each checkpoint that it stores.
        if is_local and not session.metadata:
            return wrapper(real, metrics, checkpoint)
        return real(metrics, checkpoint)  # type: ignore[no-any-return]

    session.report = report


def set_newest(path: str, write: Callable[[], None]) -> None:
    """Have `tune.get_checkpoint()` give a held checkpoint. It is written when it is first used."""
    session: Any = get_session()
    storage = session.storage
    where = f"{storage.experiment_fs_path}/{path}"
    session.loaded_checkpoint = _HeldCheckpoint(where, storage.storage_filesystem, write)


class _HeldCheckpoint(Checkpoint):
    def __init__(self, path: str, filesystem: Any, write: Callable[[], None]) -> None:
        self._write: Callable[[], None] = lambda: None
        super().__init__(path, filesystem)
        self._write = write

    @property
    def path(self) -> str:
        self._write()
        return self._path

    @path.setter
    def path(self, path: str) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.path, self.filesystem)


class Slot:
    """The trial's next checkpoint folder on storage, set aside now and filled later."""

    def __init__(self, trainable: Any) -> None:
        trainable._storage.current_checkpoint_index += 1
        self._storage = copy.copy(trainable._storage)
        self.path: str = f"{self._storage.trial_dir_name}/{self._storage.checkpoint_dir_name}"

        self.name: str = self._storage.checkpoint_dir_name
        self.place: tuple[str, Any] = (
            self._storage.checkpoint_fs_path,
            self._storage.storage_filesystem,
        )

    def remove(self) -> None:
        with suppress(OSError):
            self.place[1].delete_dir(self.place[0])

    def add(self, folder: Path, *, move: bool) -> None:
        """Put one rank's files beside the others'."""
        if move and isinstance(self.place[1], LocalFileSystem):
            self._storage._check_validation_file()
            with suppress(OSError):  # They are on two disks.
                for parent, _, names in os.walk(folder):
                    target = Path(self.place[0], os.path.relpath(parent, folder))
                    target.mkdir(parents=True, exist_ok=True)
                    for name in names:
                        os.replace(Path(parent, name), target / name)
                return
        self._storage.persist_current_checkpoint(Checkpoint.from_directory(folder))

    def fill(self, folder: Path) -> None:
        """Move the folder there if both are on one disk, and otherwise copy it as Tune does."""
        storage = self._storage
        if isinstance(storage.storage_filesystem, LocalFileSystem):
            storage._check_validation_file()
            with suppress(OSError):
                os.makedirs(os.path.dirname(storage.checkpoint_fs_path), exist_ok=True)
                return os.rename(folder, storage.checkpoint_fs_path)
        try:
            storage.persist_current_checkpoint(Checkpoint.from_directory(folder))
        except Exception:
            self.remove()
            raise
        return None
