"""24 trials of 30 steps, 30 ms a step and 100 MB a checkpoint."""

import shutil
import statistics
import time

from measure import in_turn, measured, table, written_bytes
from ray import tune
from replay import CURVES, Replay, fit, replay

from tune_policies import KeepBest
from tune_policies.stores.locations import open_store


class Floor(tune.Callback):
    """Asks for the needed writes, drops the previous best, and does nothing else."""

    def __init__(self):
        self.bar, self.kept = float("-inf"), (float("-inf"), None)

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if result["accuracy"] > self.bar:
            self.bar, result["should_checkpoint"] = result["accuracy"], True

    def on_checkpoint(self, iteration, trials, trial, checkpoint, **info):
        new = (trial.last_result["accuracy"], checkpoint.path)
        (_, worse), self.kept = sorted([self.kept, new])
        if worse:
            shutil.rmtree(worse)


def contenders(s3):
    stock = {"num_to_keep": 1, "checkpoint_score_attribute": "accuracy"}

    def keep_best(scope, **options):
        return {"callbacks": [KeepBest("accuracy", "max", scope=scope, **options)]}

    found = {
        "no checkpoints": dict,
        "the floor": lambda: {"callbacks": [Floor()]},
        "stock, every step": lambda: {"checkpoint_frequency": 1, **stock},
        "stock, every fifth": lambda: {"checkpoint_frequency": 5, **stock},
        "experiment, class": lambda: keep_best("experiment"),
        "experiment, function": lambda: {"trainable": replay, **keep_best("experiment")},
        "trial, class": lambda: keep_best("trial"),
        "trial, function": lambda: {"trainable": replay, **keep_best("trial")},
    }
    if s3:
        found["experiment, class, S3 mirror"] = lambda: keep_best(
            "experiment", mirror=f"{s3}/sweep"
        )
    return found


def run(scratch, settings):
    # These 24 curves set about 32 records. The first 24 set only 10, a far easier task.
    curves, size = (CURVES[:2], 10**5) if settings.small else (CURVES[8:32], 10**8)

    def once(options):
        folder, before = scratch / "run", written_bytes()
        folder.mkdir()
        (folder / "tally").touch()
        with measured(lambda: shutil.disk_usage(scratch).used) as found:
            fit(folder, curves, step_s=0.03, size=size, **options())
        kept = {file.read_text() for file in folder.glob("sweep/*/checkpoint_*/score")}
        missed = [max(c) for n, c in enumerate(curves) if f"{n} {max(c)}" not in kept]
        writes = (folder / "tally").stat().st_size
        shutil.rmtree(folder)
        if settings.s3:
            open_store(settings.s3).remove_folder("sweep")
        top = max(map(max, curves))
        return {
            **found,
            "writes": writes,
            "bytes": writes * size + written_bytes() - before,
            "trials": len(missed),
            "best": not any(text.endswith(f" {top}") for text in kept),
        }

    chosen = {
        name: options
        for name, options in contenders(settings.s3).items()
        if name == "the floor" or any(text in name for text in settings.only or [""])
    }
    fit(scratch, CURVES[:2])  # The first run of a process pays for imports.
    medians = in_turn(chosen, settings.repeats, once)
    floor, stock = medians["the floor"], medians.get("stock, every step")
    heading = ["contender", "seconds", "time / floor", "speed / every step", "saves"]
    heading += ["GB written", "peak disk, GB", "best missed", "trials without their best"]
    rows = [
        [
            name,
            figures["time"],
            f"{figures['seconds'] / floor['seconds']:.2f}",
            f"{stock['seconds'] / figures['seconds']:.1f}" if stock else "",
            f"{figures['writes']:.0f}",
            f"{figures['bytes'] / 1e9:.1f}",
            f"{figures['peak'] / 1e9:.1f}",
            "yes" if figures["best"] else "no",
            f"{figures['trials']:.0f}",
        ]
        for name, figures in medians.items()
    ]
    table(heading, rows)


class Timed(Replay):
    """Reports how long the parts of its last save took."""

    timings = None

    def save_checkpoint(self, folder):
        start = time.perf_counter()
        super().save_checkpoint(folder)
        self.writing = time.perf_counter() - start

    def save(self, checkpoint_dir=None):
        start = time.perf_counter()
        saved = super().save(checkpoint_dir)
        self.timings = {"writing": self.writing, "saving": time.perf_counter() - start}
        return saved

    def step(self):
        return {**super().step(), "last_save": self.timings}


class Waits(tune.Callback):
    def __init__(self):
        self.waits, self.saves = [], []

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.since = time.perf_counter()
        self.saves += filter(None, [result["last_save"]])

    def on_trial_save(self, iteration, trials, trial, **info):
        self.waits.append(time.perf_counter() - self.since)


def wait(scratch, settings):
    """Where the time goes while one trial, which improves at every step, waits for its save."""
    waits, size = Waits(), 10**5 if settings.small else 10**8
    callbacks = [KeepBest("accuracy", "max", scope="experiment"), waits]
    fit(scratch, [list(range(20))], step_s=0.03, size=size, trainable=Timed, callbacks=callbacks)
    writing, saving = (statistics.median(s[k] for s in waits.saves) for k in ("writing", "saving"))
    parts = {
        "`save_checkpoint` writes a temporary folder": writing,
        "Tune copies that to storage, and deletes it": saving - writing,
        "messages, and the driver": statistics.median(waits.waits) - saving,
    }
    table(["part of the wait", "ms"], [[name, f"{s * 1000:.0f}"] for name, s in parts.items()])
