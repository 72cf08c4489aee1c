"""Applying one policy's keep rules as checkpoints come and go.

The index has one `Standings` for each policy.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from tune_policies.core.rules.groups import GroupRanking, TrialState
from tune_policies.core.rules.keep import (
    Candidate,
    KeepRule,
    Latest,
    ParetoFront,
    Point,
    TopK,
    best_first,
)
from tune_policies.core.rules.plan import Plan
from tune_policies.core.rules.reasons import Reason, Why
from tune_policies.core.rules.scores import Bar, merit

OnError = Callable[[KeepRule, Exception], None]
Homes = Mapping[str, tuple[str, Candidate]]  # Each checkpoint and its trial's folder, by id.

_WHOLE = "/"  # This key stands in place of a folder for what concerns the whole experiment.


class Standings:
    """Knows why each checkpoint stays, and the score that a new one must beat.

    A built-in rule is asked only about the trial that changed and its own last picks, so a save
    costs the same with ten trials or ten thousand.
    """

    def __init__(self, plan: Plan, on_error: OnError) -> None:
        self._mode = plan.objective.mode
        self._folders: dict[str, Sequence[Candidate]] = {}
        self._homes: dict[str, tuple[str, Candidate]] = {}
        self.groups: GroupRanking | None = None
        rules = list(plan.keep)
        if plan.objective.over is not None:
            k = max((top.k for top in plan.tops), default=1)
            self.groups = GroupRanking(plan.objective, k, plan.mirrored)
            rules = [rule for rule in rules if not isinstance(rule, TopK)]
        self._rules = [_Picks(rule, self._homes, on_error) for rule in rules]
        self._tops = [picks for picks in self._rules if isinstance(picks.rule, TopK)]
        self._fronts = [picks for picks in self._rules if isinstance(picks.rule, ParetoFront)]
        # The experiment's best is what `best()` answers, so it stays under any rules.
        per_trial = min((top.per_trial for top in plan.tops if top.per_trial), default=None)
        goal, overall = plan.objective, TopK(plan.mirrored, "experiment", per_trial=per_trial)
        front = ParetoFront._of(goal, "experiment") if goal.others else None
        self._overall = _Picks(front or overall, self._homes, on_error)

    @property
    def has_own_rules(self) -> bool:
        """Whether a rule of the user's must be shown every checkpoint."""
        return not all(picks.is_built_in for picks in self._rules)

    def places(self) -> list[Sequence[Candidate]]:
        """The head of the ranking. A place holds one checkpoint, or the members of one group."""
        if self.groups is not None:
            return [group.members for group in self.groups.head()]
        return [[checkpoint] for checkpoint in self._overall.of_experiment()]

    def bar(self, folder: str) -> Bar | None:
        """The score that this trial's next result must beat, or None while there is room.

        It is the lowest score that a `TopK` keeps. With no `TopK` it is the trial's best.
        """
        if not self._tops and not self._fronts:
            return next(map(_as_bar, best_first(self._folders.get(folder, ()))), None)
        lowest = None
        for picks in self._tops:
            if (bar := picks.bar(folder)) is None:
                return None
            if lowest is None or self.is_lower(bar, lowest):
                lowest = bar
        return lowest

    def is_lower(self, one: Bar, other: Bar) -> bool:
        first, second = ((not b.partial, merit(b.score, self._mode), b.tie) for b in (one, other))
        return first < second

    def fronts(self, folder: str) -> tuple[tuple[Point, ...], ...]:
        return tuple(picks.front(folder) for picks in self._fronts)

    def reasons(self, id: str) -> list[Reason]:
        return self._reasons(id, self._rules)

    def is_placed(self, id: str) -> bool:
        """Whether a checkpoint stays because of its score."""
        return bool(self._reasons(id, [*self._tops, *self._fronts]))

    def update(self, folder: str, checkpoints: Sequence[Candidate], state: TrialState) -> set[str]:
        """Take a trial's checkpoints, oldest first. Returns the folders that it affects."""
        self._replace(folder, checkpoints)
        changed = {folder}
        for picks in self._rules:
            changed |= picks.update(folder, checkpoints)
        if self.groups is not None:
            return changed | self.groups.update(folder, checkpoints, state)
        return changed | self._overall.update(folder, checkpoints)

    def shrink(self, folder: str, checkpoints: Sequence[Candidate], state: TrialState) -> set[str]:
        """Like `update`, after checkpoints have only been removed.

        The rules are asked again only if they had picked one of those.
        """
        gone = {c.id for c in self._folders.get(folder, ())} - {c.id for c in checkpoints}
        if any(map(self.reasons, gone)) or (self.groups is not None and state != "unfinished"):
            return self.update(folder, checkpoints, state)
        self._replace(folder, checkpoints)
        return set()

    def _reasons(self, id: str, rules: Sequence["_Picks"]) -> list[Reason]:
        folder = self._homes[id][0]
        found = [reason for picks in rules if (reason := picks.reason(folder, id)) is not None]
        if self.groups is not None:
            return [*filter(None, [self.groups.reason(folder, id)]), *found]
        return found or list(filter(None, [self._overall.reason(folder, id)]))

    def _replace(self, folder: str, checkpoints: Sequence[Candidate]) -> None:
        for checkpoint in self._folders.pop(folder, ()):
            del self._homes[checkpoint.id]
        if checkpoints:
            self._folders[folder] = checkpoints
            self._homes.update((c.id, (folder, c)) for c in checkpoints)


class _Picks:
    """One keep rule's current answer."""

    def __init__(self, rule: KeepRule, homes: Homes, on_error: OnError) -> None:
        self.rule, self._homes, self._on_error = rule, homes, on_error
        self.is_built_in = getattr(type(rule), "keep", None) in (
            TopK.keep,
            Latest.keep,
            ParetoFront.keep,
        )
        self._by_trial = self.is_built_in and getattr(rule, "scope", "trial") == "trial"
        self._picks: dict[str, dict[str, str]] = {}
        self._bars: dict[str, Bar] = {}
        self._points: dict[str, tuple[Point, ...]] = {}

    def reason(self, folder: str, id: str) -> Reason | None:
        if (words := self._picks.get(folder if self._by_trial else _WHOLE, {}).get(id)) is None:
            return None
        if isinstance(self.rule, TopK | ParetoFront) and self.is_built_in and not self._by_trial:
            return Why.TOP_OF_EXPERIMENT(self.rule._place(self._homes[id][1].metric))
        return Why.RULE(words)

    def bar(self, folder: str) -> Bar | None:
        return self._bars.get(folder) or self._bars.get(_WHOLE)

    def front(self, folder: str) -> tuple[Point, ...]:
        return self._points.get(folder if self._by_trial else _WHOLE, ())

    def of_experiment(self) -> list[Candidate]:
        return best_first(self._homes[id][1] for id in self._picks.get(_WHOLE, ()))

    def update(self, folder: str, checkpoints: Sequence[Candidate]) -> set[str]:
        key = folder if self._by_trial else _WHOLE
        before = self._picks.pop(key, {})
        after = self._ask(checkpoints if self._by_trial else self._pool(before, checkpoints))
        if after:
            self._picks[key] = after
        if isinstance(rule := self.rule, ParetoFront):
            self._points[key] = tuple(
                filter(None, (rule.point_of(self._homes[id][1]) for id in after))
            )
        if isinstance(self.rule, TopK):
            if self._by_trial:
                self._bars.pop(folder, None)
            else:
                self._bars.clear()
            self._set_bars(self.rule, best_first(self._homes[id][1] for id in after))
        return {self._homes[id][0] for id, _ in before.items() ^ after.items() if id in self._homes}

    def _set_bars(self, rule: TopK, picks: Sequence[Candidate]) -> None:
        if rule.scope == "experiment" and len(picks) >= rule.k:
            self._bars[_WHOLE] = _as_bar(picks[-1])
        limit = rule.k if rule.scope == "trial" else rule.per_trial
        counts: dict[str, int] = defaultdict(int)
        for pick in picks if limit else ():
            folder = self._homes[pick.id][0]
            counts[folder] += 1
            if counts[folder] >= (limit or 0):
                self._bars[folder] = _as_bar(pick)

    def _pool(self, picks: Mapping[str, str], changed: Sequence[Candidate]) -> list[Candidate]:
        """The checkpoints that a rule must choose from.

        A built-in rule needs only its last picks and the changed trial.
        """
        is_enough = self.is_built_in and all(id in self._homes for id in picks)
        ids = {*picks, *(c.id for c in changed)} if is_enough else self._homes
        return sorted((self._homes[id][1] for id in ids), key=lambda c: c.sequence)

    def _ask(self, checkpoints: Sequence[Candidate]) -> dict[str, str]:
        try:
            picks = {id: str(reason) for id, reason in self.rule.keep(list(checkpoints)).items()}
            for id in picks:
                if id not in self._homes:
                    raise ValueError(f"{id!r} is not the id of a checkpoint")
            return picks
        except Exception as error:
            self._on_error(self.rule, error)
            return {checkpoint.id: "its keep rule failed" for checkpoint in checkpoints}


def _as_bar(checkpoint: Candidate) -> Bar:
    return Bar(checkpoint.score or 0.0, checkpoint.tie, checkpoint._partial)
