"""What joining a run of Ray Train V2 to a trial needs, in Train's controller and its workers."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup

from tune_policies.ray_compat import checks, worker

OLDEST = (2, 61)


class Workers(NamedTuple):
    """One attempt of a Train run. Each retry has new workers."""

    controller: Any
    actors: list[Any]  # By rank.
    group: str  # The id of their placement group.


def require() -> None:
    if checks.VERSION < OLDEST or os.environ.get("RAY_TRAIN_V2_ENABLED", "1").lower() in (
        "0",
        "false",
    ):
        raise RuntimeError(
            f"run_config() needs Ray Train V2 of Ray {OLDEST[0]}.{OLDEST[1]} or later, and this is "
            f"Ray {ray.__version__}. Upgrade Ray and leave RAY_TRAIN_V2_ENABLED on, or use "
            "TuneReportCallback."
        )


def hooks(
    started: Callable[[Workers], object],
    ending: Callable[[], object],
    in_worker: Callable[[], object],
) -> Any:
    """A callback that Train takes beside the user's. It runs the first two in its controller."""
    with checks.private_imports():
        from ray.train.v2._internal.execution.callback import WorkerCallback, WorkerGroupCallback

    class Hooks(WorkerGroupCallback, WorkerCallback):
        def after_worker_group_start(self, worker_group: Any) -> None:
            started(_describe(worker_group))

        def before_worker_group_shutdown(self, worker_group: Any) -> None:
            ending()

        def after_init_train_context(self) -> None:
            in_worker()

    return Hooks()


# In the controller


def running_workers() -> Workers | None:
    with suppress(AttributeError):  # Under a Ray that lacks one, a stop ends them less promptly.
        return _describe(worker.own_trainable().get_worker_group())
    return None


def validates_later() -> bool:
    callbacks = getattr(worker.own_trainable(), "_controller_callbacks", ())
    return any(type(callback).__name__ == "ValidationManager" for callback in callbacks)


def _describe(group: Any) -> Workers:
    placement = group.get_worker_group_state().placement_group_handle.placement_group
    actors = [one.actor for one in group.get_workers()]
    return Workers(ray.get_runtime_context().current_actor, actors, placement.id.hex())


def free(group: str) -> None:
    """Train does this for a dead controller only through Ray's dashboard."""
    ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))


# In a worker


def context() -> Any:
    """None outside a worker of Train V2."""
    module = sys.modules.get("ray.train.v2._internal.execution.context")
    return getattr(module, "_train_context", None)


def reports_made() -> int:
    return int(context().report_call_index)


def set_checkpoint(checkpoint: Any, *, unless_set: bool = False) -> None:
    """What `ray.train.get_checkpoint()` gives."""
    if not (unless_set and context().checkpoint):
        context().checkpoint = checkpoint


def wrap_report(wrapper: Callable[[Mapping[str, Any], Any], None]) -> Callable[..., None]:
    """Take over the plain calls of `ray.train.report` in this one worker. Returns Train's own."""
    real: Callable[..., None] = context().report

    def report(
        metrics: Mapping[str, Any],
        checkpoint: Any = None,
        name: Any = None,
        mode: Any = None,
        delete: Any = None,
        upload: Any = None,
        validation: Any = False,
    ) -> None:
        is_local = checkpoint is None or checkpoint.filesystem.type_name == "local"
        if is_local and mode.name == "SYNC" and not (delete or upload or validation):
            return wrapper(metrics, checkpoint)
        return real(metrics, checkpoint, name, mode, delete, upload, validation)

    context().report = report
    return real
