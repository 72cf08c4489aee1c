"""Lightning, with this package's callback in place of Ray's. Needs the `lightning` extra."""

import digits
import lightning
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from torch.utils.data import DataLoader, TensorDataset

from tune_policies import KeepBest, best
from tune_policies.integrations.lightning import TuneReportCheckpointCallback


class Classifier(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.model = digits.convnet()

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val/acc", digits.accuracy(self.model, batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.8)


def train(config):
    training, validation = (DataLoader(TensorDataset(*data), 64) for data in digits.load())
    trainer = lightning.Trainer(
        max_epochs=10,
        callbacks=[TuneReportCheckpointCallback()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    trainer.fit(Classifier(config["lr"]), training, validation)


def main():
    results = tune.Tuner(
        train,
        param_space={"lr": tune.grid_search([0.1, 0.01, 0.001])},
        tune_config=tune.TuneConfig(
            metric="val/acc", mode="max", scheduler=ASHAScheduler(max_t=6), reuse_actors=True
        ),
        run_config=tune.RunConfig(callbacks=[KeepBest()], verbose=0),
    ).fit()

    winner = best(results)
    module = Classifier.load_from_checkpoint(f"{winner.path}/checkpoint", map_location="cpu")
    again = digits.accuracy(module.model, digits.load()[1])
    print(f"Recorded accuracy {winner.score:.4f}, scored again {again:.4f}")


if __name__ == "__main__":
    main()
