"""A small actor that carries questions from Train's processes to the trial.

They cannot call the trial's own actor, which is busy in its step.
"""

import asyncio
import itertools
from typing import Any, NamedTuple, TypeAlias

import ray

from tune_policies.core.messages import NodeFolder, Order

# Where a rank's part of a hold lies. It is None for a snapshot in memory, and empty if the rank has
# no part, or has written it already.
Part: TypeAlias = list[NodeFolder] | None


class Question(NamedTuple):
    id: int
    kind: str
    rank: int
    content: Any


class Decision(NamedTuple):
    """The trial's one answer to every rank's report."""

    action: str  # "skip", "write" or "hold".
    slot: Any = None
    hold: Order | None = None
    is_resume_point: bool = False  # `ray.train.get_checkpoint()` is to give this hold.


class _Relay:
    def __init__(self) -> None:
        self._questions: asyncio.Queue[Question] = asyncio.Queue()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._ids = itertools.count()

    async def ask(self, kind: str, rank: int, content: Any) -> Any:
        answer = self._answers[id := next(self._ids)] = asyncio.get_running_loop().create_future()
        await self._questions.put(Question(id, kind, rank, content))
        return await answer

    async def receive(self) -> Question | None:
        try:
            return await asyncio.wait_for(self._questions.get(), 1)
        except asyncio.TimeoutError:
            return None

    async def answer(self, ids: list[int], value: Any) -> None:
        for id in ids:
            self._answers.pop(id).set_result(value)


def start() -> Any:
    return ray.remote(_Relay).options(num_cpus=0, max_concurrency=100_000).remote()


def ask(relay: Any, kind: str, content: Any = None, rank: int = 0) -> Any:
    if isinstance(answer := ray.get(relay.ask.remote(kind, rank, content)), Exception):
        raise answer
    return answer
