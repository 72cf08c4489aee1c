"""What the package costs when there is little to save."""

import os
import shutil
import statistics
import subprocess
import sys
import time

from measure import in_turn, measured, table
from ray import tune
from trainables import CURVES, fit, function

from tune_policies import KeepBest
from tune_policies.core.retention.index import CheckpointIndex
from tune_policies.core.rules.script import Script
from tune_policies.driver.session import session_of
from tune_policies.ray_compat.controller import find_controller, folder_of


def many_trials(scratch, settings):
    """1,000 trials of three steps, and then `best` and `status` on what they leave."""
    count = 10 if settings.small else 1000
    curves = [CURVES[n % 48][n % 27 :][:3] for n in range(count)]

    def once(callbacks):
        shutil.rmtree(scratch / "sweep", ignore_errors=True)
        with measured() as found:
            fit(scratch, curves, size=1000, callbacks=callbacks)
        records = [file.stat().st_size for file in scratch.glob("sweep/**/policies/**/*.json")]
        return {**found, "records": sum(records)}

    contenders = {"without": [], "KeepBest": [KeepBest("accuracy", "max", k=5, scope="experiment")]}
    fit(scratch, CURVES[:2])
    medians = in_turn(contenders, settings.repeats, once)
    base = medians["without"]["seconds"]
    table(
        [f"{count} trials", "seconds", "ratio", "records, kB"],
        [
            [name, figures["time"], f"{figures['seconds'] / base:.2f}", figures["records"] // 1000]
            for name, figures in medians.items()
        ],
    )

    time_commands(scratch / "sweep", "best", "status")


def many_experiments(scratch, settings):
    """A folder of 100 copies of a real experiment, in which each of 100 trials keeps its best."""
    count = 3 if settings.small else 100
    curves = [CURVES[n % 48][n % 27 :][:3] for n in range(count)]
    fit(scratch, curves, size=1000, callbacks=[KeepBest("accuracy", "max")])
    for number in range(count):
        shutil.copytree(scratch / "sweep", scratch / f"results/{number}", copy_function=os.link)
    time_commands(scratch / "results", "best", "ls", "status")


def time_commands(source, *names):
    def seconds(*arguments):
        with measured() as found:
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return found["seconds"]

    commands = {"Python's own start": ("-c", "")}
    commands |= {f"`tune-policies {name}`": ("-m", "tune_policies", name, source) for name in names}
    rows = [
        [name, f"{statistics.median(seconds(*one) for _ in range(5)):.2f}"]
        for name, one in commands.items()
    ]
    print()
    table(["command", "seconds"], rows)


class Probe(tune.Callback):
    """In a real run, fills the index with other trials, and then times two kinds of result."""

    def __init__(self, trials, calls):
        self.trials, self.calls = trials, calls

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if result["training_iteration"] != 2:
            return
        session = session_of(find_controller())
        live = session.core.index
        # The other trials have no files, so the saves go to a copy that no writer follows.
        index = CheckpointIndex(live.run, live.plans, Script())

        def save(n):
            folder, config = f"other{n}", {"group": n // 5, "number": n % 5}
            score = {"accuracy": n * 7919 % 1009 / 1e4, "training_iteration": 1, "config": config}
            entry = index.label(f"{folder}/checkpoint_000000", folder, score, requested=True)
            index.admit(entry)
            index.sized({entry.path: 1000})
            index.amend(folder, ended=True)
            index.review()

        for n in range(self.trials):
            save(n)
        saves = range(self.trials, self.trials + 100)
        self.save_us = _microseconds(save, saves)
        session.core.index = index
        losing = {**result, "accuracy": -1}
        index.admit(
            index.label(f"{folder_of(trial)}/checkpoint_000000", "own", result, requested=True)
        )

        def step(_):
            session.on_step_begin(iteration, trials)
            session.on_trial_result(iteration, trials, trial, losing)
            session.on_step_end(iteration, trials)

        self.skip_us = _microseconds(step, range(self.calls))
        session.core.index = live


def _microseconds(action, items):
    start = time.perf_counter()
    for item in items:
        action(item)
    return (time.perf_counter() - start) / len(items) * 1e6


def driver_time(scratch, settings):
    calls, rows = 100 if settings.small else 20_000, []
    cases = {
        "class": ({}, {}),
        "function": ({}, {"trainable": function}),
        "class, groups": ({"over": "number", "repeats": 5}, {}),
        "class, budget": ({"max_bytes": "5MB"}, {}),
        "class, smooth": ({"smooth": 5}, {}),
        "class, where": ({"where": "training_iteration < 99"}, {}),
        "class, front": (
            {"metric": ["accuracy", "training_iteration"], "mode": ["max", "min"], "k": None},
            {},
        ),
    }
    for name, (policy, options) in cases.items():
        for trials in (100,) if settings.small else (100, 10_000):
            probes = [Probe(trials, calls) for _ in range(settings.repeats)]
            for probe in probes:
                shutil.rmtree(scratch / "sweep", ignore_errors=True)
                callbacks = [KeepBest(**{"metric": "accuracy", "mode": "max", **policy}), probe]
                fit(scratch, [[0.9, 0.5, 0.5]], callbacks=callbacks, **options)
            figures = zip(*((probe.skip_us, probe.save_us) for probe in probes), strict=True)
            rows.append([name, trials, *(f"{statistics.median(one):.0f}" for one in figures)])
    table(["case", "trials", "µs for a result that saves nothing", "µs to rank a saved one"], rows)
