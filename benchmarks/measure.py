"""Timing, sampling and printing."""

import logging
import os
import statistics
import threading
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

logging.getLogger("tune_policies").setLevel(logging.WARNING)
warnings.filterwarnings("ignore", "fail_fast")


@contextmanager
def measured(gauge=lambda: 0):
    """Gives a dict that ends up with the seconds taken, and how far `gauge()` rose meanwhile."""
    os.sync()  # So that one contender does not pay for what the last left unwritten.
    found, done, base = {"peak": 0}, threading.Event(), gauge()

    def sample():
        while not done.wait(0.1):
            found["peak"] = max(found["peak"], gauge() - base)

    sampler = threading.Thread(target=sample)
    sampler.start()
    start = time.perf_counter()
    try:
        yield found
    finally:
        found["seconds"] = time.perf_counter() - start
        done.set()
        sampler.join()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def in_turn(contenders, repeats, run):
    """For each contender the median of each figure, and the range of its seconds."""
    rounds = [{name: run(one) for name, one in contenders.items()} for _ in range(repeats)]
    medians = {}
    for name in contenders:
        runs = [figures[name] for figures in rounds]
        medians[name] = {key: statistics.median(r[key] for r in runs) for key in runs[0]}
        seconds = [r["seconds"] for r in runs]
        medians[name]["time"] = (
            f"{medians[name]['seconds']:.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
        )
    return medians


def table(heading, rows):
    for row in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
