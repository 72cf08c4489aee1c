"""What stays under any keep rules: for the run itself, and for the script's own code."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry, Manifest, ranked
from tune_policies.core.rules import reasons
from tune_policies.core.rules.scores import Objective, Result, as_number, find, merit
from tune_policies.core.rules.script import Script


class Needs:
    """The core keeps the fields up to date, and marks the folders that they concern.

    Prune has no script, since it is asked to delete what the script kept.
    """

    def __init__(self, script: Script | None, objectives: Sequence[Objective]) -> None:
        self.lent: set[str] = set()  # The paths that the scheduler or another trial needs.
        self.restoring: dict[str, str] = {}  # The path that each folder's trial is loading.
        self.winners: dict[str, str] = {}  # The path that each stopper's reason holds.
        self.leader: str | None = None  # The ended trial that Tune's results would call best.
        self.spared: dict[str, list[tuple[str, str]]] = {}  # By folder: more paths, with reasons.
        self.judge = ((script and script.tunes_by) or objectives[0].bare) if objectives else None
        self._script, self._objectives = script, objectives
        self._has_conditions = any(goal.where or goal.others for goal in objectives)
        self._leaders_rank: tuple[float, float] = (-math.inf, -math.inf)

    def last_score(self, result: Result) -> float | None:
        return as_number(find(result, self.judge.metric)) if self.judge else None

    def trial_ended(self, folder: str, last_score: float | None, place: int) -> set[str]:
        """Returns the folders whose reasons may differ. Like Tune, it passes over an infinity."""
        rank = -math.inf, -math.inf
        if self.judge and last_score is not None and math.isfinite(last_score):
            rank = merit(last_score, self.judge.mode), -place
        if (before := self.leader) is not None and (folder == before or rank <= self._leaders_rank):
            return set()
        self.leader, self._leaders_rank = folder, rank
        return {folder, before or folder}

    def of(
        self, manifest: Manifest, *, is_placed: bool, has_scores: bool
    ) -> Iterator[tuple[str, str]]:
        """Paths that must stay, each with a reason. `is_placed`: the trial is in a top k."""
        entries = manifest.entries
        if not entries:
            return
        yield from self.spared.get(manifest.folder, ())
        yield from self._for_the_script(manifest, has_scores)
        if not manifest.ended:
            yield entries[-1].path, reasons.RESUME_POINT
            if restoring := self.restoring.get(manifest.folder):
                yield restoring, reasons.RESUME_POINT
        elif is_placed and self._script is not None:
            saved = [entry for entry in entries if not entry.requested]
            if saved and self.is_unscored(saved[-1]):
                yield saved[-1].path, reasons.EXPORT
        for entry in entries:
            if entry.path in self.lent:
                yield entry.path, reasons.BORROWED
            if layout.name_of(entry.path) in manifest.foreign:
                yield entry.path, reasons.FOREIGN
            yield from ((entry.path, why) for why in entry.reasons if reasons.is_lasting(why))
        yield from ((path, reason) for reason, path in self.winners.items())

    def is_unscored(self, entry: Entry) -> bool:
        """A checkpoint of the warm-up has a score, although it does not count."""
        return all(goal.bare.score(entry.metrics, 0) is None for goal in self._objectives)

    def _for_the_script(self, manifest: Manifest, has_scores: bool) -> Iterator[tuple[str, str]]:
        saved = [entry for entry in manifest.entries if not entry.requested]
        if self._script is None:
            return
        if self.judge is None and self._script.num_to_keep is None:  # There is no policy.
            yield from ((entry.path, reasons.SCRIPTS) for entry in saved)
        elif self._script.num_to_keep is not None or self._script.frequency:
            goal = self.judge or Objective("", "max")  # The script ranks by its own.
            yield from self._script.keep([entry.candidate(goal) for entry in saved]).items()
        if self.judge is None:
            return
        if self._script.num_to_keep is None and not has_scores:
            # A misspelt metric must not cost the script the checkpoints that it saved itself.
            yield from ((entry.path, reasons.NO_SCORES) for entry in saved)
        leads = manifest.ended and manifest.folder == self.leader
        if saved and (leads or not manifest.ended):
            # Tune's results know nothing of a policy's conditions.
            as_tunes = [replace(e, scores={}) for e in saved] if self._has_conditions else saved
            for best in ranked(as_tunes, self.judge)[:1]:
                yield best.path, reasons.LEADERS_BEST if leads else reasons.UNFINISHED_BEST
            if leads or saved[-1] is not manifest.entries[-1]:
                yield saved[-1].path, reasons.LEADERS_LAST if leads else reasons.UNFINISHED_LAST
