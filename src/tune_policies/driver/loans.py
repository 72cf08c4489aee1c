"""The checkpoints that a scheduler, such as PBT, has lent from one trial to another."""

from collections.abc import Mapping

from ray.tune.experiment import Trial

from tune_policies.ray_compat import checkpoint_lists
from tune_policies.ray_compat.schedulers import Scheduler
from tune_policies.records import layout
from tune_policies.retention.index import CheckpointIndex


def update_loans(
    scheduler: Scheduler, index: CheckpointIndex, trials: Mapping[str, Trial]
) -> dict[str, list[Trial]]:
    """Tell the index what is lent. Returns the trials whose latest is another's, by its path."""
    borrowers: dict[str, list[Trial]] = {}
    lent, keeps_last = scheduler.donors(), any(plan.keeps_last for plan in index.plans)
    for folder, trial in trials.items():
        latest = checkpoint_lists.latest(trial)
        if latest is not None and layout.folder_of(latest.path) != folder:
            borrowers.setdefault(latest.path, []).append(trial)
            if keeps_last or trial.status != Trial.TERMINATED or folder == index.needs.leader:
                lent.add(latest.path)
        lent.update(filter(None, [checkpoint_lists.restoring(trial)]))
    index.dirty.update(map(layout.folder_of, lent ^ index.needs.lent))
    index.needs.lent = lent
    return borrowers
