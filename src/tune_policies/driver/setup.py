"""From the policies in a script to what one run needs, with every early check."""

from collections.abc import Sequence
from dataclasses import dataclass

from tune_policies.errors import RecordError
from tune_policies.ray_compat.ray_private import Tune
from tune_policies.records import codec, layout
from tune_policies.records.types import Run
from tune_policies.rules.plan import Plan
from tune_policies.stores.store import Store
from tune_policies.text import log
from tune_policies.writer.mirror import Mirror


@dataclass(frozen=True)
class Policy:
    """One callback's wishes for this run."""

    name: str
    plan: Plan
    best_dir: bool
    mirrors: Sequence[Store]


def check(tune: Tune, policies: Sequence[Policy]) -> None:
    name = policies[0].name if policies else "A global stopper"
    if policies and tune.experiments > 1:
        raise ValueError(f"{name}: run one experiment at a time, so that each has its own ranking.")
    if isinstance(tune.trainable_name, str) and not tune.can_save(tune.trainable_name):
        fix = f"{tune.trainable_name} has no save_checkpoint(). Add it, with load_checkpoint()"
        if policies:
            raise ValueError(f"{name}: {fix}, so that there is a model to keep.")
        log.warning("%s, or the winner's model is not saved.", fix)
    objectives = {policy.plan.objective for policy in policies}
    if len({objective.metric for objective in objectives}) < len(objectives):
        raise ValueError(f"{name}: two policies on one metric need the same mode and warmup.")
    if tune.stop_buffering():
        log.warning(
            "TUNE_RESULT_BUFFER_LENGTH is ignored: with buffering, a checkpoint would hold "
            "later weights than its score."
        )


def identify(tune: Tune, store: Store, policies: Sequence[Policy]) -> tuple[Run, bool]:
    """The record that this run starts from, and whether it carries on an earlier start."""
    objectives = tuple(dict.fromkeys(policy.plan.objective for policy in policies))
    current = _read(store, layout.RUN)
    run_id = tune.stamped_run() if tune.resumed else None
    if tune.asked_to_resume and not tune.resumed and current is not None:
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
        return Run(id=layout.new_run_id(), objectives=objectives), tune.resumed
    earlier = _read(store, layout.of_run(run_id, layout.RUN))
    if earlier is None:
        earlier = current if current and current.id == run_id else Run(id=run_id)
    run = Run(
        id=run_id, objectives=objectives, stop_reason=earlier.stop_reason, counts=earlier.counts
    )
    return run, True


def prepare_mirrors(store: Store, run: Run, policies: Sequence[Policy]) -> list[Mirror]:
    mirrors: dict[tuple[str, str], Mirror] = {}
    for policy in policies:
        objective = policy.plan.objective
        for destination in policy.mirrors:
            url = destination.url()
            if url.partition("?")[0] == store.url().partition("?")[0]:
                raise ValueError(
                    f"{policy.name}: the mirror {url} is the experiment's own folder. "
                    "Choose another place."
                )
            if (url, objective.metric) not in mirrors:
                first = all(url != taken for taken, _ in mirrors)
                mirror = Mirror(
                    destination, run.id, objective, first=first, plain_folder=policy.best_dir
                )
                mirror.prepare()
                mirrors[url, objective.metric] = mirror
    return list(mirrors.values())


def _read(store: Store, path: str) -> Run | None:
    try:
        return codec.read_run(store, path)
    except RecordError as error:
        log.warning("%s", str(error))
        return None
