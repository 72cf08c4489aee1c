import contextlib

import lightning
import torch

from tune_policies.integrations import lightning as ours
from tune_policies.integrations.torch import load_best
from tune_policies.ray_compat.worker import in_train_worker

from support.ways import LAG, PEAK, STEPS, fail_once, resuming


class Net(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.config, self.way = config, config["way"]
        self.layer = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.layer.weight)
        if "second layer" in self.way:  # These ways call it before they swap the other layer.
            self.encoder = torch.nn.Linear(1, 1)

    def loss(self):
        return (self.layer(torch.ones(1)).sum() - PEAK).abs()

    def shift(self, by, *ways):
        if self.way in ways:
            self.layer.weight.data += by

    @contextlib.contextmanager
    def lagging(self, *ways):
        self.shift(-LAG, *ways)
        yield
        self.shift(LAG, *ways)

    def training_step(self, batch, index):
        fail_once(self.config, self.global_step)
        if self.way.startswith("step loss"):
            self.log("loss", self.loss(), on_epoch=self.way.endswith("mean"), batch_size=1)
        return -self.layer(torch.ones(1)).sum()

    def validation_step(self, batch, index):
        if "second layer" in self.way:
            self.encoder(torch.ones(1))
        if self.way.startswith("two sets"):
            self.log("raw", self.loss(), batch_size=1)
        with self.lagging("in the step", "second layer", "two sets", "two sets, second layer"):
            self.last = self.loss()
        if self.way != "logged late":
            self.log("loss", self.last, batch_size=1)

    def on_validation_start(self):
        self.shift(-LAG, "module", "module, at the epoch's end", "module, mid-epoch", "logged late")

    def on_validation_end(self):
        self.shift(LAG, "module", "module, at the epoch's end", "module, mid-epoch", "logged late")
        self.shift(-self.layer.weight.item(), "reset after scoring")

    def on_train_epoch_end(self):
        if self.way == "logged late":
            self.log("loss", self.last)
        if self.way == "own evaluation":
            with self.lagging(self.way):
                self.log("loss", self.loss())
        self.shift(self.global_step, "reset after scoring")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


class Swap(lightning.Callback):
    def on_validation_epoch_start(self, trainer, net):
        net.shift(-LAG, net.way)

    def on_validation_epoch_end(self, trainer, net):
        net.shift(LAG, net.way)


def train(config):
    way, options = config["way"], {}
    at_end = ("module, at the epoch's end", "logged late", "own evaluation", "reset after scoring")
    on = "train_epoch_end" if way in at_end or "mid-epoch" in way else "validation_end"
    on = {"step loss": "train_batch_end", "step loss, mean": "train_epoch_end"}.get(way, on)
    callbacks = [ours.TuneReportCheckpointCallback(filename="checkpoint.ckpt", on=on)]
    if in_train_worker():
        from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment

        callbacks = [ours.RayTrainReportCallback()]
        options = {"strategy": RayDDPStrategy(), "plugins": [RayLightningEnvironment()]}
    if way == "weight averaging":
        callbacks.append(
            lightning.pytorch.callbacks.WeightAveraging(avg_fn=lambda _, w, n: w - LAG)
        )
    if way.startswith("callback"):
        callbacks.insert(0 if way == "callback before" else 1, Swap())
    batches = 4 if "mid-epoch" in way else 1
    validates = not way.startswith(("step loss", "own"))
    checkpoint = resuming()
    lightning.Trainer(
        max_epochs=STEPS // batches,
        val_check_interval=3 if way == "mid-epoch, uneven" else 1,
        limit_val_batches=int(validates),
        callbacks=callbacks,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(Net(config), [0] * batches, [0], ckpt_path=checkpoint and checkpoint / "checkpoint.ckpt")


def rescore(saved):
    load_best(saved, net := Net(saved.config))
    return net.loss().item()
