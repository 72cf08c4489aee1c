"""From the policies in a script to what one run needs, with every early check."""

from collections.abc import Sequence
from dataclasses import dataclass

from tune_policies.errors import NewerFormatError
from tune_policies.ray_compat.controller import Tune, stamp_of
from tune_policies.ray_compat.schedulers import Scheduler
from tune_policies.ray_compat.trainables import Trainables
from tune_policies.records import codec, layout
from tune_policies.records.envelope import unless_damaged
from tune_policies.records.types import Run
from tune_policies.rules.plan import Plan
from tune_policies.stores.store import Store
from tune_policies.text import log
from tune_policies.writer.deliveries import OnBest
from tune_policies.writer.destination import Destination, check_apart
from tune_policies.writer.mirror import MirrorWriter
from tune_policies.writer.writer import Writer


@dataclass(frozen=True)
class ResolvedPolicy:
    """One callback's settings for this run."""

    name: str
    plan: Plan
    best_dir: bool
    mirrors: Sequence[Destination]
    on_best: Sequence[OnBest]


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
            f"{name}: two policies on one metric need the same mode, warmup, tie_break and groups."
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


def identify(tune: Tune, store: Store, policies: Sequence[ResolvedPolicy]) -> tuple[Run, bool]:
    """The record that this run starts from, and whether it carries on an earlier start."""
    objectives = tuple(dict.fromkeys(policy.plan.objective for policy in policies))
    settings, current = tune.settings, unless_damaged(codec.read_run, store, layout.RUN)
    run_id = stamp_of(tune.trials) if settings.resumed else None
    if settings.asked_to_resume and not settings.resumed and current is not None:
        # Tune found its snapshot missing or cut off, and starts over. The ranking need not.
        run_id = current.id
    if run_id is None:
        if current is not None and policies:
            log.warning(
                "%s holds an earlier run (%s). This run starts its own ranking and takes over "
                "best.json; the earlier checkpoints and records stay.",
                store.url(),
                current.id,
            )
        return Run(id=layout.new_run_id(), objectives=objectives), settings.resumed
    earlier = unless_damaged(codec.read_run, store, layout.of_run(run_id, layout.RUN))
    if earlier is None:
        earlier = current if current and current.id == run_id else Run(id=run_id)
    run = Run(
        id=run_id,
        objectives=objectives,
        stop_reason=None if earlier.resumable else earlier.stop_reason,
        counts=earlier.counts,
        winner=earlier.winner,
        hints=earlier.hints,
    )
    return run, True


def make_writer(
    store: Store, run: Run, policies: Sequence[ResolvedPolicy], *, restored: bool
) -> Writer:
    mirrors: dict[tuple[str, str], MirrorWriter] = {}
    for policy in policies:
        objective = policy.plan.objective
        for destination in policy.mirrors:
            if (destination.url, objective.metric) not in mirrors:
                mirror = MirrorWriter(
                    destination,
                    run.id,
                    objective,
                    experiment=store.split()[1],
                    first=all(destination.url != taken for taken, _ in mirrors),
                    plain_folder=policy.best_dir,
                )
                _prepare(mirror, store, restored=restored)
                mirrors[destination.url, objective.metric] = mirror
    best_dir = bool(policies) and policies[0].best_dir
    return Writer(
        store,
        run,
        mirrors=list(mirrors.values()),
        on_best=[(policy.plan.objective, call) for policy in policies for call in policy.on_best],
        best_dir=best_dir,
        trial_dirs=best_dir and policies[0].plan.ranks_trials,
        has_budget=any(policy.plan.max_bytes is not None for policy in policies),
    )


def _prepare(mirror: MirrorWriter, store: Store, *, restored: bool) -> None:
    """A new run fails now if a mirror is unusable. A restore must not depend on a remote one."""
    try:
        if not (restored and "://" in mirror.url):
            check_apart(mirror.store, store)
            mirror.prepare()
    except OSError as error:
        if not restored or isinstance(error, NewerFormatError):
            raise
        log.warning("%s The restore goes on, and the mirror is tried again.", str(error))
