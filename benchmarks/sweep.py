"""A sweep of real curves, two trials at a time, under each way of saving."""

import io
import os
import shutil
import time
from functools import partial
from unittest import mock

import link
import torch
from measure import in_turn, measured, table
from ray import tune
from trainables import (
    CURVES,
    ByHand,
    Snapshotting,
    fit,
    floor,
    function,
    function_with_save,
    unedited,
    with_rays_lightning_callback,
    with_rays_xgboost_callback,
)

from tune_policies import KeepBest
from tune_policies.cli import flags
from tune_policies.core.records import layout
from tune_policies.storage.locations import open_store

NO_SAVING, NEEDED, STOCK = "no saving", "the needed writes alone", "stock Tune"


class NeededWrites(tune.Callback):
    """Asks for a save at each new overall best, drops the previous one, and does nothing else."""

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


class Start(tune.Callback):
    """Notes when the first trial starts. Until then the workers are importing PyTorch."""

    at = None

    def on_trial_start(self, iteration, trials, trial, **info):
        self.at = self.at or time.perf_counter()


def contenders(s3):
    def keep_best(scope, hold=0, mirror=None, best_dir=True, **rest):
        policy = KeepBest(
            "accuracy", "max", scope=scope, hold_seconds=hold, mirror=mirror, best_dir=best_dir
        )
        return lambda: {"callbacks": [policy], **rest}

    stock = {"checkpoint_frequency": 1, "num_to_keep": 1, "checkpoint_score_attribute": "accuracy"}
    found = {
        NO_SAVING: dict,
        "stock Tune, every step": lambda: stock,
        "by hand": lambda: {"trainable": ByHand},
        "trial, floor": lambda: {"trainable": partial(floor, scope="trial")},
        "trial": keep_best("trial"),
        "trial, no best/": keep_best("trial", best_dir=False),
        "trial, held": keep_best("trial", 60),
        "trial, snapshot, no best/": keep_best("trial", 60, best_dir=False, trainable=Snapshotting),
        "trial, snapshot": keep_best("trial", 60, trainable=Snapshotting),
        "trial, snapshot, function": keep_best("trial", 60, trainable=function),
        NEEDED: lambda: {"callbacks": [NeededWrites()]},
        "experiment, floor": lambda: {"trainable": partial(floor, scope="experiment")},
        "experiment": keep_best("experiment"),
        "experiment, function": keep_best("experiment", trainable=function_with_save),
        "experiment, snapshot": keep_best("experiment", 60, trainable=Snapshotting),
        "experiment, snapshot, function": keep_best("experiment", 60, trainable=function),
    }
    if s3:
        storage = storage_path(s3)
        found["experiment, S3 mirror"] = keep_best("experiment", mirror=f"{s3}/sweep")
        found["trial, on S3"] = keep_best("trial", storage=storage)
        found["trial, on S3, hold_seconds=None"] = keep_best("trial", None, storage=storage)
        found["trial, on S3, held"] = keep_best("trial", 60, storage=storage)
    return found


def storage_path(s3, endpoint=None):
    server = (endpoint or os.environ.get("AWS_ENDPOINT_URL", "")).split("://")
    return s3 + (f"?endpoint_override={server[1]}&scheme={server[0]}" if server[0] else "")


def unedited_contenders(trainable, storage):
    stock = {"num_to_keep": 1, "checkpoint_score_attribute": "accuracy"}
    common = {"trainable": trainable, **stock, **({"storage": storage} if storage else {})}
    by_run = {
        "RAY_TUNE_CALLBACKS": flags.CALLBACK,
        flags.FLAGS_VARIABLE: "--metric accuracy --mode max --hold-seconds 60",
    }
    return {
        STOCK: lambda: common,
        "KeepBest": lambda: {**common, "callbacks": [KeepBest()]},
        "held": lambda: {**common, "callbacks": [KeepBest(hold_seconds=60)]},
        "held, through run": lambda: {**common, "environment": by_run},
    }


def earned_on(store):
    """The trial and the score inside each stored checkpoint."""
    for folder in layout.trial_folders(store):
        for name in layout.checkpoints_in(store, folder):
            is_lightning = "checkpoint" in store.walk(f"{folder}/{name}")
            path = f"{folder}/{name}/{'checkpoint' if is_lightning else 'model.pt'}"
            file = store.url(path) if store.local else io.BytesIO(store.read(path))
            state = torch.load(file, mmap=bool(store.local))
            yield tuple(
                (state["state_dict"]["model.earned"] if is_lightning else state["earned"]).tolist()
            )


def compare(
    scratch, settings, curves, names, *, step_s=0.03, size=10**8, base=NO_SAVING, among=None
):
    if settings.small:
        curves, size, step_s = [curve[:4] for curve in curves[:2]], 10**5, 0

    def once(make_options):
        folder, options, start = scratch / "run", make_options(), Start()
        folder.mkdir()
        (folder / "tally").touch()
        options = dict(options)
        environment = mock.patch.dict(os.environ, options.pop("environment", {}))
        with environment, measured(lambda: shutil.disk_usage(scratch).used) as found:
            callbacks = [*options.get("callbacks", ()), start]
            fit(folder, curves, step_s=step_s, size=size, **{**options, "callbacks": callbacks})
            training_s = time.perf_counter() - start.at
        kept = set(earned_on(open_store(options.get("storage", folder)).at("sweep")))
        writes = (folder / "tally").stat().st_size
        left = sum(open_store(folder).walk("sweep").values()) if "storage" not in options else 0
        shutil.rmtree(folder)
        if settings.s3:
            open_store(settings.s3).remove_folder("sweep")
        bests = {(number, max(curve)) for number, curve in enumerate(curves)}
        has_best = max(map(max, curves)) in {score for _, score in kept}
        return {
            **found,
            "seconds": training_s,
            "writes": writes,
            "left": left,
            "trials": len(bests & kept),
            "best": has_best,
        }

    chosen = {
        name: options
        for name, options in (among or contenders(settings.s3)).items()
        if name == base or name in (settings.only or names or [name])
    }
    fit(scratch, CURVES[:2])  # The first run of a process pays for imports.
    medians = in_turn(chosen, settings.repeats, once)
    rows = [
        [
            name,
            figures["time"],
            f"{figures['seconds'] / medians[base]['seconds']:.2f}",
            f"{figures['writes']:.0f}",
            f"{figures['peak'] / 1e9:.1f}",
            f"{figures['left'] / 1e9:.1f}",
            "yes" if figures["best"] == 1 else "no",
            f"{figures['trials']:.0f}",
        ]
        for name, figures in medians.items()
    ]
    table(
        [
            "contender",
            "seconds",
            f"time / {base}",
            "saves",
            "peak disk, GB",
            "disk at the end, GB",
            "best stored",
            "trials' bests stored",
        ],
        rows,
    )


def run(scratch, settings):
    # These 24 curves set about 32 records. The first 24 set only 10, a far easier task.
    compare(scratch, settings, CURVES[8:32], None)


def large(scratch, settings):
    names = [
        "stock Tune, every step",
        "by hand",
        "trial",
        "trial, floor",
        "trial, snapshot",
        "experiment",
        "experiment, floor",
        "experiment, snapshot",
    ]
    compare(scratch, settings, CURVES[8:12], names, step_s=0.3, size=10**9)


def other_curves(scratch, settings):
    for first in (0,) if settings.small else (0, 16, 24):
        print(f"\nCurves {first} to {first + 23}:\n")
        compare(scratch, settings, CURVES[first : first + 24], ["experiment"], base=NEEDED)


def own_checkpoints(scratch, settings):
    for place in (None, *([storage_path(settings.s3)] if settings.s3 else ())):
        print(f"\nOn {'S3' if place else 'a disk'}:\n")
        among = unedited_contenders(unedited, place)
        names = [STOCK, "KeepBest", "held", *(["held, through run"] if place else [])]
        compare(
            scratch,
            settings,
            CURVES[8:14],
            names,
            step_s=0.1,
            size=5 * 10**7,
            base=STOCK,
            among=among,
        )


def slow_link(scratch, settings):
    """Default arguments, with the storage behind a link of 10 MB/s."""
    if not (settings.s3 and "AWS_ENDPOINT_URL" in os.environ):
        return
    with link.limited(os.environ["AWS_ENDPOINT_URL"], 10**7) as endpoint:
        storage = storage_path(settings.s3, endpoint)
        policy = {"storage": storage, "callbacks": [KeepBest("accuracy", "max")]}
        among = {
            NO_SAVING: lambda: {"storage": storage},
            STOCK: unedited_contenders(unedited, storage)[STOCK],
            "KeepBest, a function": lambda: {**policy, "trainable": unedited},
            "KeepBest, a class": lambda: policy,
        }
        for step_s, steps in ((1, 15), (0.25, 30)):
            print(f"\nSteps of {step_s} s:\n")
            curves = [curve[:steps] for curve in CURVES[8:12]]
            compare(scratch, settings, curves, None, step_s=step_s, size=5 * 10**6, among=among)


def rays_callbacks(scratch, settings):
    for trainable in (
        (with_rays_lightning_callback, with_rays_xgboost_callback) if settings.s3 else ()
    ):
        print(f"\n{trainable.__name__}, on S3:\n")
        among = unedited_contenders(trainable, storage_path(settings.s3))
        compare(
            scratch,
            settings,
            CURVES[8:14],
            ["held"],
            step_s=0.1,
            size=5 * 10**7,
            base=STOCK,
            among=among,
        )
