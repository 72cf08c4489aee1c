"""Reporting from a function trainable, with a checkpoint only when one is wanted."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ray import tune

from tune_policies.ray_compat import ray_private


def should_save(metrics: Mapping[str, Any]) -> bool:
    """Whether the driver wants a checkpoint with the result that is reported next.

    It asks on behalf of every policy, stopper and scheduler of the run. In doubt, and with no
    policy on the driver, the answer is True.
    """
    try:
        gate = ray_private.received_gate()
        if gate is None:
            return True
        iterations, seconds, step_s = ray_private.trial_progress()
        seconds += metrics.get("time_this_iter_s", step_s)  # Tune, too, prefers the user's figure.
        return gate.opens(
            {"training_iteration": iterations + 1, **metrics, "time_total_s": seconds}
        )
    except Exception:  # The driver runs the same rules, and reports their failure.
        return True


def report(
    metrics: Mapping[str, Any], save: Callable[[Path], object] | None = None, force: bool = False
) -> None:
    """Report a result to Tune, and call `save` only if the driver wants its checkpoint.

    Example:
        report({"accuracy": accuracy},
               save=lambda folder: torch.save(model.state_dict(), folder / "model.pt"))

    Args:
        metrics: As for `tune.report`, and tensors are taken too.
        save: Writes the checkpoint into the folder that it is given, which is temporary.
        force: Save whatever the driver wants.
    """
    if not isinstance(metrics, Mapping):
        raise TypeError(f"report: metrics must be a dict, got {type(metrics).__name__}.")
    if save is not None and not callable(save):
        raise TypeError(
            "report: save must be a function that writes into a folder, as in "
            f"save=lambda folder: ...; got {type(save).__name__}."
        )
    if force and save is None:
        raise ValueError("report: force=True needs a save function.")
    result = without_tensors(metrics)
    # Outside Tune, tune.report warns and does nothing, so that a script can also run alone.
    in_tune = ray_private.in_function_trainable()
    if save is None or not in_tune or not (force or should_save(result)):
        tune.report(result)
        return
    with tempfile.TemporaryDirectory(prefix="tune-policies-") as folder:
        save(Path(folder))
        tune.report(result, checkpoint=tune.Checkpoint.from_directory(folder))


def without_tensors(value: Any) -> Any:
    """Tune refuses tensors, since the driver may have no GPU to unpickle them on."""
    if isinstance(value, Mapping):
        return {key: without_tensors(inner) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_tensors, value))
    if hasattr(value, "detach") and hasattr(value, "numel"):
        return value.item() if value.numel() == 1 else value.tolist()
    return value
