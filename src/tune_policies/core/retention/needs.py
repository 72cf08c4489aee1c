"""The checkpoints that stay under any keep rules, because the run or the script needs them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry, Manifest, ranked
from tune_policies.core.rules.reasons import Reason, Why
from tune_policies.core.rules.scores import Objective, Result, as_number, find, merit
from tune_policies.core.rules.script import Script

_NO_RANK: tuple[float, float] = (-math.inf, -math.inf)


class Needs:
    """Says which checkpoints are needed.

    The core keeps the fields up to date, and marks the folders that a change concerns. `prune`
    passes no script, since it is asked to delete what the script kept.
    """

    def __init__(self, script: Script | None, objectives: Sequence[Objective]) -> None:
        self.shared: set[str] = set()  # The paths that the scheduler or another trial needs.
        self.restoring: dict[str, str] = {}  # The path that each folder's trial is loading.
        self.winners: dict[str, str] = {}  # The path of each stopper's winner, by its name.
        self.leader: str | None = None  # The ended trial that Tune's results would call best.
        # For each folder, further paths that must stay, with their reasons.
        self.spared: dict[str, list[tuple[str, Reason]]] = {}
        self.judge = ((script and script.tunes_by) or objectives[0].bare) if objectives else None
        self._script, self._objectives = script, objectives
        self._has_conditions = any(goal.where or goal.others for goal in objectives)
        self._leaders_rank = self._ending_rank = _NO_RANK

    def last_score(self, result: Result) -> float | None:
        return as_number(find(result, self.judge.metric)) if self.judge else None

    def _rank(self, last_score: float | None, place: int) -> tuple[float, float]:
        """How Tune's `get_best_result` ranks a trial. Like Tune, this passes over an infinity."""
        if self.judge and last_score is not None and math.isfinite(last_score):
            return merit(last_score, self.judge.mode), -place
        return _NO_RANK

    def takes_lead(self, last_score: float | None, place: int) -> bool:
        """Whether a trial that is about to end beats all that have ended, or are about to."""
        rank, before = self._rank(last_score, place), max(self._ending_rank, self._leaders_rank)
        self._ending_rank = max(rank, before)
        return rank > before

    def trial_ended(self, folder: str, last_score: float | None, place: int) -> set[str]:
        """Note whether this trial now leads. Returns the folders whose reasons may have changed."""
        rank = self._rank(last_score, place)
        if (before := self.leader) is not None and (folder == before or rank <= self._leaders_rank):
            return set()
        self.leader, self._leaders_rank = folder, rank
        return {folder, before or folder}

    def of(
        self, manifest: Manifest, *, is_placed: bool, has_scores: bool
    ) -> Iterator[tuple[str, Reason]]:
        """The trial's paths that must stay, each with a reason.

        `is_placed` means that the trial is in a top k, and `has_scores` that some checkpoint of the
        run has a score.
        """
        entries = manifest.entries
        if not entries:
            return
        yield from self.spared.get(manifest.folder, ())
        yield from self._for_the_script(manifest, has_scores)
        if not manifest.ended:
            yield entries[-1].path, Why.RESUME_POINT()
            if restoring := self.restoring.get(manifest.folder):
                yield restoring, Why.RESUME_POINT()
        elif is_placed and self._script is not None:
            saved = [entry for entry in entries if not entry.requested]
            if saved and self.is_unscored(saved[-1]) and not saved[-1].at_end:
                yield saved[-1].path, Why.EXPORT()
        for entry in entries:
            if entry.path in self.shared:
                yield entry.path, Why.BORROWED()
            if layout.name_of(entry.path) in manifest.foreign:
                yield entry.path, Why.FOREIGN()
            yield from ((entry.path, why) for why in entry.reasons if why.is_lasting)
        yield from ((path, Why.WINNER(name)) for name, path in self.winners.items())

    def is_unscored(self, entry: Entry) -> bool:
        """Whether the entry has no ranked metric at all. One from the warm-up does have a score."""
        return all(goal.bare.score(entry.metrics, 0) is None for goal in self._objectives)

    def _for_the_script(self, manifest: Manifest, has_scores: bool) -> Iterator[tuple[str, Reason]]:
        saved = [entry for entry in manifest.entries if not entry.requested]
        if self._script is None:
            return
        if self.judge is None and self._script.num_to_keep is None:  # There is no policy.
            yield from ((entry.path, Why.SCRIPTS()) for entry in saved)
        elif self._script.num_to_keep is not None or self._script.frequency:
            # The script's `CheckpointConfig` does its own ranking.
            goal = self.judge or Objective("", "max")
            yield from self._script.keep([entry.candidate(goal) for entry in saved]).items()
        if self.judge is None:
            return
        if self._script.num_to_keep is None and not has_scores:
            # A misspelt metric must not cost the script the checkpoints that it saved itself.
            yield from ((entry.path, Why.NO_SCORES()) for entry in saved)
        if saved and (manifest.folder == self.leader or not manifest.ended):
            yield from self._for_tunes_results(manifest, saved, self.judge)

    def _for_tunes_results(
        self, manifest: Manifest, saved: Sequence[Entry], judge: Objective
    ) -> Iterator[tuple[str, Reason]]:
        """The best and the newest of the script's own saves, in a trial that leads or yet may."""
        leads = manifest.ended
        # Tune's results know nothing of a policy's conditions.
        as_tunes = [replace(e, scores={}) for e in saved] if self._has_conditions else saved
        for best in ranked(as_tunes, judge)[:1]:
            yield best.path, Why.LEADERS_BEST() if leads else Why.UNFINISHED_BEST()
        if leads or saved[-1] is not manifest.entries[-1]:
            yield saved[-1].path, Why.LEADERS_LAST() if leads else Why.UNFINISHED_LAST()
