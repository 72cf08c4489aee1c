"""Keeping the checkpoints under a number of bytes."""

import bisect
from typing import Any, NamedTuple


class Charge(NamedTuple):
    """What one checkpoint takes from the budget."""

    # A lower rank is better. The members of a group have equal ranks, and are evicted together.
    rank: tuple[Any, ...]
    id: str
    size: int


class Budget:
    """Evicts the worst-ranked items first.

    A fixed item counts towards the total but always stays.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._ranked: list[Charge] = []
        self._items: dict[str, Charge] = {}
        self._total = 0

    def put(self, item: Charge, *, fixed: bool) -> None:
        self.remove(item.id)
        self._items[item.id] = item
        self._total += item.size
        if not fixed:
            bisect.insort(self._ranked, item)

    def remove(self, id: str) -> None:
        if (item := self._items.pop(id, None)) is not None:
            self._total -= item.size
            place = bisect.bisect_left(self._ranked, item)
            if self._ranked[place : place + 1] == [item]:
                del self._ranked[place]

    def evict(self) -> list[Charge]:
        """Take out what does not fit, worst first."""
        gone: list[Charge] = []
        while self._ranked and (
            self._total > self.max_bytes or (gone and gone[-1].rank == self._ranked[-1].rank)
        ):
            gone.append(self._ranked[-1])
            self.remove(gone[-1].id)
        return gone
