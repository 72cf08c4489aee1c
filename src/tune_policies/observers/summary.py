"""The lines that open and close a run's log."""

import shlex
from collections.abc import Mapping

from tune_policies.driver.setup import Policy
from tune_policies.retention.index import CheckpointIndex
from tune_policies.rules.keep import Latest, TopK
from tune_policies.rules.save import Every, OnImprovement
from tune_policies.text import cause, log
from tune_policies.writer.background import Task
from tune_policies.writer.writer import Writer


def _phrase(rule: object) -> str:
    if type(rule) is OnImprovement:
        margin = f" by more than {rule.min_delta:g}" if rule.min_delta else ""
        return f"when a result beats what is kept{margin}"
    if type(rule) is Every:
        by_steps = [f"every {rule.iterations} iterations"] if rule.iterations else []
        by_time = [] if rule.seconds is None else [f"after {rule.seconds:g} s without a save"]
        return " and ".join(by_steps + by_time)
    if type(rule) is TopK:
        among = "each trial" if rule.scope == "trial" else "the experiment"
        return f"the {'best' if rule.k == 1 else f'top {rule.k}'} of {among}"
    if type(rule) is Latest:
        return f"the last{'' if rule.n == 1 else f' {rule.n}'} of each trial"
    return f"as {type(rule).__name__} decides"


def opening(policy: Policy) -> None:
    goal, mirrors = policy.plan.objective, ", ".join(store.url() for store in policy.mirrors)
    log.info(
        "%s on %s (%s%s): saves %s; keeps %s%s.",
        policy.name,
        goal.metric,
        goal.mode,
        f", after iteration {goal.warmup}" if goal.warmup else "",
        " and ".join(map(_phrase, policy.plan.save)),
        " and ".join(map(_phrase, policy.plan.keep)),
        f"; mirrors the best to {mirrors}" if mirrors else "",
    )


def closing(index: CheckpointIndex, writer: Writer, counts: Mapping[str, int], why: str) -> None:
    for objective in index.objectives:
        if (entry := index.best(objective)) is None:
            log.info("No checkpoint has a score for %s.", objective.metric)
            continue
        log.info(
            "Best %s: %.6g, trial %s, iteration %d, in %s",
            objective.metric,
            entry.score(objective),
            entry.trial_id,
            entry.iteration,
            writer.store.url(entry.path),
        )
    log.info(
        "Checkpoints: %d written, %d skipped, %d kept. Stopped because %s.",
        counts["written"],
        counts["skipped"],
        sum(len(manifest.entries) for manifest in index.manifests.values()),
        why,
    )


def unfinished(index: CheckpointIndex | None, writer: Writer, workers: list[Task]) -> None:
    """One loud message for each piece of work that had to be given up."""
    mirrors = {follower.worker: mirror for mirror, follower in writer.mirrors.items()}
    for worker in workers:
        why = cause(worker.error) if worker.error else "it made no progress"
        mirror = mirrors.get(worker)
        entry = index.best(mirror.objective) if index and mirror else None
        if (
            not index
            or not mirror
            or not entry
            or (mirror.arrived and mirror.arrived.path == entry.path)
        ):
            log.error("Gave up trying to %s: %s. Restoring the run tries again.", worker.task, why)
            continue
        command = ["tune-policies", "mirror", writer.store.url(), mirror.store.url()]
        if mirror.objective != index.objectives[0]:
            command += ["--metric", mirror.objective.metric]
        log.error(
            "THE BEST CHECKPOINT DID NOT REACH %s: %s. It is in %s. To send it later, run: %s",
            mirror.store.url(),
            why,
            writer.store.url(entry.path),
            shlex.join(command),
        )
