"""Passing the run's progress to the observers, as plain data."""

from collections.abc import Sequence

from ray.tune.experiment import Trial

from tune_policies import runtime
from tune_policies.core.core import Core
from tune_policies.core.retention.index import Change
from tune_policies.core.rules.scores import Result, iteration_of
from tune_policies.core.warnings import GroupWatch, MetricWatch
from tune_policies.driver import summary
from tune_policies.driver.tensorboard import TensorBoardRun
from tune_policies.experiment.start import ResolvedPolicy
from tune_policies.experiment.writer.background import Task
from tune_policies.experiment.writer.writer import Writer
from tune_policies.text import Once, size

_REFRESH_S = 10.0


class Reporter:
    def __init__(
        self,
        core: Core,
        writer: Writer,
        policies: Sequence[ResolvedPolicy],
        staging_path: str,
    ) -> None:
        self._core, self._writer, self._index = core, writer, core.index
        self._written_before = core.written
        self._board = TensorBoardRun(staging_path)
        self._watches: dict[str, MetricWatch | GroupWatch] = {}
        self._refreshed = runtime.now()
        self._once = Once()
        for policy in policies:
            goal = policy.plan.objective
            summary.opening(policy.name, policy.plan, [mirror.url for mirror in policy.mirrors])
            self.watch(policy.name, goal.metric)
            if not isinstance(goal.tie_break, str):
                self.watch(f"{policy.name}'s tie_break", goal.tie_break[0])
            for metric, _ in goal.others:
                self.watch(policy.name, metric)
            if goal.over is not None:
                self._watches[f"over {goal.over}"] = GroupWatch(policy.name, goal.over)

    def stopper_joined(self, name: str) -> None:
        if any(goal.over for goal in self._index.objectives):
            self._once.warn(
                name,
                "%s sees single trials, and over= ranks groups by their mean. So one fold can end "
                "the run before its group is full, and the winner need not be in the best group. "
                "To compare whole groups, leave out the stopper.",
                name,
            )

    def watch(self, owner: str, metric: str) -> None:
        if metric not in self._watches:
            self._watches[metric] = MetricWatch(owner, metric)

    def on_result(self, result: Result) -> None:
        for watch in self._watches.values():
            watch.see(result)

    def conclude(self) -> None:
        """A trial, or the run, has ended."""
        for watch in self._watches.values():
            watch.conclude()
        self._core.misses.conclude()

    def on_step(self, change: Change | None, running: set[Trial]) -> None:
        if change is not None and change.dropped:
            self._core.cost.dropped(change.dropped, {trial.trial_id for trial in running})
        if runtime.now() - self._refreshed >= _REFRESH_S:
            self._refreshed = runtime.now()
            if (hints := self._core.hints()) != self._core.run.hints:
                self._core.record(hints=hints)
        elif change is None or not any(manifest.entries for manifest in change.manifests):
            return
        self._plot()

    def close(self, why: str, given_up: Sequence[Task], failed: Sequence[str]) -> None:
        core, index, store = self._core, self._index, self._writer.store
        self._plot(why)
        self._board.close(None if given_up else store)
        self.conclude()
        for goal, standings in {
            p.objective: s for p, s in zip(index.plans, index.standings, strict=True)
        }.items():
            entry = index.best(goal)
            if standings.groups is None:
                core.misses.compare(goal, entry)
            elif self._watches[f"over {goal.over}"].appeared:
                summary.groups(goal, standings.groups.head(len(index.manifests) + 1), core.finished)
            summary.best(goal, entry, store.url(entry.path if entry else ""))
            summary.ties(goal, core.misses.ties(goal, entry))
        leader = core.trials.get(index.needs.leader or "")
        if leader is not None and leader.ending is not None and leader.skipped_last:
            manifest = index.manifests.get(leader.folder)
            latest = core.reviews.latest(manifest) if manifest else None
            summary.lagging(
                latest.iteration if latest else 0, iteration_of(leader.ending.last_result)
            )
        if index.plans:
            summary.closing(core.counts, index.count(), why)
        elif core.run.stop_reason is not None:
            summary.stopped(why)
        summary.failed(failed)
        if index.plans:
            core.cost.advise(core.written - self._written_before, is_holding=index.may_hold)
        self._report_deliveries(given_up)

    def _report_deliveries(self, given_up: Sequence[Task]) -> None:
        index, store = self._index, self._writer.store
        mirrors = {each.task: mirror for mirror, each in self._writer.deliveries.mirrors.items()}
        for task in given_up:
            mirror = mirrors.pop(task, None)
            entry = index.best(mirror.objective) if mirror else None
            if not (mirror and entry) or any(e.path == entry.path for e in mirror.arrived):
                summary.gave_up(task.purpose, task.error)
                continue
            options = mirror.destination.flags()
            if mirror.objective != index.objectives[0]:
                options += ["--metric", mirror.objective.metric]
            summary.not_mirrored(
                store.url(), store.url(entry.path), mirror.url, options, task.error
            )
        for mirror in mirrors.values():
            if mirror.arrived and (mirror.refusal or mirror.destination.promote != "live"):
                summary.promotion(mirror.url, self._core.run.id, mirror.refusal)

    def _plot(self, why: str | None = None) -> None:
        index, counts, scalars = self._index, self._core.counts, dict[str, float]()
        if index.plans:
            for goal in index.objectives:
                if (top := index.top(goal)) is not None:
                    is_first = goal == index.objectives[0]
                    scalars["best_score" if is_first else f"best/{goal.metric}"] = (
                        top.best.score(goal) or 0.0
                    )
                    if top.mean is not None:
                        scalars[
                            "best_group_mean" if is_first else f"best_group_mean/{goal.metric}"
                        ] = top.mean
            scalars["checkpoints_written"] = counts["written"]
            scalars["checkpoints_skipped"] = counts["skipped"]
            scalars["bytes_kept"] = self._writer.files.total_size
            if index.may_hold:
                scalars["checkpoints_held"] = len(self._core.holds.wanted())
            if lags := [follower.lag_s for follower in self._writer.deliveries.mirrors.values()]:
                scalars["mirror_lag_seconds"] = max(lags)
            if index.limit is not None:
                scalars["bytes_allowed"] = allowed = index.limit.budget.max_bytes
                if index.limit.essential_bytes > allowed:
                    self._once.warn(
                        "budget",
                        "The best and what a resume needs take %s, which is over max_bytes (%s). "
                        "They stay all the same.",
                        size(index.limit.essential_bytes),
                        size(allowed),
                    )
        if scalars or why:
            self._board.add(counts["results"], scalars, why)
