"""Calls from the driver to a trial's actor. An actor runs them in order, between its steps."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

import ray
from ray import cloudpickle

from tune_policies.core.rules.gate import Gate
from tune_policies.core.rules.plan import AT_ONCE
from tune_policies.ray_compat import checks
from tune_policies.ray_compat.controller import actor_of
from tune_policies.ray_compat.worker import GATE

with checks.private_imports():
    from ray.core.generated.gcs_pb2 import ActorTableData  # type: ignore[attr-defined]


def send_gate(trial: Any, gate: Gate) -> None:
    payload, key, holds = cloudpickle.dumps(gate), GATE, gate.hold_seconds != AT_ONCE

    # The function is pickled by value and the gate is sent as bytes, so a worker that never calls
    # `report` need not have this package.
    def deliver(_: Any) -> None:
        from ray.train._internal import session

        if (current := session.get_session()) is not None:
            current.set_state(key, payload)
            # In the trial, this makes `tune.report` hold its checkpoints too. The module is named
            # by a string because it belongs to a higher layer, which this one must not import.
            if holds and "report" not in vars(current):
                with suppress(ImportError):
                    import_module("tune_policies.worker.own_checkpoints").intercept()

    if (actor := actor_of(trial)) is not None:
        actor.execute.remote(deliver)


def call(actor: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Run `function(trainable, *arguments)` in the actor. Returns a handle for `answer`."""
    return actor.__ray_call__.remote(function, *arguments)


def is_dead(actor: Any) -> bool:
    """Whether Ray has told this process that the actor is dead. Nothing is sent to the actor."""
    return bool(actor._get_local_state() == ActorTableData.DEAD)


def is_answered(handle: Any) -> bool:
    return bool(ray.wait([handle], timeout=0)[0])


def answer(handle: Any) -> Any:
    """What the call returned.

    If the function raised or the actor died, Ray's error is returned and not raised.
    """
    try:
        return ray.get(handle)
    except ray.exceptions.RayError as error:
        return error
