"""`report` and `should_save`, with which a function saves a checkpoint only when one is wanted.

They run in the trial's process, or in a worker of Ray Train.
"""

import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray import tune

from tune_policies.core.messages import NOTES, Notes
from tune_policies.core.rules.plan import AT_ONCE
from tune_policies.ray_compat import worker
from tune_policies.worker import asking, end_save, node_copies
from tune_policies.worker.capture import Save, Snapshot, stage, take_snapshot
from tune_policies.worker.staging import Staging

if TYPE_CHECKING:
    from tune_policies.worker.train.rank import Rank


def should_save(metrics: Mapping[str, Any]) -> bool:
    """Whether the driver wants a checkpoint with the result that is reported next.

    It asks on behalf of every policy, stopper and scheduler of the run. In doubt, and with no
    policy on the driver, the answer is True. In Train's workers it is rank 0's answer.
    """
    if (rank := _joined_rank()) is not None:
        return rank.should_save(without_tensors(metrics))
    return asking.within(asking.received_gate(), metrics) is not None


def ranked_metrics() -> frozenset[str]:
    """The metrics by which the run's policies and stoppers choose checkpoints."""
    return rank.ranked_metrics if (rank := _joined_rank()) else asking.ranked_metrics()


def report(
    metrics: Mapping[str, Any],
    save: Save | None = None,
    force: bool = False,
    *,
    snapshot: Snapshot | None = None,
) -> None:
    """Report a result to Tune, and call `save` or `snapshot` only if its checkpoint is wanted.

    Example:
        report({"accuracy": accuracy},
               save=lambda folder: torch.save(model.state_dict(), folder / "model.pt"))

    Args:
        metrics: As for `tune.report`, and tensors are taken too.
        save: Writes the checkpoint into the folder that it is given, which is temporary.
        force: Save at once, whatever the driver wants.
        snapshot: In place of `save`. It copies the state now, and returns a function that writes
            the copy into a folder. That write runs in the background.
    """
    if not isinstance(metrics, Mapping):
        raise TypeError(f"report: metrics must be a dict, got {type(metrics).__name__}.")
    if save is not None and snapshot is not None:
        raise ValueError("report: pass save= or snapshot=, not both. A snapshot also writes.")
    if save is not None and not callable(save):
        raise TypeError(
            "report: save must be a function that writes into a folder, as in "
            f"save=lambda folder: ...; got {type(save).__name__}."
        )
    if snapshot is not None and not callable(snapshot):
        raise TypeError(
            "report: snapshot must be a function, as in snapshot=state.snapshot; "
            f"got {type(snapshot).__name__}."
        )
    if force and save is None and snapshot is None:
        raise ValueError("report: force=True needs a save or snapshot function.")
    send(metrics, save=save, snapshot=snapshot, now=force, notes=Notes(forced=force))


def send(
    metrics: Mapping[str, Any],
    *,
    save: Save | None = None,
    snapshot: Snapshot | None = None,
    now: bool = False,
    notes: Notes = Notes(),  # noqa: B008
) -> None:
    """The work of `report`, which the integrations call too.

    Given both `save` and `snapshot`, it uses the snapshot only for a hold.
    """
    result, gate, in_train = (
        without_tensors(metrics),
        asking.received_gate(),
        worker.in_train_worker(),
    )
    notes, within = notes._replace(asked=True), None
    # Outside Tune, tune.report warns and does nothing, so that a script can also run alone.
    if (save or snapshot) and (in_train or worker.in_function_trainable()):
        within = (
            AT_ONCE
            if now
            else asking.within(gate, notes.scored(result), has_snapshot=snapshot is not None)
        )

    def capture() -> Save | Staging:
        return take_snapshot(snapshot, "report: snapshot") if snapshot else stage(write)

    def write(folder: Path) -> object:
        return (save or take_snapshot(snapshot, "report: snapshot"))(folder)  # type: ignore[arg-type]

    def deliver(notes: Notes, checkpoint: Any = None) -> None:
        # Only a driver that has sent a gate takes the notes out again.
        noted = {**result, NOTES: tuple(notes)} if gate else result
        (sys.modules["ray.train"] if in_train else tune).report(noted, checkpoint=checkpoint)

    if (rank := _joined_rank()) is not None:
        notes = notes._replace(on_disk=snapshot is None)
        rank.report(result, notes, now, write if save or snapshot else None, capture)
    elif not (save or snapshot):
        deliver(notes)
    elif within is None:
        with end_save.available(write):
            deliver(notes._replace(skipped=True))
    elif within != AT_ONCE and gate is not None:
        notes = notes._replace(on_disk=snapshot is None)
        with end_save.available(write):  # A better checkpoint may yet displace the held one.
            deliver(node_copies.hold_report(gate, within, capture, notes))
    else:
        end_save.forget()
        with tempfile.TemporaryDirectory(prefix="tune-policies-") as folder:
            write(Path(folder))
            kind = sys.modules["ray.train"].Checkpoint if in_train else tune.Checkpoint
            deliver(notes, kind.from_directory(folder))


def _joined_rank() -> "Rank | None":
    """This process's rank, if it is a worker of a joined Train run.

    Only such a worker has loaded that module.
    """
    module = sys.modules.get("tune_policies.worker.train.rank")
    return module.joined() if module else None


def without_tensors(value: Any) -> Any:
    """Turn tensors into numbers and lists.

    Tune refuses tensors, since the driver may have no GPU to unpickle them on.
    """
    if isinstance(value, Mapping):
        return {key: without_tensors(inner) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_tensors, value))
    if hasattr(value, "detach") and hasattr(value, "numel"):
        return value.item() if value.numel() == 1 else value.tolist()
    return value
