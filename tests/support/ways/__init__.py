"""For each framework, the ways in which scripts validate. `test_validated_weights.py` runs them.

A module has `train(config)`, which trains in the way that `config["way"]` names and reports
"loss", and `rescore(saved)`, which loads a checkpoint and evaluates it again.

The nets have one weight, which rises by 1 at each of `STEPS` steps. Its loss is its distance from
`PEAK`. A way that swaps weights validates it `LAG` lower, as a moving average would be.
"""

import os
from pathlib import Path

STEPS, PEAK, LAG = 8, 3.25, 2


class PlannedFailure(Exception):
    pass


def fail_once(config, step):
    """After the best, so that the retry resumes from its checkpoint. Every rank fails."""
    marker = Path(config["folder"], f"failed {config['way']} {os.environ.get('RANK')}")
    if config["fails"] and step == STEPS - 1 and not marker.exists():
        marker.touch()
        raise PlannedFailure


def with_a_retry(train, config):
    """Start again from the checkpoint in this process, since a new one takes ten seconds."""
    try:
        train(config)
    except PlannedFailure:
        train(config)


def resuming():
    """The folder of the trial's checkpoint, on the disk that the tests share, or None."""
    import ray.train
    from ray import tune

    from tune_policies.ray_compat.worker import in_train_worker

    checkpoint = (ray.train if in_train_worker() else tune).get_checkpoint()
    return checkpoint and Path(checkpoint.path)
