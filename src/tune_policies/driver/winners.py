"""The checkpoint of each stopper's winning result."""

from collections.abc import Callable, Iterable

from ray.tune.experiment import Trial

from tune_policies.ray_compat import checkpoint_lists
from tune_policies.records.types import Entry
from tune_policies.rules.scores import Objective, Result, as_number, iteration_of


class Winners:
    """All is by the names of the stoppers. A plateau's winner changes with each new best."""

    def __init__(self) -> None:
        self.kept: dict[str, Entry] = {}
        self.awaited: dict[str, tuple[Trial, int]] = {}  # Their checkpoints are still to come.
        self._leading: list[str] = []
        self._hidden: list[Callable[[], None]] = []

    def win(self, name: str) -> None:
        """The result in hand wins, unless a later one does."""
        self._leading.append(name)

    def take(self, trial: Trial, result: Result) -> bool:
        """Whether this result was said to lead, and so needs a checkpoint."""
        leading, self._leading = self._leading, []
        self.awaited.update(dict.fromkeys(leading, (trial, iteration_of(result))))
        return bool(leading)

    def arrived(self, trial: Trial, entry: Entry) -> None:
        for name in [
            n for n, awaited in self.awaited.items() if awaited == (trial, entry.iteration)
        ]:
            del self.awaited[name]
            self.kept[name] = entry

    def restore(self, name: str, goal: Objective, score: float, trials: Iterable[Trial]) -> None:
        """With no policy no record names a plateau's winner, so find it in Tune's own lists."""
        found = [
            Entry.label(path, trial.trial_id, result, (), sequence=0)
            for trial in trials
            for path, result in checkpoint_lists.registered(trial)
            if goal.score(result, iteration_of(result)) == score
        ]
        if found:
            first = min(
                found, key=lambda e: (as_number(e.metrics.get("timestamp")) or 0, e.iteration)
            )
            self.kept.setdefault(name, first)

    def is_saving(self, name: str | None) -> bool:
        return name in self.awaited and self.awaited[name][0].is_saving

    def of(self, name: str | None) -> Entry | None:
        return None if name in self.awaited else self.kept.get(name or "")

    def hide_from_tune(self, trial: Trial) -> None:
        """With no policy, Tune applies `num_to_keep` when it registers the next checkpoint."""
        paths = {entry.path for entry in self.kept.values() if entry.trial_id == trial.trial_id}
        self._hidden = list(filter(None, (checkpoint_lists.hide(trial, path) for path in paths)))

    def show_to_tune(self) -> None:
        while self._hidden:
            self._hidden.pop()()
