"""Ranking groups of trials, such as the folds of one config, by the mean of their bests."""

import heapq
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tune_policies.rules.keep import Candidate, best_first
from tune_policies.rules.scores import MISSING, Objective, Result, find, merit

MEMBER = "member of "  # How the reason for keeping a group's member begins.

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Member(NamedTuple):
    best: Candidate
    ended: bool


@dataclass(frozen=True)
class Summary:
    """A group as it stands. It is full once `repeats` different folds have ended with a score."""

    key: str
    members: tuple[Candidate, ...]  # Best first.
    scores: tuple[float, ...]  # One for each fold.
    full: bool

    @property
    def mean(self) -> float:
        return sum(self.scores) / len(self.scores)

    @property
    def rank(self) -> tuple[bool, float, int, str]:
        """Sorts groups best first. On a tie, the group that had its scores first wins."""
        newest = max(member.sequence for member in self.members)
        return not self.full, -merit(self.mean, self.members[0].mode), newest, self.key


def without(config: Result, key: str) -> dict[str, Any]:
    """The config less one key, which may be nested with `/`."""
    return {
        name: without(value, key[len(name) + 1 :])
        if isinstance(value, Mapping) and key.startswith(f"{name}/")
        else value
        for name, value in config.items()
        if name != key
    }


def comparable(value: object) -> str:
    """Plain data as text. An object's description differs by its address in each process."""
    return _ADDRESS.sub("", json.dumps(value, sort_keys=True, default=str))


def group_key(checkpoint: Candidate, over: str) -> str:
    return comparable(without(checkpoint.config, over))


def summarize(key: str, members: Iterable[Member], objective: Objective) -> Summary:
    members = list(members)

    def by_fold(some: Iterable[Member]) -> tuple[float, ...]:
        worst_first = reversed(best_first(member.best for member in some))
        folds = {comparable(find(c.config, objective.over or "")): c.score for c in worst_first}
        return tuple(score or 0.0 for score in folds.values())

    ended = by_fold(member for member in members if member.ended)
    full = len(ended) >= objective.repeats
    ordered = tuple(best_first(member.best for member in members))
    return Summary(key, ordered, ended if full else by_fold(members), full)


def rank_groups(members: Iterable[Member], objective: Objective) -> list[Summary]:
    """Every group, best first."""
    groups = defaultdict(list)
    for member in members:
        groups[group_key(member.best, objective.over or "")].append(member)
    return sorted((summarize(*group, objective) for group in groups.items()), key=lambda g: g.rank)


def deviation(scores: Sequence[float]) -> float:
    """The sample standard deviation, as pandas gives it. NaN for one score."""
    mean = sum(scores) / len(scores)
    squares = sum((score - mean) ** 2 for score in scores)
    return math.sqrt(squares / (len(scores) - 1)) if len(scores) > 1 else math.nan


class GroupRanking:
    """Keeps the `k` best full groups and every unfinished one, at a cost that does not grow."""

    def __init__(self, objective: Objective, k: int, shown: int) -> None:
        self._objective, self._over, self._k, self._shown = (
            objective,
            objective.over or "",
            k,
            shown,
        )
        self._keys: dict[str, str] = {}  # By folder.
        self._members: dict[str, dict[str, Member]] = defaultdict(dict)
        self._full: dict[str, Summary] = {}
        self._unfinished: dict[str, Summary] = {}
        self._heap: list[tuple[bool, float, int, str]] = []  # Unfinished ranks, some outdated.
        self._beaten: set[str] = set()  # The folders of groups that are out.

    @property
    def has_full(self) -> bool:
        return bool(self._full)

    def group(self, folder: str) -> Summary | None:
        key = self._keys.get(folder, "")
        return self._full.get(key) or self._unfinished.get(key)

    def head(self, count: int | None = None) -> list[Summary]:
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

    def reason(self, folder: str, id: str) -> str | None:
        group = self.group(folder)
        if group is None or self._members[group.key][folder].best.id != id:
            return None
        if not group.full:
            return f"{MEMBER}an unfinished group"
        return f"{MEMBER}the best group" if self._k == 1 else f"{MEMBER}a top {self._k} group"

    def update(self, folder: str, checkpoints: Sequence[Candidate], ended: bool) -> set[str]:
        """Returns the folders whose reasons may differ."""
        if folder in self._beaten:
            return set()
        keys = {self._keys.pop(folder)} if folder in self._keys else set()
        for key in keys:
            del self._members[key][folder]
        for best in best_first(checkpoints)[:1]:
            key = self._keys[folder] = group_key(best, self._over)
            self._members[key][folder] = Member(best, ended)
            keys.add(key)
        changed = {other for key in keys for other in self._members[key]}
        for key in keys:
            self._summarize(key)
        while len(self._full) > self._k:
            changed |= self._remove(max(self._full.values(), key=lambda group: group.rank).key)
        return changed

    def close(self) -> set[str]:
        """No group can fill any more. Unless none has, the unfinished outside the top k go."""
        if not self._full:
            return set()
        staying = {group.key for group in self.head(self._k)}
        going = [
            key
            for key, group in self._unfinished.items()
            if key not in staying and find(group.members[0].config, self._over) is not MISSING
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
        """A trial that repeats a fold of the group and is still running goes on by itself."""
        members = self._members[key]
        folders = set(members)
        for folder in [folder for folder in folders if members[folder].ended]:
            del self._keys[folder], members[folder]
            self._beaten.add(folder)
        self._summarize(key)
        return folders
