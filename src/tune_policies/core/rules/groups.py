"""Ranking groups of trials, such as the folds of one config, by the mean of their bests."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tune_policies.core.rules.identity import Fold
from tune_policies.core.rules.keep import Candidate, best_first, rank
from tune_policies.core.rules.reasons import Reason, Why
from tune_policies.core.rules.scores import Objective, mean, merit

# An abandoned trial had failed or was killed, and Tune has forgotten it.
TrialState = Literal["unfinished", "ended", "cut short", "abandoned"]
_PREFERRED: tuple[TrialState, ...] = ("ended", "cut short")


class Member(NamedTuple):
    """One trial of a group, with its best checkpoint."""

    best: Candidate
    state: TrialState

    @property
    def fold(self) -> Fold:
        return self.best._fold or Fold("", None)

    @property
    def ended(self) -> bool:
        return self.state in _PREFERRED


@dataclass(frozen=True)
class Summary:
    """A group as it stands. It is full once `repeats` different folds have ended with a score."""

    key: str
    members: tuple[Candidate, ...]  # There is one member for each fold, best first.
    full: bool
    cut_short: int

    @property
    def scores(self) -> list[float]:
        return [member.score or 0.0 for member in reversed(self.members)]

    @property
    def mean(self) -> float:
        return mean(self.scores)

    @property
    def rank(self) -> tuple[bool, float, float, int, str]:
        """Sorts groups best first. A tie goes by `tie_break`, and then to the earlier group."""
        newest = max(member.sequence for member in self.members)
        tie = mean([member.tie for member in self.members])
        return not self.full, -merit(self.mean, self.members[0].mode), -tie, newest, self.key


def summarize(key: str, members: Iterable[Member], objective: Objective) -> Summary:
    """Sum up a group.

    If a fold has several trials, one that has ended is preferred to stand for it.
    """
    folds: dict[str | None, Member] = {}
    for member in sorted(members, key=lambda m: (m.state != "ended", not m.ended, rank(m.best))):
        folds.setdefault(member.fold.value, member)
    ended = [member for member in folds.values() if member.ended]
    full = len(ended) >= objective.repeats
    standing = ended if full else list(folds.values())
    cut_short = sum(member.state == "cut short" for member in standing)
    return Summary(key, tuple(best_first(member.best for member in standing)), full, cut_short)


def rank_groups(members: Iterable[Member], objective: Objective) -> list[Summary]:
    """Every group, best first."""
    groups = defaultdict(list)
    for member in members:
        groups[member.fold.group].append(member)
    return sorted((summarize(*group, objective) for group in groups.items()), key=lambda g: g.rank)


def deviation(scores: Sequence[float]) -> float:
    """The sample standard deviation, as pandas gives it. NaN for one score."""
    if len(scores) < 2:
        return math.nan
    centre, root = mean(scores), math.sqrt(len(scores) - 1)
    # The values are halved and summed by `hypot`, so that large scores do not overflow.
    return 2 * math.hypot(*((score / 2 - centre / 2) / root for score in scores))


class GroupRanking:
    """Keeps the `k` best full groups and every unfinished group.

    The cost of an update does not grow with the number of trials.
    """

    def __init__(self, objective: Objective, k: int, shown: int) -> None:
        self._objective, self._k, self._shown = objective, k, shown
        self._keys: dict[str, str] = {}  # The key of each trial's group, by the trial's folder.
        self._members: dict[str, dict[str, Member]] = defaultdict(dict)
        self._full: dict[str, Summary] = {}
        self._unfinished: dict[str, Summary] = {}
        # A heap of the unfinished groups' ranks. `head` skips those that are outdated.
        self._heap: list[tuple[bool, float, float, int, str]] = []
        # The trial folders of groups that can no longer be among the best.
        self._beaten: set[str] = set()

    def group(self, folder: str) -> Summary | None:
        key = self._keys.get(folder, "")
        return self._full.get(key) or self._unfinished.get(key)

    def head(self, count: int | None = None) -> list[Summary]:
        """The best groups in order: the full ones first, and then the unfinished."""
        count = count or self._shown
        found = sorted(self._full.values(), key=lambda group: group.rank)[:count]
        taken: dict[str, Summary] = {}
        while self._heap and len(found) + len(taken) < count:
            rank = heapq.heappop(self._heap)
            if (group := self._unfinished.get(rank[-1])) and group.rank == rank:
                taken[group.key] = group
        for group in taken.values():
            heapq.heappush(self._heap, group.rank)
        return [*found, *taken.values()]

    def reason(self, folder: str, id: str) -> Reason | None:
        group = self.group(folder)
        if group is None or (member := self._members[group.key][folder]).best.id != id:
            return None
        stands = member.best in group.members
        if not stands and member.state != "unfinished" and member.fold.value is not None:
            return None  # Another trial already represents this fold in the group.
        kind = "the best group" if self._k == 1 else f"a top {self._k} group"
        mark = ", cut short" * (member.state == "cut short")
        return Why.GROUP_MEMBER(f"{kind if group.full and stands else 'an unfinished group'}{mark}")

    def update(self, folder: str, checkpoints: Sequence[Candidate], state: TrialState) -> set[str]:
        """Take in one trial's checkpoints. Returns the folders whose reasons may have changed."""
        if folder in self._beaten:
            return set()
        keys = {self._keys.pop(folder)} if folder in self._keys else set()
        for key in keys:
            del self._members[key][folder]
        for best in best_first(checkpoints)[:1]:
            member = Member(best, state)
            key = self._keys[folder] = member.fold.group
            self._members[key][folder] = member
            keys.add(key)
        changed = {other for key in keys for other in self._members[key]}
        for key in keys:
            self._summarize(key)
        while len(self._full) > self._k:
            changed |= self._remove(max(self._full.values(), key=lambda group: group.rank).key)
        return changed

    def close(self) -> set[str]:
        """Drop the unfinished groups outside the top k, since no group can fill any more.

        If no group is full, all stay. Returns the folders that were dropped.
        """
        if not self._full:
            return set()
        staying = {group.key for group in self.head(self._k)}
        going = [
            key
            for key in self._unfinished
            if key not in staying and any(m.fold.value for m in self._members[key].values())
        ]
        return {folder for key in going for folder in self._remove(key)}

    def _summarize(self, key: str) -> None:
        self._full.pop(key, None)
        self._unfinished.pop(key, None)
        if not self._members[key]:
            del self._members[key]
            return
        group = summarize(key, self._members[key].values(), self._objective)
        (self._full if group.full else self._unfinished)[key] = group
        if not group.full:
            heapq.heappush(self._heap, group.rank)
        if len(self._heap) > 2 * len(self._unfinished) + 16:
            self._heap = sorted(group.rank for group in self._unfinished.values())

    def _remove(self, key: str) -> set[str]:
        """Drop a group's ended trials.

        A trial that repeats one of its folds and is still running stays.
        """
        members = self._members[key]
        folders = set(members)
        for folder in [folder for folder in folders if members[folder].state != "unfinished"]:
            del self._keys[folder], members[folder]
            self._beaten.add(folder)
        self._summarize(key)
        return folders
