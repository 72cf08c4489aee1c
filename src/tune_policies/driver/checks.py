"""What a script must not do, checked before training."""

from collections.abc import Sequence

from tune_policies.experiment.start import ResolvedPolicy
from tune_policies.ray_compat.controller import Tune
from tune_policies.ray_compat.schedulers import Scheduler
from tune_policies.ray_compat.trainables import Trainables
from tune_policies.text import log


def check(tune: Tune, scheduler: Scheduler, policies: Sequence[ResolvedPolicy]) -> None:
    name, trainable = policies[0].name if policies else "A stopper", tune.settings.trainable_name
    if policies and tune.settings.experiments > 1:
        raise ValueError(f"{name}: run one experiment at a time, so that each has its own ranking.")
    if isinstance(trainable, str) and not Trainables().can_save(trainable):
        fix = f"{trainable} has no save_checkpoint(). Add it, with load_checkpoint()"
        if policies:
            raise ValueError(f"{name}: {fix}, so that there is a model to keep.")
        log.warning("%s, or the winner's model is not saved.", fix)
    objectives = {policy.plan.objective for policy in policies}
    if len({objective.metric for objective in objectives}) < len(objectives):
        raise ValueError(
            f"{name}: two policies on one metric need the same mode, warmup, tie_break, groups, "
            "smooth and where."
        )
    if scheduler.changes_configs and any(objective.over for objective in objectives):
        raise ValueError(
            f"{name}: over= groups trials by their configs, which this scheduler changes. "
            "Leave out over=, or use another scheduler."
        )
    if scheduler.early_stopper and any(objective.over for objective in objectives):
        log.warning(
            "%s: %s stops each trial by its own score, so the folds of one group can train for "
            "different lengths. They still count, and are marked as cut short. For a fair mean, "
            "leave out the scheduler, or loop over the folds inside one trial.",
            name,
            scheduler.early_stopper,
        )
    if tune.stop_buffering():
        log.warning(
            "TUNE_RESULT_BUFFER_LENGTH is ignored: with buffering, a checkpoint would hold "
            "later weights than its score."
        )
