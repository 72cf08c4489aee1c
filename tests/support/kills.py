"""Killing real drivers. `python -m support.kills 30`, from tests/, gives the count in the docs."""

import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from support import loopback, s3, shared_ray
from support.waiting import until

GRACE_S = 1


def configure(folder, **changes):
    file = folder / "settings.json"
    settings = {**(json.loads(file.read_text()) if file.exists() else {}), **changes}
    file.with_suffix(".new").write_text(json.dumps(settings))
    file.with_suffix(".new").replace(file)


@contextmanager
def driver(folder, snapshot_s="auto", release=None, **settings):
    """A driver process on the Ray that this process is connected to. Leaving kills it."""
    import ray

    configure(folder, **settings)
    environment = {
        **os.environ,
        "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
        "TUNE_GLOBAL_CHECKPOINT_S": str(snapshot_s),
    }
    if release is not None:
        environment["PYTHONPATH"] = f"{release}{os.pathsep}{environment['PYTHONPATH']}"
    command = [sys.executable, "-m", "support.driver", str(folder)]
    with (folder / "driver.log").open("a") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGKILL)
        process.wait()
        shared_ray.settle()  # Ray ends a dead driver's actors, and so frees its CPUs.


def restore(folder, options=None, **settings):
    from support.driver import run

    configure(folder, **{"restore": options or {}, "hold": [], "step_s": 0, **settings})
    return run(folder)


def fetched(source, folder):
    """The best, fetched and checked by a new process. None if there is none yet."""
    command = [sys.executable, "-m", "tune_policies", "fetch", str(source), str(folder), "--json"]
    answer = json.loads(subprocess.run(command, capture_output=True).stdout)
    if "error" in answer:
        assert "holds no" in answer["error"], answer["error"]
        return None
    model = json.loads((folder / "model.json").read_text())
    assert model == {key: answer[key] for key in ("trial_id", "iteration", "score")}
    return answer["score"]


def best_saved(folder, before=math.inf):
    log = folder / "saves"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    scores = [float(score) for at, score in map(str.split, lines) if float(at) < before]
    return max(scores, default=None)


def best_recorded(folder):
    record = folder / "sweep/policies/best.json"
    return json.loads(record.read_text())["score"] if record.exists() else None


def kill(folder, seed, grace_s=None, **settings):
    """Kill a driver at a seeded moment, and return the best score that must outlast it.

    That is the best on record or, with `grace_s`, the best saved over that long before. How soon a
    save is recorded depends on the machine, so only the measurement gives `grace_s`. The tests
    require instead that the best of the first half of the run gets into the record.
    """
    chance = random.Random(seed)
    snapshot_s, slots = chance.choice(["auto", 1]), chance.choice([None, 2])
    with driver(folder, snapshot_s, seed=seed, step_s=0.1, slots=slots, **settings):
        until((folder / "started").exists)
        time.sleep(half := chance.uniform(0.3, 4) / 2)  # The moment itself is what is being drawn.
        early = best_saved(folder)
        time.sleep(half)
        if grace_s is None:
            if early is not None and "storage" not in settings:
                until(lambda: (best_recorded(folder) or 0) >= early)
            return best_recorded(folder)
        due = time.time() - grace_s
    return best_saved(folder, before=due)


def round_with_the_pack(folder, seed, mirror=None, grace_s=None):
    from support.sweeps import assert_sound

    policy = {"mirror": mirror, "scope": "trial" if seed % 3 == 2 else "experiment"}
    owed = kill(folder, seed, grace_s, policy=policy, function=seed % 5 == 4)
    before = fetched(folder / "sweep", folder / "after-kill")
    assert owed is None or before >= owed
    if mirror:
        fetched(mirror, folder / "mirrored")

    improves = seed % 2 == 1
    peak = {"peak": [3, 20], "peak_score": 2} if improves else {}
    results = restore(folder, scale=0.1, **peak)
    assert_sound(results, killed=True)
    assert [result.metrics["training_iteration"] for result in results] == [20] * 4
    after = fetched(folder / "sweep", folder / "after-restore")
    reached_peak = any(result.metrics["score"] == 2 for result in results)
    assert after == 2 if reached_peak else after >= (before or 0)
    assert not mirror or fetched(mirror, folder / "mirrored") == after


def round_with_stock_tune(folder, seed, num_to_keep):
    """Returns whether a trial failed, and whether the best model is gone."""
    stock = {"checkpoint_frequency": 1, "checkpoint_score_attribute": "score"}
    owed = kill(folder, seed, GRACE_S, stock={**stock, "num_to_keep": num_to_keep})
    results = restore(folder, scale=0.1)
    texts = [file.read_text() for file in folder.glob("sweep/*/checkpoint_*/model.json")]
    on_disk = max((json.loads(text)["score"] for text in texts if text), default=0)
    return results.num_errors > 0, on_disk < (owed or 0)


def main(rounds):
    loopback.isolate()
    import boto3

    sound, stock = 0, {2: [], None: []}
    with shared_ray.running(), s3.server() as server, tempfile.TemporaryDirectory() as scratch:
        os.environ["AWS_ENDPOINT_URL"] = server
        boto3.client("s3").create_bucket(Bucket=(bucket := f"kills-{os.getpid()}"))
        for seed in range(rounds):
            second_half = seed >= rounds / 2
            ours, theirs = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
            mirror = f"s3://{bucket}/{seed}" if second_half else None
            round_with_the_pack(ours, seed, mirror, GRACE_S)
            sound += 1
            num_to_keep = None if second_half else 2
            stock[num_to_keep].append(round_with_stock_tune(theirs, seed, num_to_keep))
    print(f"KeepBest: {sound} of {rounds} rounds had no failed trial and kept the best")
    for num_to_keep, outcomes in stock.items():
        failed, lost = map(sum, zip(*outcomes, strict=True))
        print(
            f"stock Tune, num_to_keep={num_to_keep}: of {len(outcomes)} rounds, {failed} had a "
            f"failed trial, {lost} lost the best, {sum(map(any, outcomes))} had either"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]))
