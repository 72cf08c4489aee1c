"""One checkpoint of 1 GB to S3, beside plain boto3."""

import os

from measure import in_turn, measured, resident_bytes, table

from tune_policies.core.records.types import Entry, Run, Top
from tune_policies.core.rules.scores import Objective
from tune_policies.experiment.writer.destination import Destination
from tune_policies.experiment.writer.file_cache import FileCache
from tune_policies.experiment.writer.mirror import MirrorWriter
from tune_policies.storage.local import LocalStore
from tune_policies.storage.locations import open_store
from tune_policies.storage.store import no_progress


def run(scratch, settings):
    if not settings.s3:
        print("Skipped: give --s3.")
        return
    import boto3

    path, objective = "trial/checkpoint_000000", Objective("accuracy", "max")
    file = scratch / path / "weights"
    file.parent.mkdir(parents=True)
    with file.open("wb") as weights:
        for _ in range(1 if settings.small else 100):
            weights.write(os.urandom(10**7))
    client, destination = boto3.client("s3"), open_store(settings.s3)
    _, bucket, key = destination.s3_object("upload/plain")

    def mirror():
        entry = Entry.label(path, "trial", {"accuracy": 1}, [objective], sequence=0)
        place = destination.at("upload")
        copy = MirrorWriter(Destination(place.url(), lambda: place), "benchmark", objective)
        files, top = FileCache(LocalStore(scratch)), Top(objective, [[entry]])
        copy.publish(files, top, Run(id="benchmark", state="finished"), no_progress)

    def once(send):
        with measured(resident_bytes) as found:
            send()
        destination.remove_folder("upload")
        return found

    contenders = {"mirror": mirror, "boto3": lambda: client.upload_file(str(file), bucket, key)}
    peak = once(mirror)["peak"]  # Later runs would reuse the memory that the first one took.
    medians = in_turn(contenders, settings.repeats, once)
    base = medians["boto3"]["seconds"]
    table(
        ["upload", "seconds", "ratio"],
        [[name, one["time"], f"{one['seconds'] / base:.2f}"] for name, one in medians.items()],
    )
    print(f"\nThe mirror added {peak / 1e6:.0f} MB to the process's memory.")
