"""Counting who makes a script's checkpoints.

The closing log uses the counts to name the one edit that would spare the most writes.
"""

from dataclasses import dataclass

from tune_policies.text import log


@dataclass
class SaveCost:
    own: int = 0  # The checkpoints that a function made by itself, for `tune.report`.
    own_wanted: int = 0  # Those of them that a policy would have asked for.
    by_train: int = 0  # The checkpoints that Train's workers wrote into Train's own folders.
    by_trainer: int = 0  # The checkpoints that the workers of a Train V1 Trainer stored.
    periodic: int = 0  # The checkpoints that `checkpoint_frequency` made.
    held_on_disk: int = 0  # The checkpoints that were held as folders, and not in memory.

    def advise(self, written: int) -> None:
        if self.by_train:
            log.info(
                "Train's workers wrote %d checkpoints into Train's own folders, and the wanted "
                "ones were copied from there. With ray_train.run_config() and "
                "tune_policies.report in the workers, only the wanted ones are written, once.",
                self.by_train,
            )
        elif self.by_trainer:
            log.info(
                "The Trainer's workers stored all %d of their checkpoints: under Train V1 a policy "
                "neither skips nor holds one. Under Train V2, ray_train.run_config() does both.",
                self.by_trainer,
            )
        elif self.own > self.own_wanted:
            log.info(
                "The function wrote %d checkpoints of its own, and %d reached storage. With "
                "tune_policies.report(metrics, save=...) in place of tune.report, it would write "
                "about %d.",
                self.own,
                written,
                self.own_wanted,
            )
        elif self.periodic:
            log.info(
                "checkpoint_frequency made %d of the writes, and the trials waited for each. "
                "Leave it out, and use recovery_iterations if resume points are needed.",
                self.periodic,
            )
        elif self.held_on_disk > written:
            log.info(
                "%d checkpoints never had to reach storage, but each was written to its node's "
                "disk. A snapshot, such as State.snapshot, would spare those writes too.",
                self.held_on_disk - written,
            )
