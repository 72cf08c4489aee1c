"""Passing the run's progress to the observers, as plain data."""

from collections.abc import Sequence

from ray.tune.experiment import Trial

from tune_policies import runtime
from tune_policies.driver.run_state import RunState
from tune_policies.driver.setup import ResolvedPolicy
from tune_policies.observers import summary
from tune_policies.observers.save_cost import SaveCost
from tune_policies.observers.tensorboard import TensorBoardRun
from tune_policies.observers.warnings import GroupWatch, MetricWatch, MissWatch
from tune_policies.retention.index import Change, CheckpointIndex
from tune_policies.rules.scores import Result
from tune_policies.text import Once, size
from tune_policies.writer.background import Task
from tune_policies.writer.writer import Writer

_HEARTBEAT_S = 10.0


class Reporter:
    def __init__(
        self,
        state: RunState,
        writer: Writer,
        index: CheckpointIndex | None,
        policies: Sequence[ResolvedPolicy],
        staging_path: str,
    ) -> None:
        self.state, self.misses, self.cost = state, MissWatch(), SaveCost()
        self._writer, self._index = writer, index
        self._board = TensorBoardRun(staging_path)
        self._watches: dict[str, MetricWatch | GroupWatch] = {}
        self._heartbeat = runtime.now()
        self._once = Once()
        self.lag = 0, 0  # The iterations of `get_best_result()`'s checkpoint and of its metrics.
        for policy in policies:
            goal = policy.plan.objective
            summary.opening(policy.name, policy.plan, [mirror.url for mirror in policy.mirrors])
            self.watch(policy.name, goal.metric)
            if not isinstance(goal.tie_break, str):
                self.watch(f"{policy.name}'s tie_break", goal.tie_break[0])
            if goal.over is not None:
                self._watches[f"over {goal.over}"] = GroupWatch(policy.name, goal.over)

    def stopper_joined(self, name: str) -> None:
        if self._index is not None and any(goal.over for goal in self._index.objectives):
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
        self.state.results += 1
        self.cost.stepped(result)
        for watch in self._watches.values():
            watch.see(result)

    def conclude(self) -> None:
        """A trial, or the run, has ended."""
        for watch in self._watches.values():
            watch.conclude()
        self.misses.conclude()

    def on_step(self, change: Change | None, running: set[Trial], held: int | None) -> None:
        if change is not None and change.dropped:
            self.cost.dropped(change.dropped, {trial.trial_id for trial in running})
        if runtime.now() - self._heartbeat >= _HEARTBEAT_S:
            self._heartbeat = runtime.now()
            self.state.record(hints=self.hints())
        elif change is None or not any(manifest.entries for manifest in change.manifests):
            return
        self._plot(held=held)

    def hints(self) -> dict[str, str]:
        """For `best()`'s error: by metric, why no checkpoint has a score."""
        index, known = self._index, self.state.run.hints
        lacking = [goal for goal in index.objectives if index.best(goal) is None] if index else []
        found = {g.metric: self.misses.hint(g) or known.get(g.metric) for g in lacking}
        return {metric: hint for metric, hint in found.items() if hint}

    def close(self, why: str, given_up: Sequence[Task]) -> None:
        index, writer = self._index, self._writer
        self._plot(why=why)
        self._board.close(None if given_up else writer.store)
        self.conclude()
        if index is not None:
            for goal, standings in {
                p.objective: s for p, s in zip(index.plans, index.standings, strict=True)
            }.items():
                entry = index.best(goal)
                if standings.groups is None:
                    self.misses.compare(goal, entry)
                elif self._watches[f"over {goal.over}"].appeared:
                    summary.groups(
                        goal, standings.groups.head(len(index.manifests) + 1), self.state.finished
                    )
                summary.best(goal, entry, writer.store.url(entry.path if entry else ""))
            summary.lagging(*self.lag)
            summary.closing(self.state.counts, index.count(), why)
            if index.held is None:
                self.cost.advise()
        elif self.state.run.stop_reason is not None:
            summary.stopped(why)
        self._report_deliveries(given_up)

    def _report_deliveries(self, given_up: Sequence[Task]) -> None:
        index, store = self._index, self._writer.store
        mirrors = {
            follower.task: mirror for mirror, follower in self._writer.deliveries.mirrors.items()
        }
        for task in given_up:
            mirror = mirrors.pop(task, None)
            entry = index.best(mirror.objective) if index and mirror else None
            if not (index and mirror and entry) or any(
                e.path == entry.path for e in mirror.arrived
            ):
                summary.gave_up(task.purpose, task.error)
                continue
            options = mirror.destination.flags()
            if mirror.objective != index.objectives[0]:
                options += ["--metric", mirror.objective.metric]
            summary.not_mirrored(
                store.url(), store.url(entry.path), mirror.url, options, task.error
            )
        for mirror in mirrors.values():
            if mirror.arrived and mirror.destination.promote != "live":
                summary.promotion(mirror.url, self.state.run.id, promoted=mirror.promoted)

    def _plot(self, *, why: str | None = None, held: int | None = None) -> None:
        index, counts, scalars = self._index, self.state.counts, dict[str, float]()
        if index is not None:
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
            if held is not None:
                scalars["checkpoints_held"] = held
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
