"""What the package costs when there is little to save."""

import shutil
import statistics
import subprocess
import sys
import time
import tracemalloc

from measure import in_turn, measured, table
from ray import tune
from replay import CURVES, fit, replay
from tune_policies.ray_compat.ray_private import find_controller

from tune_policies import KeepBest
from tune_policies.driver.session import session_of


def many_trials(scratch, settings):
    """1,000 trials of three steps, and then `tune-policies best` on what they leave."""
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

    def command(*arguments):
        with measured() as found:
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return found["seconds"]

    answer = statistics.median(
        command("-m", "tune_policies", "best", scratch / "sweep") for _ in range(5)
    )
    python = statistics.median(command("-c", "") for _ in range(5))
    print(f"\n`tune-policies best`: {answer:.2f} s, of which Python's own start is {python:.2f} s.")


class Probe(tune.Callback):
    """In a real run, fills the index with other trials, and repeats a result that saves nothing."""

    def __init__(self, trials, calls):
        self.trials, self.calls = trials, calls

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if result["training_iteration"] != 2:
            return
        session = session_of(find_controller())
        index = session._keeper.index
        others = {f"other{n}": f"other{n}/checkpoint_000000" for n in range(self.trials - 1)}
        for folder, path in others.items():
            index.admit(path, folder, {"accuracy": 0.1, "training_iteration": 1})
        index.review(session._keeper._holds)

        def repeat():
            for _ in range(self.calls):
                session.on_step_begin(iteration, trials)
                session.on_trial_result(iteration, trials, trial, result)
                session.on_step_end(iteration, trials)

        start = time.perf_counter()
        repeat()
        self.microseconds = (time.perf_counter() - start) / self.calls * 1e6
        tracemalloc.start()
        repeat()
        self.growth = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        for folder, path in others.items():
            index.forget(folder, [path])
            index.amend(folder, ended=True)
        index.review(session._keeper._holds)


def driver_time(scratch, settings):
    calls, rows = 100 if settings.small else 20_000, []
    for name, options in (("class", {}), ("function", {"trainable": replay})):
        for trials in (100, 200 if settings.small else 10_000):
            probes = [Probe(trials, calls) for _ in range(settings.repeats)]
            for probe in probes:
                shutil.rmtree(scratch / "sweep", ignore_errors=True)
                policy = KeepBest("accuracy", "max")
                fit(scratch, [[0.9, 0.5, 0.5]], callbacks=[policy, probe], **options)
            microseconds = statistics.median(probe.microseconds for probe in probes)
            growth = statistics.median(probe.growth for probe in probes)
            rows.append([name, trials, f"{microseconds:.1f}", f"{growth / 1000:.0f}"])
    table(["trainable", "trials", "µs a result", f"memory after {calls} more results, kB"], rows)
