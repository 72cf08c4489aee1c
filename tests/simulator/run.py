"""One seed: a run, each of its crashes and restores, and a rival sweep on its mirror."""

import logging
import math
import random
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

from greenlet import getcurrent

from tune_policies import runtime
from tune_policies.core.records.types import Entry, Run, Top
from tune_policies.errors import NoCheckpointError
from tune_policies.experiment.reader.history import read_history
from tune_policies.experiment.reader.lookup import Reader
from tune_policies.experiment.reader.origin import Origin
from tune_policies.experiment.writer.by_hand import promote_checkpoint
from tune_policies.experiment.writer.destination import Destination
from tune_policies.experiment.writer.file_cache import FileCache
from tune_policies.experiment.writer.mirror import MirrorWriter
from tune_policies.experiment.writer.promotion import Hand
from tune_policies.storage.store import no_progress
from tune_policies.text import Once, log

from simulator import scenario as scenarios
from simulator.actor import files_of
from simulator.oracle import Oracle
from simulator.store import Disk, File, SimulatedStore
from simulator.system import System, World
from simulator.tune import Tune


class Figures(NamedTuple):
    trace: list
    crashes: int


class Failure(AssertionError):
    def __init__(self, seed, cause, trace):
        super().__init__(f"seed {seed}: {cause!r}. To see its trace: python -m simulator {seed}")
        self.trace = trace


class _Bugs(logging.Handler):
    """The package logs an error of its own, and retries it, like one of the store's."""

    def __init__(self, world):
        super().__init__()
        self.world, self.found = world, []

    def emit(self, record):
        if getattr(getcurrent(), "is_dead", False):
            return
        self.world.trace.append(f"log: {(message := record.getMessage())}")
        is_own = message.startswith("Could not") and "Error: " in message
        if record.exc_info or is_own or "no longer counts" in message:
            self.found.append(record.exc_info[1] if record.exc_info else message)


@contextmanager
def _small(bugs):
    with (
        mock.patch("tune_policies.core.records.types.PAGE_SIZE", 2),
        mock.patch("tune_policies.experiment.envelope._MOST_INDENTED", 0),
        mock.patch("tune_policies.experiment.writer.leftovers._once", Once()),
        mock.patch.multiple(log, handlers=[bugs], propagate=False),
    ):
        yield


def simulate(seed, scenario=None):
    """The seed picks the scores, the faults and the order of threads, and any scenario left out."""
    world, scenario = World(random.Random(seed)), scenario or scenarios.of_seed(seed)
    try:
        with _small(bugs := _Bugs(world)):
            crashes = _lives(world, scenario, bugs)
    except Exception as error:
        raise Failure(seed, error, world.trace) from error
    return Figures(world.trace, crashes)


def _lives(world, scenario, bugs):
    chance, snapshots, crashes = world.chance, [], 0
    world.trace.append(repr(scenario))
    store = SimulatedStore(Disk(world, "sweep", scenario.on_bucket))
    mirror = SimulatedStore(Disk(world, "mirror", scenario.mirror_on_bucket))
    oracle = Oracle(world, scenario, store, mirror)

    def check():
        try:
            oracle.check()
        except AssertionError as error:  # The package would catch it, and try again.
            bugs.found.append(error)
            world.system.has_crashed = True

    world.on_change = check
    endings, extension = [*scenario.endings, None, None], 0
    life = -1
    while endings:
        life, ending = life + 1, endings.pop(0)
        is_crash = ending in ("kill", "power cut")
        after = int(chance.expovariate(1 / chance.choice([8, 25, 70]))) if is_crash else math.inf
        system = System(world, after, scenario.fault_rate * (ending is not None or not life))
        results = chance.randrange(1, 5) if ending == "ctrl-c" else math.inf
        tune = Tune(world, scenario, store, mirror, oracle, snapshots, results)
        if scenario.mirror and scenario.mirror["promote"] == "better" and chance.random() < 0.5:
            system.spawn("rival", lambda: _rival(world, scenario, mirror, oracle))
        for _ in range(scenario.people):
            system.spawn("person", lambda: _person(world, scenario, store, mirror, oracle))
        try:
            system.run(partial(tune.fit, life > 0, extension))
        except OSError as error:  # At the start, an error of the store's ends the script.
            assert "a simulated error" in str(error), error
            system.has_crashed = True
        assert not bugs.found, bugs.found[0]
        if not system.has_crashed and tune.is_finished():
            with runtime.replaced(System(world)):
                oracle.check_end(tune)
            if extension or scenario.extension is None:
                return crashes
            endings, extension, ending = [*scenario.extension, None, None], 1, "extend"
        crashes += system.has_crashed
        world.trace.append(f"== {ending}")
        if ending == "power cut":  # The system writes data back in the order of its age.
            since = world.now - chance.choice([0.1, 1, 30])
            snapshots[:] = [one for one in snapshots if one[0] <= since or store.disk.is_bucket]
            store.disk.lose_power(since)
            mirror.disk.lose_power(since)
        with runtime.replaced(System(world)):
            oracle.died()
    raise AssertionError("the run never ends")


def _rival(world, scenario, mirror, oracle):
    """Another sweep, which promotes its own bests to the same mirror."""
    system, source = world.system, SimulatedStore(Disk(world, "rival"))
    run, goal = Run(id=f"rival-{system.token(2)}"), scenarios.resolve(scenario)[0].plan.objective
    writer = MirrorWriter(Destination(mirror.url(), lambda: mirror, "better"), run.id, goal)
    for score in sorted(world.chance.sample(range(10), 3)):
        system.sleep(world.chance.random() * scenario.step_s)
        result = {"id": system.token(4), "score": score, "loss": 0, "training_iteration": score + 2}
        oracle.results[result["id"]] = result
        for name, data in files_of(result).items():
            source.disk.put(f"{score}/{name}", File(data))
        entry = Entry.label(str(score), "rival", result, [goal], score)
        if goal.smooth > 1:
            entry = replace(entry, windows={"score": (score,) * goal.smooth})
        top = Top(goal, [[entry]], goal.over and score)
        with suppress(OSError):
            writer.publish(FileCache(source), top, run, no_progress)


def _person(world, scenario, store, mirror, oracle):
    """Promotes by hand, from the experiment or from the mirror, while the sweep goes on."""
    chance = world.chance
    world.system.sleep(chance.random() * scenario.step_s * scenario.steps * 2 + 1)
    with suppress(OSError, NoCheckpointError):
        record = Reader(mirror).record()
        current = record and Origin.of(mirror, record, promoted=True)
        there = [Origin.of(mirror, best, promoted=False) for best in read_history(mirror)]
        chosen = chance.choice([Reader(store).best(), *there])
        hand = Hand(f"replacing {current and current.provenance.promotion}", chance.random() < 0.4)
        try:
            promote_checkpoint(mirror, chosen, hand, {}, current, no_progress)
        except ValueError as error:
            assert "not in a full group" in str(error), error
