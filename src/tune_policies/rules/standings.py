"""One policy's keep rules, applied as checkpoints come and go."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from tune_policies.rules.keep import Candidate, KeepRule, Latest, TopK, best_first
from tune_policies.rules.scores import Objective, merit

_WHOLE = ""  # The group under which a verdict on the whole experiment is filed.


class Standings:
    """Knows why each checkpoint stays, and the score that a new one must beat.

    Checkpoints come in groups, one a trial. A built-in rule is asked only about the group that
    changed and its own last picks, so a save costs the same with ten trials or ten thousand.
    """

    def __init__(
        self,
        objective: Objective,
        rules: Sequence[KeepRule],
        on_error: Callable[[KeepRule, Exception], None],
    ) -> None:
        self._mode = objective.mode
        self._on_error = on_error
        # The experiment's best is what `best()` answers, so it stays under any rules.
        self._leader = TopK(1, "experiment")
        self._rules = [*rules, self._leader]
        self._tops = [index for index, rule in enumerate(rules) if type(rule) is TopK]
        self._groups: dict[str, Sequence[Candidate]] = {}
        self._homes: dict[str, tuple[str, Candidate]] = {}
        self._verdicts: list[dict[str, Mapping[str, str]]] = [{} for _ in self._rules]
        self._bars: list[dict[str, float | None]] = [{} for _ in self._rules]
        self._per_trial = [
            type(rule) is Latest or (type(rule) is TopK and rule.scope == "trial")
            for rule in self._rules
        ]

    @property
    def best(self) -> Candidate | None:
        return next((self._homes[id][1] for id in self._verdicts[-1].get(_WHOLE, ())), None)

    def bar(self, group: str) -> float | None:
        """The lowest score that a `TopK` holds on to, or with no `TopK` the group's best."""
        if not self._tops:
            return next((c.score for c in best_first(self._groups.get(group, ()))), None)
        lowest = None
        for index in self._tops:
            bar = self._bars[index].get(group if self._per_trial[index] else _WHOLE)
            if bar is None:
                return None
            if lowest is None or merit(bar, self._mode) < merit(lowest, self._mode):
                lowest = bar
        return lowest

    def reasons(self, id: str) -> list[str]:
        group = self._homes[id][0]
        found = [
            verdicts.get(group if per_trial else _WHOLE, {}).get(id)
            for verdicts, per_trial in zip(self._verdicts, self._per_trial, strict=True)
        ]
        reasons = [reason for reason in found if reason is not None]
        return reasons[:-1] if found[-1] and len(reasons) > 1 else reasons

    def update(self, group: str, checkpoints: Sequence[Candidate]) -> set[str]:
        """Take a group's checkpoints, oldest first. Returns the groups whose reasons may differ."""
        self.replace(group, checkpoints)
        changed = {group}
        for index, rule in enumerate(self._rules):
            key = group if self._per_trial[index] else _WHOLE
            before = self._verdicts[index].pop(key, {})
            self._bars[index].pop(key, None)
            after = self._ask(rule, checkpoints if key else self._pool(rule, before, checkpoints))
            if after:
                self._verdicts[index][key] = after
            if type(rule) is TopK and len(after) == rule.k:
                self._bars[index][key] = best_first(self._homes[id][1] for id in after)[-1].score
            moved = before.items() ^ after.items()
            changed.update(self._homes[id][0] for id, _ in moved if id in self._homes)
        return changed

    def replace(self, group: str, checkpoints: Sequence[Candidate]) -> None:
        """Take a group's checkpoints without asking the rules: for dropping what none wants."""
        for checkpoint in self._groups.pop(group, ()):
            del self._homes[checkpoint.id]
        if checkpoints:
            self._groups[group] = checkpoints
            self._homes.update((checkpoint.id, (group, checkpoint)) for checkpoint in checkpoints)

    def _pool(
        self, rule: KeepRule, picks: Mapping[str, str], changed: Sequence[Candidate]
    ) -> list[Candidate]:
        ids: Iterable[str] = self._homes
        if type(rule) is TopK and all(id in self._homes for id in picks):
            ids = {*picks, *(checkpoint.id for checkpoint in changed)}
        return sorted((self._homes[id][1] for id in ids), key=lambda c: c.sequence)

    def _ask(self, rule: KeepRule, checkpoints: Sequence[Candidate]) -> dict[str, str]:
        try:
            picks = {id: str(reason) for id, reason in rule.keep(list(checkpoints)).items()}
            if unknown := picks.keys() - self._homes.keys():
                raise ValueError(f"{unknown.pop()!r} is not the id of a checkpoint")
            return picks
        except Exception as error:
            self._on_error(rule, error)
            return {checkpoint.id: "its keep rule failed" for checkpoint in checkpoints}
