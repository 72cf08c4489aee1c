"""What joining a run of Ray Train V2 to a trial needs, in Train's controller and its workers."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup

from tune_policies.ray_compat import checks, worker

_OLDEST_TO_JOIN = (2, 61)
_REPORT_COUNT = "tune_policies_reports"


class Workers(NamedTuple):
    """The workers of one attempt of a Train run. Each retry has new ones."""

    controller: Any
    actors: list[Any]  # The actors are in the order of their ranks.
    group: str  # The id of their placement group.


def require_v2() -> None:
    with checks.private_imports():
        from ray.train.v2._internal.constants import is_v2_enabled
        from ray.train.v2._internal.execution import context as train_module

    checks.require("train module", train_module)
    if not is_v2_enabled():
        raise RuntimeError(
            f"run_config() needs Ray Train V2, which is off in this Ray {ray.__version__}. Set "
            "RAY_TRAIN_V2_ENABLED=1, or give the trainer straight to the Tuner, as Train V1 allows."
        )


def can_join_workers() -> bool:
    """Whether this Ray has the hooks through which Train's workers can talk to their trial."""
    return checks.VERSION >= _OLDEST_TO_JOIN


def hooks(
    started: Callable[[Workers], object],
    ending: Callable[[], object],
    in_worker: Callable[[], object],
) -> Any:
    """A callback for Train's `RunConfig`.

    It calls `started` and `ending` in Train's controller, and `in_worker` in each worker.
    """
    with checks.private_imports():
        from ray.train.v2._internal.execution.callback import WorkerCallback, WorkerGroupCallback
        from ray.train.v2._internal.execution.controller.controller import TrainController

    checks.require_of_class("train controller", TrainController)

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
    # On a Ray that lacks these attributes, a stop only ends the workers less promptly.
    with suppress(AttributeError):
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
    """Free the workers' placement group.

    For a dead controller, Train does that only if Ray's dashboard is running.
    """
    ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))


# In a worker


def context() -> Any:
    """This worker's Train context, or None outside a worker of Train V2."""
    module = sys.modules.get("ray.train.v2._internal.execution.context")
    return getattr(module, "_train_context", None)


def reports_made() -> int:
    """How often this worker has called `ray.train.report` since the first call of this function.

    Ray 2.48 and the releases before it keep no such count.
    """
    train_context = context()
    if not hasattr(train_context, _REPORT_COUNT):
        real = train_context.report

        def report(*arguments: Any, **options: Any) -> None:
            real(*arguments, **options)
            setattr(train_context, _REPORT_COUNT, reports_made() + 1)

        train_context.report = report
    return int(vars(train_context).setdefault(_REPORT_COUNT, 0))


def set_checkpoint(checkpoint: Any, *, unless_set: bool = False) -> None:
    """Set what `ray.train.get_checkpoint()` gives in this worker."""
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
