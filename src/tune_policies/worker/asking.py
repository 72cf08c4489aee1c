"""Asking whether a function should save its next result.

This runs in the trial's process, and uses the gate that the driver sent before the step.
"""

import posixpath
import time
from collections.abc import Mapping
from typing import Any

from tune_policies.core.messages import SUSPENDING
from tune_policies.core.rules.gate import Gate, unless_no_quicker
from tune_policies.core.rules.plan import AT_ONCE
from tune_policies.core.rules.scores import Result
from tune_policies.ray_compat import worker
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.storage.arrow import from_arrow


def received_gate() -> Gate | None:
    try:
        return worker.received_gate()
    except Exception:  # A rule of the user's may be in a module that this node lacks.
        return None


def ranked_metrics() -> frozenset[str]:
    """The metrics by which a policy or a stopper ranks this trial's results."""
    gate = received_gate()
    return gate.metrics if gate else frozenset()


def within(
    gate: Gate | None, metrics: Mapping[str, Any], *, own: bool = False, has_snapshot: bool = False
) -> float | None:
    """How many seconds the next report's checkpoint may be held, or None if it is not wanted."""
    if gate is None:
        return AT_ONCE
    try:
        answer = gate.save_within(_as_result(metrics), own=own)
        if answer != AT_ONCE and gate.may_suspend and Mailbox(gate.channel).get(SUSPENDING):
            return AT_ONCE
    except Exception:  # The driver runs the same rules, and reports their failure.
        return AT_ONCE
    if answer is None:
        return None
    return unless_no_quicker(answer, is_own_disk=_stores_on_own_disk(), has_snapshot=has_snapshot)


def may_pause(metrics: Mapping[str, Any]) -> bool:
    """Whether the scheduler may pause the trial at its next report."""
    return (gate := received_gate()) is not None and gate.may_pause(_as_result(metrics))


def _as_result(metrics: Mapping[str, Any]) -> Result:
    """The result that Tune will make of these metrics."""
    iterations, seconds, step_s = worker.trial_progress()
    seconds += metrics.get("time_this_iter_s", step_s)  # Tune, too, prefers the user's figure.
    return {
        "training_iteration": iterations + 1,
        "time_this_iter_s": step_s,
        "timestamp": int(time.time()),
        **metrics,
        "time_total_s": seconds,
        "config": worker.own_trainable().config,
    }


def _stores_on_own_disk() -> bool:
    path, filesystem = worker.trial_place()
    return from_arrow(filesystem, posixpath.dirname(path)).is_own_disk
