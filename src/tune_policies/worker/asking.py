"""A function's question to the gate that the driver sent before its step."""

from collections.abc import Mapping
from typing import Any

from tune_policies.core.messages import SUSPENDING
from tune_policies.core.rules.gate import Gate
from tune_policies.ray_compat import worker
from tune_policies.ray_compat.mailbox import Mailbox


def received_gate() -> Gate | None:
    try:
        return worker.received_gate()
    except Exception:  # A rule of the user's may be in a module that this node lacks.
        return None


def within(gate: Gate | None, metrics: Mapping[str, Any], *, own: bool = False) -> float | None:
    """How many seconds the next report's checkpoint may be held, or None if it is not wanted."""
    if gate is None:
        return 0.0
    try:
        iterations, seconds, step_s = worker.trial_progress()
        seconds += metrics.get("time_this_iter_s", step_s)  # Tune, too, prefers the user's figure.
        result = {
            "training_iteration": iterations + 1,
            **metrics,
            "time_total_s": seconds,
            "config": worker.own_trainable().config,
        }
        answer = gate.own_within(result) if own else gate.save_within(result)
        if answer != 0 and gate.may_suspend and Mailbox(gate.channel).get(SUSPENDING):
            return 0.0
        return answer
    except Exception:  # The driver runs the same rules, and reports their failure.
        return 0.0
